//! Placing values, strings and slices in a context, directly or through a [`Branch`].
//!
//! # Invariants
//!
//! 1. `allocate_for_values` returns a new chunk that fits its layout. The chunk lasts as long as
//!    the references that the methods here return: for the borrow of a context (invariant 2 of
//!    `context`), or for a branch's first lifetime (invariant 2 of `branch`).
#![allow(clippy::mut_from_ref)] // Each call returns a new chunk.

use std::{alloc::Layout, fmt, ptr::NonNull, slice, str};

use allocator_api2::vec::Vec;

use super::{Branch, Context, VecExt, format::FormatBuffer};
use crate::{
    Kind, OutOfMemory,
    account::{Mode, or_panic},
};

/// The methods that a context and a branch have in common. What they return lasts for the given
/// lifetime, or with none for the borrow of `self`.
///
/// They call four methods that each type defines: `allocate_for_values`, `context`, `allocator` and
/// `leak_items`.
macro_rules! alloc_methods {
    ($($a:lifetime)?) => {
        /// Moves `value` into the context. It is never dropped.
        ///
        /// # Panics
        ///
        /// If the memory is refused.
        #[inline(always)]
        #[track_caller]
        pub fn alloc<T>(&self, value: T) -> &$($a)? mut T {
            or_panic(self.try_alloc(value))
        }

        /// Like [`alloc`](Self::alloc), but returns the error.
        ///
        /// # Errors
        ///
        /// If the memory is refused.
        #[inline(always)]
        pub fn try_alloc<T>(&self, value: T) -> Result<&$($a)? mut T, OutOfMemory> {
            self.try_alloc_with(|| value)
        }

        /// Allocates, and then places what `make` returns. This order can avoid copying a large
        /// value.
        ///
        /// # Panics
        ///
        /// If the memory is refused.
        #[inline(always)]
        #[track_caller]
        pub fn alloc_with<T>(&self, make: impl FnOnce() -> T) -> &$($a)? mut T {
            or_panic(self.try_alloc_with(make))
        }

        /// Like [`alloc_with`](Self::alloc_with), but returns the error.
        ///
        /// # Errors
        ///
        /// If the memory is refused. `make` is then not called.
        #[inline(always)]
        pub fn try_alloc_with<T>(
            &self,
            make: impl FnOnce() -> T,
        ) -> Result<&$($a)? mut T, OutOfMemory> {
            let mut chunk = self.allocate_for_values(Layout::new::<T>())?.cast::<T>();
            // SAFETY: By invariant 1 the chunk is new, fits a `T` and outlives the reference. It is
            // written before the reference is made.
            unsafe {
                chunk.write(make());
                Ok(chunk.as_mut())
            }
        }

        /// Copies `text` into the context.
        ///
        /// # Panics
        ///
        /// If the memory is refused.
        #[inline]
        #[track_caller]
        pub fn alloc_str(&self, text: &str) -> &$($a)? mut str {
            or_panic(self.try_alloc_str(text))
        }

        /// Like [`alloc_str`](Self::alloc_str), but returns the error.
        ///
        /// # Errors
        ///
        /// If the memory is refused.
        #[inline]
        pub fn try_alloc_str(&self, text: &str) -> Result<&$($a)? mut str, OutOfMemory> {
            let bytes = self.try_alloc_slice_copy(text.as_bytes())?;
            // SAFETY: The bytes are a copy of a `str`, and so are UTF-8.
            Ok(unsafe { str::from_utf8_unchecked_mut(bytes) })
        }

        /// Formats into the context, as `format!` does on the heap. It takes a `format_args!`.
        ///
        /// Long text is built in a buffer that doubles as it grows. If the buffer ends up with a
        /// block of its own, its unused part stays allocated with the text.
        ///
        /// # Panics
        ///
        /// If the memory is refused. Also if a value's own formatting returns an error.
        #[inline]
        #[track_caller]
        pub fn alloc_fmt(&self, arguments: fmt::Arguments<'_>) -> &$($a)? mut str {
            or_panic(self.try_alloc_fmt(arguments))
        }

        /// Like [`alloc_fmt`](Self::alloc_fmt), but returns the error.
        ///
        /// # Errors
        ///
        /// If the memory is refused.
        ///
        /// # Panics
        ///
        /// If a value's own formatting returns an error.
        #[inline]
        #[track_caller]
        pub fn try_alloc_fmt(
            &self,
            arguments: fmt::Arguments<'_>,
        ) -> Result<&$($a)? mut str, OutOfMemory> {
            let mut text = FormatBuffer::new_in(self.allocator());
            text.write(arguments)?;
            if let Some(short) = text.as_short() {
                return self.try_alloc_str(short);
            }
            // SAFETY: The buffer holds UTF-8 by invariant 1 of `format`.
            Ok(unsafe { str::from_utf8_unchecked_mut(self.leak_items(text.into_long())) })
        }

        /// Copies `items` into the context.
        ///
        /// # Panics
        ///
        /// If the memory is refused.
        #[inline]
        #[track_caller]
        pub fn alloc_slice_copy<T: Copy>(&self, items: &[T]) -> &$($a)? mut [T] {
            or_panic(self.try_alloc_slice_copy(items))
        }

        /// Like [`alloc_slice_copy`](Self::alloc_slice_copy), but returns the error.
        ///
        /// # Errors
        ///
        /// If the memory is refused.
        #[inline]
        pub fn try_alloc_slice_copy<T: Copy>(
            &self,
            items: &[T],
        ) -> Result<&$($a)? mut [T], OutOfMemory> {
            let chunk = self.allocate_for_values(Layout::for_value(items))?.cast::<T>().as_ptr();
            // SAFETY: By invariant 1 the chunk fits the items and outlives the slice. It is new, so
            // it does not overlap `items`.
            unsafe {
                chunk.copy_from_nonoverlapping(items.as_ptr(), items.len());
                Ok(slice::from_raw_parts_mut(chunk, items.len()))
            }
        }

        /// Places a clone of each of `items`.
        ///
        /// # Panics
        ///
        /// If the memory is refused.
        #[inline]
        #[track_caller]
        pub fn alloc_slice_clone<T: Clone>(&self, items: &[T]) -> &$($a)? mut [T] {
            or_panic(self.try_alloc_slice_clone(items))
        }

        /// Like [`alloc_slice_clone`](Self::alloc_slice_clone), but returns the error.
        ///
        /// # Errors
        ///
        /// If the memory is refused.
        #[inline]
        pub fn try_alloc_slice_clone<T: Clone>(
            &self,
            items: &[T],
        ) -> Result<&$($a)? mut [T], OutOfMemory> {
            self.try_alloc_slice_fill_with(items.len(), |index| items[index].clone())
        }

        /// Places `len` values, each made by `make` from its index.
        ///
        /// # Panics
        ///
        /// If the memory is refused, or the size overflows.
        #[inline]
        #[track_caller]
        pub fn alloc_slice_fill_with<T>(
            &self,
            len: usize,
            make: impl FnMut(usize) -> T,
        ) -> &$($a)? mut [T] {
            or_panic(self.try_alloc_slice_fill_with(len, make))
        }

        /// Like [`alloc_slice_fill_with`](Self::alloc_slice_fill_with), but returns the error.
        ///
        /// # Errors
        ///
        /// If the memory is refused, or the size overflows. `make` is then not called.
        #[inline]
        pub fn try_alloc_slice_fill_with<T>(
            &self,
            len: usize,
            mut make: impl FnMut(usize) -> T,
        ) -> Result<&$($a)? mut [T], OutOfMemory> {
            let layout = Layout::array::<T>(len).map_err(|_| self.context().record_overflow())?;
            let chunk = self.allocate_for_values(layout)?.cast::<T>().as_ptr();
            // SAFETY: By invariant 1 the chunk is new, fits `len` values and outlives the slice.
            // The slice is made only once all are written, so a panic in `make` exposes nothing.
            unsafe {
                (0..len).for_each(|index| chunk.add(index).write(make(index)));
                Ok(slice::from_raw_parts_mut(chunk, len))
            }
        }

        /// Places `len` copies of `value`.
        ///
        /// # Panics
        ///
        /// If the memory is refused, or the size overflows.
        #[inline]
        #[track_caller]
        pub fn alloc_slice_fill_copy<T: Copy>(&self, len: usize, value: T) -> &$($a)? mut [T] {
            or_panic(self.try_alloc_slice_fill_copy(len, value))
        }

        /// Like [`alloc_slice_fill_copy`](Self::alloc_slice_fill_copy), but returns the error.
        ///
        /// # Errors
        ///
        /// If the memory is refused, or the size overflows.
        #[inline]
        pub fn try_alloc_slice_fill_copy<T: Copy>(
            &self,
            len: usize,
            value: T,
        ) -> Result<&$($a)? mut [T], OutOfMemory> {
            self.try_alloc_slice_fill_with(len, |_| value)
        }

        /// Places `len` clones of `value`.
        ///
        /// # Panics
        ///
        /// If the memory is refused, or the size overflows.
        #[inline]
        #[track_caller]
        pub fn alloc_slice_fill_clone<T: Clone>(&self, len: usize, value: &T) -> &$($a)? mut [T] {
            or_panic(self.try_alloc_slice_fill_clone(len, value))
        }

        /// Like [`alloc_slice_fill_clone`](Self::alloc_slice_fill_clone), but returns the error.
        ///
        /// # Errors
        ///
        /// If the memory is refused, or the size overflows.
        #[inline]
        pub fn try_alloc_slice_fill_clone<T: Clone>(
            &self,
            len: usize,
            value: &T,
        ) -> Result<&$($a)? mut [T], OutOfMemory> {
            self.try_alloc_slice_fill_with(len, |_| value.clone())
        }

        /// Places `len` default values.
        ///
        /// # Panics
        ///
        /// If the memory is refused, or the size overflows.
        #[inline]
        #[track_caller]
        pub fn alloc_slice_fill_default<T: Default>(&self, len: usize) -> &$($a)? mut [T] {
            or_panic(self.try_alloc_slice_fill_default(len))
        }

        /// Like [`alloc_slice_fill_default`](Self::alloc_slice_fill_default), but returns the
        /// error.
        ///
        /// # Errors
        ///
        /// If the memory is refused, or the size overflows.
        #[inline]
        pub fn try_alloc_slice_fill_default<T: Default>(
            &self,
            len: usize,
        ) -> Result<&$($a)? mut [T], OutOfMemory> {
            self.try_alloc_slice_fill_with(len, |_| T::default())
        }

        /// Places as many of `items` as the iterator's `len` says that it has. For an iterator of
        /// unknown length, use [`alloc_slice_collect`](Self::alloc_slice_collect).
        ///
        /// # Panics
        ///
        /// If the memory is refused, or the size overflows. Also if the iterator ends early.
        #[inline]
        #[track_caller]
        pub fn alloc_slice_fill_iter<T, I>(&self, items: I) -> &$($a)? mut [T]
        where
            I: IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        {
            or_panic(self.try_alloc_slice_fill_iter(items))
        }

        /// Like [`alloc_slice_fill_iter`](Self::alloc_slice_fill_iter), but returns the error.
        ///
        /// # Errors
        ///
        /// If the memory is refused, or the size overflows. No item has then been taken.
        ///
        /// # Panics
        ///
        /// If the iterator ends early.
        #[inline]
        #[track_caller]
        pub fn try_alloc_slice_fill_iter<T, I>(
            &self,
            items: I,
        ) -> Result<&$($a)? mut [T], OutOfMemory>
        where
            I: IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        {
            let mut items = items.into_iter();
            self.try_alloc_slice_fill_with(items.len(), |_| {
                items.next().expect("the iterator has fewer items than its `len` says")
            })
        }

        /// Places all of `items`, however many there are.
        ///
        /// The items are gathered in a buffer that doubles as it grows. If the buffer ends up with
        /// a block of its own, its unused part stays allocated with the slice.
        ///
        /// # Panics
        ///
        /// If the memory is refused, or the size overflows.
        #[inline]
        #[track_caller]
        pub fn alloc_slice_collect<T>(
            &self,
            items: impl IntoIterator<Item = T>,
        ) -> &$($a)? mut [T] {
            or_panic(self.try_alloc_slice_collect(items))
        }

        /// Like [`alloc_slice_collect`](Self::alloc_slice_collect), but returns the error.
        ///
        /// # Errors
        ///
        /// If the memory is refused, or the size overflows. The items taken so far have then been
        /// dropped.
        #[inline]
        pub fn try_alloc_slice_collect<T>(
            &self,
            items: impl IntoIterator<Item = T>,
        ) -> Result<&$($a)? mut [T], OutOfMemory> {
            let (mut items, mut buffer) = (items.into_iter(), Vec::new_in(self.allocator()));
            buffer.try_reserve_exact(items.size_hint().0)?;
            items.try_for_each(|item| buffer.try_push(item))?;
            Ok(self.leak_items(buffer))
        }
    };
}

