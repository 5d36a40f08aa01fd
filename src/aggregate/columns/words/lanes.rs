//! The commonest states, several of which are changed in one loop over the rows.
//!
//! A *lane* is a state of one word that an input of zero leaves unchanged: a sum, or a greatest
//! rank. A row that the lane leaves out just gets an input of zero. So the loop needs no branch,
//! and each of its lanes can leave out different rows.

use super::{
    kernels::{LaneKind, Overflow},
    ranks::widen_to_ranks,
    streaks,
    tile::{TILE_ROWS, Targets},
};
use crate::{
    aggregate::columns::data::{BatchSlice, RowSelection},
    hint::prefetch,
};

/// The most integer sums in one loop. The next two constants limit the other kinds. More lanes in a
/// loop mean fewer passes over the rows, but their offsets must stay in registers, and [`loop_for`]
/// needs a compiled loop for each combination.
const MAX_SUMS: usize = 2;
const MAX_FLOATS: usize = 2;
const MAX_RANKS: usize = 2;
/// Ranks have loops of their own, so the widest loop has only sums and floats.
const MAX_LANES: usize = MAX_SUMS + MAX_FLOATS;
/// How many rows share one iteration of a loop, and one check for addresses to prefetch. More rows
/// save loop overhead, and make each of the compiled loops longer.
const UNROLL: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Lane {
    pub(super) kind: LaneKind,
    pub(super) selection: RowSelection,
    /// The index of the lane's word in a group's row.
    pub(super) at: usize,
}

impl Lane {
    /// Fills `out` with the lane's input for each row of `tile`, which is zero for a row left out.
    fn read(self, tile: &BatchSlice<'_, '_>, out: &mut [u64]) {
        let column = tile.column(self.selection.column.expect("a lane reads a column"));
        match self.kind {
            LaneKind::FloatSum => column.widen_to_floats(out),
            LaneKind::Rank(pick) => widen_to_ranks(&column, pick, out),
            _ => column.widen(out),
        }
        self.selection.mask(tile).for_each_left_out(|row| out[row] = 0);
    }
}

/// A buffer for one tile of input to each lane of a loop.
pub(super) struct LaneInputs([[u64; TILE_ROWS]; MAX_LANES]);

impl LaneInputs {
    pub(super) fn new() -> Self {
        Self([[0; TILE_ROWS]; MAX_LANES])
    }
}

/// All the lanes of a query, by kind.
#[derive(Default)]
pub(super) struct Lanes {
    /// The index of the word that counts a group's rows. It needs no input, and is updated by the
    /// first loop.
    pub(super) count: Option<usize>,
    sums: Vec<Lane>,
    floats: Vec<Lane>,
    ranks: Vec<Lane>,
}

impl Lanes {
    pub(super) fn add(&mut self, lane: Lane) {
        match lane.kind {
            LaneKind::FloatSum => self.floats.push(lane),
            LaneKind::Rank(_) => self.ranks.push(lane),
            _ => self.sums.push(lane),
        }
    }

    /// Adds the rows of `tile` to the lanes of the groups in `targets`. With each row it prefetches
    /// one address of `to_prefetch`.
    pub(super) fn update(
        &self,
        words: &mut [u64],
        width: usize,
        tile: &BatchSlice<'_, '_>,
        targets: Targets<'_>,
        LaneInputs(inputs): &mut LaneInputs,
        mut to_prefetch: &[*const u8],
    ) -> Result<(), Overflow> {
        let rows = targets.groups.len();
        if !targets.streak_ends.is_empty() {
            to_prefetch.iter().copied().for_each(prefetch);
            self.count.iter().for_each(|&at| streaks::count(&mut words[at..], width, targets));
            for lane in self.sums.iter().chain(&self.floats).chain(&self.ranks) {
                lane.read(tile, &mut inputs[0][..rows]);
                streaks::fold_lane(lane.kind, &mut words[lane.at..], width, targets, &inputs[0])?;
            }
            return Ok(());
        }

        let (mut sums, mut floats) = (self.sums.chunks(MAX_SUMS), self.floats.chunks(MAX_FLOATS));
        let (mut ranks, mut count) = (self.ranks.chunks(MAX_RANKS), self.count);
        loop {
            // The count, sums and floats go first, a few in each loop. The ranks follow.
            let kinds = match (count, sums.next(), floats.next()) {
                (None, None, None) => [&[][..], &[], ranks.next().unwrap_or_default()],
                (_, sums, floats) => [sums.unwrap_or_default(), floats.unwrap_or_default(), &[]],
            };
            let update = loop_for(count.is_some(), kinds.map(<[Lane]>::len));
            let Some(update) = update else { return Ok(()) };
            let (mut offsets, mut checked) = ([count.take().unwrap_or(0); _], 0);
            for (number, lane) in kinds.into_iter().flatten().enumerate() {
                lane.read(tile, &mut inputs[number][..rows]);
                offsets[number] = lane.at;
                checked |= u8::from(lane.kind == LaneKind::CheckedSum) << number;
            }
            let to_prefetch = std::mem::take(&mut to_prefetch);
            if update(words, width, targets.groups, offsets, inputs, to_prefetch) & checked != 0 {
                return Err(Overflow);
            }
        }
    }
}

/// An instance of [`update`].
type LaneLoop =
    fn(&mut [u64], usize, &[u32], LaneOffsets, &[[u64; TILE_ROWS]; MAX_LANES], &[*const u8]) -> u8;
/// The index in a row of each lane of a loop. The last element is the index of the count.
type LaneOffsets = [usize; MAX_LANES + 1];

/// The loop that updates the count if `counts`, and the numbers of sums, floats and ranks in
/// `lanes`. Returns `None` if there is nothing to update.
fn loop_for(counts: bool, lanes: [usize; 3]) -> Option<LaneLoop> {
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

/// Adds one tile of `inputs` to the lanes at `offsets`. Returns a bit for each integer sum, which
/// is set if the sum overflowed as a signed number.
fn update<const COUNTS: bool, const SUMS: usize, const FLOATS: usize, const RANKS: usize>(
    words: &mut [u64],
    width: usize,
    groups: &[u32],
    offsets: LaneOffsets,
    inputs: &[[u64; TILE_ROWS]; MAX_LANES],
    to_prefetch: &[*const u8],
) -> u8 {
    // This assertion lets the compiler drop the bounds checks for each row.
    assert!(groups.len() <= TILE_ROWS && offsets.iter().all(|&offset| offset < width));
    let (mut wrapped, last_start) = (0, words.len().checked_sub(width).expect("there is a row"));
    let mut add = |row: usize, group: u32| {
        let start = group as usize * width;
        assert!(start <= last_start);
        let states = &mut words[start..][..width];
        if COUNTS {
            states[offsets[MAX_LANES]] += 1;
        }
        for lane in 0..SUMS + FLOATS + RANKS {
            let (state, input) = (&mut states[offsets[lane]], inputs[lane][row]);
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
    let ((steps, rest), to_prefetch) =
        (groups.as_chunks::<UNROLL>(), to_prefetch.as_chunks::<UNROLL>().0);
    for (number, step) in steps.iter().enumerate() {
        if let Some(addresses) = to_prefetch.get(number) {
            addresses.iter().copied().for_each(prefetch);
        }
        (0..UNROLL).for_each(|nth| add(number * UNROLL + nth, step[nth]));
    }
    rest.iter().zip(steps.len() * UNROLL..).for_each(|(&group, row)| add(row, group));
    wrapped
}
