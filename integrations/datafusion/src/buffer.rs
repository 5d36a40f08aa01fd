//! Arrow buffers over memory that a context holds.

use arrow_buffer::{ArrowNativeType, Buffer, ToByteSlice};
use bytes::Bytes;
use memctx::allocator_api2::{alloc::Allocator, vec::Vec};

/// Turns a vector in a [`Shared`](memctx::Shared), or in its overdraft view, into an Arrow
/// [`Buffer`] without copying it.
///
/// The buffer owns the vector and, through it, a handle to the context. So the vector's whole
/// capacity stays charged until the last clone or slice of the buffer drops, on whichever thread,
/// and until then the context cannot be reset.
///
/// The buffer is aligned for `T`, which is all that Arrow's arrays require, and not to
/// [`ALIGNMENT`](arrow_buffer::alloc::ALIGNMENT) as Arrow's own allocations are. It is already
/// charged: claiming it in an [`ArrowPool`](crate::ArrowPool) counts it a second time.
///
/// ```
/// use arrow_buffer::ScalarBuffer;
/// use memctx::allocator_api2::vec::Vec;
/// use memctx::{Account, AllocSet, Limit, Root, VecExt};
///
/// let account = Account::new("scan", Limit::hard(1 << 20));
/// let columns = Root::builder("columns", AllocSet::new()).account(&account).build()?;
/// let mut ids = Vec::new_in(columns.into_shared());
/// ids.try_extend_from_slice(&[2_i64, 3, 5, 7])?;
///
/// let ids = ScalarBuffer::<i64>::from(memctx_datafusion::into_buffer(ids));
/// let tail = ids.slice(2, 2);
/// drop(ids);
/// assert_eq!(tail, [5, 7]);
/// assert!(account.used() > 0);
///
/// drop(tail);
/// assert_eq!(account.used(), 0);
/// # Ok::<(), memctx::OutOfMemory>(())
/// ```
pub fn into_buffer<T, A>(values: Vec<T, A>) -> Buffer
where
    T: ArrowNativeType,
    A: Allocator + Send + 'static,
{
    // `Buffer::from_custom_allocation` would save one small allocation, but is unsafe.
    Buffer::from(Bytes::from_owner(Owner(values)))
}

struct Owner<T, A: Allocator>(Vec<T, A>);

impl<T: ArrowNativeType, A: Allocator> AsRef<[u8]> for Owner<T, A> {
    fn as_ref(&self) -> &[u8] {
        self.0.as_slice().to_byte_slice()
    }
}
