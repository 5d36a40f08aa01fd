//! Reports on the account tree.

use super::Account;
use crate::report::{Holder, Report, ReportEntry};

impl Account {
    /// A snapshot of this account and its descendants.
    ///
    /// It can be taken from any thread while work runs. Accounts are read one after another, so
    /// the figures of a busy tree need not add up exactly.
    pub fn report(&self) -> Report {
        let mut entries = Vec::new();
        let mut pending = vec![(self.clone(), 0)];
        while let Some((account, depth)) = pending.pop() {
            let total = account.used();
            let children = account.0.children();
            let held = children
                .iter()
                .fold(total, |held, child| held.saturating_sub(child.used().max(child.floor())));
            entries.push(ReportEntry {
                name: account.name().to_owned(),
                kind: "Account",
                depth,
                held,
                total,
                ..account.budget_entry()
            });
            pending.extend(children.into_iter().rev().map(|child| (child, depth + 1)));
        }
        Report::new(entries)
    }

    /// The `count` accounts at or below this one with the most bytes charged directly to them,
    /// largest first.
    pub fn largest_holders(&self, count: usize) -> Vec<Holder> {
        self.report().largest_holders(count)
    }

    /// An entry with only the peak, limits, floor and refusals filled in.
    pub(crate) fn budget_entry(&self) -> ReportEntry {
        let limit = self.limit();
        ReportEntry {
            peak: Some(self.peak()),
            hard_limit: limit.hard_bytes(),
            soft_limit: limit.soft_bytes(),
            floor: self.floor(),
            refusals: self.refusals(),
            ..ReportEntry::BLANK
        }
    }
}
