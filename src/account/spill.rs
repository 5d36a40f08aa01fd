//! Asking the largest holders to spill. Asking only sets flags: no operator's code runs here.

use std::{fmt, ptr, sync::Arc};

use super::{Account, node::Node};
use crate::sync::{AtomicBool, Ordering::Relaxed, lock};

/// A spillable account, listed in itself and in each ancestor.
pub(super) struct Spiller {
    account: Account,
    requested: AtomicBool,
}

/// An operator's declaration that it can spill, and the flag that asks it to.
///
/// When an account refuses a request or is charged past its soft limit, the largest spillable
/// holders at or below it are asked, until what they hold covers the excess. An idle one is never
/// asked and has no share set aside. Each spills on its own thread, when it next polls. Dropping
/// the flag withdraws the declaration.
///
/// ```
/// use memctx::{Account, Limit};
///
/// let query = Account::new("query", Limit::hard(100).with_soft(80));
/// let (sort, join) = (query.child("sort", Limit::NONE), query.child("join", Limit::NONE));
/// let (sort_flag, join_flag) = (sort.spill_flag(), join.spill_flag());
///
/// let runs = sort.reserve(70)?;
/// let table = join.reserve(20)?;
/// assert!(sort_flag.is_requested() && !join_flag.is_requested());
///
/// drop(runs); // written to disk
/// sort_flag.clear();
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
#[must_use = "dropping a `SpillFlag` withdraws it"]
pub struct SpillFlag {
    spiller: Arc<Spiller>,
    /// Its place in the list of each account up the chain.
    slots: Vec<usize>,
}

impl Account {
    /// Declares that what this account holds can be spilled on request.
    ///
    /// Declare it on an operator's own account and not also on one above or below that, or the same
    /// bytes count twice towards what has been asked for.
    pub fn spill_flag(&self) -> SpillFlag {
        let spiller =
            Arc::new(Spiller { account: self.clone(), requested: AtomicBool::new(false) });
        let slots = self.0.chain().map(|node| lock(&node.spillers).insert(spiller.clone()));
        SpillFlag { slots: slots.collect(), spiller }
    }
}

impl SpillFlag {
    /// Whether the operator has been asked to spill. This is one load.
    #[inline]
    pub fn is_requested(&self) -> bool {
        self.spiller.requested.load(Relaxed)
    }

    /// Lowers the flag. Call it after every spill, whatever prompted it.
    #[inline]
    pub fn clear(&self) {
        self.spiller.requested.store(false, Relaxed);
    }
}

impl Drop for SpillFlag {
    fn drop(&mut self) {
        for (node, &slot) in self.spiller.account.0.chain().zip(&self.slots) {
            lock(&node.spillers).remove(slot);
        }
    }
}

impl fmt::Debug for SpillFlag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpillFlag")
            .field("account", &self.spiller.account.name())
            .field("requested", &self.is_requested())
            .finish()
    }
}

impl Spiller {
    /// What spilling everything would release from `ancestor`: floors on the way keep their part.
    fn relief(&self, ancestor: &Node) -> usize {
        let below = self.account.0.chain().take_while(|&node| !ptr::eq(node, ancestor));
        below.fold(self.account.used(), |relief, node| {
            relief.min(node.used.load(Relaxed).saturating_sub(node.floor))
        })
    }
}

impl Node {
    /// Asks holders, largest first, until those asked could release `excess` bytes.
    #[cold]
    pub(super) fn ask_to_spill(&self, excess: usize) {
        let spillers = lock(&self.spillers);
        let with_flag = |requested| {
            let matching = spillers.iter().filter(move |s| s.requested.load(Relaxed) == requested);
            matching.map(|spiller| (spiller.relief(self), spiller))
        };
        let total = |sum: usize, (relief, _)| sum.saturating_add(relief);
        let mut missing = excess.saturating_sub(with_flag(true).fold(0, total));
        if missing == 0 {
            return;
        }

        // The least relief that has to be asked for, found by bisection since sorting would allocate.
        let largest = with_flag(false).map(|(relief, _)| relief).max().unwrap_or(0);
        let (mut least, mut most) = (if largest >= missing { largest } else { 1 }, largest);
        while least < most {
            let middle = most - (most - least) / 2;
            if with_flag(false).filter(|&(relief, _)| relief >= middle).fold(0, total) >= missing {
                least = middle;
            } else {
                most = middle - 1;
            }
        }
        let larger = with_flag(false).filter(|&(relief, _)| relief > least);
        for (relief, spiller) in
            larger.chain(with_flag(false).filter(|&(relief, _)| relief >= least))
        {
            if missing == 0 {
                break;
            }
            spiller.requested.store(true, Relaxed);
            missing = missing.saturating_sub(relief);
        }
    }
}
