//! The sum of decimals, as a custom aggregate function.
//!
//! The built-in sum of `i128`s would do if a column had a fixed number of places, as SQL's
//! `DECIMAL` has. In a CSV file each value has its own, and the most is not known until the last
//! row is read.

use std::ops::Range;

use memctx::aggregate::{
    Error,
    columns::{Accumulator, Array, Custom, Rows, Scalar, Type},
};

use super::{decimal::Decimal, strings::Strings};

/// The function. Its input, its partial states and its results are all columns of [`Total`]s.
pub struct DecimalSum;

/// The sum of any number of values. One value by itself is a total too.
#[derive(Clone, Copy)]
pub enum Total {
    Empty,
    Sum(Decimal),
    Overflowed,
}

impl Total {
    /// Appends the total to a column. An empty total is NULL, and an overflow is an empty string.
    #[inline]
    pub fn write(self, column: &mut Strings) {
        match self {
            Self::Empty => column.push(None),
            Self::Sum(sum) => column.push(Some(sum.pack(&mut Default::default()))),
            Self::Overflowed => column.push(Some(&[])),
        }
    }

    #[inline]
    pub fn read(value: Scalar<'_>) -> Self {
        match value {
            Scalar::Bytes(bytes) => Decimal::unpack(bytes).map_or(Self::Overflowed, Self::Sum),
            _ => Self::Empty,
        }
    }

    #[inline]
    fn plus(self, other: Self) -> Self {
        match (self, other) {
            (Self::Empty, only) | (only, Self::Empty) => only,
            (Self::Sum(a), Self::Sum(b)) => a.checked_add(b).map_or(Self::Overflowed, Self::Sum),
            _ => Self::Overflowed,
        }
    }
}

impl Custom for DecimalSum {
    fn state_types(&self) -> Vec<Type> {
        vec![Type::Bytes]
    }

    fn start(&self) -> Result<Box<dyn Accumulator>, Error> {
        Ok(Box::new(Totals(Vec::new())))
    }
}

/// A [`Total`] with no padding, since each group holds one and more groups then fit in the limit.
#[derive(Clone, Copy)]
#[repr(Rust, packed)]
struct Stored {
    units: i128,
    scale: i16,
}

impl Stored {
    /// Scales that no number has.
    const EMPTY: i16 = i16::MIN;
    const OVERFLOWED: i16 = i16::MAX;

    fn new(total: Total) -> Self {
        let (units, scale) = match total {
            Total::Empty => (0, Self::EMPTY),
            Total::Sum(sum) => sum.to_parts(),
            Total::Overflowed => (0, Self::OVERFLOWED),
        };
        Self { units, scale }
    }

    fn total(self) -> Total {
        match self.scale {
            Self::EMPTY => Total::Empty,
            Self::OVERFLOWED => Total::Overflowed,
            scale => Total::Sum(Decimal::from_parts(self.units, scale)),
        }
    }
}

/// The total of each group.
struct Totals(Vec<Stored>);

impl Accumulator for Totals {
    fn grow(&mut self, groups: usize) -> Result<(), Error> {
        self.0.resize(groups, Stored::new(Total::Empty));
        Ok(())
    }

    fn update(&mut self, rows: &Rows<'_>) -> Result<(), Error> {
        let column = &rows.columns()[0];
        for (row, group) in rows.iter() {
            self.0[group] = Stored::new(self.0[group].total().plus(Total::read(column.get(row))));
        }
        Ok(())
    }

    fn merge(&mut self, states: &Rows<'_>) -> Result<(), Error> {
        self.update(states)
    }

    fn states(&mut self, groups: Range<usize>) -> Result<Vec<Array>, Error> {
        Ok(vec![self.output(groups)?])
    }

    fn output(&mut self, groups: Range<usize>) -> Result<Array, Error> {
        let mut column = Strings::new();
        self.0[groups].iter().for_each(|stored| stored.total().write(&mut column));
        Ok(column.into_array())
    }

    fn size(&self) -> usize {
        self.0.capacity() * size_of::<Stored>()
    }
}
