//! Reads the new content of one capture file, and emits its unterminated last record after an idle timeout.

use super::position::{self, HEAD_BYTES, NANOS_PER_SECOND, Position};
use crate::host;
use crate::parse::{self, CaptureReader, Item};
use crate::source::{Batch, SourceContext, log_skipped_records};
use crate::util::text;
use crate::util::time::{DAY, HOUR};
use std::fs::{File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

const CHUNK_BYTES: u64 = 256 << 10;
/// On a network filesystem, another host's unflushed writes read as zeros for up to this long.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// Some filesystems store whole seconds, so within this interval a write may leave the mtime unchanged.
const MTIME_RESOLUTION: Duration = Duration::from_secs(3);
/// The process-wide limit on open handles to recently written files.
const MAX_OPEN_FILES: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum FileChange {
    None,
    Grown,
    /// The path now has another inode or other content.
    Replaced,
}

/// A handle on a file, counted against [`MAX_OPEN_FILES`].
struct FileHandle(File, #[expect(dead_code, reason = "only its count of references matters")] Arc<()>);

impl FileHandle {
    fn acquire_slot(file: File) -> Option<Self> {
        static OPEN: LazyLock<Arc<()>> = LazyLock::new(Arc::default);
        (Arc::strong_count(&OPEN) <= MAX_OPEN_FILES).then(|| Self(file, OPEN.clone()))
    }
}

pub struct FollowedFile {
    pub position: Position,
    pub next_poll: Instant,
    /// The file has been read to its end since its last change.
    pub is_at_end: bool,
    handle: Option<FileHandle>,
    changed_at: Instant,
    /// The item in the unterminated tail, and the deadline at which it is emitted.
    tail: Option<(Instant, Item)>,
    zeros_since: Option<Instant>,
}

impl Default for FollowedFile {
    fn default() -> Self {
        Self::resume_reading(Position::default())
    }
}

/// Converts an mtime in nanoseconds to an `Instant` that is at most one hour old.
fn convert_to_instant(modified: i64) -> Instant {
    let age = (super::get_system_nanos().saturating_sub(modified)).clamp(0, HOUR.0 * NANOS_PER_SECOND);
    Instant::now().checked_sub(Duration::from_nanos(age as u64)).unwrap_or_else(Instant::now)
}

impl FollowedFile {
    pub fn resume_reading(position: Position) -> Self {
        Self {
            next_poll: Instant::now(),
            is_at_end: position.is_fully_read,
            handle: None,
            changed_at: convert_to_instant(position.modified),
            tail: None,
            zeros_since: None,
            position,
        }
    }

    pub fn is_new(&self) -> bool {
        self.position.fingerprint.is_empty()
    }

    pub fn has_pending_input(&self) -> bool {
        self.tail.is_some() || self.zeros_since.is_some()
    }

    pub fn get_idle_time(&self) -> Duration {
        self.changed_at.elapsed()
    }

    pub fn schedule_poll(&mut self, interval: Duration) {
        let next = Instant::now() + interval;
        self.next_poll = self.tail.as_ref().map_or(next, |(due, _)| next.min(*due));
        if self.get_idle_time() > super::CLOSED_FILE_TTL {
            self.handle = None;
        }
    }

    pub fn detect_change(&self, file: &File) -> io::Result<FileChange> {
        let metadata = file.metadata()?;
        let known = &self.position;
        let has_same_metadata =
            self.is_at_end && (metadata.len(), position::get_mtime_nanos(&metadata)) == (known.size, known.modified);
        Ok(if self.is_new() {
            FileChange::Grown
        } else if metadata.ino() != known.inode {
            FileChange::Replaced
        } else if has_same_metadata && self.get_idle_time() > MTIME_RESOLUTION {
            FileChange::None
        } else if !known.is_prefix_of(file)? {
            FileChange::Replaced
        } else if has_same_metadata {
            FileChange::None
        } else {
            FileChange::Grown
        })
    }

    /// Sends the records between `position` and the end of `file`.
    pub fn read_records(&mut self, path: &Path, file: File, context: &SourceContext) -> io::Result<()> {
        self.handle = None;
        self.is_at_end = false;
        let result = self.read_chunks(path, &file, context);
        self.handle = FileHandle::acquire_slot(file);
        // A truncation during the read is detected at the next poll.
        result.or_else(|error| if error.kind() == ErrorKind::UnexpectedEof { Ok(()) } else { Err(error) })
    }

    fn read_chunks(&mut self, path: &Path, file: &File, context: &SourceContext) -> io::Result<()> {
        let metadata = file.metadata()?;
        let was_new = self.is_new();
        let known_size = self.position.size;
        // The run of a tail that was emitted over a day ago may have expired, so the tail is reread as baseline.
        if self.position.is_fully_read && context.clock.now() - self.position.get_modified_time() > DAY {
            self.position.silent_until = known_size;
        }
        let mut reader = CaptureReader::new(self.position.checkpoint.clone(), context.zone.clone());
        let mut offset = self.position.checkpoint.offset;
        let mut has_records = false;
        let is_from_start = offset == 0;
        while !self.is_at_end && !context.batches.is_closed() {
            let is_baseline = offset < self.position.silent_until;
            let end = (offset + CHUNK_BYTES).min(if is_baseline { self.position.silent_until } else { metadata.len() });
            // Fingerprint, read, then verify: a concurrent rewrite fails the check here or at the next poll.
            let next = self.position.extend_fingerprint(file, &metadata, end)?;
            let chunk = position::read_range(file, offset, end)?;
            if !self.position.is_prefix_of(file)? || (!is_baseline && self.is_awaiting_flush(path, &chunk)) {
                return Ok(());
            }
            let mut items = Vec::new();
            reader.push_bytes(&chunk, &mut items);
            offset = end;
            self.is_at_end = end >= metadata.len();
            let has_timed_out = |idle_timeout| convert_to_instant(next.modified).elapsed() >= idle_timeout;
            let mut tail = (self.is_at_end || end == self.position.silent_until).then(|| reader.peek_tail()).flatten();
            items.extend(
                tail.take_if(|(idle_timeout, item)| {
                    is_baseline && (matches!(item, Item::Snapshot(_)) || has_timed_out(*idle_timeout))
                })
                .map(|(_, item)| item),
            );
            if self.is_at_end {
                self.record_end_of_file(&metadata, tail, was_new || is_baseline || context.once, known_size);
            }
            let is_fully_read = self.is_at_end && self.tail.is_none();
            self.position = Position { checkpoint: reader.checkpoint().clone(), is_fully_read, ..next };
            has_records |= !items.is_empty();
            self.send_items(path, items, is_baseline, metadata.len().saturating_sub(end), context);
        }
        // A short, recently modified file may not contain its first record yet.
        let should_have_records =
            metadata.len() > HEAD_BYTES || (metadata.len() > 0 && self.get_idle_time() > MTIME_RESOLUTION);
        if is_from_start && should_have_records && !has_records && self.tail.is_none() {
            tracing::warn!(
                "{} contains no record yet: {}",
                text::sanitize_text(&path.to_string_lossy()),
                parse::EXPECTED_FORMATS
            );
        }
        Ok(())
    }

    fn is_awaiting_flush(&mut self, path: &Path, chunk: &[u8]) -> bool {
        memchr::memchr(0, chunk).is_some()
            && host::is_on_network_filesystem(path)
            && self.zeros_since.get_or_insert_with(Instant::now).elapsed() < FLUSH_TIMEOUT
    }

    /// The idle time starts at the file's mtime in the first poll, and at the last observed size change afterwards.
    fn record_end_of_file(
        &mut self,
        metadata: &Metadata,
        tail: Option<(Duration, Item)>,
        is_first_poll: bool,
        known_size: u64,
    ) {
        if is_first_poll {
            self.changed_at = convert_to_instant(position::get_mtime_nanos(metadata));
        } else if metadata.len() != known_size {
            self.changed_at = Instant::now();
        }
        self.tail = tail.map(|(idle_timeout, item)| (self.changed_at + idle_timeout, item));
        self.zeros_since = None;
    }

    /// Emits the tail item if its idle timeout has expired.
    pub fn emit_tail(&mut self, path: &Path, context: &SourceContext) {
        if let Some((_, item)) = self.tail.take_if(|(due, _)| *due <= Instant::now()) {
            self.position.is_fully_read = self.is_at_end;
            self.send_items(path, vec![item], false, 0, context);
        }
    }

    /// Flushes a file that is no longer at `path`. A deleted file is read through the open handle.
    pub fn flush_remaining(&mut self, path: &Path, context: &SourceContext) {
        let is_unread = |file: &File| {
            !self.position.is_empty() && self.detect_change(file).is_ok_and(|change| change == FileChange::Grown)
        };
        if self.handle.as_ref().is_some_and(|handle| is_unread(&handle.0))
            && let Some(FileHandle(file, _)) = self.handle.take()
        {
            let _ = self.read_records(path, file, context);
        }
        // The record of a recently written header may be in the next file.
        let is_idle = self.get_idle_time() > Duration::from_secs(2);
        if let Some((due, _)) = self.tail.as_mut().filter(|(_, item)| is_idle || matches!(item, Item::Snapshot(_))) {
            *due = Instant::now();
        }
        self.emit_tail(path, context);
    }

    /// With no file at `path`, stores only `rotated_at`, the mtime of the newest rotated file that was read.
    pub fn record_missing_file(&mut self, path: &Path, rotated_at: i64, context: &SourceContext) {
        *self =
            Self { is_at_end: true, ..Self::resume_reading(Position { modified: rotated_at, ..Position::default() }) };
        self.send_items(path, Vec::new(), false, 0, context);
    }

    fn send_items(
        &self,
        path: &Path,
        mut items: Vec<Item>,
        is_baseline: bool,
        bytes_behind: u64,
        context: &SourceContext,
    ) {
        log_skipped_records(path, &items);
        super::set_pending_snapshot_times(&mut items, self.position.get_modified_time());
        let files = vec![(path.to_string_lossy().into(), Some(self.position.clone()))];
        super::send_batch(context, Batch { files, bytes_behind, ..context.create_batch(items, is_baseline) });
    }
}
