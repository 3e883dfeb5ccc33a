//! Loads a job's batch script, and inspects it together with the files that it names.

mod access;
mod history;

pub use access::ScriptAccess;
pub use history::{SuccessKey, SuccessStore};

use super::LogResult;
use super::logs::LogReader;
use super::probes::{ScriptFile, ScriptFileProbe};
use crate::diagnose::fixes::Fix;
use crate::diagnose::script::{self, JobScript, RedirectedLog, ScriptFailure, ScriptRun};
use crate::model::{Job, LogStatus, Seconds, Trust};
use crate::slurm::SubmittedScript;
use crate::util::time::DAY;
use access::{CachedScript, LoadedScript, LookupPriority, LookupSkipped};
use std::sync::Arc;

/// A longer script usually embeds data, and is not inspected.
const MAX_SCRIPT_BYTES: u64 = 256 << 10;
const CALLED_FILE_HEAD_BYTES: u64 = 4 << 10;
/// How far a file server's clock may differ from the controller's.
const CLOCK_TOLERANCE: Seconds = Seconds(2);

/// A failed job's script.
pub struct ScriptInspection {
    entry: Arc<CachedScript>,
    /// Used if Slurm could not be queried, so that a later task of the array tries again.
    uncached: Option<LoadedScript>,
    home: Option<String>,
}

impl ScriptInspection {
    pub async fn load_script(reader: &mut LogReader, job: &Job) -> Self {
        let entry = reader.scripts.get_entry(job);
        let load = async {
            let fetched = reader.scripts.fetch_script(job, LookupPriority::Failure).await;
            let is_skipped = fetched.is_err();
            let mut submitted = fetched.unwrap_or_default();
            submitted.text.take_if(|text| text.len() as u64 > MAX_SCRIPT_BYTES);
            if submitted.text.is_none() {
                submitted.text = read_unchanged_script(reader, job, submitted.submit_line.as_deref()).await;
            }
            let source = JobScript::new(job, submitted.text.as_deref(), submitted.submit_line.as_deref());
            let loaded = LoadedScript { submitted, source };
            if is_skipped { Err(loaded) } else { Ok(loaded) }
        };
        let uncached = entry.script.get_or_try_init(|| load).await.err();
        let home = reader.prober.get_identity().get_home().to_str().map(String::from);
        Self { entry, uncached, home }
    }

    fn get_script(&self) -> &LoadedScript {
        self.uncached.as_ref().or(self.entry.script.get()).expect("`load_script` sets one of them")
    }

    pub fn get_path(&self) -> Option<&str> {
        self.get_script().source.path.as_deref()
    }

    pub fn get_failure<'a>(&'a self, job: &'a Job, result: &'a LogResult) -> ScriptFailure<'a> {
        ScriptFailure::new(job, &self.get_script().source, &result.report, self.home.as_deref())
    }

    /// Replaces the report in `result` if the error is in a file to which the script redirects its output.
    pub async fn follow_redirects(&self, reader: &mut LogReader, job: &Job, result: &mut LogResult) -> Fix {
        let mut fix = Fix::default();
        for log in script::list_redirected_logs(self.get_failure(job, result)) {
            if result.is_reader_blocked || !is_written_by_job(reader, job, &log).await {
                continue;
            }
            let mut redirected = job.clone();
            redirected.files.stdout = job.files.stderr.clone().or(job.files.stdout.clone());
            redirected.files.stderr = Some(log.path.replace('%', "%%").into());
            let Ok(other) = reader.diagnose_job(&redirected, &[]).await else {
                result.is_reader_blocked = true;
                continue;
            };
            result.is_reader_blocked = other.is_reader_blocked;
            let evidence = other.report.diagnosis.as_ref().and_then(|diagnosis| diagnosis.evidence.as_ref());
            let has_cause = evidence.is_some_and(|evidence| evidence.path == log.path);
            // The last output of the last log is the best evidence until an error is found.
            let has_last_output = other.report.last_output.as_ref().is_some_and(|output| output.path == log.path)
                && result.report.diagnosis.is_none()
                && fix.findings.is_empty();
            if has_cause || has_last_output {
                fix = script::describe_redirect(self.get_failure(job, result), &log);
                result.report = other.report;
                result.status = Some(LogStatus::Read);
                result.may_be_late = false;
            }
            if has_cause {
                break;
            }
        }
        fix
    }

    /// It has a hint only if a defect in the script, or in a file that it runs, explains the error.
    pub async fn find_fix(&self, reader: &mut LogReader, job: &Job, result: &LogResult) -> Fix {
        let failure = self.get_failure(job, result);
        let mut fix = Fix::default();
        for file in script::list_called_files(failure) {
            let Some(contents) = read_file(reader, job, &file.path, CALLED_FILE_HEAD_BYTES).await else { continue };
            fix = fix.merge_fix(script::judge_line_endings(failure, &file, &contents.head).unwrap_or_default());
        }
        failure.find_fix(fix)
    }

    pub async fn describe_changes(&self, access: &ScriptAccess, job: &Job, result: &LogResult) -> Fix {
        let SubmittedScript { text, submit_line } = &self.get_script().submitted;
        let compare = async || {
            let previous = access.find_success(job, submit_line.as_deref()).await?;
            let create_run = || ScriptRun::new(job, text.as_deref(), submit_line.as_deref());
            Ok::<_, LookupSkipped>(previous.map(|previous| (create_run(), previous)))
        };
        match self.entry.comparison.get_or_try_init(compare).await {
            Ok(Some((current, previous))) => script::describe_changes(self.get_failure(job, result), current, previous),
            _ => Fix::default(),
        }
    }
}

