//! Parses Slurm's output into job snapshots.

mod accounting;
mod capture;
mod capture_time;
pub mod details;
mod error;
mod fields;
pub mod jobstats;
pub mod json;
pub mod limits;
pub mod mail_call;
pub mod sacct;
pub mod scheduler;
mod scontrol;
pub mod script;
mod segment;
pub mod squeue;
mod table;
pub mod usage;
pub mod values;

pub use accounting::derive_controller_reason;
pub use capture::{CaptureReader, ReaderCheckpoint};
pub use error::{JsonError, RecordError};

use crate::model::{Job, Snapshot, Text, Timestamp};
use jiff::tz::TimeZone;

/// Part of the error message for a file without records.
pub const EXPECTED_FORMATS: &str =
    "expected captures (\"JOB DETAILS FOR JOB …\") or the output of `scontrol show job` (\"JobId=… JobName=…\")";

#[derive(Clone, Debug, PartialEq)]
pub enum Item {
    Snapshot(Box<Snapshot>),
    /// A query for this job returned no record.
    UnknownJob {
        id: Text,
        at: Timestamp,
    },
    /// A record that was skipped.
    Damaged {
        line: u64,
        error: RecordError,
    },
}

impl Snapshot {
    /// For a record without a capture time: `at` is the latest time in the record.
    fn from_undated(job: Job, last_sched_eval: Option<Timestamp>) -> Self {
        let running_until = match (job.times.start, job.times.run_time) {
            (Some(start), Some(run_time)) if job.has_run() => Some(start + run_time),
            _ => None,
        };
        let ended = if job.state.get_phase() == crate::model::Phase::Ended { job.times.end } else { None };
        Self {
            at: job.times.submit.max(last_sched_eval).max(running_until).max(ended).unwrap_or_default(),
            is_dated: false,
            job,
        }
    }
}

impl From<Snapshot> for Item {
    fn from(snapshot: Snapshot) -> Self {
        Self::Snapshot(Box::new(snapshot))
    }
}

pub fn iter_snapshots(items: &mut [Item]) -> impl Iterator<Item = &mut Snapshot> {
    items.iter_mut().filter_map(|item| if let Item::Snapshot(snapshot) = item { Some(&mut **snapshot) } else { None })
}

/// A table or a JSON document, which cannot be streamed. `None` if `text` is neither.
pub fn parse_document(text: &str, zone: &TimeZone) -> Option<Result<Vec<Item>, JsonError>> {
    json::find_json(text).map(|json| json::parse_saved(json, zone)).or_else(|| table::parse_table(text, zone).map(Ok))
}

/// Whether a file that starts with `head` is one for [`document`], and not a stream of records.
pub fn is_document(head: &str) -> bool {
    let before = match ["JobId=", "GroupId="].iter().filter_map(|key| head.find(key)).min() {
        Some(first_record) => &head[..head[..first_record].rfind('\n').unwrap_or(first_record)],
        None => head,
    };
    json::find_json(before).is_some() || table::TableHeader::find_in_text(before).is_some()
}
