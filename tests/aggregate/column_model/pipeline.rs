//! Runs a query through operators that are arranged at random, and disturbs them on the way.

use std::ops::Range;

use memctx::{
    Account, Limit, Reservation,
    aggregate::{
        Builder, Error, MIN_LIMIT,
        columns::{Aggregator, Array, Batch, Column, GroupBy, Groups, PartialAggregator, Type},
    },
};

use super::{
    Choices, Scale,
    expected::Expected,
    layout::{Layout, with_columns},
    malformed::expect_refusal,
    query::{Kind, Query},
    table::Table,
    value::Value,
};

/// What happened in a case, so that a test can tell that its cases reach what they should.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// Whether every group came out and was compared.
    pub finished: bool,
    /// Whether the limit alone made an operator spill.
    pub spilled_unasked: bool,
    pub was_split: bool,
}

#[derive(Debug)]
struct Settings {
    /// How many aggregators each take a section of the rows, and are then combined.
    sections: usize,
    /// How many partial operators the rows pass through first.
    partial_stages: usize,
    parts: usize,
    limit: usize,
    floor: usize,
    /// The limit of the account above all the operators.
    total: usize,
    batch_rows: usize,
    output_rows: usize,
    /// Whether operators are told to spill, and a sibling competes for the memory.
    is_disturbed: bool,
    stops_early: bool,
}

impl Settings {
    fn draw(choices: &mut Choices<'_>, scale: Scale, rows: usize, largest_group: usize) -> Self {
        let sections = choices.pick(&[1, 1, 1, 2, 3]);
        let partial_stages = choices.pick(&[0, 0, 0, 1, 1, 2]);
        let parts = choices.pick(&[1, 2, 4]);
        let is_disturbed = choices.one_in(3);
        // Every group fits whatever else holds memory, so no error for its size is excused. If the
        // sibling takes the rest, the parts of a split result have only the floor between them.
        let least_part = if is_disturbed && largest_group > 2 << 10 { MIN_LIMIT } else { 0 };
        let floor = MIN_LIMIT.max(parts * least_part.max(16 * largest_group));
        let is_least = scale.has_many_groups && !choices.one_in(4);
        let halves = if is_least { 2 } else { choices.pick(&[2, 2, 3, 4, 8, 128]) };
        let limit = floor.max(scale.least_limit * halves / 2);
        Self {
            sections,
            partial_stages,
            parts,
            limit,
            floor,
            total: limit + (sections + partial_stages - 1) * choices.pick(&[floor, limit]),
            batch_rows: choices.pick(&[1, 30, 300, 1024, 3000, 20_000]).max(rows / 64),
            output_rows: choices.pick(&[1, 100, 8192, usize::MAX]).max(rows / 64),
            is_disturbed,
            stops_early: choices.one_in(12),
        }
    }

    fn builder(
        &self,
        choices: &mut Choices<'_>,
        query: &GroupBy,
        parent: &Account,
    ) -> Builder<(), GroupBy> {
        let builder =
            query.builder().parent(parent).floor(self.floor).seed(choices.pick(&[1, 1, 2]));
        #[cfg(feature = "lz4")]
        let builder = builder.compress(choices.fork().one_in(2));
        // The same choices are made with and without the feature, so a seed means the same case.
        #[cfg(not(feature = "lz4"))]
        choices.fork();
        if choices.one_in(4) { builder } else { builder.limit(self.limit) }
    }
}

/// Prints the case if a panic unwinds past it.
struct Report<'a>(&'a Query, &'a Settings, usize);

impl Drop for Report<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{:?}\n{:?}\n{} rows", self.0, self.1, self.2);
        }
    }
}

