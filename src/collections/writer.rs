//! An `io::Write` that returns an error when its memory is refused, instead of aborting.
#![forbid(unsafe_code)]

use std::{fmt, io};

use allocator_api2::{alloc::Allocator, vec::Vec};

use crate::VecExt;

/// Appends to a [`Vec`] of bytes through [`io::Write`], and returns an error at a limit.
///
/// The vector implements `io::Write` too, but aborts the process when its allocator refuses. Here
/// a refused write appends nothing, and earlier writes are kept. The error's kind is
/// [`io::ErrorKind::OutOfMemory`], and it carries an [`OutOfMemory`](crate::OutOfMemory).
///
/// ```
/// use std::io::{ErrorKind, Write};
/// use memctx::{Account, AllocSet, Limit, OutOfMemory, Root, collections::Writer};
///
/// let request = Account::new("request", Limit::hard(64 << 10));
/// let cx = Root::builder("reply", AllocSet::new()).account(&request).build()?;
///
/// let mut reply = Writer::new_in(&cx);
/// serde_json::to_writer(&mut reply, &[1, 2, 3])?;
///
/// let error = reply.write_all(&[b' '; 100_000]).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::OutOfMemory);
/// assert_eq!(error.downcast::<OutOfMemory>()?.refused_by(), Some("request"));
/// assert_eq!(reply.as_bytes(), b"[1,2,3]");
/// # Ok::<(), std::io::Error>(())
/// ```
pub struct Writer<A: Allocator> {
    bytes: Vec<u8, A>,
}

impl<A: Allocator> Writer<A> {
    /// An empty writer. It allocates nothing until it is written to.
    #[inline]
    pub const fn new_in(allocator: A) -> Self {
        Self { bytes: Vec::new_in(allocator) }
    }

    /// The bytes in the writer so far.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Gives up the vector, without a copy.
    #[inline]
    pub fn into_bytes(self) -> Vec<u8, A> {
        self.bytes
    }
}

impl<A: Allocator> From<Vec<u8, A>> for Writer<A> {
    /// A writer that appends after the vector's contents, using its spare capacity first.
    #[inline]
    fn from(bytes: Vec<u8, A>) -> Self {
        Self { bytes }
    }
}

impl<A: Allocator> io::Write for Writer<A> {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_all(bytes).map(|()| bytes.len())
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        Ok(self.bytes.try_extend_from_slice(bytes)?)
    }

    #[inline]
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<A: Allocator> fmt::Debug for Writer<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Writer").field(&self.bytes).finish()
    }
}
