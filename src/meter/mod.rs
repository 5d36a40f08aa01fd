//! Counting what the global allocator gives out. This layer knows nothing of accounts: it reports
//! to a [`Ledger`].
//!
//! | Term | Means | File |
//! |---|---|---|
//! | Owner | Whom an allocation is counted for. Its address is stored with the allocation | `owner`, `allocator` |
//! | Scope | A stretch of a thread's work in which new allocations get one owner | `scope`, `future` |
//! | Batch | The bytes that a scope has counted and has not yet reported | `scope` |
//! | Backlog | The owners whose ledgers put work off inside the allocator (see `safe_point`) | `backlog`, `errand` |

mod allocator;
mod backlog;
mod errand;
mod future;
mod owner;
mod scope;

pub use allocator::Metered;
pub(crate) use errand::Errand;
pub(crate) use future::meter_each_poll;
pub(crate) use owner::{Ledger, Meter};
pub use scope::unmetered;
pub(crate) use scope::{BATCH, pause, settle, settle_frees, with_current_ledger};
