//! Conversion of a column of numbers, of any type and layout, to one 64-bit word for each row.
//!
//! These loops are short and are compiled to vector instructions. The longer loops that hash keys
//! and update states then need only a version for words, instead of one for each type.

use super::{Column, Primitive, with_number};
use crate::{
    aggregate::{Fixed, columns::Type},
    hint::with_wide_instructions,
};

/// Each method fills `out`, which has a word for each row. The word of a NULL row is arbitrary.
impl Column<'_> {
    /// Gives integers of up to 64 bits with their signs extended, or the bit patterns of floats.
    pub(in super::super) fn widen(&self, out: &mut [u64]) {
        self.widen_shifted(0, 0, out);
    }

    /// As [`widen`](Self::widen), with the bits of `flip` inverted and then `shift` added.
    pub(in super::super) fn widen_shifted(&self, flip: u64, shift: u64, out: &mut [u64]) {
        with_number!(self.data_type(), T => self.map(out, move |value: T| {
            let word = if T::IS_FLOAT { value.bits() as u64 } else { value.integer() as u64 };
            (word ^ flip).wrapping_add(shift)
        }), _ => unreachable!("the column has numbers"));
    }

    /// As [`widen`](Self::widen), but floats that SQL takes as equal get the same bits.
    pub(in super::super) fn widen_keys(&self, out: &mut [u64]) {
        match self.data_type() {
            Type::F32 => self.map(out, |value| f32::canonical(value).to_bits().into()),
            Type::F64 => self.map(out, |value| f64::canonical(value).to_bits()),
            _ => self.widen(out),
        }
    }

    /// Gives the bit pattern of the `f64` that is nearest to each number.
    pub(in super::super) fn widen_to_floats(&self, out: &mut [u64]) {
        with_number!(self.data_type(), T => self.map(out, |value: T| value.float().to_bits()),
            _ => unreachable!("the column has numbers"));
    }

    /// Gives `word(value)` for each value. `T` must be the column's number type.
    #[inline(always)]
    pub(in super::super) fn map<T: Primitive>(&self, out: &mut [u64], word: impl Fn(T) -> u64) {
        debug_assert_eq!(out.len(), self.len());
        let Some(values) = self.plain::<T>() else {
            for (row, out) in out.iter_mut().enumerate() {
                *out = word(T::with_bits(self.bits(row)));
            }
            return;
        };
        with_wide_instructions(
            #[inline(always)]
            || {
                for (out, &value) in out.iter_mut().zip(values) {
                    *out = word(value);
                }
            },
        );
    }
}
