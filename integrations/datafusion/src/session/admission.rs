//! The floor that a query waits for, and the wait.

use std::pin::pin;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::physical_plan::{ExecutionPlan, ExecutionPlanProperties};
use futures::future::{Either, select};
use futures_timer::Delay;
use memctx::{Account, Limit};

use super::attempt;
use crate::patience::{Patience, TICK};
use crate::{limits, reclaim, refusal};

/// The first floor has this much for each partition of a node that holds rows. It is room for a few
/// batches, so queries that would only get in each other's way are not all let in.
const FLOOR_PER_OPERATOR: usize = 4 << 20;
/// The floor of a query that has no such node.
const LEAST_FLOOR: usize = 256 << 10;

/// The floor for the first attempt at `plan`, which could hold `most` bytes if it were alone. At
/// least two queries are let in, since nothing is known yet of what they need.
pub(super) fn first_floor(plan: &Arc<dyn ExecutionPlan>, most: usize) -> usize {
    fn operators(node: &Arc<dyn ExecutionPlan>) -> usize {
        let holds_rows = ["Aggregate", "Join", "SortExec", "Window"];
        let own = match holds_rows.iter().any(|part| node.name().contains(part)) {
            true => node.output_partitioning().partition_count(),
            false => 0,
        };
        own + node.children().into_iter().map(operators).sum::<usize>()
    }
    operators(plan).saturating_mul(FLOOR_PER_OPERATOR).max(LEAST_FLOOR).min(most / 2)
}

/// The floor for the next attempt, after one that asked for `floor` and had the account `last` was
/// starved. It at least doubles, so the query soon has all that it could have alone.
pub(super) fn next_floor(floor: usize, last: &Account) -> usize {
    floor.max(last.peak()).max(1).saturating_mul(2)
}

/// Waits for an account with `floor`, in turn with the other queries.
///
/// Memory that is held outside any query may never be freed. So when no query is running, this
/// makes do with what is free: at once if that is an eighth of the floor, and after a while even if
/// it is less.
pub(super) async fn admit(
    server: &Account,
    name: &str,
    limit: Limit,
    floor: usize,
) -> Result<Account> {
    let mut admitted = pin!(server.admit(name.to_owned(), limit, floor));
    let mut patience = Patience::default();
    loop {
        // Most queries are admitted at once, and for those no timer is made.
        let tick = pin!(async { Delay::new(TICK).await });
        if let Either::Left((account, _)) = select(&mut admitted, tick).await {
            return account.map_err(|error| refusal::exhausted(&error));
        }
        let fullest = limits::fullest(server);
        reclaim::answer_requests(fullest);
        if attempt::any_under(fullest) {
            patience = Patience::default();
            continue;
        }
        let free = server.available().min(floor);
        let enough = if patience.allows(TICK) { floor / 8 } else { LEAST_FLOOR.min(floor / 8) };
        if free >= enough
            && let Ok(account) = server.guaranteed_child(name.to_owned(), limit, free)
        {
            return Ok(account);
        }
    }
}
