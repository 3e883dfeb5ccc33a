//! Reads many jobs' logs concurrently: failures first, and fairly between users.
//!
//! Each user has one queue for each mount, so a hung mount delays only the logs on it.

use super::inspection::inspect_job;
use super::logs::ReadSettings;
use super::mounts::MountTable;
use super::probes::ProbeCache;
use super::{LogAccess, LogResult, LogTask, ReadPurpose};
use crate::model::{LogStatus, State, Text};
use crate::user_process::ACCESS_TIMEOUT;
use crate::util::text::quote_code;
use foldhash::HashMap;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

const MAX_CHILD_PROCESSES: usize = 48;
/// One child process reads at most this many jobs' logs, for at most this long. Then its queue waits behind the others.
const MAX_CHUNK_SIZE: usize = 256;
const MAX_CHUNK_DURATION: Duration = Duration::from_secs(1);
/// The delays between attempts to read a log that may not have arrived from its node.
const RETRY_DELAYS: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_millis(500), Duration::from_millis(800)];
/// How long a mount is skipped for a user after a timeout.
const SKIP_DURATION: Duration = Duration::from_secs(60);

/// A user and a mount point.
type QueueKey = (Text, PathBuf);

struct QueuedTask {
    id: u64,
    task: LogTask,
    attempt_count: usize,
}

#[derive(Default)]
struct TaskQueue {
    /// By whether the job succeeded, then by id.
    entries: BTreeMap<(bool, u64), QueuedTask>,
    is_reading: bool,
}

impl TaskQueue {
    fn insert(&mut self, entry: QueuedTask) {
        self.entries.insert((entry.task.job.state == State::Completed, entry.id), entry);
    }
}

enum Completion {
    /// A child process is done. An entry that it did not reach has no result.
    Chunk(QueueKey, Vec<(QueuedTask, Option<LogResult>)>),
    RetryDue(QueueKey, Vec<QueuedTask>),
}

pub struct LogScheduler {
    logs: LogAccess,
    queues: HashMap<QueueKey, TaskQueue>,
    skipped_until: HashMap<QueueKey, Instant>,
    mounts: MountTable,
    probe_cache: ProbeCache,
    permits: Arc<Semaphore>,
    tasks: JoinSet<Completion>,
    results: Vec<(u64, LogResult)>,
}

impl LogScheduler {
    pub fn new(logs: LogAccess) -> Self {
        Self {
            logs,
            queues: HashMap::default(),
            skipped_until: HashMap::default(),
            mounts: MountTable::default(),
            probe_cache: ProbeCache::default(),
            permits: Arc::new(Semaphore::new(MAX_CHILD_PROCESSES)),
            tasks: JoinSet::new(),
            results: Vec::new(),
        }
    }

    /// Queues `task`. Its result comes from [`Self::wait_for_results`] under `id`.
    pub fn submit_task(&mut self, id: u64, task: LogTask) {
        let job = &task.job;
        let path = job.get_stderr_path().or(job.files.work_dir.as_deref().map(String::from)).unwrap_or_default();
        let key = (job.user.clone().unwrap_or_default(), self.mounts.find_mount_point(&path));
        self.queues.entry(key).or_default().insert(QueuedTask { id, task, attempt_count: 0 });
    }

    pub fn is_idle(&self) -> bool {
        self.queues.is_empty() && self.tasks.is_empty()
    }

    /// Runs the queues until some tasks finish. Empty only if the scheduler is idle. It is cancel safe.
    pub async fn wait_for_results(&mut self, settings: ReadSettings) -> Vec<(u64, LogResult)> {
        loop {
            self.start_reads(&settings);
            if !self.results.is_empty() {
                return std::mem::take(&mut self.results);
            }
            let Some(first) = self.tasks.join_next().await else { return Vec::new() };
            let mut next = Some(first);
            while let Some(completion) = next {
                match completion {
                    Ok(completion) => self.handle_completion(completion),
                    Err(error) => std::panic::resume_unwind(error.into_panic()),
                }
                next = self.tasks.try_join_next();
            }
        }
    }

