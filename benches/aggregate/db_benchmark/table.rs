//! Columns laid out as in Arrow, which hold the input and the answers, and their form on disk.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    ops::Range,
    path::Path,
};

/// One value of a column.
#[derive(Clone, Copy)]
pub enum Field<'a> {
    Null,
    Text(&'a [u8]),
    Int(i32),
    Float(f64),
}

/// A column's values. A NULL is stored as zero or as the empty string.
pub enum Values {
    Text { offsets: Vec<i32>, data: Vec<u8> },
    Int(Vec<i32>),
    Float(Vec<f64>),
}

pub struct Column {
    pub values: Values,
    /// One bit for each row, lowest first, which is clear for a NULL.
    validity: Vec<u8>,
    len: usize,
    has_nulls: bool,
}

impl Column {
    fn new(values: Values) -> Self {
        Self { values, validity: Vec::new(), len: 0, has_nulls: false }
    }

    pub fn text() -> Self {
        Self::new(Values::Text { offsets: vec![0], data: Vec::new() })
    }

    pub fn int() -> Self {
        Self::new(Values::Int(Vec::new()))
    }

    pub fn float() -> Self {
        Self::new(Values::Float(Vec::new()))
    }

    /// Makes an empty column of the same type.
    pub fn empty_like(&self) -> Self {
        match self.values {
            Values::Text { .. } => Self::text(),
            Values::Int(_) => Self::int(),
            Values::Float(_) => Self::float(),
        }
    }

    pub fn push(&mut self, field: Field<'_>) {
        match (&mut self.values, field) {
            (Values::Text { offsets, data }, Field::Text(text)) => {
                data.extend_from_slice(text);
                offsets.push(data.len().try_into().expect("under 2 GiB of text"));
            }
            (Values::Text { offsets, .. }, Field::Null) => offsets.push(offsets[self.len]),
            (Values::Int(values), Field::Int(value)) => values.push(value),
            (Values::Int(values), Field::Null) => values.push(0),
            (Values::Float(values), Field::Float(value)) => values.push(value),
            (Values::Float(values), Field::Null) => values.push(0.0),
            _ => panic!("the field is not of the column's type"),
        }
        if self.len.is_multiple_of(8) {
            self.validity.push(0);
        }
        match field {
            Field::Null => self.has_nulls = true,
            _ => self.validity[self.len / 8] |= 1 << (self.len % 8),
        }
        self.len += 1;
    }

    /// The validity bitmap. As in Arrow, a column without NULLs has none.
    pub fn validity(&self) -> Option<&[u8]> {
        self.has_nulls.then_some(&self.validity)
    }

    pub fn texts(&self, rows: Range<usize>) -> impl Iterator<Item = &[u8]> {
        let Values::Text { offsets, data } = &self.values else { panic!("not a column of text") };
        let data = data.as_slice();
        offsets[rows.start..=rows.end].windows(2).map(|at| &data[at[0] as usize..at[1] as usize])
    }

    pub fn ints(&self, rows: Range<usize>) -> impl Iterator<Item = i32> {
        let Values::Int(values) = &self.values else { panic!("not a column of integers") };
        values[rows].iter().copied()
    }

    pub fn floats(&self, rows: Range<usize>) -> impl Iterator<Item = f64> {
        let Values::Float(values) = &self.values else { panic!("not a column of floats") };
        values[rows].iter().copied()
    }

    /// Writes each buffer to a file of its own, whose extension tells what the buffer holds.
    fn dump(&self, stem: &Path) -> io::Result<()> {
        if let Some(bits) = self.validity() {
            fs::write(stem.with_extension("validity"), bits)?;
        }
        match &self.values {
            Values::Text { offsets, data } => {
                write_numbers(&stem.with_extension("offsets"), offsets, i32::to_ne_bytes)?;
                fs::write(stem.with_extension("text"), data)
            }
            Values::Int(ints) => write_numbers(&stem.with_extension("i32"), ints, i32::to_ne_bytes),
            Values::Float(floats) => {
                write_numbers(&stem.with_extension("f64"), floats, f64::to_ne_bytes)
            }
        }
    }
}

fn write_numbers<T: Copy, const N: usize>(
    path: &Path,
    numbers: &[T],
    to_bytes: impl Fn(T) -> [u8; N],
) -> io::Result<()> {
    let mut file = BufWriter::with_capacity(1 << 20, File::create(path)?);
    numbers.iter().try_for_each(|&number| file.write_all(&to_bytes(number)))?;
    file.flush()
}

/// Named columns of equal length.
pub struct Table {
    names: Vec<String>,
    pub columns: Vec<Column>,
}

impl Table {
    pub fn new(columns: impl IntoIterator<Item = (String, Column)>) -> Self {
        let (names, columns) = columns.into_iter().unzip();
        Self { names, columns }
    }

    pub fn rows(&self) -> usize {
        self.columns[0].len
    }

    pub fn column(&self, name: &str) -> &Column {
        &self.columns[self.names.iter().position(|own| own == name).expect("the column exists")]
    }

    pub fn push(&mut self, row: &[Field<'_>]) {
        assert_eq!(row.len(), self.columns.len());
        self.columns.iter_mut().zip(row).for_each(|(column, &field)| column.push(field));
    }

    /// Writes the columns into `dir`, where `scripts/aggregation/dump.py` reads them.
    pub fn dump(&self, dir: &Path) -> io::Result<()> {
        fs::create_dir_all(dir)?;
        self.names.iter().zip(&self.columns).try_for_each(|(name, c)| c.dump(&dir.join(name)))
    }
}
