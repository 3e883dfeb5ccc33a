//! The segments of a capture stream, and how a header applies to its records.

use super::scontrol::{self, InputState};
use super::{Item, RecordError};
use crate::model::{Phase, Snapshot, Text, Timestamp, Trust, get_parent_id};
use crate::util::parallel::map_in_parallel;
use jiff::tz::{Offset, TimeZone};
use serde::{Deserialize, Serialize};

/// The lines above the records of one capture.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CaptureHeader {
    pub id: Text,
    pub at: Option<Timestamp>,
    pub utc_offset: Option<i32>,
    pub memory: Option<u64>,
    pub records: u32,
    /// Something other than a record explains why there is none.
    pub has_response: bool,
}

impl CaptureHeader {
    pub fn to_gone_item(&self) -> Option<Item> {
        (self.records == 0 && !self.has_response).then_some(Item::UnknownJob { id: self.id.clone(), at: self.at? })
    }
}

pub enum Segment<'a> {
    Item(Item),
    Record { text: &'a [u8], header: Option<CaptureHeader>, line: u64 },
}

/// Adds the segments' items, in order.
pub fn parse_all(segments: Vec<Segment>, zone: &TimeZone, items: &mut Vec<Item>) {
    items.extend(map_in_parallel(segments, |segment| match segment {
        Segment::Item(item) => item,
        Segment::Record { text, header, line } => parse_snapshot(text, header.as_ref(), InputState::Final, zone)
            .map_or_else(|error| Item::Damaged { line, error }, Item::from),
    }));
}

pub fn parse_snapshot(
    record: &[u8],
    header: Option<&CaptureHeader>,
    input_state: InputState,
    zone: &TimeZone,
) -> Result<Snapshot, RecordError> {
    let header_zone = header.and_then(|header| Offset::from_seconds(header.utc_offset?).ok()).map(TimeZone::fixed);
    let Snapshot { mut at, mut job, .. } =
        scontrol::parse_record(record, input_state, header_zone.as_ref().unwrap_or(zone))?;
    if let Some(header) = header {
        // An excerpt may omit ExitCode, but a capture that does is truncated.
        if job.outcome.exit.is_none() && job.state.get_phase() == Phase::Ended {
            return Err(RecordError::MissingExitCode);
        }
        job.is_single_task_query = header.id.contains('_').then_some(true);
        let queried_id = get_parent_id(&header.id);
        if job.id.is_empty() && header.records == 0 {
            job.id.clone_from(&header.id);
            if let Some((array, task)) = header.id.split_once('_') {
                job.array_job_id = Some(array.into());
                job.array_task_id = Some(task.into());
            }
        }
        if queried_id != job.id && queried_id != job.get_parent_id() {
            job.trust = Trust::Suspect;
        }
        // The usage block is of the queried job, not of its sibling tasks.
        if header.id == job.id || header.id == job.get_label() {
            job.usage.sampled_memory = header.memory;
        }
        at = header.at.unwrap_or(at);
    }
    if !is_job_id(job.id.as_bytes()) {
        return Err(RecordError::MissingJobId);
    }
    Ok(Snapshot { at, is_dated: header.is_some_and(|header| header.at.is_some()), job })
}

pub fn is_job_id(id: &[u8]) -> bool {
    id.first().is_some_and(u8::is_ascii_digit)
        && id.len() < 24
        && id.iter().all(|b| b.is_ascii_digit() || matches!(b, b'_' | b'+'))
}
