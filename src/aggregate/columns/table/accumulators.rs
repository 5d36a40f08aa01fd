//! The accumulators of a table's custom functions.
//!
//! An accumulator allocates for itself, so the account cannot refuse its allocations. Instead, an
//! estimate is charged before each call, and any excess is charged afterwards. Calls are kept small
//! so that the excess is small. Metering is paused while accumulators grow, because their memory
//! would otherwise be charged twice.

use std::ops::Range;

use smallvec::SmallVec;

use crate::{
    Account, OutOfMemory, Reservation,
    aggregate::{
        Error,
        columns::{
            Accumulator, Array, Column, Invalid, Rows, Type,
            data::{BatchSlice, INLINE_COLUMNS, RowMask, check_rows, check_shape, encoding},
            plan::Plan,
        },
        policy::BATCH,
    },
    meter::pause,
};

/// A call gets only as many rows as are expected to add this many bytes. Larger calls cost less for
/// each row, but need a larger charge ahead and can exceed it by more.
const BYTES_PER_CALL: usize = 8 << 10;
/// Large accumulators may instead grow in one call by their size divided by this. The trade-off is
/// that of [`BYTES_PER_CALL`].
const GROWTH_DIVISOR: usize = 8;
/// The charge before a call is this many times the expected size, because a vector or a hash table
/// may double in any call. A larger factor would spill sooner.
const HEADROOM_FACTOR: usize = 2;

pub(super) struct Accumulators {
    /// An accumulator for each custom function. This is empty until they are first needed.
    all: Vec<Box<dyn Accumulator>>,
    /// How many groups the accumulators have been told of.
    groups: usize,
    charge: Reservation,
    /// The total size that the accumulators reported after the last call.
    size: usize,
    /// An estimate of the bytes that a row adds. It rises at once and at most halves with each
    /// call, so that it remembers a recent burst of growth.
    bytes_per_row: usize,
    /// A bound on the rows in the next call. It starts at one, since nothing is known yet of the
    /// bytes that a row adds, and doubles with each call.
    rows: usize,
}

impl Accumulators {
    pub(super) fn new(account: &Account) -> Self {
        Self {
            all: Vec::new(),
            groups: 0,
            charge: account.reservation(),
            size: 0,
            bytes_per_row: 0,
            rows: 1,
        }
    }

    pub(super) fn held(&self) -> usize {
        self.charge.size()
    }

    /// The bytes that a group takes on average.
    pub(super) fn group_size(&self) -> usize {
        self.size / self.groups.max(1)
    }

    /// How many rows the next call may take.
    pub(super) fn max_rows(&self) -> usize {
        self.rows
            .min(BYTES_PER_CALL.max(self.size / GROWTH_DIVISOR) / self.bytes_per_row.max(1))
            .max(1)
    }

    /// Charges the account ahead of a call with `rows` rows, whose strings or saved values take
    /// `bytes`.
    pub(super) fn reserve(&mut self, rows: usize, bytes: usize) -> Result<(), OutOfMemory> {
        let needed = (self.size + bytes)
            .saturating_add(rows.saturating_mul(self.bytes_per_row))
            .saturating_mul(HEADROOM_FACTOR);
        self.charge.try_grow(needed.saturating_sub(self.charge.size()))
    }

    /// Updates the estimates after a call with `rows` rows, and charges any growth beyond what was
    /// reserved. That memory is already in use, so the charge is forced.
    fn charge_growth(&mut self, rows: usize) {
        let size = self.all.iter().map(|accumulator| accumulator.size()).sum::<usize>();
        self.bytes_per_row =
            (size.saturating_sub(self.size) / rows.max(1)).max(self.bytes_per_row / 2);
        (self.size, self.rows) = (size, (2 * self.rows).min(BATCH));
        self.charge.force_grow(size.saturating_sub(self.charge.size()));
    }

    pub(super) fn clear(&mut self) {
        self.all.clear();
        (self.groups, self.size) = (0, 0);
        self.charge.shrink(self.charge.size());
    }

