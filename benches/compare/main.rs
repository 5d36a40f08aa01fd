//! Measures memctx beside its peers, each in a fresh process, and prints Markdown tables.
//!
//! `cargo bench --bench compare [-- SECTION [WORKLOAD...]]`, where a section is `allocation` (which
//! also draws `docs/allocation.svg`), `threads`, `shared`, `json`, `pool`, `budgets`, `metering`,
//! `slab`, `space` or `instructions`. It needs Linux.

mod allocation;
mod budgets;
mod chart;
#[path = "../common/mod.rs"]
mod common;
mod instructions;
mod json;
mod metering;
mod pool;
mod process;
mod slab_suite;
mod space;
mod threads;

/// A section's name, what prints it, and what its child processes run.
type Section = (&'static str, fn(&[String]), fn(&[String]) -> Vec<f64>);

const SECTIONS: [Section; 10] = [
    ("allocation", allocation::report, allocation::child),
    ("threads", threads::report, threads::child),
    ("shared", threads::report_shared, threads::child),
    ("json", json::report, json::child),
    ("pool", pool::report, pool::child),
    ("budgets", budgets::report, budgets::child),
    ("metering", metering::report, metering::child),
    ("slab", slab_suite::report, slab_suite::child),
    ("space", space::report, space::child),
    ("instructions", instructions::report, instructions::child),
];

fn section(name: &str) -> Section {
    SECTIONS.into_iter().find(|section| section.0 == name).unwrap_or_else(|| {
        eprintln!("no section {name:?}; there are {:?}", SECTIONS.map(|section| section.0));
        std::process::exit(2)
    })
}

fn main() {
    let args: Vec<String> = std::env::args().skip(1).filter(|arg| arg != "--bench").collect();
    match &args[..] {
        [flag, name, rest @ ..] if flag == process::CHILD => {
            process::answer(&section(name).2(rest))
        }
        _ if cfg!(debug_assertions) => eprintln!("run this with `cargo bench`"),
        [name, filter @ ..] => section(name).1(filter),
        [] => SECTIONS.iter().for_each(|section| section.1(&[])),
    }
}
