//! The operations on states of a fixed size, and the loops that apply each to one state.
//!
//! A [`StateOp`] and the type of its input select the loops when the query is planned. A [`Fold`]
//! adds a tile of input to a state, and a [`Merge`] adds saved copies of the state. Both are built
//! from a step function, which updates one state with one value and returns whether it overflowed.

use super::{
    ranks::rank,
    tile::{TILE_ROWS, Targets},
};
use crate::aggregate::{
    Error,
    columns::{
        Type,
        data::{BatchSlice, Primitive, RowSelection},
        query::Pick,
    },
    table::Full,
};

/// A sum has left the range of its state.
#[derive(Debug)]
pub struct Overflow;

impl From<Overflow> for Error {
    fn from(_: Overflow) -> Self {
        Self::Overflow
    }
}

impl From<Overflow> for Full {
    fn from(overflow: Overflow) -> Self {
        Error::from(overflow).into()
    }
}

/// A loop that adds a tile of input to one state. Its arguments are the table's words from that
/// state of group zero on, the width of a row, the tile's groups, the tile, and a column's number.
pub(super) type Fold =
    fn(&mut [u64], usize, Targets<'_>, &BatchSlice<'_, '_>, usize) -> Result<(), Overflow>;
/// A loop that merges saved copies of one state. Its arguments are the table's words from that
/// state of group zero on, the width of a row, the group of each saved row, and the saved rows from
/// the same state on.
pub(super) type Merge = fn(&mut [u64], usize, &[u32], &[u64]) -> Result<(), Overflow>;

/// What a state does with each value.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StateOp {
    /// Adds integers in one word, and reports an overflow.
    CheckedAdd,
    /// Adds integers in this many words, lowest first, and wraps around on overflow.
    Add(usize),
    FloatAdd,
    /// Keeps a sum of floats, and the sum of its rounding errors.
    CompensatedAdd,
    /// Keeps the count, the mean, and the sum of squared deviations.
    Moments,
    /// Keeps the same state as `Moments`, but reads partial states from three columns.
    MergeMoments,
    /// Keeps one value. A minimum or a maximum is kept as its [`rank`]. A first or a last value is
    /// kept after a flag word, which is non-zero once there is a value.
    Pick(Pick),
}

/// The operations that the loops of [`lanes`](super::lanes) can do.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum LaneKind {
    /// Adds signed integers, and reports an overflow.
    CheckedSum,
    WrappingSum,
    FloatSum,
    /// Keeps the greatest rank.
    Rank(Pick),
}

#[inline(always)]
fn state_at<const N: usize>(words: &mut [u64], width: usize, group: u32) -> &mut [u64; N] {
    let start = group as usize * width;
    (&mut words[start..start + N]).try_into().expect("the range has that length")
}

/// Calls `step`, which returns whether it overflowed, with each value and the state of its group.
#[inline(always)]
fn update_each<V, const N: usize>(
    words: &mut [u64],
    width: usize,
    targets: Targets<'_>,
    mut values: impl Iterator<Item = V>,
    step: impl Fn(&mut [u64; N], V) -> bool,
) -> Result<(), Overflow> {
    let mut overflowed = false;
    if targets.streak_ends.is_empty() {
        for (&group, value) in targets.groups.iter().zip(values.by_ref()) {
            overflowed |= step(state_at(words, width, group), value);
        }
    }
    // There are streaks only if the loop above was skipped. Within a streak the state stays in
    // registers, so no step waits for the previous step's store.
    for (group, rows) in targets.streaks() {
        let target = state_at(words, width, group);
        let mut state = *target;
        values.by_ref().take(rows.len()).for_each(|value| overflowed |= step(&mut state, value));
        *target = state;
    }
    if overflowed { Err(Overflow) } else { Ok(()) }
}

/// A [`Fold`] that calls `$step` with each word that the method `$widen` makes of the column.
macro_rules! fold {
    ($widen:ident, $step:expr) => {
        |words, width, targets, tile, column| {
            let values = &mut [0; TILE_ROWS][..targets.groups.len()];
            tile.column(column).$widen(values);
            update_each(words, width, targets, values.iter().copied(), $step)
        }
    };
}

/// A [`Fold`] that calls `$step` with each `$T` of the column, which is too wide for a word.
macro_rules! fold_wide {
    ($T:ty, $step:expr) => {
        |words, width, targets, tile, column| {
            let (column, mut unpacked) = (tile.column(column), None);
            update_each(
                words,
                width,
                targets,
                column.numbers::<$T>(&mut unpacked).iter().copied(),
                $step,
            )
        }
    };
}

/// Expands to the state's number of words, `$N`, and a [`Merge`] that calls `$step` with each saved
/// state.
macro_rules! merge {
    ($N:literal, $step:expr) => {
        ($N, |words, width, groups, saved| {
            let saved =
                saved.chunks(width).map(|row| *row.first_chunk::<$N>().expect("a whole state"));
            update_each::<_, $N>(words, width, Targets { groups, streak_ends: &[] }, saved, $step)
        })
    };
}

