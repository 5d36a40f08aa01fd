//! Removing repeats for a distinct count, within the memory limit.
//!
//! A *pair* is a row's key together with one of its distinct pieces. A second engine groups by the
//! whole pair and computes nothing, so each different pair becomes one group. A pair is encoded as
//! a record, so after the last row the second engine's keys are fed to the main engine as they are.

use std::iter::once;

use allocator_api2::vec::Vec;

use super::{
    Error,
    codec::{BytesCodec, Encode},
    engine::{Engine, Progress, Setup},
    function::Put,
    memory::filled,
    partitions::{Records, record},
    policy::BATCH,
    rows::{RowSource, RowTable},
    table::{AnyTables, Tables},
};
use crate::{OutOfMemory, Shared};

/// The size of the stack buffer in which pairs are batched, both into and out of the second engine.
/// A larger one would spread each call's overhead over more pairs, but take longer to zero.
pub(super) const GATHERED: usize = 4 << 10;

/// The second engine of an operator that counts distinct values.
pub(super) struct Distinct {
    pub(super) engine: Engine<Tables<RowTable<BytesCodec, ()>>>,
}

/// Batches pairs for [`Distinct`]. The last batch is added only by [`finish`](Self::finish).
pub(super) struct Pairs<'a, const N: usize> {
    engine: &'a mut Engine<Tables<RowTable<BytesCodec, ()>>>,
    /// The batch. Each pair is preceded by its length as a `u16`.
    gathered: [u8; N],
    len: usize,
    /// The first error, which is kept for `finish` because a sink cannot return one.
    result: Result<(), Error>,
}

impl Distinct {
    pub(super) fn new(setup: Setup) -> Result<Box<Self>, OutOfMemory> {
        Ok(Box::new(Self { engine: Engine::new((), setup)? }))
    }

    /// Starts to add pairs, in batches of up to `N` bytes.
    #[inline]
    pub(super) fn pairs<const N: usize>(&mut self) -> Pairs<'_, N> {
        Pairs { engine: &mut self.engine, gathered: [0; N], len: 0, result: Ok(()) }
    }

    /// Does one step of feeding the deduplicated pairs to `main`. Returns false once all have been
    /// fed.
    pub(super) fn hand_over(
        &mut self,
        main: &mut Engine<dyn AnyTables + '_>,
    ) -> Result<bool, Error> {
        if let Progress::Done = self.engine.erased().advance()? {
            return Ok(false);
        }
        let Some((_, table, groups)) = self.engine.take_groups(BATCH) else { return Ok(true) };
        let (mut gathered, mut next) = ([0; GATHERED], groups.start);
        while next < groups.end {
            let (first, mut len) = (table.key(next), 0);
            while let Some(pair) = (next < groups.end).then(|| table.key(next))
                && let Some(room) = gathered.get_mut(len..len + pair.len())
            {
                room.copy_from_slice(pair);
                (len, next) = (len + pair.len(), next + 1);
            }
            // A pair that is too long for the buffer is fed straight from the table.
            next += usize::from(len == 0);
            let mut records = Records::new(if len == 0 { first } else { &gathered[..len] });
            if let Err(error) = main.feed_records(&mut records) {
                // After a shortage, the next step starts with the first pair that was not merged.
                let mut left = records.rest().0.len();
                while left > 0 {
                    next -= 1;
                    left -= table.key(next).len();
                }
                self.engine.put_back(groups.end - next);
                return Err(error);
            }
        }
        Ok(true)
    }
}

impl<const N: usize> Pairs<'_, N> {
    /// A sink for the distinct pieces of a row, whose framed key is `key`.
    #[inline]
    pub(super) fn of<K: Encode>(&mut self, key: K) -> impl Put {
        Keyed { pairs: self, key }
    }

    /// Adds the pair of a framed `key` and a `piece` to the batch.
    #[inline]
    pub(super) fn add(&mut self, key: impl Encode, piece: impl Encode) {
        let pair = record(key, piece);
        let size = pair.size();
        if self.len + size_of::<u16>() + size > N {
            self.feed_gathered();
        }
        match self.gathered[self.len..].split_first_chunk_mut() {
            Some((length, room)) if size <= room.len() => {
                *length = (size as u16).to_le_bytes();
                pair.copy_to(&mut room[..size]);
                self.len += length.len() + size;
            }
            _ if self.result.is_ok() => self.result = self.feed_long(pair),
            _ => {}
        }
    }

    #[inline(never)]
    fn feed_gathered(&mut self) {
        let mut gathered = &self.gathered[..std::mem::take(&mut self.len)];
        let pairs = std::iter::from_fn(|| {
            let (length, rest) = gathered.split_first_chunk()?;
            let pair;
            (pair, gathered) = rest.split_at(u16::from_le_bytes(*length).into());
            Some((pair, ()))
        });
        let mut pairs = RowSource::new(pairs);
        while self.result.is_ok() {
            self.result = self.engine.feed(&mut pairs);
            if self.result.is_ok() && pairs.next_batch() < BATCH {
                break;
            }
        }
    }

    /// Feeds a pair that is too long for a batch from a buffer of its own. The buffer is freed at
    /// once, so that it does not take memory from the table.
    #[cold]
    fn feed_long(&mut self, pair: impl Encode) -> Result<(), Error> {
        let mut bytes: Vec<u8, Shared> = (self.engine.erased())
            .allocate(|memory| filled(0, pair.size(), memory.root("buffer")?.into_shared()))?;
        pair.copy_to(&mut bytes);
        let outcome = self.engine.feed(&mut RowSource::new(once((&*bytes, ()))));
        self.engine.erased().free(bytes);
        outcome
    }

    #[inline]
    pub(super) fn finish(mut self) -> Result<(), Error> {
        self.feed_gathered();
        self.result
    }
}

/// A sink that pairs each piece with one key.
struct Keyed<'p, 'a, K, const N: usize> {
    pairs: &'p mut Pairs<'a, N>,
    key: K,
}

impl<K: Encode, const N: usize> Put for Keyed<'_, '_, K, N> {
    #[inline]
    fn put(&mut self, piece: impl Encode) {
        self.pairs.add(self.key, piece);
    }
}
