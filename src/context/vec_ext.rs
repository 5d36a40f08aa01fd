//! Fallible appends for vectors.

use allocator_api2::{alloc::Allocator, vec::Vec};

use crate::OutOfMemory;

mod private {
    pub trait SealedVec {}
}

/// Appends to allocator-api2's `Vec` that return a refusal instead of aborting. It is sealed.
///
/// ```
/// use memctx::{AllocSet, Root, VecExt, allocator_api2::vec::Vec};
///
/// let cx = Root::new("line", AllocSet::new());
/// let mut line = Vec::new_in(&cx);
/// line.try_extend_from_slice(b"a,b")?;
/// line.try_push(b'\n')?;
/// assert_eq!(line, b"a,b\n");
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
pub trait VecExt<T>: private::SealedVec {
    /// Appends `value`.
    ///
    /// # Errors
    ///
    /// If the memory is refused. The vector is then as it was, and `value` is dropped. To keep
    /// a value for another try, call `try_reserve(1)` and then `push`.
    fn try_push(&mut self, value: T) -> Result<(), OutOfMemory>;

    /// Appends `items` with one `memcpy`; the vector's own method copies them one at a time.
    ///
    /// # Errors
    ///
    /// If the memory is refused. The vector is then as it was.
    fn try_extend_from_slice(&mut self, items: &[T]) -> Result<(), OutOfMemory>
    where
        T: Copy;
}

impl<T, A: Allocator> private::SealedVec for Vec<T, A> {}

impl<T, A: Allocator> VecExt<T> for Vec<T, A> {
    #[inline]
    fn try_push(&mut self, value: T) -> Result<(), OutOfMemory> {
        if self.len() == self.capacity() {
            grow(self, 1)?;
        }
        // SAFETY: The check above leaves capacity for one more value, which is written before the
        // length includes it.
        unsafe {
            self.as_mut_ptr().add(self.len()).write(value);
            self.set_len(self.len() + 1);
        }
        Ok(())
    }

    #[inline]
    fn try_extend_from_slice(&mut self, items: &[T]) -> Result<(), OutOfMemory>
    where
        T: Copy,
    {
        if items.len() > self.capacity() - self.len() {
            grow(self, items.len())?;
        }
        // SAFETY: The check above leaves capacity for the items, which are written before the
        // length includes them. They cannot overlap the vector, which is borrowed exclusively.
        unsafe {
            self.as_mut_ptr().add(self.len()).copy_from_nonoverlapping(items.as_ptr(), items.len());
            self.set_len(self.len() + items.len());
        }
        Ok(())
    }
}

#[cold]
fn grow<T, A: Allocator>(vec: &mut Vec<T, A>, additional: usize) -> Result<(), OutOfMemory> {
    Ok(vec.try_reserve(additional)?)
}