    fn start_reads(&mut self, settings: &ReadSettings) {
        let now = Instant::now();
        self.skipped_until.retain(|_, until| now < *until);
        for (key, queue) in self.queues.iter_mut().filter(|(_, queue)| !queue.is_reading) {
            if self.skipped_until.contains_key(key) {
                let entries = std::mem::take(&mut queue.entries).into_values();
                self.results.extend(
                    entries.map(|entry| (entry.id, LogResult::from_status(&entry.task.job, LogStatus::TimedOut))),
                );
            } else if !queue.entries.is_empty() {
                let chunk = std::iter::from_fn(|| queue.entries.pop_first()).take(MAX_CHUNK_SIZE);
                let chunk = chunk.map(|(_, entry)| entry).collect();
                queue.is_reading = true;
                self.tasks.spawn(read_chunk(
                    self.logs.clone(),
                    key.clone(),
                    chunk,
                    self.permits.clone(),
                    settings.clone(),
                    self.probe_cache.clone(),
                ));
            }
        }
        self.queues.retain(|_, queue| queue.is_reading);
    }

    fn handle_completion(&mut self, completion: Completion) {
        let (key, entries) = match completion {
            Completion::Chunk(key, entries) => (key, entries),
            Completion::RetryDue(key, entries) => {
                let queue = self.queues.entry(key).or_default();
                for entry in entries {
                    queue.insert(entry);
                }
                return;
            }
        };
        let queue = self.queues.entry(key.clone()).or_default();
        queue.is_reading = false;
        let mut retries: [Vec<QueuedTask>; RETRY_DELAYS.len()] = Default::default();
        for (mut entry, result) in entries {
            let may_retry = self.logs.purpose == ReadPurpose::Watch
                && entry.task.job.state != State::Completed
                && entry.attempt_count < RETRY_DELAYS.len();
            match result {
                None => queue.insert(entry),
                Some(result) if result.may_be_late && may_retry => {
                    entry.attempt_count += 1;
                    retries[entry.attempt_count - 1].push(entry);
                }
                Some(result) => {
                    if result.status == Some(LogStatus::TimedOut) {
                        self.skipped_until.insert(key.clone(), Instant::now() + SKIP_DURATION);
                    }
                    self.results.push((entry.id, result));
                }
            }
        }
        for (entries, delay) in retries.into_iter().zip(RETRY_DELAYS).filter(|(entries, _)| !entries.is_empty()) {
            let key = key.clone();
            let due = Instant::now() + delay;
            self.tasks.spawn(async move {
                sleep_until(due).await;
                Completion::RetryDue(key, entries)
            });
        }
    }
}

async fn read_chunk(
    logs: LogAccess,
    key: QueueKey,
    chunk: Vec<QueuedTask>,
    permits: Arc<Semaphore>,
    settings: ReadSettings,
    probe_cache: ProbeCache,
) -> Completion {
    // The semaphore is first in, first out, which makes the queues take turns.
    let _permit = permits.acquire().await;
    let (user, mount_point) = &key;
    let mut entries: Vec<_> = chunk.into_iter().map(|entry| (entry, None)).collect();
    let mut reader = logs.start_reader(user, settings).await;
    if let Ok(reader) = &mut reader {
        reader.prober.set_cache(probe_cache);
    }
    let deadline = Instant::now() + MAX_CHUNK_DURATION;
    for (entry, result) in &mut entries {
        let attempt = match &mut reader {
            Ok(reader) => inspect_job(reader, &entry.task).await,
            Err(status) => Ok(LogResult::from_status(&entry.task.job, *status)),
        };
        let has_timed_out = attempt.is_err();
        let is_reader_blocked = attempt.as_ref().is_ok_and(|result| result.is_reader_blocked);
        *result = Some(attempt.unwrap_or_else(|_| LogStatus::TimedOut.into()));
        if has_timed_out {
            tracing::warn!(
                "file access for user {} under {} timed out after {} s; skipping their logs there for {} s",
                quote_code(user),
                quote_code(&mount_point.to_string_lossy()),
                ACCESS_TIMEOUT.as_secs(),
                SKIP_DURATION.as_secs()
            );
        }
        if has_timed_out || is_reader_blocked || Instant::now() > deadline {
            break;
        }
    }
    Completion::Chunk(key, entries)
}
