//! The input of the tracker.

use crate::model::{Text, Timestamp};
use crate::parse::Item;

/// The snapshots that a source read at one time.
#[derive(Default)]
pub struct SnapshotBatch {
    pub items: Vec<Item>,
    pub cluster: Option<Text>,
    /// It is from a source's first read: its jobs are tracked, and no event is emitted.
    pub is_baseline: bool,
    pub listing: Option<JobListing>,
}

/// Marks a batch that completes the list of its source's jobs.
pub struct JobListing {
    pub source: Text,
    pub at: Timestamp,
    /// Jobs that were last listed before this time are lost. `None` while accounting may still explain them.
    pub lost_before: Option<Timestamp>,
}
