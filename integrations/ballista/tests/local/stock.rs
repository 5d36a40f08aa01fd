//! Ballista's own scheduler and executor.
//!
//! Cargo builds no binaries of a dependency. So the program that wants one starts itself again, and
//! calls Ballista's library with the command line and the settings that Ballista's binary would.

use std::env;
use std::process::{self, Command};
use std::sync::Arc;

use ballista_core::error::Result;
use ballista_core::object_store::{
    runtime_env_with_s3_support, session_config_with_s3_support, session_state_with_s3_support,
};
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_executor::health::spawn_health_server;
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::SchedulerConfig;
use ballista_scheduler::scheduler_process::start_server;
use clap::Parser;
use tokio::runtime::Builder;
use tracing_subscriber::EnvFilter;

const ROLE: &str = "BALLISTA_ROLE";

pub fn scheduler() -> Command {
    this_program_as("scheduler")
}

pub fn executor() -> Command {
    let mut command = this_program_as("executor");
    command.args(["--bind-host", "127.0.0.1"]);
    command
}

/// The arguments make a test program run the test `stock_process`. Ballista's options come after
/// them.
fn this_program_as(role: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.env(ROLE, role).args(["stock_process", "--exact", "--ignored", "--nocapture", "--"]);
    command
}

/// Never returns if this process was started as one of the two.
pub fn serve_if_asked() {
    let Ok(role) = env::var(ROLE) else { return };
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("info"));
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(false).init();
    // The separator stands in for the name of the program.
    let arguments = env::args().skip_while(|argument| argument != "--");
    let mut runtime = Builder::new_multi_thread();
    runtime.enable_all();
    let outcome = match role.as_str() {
        "executor" => runtime.build().unwrap().block_on(execute(arguments)),
        // The scheduler's planner recurses deeply.
        _ => runtime.thread_stack_size(32 << 20).build().unwrap().block_on(schedule(arguments)),
    };
    outcome.unwrap();
    process::exit(0);
}

async fn schedule(arguments: impl Iterator<Item = String>) -> Result<()> {
    let options = ballista_scheduler::config::Config::parse_from(arguments);
    let address = format!("{}:{}", options.bind_host, options.bind_port).parse().unwrap();
    let config = SchedulerConfig::try_from(options)?
        .with_override_config_producer(Arc::new(session_config_with_s3_support))
        .with_override_session_builder(Arc::new(session_state_with_s3_support));
    start_server(BallistaCluster::new_from_config(&config).await?, address, Arc::new(config)).await
}

async fn execute(arguments: impl Iterator<Item = String>) -> Result<()> {
    let options = ballista_executor::config::Config::parse_from(arguments);
    let address = format!("{}:{}", options.bind_host, options.bind_health_port).parse().unwrap();
    let config = ExecutorProcessConfig {
        override_config_producer: Some(Arc::new(session_config_with_s3_support)),
        override_runtime_producer: Some(Arc::new(runtime_env_with_s3_support)),
        ..options.try_into()?
    };
    let (_keep_serving, stop) = tokio::sync::oneshot::channel();
    spawn_health_server(address, config.health.clone(), stop);
    start_executor_process(Arc::new(config)).await
}
