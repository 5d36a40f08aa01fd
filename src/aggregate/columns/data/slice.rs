//! A range of the rows of a batch, and which of those rows an aggregate reads.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Column, RowMask};

/// How many columns a short list of them holds without allocating. A larger number spares wide
/// queries an allocation for each slice, and takes more stack. The exact value is arbitrary.
pub const INLINE_COLUMNS: usize = 4;

/// A range of up to [`BATCH`](crate::aggregate::policy::BATCH) rows of the caller's batch.
/// `columns` are the batch's whole columns. A tile is passed around in this form too.
#[derive(Clone)]
pub struct BatchSlice<'c, 'a> {
    pub columns: &'c [Column<'a>],
    pub rows: Range<usize>,
}

impl<'a> BatchSlice<'_, 'a> {
    /// The column with this number, cut to the slice's rows.
    #[inline]
    pub fn column(&self, column: usize) -> Column<'a> {
        self.columns[column].slice(self.rows.clone())
    }

    /// The columns with these numbers, cut to the slice's rows.
    #[inline]
    pub fn select(&self, columns: &[usize]) -> SmallVec<[Column<'a>; INLINE_COLUMNS]> {
        columns.iter().map(|&column| self.column(column)).collect()
    }
}

/// The rows that an aggregate takes: those in which `column` is not NULL and `filter` is true.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RowSelection {
    pub column: Option<usize>,
    pub filter: Option<usize>,
}

impl RowSelection {
    /// The rows of `slice` that the selection leaves out, numbered from the start of the slice.
    #[inline]
    pub fn mask(self, slice: &BatchSlice<'_, '_>) -> RowMask {
        let mut mask = RowMask::NONE;
        if let Some(column) = self.column {
            slice.columns[column].mask_nulls_of(slice.rows.clone(), &mut mask);
        }
        if let Some(filter) = self.filter {
            slice.column(filter).mask_unless_true(&mut mask);
        }
        mask
    }
}
