//! Stopping a parser at a limit, by failing its reads.

use std::io::{self, BufRead, Read};

use super::Account;
use crate::{meter::BATCH, sync::Ordering::Relaxed};

/// A reader that fails once its account is past a hard limit, from [`Account::checked_reader`].
#[derive(Debug)]
pub struct CheckedReader<R> {
    inner: R,
    account: Account,
}

impl Account {
    /// Wraps `reader` so that each read fails when [`check`](Self::check) does. That stops a parser
    /// which runs in a [`metering`](Self::metering) scope and knows nothing of limits.
    ///
    /// The error has the kind [`io::ErrorKind::OutOfMemory`], and holds the
    /// [`OutOfMemory`](crate::OutOfMemory). A read that fails takes nothing from `reader`.
    ///
    /// The limit can be passed by what the parser allocates between two reads. A parser that
    /// doubles the `Vec` for a long array or string can thus reach twice the limit. Put a
    /// `BufReader` inside this wrapper, not around it, to keep the reads short.
    ///
    /// ```
    /// use std::{alloc::System, io::ErrorKind};
    /// use memctx::{Account, Limit, Metered};
    ///
    /// #[global_allocator]
    /// static HEAP: Metered<System> = Metered::new(System);
    ///
    /// let document = format!("[{}0]", r#"{"id": 1},"#.repeat(100_000));
    /// let query = Account::new("query", Limit::hard(1 << 20));
    /// let input = query.checked_reader(document.as_bytes());
    /// let parsed = query.metering(|| serde_json::from_reader::<_, serde_json::Value>(input));
    /// assert_eq!(parsed.unwrap_err().io_error_kind(), Some(ErrorKind::OutOfMemory));
    /// assert_eq!(query.used(), 0);
    /// ```
    pub fn checked_reader<R: Read>(&self, reader: R) -> CheckedReader<R> {
        CheckedReader { inner: reader, account: self.clone() }
    }
}

impl<R> CheckedReader<R> {
    /// Returns the wrapped reader.
    pub fn into_inner(self) -> R {
        self.inner
    }

    /// Fails if an account on the chain is past its hard limit.
    ///
    /// `Account::check` reports the thread's batch of metered bytes, which is too slow for a parser
    /// that reads one byte at a time. So it is skipped until some account is within `BATCH` bytes
    /// of its hard limit.
    #[inline]
    fn check(&self) -> io::Result<()> {
        let mut chain = self.account.node().chain();
        if chain.any(|node| node.used().saturating_add(BATCH) > node.hard.load(Relaxed)) {
            self.account.check()?;
        }
        Ok(())
    }
}

impl<R: Read> Read for CheckedReader<R> {
    #[inline]
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.check()?;
        self.inner.read(buffer)
    }
}

impl<R: BufRead> BufRead for CheckedReader<R> {
    #[inline]
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.check()?;
        self.inner.fill_buf()
    }

    #[inline]
    fn consume(&mut self, bytes: usize) {
        self.inner.consume(bytes);
    }
}
