//! The text forms of a report.

use std::{
    cmp::Reverse,
    collections::HashMap,
    fmt::{self, Write},
};

use super::{ReportEntry, parents};

/// The deepest level that the tree form shows. This and the next two bounds trade completeness for
/// output that fits in a log. Their exact values are arbitrary.
const MAX_PRINTED_DEPTH: usize = 32;
/// The most lines of accounts or contexts that the tree form shows.
const MAX_PRINTED_LINES: usize = 500;
/// The most waiters listed under one line. The rest are summed up in one more line.
const MAX_PRINTED_WAITERS: usize = 8;
/// The deepest level that folded stacks show. Each line repeats its whole path, so without a bound
/// the output would grow with the square of the depth. `Report::folded` documents this value.
const MAX_FOLDED_DEPTH: usize = 128;
/// Up to this many siblings such as "query 1" and "query 2" keep a line each. More are merged into
/// one line, which loses detail but keeps the report short. The exact value is arbitrary.
const MAX_NUMBERED_SIBLINGS: usize = 8;

/// Displays a size in the largest binary unit that it reaches.
pub(crate) struct ByteSize(pub(crate) usize);

impl fmt::Display for ByteSize {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog2() / 10;
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let scale = 1usize << (10 * power);
        if self.0.is_multiple_of(scale) {
            write!(f, "{} {unit}", self.0 / scale)
        } else {
            write!(f, "{:.1} {unit}", self.0 as f64 / scale as f64)
        }
    }
}

/// Displays a name with control characters and the separator escaped, so that the name cannot be
/// mistaken for the structure of the report.
pub(super) struct Escaped<'a> {
    name: &'a str,
    separator: char,
}

impl<'a> Escaped<'a> {
    /// Writes the line of one group.
    pub(super) fn line(name: &'a str) -> Self {
        Self { name, separator: '\n' }
    }

    fn frame(name: &'a str) -> Self {
        Self { name, separator: ';' }
    }
}

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.chars().try_for_each(|c| match c {
            _ if c.is_control() => write!(f, "{}", c.escape_default()),
            _ if c == self.separator || matches!(c, '\u{2028}' | '\u{2029}') => {
                write!(f, "{}", c.escape_unicode())
            }
            _ => f.write_char(c),
        })
    }
}

/// Formats `entries` as folded stacks, the input of flame graph tools.
pub(super) fn folded(entries: &[ReportEntry]) -> String {
    let mut out = String::new();
    let mut path = String::new();
    let mut ends = Vec::new();
    for entry in entries.iter().filter(|entry| entry.depth <= MAX_FOLDED_DEPTH) {
        ends.truncate(entry.depth);
        path.truncate(ends.last().copied().unwrap_or(0));
        let separator = if entry.depth == 0 { "" } else { ";" };
        path += &format!("{separator}{}", Escaped::frame(&entry.name));
        ends.push(path.len());
        let bytes = if entry.depth == MAX_FOLDED_DEPTH {
            entry.total.max(entry.floor)
        } else {
            entry.weight()
        };
        if bytes > 0 {
            out += &format!("{path} {bytes}\n");
        }
    }
    out
}

/// Siblings that print as one line.
struct SiblingGroup {
    label: String,
    members: Vec<usize>,
}

/// Writes `entries` as an indented tree, largest first.
pub(super) fn tree(entries: &[ReportEntry], f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let mut children = vec![Vec::new(); entries.len()];
    for (index, parent) in parents(entries).into_iter().enumerate() {
        if let Some(parent) = parent {
            children[parent].push(index);
        }
    }

    let mut pending = group(entries, vec![0]);
    let mut shown = 0;
    for _ in 0..MAX_PRINTED_LINES {
        let Some(next) = pending.pop() else { break };
        line(entries, &next, f)?;
        waiters(entries, &next, f)?;
        shown += next.members.len();
        if entries[next.members[0]].depth < MAX_PRINTED_DEPTH {
            let below = next.members.iter().flat_map(|&i| &children[i]).copied();
            pending.extend(group(entries, below.collect()));
        }
    }
    if shown < entries.len() {
        writeln!(f, "... cut short: {} more not shown", entries.len() - shown)?;
    }
    Ok(())
}

