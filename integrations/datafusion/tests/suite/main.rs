//! One test binary, because each links the whole of DataFusion.

mod answers;
mod arrow_pool;
mod buffer;
mod datafusion_pool;
mod differential;
mod example;
mod host;
mod operator;
mod scripted;
mod session;
mod soft_limits;
mod spill_requests;
mod sql;
mod support;
#[path = "../tpch/mod.rs"]
mod tpch;
mod tpch_answers;

use std::sync::Arc;

use datafusion::execution::memory_pool::{MemoryConsumer, MemoryPool, MemoryReservation};
use memctx::Account;
use memctx_datafusion::DataFusionPool;

const MIB: usize = 1 << 20;

fn pool_over(account: &Account) -> Arc<dyn MemoryPool> {
    Arc::new(DataFusionPool::new(account.clone()))
}

/// A new consumer that holds `bytes`.
fn holding(
    pool: &Arc<dyn MemoryPool>,
    consumer: MemoryConsumer,
    bytes: usize,
) -> MemoryReservation {
    let reservation = consumer.register(pool);
    reservation.try_grow(bytes).unwrap();
    reservation
}

fn spiller(name: &str) -> MemoryConsumer {
    MemoryConsumer::new(name).with_can_spill(true)
}
