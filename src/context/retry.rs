//! A context's part in the rule for a request that is denied, which is in [`spare`].
#![forbid(unsafe_code)]

use std::mem;

use crate::{
    account::{Denial, Mode, Refusal},
    kind::Attempt,
    spare::{self, Spare},
};

/// Tries to get `requested` bytes until nothing is left to give up, and then announces the refusal,
/// which asks holders to spill. `cut_up_free_chunk` and `release_empty_blocks` each return whether
/// they found anything.
#[inline(always)]
pub(super) fn obtain<'s, T>(
    requested: usize,
    mode: Mode,
    try_once: impl Fn(&Attempt) -> Result<T, Denial<'s>>,
    cut_up_free_chunk: impl Fn() -> bool,
    release_empty_blocks: impl Fn() -> bool,
) -> Result<T, Refusal> {
    let attempt = Attempt::new(mode);
    try_once(&attempt).or_else(move |denial| {
        retry(denial, attempt, try_once, cut_up_free_chunk, release_empty_blocks)
            .map_err(|denial| denial.announce(requested))
    })
}

#[cold]
#[inline(never)]
fn retry<'s, T>(
    denial: Denial<'s>,
    attempt: Attempt,
    try_once: impl Fn(&Attempt) -> Result<T, Denial<'s>>,
    cut_up_free_chunk: impl Fn() -> bool,
    release_empty_blocks: impl Fn() -> bool,
) -> Result<T, Denial<'s>> {
    let mut has_released = false;
    let give_up = |spare, denial: &Denial<'_>| match spare {
        _ if denial.is_final() => false,
        // The pool has given these up already, if they could help.
        Spare::Cached | Spare::ThreadCaches | Spare::Holes => false,
        Spare::Rounding => attempt.reduce(),
        Spare::FreeChunks => cut_up_free_chunk(),
        Spare::EmptyBlocks => {
            attempt.restart();
            !mem::replace(&mut has_released, true) && release_empty_blocks()
        }
    };
    spare::retry(denial, || try_once(&attempt), give_up)
}
