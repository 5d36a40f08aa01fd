#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod connections;
mod engine;
mod jobs;
mod large_blocks;
mod mutex;
mod output;
mod resume;
mod runtime;
mod settings;
#[cfg(target_os = "linux")]
mod spill_files;
mod task;
mod tether;

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ballista_executor::execution_engine::DefaultExecutionEngine;
use ballista_executor::executor_process::ExecutorProcessConfig;
use memctx::Account;
use memctx_datafusion::metered_runtime;

use connections::Connections;
use engine::Engine;
use jobs::Jobs;

/// Makes the executor that `config` describes keep within the hard limit of `budget`.
///
/// Each job and each task gets an account under `budget`, tasks wait to be admitted, and `GROUP BY`
/// runs on memctx's engine. Make [`Metered`](memctx::Metered) the global allocator, or else only
/// what operators declare is counted. The limit is read once, by this call.
///
/// Call this after setting your own overrides, which are kept:
///
/// - Your execution engine is given the rewritten plan, and runs in the task's account.
/// - Your runtime producer's object stores, caches and disk manager are used as they are. If its memory
///   pool has a limit, that is the limit of each task. This call applies
///   [`metered_runtime`], so do not.
///
/// `memory_pool_size` is set to zero, which turns Ballista's own pools off.
///
/// ```no_run
/// use std::{alloc::System, sync::Arc};
///
/// use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
/// use memctx::{Account, Limit, Metered};
///
/// #[global_allocator]
/// static HEAP: Metered<System> = Metered::new(System);
///
/// #[tokio::main]
/// async fn main() -> ballista_core::error::Result<()> {
///     let budget = Account::new("executor", Limit::hard(4 << 30));
///     let mut config = ExecutorProcessConfig::default();
///     memctx_ballista::install(&mut config, &budget);
///     start_executor_process(Arc::new(config)).await
/// }
/// ```
pub fn install(config: &mut ExecutorProcessConfig, budget: &Account) {
    let connections = Arc::new(Connections::new(Duration::from_secs(config.client_ttl)));
    let stock = || Arc::new(DefaultExecutionEngine::with_client_pool(connections.clone())) as _;
    let inner = config.override_execution_engine.take().unwrap_or_else(stock);
    let vcores = match config.vcores {
        0 => thread::available_parallelism().map_or(1, usize::from),
        vcores => vcores,
    };
    let jobs = Arc::new(Jobs::new(&config.executor_id, budget));
    let own = config.override_runtime_producer.take();
    let produce = own.unwrap_or_else(|| runtime::producer(config, jobs.limit()));
    config.override_runtime_producer = Some(Arc::new(move |it| produce(it).map(metered_runtime)));
    config.override_execution_engine = Some(Arc::new(Engine { inner, jobs, connections, vcores }));
    config.memory_pool_size = Some(0);
}
