//! The entries of a report, which list a tree in preorder.

use std::time::Duration;

/// One account or context in a [`Report`](crate::Report).
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ReportEntry {
    /// The name of the account or context.
    pub name: String,
    /// `"Account"`, or the name of the context's kind.
    pub kind: &'static str,
    /// Levels below the first entry. An entry's parent is the nearest earlier entry of a smaller
    /// depth.
    pub depth: usize,
    /// Bytes that it holds itself, leaving out its descendants.
    pub held: usize,
    /// Bytes that it holds with its descendants.
    pub total: usize,
    /// For a context, [`Usage::free`](crate::Usage::free).
    pub free: Option<usize>,
    /// For a context, [`Usage::blocks`](crate::Usage::blocks).
    pub blocks: Option<usize>,
    /// For an account or a tracked context, the highest total so far.
    pub peak: Option<usize>,
    /// Its hard limit, if it has one.
    pub hard_limit: Option<usize>,
    /// Its soft limit, if it has one.
    pub soft_limit: Option<usize>,
    /// Bytes guaranteed to it.
    pub floor: usize,
    /// Requests that it has refused.
    pub refusals: u64,
    /// Bytes of its [lease](crate::Account::set_lease) that it does not use, beyond its floor.
    pub leased: usize,
    /// Bytes that this account's own [`metering`](crate::Account::metering) scopes have allocated.
    pub allocated: usize,
    /// Bytes charged to its [`declarations`](crate::Account::declarations). Its total includes the
    /// greater of this and [`allocated`](Self::allocated).
    pub declared: usize,
    /// The requests to this account that wait for room, oldest first.
    pub waiters: Vec<Waiter>,
}

/// A request that waits for room, in a [`ReportEntry`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Waiter {
    /// The name of the account that is to be charged, or of the one that is to be admitted.
    pub name: String,
    /// The size of the reservation, or of the floor.
    pub bytes: usize,
    /// Whether it waits to be [admitted](crate::Account::admit).
    pub is_admission: bool,
    /// The name of the account at whose limit it waits.
    pub waits_at: String,
    /// How long it has waited so far.
    pub waited: Duration,
}

impl ReportEntry {
    /// An entry with every field empty, for struct update syntax.
    pub(crate) const BLANK: Self = Self {
        name: String::new(),
        kind: "",
        depth: 0,
        held: 0,
        total: 0,
        free: None,
        blocks: None,
        peak: None,
        hard_limit: None,
        soft_limit: None,
        floor: 0,
        refusals: 0,
        leased: 0,
        allocated: 0,
        declared: 0,
        waiters: Vec::new(),
    };

    /// What this entry alone adds to the total of the report's first entry: the bytes that it
    /// holds, plus its unspent floor and lease. The first entry's own floor and lease are charged
    /// above the report, so they do not count.
    pub(super) fn weight(&self) -> usize {
        self.held
            + if self.depth > 0 { self.floor.saturating_sub(self.total) + self.leased } else { 0 }
    }
}

/// The index of each entry's parent.
pub(crate) fn parents(entries: &[ReportEntry]) -> Vec<Option<usize>> {
    let mut path = Vec::new();
    let parent_of = |(index, entry): (usize, &ReportEntry)| {
        path.truncate(entry.depth);
        let parent = path.last().copied();
        path.push(index);
        parent
    };
    entries.iter().enumerate().map(parent_of).collect()
}
