//! A shortage that neighbours could cure is never final, and loses nothing.

use std::{
    collections::HashMap,
    pin::pin,
    task::{Context, Waker},
    thread,
    time::{Duration, Instant},
};

use memctx::{
    Account, Limit, Reservation,
    aggregate::{
        Aggregator, Count, CountDistinct, Error, Items, List, Max,
        columns::{Function, GroupBy, Scalar, Type},
    },
};

use crate::{
    batches::{borrowed, numbers, pull_states, strings, unsigned},
    neighbours::{answer, crowded},
    support::{KIB, MIB, Sketch, expect_each_key, random_key},
};

const LARGE: usize = 3 * MIB / 2;

fn all_the_rest(parent: &Account) -> Reservation {
    parent.reserve(parent.available()).unwrap()
}

/// Whether a future is ready when it is first polled.
fn is_ready<T>(future: impl Future<Output = Result<T, Error>>) -> bool {
    pin!(future).poll(&mut Context::from_waker(Waker::noop())).map(Result::unwrap).is_ready()
}

#[test]
fn a_large_row_goes_to_disk_and_its_group_waits_for_idle_neighbours() -> Result<(), Error> {
    let (parent, mut idle, _rest) = crowded()?;
    let large = vec![b'x'; LARGE];

    let mut most = Aggregator::<[u8], _>::builder(Max::<[u8]>::new()).parent(&parent).build()?;
    most.push_batch([(&b"a"[..], &b"b"[..]), (b"a", &large), (&large, b"c"), (b"a", b"y")])?;
    let (mut groups, mut found) = (most.finish(), Vec::new());
    for _ in 0..100 {
        assert!(groups.next_batch(10, |key, value| found.push((key.len(), value.len())))?);
    }
    let written = groups.stats().spilled_bytes();
    assert!(found.is_empty() && written < 5 * LARGE as u64, "{written}");

    assert!(answer(&mut idle)? > 0);
    while groups.next_batch(10, |key, value| found.push((key.len(), value.len())))? {}
    found.sort_unstable();
    assert_eq!(found, [(1, 1), (LARGE, 1)]);
    assert!(parent.peak() <= 64 * MIB);
    Ok(())
}

#[test]
fn next_group_waits_for_a_neighbour_on_another_thread() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(16 * MIB));
    let mut lists = Aggregator::<u64, _>::builder(List::<u64>::new()).parent(&parent).build()?;
    let sort = parent.child("sort", Limit::NONE);
    let (flag, runs) = (sort.spill_flag(), all_the_rest(&sort));
    lists.push_batch((0..200_000).map(|row| (0, row)))?;
    flag.clear();

    let neighbour = thread::spawn(move || {
        while sort.parent().unwrap().report().entries().iter().all(|of| of.waiters.is_empty()) {
            thread::yield_now();
        }
        assert!(flag.is_requested());
        drop(runs);
    });
    let mut groups = lists.finish();
    assert!(groups.next_group()?.is_some_and(|(_, list)| list.eq(0..200_000)));
    neighbour.join().unwrap();
    assert_eq!(groups.account().floor(), 256 * KIB);
    Ok(())
}

#[test]
fn a_result_whose_neighbours_never_free_anything_says_so_and_can_go_on() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(16 * MIB));
    let mut lists = Aggregator::<u64, _>::builder(List::<u64>::new()).parent(&parent).build()?;
    let rest = all_the_rest(&parent);
    lists.push_batch((0..200_000).map(|row| (0, row)))?;

    let mut groups = lists.finish();
    let error = groups.next_group().map(drop).unwrap_err();
    assert!(matches!(error, Error::Shortage(shortage) if shortage.bytes() > 0), "{error}");
    drop(rest);
    expect_each_key(&mut groups, 1, |_, list| assert!(list.eq(0..200_000)))
}

