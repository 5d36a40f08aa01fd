//! Batches with one fault each, which an operator must refuse without taking any of their rows.
//!
//! Bytes that are not UTF-8 are no fault, since strings are only bytes. The valid batches have
//! them.

use memctx::aggregate::{
    Error,
    columns::{Column, Invalid, Type},
};

use super::{
    Choices,
    layout::{Bits, Layout, Offsets, Shape, long_view, numbers, with_columns},
    value::Value,
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    ColumnCount,
    Length,
    Type,
    Bitmap,
    Offsets,
    Codes,
}

/// Gives `push` a malformed batch for columns of `types`, and asserts that its error names the
/// fault.
pub fn expect_refusal(
    random: &mut Choices<'_>,
    types: &[Type],
    push: &mut dyn FnMut(&[Column<'_>]) -> Option<Error>,
) {
    // The longest batch is more than the operator works on at a time.
    let rows = if random.one_in(64) { 1100 } else { 1 + random.below(20) };
    let mut layouts: Vec<_> = types.iter().map(|found| valid(random, found, rows)).collect();
    let at = random.below(types.len());
    let fault;
    match random.below(8) {
        0 => {
            let extra = valid(random, &types[at], rows);
            layouts.push(extra);
            layouts.truncate(random.pick(&[0, types.len() - 1, types.len() + 1]));
            fault = Fault::ColumnCount;
        }
        1 if at > 0 => {
            let rows = random.pick(&[0, rows - 1, rows + 1]);
            (layouts[at], fault) = (valid(random, &types[at], rows), Fault::Length);
        }
        2 => {
            let list = Type::List(Box::new(types[at].clone()));
            let other = random.pick(&[Type::Bool, Type::U8, Type::I64, Type::F64, Type::Bytes]);
            let other = if other == types[at] { list } else { other };
            (layouts[at], fault) = (valid(random, &other, rows), Fault::Type);
        }
        _ => (layouts[at], fault) = broken(random, &types[at], rows),
    }

    let error = with_columns(&layouts, push);
    let found = match error {
        Some(Error::Invalid(Invalid::ColumnCount { .. })) => (Fault::ColumnCount, at),
        Some(Error::Invalid(Invalid::Length { column, .. })) => (Fault::Length, column),
        Some(Error::Invalid(Invalid::Type { column, .. })) => (Fault::Type, column),
        Some(Error::Invalid(Invalid::Bitmap { column, .. })) => (Fault::Bitmap, column),
        Some(Error::Invalid(Invalid::Offsets { column, .. })) => (Fault::Offsets, column),
        Some(Error::Invalid(Invalid::Codes { column, .. })) => (Fault::Codes, column),
        _ => panic!("the fault {fault:?} in column {at} gave {error:?}"),
    };
    assert_eq!(found, (fault, at));
}

fn valid(random: &mut Choices<'_>, data_type: &Type, rows: usize) -> Layout {
    Layout::draw(random, data_type, &vec![Value::junk(data_type); rows])
}

/// A column of the right type and length, with a fault in its buffers or in a column within it.
fn broken(random: &mut Choices<'_>, data_type: &Type, rows: usize) -> (Layout, Fault) {
    let (mut counting, row) = (Vec::from_iter(0..=rows as i64), random.below(rows));
    let mut spoil_offsets = |random: &mut Choices<'_>| {
        match random.below(3) {
            0 => counting[row] = -1,
            1 => counting[row] += 2,
            _ => counting[rows] = random.pick(&[rows as i64 + 1, i32::MAX.into()]),
        }
        Offsets::draw(random, counting.clone())
    };
    let (shape, fault) = match (random.below(6), data_type) {
        (0 | 1, Type::Bytes) => {
            (Shape::Bytes(spoil_offsets(random), vec![0; rows]), Fault::Offsets)
        }
        (2, Type::Bytes) => {
            let mut views = vec![long_view(13, 0, 0); rows];
            let (len, buffer, offset) = random.pick(&[
                (14, 0, 0),
                (13, 1, 0),
                (13, 0, 1),
                (!0u32 as usize, 0, !0u32 as usize),
            ]);
            views[row] = long_view(len, buffer, offset);
            (Shape::Views(views, vec![vec![0; 13]]), Fault::Offsets)
        }
        (0, Type::List(item_type)) => {
            let items = Box::new(valid(random, item_type, rows));
            (Shape::Lists(spoil_offsets(random), items), Fault::Offsets)
        }
        (1, Type::List(item_type)) => {
            let (items, fault) = broken(random, item_type, rows);
            (Shape::Lists(Offsets::draw(random, counting), Box::new(items)), fault)
        }
        (0, Type::Bool) => (Shape::Bools(Bits::too_few(rows), rows), Fault::Bitmap),
        (3, _) => {
            let (values, fault) = broken(random, data_type, rows);
            (dictionary(&Type::U16, &counting[..rows], values), fault)
        }
        (4, _) => {
            counting[row] = random.pick(&[-1, rows as i64, i16::MAX.into()]);
            let code_type = random.pick(&[Type::I16, Type::U32, Type::I64, Type::U128, Type::F32]);
            (
                dictionary(&code_type, &counting[..rows], valid(random, data_type, rows)),
                Fault::Codes,
            )
        }
        _ => {
            let mut layout = valid(random, data_type, rows);
            layout.validity = Some(Bits::too_few(layout.skipped + rows));
            return (layout, Fault::Bitmap);
        }
    };
    (shape.into(), fault)
}

fn dictionary(code_type: &Type, codes: &[i64], values: Layout) -> Shape {
    let codes: Vec<_> = codes.iter().map(|&code| Value::Int(code.into())).collect();
    Shape::Dictionary(numbers(code_type, &Vec::from_iter(&codes)), Box::new(values))
}
