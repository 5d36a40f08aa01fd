//! Records divided by the hash of their keys: in pages while there is room, and else on disk.
//!
//! A *partition* is a stream of records in the order that they were written. Its older bytes are in
//! runs on disk and its newer ones in pages, and a record may cross from any page or run to the
//! next. A *set* is the partitions that are written together, and its *fanout* is their number. A
//! *level* is all the sets of one input, once they are complete.
//!
//! | File, in reading order | Job |
//! |---|---|
//! | `record.rs` | The format of a record, and a cursor over records |
//! | `set.rs` | One set: its pages and runs, and the choice of pages to spill |
//! | `level.rs` | Complete sets, which threads can share |
//! | `store.rs` | An engine's budget, file and levels, from which a writer makes room |
//! | `writer.rs` | Appends records, and spills when a page is refused |
//! | `reader.rs` | Reads one partition back into a buffer |
//!
//! A flush appends records to [`Partitions`] through a [`PartitionWriter`]. When the input ends,
//! the set becomes part of a [`Level`]. An engine claims each [`Partition`] of the level, reads it
//! into a [`RecordBuffer`], and merges the buffer's [`Records`] into its table.

mod level;
mod reader;
mod record;
mod set;
mod store;
mod writer;

pub(super) use self::{
    level::{Level, SharedPartitions},
    reader::{Partition, RecordBuffer},
    record::{PieceHeader, Records, key_only, record, split_short},
    set::{Partitions, SHORT_RECORD},
    store::EngineStore,
    writer::PartitionWriter,
};
