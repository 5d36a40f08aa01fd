//! One partition of a pool's shared lists, and the record of demand that decides what they keep.
//!
//! A list is a stack, so the least that it has held over some time is the number of blocks that
//! nobody needed in that time. That many go back to the system; the rest are recent demand.

use super::{BlockSize, list::List, size::CLASSES};
use crate::meter;

/// A block goes back once it has been idle for this many whole seconds.
pub(super) const IDLE_SECONDS: usize = 4;

/// A thread that has asked for a class within this many milliseconds is probably running.
pub(super) const RUNNING: u32 = 10;
/// And within this many, probably waiting for a core.
pub(super) const RUNNABLE: u32 = 200;

/// The present, by two clocks that need only a load to read.
#[derive(Clone, Copy)]
pub(super) struct Now {
    /// The pool's count of misses.
    pub(super) misses: usize,
    /// The time when the pool last looked, wrapping.
    pub(super) millis: u32,
}

/// Tells when enough has happened that the clock is worth reading.
#[derive(Clone, Copy)]
pub(super) struct Pace(usize);

impl Pace {
    const BYTES: usize = 256 << 10;
    /// So at least every 64th operation reads the clock.
    const PER_OPERATION: usize = Self::BYTES / 64;

    pub(super) const fn new() -> Self {
        Self(0)
    }

    #[inline]
    pub(super) fn is_due_after(&mut self, size: BlockSize) -> bool {
        let left = self.0.checked_sub(size.bytes() + Self::PER_OPERATION);
        self.0 = left.unwrap_or(Self::BYTES);
        left.is_none()
    }
}

#[derive(Default)]
struct Class {
    list: List,
    len: usize,
    /// `idle[n]` blocks have gone untouched in this second and the `n` before it.
    idle: [usize; IDLE_SECONDS],
    /// The pool's count of misses when the class was last used.
    last_used: usize,
    /// The millisecond in which the shard's own threads last asked for the class.
    last_wanted: u32,
    /// Blocks that they have asked for and not given back, and those that they have given back.
    lent: usize,
    working: usize,
}

impl Class {
    /// How many of the blocks the shard's own threads will probably want again at once.
    #[inline]
    fn working_set(&self, now: Now, within_millis: u32) -> usize {
        // Another thread's `now` may be a little later than ours.
        let age = (now.millis.wrapping_sub(self.last_wanted) as i32).unsigned_abs();
        if age <= within_millis { self.working } else { 0 }
    }

    fn pop(&mut self) -> Option<usize> {
        let addr = self.list.pop()?;
        self.len -= 1;
        self.idle = self.idle.map(|idle| idle.min(self.len));
        Some(addr)
    }

    /// Ends a second, and returns how many blocks have now been idle long enough.
    fn end_second(&mut self) -> usize {
        self.idle.rotate_right(1);
        std::mem::replace(&mut self.idle[0], self.len)
    }
}

/// Blocks of one class on their way between shards.
pub(super) struct Batch {
    list: List,
    pub(super) count: usize,
}

pub(super) struct Shard {
    /// Empty until the first block arrives.
    classes: Vec<Class>,
    pub(super) cached: usize,
    /// The part of the pool's cap that this shard has drawn: at least `cached`.
    pub(super) allowance: usize,
    pub(super) hits: u64,
    pub(super) pace: Pace,
    /// The second in which its blocks were last aged.
    pub(super) second: usize,
}

impl Shard {
    pub(super) fn new() -> Self {
        Self { classes: Vec::new(), cached: 0, allowance: 0, hits: 0, pace: Pace::new(), second: 0 }
    }

    /// Gets the lists ready. `false` if there is no memory for them.
    pub(super) fn open(&mut self) -> bool {
        if self.classes.is_empty()
            && meter::pause(|| self.classes.try_reserve_exact(CLASSES)).is_ok()
        {
            self.classes.resize_with(CLASSES, Class::default);
        }
        !self.classes.is_empty()
    }

    /// Takes a block for one of the shard's own threads, which gets one elsewhere if this fails.
    #[inline]
    pub(super) fn take(&mut self, size: BlockSize, now: Now) -> Option<usize> {
        let class = self.classes.get_mut(size.class()?)?;
        class.working = class.working_set(now, RUNNABLE).saturating_sub(1);
        class.lent += 1;
        class.last_wanted = now.millis;
        let addr = class.pop()?;
        class.last_used = now.misses;
        self.cached -= size.bytes();
        self.hits += 1;
        Some(addr)
    }

