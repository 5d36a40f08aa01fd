//! Retrying a denied request for a block.
//!
//! [`spare`] sets the order in which spare memory is given up between tries. This file carries out
//! the steps that belong to a context: asking for a smaller block, cutting up a free chunk, and
//! releasing empty blocks.
#![forbid(unsafe_code)]

use std::mem;

use crate::{
    account::{Denial, Mode, Refusal},
    kind::BlockAttempt,
    spare::{self, Spare},
};

/// Calls `try_once` to get `requested` bytes, and retries while there is spare memory to give up.
/// If every try fails, announces the refusal, which asks holders to spill.
///
/// `cut_up_free_chunk` and `release_empty_blocks` each return whether they found anything.
#[inline(always)]
pub(super) fn obtain<'s, T>(
    requested: usize,
    mode: Mode,
    try_once: impl Fn(&BlockAttempt) -> Result<T, Denial<'s>>,
    cut_up_free_chunk: impl Fn() -> bool,
    release_empty_blocks: impl Fn() -> bool,
) -> Result<T, Refusal> {
    let attempt = BlockAttempt::new(mode);
    try_once(&attempt).or_else(move |denial| {
        retry(denial, attempt, try_once, cut_up_free_chunk, release_empty_blocks)
            .map_err(|denial| denial.announce(requested))
    })
}

/// The slow path of [`obtain`], after the first try has ended in `denial`.
#[cold]
#[inline(never)]
fn retry<'s, T>(
    denial: Denial<'s>,
    attempt: BlockAttempt,
    try_once: impl Fn(&BlockAttempt) -> Result<T, Denial<'s>>,
    cut_up_free_chunk: impl Fn() -> bool,
    release_empty_blocks: impl Fn() -> bool,
) -> Result<T, Denial<'s>> {
    let mut has_released = false;
    let give_up = |spare, denial: &Denial<'_>| match spare {
        // A size that overflows, or a fault that a test has injected, is not retried.
        _ if denial.is_final() => false,
        // These belong to the pool, which has already given them up if that could help.
        Spare::Cached | Spare::ThreadCaches | Spare::Holes => false,
        // The next try asks for a smaller block, if one would still serve the request.
        Spare::Rounding => attempt.reduce(),
        Spare::FreeChunks => cut_up_free_chunk(),
        Spare::EmptyBlocks => {
            // The room that is released may fit a block of the usual size. Blocks are released only
            // once, so that the retries end.
            attempt.restart();
            !mem::replace(&mut has_released, true) && release_empty_blocks()
        }
    };
    spare::retry(denial, || try_once(&attempt), give_up)
}
