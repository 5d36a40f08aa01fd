//! The bytes of each partition that are in memory, as chains of *pages*.
//!
//! A page is a chunk of one fixed size, unrelated to the OS's pages. It keeps room before and after
//! its data, so that `spill` can turn it into a frame in place:
//!
//! ```text
//! | HEADER | records, which may continue in the next page | CHECKSUM |
//! ```
//!
//! A writer appends to a partition's [`tail`](Pages::tail) and [`add`](Pages::add)s a page when
//! that is full. A reader [`pop`](Pages::pop)s pages from the front. All the pages of a set are in
//! one context, whose charge [`charge`] can move to another operator.

mod charge;

use allocator_api2::vec::Vec;

use self::charge::MovableCharge;
use crate::{
    Account, OutOfMemory, Shared, VecExt,
    aggregate::memory::{Memory, filled},
    hint::prefetch,
};

/// The bytes kept free at the start of each page, for the two lengths in its frame on disk.
pub const HEADER: usize = 2 * size_of::<u16>();
/// The bytes kept free at the end of each page, for its frame's checksum.
pub const CHECKSUM: usize = size_of::<u32>();

/// How far past a write its page is prefetched, since the hardware prefetcher cannot follow
/// hundreds of partitions. Two cache lines cover the next few records without evicting much.
const WRITE_AHEAD: usize = 128;
/// The end of a list. No link has this index.
const NONE: u32 = u32::MAX;

/// [`HEADER`] unused bytes, and then data. Its spare capacity has room for a checksum.
pub type Page = Vec<u8, Shared>;

/// A list node: either a full page in a chain, or an empty vector in the list of unused links.
struct PageLink {
    page: Page,
    next: u32,
}

/// One partition's pages: a linked list of full ones, and then the one that is being filled.
pub struct Chain {
    /// The page that is being filled, or an empty vector if there is none.
    tail: Page,
    /// How many bytes of `tail` are used, including the header.
    filled: usize,
    /// The links of the first and the last full page, or [`NONE`].
    first: u32,
    last: u32,
    /// The number of full pages.
    full: usize,
}

impl Chain {
    fn new(context: &Shared) -> Self {
        Self { tail: Vec::new_in(context.clone()), filled: 0, first: NONE, last: NONE, full: 0 }
    }

    fn pages(&self) -> usize {
        self.full + usize::from(!self.tail.is_empty())
    }
}

/// A position in a chain, for reading its pages without removing them.
#[derive(Clone, Copy, Default)]
pub struct PageCursor {
    /// The link of the last full page that was read.
    after: Option<u32>,
}

/// The pages of one set of partitions.
pub struct Pages {
    /// One chain for each partition.
    chains: Vec<Chain, Shared>,
    links: Vec<PageLink, Shared>,
    /// The head of the list of unused links.
    unused: u32,
    size: usize,
    /// The number of pages in all the chains.
    count: usize,
    charge: MovableCharge,
}

impl Pages {
    pub(super) fn new(memory: &Memory, fanout: usize, size: usize) -> Result<Self, OutOfMemory> {
        let (charge, context) = MovableCharge::with_context(memory)?;
        let mut chains = Vec::new_in(context.clone());
        chains.try_reserve_exact(fanout).map_err(|error| charge.cause_of(error.into()))?;
        chains.resize_with(fanout, || Chain::new(&context));
        Ok(Self { chains, links: Vec::new_in(context), unused: NONE, size, count: 0, charge })
    }

