//! What metering the heap costs over the 22 TPC-H queries, and how close the peak that it finds is
//! to that of a counting allocator.
//!
//! A process has one allocator, so this one starts a child for each, and has them run each query in
//! turn.

#[path = "../tests/tpch/mod.rs"]
mod tpch;

use std::alloc::{GlobalAlloc, Layout};
use std::ffi::c_char;
use std::io::{self, BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::time::Duration;
use std::{env, thread};

use cpu_time::ProcessTime;
use datafusion::execution::SessionStateBuilder;
use datafusion::physical_plan::collect;
use datafusion::prelude::{SessionConfig, SessionContext};
use memctx::{Account, Limit, Metered, Pool};
use mimalloc::MiMalloc;

const ROUNDS: usize = 7;
/// The child that counts while it reads Parquet files. The others have their tables in memory.
const ON_FILES: &str = "counted on files";

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Plain,
    Metered,
    /// Metered, and counted as well.
    Counted,
}

/// Read with `getenv`, because the first allocation comes before `main` and must not allocate.
fn mode() -> Mode {
    unsafe extern "C" {
        fn getenv(name: *const c_char) -> *const c_char;
    }
    static MODE: OnceLock<Mode> = OnceLock::new();
    // SAFETY: the name ends with a NUL, nothing changes the environment, and a value has at least its NUL.
    *MODE.get_or_init(|| match unsafe { getenv(c"HEAP".as_ptr()).as_ref() }.map(|&it| it as u8) {
        Some(b'm') => Mode::Metered,
        Some(b'c') => Mode::Counted,
        _ => Mode::Plain,
    })
}

static METERED: Metered<MiMalloc> = Metered::new(MiMalloc);
static IN_HEAP: AtomicIsize = AtomicIsize::new(0);
/// The blocks of memctx's contexts, which do not come from the global allocator. A thread samples
/// them.
static IN_BLOCKS: AtomicIsize = AtomicIsize::new(0);
static PEAK: AtomicIsize = AtomicIsize::new(0);

fn count(bytes: isize) {
    PEAK.fetch_max(IN_HEAP.fetch_add(bytes, Relaxed) + bytes + IN_BLOCKS.load(Relaxed), Relaxed);
}

struct Chosen;

macro_rules! forward {
    ($method:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?, $bytes:expr) => {
        unsafe fn $method(&self, $($argument: $type),*) $(-> $result)? {
            if mode() == Mode::Counted {
                count($bytes);
            }
            // SAFETY: the mode never changes, so the caller's promises hold for the allocator that it picks.
            unsafe {
                match mode() {
                    Mode::Plain => MiMalloc.$method($($argument),*),
                    _ => METERED.$method($($argument),*),
                }
            }
        }
    };
}

// SAFETY: every call goes to one and the same allocator.
unsafe impl GlobalAlloc for Chosen {
    forward!(alloc(layout: Layout) -> *mut u8, layout.size() as isize);
    forward!(alloc_zeroed(layout: Layout) -> *mut u8, layout.size() as isize);
    forward!(dealloc(at: *mut u8, layout: Layout), -(layout.size() as isize));
    forward!(realloc(at: *mut u8, old: Layout, new: usize) -> *mut u8, new as isize - old.size() as isize);
}

#[global_allocator]
static HEAP: Chosen = Chosen;

fn main() {
    if env::var_os("HEAP").is_some() { serve() } else { compare() }
}

fn compare() {
    let mut children = ["plain", "metered", "counted", ON_FILES].map(|heap| {
        let mut command = Command::new(env::current_exe().unwrap());
        command.env("HEAP", heap).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap()
    });
    let mut ask = |child: usize, query: usize| -> Vec<f64> {
        writeln!(children[child].stdin.as_mut().unwrap(), "{query}").unwrap();
        let answer = BufReader::new(children[child].stdout.as_mut().unwrap()).lines().next();
        answer.unwrap().unwrap().split(' ').map(|number| number.parse().unwrap()).collect()
    };
    // Nothing is timed until all four have made their tables.
    (0..4).for_each(|child| drop(ask(child, 1)));

    println!("| Query | Plain, CPU s | Metered | Peak charged / counted, MiB | From files |");
    println!("|---|--:|--:|--:|--:|");
    let mut totals = [0.0; 2];
    for query in 1..=22 {
        let mut best = [f64::MAX; 2];
        for child in [0, 1].repeat(ROUNDS) {
            best[child] = best[child].min(ask(child, query)[0]);
        }
        totals = [0, 1].map(|child| totals[child] + best[child]);
        let [in_memory, on_files] = [2, 3].map(|child| {
            let answer = ask(child, query);
            format!("{:.1} / {:.1} ({:.2}x)", answer[1], answer[2], answer[1] / answer[2])
        });
        println!("| {query} | {:.3} | {:.3} | {in_memory} | {on_files} |", best[0], best[1]);
    }
    println!("| All | {:.3} | {:.3} ({:.3}x) | | |", totals[0], totals[1], totals[1] / totals[0]);
    for mut child in children {
        assert!(child.wait().unwrap().success());
    }
}

/// Answers each query's number with its CPU seconds, and its peak in MiB as charged and as counted.
#[tokio::main]
async fn serve() {
    let server = Account::new("server", Limit::hard(8 << 30));
    let config = SessionConfig::new().with_target_partitions(4);
    let state = SessionStateBuilder::new_with_default_features().with_config(config);
    let session = memctx_datafusion::session_from(&server, state);
    let folder = tempfile::tempdir().unwrap();
    for name in tpch::TABLES {
        let table = tpch::table(&tpch::batches(name, 1.0, 8192), 4);
        if env::var("HEAP").unwrap() == ON_FILES {
            let path = format!("{}/{name}.parquet", folder.path().display());
            let rows = SessionContext::new().read_table(table).unwrap();
            rows.write_parquet(&path, Default::default(), None).await.unwrap();
            session.register_parquet(name, path, Default::default()).await.unwrap();
        } else {
            session.register_table(name, table).unwrap();
        }
    }
    for line in io::stdin().lines() {
        let sql = tpch::query(line.unwrap().parse().unwrap());
        let start = ProcessTime::now();
        let plan = session.sql(&sql).await.unwrap().create_physical_plan().await.unwrap();

        let (done, is_done) = std::sync::mpsc::channel::<()>();
        let sampler = (mode() == Mode::Counted).then(|| {
            let before = Pool::global().stats().in_use() as isize;
            thread::spawn(move || {
                while is_done.recv_timeout(Duration::from_micros(100)).is_err() {
                    IN_BLOCKS.store(Pool::global().stats().in_use() as isize - before, Relaxed);
                    count(0);
                }
                IN_BLOCKS.store(0, Relaxed);
            })
        });
        let before = IN_HEAP.load(Relaxed);
        PEAK.store(before, Relaxed);
        collect(plan.clone(), session.task_ctx()).await.unwrap();
        let (seconds, counted) = (start.elapsed().as_secs_f64(), PEAK.load(Relaxed) - before);
        if let Some(sampler) = sampler {
            done.send(()).unwrap();
            sampler.join().unwrap();
        }
        let charged = plan.metrics().unwrap().sum(|it| it.value().name() == "peak_mem_used");
        let [charged, counted] =
            [charged.unwrap().as_usize(), counted as usize].map(|it| it as f64 / 1048576.0);
        println!("{seconds} {charged} {counted}");
    }
}