#[test]
fn what_could_not_fit_even_alone_is_still_final() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(MIB));
    let mut counts = Aggregator::<[u8], _>::builder(Count).parent(&parent).build()?;
    let _rest = all_the_rest(&parent);
    assert!(matches!(counts.push(&vec![0; LARGE], ()), Err(Error::RowTooLarge { .. })));
    assert!(matches!(counts.push(b"", ()), Err(Error::Failed)));
    Ok(())
}

#[test]
fn a_row_that_cannot_go_to_disk_is_pushed_again() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(16 * MIB));
    let build = || Aggregator::<u64, _>::builder(Sketch(LARGE)).parent(&parent).build();
    let (mut sketches, mut abandoned) = (build()?, build()?);
    let rest = all_the_rest(&parent);
    assert!(matches!(sketches.push(0, ()), Err(Error::Shortage(_))));
    assert!(matches!(abandoned.push(0, ()), Err(Error::Shortage(_))));
    drop(rest);
    abandoned.wait_for_memory_timeout(Duration::ZERO)?;
    assert!(matches!(abandoned.finish().next_group(), Err(Error::Failed)));
    sketches.wait_for_memory_timeout(Duration::ZERO)?;
    sketches.push(0, ())?;
    expect_each_key(&mut sketches.finish(), 1, |_, count| assert_eq!(count, 1))
}

#[test]
fn a_caller_that_overlooks_a_shortage_gets_no_partial_result() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(16 * MIB));
    let mut sketches = Aggregator::<u64, _>::builder(Sketch(LARGE)).parent(&parent).build()?;
    let rest = all_the_rest(&parent);
    assert!(sketches.push(0, ()).is_err());
    drop(rest);
    for outcome in [sketches.push(1, ()), sketches.push_batch([])] {
        assert!(matches!(outcome, Err(Error::Shortage(shortage)) if shortage.rows_taken() == 0));
    }
    assert!(matches!(sketches.finish().next_group(), Err(Error::Failed)));
    Ok(())
}

#[test]
fn a_row_too_large_to_spill_waits_and_is_then_kept_in_memory() -> Result<(), Error> {
    let (parent, key) = (Account::new("query", Limit::hard(16 * MIB)), vec![b'x'; 3 * MIB]);
    let mut counts =
        Aggregator::<[u8], _>::builder(Count).parent(&parent).limit(8 * MIB).build()?;
    let rest = all_the_rest(&parent);
    assert!(matches!(counts.push(&key, ()), Err(Error::Shortage(_))));
    assert!(matches!(counts.wait_for_memory_timeout(Duration::ZERO), Err(Error::Shortage(_))));
    drop(rest);
    counts.push(&key, ())?;
    assert!(counts.finish().next_group()? == Some((&key[..], 1)));
    Ok(())
}

#[test]
fn a_wait_for_a_row_of_columns_times_out_and_can_be_repeated() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(16 * MIB));
    let query = GroupBy::new([Type::Bytes]).key(0).aggregate(Function::count_rows());
    let mut counts = query.builder().parent(&parent).limit(8 * MIB).build()?;
    let (rest, keys) = (all_the_rest(&parent), strings(&(0..1), |_| vec![b'x'; 3 * MIB]));
    assert!(matches!(counts.push(&[keys.as_column()]), Err(Error::Shortage(_))));
    assert!(matches!(counts.wait_for_memory_timeout(Duration::ZERO), Err(Error::Shortage(_))));
    assert!(matches!(counts.push(&[keys.as_column()]), Err(Error::Shortage(_))));
    drop(rest);
    counts.wait_for_memory_timeout(Duration::ZERO)?;
    counts.push(&[keys.as_column()])?;
    assert_eq!(counts.stats().rows(), 1);
    Ok(())
}

