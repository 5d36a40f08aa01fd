//! What a request to the pool returns: a block, or the reason that there is none.
#![forbid(unsafe_code)]

/// A block on its way to a context.
pub(crate) struct TakenBlock {
    pub(crate) addr: usize,
    /// It holds only zeroes from this offset on.
    pub(crate) zero_from: usize,
}

/// Why a pool has no block to give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PoolShortage {
    Limit,
    System,
}
