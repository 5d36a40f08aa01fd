//! Reports on the account tree.

use super::{Account, node::AccountNode};
use crate::{
    report::{Holder, Report, ReportEntry},
    sync::Ordering::Relaxed,
};

impl Account {
    /// A snapshot of this account and its descendants, with the requests that wait in them.
    ///
    /// It can be taken from any thread while work runs. Accounts are read one after another, so
    /// the figures of a busy tree need not add up exactly.
    pub fn report(&self) -> Report {
        self.node().report()
    }

    /// The `count` accounts at or below this one with the most bytes charged directly to them,
    /// largest first.
    pub fn largest_holders(&self, count: usize) -> Vec<Holder> {
        self.report().largest_holders(count)
    }

    /// A report entry with only the peak, limits, floor, lease and refusals filled in.
    pub(crate) fn entry_with_limits(&self) -> ReportEntry {
        self.node().entry_with_limits()
    }
}

impl AccountNode {
    pub(super) fn report(&self) -> Report {
        let (mut entries, mut waiters) = (Vec::new(), self.waiters_by_account());
        let mut pending = vec![(self.shared(), 0)];
        while let Some((node, depth)) = pending.pop() {
            let (total, mut children) = (node.used(), node.children());
            let declarations = || children.iter().filter(|child| child.is_declarations);
            let allocated = declarations().map(|child| child.allocated()).sum();
            let declared = declarations().map(|child| child.used()).sum();
            // An account that has ended is shown for as long as metered memory is charged to it.
            children.retain(|child| child.share() > 0 || !child.has_ended());
            let held =
                children.iter().fold(total, |held, child| held.saturating_sub(child.share()));
            entries.push(ReportEntry {
                name: str::to_owned(&node.name),
                kind: "Account",
                depth,
                held,
                total,
                allocated,
                declared,
                waiters: waiters.remove(&node.address()).unwrap_or_default(),
                ..node.entry_with_limits()
            });
            pending.extend(children.into_iter().rev().map(|child| (child, depth + 1)));
        }
        Report::new(entries)
    }

    /// This account's part of its parent's total. For a declarations child it leaves out the
    /// metered bytes that were not declared, so that the report shows those as the parent's own.
    fn share(&self) -> usize {
        self.used().max(self.floor.load(Relaxed)).saturating_add(self.leased())
    }

    /// The unused part of the lease: the cover beyond the total, the floor and the metered bytes.
    fn leased(&self) -> usize {
        self.cover.load(Relaxed).saturating_sub(self.used().max(self.least_cover()))
    }

    fn entry_with_limits(&self) -> ReportEntry {
        let limit = self.limit();
        ReportEntry {
            peak: Some(self.peak()),
            hard_limit: limit.hard_bytes(),
            soft_limit: limit.soft_bytes(),
            floor: self.floor.load(Relaxed),
            leased: self.leased(),
            refusals: self.refusals.load(Relaxed) as u64,
            ..ReportEntry::BLANK
        }
    }
}
