//! A pool's totals, which are checked against its limit and its cap.
//!
//! One shared counter of cached bytes would be contended by every thread on every free. So each
//! shard and each thread cache draws an *allowance* from the cap in advance, and touches the shared
//! counter only when it caches more than that.
//!
//! # Invariants
//!
//! 1. `total` is the bytes in use plus the bytes cached. Only an overdraft raises it past `limit`.
//! 2. `drawn` is the sum of the allowances, so it is at least the bytes cached. Whoever frees
//!    memory and then finds `drawn` above `cap` brings the cache back within the cap.
#![forbid(unsafe_code)]

use super::outcome::PoolShortage;
use crate::sync::{
    AtomicU64, AtomicUsize,
    Ordering::{AcqRel, Acquire, Relaxed},
};

pub(super) struct PoolLedger {
    total: AtomicUsize,
    drawn: AtomicUsize,
    /// The bytes returned to the system so far, for the statistics.
    returned: AtomicU64,
    /// `usize::MAX` if there is no limit.
    pub(super) limit: AtomicUsize,
    pub(super) cap: AtomicUsize,
}

impl PoolLedger {
    pub(super) fn new(cap: usize) -> Self {
        Self {
            total: AtomicUsize::new(0),
            drawn: AtomicUsize::new(0),
            returned: AtomicU64::new(0),
            limit: AtomicUsize::new(usize::MAX),
            cap: AtomicUsize::new(cap),
        }
    }

    #[inline]
    pub(super) fn cap(&self) -> usize {
        self.cap.load(Relaxed)
    }

    #[inline]
    pub(super) fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    #[inline]
    pub(super) fn total(&self) -> usize {
        self.total.load(Acquire)
    }

    #[inline]
    pub(super) fn drawn(&self) -> usize {
        self.drawn.load(Acquire)
    }

    pub(super) fn returned(&self) -> u64 {
        self.returned.load(Relaxed)
    }

    /// How far `more` bytes would leave the pool past its limit.
    #[inline]
    pub(super) fn excess(&self, more: usize) -> usize {
        self.total().saturating_add(more).saturating_sub(self.limit())
    }

    /// Adds `bytes` of new memory to the total, if that stays within `limit`. With no limit, this
    /// fails only if the total would overflow. No system could grant that much, so the error is
    /// then `System`.
    pub(super) fn add_to_total(&self, bytes: usize, limit: usize) -> Result<(), PoolShortage> {
        let raised = |total: usize| total.checked_add(bytes).filter(|&total| total <= limit);
        match bytes == 0 || self.total.fetch_update(AcqRel, Acquire, raised).is_ok() {
            true => Ok(()),
            false if limit < usize::MAX => Err(PoolShortage::Limit),
            false => Err(PoolShortage::System),
        }
    }

    /// Adds `bytes` to the total, and then calls `ask_system` to get them. If the system refuses,
    /// the bytes are subtracted again.
    pub(super) fn add_to_total_with<T>(
        &self,
        bytes: usize,
        limit: usize,
        ask_system: impl FnOnce() -> Option<T>,
    ) -> Result<T, PoolShortage> {
        self.add_to_total(bytes, limit)?;
        ask_system().ok_or_else(|| {
            self.total.fetch_sub(bytes, AcqRel);
            PoolShortage::System
        })
    }

    /// Subtracts from the total `bytes` that are about to go back to the system.
    pub(super) fn count_returned(&self, bytes: usize) {
        let before = self.total.fetch_sub(bytes, AcqRel);
        debug_assert!(before >= bytes, "invariant 1");
        self.returned.fetch_add(bytes as u64, Relaxed);
    }

    pub(super) fn draw_allowance(&self, bytes: usize) {
        self.drawn.fetch_add(bytes, AcqRel);
    }

    pub(super) fn return_allowance(&self, bytes: usize) {
        let before = self.drawn.fetch_sub(bytes, AcqRel);
        debug_assert!(before >= bytes, "invariant 2");
    }
}
