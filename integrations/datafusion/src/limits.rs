//! The limits of an account and its ancestors, taken together.

use std::cmp::Reverse;
use std::iter;

use memctx::Account;

/// The smallest hard limit that applies to `account`.
pub(crate) fn tightest(account: &Account) -> Option<usize> {
    hard_limits(account).map(|(_, limit)| limit).min()
}

/// The most by which `account` or an ancestor is past its hard limit, or zero.
pub(crate) fn excess(account: &Account) -> usize {
    hard_limits(account).map(|(level, limit)| level.used().saturating_sub(limit)).max().unwrap_or(0)
}

/// Whether `account` adds to a total that is past its soft limit. Bytes within a floor do not.
pub(crate) fn past_soft(account: &Account) -> bool {
    levels(account)
        .find(|level| level.is_over_soft_limit() || level.used() <= level.floor())
        .is_some_and(Account::is_over_soft_limit)
}

/// The account at or above `account` that has the least room under its hard limit. It is the one
/// that refuses, unless a floor intervenes. Of two with equal room it is the higher.
pub(crate) fn fullest(account: &Account) -> &Account {
    let room = |(level, limit): &(&Account, usize)| Reverse(limit.saturating_sub(level.used()));
    hard_limits(account).max_by_key(room).map_or(account, |(level, _)| level)
}

/// Whether `account` is `top` or one of its descendants.
pub(crate) fn is_under(account: &Account, top: &Account) -> bool {
    levels(account).any(|level| level == top)
}

fn levels(account: &Account) -> impl Iterator<Item = &Account> {
    iter::successors(Some(account), |level| level.parent())
}

fn hard_limits(account: &Account) -> impl Iterator<Item = (&Account, usize)> {
    levels(account).filter_map(|level| Some((level, level.limit().hard_bytes()?)))
}
