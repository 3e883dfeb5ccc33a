//! Reads one job's logs as its owner, and runs the catalog on them.

use super::probes::Prober;
use super::{ScriptAccess, SharedLog};
use crate::config::Config;
use crate::diagnose::fixes::Fix;
use crate::diagnose::log::{self, Catalog, LogExcerpt, LogReport};
use crate::host;
use crate::model::paths::LogCheckpoint;
use crate::model::{Exit, Job, LogStatus, Seconds, State, Text, Timestamp, Trust};
use crate::user_process::{
    ACCESS_TIMEOUT, AccountError, Accounts, FileContents, ReadError, ReadKind, ReadRequest, UserProcess,
};
use crate::util::time::MINUTE;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use tokio::sync::Semaphore;
use tokio::time::{error::Elapsed, timeout};

/// For the search of one large log, which may read 64 MiB over a network.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(20);

/// One for each CPU. Further threads gain nothing, and each would fill regex caches of its own.
static ANALYSIS_PERMITS: LazyLock<Semaphore> =
    LazyLock::new(|| Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from)));

/// Who will see what is read.
#[derive(Clone, Copy, PartialEq)]
pub enum ReadPurpose {
    /// The recipients that the rules select, as events happen.
    Watch,
    /// The caller, on their terminal.
    Show,
}

pub struct LogTask {
    pub job: Job,
    /// Its logs that other jobs write to as well.
    pub shared_logs: Vec<SharedLog>,
}

/// What a job's logs showed.
#[derive(Default)]
pub struct LogResult {
    /// `None` for a job that has no log.
    pub status: Option<LogStatus>,
    pub report: LogReport,
    pub fix: Fix,
    /// When the job itself last wrote to them.
    pub written_at: Option<Timestamp>,
    pub files: Vec<LogFile>,
    /// A log is missing or empty, and may not have arrived from its node yet.
    pub may_be_late: bool,
    /// The reader that gave this result cannot be used again.
    pub is_reader_blocked: bool,
}

/// A log that was found.
pub struct LogFile {
    pub pattern: Text,
    pub path: String,
    pub checkpoint: Option<LogCheckpoint>,
}

impl From<LogStatus> for LogResult {
    fn from(status: LogStatus) -> Self {
        Self { status: Some(status), ..Self::default() }
    }
}

impl LogResult {
    /// A job whose output file Slurm could not open has no log, and so no status.
    pub fn from_status(job: &Job, status: LogStatus) -> Self {
        if job.outcome.exit == Some(Exit::NO_OUTPUT_FILE) { Self::default() } else { status.into() }
    }
}

/// What a background read needs of the configuration.
#[derive(Clone)]
pub struct ReadSettings {
    pub catalog: Arc<Catalog>,
    pub min_uid: u32,
    pub module_paths: Arc<[PathBuf]>,
}

#[derive(Clone)]
pub struct LogAccess {
    pub accounts: Arc<Accounts>,
    pub purpose: ReadPurpose,
    pub scripts: Arc<ScriptAccess>,
}

impl LogAccess {
    /// The result for `job`, if it is known without I/O that none of its logs can be read.
    pub fn get_immediate_result(&self, job: &Job, config: &Config) -> Option<LogResult> {
        let has_log = job.has_run() && (job.files.stdout.is_some() || job.submission.batch == Some(true));
        let Some(user) = job.user.as_ref().filter(|_| has_log) else { return Some(LogResult::default()) };
        let status = match self.accounts.get_cached(user) {
            _ if !config.settings.logs.read => LogStatus::Disabled,
            _ if job.trust == Trust::Suspect => LogStatus::Unreadable,
            Some(Err(error)) => error.into(),
            _ => return None,
        };
        Some(LogResult::from_status(job, status))
    }

    /// Starts a child process with `user`'s rights.
    pub async fn start_reader(&self, user: &Text, settings: ReadSettings) -> Result<LogReader, LogStatus> {
        let identity = self.accounts.resolve_identity(user).await?;
        // A capture can name any user, and a system user's files are nobody's log.
        let uid = identity.account.uid;
        if uid < settings.min_uid && !(self.purpose == ReadPurpose::Show && uid == host::get_uid()) {
            return Err(LogStatus::Disabled);
        }
        let process = UserProcess::start(&identity).await.ok_or(LogStatus::Unreadable)?;
        Ok(LogReader { prober: Prober::new(identity, process), scripts: self.scripts.clone(), settings })
    }
}

impl From<AccountError> for LogStatus {
    fn from(error: AccountError) -> Self {
        match error {
            AccountError::OtherUser | AccountError::NotFound => Self::OtherUser,
            AccountError::Unavailable => Self::TimedOut,
        }
    }
}

/// It must not be used after a read has timed out, since the next would probably block too.
pub struct LogReader {
    pub(super) prober: Prober,
    pub(super) scripts: Arc<ScriptAccess>,
    pub(super) settings: ReadSettings,
}

impl LogReader {
    /// When a running job last wrote to its logs.
    pub async fn read_write_time(&mut self, job: &Job) -> Result<Option<Timestamp>, Elapsed> {
        let (_, files) = self.read_own_logs(job, &[], ReadKind::Metadata).await?;
        Ok(find_last_write(job, &files))
    }

