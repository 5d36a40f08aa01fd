//! A tree together with data that borrows from it.
//!
//! # Invariants
//!
//! 1. The data is stored with its lifetime erased to `'static`. User code sees it only inside a
//!    closure that is generic over that lifetime, so it can neither keep a part of the data longer
//!    than its borrow of the `Owned`, nor store in it a shorter borrow.
//! 2. An [`Arena<'a>`] is invariant in `'a` and is made only here, so each one in the data refers
//!    to this tree. A plain `&Context` would not do: a leaked context is `&'static`, and so could
//!    be stored and sent while its own thread went on using it.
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

/// The data of an `Owned<F, K>`, for the lifetime `'a`.
type Data<'a, F, K> = <F as Family>::Of<'a, Arena<'a, K>>;

/// A [`Root`] and data that borrows from it, as one `'static` value: the state of an operator.
///
/// It allocates with no lock, and is `Send` if the data would be with a `Send` allocator. The data
/// is reached through closures, and is dropped before the tree. Generic code that sends one writes
/// `where Owned<F, K>: Send`.
///
/// The rule for `Send` has one exception. A wrapper that is `Send` whatever it holds, such as the
/// one in the `send_wrapper` crate, must not hold an [`Arena`] or a collection here. After the
/// `Owned` has been sent and a reference to the wrapper sent back, two threads could use the
/// context at once. Such a wrapper does the same to any type that is `Send` but not `Sync`, std's
/// `Cell` among them.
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
    // Fields are dropped in this order, which keeps invariant 3. The root is dropped even if
    // dropping the data panics.
    data: Erased<Data<'static, F, K>>,
    root: Root<K>,
}

/// Always holds an initialised `T`, but hides the references in it from the compiler.
///
/// The compiler assumes that a reference in a function's argument stays valid for the whole call. A
/// function that takes an `Owned` by value and drops it would break that assumption. The compiler
/// assumes nothing about the contents of a `MaybeUninit`.
struct Erased<T>(MaybeUninit<T>);

impl<T> Drop for Erased<T> {
    fn drop(&mut self) {
        // SAFETY: An `Erased` always holds an initialised `T`, and only this drops it.
        unsafe { self.0.assume_init_drop() }
    }
}

/// Replaces [`Arena`] in the bound that asks whether the data is `Send`. Like an `Owned`, it is
/// `Send` but not `Sync`. It has no values.
#[derive(Clone, Copy, Debug)]
pub struct SendAllocator(Infallible, PhantomData<Cell<()>>);

// SAFETY: The type has no values, so no method can be called.
unsafe impl Allocator for SendAllocator {
    fn allocate(&self, _: Layout) -> Result<NonNull<[u8]>, AllocError> {
        match self.0 {}
    }

    unsafe fn deallocate(&self, _: NonNull<u8>, _: Layout) {
        match self.0 {}
    }
}

// SAFETY: `F::Of` is generic over the allocator, so the bound shows that only its `Arena`s tie the
// data to a thread. By invariants 1 and 2 those arenas refer to the tree that moves with them, and
// none is left behind.
unsafe impl<F: Family, K: Kind> Send for Owned<F, K> where for<'a> F::Of<'a, SendAllocator>: Send {}

impl<F: Family, K: Kind> Owned<F, K> {
    /// Joins `root` to the data that `make` builds in it.
    pub fn new(
        root: Root<K>,
        make: impl for<'a> FnOnce(Arena<'a, K>) -> F::Of<'a, Arena<'a, K>>,
    ) -> Self {
        // SAFETY: `make` is generic over the lifetime (invariant 1), and its result is stored with
        // `root`.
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
        // SAFETY: `make` is generic over the lifetime (invariant 1), and its data is stored with
        // `root`. The error type `E` cannot name that lifetime.
        let data = make(unsafe { Arena::with_erased_lifetime(&root) })?;
        Ok(Self { data: Erased(MaybeUninit::new(data)), root })
    }

    /// Calls `read` with the context and the data. What it returns may borrow from either.
    #[inline]
    pub fn with<'s, R>(
        &'s self,
        read: impl for<'a> FnOnce(Arena<'a, K>, &'s F::Of<'a, Arena<'a, K>>) -> R,
    ) -> R {
        // SAFETY: `read` is generic over the lifetime, as invariant 1 requires. The data is always
        // initialised, and by invariant 3 the memory that it borrows is live.
        unsafe { read(Arena::with_erased_lifetime(&self.root), self.data.0.assume_init_ref()) }
    }

    /// Calls `change` with the context and the data. What it returns may borrow from either.
    #[inline]
    pub fn with_mut<'s, R>(
        &'s mut self,
        change: impl for<'a> FnOnce(Arena<'a, K>, &'s mut F::Of<'a, Arena<'a, K>>) -> R,
    ) -> R {
        // SAFETY: `change` is generic over the lifetime, as invariant 1 requires. The data is
        // always initialised, and by invariant 3 the memory that it borrows is live.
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
/// It dereferences to `&'a Context`, so what `alloc` returns can be stored in the data too. The
/// arena of another context cannot be used in its place.
#[derive(Clone, Copy, Debug)]
pub struct Arena<'a, K: Kind = AllocSet> {
    context: &'a Context<K>,
    invariant: PhantomData<fn(&'a ()) -> &'a ()>,
}

impl<K: Kind> Arena<'_, K> {
    /// An arena for `root`, with its lifetime erased to `'static`.
    ///
    /// # Safety
    ///
    /// The arena is passed only to a closure that is generic over its lifetime (invariant 1), and
    /// that works on the data stored with `root`.
    #[inline]
    unsafe fn with_erased_lifetime(root: &Root<K>) -> Arena<'static, K> {
        // SAFETY: By invariant 1 of `context` the context stays in place when its root moves. The
        // caller lets the arena reach only the data, which the context outlives by invariant 3.
        let context = unsafe { &*ptr::from_ref::<Context<K>>(root) };
        Arena { context, invariant: PhantomData }
    }

    /// A view of the arena as an allocator that no limit refuses.
    ///
    /// The collections in the data have the allocator type `A`, and so cannot use this view. It is
    /// for temporary collections.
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
