//! A Ballista executor that keeps within one memory limit. It takes the stock executor's options.

use std::alloc::System;
use std::error::Error;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;

use axum::http::StatusCode;
use axum::routing::get;
use axum::{Json, Router};
use ballista_core::config::LogRotationPolicy;
use ballista_core::object_store::{runtime_env_with_s3_support, session_config_with_s3_support};
use ballista_executor::config::Config;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_executor::health::ExecutorHealth;
use clap::{CommandFactory, FromArgMatches};
use datafusion::execution::runtime_env::RuntimeEnv;
use memctx::{Account, Limit, Metered, Pool};
use memctx_datafusion::metered_runtime;
use tokio::net::TcpListener;
use tracing_appender::rolling::{RollingFileAppender, Rotation};
use tracing_subscriber::EnvFilter;

/// The stock executor has mimalloc. That is little faster here, and keeps several times the limit
/// resident.
#[global_allocator]
static HEAP: Metered<System> = Metered::new(System);

/// Hardly any task fits in less, and a smaller number has probably lost its unit.
pub const SMALLEST_LIMIT: u64 = 1 << 20;

/// The freed blocks that memctx keeps for reuse are charged to no one, so they are held to the
/// limit divided by this.
const BLOCK_CACHE_SHARE: usize = 8;

/// A task runs one partition for each vcore at once, and a scan of an ordinary Parquet file needs
/// about this much. By default the executor offers no more vcores than its limit has room for.
const BYTES_PER_VCORE: usize = 64 << 20;

/// Runs the executor until it is told to stop. The `cluster` example calls this too.
pub fn main() -> ExitCode {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    limit_malloc_arenas();
    let Err(error) = run(options()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// glibc makes up to eight arenas for each core, and memory that is freed in one does not serve
/// another. Most of the executor's threads only wait for files, so one for each core is enough.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn limit_malloc_arenas() {
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        // SAFETY: the call takes no pointer, and no other thread is using the allocator yet.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, cores() as libc::c_int) };
    }
}

fn options() -> Config {
    let command = Config::command()
        .name("memctx-executor")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .mut_arg("bind_host", |arg| arg.default_value("127.0.0.1"))
        .mut_arg("memory_pool_size", |arg| {
            arg.long("memory-limit").visible_alias("memory-pool-size").value_name("SIZE").help(
                "The memory for all jobs together, such as 8GiB, or 0 for no limit. Without it, \
                 --memory-pool-fraction applies.",
            )
        })
        .mut_arg("vcores", |arg| {
            arg.help("Cores to offer the scheduler. With 0, all, but at most one for each 64 MiB of the limit.")
        })
        .mut_arg("bind_health_port", |arg| {
            arg.help("HTTP port for /healthz, /readyz, and the reports /memory and /memory.json.")
        });
    Config::from_arg_matches(&command.get_matches()).unwrap_or_else(|error| error.exit())
}

#[tokio::main]
async fn run(mut options: Config) -> Result<(), Box<dyn Error>> {
    let budget = Account::new("executor", limit(&options)?);
    if let Some(bytes) = budget.limit().hard_bytes() {
        Pool::global().set_cache_cap(bytes / BLOCK_CACHE_SHARE);
        if options.vcores == 0 {
            options.vcores = (bytes / BYTES_PER_VCORE).clamp(1, cores());
        }
    }
    let address = format!("{}:{}", options.bind_host, options.bind_health_port);
    let listener = TcpListener::bind(&address)
        .await
        .map_err(|error| format!("cannot listen on {address} (--bind-health-port): {error}"))?;

    let mut config = ExecutorProcessConfig::try_from(options)?;
    start_logging(&config)?;
    memctx_ballista::install(&mut config, &budget);
    add_s3(&mut config);
    log::info!(
        "memctx takes the place of the memory pool. Its report is at http://{address}/memory"
    );

    let server = axum::serve(listener, routes(config.health.clone(), budget));
    tokio::select! {
        outcome = start_executor_process(Arc::new(config)) => Ok(outcome?),
        outcome = server => Ok(outcome?),
    }
}

fn limit(options: &Config) -> Result<Limit, Box<dyn Error>> {
    Ok(match options.memory_pool_size {
        None => Limit::fraction_of_memory(options.memory_pool_fraction)?,
        Some(0) => Limit::NONE,
        Some(bytes @ ..SMALLEST_LIMIT) => {
            Err(format!("--memory-limit is {bytes} bytes; give at least 1MiB, with its unit"))?
        }
        Some(bytes) => Limit::hard(bytes.try_into()?),
    })
}

/// Lets tasks read from S3 and HTTP, as the stock binary does.
fn add_s3(config: &mut ExecutorProcessConfig) {
    let installed = config.override_runtime_producer.take().expect("`install` sets a producer");
    config.override_config_producer = Some(Arc::new(session_config_with_s3_support));
    config.override_runtime_producer = Some(Arc::new(move |session| {
        let with_s3 = metered_runtime(runtime_env_with_s3_support(session)?);
        let stores = Arc::clone(&with_s3.object_store_registry);
        let runtime = Arc::unwrap_or_clone(installed(session)?);
        Ok(Arc::new(RuntimeEnv { object_store_registry: stores, ..runtime }))
    }));
}

fn start_logging(config: &ExecutorProcessConfig) -> Result<(), Box<dyn Error>> {
    let filter = EnvFilter::try_from_default_env()
        .unwrap_or_else(|_| EnvFilter::new(&config.special_mod_log_level));
    let logger = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_ansi(false)
        .with_thread_ids(config.print_thread_info)
        .with_thread_names(config.print_thread_info);
    let Some(directory) = &config.log_dir else {
        logger.init();
        return Ok(());
    };
    let files = RollingFileAppender::builder()
        .filename_prefix(config.log_file_name_prefix())
        .rotation(match config.log_rotation_policy {
            LogRotationPolicy::Minutely => Rotation::MINUTELY,
            LogRotationPolicy::Hourly => Rotation::HOURLY,
            LogRotationPolicy::Daily => Rotation::DAILY,
            LogRotationPolicy::Never => Rotation::NEVER,
        });
    logger.with_writer(files.build(directory)?).init();
    Ok(())
}

/// The stock executor's two probes, and the memory report. Ballista's own server takes no more
/// routes.
fn routes(health: ExecutorHealth, budget: Account) -> Router {
    let readiness = async move || match health.is_ready() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "the scheduler has not answered\n"),
    };
    let same_budget = budget.clone();
    Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(readiness))
        .route("/memory", get(async move || budget.report().to_string()))
        .route("/memory.json", get(async move || Json(same_budget.report())))
}
