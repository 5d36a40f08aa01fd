//! The pool's mappings, under the limits and settings that a process can have. A test that changes
//! or measures the whole process runs in one of its own.

use std::{
    collections::HashSet,
    fs,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use memctx::{AllocSet, Context, Limit, Pool, Reason, Root, allocator_api2::vec::Vec as CxVec};

use super::{on, query};
use crate::support::{KIB, MIB, alone, layout, limited};

const HUGE_PAGE: usize = 2 * MIB;

fn status_bytes(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() * KIB
}

/// The resident memory that no file backs, which is the only kind that a pool maps.
///
/// `VmRSS` would also count this program's code. That grows by megabytes as a test runs, and by how
/// many depends on the state of the page cache.
fn resident_bytes() -> usize {
    status_bytes("RssAnon:")
}

fn page_size() -> usize {
    // SAFETY: this only reads a setting.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// Sets a resource limit. The C libraries disagree on the type of `resource`.
macro_rules! set_rlimit {
    ($resource:expr, $bytes:expr) => {{
        let most = $bytes as libc::rlim_t;
        let limit = libc::rlimit { rlim_cur: most, rlim_max: most };
        // SAFETY: this only reads the struct.
        assert_eq!(unsafe { libc::setrlimit($resource, &limit) }, 0);
    }};
}

/// Has the kernel ignore advice for huge pages, so that memory which is not written costs nothing.
fn turn_huge_pages_off_for_the_process() {
    // SAFETY: this changes only a setting.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1, 0, 0, 0) }, 0);
}

fn lock_future_mappings() {
    // SAFETY: this changes only a setting.
    assert_eq!(unsafe { libc::mlockall(libc::MCL_FUTURE) }, 0);
}

/// Makes a spike of `units` times 2 MiB in one context, and calls `survive` after each 2 MiB.
fn spike(units: usize, mut survive: impl FnMut()) {
    let cx = on(Pool::global());
    for _ in 0..units {
        (0..32).for_each(|_| _ = cx.alloc_layout(layout(63 * KIB, 8)));
        survive();
    }
}

#[test]
fn a_forked_child_can_use_the_pools_that_other_threads_were_using() {
    alone(|| {
        let (pools, is_done) = ([Pool::global().clone(), Pool::new()], AtomicBool::new(false));
        pools.iter().for_each(|pool| pool.set_cache_cap(2 * MIB));
        let work = || pools.iter().for_each(|pool| drop((query(pool), pool.stats())));
        let fork = |_| {
            // SAFETY: the child uses only the pools and malloc, and leaves without unwinding.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    libc::alarm(20);
                    work();
                    pools.iter().for_each(Pool::trim);
                    libc::_exit(0);
                }
                let mut status = -1;
                libc::waitpid(child, &mut status, 0);
                status
            }
        };
        let failure = thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    while !is_done.load(Relaxed) {
                        work();
                    }
                });
            }
            let failure = (0..100).map(fork).find(|&status| status != 0);
            is_done.store(true, Relaxed);
            failure
        });
        assert_eq!(failure, None);
    });
}

#[test]
fn small_contexts_that_outlive_a_spike_keep_few_huge_pages() {
    alone(|| {
        let (before, mut survivors) = (resident_bytes(), Vec::new());
        spike(250, || survivors.push(on(Pool::global())));
        Pool::global().trim();
        let address = |root: &Root| std::ptr::from_ref::<Context>(root).addr();
        let huge_pages: HashSet<_> =
            survivors.iter().map(|root| address(root) / HUGE_PAGE).collect();
        assert_eq!(huge_pages.len(), 1);
        let left = resident_bytes().saturating_sub(before);
        assert!(left < 4 * MIB, "{left}");
    });
}

#[test]
fn survivors_that_are_spread_over_a_spike_leave_the_data_limit_to_large_chunks() {
    alone(|| {
        turn_huge_pages_off_for_the_process();
        set_rlimit!(libc::RLIMIT_DATA, 1024 * MIB);
        let survivors = on(Pool::global());
        spike(450, || _ = survivors.alloc([7u8; 27 * KIB]));
        assert!(survivors.held() > 12 * MIB);

        let cx = on(Pool::global());
        let chunks = std::iter::from_fn(|| cx.try_alloc_layout(layout(4 * MIB, 8)).ok()).count();
        assert!(chunks * 4 >= 900, "{chunks}");
        assert_eq!(cx.last_refusal().unwrap().reason(), Reason::System);

        drop((cx, survivors));
        Pool::global().trim();
        assert!(status_bytes("VmData:") < 32 * MIB);
    });
}

