//! An operator's settings.

use std::{
    borrow::Cow,
    fmt,
    hash::{BuildHasher, RandomState},
    marker::PhantomData,
    path::PathBuf,
    sync::Arc,
};

use super::{
    Aggregate, Aggregator, Error, Key, MIN_LIMIT, Storage,
    distinct::Distinct,
    engine::{Engine, Space},
    operator::{Engines, Operator},
    storage::TempFiles,
};
use crate::{Account, Limit};

/// The settings of an [`Aggregator`], from [`Aggregator::builder`].
///
/// ```
/// use memctx::aggregate::{Aggregator, Count};
/// use memctx::{Account, Limit};
///
/// let query = Account::new("query", Limit::hard(64 << 20));
/// let counts = Aggregator::<u64, _>::builder(Count)
///     .parent(&query)
///     .limit(16 << 20)
///     .floor(1 << 20)
///     .disk_quota(1 << 30)
///     .build()?;
/// assert_eq!(query.used(), 1 << 20);
/// # Ok::<(), memctx::aggregate::Error>(())
/// ```
#[must_use]
pub struct Builder<K: ?Sized, G> {
    aggregate: G,
    name: Cow<'static, str>,
    parent: Option<Account>,
    limit: Option<usize>,
    floor: usize,
    seed: Option<u64>,
    storage: Arc<dyn Storage>,
    disk_quota: u64,
    key: PhantomData<fn(&K)>,
}

impl<K: Key + ?Sized, G: Aggregate> Builder<K, G> {
    pub(super) fn new(aggregate: G) -> Self {
        Self {
            aggregate,
            name: "aggregate".into(),
            parent: None,
            limit: None,
            floor: MIN_LIMIT,
            seed: None,
            storage: Arc::new(TempFiles(None)),
            disk_quota: u64::MAX,
            key: PhantomData,
        }
    }

    /// Names the operator's account, for reports and errors. The default is `aggregate`.
    pub fn name(mut self, name: impl Into<Cow<'static, str>>) -> Self {
        self.name = name.into();
        self
    }

    /// Puts the operator's account under `parent`, whose limits it then keeps to as well.
    pub fn parent(mut self, parent: &Account) -> Self {
        self.parent = Some(parent.clone());
        self
    }

    /// Sets the operator's own hard limit, of at least [`MIN_LIMIT`]. By default it has none.
    pub fn limit(mut self, bytes: usize) -> Self {
        self.limit = Some(bytes);
        self
    }

    /// Sets how much is charged to the parent from the start, and so cannot be taken by a sibling.
    ///
    /// It is raised to [`MIN_LIMIT`], the default, and lowered to the limit. An operator that is
    /// left with only its floor is faster with a larger one, and can hold larger groups.
    pub fn floor(mut self, bytes: usize) -> Self {
        self.floor = bytes;
        self
    }

    /// Fixes the seed of the hash, which is otherwise random.
    ///
    /// The same calls with the same memory then give groups in the same order. Do not fix it for
    /// keys that an adversary chooses.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Spills to `dir` in place of the system's temporary directory, or of any [`Storage`] set.
    pub fn spill_dir(self, dir: impl Into<PathBuf>) -> Self {
        self.storage(TempFiles(Some(dir.into())))
    }

    /// Spills to files that `storage` makes.
    pub fn storage(mut self, storage: impl Storage) -> Self {
        self.storage = Arc::new(storage);
        self
    }

    /// Fails with [`Error::DiskQuota`] before the spill files together pass this size.
    pub fn disk_quota(mut self, bytes: u64) -> Self {
        self.disk_quota = bytes;
        self
    }

    /// Makes the operator. No file is created until it spills.
    ///
    /// # Errors
    ///
    /// [`Error::LimitTooSmall`], or [`Error::OutOfMemory`] if the parent refuses the floor.
    pub fn build(self) -> Result<Aggregator<K, G>, Error> {
        let limit = self.limit.unwrap_or(usize::MAX);
        if limit < MIN_LIMIT {
            return Err(Error::LimitTooSmall { limit, minimum: MIN_LIMIT });
        }
        let floor = self.floor.clamp(MIN_LIMIT, limit);
        let hard = self.limit.map_or(Limit::NONE, Limit::hard);
        let account = match &self.parent {
            Some(parent) => parent.guaranteed_child(self.name, hard, floor)?,
            None => Account::new(self.name, hard),
        };
        let seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        let space = Space::new(self.storage, self.disk_quota);

        let mut part = (floor, limit);
        let mut distinct = None;
        if self.aggregate.has_save_distinct() {
            part = (floor / 2, limit / 2);
            let engine = Engine::new(&account, part, space.clone(), !seed)?;
            distinct = Some(Box::new(Distinct::new(engine)));
        }
        let main = Engine::new(&account, part, space, seed)?;
        Ok(Aggregator(Operator::new(self.aggregate, account, Engines { main, distinct })))
    }
}

impl<K: ?Sized, G> fmt::Debug for Builder<K, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("name", &self.name)
            .field("limit", &self.limit)
            .field("floor", &self.floor)
            .field("disk_quota", &self.disk_quota)
            .finish_non_exhaustive()
    }
}
