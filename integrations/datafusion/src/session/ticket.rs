//! A query's place in line, and one attempt from its admission to the verdict on whether to repeat
//! it.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use datafusion::common::{DataFusionError, Result};
use datafusion::execution::TaskContext;
use datafusion::execution::memory_pool::MemoryLimit;
use datafusion::execution::runtime_env::RuntimeEnv;
use datafusion::physical_plan::ExecutionPlan;
use futures::future::{AbortHandle, AbortRegistration, Abortable, Aborted, Either, select};
use futures_timer::Delay;
use memctx::{Account, Limit};

use super::attempt::{Attempt, Running};
use super::{admission, metering};
use crate::patience::TICK;
use crate::{DataFusionPool, limits, refusal};

/// The partitions of a sort together set aside at most the limit divided by this, to spill with.
/// DataFusion's default is 10 MiB each, with which no sort starts under a small limit.
const SORT_WORKSPACE_SHARE: usize = 8;

/// For how many ticks in a row a metered query may be past the limit, which gives its operators
/// time to spill.
const TICKS_OF_GRACE: usize = 10;

/// How often a query may ask for the whole limit. It is granted less if other queries are paused,
/// or if memory is held outside any query.
const TRIES_AT_THE_WHOLE_LIMIT: usize = 2;

static TICKETS: AtomicU64 = AtomicU64::new(0);

/// A place in line for a physical plan that you execute yourself, such as a task of a distributed
/// query.
///
/// The plan [shares a limit](crate#sharing-a-limit) as the queries of a [`session`](crate::session)
/// do. A session repeats a query that had to give way, whereas here that is left to you. The ticket
/// remembers how old the work is and how much memory it has needed, so use the same one again. A
/// clone serves for other work of the same kind. It has the same age, so neither is stopped for the
/// other, and each gives way by itself when it is starved.
///
/// With metering, make the plan and run it in a [`metered_runtime`](crate::metered_runtime).
///
/// ```
/// use datafusion::physical_plan::collect;
/// use datafusion::prelude::SessionContext;
/// use memctx::{Account, Limit};
/// use memctx_datafusion::Ticket;
///
/// # #[tokio::main]
/// # async fn main() -> datafusion::error::Result<()> {
/// let server = Account::new("server", Limit::hard(32 << 20));
/// let session = SessionContext::new();
/// let query = session.sql("SELECT * FROM range(1000) ORDER BY -value").await?;
///
/// let mut ticket = Ticket::new();
/// let batches = loop {
///     // A plan that has run keeps state, so each attempt needs a new one.
///     let plan = query.clone().create_physical_plan().await?;
///     let admitted = ticket.admit(&server, "task 7", &plan, &session.task_ctx()).await?;
///     if let Some(batches) = admitted.run(|context| collect(plan, context)).await? {
///         break batches;
///     }
/// };
/// assert_eq!(batches[0].num_rows(), 1000);
/// assert!(server.peak() > 0);
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Ticket {
    pub(super) number: u64,
    can_repeat: bool,
    /// The floor to ask for, once an attempt has been starved.
    raised_floor: Option<usize>,
    tries_at_the_whole: usize,
}

impl Default for Ticket {
    fn default() -> Self {
        Self::new()
    }
}

impl Ticket {
    /// Takes a ticket that is younger than all earlier ones.
    pub fn new() -> Self {
        let number = TICKETS.fetch_add(1, Relaxed) + 1;
        Self { number, can_repeat: true, raised_floor: None, tries_at_the_whole: 0 }
    }

    /// Takes a ticket for work that must run only once, such as a write to a table. That work never
    /// gives way, and takes precedence over all that can.
    pub fn unrepeatable() -> Self {
        Self { can_repeat: false, ..Self::new() }
    }

    /// Waits until `parent` has room for `plan`, and opens an account called `name` under it.
    ///
    /// The memory pool of `context` is not charged. If it has a limit, that is the new account's.
    pub async fn admit(
        &mut self,
        parent: &Account,
        name: &str,
        plan: &Arc<dyn ExecutionPlan>,
        context: &TaskContext,
    ) -> Result<Admitted<'_>> {
        let limit = match context.memory_pool().memory_limit() {
            MemoryLimit::Finite(bytes) => Limit::hard(bytes),
            _ => Limit::NONE,
        };
        let most = limits::tightest(parent).into_iter().chain(limit.hard_bytes()).min();
        let first_floor = || most.map_or(0, |most| admission::first_floor(plan, most));
        let floor = self.raised_floor.unwrap_or_else(first_floor).min(most.unwrap_or(0));
        let account = admission::admit(parent, name, limit, floor).await?;

