//! A column of strings that is built one row at a time, in Arrow's layout.

use memctx::aggregate::columns::{Array, Bitmap, Column, Values};

pub struct Strings {
    /// Where each string starts in `data`, and then where the last one ends.
    offsets: Vec<i64>,
    data: Vec<u8>,
    /// A bit for each row, which is clear for a NULL.
    validity: Vec<u8>,
}

impl Strings {
    pub fn new() -> Self {
        Self { offsets: vec![0], data: Vec::new(), validity: Vec::new() }
    }

    #[inline(always)]
    pub fn push(&mut self, string: Option<&[u8]>) {
        let row = self.len();
        if row.is_multiple_of(8) {
            self.validity.push(u8::MAX);
        }
        match string {
            Some(string) => self.data.extend_from_slice(string),
            None => self.validity[row / 8] &= !(1 << (row % 8)),
        }
        self.offsets.push(self.data.len() as i64);
    }

    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    /// The total length of the strings.
    pub fn bytes(&self) -> usize {
        self.data.len()
    }

    pub fn clear(&mut self) {
        self.offsets.truncate(1);
        self.data.clear();
        self.validity.clear();
    }

    pub fn as_column(&self) -> Column<'_> {
        Column::large_bytes(&self.offsets, &self.data).with_validity(Bitmap::new(&self.validity, 0))
    }

    pub fn into_array(self) -> Array {
        Array::new(Values::Bytes { offsets: self.offsets, data: self.data }, Some(self.validity))
    }
}