/// Makes small contexts, and uses a few blocks of each size that goes in a unit.
fn assert_small_work_succeeds() {
    let cx = on(Pool::global());
    for size in [100, 3000, 20 * KIB, 100 * KIB] {
        let child = cx.child("work", AllocSet::new()).unwrap().keep();
        assert_eq!(child.try_alloc_slice_fill_with(size, |_| 7u8).unwrap()[size - 1], 7);
    }
    drop(cx);
    assert_eq!(Pool::global().stats().in_use(), 0);
}

#[test]
fn contexts_work_with_8_mib_of_address_space_left() {
    alone(|| {
        set_rlimit!(libc::RLIMIT_AS, status_bytes("VmSize:") + 8 * MIB);
        assert_small_work_succeeds();
    });
}

#[test]
fn contexts_work_with_too_little_address_space_for_a_unit() {
    alone(|| {
        set_rlimit!(libc::RLIMIT_AS, status_bytes("VmSize:") + MIB);
        assert_small_work_succeeds();
    });
}

#[test]
fn contexts_work_under_mlockall_with_the_usual_limit() {
    alone(|| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: this only writes the struct.
        unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
        set_rlimit!(libc::RLIMIT_MEMLOCK, limit.rlim_max.min(8 << 20));
        // SAFETY: this changes only the process's user, if it is root, to whom the limit does not
        // apply.
        unsafe { libc::setuid(65534) };
        lock_future_mappings();
        assert_small_work_succeeds();
    });
}

#[test]
fn a_trim_returns_locked_memory() {
    alone(|| {
        let (before, pool) = (resident_bytes(), Pool::global());
        lock_future_mappings();
        // Unless this runs as root, the limit on locked memory ends the spike early.
        let (cx, survivors) = (on(pool), on(pool));
        while cx.held() < 400 * MIB && status_bytes("VmLck:") >= cx.held() {
            if (0..8).any(|_| cx.try_alloc_layout(layout(127 * KIB, 8)).is_err()) {
                break;
            }
            _ = survivors.try_alloc([7u8; 17 * KIB]);
        }
        let peak = resident_bytes() - before;
        drop(cx);
        pool.trim();
        let left = resident_bytes().saturating_sub(before);
        assert!(left < survivors.held() + peak / 4, "{left} of {peak}");
    });
}

#[test]
fn many_large_chunks_take_few_mappings() {
    alone(|| {
        turn_huge_pages_off_for_the_process();
        let cx = on(Pool::global());
        (0..10_000).for_each(|_| _ = cx.alloc_layout(layout(2 * MIB, 8)));
        let mappings = fs::read_to_string("/proc/self/maps").unwrap().lines().count();
        assert!(mappings < 1000, "{mappings}");
    });
}

#[test]
fn a_vec_that_doubles_stays_aligned_to_its_huge_pages() {
    alone(|| {
        let cx = on(Pool::global());
        let (mut bytes, mut obstacles) = (CxVec::<u8, _>::new_in(&cx), Vec::new());
        for len in (2..=8).map(|doublings| MIB << doublings) {
            bytes.reserve_exact(len - bytes.len());
            bytes.push(len.ilog2() as u8);
            // A chunk starts in the first page of its block.
            assert!(bytes.as_ptr().addr() % HUGE_PAGE < 4 * KIB);
            obstacles.push(Vec::<u8>::with_capacity(33 * MIB + 5 * KIB));
        }
        assert_eq!(bytes, [22, 23, 24, 25, 26, 27, 28]);
    });
}

