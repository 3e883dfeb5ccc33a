//! Tracks which jobs write to a log with a fixed name, so that no job is diagnosed from another's output.

use crate::model::paths::LogCheckpoint;
use crate::model::{Job, Phase, State, Text, Timestamp};
use crate::util::text;
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};

/// The most recently started writers that are stored for each log.
const MAX_WRITERS: usize = 8;

/// How to read a log that other jobs write to as well.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedLog {
    pub pattern: Text,
    /// Where the previous job's output ended.
    pub previous_end: Option<LogCheckpoint>,
    /// Its text cannot be attributed to this job.
    pub is_ambiguous: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct LogWriter {
    job_id: Text,
    start: Timestamp,
    /// `None` while it runs.
    end: Option<Timestamp>,
    has_succeeded: bool,
    checkpoint: Option<LogCheckpoint>,
}

impl LogWriter {
    fn from_job(job: &Job) -> Option<Self> {
        let phase = job.state.get_phase();
        if !matches!(phase, Phase::Running | Phase::Ended) || !job.has_run() {
            return None;
        }
        Some(Self {
            job_id: job.id.clone(),
            start: job.times.start?,
            end: if phase == Phase::Ended { job.times.end } else { None },
            has_succeeded: job.state == State::Completed,
            checkpoint: None,
        })
    }

    /// Times have a resolution of 1 s, so the id orders jobs that ran within the same second.
    fn is_before(&self, other: &Self) -> bool {
        self.end.is_some_and(|end| end <= other.start) && self.get_sort_key() < other.get_sort_key()
    }

    fn get_sort_key(&self) -> (Timestamp, usize, &str) {
        (self.start, self.job_id.len(), &self.job_id)
    }
}

/// The writers of one log, oldest first.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WriterList {
    updated_at: Timestamp,
    writers: Vec<LogWriter>,
}

#[derive(Default)]
pub struct LogWriters {
    /// By a fingerprint of the user and the path.
    logs: HashMap<Text, WriterList>,
    changed_keys: HashSet<Text>,
}

impl LogWriters {
    pub fn new(stored: impl IntoIterator<Item = (Text, WriterList)>) -> Self {
        Self { logs: stored.into_iter().collect(), changed_keys: HashSet::default() }
    }

    /// Records that `job` writes, or wrote, to its logs.
    pub fn observe_job(&mut self, job: &Job, now: Timestamp) {
        let Some(writer) = LogWriter::from_job(job) else { return };
        for (_, key) in list_fixed_logs(job) {
            let list = self.logs.entry(key.clone()).or_default();
            let previous = list.writers.clone();
            match list.writers.iter_mut().find(|known| known.job_id == writer.job_id) {
                Some(known) if known.start == writer.start && known.end.is_some() => continue,
                Some(known) => *known = writer.clone(),
                None => list.writers.push(writer.clone()),
            }
            list.writers.sort_by(|left, right| left.get_sort_key().cmp(&right.get_sort_key()));
            list.writers.drain(..list.writers.len().saturating_sub(MAX_WRITERS));
            if list.writers != previous {
                list.updated_at = now;
                self.changed_keys.insert(key);
            }
        }
    }

    /// The logs of `job` that have other writers.
    pub fn find_shared_logs(&self, job: &Job) -> Vec<SharedLog> {
        let Some(own) = LogWriter::from_job(job) else { return Vec::new() };
        let find_shared_log = |(pattern, key): (Text, Text)| {
            let others: Vec<_> = self.logs.get(&key)?.writers.iter().filter(|it| it.job_id != own.job_id).collect();
            let previous = others.iter().rfind(|other| other.is_before(&own));
            let previous_end = previous.and_then(|previous| previous.checkpoint.clone());
            // An error is the only evidence against a job that succeeded or still runs, so any doubt about its author counts.
            // A failed job keeps the errors in its log unless a later job may have printed them.
            let is_ambiguous = if own.has_succeeded || own.end.is_none() {
                others.iter().any(|other| !other.is_before(&own)) || (previous.is_some() && previous_end.is_none())
            } else {
                others.iter().any(|other| own.is_before(other) && !other.has_succeeded)
            };
            (!others.is_empty()).then_some(SharedLog { pattern, previous_end, is_ambiguous })
        };
        list_fixed_logs(job).filter_map(find_shared_log).collect()
    }

