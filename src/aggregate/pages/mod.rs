//! The bytes of each partition that are in memory, as chains of equal pages.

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

/// How far past a write its page is prefetched. The processor cannot follow hundreds of partitions.
const WRITE_AHEAD: usize = 128;
/// The end of a list. No link has this index.
const NONE: u32 = u32::MAX;

/// Room for a frame's header, and then data. Its capacity has room for a checksum too.
pub type Page = Vec<u8, Shared>;

/// A full page in a chain, or no page in the list of unused links.
struct PageLink {
    page: Page,
    next: u32,
}

/// One partition: its full pages, and then the one that is being filled.
pub struct Chain {
    /// Has no bytes if there is no such page.
    tail: Page,
    filled: usize,
    first: u32,
    last: u32,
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

/// How far a chain has been read by someone who leaves its pages there.
#[derive(Clone, Copy, Default)]
pub struct PageCursor {
    /// The link of the last full page that was read.
    after: Option<u32>,
}

pub struct Pages {
    chains: Vec<Chain, Shared>,
    links: Vec<PageLink, Shared>,
    unused: u32,
    size: usize,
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

    /// Whether `account` now pays for the pages.
    pub fn move_charge_to(&self, account: &Account) -> bool {
        self.charge.move_to(account)
    }

    /// The last page of a partition, and how much of it is filled, which a writer adds to.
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

    /// Adds a page to a partition that has none with room.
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

    /// Allocates a page, and makes sure of an unused link.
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

    /// Takes a partition's first page, cut to the bytes that are filled.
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

    /// Frees the pages of a partition, and gives it back the `rest` that was split off.
    pub fn clear(&mut self, partition: usize, rest: Option<Chain>) {
        while self.pop(partition).is_some() {}
        if let Some(rest) = rest {
            self.chains[partition] = rest;
        }
    }

    /// The data of the page after `cursor`, and whether it is the partition's last.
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

    /// Calls `visit` with each page of a partition, cut to the bytes that are filled.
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
