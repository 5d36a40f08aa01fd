//! Removing repeated pieces, by grouping on the key and the piece together.

use allocator_api2::vec::Vec;

use super::{
    Aggregate, Error,
    codec::{Bytes, Encode, KeyCodec},
    engine::{Engine, Progress, Record, Row},
    function::Put,
};
use crate::Shared;

/// How many pairs are handed over in one step.
const STEP: usize = 1024;

pub(super) struct Distinct {
    pub(super) engine: Engine<Bytes, ()>,
    /// Where a framed key and a piece are put together.
    pair: Option<Vec<u8, Shared>>,
}

impl Distinct {
    pub(super) fn new(engine: Engine<Bytes, ()>) -> Self {
        Self { engine, pair: None }
    }

    /// Adds the distinct pieces of one row, whose framed key is `key`.
    #[inline]
    pub(super) fn push<G: Aggregate>(
        &mut self,
        aggregate: &G,
        key: impl Encode,
        input: G::Input<'_>,
    ) -> Result<(), Error> {
        let mut sink = Pairs { distinct: self, key, result: Ok(()) };
        aggregate.save_distinct(input, &mut sink);
        sink.result
    }

    #[inline]
    fn feed(&mut self, pair: impl Encode) -> Result<(), Error> {
        let size = pair.size();
        self.pair.take_if(|bytes| bytes.len() < size);
        let bytes = match &mut self.pair {
            Some(bytes) => bytes,
            none => none.insert(self.engine.new_buffer(&(), size + size / 8 + 256)?),
        };
        pair.copy_to(&mut bytes[..size]);
        self.engine.feed(&(), &mut std::iter::once(Row(&bytes[..size], ())))
    }

    /// Does one step towards merging each remaining piece into `main`. False once all are.
    pub(super) fn hand_over<C: KeyCodec, G: Aggregate>(
        &mut self,
        main: &mut Engine<C, G>,
        aggregate: &G,
    ) -> Result<bool, Error> {
        self.pair = None;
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
struct Pairs<'a, K> {
    distinct: &'a mut Distinct,
    key: K,
    result: Result<(), Error>,
}

impl<K: Encode> Put for Pairs<'_, K> {
    #[inline]
    fn put(&mut self, piece: impl Encode) {
        if self.result.is_ok() {
            self.result = self.distinct.feed((self.key, piece));
        }
    }
}
