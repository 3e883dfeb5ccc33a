//! Follows capture files as they appear, grow, rotate and are rewritten.
//!
//! Files are polled, because a network filesystem sends no inotify event for other hosts' writes; an event only
//! triggers an earlier poll. Rereading is safe, because the tracker ignores a repeated snapshot.

mod file;
mod glob;
mod pattern;
mod position;
mod rotation;
mod stdin;

pub use pattern::{Pattern, find_decompressor};
pub use position::Position;
pub use stdin::follow_stdin;

use super::{Batch, Cursor, SourceContext, SourceError};
use crate::model::{Phase, Text, Timestamp};
use crate::parse::{Item, iter_snapshots};
use file::{FileChange, FollowedFile};
use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use rotation::RotationSearch;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The interval between poll results while the set of errors is unchanged.
const REPORT_INTERVAL: Duration = Duration::from_secs(20);
/// With `--once`, the maximum wait for the idle timeouts of tails.
const ONCE_TIMEOUT: Duration = Duration::from_secs(11);
/// How long a file stays open after its last write, and how long a rotated file's position is retained.
const CLOSED_FILE_TTL: Duration = Duration::from_secs(600);
/// The position stored under this key has the time of the source's first read in `modified`.
const START_MARKER_KEY: &str = "";
const MAX_ROTATION_SEARCHES: usize = 10;

struct CaptureFollower {
    context: SourceContext,
    pattern: Pattern,
    /// The files that match `pattern`, and those that rotation renamed to a path that does not.
    files: BTreeMap<PathBuf, FollowedFile>,
    /// The positions of files that are no longer at these paths and may reappear under other names.
    rotated_positions: HashMap<PathBuf, (Instant, Position)>,
    /// Files that were rotated before this time are ignored.
    started_at_ns: i64,
    fs_watcher: Option<RecommendedWatcher>,
    watched_directories: HashSet<PathBuf>,
    /// The current read error of each path.
    errors: BTreeMap<PathBuf, SourceError>,
}

/// Blocks until the watcher stops, or with `once`, until the files have been read to their end.
pub fn follow_files(pattern: Pattern, mut positions: Vec<(Text, Position)>, context: SourceContext) {
    let (sender, fs_events) = mpsc::channel();
    let settings = notify::Config::default().with_event_kinds(EventKindMask::CORE);
    let fs_watcher = if context.once { None } else { RecommendedWatcher::new(sender.clone(), settings).ok() };
    if context.cursor.is_none() {
        // The positions are inherited from other sources. Of two for one path, the newer is used.
        positions.retain(|(path, _)| pattern.matches_path(Path::new(path.as_str())));
        positions.sort_by_key(|(_, position)| position.modified);
    }
    let mut files: BTreeMap<PathBuf, _> = positions
        .into_iter()
        .map(|(path, position)| (path.as_str().into(), FollowedFile::resume_reading(position)))
        .collect();
    let started_at_ns =
        files.remove(Path::new(START_MARKER_KEY)).map_or_else(get_system_nanos, |marker| marker.position.modified);
    let mut follower = CaptureFollower {
        context,
        pattern,
        files,
        rotated_positions: HashMap::new(),
        started_at_ns,
        fs_watcher,
        watched_directories: HashSet::new(),
        errors: BTreeMap::new(),
    };
    follower.run_poll_loop(&fs_events);
}

impl CaptureFollower {
    fn run_poll_loop(&mut self, fs_events: &mpsc::Receiver<notify::Result<notify::Event>>) {
        let started = Instant::now();
        let mut next_scan = started + self.scan_for_files();
        let mut next_report = started;
        self.initialize_files();
        while !self.context.batches.is_closed() {
            let error_count = self.errors.len();
            self.poll_due_files();
            if self.context.once {
                if !self.files.values().any(FollowedFile::has_pending_input) || started.elapsed() > ONCE_TIMEOUT {
                    return self.send_poll_result();
                }
            } else if Instant::now() >= next_report || error_count != self.errors.len() {
                self.send_poll_result();
                next_report = Instant::now() + REPORT_INTERVAL;
            }
            // With many files, a minimum wait coalesces nearby polls into one wake-up.
            let min_wait = Duration::from_millis(if self.files.len() > 1000 { 200 } else { 1 });
            let next = self.files.values().map(|file| file.next_poll).fold(next_scan, Instant::min);
            let wait = next.saturating_duration_since(Instant::now()).clamp(min_wait, Duration::from_secs(1));
            let events = fs_events.recv_timeout(wait).into_iter().chain(fs_events.try_iter());
            for path in events.flatten().flat_map(|event| event.paths) {
                if let Some(file) = self.files.get_mut(&path) {
                    file.next_poll = Instant::now();
                } else if self.pattern.matches_path(&path) && path.is_file() {
                    self.files.insert(path, FollowedFile::default());
                }
            }
            if Instant::now() >= next_scan {
                next_scan = Instant::now() + self.scan_for_files();
            }
        }
    }

