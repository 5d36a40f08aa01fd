//! A limit on the disk space of several operators together.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::Error;

/// A limit on the bytes in spill files, which operators can share. Clones are the same quota.
///
/// ```
/// use memctx::aggregate::{Aggregator, Count, DiskQuota};
///
/// let quota = DiskQuota::new(1 << 30);
/// let mut counts = Aggregator::<u64, _>::builder(Count).shared_disk_quota(&quota).build()?;
/// counts.push(7, ())?;
/// counts.spill()?;
/// assert!(quota.used() > 0);
/// drop(counts);
/// assert_eq!(quota.used(), 0);
/// # Ok::<(), memctx::aggregate::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct DiskQuota {
    limit: u64,
    used: Arc<AtomicU64>,
}

impl DiskQuota {
    /// Makes a quota of `bytes`.
    #[must_use]
    pub fn new(bytes: u64) -> Self {
        Self { limit: bytes, used: Arc::default() }
    }

    /// The bytes that spill files take now.
    #[must_use]
    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    /// Whether `other` is a clone of this quota.
    pub(super) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.used, &other.used)
    }

    pub(super) fn charge(&self, bytes: u64) -> Result<(), Error> {
        let add = |used: u64| used.checked_add(bytes).filter(|&used| used <= self.limit);
        let charged = self.used.try_update(Relaxed, Relaxed, add);
        charged.map(drop).map_err(|_| Error::DiskQuota { quota: self.limit })
    }

    pub(super) fn release(&self, bytes: u64) {
        self.used.fetch_sub(bytes, Relaxed);
    }
}
