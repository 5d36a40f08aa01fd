//! The result is what a `BTreeMap` gives, wherever the spills fall.

use std::collections::{BTreeMap, BTreeSet};

use memctx::aggregate::{
    Aggregator, Concat, Count, CountDistinct, Error, First, Last, List, MIN_LIMIT, Min, Optional,
    Sum,
};
use rand::{Rng, SeedableRng, rngs::SmallRng};

use crate::{
    heap::{off_the_heap, uncounted},
    support::{MIB, TestStorage, scaled, seeded},
};

type Rows = Vec<(Vec<u8>, Vec<u8>)>;

fn grouped(rows: &Rows) -> BTreeMap<&[u8], Vec<&[u8]>> {
    let mut model = BTreeMap::<_, Vec<_>>::new();
    rows.iter().for_each(|(key, value)| model.entry(&key[..]).or_default().push(&value[..]));
    model
}

#[test]
fn order_survives_a_spill_at_every_position() -> Result<(), Error> {
    let rows: Rows =
        (0..500).map(|row| (vec![b'k'; row * row % 23], row.to_string().into())).collect();
    for position in 0..=rows.len() {
        let mut model = grouped(&rows);
        off_the_heap(1, || {
            let aggregate = (First::<[u8]>::new(), Last::<[u8]>::new(), Concat::new("+"));
            let mut operator =
                seeded::<[u8], _>(aggregate, MIN_LIMIT).storage(TestStorage::default()).build()?;
            let mut rows =
                rows.iter().map(|(key, value)| (&key[..], (&value[..], &value[..], &value[..])));
            operator.push_batch(rows.by_ref().take(position))?;
            operator.spill()?;
            operator.push_batch(rows)?;
            let mut groups = operator.finish();
            while let Some((key, (first, last, all))) = groups.next_group()? {
                uncounted(|| {
                    let values = model.remove(key).expect("each key once");
                    assert_eq!((first, last), (values[0], values[values.len() - 1]));
                    assert_eq!(all, values.join(&b'+'));
                });
            }
            assert!(model.is_empty() && (position == 0 || groups.stats().spills() > 0));
            Ok::<(), Error>(())
        })?;
    }
    Ok(())
}

/// Rows whose number of keys, skew, clustering and sizes vary from one call to the next.
fn random_rows(random: &mut SmallRng) -> Rows {
    let keys = 1u32 << random.random_range(6..17);
    let (clustered, skewed) = (random.random_bool(0.3), random.random_bool(0.3));
    let longest: usize = 1 << random.random_range(0..7);
    (0..random.random_range(0..scaled(30_000) as u32))
        .map(|row| {
            let key = match () {
                () if skewed && random.random_bool(0.01) => 0,
                () if clustered => row / 5 % keys,
                () => random.random_range(0..keys),
            };
            let size =
                if random.random_bool(0.0005) { 5000 } else { random.random_range(0..=longest) };
            let key = key.to_string().repeat(if key % 512 == 511 { 400 } else { 1 });
            (key.into(), vec![random.random_range(b'a'..=b'e'); size])
        })
        .collect()
}

#[test]
fn random_rows_limits_spills_and_combinations_match_the_model() -> Result<(), Error> {
    for seed in 0..40 {
        let mut random = SmallRng::seed_from_u64(seed);
        let rows = random_rows(&mut random);
        let limit = [2 * MIN_LIMIT, MIB, 3 * MIB, 64 * MIB][random.random_range(0..4)];
        let new = |seed| {
            let aggregate = (
                Count,
                Sum::<u64>::new(),
                List::<[u8]>::new(),
                CountDistinct::<[u8]>::new(),
                Optional::new(Min::<[u8]>::new()),
            );
            Aggregator::<[u8], _>::builder(aggregate).limit(limit).seed(seed).build()
        };
        let mut operator = new(seed)?;
        for batch in rows.chunks(random.random_range(500..10_000)) {
            let batch = batch.iter().map(|(key, value)| {
                let value = &value[..];
                (
                    &key[..],
                    ((), value.len() as u64, value, value, Some(value).filter(|v| v.len() > 1)),
                )
            });
            if random.random_bool(0.2) {
                let mut other = new(random.random())?;
                other.push_batch(batch)?;
                operator.combine(other)?;
            } else {
                operator.push_batch(batch)?;
            }
            if random.random_bool(0.1) {
                operator.spill()?;
            }
        }

        let (mut groups, mut model) = (operator.finish(), grouped(&rows));
        while let Some((key, (count, bytes, list, distinct, least))) = groups.next_group()? {
            let values = model.remove(key).expect("each key once");
            assert_eq!(
                (count, bytes),
                (values.len() as u64, values.concat().len() as u64),
                "seed {seed}"
            );
            assert!(list.eq(values.iter().copied()), "seed {seed}");
            assert_eq!(distinct, BTreeSet::from_iter(&values).len() as u64, "seed {seed}");
            assert_eq!(
                least,
                values.into_iter().filter(|value| value.len() > 1).min(),
                "seed {seed}"
            );
        }
        assert!(model.is_empty() && groups.stats().peak() <= limit, "seed {seed}");
        assert_eq!(groups.stats().rows(), rows.len() as u64);
    }
    Ok(())
}

#[test]
fn a_fixed_seed_fixes_the_order_of_groups_and_the_default_does_not() -> Result<(), Error> {
    let order = |builder: memctx::aggregate::Builder<u32, ()>| {
        let mut operator = builder.build()?;
        operator.push_batch((0..50_000).map(|key| (key, ())))?;
        let (mut groups, mut keys) = (operator.finish(), Vec::new());
        while groups.next_batch(4096, |key, ()| keys.push(key))? {}
        Ok::<_, Error>(keys)
    };
    assert!(order(seeded((), MIB))? == order(seeded((), MIB))?);
    assert!(order(Aggregator::builder(()))? != order(Aggregator::builder(()))?);
    Ok(())
}
