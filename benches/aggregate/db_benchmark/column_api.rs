//! The cases through the column API, whose keys and aggregates are chosen at run time.

use std::{hint::black_box, ops::Range, sync::Mutex, thread, time::Duration};

use memctx::aggregate::columns::{
    Aggregator, Batch, Bitmap, Column, Function, GroupBy, Groups, Scalar, Type,
};
use memctx::{Account, Limit};

use super::{
    BATCH_ROWS, Case, Outcome, Setting, batches,
    table::{self, Field, Table, Values},
};
use crate::timing::keep_longest;

/// Each thread pushes its share of the rows into an operator of its own. The operators are
/// combined, and the result is split again, so that each thread pulls a share of the groups.
pub fn run(case: Case, input: &Table, setting: Setting, answer: Option<&mut Table>) -> Outcome {
    let Setting { threads, limit, .. } = setting;
    let (query, columns) = plan(case, input);
    // One operator has the same parent as in the other suites. Several must share the limit.
    let parent = Account::new("parent", Limit::hard(if threads == 1 { 2 * limit } else { limit }));
    let shares = (0..threads).map(|nth| {
        let builder = query.clone().builder().parent(&parent).limit(limit);
        let aggregator = builder.build().expect("the limit has room for each operator's floor");
        (aggregator, input.rows() * nth / threads..input.rows() * (nth + 1) / threads)
    });
    let mut pushed =
        in_parallel(shares.collect(), |(aggregator, rows)| push_rows(aggregator, &columns, rows));

    let (mut aggregator, mut longest_push) = pushed.remove(0);
    for (other, longest) in pushed {
        aggregator.combine(other).expect("the operators can be combined");
        longest_push = longest_push.max(longest);
    }
    let groups = aggregator.finish();
    let (spilled_bytes, depth) = (groups.stats().spilled_bytes(), groups.stats().depth());
    let mut outcome = Outcome { longest_push, spilled_bytes, depth, ..Outcome::default() };
    let parts = match threads {
        1 => vec![groups],
        _ => groups.split(threads).expect("the groups can be split"),
    };

    let answer = answer.map(Mutex::new);
    let consume = |batch: &Batch| match &answer {
        Some(answer) => append(&mut answer.lock().expect("no thread panics"), batch, case),
        None => _ = black_box(batch.columns()),
    };
    for part in in_parallel(parts, |groups| pull_groups(groups, consume)) {
        outcome.longest_next = outcome.longest_next.max(part.longest_next);
        outcome.spilled_bytes += part.spilled_bytes;
        outcome.depth = outcome.depth.max(part.depth);
    }
    Outcome { peak: parent.peak(), ..outcome }
}

/// Returns the query for `case`, and the columns that it reads: the keys, and then the values.
fn plan(case: Case, input: &Table) -> (GroupBy, Vec<&table::Column>) {
    let keys = case.keys().len();
    let [a, b, c] = [keys, keys + 1, keys + 2];
    let (values, functions): (&[&str], _) = match case {
        Case::Q1 | Case::Q2 => (&["v1"], vec![Function::sum(a)]),
        Case::Q3 => (&["v1", "v3"], vec![Function::sum(a), Function::mean(b)]),
        Case::Q4 => (&["v1", "v2", "v3"], [a, b, c].map(Function::mean).into()),
        Case::Q5 => (&["v1", "v2", "v3"], [a, b, c].map(Function::sum).into()),
        Case::Q7 => (&["v1", "v2"], vec![Function::max(a), Function::min(b)]),
        Case::Q10 => (&["v3"], vec![Function::sum(a), Function::count_rows()]),
    };
    let columns: Vec<_> = case.keys().iter().chain(values).map(|name| input.column(name)).collect();
    let types = columns.iter().map(|column| match column.values {
        Values::Text { .. } => Type::Bytes,
        Values::Int(_) => Type::I32,
        Values::Float(_) => Type::F64,
    });
    let query = (0..keys).fold(GroupBy::new(types), GroupBy::key);
    (functions.into_iter().fold(query, GroupBy::aggregate), columns)
}

/// Runs `work` on each job in a thread of its own. The calling thread takes the last job.
fn in_parallel<J: Send, R: Send>(mut jobs: Vec<J>, work: impl Fn(J) -> R + Sync) -> Vec<R> {
    let (last, work) = (jobs.pop(), &work);
    thread::scope(|scope| {
        let others: Vec<_> = jobs.into_iter().map(|job| scope.spawn(move || work(job))).collect();
        let last = last.map(work);
        others
            .into_iter()
            .map(|other| other.join().expect("no thread panics"))
            .chain(last)
            .collect()
    })
}

/// Gives the operator back, with the time of its longest push.
fn push_rows(
    mut aggregator: Aggregator,
    columns: &[&table::Column],
    rows: Range<usize>,
) -> (Aggregator, Duration) {
    let (mut batch, mut longest) = (Vec::new(), Duration::ZERO);
    for rows in batches(rows) {
        batch.clear();
        batch.extend(columns.iter().map(|column| slice(column, rows.clone())));
        keep_longest(&mut longest, || aggregator.push(&batch)).expect("the rows are accepted");
    }
    (aggregator, longest)
}

fn slice(column: &table::Column, Range { start, end }: Range<usize>) -> Column<'_> {
    let slice = match &column.values {
        Values::Text { offsets, data } => Column::bytes(&offsets[start..=end], data),
        Values::Int(ints) => Column::new(&ints[start..end]),
        Values::Float(floats) => Column::new(&floats[start..end]),
    };
    match column.validity() {
        Some(bits) => slice.with_validity(Bitmap::new(bits, start)),
        None => slice,
    }
}

/// Passes each batch to `consume`. Of the bytes spilled, counts only those written meanwhile.
fn pull_groups(mut groups: Groups, consume: impl Fn(&Batch)) -> Outcome {
    let spilled_before = groups.stats().spilled_bytes();
    let mut longest_next = Duration::ZERO;
    while let Some(batch) =
        keep_longest(&mut longest_next, || groups.next_batch(BATCH_ROWS)).expect("the groups fit")
    {
        consume(&batch);
    }
    let stats = groups.stats();
    let spilled_bytes = stats.spilled_bytes() - spilled_before;
    Outcome { longest_next, spilled_bytes, depth: stats.depth(), ..Outcome::default() }
}

fn append(answer: &mut Table, batch: &Batch, case: Case) {
    assert_eq!(batch.columns().len(), answer.columns.len());
    for (nth, (array, column)) in batch.columns().iter().zip(&mut answer.columns).enumerate() {
        let is_key = nth < case.keys().len();
        for row in 0..batch.len() {
            column.push(match array.get(row) {
                Scalar::Null => Field::Null,
                Scalar::Bytes(text) => Field::Text(text),
                Scalar::Int(id) if is_key => Field::Int(id.try_into().expect("ids have 32 bits")),
                Scalar::Int(number) => Field::Float(number as f64),
                Scalar::UInt(number) => Field::Float(number as f64),
                Scalar::Float(number) => Field::Float(number),
                _ => panic!("no case has a column of this type"),
            });
        }
    }
}
