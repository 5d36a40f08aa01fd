//! What an aggregator and its groups both are, for rows or for columns: the engines, their account,
//! and the rule that a failure is final.

use std::fmt;

use super::{
    Error, Stats,
    distinct::Distinct,
    engine::{Engine, Progress, Setup, Share},
    policy::{LONG_STEP, STEPS_PER_CALL},
    table::{AnyTables, Table, Tables},
};
use crate::{Account, SpillFlag};

pub(super) struct Engines<T: ?Sized> {
    pub(super) distinct: Option<Box<Distinct>>,
    pub(super) main: Engine<T>,
}

impl<T: Table> Engines<Tables<T>> {
    #[inline]
    pub(super) fn erased(&mut self) -> &mut Engines<dyn AnyTables + '_> {
        self
    }
}

impl Engines<dyn AnyTables + '_> {
    /// Does a step of spilling if the accounts have asked for it.
    #[inline]
    pub(super) fn poll(&mut self, flag: &SpillFlag) -> Result<(), Error> {
        if flag.is_requested() { self.give_way(flag) } else { Ok(()) }
    }

    #[cold]
    fn give_way(&mut self, flag: &SpillFlag) -> Result<(), Error> {
        let mut more = self.main.give_way()?;
        if let Some(distinct) = &mut self.distinct {
            more |= distinct.engine.erased().give_way()?;
        }
        if !more {
            flag.clear();
        }
        Ok(())
    }

    fn spill(&mut self) -> Result<(), Error> {
        self.main.spill()?;
        self.distinct.as_mut().map_or(Ok(()), |distinct| distinct.engine.erased().spill())
    }

    /// Does a step towards having only the main engine. False once that is so.
    fn hand_over(&mut self, stats: &mut Stats) -> Result<bool, Error> {
        let Some(distinct) = &mut self.distinct else { return Ok(false) };
        if !distinct.hand_over(&mut self.main)? {
            distinct.engine.add_to(stats);
            self.distinct = None;
            self.main.take_whole_limit();
        }
        Ok(true)
    }

    fn combine(&mut self, theirs: &mut Engines<dyn AnyTables + '_>) -> Result<(), Error> {
        self.main.combine(&mut theirs.main)?;
        match (&mut self.distinct, &mut theirs.distinct) {
            (Some(ours), Some(theirs)) => ours.engine.erased().combine(&mut theirs.engine),
            (None, None) => Ok(()),
            _ => panic!("only operators with equal aggregates can be combined"),
        }
    }
}

impl<T: ?Sized> Engines<T> {
    fn add_to(&self, stats: &mut Stats) {
        self.main.add_to(stats);
        if let Some(distinct) = &self.distinct {
            distinct.engine.add_to(stats);
        }
    }

    fn work(&self) -> u64 {
        self.main.work() + self.distinct.as_ref().map_or(0, |distinct| distinct.engine.work())
    }
}

pub(super) struct Operator<T: Table> {
    /// `None` after the last group or an error.
    pub(super) engines: Option<Box<Engines<Tables<T>>>>,
    pub(super) account: Account,
    pub(super) flag: SpillFlag,
    /// Leaves out what the live engines count themselves.
    pub(super) stats: Stats,
    /// Set during each call, and so left set by an error or a panic.
    pub(super) failed: bool,
}

impl<T: Table> Operator<T> {
    /// An operator that `counts_distinct` values gives half its memory to a second engine.
    pub(super) fn new(
        spec: T::Spec,
        mut setup: Setup,
        counts_distinct: bool,
    ) -> Result<Self, Error> {
        let (account, mut distinct) = (setup.memory.account.clone(), None);
        if counts_distinct {
            let Share { floor, limit, threads } = setup.share;
            setup.share = Share { floor: floor / 2, limit: limit / 2, threads };
            distinct = Some(Distinct::new(Setup { seed: !setup.seed, ..setup.clone() })?);
        }
        Ok(Self::from_engines(account, Engines { main: Engine::new(spec, setup)?, distinct }))
    }

    fn from_engines(account: Account, engines: Engines<Tables<T>>) -> Self {
        let (engines, flag) = (Some(Box::new(engines)), account.spill_flag());
        Self { engines, account, flag, stats: Stats::default(), failed: false }
    }

