//! Timestamped job records.

use super::{Job, Timestamp};

/// The record of a job at the time `at`.
#[derive(Clone, Debug, PartialEq)]
pub struct Snapshot {
    pub at: Timestamp,
    /// `at` comes from the source, and is not derived from the record.
    pub is_dated: bool,
    pub job: Job,
}
