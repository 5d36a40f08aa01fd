//! Compares the column API with a plain map, on cases that are drawn at random.
//!
//! The `aggregate` fuzz target shares this module, so it uses only `memctx` and the standard
//! library.

mod choices;
mod digest;
mod expected;
mod hasher;
mod layout;
mod malformed;
mod pipeline;
mod query;
#[cfg(test)]
mod regressions;
mod table;
#[cfg(test)]
mod tests;
mod value;

pub use choices::Choices;
pub use pipeline::Outcome;

/// How large a case may be.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    pub most_rows: usize,
    /// The input ends early once its values have about this many bytes.
    pub most_bytes: usize,
    pub least_limit: usize,
    /// Whether the input must end with many groups, which makes it likely to fill the memory.
    pub has_many_groups: bool,
}

/// Draws a query, its input and a way to run it, and panics unless the results are those of a map.
pub fn check(choices: &mut Choices<'_>, scale: Scale) -> Outcome {
    let schema = query::Schema::draw(choices, scale);
    let table = table::Table::draw(choices, &schema, scale);
    let query = query::Query::draw(choices, schema, &table);
    pipeline::run(choices, &query, &table, scale)
}
