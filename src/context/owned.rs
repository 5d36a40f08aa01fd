//! A tree together with data that borrows from it.
//!
//! # Invariants
//!
//! 1. The data is stored with its lifetime erased to `'static`. User code sees it only inside a
//!    closure that is generic over that lifetime, so it can neither keep a part of the data longer
//!    than its borrow of the `Owned`, nor store in it a shorter borrow.
//! 2. An [`Arena<'a>`] is invariant in `'a` and is made only here, so each one in the data refers to
//!    this tree. A plain `&Context` would not do: a leaked context is `&'static`, and so could be
//!    stored and sent while its own thread went on using it.
//! 3. The root is not reset or dropped while the data exists.

use std::{
    alloc::Layout,
    cell::Cell,
    convert::Infallible,
    fmt,
    marker::PhantomData,
    mem::MaybeUninit,
    ops::Deref,
    ptr::{self, NonNull},
};

use allocator_api2::alloc::{AllocError, Allocator};

use super::{Context, Family, Overdraft, Root};
use crate::{AllocSet, Kind};

type Data<'a, F, K> = <F as Family>::Of<'a, Arena<'a, K>>;

/// A [`Root`] and data that borrows from it, as one `'static` value: the state of an operator.
///
/// It allocates with no lock, and is `Send` if the data would be with a `Send` allocator. The data
/// is reached through closures, and is dropped before the tree. Generic code that sends one writes
/// `where Owned<F, K>: Send`.
///
/// That rule has one exception. A wrapper that is `Send` whatever it holds, such as the one in the
/// `send_wrapper` crate, must not hold an [`Arena`] or a collection here. After the `Owned` has been
/// sent and a reference to the wrapper sent back, two threads could use the context at once. Such a
/// wrapper does the same to any type that is `Send` but not `Sync`, std's `Cell` among them.
///
/// ```
/// use memctx::allocator_api2::{alloc::Allocator, vec::Vec};
/// use memctx::{AllocSet, Family, OutOfMemory, Owned, Root, VecExt};
///
/// struct Words;
/// impl Family for Words {
///     type Of<'a, A: Allocator + Copy + 'a> = Vec<&'a str, A>;
/// }
///
/// let root = Root::new("words", AllocSet::new());
/// let mut words = Owned::<Words>::new(root, |cx| Vec::new_in(cx));
/// words.with_mut(|cx, words| words.try_push(cx.try_alloc_str("pear")?))?;
///
/// let first = std::thread::spawn(move || words.with(|_, words| words[0].to_owned()));
/// assert_eq!(first.join().unwrap(), "pear");
/// # Ok::<(), OutOfMemory>(())
/// ```
pub struct Owned<F: Family, K: Kind = AllocSet> {
    // Fields are dropped in this order, the second even if the first panics.
    data: Erased<Data<'static, F, K>>,
    root: Root<K>,
}

/// Always holds a `T`. The wrapper withdraws what references in a `T` would promise the compiler
/// about memory that is freed while the `Owned` is still some function's argument.
struct Erased<T>(MaybeUninit<T>);

impl<T> Drop for Erased<T> {
    fn drop(&mut self) {
        // SAFETY: it always holds a `T`.
        unsafe { self.0.assume_init_drop() }
    }
}

/// Stands in for [`Arena`] when asking whether the data is `Send`. It has no values.
#[derive(Clone, Copy, Debug)]
pub struct SendAllocator(Infallible, PhantomData<Cell<()>>);

// SAFETY: it has no values.
unsafe impl Allocator for SendAllocator {
    fn allocate(&self, _: Layout) -> Result<NonNull<[u8]>, AllocError> {
        match self.0 {}
    }

    unsafe fn deallocate(&self, _: NonNull<u8>, _: Layout) {
        match self.0 {}
    }
}

// SAFETY: `F::Of` is generic over the allocator, so by the bound nothing but its `Arena`s ties the
// data to a thread. By invariants 1 and 2 those refer to the tree that moves with them, and none is
// left behind.
unsafe impl<F: Family, K: Kind> Send for Owned<F, K> where for<'a> F::Of<'a, SendAllocator>: Send {}

