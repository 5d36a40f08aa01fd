//! A session whose queries share one account, and wait for each other instead of failing.
//!
//! The `planner` puts a node from `exec` at the root of each plan. When that is executed, `run`
//! takes a `ticket`, with which it waits for `admission` and drives an `attempt`. It repeats both
//! if the query is starved, with a new plan from the `recipe`.

mod admission;
mod attempt;
mod exec;
mod local_files;
mod metering;
mod planner;
mod recipe;
mod run;
mod ticket;

use std::sync::Arc;

use datafusion::execution::SessionStateBuilder;
use datafusion::prelude::SessionContext;
use memctx::Account;

pub(crate) use attempt::Attempt;
pub use metering::metered_runtime;
use planner::Planner;
pub use ticket::{Admitted, Ticket};

use crate::AggregateRule;

/// A DataFusion session whose queries together keep within the limits of `server`.
///
/// Each query waits to be admitted, gets an account under `server`, and runs `GROUP BY` through
/// [`AggregateRule`]. If [`Metered`](memctx::Metered) is the global allocator, all that a query's
/// tasks allocate is charged to it. Any number of sessions can share one account. The
/// [crate's manual](crate#sharing-a-limit) tells what happens when memory runs short.
///
/// A query is admitted and repeated as a whole, so its result always has one partition.
///
/// ```
/// use memctx::{Account, Limit};
///
/// # #[tokio::main]
/// # async fn main() -> datafusion::error::Result<()> {
/// let server = Account::new("server", Limit::hard(32 << 20));
/// let session = memctx_datafusion::session(&server);
///
/// let count = async |sql| session.sql(sql).await?.count().await;
/// let (first, second) = tokio::try_join!(
///     count("SELECT value % 1000, max(value) FROM range(100000) GROUP BY 1"),
///     count("SELECT DISTINCT value % 7 FROM range(100000)"),
/// )?;
/// assert_eq!((first, second), (1000, 7));
/// assert!(server.peak() > 0);
/// # Ok(())
/// # }
/// ```
pub fn session(server: &Account) -> SessionContext {
    session_from(server, SessionStateBuilder::new_with_default_features())
}

/// As [`session`], with your own configuration, functions, rules, query planner and runtime.
///
/// The runtime's memory pool is not charged. If it has a limit, that is the hard limit of each
/// query.
///
/// ```
/// use datafusion::execution::SessionStateBuilder;
/// use datafusion::execution::runtime_env::RuntimeEnvBuilder;
/// use datafusion::prelude::SessionConfig;
/// use memctx::{Account, Limit};
///
/// let server = Account::new("server", Limit::hard(8 << 30));
/// let state = SessionStateBuilder::new_with_default_features()
///     .with_config(SessionConfig::new().with_target_partitions(4))
///     .with_runtime_env(RuntimeEnvBuilder::new().with_memory_limit(1 << 30, 1.0).build_arc()?);
/// let session = memctx_datafusion::session_from(&server, state);
/// assert_eq!(session.copied_config().target_partitions(), 4);
/// # Ok::<(), datafusion::error::DataFusionError>(())
/// ```
pub fn session_from(server: &Account, mut state: SessionStateBuilder) -> SessionContext {
    let runtime = state.runtime_env().get_or_insert_default();
    *runtime = metered_runtime(Arc::clone(runtime));
    let planner = Planner::new(server.clone(), state.query_planner().take());
    let state = state
        .with_physical_optimizer_rule(Arc::new(AggregateRule::new()))
        .with_query_planner(Arc::new(planner));
    SessionContext::new_with_state(state.build())
}
