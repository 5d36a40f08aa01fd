//! Removes the shuffle files of a task that did not succeed.
//!
//! A writer that is stopped closes its files properly, so they look whole. A reader prefers any
//! file of the right name on its own executor, and task numbers start again when a stage is run
//! again. So a later stage could read such a file in place of the real one, and lose rows.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ballista_core::execution_plans::create_shuffle_path;

use crate::jobs::Stage;

/// Dropping it removes the task's files, unless they are to be kept.
#[derive(Debug)]
pub(crate) struct Output {
    work_dir: String,
    stage: Stage,
    task: usize,
    is_kept: AtomicBool,
}

impl Output {
    pub(crate) fn new(work_dir: &str, stage: Stage, task: usize) -> Self {
        Self { work_dir: work_dir.to_owned(), stage, task, is_kept: AtomicBool::new(false) }
    }

    pub(crate) fn keep(&self) {
        self.is_kept.store(true, Relaxed);
    }
}

impl Drop for Output {
    /// This looks for one file in each partition's folder. The sort-based writer needs no such
    /// care, since it makes its file only when it has all the rows.
    fn drop(&mut self) {
        if *self.is_kept.get_mut() {
            return;
        }
        let ((job, stage), task) = (&self.stage, Some(self.task as u64));
        let folders =
            fs::read_dir(Path::new(&self.work_dir).join(job.as_str()).join(stage.to_string()));
        let names = folders.into_iter().flatten().flatten().map(|folder| folder.file_name());
        for partition in names.filter_map(|name| name.to_str()?.parse().ok()) {
            if let Ok(file) =
                create_shuffle_path(&self.work_dir, job, *stage, partition, task, false)
            {
                // Most partitions were not this task's, and have no such file.
                let _ = fs::remove_file(file);
            }
        }
    }
}
