//! Drives the row API with rows, spills, combinations and a greedy sibling, against a `BTreeMap`.

use std::collections::{BTreeMap, BTreeSet};

use arbitrary::{Arbitrary, Unstructured};
use memctx::{
    Account, Limit,
    aggregate::{
        Aggregator, Concat, CountDistinct, Error, First, Last, MIN_LIMIT, Min, Optional, Sum,
    },
};

/// The most steps of a script that are run, since each may build an operator or write a file.
const MOST_STEPS: usize = 12;
/// A group this small fits whatever the sibling holds, so no error is excused.
const SMALL_GROUP: usize = 4 << 10;

#[derive(Arbitrary, Debug)]
struct Script {
    seed: u64,
    extra_limit: u16,
    batch: u8,
    steps: Vec<Step>,
}

#[derive(Arbitrary, Debug)]
enum Step {
    Push(Rows),
    Combine(Rows),
    Spill,
    /// The sibling takes all spare memory, and asks for more.
    Squeeze,
    Relax,
}

/// Many rows from a few bytes of input.
#[derive(Arbitrary, Debug)]
struct Rows {
    first: u16,
    stride: u8,
    count: u16,
    key_repeats: u8,
    value: Vec<u8>,
    number: i64,
}

type Row = (Vec<u8>, Vec<u8>, i64);

impl Rows {
    fn expand(&self, budget: &mut usize) -> Vec<Row> {
        let rows = (0..self.count % 8192).map(|row| {
            let key = self.first.wrapping_add(row.wrapping_mul(self.stride.into()));
            let value = &self.value[..usize::from(row) % (self.value.len() + 1)];
            (key.to_le_bytes().repeat(self.key_repeats.into()), value.to_vec(), self.number)
        });
        rows.take_while(|(key, value, _)| {
            *budget = budget.saturating_sub(64 + key.len() + value.len());
            *budget > 0
        })
        .collect()
    }
}

type Functions =
    (Sum<i128>, First<i64>, Last<[u8]>, Optional<Min<[u8]>>, Concat, CountDistinct<[u8]>);

fn push(aggregator: &mut Aggregator<[u8], Functions>, rows: &[Row]) -> Result<(), Error> {
    aggregator.push_batch(rows.iter().map(|(key, value, number)| {
        let (value, filled) = (&value[..], Some(&value[..]).filter(|value| !value.is_empty()));
        (&key[..], ((*number).into(), *number, value, filled, value, value))
    }))
}

fn run(script: &Script, mut budget: usize, rows: &mut Vec<Row>) -> Result<(), Error> {
    let limit = MIN_LIMIT + 32 * usize::from(script.extra_limit);
    let parent = Account::new("query", Limit::hard(limit));
    let builder = |seed| Aggregator::builder(Functions::default()).seed(seed).limit(limit);
    let mut aggregator = builder(script.seed).parent(&parent).build()?;
    let mut sibling = parent.reservation();
    for step in script.steps.iter().take(MOST_STEPS) {
        let start = rows.len();
        match step {
            Step::Push(more) => {
                rows.extend(more.expand(&mut budget));
                push(&mut aggregator, &rows[start..])?;
            }
            Step::Combine(more) => {
                rows.extend(more.expand(&mut budget));
                let mut other = builder(start as u64).build()?;
                push(&mut other, &rows[start..])?;
                aggregator.combine(other)?;
            }
            Step::Spill => aggregator.spill()?,
            Step::Squeeze => {
                sibling.try_grow(parent.available())?;
                assert!(sibling.try_grow(limit).is_err());
            }
            Step::Relax => sibling.shrink(sibling.size()),
        }
    }

    let (mut groups, mut model) = (aggregator.finish(), grouped(rows));
    let batch = usize::from(script.batch) + 1;
    while groups.next_batch(batch, |key, (sum, first, last, least, joined, distinct)| {
        let (values, numbers) = model.remove(key).expect("each key comes once");
        assert_eq!(sum, numbers.iter().map(|&number| i128::from(number)).sum());
        assert_eq!((first, Some(&last)), (numbers[0], values.last()));
        assert_eq!(least, values.iter().copied().filter(|value| !value.is_empty()).min());
        assert_eq!(joined, values.concat());
        assert_eq!(distinct, BTreeSet::from_iter(values).len() as u64);
    })? {}
    assert!(model.is_empty() && parent.peak() <= limit);
    drop((groups, sibling));
    assert_eq!(parent.used(), 0);
    Ok(())
}

/// A group's values and numbers.
type Group<'a> = (Vec<&'a [u8]>, Vec<i64>);

fn grouped(rows: &[Row]) -> BTreeMap<&[u8], Group<'_>> {
    let mut model = BTreeMap::<_, Group<'_>>::new();
    for (key, value, number) in rows {
        let (values, numbers) = model.entry(&key[..]).or_default();
        values.push(value);
        numbers.push(*number);
    }
    model
}

/// Runs the script in `bytes`, on rows whose keys and values take about `most_bytes` at most.
pub fn check(bytes: &[u8], most_bytes: usize) {
    let Ok(script) = Script::arbitrary_take_rest(Unstructured::new(bytes)) else { return };
    let mut rows = Vec::new();
    if let Err(error) = run(&script, most_bytes, &mut rows) {
        let largest = grouped(&rows).values().map(|(values, _)| values.concat().len()).max();
        let too_large = matches!(error, Error::GroupTooLarge { .. } | Error::RowTooLarge { .. });
        assert!(too_large && largest > Some(SMALL_GROUP), "{error}");
    }
}
