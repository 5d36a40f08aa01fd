//! SQL on memctx beside stock DataFusion. The arguments name the suites to run; the default is all.

mod concurrent;
mod engines;
mod group_by;
mod limits;
#[path = "../../tests/tpch/mod.rs"]
mod tpch;

use std::env;

#[global_allocator]
static HEAP: mimalloc::MiMalloc = mimalloc::MiMalloc;

const MIB: usize = 1 << 20;
const BATCH_ROWS: usize = 8192;
const PARTITIONS: usize = 4;

#[tokio::main]
async fn main() {
    let named: Vec<_> = env::args().skip(1).filter(|arg| !arg.starts_with("--")).collect();
    let wants = |suite: &str| named.is_empty() || named.iter().any(|name| name == suite);
    if wants("spilling") {
        group_by::spilling().await;
    }
    if wants("db-benchmark") {
        group_by::db_benchmark().await;
    }
    if wants("limits") {
        limits::run().await;
    }
    if wants("concurrent") {
        concurrent::run().await;
    }
}