#[test]
fn one_shortage_asks_one_neighbour_however_often_the_result_is_pulled() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(64 * MIB));
    let mut counts = Aggregator::<[u8], _>::builder(Count).parent(&parent).build()?;
    counts.push(&vec![b'x'; LARGE], ())?;
    counts.spill()?;
    let sorts = [(); 3].map(|()| parent.child("sort", Limit::NONE));
    let _runs = sorts.each_ref().map(|sort| sort.reserve(21 * MIB).unwrap());
    let flags = sorts.each_ref().map(Account::spill_flag);
    let asked = || flags.iter().filter(|flag| flag.is_requested()).count();

    let (mut groups, start) = (counts.finish(), Instant::now());
    for _ in 0..20 {
        assert!(groups.next_batch(1, |_, _| panic!("there is no room for it"))?);
    }
    assert!(!is_ready(groups.wait_for_memory()));
    // A neighbour has a tenth of a second to answer, and a slow machine may have taken that long.
    assert!(asked() == 1 || start.elapsed() >= Duration::from_millis(100));
    while asked() < 3 {
        groups.next_batch(1, |_, _| {})?;
    }
    Ok(())
}

#[test]
fn many_operators_with_minimal_floors_all_read_back_what_they_spilled() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(MIB));
    let build = |_| Aggregator::<u64, _>::builder(Count).parent(&parent).minimal_floor().build();
    let mut all = (0..40).map(build).collect::<Result<Vec<_>, _>>()?;
    for counts in &mut all {
        counts.push_batch((0..100).map(|key| (key, ())))?;
        counts.spill()?;
    }
    for counts in all.into_iter().rev() {
        expect_each_key(&mut counts.finish(), 100, |_, count| assert_eq!(count, 1))?;
    }
    assert_eq!(parent.used(), 0);
    Ok(())
}

#[test]
fn a_result_with_a_minimal_floor_waits_with_no_more_than_that() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(MIB));
    let mut counts =
        Aggregator::<u64, _>::builder(Count).parent(&parent).minimal_floor().build()?;
    counts.push_batch((0..100).map(|key| (key, ())))?;
    counts.spill()?;
    let (rest, mut groups) = (all_the_rest(&parent), counts.finish());
    assert!(groups.next_batch(1, |_, _| panic!("there is no room for it"))?);
    assert_eq!(groups.account().used(), 8 * KIB);
    drop(rest);
    expect_each_key(&mut groups, 100, |_, count| assert_eq!(count, 1))
}

#[test]
fn the_only_group_of_no_rows_waits_like_any_other() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(MIB));
    let query = GroupBy::new([Type::U64]).aggregate(Function::count_rows());
    let mut groups = query.builder().parent(&parent).minimal_floor().build()?.finish();
    let (mut miser, mut counts) = (Miser::new(&parent), Vec::new());
    while let Some(batch) = groups.next_batch(10)? {
        miser.grant(groups.wait_for_memory());
        counts.extend((0..batch.len()).map(|row| unsigned(batch.columns()[0].get(row))));
    }
    assert!(counts == [0] && miser.shortages > 0);
    Ok(())
}

#[test]
fn operators_with_large_rows_combine_and_split_in_their_floors() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(16 * MIB));
    let build = || Aggregator::<u64, _>::builder(Max::<[u8]>::new()).parent(&parent).build();
    let (mut all, mut other) = (build()?, build()?);
    let rest = all_the_rest(&parent);
    all.push(0, b"a")?;
    other.push(0, &vec![b'x'; LARGE])?;
    all.combine(other)?;
    let mut parts = all.finish().split(2)?;
    drop(rest);
    assert_eq!(parts.len(), 1);
    expect_each_key(&mut parts[0], 1, |_, most| assert_eq!(most.len(), LARGE))
}

/// A neighbour that takes all there is, and lets go only when the operator reports a shortage or
/// waits.
struct Miser {
    held: Reservation,
    shortages: usize,
}

impl Miser {
    fn new(parent: &Account) -> Self {
        Self { held: all_the_rest(parent), shortages: 0 }
    }

