//! An intrusive circular doubly linked list. The links lie in the members, so it never allocates.
//!
//! A member can be on several rings at once. It then has one set of links for each, and a ring's
//! `LINKS` parameter is the index of the set that the ring uses.
//!
//! # Invariants
//!
//! 1. Every member of a ring is live, and only that ring touches the member's links number `LINKS`.
//! 2. Links that are on no ring are `None`.

use std::{cell::Cell, iter, ptr::NonNull};

pub(super) struct RingLinks<T>(Cell<Option<Neighbours<T>>>);

/// A member's previous and next member, in that order.
type Neighbours<T> = (NonNull<T>, NonNull<T>);

impl<T> RingLinks<T> {
    pub(super) const fn new() -> Self {
        Self(Cell::new(None))
    }

    pub(super) fn is_linked(&self) -> bool {
        self.0.get().is_some()
    }
}

/// A type that has links for each of the rings that it can be on at one time.
pub(super) trait RingMember: Sized {
    fn links(&self, number: usize) -> &RingLinks<Self>;
}

pub(super) struct Ring<T, const LINKS: usize = 0> {
    front: Option<NonNull<T>>,
}

// SAFETY: by invariant 1, whoever has the ring has the only access to the links that it uses.
unsafe impl<T, const LINKS: usize> Send for Ring<T, LINKS> {}

impl<T: RingMember, const LINKS: usize> Ring<T, LINKS> {
    pub(super) const fn new() -> Self {
        Self { front: None }
    }

    /// The links of `member` that this type of ring uses.
    ///
    /// # Safety
    ///
    /// `member` is live for `'a`.
    unsafe fn links<'a>(member: NonNull<T>) -> &'a Cell<Option<Neighbours<T>>>
    where
        T: 'a,
    {
        // SAFETY: the caller guarantees that `member` is live for `'a`.
        unsafe { &member.as_ref().links(LINKS).0 }
    }

    pub(super) fn front(&self) -> Option<NonNull<T>> {
        self.front
    }

    pub(super) fn back(&self) -> Option<NonNull<T>> {
        // SAFETY: the front is a member, so it is live (invariant 1).
        unsafe { Self::links(self.front?) }.get().map(|(back, _)| back)
    }

    pub(super) fn iter_from_back(&self) -> impl Iterator<Item = NonNull<T>> {
        // SAFETY: members are live (invariant 1), and none can leave while the ring is borrowed.
        let before = |member| unsafe { Self::links(member) }.get().map(|(before, _)| before);
        iter::successors(self.back(), move |&member| {
            before(member).filter(|_| Some(member) != self.front)
        })
    }

    /// Adds `member` at the front, or moves it there.
    ///
    /// # Safety
    ///
    /// `member` stays live until it is removed, and its links are on this ring or on none.
    #[inline]
    pub(super) unsafe fn push_front(&mut self, member: NonNull<T>) {
        if self.front == Some(member) {
            return;
        }
        // SAFETY: the caller guarantees that `member` is live and on no other ring that uses these
        // links. The front and the back are members, so they are live (invariant 1).
        unsafe {
            self.remove(member);
            let front = self.front.replace(member);
            let (back, front) = front.map_or((member, member), |front| {
                (Self::links(front).get().map_or(front, |(back, _)| back), front)
            });
            Self::links(member).set(Some((back, front)));
            Self::join(back, member);
            Self::join(member, front);
        }
    }

    /// Removes `member`, if it is on the ring.
    ///
    /// # Safety
    ///
    /// `member` is live, and its links are on this ring or on none.
    #[inline]
    pub(super) unsafe fn remove(&mut self, member: NonNull<T>) {
        // SAFETY: the caller guarantees that `member` is live and on this ring or none. Its
        // neighbours are therefore members of this ring, and live (invariant 1).
        unsafe {
            let Some((before, after)) = Self::links(member).take() else { return };
            if after == member {
                debug_assert!(self.front == Some(member), "invariant 1");
                self.front = None;
                return;
            }
            Self::join(before, after);
            if self.front == Some(member) {
                self.front = Some(after);
            }
        }
    }

    /// Makes `second` the member after `first`.
    ///
    /// # Safety
    ///
    /// Both are members of one ring.
    #[inline]
    unsafe fn join(first: NonNull<T>, second: NonNull<T>) {
        // SAFETY: the caller guarantees that both are members, so they are live (invariant 1).
        unsafe {
            Self::links(first).update(|links| links.map(|(before, _)| (before, second)));
            Self::links(second).update(|links| links.map(|(_, after)| (first, after)));
        }
    }
}
