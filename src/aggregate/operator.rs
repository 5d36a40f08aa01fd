//! The core that the row and column APIs share, both before and after the last row.
//!
//! An [`Operator`] owns the engines and their account. It answers requests to spill, asks its
//! neighbours for memory, and makes every failure final, except a shortage that neighbours can
//! cure.

use std::{fmt, time::Duration};

use super::{
    Error, MIN_LIMIT, Shortage, Stats,
    budget::EngineShare,
    distinct::Distinct,
    engine::{Engine, Progress, Setup},
    neighbours::OperatorAccount,
    policy::{LONG_STEP, STEPS_PER_CALL},
    table::{AnyTables, GroupTable, Tables},
};
use crate::{Account, SpillFlag};

/// An operator's main engine, and the second one that it has if it counts distinct values.
pub(super) struct Engines<T: ?Sized> {
    pub(super) distinct: Option<Box<Distinct>>,
    pub(super) main: Engine<T>,
}

impl<T: GroupTable> Engines<Tables<T>> {
    /// Hides the type of the tables, for the methods that are compiled only once.
    #[inline]
    pub(super) fn erased(&mut self) -> &mut Engines<dyn AnyTables + '_> {
        self
    }
}

impl Engines<dyn AnyTables + '_> {
    /// Does a step of spilling if the accounts have asked for it.
    #[inline]
    pub(super) fn poll(&mut self, flag: &SpillFlag) -> Result<(), Error> {
        if flag.is_requested() { self.spill_on_request(flag) } else { Ok(()) }
    }

    /// Does one step of spilling in each engine, and clears the request once both have finished.
    #[cold]
    fn spill_on_request(&mut self, flag: &SpillFlag) -> Result<(), Error> {
        let mut more = self.main.spill_on_request()?;
        if let Some(distinct) = &mut self.distinct {
            more |= distinct.engine.erased().spill_on_request()?;
        }
        if !more {
            self.declare_unspillable(flag);
            flag.clear();
        }
        Ok(())
    }

    /// Tells the accounts how many bytes a request to spill would not release.
    fn declare_unspillable(&mut self, flag: &SpillFlag) {
        let distinct = self.distinct.as_mut().map_or(0, |its| its.engine.erased().unspillable());
        flag.set_unspillable(self.main.unspillable() + distinct);
    }

    fn spill(&mut self) -> Result<(), Error> {
        self.main.spill()?;
        self.distinct.as_mut().map_or(Ok(()), |distinct| distinct.engine.erased().spill())
    }

    /// Does one step of moving the second engine's pairs to the main engine, and drops the second
    /// engine after the last. Returns false if there is no second engine.
    fn hand_over(&mut self, stats: &mut Stats) -> Result<bool, Error> {
        let Some(distinct) = &mut self.distinct else { return Ok(false) };
        if !distinct.hand_over(&mut self.main)? {
            distinct.engine.add_to(stats);
            self.distinct = None;
            self.main.use_whole_limit();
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

    fn charged(&self) -> usize {
        self.main.charged() + self.distinct.as_ref().map_or(0, |distinct| distinct.engine.charged())
    }

    fn work(&self) -> u64 {
        self.main.work() + self.distinct.as_ref().map_or(0, |distinct| distinct.engine.work())
    }
}

/// Whether a shortage has left rows that are to be pushed again.
#[derive(Clone, Copy)]
enum InputStatus {
    /// Every row so far was accepted.
    Whole,
    /// Some rows were not accepted, and the caller has not yet acknowledged that by waiting.
    /// Accepting other rows now would hide the gap.
    Stopped(Shortage),
    /// Some rows were not accepted, but the caller has waited for memory and may push them again.
    Resumable,
}

/// One aggregation over tables of type `T`.
pub(super) struct Operator<T: GroupTable> {
    /// `None` after the last group or an error.
    pub(super) engines: Option<Box<Engines<Tables<T>>>>,
    /// The operator's account and spill flag, and any wait for memory.
    pub(super) holder: OperatorAccount,
    /// The statistics, without the counts that the live engines keep themselves.
    pub(super) stats: Stats,
    /// Set during each call, and so left set by an error or a panic.
    pub(super) failed: bool,
    input: InputStatus,
}

impl<T: GroupTable> Operator<T> {
    /// If the operator `counts_distinct` values, half its memory goes to a second engine.
    pub(super) fn new(
        spec: T::Spec,
        mut setup: Setup,
        counts_distinct: bool,
    ) -> Result<Self, Error> {
        let (account, mut distinct) = (setup.memory.account.clone(), None);
        if counts_distinct {
            let EngineShare { floor, limit, threads } = setup.share;
            setup.share = EngineShare { floor: floor / 2, limit: limit / 2, threads };
            // Inverting the seed gives the second engine other hashes than the main one.
            distinct = Some(Distinct::new(Setup { seed: !setup.seed, ..setup.clone() })?);
        }
        Ok(Self::from_engines(account, Engines { main: Engine::new(spec, setup)?, distinct }))
    }

    fn from_engines(account: Account, engines: Engines<Tables<T>>) -> Self {
        let (engines, holder) = (Some(Box::new(engines)), OperatorAccount::new(account));
        Self { engines, holder, stats: Stats::default(), failed: false, input: InputStatus::Whole }
    }

    /// Calls `work`, unless an earlier call failed. Any error but a shortage is final, and releases
    /// the engines' memory and files.
    #[inline]
    pub(super) fn run_guarded<R>(
        &mut self,
        work: impl FnOnce(&mut Engines<Tables<T>>, &SpillFlag, &mut Stats) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let result = match &mut self.engines {
            Some(engines) if !self.failed => {
                self.failed = true;
                work(engines, &self.holder.flag, &mut self.stats)
            }
            _ => Err(Error::Failed),
        };
        self.failed = !matches!(result, Ok(_) | Err(Error::Shortage(_)));
        if self.failed {
            self.close();
        }
        result
    }

    /// Calls `work` to add rows, and asks the neighbours for memory if it meets a shortage. `work`
    /// must count the rows that it adds in the statistics, even if it then fails.
    #[inline]
    pub(super) fn take_rows(
        &mut self,
        work: impl FnOnce(&mut Engines<Tables<T>>, &SpillFlag, &mut Stats) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if let (InputStatus::Stopped(shortage), false) = (&self.input, self.failed) {
            return Err(Error::Shortage(*shortage));
        }
        let before = self.stats.rows;
        match self.run_guarded(work) {
            Err(Error::Shortage(shortage)) => {
                let rows_taken = (self.stats.rows - before) as usize;
                self.input = InputStatus::Stopped(shortage);
                self.ask_neighbours(shortage)?;
                Err(self.holder.report(Shortage { rows_taken, ..shortage }))
            }
            outcome => {
                self.input = InputStatus::Whole;
                self.holder.end_wait_for_rows();
                outcome
            }
        }
    }

    pub(super) async fn wait_for_memory(&mut self) -> Result<(), Error> {
        self.allow_resuming();
        self.holder.wait().await
    }

    pub(super) fn wait_for_memory_timeout(&mut self, timeout: Duration) -> Result<(), Error> {
        self.allow_resuming();
        self.holder.wait_timeout(timeout)
    }

    fn allow_resuming(&mut self) {
        if let InputStatus::Stopped(_) = self.input {
            self.input = InputStatus::Resumable;
        }
    }

    /// Calls `work` after the input has ended. Returns false if neighbours hold the memory that it
    /// needs, in which case the caller should retry.
    pub(super) fn run_when_there_is_room(
        &mut self,
        work: impl FnOnce(&mut Engines<Tables<T>>) -> Result<(), Error>,
    ) -> Result<bool, Error> {
        let outcome = match self.holder.standing_shortage() {
            Some(shortage) => Err(Error::Shortage(shortage)),
            None => self.run_guarded(|engines, _, _| work(engines)),
        };
        let is_done = outcome.is_ok();
        outcome
            .map(|()| self.holder.end_wait_for_rows())
            .or_else(|error| self.tolerate_shortage(error))?;
        Ok(is_done)
    }

    /// Ends the input. If a shortage left rows that were never pushed again, the result would be
    /// incomplete, so the operator fails.
    pub(super) fn end_input(mut self) -> Self {
        if !matches!(self.input, InputStatus::Whole) {
            self.failed = true;
            self.close();
        }
        self
    }

    /// Spills what the operator itself can, and asks its neighbours for the rest of a shortage.
    #[cold]
    fn ask_neighbours(&mut self, shortage: Shortage) -> Result<(), Error> {
        let kept =
            self.run_guarded(|engines, _, _| engines.erased().spill().map(|()| engines.charged()))?;
        self.holder.ask(shortage, kept);
        Ok(())
    }

    /// Drops the engines, after the last group or a final error, and keeps their statistics.
    #[cold]
    fn close(&mut self) {
        if let Some(engines) = self.engines.take() {
            engines.add_to(&mut self.stats);
        }
        self.holder.end_wait();
        self.holder.flag.set_unspillable(0);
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
        if self.holder.is_waiting()
            && let Some(shortage) = self.holder.standing_shortage()
        {
            return Err(Error::Shortage(shortage));
        }
        let progress = self.run_guarded(|engines, flag, stats| {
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
            Progress::Ready => self.holder.end_wait(),
            Progress::Working => self.holder.note_progress(),
            Progress::Done => self.close(),
        }
        Ok(progress)
    }

    /// Works, and waits for neighbours if necessary, until groups are ready. Returns false if all
    /// have been given out.
    #[inline]
    pub(super) fn advance_until_ready(&mut self) -> Result<bool, Error> {
        loop {
            match self.advance() {
                Ok(Progress::Ready) => return Ok(true),
                Ok(Progress::Working) => {}
                Ok(Progress::Done) => return Ok(false),
                Err(error) => self.tolerate_shortage(error).and_then(|()| self.holder.block())?,
            }
        }
    }

    /// Returns `error`, unless it is a shortage that is still worth waiting for. For any shortage,
    /// the neighbours are asked or reminded.
    #[cold]
    fn tolerate_shortage(&mut self, error: Error) -> Result<(), Error> {
        let Error::Shortage(shortage) = error else { return Err(error) };
        match self.holder.standing_shortage() {
            Some(_) => self.holder.remind(shortage),
            None => self.ask_neighbours(shortage)?,
        }
        if self.holder.should_keep_waiting(shortage) {
            Ok(())
        } else {
            Err(self.holder.report(shortage))
        }
    }

    /// Does a bounded number of steps. Whenever groups are ready, `give_out` takes some and returns
    /// whether it wants more. Returns false once all have been given out.
    #[inline]
    pub(super) fn next_batch(
        &mut self,
        mut give_out: impl FnMut(&mut Engine<Tables<T>>, &mut Stats) -> Result<bool, Error>,
    ) -> Result<bool, Error> {
        let work = |operator: &Self| operator.engines.as_ref().map_or(0, |engines| engines.work());
        let before = work(self);
        for _ in 0..STEPS_PER_CALL {
            let goes_on = match self.advance() {
                Ok(Progress::Ready) => {
                    self.run_guarded(|engines, _, stats| give_out(&mut engines.main, stats))?
                }
                Ok(Progress::Working) => true,
                Ok(Progress::Done) => return Ok(false),
                Err(error) => self.tolerate_shortage(error).map(|()| false)?,
            };
            if !goes_on || work(self).abs_diff(before) >= LONG_STEP {
                break;
            }
        }
        Ok(true)
    }

    /// Adds all that `other` has aggregated, as if its rows came after the rows here.
    pub(super) fn combine(&mut self, other: Self) -> Result<(), Error> {
        let mut other = other.end_input();
        self.run_guarded(|engines, flag, stats| {
            engines.erased().poll(flag)?;
            let joined =
                other.run_guarded(|theirs, _, _| engines.erased().combine(theirs.erased()));
            // The floors were raised before `other` was read, so a shortage here means that even an
            // empty table needs more than its floor. `other` is then half read, so the call cannot
            // be retried and the error must be final.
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
        let forks = self.run_guarded(|engines, _, stats| {
            while engines.erased().hand_over(stats)? {}
            engines.main.fork(parts - 1)
        });
        let forks = if let Err(Error::Shortage(_)) = forks { Vec::new() } else { forks? };
        self.holder.end_wait();
        let account = self.holder.account.clone();
        let forks = forks
            .into_iter()
            .map(|main| Self::from_engines(account.clone(), Engines { main, distinct: None }));
        Ok(std::iter::once(self).chain(forks).collect())
    }

    pub(super) fn spill(&mut self) -> Result<(), Error> {
        self.holder.end_wait();
        if !self.is_done() {
            self.run_guarded(|engines, flag, _| {
                let engines = engines.erased();
                engines.spill().map(|()| engines.declare_unspillable(flag))
            })?;
        }
        self.holder.flag.clear();
        Ok(())
    }

    pub(super) fn stats(&self) -> Stats {
        let mut stats = Stats { peak: self.holder.account.peak(), ..self.stats };
        if let Some(engines) = &self.engines {
            engines.add_to(&mut stats);
        }
        stats
    }

    pub(super) fn debug(&self, name: &str, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct(name)
            .field("account", &self.holder.account.name())
            .field("stats", &self.stats())
            .field("failed", &self.failed)
            .finish_non_exhaustive()
    }
}
