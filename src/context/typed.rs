//! Placing values, strings and slices in a context.
#![allow(clippy::mut_from_ref)] // Each call returns a new chunk.

use std::{alloc::Layout, ptr::NonNull, slice, str};

use super::Context;
use crate::{Kind, OutOfMemory, account::Mode};

#[inline(always)]
#[track_caller]
pub(super) fn or_panic<T>(result: Result<T, OutOfMemory>) -> T {
    #[cold]
    #[track_caller]
    fn fail(error: OutOfMemory) -> ! {
        panic!("{error}")
    }
    match result {
        Ok(value) => value,
        Err(error) => fail(error),
    }
}

/// Values placed by these methods are never dropped: their memory is simply taken back at a reset.
/// [`alloc_owned`](Self::alloc_owned) is for a value whose destructor has to run.
///
/// Each `try_` method fails if a limit or the system refuses the memory, and the method without the
/// prefix then panics with that error's message.
impl<K: Kind> Context<K> {
    /// Moves `value` into the context. It is never dropped.
    ///
    /// ```
    /// let cx = memctx::Root::new("row", memctx::Bump::new());
    /// let total = cx.alloc(40);
    /// *total += 2;
    /// assert_eq!(*total, 42);
    /// ```
    ///
    /// # Panics
    ///
    /// If the memory is refused.
    #[inline(always)]
    #[track_caller]
    pub fn alloc<T>(&self, value: T) -> &mut T {
        or_panic(self.try_alloc(value))
    }

    /// Like [`alloc`](Self::alloc), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    #[inline(always)]
    pub fn try_alloc<T>(&self, value: T) -> Result<&mut T, OutOfMemory> {
        self.try_alloc_with(|| value)
    }

    /// Allocates, and then places what `make` returns, which can spare a large value a copy.
    ///
    /// # Panics
    ///
    /// If the memory is refused.
    #[inline(always)]
    #[track_caller]
    pub fn alloc_with<T>(&self, make: impl FnOnce() -> T) -> &mut T {
        or_panic(self.try_alloc_with(make))
    }

    /// Like [`alloc_with`](Self::alloc_with), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused. `make` is then not called.
    #[inline(always)]
    pub fn try_alloc_with<T>(&self, make: impl FnOnce() -> T) -> Result<&mut T, OutOfMemory> {
        let mut chunk = self.try_alloc_layout(Layout::new::<T>())?.cast::<T>();
        // SAFETY: the chunk is new, fits a `T`, and lasts as long as this borrow of the context.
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
    pub fn alloc_str(&self, text: &str) -> &mut str {
        or_panic(self.try_alloc_str(text))
    }

    /// Like [`alloc_str`](Self::alloc_str), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    #[inline]
    pub fn try_alloc_str(&self, text: &str) -> Result<&mut str, OutOfMemory> {
        let bytes = self.try_alloc_slice_copy(text.as_bytes())?;
        // SAFETY: they are a copy of a `str`.
        Ok(unsafe { str::from_utf8_unchecked_mut(bytes) })
    }

    /// Copies `items` into the context.
    ///
    /// # Panics
    ///
    /// If the memory is refused.
    #[inline]
    #[track_caller]
    pub fn alloc_slice_copy<T: Copy>(&self, items: &[T]) -> &mut [T] {
        or_panic(self.try_alloc_slice_copy(items))
    }

    /// Like [`alloc_slice_copy`](Self::alloc_slice_copy), but returns the error.
    ///
    /// # Errors
    ///
    /// If the memory is refused.
    #[inline]
    pub fn try_alloc_slice_copy<T: Copy>(&self, items: &[T]) -> Result<&mut [T], OutOfMemory> {
        let chunk = self.try_alloc_layout(Layout::for_value(items))?.cast::<T>().as_ptr();
        // SAFETY: the chunk is new, fits the items, and lasts as long as this borrow.
        unsafe {
            chunk.copy_from_nonoverlapping(items.as_ptr(), items.len());
            Ok(slice::from_raw_parts_mut(chunk, items.len()))
        }
    }

    /// Places `len` values, each made by `make` from its index. They are never dropped.
    ///
    /// # Panics
    ///
    /// If the memory is refused, or the size overflows.
    #[inline]
    #[track_caller]
    pub fn alloc_slice_fill_with<T>(&self, len: usize, make: impl FnMut(usize) -> T) -> &mut [T] {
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
    ) -> Result<&mut [T], OutOfMemory> {
        let layout = Layout::array::<T>(len).map_err(|_| self.overflow())?;
        let chunk = self.try_alloc_layout(layout)?.cast::<T>().as_ptr();
        // SAFETY: the chunk is new, fits `len` values, and lasts as long as this borrow. If `make`
        // panics, no reference to it exists.
        unsafe {
            (0..len).for_each(|index| chunk.add(index).write(make(index)));
            Ok(slice::from_raw_parts_mut(chunk, len))
        }
    }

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
        self.allocate_chunk(layout, Mode::Strict, false).ok_or_else(|| self.refusal())
    }
}
