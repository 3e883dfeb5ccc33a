//! The record of a user's reruns. It is in their home, so that every watcher and command of theirs shares it.

use super::error::WorkerError;
use super::record::{Rerun, RerunRecord, Stage};
use crate::model::{Seconds, Timestamp};
use foldhash::HashSet;
use std::fs::{DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

/// A site's watcher cannot know a user's `XDG_STATE_HOME`.
const DIRECTORY: &str = ".local/state/jobherald";
const FILE_NAME: &str = "reruns.json";
const RETENTION: Seconds = Seconds::days(30);

/// Holds an exclusive lock, which the kernel releases if the process is killed.
pub struct Journal {
    pub records: Vec<RerunRecord>,
    directory: PathBuf,
    _lock: File,
}

impl Journal {
    /// Reads the records without the lock, and creates nothing.
    pub fn read_records(home: &Path) -> Result<Vec<RerunRecord>, WorkerError> {
        let directory = home.join(DIRECTORY);
        match std::fs::read(directory.join(FILE_NAME)) {
            Ok(bytes) => serde_json::from_slice(&bytes).map_err(|error| create_error(&directory, error.into())),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Err(error) => Err(create_error(&directory, error)),
        }
    }

    /// Blocks while another process has the journal open.
    pub fn open(home: &Path) -> Result<Self, WorkerError> {
        let directory = home.join(DIRECTORY);
        let acquire_lock = || {
            DirBuilder::new().recursive(true).mode(0o700).create(&directory)?;
            let lock = File::create(directory.join("reruns.lock"))?;
            match lock.lock() {
                // Lustre may be mounted without locks. Slurm still refuses to requeue a pending job.
                Err(error) if error.kind() != ErrorKind::Unsupported => Err(error),
                _ => Ok(lock),
            }
        };
        let lock = acquire_lock().map_err(|error| create_error(&directory, error))?;
        Ok(Self { records: Self::read_records(home)?, directory, _lock: lock })
    }

    /// Saves `reruns` in place of any earlier records of the same runs.
    pub fn add_records(&mut self, reruns: &[Rerun], stage: &Stage, now: Timestamp) -> Result<(), WorkerError> {
        self.remove_records(reruns);
        self.records.retain(|record| now - record.recorded_at < RETENTION);
        let create_record =
            |rerun: &Rerun| RerunRecord { rerun: rerun.clone(), recorded_at: now, stage: stage.clone() };
        self.records.extend(reruns.iter().map(create_record));
        self.save_records()
    }

    pub fn remove_records(&mut self, reruns: &[Rerun]) {
        let runs: HashSet<_> = reruns.iter().map(|rerun| &rerun.run).collect();
        self.records.retain(|record| !runs.contains(&record.rerun.run));
    }

    /// Replaces the file atomically.
    pub fn save_records(&self) -> Result<(), WorkerError> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.directory)?;
            file.write_all(&serde_json::to_vec(&self.records)?)?;
            file.as_file().sync_all()?;
            file.persist(self.directory.join(FILE_NAME))?;
            File::open(&self.directory)?.sync_all()
        };
        write().map_err(|error| create_error(&self.directory, error))
    }
}

fn create_error(directory: &Path, error: io::Error) -> WorkerError {
    WorkerError::Journal { path: directory.join(FILE_NAME).display().to_string(), cause: error.to_string() }
}