    /// Polls a wait for memory. If it does wait, releases just what it waits for.
    fn grant(&mut self, wait: impl Future<Output = Result<(), Error>>) {
        let (mut wait, cx) = (pin!(wait), &mut Context::from_waker(Waker::noop()));
        if wait.as_mut().poll(cx).is_pending() {
            let report = self.held.account().report();
            let waiter = report.entries().iter().find_map(|entry| entry.waiters.first());
            self.held.shrink(waiter.unwrap().bytes);
            self.shortages += 1;
            assert!(is_ready(wait));
        }
        // What the operator has waited for is its own now.
        self.held.try_grow(self.held.account().available()).unwrap();
    }

    /// Returns how many rows were taken, if the outcome is a shortage.
    fn relent<T>(&mut self, outcome: &Result<T, Error>) -> Option<usize> {
        let Err(Error::Shortage(shortage)) = outcome else {
            self.held.try_grow(self.held.account().available()).unwrap();
            return None;
        };
        self.held.shrink(shortage.bytes().min(self.held.size()));
        self.shortages += 1;
        assert!(self.shortages < 100_000, "it gets nowhere");
        Some(shortage.rows_taken())
    }
}

const ROWS: usize = 20_000;

/// One row in 2,500 is large, and most values come twice.
fn value(row: usize) -> Vec<u8> {
    let mut value = (row / 2).to_string().into_bytes();
    value.resize(if row % 2500 == 1234 { 300 * KIB } else { 12 }, b'x');
    value
}

fn key(row: usize) -> u64 {
    random_key(row / 2, 700)
}

/// The rows, the distinct values and the length of the greatest value of each key.
fn expected() -> HashMap<u64, [usize; 3]> {
    let mut values = HashMap::<_, Vec<_>>::new();
    (0..ROWS).for_each(|row| values.entry(key(row)).or_default().push(value(row)));
    let summary = |(key, mut values): (u64, Vec<Vec<u8>>)| {
        let rows = values.len();
        values.sort();
        values.dedup();
        (key, [rows, values.len(), values.last().unwrap().len()])
    };
    values.into_iter().map(summary).collect()
}

#[test]
fn rows_give_the_exact_result_through_any_number_of_shortages() -> Result<(), Error> {
    let values = Vec::from_iter((0..ROWS).map(value));
    for is_minimal in [false, true] {
        let parent = Account::new("query", Limit::hard(16 * MIB));
        let aggregate = (Count, CountDistinct::<[u8]>::new(), Max::<[u8]>::new());
        let builder = Aggregator::<u64, _>::builder(aggregate).parent(&parent).seed(1);
        let mut operator = if is_minimal { builder.minimal_floor() } else { builder }.build()?;
        let (mut miser, mut next) = (Miser::new(&parent), 0);
        while next < ROWS {
            let rows = next..ROWS.min(next + 1500);
            let row = |row: usize| (key(row), ((), &values[row][..], &values[row][..]));
            let outcome = operator.push_batch(rows.clone().map(row));
            next += miser.relent(&outcome).map_or_else(|| outcome.map(|()| rows.len()), Ok)?;
            miser.grant(operator.wait_for_memory());
        }
        assert_eq!(operator.stats().rows(), ROWS as u64);

        let (mut groups, mut found) = (operator.finish(), HashMap::new());
        while groups.next_batch(100, |key, (rows, distinct, most)| {
            assert!(found.insert(key, [rows as usize, distinct as usize, most.len()]).is_none());
        })? {
            miser.grant(groups.wait_for_memory());
        }
        assert!(found == expected() && miser.shortages > 8 && parent.peak() <= 16 * MIB);
    }
    Ok(())
}

