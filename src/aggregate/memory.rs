//! Where an operator allocates from: an account and a pool, from which it makes its contexts.

use allocator_api2::{alloc::Allocator, vec::Vec};

use crate::{Account, AllocSet, OutOfMemory, Pool, Root};

/// Where contexts get their blocks, and which account pays.
#[derive(Clone)]
pub(super) struct Memory {
    pub(super) account: Account,
    pub(super) pool: Option<Pool>,
}

impl Memory {
    pub(super) fn with_account(&self, account: Account) -> Self {
        Self { account, pool: self.pool.clone() }
    }

    /// Makes a root context that is charged to the account.
    pub(super) fn root(&self, name: &'static str) -> Result<Root, OutOfMemory> {
        let builder = Root::builder(name, AllocSet::new()).account(&self.account);
        match &self.pool {
            Some(pool) => builder.pool(pool).build(),
            None => builder.build(),
        }
    }
}

/// Allocates a vector of exactly `len` copies of `value`, or returns the refusal.
pub(super) fn filled<T: Copy, A: Allocator>(
    value: T,
    len: usize,
    alloc: A,
) -> Result<Vec<T, A>, OutOfMemory> {
    let mut items = Vec::new_in(alloc);
    items.try_reserve_exact(len)?;
    items.resize(len, value);
    Ok(items)
}
