//! Counts what the global allocator gives out, so that accounts can be charged for std's own types.
//!
//! This layer knows nothing of accounts. It reports bytes to a [`MeterLedger`], which `account`
//! implements.
//!
//! # Terms
//!
//! | Term | Means |
//! |---|---|
//! | Owner | Whom an allocation is counted for. Each owner has one ledger |
//! | Tag | The word that is stored with each allocation and holds its owner's address |
//! | Claim | A unit of an owner's reference count |
//! | Scope | A stretch of a thread's work in which new allocations get one owner |
//! | Batch | The bytes that a scope has counted and has not yet reported to the ledger |
//! | Safe point | A place outside the allocator, where locks and user code are allowed |
//! | Catch up | To do, at a safe point, the work that a ledger put off inside the allocator |
//! | Settle | To report the batch and then catch up |
//! | Backlog | The owners that are waiting to catch up or to be freed |
//!
//! # Files
//!
//! Read them in this order. Each imports only from those above it.
//!
//! | File | Holds |
//! |---|---|
//! | `errand` | A request for work, made inside the allocator and served at a safe point |
//! | `owner` | An owner, its ledger and its reference count |
//! | `current` | The thread's current owner and batch, and [`pause`] |
//! | `backlog` | The backlog, and the helper thread that empties it |
//! | `batch` | Counting bytes and reporting them |
//! | `scope` | [`Meter`], which starts and ends scopes |
//! | `allocator` | [`Metered`], which writes and reads the tags |
//! | `future` | A future whose every poll is a scope |
//!
//! # The path of one allocation
//!
//! 1. [`Meter::scope`] makes its owner the thread's current one.
//! 2. [`Metered`] allocates, writes the owner to the tag, and adds the size to the batch.
//! 3. When the batch passes [`BATCH`] bytes, it is reported from inside the allocator. If the
//!    ledger has to put work off (see `safe_point`), the owner joins the backlog.
//! 4. The scope settles when it ends.
//! 5. A free reads the tag. In a scope of the same owner the size is subtracted from the batch.
//!    Anywhere else it is reported at once.

mod allocator;
mod backlog;
mod batch;
mod current;
mod errand;
mod future;
mod owner;
mod scope;

pub use allocator::Metered;
pub(crate) use batch::{BATCH, settle, settle_frees};
pub(crate) use current::{pause, with_current_ledger};
pub(crate) use errand::Errand;
pub(crate) use future::meter_each_poll;
pub(crate) use owner::MeterLedger;
pub(crate) use scope::Meter;
pub use scope::unmetered;
