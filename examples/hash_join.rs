//! Two operators of an async engine that share one budget: a hash join, and an aggregation.
//!
//! The aggregation runs first, takes most of the budget, and then idles until its result is wanted.
//! The join waits to be admitted, which wakes the aggregation to spill.
//!
//! The join matches orders to customers by e-mail address, ignoring case. Orders are hashed into
//! partitions, each a table in a context of its own. When the account refuses, or asks the operator
//! to spill, the largest partition moves to a file. The probe then takes one partition at a time.
//!
//! Run it with `cargo run --release --example hash_join`.

#![forbid(unsafe_code)]

use std::fs::File;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{BufRead, BufReader, BufWriter, Seek, Write};

use hashbrown::{DefaultHashBuilder, HashMap};
use memctx::aggregate::{Aggregator, Count};
use memctx::allocator_api2::{alloc::Allocator, vec::Vec as VecIn};
use memctx::{
    Account, AllocSet, Bump, Context, Family, Kind, Limit, OutOfMemory, Owned, Root, SpillFlag,
    VecExt,
};
use tokio::sync::{mpsc, oneshot};

type Error = Box<dyn std::error::Error + Send + Sync>;

/// Orders, as the customer's address and an amount.
type Batch = Vec<(String, u64)>;

const PARTITIONS: usize = 16;
const CUSTOMERS: u64 = 50_000;
const ORDERS: u64 = 200_000;
const BATCH_ROWS: u64 = 1000;
/// Enough for the keys of one batch and the table of one partition, so the join can always finish.
const JOIN_FLOOR: usize = 1 << 20;

/// Names the type of a table for any lifetime and allocator, so that an `Owned` can hold one beside
/// the context that its keys borrow from and still be `Send + 'static`.
struct Amounts;

impl Family for Amounts {
    type Of<'a, A: Allocator + Copy + 'a> = HashMap<&'a [u8], VecIn<u64, A>, DefaultHashBuilder, A>;
}

struct Table(Owned<Amounts>);

impl Table {
    /// A detached context has its origin's account but not its lifetime: it is dropped singly.
    fn new(origin: &Context) -> Result<Self, OutOfMemory> {
        let root = origin.detached("partition", AllocSet::new())?;
        Ok(Self(Owned::new(root, |arena| HashMap::new_in(arena))))
    }

    /// Adds a row, or on a refusal leaves the rows as they were.
    fn insert(&mut self, key: &[u8], amount: u64) -> Result<(), OutOfMemory> {
        self.0.with_mut(|arena, table| {
            if let Some(amounts) = table.get_mut(key) {
                return amounts.try_push(amount);
            }
            table.try_reserve(1)?;
            let mut amounts = VecIn::new_in(arena);
            amounts.try_push(amount)?;
            table.insert(arena.try_alloc_slice_copy(key)?, amounts);
            Ok(())
        })
    }

    fn get(&self, key: &[u8]) -> &[u64] {
        self.0.with(|_, table| table.get(key).map_or(&[][..], |amounts| amounts))
    }

    fn spill(&self) -> Result<SpillFile, Error> {
        let mut file = SpillFile(BufWriter::new(tempfile::tempfile()?));
        self.0.with(|_, table| {
            table.iter().try_for_each(|(key, amounts)| {
                amounts.iter().try_for_each(|&amount| file.append(key, amount))
            })
        })?;
        Ok(file)
    }
}

/// A line for each row. An engine would also charge the buffer, and write from a blocking thread.
struct SpillFile(BufWriter<File>);

impl SpillFile {
    fn append(&mut self, key: &[u8], amount: u64) -> Result<(), Error> {
        Ok(writeln!(self.0, "{amount} {}", str::from_utf8(key)?)?)
    }

    fn load(self, origin: &Context) -> Result<Table, Error> {
        let mut file = self.0.into_inner()?;
        file.rewind()?;
        let mut table = Table::new(origin)?;
        for line in BufReader::new(file).lines() {
            let line = line?;
            let (amount, key) = line.split_once(' ').ok_or("damaged spill file")?;
            table.insert(key.as_bytes(), amount.parse()?)?;
        }
        Ok(table)
    }
}

struct Build {
    origin: Root<AllocSet>,
    /// The partitions that are in memory and those that are not, by number.
    tables: HashMap<usize, Table>,
    files: HashMap<usize, SpillFile>,
    flag: SpillFlag,
}

impl Build {
    fn new(account: &Account) -> Result<Self, OutOfMemory> {
        let origin = Root::builder("build", AllocSet::new()).account(account).build()?;
        let tables = (0..PARTITIONS)
            .map(|partition| Ok((partition, Table::new(&origin)?)))
            .collect::<Result<_, OutOfMemory>>()?;
        Ok(Self { origin, tables, files: HashMap::new(), flag: account.spill_flag() })
    }

    fn insert(&mut self, key: &[u8], amount: u64) -> Result<(), Error> {
        let partition = partition_of(key);
        while let Some(table) = self.tables.get_mut(&partition) {
            match table.insert(key, amount) {
                Ok(()) => return Ok(()),
                Err(_refusal) => self.spill_largest()?,
            }
        }
        self.files.get_mut(&partition).expect("it was spilled").append(key, amount)
    }

    fn spill_largest(&mut self) -> Result<(), Error> {
        let largest = self.tables.iter().max_by_key(|(_, table)| table.0.context().held());
        if let Some((&partition, table)) = largest {
            self.files.insert(partition, table.spill()?);
            self.tables.remove(&partition);
        }
        self.flag.clear();
        Ok(())
    }
}