/// Values placed by these methods are never dropped: their memory is simply taken back at a reset.
/// [`alloc_owned`](Self::alloc_owned) is for a value whose destructor has to run.
///
/// Each `try_` method fails if a limit or the system refuses the memory, and the method without the
/// prefix then panics with that error's message.
///
/// ```
/// let cx = memctx::Root::new("row", memctx::Bump::new());
/// let total = cx.alloc(40);
/// *total += 2;
///
/// let (table, column) = ("orders", "price");
/// assert_eq!(cx.try_alloc_fmt(format_args!("{table}.{column}"))?, "orders.price");
/// assert_eq!(cx.alloc_slice_fill_iter((0..4).map(|i| i * i)), [0, 1, 4, 9]);
/// assert_eq!(cx.alloc_slice_collect("a,b".split(',')), ["a", "b"]);
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
impl<K: Kind> Context<K> {
    alloc_methods!();

    /// Allocates an uninitialised chunk, valid until the context is reset or dropped.
    ///
    /// # Panics
    ///
    /// If the memory is refused.
    #[inline(always)]
    #[track_caller]
    pub fn alloc_layout(&self, layout: Layout) -> NonNull<u8> {
        or_panic(self.try_alloc_layout(layout))
    }

    /// Like [`alloc_layout`](Self::alloc_layout), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    #[inline(always)]
    pub fn try_alloc_layout(&self, layout: Layout) -> Result<NonNull<u8>, OutOfMemory> {
        self.allocate_chunk(layout, Mode::Strict, false).ok_or_else(|| self.refusal_error())
    }