    /// Runs `work`, unless an earlier call failed. If this one does, releases everything.
    #[inline]
    pub(super) fn run<R>(
        &mut self,
        work: impl FnOnce(&mut Engines<Tables<T>>, &SpillFlag, &mut Stats) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let result = match &mut self.engines {
            Some(engines) if !self.failed => {
                self.failed = true;
                work(engines, &self.flag, &mut self.stats)
            }
            _ => Err(Error::Failed),
        };
        self.failed = result.is_err();
        if self.failed {
            self.close();
        }
        result
    }

    #[cold]
    fn close(&mut self) {
        if let Some(engines) = self.engines.take() {
            engines.add_to(&mut self.stats);
        }
    }

    /// Whether every group was given out.
    #[inline]
    fn is_done(&self) -> bool {
        self.engines.is_none() && !self.failed
    }

    /// Does one step towards the next groups.
    #[inline]
    pub(super) fn advance(&mut self) -> Result<Progress, Error> {
        if self.is_done() {
            return Ok(Progress::Done);
        }
        let progress = self.run(|engines, flag, stats| {
            let engines = engines.erased();
            engines.poll(flag)?;
            if engines.distinct.is_some() && engines.hand_over(stats)? {
                return Ok(Progress::Working);
            }
            engines.main.advance()
        })?;
        if let Progress::Done = progress {
            self.close();
        }
        Ok(progress)
    }

    /// Does one call's worth of steps. Whenever groups are ready, `take` takes some and says whether
    /// it wants more. Returns false once all have been given out.
    #[inline]
    pub(super) fn next_batch(
        &mut self,
        mut take: impl FnMut(&mut Engine<Tables<T>>, &mut Stats) -> Result<bool, Error>,
    ) -> Result<bool, Error> {
        let work = |operator: &Self| operator.engines.as_ref().map_or(0, |engines| engines.work());
        let before = work(self);
        for _ in 0..STEPS_PER_CALL {
            let goes_on = match self.advance()? {
                Progress::Ready => self.run(|engines, _, stats| take(&mut engines.main, stats))?,
                Progress::Working => true,
                Progress::Done => return Ok(false),
            };
            if !goes_on || work(self).abs_diff(before) >= LONG_STEP {
                break;
            }
        }
        Ok(true)
    }

    pub(super) fn combine(&mut self, mut other: Self) -> Result<(), Error> {
        self.run(|engines, flag, stats| {
            engines.erased().poll(flag)?;
            other.run(|theirs, _, _| engines.erased().combine(theirs.erased()))?;
            let theirs = other.stats();
            stats.rows += theirs.rows;
            stats.spills += theirs.spills;
            stats.spilled_bytes += theirs.spilled_bytes;
            Ok(())
        })
    }

    /// Divides the remaining work among up to `parts` operators, of which this one is the first.
    pub(super) fn split(mut self, parts: usize) -> Result<Vec<Self>, Error>
    where
        T::Spec: Clone,
    {
        assert!(parts > 0, "the groups need at least one part");
        if self.is_done() || parts == 1 {
            return Ok(vec![self]);
        }
        let forks = self.run(|engines, _, stats| {
            while engines.erased().hand_over(stats)? {}
            engines.main.fork(parts - 1)
        })?;
        let account = self.account.clone();
        let forks = forks
            .into_iter()
            .map(|main| Self::from_engines(account.clone(), Engines { main, distinct: None }));
        Ok(std::iter::once(self).chain(forks).collect())
    }

    pub(super) fn spill(&mut self) -> Result<(), Error> {
        if self.is_done() {
            self.flag.clear();
            return Ok(());
        }
        self.run(|engines, flag, _| engines.erased().spill().map(|()| flag.clear()))
    }

    pub(super) fn stats(&self) -> Stats {
        let mut stats = Stats { peak: self.account.peak(), ..self.stats };
        if let Some(engines) = &self.engines {
            engines.add_to(&mut stats);
        }
        stats
    }

    pub(super) fn debug(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("account", &self.account.name())
            .field("stats", &self.stats())
            .field("failed", &self.failed)
            .finish_non_exhaustive()
    }
}
