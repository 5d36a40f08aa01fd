//! The cases through the row API, whose key and aggregate types are fixed at compile time.

use std::{array, hint::black_box, iter::repeat, ops::Range};

use memctx::{
    Account, Limit,
    aggregate::{Aggregate, Aggregator, Average, Count, Error, Key, Max, Min, Sum},
};

use super::{
    BATCH_ROWS, Case, Outcome, batches,
    table::{
        Column,
        Field::{self, Float, Int, Text},
        Table, Values,
    },
};
use crate::timing::keep_longest;

pub fn run(case: Case, input: &Table, limit: usize, answer: Option<&mut Table>) -> Outcome {
    match answer {
        Some(answer) => run_into(case, input, limit, |row| answer.push(row)),
        None => run_into(case, input, limit, |row| _ = black_box(row)),
    }
}

fn run_into(case: Case, input: &Table, limit: usize, mut out: impl FnMut(&[Field<'_>])) -> Outcome {
    let [id1, id2, id3, id4, id5, id6, v1, v2, v3] = &input.columns[..] else {
        panic!("the input has nine columns");
    };
    let run = Run { rows: input.rows(), limit };
    let (sum, average) = (Sum::<i64>::new, Average::<i64>::new);
    match case {
        Case::Q1 => run.aggregate::<[u8], _>(
            sum(),
            |op, rows| op.push_batch(id1.texts(rows.clone()).zip(widened(v1, rows))),
            |key, sum| out(&[Text(key), Float(sum as f64)]),
        ),
        Case::Q2 => {
            let mut joined = JoinedKeys::new([id1, id2]);
            run.aggregate::<[u8], _>(
                sum(),
                |op, rows| op.push_batch(joined.join(rows.clone()).zip(widened(v1, rows))),
                |key, sum| {
                    let [a, b] = split([id1, id2], key);
                    out(&[a, b, Float(sum as f64)]);
                },
            )
        }
        Case::Q3 => run.aggregate::<[u8], _>(
            (sum(), Average::<f64>::new()),
            |op, rows| {
                let values = widened(v1, rows.clone()).zip(v3.floats(rows.clone()));
                op.push_batch(id3.texts(rows).zip(values))
            },
            |key, (sum, mean)| out(&[Text(key), Float(sum as f64), Float(mean)]),
        ),
        Case::Q4 => run.aggregate::<i32, _>(
            (average(), average(), Average::<f64>::new()),
            |op, rows| op.push_batch(id4.ints(rows.clone()).zip(triples([v1, v2, v3], rows))),
            |key, (a, b, c)| out(&[Int(key), Float(a), Float(b), Float(c)]),
        ),
        Case::Q5 => run.aggregate::<i32, _>(
            (sum(), sum(), Sum::<f64>::new()),
            |op, rows| op.push_batch(id6.ints(rows.clone()).zip(triples([v1, v2, v3], rows))),
            |key, (a, b, c)| out(&[Int(key), Float(a as f64), Float(b as f64), Float(c)]),
        ),
        Case::Q7 => run.aggregate::<[u8], _>(
            (Max::<i32>::new(), Min::<i32>::new()),
            |op, rows| {
                let values = v1.ints(rows.clone()).zip(v2.ints(rows.clone()));
                op.push_batch(id3.texts(rows).zip(values))
            },
            |key, (max, min)| out(&[Text(key), Float(max.into()), Float(min.into())]),
        ),
        Case::Q10 => {
            let ids = [id1, id2, id3, id4, id5, id6];
            let mut joined = JoinedKeys::new(ids);
            run.aggregate::<[u8], _>(
                (Sum::<f64>::new(), Count),
                |op, rows| {
                    op.push_batch(joined.join(rows.clone()).zip(v3.floats(rows).zip(repeat(()))))
                },
                |key, (sum, count)| {
                    let [a, b, c, d, e, f] = split(ids, key);
                    out(&[a, b, c, d, e, f, Float(sum), Float(count as f64)]);
                },
            )
        }
    }
}

fn widened(column: &Column, rows: Range<usize>) -> impl Iterator<Item = i64> {
    column.ints(rows).map(i64::from)
}

fn triples(
    [v1, v2, v3]: [&Column; 3],
    rows: Range<usize>,
) -> impl Iterator<Item = (i64, i64, f64)> {
    let pairs = widened(v1, rows.clone()).zip(widened(v2, rows.clone()));
    pairs.zip(v3.floats(rows)).map(|((a, b), c)| (a, b, c))
}

struct Run {
    rows: usize,
    limit: usize,
}

impl Run {
    /// Calls `push` with each batch of row numbers, and then `visit` with each group.
    #[inline(never)]
    fn aggregate<K: Key + ?Sized, G: Aggregate>(
        self,
        function: G,
        mut push: impl FnMut(&mut Aggregator<K, G>, Range<usize>) -> Result<(), Error>,
        mut visit: impl for<'s> FnMut(K::Ref<'s>, G::Output<'s>),
    ) -> Outcome {
        let server = Account::new("server", Limit::hard(2 * self.limit));
        let builder = Aggregator::<K, G>::builder(function).parent(&server).limit(self.limit);
        let mut aggregator = builder.build().expect("the limit is at least the minimum");
        let mut outcome = Outcome::default();
        for rows in batches(0..self.rows) {
            keep_longest(&mut outcome.longest_push, || push(&mut aggregator, rows))
                .expect("the rows are accepted");
        }
        let mut groups = aggregator.finish();
        while keep_longest(&mut outcome.longest_next, || groups.next_batch(BATCH_ROWS, &mut visit))
            .expect("the groups fit")
        {}
        let (spilled_bytes, depth) = (groups.stats().spilled_bytes(), groups.stats().depth());
        Outcome { peak: server.peak(), spilled_bytes, depth, ..outcome }
    }
}

/// No string in a key column has more bytes.
const LONGEST_ID: usize = 16;

/// Joins several columns into one byte key for each row, a batch at a time. This work is timed.
///
/// A string is written as one byte of length and then its bytes, and an integer as four bytes.
struct JoinedKeys<'t, const N: usize> {
    columns: [&'t Column; N],
    bytes: Vec<u8>,
    offsets: Vec<usize>,
}

impl<'t, const N: usize> JoinedKeys<'t, N> {
    fn new(columns: [&'t Column; N]) -> Self {
        Self { columns, bytes: Vec::new(), offsets: Vec::new() }
    }

    fn join(&mut self, rows: Range<usize>) -> impl Iterator<Item = &[u8]> {
        self.bytes.resize(rows.len() * N * (1 + LONGEST_ID), 0);
        self.offsets.resize(rows.len() + 1, 0);
        let (bytes, mut end) = (&mut self.bytes[..], 0);
        for (row, offset) in rows.zip(&mut self.offsets[1..]) {
            for column in self.columns {
                let room = &mut bytes[end..][..1 + LONGEST_ID];
                end += match &column.values {
                    Values::Text { offsets, data } => {
                        let text = &data[offsets[row] as usize..];
                        let len = (offsets[row + 1] - offsets[row]) as usize;
                        assert!(len <= LONGEST_ID, "ids are short");
                        room[0] = len as u8;
                        // A copy of a fixed size is quicker. The next field overwrites its excess.
                        match text.first_chunk::<LONGEST_ID>() {
                            Some(padded) => room[1..].copy_from_slice(padded),
                            None => room[1..=len].copy_from_slice(&text[..len]),
                        }
                        1 + len
                    }
                    Values::Int(ints) => {
                        room[..4].copy_from_slice(&ints[row].to_ne_bytes());
                        4
                    }
                    Values::Float(_) => unreachable!("no key is a float"),
                };
            }
            *offset = end;
        }
        self.offsets.windows(2).map(|at| &self.bytes[at[0]..at[1]])
    }
}

/// Takes apart a key that [`JoinedKeys`] made from `columns`.
fn split<'k, const N: usize>(columns: [&Column; N], mut key: &'k [u8]) -> [Field<'k>; N] {
    array::from_fn(|nth| match columns[nth].values {
        Values::Text { .. } => {
            let (text, rest) = key[1..].split_at(key[0].into());
            key = rest;
            Text(text)
        }
        Values::Int(_) => {
            let (bytes, rest) = key.split_first_chunk().expect("the key is whole");
            key = rest;
            Int(i32::from_ne_bytes(*bytes))
        }
        Values::Float(_) => unreachable!("no key is a float"),
    })
}
