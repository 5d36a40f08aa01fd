//! Validation of the caller's columns, so that no later read can go out of bounds.

use super::{
    Column, Data,
    column::{Offsets, view},
};
use crate::{
    aggregate::columns::{Invalid, Type},
    hint::with_wide_instructions,
};

/// Checks the number, types and lengths of `columns`, and returns how many rows they have.
pub fn check_shape(columns: &[Column<'_>], types: &[Type]) -> Result<usize, Invalid> {
    if columns.len() != types.len() {
        return Err(Invalid::ColumnCount { expected: types.len(), found: columns.len() });
    }
    let rows = columns.first().map_or(0, Column::len);
    for (column, (values, expected)) in columns.iter().zip(types).enumerate() {
        let found = values.data_type();
        if found != *expected {
            return Err(Invalid::Type { column, expected: expected.clone(), found });
        }
        if values.len() != rows {
            return Err(Invalid::Length { column, expected: rows, found: values.len() });
        }
    }
    Ok(rows)
}

/// Checks the bitmaps, offsets, views and codes of `values`. `column` is the number to report in an
/// error. The time taken depends on the number of rows, and not on the size of a dictionary or of
/// other data that the column shares.
pub fn check_rows(values: &Column<'_>, column: usize) -> Result<(), Invalid> {
    let rows = values.len();
    if matches!(values.validity, Some(bits) if bits.len() < rows)
        || matches!(values.data, Data::Bools(bits) if bits.len() < rows)
    {
        return Err(Invalid::Bitmap { column });
    }
    let mut present = (0..rows).filter(|&row| values.validity.is_none_or(|bits| bits.get(row)));
    let offsets_result = |hold: bool| if hold { Ok(()) } else { Err(Invalid::Offsets { column }) };
    match values.data {
        _ if rows == 0 => Ok(()),
        Data::Bytes(offsets, data) => offsets_result(are_ordered(offsets, data.len())),
        Data::Views(views, buffers) => {
            offsets_result(present.all(|row| view(views, buffers, row).is_some()))
        }
        Data::Lists(offsets, items) => {
            let items = items.column();
            offsets_result(are_ordered(offsets, items.len()))?;
            check_rows(&items.slice(offsets.range(0).start..offsets.range(rows - 1).end), column)
        }
        Data::Dictionary(codes, dictionary) => {
            // A dictionary with no more values than the column has rows is checked once, whole.
            // Otherwise, or if that check fails, only the values that are used are checked.
            let all_are_valid = dictionary.len() <= rows && check_rows(dictionary, column).is_ok();
            present.map(|row| codes.code(row)).try_for_each(|code| match code < dictionary.len() {
                true if all_are_valid => Ok(()),
                true => check_rows(&dictionary.slice(code..code + 1), column),
                false => Err(Invalid::Codes { column }),
            })
        }
        Data::Numbers(_) | Data::Bools(_) | Data::Strs(_) | Data::Opaque(..) => Ok(()),
    }
}

/// Whether `offsets`, which must not be empty, never decrease and stay within `0..=end`.
fn are_ordered(offsets: Offsets<'_>, end: usize) -> bool {
    fn check<T: Copy + Ord + TryInto<usize>>(offsets: &[T], end: usize) -> bool {
        // With no early exit, the loop is compiled to vector instructions.
        let falls = with_wide_instructions(
            #[inline(always)]
            || offsets.iter().zip(&offsets[1..]).fold(0, |falls, (a, b)| falls | u32::from(a > b)),
        );
        let within = |offset: T| offset.try_into().is_ok_and(|offset| offset <= end);
        falls == 0 && within(offsets[0]) && within(offsets[offsets.len() - 1])
    }
    match offsets {
        Offsets::Narrow(offsets) => check(offsets, end),
        Offsets::Wide(offsets) => check(offsets, end),
    }
}