    pub async fn diagnose_job(&mut self, job: &Job, shared_logs: &[SharedLog]) -> Result<LogResult, Elapsed> {
        if job.outcome.exit == Some(Exit::NO_OUTPUT_FILE) {
            return Ok(LogResult::default());
        }
        let (mut result, files) = self.read_own_logs(job, shared_logs, ReadKind::Log).await?;
        result.written_at = find_last_write(job, &files);
        let to_log = |file: FileContents| LogExcerpt { path: file.path, text: file.text };
        let mut logs: Vec<_> = files.into_iter().filter(|file| !file.text.is_empty()).map(to_log).collect();
        if logs.is_empty() {
            return Ok(result);
        }
        result.status = Some(LogStatus::Read);
        result.may_be_late = false;
        for path in log::find_unread_step_logs(job, &logs) {
            let request = ReadRequest { path, kind: ReadKind::Log, after: None };
            logs.extend(timeout(ACCESS_TIMEOUT, self.prober.read_file(request)).await?.ok().map(to_log));
        }
        result.report = self.analyze_logs(job, logs.clone()).await;
        if !result.report.needs_deep_search {
            return Ok(result);
        }
        for log in logs.iter_mut().filter(|log| log.is_truncated()) {
            let pattern = result.files.iter().find(|file| file.path == log.path).map(|file| &file.pattern);
            let shared_log = shared_logs.iter().find(|shared_log| Some(&shared_log.pattern) == pattern);
            let after = shared_log.and_then(|shared_log| shared_log.previous_end.clone());
            let request = ReadRequest { path: log.path.clone(), kind: ReadKind::LogSearch, after };
            match timeout(SEARCH_TIMEOUT, self.prober.read_file(request)).await {
                Ok(Ok(file)) => log.text = file.text,
                Ok(Err(_)) => {}
                // The first report stands.
                Err(_) => return Ok(LogResult { is_reader_blocked: true, ..result }),
            }
        }
        result.report = self.analyze_logs(job, logs).await;
        Ok(result)
    }

    async fn analyze_logs(&self, job: &Job, logs: Vec<LogExcerpt>) -> LogReport {
        let catalog = self.settings.catalog.clone();
        let job = job.clone();
        let _permit = ANALYSIS_PERMITS.acquire().await;
        tokio::task::spawn_blocking(move || catalog.analyze_logs(&job, &logs)).await.unwrap_or_default()
    }

    pub async fn read_own_logs(
        &mut self,
        job: &Job,
        shared_logs: &[SharedLog],
        kind: ReadKind,
    ) -> Result<(LogResult, Vec<FileContents>), Elapsed> {
        // Older accounting stores no paths. A file with the default name is this job's, if it exists.
        let is_path_known = job.files.stdout.is_some();
        let mut job = job.clone();
        job.assume_default_log();
        let mut result = LogResult::default();
        let mut files = Vec::new();
        for pattern in job.list_log_patterns() {
            let shared_log = shared_logs.iter().find(|shared_log| shared_log.pattern == pattern);
            let after = shared_log.and_then(|shared_log| shared_log.previous_end.clone());
            let status = match self.read_first_candidate(&job, &pattern, kind, after).await? {
                Err(ReadError::NotFound) => {
                    result.may_be_late |= is_path_known;
                    LogStatus::NotFound
                }
                Err(_) => LogStatus::Unreadable,
                Ok(file) if shared_log.is_some_and(|it| it.is_ambiguous) || is_from_other_run(&job, &file) => {
                    LogStatus::Overwritten
                }
                Ok(mut file) => {
                    result.may_be_late |= file.may_lag;
                    result.files.push(LogFile { pattern, path: file.path.clone(), checkpoint: file.checkpoint.take() });
                    files.push(file);
                    LogStatus::Empty
                }
            };
            // An empty log says nothing while the other one is unread.
            if result.status.is_none_or(|known| known == LogStatus::Empty) {
                result.status = Some(status);
            }
        }
        Ok((result, files))
    }

    async fn read_first_candidate(
        &mut self,
        job: &Job,
        pattern: &str,
        kind: ReadKind,
        after: Option<LogCheckpoint>,
    ) -> Result<Result<FileContents, ReadError>, Elapsed> {
        for path in job.list_path_candidates(pattern) {
            match timeout(ACCESS_TIMEOUT, self.prober.read_file(ReadRequest { path, kind, after: after.clone() }))
                .await?
            {
                Err(ReadError::NotFound) => {}
                response => return Ok(response),
            }
        }
        Ok(Err(ReadError::NotFound))
    }
}

/// Whether a log with a fixed name was last written outside the job's run. A capture's time zone may be wrong, so only
/// Slurm's own times are compared.
fn is_from_other_run(job: &Job, file: &FileContents) -> bool {
    // A file server's clock may be off, and a killed job writes until KillWait is over. A job that succeeded gets almost
    // no tolerance, because another job's error would be reported as its failure.
    let tolerance = match job.state {
        State::Completed => Seconds(1),
        State::Failed => MINUTE,
        _ => Seconds::minutes(5),
    };
    let is_outside_run = job.times.start.is_some_and(|start| file.modified < start - tolerance)
        || job.times.end.is_some_and(|end| file.modified > end + tolerance);
    job.trust == Trust::Slurm && is_outside_run && !job.is_identified_by(&file.path)
}

/// Slurm's own last lines hide when the job last wrote, unless they are all that a log holds.
fn find_last_write(job: &Job, files: &[FileContents]) -> Option<Timestamp> {
    const TIME_LIMIT_LINE: &str = "DUE TO TIME LIMIT";
    let is_from_slurm = |line: &str| {
        line.is_empty() || line.contains(TIME_LIMIT_LINE) || line.starts_with("srun: ") || line.contains("slurmstepd")
    };
    let mut written_at = None;
    for file in files {
        let was_written_by_slurm =
            job.times.end.is_some_and(|end| file.modified >= end - MINUTE) && file.text.contains(TIME_LIMIT_LINE);
        if !was_written_by_slurm {
            written_at = written_at.max(Some(file.modified));
        } else if !file.text.lines().all(is_from_slurm) {
            return None;
        }
    }
    written_at
}
