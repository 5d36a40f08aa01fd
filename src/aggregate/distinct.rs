//! Removing repeated pieces, by grouping on the key and the piece together.

use allocator_api2::vec::Vec;

use super::{
    Aggregate, Error,
    codec::{Bytes, Encode, KeyCodec},
    engine::{Engine, Progress, Record, Row},
    function::Put,
};
use crate::{Account, AllocSet, OutOfMemory, Root, Shared};

/// The part of the operator's floor that is left for [`Distinct::pair`].
pub(super) const PAIR_FLOOR: usize = 8 << 10;
/// How many pairs are handed over in one step.
const STEP: usize = 1024;

pub(super) struct Distinct {
    pub(super) engine: Engine<Bytes, ()>,
    /// Where a framed key and a piece are put together.
    pair: Vec<u8, Shared>,
}

impl Distinct {
    pub(super) fn new(engine: Engine<Bytes, ()>, operator: &Account) -> Result<Self, OutOfMemory> {
        let root = Root::builder("distinct pair", AllocSet::new()).account(operator).build()?;
        let mut pair = Vec::new_in(root.into_shared());
        pair.try_reserve_exact(PAIR_FLOOR / 8)?;
        Ok(Self { engine, pair })
    }

    /// Adds the distinct pieces of one row.
    #[inline]
    pub(super) fn push<C: KeyCodec, G: Aggregate>(
        &mut self,
        main: &mut Engine<C, G>,
        aggregate: &G,
        key: C::Raw<'_>,
        input: G::Input<'_>,
    ) -> Result<(), Error> {
        let grow = |distinct: &mut Self, size| distinct.grow_pair(size, main, aggregate);
        let mut sink = Pairs { distinct: self, key: C::framed(key), grow, result: Ok(()) };
        aggregate.save_distinct(input, &mut sink);
        sink.result
    }

    #[cold]
    fn grow_pair<C: KeyCodec, G: Aggregate>(
        &mut self,
        size: usize,
        main: &mut Engine<C, G>,
        aggregate: &G,
    ) -> Result<(), Error> {
        self.pair = Vec::new_in(self.pair.allocator().clone());
        if self.pair.try_reserve_exact(size.next_power_of_two()).is_ok() {
            return Ok(());
        }
        main.spill(aggregate)?;
        self.engine.spill(&())?;
        let refusal = self.pair.try_reserve_exact(size).map_err(OutOfMemory::from);
        refusal.map_err(|refusal| match (refusal.reason(), refusal.limit()) {
            (crate::Reason::Limit, Some(limit)) => Error::RowTooLarge { size, limit },
            _ => refusal.into(),
        })
    }

    /// Does one step towards merging each remaining piece into `main`. False once all are.
    pub(super) fn hand_over<C: KeyCodec, G: Aggregate>(
        &mut self,
        main: &mut Engine<C, G>,
        aggregate: &G,
    ) -> Result<bool, Error> {
        if let Progress::Done = self.engine.advance(&())? {
            return Ok(false);
        }
        let mut records = self.engine.take(STEP).map(|at| {
            let (pair, ()) = self.engine.group(&(), at).expect("`()` has no errors");
            let (key, piece) = C::split(pair).expect("a pair starts with a key");
            Record::<C>::new(key, piece)
        });
        main.feed(aggregate, &mut records)?;
        Ok(true)
    }
}

/// Feeds each piece to the engine, after `key`.
struct Pairs<'a, K, F> {
    distinct: &'a mut Distinct,
    key: K,
    grow: F,
    result: Result<(), Error>,
}

impl<K: Encode, F: FnMut(&mut Distinct, usize) -> Result<(), Error>> Pairs<'_, K, F> {
    #[inline]
    fn feed(&mut self, pair: impl Encode) -> Result<(), Error> {
        if self.distinct.pair.capacity() < pair.size() {
            (self.grow)(self.distinct, pair.size())?;
        }
        let Distinct { engine, pair: bytes } = self.distinct;
        bytes.clear();
        pair.append_to(bytes);
        engine.feed(&(), &mut std::iter::once(Row(&bytes[..], ())))
    }
}

impl<K: Encode, F: FnMut(&mut Distinct, usize) -> Result<(), Error>> Put for Pairs<'_, K, F> {
    #[inline]
    fn put(&mut self, piece: impl Encode) {
        if self.result.is_ok() {
            self.result = self.feed((self.key, piece));
        }
    }
}
