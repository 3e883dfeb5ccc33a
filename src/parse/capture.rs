//! Splits a stream of captures, or of plain `scontrol show job` output, into records.
//!
//! A record has no terminator. It ends at the next record or header, or at a blank line after its last keys.
//! The items do not depend on how the input is chunked.

use super::scontrol::{InputState, strip_margin};
use super::segment::{self, CaptureHeader, Segment, is_job_id};
use super::{Item, RecordError, capture_time, values};
use crate::model::Text;
use jiff::tz::TimeZone;
use memchr::{memchr, memchr_iter, memmem::Finder};
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::sync::LazyLock;
use std::time::Duration;

/// No line or record may be longer. Real records are below 10 KiB.
pub const MAX_RECORD: usize = 1 << 20;

/// How long a stream must be idle before its tail is emitted: a record with its last keys, one without, and
/// a header with no record yet, as while the controller is slow.
const IDLE_TIMEOUT_COMPLETE: Duration = Duration::from_millis(500);
const IDLE_TIMEOUT_PARTIAL: Duration = Duration::from_secs(3);
const IDLE_TIMEOUT_EMPTY: Duration = Duration::from_secs(10);

const MARKER: &[u8] = b"JOB DETAILS FOR JOB ";
static HEADER: LazyLock<Finder> = LazyLock::new(|| Finder::new(MARKER));
static STDOUT: LazyLock<Finder> = LazyLock::new(|| Finder::new("StdOut="));

/// A point between two records, with the state needed to resume there.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReaderCheckpoint {
    pub offset: u64,
    /// The number of line breaks before `offset`.
    line: u64,
    header: Option<CaptureHeader>,
    /// Inside a line that was too long.
    skipping: bool,
    /// The number of consecutive zero bytes before `offset`.
    #[serde(default)]
    zeros: usize,
    /// An unparsable capture date has been logged.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_bad_dates: bool,
}

pub struct CaptureReader {
    zone: TimeZone,
    checkpoint: ReaderCheckpoint,
    /// The bytes after `checkpoint`.
    unread: Vec<u8>,
}

impl CaptureReader {
    pub fn new(checkpoint: ReaderCheckpoint, zone: TimeZone) -> Self {
        Self { zone, checkpoint, unread: Vec::new() }
    }

    /// Where to resume: the end of the last complete record.
    pub fn checkpoint(&self) -> &ReaderCheckpoint {
        &self.checkpoint
    }

    /// Adds the items that `bytes` complete.
    pub fn push_bytes(&mut self, bytes: &[u8], items: &mut Vec<Item>) {
        self.unread.extend_from_slice(bytes);
        self.read_segments(InputState::MayGrow, items);
    }

    /// Adds what is left when the stream has ended.
    pub fn finish_stream(&mut self, items: &mut Vec<Item>) {
        self.read_segments(InputState::Final, items);
        items.extend(self.checkpoint.header.take().and_then(|header| header.to_gone_item()));
    }

    /// The item in the unterminated tail, and how long the stream must be idle before it is emitted.
    /// The tail is not consumed, so it is returned again if it grows.
    pub fn peek_tail(&self) -> Option<(Duration, Item)> {
        let record = strip_margin(&self.unread);
        if !starts_record(record) {
            let last_line = String::from_utf8_lossy(record);
            let is_banner = !last_line.contains(['=', '(']) && !last_line.contains("error");
            let idle_timeout = if is_unknown_job_error(&last_line) {
                Some(IDLE_TIMEOUT_COMPLETE)
            } else {
                is_banner.then_some(IDLE_TIMEOUT_EMPTY)
            };
            return idle_timeout.zip(self.checkpoint.header.as_ref()?.to_gone_item());
        }
        let record = &record[..HEADER.find(record).filter(|&at| has_last_keys(&record[..at])).unwrap_or(record.len())];
        let complete_lines = &record[..memchr::memrchr(b'\n', record).unwrap_or(0)];
        let idle_timeout = if has_last_keys(complete_lines) { IDLE_TIMEOUT_COMPLETE } else { IDLE_TIMEOUT_PARTIAL };
        let snapshot =
            segment::parse_snapshot(record, self.checkpoint.header.as_ref(), InputState::MayGrow, &self.zone).ok()?;
        // The submit time names the run, and follows the steps' exit code.
        let is_identifiable = snapshot.job.times.submit.is_some() || has_last_keys(record) || record.ends_with(b"\n\n");
        is_identifiable.then(|| (idle_timeout, snapshot.into()))
    }

