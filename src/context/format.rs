//! The buffer in which `alloc_fmt` builds its text, whose length is not known beforehand.
//!
//! # Invariants
//!
//! 1. `short[..len]`, and `long`, each hold whole strings end to end, and so are UTF-8.

use std::{fmt, str};

use allocator_api2::{alloc::Allocator, vec::Vec};

use crate::{OutOfMemory, VecExt};

/// Text up to this many bytes is formatted on the stack, and then placed like any other string, in
/// one chunk of the exact size. A larger buffer covers more texts, but takes longer to zero at each
/// call. The exact value is arbitrary.
const STACK_BUFFER_LEN: usize = 256;

/// The text so far. It is in `short` until that overflows, and from then on all of it is in `long`.
pub(super) struct FormatBuffer<A: Allocator> {
    short: [u8; STACK_BUFFER_LEN],
    /// The number of bytes of `short` in use.
    len: usize,
    long: Vec<u8, A>,
    refusal: Option<OutOfMemory>,
}

impl<A: Allocator> FormatBuffer<A> {
    #[inline(always)]
    pub(super) fn new_in(allocator: A) -> Self {
        Self { short: [0; STACK_BUFFER_LEN], len: 0, long: Vec::new_in(allocator), refusal: None }
    }

    /// Formats `arguments`. A refusal is returned even if a `Display` implementation has ignored
    /// the failed write.
    #[track_caller]
    pub(super) fn write(&mut self, arguments: fmt::Arguments<'_>) -> Result<(), OutOfMemory> {
        let outcome = fmt::write(self, arguments);
        if let Some(refusal) = self.refusal.take() {
            return Err(refusal);
        }
        outcome.expect("a value failed to format itself, although there was memory for its text");
        Ok(())
    }

    /// The text, if it is still on the stack.
    #[inline(always)]
    pub(super) fn as_short(&self) -> Option<&str> {
        // SAFETY: `short[..len]` is UTF-8 by invariant 1.
        self.long.is_empty().then(|| unsafe { str::from_utf8_unchecked(&self.short[..self.len]) })
    }

    /// The text, if it is not on the stack. It is UTF-8.
    #[inline(always)]
    pub(super) fn into_long(self) -> Vec<u8, A> {
        self.long
    }

    /// Appends `text` to `long`, after first moving over whatever is in `short`.
    fn append_long(&mut self, text: &str) -> Result<(), OutOfMemory> {
        self.long.try_reserve(self.len + text.len())?;
        self.long.try_extend_from_slice(&self.short[..self.len])?;
        self.len = 0;
        self.long.try_extend_from_slice(text.as_bytes())
    }
}

impl<A: Allocator> fmt::Write for FormatBuffer<A> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        match self.short[self.len..].get_mut(..text.len()) {
            _ if self.refusal.is_some() => {}
            Some(room) if self.long.is_empty() => {
                room.copy_from_slice(text.as_bytes());
                self.len += text.len();
            }
            _ => self.refusal = self.append_long(text).err(),
        }
        if self.refusal.is_some() { Err(fmt::Error) } else { Ok(()) }
    }
}
