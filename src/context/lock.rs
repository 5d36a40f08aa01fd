//! The lock of a `Shared`, which is nearly always held for a few nanoseconds.
//!
//! A mutex needs a second atomic read-modify-write to unlock, to see whether it must wake a waiter,
//! and that doubles the cost of an allocation. Here unlocking is a plain store, and wakes nobody. A
//! waiter polls instead, with exponential backoff, so the thread that has the lock can do many
//! operations while the context stays in its CPU cache. Only the first waiter polls; the others
//! sleep on a mutex.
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

/// How many rounds the first waiter spins for before it starts to sleep. Each round is twice as
/// long as the last, for some microseconds in all. More rounds burn CPU time while the lock's owner
/// is not running, and fewer put waiters to sleep behind short operations. The exact value is
/// arbitrary.
const SPIN_ROUNDS: u32 = 8;
/// The first sleep of a waiter. If spinning has not got the lock, its owner is probably in a system
/// call or not running. A shorter sleep notices the unlock sooner, at the cost of more wake-ups.
/// The exact value is arbitrary.
const FIRST_SLEEP: Duration = Duration::from_micros(20);
/// Each sleep is twice as long as the last, up to this cap. The cap bounds how late a waiter
/// notices the unlock, and a lower one costs more wake-ups in a long wait. The exact value is
/// arbitrary.
const LONGEST_SLEEP: Duration = Duration::from_millis(1);

/// A lock whose waiters poll with exponential backoff.
pub(super) struct BackoffLock<T> {
    is_locked: AtomicBool,
    value: UnsafeCell<T>,
    /// The first waiter holds this mutex while it polls, and later waiters sleep on it.
    waiters: Mutex<()>,
}

// SAFETY: By invariant 1 only the one guard reaches the value, so sharing the lock only moves
// access to the value between threads, which `T: Send` allows.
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

    /// Waits until this thread has acquired the lock.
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

/// Gives access to the value of a [`BackoffLock`], and unlocks it when dropped.
pub(super) struct BackoffGuard<'a, T> {
    is_locked: &'a AtomicBool,
    value: &'a UnsafeCell<T>,
}

impl<T> Deref for BackoffGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: By invariant 1 this guard is the only way to the value, and the result borrows
        // the guard.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for BackoffGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: By invariant 1 this guard is the only way to the value, and the result borrows
        // the guard exclusively.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for BackoffGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.is_locked.store(false, Ordering::Release);
    }
}
