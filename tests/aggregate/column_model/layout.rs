//! Values put into a layout that is drawn at random, with junk wherever the layout allows it.

use memctx::aggregate::columns::{Bitmap, Column, Type, Values};

use super::{
    Choices,
    hasher::Map,
    value::{INTEGERS, Value, integer_kind},
};

/// The buffers behind one column.
pub struct Layout {
    pub shape: Shape,
    pub validity: Option<Bits>,
    /// How many rows at the start are cut off with `Column::slice`.
    pub skipped: usize,
}

pub enum Shape {
    Numbers(Values),
    Bools(Bits, usize),
    Bytes(Offsets, Vec<u8>),
    Views(Vec<[u8; 16]>, Vec<Vec<u8>>),
    Strs(Vec<String>),
    Dictionary(Values, Box<Layout>),
    Lists(Offsets, Box<Layout>),
    Opaque(Vec<Value>),
}

pub enum Offsets {
    Narrow(Vec<i32>),
    Wide(Vec<i64>),
}

impl Offsets {
    pub fn draw(random: &mut Choices<'_>, offsets: Vec<i64>) -> Self {
        match random.one_in(2) {
            true => Self::Narrow(offsets.iter().map(|&offset| offset as i32).collect()),
            false => Self::Wide(offsets),
        }
    }
}

pub struct Bits {
    bytes: Vec<u8>,
    offset: usize,
}

impl Bits {
    pub fn draw(random: &mut Choices<'_>, bits: &[bool]) -> Self {
        let offset = random.pick(&[0, 0, 1, 7, 8, 67]);
        let mut bytes = vec![random.word() as u8; (offset + bits.len()).div_ceil(8)];
        for (at, &bit) in (offset..).zip(bits) {
            bytes[at / 8] = bytes[at / 8] & !(1 << (at % 8)) | u8::from(bit) << (at % 8);
        }
        Self { bytes, offset }
    }

    /// Bits that are all set, and are one too few for `rows`.
    pub fn too_few(rows: usize) -> Self {
        Self { bytes: vec![0xff; rows.div_ceil(8)], offset: 8 * rows.div_ceil(8) + 1 - rows }
    }

    fn bitmap(&self) -> Bitmap<'_> {
        Bitmap::new(&self.bytes, self.offset)
    }
}

impl From<Shape> for Layout {
    fn from(shape: Shape) -> Self {
        Self { shape, validity: None, skipped: 0 }
    }
}

/// Defines the functions that have a case for each type of number.
macro_rules! number_functions {
    ($($variant:ident $native:ty, $convert:ident;)*) => {
        pub fn numbers(data_type: &Type, values: &[&Value]) -> Values {
            match data_type {
                $(Type::$variant => {
                    Values::$variant(values.iter().map(|value| value.$convert() as $native).collect())
                })*
                _ => panic!("{data_type:?} is not a number"),
            }
        }

        /// A column of the numbers, or one that has them as the codes of `dictionary`.
        fn number_column<'a>(numbers: &'a Values, dictionary: Option<&'a Column<'a>>) -> Column<'a> {
            match (numbers, dictionary) {
                $(
                    (Values::$variant(numbers), None) => Column::new(numbers),
                    (Values::$variant(codes), Some(values)) => Column::dictionary(codes, values),
                )*
                _ => panic!("{numbers:?} are not numbers"),
            }
        }
    };
}

number_functions! {
    I8 i8, as_bits; I16 i16, as_bits; I32 i32, as_bits; I64 i64, as_bits; I128 i128, as_bits;
    U8 u8, as_bits; U16 u16, as_bits; U32 u32, as_bits; U64 u64, as_bits; U128 u128, as_bits;
    F32 f32, as_f64; F64 f64, as_f64;
}

impl Layout {
    pub fn draw(random: &mut Choices<'_>, data_type: &Type, values: &[Value]) -> Self {
        let (junk, skipped) = (Value::junk(data_type), random.pick(&[0, 0, 0, 1, 9]));
        let values: Vec<_> = std::iter::repeat_n(&junk, skipped).chain(values).collect();
        let mut present: Vec<_> = values.iter().map(|value| !value.is_null()).collect();
        let filled: Vec<_> =
            values.iter().map(|&value| if value.is_null() { &junk } else { value }).collect();
        let shape = match data_type {
            Type::Opaque => Shape::Opaque(filled.into_iter().cloned().collect()),
            _ if random.one_in(4) => dictionary(random, data_type, &values, &mut present),
            Type::Bool => {
                let bits: Vec<_> =
                    filled.iter().map(|&value| *value == Value::Bool(true)).collect();
                Shape::Bools(Bits::draw(random, &bits), bits.len())
            }
            Type::Bytes => strings(random, &filled, &present),
            Type::List(item_type) => lists(random, item_type, &filled),
            _ => Shape::Numbers(numbers(data_type, &filled)),
        };
        let has_bitmap = present.contains(&false) || random.one_in(4);
        Self { shape, validity: has_bitmap.then(|| Bits::draw(random, &present)), skipped }
    }

