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

/// A monotonic clock, good to a few milliseconds. Reading it takes a fifth of the time that reading
/// the precise clock does.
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
    // SAFETY: no command of `membarrier` reads or writes the caller's memory.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) }
}

/// Whether [`fence_other_threads`] can work. It needs Linux 4.14.
pub(in crate::pool) fn can_fence_other_threads() -> bool {
    let commands = membarrier(libc::MEMBARRIER_CMD_QUERY);
    commands > 0 && commands & c_long::from(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) != 0
}

/// Makes every other thread of the process pass a full memory barrier. `false` if that failed.
pub(in crate::pool) fn fence_other_threads() -> bool {
    // The command fails until the process has registered for it. Registering takes some
    // milliseconds, so it is put off until the first barrier is needed.
    let fence = || membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED) == 0;
    fence() || (membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) == 0 && fence())
}

const NO_KEY: usize = usize::MAX;
const DELETED_KEY: usize = usize::MAX - 1;
/// The pthread key whose destructor tells of a thread's end. It is [`NO_KEY`] until it is created,
/// and [`DELETED_KEY`] once the process has begun to exit.
static KEY: AtomicUsize = AtomicUsize::new(NO_KEY);

/// Arranges for `at_end` to be called as this thread ends. Its argument means nothing. Returns
/// `false` if that cannot be arranged. The process has one key, so every call must pass the same
/// function.
///
/// This uses a pthread key and not a Rust thread-local. A thread may first get here from the
/// destructor of another key, and then a thread-local's destructor would never be called. The
/// destructors of keys are called again for as long as any key has a value.
pub(in crate::pool) fn watch_for_thread_end(at_end: extern "C" fn(*mut c_void)) -> bool {
    if KEY.load(Acquire) == NO_KEY {
        create_key(at_end);
    }
    let key = KEY.load(Acquire);
    // SAFETY: the key came from `create_key`, and its destructor ignores the value.
    key < DELETED_KEY
        && unsafe { libc::pthread_setspecific(key as pthread_key_t, ptr::dangling()) } == 0
}

fn create_key(at_end: extern "C" fn(*mut c_void)) {
    /// Deletes the key. This is also called when a shared library is unloaded, after which the
    /// key's destructor would point to unmapped code.
    extern "C" fn at_exit() {
        // SAFETY: this is registered only once `KEY` has a key.
        unsafe { libc::pthread_key_delete(KEY.swap(DELETED_KEY, AcqRel) as pthread_key_t) };
    }
    let mut key = 0;
    // SAFETY: `pthread_key_create` only writes `key`. If another thread has stored its key first,
    // nothing else knows of this one, so it can be deleted.
    unsafe {
        if libc::pthread_key_create(&mut key, Some(at_end)) == 0 {
            match KEY.compare_exchange(NO_KEY, key as usize, AcqRel, Acquire) {
                Ok(_) => libc::atexit(at_exit),
                Err(_) => libc::pthread_key_delete(key),
            };
        }
    }
}