#[test]
fn columns_give_the_exact_result_through_any_number_of_shortages() -> Result<(), Error> {
    let query = GroupBy::new([Type::U64, Type::Bytes]).key(0).aggregate(Function::count_rows());
    let query = query.aggregate(Function::count_distinct(1)).aggregate(Function::max(1));
    let arrays = [numbers(&(0..ROWS), key), strings(&(0..ROWS), value)];
    for is_minimal in [false, true] {
        let parent = Account::new("query", Limit::hard(16 * MIB));
        let builder = query.builder().parent(&parent).seed(1);
        let mut operator = if is_minimal { builder.minimal_floor() } else { builder }.build()?;
        let (mut miser, mut next) = (Miser::new(&parent), 0);
        while next < ROWS {
            let rows = next..ROWS.min(next + 1500);
            let columns = arrays.each_ref().map(|array| array.as_column().slice(rows.clone()));
            let outcome = operator.push(&columns);
            next += miser.relent(&outcome).map_or_else(|| outcome.map(|()| rows.len()), Ok)?;
            miser.grant(operator.wait_for_memory());
        }

        let (mut groups, mut found) = (operator.finish(), HashMap::new());
        while let Some(batch) = groups.next_batch(100)? {
            miser.grant(groups.wait_for_memory());
            for row in 0..batch.len() {
                let [key, rows, distinct] =
                    [0, 1, 2].map(|at| unsigned(batch.columns()[at].get(row)));
                let Scalar::Bytes(most) = batch.columns()[3].get(row) else { panic!("no string") };
                assert!(found.insert(key as u64, [rows, distinct, most.len()]).is_none());
            }
        }
        assert!(found == expected() && miser.shortages > 8 && parent.peak() <= 16 * MIB);
    }
    Ok(())
}

#[test]
fn a_partial_operator_goes_on_after_a_shortage() -> Result<(), Error> {
    let parent = Account::new("query", Limit::hard(16 * MIB));
    let query = GroupBy::new([Type::Bytes]).key(0).aggregate(Function::count_rows());
    let mut partial = query.builder().parent(&parent).minimal_floor().build_partial()?;
    assert_eq!(parent.used(), 0);
    let arrays = [strings(&(0..ROWS), value)];
    let (mut miser, mut next, mut rows) = (Miser::new(&parent), 0, 0);
    while next < ROWS {
        let outcome = partial.push(&borrowed(&arrays), next);
        match miser.relent(&outcome) {
            Some(_) => assert!(is_ready(partial.wait_for_memory())),
            None => next = outcome?,
        }
        partial.flush();
        pull_states(&mut partial, |states| {
            rows +=
                (0..states.len()).map(|row| unsigned(states.columns()[1].get(row))).sum::<usize>();
            Ok(())
        })?;
    }
    assert!(rows == ROWS && miser.shortages > 0);
    Ok(())
}

#[test]
fn operators_that_each_need_much_of_the_limit_do_not_wait_for_each_other() -> Result<(), Error> {
    const KEYS: u64 = 3000;
    let (parent, large) = (Account::new("query", Limit::hard(8 * MIB)), vec![b'x'; MIB]);
    let build = || {
        let aggregate = (List::<u64>::new(), Max::<[u8]>::new());
        let mut operator = Aggregator::<u64, _>::builder(aggregate).parent(&parent).build()?;
        let value = |row| &large[..if row == 7 { MIB } else { 1 }];
        operator.push_batch((0..KEYS).map(|row| (row, (row, value(row)))))?;
        operator.push_batch((0..60_000).map(|row| (0, (row, value(0)))))?;
        operator.spill().map(|()| operator.finish())
    };
    let mut all = (0..8).map(|_| build()).collect::<Result<Vec<_>, _>>()?;

    // They take turns, so all of them start to read before any has finished.
    let (mut items, mut bytes) = (0, 0);
    while !all.is_empty() {
        let mut groups = all.remove(0);
        let visit = |_, (list, most): (Items<'_, u64>, &[u8])| {
            (items, bytes) = (items + list.count() as u64, bytes + most.len() as u64);
        };
        if groups.next_batch(1, visit)? {
            all.push(groups);
        }
    }
    assert_eq!((items, bytes), (8 * (KEYS + 60_000), 8 * (KEYS - 1 + MIB as u64)));
    Ok(())
}