impl<F: Family, K: Kind> Owned<F, K> {
    /// Joins `root` to the data that `make` builds in it.
    pub fn new(
        root: Root<K>,
        make: impl for<'a> FnOnce(Arena<'a, K>) -> F::Of<'a, Arena<'a, K>>,
    ) -> Self {
        // SAFETY: the root is stored beside the data.
        let data = make(unsafe { Arena::with_erased_lifetime(&root) });
        Self { data: Erased(MaybeUninit::new(data)), root }
    }

    /// Like [`new`](Self::new), for a `make` that can fail.
    ///
    /// # Errors
    ///
    /// What `make` returns. The tree is then dropped.
    pub fn try_new<E>(
        root: Root<K>,
        make: impl for<'a> FnOnce(Arena<'a, K>) -> Result<F::Of<'a, Arena<'a, K>>, E>,
    ) -> Result<Self, E> {
        // SAFETY: the root is stored beside the data, and `E` cannot name the lifetime.
        let data = make(unsafe { Arena::with_erased_lifetime(&root) })?;
        Ok(Self { data: Erased(MaybeUninit::new(data)), root })
    }

    /// Calls `read` with the context and the data. What it returns may borrow from either.
    #[inline]
    pub fn with<'s, R>(
        &'s self,
        read: impl for<'a> FnOnce(Arena<'a, K>, &'s F::Of<'a, Arena<'a, K>>) -> R,
    ) -> R {
        // SAFETY: invariants 1 and 3.
        unsafe { read(Arena::with_erased_lifetime(&self.root), self.data.0.assume_init_ref()) }
    }

    /// Calls `change` with the context and the data. What it returns may borrow from either.
    #[inline]
    pub fn with_mut<'s, R>(
        &'s mut self,
        change: impl for<'a> FnOnce(Arena<'a, K>, &'s mut F::Of<'a, Arena<'a, K>>) -> R,
    ) -> R {
        // SAFETY: invariants 1 and 3.
        unsafe { change(Arena::with_erased_lifetime(&self.root), self.data.0.assume_init_mut()) }
    }

    /// The context, for its account, its reports and its last refusal.
    #[inline]
    pub fn context(&self) -> &Context<K> {
        &self.root
    }

    /// Drops the data and gives back the tree, which can then be reset and used again.
    pub fn into_root(self) -> Root<K> {
        let Self { data, root } = self;
        drop(data);
        root
    }
}

impl<F: Family, K: Kind> fmt::Debug for Owned<F, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Owned").field("context", self.context()).finish_non_exhaustive()
    }
}

/// The context of an [`Owned`], as the allocator of its data.
///
/// It dereferences to `&'a Context`, so what `alloc` returns can be stored in the data too. No other
/// context can pass for it.
#[derive(Clone, Copy, Debug)]
pub struct Arena<'a, K: Kind = AllocSet> {
    context: &'a Context<K>,
    invariant: PhantomData<fn(&'a ()) -> &'a ()>,
}

impl<K: Kind> Arena<'_, K> {
    /// # Safety
    ///
    /// The arena goes only to a closure as in invariant 1, for the data that is kept with `root`.
    #[inline]
    unsafe fn with_erased_lifetime(root: &Root<K>) -> Arena<'static, K> {
        // SAFETY: the context does not move with its root, and outlives the data by invariant 3.
        let context = unsafe { &*ptr::from_ref::<Context<K>>(root) };
        Arena { context, invariant: PhantomData }
    }

    /// A view of it as an allocator that no limit refuses.
    ///
    /// The data's collections have the type `A` and so cannot use this; it is for temporary ones.
    #[inline]
    pub fn overdraft(self) -> Overdraft<Self> {
        Overdraft(self)
    }
}

impl<'a, K: Kind> Deref for Arena<'a, K> {
    type Target = &'a Context<K>;

    #[inline(always)]
    fn deref(&self) -> &&'a Context<K> {
        &self.context
    }
}
