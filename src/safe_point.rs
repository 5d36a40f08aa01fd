//! Tracks whether this thread is inside the global allocator.
//!
//! Any code can allocate, while it holds any lock. So a charge that `Metered` makes inside the
//! allocator must take no lock and run no user code, or it could deadlock. Each step of a charge
//! that would do either first calls [`put_off_if_in_allocator`]. A step that is put off is done
//! later at a *safe point*, which is a place outside the allocator.
#![forbid(unsafe_code)]

use std::cell::Cell;

#[derive(Clone, Copy, PartialEq, Eq)]
enum AllocatorStatus {
    Outside,
    InAllocator,
    /// Inside the allocator, and a step has been put off.
    InAllocatorWithWorkPutOff,
}

#[cfg(not(memctx_loom))]
thread_local! {
    static STATUS: Cell<AllocatorStatus> = const { Cell::new(AllocatorStatus::Outside) };
}
#[cfg(memctx_loom)]
loom::thread_local! {
    static STATUS: Cell<AllocatorStatus> = Cell::new(AllocatorStatus::Outside);
}

/// Calls `charge` with the thread marked as inside the allocator. Returns whether a step was put
/// off.
pub(crate) fn in_allocator(charge: impl FnOnce()) -> bool {
    let before = STATUS.with(|status| status.replace(AllocatorStatus::InAllocator));
    charge();
    STATUS.with(|status| status.replace(before)) == AllocatorStatus::InAllocatorWithWorkPutOff
}

/// Whether this thread may take locks and run user code.
#[inline]
pub(crate) fn is_outside_allocator() -> bool {
    STATUS.with(Cell::get) == AllocatorStatus::Outside
}

/// Inside the allocator, records that a safe point is needed and returns `true`. The caller then
/// skips its step.
#[inline]
pub(crate) fn put_off_if_in_allocator() -> bool {
    let is_inside = !is_outside_allocator();
    if is_inside {
        STATUS.with(|status| status.set(AllocatorStatus::InAllocatorWithWorkPutOff));
    }
    is_inside
}