impl StateOp {
    /// The kind of lane that applies this operation to `data_type`, if there is one.
    pub(super) fn lane(self, data_type: &Type) -> Option<LaneKind> {
        match self {
            Self::FloatAdd => Some(LaneKind::FloatSum),
            _ if data_type.width() > Some(8) => None,
            Self::CheckedAdd if data_type.is_signed() => Some(LaneKind::CheckedSum),
            Self::Add(1) => Some(LaneKind::WrappingSum),
            Self::Pick(pick @ (Pick::Min | Pick::Max)) => Some(LaneKind::Rank(pick)),
            _ => None,
        }
    }

    /// The loop for an operation that has no [`lane`](Self::lane) for `data_type`.
    pub(super) fn fold(self, data_type: &Type) -> Fold {
        match (self, data_type) {
            (Self::CompensatedAdd, _) => {
                fold!(widen_to_floats, |sum, value| compensated_add(sum, f64::from_bits(value)))
            }
            (Self::Moments, _) => {
                fold!(widen_to_floats, |state, value| add_to_moments(state, f64::from_bits(value)))
            }
            (Self::MergeMoments, _) => merge_moment_columns,
            (_, Type::I128) => self.fold_wide::<i128>(),
            (_, Type::U128) => self.fold_wide::<u128>(),
            (Self::CheckedAdd, _) => add_unsigned,
            (Self::Add(2), Type::I64) => {
                fold!(widen, |sum, value| add::<2>(sum, extend(value as i64)))
            }
            (Self::Add(2), _) => fold!(widen, |sum, value| add(sum, [value, 0])),
            (Self::Pick(Pick::First), _) => fold!(widen, |kept, value| first(kept, [1, value])),
            (Self::Pick(Pick::Last), _) => fold!(widen, |kept, value| last(kept, [1, value])),
            _ => unreachable!("the rest are lanes"),
        }
    }

    /// The loop for an operation on 128-bit integers.
    fn fold_wide<T: Primitive>(self) -> Fold {
        match self {
            Self::Add(2) => fold_wide!(T, |sum, value| add::<2>(sum, extend(value))),
            Self::Add(3) => fold_wide!(T, |sum, value| add::<3>(sum, extend(value))),
            Self::Pick(Pick::Min) => {
                fold_wide!(T, |best, value| max::<2>(best, split(rank(value, Pick::Min))))
            }
            Self::Pick(Pick::Max) => {
                fold_wide!(T, |best, value| max::<2>(best, split(rank(value, Pick::Max))))
            }
            Self::Pick(Pick::First) => fold_wide!(T, |kept, value| first(kept, with_flag(value))),
            Self::Pick(Pick::Last) => fold_wide!(T, |kept, value| last(kept, with_flag(value))),
            _ => unreachable!("no other state takes integers of 128 bits as they are"),
        }
    }

    /// How many words the state takes, and the loop that merges saved copies of it.
    pub(super) fn state(self, data_type: &Type) -> (usize, Merge) {
        let is_wide = data_type.width() > Some(8);
        match self {
            Self::CheckedAdd if data_type.is_signed() => merge!(1, checked_add::<i64>),
            Self::CheckedAdd => merge!(1, checked_add::<u64>),
            Self::Add(1) => merge!(1, add),
            Self::Add(2) => merge!(2, add),
            Self::Add(_) => merge!(3, add),
            Self::FloatAdd => merge!(1, float_add),
            Self::CompensatedAdd => merge!(2, |sum, [other, lost]| {
                sum[1] = (f64::from_bits(sum[1]) + f64::from_bits(lost)).to_bits();
                compensated_add(sum, f64::from_bits(other))
            }),
            Self::Moments | Self::MergeMoments => merge!(3, merge_moments),
            Self::Pick(Pick::Min | Pick::Max) if is_wide => merge!(2, max),
            Self::Pick(Pick::Min | Pick::Max) => merge!(1, max),
            Self::Pick(Pick::First) if is_wide => merge!(3, first),
            Self::Pick(Pick::First) => merge!(2, first),
            Self::Pick(Pick::Last) if is_wide => merge!(3, last),
            Self::Pick(Pick::Last) => merge!(2, last),
        }
    }
}

/// The low words of a number, lowest first.
#[inline(always)]
fn split<const N: usize>(number: u128) -> [u64; N] {
    std::array::from_fn(|at| number.unbounded_shr(64 * at as u32) as u64)
}

/// The number held in the first one or two of `words`, lowest first.
#[inline(always)]
pub(super) fn join(words: &[u64]) -> u128 {
    u128::from(words[0]) | words.get(1).map_or(0, |&high| u128::from(high) << 64)
}

