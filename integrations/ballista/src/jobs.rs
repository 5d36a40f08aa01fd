//! The accounts of an executor's jobs, and what it remembers of tasks that gave way.

use std::collections::VecDeque;
use std::iter;
use std::sync::{Arc, Mutex, Weak};

use ballista_core::JobId;
use memctx::{Account, Limit};
use memctx_datafusion::Ticket;

use crate::mutex::lock;

/// Tasks are refused memory this many quarters of the way to the budget's limit. The rest is for
/// what they allocate without asking, such as a block of a shuffle or a row group of a Parquet
/// file.
const QUARTERS_FOR_JOBS: usize = 3;

/// An engine is not told when a job ends, so it keeps this many of the latest tickets. If one is
/// forgotten too soon, a task of its stage merely has to give way again.
const TICKETS_KEPT: usize = 1024;

/// A job, and the number of one of its stages.
pub(crate) type Stage = (JobId, usize);

#[derive(Debug)]
pub(crate) struct Jobs {
    pub(crate) executor_id: String,
    /// The parent of the jobs' accounts.
    account: Account,
    /// The accounts of the jobs that have a task here.
    open: Mutex<Vec<Weak<Account>>>,
    /// For each stage, the ticket of the last task that gave way. The latest is at the front.
    tickets: Mutex<VecDeque<(Stage, Ticket)>>,
}

impl Jobs {
    pub(crate) fn new(executor_id: &str, budget: &Account) -> Self {
        let levels = iter::successors(Some(budget), |level| level.parent());
        let tightest = levels.filter_map(|level| level.limit().hard_bytes()).min();
        let limit = tightest.map_or(Limit::NONE, |it| Limit::hard(it / 4 * QUARTERS_FOR_JOBS));
        Self {
            executor_id: executor_id.to_owned(),
            account: budget.child("jobs", limit),
            open: Mutex::default(),
            tickets: Mutex::default(),
        }
    }

    /// The bytes that all jobs together may ask for, or `usize::MAX`.
    pub(crate) fn limit(&self) -> usize {
        self.account.limit().hard_bytes().unwrap_or(usize::MAX)
    }

    /// The account of a job. All its tasks get the same one, for as long as any of them holds it.
    pub(crate) fn account_of(&self, job: &JobId) -> Arc<Account> {
        let name = format!("job {job}");
        let mut open = lock(&self.open);
        open.retain(|account| account.strong_count() > 0);
        let found = open.iter().filter_map(Weak::upgrade).find(|account| account.name() == name);
        found.unwrap_or_else(|| {
            let account = Arc::new(self.account.child(name, Limit::NONE));
            open.push(Arc::downgrade(&account));
            account
        })
    }

    /// The scheduler gives a repeated task a new number, and may deal its partitions out
    /// differently. So once a task has given way, all later ones of its stage start from its
    /// ticket.
    pub(crate) fn ticket_for(&self, stage: &Stage) -> Ticket {
        let tickets = lock(&self.tickets);
        let kept = tickets.iter().find(|(known, _)| known == stage);
        kept.map_or_else(Ticket::new, |(_, ticket)| ticket.clone())
    }

    pub(crate) fn keep_ticket(&self, stage: &Stage, ticket: Ticket) {
        let mut tickets = lock(&self.tickets);
        tickets.retain(|(known, _)| known != stage);
        tickets.push_front((stage.clone(), ticket));
        tickets.truncate(TICKETS_KEPT);
    }
}
