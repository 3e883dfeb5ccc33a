//! Background checks for running jobs whose logs are idle and end with a fatal error.
//!
//! No event waits for them. A job's logs get at most two `stat` calls per `IDLE_TIME`, and one read per change.

use crate::context::AppContext;
use crate::inspect::{LogAccess, LogResult, LogTask};
use crate::model::{Cause, Job, Seconds, Text, Timestamp};
use crate::track::{self, RunKey};
use crate::util::time::{HOUR, MINUTE};
use foldhash::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::error::Elapsed;

/// How long a job's logs must be unchanged before they are read.
const IDLE_TIME: Seconds = Seconds::minutes(5);
/// A process that exits may flush its other stream after the error.
const MAX_FLUSH_DELAY: Seconds = Seconds(2);
const MAX_CHILD_PROCESSES: usize = 8;
/// After this long, a user's remaining jobs wait for their next snapshot, so that other users get a turn.
const MAX_CHECK_DURATION: Duration = Duration::from_secs(10);

/// The result of one job's last check.
#[derive(Clone, Copy)]
struct LogState {
    /// Identifies the run.
    started_at: Option<Timestamp>,
    checked_at: Timestamp,
    next_check_at: Timestamp,
    /// The modification time of the logs, if they were idle and have been read.
    read_version: Option<Timestamp>,
    cause: Option<Cause>,
}

pub struct CrashChecks {
    logs: LogAccess,
    tasks: JoinSet<(Text, Vec<(RunKey, LogState)>)>,
    permits: Arc<Semaphore>,
    running_users: HashSet<Text>,
    states: HashMap<RunKey, LogState>,
}

impl CrashChecks {
    pub fn new(logs: LogAccess) -> Self {
        Self {
            logs,
            tasks: JoinSet::new(),
            permits: Arc::new(Semaphore::new(MAX_CHILD_PROCESSES)),
            running_users: HashSet::default(),
            states: HashMap::default(),
        }
    }

    fn get_state(&self, job: &Job) -> Option<LogState> {
        self.states.get(&track::get_run_key(job)).copied().filter(|state| state.started_at == job.times.start)
    }

    /// Whether the running `job` may have become idle, or have changed, since its last check.
    pub fn is_due(&self, job: &Job, now: Timestamp) -> bool {
        let is_being_checked = job.user.as_ref().is_some_and(|user| self.running_users.contains(user));
        !is_being_checked
            && match self.get_state(job) {
                // The clock may have been set back.
                Some(state) => now >= state.next_check_at || now < state.checked_at,
                None => job.times.start.is_none_or(|start| now - start >= IDLE_TIME),
            }
    }

    /// The cause of `job`'s crash, if its logs had been idle for `IDLE_TIME` at the snapshot time `at`.
    pub fn get_cause(&self, job: &Job, at: Timestamp) -> Option<Cause> {
        let state = self.get_state(job)?;
        if at - state.read_version? >= IDLE_TIME { state.cause } else { None }
    }

    /// Starts a check of `user`'s jobs. With `is_exhaustive`, `MAX_CHECK_DURATION` does not apply.
    pub fn start_check(&mut self, user: Text, tasks: Vec<LogTask>, is_exhaustive: bool, context: &Arc<AppContext>) {
        self.running_users.insert(user.clone());
        let tasks: Vec<_> = tasks.into_iter().map(|task| (self.get_state(&task.job), task)).collect();
        let logs = self.logs.clone();
        let permits = self.permits.clone();
        let context = context.clone();
        let max_duration = if is_exhaustive { Duration::MAX } else { MAX_CHECK_DURATION };
        self.tasks.spawn(async move {
            let _permit = permits.acquire().await;
            let states = check_jobs(&logs, &user, tasks, max_duration, &context).await;
            (user, states)
        });
    }

    /// Records the checks that have finished, and waits for the others for at most `timeout`.
    pub async fn collect_results(&mut self, timeout: Duration) {
        let started_at = Instant::now();
        loop {
            let mut next = self.tasks.try_join_next();
            let remaining = timeout.saturating_sub(started_at.elapsed());
            if next.is_none() && !remaining.is_zero() {
                next = tokio::time::timeout(remaining, self.tasks.join_next()).await.unwrap_or_default();
            }
            let Some(result) = next else { return };
            let (user, states) = result.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()));
            self.running_users.remove(&user);
            self.states.extend(states);
        }
    }

    /// Records that a later read did not confirm `job`'s crash. Its logs are read again at their next check.
    pub fn clear_cause(&mut self, job: &Job) {
        if let Some(state) = self.states.get_mut(&track::get_run_key(job)) {
            state.cause = None;
            state.read_version = None;
        }
    }

    pub fn prune_states(&mut self, now: Timestamp) {
        self.states.retain(|_, state| (now - state.checked_at).abs() < HOUR);
    }
}

/// Checks the jobs of `user` in order, until a file access times out or `max_duration` has passed.
async fn check_jobs(
    logs: &LogAccess,
    user: &Text,
    tasks: Vec<(Option<LogState>, LogTask)>,
    max_duration: Duration,
    context: &AppContext,
) -> Vec<(RunKey, LogState)> {
    let started_at = Instant::now();
    let mut reader = logs.start_reader(user, context.get_read_settings()).await;
    let mut states = Vec::new();
    for (previous, task) in tasks {
        let now = context.clock.now();
        let mut state = LogState {
            started_at: task.job.times.start,
            checked_at: now,
            next_check_at: now + IDLE_TIME,
            read_version: None,
            cause: None,
        };
        let check = async {
            let Ok(reader) = &mut reader else { return Ok::<_, Elapsed>(()) };
            let Some(written_at) = reader.read_write_time(&task.job).await? else { return Ok(()) };
            if now - written_at < IDLE_TIME {
                state.next_check_at = now.min(written_at) + IDLE_TIME;
                return Ok(());
            }
            state.cause = match previous {
                Some(previous) if previous.read_version == Some(written_at) => previous.cause,
                _ => {
                    let mut result = reader.diagnose_job(&task.job, &task.shared_logs).await?;
                    discard_outdated_error(&mut result, &task.job);
                    result.report.diagnosis.map(|diagnosis| diagnosis.cause)
                }
            };
            state.read_version = Some(written_at);
            Ok(())
        };
        let has_timed_out = check.await.is_err();
        states.push((track::get_run_key(&task.job), state));
        if has_timed_out || started_at.elapsed() > max_duration {
            break;
        }
    }
    states
}

/// Drops the diagnosis if its error predates this run of `job`, or if the job has since written to its other log.
pub fn discard_outdated_error(result: &mut LogResult, job: &Job) {
    let Some(evidence) = result.report.diagnosis.as_ref().and_then(|diagnosis| diagnosis.evidence.as_ref()) else {
        return;
    };
    let file = result.files.iter().find(|file| file.path == evidence.path);
    let Some(modified) = file.and_then(|file| Some(file.checkpoint.as_ref()?.modified.0)) else { return };
    // A file server's clock may be off.
    let predates_run = job.times.start.is_some_and(|start| modified < start - MINUTE);
    if predates_run || result.written_at > Some(modified + MAX_FLUSH_DELAY) {
        result.report.diagnosis = None;
        result.fix = Default::default();
    }
}