        self.tries_at_the_whole += usize::from(Some(floor) == most);
        let could_have_more = most.is_some_and(|most| account.floor() < most)
            && self.tries_at_the_whole < TRIES_AT_THE_WHOLE_LIMIT;
        let (abort, aborted) = AbortHandle::new_pair();
        let running = Running::start(self.number, account, self.can_repeat, context, abort);
        let context = Arc::new(context_for(&running.0, context));
        Ok(Admitted { ticket: self, running, aborted, context, floor, could_have_more })
    }
}

/// A plan that [`Ticket::admit`] has let in. It keeps its floor until it has run or is dropped.
#[derive(Debug)]
#[must_use]
pub struct Admitted<'a> {
    ticket: &'a mut Ticket,
    pub(super) running: Running,
    aborted: AbortRegistration,
    context: Arc<TaskContext>,
    /// The floor that was asked for. The account may have been granted less.
    floor: usize,
    could_have_more: bool,
}

impl Admitted<'_> {
    /// The account that the plan is charged to.
    pub fn account(&self) -> &Account {
        self.running.0.account()
    }

    /// Runs `work`, which executes the plan in the context that it is given.
    ///
    /// Returns `None` if the work has given way to others, and has been dropped at some point.
    /// Admit it again with the same ticket, which then waits for at least twice the memory.
    ///
    /// # Errors
    ///
    /// Those of `work`. `ResourcesExhausted` means that it is no use to try again.
    pub async fn run<T, F>(self, work: impl FnOnce(Arc<TaskContext>) -> F) -> Result<Option<T>>
    where
        F: Future<Output = Result<T>>,
    {
        let (attempt, account) = (&self.running.0, self.running.0.account());
        let watched = async {
            let work = async { work(self.context).await };
            if !*metering::IS_ON {
                return work.await;
            }
            match select(pin!(account.metered(work)), pin!(watch_limit(attempt))).await {
                Either::Left((outcome, _)) => outcome,
                Either::Right((error, _)) => Err(error),
            }
        };
        let outcome = Abortable::new(watched, self.aborted).await;

        let can_do_better = self.could_have_more && attempt.was_crowded() && attempt.can_repeat();
        match outcome {
            Ok(Err(error)) if can_do_better && is_for_memory(&error) => {}
            Err(Aborted) => {}
            Ok(outcome) => return outcome.map(Some),
        }
        self.ticket.raised_floor = Some(admission::next_floor(self.floor, account));
        Ok(None)
    }
}

/// The caller's context, with a pool over the attempt's account.
fn context_for(attempt: &Arc<Attempt>, base: &TaskContext) -> TaskContext {
    let mut config = base.session_config().clone();
    if let Some(most) = limits::tightest(attempt.account()) {
        let share = most / (SORT_WORKSPACE_SHARE * config.target_partitions().max(1));
        let workspace = &mut config.options_mut().execution.sort_spill_reservation_bytes;
        *workspace = share.min(*workspace);
    }
    let memory_pool = Arc::new(DataFusionPool::for_attempt(attempt));
    TaskContext::new(
        base.task_id(),
        base.session_id(),
        config,
        base.scalar_functions().clone(),
        base.higher_order_functions().clone(),
        base.aggregate_functions().clone(),
        base.window_functions().clone(),
        Arc::new(RuntimeEnv { memory_pool, ..RuntimeEnv::clone(&base.runtime_env()) }),
    )
}

fn is_for_memory(error: &DataFusionError) -> bool {
    matches!(error.find_root(), DataFusionError::ResourcesExhausted(_))
}

/// Ends once the query has stayed past a limit. Metered memory is never refused, and an operator
/// that declares none of it, such as a window over a whole partition, would meet no other check.
async fn watch_limit(attempt: &Attempt) -> DataFusionError {
    let (account, mut ticks) = (attempt.account(), 0);
    loop {
        Delay::new(TICK).await;
        let Err(error) = attempt.check_metered() else {
            ticks = 0;
            continue;
        };
        ticks += 1;
        let is_far_past = limits::tightest(account).is_some_and(|most| account.used() / 2 > most);
        if ticks > TICKS_OF_GRACE || is_far_past {
            attempt.note_refusal(&error);
            return refusal::exhausted(&error);
        }
    }
}
