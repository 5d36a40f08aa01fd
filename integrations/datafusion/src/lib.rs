#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod aggregate;
mod arrow_pool;
mod buffer;
mod consumer;
mod copy;
mod datafusion_pool;
mod host;
mod limits;
mod patience;
mod reclaim;
mod refusal;
mod session;
mod spill_turn;
mod spilling;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use aggregate::AggregateRule;
pub use arrow_pool::ArrowPool;
pub use buffer::into_buffer;
pub use datafusion_pool::DataFusionPool;
pub use host::account_drawing_on;
pub use session::{Admitted, Ticket, metered_runtime, session, session_from};

/// No lock here guards anything that a panic could leave half changed. An engine that has panicked
/// refuses all further calls by itself.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
