//! Pages on disk.
//!
//! Each spill appends a *run* to the engine's file: a directory with an entry for each partition,
//! and then each partition's pages, as *frames*.
//!
//! ```text
//! | entry 0 | entry 1 | ... | frames of partition 0 | frames of partition 1 | ... |
//! ```
//!
//! Entries and frames carry checksums, and are verified before any of their bytes are used. The
//! format is private to the process.
//!
//! Read [`frame`] (one page on disk), then [`file`](mod@file) (the file and its quota), then
//! [`run`]. [`Runs::write`] writes a run. To read one partition, a [`RunCursor`] visits each run in
//! turn, looks the partition up in the directory, and reads its frames.

mod file;
mod frame;
mod run;

pub(super) use self::{
    file::{Disk, SpillSettings},
    run::{READ_SIZE, RunCursor, Runs},
};
