//! What a request to the pool returns: a block, or the reason that there is none.
#![forbid(unsafe_code)]

/// A block that the pool has just handed out.
pub(crate) struct TakenBlock {
    pub(crate) addr: usize,
    /// The block contains only zeroes from this offset on, so a zeroed allocation need not clear
    /// that part. The offset is the block's size if no part is known to be zero.
    pub(crate) zero_from: usize,
}

/// Why a pool has no block to give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PoolShortage {
    /// The block would take the pool past its limit.
    Limit,
    /// The operating system or the global allocator refused.
    System,
}
