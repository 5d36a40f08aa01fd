//! What an [`Aggregator`](super::Aggregator) and its [`Groups`](super::Groups) both are: the
//! engines, their account, and the rule that a failure is final.

use std::fmt;

use super::{
    Aggregate, Error, Stats,
    codec::KeyCodec,
    distinct::Distinct,
    engine::{Engine, Progress},
};
use crate::{Account, SpillFlag};

pub(super) struct Engines<C: KeyCodec, G: Aggregate> {
    pub(super) main: Engine<C, G>,
    pub(super) distinct: Option<Box<Distinct>>,
}

impl<C: KeyCodec, G: Aggregate> Engines<C, G> {
    /// Spills if the accounts have asked for it.
    #[inline]
    pub(super) fn poll(&mut self, aggregate: &G, flag: &SpillFlag) -> Result<(), Error> {
        if flag.is_requested() { self.give_way(aggregate, flag) } else { Ok(()) }
    }

    #[cold]
    fn give_way(&mut self, aggregate: &G, flag: &SpillFlag) -> Result<(), Error> {
        self.main.give_way(aggregate)?;
        if let Some(distinct) = &mut self.distinct {
            distinct.engine.give_way(&())?;
        }
        flag.clear();
        Ok(())
    }

    pub(super) fn add_to(&self, stats: &mut Stats) {
        self.main.add_to(stats);
        if let Some(distinct) = &self.distinct {
            distinct.engine.add_to(stats);
        }
    }
}

pub(super) struct Operator<C: KeyCodec, G: Aggregate> {
    /// `None` after the last group or an error.
    pub(super) engines: Option<Box<Engines<C, G>>>,
    pub(super) aggregate: G,
    pub(super) account: Account,
    pub(super) flag: SpillFlag,
    /// Leaves out what the live engines count themselves.
    pub(super) stats: Stats,
    /// Set during each call, and so left set by an error or a panic.
    pub(super) failed: bool,
}

impl<C: KeyCodec, G: Aggregate> Operator<C, G> {
    pub(super) fn new(aggregate: G, account: Account, engines: Engines<C, G>) -> Self {
        let (engines, flag) = (Some(Box::new(engines)), account.spill_flag());
        Self { engines, aggregate, account, flag, stats: Stats::default(), failed: false }
    }

    /// Runs `work`, unless an earlier call failed. If this one does, releases everything.
    #[inline]
    pub(super) fn run<T>(
        &mut self,
        work: impl FnOnce(&mut Engines<C, G>, &G, &SpillFlag, &mut Stats) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let result = match &mut self.engines {
            Some(engines) if !self.failed => {
                self.failed = true;
                work(engines, &self.aggregate, &self.flag, &mut self.stats)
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
        let progress = self.run(|engines, aggregate, flag, stats| {
            engines.poll(aggregate, flag)?;
            let Some(distinct) = &mut engines.distinct else {
                return engines.main.advance(aggregate);
            };
            if !distinct.hand_over(&mut engines.main, aggregate)? {
                distinct.engine.add_to(stats);
                engines.distinct = None;
                engines.main.take_whole_limit();
            }
            Ok(Progress::Working)
        })?;
        if let Progress::Done = progress {
            self.close();
        }
        Ok(progress)
    }

    pub(super) fn spill(&mut self) -> Result<(), Error> {
        if self.is_done() {
            self.flag.clear();
            return Ok(());
        }
        self.run(|engines, aggregate, flag, _| {
            engines.main.spill(aggregate)?;
            if let Some(distinct) = &mut engines.distinct {
                distinct.engine.spill(&())?;
            }
            flag.clear();
            Ok(())
        })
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
