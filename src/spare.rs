//! The rule for a request that is denied: what spare memory is given up, and in what order.
//!
//! The pool and a context each own some of the kinds of spare memory, and each passes its failures
//! to [`retry`]. A context's attempt is denied only once the pool has given up all of its own.
#![forbid(unsafe_code)]

/// Memory that is kept only for speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spare {
    /// The pool's free memory. At the pool's limit the oldest goes, until the request fits. When the
    /// system refuses, all of it goes.
    Cached,
    /// The blocks in every thread's cache. They become the pool's free memory.
    ThreadCaches,
    /// The addresses of long holes between blocks in use. They are unmapped when the system refuses.
    Holes,
    /// The part of the new block that the request does not need. A block that was to serve later
    /// requests too is halved, and the block of a large chunk is cut to whole pages.
    Rounding,
    /// A free chunk of a larger size in the context that asks, which is cut up for the request.
    FreeChunks,
    /// The empty blocks that the context keeps.
    EmptyBlocks,
}

/// Within the pool and within a context, what costs the least to do without comes first.
const ORDER: [Spare; 6] = [
    Spare::Cached,
    Spare::ThreadCaches,
    Spare::Holes,
    Spare::Rounding,
    Spare::FreeChunks,
    Spare::EmptyBlocks,
];

/// Follows an attempt that failed with `error`, and makes `attempt` again until it succeeds or
/// nothing is left to give up.
///
/// After each failure, `give_up` is offered the kinds of spare memory in order. It returns `true`
/// for the first that it could give up, and must not do so for ever.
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
