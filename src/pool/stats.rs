//! A pool's figures.

/// A pool's figures at one moment, from [`Pool::stats`](super::Pool::stats).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct PoolStats {
    pub(super) in_use: usize,
    pub(super) cached: usize,
    pub(super) hits: u64,
    pub(super) misses: u64,
    pub(super) returned: u64,
}

impl PoolStats {
    /// Bytes in blocks that contexts hold.
    pub fn in_use(&self) -> usize {
        self.in_use
    }

    /// Bytes that have been freed and are kept for reuse.
    pub fn cached(&self) -> usize {
        self.cached
    }

    /// Requests so far that cached memory served entirely.
    pub fn hits(&self) -> u64 {
        self.hits
    }

    /// Requests so far that needed memory from the system.
    pub fn misses(&self) -> u64 {
        self.misses
    }

    /// Bytes so far returned to the system.
    pub fn returned(&self) -> u64 {
        self.returned
    }
}
