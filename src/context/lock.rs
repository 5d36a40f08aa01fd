//! The lock of a `Shared`, which is nearly always held for a few nanoseconds.
//!
//! A mutex needs a second atomic operation to unlock, to see whether it must wake anyone, and that
//! doubles the cost of an allocation. Here unlocking is a plain store, and waiters look again after
//! a while instead. They back off, so the holder can do many operations with the context in its own
//! cache. Only the first waiter looks; the others sleep in line.
//!
//! # Invariants
//!
//! 1. While `is_locked` is set there is one [`BackoffGuard`], and nothing else touches `value`.

use std::{
    cell::UnsafeCell,
    hint,
    ops::{Deref, DerefMut},
    thread,
    time::Duration,
};

use crate::sync::{self, AtomicBool, Mutex, Ordering};

/// The first waiter spins for twice as long each time, this many times: some microseconds in all.
const SPIN_ROUNDS: u32 = 8;
/// The holder is then in a system call, or is not running. The waiter sleeps, for twice as long
/// each time, from the first of these to the second.
const FIRST_SLEEP: Duration = Duration::from_micros(20);
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

pub(super) struct BackoffLock<T> {
    is_locked: AtomicBool,
    value: UnsafeCell<T>,
    /// Held by the first waiter.
    waiters: Mutex<()>,
}

// SAFETY: invariant 1.
unsafe impl<T: Send> Sync for BackoffLock<T> {}

impl<T> BackoffLock<T> {
    pub(super) fn new(value: T) -> Self {
        Self { is_locked: AtomicBool::new(false), value: value.into(), waiters: Mutex::new(()) }
    }

    #[inline(always)]
    pub(super) fn lock(&self) -> BackoffGuard<'_, T> {
        if !self.try_lock() {
            self.wait();
        }
        BackoffGuard { is_locked: &self.is_locked, value: &self.value }
    }

    #[inline(always)]
    fn try_lock(&self) -> bool {
        self.is_locked.compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed).is_ok()
    }

    #[cold]
    #[inline(never)]
    fn wait(&self) {
        let _first_waiter = sync::lock(&self.waiters);
        let (mut spins, mut sleep) = (0, FIRST_SLEEP);
        loop {
            #[cfg(memctx_loom)]
            loom::thread::yield_now();
            if spins < SPIN_ROUNDS {
                (0..1 << spins).for_each(|_| hint::spin_loop());
                spins += 1;
            } else {
                thread::sleep(sleep);
                sleep = LONGEST_SLEEP.min(2 * sleep);
            }
            if !self.is_locked.load(Ordering::Relaxed) && self.try_lock() {
                return;
            }
        }
    }
}

pub(super) struct BackoffGuard<'a, T> {
    is_locked: &'a AtomicBool,
    value: &'a UnsafeCell<T>,
}

impl<T> Deref for BackoffGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: invariant 1.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for BackoffGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: invariant 1.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for BackoffGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.is_locked.store(false, Ordering::Release);
    }
}
