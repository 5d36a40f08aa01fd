//! The runtime of each session, unless the user has a producer of their own.

use std::env;
use std::path::PathBuf;
use std::sync::Arc;

use ballista_core::RuntimeProducer;
use ballista_executor::executor_process::ExecutorProcessConfig;
use datafusion::execution::DiskManager;
use datafusion::execution::cache::cache_manager::DEFAULT_METADATA_CACHE_LIMIT;
use datafusion::execution::disk_manager::DiskManagerMode;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;

/// Cached Parquet footers belong to no job, so the caches of all sessions together are held to the
/// limit divided by this.
const FOOTER_CACHE_SHARE: usize = 16;

/// Makes runtimes that spill into the executor's work directory, where jobs have `limit` bytes.
pub(crate) fn producer(config: &ExecutorProcessConfig, limit: usize) -> RuntimeProducer {
    let directory = config.work_dir.as_ref().map_or_else(env::temp_dir, PathBuf::from);
    let footers = limit / FOOTER_CACHE_SHARE / config.session_runtime_cache_capacity.max(1);
    Arc::new(move |_| {
        std::fs::create_dir_all(&directory)?;
        #[cfg(target_os = "linux")]
        let mode = DiskManagerMode::Custom(Arc::new(crate::spill_files::In(directory.clone())));
        #[cfg(not(target_os = "linux"))]
        let mode = DiskManagerMode::Directories(vec![directory.clone()]);
        RuntimeEnvBuilder::new()
            .with_disk_manager_builder(DiskManager::builder().with_mode(mode))
            .with_metadata_cache_limit(footers.min(DEFAULT_METADATA_CACHE_LIMIT))
            .build_arc()
    })
}
