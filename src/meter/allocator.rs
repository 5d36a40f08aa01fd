//! The global allocator that stores an owner with each allocation.
//!
//! ```text
//! small:  | tag | the caller's bytes |
//! other:  | the caller's bytes | tag |
//! ```
//!
//! A tag at the start shares a cache line with bytes that the caller and the inner allocator touch
//! anyway, which saves a small allocation a cache miss. A tag at the end needs no padding, whatever
//! the alignment. It also leaves a large buffer as well aligned for vector loads as it would be
//! without a tag.
//!
//! # Invariants
//!
//! 1. An allocation of `size` bytes lies within `size + TAG` bytes from the inner allocator, which
//!    have the same alignment. The layout alone decides at which end the tag is. The tag holds the
//!    allocation's owner, if it has one.
//! 2. The allocation's `size` bytes are counted for an owner for as long as the tag names that
//!    owner.
//! 3. A pointer that comes back may be valid for the caller's bytes alone, so only its address is
//!    used (see `raw`).

use std::{
    alloc::{GlobalAlloc, Layout, System},
    ptr,
};

use super::{batch, current, owner::Owner};
use crate::{raw, sanitizer};

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct OwnerTag(Option<Owner>);

const TAG: usize = size_of::<OwnerTag>();

/// The largest allocation whose tag goes at the start. Past 1 KiB, one more cache miss costs little
/// compared with filling the allocation.
const MAX_SMALL: usize = 1024 - TAG;

/// A global allocator that lets accounts be charged for what std's own types allocate.
///
/// It wraps any other allocator, and counts only inside
/// [`Account::metering`](crate::Account::metering) and
/// [`Account::metered`](crate::Account::metered). It never refuses an allocation because of a
/// limit, since std would then abort. Every allocation of the process grows by one word, which
/// records the account that it belongs to.
///
/// ```
/// use std::alloc::System;
/// use memctx::{Account, Limit, Metered};
///
/// #[global_allocator]
/// static HEAP: Metered<System> = Metered::new(System);
///
/// let query = Account::new("query", Limit::hard(1000));
/// let text = query.metering(|| "x".repeat(1500));
/// assert_eq!(query.used(), 1500);
/// assert!(query.check().is_err());
///
/// std::thread::spawn(move || drop(text)).join().unwrap();
/// assert_eq!(query.used(), 0);
/// ```
///
/// The manual's page on metering gives its costs, and has a server with a limit for each request.
#[derive(Debug)]
pub struct Metered<A = System>(A);

impl<A> Metered<A> {
    /// Wraps `allocator`.
    pub const fn new(allocator: A) -> Self {
        Self(allocator)
    }
}

impl Metered {
    /// Whether the program's global allocator is a `Metered`, over any allocator.
    ///
    /// Without one, metering scopes still run and count nothing. So a program that relies on them
    /// should assert this when it starts. It costs one small allocation.
    ///
    /// ```
    /// assert!(!memctx::Metered::is_installed()); // this example has no `#[global_allocator]`
    /// ```
    pub fn is_installed() -> bool {
        current::is_allocator_installed()
    }
}

/// Where the parts of an allocation lie in the memory from the inner allocator.
#[derive(Clone, Copy)]
struct Shape {
    size: usize,
    align: usize,
    /// The offsets of the caller's bytes and of the tag.
    data: usize,
    tag: usize,
}

impl Shape {
    #[inline(always)]
    fn of(size: usize, align: usize) -> Self {
        let (data, tag) = if size <= MAX_SMALL && align <= TAG { (TAG, 0) } else { (0, size) };
        Self { size, align, data, tag }
    }

    /// Calls `action` with the shape of `layout`. Small allocations get their own inlined copy of
    /// `action`, in which the offsets are constants.
    #[inline(always)]
    fn with<R>(layout: Layout, action: impl FnOnce(Self) -> R) -> R {
        #[inline(never)]
        fn out_of_line<R>(layout: Layout, action: impl FnOnce(Shape) -> R) -> R {
            action(Shape::of(layout.size(), layout.align()))
        }
        match Self::of(layout.size(), layout.align()) {
            small @ Self { data: TAG, .. } => action(small),
            _ => out_of_line(layout, action),
        }
    }

    /// Whether the size still makes a valid `Layout` once the tag is added.
    #[inline(always)]
    fn fits(self) -> bool {
        self.size + TAG <= isize::MAX as usize + 1 - self.align
    }

