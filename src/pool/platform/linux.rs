//! Linux's clock, its barrier across threads, and the end of a thread.

use std::{
    ptr,
    sync::atomic::{
        AtomicUsize,
        Ordering::{AcqRel, Acquire},
    },
};

use libc::{c_int, c_long, c_void, pthread_key_t};

use crate::pool::policy::Millis;

/// A clock that never goes back, good to a few milliseconds. It takes a fifth of the precise one's
/// time.
#[inline]
pub(in crate::pool) fn now() -> Millis {
    // SAFETY: zeroes are a valid `timespec`, which the call only writes to.
    unsafe {
        let mut now: libc::timespec = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut now);
        now.tv_sec as Millis * 1000 + Millis::from(now.tv_nsec as u32 / 1_000_000)
    }
}

fn membarrier(command: c_int) -> c_long {
    // SAFETY: no command of this call touches memory.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) }
}

/// Whether [`fence_other_threads`] can work. It needs Linux 4.14.
pub(in crate::pool) fn can_fence_other_threads() -> bool {
    let commands = membarrier(libc::MEMBARRIER_CMD_QUERY);
    commands > 0 && commands & c_long::from(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0
}

/// Makes every other thread of the process pass a full memory barrier. `false` if that failed.
pub(in crate::pool) fn fence_other_threads() -> bool {
    // A process must register first. That waits for some milliseconds, so it is left until needed.
    let fence = || membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0;
    fence() || (membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) == 0 && fence())
}

const NO_KEY: usize = usize::MAX;
const DELETED_KEY: usize = usize::MAX - 1;
static KEY: AtomicUsize = AtomicUsize::new(NO_KEY);

/// Has [`local::end_thread`] called as this thread ends. `false` if that cannot be arranged.
///
/// This uses a pthread key. The destructor of a Rust thread-local would never run if the thread
/// first came here from the destructor of another key, whereas those run again while any key has a
/// value.
pub(in crate::pool) fn watch_for_thread_end(at_end: extern "C" fn(*mut c_void)) -> bool {
    if KEY.load(Acquire) == NO_KEY {
        create_key(at_end);
    }
    let key = KEY.load(Acquire);
    // SAFETY: the key is ours, and its destructor ignores the value.
    key < DELETED_KEY
        && unsafe { libc::pthread_setspecific(key as pthread_key_t, ptr::dangling()) } == 0
}

fn create_key(at_end: extern "C" fn(*mut c_void)) {
    /// This also runs when a shared library is unloaded, after which the destructor would be gone.
    extern "C" fn at_exit() {
        // SAFETY: this is registered only once `KEY` has a key.
        unsafe { libc::pthread_key_delete(KEY.swap(DELETED_KEY, AcqRel) as pthread_key_t) };
    }
    let mut key = 0;
    // SAFETY: the first call only writes `key`, which is deleted if another thread's got in first.
    unsafe {
        if libc::pthread_key_create(&mut key, Some(at_end)) == 0 {
            match KEY.compare_exchange(NO_KEY, key as usize, AcqRel, Acquire) {
                Ok(_) => libc::atexit(at_exit),
                Err(_) => libc::pthread_key_delete(key),
            };
        }
    }
}