fn partition_of(key: &[u8]) -> usize {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(key) as usize % PARTITIONS
}

/// The join key for an address, in a context of any kind.
fn key_in<'a>(cx: &'a Context<impl Kind>, address: &str) -> Result<&'a [u8], OutOfMemory> {
    let mut key = VecIn::new_in(cx);
    key.try_extend_from_slice(address.as_bytes())?;
    key.make_ascii_lowercase();
    Ok(key.leak())
}

#[derive(Debug)]
struct Outcome {
    /// What each customer spent.
    totals: Vec<u64>,
    spilled: usize,
}

async fn join(query: Account, mut orders: mpsc::Receiver<Batch>) -> Result<Outcome, Error> {
    // The join waits here, while it holds nothing, and never again. So it cannot deadlock.
    let join = query.admit("join", Limit::NONE, JOIN_FLOOR).await?;
    // This floor keeps the tables from taking the room that the next batch's keys need.
    let floor = join.guaranteed_child("scratch", Limit::NONE, 128 << 10)?;
    let mut scratch = Root::builder("keys", Bump::new()).account(&floor).build()?;
    let mut build = Build::new(&join.child("build", Limit::NONE))?;

    loop {
        // The join hears a request to spill even while its input is slow to come.
        let batch = tokio::select! {
            biased;
            () = build.flag.requested() => {
                build.spill_largest()?;
                continue;
            }
            batch = orders.recv() => batch,
        };
        let Some(batch) = batch else { break };
        // A scope is reset when it ends, and leaves nothing behind to make this future `!Send`.
        scratch.scope(|cx| {
            batch
                .iter()
                .try_for_each(|(address, amount)| build.insert(key_in(cx, address)?, *amount))
        })?;
    }

    // The probe cannot spill, so the flag is dropped and others are asked instead. The tables in
    // memory go first, which frees the room to load the rest.
    let Build { origin, tables, files, flag } = build;
    drop(flag);
    let mut outcome = Outcome { totals: vec![0; CUSTOMERS as usize], spilled: files.len() };
    for (partition, table) in tables {
        probe(partition, &table, &mut outcome.totals);
    }
    for (partition, file) in files {
        probe(partition, &file.load(&origin)?, &mut outcome.totals);
    }
    Ok(outcome)
}

/// Idles until the number of groups is `wanted`, and spills whenever it is asked to. Returns that
/// number, and how often it was asked.
async fn idle(
    mut counts: Aggregator<u64, Count>,
    mut wanted: oneshot::Receiver<()>,
) -> Result<(u64, usize), Error> {
    let mut requests = 0;
    loop {
        tokio::select! {
            () = counts.spill_requested() => {
                counts.spill()?;
                requests += 1;
            }
            _ = &mut wanted => break,
        }
    }
    let mut groups = counts.finish();
    while groups.next_batch(8192, |_order, _count| {})? {
        // This needs no timeout, since the join finishes without waiting for this operator.
        groups.wait_for_memory().await?;
    }
    Ok((groups.stats().groups(), requests))
}

/// Scans the customers again for each partition. An engine would partition them once.
fn probe(partition: usize, table: &Table, totals: &mut [u64]) {
    for (customer, total) in totals.iter_mut().enumerate() {
        let key = format!("customer.{customer}@example.com").into_bytes();
        if partition_of(&key) == partition {
            *total += table.get(&key).iter().sum::<u64>();
        }
    }
}

/// The customer and amount of an order.
fn order(number: u64) -> (u64, u64) {
    (number * 7919 % CUSTOMERS, 1 + number % 997)
}

async fn scan(batches: mpsc::Sender<Batch>) {
    for first in (0..ORDERS).step_by(BATCH_ROWS as usize) {
        let rows = (first..first + BATCH_ROWS).map(order);
        let batch =
            rows.map(|(customer, amount)| (format!("Customer.{customer}@Example.com"), amount));
        if batches.send(batch.collect()).await.is_err() {
            return;
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), Error> {
    let mut expected = vec![0; CUSTOMERS as usize];
    for (customer, amount) in (0..ORDERS).map(order) {
        expected[customer as usize] += amount;
    }

    for (name, limit) in [
        ("no limit", Limit::NONE),
        ("hard limit", Limit::hard(3 << 20)),
        ("soft limit", Limit::soft(3 << 20)),
    ] {
        let query = Account::new(name, limit);
        let mut counts = Aggregator::builder(Count).parent(&query).build()?;
        counts.push_batch((0..ORDERS).map(|number| (number, ())))?;
        let held = counts.account().used() >> 10;
        let (want, wanted) = oneshot::channel();
        let aggregation = tokio::spawn(idle(counts, wanted));

        let (batches, orders) = mpsc::channel(2);
        tokio::spawn(scan(batches));
        let Outcome { totals, spilled } = tokio::spawn(join(query.clone(), orders)).await??;
        drop(want);
        let (groups, requests) = aggregation.await??;

        println!("{name}: peak {} KiB", query.peak() >> 10);
        println!("  the aggregation idled with {held} KiB; requests to spill: {requests}");
        println!("  the join spilled {spilled} of {PARTITIONS} partitions");
        assert!(totals == expected && groups == ORDERS, "wrong answer");
        assert_eq!(spilled > 0, limit != Limit::NONE);
        assert_eq!(query.used(), 0);
    }
    Ok(())
}
