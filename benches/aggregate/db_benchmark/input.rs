//! Generates db-benchmark's table, from a fixed seed.
//!
//! | Columns | Values |
//! |---|---|
//! | `id1`, `id2` | 100 strings such as `id042` |
//! | `id3` | `id` and ten digits; one value for every 100 rows |
//! | `id4`, `id5` | 1 to 100 |
//! | `id6` | Integers from 1; one value for every 100 rows |
//! | `v1`, `v2` | 1 to 5, and 1 to 15 |
//! | `v3` | Floats from 0 to 100, with six decimals |

use std::array;

use clap::ValueEnum;
use rand::{Rng, SeedableRng, rngs::SmallRng, seq::SliceRandom};

use super::table::{Column, Field, Table};

pub const IDS: [&str; 6] = ["id1", "id2", "id3", "id4", "id5", "id6"];
/// How many values each id with few groups has, and how many rows share a value of the others.
const GROUP_FACTOR: usize = 100;
const NULL_SHARE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Variant {
    /// Uniform keys in random order
    Random,
    /// The same rows, sorted by the keys of each case
    Sorted,
    /// Each key column skewed by Zipf's law, with an exponent of about 1
    Zipf,
    /// 5% of each column is NULL
    Nulls,
}

/// Which table a case reads.
#[derive(Clone, Copy, PartialEq)]
pub struct Input {
    variant: Variant,
    /// The index of the id that leads the sort order, if there is one. The others follow in turn.
    sorted_by: Option<usize>,
}

struct Row {
    ids: [i32; 6],
    v1: i32,
    v2: i32,
    v3: f64,
}

impl Input {
    /// db-benchmark sorts by `id1` to `id6`, which leaves `id3`, `id4` and `id6` nearly random.
    /// So a case that groups by one of those gets a table that is sorted by that column first.
    pub fn new(variant: Variant, first_key: &str) -> Self {
        let sorted_by = IDS.iter().position(|&id| id == first_key);
        Self { variant, sorted_by: sorted_by.filter(|_| variant == Variant::Sorted) }
    }

    pub fn name(self) -> String {
        match self.sorted_by {
            Some(id) => format!("sorted-{}", IDS[id]),
            None => super::name_of(self.variant),
        }
    }

    pub fn generate(self, rows: usize) -> Table {
        let mut rng = SmallRng::seed_from_u64(1);
        let (few, many) = (GROUP_FACTOR, rows.div_ceil(GROUP_FACTOR));
        let is_skewed = self.variant == Variant::Zipf;
        let ids = [few, few, many, few, few, many].map(|n| Ids::new(n, is_skewed, &mut rng));
        let draw_row = |_| Row {
            ids: array::from_fn(|id| ids[id].draw(&mut rng)),
            v1: rng.random_range(1..=5),
            v2: rng.random_range(1..=15),
            v3: f64::from(rng.random_range(0..100_000_000)) / 1e6,
        };
        let mut rows: Vec<_> = (0..rows).map(draw_row).collect();
        if let Some(first) = self.sorted_by {
            rows.sort_unstable_by(|a, b| (a.ids[first], &a.ids).cmp(&(b.ids[first], &b.ids)));
        }

        let names = IDS.into_iter().chain(["v1", "v2", "v3"]).map(String::from);
        let mut table = Table::new(names.map(|name| match name.as_str() {
            "id1" | "id2" | "id3" => (name, Column::text()),
            "v3" => (name, Column::float()),
            _ => (name, Column::int()),
        }));
        for Row { ids: [id1, id2, id3, id4, id5, id6], v1, v2, v3 } in rows {
            let (id1, id2, id3) = (label::<5>(id1), label::<5>(id2), label::<12>(id3));
            let mut fields = [
                Field::Text(&id1),
                Field::Text(&id2),
                Field::Text(&id3),
                Field::Int(id4),
                Field::Int(id5),
                Field::Int(id6),
                Field::Int(v1),
                Field::Int(v2),
                Field::Float(v3),
            ];
            if self.variant == Variant::Nulls {
                let nulls = fields.iter_mut().filter(|_| rng.random_bool(NULL_SHARE));
                nulls.for_each(|field| *field = Field::Null);
            }
            table.push(&fields);
        }
        table
    }
}

/// The distribution of one id column.
enum Ids {
    Uniform {
        count: i32,
    },
    /// The ids from the most frequent down. They are shuffled, so frequent ids are not neighbours.
    Zipf {
        by_rank: Vec<i32>,
        log_range: f64,
    },
}

impl Ids {
    fn new(count: usize, is_skewed: bool, rng: &mut SmallRng) -> Self {
        let count = i32::try_from(count).expect("the ids fit in 32 bits");
        if !is_skewed {
            return Self::Uniform { count };
        }
        let mut by_rank: Vec<_> = (1..=count).collect();
        by_rank.shuffle(rng);
        Self::Zipf { by_rank, log_range: f64::from(count).ln_1p() }
    }

    fn draw(&self, rng: &mut SmallRng) -> i32 {
        match self {
            Self::Uniform { count } => rng.random_range(1..=*count),
            Self::Zipf { by_rank, log_range } => {
                // With a uniform logarithm, rank k has a weight of ln(1 + 1/k), or about 1/k.
                let rank = (rng.random::<f64>() * log_range).exp() as usize;
                by_rank[rank.min(by_rank.len()) - 1]
            }
        }
    }
}

/// `id` and then `number`, padded with zeroes to `N` bytes in all.
fn label<const N: usize>(mut number: i32) -> [u8; N] {
    let mut text = [0; N];
    text[..2].copy_from_slice(b"id");
    for digit in text[2..].iter_mut().rev() {
        *digit = b'0' + (number % 10) as u8;
        number /= 10;
    }
    text
}
