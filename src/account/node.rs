//! An account's state, and its place in the tree.

use std::{
    iter,
    sync::{Arc, Weak},
};

use super::{Account, Limit, fault::Countdown, host::Host, spill::Spiller};
use crate::{
    name::Name,
    sync::{AtomicUsize, Mutex, contain, lock},
};

/// A charge touches only the first cache line, which no other account or reference count shares.
#[repr(C, align(64))]
pub(crate) struct Node {
    pub(super) used: AtomicUsize,
    pub(super) peak: AtomicUsize,
    pub(super) hard: AtomicUsize,
    pub(super) soft: AtomicUsize,
    pub(super) floor: usize,
    pub(super) parent: Option<Account>,
    /// Only the top of a tree has one.
    pub(super) host: Option<Host>,

    pub(super) name: Name,
    pub(super) this: Weak<Node>,
    pub(super) refusals: AtomicUsize,
    /// Every spillable account at or below this one.
    pub(super) spillers: Mutex<Slots<Arc<Spiller>>>,
    pub(super) faults: Mutex<Slots<Countdown>>,
    children: Mutex<Slots<Weak<Node>>>,
    /// Its place among its parent's `children`.
    slot: usize,
}

impl Node {
    pub(super) fn new(name: Name, limit: Limit) -> Self {
        Self {
            used: AtomicUsize::new(0),
            peak: AtomicUsize::new(0),
            hard: AtomicUsize::new(limit.hard),
            soft: AtomicUsize::new(limit.soft),
            floor: 0,
            parent: None,
            host: None,
            name,
            this: Weak::new(),
            refusals: AtomicUsize::new(0),
            spillers: Mutex::default(),
            faults: Mutex::default(),
            children: Mutex::default(),
            slot: 0,
        }
    }

    pub(super) fn attach(mut self, parent: Option<&Account>) -> Account {
        Account(Arc::new_cyclic(|this| {
            self.this = this.clone();
            if let Some(parent) = parent {
                self.slot = lock(&parent.0.children).insert(this.clone());
                self.parent = Some(parent.clone());
            }
            self
        }))
    }

    /// Leaves the tree, and returns the reference that kept the parent alive.
    fn detach(&mut self) -> Option<Account> {
        if let Some(host) = self.host.take() {
            // The last reference may go with a `Shared`, whose drop must not unwind.
            contain(|| drop(host));
        }
        let parent = self.parent.take()?;
        lock(&parent.0.children).remove(self.slot);
        parent.release(self.floor);
        Some(parent)
    }

    /// This account and then each ancestor.
    #[inline]
    pub(super) fn chain(&self) -> impl Iterator<Item = &Node> {
        iter::successors(Some(self), |node| node.above())
    }

    #[inline]
    pub(super) fn above(&self) -> Option<&Node> {
        self.parent.as_ref().map(|parent| &*parent.0)
    }

    /// The children alive now. The lock is gone before any can be dropped, which would take it.
    pub(super) fn children(&self) -> Vec<Account> {
        lock(&self.children).iter().filter_map(Weak::upgrade).map(Account).collect()
    }
}

impl Drop for Node {
    /// Drops a chain of otherwise unused ancestors in a loop, so that its length costs no stack.
    fn drop(&mut self) {
        let mut next = self.detach();
        while let Some(mut node) = next.and_then(|account| Arc::into_inner(account.0)) {
            next = node.detach();
        }
    }
}

/// A set with O(1) insertion, and O(1) removal by the index that insertion returned.
pub(super) struct Slots<T> {
    slots: Vec<Option<T>>,
    vacant: Vec<usize>,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self { slots: Vec::new(), vacant: Vec::new() }
    }
}

impl<T> Slots<T> {
    pub(super) fn insert(&mut self, value: T) -> usize {
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        self.slots[index] = Some(value);
        index
    }

    pub(super) fn remove(&mut self, index: usize) {
        self.slots[index] = None;
        self.vacant.push(index);
        if self.vacant.len() == self.slots.len() {
            *self = Self::default();
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().flatten()
    }
}
