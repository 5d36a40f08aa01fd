//! The ways to set up a session, and timing a query in each.

use std::sync::Arc;
use std::time::Duration;

use cpu_time::ProcessTime;
use datafusion::datasource::MemTable;
use datafusion::error::{DataFusionError, Result};
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::memory_pool::{FairSpillPool, GreedyMemoryPool, MemoryPool};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use futures::TryStreamExt;
use memctx::{Account, Limit};
use memctx_datafusion::AggregateRule;

use crate::{BATCH_ROWS, PARTITIONS, tpch};

pub type Tables = Vec<(&'static str, Arc<MemTable>)>;

pub fn tpch_tables(scale: f64) -> Tables {
    let table = |name| (name, tpch::table(&tpch::batches(name, scale, BATCH_ROWS), PARTITIONS));
    tpch::TABLES.map(table).into()
}

#[derive(Clone, Copy, Debug)]
pub enum Engine {
    /// Stock DataFusion, with one of its two pools.
    Greedy,
    Fair,
    /// The rule alone, under DataFusion's greedy pool.
    Rule,
    Session,
}

impl Engine {
    pub const ALL: [Self; 4] = [Self::Greedy, Self::Fair, Self::Rule, Self::Session];

    pub fn session(self, tables: &Tables, limit: usize, partitions: usize) -> SessionContext {
        // Every engine gets the workspace for sorts that a session chooses. With DataFusion's
        // default, no sort would start under these limits.
        let config = SessionConfig::new()
            .with_target_partitions(partitions)
            .with_sort_spill_reservation_bytes((limit / (8 * partitions)).min(10 << 20));
        let state = SessionStateBuilder::new_with_default_features().with_config(config);
        let on = |state: SessionStateBuilder, pool: Arc<dyn MemoryPool>| {
            let runtime = RuntimeEnvBuilder::new().with_memory_pool(pool).build_arc().unwrap();
            SessionContext::new_with_state(state.with_runtime_env(runtime).build())
        };
        let greedy = Arc::new(GreedyMemoryPool::new(limit));
        let session = match self {
            Self::Greedy => on(state, greedy),
            Self::Fair => on(state, Arc::new(FairSpillPool::new(limit))),
            Self::Rule => {
                on(state.with_physical_optimizer_rule(Arc::new(AggregateRule::new())), greedy)
            }
            Self::Session => {
                memctx_datafusion::session_from(&Account::new("server", Limit::hard(limit)), state)
            }
        };
        for (name, table) in tables {
            session.register_table(*name, Arc::clone(table) as _).unwrap();
        }
        session
    }
}

/// Reads the whole result, and returns how many rows it had.
pub async fn count_rows(session: &SessionContext, sql: &str) -> Result<usize> {
    let batches = session.sql(sql).await?.execute_stream().await?;
    batches.try_fold(0, async |rows, batch| Ok(rows + batch.num_rows())).await
}

fn is_for_memory(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::ResourcesExhausted(_))
}

/// How one session did on a query.
#[derive(Clone, Copy, Default)]
pub struct Timing {
    /// The least CPU time of the runs that finished.
    pub best: Option<Duration>,
    pub failures: usize,
}

/// Runs `sql` in each of the sessions in turn, for some rounds, and checks that they give as many
/// rows.
pub async fn time_each(sessions: &[SessionContext], sql: &str, rounds: usize) -> Vec<Timing> {
    let (mut timings, mut expected) = (vec![Timing::default(); sessions.len()], None);
    for _ in 0..rounds {
        for (session, timing) in sessions.iter().zip(&mut timings) {
            let start = ProcessTime::now();
            match count_rows(session, sql).await {
                Ok(rows) => {
                    timing.best = timing.best.into_iter().chain([start.elapsed()]).min();
                    assert_eq!(*expected.get_or_insert(rows), rows, "{sql}");
                }
                Err(error) if is_for_memory(&error) => timing.failures += 1,
                Err(error) => panic!("{sql}: {error}"),
            }
        }
    }
    timings
}
