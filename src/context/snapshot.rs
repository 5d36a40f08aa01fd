//! Reports on a tree of contexts. No user code runs while a report is made, so the tree cannot
//! change meanwhile.

use super::{
    Context,
    node::{ContextNode, node_at},
};
use crate::{
    Account, Kind, Report, ReportEntry, Usage,
    kind::{ContextLink, Tie, Visit, large},
    report,
};

impl<K: Kind> Context<K> {
    /// The context's blocks, and how much of them is free. This walks the context's free lists.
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
                ..own_account.map_or(ReportEntry::BLANK, Account::entry_with_limits)
            });
        });
        // Children follow their parents, so in reverse each total is complete before it is added.
        for (index, parent) in report::parents(&entries).into_iter().enumerate().rev() {
            if let Some(parent) = parent {
                entries[parent].total += entries[index].total;
            }
        }
        Report::new(entries)
    }
}

impl ContextNode {
    /// Calls `visit` with this context and each descendant, and its depth. Parents come before
    /// their children, and siblings oldest first. `visit` must not change the tree, so it must not
    /// run user code.
    pub(super) fn walk(&self, mut visit: impl FnMut(&ContextNode, usize)) {
        let mut pending = vec![(self, 0)];
        while let Some((node, depth)) = pending.pop() {
            visit(node, depth);
            pending.extend(node.children().map(|child| (child, depth + 1)));
        }
    }

    /// The children, newest first. The tree must not change while the iterator or a child is in
    /// use.
    pub(super) fn children(&self) -> impl Iterator<Item = &ContextNode> {
        // SAFETY: Links point to live contexts by invariant 1 of `tree`, and by invariant 3 of
        // `context` no other thread can change them.
        let follow = |link: &ContextLink| link.get().map(|link| unsafe { node_at(link) });
        std::iter::successors(follow(&self.store.header.first_child), move |child| {
            follow(&child.store.header.next_sibling)
        })
    }

    /// Calls `visit` with the address and length of each piece of free memory that the kind knows
    /// of, and of the room in each spare block that is kept for large chunks. Returns the number of
    /// further free bytes, which the kind counts without visiting them.
    pub(super) fn visit_free(&self, visit: Visit<'_>) -> usize {
        large::visit_free(&self.store, visit);
        // SAFETY: `self` is a live context, and the function comes from its own header, so it is
        // for the right kind.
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
