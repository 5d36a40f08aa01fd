//! When each of DataFusion's operators answers a refusal by spilling. At any other time it fails.
//!
//! A consumer declares only whether it can ever spill, so operators are recognised by their
//! consumer's name.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use datafusion::execution::memory_pool::{MemoryConsumer, MemoryReservation};

use crate::spill_turn::SpillTurn;

pub(crate) enum Spilling {
    /// It cannot spill, or not always. The last stage of an aggregation of sorted keys declares
    /// that it can, but fails if no group is complete.
    Never,
    /// It can always write the batch that was refused, and may release nothing, as a merge join
    /// does.
    EachBatch,
    /// A repartition is as `EachBatch`, but several threads grow the consumer.
    Repartition(SpillTurn),
    /// It spills all that it holds, if it is still buffering its input. It then keeps all its
    /// memory in the reservation that it grows, whereas one that merges has split it over several.
    Everything,
    /// A sort is as `Everything`, but also grows when its input has ended, and then cannot spill.
    Sort {
        sort: Arc<Sort>,
        /// The address of the reservation for its input, which is the first that it grows. The
        /// others are for sorting one run.
        buffer: Option<usize>,
    },
    /// The consumer that holds a sort's workspace, and the memory for its merges.
    SortWorkspace {
        sort: Arc<Sort>,
        /// What it was first granted, which is the workspace alone.
        first: Option<usize>,
    },
}

/// What the two consumers of one partition of a sort know of each other.
#[derive(Default)]
pub(crate) struct Sort {
    /// The sort gives up its workspace before it sorts in memory.
    has_workspace: AtomicBool,
    has_spilled: AtomicBool,
}

thread_local! {
    /// A sort registers its two consumers one after the other. This passes their state between
    /// them.
    static LAST_SORT: Cell<Option<Arc<Sort>>> = const { Cell::new(None) };
}

impl Spilling {
    pub(crate) fn of(consumer: &MemoryConsumer) -> Self {
        let last_sort = LAST_SORT.take();
        match consumer.name().split('[').next().unwrap_or_default() {
            "ExternalSorterMerge" => {
                let sort = last_sort.unwrap_or_default();
                sort.has_workspace.store(false, Relaxed);
                Self::SortWorkspace { sort, first: None }
            }
            // In DataFusion 55 the merge join spills without declaring that it can.
            "SMJStream" => Self::EachBatch,
            // Ballista's writer takes a batch before it asks, so it has something to spill at any
            // refusal.
            "SortShuffleWriter" => Self::EachBatch,
            _ if !consumer.can_spill() => Self::Never,
            "ExternalSorter" => {
                let sort = memctx::unmetered(Arc::<Sort>::default);
                sort.has_workspace.store(true, Relaxed);
                LAST_SORT.set(Some(Arc::clone(&sort)));
                Self::Sort { sort, buffer: None }
            }
            "RepartitionExec" => Self::Repartition(memctx::unmetered(SpillTurn::default)),
            "ClusteredFinalAggregateStream" | "OrderedFinalAggregateStream" => Self::Never,
            _ => Self::Everything,
        }
    }

    /// Whether the operator would spill if `reservation` were refused now. Its consumer holds
    /// `held` bytes, and `is_spilling` if it has been refused and has released nothing since.
    #[inline]
    pub(crate) fn would_spill(
        &mut self,
        reservation: &MemoryReservation,
        held: usize,
        is_spilling: bool,
    ) -> bool {
        let is_buffering = || held > 0 && !is_spilling && reservation.size() == held;
        match self {
            Self::Never | Self::SortWorkspace { .. } => false,
            Self::EachBatch | Self::Repartition(_) => true,
            Self::Everything => is_buffering(),
            Self::Sort { sort, buffer } => {
                let address = std::ptr::from_ref(reservation).addr();
                *buffer.get_or_insert(address) == address
                    && sort.has_workspace.load(Relaxed)
                    && is_buffering()
            }
        }
    }

    /// Whether this is a sort that is adding another of its files to a merge, which it does until
    /// it is refused. By then it has dropped its other consumer.
    pub(crate) fn is_widening_a_merge(&self, held: usize) -> bool {
        let Self::SortWorkspace { sort, first } = self else { return false };
        Arc::strong_count(sort) == 1 && sort.has_spilled.load(Relaxed) && Some(held) > *first
    }

    /// Notes that the consumer is to be refused at a time when it would spill. False if it must not
    /// be.
    pub(crate) fn begin_spill(&mut self) -> bool {
        match self {
            Self::Repartition(turn) => return turn.take(),
            Self::Sort { sort, .. } => sort.has_spilled.store(true, Relaxed),
            _ => {}
        }
        true
    }

    /// Notes that the consumer now holds `held` bytes.
    #[inline]
    pub(crate) fn note(&mut self, held: usize) {
        if let Self::SortWorkspace { sort, first } = self {
            sort.has_workspace.store(held > 0, Relaxed);
            first.get_or_insert(held);
        }
    }
}
