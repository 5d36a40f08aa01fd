//! The blocks of a `Bump` that can be rewound, and the branches that are open on them.
//!
//! These blocks are apart from the context's others. So a rewind frees nothing that was allocated
//! through the context itself, even while the branch was open.
//!
//! # Invariants
//!
//! 1. `newest`, and each block before it, is held by the store and has a [`Segment`] in its header.
//! 2. Branches are numbered from 1 as they open, and close in the opposite order. `innermost` is
//!    the number of the last that is still open, or 0.
//! 3. Chunks are cut here, and branches opened, only for a [current](Branches::is_current) number.
//!    So all that lies above an open branch's mark belongs to that branch or to those inside it.

use std::{cell::Cell, ops::Range};

use super::{BlockAttempt, BlockStore, block::Block, runway, span::Span};
use crate::account::Denial;

/// Names a branch. The default stands for the context itself, outside any branch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BranchNumber(u64);

/// The header of a block.
struct Segment {
    span: Span,
    previous: Option<Block>,
    /// The size of this block and all those before it.
    taken: usize,
}

fn segment(block: &Block) -> &Segment {
    // SAFETY: invariant 1: this module passes only the blocks of its chain.
    unsafe { block.extra() }
}

/// An open branch, and how things stood when it opened.
pub(crate) struct Mark {
    pub(crate) branch: BranchNumber,
    outer: BranchNumber,
    block: Option<Block>,
    room: Range<usize>,
}

#[derive(Default)]
pub(crate) struct Branches {
    newest: Cell<Option<Block>>,
    innermost: Cell<BranchNumber>,
    opened: Cell<u64>,
}

impl Branches {
    /// Whether `branch` is the innermost open one, or one that has succeeded inside it. The chunks
    /// of any other branch may have to outlive a rewind of the innermost.
    #[inline(always)]
    pub(super) fn is_current(&self, branch: BranchNumber) -> bool {
        branch >= self.innermost.get()
    }

    /// Calls `action` with the unused room of the newest block, if there is a block.
    #[inline(always)]
    pub(super) fn with_span<R>(&self, action: impl FnOnce(&Span) -> Option<R>) -> Option<R> {
        action(&segment(&self.newest.get()?).span)
    }

    /// Adds a block with at least `room` bytes.
    pub(super) fn extend<'s>(
        &self,
        store: &'s BlockStore,
        room: usize,
        attempt: &BlockAttempt,
    ) -> Result<(), Denial<'s>> {
        let taken = || self.newest.get().map_or(0, |block| segment(&block).taken);
        let block =
            runway::take_block_with_room(store, room, runway::next_block(taken(), 0), attempt)?;
        let header = Segment {
            span: Span::new(block.room()),
            taken: taken() + block.size().bytes(),
            previous: self.newest.replace(Some(block)),
        };
        // SAFETY: the block is new. This restores invariant 1.
        unsafe { block.set_extra(header) };
        Ok(())
    }

    /// Opens a branch inside `outer`, if that is current.
    #[inline(always)]
    pub(crate) fn open(&self, outer: BranchNumber) -> Option<Mark> {
        self.is_current(outer).then(|| {
            self.opened.update(|opened| opened + 1);
            let branch = BranchNumber(self.opened.get());
            let room = self.with_span(|span| Some(span.room())).unwrap_or_default();
            Mark { branch, outer: self.innermost.replace(branch), block: self.newest.get(), room }
        })
    }

    #[inline(always)]
    pub(crate) fn is_innermost(&self, mark: &Mark) -> bool {
        self.innermost.get() == mark.branch
    }

    /// Closes the innermost branch. What it allocated now belongs to the one around it.
    #[inline(always)]
    pub(crate) fn close(&self, mark: &Mark) {
        debug_assert!(self.is_innermost(mark));
        self.innermost.set(mark.outer);
    }

    /// Takes back every chunk that was cut since `mark`, and returns the blocks taken since. Before
    /// a range of addresses is taken back, `end_chunks` is told of it.
    ///
    /// # Safety
    ///
    /// `mark` is of the innermost branch of this context, and `store` is the context's. None
    /// of those chunks is used again, and nor is the number of that branch or of one inside it.
    #[inline(always)]
    pub(crate) unsafe fn rewind(
        &self,
        store: &BlockStore,
        mark: &Mark,
        end_chunks: impl Fn(Range<usize>),
    ) {
        // A release can run a host's budget. The branch is still open then, so by invariant 3 that
        // cannot add to the chain.
        while let Some(block) = self.newest.get().filter(|&block| Some(block) != mark.block) {
            end_chunks(block.room());
            self.newest.set(segment(&block).previous);
            // SAFETY: the caller's promise, and the block has left the chain.
            unsafe { store.give(block) };
        }
        end_chunks(mark.room.clone());
        self.with_span(|span| Some(span.replace(mark.room.clone())));
    }

    /// Lets go of the blocks, which the store is about to return.
    #[inline(always)]
    pub(super) fn forget(&self) {
        self.newest.set(None);
    }
}
