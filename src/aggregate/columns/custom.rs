//! The traits of a user's own aggregate functions.

use std::{fmt, ops::Range};

use super::{Array, Column, Type, data::RowMask};
use crate::aggregate::Error;

/// An aggregate function of your own, for [`Function::custom`](super::Function::custom).
///
/// ```
/// use std::ops::Range;
///
/// use memctx::aggregate::Error;
/// use memctx::aggregate::columns::{
///     Accumulator, Array, Column, Custom, Function, GroupBy, Rows, Scalar, Type,
/// };
///
/// /// The bitwise or of each group's values.
/// struct BitOr(Vec<u64>);
///
/// impl Custom for BitOr {
///     fn state_types(&self) -> Vec<Type> {
///         vec![Type::U64]
///     }
///
///     fn start(&self) -> Result<Box<dyn Accumulator>, Error> {
///         Ok(Box::new(BitOr(Vec::new())))
///     }
/// }
///
/// impl Accumulator for BitOr {
///     fn grow(&mut self, groups: usize) -> Result<(), Error> {
///         Ok(self.0.resize(groups, 0))
///     }
///
///     fn update(&mut self, rows: &Rows<'_>) -> Result<(), Error> {
///         for (row, group) in rows.iter() {
///             if let Scalar::UInt(bits) = rows.columns()[0].get(row) {
///                 self.0[group] |= bits as u64;
///             }
///         }
///         Ok(())
///     }
///
///     fn merge(&mut self, states: &Rows<'_>) -> Result<(), Error> {
///         self.update(states)
///     }
///
///     fn states(&mut self, groups: Range<usize>) -> Result<Vec<Array>, Error> {
///         Ok(vec![self.output(groups)?])
///     }
///
///     fn output(&mut self, groups: Range<usize>) -> Result<Array, Error> {
///         Ok(self.0[groups].to_vec().into())
///     }
///
///     fn size(&self) -> usize {
///         self.0.capacity() * size_of::<u64>()
///     }
/// }
///
/// let query = GroupBy::new([Type::U64]).aggregate(Function::custom(BitOr(Vec::new()), [0]));
/// let mut aggregator = query.builder().limit(1 << 20).build()?;
/// aggregator.push(&[Column::new(&[1u64, 4])])?;
/// let batch = aggregator.finish().next_batch(1)?.expect("there is a group");
/// assert_eq!(batch.columns()[0].get(0), Scalar::UInt(5));
/// # Ok::<(), Error>(())
/// ```
pub trait Custom: Send + Sync + 'static {
    /// The types of the arrays that [`Accumulator::states`] gives.
    fn state_types(&self) -> Vec<Type>;

    /// The types of the arrays that [`Accumulator::save`] gives, none of which may be opaque. By
    /// default, these are the [`state_types`](Self::state_types).
    fn saved_types(&self) -> Vec<Type> {
        self.state_types()
    }

    /// Makes an accumulator with no groups. An operator makes one for each table that it fills. It
    /// also makes one for each empty batch that it gives, and calls `output` with no groups to get
    /// that batch's array.
    ///
    /// # Errors
    ///
    /// Any error may be returned, and ends the aggregation.
    fn start(&self) -> Result<Box<dyn Accumulator>, Error>;
}

/// The states of a [`Custom`] function for the groups of one table, which are numbered from zero.
///
/// An accumulator first takes rows or states. Then its groups are taken out by just one of
/// [`output`](Self::output), [`states`](Self::states) and [`save`](Self::save), in consecutive
/// ranges that start at group zero. It may be dropped before the last group has been taken out. An
/// error from any method ends the aggregation.
///
/// An accumulator allocates as it likes, and reports its [`size`](Self::size). Before each call,
/// the operator charges its account enough for that size to double, and for the new rows at the
/// bytes per row seen so far. If the charge is refused, the operator spills. So only a call that
/// allocates more than this can exceed the limit, and only until the next call.
///
/// One group's saved state may take a quarter of the limit. Since the reported size is charged,
/// what the accumulator allocates while it takes groups or rows is not
/// [metered](crate::Account::metering) as well.
#[expect(clippy::missing_errors_doc, reason = "the trait says it once for all")]
pub trait Accumulator: Send {
    /// Adds groups that have no rows, until there are `groups` in all. This is called before any
    /// other method is given the new groups.
    fn grow(&mut self, groups: usize) -> Result<(), Error>;

    /// Adds rows of the function's input columns, including rows that are NULL.
    fn update(&mut self, rows: &Rows<'_>) -> Result<(), Error>;

    /// Adds rows that [`states`](Self::states) gave, in the order of the input that they came from.
    fn merge(&mut self, states: &Rows<'_>) -> Result<(), Error>;

    /// Gives the partial states of some groups, as an array for each of [`Custom::state_types`].
    fn states(&mut self, groups: Range<usize>) -> Result<Vec<Array>, Error>;

    /// Gives the results of some groups.
    fn output(&mut self, groups: Range<usize>) -> Result<Array, Error>;

    /// The bytes that the accumulator holds. This is called often, so it should be quick.
    fn size(&self) -> usize;

    /// Gives some groups in the form in which they are spilled, as an array for each of
    /// [`Custom::saved_types`]. By default, this gives their [`states`](Self::states).
    fn save(&mut self, groups: Range<usize>) -> Result<Vec<Array>, Error> {
        self.states(groups)
    }

    /// As [`merge`](Self::merge), for rows that [`save`](Self::save) gave.
    fn restore(&mut self, saved: &Rows<'_>) -> Result<(), Error> {
        self.merge(saved)
    }
}

/// Some rows for an [`Accumulator`], each with its group.
pub struct Rows<'a> {
    pub(super) columns: &'a [Column<'a>],
    pub(super) groups: &'a [u32],
    pub(super) filter: &'a RowMask,
}

impl<'a> Rows<'a> {
    /// The function's columns, cut to these rows.
    #[must_use]
    pub fn columns(&self) -> &'a [Column<'a>] {
        self.columns
    }

    /// The group of each row, whether or not the function's filter keeps it.
    #[must_use]
    pub fn groups(&self) -> &'a [u32] {
        self.groups
    }

    /// Whether the function's filter leaves out any of these rows.
    #[must_use]
    pub fn is_filtered(&self) -> bool {
        self.filter.any()
    }

    /// Each row that the function's filter keeps, and its group.
    pub fn iter(&self) -> impl Iterator<Item = (usize, usize)> {
        let rows = self.groups.iter().enumerate().filter(|&(row, _)| self.filter.keeps(row));
        rows.map(|(row, &group)| (row, group as usize))
    }
}

impl fmt::Debug for Rows<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rows").field("len", &self.groups.len()).finish_non_exhaustive()
    }
}