pub fn run(choices: &mut Choices<'_>, query: &Query, table: &Table, scale: Scale) -> Outcome {
    let mut expected = Expected::new(query, table);
    let settings = Settings::draw(choices, scale, table.rows, expected.largest_group());
    let _report = Report(query, &settings, table.rows);
    let parent = Account::new("query", Limit::hard(settings.total));
    let mut pipeline = Pipeline {
        random: choices.fork(),
        choices,
        settings: &settings,
        parent: &parent,
        sibling: parent.reservation(),
        accounts: Vec::new(),
        outcome: Outcome::default(),
    };
    match pipeline.run(query, table, &mut expected) {
        Ok(()) => {}
        Err(Error::Overflow) if expected.overflows() => {}
        Err(error) => panic!("{error}"),
    }

    // A custom function is charged ahead only at the rate seen so far. So it may pass the limit by
    // the states of one call's new groups, which are 1,024 at most, in a vector that doubles.
    let customs = query.aggregates.iter().filter(|one| matches!(one.kind, Kind::Digest { .. }));
    let excess = customs.count() * 2 * 1024 * 16;
    let Pipeline { sibling, accounts, outcome, .. } = pipeline;
    for account in accounts.iter().chain([&parent]) {
        let (peak, limit) = (account.peak(), account.limit().hard_bytes().unwrap_or(usize::MAX));
        assert!(peak.saturating_sub(excess) <= limit, "{} held {peak} of {limit}", account.name());
    }
    drop((sibling, accounts));
    assert_eq!(parent.used(), 0);
    outcome
}

struct Pipeline<'a, 'c> {
    choices: &'a mut Choices<'c>,
    /// For layouts, which take too many decisions for a fuzzer's input.
    random: Choices<'static>,
    settings: &'a Settings,
    parent: &'a Account,
    sibling: Reservation,
    /// The account of each operator.
    accounts: Vec<Account>,
    outcome: Outcome,
}

impl Pipeline<'_, '_> {
    fn run(
        &mut self,
        query: &Query,
        table: &Table,
        expected: &mut Expected<'_>,
    ) -> Result<(), Error> {
        // All are built first, while the parent still has room for their floors.
        let (mut group_by, mut partials, mut aggregators) = (query.group_by(), vec![], vec![]);
        for _ in 0..self.settings.partial_stages {
            partials
                .push(self.settings.builder(self.choices, &group_by, self.parent).build_partial()?);
            group_by = group_by.merge_states();
        }
        for _ in 0..self.settings.sections {
            aggregators.push(self.settings.builder(self.choices, &group_by, self.parent).build()?);
        }
        self.accounts.extend(partials.iter().map(|partial| partial.account().clone()));
        self.accounts.extend(aggregators.iter().map(|aggregator| aggregator.account().clone()));

        let mut ends: Vec<_> =
            aggregators.iter().skip(1).map(|_| self.choices.below(9) * table.rows / 8).collect();
        ends.extend([0, table.rows]);
        ends.sort_unstable();
        for (aggregator, &[start, end]) in aggregators.iter_mut().zip(ends.array_windows()) {
            self.push_section(&query.types, table, start..end, &mut partials, aggregator)?;
            if self.stops() {
                return Ok(());
            }
        }
        drop(partials);

        while aggregators.len() > 1 {
            let at = self.choices.below(aggregators.len() - 1);
            let later = aggregators.remove(at + 1);
            aggregators[at].combine(later)?;
        }
        let aggregator = aggregators.remove(0);
        if self.settings.partial_stages == 0 {
            assert_eq!(aggregator.stats().rows(), table.rows as u64);
        }
        self.pull(aggregator.finish(), expected)
    }

    fn push_section(
        &mut self,
        types: &[Type],
        table: &Table,
        mut rows: Range<usize>,
        partials: &mut [PartialAggregator],
        aggregator: &mut Aggregator,
    ) -> Result<(), Error> {
        while !rows.is_empty() {
            let most = self.settings.batch_rows;
            let len = self.choices.pick(&[most, most, most, most / 2 + 1, most / 16, 1, 0]);
            let batch = rows.start..rows.end.min(rows.start + len);
            rows.start = batch.end;
            let layouts: Vec<_> = (types.iter().zip(&table.columns))
                .map(|(found, all)| Layout::draw(&mut self.random, found, &all[batch.clone()]))
                .collect();
            with_columns(&layouts, |columns| self.push(columns, partials, aggregator))?;
        }
        for stage in 0..partials.len() {
            partials[stage].flush();
            self.drain(&mut partials[stage..], aggregator)?;
        }
        Ok(())
    }

