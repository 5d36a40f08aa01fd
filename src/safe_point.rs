//! Knowing whether this thread is inside the global allocator.
//!
//! Any code can allocate, under any lock. So a charge that is made inside the allocator may take no
//! lock and run no user code. Each step of a charge that would do either first calls
//! [`put_off_if_in_allocator`], and is made up for at a *safe point*, outside the allocator.
#![forbid(unsafe_code)]

use std::cell::Cell;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    Outside,
    InAllocator,
    /// The same, and a step has been put off.
    InAllocatorAndBehind,
}

#[cfg(not(memctx_loom))]
thread_local! { static PLACE: Cell<Place> = const { Cell::new(Place::Outside) }; }
#[cfg(memctx_loom)]
loom::thread_local! { static PLACE: Cell<Place> = Cell::new(Place::Outside); }

/// Runs `charge` from inside the allocator, and returns whether it put anything off.
pub(crate) fn in_allocator(charge: impl FnOnce()) -> bool {
    let before = PLACE.with(|place| place.replace(Place::InAllocator));
    charge();
    PLACE.with(|place| place.replace(before)) == Place::InAllocatorAndBehind
}

/// Whether this thread may take locks and run user code.
#[inline]
pub(crate) fn is_outside_allocator() -> bool {
    PLACE.with(Cell::get) == Place::Outside
}

/// Inside the allocator, records that a safe point is needed and returns `true`. The caller then
/// skips its step.
#[inline]
pub(crate) fn put_off_if_in_allocator() -> bool {
    let is_inside = !is_outside_allocator();
    if is_inside {
        PLACE.with(|place| place.set(Place::InAllocatorAndBehind));
    }
    is_inside
}
