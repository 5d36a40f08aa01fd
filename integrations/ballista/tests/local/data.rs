//! Tables as folders of Parquet files, which every process of the cluster can read.

#[path = "../../../datafusion/tests/tpch/mod.rs"]
pub mod tpch;

use std::fs::{self, File};
use std::path::Path;

use datafusion::arrow::array::RecordBatch;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::file::properties::WriterProperties;
use datafusion::prelude::SessionContext;

/// A scan holds one row group in each partition, so the groups are small enough for a small budget.
pub const GROUP_ROWS: usize = 32 << 10;

/// Writes the table `name` into the folder `tables`, as files of up to `batches_per_file` row
/// groups.
pub fn write(
    tables: &Path,
    name: &str,
    batches: impl IntoIterator<Item = RecordBatch>,
    batches_per_file: usize,
) {
    let (folder, mut batches) = (tables.join(name), batches.into_iter().peekable());
    fs::create_dir_all(&folder).unwrap();
    for number in 0.. {
        let Some(schema) = batches.peek().map(RecordBatch::schema) else { break };
        let file = File::create(folder.join(format!("{number}.parquet"))).unwrap();
        let properties = WriterProperties::builder().set_dictionary_page_size_limit(64 << 10);
        let mut writer = ArrowWriter::try_new(file, schema, Some(properties.build())).unwrap();
        for batch in batches.by_ref().take(batches_per_file) {
            writer.write(&batch).unwrap();
            writer.flush().unwrap();
        }
        writer.close().unwrap();
    }
}

pub async fn register(session: &SessionContext, tables: &Path) {
    for folder in fs::read_dir(tables).unwrap().map(|entry| entry.unwrap().path()) {
        let (name, path) =
            (folder.file_name().unwrap().to_str().unwrap(), folder.to_str().unwrap());
        session.register_parquet(name, path, Default::default()).await.unwrap();
    }
}
