//! A cluster of processes on 127.0.0.1, for the tests, the example and the benchmark.
#![allow(dead_code, reason = "each of the three programs uses a part")]

pub mod data;
mod process;
pub mod stock;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use ballista::prelude::{SessionConfigExt, SessionContextExt};
use ballista_core::serde::protobuf::GetJobMetricsParams;
use ballista_core::serde::protobuf::operator_metric::Metric;
use ballista_core::serde::protobuf::scheduler_grpc_client::SchedulerGrpcClient;
use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use serde_json::Value;
use tempfile::TempDir;

use process::{Process, free_port};

/// Dropping it stops the processes and removes their files.
pub struct Cluster {
    pub executors: Vec<Executor>,
    scheduler: Process,
    directory: TempDir,
}

pub struct Executor {
    pub process: Process,
    pub work_dir: PathBuf,
}

/// The bytes that a job's operators have spilled, by their own metrics.
#[derive(Default)]
pub struct Spilled {
    pub by_aggregations: u64,
    pub by_other_operators: u64,
    pub by_shuffle_writers: u64,
}

impl Cluster {
    /// Starts Ballista's own scheduler, with these further options.
    pub async fn start(options: &str) -> Self {
        let (directory, port) = (TempDir::new().unwrap(), free_port());
        let options =
            format!("--bind-host 127.0.0.1 --external-host 127.0.0.1 --bind-port {port} {options}");
        let mut command = stock::scheduler();
        command.args(options.split_whitespace());
        let log = directory.path().join("scheduler.log");
        let scheduler = Process::start(command, log, port, "/healthz").await;
        Self { executors: Vec::new(), scheduler, directory }
    }

    /// Starts `command` as an executor with these further options, and waits until it has
    /// registered.
    pub async fn add(&mut self, mut command: Command, options: &str) {
        let (id, port) = (format!("number-{}", self.executors.len() + 1), free_port());
        let work_dir = self.directory.path().join(&id);
        fs::create_dir(&work_dir).unwrap();
        let options = format!(
            "--id {id} --scheduler-host 127.0.0.1 --scheduler-port {} --bind-port {} \
             --bind-grpc-port {} --bind-health-port {port} {options}",
            self.scheduler.port,
            free_port(),
            free_port(),
        );
        // The stock executor spills into the temporary directory.
        command.args(options.split_whitespace()).arg("--work-dir").arg(&work_dir);
        command.env("TMPDIR", &work_dir);
        let process =
            Process::start(command, work_dir.with_extension("log"), port, "/readyz").await;
        self.executors.push(Executor { process, work_dir });
    }

    /// Ballista's own client, with these settings and with each Parquet table in the folder
    /// `tables`.
    pub async fn client(&self, tables: &Path, settings: &[(&str, &str)]) -> SessionContext {
        let mut config = SessionConfig::new_with_ballista();
        for (key, value) in settings {
            config.options_mut().set(key, value).unwrap();
        }
        let state = SessionStateBuilder::new_with_default_features().with_config(config).build();
        let url = format!("df://127.0.0.1:{}", self.scheduler.port);
        let client = SessionContext::remote_with_state(&url, state).await.unwrap();
        data::register(&client, tables).await;
        client
    }

    /// The id of the job that the scheduler started last.
    pub async fn last_job(&self) -> String {
        let jobs: Vec<Value> =
            serde_json::from_str(&self.scheduler.get("/api/jobs").await).unwrap();
        let last = jobs.iter().max_by_key(|job| job["start_time"].as_u64()).unwrap();
        last["job_id"].as_str().unwrap().to_owned()
    }

    pub async fn cancel(&self, job: &str) {
        self.scheduler.request(reqwest::Method::PATCH, &format!("/api/job/{job}")).await.unwrap();
    }

    pub async fn spilled(&self, job_id: String) -> Spilled {
        let url = format!("http://127.0.0.1:{}", self.scheduler.port);
        let mut scheduler = SchedulerGrpcClient::connect(url).await.unwrap();
        let job = scheduler.get_job_metrics(GetJobMetricsParams { job_id }).await.unwrap();
        let mut spilled = Spilled::default();
        for operator in job.into_inner().stages.into_iter().flat_map(|stage| stage.operators) {
            for metric in operator.metrics.into_iter().filter_map(|it| it.metric) {
                match metric {
                    Metric::SpilledBytes(bytes) if operator.operator_type == "AggregateExec" => {
                        spilled.by_aggregations += bytes;
                    }
                    Metric::SpilledBytes(bytes) => spilled.by_other_operators += bytes,
                    Metric::Count(it) if it.name == "spill_bytes" => {
                        spilled.by_shuffle_writers += it.value;
                    }
                    _ => {}
                }
            }
        }
        spilled
    }
}

impl Executor {
    /// The entries of its memory report. The first is the budget's.
    pub async fn accounts(&self) -> Vec<Value> {
        let report: Value = serde_json::from_str(&self.process.get("/memory.json").await).unwrap();
        report["entries"].as_array().unwrap().clone()
    }

    /// The most that its budget has been charged.
    pub async fn peak(&self) -> u64 {
        self.accounts().await[0]["peak"].as_u64().unwrap()
    }
}

/// Waits until `check` succeeds. If it never does, this panics with its last complaint.
pub async fn eventually(mut check: impl AsyncFnMut() -> Result<(), String>) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while let Err(complaint) = check().await {
        assert!(Instant::now() < deadline, "{complaint}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
