//! Readers, which turn the rows of words of some groups into an array of results or partial states.

use super::{
    kernels::{Overflow, join},
    ranks::{ranks_from_one, unrank},
};
use crate::aggregate::{
    Fixed,
    columns::{
        Array, Type,
        data::{Primitive, with_number},
        query::Pick,
    },
};

/// Makes an array with a value for each row of words. Its arguments are the rows, which must have
/// the full width, and that width.
pub type Reader = Box<dyn Fn(&[u64], usize) -> Result<Array, Overflow> + Send + Sync>;

/// Makes a reader that calls `read` with each group's row. `read` returns `None` for NULL.
fn checked<T: Primitive>(
    read: impl Fn(&[u64]) -> Result<Option<T>, Overflow> + Send + Sync + 'static,
) -> Reader {
    Box::new(move |words, width| {
        let mut result = Ok(());
        let values = words.chunks_exact(width).map(|row| {
            read(row).unwrap_or_else(|overflow| {
                result = Err(overflow);
                None
            })
        });
        let array = Array::of_numbers(values);
        result.map(|()| array)
    })
}

/// As [`checked`], for a `read` that cannot overflow.
fn reader<T: Primitive>(read: impl Fn(&[u64]) -> Option<T> + Send + Sync + 'static) -> Reader {
    checked(move |row| Ok(read(row)))
}

/// Where a row of words keeps a count: the word at `count`, minus a count of left-out rows if any.
#[derive(Clone, Copy)]
pub struct Counter {
    pub count: usize,
    /// The index of the count of left-out rows, numbered backwards from the row's last word.
    pub left_out: Option<usize>,
}

impl Counter {
    /// A count that is just the word at `count`.
    pub fn at(count: usize) -> Self {
        Self { count, left_out: None }
    }

    #[inline(always)]
    fn get(self, row: &[u64]) -> u64 {
        row[self.count] - self.left_out.map_or(0, |left_out| row[row.len() - 1 - left_out])
    }

    #[inline(always)]
    fn any(self, row: &[u64]) -> bool {
        self.get(row) > 0
    }
}

pub fn count(counter: Counter) -> Reader {
    reader(move |row| Some(counter.get(row)))
}

/// Where a row of words keeps a sum of integers, which takes one to three words, lowest first.
#[derive(Clone, Copy)]
pub struct IntegerSum {
    pub at: usize,
    pub words: usize,
    pub is_signed: bool,
    /// Counts the values in the sum. A sum of no values is NULL.
    pub rows: Counter,
}

impl IntegerSum {
    /// The low 128 bits of the sum, and the signed bits above them.
    #[inline(always)]
    fn get(self, row: &[u64]) -> (u128, i64) {
        let words = &row[self.at..self.at + self.words];
        let low = match words {
            &[word] if self.is_signed => word as i64 as u128,
            _ => join(words),
        };
        let sign = if self.is_signed { (low as i128 >> 127) as i64 } else { 0 };
        (low, words.get(2).map_or(sign, |&high| high as i64))
    }

    fn float(self, row: &[u64]) -> f64 {
        match self.get(row) {
            (low, -1) if (low as i128) < 0 => low as i128 as f64,
            (low, high) => high as f64 * 2f64.powi(128) + low as f64,
        }
    }

    /// Reads the sum as `data_type`, an integer type of 64 or 128 bits. A sum that does not fit is
    /// an overflow unless it `wraps`.
    pub fn reader(self, data_type: &Type, wraps: bool) -> Reader {
        match data_type {
            Type::I64 => self.narrowed::<i64>(wraps),
            Type::U64 => self.narrowed::<u64>(wraps),
            Type::I128 => self.narrowed::<i128>(wraps),
            _ => self.narrowed::<u128>(wraps),
        }
    }

    fn narrowed<T: Primitive>(self, wraps: bool) -> Reader {
        checked(move |row| {
            let (low, high) = self.get(row);
            let sum = T::with_bits(low);
            let sign = if T::IS_SIGNED { (sum.integer() >> 127) as i64 } else { 0 };
            let fits = sum.integer() as u128 == low && high == sign;
            if fits || wraps { Ok(self.rows.any(row).then_some(sum)) } else { Err(Overflow) }
        })
    }

    /// Reads the bits above the low 128, which are the second column of a partial sum.
    pub fn high(self) -> Reader {
        reader(move |row| self.rows.any(row).then(|| self.get(row).1))
    }

    pub fn mean(self, count: Counter) -> Reader {
        reader(move |row| count.any(row).then(|| self.float(row) / count.get(row) as f64))
    }
}

/// Reads the float at `at`, or NULL if `rows` is given and counts no rows.
pub fn float(at: usize, rows: Option<Counter>) -> Reader {
    reader(move |row| rows.is_none_or(|rows| rows.any(row)).then(|| f64::from_bits(row[at])))
}

pub fn float_mean(at: usize, count: Counter) -> Reader {
    reader(move |row| count.any(row).then(|| f64::from_bits(row[at]) / count.get(row) as f64))
}

/// Reads a compensated sum. With `add_sum` this gives the result, which is the sum plus its
/// rounding error. Otherwise it gives the error alone, as the second column of a partial state.
pub fn compensated(at: usize, rows: Counter, add_sum: bool) -> Reader {
    reader(move |row| {
        let [sum, lost] = [row[at], row[at + 1]].map(f64::from_bits);
        // The error of an infinite sum is NaN, which must not turn the result into NaN.
        let lost = if lost.is_finite() { lost } else { 0.0 };
        rows.any(row).then_some(if add_sum { sum + lost } else { lost })
    })
}

/// Reads a variance from the moments at `at`. Its divisor is the count minus `lost`, and it is NULL
/// unless that is positive.
pub fn variance(at: usize, lost: u64) -> Reader {
    reader(move |row| {
        (row[at] > lost).then(|| f64::from_bits(row[at + 2]) / (row[at] - lost) as f64)
    })
}

/// Whether `pick` needs a counter to tell that a group has no value. That is so for a minimum or a
/// maximum of 64 bits or more, where zero is both the empty state and a valid rank.
pub fn needs_counter(pick: Pick, data_type: &Type) -> bool {
    matches!(pick, Pick::Min | Pick::Max) && !data_type.width().is_some_and(ranks_from_one)
}

/// Reads a minimum, maximum, first or last number. `rows` is given if it [`needs_counter`].
pub fn picked(at: usize, pick: Pick, data_type: &Type, rows: Option<Counter>) -> Reader {
    let read = with_number!(data_type, T => reader(move |row| {
        let words = T::SIZE.div_ceil(8);
        let any = rows.map_or(row[at] != 0, |rows| rows.any(row));
        any.then(|| match pick {
            Pick::Min | Pick::Max => unrank::<T>(join(&row[at..][..words]), pick),
            Pick::First | Pick::Last => T::with_bits(join(&row[at + 1..][..words])),
        })
    }), _ => unreachable!("words hold numbers"));
    let is_bool = *data_type == Type::Bool;
    Box::new(move |words, width| Ok(read(words, width)?.pack_bools_if(is_bool)))
}