/// Groups siblings that have the same name, or many whose names differ only in digits. The groups
/// are sorted smallest first, since the caller pops them from a stack.
fn group(entries: &[ReportEntry], siblings: Vec<usize>) -> Vec<SiblingGroup> {
    let by = |members: Vec<usize>, label: fn(&str) -> String| {
        let mut groups: HashMap<_, Vec<usize>> = HashMap::new();
        for i in members {
            groups.entry((label(&entries[i].name), entries[i].kind)).or_default().push(i);
        }
        groups.into_iter().map(|((label, _), members)| SiblingGroup { label, members })
    };
    let mut groups = Vec::new();
    for alike in by(siblings, mask_digits) {
        let same: Vec<SiblingGroup> = by(alike.members.clone(), str::to_owned).collect();
        if same.len() > MAX_NUMBERED_SIBLINGS {
            groups.push(alike);
        } else {
            groups.extend(same);
        }
    }
    groups.sort_by_cached_key(|group| {
        (sum(entries, group, |entry| Some(entry.total)), Reverse(group.members[0]))
    });
    groups
}

/// "group 17" becomes "group #".
fn mask_digits(name: &str) -> String {
    let mut masked = String::new();
    for c in name.chars() {
        if !c.is_ascii_digit() {
            masked.push(c);
        } else if !masked.ends_with('#') {
            masked.push('#');
        }
    }
    masked
}

fn sum(
    entries: &[ReportEntry],
    group: &SiblingGroup,
    field: fn(&ReportEntry) -> Option<usize>,
) -> Option<usize> {
    group.members.iter().filter_map(|&i| field(&entries[i])).reduce(usize::saturating_add)
}

fn line(entries: &[ReportEntry], group: &SiblingGroup, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let first = &entries[group.members[0]];
    let members = || group.members.iter().map(|&i| &entries[i]);
    let sum = |field| sum(entries, group, field);
    let common = |field: fn(&ReportEntry) -> Option<usize>| {
        field(first).filter(|&value| members().all(|entry| field(entry) == Some(value)))
    };

    write!(f, "{:1$}{2}", "", 2 * first.depth, Escaped::line(&group.label))?;
    if group.members.len() > 1 {
        write!(f, " x {}", group.members.len())?;
    }
    let blocks = sum(|entry| entry.blocks);
    if blocks.is_some() {
        write!(f, " ({})", first.kind)?;
    }
    let total = sum(|entry| Some(entry.total));
    write!(f, ": {}", ByteSize(total.unwrap_or(0)))?;
    let sizes = [
        ("own", sum(|entry| Some(entry.held)).filter(|&held| Some(held) != total)),
        ("free", sum(|entry| entry.free)),
        ("allocated", sum(|entry| Some(entry.allocated).filter(|&bytes| bytes > 0))),
        ("declared", sum(|entry| Some(entry.declared).filter(|&bytes| bytes > 0))),
        ("peak", members().filter_map(|entry| entry.peak).max()),
        ("floor", common(|entry| Some(entry.floor).filter(|&floor| floor > 0))),
        ("leased", sum(|entry| Some(entry.leased).filter(|&leased| leased > 0))),
        ("soft limit", common(|entry| entry.soft_limit)),
        ("hard limit", common(|entry| entry.hard_limit)),
    ];
    for (label, bytes) in sizes {
        if let Some(bytes) = bytes {
            write!(f, ", {label} {}", ByteSize(bytes))?;
        }
    }
    if let Some(blocks) = blocks {
        write!(f, ", blocks {blocks}")?;
    }
    match members().map(|entry| entry.refusals).sum::<u64>() {
        0 => writeln!(f),
        refusals => writeln!(f, ", refusals {refusals}"),
    }
}

/// Writes a line for each of the requests that have waited longest, and one for the rest.
fn waiters(
    entries: &[ReportEntry],
    group: &SiblingGroup,
    f: &mut fmt::Formatter<'_>,
) -> fmt::Result {
    let indent = 2 * entries[group.members[0]].depth + 2;
    let mut waiters: Vec<_> = group.members.iter().flat_map(|&i| &entries[i].waiters).collect();
    waiters.sort_by_key(|waiter| Reverse(waiter.waited));
    let (shown, rest) = waiters.split_at(waiters.len().min(MAX_PRINTED_WAITERS));
    for waiter in shown {
        let (name, at) = (Escaped::line(&waiter.name), Escaped::line(&waiter.waits_at));
        let (bytes, waited) = (ByteSize(waiter.bytes), waiter.waited);
        let floor = if waiter.is_admission { "a floor of " } else { "" };
        writeln!(f, "{:indent$}({name} has waited {waited:.1?} at {at} for {floor}{bytes})", "")?;
    }
    if !rest.is_empty() {
        let bytes = ByteSize(rest.iter().map(|waiter| waiter.bytes).fold(0, usize::saturating_add));
        writeln!(f, "{:indent$}({} more wait for {bytes})", "", rest.len())?;
    }
    Ok(())
}
