//! The `checks` feature: verifying a whole tree on request.
#![forbid(unsafe_code)]

use std::{collections::BTreeMap, fmt, ops::Range};

use super::{Context, node::ContextNode};
use crate::{
    Kind,
    kind::{GRAIN, Tie},
    pool::MIN_BLOCK,
};

impl<K: Kind> Context<K> {
    /// Verifies this context and its descendants: their links, their totals, and that every live
    /// or free chunk lies in its context's blocks and overlaps no other.
    ///
    /// This needs the `checks` feature.
    ///
    /// # Panics
    ///
    /// At the first fault, naming the context. Unsafe code has then written out of bounds or to
    /// freed memory.
    pub fn verify(&self) {
        self.node.walk(|node, _| {
            node.verify_links();
            node.verify_chunks();
        });
    }
}

impl ContextNode {
    fn ensure(&self, condition: bool, problem: impl fmt::Display) {
        assert!(condition, "context {:?} is corrupt: {problem}", &*self.name);
    }

    /// Checks that each child links back to this context and to its sibling, and has the right
    /// account.
    fn verify_links(&self) {
        let mut prev = None;
        for child in self.children() {
            let header = &child.store.header;
            child.ensure(header.parent.get() == Some(self.as_link()), "wrong parent");
            child.ensure(header.prev_sibling.get() == prev, "wrong sibling");
            let inherited = match header.tie {
                Tie::Tracked => child.store.account().and_then(|own| own.parent()),
                _ => child.store.account(),
            };
            child.ensure(inherited == self.store.account(), "wrong account");
            prev = Some(child.as_link());
        }
    }

    /// Checks the bytes held against the blocks and the account. Then checks that every live or
    /// free chunk is aligned, lies in this context's blocks and overlaps no other.
    fn verify_chunks(&self) {
        let store = &self.store;
        let in_blocks: usize = store.blocks().map(|block| block.room().end - block.addr()).sum();
        self.ensure(store.held() == MIN_BLOCK + in_blocks, "bytes held differ from its blocks");
        let charged = store.account().is_none_or(|account| account.used() >= store.held());
        self.ensure(charged, "it holds more than its account is charged");

        let rooms = store.blocks().map(|block| block.room()).chain([store.home_room()]);
        let rooms: BTreeMap<usize, usize> = rooms.map(|room| (room.start, room.end)).collect();
        let mut seen = BTreeMap::new();
        let mut claim = |what: &str, Range { start, end }: Range<usize>, align: usize| {
            let inside = rooms.range(..=start).next_back().is_some_and(|(_, &limit)| end <= limit);
            let aligned = start.is_multiple_of(align);
            self.ensure(inside && aligned, format_args!("{what} {start:#x} is not in its blocks"));
            let overlaps = seen.range(..end).next_back().is_some_and(|(_, &other)| other > start);
            self.ensure(!overlaps, format_args!("{what} {start:#x} overlaps another"));
            seen.insert(start, end);
        };
        for (&chunk, layout) in self.live_chunks.0.borrow().iter() {
            claim("live chunk", chunk..chunk + layout.size(), layout.align());
        }
        // By invariant 3 of `kind`, free chunks start at multiples of `GRAIN`. So does the unused
        // room of a `Bump`, which is all that it reports.
        self.visit_free(&mut |chunk, len| {
            if len > 0 {
                claim("free chunk", chunk..chunk.saturating_add(len), GRAIN);
            }
        });
    }
}
