//! Owned snapshots of either tree.
#![forbid(unsafe_code)]

mod print;

use std::{fmt, time::Duration};

pub(crate) use print::Bytes;

/// A snapshot of a tree of accounts or of contexts.
///
/// It prints as an indented tree, largest first. Many siblings whose names differ only in their
/// digits share one line, and a very deep or long tree is cut short with a line that says so;
/// [`entries`](Self::entries) is always complete. With the `serde` feature it serialises as an
/// object whose `entries` is that flat list.
///
/// ```
/// use memctx::{Account, Limit};
///
/// let server = Account::new("server", Limit::hard(1 << 30));
/// let sort = server.child("sort", Limit::NONE).reserve(3 << 20)?;
///
/// let report = server.report();
/// assert!(report.to_string().contains("  sort: 3 MiB"));
/// assert_eq!(report.folded(), "server;sort 3145728\n");
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Report {
    // Flat, so that cloning, serialising and dropping do not recurse.
    entries: Vec<ReportEntry>,
}

/// One account or context in a [`Report`].
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct ReportEntry {
    /// Its name.
    pub name: String,
    /// `"Account"`, or the name of the context's kind.
    pub kind: &'static str,
    /// Steps below the first entry. Its parent is the nearest earlier entry of a smaller depth.
    pub depth: usize,
    /// Bytes that it holds itself, leaving out its descendants.
    pub held: usize,
    /// Bytes that it holds with its descendants.
    pub total: usize,
    /// For a context, [`Usage::free`].
    pub free: Option<usize>,
    /// For a context, [`Usage::blocks`].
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

    /// What it costs the top of the report itself: what it holds, and its unspent floor and lease.
    fn weight(&self) -> usize {
        self.held
            + if self.depth > 0 { self.floor.saturating_sub(self.total) + self.leased } else { 0 }
    }
}

impl Report {
    /// `entries` is in preorder and not empty.
    pub(crate) fn new(entries: Vec<ReportEntry>) -> Self {
        Self { entries }
    }

    /// Every account or context, each followed by its descendants.
    pub fn entries(&self) -> &[ReportEntry] {
        &self.entries
    }

    /// The tree as folded stacks, `parent;child bytes` a line, for a flame graph tool.
    ///
    /// Semicolons and control characters in names are escaped. Entries more than 128 levels deep
    /// count towards their ancestor at that level.
    pub fn folded(&self) -> String {
        print::folded(&self.entries)
    }

    /// The `count` entries that hold the most themselves.
    pub(crate) fn largest_holders(&self, count: usize) -> Vec<Holder> {
        let entries = &self.entries;
        let parents = parents(entries);
        let mut ranked: Vec<usize> =
            (0..entries.len()).filter(|&i| entries[i].weight() > 0).collect();
        ranked.sort_by_key(|&i| std::cmp::Reverse(entries[i].weight()));
        ranked.truncate(count);
        let holder = |index: usize| {
            let mut names: Vec<&str> = std::iter::successors(Some(index), |&i| parents[i])
                .map(|i| &*entries[i].name)
                .collect();
            names.reverse();
            Holder { path: names.join("/"), bytes: entries[index].weight() }
        };
        ranked.into_iter().map(holder).collect()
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

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        print::tree(&self.entries, f)
    }
}

/// An account that holds memory, from [`Account::largest_holders`](crate::Account::largest_holders).
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Holder {
    path: String,
    bytes: usize,
}

impl Holder {
    /// The names from the account that was asked down to this one, joined by `/`.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// Bytes charged to it directly, and its unspent floor and lease. Its descendants are left out.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", print::Escaped::line(&self.path), Bytes(self.bytes))
    }
}

/// How one context uses what it holds, from [`Context::usage`](crate::Context::usage).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Usage {
    pub(crate) held: usize,
    pub(crate) free: usize,
    pub(crate) blocks: usize,
}

impl Usage {
    /// Bytes in its blocks.
    pub fn held(&self) -> usize {
        self.held
    }

    /// Bytes in its blocks that are not yet handed out, or that it has taken back.
    ///
    /// The rest is live chunks, their rounding, headers, and in a [`Bump`](crate::Bump) whatever
    /// was freed out of order.
    pub fn free(&self) -> usize {
        self.free
    }

    /// How many blocks it holds, counting the one that it lives in.
    pub fn blocks(&self) -> usize {
        self.blocks
    }
}
