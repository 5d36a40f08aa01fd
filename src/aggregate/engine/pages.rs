//! The bytes of each partition that are still in memory, as chains of equal pages.

use allocator_api2::vec::Vec;

use super::disk::Checksum;
use crate::{Account, AllocSet, OutOfMemory, Root, Shared, hint::prefetch};

pub(super) const MIN_PAGE: usize = 128;
/// With its block's header, such a page is 32 KiB, and is released as soon as it is dropped.
pub(super) const MAX_PAGE: usize = (32 << 10) - 64;

/// How far past a write its page is prefetched. The processor cannot follow hundreds of partitions.
const WRITE_AHEAD: usize = 64;

/// The end of a chain. No page has this index.
const NONE: u32 = u32::MAX;

/// The size of page at which `budget` gives each partition two to four. Larger pages would be
/// spilled half empty, and smaller ones cost more to change and to write.
pub(super) fn page_size(budget: usize, fanout: usize) -> usize {
    (1 << (budget / (2 * fanout)).max(MIN_PAGE).ilog2()).min(MAX_PAGE)
}

struct Page {
    /// Data, and then room for a checksum.
    bytes: Vec<u8, Shared>,
    next: u32,
}

/// One partition. All its pages are full but the last.
#[derive(Clone, Copy)]
struct Chain {
    first: u32,
    last: u32,
    /// How much of the last page is data.
    filled: u32,
    pages: u32,
}

impl Chain {
    const EMPTY: Self = Self { first: NONE, last: NONE, filled: 0, pages: 0 };
}

pub(super) struct Pages {
    chains: Vec<Chain, Shared>,
    /// The first `in_use` are in chains, and the rest wait to be used again.
    pages: Vec<Page, Shared>,
    in_use: usize,
    size: usize,
}

impl Pages {
    pub(super) fn new(account: &Account, fanout: usize, size: usize) -> Result<Self, OutOfMemory> {
        let context =
            Root::builder("pages", AllocSet::new()).account(account).build()?.into_shared();
        let chains = filled(Chain::EMPTY, fanout, context.clone())?;
        Ok(Self { chains, pages: Vec::new_in(context), in_use: 0, size })
    }

    pub(super) fn size(&self) -> usize {
        self.size
    }

    /// The bytes of data that a page holds.
    pub(super) fn capacity(&self) -> usize {
        self.size - Checksum::SIZE
    }

    pub(super) fn is_empty(&self) -> bool {
        self.in_use == 0
    }

    /// The bytes of data in a partition.
    pub(super) fn len(&self, partition: usize) -> u64 {
        let chain = self.chains[partition];
        u64::from(chain.pages.saturating_sub(1)) * self.capacity() as u64 + u64::from(chain.filled)
    }

    /// Extends a partition by `size` bytes if its last page has room for them. Returns that page up
    /// to the end of the new bytes, and where they start.
    #[inline(always)]
    pub(super) fn extend(&mut self, partition: usize, size: usize) -> Option<(&mut [u8], usize)> {
        let chain = self.chains.get_mut(partition)?;
        let page = self.pages.get_mut(chain.last as usize)?;
        let start = chain.filled as usize;
        let end = start + size;
        let bytes = page.bytes.get_mut(..end + Checksum::SIZE)?;
        prefetch(bytes.as_ptr().wrapping_add(end + WRITE_AHEAD));
        chain.filled = end as u32;
        Some((&mut bytes[..end], start))
    }

    /// Copies as much of `bytes` as the partition's last page has room for, and returns the rest.
    pub(super) fn write<'b>(&mut self, partition: usize, bytes: &'b [u8]) -> &'b [u8] {
        let room = self.capacity() - self.chains[partition].filled as usize;
        let (now, later) = bytes.split_at(room.min(bytes.len()));
        let Some((page, start)) = self.extend(partition, now.len()) else { return bytes };
        page[start..].copy_from_slice(now);
        later
    }

    /// Adds a page to a partition that has none with room.
    pub(super) fn add(&mut self, partition: usize) -> Result<(), OutOfMemory> {
        if self.in_use == self.pages.len() {
            self.pages.try_reserve(1)?;
            let bytes = filled(0, self.size, self.pages.allocator().clone())?;
            self.pages.push(Page { bytes, next: NONE });
        }
        let page = u32::try_from(self.in_use).expect("fewer than 128 TiB of pages");
        self.pages[self.in_use].next = NONE;
        self.in_use += 1;
        let chain = &mut self.chains[partition];
        match self.pages.get_mut(chain.last as usize) {
            Some(last) => last.next = page,
            None => chain.first = page,
        }
        *chain = Chain { last: page, filled: 0, pages: chain.pages + 1, ..*chain };
        Ok(())
    }

    /// Moves the data of a partition's first page to `target`, and frees the page.
    pub(super) fn pop(&mut self, partition: usize, target: &mut [u8]) -> Option<usize> {
        let capacity = self.capacity();
        let chain = &mut self.chains[partition];
        let page = self.pages.get_mut(chain.first as usize)?;
        let size = if chain.pages == 1 { chain.filled as usize } else { capacity };
        target[..size].copy_from_slice(&page.bytes[..size]);
        page.bytes = Vec::new_in(page.bytes.allocator().clone());
        *chain = match chain.pages {
            1 => Chain::EMPTY,
            pages => Chain { first: page.next, pages: pages - 1, ..*chain },
        };
        Some(size)
    }

    /// Calls `visit` with each page of a partition and the length of its data.
    pub(super) fn for_each_mut(
        &mut self,
        partition: usize,
        mut visit: impl FnMut(&mut [u8], usize),
    ) {
        let (chain, capacity) = (self.chains[partition], self.capacity());
        let mut index = chain.first;
        while let Some(page) = self.pages.get_mut(index as usize) {
            index = page.next;
            visit(&mut page.bytes, if index == NONE { chain.filled as usize } else { capacity });
        }
    }

    /// The pages of a partition, whole.
    pub(super) fn iter(&self, partition: usize) -> impl Iterator<Item = &[u8]> {
        let first = self.pages.get(self.chains[partition].first as usize);
        std::iter::successors(first, |page| self.pages.get(page.next as usize))
            .map(|page| &*page.bytes)
    }

    /// Empties every partition, and keeps the pages.
    pub(super) fn clear(&mut self) {
        self.chains.fill(Chain::EMPTY);
        self.in_use = 0;
    }
}

/// `len` copies of `value`.
pub(super) fn filled<T: Copy, A: allocator_api2::alloc::Allocator>(
    value: T,
    len: usize,
    alloc: A,
) -> Result<Vec<T, A>, OutOfMemory> {
    let mut items = Vec::new_in(alloc);
    items.try_reserve_exact(len)?;
    items.resize(len, value);
    Ok(items)
}