    /// Calls `visit` with the column. It cannot be returned, as it may borrow from temporaries.
    fn lend(&self, visit: &mut dyn FnMut(Column<'_>)) {
        let mut give = |column: Column<'_>| {
            let column = column.with_validity(self.validity.as_ref().map(Bits::bitmap));
            visit(if self.skipped > 0 { column.slice(self.skipped..column.len()) } else { column });
        };
        match &self.shape {
            Shape::Numbers(numbers) => give(number_column(numbers, None)),
            Shape::Bools(bits, len) => give(Column::bools(bits.bitmap(), *len)),
            Shape::Bytes(Offsets::Narrow(offsets), data) => give(Column::bytes(offsets, data)),
            Shape::Bytes(Offsets::Wide(offsets), data) => give(Column::large_bytes(offsets, data)),
            Shape::Views(views, buffers) => {
                give(Column::views(views, &Vec::from_iter(buffers.iter().map(Vec::as_slice))));
            }
            Shape::Strs(strings) => {
                give(Column::strs(&Vec::from_iter(strings.iter().map(String::as_str))));
            }
            Shape::Dictionary(codes, values) => {
                values.lend(&mut |values| give(number_column(codes, Some(&values))));
            }
            Shape::Lists(offsets, items) => items.lend(&mut |items| match offsets {
                Offsets::Narrow(offsets) => give(Column::lists(offsets, &items)),
                Offsets::Wide(offsets) => give(Column::large_lists(offsets, &items)),
            }),
            Shape::Opaque(values) => give(Column::opaque(values, values.len())),
        }
    }
}

/// Calls `visit` with a column for each of `layouts`, and returns its result.
pub fn with_columns<R>(layouts: &[Layout], mut visit: impl FnMut(&[Column<'_>]) -> R) -> R {
    fn lend(rest: &[Layout], done: &[Column<'_>], visit: &mut dyn FnMut(&[Column<'_>])) {
        let Some((next, rest)) = rest.split_first() else { return visit(done) };
        next.lend(&mut |column| lend(rest, &[done, &[column]].concat(), visit));
    }
    let mut result = None;
    lend(layouts, &[], &mut |columns| result = Some(visit(columns)));
    result.expect("the columns were lent")
}

/// A dictionary may repeat a value or have one that no row uses. A NULL may be among its values,
/// in which case the row is marked as `present`.
fn dictionary(
    random: &mut Choices<'_>,
    data_type: &Type,
    values: &[&Value],
    present: &mut [bool],
) -> Shape {
    let mut entries = vec![Value::junk(data_type); random.below(3)];
    let (mut known, mut codes, null_entries) = (Map::default(), Vec::new(), random.below(3));
    for (&value, present) in values.iter().zip(present) {
        *present |= random.below(2) < null_entries;
        if random.one_in(64) {
            known.remove(value);
        }
        codes.push(Value::UInt(match *present {
            true => *known.entry(value).or_insert_with(|| {
                entries.push(value.clone());
                entries.len() as u128 - 1
            }),
            false => random.pick(&[0, 100, u128::MAX]),
        }));
    }
    let fits = |code_type: &&Type| {
        integer_kind(code_type).is_some_and(|(width, _)| (entries.len() as u128) < 1 << (width - 1))
    };
    let code_type = random.pick(&Vec::from_iter(INTEGERS.iter().filter(fits)));
    let codes = numbers(code_type, &Vec::from_iter(&codes));
    Shape::Dictionary(codes, Box::new(Layout::draw(random, data_type, &entries)))
}

fn strings(random: &mut Choices<'_>, values: &[&Value], present: &[bool]) -> Shape {
    let strings = values.iter().map(|value| value.as_bytes());
    if random.one_in(4)
        && let Ok(strs) = strings.clone().map(|bytes| String::from_utf8(bytes.to_vec())).collect()
    {
        return Shape::Strs(strs);
    }
    if random.one_in(3) {
        let mut buffers = vec![vec![b'?'; random.below(3)]; 1 + random.below(3)];
        let views = strings.zip(present).map(|(string, &present)| {
            let (buffer, mut view) = (random.below(buffers.len()), [0; 16]);
            if !present {
                return [random.word() as u8; 16];
            } else if string.len() <= 12 {
                view[0] = string.len() as u8;
                view[4..][..string.len()].copy_from_slice(string);
            } else {
                view = long_view(string.len(), buffer, buffers[buffer].len());
                view[4..8].copy_from_slice(&string[..4]);
                buffers[buffer].extend_from_slice(string);
            }
            view
        });
        return Shape::Views(views.collect(), buffers);
    }
    let mut data = vec![b'?'; random.pick(&[0, 5])];
    let mut offsets = vec![data.len() as i64];
    for string in strings {
        data.extend_from_slice(string);
        offsets.push(data.len() as i64);
    }
    data.resize(data.len() + random.pick(&[0, 0, 3, 40]), b'?');
    Shape::Bytes(Offsets::draw(random, offsets), data)
}

/// The view of a string that lies in a buffer, without its prefix.
pub fn long_view(len: usize, buffer: usize, offset: usize) -> [u8; 16] {
    (len as u128 | (buffer as u128) << 64 | (offset as u128) << 96).to_le_bytes()
}

fn lists(random: &mut Choices<'_>, item_type: &Type, values: &[&Value]) -> Shape {
    let mut items = vec![Value::junk(item_type); random.below(3)];
    let mut offsets = vec![items.len() as i64];
    for value in values {
        let Value::List(more) = value else { panic!("{value:?} is not a list") };
        items.extend_from_slice(more);
        offsets.push(items.len() as i64);
    }
    Shape::Lists(Offsets::draw(random, offsets), Box::new(Layout::draw(random, item_type, &items)))
}
