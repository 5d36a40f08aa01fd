//! The commonest states, several of which are changed in one loop over the rows.
//!
//! A lane is a state of one word that an input of zero leaves as it is. So a row that the lane
//! leaves out needs no branch, and the lanes of a loop can each leave out different rows.

use super::{
    CHUNK, Selection, Slice,
    kernels::{self, Overflow, Targets},
    runs,
};
use crate::{aggregate::columns::query::Pick, hint::prefetch};

/// The most lanes of each kind in one loop, which keeps their places in registers.
const MOST_SUMS: usize = 2;
const MOST_FLOATS: usize = 2;
const MOST_RANKS: usize = 2;
const MOST_LANES: usize = MOST_SUMS + MOST_FLOATS;
/// So many rows share one turn of a loop, and one check for addresses to prefetch.
const AT_ONCE: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Adds signed integers, and notices an overflow.
    CheckedSum,
    WrappingSum,
    FloatSum,
    /// Keeps the greatest rank.
    Rank(Pick),
}

#[derive(Clone, Copy)]
pub(super) struct Lane {
    pub(super) kind: Kind,
    pub(super) selection: Selection,
    /// Its word in a group's row.
    pub(super) at: usize,
}

impl Lane {
    fn read(self, batch: &Slice<'_, '_>, out: &mut [u64]) {
        let column = batch.column(self.selection.column.expect("a lane reads a column"));
        match self.kind {
            Kind::FloatSum => column.widen_to_floats(out),
            Kind::Rank(pick) => kernels::widen_to_ranks(&column, pick, out),
            _ => column.widen(out),
        }
        self.selection.mask(batch).for_each_left_out(|row| out[row] = 0);
    }
}

/// Room for the inputs of one loop.
pub(super) struct Inputs([[u64; CHUNK]; MOST_LANES]);

impl Inputs {
    pub(super) fn new() -> Self {
        Self([[0; CHUNK]; MOST_LANES])
    }
}

#[derive(Default)]
pub(super) struct Lanes {
    /// The word that counts a group's rows. It needs no input, and joins the first loop.
    pub(super) count: Option<usize>,
    sums: Vec<Lane>,
    floats: Vec<Lane>,
    ranks: Vec<Lane>,
}

impl Lanes {
    pub(super) fn add(&mut self, lane: Lane) {
        match lane.kind {
            Kind::FloatSum => self.floats.push(lane),
            Kind::Rank(_) => self.ranks.push(lane),
            _ => self.sums.push(lane),
        }
    }

    /// Adds up to a [`CHUNK`] of rows to the rows of `words` that `targets` gives them, and
    /// prefetches one of `soon` with each.
    pub(super) fn update(
        &self,
        words: &mut [u64],
        width: usize,
        batch: &Slice<'_, '_>,
        targets: Targets<'_>,
        Inputs(inputs): &mut Inputs,
        mut soon: &[*const u8],
    ) -> Result<(), Overflow> {
        let rows = targets.groups.len();
        if !targets.run_ends.is_empty() {
            soon.iter().copied().for_each(prefetch);
            self.count.iter().for_each(|&at| runs::count(&mut words[at..], width, targets));
            for lane in self.sums.iter().chain(&self.floats).chain(&self.ranks) {
                lane.read(batch, &mut inputs[0][..rows]);
                runs::fold_lane(lane.kind, &mut words[lane.at..], width, targets, &inputs[0])?;
            }
            return Ok(());
        }

        let (mut sums, mut floats) = (self.sums.chunks(MOST_SUMS), self.floats.chunks(MOST_FLOATS));
        let (mut ranks, mut count) = (self.ranks.chunks(MOST_RANKS), self.count);
        loop {
            let kinds = match (count, sums.next(), floats.next()) {
                (None, None, None) => [&[][..], &[], ranks.next().unwrap_or_default()],
                (_, sums, floats) => [sums.unwrap_or_default(), floats.unwrap_or_default(), &[]],
            };
            let update = loop_for(count.is_some(), kinds.map(<[Lane]>::len));
            let Some(update) = update else { return Ok(()) };
            let (mut places, mut checked) = ([count.take().unwrap_or(0); _], 0);
            for (number, lane) in kinds.into_iter().flatten().enumerate() {
                lane.read(batch, &mut inputs[number][..rows]);
                places[number] = lane.at;
                checked |= u8::from(lane.kind == Kind::CheckedSum) << number;
            }
            let soon = std::mem::take(&mut soon);
            if update(words, width, targets.groups, places, inputs, soon) & checked != 0 {
                return Err(Overflow);
            }
        }
    }
}

type Loop = fn(&mut [u64], usize, &[u32], Places, &[[u64; CHUNK]; MOST_LANES], &[*const u8]) -> u8;
/// The word of each lane of a loop, and then that of the count.
type Places = [usize; MOST_LANES + 1];

/// The loop for a count or none, and so many sums, floats and ranks.
fn loop_for(counts: bool, lanes: [usize; 3]) -> Option<Loop> {
    macro_rules! loops {
        ($([$sums:literal, $floats:literal])*) => {
            match (counts, lanes) {
                (true, [0, 0, 0]) => Some(update::<true, 0, 0, 0>),
                (false, [0, 0, 1]) => Some(update::<false, 0, 0, 1>),
                (false, [0, 0, 2]) => Some(update::<false, 0, 0, 2>),
                $((true, [$sums, $floats, 0]) => Some(update::<true, $sums, $floats, 0>),)*
                $((false, [$sums, $floats, 0]) => Some(update::<false, $sums, $floats, 0>),)*
                _ => None,
            }
        };
    }
    loops!([0, 1] [0, 2] [1, 0] [1, 1] [1, 2] [2, 0] [2, 1] [2, 2])
}

/// Returns a bit for each sum that wrapped round as a signed number.
fn update<const COUNTS: bool, const SUMS: usize, const FLOATS: usize, const RANKS: usize>(
    words: &mut [u64],
    width: usize,
    groups: &[u32],
    places: Places,
    inputs: &[[u64; CHUNK]; MOST_LANES],
    soon: &[*const u8],
) -> u8 {
    // Checked here, these need no check for each row.
    assert!(groups.len() <= CHUNK && places.iter().all(|&place| place < width));
    let (mut wrapped, last_start) = (0, words.len().checked_sub(width).expect("there is a row"));
    let mut add = |row: usize, group: u32| {
        let start = group as usize * width;
        assert!(start <= last_start);
        let states = &mut words[start..][..width];
        if COUNTS {
            states[places[MOST_LANES]] += 1;
        }
        for lane in 0..SUMS + FLOATS + RANKS {
            let (state, input) = (&mut states[places[lane]], inputs[lane][row]);
            *state = if lane < SUMS {
                let (sum, overflowed) = (*state as i64).overflowing_add(input as i64);
                if overflowed {
                    std::hint::cold_path();
                    wrapped |= 1 << lane;
                }
                sum as u64
            } else if lane < SUMS + FLOATS {
                (f64::from_bits(*state) + f64::from_bits(input)).to_bits()
            } else {
                input.max(*state)
            };
        }
    };
    let ((blocks, rest), soon) = (groups.as_chunks::<AT_ONCE>(), soon.as_chunks::<AT_ONCE>().0);
    for (number, block) in blocks.iter().enumerate() {
        if let Some(addresses) = soon.get(number) {
            addresses.iter().copied().for_each(prefetch);
        }
        (0..AT_ONCE).for_each(|nth| add(number * AT_ONCE + nth, block[nth]));
    }
    rest.iter().zip(blocks.len() * AT_ONCE..).for_each(|(&group, row)| add(row, group));
    wrapped
}
