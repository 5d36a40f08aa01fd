//! A fake operating system. It maps pages of one large allocation, can be told to fail calls, and
//! checks the arguments of each call.
//!
//! To be quick, it treats only the first word of every 512 bytes as contents. Those words are
//! called *marks*.

use std::{
    alloc::{self, Layout},
    ops::Range,
    sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak},
};

use crate::{
    pool::{
        central::CentralCache,
        size::{MIN_BLOCK, PAGE, UNIT},
        source::Os,
    },
    raw,
};

/// The size of a fake's address space. Once it is full, the fake refuses to map more.
const ADDRESS_SPACE: usize = 48 * UNIT;
/// What unmapped pages hold.
const JUNK: usize = 0xDEAD;

/// Address spaces that earlier fakes are done with. Their pages need not be faulted in again.
static UNUSED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// The marks of a range.
///
/// # Safety
///
/// The caller owns the range for as long as it uses the marks.
pub(super) unsafe fn marks<'a>(range: Range<usize>) -> impl Iterator<Item = &'a mut usize> {
    // SAFETY: the caller owns the range, so nothing else refers to its marks.
    range.step_by(MIN_BLOCK).map(|addr| unsafe { raw::pointer(addr).as_mut() })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Call {
    Map(usize),
    Unmap(Range<usize>),
    DropPages(Range<usize>),
    Remap(Range<usize>),
    Advise(Range<usize>, bool),
    Split(Range<usize>),
}

pub(super) struct FakeState {
    base: usize,
    page_size: usize,
    /// One flag for each 4 KiB of the address space.
    is_mapped: Vec<bool>,
    /// Which of the next fallible calls fail. Each call consumes the lowest bit, and fails if it is
    /// set.
    pub(super) failures: u64,
    pub(super) calls: Vec<Call>,
}

impl FakeState {
    pub(super) fn mapped_bytes(&self) -> usize {
        self.is_mapped.iter().filter(|&&is_mapped| is_mapped).count() * PAGE
    }

    pub(super) fn contains(&self, addr: usize) -> bool {
        (self.base..self.base + ADDRESS_SPACE).contains(&addr)
    }

    pub(super) fn is_mapped(&mut self, range: Range<usize>) -> bool {
        self.flags(range).iter().all(|&is_mapped| is_mapped)
    }

    fn flags(&mut self, range: Range<usize>) -> &mut [bool] {
        &mut self.is_mapped
            [(range.start - self.base) / PAGE..(range.end - self.base).div_ceil(PAGE)]
    }

    fn fails(&mut self) -> bool {
        let fails = self.failures & 1 == 1;
        self.failures >>= 1;
        fails
    }

    /// Maps the lowest free range that starts `offset` past a multiple of a unit.
    fn map(&mut self, len: usize, offset: usize) -> Option<usize> {
        assert!(len > 0 && len.is_multiple_of(self.page_size));
        let mut starts =
            (self.base + offset..=(self.base + ADDRESS_SPACE).checked_sub(len)?).step_by(UNIT);
        let start = starts.find(|&start| !self.flags(start..start + len).contains(&true))?;
        self.flags(start..start + len).fill(true);
        fill(start..start + len, 0);
        Some(start)
    }

    fn unmap(&mut self, pages: Range<usize>) {
        self.flags(pages.clone()).fill(false);
        fill(pages, JUNK);
    }
}

fn fill(pages: Range<usize>, value: usize) {
    // SAFETY: the pages are in the fake's address space, and the pool has either given them up or
    // not yet received them.
    unsafe { marks(pages) }.for_each(|mark| *mark = value);
}

impl Drop for FakeState {
    fn drop(&mut self) {
        UNUSED.lock().unwrap().push(self.base);
    }
}

/// A handle to a fake operating system. Clones share its state.
#[derive(Clone)]
pub(super) struct FakeOs {
    state: Arc<Mutex<FakeState>>,
    /// If this is set, every call checks that none of the cache's locks is held.
    pub(super) watched: Arc<OnceLock<Weak<CentralCache>>>,
}

impl FakeOs {
    pub(super) fn new(page_size: usize) -> Self {
        let base = UNUSED.lock().unwrap().pop().unwrap_or_else(|| {
            let layout = Layout::from_size_align(ADDRESS_SPACE + UNIT, 1).unwrap();
            // SAFETY: the layout is not empty.
            let start = unsafe { alloc::alloc_zeroed(layout) }.expose_provenance();
            static ALL: Mutex<Vec<usize>> = Mutex::new(Vec::new());
            // Leak checkers find the allocation here.
            ALL.lock().unwrap().push(start);
            start.next_multiple_of(UNIT)
        });
        let is_mapped = vec![false; ADDRESS_SPACE / PAGE];
        let state = FakeState { base, page_size, is_mapped, failures: 0, calls: Vec::new() };
        Self { state: Arc::new(Mutex::new(state)), watched: Arc::default() }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, FakeState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Records a call, and checks that it is on whole pages that are mapped.
    fn call(&self, call: Call) -> MutexGuard<'_, FakeState> {
        if let Some(cache) = self.watched.get().and_then(Weak::upgrade) {
            assert!(cache.shards.all().all(|shard| shard.state.try_lock().is_some()), "{call:x?}");
            assert!(cache.open_caches.open.try_lock().is_some(), "{call:x?}");
        }
        let mut state = self.state();
        if let Call::Unmap(pages)
        | Call::DropPages(pages)
        | Call::Remap(pages)
        | Call::Split(pages) = &call
        {
            assert!(
                !pages.is_empty() && (pages.start | pages.end).is_multiple_of(state.page_size),
                "{call:x?}"
            );
            assert!(state.is_mapped(pages.clone()), "{call:x?} is not of mapped pages");
        }
        state.calls.push(call);
        state
    }
}

// SAFETY: mapped ranges are disjoint parts of one allocation, and as far as the marks go, each call
// does what it should.
unsafe impl Os for FakeOs {
    fn page_size(&self) -> usize {
        self.state().page_size
    }

    fn map(&self, len: usize) -> Option<usize> {
        let mut state = self.call(Call::Map(len));
        if state.fails() { None } else { state.map(len, 0) }
    }

    unsafe fn unmap(&self, pages: Range<usize>) {
        self.call(Call::Unmap(pages.clone())).unmap(pages);
    }

    unsafe fn drop_pages(&self, pages: Range<usize>) -> bool {
        let fails = self.call(Call::DropPages(pages.clone())).fails();
        // A call that fails may have dropped some of the pages.
        fill(pages.start..if fails { pages.start + PAGE } else { pages.end }, 0);
        !fails
    }

    unsafe fn remap(&self, pages: Range<usize>, new_len: usize) -> Option<usize> {
        let mut state = self.call(Call::Remap(pages.clone()));
        let (fails, loses_alignment) = (state.fails(), state.fails());
        let offset = usize::from(loses_alignment) * state.page_size;
        let to = if fails { None } else { state.map(new_len, offset) }?;
        // SAFETY: both ranges are mapped, and they do not overlap.
        unsafe { marks(to..to + new_len).zip(marks(pages.clone())) }
            .for_each(|(to, from)| *to = *from);
        state.unmap(pages);
        Some(to)
    }

    fn advise(&self, pages: Range<usize>, is_huge: bool) {
        let state = self.call(Call::Advise(pages.clone(), is_huge));
        assert!(pages.start.is_multiple_of(UNIT) && pages.end.is_multiple_of(state.page_size));
        assert!(!is_huge || state.page_size == PAGE);
    }

    fn split(&self, page: Range<usize>) {
        drop(self.call(Call::Split(page)));
    }
}
