//! The `checks` feature: a record of every live chunk, to catch misuse in ordinary builds.
//!
//! The record lies outside the context's blocks and is not charged. So a stray write cannot damage
//! it, a bad pointer is never followed, and totals are the same as without the feature.

use std::{alloc::Layout, cell::RefCell, collections::BTreeMap, fmt, ops::Range};

use super::{
    Context,
    misuse::{self, fail},
    tree::Node,
};
use crate::{Kind, kind::Tie, meter, pool::MIN_BLOCK, raw};

/// What freed memory is filled with. As a pointer it is invalid, and as a length absurd.
const WIPED: u8 = 0xDD;

/// Boxed, to fit the context's header in the same space as without the feature.
pub(super) struct LiveChunks(Box<RefCell<BTreeMap<usize, Layout>>>);

impl Default for LiveChunks {
    fn default() -> Self {
        Self(meter::pause(Box::default))
    }
}

/// # Safety
///
/// The bytes are of a chunk that was live until now.
pub(super) unsafe fn wipe(chunk: usize, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { raw::pointer::<u8>(chunk).write_bytes(WIPED, len) }
}

impl LiveChunks {
    pub(super) fn add(&self, context: &str, chunk: usize, layout: Layout) {
        let mut live = self.0.borrow_mut();
        let before = live.range(..chunk + layout.size()).next_back();
        if before.is_some_and(|(&start, other)| start + other.size() > chunk) {
            let problem = format_args!("chunk {chunk:#x} is in use: freed memory was written to");
            fail(context, problem);
        }
        meter::pause(|| live.insert(chunk, layout));
    }

    /// Ends the process unless `chunk` is live with `layout`.
    pub(super) fn expect(&self, context: &str, chunk: usize, layout: Layout) {
        let real = self.0.borrow().get(&chunk).copied();
        if real.map_or(layout.size() > 0, |real| real != layout) {
            misuse::bad_chunk(context, chunk, real, layout);
        }
    }

    pub(super) fn remove(&self, context: &str, chunk: usize, layout: Layout) {
        self.expect(context, chunk, layout);
        self.0.borrow_mut().remove(&chunk);
    }

    /// Wipes and forgets the chunks that start at these addresses, as they are freed in bulk.
    pub(super) fn wipe_all(&self, chunks: Range<usize>) {
        for (chunk, layout) in self.0.borrow_mut().extract_if(chunks, |_, _| true) {
            // SAFETY: the record says that it is live, and the caller is taking it back.
            unsafe { wipe(chunk, layout.size()) };
        }
    }
}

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

impl Node {
    fn ensure(&self, condition: bool, problem: impl fmt::Display) {
        assert!(condition, "context {:?} is corrupt: {problem}", &*self.name);
    }

    fn verify_links(&self) {
        let mut prev = None;
        for child in self.children() {
            let header = &child.store.header;
            child.ensure(header.parent.get() == Some(self.link()), "wrong parent");
            child.ensure(header.prev_sibling.get() == prev, "wrong sibling");
            let inherited = match header.tie {
                Tie::Tracked => child.store.account().and_then(|own| own.parent()),
                _ => child.store.account(),
            };
            child.ensure(inherited == self.store.account(), "wrong account");
            prev = Some(child.link());
        }
    }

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
        for (&chunk, layout) in self.live.0.borrow().iter() {
            claim("live chunk", chunk..chunk + layout.size(), layout.align());
        }
        self.visit_free(&mut |chunk, len| {
            if len > 0 {
                claim("free chunk", chunk..chunk.saturating_add(len), 8);
            }
        });
    }
}
