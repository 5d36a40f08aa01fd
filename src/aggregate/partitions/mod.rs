//! Records divided by the hash of their keys: in pages while there is room, else on disk.
//!
//! A partition is a stream of records in the order that they were written. Its older bytes are in
//! runs and its newer ones in pages, and a record may cross from any page or run to the next.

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

// Old names, for `columns`.
pub(super) use self::{PartitionWriter as Writer, PieceHeader as Header, record::ParsedRecord};