    /// The size of each page.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn bytes(&self) -> usize {
        self.count * self.size
    }

    pub fn bytes_in(&self, partition: usize) -> usize {
        self.chains[partition].pages() * self.size
    }

    /// The bytes of the records in a partition.
    pub fn data_in(&self, partition: usize) -> usize {
        let chain = &self.chains[partition];
        chain.full * (self.size - HEADER - CHECKSUM) + chain.filled.saturating_sub(HEADER)
    }

    /// Tries to move the charge for the pages to `account`, and returns whether `account` now pays.
    pub fn move_charge_to(&self, account: &Account) -> bool {
        self.charge.move_to(account)
    }

    /// The last page of a partition and its count of filled bytes, which the writer increases.
    #[inline(always)]
    pub(super) fn tail(&mut self, partition: usize) -> Option<(&mut [u8], &mut usize)> {
        let chain = self.chains.get_mut(partition)?;
        prefetch(chain.tail.as_ptr().wrapping_add(chain.filled + WRITE_AHEAD));
        Some((&mut chain.tail, &mut chain.filled))
    }

    /// Copies as much of `bytes` as the partition's last page has room for, and returns the rest.
    pub(super) fn write<'b>(&mut self, partition: usize, bytes: &'b [u8]) -> &'b [u8] {
        let chain = &mut self.chains[partition];
        let (now, later) = bytes.split_at(bytes.len().min(chain.tail.len() - chain.filled));
        chain.tail[chain.filled..][..now.len()].copy_from_slice(now);
        chain.filled += now.len();
        later
    }

    /// Adds a page to a partition whose last page is full, or which has none.
    pub(super) fn add(&mut self, partition: usize) -> Result<(), OutOfMemory> {
        let page = self.allocate().map_err(|refusal| self.charge.cause_of(refusal))?;
        let chain = &mut self.chains[partition];
        let full = std::mem::replace(&mut chain.tail, page);
        chain.filled = HEADER;
        self.count += 1;
        if !full.is_empty() {
            let link = self.unused;
            self.unused = self.links[link as usize].next;
            self.links[link as usize] = PageLink { page: full, next: NONE };
            match self.links.get_mut(chain.last as usize) {
                Some(last) => last.next = link,
                None => chain.first = link,
            }
            (chain.last, chain.full) = (link, chain.full + 1);
        }
        Ok(())
    }

    /// Allocates a page, and makes sure that there is an unused link for the page that it replaces.
    fn allocate(&mut self) -> Result<Page, OutOfMemory> {
        let context = self.links.allocator().clone();
        if self.unused == NONE {
            let link = u32::try_from(self.links.len()).expect("fewer than 128 TiB of pages");
            self.links.try_push(PageLink { page: Vec::new_in(context.clone()), next: NONE })?;
            self.unused = link;
        }
        let mut page = filled(0, self.size, context)?;
        page.truncate(self.size - CHECKSUM);
        Ok(page)
    }

    /// Removes a partition's first page, and returns it truncated to the bytes that are filled.
    pub(super) fn pop(&mut self, partition: usize) -> Option<Page> {
        let chain = &mut self.chains[partition];
        if chain.pages() == 0 {
            return None;
        }
        self.count -= 1;
        let no_page = Vec::new_in(self.links.allocator().clone());
        let Some(link) = self.links.get_mut(chain.first as usize) else {
            chain.tail.truncate(std::mem::take(&mut chain.filled));
            return Some(std::mem::replace(&mut chain.tail, no_page));
        };
        let next = std::mem::replace(&mut link.next, self.unused);
        (self.unused, chain.first, chain.full) = (chain.first, next, chain.full - 1);
        if chain.full == 0 {
            chain.last = NONE;
        }
        Some(std::mem::replace(&mut link.page, no_page))
    }

    /// Leaves a partition with only its first `most` bytes of pages, and returns the rest, if any.
    pub(super) fn split_off(&mut self, partition: usize, most: usize) -> Option<Chain> {
        let (chain, kept) = (&mut self.chains[partition], (most / self.size).max(1));
        if chain.full <= kept {
            return None;
        }
        let mut rest = std::mem::replace(chain, Chain::new(self.links.allocator()));
        (chain.first, chain.full, rest.full) = (rest.first, kept, rest.full - kept);
        chain.last = (1..kept).fold(chain.first, |link, _| self.links[link as usize].next);
        rest.first = std::mem::replace(&mut self.links[chain.last as usize].next, NONE);
        Some(rest)
    }

    /// Frees the pages of a partition, and then restores the `rest` that
    /// [`split_off`](Self::split_off) returned.
    pub fn clear(&mut self, partition: usize, rest: Option<Chain>) {
        while self.pop(partition).is_some() {}
        if let Some(rest) = rest {
            self.chains[partition] = rest;
        }
    }

    /// Advances `cursor` by a page. Returns that page's data, and whether it is the partition's
    /// last.
    pub fn peek(&self, partition: usize, cursor: &mut PageCursor) -> (&[u8], bool) {
        let chain = &self.chains[partition];
        let next = cursor.after.map_or(chain.first, |link| self.links[link as usize].next);
        match self.links.get(next as usize) {
            Some(link) => {
                cursor.after = Some(next);
                (&link.page[HEADER..], false)
            }
            None => (chain.tail.get(HEADER..chain.filled).unwrap_or_default(), true),
        }
    }

    /// Calls `visit` with each page of a partition, truncated to the bytes that are filled.
    pub fn for_each_mut(&mut self, partition: usize, mut visit: impl FnMut(&mut Page)) {
        let chain = &mut self.chains[partition];
        let mut next = chain.first;
        while let Some(link) = self.links.get_mut(next as usize) {
            visit(&mut link.page);
            next = link.next;
        }
        if chain.filled > HEADER {
            chain.tail.truncate(chain.filled);
            visit(&mut chain.tail);
        }
    }

    /// The same pages as [`for_each_mut`](Self::for_each_mut) visits.
    pub fn iter(&self, partition: usize) -> impl Iterator<Item = &[u8]> {
        let chain = &self.chains[partition];
        let first = self.links.get(chain.first as usize);
        std::iter::successors(first, |link| self.links.get(link.next as usize))
            .map(|link| &*link.page)
            .chain((chain.filled > HEADER).then_some(&*chain.tail))
    }
}
