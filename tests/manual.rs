//! Runs the manual's examples as tests.

#[cfg(doctest)]
#[doc = include_str!("../docs/kinds.md")]
#[doc = include_str!("../docs/bumpalo.md")]
#[doc = include_str!("../docs/budgets.md")]
#[doc = include_str!("../docs/refusals.md")]
#[doc = include_str!("../docs/metering.md")]
#[doc = include_str!("../docs/pool.md")]
#[doc = include_str!("../docs/testing.md")]
#[cfg_attr(feature = "aggregate", doc = include_str!("../docs/aggregation.md"))]
mod manual {}
