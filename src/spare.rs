//! The order in which spare memory is given up when a request is denied, and the loop that retries
//! the request.
//!
//! The pool owns the first three kinds of spare memory and a context owns the rest. Each calls
//! [`retry`] for its own failures, and gives up only its own kinds. The pool's loop is the inner
//! one, so the pool denies a context's attempt only once it has nothing left to give up.
#![forbid(unsafe_code)]

/// Memory that is kept only for speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spare {
    /// The pool's cached memory. At the pool's limit, the oldest is purged until the request fits.
    /// When the system refuses, all of it is purged.
    Cached,
    /// The blocks in every thread's cache. They move to the pool's cached memory.
    ThreadCaches,
    /// The addresses of long holes between blocks in use. They are unmapped when the system
    /// refuses.
    Holes,
    /// The part of the new block that the request does not need. A block that was meant to serve
    /// later requests too is halved, and the block of a large chunk is cut down to whole pages.
    Rounding,
    /// A free chunk of a larger size in the context that asks, which is cut up for the request.
    FreeChunks,
    /// The empty blocks that the context keeps.
    EmptyBlocks,
}

/// The pool's kinds and then the context's. Within each group, the cheapest to lose comes first.
const ORDER: [Spare; 6] = [
    Spare::Cached,
    Spare::ThreadCaches,
    Spare::Holes,
    Spare::Rounding,
    Spare::FreeChunks,
    Spare::EmptyBlocks,
];

/// Retries `attempt`, which has just failed with `error`, until it succeeds or nothing is left to
/// give up.
///
/// After each failure, `give_up` is called with each kind of spare memory in order, until it
/// returns `true` to say that it gave some up. It must eventually return `false` for every kind, or
/// the loop would not end.
pub(crate) fn retry<T, E>(
    mut error: E,
    attempt: impl Fn() -> Result<T, E>,
    mut give_up: impl FnMut(Spare, &E) -> bool,
) -> Result<T, E> {
    while ORDER.into_iter().any(|spare| give_up(spare, &error)) {
        match attempt() {
            Ok(value) => return Ok(value),
            Err(next) => error = next,
        }
    }
    Err(error)
}
