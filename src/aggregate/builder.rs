//! An operator's settings.

use std::{
    borrow::Cow,
    fmt,
    hash::{BuildHasher, RandomState},
    marker::PhantomData,
    path::PathBuf,
    sync::{Arc, LazyLock},
};

use foldhash::quality::FixedState;

use super::{
    DiskQuota, Error, MIN_LIMIT, Storage, budget::EngineShare, engine::Setup, memory::Memory,
    spill::SpillSettings, storage::TempFiles,
};
use crate::{Account, Limit, Pool};

/// The default seed of the hash. All operators share it, so that their partitions can be combined
/// without hashing the keys again.
static SEED: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));

/// The settings of an operator, from [`Aggregator::builder`](super::Aggregator::builder) or, for
/// columns, from [`GroupBy::builder`](super::columns::GroupBy::builder).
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
    /// `None` after [`minimal_floor`](Self::minimal_floor).
    floor: Option<usize>,
    seed: Option<u64>,
    pool: Option<Pool>,
    space: SpillSettings,
    key: PhantomData<fn(&K)>,
}

impl<K: ?Sized, G> Builder<K, G> {
    pub(super) fn new(aggregate: G) -> Self {
        Self {
            aggregate,
            name: "aggregate".into(),
            parent: None,
            limit: None,
            floor: Some(MIN_LIMIT),
            seed: None,
            pool: None,
            space: SpillSettings {
                storage: Arc::new(TempFiles(None)),
                quota: DiskQuota::new(u64::MAX),
                compress: false,
            },
            key: PhantomData,
        }
    }

    /// Names the operator's account, for reports and errors. The default is `aggregate`.
    pub fn name(mut self, name: impl Into<Cow<'static, str>>) -> Self {
        self.name = name.into();
        self
    }

    /// Puts the operator's account under `parent`, whose limits then apply to the operator as well.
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
    /// The floor is at least [`MIN_LIMIT`], which is the default, and at most the limit. When
    /// neighbours leave an operator only its floor, a larger floor makes it faster and lets it hold
    /// larger groups. To wait for the floor, [`admit`](Account::admit) an account with it and make
    /// that the [`parent`](Self::parent).
    pub fn floor(mut self, bytes: usize) -> Self {
        self.floor = Some(bytes);
        self
    }

    /// Starts with a floor of only 8 KiB, or twice that with a distinct count, and none at all for
    /// a partial operator. This suits a plan with many operators, most of which stay small.
    ///
    /// The operator takes 96 KiB as its floor once it reads partitions back. Until then it is slow
    /// if its neighbours leave it nothing, and more likely to report a
    /// [`Shortage`](super::Shortage).
    ///
    /// ```
    /// use memctx::aggregate::{Aggregator, Count};
    /// use memctx::{Account, Limit};
    ///
    /// let query = Account::new("query", Limit::hard(1 << 20));
    /// let build = |_| Aggregator::<u64, _>::builder(Count).parent(&query).minimal_floor().build();
    /// let operators = (0..100).map(build).collect::<Result<Vec<_>, _>>()?;
    /// assert_eq!(query.used(), 800 << 10);
    /// # Ok::<(), memctx::aggregate::Error>(())
    /// ```
    pub fn minimal_floor(mut self) -> Self {
        self.floor = None;
        self
    }

    /// Takes blocks from `pool` in place of the global one.
    pub fn pool(mut self, pool: &Pool) -> Self {
        self.pool = Some(pool.clone());
        self
    }

    /// Fixes the seed of the hash, which is otherwise random.
    ///
    /// The same calls with the same memory then give groups in the same order. Do not fix it for
    /// keys that an adversary chooses.
    ///
    /// `wasm32-unknown-unknown` has no source of randomness, so the default seed can be predicted
    /// there. For such keys, pass a random number from the host.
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
        self.space.storage = Arc::new(storage);
        self
    }

    /// Fails with [`Error::DiskQuota`] before the spill files together pass this size.
    pub fn disk_quota(self, bytes: u64) -> Self {
        self.shared_disk_quota(&DiskQuota::new(bytes))
    }

    /// As [`disk_quota`](Self::disk_quota), counting the files of every operator that has `quota`.
    pub fn shared_disk_quota(mut self, quota: &DiskQuota) -> Self {
        self.space.quota = quota.clone();
        self
    }

    /// Sets whether spill files are compressed with LZ4, which by default they are not.
    ///
    /// Compression pays where the disk is slow or small, and costs time where files stay in the
    /// OS's page cache.
    #[cfg(feature = "lz4")]
    pub fn compress(mut self, compress: bool) -> Self {
        self.space.compress = compress;
        self
    }

    /// Opens the operator's account, and returns the aggregate and the setup for its engine.
    pub(super) fn open(self) -> Result<(G, Setup), Error> {
        let limit = self.limit.unwrap_or(usize::MAX);
        if limit < MIN_LIMIT {
            return Err(Error::LimitTooSmall { limit, minimum: MIN_LIMIT });
        }
        let floor = self.floor.map_or(0, |floor| floor.clamp(MIN_LIMIT, limit));
        let hard = self.limit.map_or(Limit::NONE, Limit::hard);
        let account = match &self.parent {
            Some(parent) => parent.guaranteed_child(self.name, hard, floor)?,
            None => Account::new(self.name, hard),
        };
        let setup = Setup {
            memory: Memory { account, pool: self.pool },
            share: EngineShare { floor, limit, threads: 1 },
            space: self.space,
            seed: self.seed.unwrap_or_else(|| *SEED),
            // Output starts at a different group in each operator, so that users do not come to
            // rely on its order.
            output_rotation: match self.seed {
                Some(seed) => FixedState::with_seed(seed).hash_one(0) as u32,
                None => RandomState::new().hash_one(()) as u32,
            },
        };
        Ok((self.aggregate, setup))
    }
}

impl<K: ?Sized, G> fmt::Debug for Builder<K, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder")
            .field("name", &self.name)
            .field("limit", &self.limit)
            .field("floor", &self.floor)
            .field("disk_quota", &self.space.quota)
            .finish_non_exhaustive()
    }
}
