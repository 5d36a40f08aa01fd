//! What the tests share.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    env,
    process::{Command, Output},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
};

use memctx::{Account, Budget, Kind, Limit, Metered, Root};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Divides the size of the longest tests where every operation is slow.
pub fn scaled(count: usize) -> usize {
    if cfg!(memctx_asan) || env::var_os("MEMCTX_SHORT_TESTS").is_some() {
        count / 20
    } else {
        count
    }
}

pub fn layout(size: usize, align: usize) -> Layout {
    Layout::from_size_align(size, align).unwrap()
}

pub fn limited<K: Kind>(kind: K, limit: Limit) -> (Account, Root<K>) {
    let account = Account::new("budget", limit);
    let root = Root::builder("work", kind).account(&account).build().unwrap();
    (account, root)
}

/// How many requests wait at or below `account`.
pub fn waiters(account: &Account) -> usize {
    account.report().entries().iter().map(|entry| entry.waiters.len()).sum()
}

/// A budget that counts its calls, and can run a test's code inside one.
#[derive(Default)]
pub struct Host {
    limit: usize,
    drawn: AtomicUsize,
    calls: AtomicUsize,
    on_next_call: Mutex<Option<Box<dyn FnOnce() + Send>>>,
}

impl Host {
    pub fn with_limit(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, ..Self::default() })
    }

    pub fn drawn(&self) -> usize {
        self.drawn.load(SeqCst)
    }

    pub fn calls(&self) -> usize {
        self.calls.load(SeqCst)
    }

    pub fn on_next_call(&self, action: impl FnOnce() + Send + 'static) {
        *self.on_next_call.lock().unwrap() = Some(Box::new(action));
    }

    fn called(&self) {
        self.calls.fetch_add(1, SeqCst);
        let action = self.on_next_call.lock().unwrap().take();
        action.into_iter().for_each(|action| action());
    }
}

impl Budget for Host {
    fn try_grow(&self, bytes: usize) -> bool {
        self.called();
        let grow = |drawn: usize| drawn.checked_add(bytes).filter(|&drawn| drawn <= self.limit);
        self.drawn.fetch_update(SeqCst, SeqCst, grow).is_ok()
    }

    fn force_grow(&self, bytes: usize) {
        self.called();
        self.drawn.fetch_add(bytes, SeqCst);
    }

    fn shrink(&self, bytes: usize) {
        self.called();
        self.drawn.fetch_sub(bytes, SeqCst);
    }
}

/// Turns functions that take any kind into a test for each kind.
macro_rules! for_each_kind {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            #[test]
            fn alloc_set() {
                super::$test(memctx::AllocSet::new());
            }
            #[test]
            fn slab() {
                super::$test(memctx::Slab::new(std::alloc::Layout::new::<[u64; 8]>()));
            }
            #[test]
            fn generation() {
                super::$test(memctx::Generation::new());
            }
            #[test]
            fn bump() {
                super::$test(memctx::Bump::new());
            }
        }
    )*};
}
pub(crate) use for_each_kind;

/// Records events in order.
#[derive(Clone, Default)]
pub struct Log(Arc<Mutex<Vec<&'static str>>>);

impl Log {
    pub fn entry(&self, event: &'static str) -> impl FnOnce() + Send + 'static {
        let log = self.clone();
        move || log.0.lock().unwrap().push(event)
    }

    pub fn take(&self) -> Vec<&'static str> {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

const ALONE: &str = "MEMCTX_TEST_ALONE";

/// Runs `body` in a new process in which the calling test is the only one, and returns its output.
pub fn in_subprocess(body: impl FnOnce()) -> Output {
    if env::var_os(ALONE).is_some() {
        body();
        std::process::exit(0);
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--nocapture", "--test-threads=2"]);
    command.env(ALONE, "1").output().unwrap()
}

/// Runs a test that needs the global pool, or the process's limits, to itself.
pub fn alone(body: impl FnOnce()) {
    let output = in_subprocess(|| {
        body();
        println!("ran to its end");
    });
    let finished = String::from_utf8_lossy(&output.stdout).contains("ran to its end");
    assert!(output.status.success() && finished, "{}", String::from_utf8_lossy(&output.stderr));
}

thread_local! {
    static HEAP_CALLS: Cell<usize> = const { Cell::new(0) };
    static HEAP_FREES: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: it only counts, and passes each call on.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP_CALLS.set(HEAP_CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, chunk: *mut u8, layout: Layout) {
        HEAP_FREES.set(HEAP_FREES.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(chunk, layout) }
    }
}

#[global_allocator]
static HEAP: Metered<Counting> = Metered::new(Counting);

/// How often `work` calls the global allocator.
pub fn heap_allocations(work: impl FnOnce()) -> usize {
    let before = HEAP_CALLS.get();
    work();
    HEAP_CALLS.get() - before
}

/// How many of its heap allocations `work` does not free.
pub fn heap_leaks(work: impl FnOnce()) -> usize {
    let before = HEAP_FREES.get();
    heap_allocations(work) - (HEAP_FREES.get() - before)
}
