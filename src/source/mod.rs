//! Reads job snapshots from captures, from Slurm's commands, or from slurmrestd.

mod build;
pub mod capture;
mod error;
pub mod slurm;
mod state;

pub use build::{ClusterConnection, ResumeState, build_source, connect_cluster};
pub use error::SourceError;
pub use state::SourceState;

use crate::host::Clock;
use crate::model::{Seconds, Text, Timestamp};
use crate::parse::Item;
use crate::track::SnapshotBatch;
pub use capture::Position;
use serde::{Deserialize, Serialize};
use std::path::Path;
use tokio::sync::{mpsc, oneshot};

/// A producer of job snapshots.
pub trait Source {
    /// Starts sending batches to `context`, until its channel closes or, with `once`, the source is up to date.
    fn spawn_tasks(
        self: Box<Self>,
        context: SourceContext,
        tasks: &mut tokio::task::JoinSet<()>,
    ) -> std::io::Result<()>;
}

/// One message from a source. All of it is committed together.
#[derive(Default)]
pub struct Batch {
    pub source: Text,
    pub snapshots: SnapshotBatch,
    /// New positions of capture files. `None` for a deleted file.
    pub files: Vec<(String, Option<Position>)>,
    /// The new cursor. Once a source has one, its transitions are emitted as events.
    pub cursor: Option<Cursor>,
    /// Set on the last batch of a poll.
    pub poll_result: Option<Result<(), SourceError>>,
    /// The number of unread bytes in the current file.
    pub bytes_behind: u64,
    pub committed: Option<oneshot::Sender<()>>,
}

/// How far a source has been read. Its fields are private to the sources.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cursor {
    accounted_until: Timestamp,
    /// When accounting began to fail, and when it last did.
    outage: Option<(Timestamp, Timestamp)>,
    /// The time range of one accounting query, after a wider query failed (`MaxQueryTimeRange`).
    window: Option<Seconds>,
    /// When this source was first polled. Accounting rows that ended earlier are not reported.
    first_poll_at: Option<Timestamp>,
    /// Job ids whose accounting row is overdue, and since when.
    awaited_rows: std::collections::BTreeMap<Text, Timestamp>,
}

/// The parameters that every source is started with.
#[derive(Clone)]
pub struct SourceContext {
    pub name: Text,
    pub cluster: Option<Text>,
    pub zone: jiff::tz::TimeZone,
    pub clock: Clock,
    pub cursor: Option<Cursor>,
    pub from_start: bool,
    /// Read the available input, then stop.
    pub once: bool,
    pub batches: mpsc::Sender<Batch>,
}

impl SourceContext {
    fn create_batch(&self, items: Vec<Item>, is_baseline: bool) -> Batch {
        Batch {
            source: self.name.clone(),
            snapshots: SnapshotBatch { items, cluster: self.cluster.clone(), is_baseline, listing: None },
            ..Batch::default()
        }
    }

    fn is_first_read(&self) -> bool {
        self.cursor.is_none() && !self.from_start
    }
}

/// Logs the skipped records and returns their count.
pub fn log_skipped_records(path: &Path, items: &[Item]) -> usize {
    const MAX_LOGGED: usize = 20;
    let mut count = 0;
    for item in items {
        if let Item::Damaged { line, error } = item {
            count += 1;
            if count <= MAX_LOGGED {
                tracing::warn!(
                    "{}:{line}: skipped a record: {error}",
                    crate::util::text::sanitize_text(&path.to_string_lossy())
                );
            }
        }
    }
    if count > MAX_LOGGED {
        tracing::warn!(
            "{}: skipped {} more",
            crate::util::text::sanitize_text(&path.to_string_lossy()),
            count - MAX_LOGGED
        );
    }
    count
}