    /// At the first read, marks the existing content as baseline. The offsets are committed first, so a crash cannot change them.
    fn initialize_files(&mut self) {
        if self.context.cursor.is_none() {
            let mut files =
                vec![(START_MARKER_KEY.into(), Some(Position { modified: self.started_at_ns, ..Position::default() }))];
            for (path, file) in &mut self.files {
                if file.is_new()
                    && self.context.is_first_read()
                    && let Ok(position) =
                        position::open_regular_file(path).and_then(|file| Position::from_baseline(&file))
                {
                    *file = FollowedFile::resume_reading(position);
                }
                files.extend((!file.is_new()).then(|| (path.to_string_lossy().into(), Some(file.position.clone()))));
            }
            let cursor = Some(Cursor::default());
            send_batch(&self.context, Batch { files, cursor, ..self.context.create_batch(Vec::new(), true) });
        }
        let path = self.pattern.path();
        if self.files.is_empty() && !path.exists() {
            tracing::info!("there is no file at {} yet", crate::util::text::sanitize_text(&path.to_string_lossy()));
        }
        // A file may have been created and rotated since the last poll, or `path` may not be a regular file.
        if !path.is_dir() {
            self.files.entry(path.into()).or_default();
        }
    }

    /// Reports the end of a poll, with the first current error if there is one.
    fn send_poll_result(&self) {
        let poll_result = Some(self.errors.values().next().cloned().map_or(Ok(()), Err));
        send_batch(&self.context, Batch { poll_result, ..self.context.create_batch(Vec::new(), false) });
    }

    /// Adds new files and returns the delay until the next scan, which grows with the cost of the listing.
    fn scan_for_files(&mut self) -> Duration {
        let started = Instant::now();
        let (new_paths, error) = match self.pattern.list_files(|path| self.files.contains_key(path)) {
            Ok(paths) => (paths, None),
            Err(error) => (Vec::new(), Some(error)),
        };
        let path = self.pattern.path().to_owned();
        if !self.files.contains_key(&path) {
            self.record_error(&path, error);
        }
        let mut paths: Vec<_> = new_paths.iter().collect();
        if self.watched_directories.is_empty() {
            paths.extend(self.files.keys());
        }
        let directories: HashSet<_> = paths
            .into_iter()
            .filter_map(|path| path.parent())
            .map(Path::to_owned)
            .chain(self.pattern.get_directory())
            .collect();
        for directory in &directories - &self.watched_directories {
            if self
                .fs_watcher
                .as_mut()
                .is_some_and(|watcher| watcher.watch(&directory, RecursiveMode::NonRecursive).is_ok())
            {
                self.watched_directories.insert(directory);
            }
        }
        self.files.extend(new_paths.into_iter().map(|path| (path, FollowedFile::default())));
        self.rotated_positions.retain(|_, (since, _)| since.elapsed() < CLOSED_FILE_TTL);
        (started.elapsed() * 500).clamp(Duration::from_secs(1), Duration::from_secs(15))
    }

    /// Polls the files that are due. New files may be rotations of one path, so they are polled in mtime order.
    fn poll_due_files(&mut self) {
        let now = Instant::now();
        let due = self.files.iter().filter(|(_, file)| file.next_poll <= now);
        let mut due: Vec<_> = due.map(|(path, file)| (path.clone(), file.is_new())).collect();
        if due.iter().any(|(_, is_new)| *is_new) {
            due.sort_by_cached_key(|(path, _)| path.metadata().and_then(|file| file.modified()).ok());
        }
        for (path, _) in &due {
            self.poll_file(path, None);
        }
    }

    /// `rotated_from` is the position of the file that was presumably renamed to `path`.
    fn poll_file(&mut self, path: &Path, rotated_from: Option<&Position>) {
        let Some(mut followed) = self.files.remove(path) else { return };
        let result = self.read_new_content(path, &mut followed, rotated_from);
        if result.as_ref().is_ok_and(|is_in_source| !is_in_source) {
            return self.drop_file(path);
        }
        self.record_error(path, result.err());
        followed.emit_tail(path, &self.context);
        // With many files, those that have long been idle are polled less often.
        let max_interval = (Duration::from_millis(3) * self.files.len() as u32).max(Duration::from_secs(1));
        followed.schedule_poll((followed.get_idle_time() / 10).clamp(MIN_POLL_INTERVAL, max_interval));
        self.files.insert(path.into(), followed);
    }

