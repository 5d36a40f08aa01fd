//! What an aggregator and its groups both are, for rows or for columns: the engines, their account,
//! and the rule that a failure is final, unless it is a shortage that neighbours can cure.

use std::fmt;

use super::{
    Error, MIN_LIMIT, Shortage, Stats,
    distinct::Distinct,
    engine::{Engine, Progress, Setup, Share},
    neighbours::Tenancy,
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
            self.declare_unspillable(flag);
            flag.clear();
        }
        Ok(())
    }

    fn declare_unspillable(&mut self, flag: &SpillFlag) {
        let distinct = self.distinct.as_mut().map_or(0, |its| its.engine.erased().unspillable());
        flag.set_unspillable(self.main.unspillable() + distinct);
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
    pub(super) tenancy: Tenancy,
    /// Leaves out what the live engines count themselves.
    pub(super) stats: Stats,
    /// Set during each call, and so left set by an error or a panic.
    pub(super) failed: bool,
    /// Whether the latest call left rows that are to be pushed again.
    lacks_rows: bool,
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
        let (engines, tenancy) = (Some(Box::new(engines)), Tenancy::new(account));
        Self { engines, tenancy, stats: Stats::default(), failed: false, lacks_rows: false }
    }

    /// Runs `work`, unless an earlier call failed. If this one does for good, releases everything.
    #[inline]
    pub(super) fn run<R>(
        &mut self,
        work: impl FnOnce(&mut Engines<Tables<T>>, &SpillFlag, &mut Stats) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let result = match &mut self.engines {
            Some(engines) if !self.failed => {
                self.failed = true;
                work(engines, &self.tenancy.flag, &mut self.stats)
            }
            _ => Err(Error::Failed),
        };
        self.failed = !matches!(result, Ok(_) | Err(Error::Shortage(_)));
        if self.failed {
            self.close();
        }
        result
    }

    /// Runs `work`, which adds rows and counts them in the statistics, even if it then fails.
    #[inline]
    pub(super) fn take_rows(
        &mut self,
        work: impl FnOnce(&mut Engines<Tables<T>>, &SpillFlag, &mut Stats) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let before = self.stats.rows;
        let outcome = self.run(work);
        self.lacks_rows = outcome.is_err();
        match outcome {
            Err(Error::Shortage(shortage)) => {
                let rows_taken = (self.stats.rows - before) as usize;
                self.ask_neighbours(shortage)?;
                Err(self.tenancy.report(Shortage { rows_taken, ..shortage }))
            }
            outcome => {
                self.tenancy.end_wait_for_rows();
                outcome
            }
        }
    }

    /// Ends the input. If a shortage has left rows to be pushed again, the result cannot be whole.
    pub(super) fn end_input(mut self) -> Self {
        if self.lacks_rows {
            self.failed = true;
            self.close();
        }
        self
    }

    /// Spills what the operator itself can, and asks its neighbours for the rest of a shortage.
    #[cold]
    fn ask_neighbours(&mut self, shortage: Shortage) -> Result<(), Error> {
        self.run(|engines, _, _| engines.erased().spill())?;
        self.tenancy.ask(shortage);
        Ok(())
    }

    #[cold]
    fn close(&mut self) {
        if let Some(engines) = self.engines.take() {
            engines.add_to(&mut self.stats);
        }
        self.tenancy.end_wait();
    }

    /// Whether every group was given out.
    #[inline]
    fn is_done(&self) -> bool {
        self.engines.is_none() && !self.failed
    }

    /// Does one step towards the next groups.
    #[inline]
    fn advance(&mut self) -> Result<Progress, Error> {
        if self.is_done() {
            return Ok(Progress::Done);
        }
        if self.tenancy.is_waiting()
            && let Some(shortage) = self.tenancy.standing_shortage()
        {
            return Err(Error::Shortage(shortage));
        }
        let progress = self.run(|engines, flag, stats| {
            let engines = engines.erased();
            engines.poll(flag)?;
            let progress = match engines.distinct.is_some() && engines.hand_over(stats)? {
                true => Progress::Working,
                false => engines.main.advance()?,
            };
            if let Progress::Working = progress {
                engines.declare_unspillable(flag);
            }
            Ok(progress)
        })?;
        match progress {
            Progress::Ready => self.tenancy.end_wait(),
            Progress::Working => self.tenancy.note_progress(),
            Progress::Done => self.close(),
        }
        Ok(progress)
    }

    /// Works, and waits for neighbours if need be, until groups are ready. False if all were given out.
    #[inline]
    pub(super) fn advance_until_ready(&mut self) -> Result<bool, Error> {
        loop {
            match self.advance() {
                Ok(Progress::Ready) => return Ok(true),
                Ok(Progress::Working) => {}
                Ok(Progress::Done) => return Ok(false),
                Err(error) => self.outlast(error).and_then(|()| self.tenancy.block())?,
            }
        }
    }

    /// Returns `error`, unless it is a shortage that the neighbours may yet cure.
    #[cold]
    fn outlast(&mut self, error: Error) -> Result<(), Error> {
        let Error::Shortage(shortage) = error else { return Err(error) };
        match self.tenancy.standing_shortage() {
            Some(_) => self.tenancy.remind(shortage),
            None => self.ask_neighbours(shortage)?,
        }
        if self.tenancy.is_patient(shortage) { Ok(()) } else { Err(self.tenancy.report(shortage)) }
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
            let goes_on = match self.advance() {
                Ok(Progress::Ready) => {
                    self.run(|engines, _, stats| take(&mut engines.main, stats))?
                }
                Ok(Progress::Working) => true,
                Ok(Progress::Done) => return Ok(false),
                Err(error) => self.outlast(error).map(|()| false)?,
            };
            if !goes_on || work(self).abs_diff(before) >= LONG_STEP {
                break;
            }
        }
        Ok(true)
    }

    pub(super) fn combine(&mut self, other: Self) -> Result<(), Error> {
        let mut other = other.end_input();
        self.run(|engines, flag, stats| {
            engines.erased().poll(flag)?;
            let joined = other.run(|theirs, _, _| engines.erased().combine(theirs.erased()));
            // Only a table that is too wide for its floor can be short here, with `other` half read.
            if let Err(Error::Shortage(Shortage { bytes, .. })) = joined {
                return Err(Error::RowTooLarge { size: bytes, limit: MIN_LIMIT });
            }
            joined?;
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
        });
        let forks = if let Err(Error::Shortage(_)) = forks { Vec::new() } else { forks? };
        self.tenancy.end_wait();
        let account = self.tenancy.account.clone();
        let forks = forks
            .into_iter()
            .map(|main| Self::from_engines(account.clone(), Engines { main, distinct: None }));
        Ok(std::iter::once(self).chain(forks).collect())
    }

    pub(super) fn spill(&mut self) -> Result<(), Error> {
        self.tenancy.end_wait();
        if !self.is_done() {
            self.run(|engines, flag, _| {
                let engines = engines.erased();
                engines.spill().map(|()| engines.declare_unspillable(flag))
            })?;
        }
        self.tenancy.flag.clear();
        Ok(())
    }

    pub(super) fn stats(&self) -> Stats {
        let mut stats = Stats { peak: self.tenancy.account.peak(), ..self.stats };
        if let Some(engines) = &self.engines {
            engines.add_to(&mut stats);
        }
        stats
    }

    pub(super) fn debug(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("account", &self.tenancy.account.name())
            .field("stats", &self.stats())
            .field("failed", &self.failed)
            .finish_non_exhaustive()
    }
}