/// In a watcher, keeps `job` as the last successful run of its script. The file is tried first: it costs Slurm nothing.
pub async fn record_success(reader: &mut LogReader, job: &Job) {
    let access = reader.scripts.clone();
    if !access.is_watcher() || SuccessKey::new(job, None).is_none() {
        return;
    }
    let record = async || {
        let mut submitted = SubmittedScript { text: read_unchanged_script(reader, job, None).await, submit_line: None };
        if submitted.text.is_none() {
            submitted = access.fetch_script(job, LookupPriority::Success).await.unwrap_or_default();
        }
        if let Some(key) = SuccessKey::new(job, submitted.submit_line.as_deref()) {
            access
                .record_success(key, ScriptRun::new(job, submitted.text.as_deref(), submitted.submit_line.as_deref()));
        }
    };
    access.get_entry(job).success_recorded.get_or_init(record).await;
}

async fn read_file(reader: &mut LogReader, job: &Job, path: &str, max_bytes: u64) -> Option<ScriptFile> {
    reader.prober.run_probe(job, &ScriptFileProbe { path: path.into(), max_bytes }).await?
}

/// The text of the job's script file, if it has not changed since the submission.
async fn read_unchanged_script(reader: &mut LogReader, job: &Job, submit_line: Option<&str>) -> Option<String> {
    // A requeue resets the submit time.
    if job.restarts > Some(0) {
        return None;
    }
    let path = JobScript::new(job, None, submit_line).path.filter(|path| path.starts_with('/'))?;
    let file = read_file(reader, job, &path, MAX_SCRIPT_BYTES).await?;
    // A capture's time zone may be wrong.
    let margin = if job.trust == Trust::Slurm { Seconds::ZERO } else { DAY };
    let is_unchanged = file.changed_at < job.times.submit? - margin;
    let is_script = file.head.starts_with("#!") && file.length <= MAX_SCRIPT_BYTES;
    // A `--chdir` directive shows that the path was resolved against the wrong directory.
    let is_resolved = || JobScript::new(job, Some(&file.head), submit_line).path == Some(path);
    (is_unchanged && is_script && is_resolved()).then_some(file.head)
}

/// Whether `log` holds the output of this run alone.
async fn is_written_by_job(reader: &mut LogReader, job: &Job, log: &RedirectedLog) -> bool {
    if job.is_identified_by(&log.path) {
        return true;
    }
    let is_shared_by_array = job.array_job_id.is_some() && !log.is_task_specific;
    let (Some(start), Some(end), false) = (job.times.start, job.times.end, is_shared_by_array) else { return false };
    let Some(file) = read_file(reader, job, &log.path, 0).await else { return false };
    let run = start - CLOCK_TOLERANCE..=end + CLOCK_TOLERANCE;
    run.contains(&file.changed_at) && (!log.is_append || file.created_at.is_some_and(|time| run.contains(&time)))
}