    /// Reads the new content at `path`, after that of any rotated files. Returns whether `path` still belongs to this source.
    fn read_new_content(
        &mut self,
        path: &Path,
        followed: &mut FollowedFile,
        rotated_from: Option<&Position>,
    ) -> io::Result<bool> {
        // Reopened at each poll, because NFS revalidates its cache only on open.
        let file = match position::open_regular_file(path) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) || path.is_dir() => {
                None
            }
            opened => Some(opened?),
        };
        let change = match &file {
            Some(file) => followed.detect_change(file)?,
            None if followed.is_new() && followed.is_at_end => FileChange::None,
            None => FileChange::Replaced,
        };
        match (change, file) {
            (FileChange::None, _) => Ok(true),
            (FileChange::Grown, Some(file)) if !followed.position.is_empty() => {
                followed.read_records(path, file, &self.context).map(|()| true)
            }
            (_, file) => {
                let is_in_source =
                    change == FileChange::Grown || rotated_from.is_some() || self.pattern.matches_path(path);
                let file = if is_in_source { file } else { None };
                Ok(self.switch_file(path, followed, file, rotated_from)? && is_in_source)
            }
        }
    }

    /// Flushes the previous files at `path`, then reads `file`, the current one. Returns whether to keep following `path`.
    fn switch_file(
        &mut self,
        path: &Path,
        followed: &mut FollowedFile,
        file: Option<File>,
        rotated_from: Option<&Position>,
    ) -> io::Result<bool> {
        if !followed.position.is_empty() {
            followed.flush_remaining(path, &self.context);
            self.rotated_positions.insert(path.into(), (Instant::now(), followed.position.clone()));
        }
        let mut search = RotationSearch::new(followed);
        let has_file = file.is_some();
        // Another copytruncate may replace `file` while the rotated files are read.
        let head_position = file.as_ref().map(Position::from_file_head).transpose()?;
        self.read_rotated_files(path, &mut search);
        if let Some((file, head_position)) = file.zip(head_position) {
            let successor = self.resume_by_content(&file, rotated_from.unwrap_or(&search.from))?;
            if successor.is_new() && self.is_unfinished_copy(path, &file)? {
                return Ok(true);
            }
            let has_predecessors = successor.is_new() && search.get_newest_mtime().is_some();
            *followed = if has_predecessors { FollowedFile::resume_reading(head_position) } else { successor };
            if !(has_predecessors && followed.position.is_empty()) {
                followed.read_records(path, file, &self.context)?;
            }
        }
        // A concurrent rotation renames the files, so the search repeats until its result is stable.
        for _ in 0..MAX_ROTATION_SEARCHES {
            if !self.read_rotated_files(path, &mut search) {
                break;
            }
        }
        if has_file {
            return Ok(true);
        }
        let Some(rotated_at) = search.get_newest_mtime() else { return Ok(false) };
        followed.record_missing_file(path, rotated_at, &self.context);
        Ok(true)
    }

    fn drop_file(&mut self, path: &Path) {
        self.errors.remove(path);
        let files = vec![(path.to_string_lossy().into(), None)];
        send_batch(&self.context, Batch { files, ..self.context.create_batch(Vec::new(), false) });
    }

    /// Stores or clears the error of `path`. Only the first of consecutive errors is logged.
    fn record_error(&mut self, path: &Path, error: Option<io::Error>) {
        let Some(error) = error else {
            self.errors.remove(path);
            return;
        };
        if !self.errors.contains_key(path) {
            warn_unreadable(path, &error);
        }
        self.errors.insert(path.into(), SourceError::UnreadableFile { path: path.into(), cause: error.into() });
    }
}

/// A closed channel rejects all later batches too, so no position is stored without its records.
fn send_batch(context: &SourceContext, batch: Batch) {
    let _ = context.batches.blocking_send(batch);
}

fn warn_unreadable(path: &Path, error: &io::Error) {
    tracing::warn!("cannot read {}: {error}", crate::util::text::sanitize_text(&path.to_string_lossy()));
}

/// The system time in nanoseconds, for comparison with mtimes. The offset of the injected clock does not apply to those.
fn get_system_nanos() -> i64 {
    jiff::Timestamp::now().as_nanosecond().try_into().unwrap_or(i64::MAX)
}

/// Plain `scontrol` output has no capture time and a pending job has no run time, so `modified_at` dates its snapshot.
fn set_pending_snapshot_times(items: &mut [Item], modified_at: Timestamp) {
    for snapshot in
        iter_snapshots(items).filter(|snapshot| !snapshot.is_dated && snapshot.job.state.get_phase() == Phase::Pending)
    {
        snapshot.at = snapshot.at.max(modified_at);
    }
}