    fn read_segments(&mut self, input_state: InputState, items: &mut Vec<Item>) {
        let mut unread = std::mem::take(&mut self.unread);
        let mut rest = &unread[..];
        let mut segments = Vec::new();
        while !rest.is_empty()
            && let Some(length) = self.read_segment(rest, input_state, &mut segments)
        {
            self.checkpoint.offset += length as u64;
            self.checkpoint.line += memchr_iter(b'\n', &rest[..length]).count() as u64;
            rest = &rest[length..];
        }
        segment::parse_all(segments, &self.zone, items);
        unread.drain(..unread.len() - rest.len());
        self.unread = unread;
    }

    /// Reads one record or one other line, and returns its length. `None` if more must arrive first.
    fn read_segment<'a>(
        &mut self,
        input: &'a [u8],
        input_state: InputState,
        segments: &mut Vec<Segment<'a>>,
    ) -> Option<usize> {
        let line_end = if input[0] == b'\n' { Some(1) } else { memchr(b'\n', input).map(|at| at + 1) };
        if self.checkpoint.skipping {
            return self.skip_long_line(input, line_end, input_state);
        }
        // A file that is truncated under its writer starts with a hole.
        if input[0] == 0 {
            let before = self.checkpoint.zeros;
            let length = input.iter().take_while(|&&b| b == 0).count();
            self.checkpoint.zeros = before.saturating_add(length);
            if before <= MAX_RECORD && self.checkpoint.zeros > MAX_RECORD {
                segments.push(self.build_damaged_segment(RecordError::ZeroRunTooLong));
            }
            return Some(length);
        }
        self.checkpoint.zeros = 0;
        if line_end.unwrap_or(input.len()) > MAX_RECORD {
            segments.push(self.build_damaged_segment(RecordError::LineTooLong));
            self.checkpoint.skipping = true;
            return Some(0);
        }
        let line_end = line_end.or((input_state == InputState::Final).then_some(input.len()))?;
        let line = strip_margin(&input[..line_end]);
        if line == b"\n" {
            return Some(line_end);
        }
        if let Some(at) = find_prefixed_job_id(line) {
            return Some(line_end - line.len() + at);
        }
        if !starts_record(line) {
            self.read_non_record_line(line.trim_ascii_end(), segments);
            return Some(line_end);
        }
        let margin = line_end - line.len();
        let (length, is_too_long) = measure_record(&input[margin..], input_state)?;
        segments.push(if is_too_long {
            self.build_damaged_segment(RecordError::TooLong)
        } else {
            Segment::Record {
                text: &input[margin..][..length],
                header: self.checkpoint.header.clone(),
                line: self.checkpoint.line + 1,
            }
        });
        if let Some(header) = &mut self.checkpoint.header {
            header.records = header.records.saturating_add(1);
        }
        Some(margin + length)
    }

    /// The next header may be at the end of such a line.
    fn skip_long_line(&mut self, input: &[u8], line_end: Option<usize>, input_state: InputState) -> Option<usize> {
        const TAIL_LENGTH: usize = 100;
        let Some(line_end) = line_end.or((input_state == InputState::Final).then_some(input.len())) else {
            return input.len().checked_sub(TAIL_LENGTH).filter(|&length| length > 0);
        };
        self.checkpoint.skipping = false;
        let last = line_end.saturating_sub(TAIL_LENGTH);
        Some(find_header(&input[last..line_end]).map_or(line_end, |(at, _)| last + at))
    }

    fn read_non_record_line(&mut self, line: &[u8], segments: &mut Vec<Segment>) {
        if line.is_empty() {
            return;
        }
        if let Some((_, id)) = find_header(line) {
            let next = CaptureHeader { id: Text::from_utf8_lossy(id), ..CaptureHeader::default() };
            segments.extend(
                self.checkpoint.header.replace(next).and_then(|header| header.to_gone_item()).map(Segment::Item),
            );
            return;
        }
        if line.starts_with(b"JobState=") {
            segments.push(self.build_damaged_segment(RecordError::MissingFirstLines));
        }
        let Some(header) = &mut self.checkpoint.header else { return };
        let line = str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Cow::from);
        if let Some(time) = line.strip_prefix("captured ") {
            (header.at, header.utc_offset) = capture_time::parse_capture_time(time, &self.zone)
                .map_or((None, None), |(at, offset)| (Some(at), offset));
            if header.at.is_none() && !std::mem::replace(&mut self.checkpoint.has_bad_dates, true) {
                let time = crate::util::text::quote_code(time);
                tracing::warn!(
                    "cannot read the date {time}, so waits and lost jobs may be missed: use `date -Iseconds`"
                );
            }
        } else if let Some(size) = line.strip_prefix("MaxRAM=") {
            header.memory = values::parse_size(size, 1);
            header.has_response |= header.memory.is_some();
        } else if is_unknown_job_error(&line) {
            segments.extend(header.to_gone_item().map(Segment::Item));
            header.has_response = true;
        } else if line.starts_with("JobState=") || line.contains("error") && !line.starts_with("sstat") {
            header.has_response = true;
        }
    }

    fn build_damaged_segment(&self, error: RecordError) -> Segment<'static> {
        Segment::Item(Item::Damaged { line: self.checkpoint.line + 1, error })
    }
}

