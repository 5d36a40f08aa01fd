//! Stands in for `fork.rs` where the pool registers no handlers for `fork`: on systems other than
//! Linux, and under a sanitizer, Miri or loom.

use super::central::CentralCache;

/// # Safety
///
/// This version has no conditions. It is `unsafe` to match the one in `fork.rs`.
pub(super) unsafe fn protect_from_forks<'a>(
    place: impl FnOnce() -> &'a CentralCache,
) -> &'a CentralCache {
    place()
}

pub(super) fn unprotect(_: &CentralCache) {}
