//! Knowing whether this thread is inside the global allocator.
//!
//! Any code can allocate, under any lock. So a charge that is made inside the allocator may take no
//! lock and run no user code. Each step of a charge that would do either first calls
//! [`put_off_if_in_allocator`], and is made up for at a *safe point*, outside the allocator.
#![forbid(unsafe_code)]

use std::cell::Cell;

#[derive(Clone, Copy, PartialEq, Eq)]
enum AllocatorStatus {
    Outside,
    InAllocator,
    /// The same, and a step has been put off.
    InAllocatorWithWorkPutOff,
}

#[cfg(not(memctx_loom))]
thread_local! { static STATUS: Cell<AllocatorStatus> = const { Cell::new(AllocatorStatus::Outside) }; }
#[cfg(memctx_loom)]
loom::thread_local! { static STATUS: Cell<AllocatorStatus> = Cell::new(AllocatorStatus::Outside); }

/// Runs `charge` from inside the allocator, and returns whether it put anything off.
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