#[test]
fn a_vec_with_a_locked_page_grows_within_the_same_limits() {
    alone(|| {
        Pool::global().set_limit(Some(40 * MIB));
        let (account, cx) = limited(AllocSet::new(), Limit::hard(40 * MIB));
        let mut words = CxVec::with_capacity_in(3 * MIB, &cx);
        words.extend(0..3 * MIB as u64);
        // SAFETY: the address is in the vector.
        assert_eq!(unsafe { libc::mlock(words[MIB..].as_ptr().cast(), 1) }, 0);
        words.try_reserve_exact(MIB).unwrap();
        assert!(words.iter().copied().eq(0..3 * MIB as u64) && account.peak() <= 40 * MIB);
        assert_eq!(Pool::global().stats().in_use(), cx.held());
    });
}

#[test]
fn a_vec_grows_with_any_amount_of_address_space_beyond_its_growth() {
    alone(|| {
        let cx = on(Pool::global());
        let mapped = status_bytes("VmSize:");
        // A limit can only be lowered.
        for room in (9..32).rev().map(|steps| steps * 16 * MIB) {
            set_rlimit!(libc::RLIMIT_AS, mapped + room);
            let mut bytes = CxVec::with_capacity_in(64 * MIB, &cx);
            bytes.push(7u8);
            bytes.try_reserve_exact(128 * MIB).unwrap();
            assert_eq!(bytes, [7]);
            drop(bytes);
            Pool::global().trim();
            assert!(status_bytes("VmSize:") < mapped + 4 * MIB, "with {room} bytes of room");
        }
    });
}

/// The kernel's flags for the mapping around `addr`.
fn mapping_flags(addr: usize) -> String {
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let is_around = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(
            (usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
                .contains(&addr),
        )
    };
    let mut mapping = smaps.lines().skip_while(|line| is_around(line) != Some(true));
    mapping.find(|line| line.starts_with("VmFlags:")).unwrap().to_owned()
}

#[test]
fn a_pool_asks_for_huge_pages_unless_they_are_turned_off() {
    let kernel_has_them = fs::exists("/sys/kernel/mm/transparent_hugepage").unwrap();
    alone(|| {
        for enabled in [true, false] {
            let pool = Pool::new();
            pool.set_huge_pages(enabled);
            let cx = on(&pool);
            for size in [100 * KIB, 1600 * KIB, 5 * MIB] {
                let [.., last] = [(); 40].map(|()| cx.alloc_layout(layout(size, 8)));
                let is_asked = mapping_flags(last.addr().get()).contains(" hg");
                assert_eq!(
                    is_asked,
                    enabled && kernel_has_them && page_size() == 4 * KIB,
                    "{size}"
                );
            }
        }
    });
}

#[test]
fn when_the_system_refuses_the_pool_trims_and_tries_again() {
    alone(|| {
        on(Pool::global()).alloc_layout(layout(120 * MIB, 8));
        set_rlimit!(libc::RLIMIT_AS, status_bytes("VmSize:") + 20 * MIB);

        let cx = on(Pool::global());
        cx.try_alloc_layout(layout(100 * MIB, 8)).unwrap();
        assert_eq!(cx.try_alloc_layout(layout(100 * MIB, 8)).unwrap_err().reason(), Reason::System);
    });
}

#[test]
fn a_very_large_chunk_grows_without_a_second_block() {
    let (account, cx) = limited(AllocSet::new(), Limit::hard(40 * MIB));
    let mut bytes = CxVec::with_capacity_in(30 * MIB, &cx);
    bytes.push(7u8);
    bytes.try_reserve_exact(39 * MIB).unwrap();
    assert!(bytes[0] == 7 && account.peak() <= 40 * MIB);
}

#[test]
fn fresh_pages_are_not_touched_to_zero_them() {
    use memctx::allocator_api2::alloc::Allocator;
    let (cx, pages) = (on(&Pool::new()), 16 * KIB);
    let chunk = (&cx).allocate_zeroed(layout(pages * 4096, 4096)).unwrap();
    let mut resident = vec![0u8; pages];
    let (start, len) = (chunk.cast().as_ptr(), chunk.len());
    // SAFETY: the chunk is mapped, and the vector has a byte for each of its pages.
    assert_eq!(unsafe { libc::mincore(start, len, resident.as_mut_ptr()) }, 0);
    let touched = resident.iter().filter(|&&page| page & 1 == 1).count();
    assert!(touched <= 512, "{touched}");
}