/// An integer in `N` words, with its sign extended.
#[inline(always)]
fn extend<T: Primitive, const N: usize>(value: T) -> [u64; N] {
    let mut words = split(value.integer() as u128);
    if let Some(top) = words.get_mut(2) {
        *top = if T::IS_SIGNED { (value.integer() >> 127) as u64 } else { 0 };
    }
    words
}

#[inline(always)]
fn checked_add<T: Primitive>([sum]: &mut [u64; 1], [value]: [u64; 1]) -> bool {
    let overflowed = match T::IS_SIGNED {
        true => (*sum as i64).overflowing_add(value as i64).1,
        false => sum.overflowing_add(value).1,
    };
    *sum = sum.wrapping_add(value);
    overflowed
}

#[inline(always)]
fn add<const N: usize>(sum: &mut [u64; N], value: [u64; N]) -> bool {
    let mut carry = false;
    sum.iter_mut().zip(value).for_each(|(sum, word)| (*sum, carry) = sum.carrying_add(word, carry));
    false
}

#[inline(always)]
fn float_add([sum]: &mut [u64; 1], [value]: [u64; 1]) -> bool {
    *sum = (f64::from_bits(*sum) + f64::from_bits(value)).to_bits();
    false
}

/// Adds `value` by Knuth's two-sum, which finds the exact rounding error without a branch.
#[inline(always)]
fn compensated_add(state: &mut [u64; 2], value: f64) -> bool {
    let [sum, lost] = state.map(f64::from_bits);
    let total = sum + value;
    let added = total - sum;
    let error = (sum - (total - added)) + (value - added);
    *state = [total, lost + error].map(f64::to_bits);
    false
}

/// Welford's update, which stays accurate where the mean is far greater than the deviations.
#[inline(always)]
fn add_to_moments([count, mean, squares]: &mut [u64; 3], value: f64) -> bool {
    *count += 1;
    let deviation = value - f64::from_bits(*mean);
    let new_mean = f64::from_bits(*mean) + deviation / *count as f64;
    *squares = (f64::from_bits(*squares) + deviation * (value - new_mean)).to_bits();
    *mean = new_mean.to_bits();
    false
}

/// Merges two sets of moments by the formula of Chan, Golub and LeVeque.
#[inline(always)]
fn merge_moments(state: &mut [u64; 3], other: [u64; 3]) -> bool {
    if state[0] == 0 || other[0] == 0 {
        *state = if other[0] == 0 { *state } else { other };
        return false;
    }
    let (count, overflowed) = state[0].overflowing_add(other[0]);
    let ([_, mean, squares], [_, other_mean, other_squares]) =
        (state.map(f64::from_bits), other.map(f64::from_bits));
    let (deviation, share) = (other_mean - mean, other[0] as f64 / count as f64);
    let squares = squares + other_squares + deviation * deviation * state[0] as f64 * share;
    *state = [count, (mean + deviation * share).to_bits(), squares.to_bits()];
    overflowed
}

/// The [`Fold`] for a checked sum of unsigned integers.
fn add_unsigned(
    words: &mut [u64],
    width: usize,
    targets: Targets<'_>,
    tile: &BatchSlice<'_, '_>,
    column: usize,
) -> Result<(), Overflow> {
    let values = &mut [0; TILE_ROWS][..targets.groups.len()];
    tile.column(column).widen(values);
    // The values of NULL rows may be anything, and must not overflow the scratch row that they go
    // to.
    let selection = RowSelection { column: Some(column), filter: None };
    selection.mask(tile).for_each_left_out(|row| values[row] = 0);
    update_each(words, width, targets, values.iter().map(|&value| [value]), checked_add::<u64>)
}

/// The [`Fold`] for partial moments, which are in the column `first` and the two after it.
fn merge_moment_columns(
    words: &mut [u64],
    width: usize,
    targets: Targets<'_>,
    tile: &BatchSlice<'_, '_>,
    first: usize,
) -> Result<(), Overflow> {
    let columns = [0, 1, 2].map(|at| tile.column(first + at));
    let rows = (0..tile.rows.len()).map(|row| match columns[0].is_null(row) {
        true => [0; 3],
        false => columns.each_ref().map(|column| column.bits(row) as u64),
    });
    update_each(words, width, targets, rows, merge_moments)
}

#[inline(always)]
fn max<const N: usize>(best: &mut [u64; N], rank: [u64; N]) -> bool {
    *best = split(join(best).max(join(&rank)));
    false
}

/// The state of a first or a last that holds a 128-bit `value`: the flag word, then the value.
#[inline(always)]
fn with_flag<T: Primitive>(value: T) -> [u64; 3] {
    let [low, high] = split(value.bits());
    [1, low, high]
}

#[inline(always)]
fn first<const N: usize>(kept: &mut [u64; N], other: [u64; N]) -> bool {
    if kept[0] == 0 {
        *kept = other;
    }
    false
}

#[inline(always)]
fn last<const N: usize>(kept: &mut [u64; N], other: [u64; N]) -> bool {
    if other[0] != 0 {
        *kept = other;
    }
    false
}