    /// Gives a batch to the first of `partials`, or to `aggregator` if there are none.
    fn push(
        &mut self,
        columns: &[Column<'_>],
        partials: &mut [PartialAggregator],
        aggregator: &mut Aggregator,
    ) -> Result<(), Error> {
        if self.choices.one_in(16) {
            let types: Vec<_> = columns.iter().map(Column::data_type).collect();
            expect_refusal(
                &mut self.choices.fork(),
                &types,
                &mut |bad| match partials.first_mut() {
                    Some(partial) => partial.push(bad, 0).err(),
                    None => aggregator.push(bad).err(),
                },
            );
        }
        let spills = self.disturb()?;
        if partials.is_empty() {
            if spills {
                aggregator.spill()?;
                assert!(!aggregator.is_spill_requested());
            }
            return aggregator.push(columns);
        }
        if spills {
            partials[0].flush();
        }
        let mut row = 0;
        loop {
            row = partials[0].push(columns, row)?;
            self.drain(partials, aggregator)?;
            if row == columns[0].len() {
                return Ok(());
            }
        }
    }

    /// Passes on the states that the first of `partials` has ready, at times in another layout.
    fn drain(
        &mut self,
        partials: &mut [PartialAggregator],
        aggregator: &mut Aggregator,
    ) -> Result<(), Error> {
        let (partial, later) = partials.split_first_mut().expect("there is a partial operator");
        while let Some(states) = partial.next_batch(self.settings.output_rows)? {
            assert!((1..=self.settings.output_rows).contains(&states.len()));
            if self.random.one_in(4) {
                let layouts = self.lay_out(&states);
                with_columns(&layouts, |columns| self.push(columns, later, aggregator))?;
            } else {
                let columns: Vec<_> = states.columns().iter().map(Array::as_column).collect();
                self.push(&columns, later, aggregator)?;
            }
        }
        Ok(())
    }

    fn lay_out(&mut self, batch: &Batch) -> Vec<Layout> {
        (batch.columns().iter().map(Array::as_column))
            .map(|all| Layout::draw(&mut self.random, &all.data_type(), &Value::read_all(&all)))
            .collect()
    }

    /// Pulls from the parts of the result in a random order, and compares each batch.
    fn pull(&mut self, groups: Groups, expected: &mut Expected<'_>) -> Result<(), Error> {
        let (mut parts, mut may_split, total) = (vec![groups], true, expected.remaining());
        let mut counted = 0;
        while !parts.is_empty() {
            // The split mostly comes before the first batch.
            if may_split && !self.choices.one_in(4) {
                (parts, may_split) = (parts.remove(0).split(self.settings.parts)?, false);
                assert!((1..=self.settings.parts).contains(&parts.len()));
                self.outcome.was_split = parts.len() > 1;
            }
            if self.stops() {
                return Ok(());
            }
            let at = self.choices.below(parts.len());
            if self.disturb()? {
                parts[at].spill()?;
            }
            if let Some(batch) = parts[at].next_batch(self.settings.output_rows)? {
                assert!(batch.len() <= self.settings.output_rows);
                expected.check(&batch);
            } else {
                let stats = parts.swap_remove(at).stats();
                counted += stats.groups();
                self.outcome.spilled_unasked |= stats.spills() > 0 && !self.settings.is_disturbed;
            }
        }
        assert_eq!(expected.remaining(), 0, "groups are missing");
        assert_eq!(counted, total as u64);
        self.outcome.finished = true;
        Ok(())
    }

    fn stops(&mut self) -> bool {
        self.settings.stops_early && self.choices.one_in(4)
    }

    /// At times has the sibling take or release memory. Returns whether to spill by hand.
    fn disturb(&mut self) -> Result<bool, Error> {
        if !self.settings.is_disturbed {
            return Ok(false);
        }
        match self.choices.below(16) {
            0 | 1 => self.sibling.shrink(self.sibling.size()),
            2 => {
                // The refusal of the second request asks the operators to spill.
                self.sibling.try_grow(self.parent.available())?;
                assert!(self.sibling.try_grow(self.settings.total).is_err());
            }
            3 => return Ok(true),
            _ => {}
        }
        Ok(false)
    }
}