    /// Gives up to `most` blocks, and their allowance, to a thread of another shard. It keeps those
    /// that its own threads have worked with in the last `spare_millis`.
    pub(super) fn surrender(
        &mut self,
        class: usize,
        most: usize,
        now: Now,
        spare_millis: Option<u32>,
    ) -> Batch {
        let working = |(class, millis): (&Class, u32)| class.working_set(now, millis);
        let kept = self.classes.get(class).zip(spare_millis).map_or(0, working);
        let count = self.len(class).saturating_sub(kept).min(most);
        self.allowance -= count * BlockSize::of_class(class).bytes();
        Batch { list: self.evict(class, count), count }
    }

    /// Takes over what another shard has surrendered, and returns one block of it. The shard is
    /// [open](Self::open).
    pub(super) fn receive(&mut self, class: usize, batch: Batch, now: Now) -> Option<usize> {
        let (first, size) = (batch.list.pop()?, BlockSize::of_class(class).bytes());
        let to = &mut self.classes[class];
        while let Some(addr) = batch.list.pop() {
            // SAFETY: the block has just left the list that owned it.
            unsafe { to.list.push(addr) };
        }
        to.len += batch.count - 1;
        to.working += batch.count - 1;
        to.last_used = now.misses;
        self.cached += (batch.count - 1) * size;
        self.allowance += batch.count * size;
        self.hits += 1;
        Some(first)
    }

    /// Keeps a block, if it has a class and the allowance covers it.
    ///
    /// # Safety
    ///
    /// The caller owns the block, which has this size, and gives it up if this returns `true`.
    #[inline]
    pub(super) unsafe fn keep(&mut self, addr: usize, size: BlockSize, now: Now) -> bool {
        let covered = size.bytes() <= self.allowance - self.cached;
        let class = size.class().and_then(|class| self.classes.get_mut(class));
        let Some(class) = class.filter(|_| covered) else { return false };
        // SAFETY: the caller's promise.
        unsafe { class.list.push(addr) };
        class.len += 1;
        if class.lent > 0 {
            class.lent -= 1;
            class.working += 1;
        }
        class.last_used = now.misses;
        self.cached += size.bytes();
        true
    }

    pub(super) fn len(&self, class: usize) -> usize {
        self.classes.get(class).map_or(0, |class| class.len)
    }

    /// The last use, and the index, of the stocked class that has waited longest.
    pub(super) fn stalest(&self) -> Option<(usize, usize)> {
        let stocked = self.classes.iter().enumerate().filter(|(_, class)| class.len > 0);
        stocked.map(|(index, class)| (class.last_used, index)).min()
    }

    /// Removes up to `count` blocks of a class, for the caller to return to the system.
    pub(super) fn evict(&mut self, class: usize, count: usize) -> List {
        let evicted = List::new();
        let Some(from) = self.classes.get_mut(class) else { return evicted };
        let count = count.min(from.len);
        for addr in std::iter::from_fn(|| from.list.pop()).take(count) {
            // SAFETY: the block has just left the list that owned it.
            unsafe { evicted.push(addr) };
        }
        // The blocks that go stand for the idlest ones.
        from.idle = from.idle.map(|idle| idle.saturating_sub(count));
        from.len -= count;
        self.cached -= count * BlockSize::of_class(class).bytes();
        evicted
    }

    /// Lets `seconds` pass for a class, and removes what has then been idle long enough.
    pub(super) fn decay(&mut self, class: usize, seconds: usize) -> List {
        let Some(aging) = self.classes.get_mut(class) else { return List::new() };
        // What was lent for good, to a thread that frees it elsewhere, is forgotten by halves.
        aging.lent /= 2;
        let expired = (0..seconds.min(IDLE_SECONDS + 1)).map(|_| aging.end_second()).max();
        self.evict(class, expired.unwrap_or(0))
    }

    /// Gives up the allowance that no block uses, and returns how much that was.
    pub(super) fn shed_allowance(&mut self) -> usize {
        std::mem::replace(&mut self.allowance, self.cached) - self.cached
    }
}
