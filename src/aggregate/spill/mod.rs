//! Pages on disk.
//!
//! Each spill appends a *run* to the engine's file: a directory with an entry for each partition,
//! and then each partition's pages, as *frames*. Entries and frames carry checksums, and are
//! verified before any of their bytes are used. The format is private to the process.

mod file;
mod frame;
mod run;

pub(super) use self::{
    file::{Disk, SpillSettings},
    run::{READ_SIZE, RunCursor, Runs},
};