/// scontrol's errors for a job, and for a task, that it does not know.
fn is_unknown_job_error(line: &str) -> bool {
    line.starts_with("slurm_load_jobs error: Invalid job id")
        || (line.starts_with("Job ") && line.ends_with(" not found"))
}

/// Where a line's header starts, after any banner, and the job that it names.
fn find_header(line: &[u8]) -> Option<(usize, &[u8])> {
    let at = HEADER.find(line)?;
    let id = line[at + MARKER.len()..].trim_ascii();
    is_job_id(id).then_some((at, id))
}

fn starts_with_id(line: &[u8]) -> bool {
    line.get(..6).is_some_and(|key| key.eq_ignore_ascii_case(b"JobId="))
}

/// Where a record starts on a line with a prompt, a time or markup before it.
fn find_prefixed_job_id(line: &[u8]) -> Option<usize> {
    const NEXT_KEYS: [&[u8]; 5] = [b" JobName=", b" Name=", b" ArrayJobId=", b" HetJobId=", b" PackJobId="];
    let equals = memchr_iter(b'=', line).take(4).find(|&at| line[..at].ends_with(b"JobId"))?;
    let after_id = &line[equals + 1..][line[equals + 1..].iter().take_while(|b| b.is_ascii_digit()).count()..];
    Some(equals - "JobId".len())
        .filter(|&at| at > 0 && !starts_with_id(line) && NEXT_KEYS.iter().any(|key| after_id.starts_with(key)))
}

/// Some sites remove the first line, which leaves the user's.
fn starts_record(input: &[u8]) -> bool {
    let mut key_ends = memchr::memchr2_iter(b'=', b'\n', input).take(2).take_while(|&at| input[at] == b'=');
    starts_with_id(input) || key_ends.any(|at| input[..at].ends_with(b" GroupId"))
}

/// A batch job's last keys are its logs; any other's is its working directory.
fn has_last_keys(record: &[u8]) -> bool {
    let has_key = |key: &[u8]| memchr::memmem::find(record, key).is_some();
    STDOUT.find(record).is_some() || (has_key(b"BatchFlag=0") && has_key(b"WorkDir="))
}

/// The length of the record that `input` starts with, and whether the limit on size ended it.
fn measure_record(input: &[u8], input_state: InputState) -> Option<(usize, bool)> {
    let window = &input[..input.len().min(MAX_RECORD)];
    let is_end_of_input = input_state == InputState::Final && window.len() == input.len();
    let mut start = 0;
    let mut no_header_before = 0;
    let mut separator_count = 0;
    for end in memchr_iter(b'\n', window).map(|at| at + 1).chain(is_end_of_input.then_some(window.len())) {
        let line = strip_margin(&window[start..end]);
        // Free text can hold blank lines and headers, but a record with over 100 of them is taken to have ended.
        let mut has_record_ended = || {
            separator_count += 1;
            separator_count > 100 || has_last_keys(&window[..end])
        };
        if start > 0 && (starts_with_id(line) || (matches!(line, b"\n" | b"") && has_record_ended())) {
            return Some((start, false));
        }
        // One search covers many lines, but not the whole window: a stream may have no header at all.
        if no_header_before < end {
            let ahead = &window[start..window.len().min(end + 2048)];
            no_header_before = start + HEADER.find(ahead).unwrap_or(ahead.len());
        }
        if no_header_before < end
            && let Some((at, _)) = find_header(&window[start..end])
            && (has_record_ended() || is_capture_next(&window[end..], is_end_of_input || window.len() == MAX_RECORD)?)
        {
            return Some((start + at, false));
        }
        start = end;
    }
    if window.len() == MAX_RECORD {
        Some((start, !has_last_keys(&window[..start])))
    } else {
        is_end_of_input.then_some((window.len(), false))
    }
}

/// Whether what follows a header is a capture, and not the rest of a comment. `None` if that has not arrived.
fn is_capture_next(input: &[u8], is_end_of_input: bool) -> Option<bool> {
    let mut lines = input.split_inclusive(|&b| b == b'\n').filter(|line| line.ends_with(b"\n")).map(strip_margin);
    let next = lines.find(|line| *line != b"\n");
    next.map(|line| line.starts_with(b"captured ") || starts_with_id(line)).or(is_end_of_input.then_some(true))
}
