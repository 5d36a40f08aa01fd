//! Owned snapshots of a tree of accounts or of contexts.
//!
//! `account::snapshot` and `context::snapshot` each walk their tree and build a [`Report`]: a flat
//! list of entries in preorder, each with its depth. The report refers to nothing in the tree, so
//! it can be kept, sent and printed at any time.
//!
//! In reading order, `entry` defines one entry and recovers the tree from the depths, `print`
//! formats entries as an indented tree or as folded stacks, and this file has [`Report`] and the
//! smaller summaries [`Holder`] and [`Usage`].
#![forbid(unsafe_code)]

mod entry;
mod print;

use std::fmt;

pub(crate) use entry::parents;
pub use entry::{ReportEntry, Waiter};
pub(crate) use print::ByteSize;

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

impl Report {
    /// `entries` must be in preorder, and must not be empty.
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

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        print::tree(&self.entries, f)
    }
}

/// An account that holds memory, from
/// [`Account::largest_holders`](crate::Account::largest_holders).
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

    /// Bytes charged directly to the account, plus its unspent floor and lease. Its descendants are
    /// left out.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", print::Escaped::line(&self.path), ByteSize(self.bytes))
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
    /// Bytes in the context's blocks.
    pub fn held(&self) -> usize {
        self.held
    }

    /// Bytes in the context's blocks that are not yet handed out, or that it has taken back.
    ///
    /// The rest is live chunks, their rounding, headers, and in a [`Bump`](crate::Bump) whatever
    /// was freed out of order.
    pub fn free(&self) -> usize {
        self.free
    }

    /// How many blocks the context holds, counting the one that it lives in.
    pub fn blocks(&self) -> usize {
        self.blocks
    }
}
