//! Reports on a tree of contexts. No user code runs while one is taken, so the tree stands still.

use super::{
    Context,
    node::{ContextNode, node_at},
};
use crate::{
    Account, Kind, Report, ReportEntry, Usage,
    kind::{Link, Tie, Visit, large},
    report,
};

impl<K: Kind> Context<K> {
    /// Its blocks, and how much of them is free. This walks its free lists.
    pub fn usage(&self) -> Usage {
        self.node.usage()
    }

    /// A snapshot of this context and its descendants.
    ///
    /// ```
    /// use memctx::{AllocSet, Bump, Root};
    ///
    /// let agg = Root::new("agg", AllocSet::new());
    /// for id in 0..1000 {
    ///     agg.child(format!("group {id}"), Bump::new())?.keep();
    /// }
    /// let report = agg.report().to_string();
    /// assert!(report.contains("  group # x 1000 (Bump): 500 KiB"), "{report}");
    /// # Ok::<(), memctx::OutOfMemory>(())
    /// ```
    pub fn report(&self) -> Report {
        let mut entries = Vec::new();
        self.node.walk(|node, depth| {
            let (header, usage) = (&node.store.header, node.usage());
            let own_account = node.store.account().filter(|_| header.tie == Tie::Tracked);
            entries.push(ReportEntry {
                name: node.name.to_string(),
                kind: header.kind.name,
                depth,
                held: usage.held,
                total: usage.held,
                free: Some(usage.free),
                blocks: Some(usage.blocks),
                ..own_account.map_or(ReportEntry::BLANK, Account::budget_entry)
            });
        });
        for (index, parent) in report::parents(&entries).into_iter().enumerate().rev() {
            if let Some(parent) = parent {
                entries[parent].total += entries[index].total;
            }
        }
        Report::new(entries)
    }
}

impl ContextNode {
    /// Visits this context and its descendants, each before its children and oldest first, with
    /// their depths. `visit` is this crate's code, and does not change the tree.
    pub(super) fn walk(&self, mut visit: impl FnMut(&ContextNode, usize)) {
        let mut pending = vec![(self, 0)];
        while let Some((node, depth)) = pending.pop() {
            visit(node, depth);
            pending.extend(node.children().map(|child| (child, depth + 1)));
        }
    }

    /// Newest first. The tree must not change while any is in use.
    pub(super) fn children(&self) -> impl Iterator<Item = &ContextNode> {
        // SAFETY: links point to live contexts.
        let follow = |link: &Link| link.get().map(|link| unsafe { node_at(link) });
        std::iter::successors(follow(&self.store.header.first_child), move |child| {
            follow(&child.store.header.next_sibling)
        })
    }

    /// As [`State::visit_free`](crate::kind::State::visit_free), with the spare blocks too.
    pub(super) fn visit_free(&self, visit: Visit<'_>) -> usize {
        large::visit_free(&self.store, visit);
        // SAFETY: this context is live, and that is its own kind's function.
        unsafe { (self.store.header.kind.visit_free)(self.as_link(), visit) }
    }

    fn usage(&self) -> Usage {
        let mut visited = 0;
        let unvisited = self.visit_free(&mut |_, len| visited += len);
        Usage {
            held: self.store.held(),
            free: visited + unvisited,
            blocks: 1 + self.store.blocks().count(),
        }
    }
}