    /// # Safety
    ///
    /// The shape [fits](Self::fits), and its alignment is that of a layout.
    #[inline(always)]
    unsafe fn inner_layout(self) -> Layout {
        // SAFETY: the caller guarantees that the alignment is valid and that the size fits, which
        // are the two conditions of a `Layout`.
        unsafe { Layout::from_size_align_unchecked(self.size + TAG, self.align) }
    }

    /// Writes the tag, and returns the caller's pointer.
    ///
    /// # Safety
    ///
    /// The inner allocator has given `memory`, with the [inner layout](Self::inner_layout).
    #[inline(always)]
    unsafe fn write_tag(self, memory: *mut u8, owner: Option<Owner>) -> *mut u8 {
        // SAFETY: the caller guarantees that `memory` has the inner layout, so the tag lies within
        // it. A tag is packed, and needs no alignment.
        unsafe { memory.add(self.tag).cast::<OwnerTag>().write(OwnerTag(owner)) };
        sanitizer::poison(memory.expose_provenance() + self.tag, TAG);
        memory.wrapping_add(self.data)
    }

    /// The memory that the inner allocator gave, and the owner in its tag.
    ///
    /// # Safety
    ///
    /// `data` is a live allocation of a `Metered`, with this shape.
    #[inline(always)]
    unsafe fn read_tag(self, data: *mut u8) -> (*mut u8, Option<Owner>) {
        let memory = data.addr() - self.data;
        sanitizer::unpoison(memory + self.tag, TAG);
        // SAFETY: the caller guarantees a live allocation of this shape, so the tag is at this
        // offset (invariant 1). The pointers are made from the address (invariant 3). The read is
        // volatile because the optimiser assumes that an allocation is the caller's bytes alone,
        // and must draw no conclusion from that about the tag.
        unsafe {
            let OwnerTag(owner) = raw::pointer::<OwnerTag>(memory + self.tag).read_volatile();
            (raw::pointer(memory).as_ptr(), owner)
        }
    }
}

/// Gets a new allocation from `inner`, and gives it to the current owner.
#[inline(always)]
fn allocate(shape: Shape, inner: impl FnOnce(Layout) -> *mut u8) -> *mut u8 {
    if !shape.fits() {
        return ptr::null_mut();
    }
    // SAFETY: the shape fits, as just checked, and its alignment is from a `Layout`.
    let memory = inner(unsafe { shape.inner_layout() });
    if memory.is_null() {
        return memory;
    }
    // SAFETY: the inner allocator has just returned `memory` for the inner layout.
    let data = unsafe { shape.write_tag(memory, current::current_owner()) };
    batch::count_new(shape.size);
    data
}

// SAFETY: by invariant 1, each call is passed on with the address and layout that the inner
// allocator knows, and the memory that comes back has room for the caller's bytes. Counting touches
// only the tag, and does not unwind.
unsafe impl<A: GlobalAlloc> GlobalAlloc for Metered<A> {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: a layout with a tag is never empty.
        let inner = move |tagged| unsafe { self.0.alloc(tagged) };
        Shape::with(
            layout,
            #[inline(always)]
            move |shape| allocate(shape, inner),
        )
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: a layout with a tag is never empty.
        let inner = |tagged| unsafe { self.0.alloc_zeroed(tagged) };
        allocate(Shape::of(layout.size(), layout.align()), inner)
    }

    #[inline]
    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        Shape::with(
            layout,
            #[inline(always)]
            move |shape| {
                // SAFETY: the caller guarantees a live allocation with this layout. So its shape
                // fits, and its bytes were counted for `owner` (invariant 2).
                unsafe {
                    let (memory, owner) = shape.read_tag(data);
                    self.0.dealloc(memory, shape.inner_layout());
                    batch::count_freed(owner, shape.size);
                }
            },
        );
    }

    #[inline]
    unsafe fn realloc(&self, data: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        let [old, new] = [layout.size(), new_size].map(|size| Shape::of(size, layout.align()));
        if !new.fits() {
            return ptr::null_mut();
        }
        // SAFETY: the caller guarantees a live allocation with this layout, whose bytes were
        // counted for `owner` (invariant 2). The inner `realloc` preserves the smaller size plus
        // `TAG` bytes, which covers the caller's bytes at either offset.
        unsafe {
            let (memory, owner) = old.read_tag(data);
            let resized = self.0.realloc(memory, old.inner_layout(), new.size + TAG);
            if resized.is_null() {
                sanitizer::poison(memory.addr() + old.tag, TAG);
                return resized;
            }
            if old.data != new.data {
                ptr::copy(resized.add(old.data), resized.add(new.data), old.size.min(new.size));
            }
            new.write_tag(resized, batch::count_resized(owner, old.size, new.size))
        }
    }
}
