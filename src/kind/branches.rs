//! The blocks of a `Bump` that can be rewound, and the branches that are open on them.
//!
//! A *branch* is a stretch of allocation that may be undone, such as one alternative in a parser.
//! To *rewind* a branch is to free everything allocated since it opened.
//!
//! Branches allocate from a chain of blocks that is separate from the context's other blocks. So a
//! rewind frees nothing that was allocated through the context itself, even while the branch was
//! open.
//!
//! # Invariants
//!
//! 1. `newest`, and each block before it, is held by the store and has a [`Segment`] in its header.
//! 2. Branches are numbered from 1 as they open, and close in the opposite order. `innermost` is
//!    the number of the last that is still open, or 0.
//! 3. Chunks are cut here, and branches are opened, only for a [current](Branches::is_current)
//!    number. So everything allocated here after an open branch's [`Mark`] belongs to that branch
//!    or to the branches inside it.

use std::{cell::Cell, ops::Range};

use super::{BlockAttempt, BlockStore, block::Block, runway, span::Span};
use crate::account::Denial;

/// Names a branch. The default stands for the context itself, outside any branch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BranchNumber(u64);

/// The extra in the header of each block of the chain.
struct Segment {
    span: Span,
    previous: Option<Block>,
    /// The size of this block and all those before it.
    taken: usize,
}

fn segment(block: &Block) -> &Segment {
    // SAFETY: this module passes only blocks of its chain, which have a `Segment` (invariant 1).
    unsafe { block.extra() }
}

/// An open branch, and the position that a rewind of it goes back to.
pub(crate) struct Mark {
    pub(crate) branch: BranchNumber,
    /// The branch that was innermost before this one opened.
    outer: BranchNumber,
    /// The newest block when the branch opened.
    block: Option<Block>,
    /// The room that was unused in that block.
    room: Range<usize>,
}

#[derive(Default)]
pub(crate) struct Branches {
    newest: Cell<Option<Block>>,
    innermost: Cell<BranchNumber>,
    /// How many branches have ever been opened, which is also the last number given out.
    opened: Cell<u64>,
}

impl Branches {
    /// Whether `branch` is the innermost open branch, or was opened inside that one and has
    /// succeeded. The chunks of any other branch may have to outlive a rewind of the innermost.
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
        // SAFETY: the block is new, so nothing refers to its extra. This restores invariant 1.
        unsafe { block.set_extra(header) };
        Ok(())
    }

    /// Opens a branch inside `outer`. Returns `None` if `outer` is not current.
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

    /// Closes the innermost branch. Its chunks now belong to the branch around it.
    #[inline(always)]
    pub(crate) fn close(&self, mark: &Mark) {
        debug_assert!(self.is_innermost(mark));
        self.innermost.set(mark.outer);
    }

    /// Frees every chunk that was cut since `mark`, and gives back the blocks taken since then.
    /// `end_chunks` is called with each range of addresses before the range is freed.
    ///
    /// # Safety
    ///
    /// `mark` belongs to the innermost branch of this context, and `store` is the context's. None
    /// of the freed chunks is used again. Nor is the number of that branch, or of a branch inside
    /// it.
    #[inline(always)]
    pub(crate) unsafe fn rewind(
        &self,
        store: &BlockStore,
        mark: &Mark,
        end_chunks: impl Fn(Range<usize>),
    ) {
        // A release can call a host's budget (invariant 2 of `kind`). The branch is still open
        // then, so by invariant 3 the budget cannot add to the chain.
        while let Some(block) = self.newest.get().filter(|&block| Some(block) != mark.block) {
            end_chunks(block.room());
            self.newest.set(segment(&block).previous);
            // SAFETY: the block is newer than `mark`, so the caller guarantees that its chunks are
            // dead. It is held (invariant 1), and has just left the chain.
            unsafe { store.give(block) };
        }
        end_chunks(mark.room.clone());
        self.with_span(|span| Some(span.replace(mark.room.clone())));
    }

    /// Forgets the blocks, which the store is about to give back.
    #[inline(always)]
    pub(super) fn forget(&self) {
        self.newest.set(None);
    }
}