    #[inline(always)]
    fn context(&self) -> &Self {
        self
    }

    #[inline(always)]
    fn allocator(&self) -> &Self {
        self
    }

    /// Leaves the items in the context, and frees their buffer's unused capacity if that needs no
    /// new block. No limit refuses a shrink, so a shrink that took a block could exceed a limit.
    #[inline]
    fn leak_items<'a, T>(&self, mut buffer: Vec<T, &'a Self>) -> &'a mut [T] {
        let layout = Layout::array::<T>(buffer.capacity());
        if layout.is_ok_and(|layout| self.shrinks_without_block(layout)) {
            buffer.shrink_to_fit();
        }
        buffer.leak()
    }
}

/// A branch has the same `alloc` methods as a [`Context`]. The values that they place are never
/// dropped.
impl<'a> Branch<'a, '_> {
    alloc_methods!('a);

    #[inline(always)]
    fn allocator(&self) -> Branch<'a, 'a> {
        *self
    }

    /// Leaves the items in the branch, and shrinks their buffer to fit. Any chunk of a branch can
    /// shrink in place, so this needs no new block.
    #[inline]
    fn leak_items<T>(&self, mut buffer: Vec<T, Branch<'a, 'a>>) -> &'a mut [T] {
        buffer.shrink_to_fit();
        buffer.leak()
    }
}