    /// Records where `job`'s output ended in the log of `pattern`, unless a later job had already started on it.
    pub fn set_checkpoint(&mut self, job: &Job, pattern: &str, checkpoint: LogCheckpoint) {
        if let Some((_, key)) = list_fixed_logs(job).find(|(candidate, _)| candidate == pattern)
            && let Some(last) = self.logs.get_mut(&key).and_then(|list| list.writers.last_mut())
            && last.job_id == job.id
        {
            last.checkpoint = Some(checkpoint);
            self.changed_keys.insert(key);
        }
    }

    pub fn prune_lists(&mut self, before: Timestamp) {
        self.changed_keys.extend(self.logs.extract_if(|_, list| list.updated_at < before).map(|(key, _)| key));
    }

    /// The rows to store, or with `None` to delete.
    pub fn take_changes(&mut self) -> Vec<(Text, Option<WriterList>)> {
        self.changed_keys.drain().map(|key| (key.clone(), self.logs.get(&key).cloned())).collect()
    }
}

/// The pattern and key of each log whose name does not identify `job`.
fn list_fixed_logs(job: &Job) -> impl Iterator<Item = (Text, Text)> {
    job.list_log_patterns().into_iter().filter_map(|pattern| {
        let path = job.expand_likely_path(&pattern);
        if path == "/dev/null" || job.is_identified_by(&path) {
            return None;
        }
        let key = text::compute_fingerprint(&[job.user.as_ref()?.as_bytes(), path.as_bytes()]);
        Some((pattern, key.into()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Allocation, JobFiles, JobTimes};

    fn create_job(id: u32, state: State, start: i64, end: i64) -> Job {
        Job {
            id: id.to_string().into(),
            user: Some("alice".into()),
            state,
            files: JobFiles { stdout: Some("/w/train.log".into()), ..JobFiles::default() },
            allocation: Allocation { nodes: Some("n1".into()), ..Allocation::default() },
            times: JobTimes {
                start: Some(Timestamp::from_unix(start)),
                end: Some(Timestamp::from_unix(end)),
                ..JobTimes::default()
            },
            ..Job::default()
        }
    }

    fn list_ambiguous(jobs: &[Job]) -> Vec<bool> {
        let mut writers = LogWriters::default();
        for job in jobs {
            writers.observe_job(job, Timestamp::EPOCH);
        }
        jobs.iter().map(|job| writers.find_shared_logs(job).iter().any(|log| log.is_ambiguous)).collect()
    }

    #[test]
    fn success_is_never_diagnosed_from_a_log_with_another_possible_author() {
        use State::{Completed, Failed};
        assert_eq!(list_ambiguous(&[create_job(1, Completed, 0, 5), create_job(2, Failed, 5, 9)]), [true, false]);
        assert_eq!(list_ambiguous(&[create_job(1, Failed, 0, 5), create_job(2, Completed, 5, 9)]), [false, true]);
        assert_eq!(list_ambiguous(&[create_job(1, Failed, 0, 5), create_job(2, Completed, 1, 4)]), [false, true]);
        assert_eq!(list_ambiguous(&[create_job(9, Failed, 3, 3), create_job(10, Failed, 3, 3)]), [true, false]);
    }

    #[test]
    fn next_job_reads_from_the_previous_checkpoint() {
        let mut writers = LogWriters::default();
        let checkpoint = LogCheckpoint { length: 7, fingerprint: String::new(), modified: (Timestamp::EPOCH, 0) };
        let first = create_job(1, State::Failed, 0, 5);
        writers.observe_job(&first, Timestamp::EPOCH);
        writers.set_checkpoint(&first, "/w/train.log", checkpoint.clone());
        let second = create_job(2, State::Completed, 6, 9);
        writers.observe_job(&second, Timestamp::EPOCH);
        let expected =
            SharedLog { pattern: "/w/train.log".into(), previous_end: Some(checkpoint), is_ambiguous: false };
        assert_eq!(writers.find_shared_logs(&second), [expected]);
    }
}
