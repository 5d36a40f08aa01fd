//! Ranks, the form in which a minimum or a maximum of numbers is kept.

use crate::aggregate::columns::{
    Column, Type,
    data::{Primitive, with_number},
    query::Pick,
};

/// Whether the ranks of numbers of `width` bytes start at one, so that a state of zero means no
/// value. Only numbers narrower than a word leave room for that.
pub(super) const fn ranks_from_one(width: usize) -> bool {
    width < 8
}

/// Maps a value to an unsigned number that is greater the more `pick` prefers the value. So an
/// unsigned maximum computes both the minimum and the maximum of every type, and a new state, which
/// is zero, is never preferred to a value.
#[inline(always)]
pub(super) fn rank<T: Primitive>(value: T, pick: Pick) -> u128 {
    let (all, sign) = (u128::MAX >> (128 - 8 * T::SIZE), 1 << (8 * T::SIZE - 1));
    let order = match value.bits() {
        _ if T::IS_FLOAT && value.float().is_nan() => all,
        bits if T::IS_FLOAT && bits & sign != 0 => bits ^ all,
        bits if T::IS_FLOAT || T::IS_SIGNED => bits ^ sign,
        bits => bits,
    };
    (if pick == Pick::Min { order ^ all } else { order }) + u128::from(ranks_from_one(T::SIZE))
}

/// Fills `out` with the [`rank`] of each number, which has up to 64 bits.
pub(super) fn widen_to_ranks(column: &Column<'_>, pick: Pick, out: &mut [u64]) {
    let data_type = column.data_type();
    match data_type {
        Type::F32 => column.map(out, |value: f32| rank(value, pick) as u64),
        Type::F64 => column.map(out, |value: f64| rank(value, pick) as u64),
        // The rank of an integer is the integer, or its complement, plus a constant.
        _ => {
            let flip = if pick == Pick::Min { u64::MAX } else { 0 };
            let of_zero = with_number!(data_type, T => rank(T::default(), pick) as u64, _ => 0);
            column.widen_shifted(flip, of_zero.wrapping_sub(flip), out);
        }
    }
}

/// The inverse of [`rank`].
#[inline(always)]
pub(super) fn unrank<T: Primitive>(rank: u128, pick: Pick) -> T {
    let (all, sign) = (u128::MAX >> (128 - 8 * T::SIZE), 1 << (8 * T::SIZE - 1));
    let rank = rank.wrapping_sub(ranks_from_one(T::SIZE).into());
    match if pick == Pick::Min { rank ^ all } else { rank } {
        order if T::IS_FLOAT && order == all => T::canonical(T::with_bits(all)),
        order if T::IS_FLOAT && order & sign == 0 => T::with_bits(order ^ all),
        order if T::IS_FLOAT || T::IS_SIGNED => T::with_bits(order ^ sign),
        order => T::with_bits(order),
    }
}
