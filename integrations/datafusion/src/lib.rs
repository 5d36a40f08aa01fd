#![doc = include_str!("../README.md")]
#![forbid(unsafe_code)]

mod arrow_pool;
mod buffer;
mod consumer;
mod datafusion_pool;
mod host;
mod limits;

pub use arrow_pool::ArrowPool;
pub use buffer::into_buffer;
pub use datafusion_pool::DataFusionPool;
pub use host::account_drawing_on;