    /// Starts the accumulators if need be, and grows each to the table's number of `groups`.
    pub(super) fn grow(&mut self, plan: &Plan, groups: usize) -> Result<(), Error> {
        for custom in &plan.customs[self.all.len()..] {
            self.all.push(pause(|| custom.function.start())?);
        }
        if groups > self.groups {
            self.groups = groups;
            self.all.iter_mut().try_for_each(|accumulator| pause(|| accumulator.grow(groups)))?;
        }
        Ok(())
    }

    /// Gives each accumulator the rows of `slice`, whose groups are `groups`.
    pub(super) fn update(
        &mut self,
        plan: &Plan,
        slice: &BatchSlice<'_, '_>,
        groups: &[u32],
    ) -> Result<(), Error> {
        for (accumulator, custom) in self.all.iter_mut().zip(&plan.customs) {
            let (columns, filter) = (slice.select(&custom.columns), custom.selection.mask(slice));
            let rows = Rows { columns: &columns, groups, filter: &filter };
            pause(|| {
                if plan.takes_states { accumulator.merge(&rows) } else { accumulator.update(&rows) }
            })?;
        }
        self.charge_growth(groups.len());
        Ok(())
    }

    /// Merges saved states. Each is given as its function's index, its group and its encoded
    /// values.
    pub(super) fn restore(
        &mut self,
        plan: &Plan,
        saved: &[(usize, u32, &[u8])],
    ) -> Result<(), Error> {
        let mut most = 0;
        for (at, (accumulator, custom)) in self.all.iter_mut().zip(&plan.customs).enumerate() {
            let own = saved.iter().filter(|piece| piece.0 == at);
            let (groups, mut rows): (Vec<_>, Vec<_>) = own.map(|piece| (piece.1, piece.2)).unzip();
            if !groups.is_empty() {
                let decode = |data_type| encoding::decode_each(data_type, &mut rows);
                let arrays: Vec<_> = custom.saved_types.iter().map(decode).collect();
                let columns: SmallVec<[_; INLINE_COLUMNS]> =
                    arrays.iter().map(Array::as_column).collect();
                let rows = Rows { columns: &columns, groups: &groups, filter: &RowMask::NONE };
                pause(|| accumulator.restore(&rows))?;
                most = most.max(groups.len());
            }
        }
        self.charge_growth(most);
        Ok(())
    }

    /// Returns the arrays that each accumulator saves for `groups`.
    pub(super) fn save(
        &mut self,
        plan: &Plan,
        groups: Range<usize>,
    ) -> Result<Vec<Vec<Array>>, Error> {
        (self.all.iter_mut().zip(&plan.customs))
            .map(|(all, custom)| {
                checked(all.save(groups.clone())?, &custom.saved_types, groups.len())
            })
            .collect()
    }

    /// The results, or the partial states, of the function numbered `at`.
    pub(super) fn output(
        &mut self,
        plan: &Plan,
        at: usize,
        groups: Range<usize>,
    ) -> Result<Vec<Array>, Error> {
        let (accumulator, rows) = (&mut self.all[at], groups.len());
        if plan.gives_states {
            return checked(accumulator.states(groups)?, &plan.customs[at].state_types, rows);
        }
        let array = accumulator.output(groups)?;
        let data_type = array.as_column().data_type();
        checked(vec![array], &[data_type], rows)
    }
}

/// Checks that an accumulator gave well-formed arrays of `types`, with a row for each group.
fn checked(arrays: Vec<Array>, types: &[Type], rows: usize) -> Result<Vec<Array>, Error> {
    let check = |columns: &[Column<'_>]| {
        let found = check_shape(columns, types)?;
        if found != rows && !columns.is_empty() {
            return Err(Invalid::Length { column: 0, expected: rows, found });
        }
        columns.iter().enumerate().try_for_each(|(at, column)| check_rows(column, at))
    };
    match check(&Vec::from_iter(arrays.iter().map(Array::as_column))) {
        Ok(()) => Ok(arrays),
        Err(invalid) => {
            Err(Error::Custom(format!("an accumulator gave bad arrays: {invalid}").into()))
        }
    }
}
