//! `install` on an executor that has overrides of its own.

use std::sync::{Arc, Mutex};

use ballista_core::JobId;
use ballista_core::execution_plans::ShuffleWriterExec;
use ballista_executor::execution_engine::{
    DefaultExecutionEngine, ExecutionEngine, QueryStageExecutor,
};
use ballista_executor::executor_process::ExecutorProcessConfig;
use datafusion::common::Result;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::physical_plan::{ExecutionPlan, displayable};
use datafusion::prelude::{SessionConfig, SessionContext};
use memctx::{Account, Limit};

/// Remembers the last plan that it was given.
#[derive(Default)]
struct OwnEngine(Mutex<String>);

impl ExecutionEngine for OwnEngine {
    fn create_query_stage_exec(
        &self,
        job: JobId,
        stage: usize,
        task: usize,
        partitions: Vec<usize>,
        plan: Arc<dyn ExecutionPlan>,
        work_dir: &str,
        config: &SessionConfig,
    ) -> Result<Arc<dyn QueryStageExecutor>> {
        *self.0.lock().unwrap() = displayable(&*plan).indent(false).to_string();
        let stock = DefaultExecutionEngine::new();
        stock.create_query_stage_exec(job, stage, task, partitions, plan, work_dir, config)
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_engine_and_a_runtime_of_one_s_own_are_kept() -> Result<()> {
    let (own, folder) = (Arc::new(OwnEngine::default()), tempfile::tempdir()?);
    let mut config = ExecutorProcessConfig {
        override_execution_engine: Some(own.clone()),
        override_runtime_producer: Some(Arc::new(|_| {
            RuntimeEnvBuilder::new().with_memory_limit(2 << 20, 1.0).build_arc()
        })),
        ..Default::default()
    };
    let budget = Account::new("executor", Limit::hard(64 << 20));
    memctx_ballista::install(&mut config, &budget);
    assert_eq!(config.memory_pool_size, Some(0));

    // These settings have none of Ballista's.
    let settings = SessionConfig::new().with_target_partitions(1);
    let runtime = config.override_runtime_producer.unwrap()(&settings)?;
    let session = SessionContext::new_with_config_rt(settings.clone(), runtime);
    let query = session.sql("SELECT value * 7 % 200000, count(*) FROM range(200000) GROUP BY 1");
    let plan = query.await?.create_physical_plan().await?;
    let (job, work_dir) = (JobId::from("j".to_owned()), folder.path().to_str().unwrap());
    let writer = Arc::new(ShuffleWriterExec::try_new(job.clone(), 0, plan, work_dir.to_owned())?);
    let engine = config.override_execution_engine.unwrap();
    let task = engine.create_query_stage_exec(job, 0, 0, vec![0], writer, work_dir, &settings)?;

    assert_eq!(task.execute_query_stage(0, session.task_ctx()).await?[0].num_rows, 200_000);
    assert!(own.0.lock().unwrap().contains("MemctxAggregateExec"));
    assert!((1..=2 << 20).contains(&budget.peak()), "{}", budget.report());
    Ok(())
}
