//! Finds the cause of a failure in a job's output.
//!
//! ```text
//! line    -> scan      -> root_cause     -> extract        -> describe
//! LogLine    ErrorLine    ErrorCandidate    ExtractedError    Diagnosis
//! ```

mod block;
mod catalog;
mod completed;
mod describe;
mod extract;
mod frame;
mod gpu_memory;
mod line;
mod mask;
mod pattern;
mod progress;
mod root_cause;
mod running;
mod scan;
mod stale;
mod suggestion;
mod workflow;

pub use catalog::{Catalog, CatalogFile};
pub use line::OMISSION_MARKER;
pub use mask::mask_secrets;
pub use progress::{LoopProgress, ProgressUnit};
pub use workflow::find_unread_step_logs;

use crate::model::{Cause, Diagnosis, Evidence, Job, Seconds, State};
use catalog::Rank;
use describe::{LogDiagnosis, describe_diagnosis};
use extract::{extract_error, extract_evidence, extract_last_output};
use root_cause::RootCause;
use scan::LogScan;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The part of one log that was read.
#[derive(Clone, Debug, Default)]
pub struct LogExcerpt {
    pub path: String,
    /// A line that starts with `OMISSION_MARKER` stands for each part that was not read.
    pub text: String,
}

impl LogExcerpt {
    pub fn is_truncated(&self) -> bool {
        self.text.contains(OMISSION_MARKER)
    }
}

/// An error as data. Its text comes from the log: it is masked, private and untrusted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ErrorSubject {
    /// The name of the catalog entry.
    pub entry: String,
    pub cause: Cause,
    pub message: String,
    /// The captured values, unquoted and whole. docs/causes.md lists their names.
    pub values: BTreeMap<String, String>,
}

/// What the logs of a job that has ended show.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LogReport {
    pub diagnosis: Option<Diagnosis>,
    /// What the root cause of `diagnosis` concerns.
    pub subject: Option<ErrorSubject>,
    /// For a completed or failed job without a diagnosis: an error that it may have recovered from.
    pub inconclusive_error: Option<Evidence>,
    /// For a failed job without a diagnosis: its last line of output.
    pub last_output: Option<Evidence>,
    /// For a timeout: how far the job had come.
    pub progress: Option<LoopProgress>,
    /// For a timeout: for how long the logs had been idle, if that suggests a hang.
    pub idle_time: Option<Seconds>,
    /// The logs are truncated, and the parts that were read show no root cause.
    pub needs_deep_search: bool,
}

impl From<Option<Diagnosis>> for LogReport {
    fn from(diagnosis: Option<Diagnosis>) -> Self {
        Self { diagnosis, ..Self::default() }
    }
}

impl Catalog {
    /// Analyses the logs of a job that has ended, all together.
    pub fn analyze_logs(&self, job: &Job, logs: &[LogExcerpt]) -> LogReport {
        if job.state == State::Running {
            return self.analyze_running(job, logs);
        }
        let step_logs = workflow::list_step_logs(job, logs);
        let scans: Vec<_> = (logs.iter().filter(|log| !log.text.is_empty()))
            .map(|log| LogScan::new(self.get_matcher(), job, log, step_logs.contains(&log.path)))
            .collect();
        let root_cause = root_cause::select_root_cause(job, &scans);
        let data = root_cause.as_ref().map(|root_cause| extract_diagnosis(job, root_cause, &scans));
        let mut report = LogReport {
            diagnosis: data.as_ref().map(|data| self.write_diagnosis(job, data)),
            subject: data.as_ref().map(|data| data.root_cause.to_subject()),
            needs_deep_search: logs.iter().any(LogExcerpt::is_truncated)
                && !is_conclusive(job, root_cause.as_ref(), &scans),
            ..LogReport::default()
        };
        if matches!(job.state, State::Completed | State::Failed) && root_cause.is_none() {
            report.inconclusive_error = completed::find_inconclusive_error(&scans).map(extract_evidence);
        }
        if job.state == State::Failed && root_cause.is_none() {
            report.last_output = extract_last_output(&scans);
        }
        if job.state == State::Timeout {
            report.progress = progress::find_progress(&scans);
            report.idle_time = progress::measure_idle_time(&scans, job.times.run_time);
        }
        report
    }

    fn write_diagnosis(&self, job: &Job, data: &LogDiagnosis) -> Diagnosis {
        let mut diagnosis = describe_diagnosis(job, data);
        diagnosis.link = diagnosis.link.or_else(|| self.get_link(diagnosis.cause).map(String::from));
        diagnosis
    }
}

fn extract_diagnosis<'a>(job: &Job, root_cause: &RootCause<'a>, scans: &'a [LogScan<'a>]) -> LogDiagnosis<'a> {
    let extract_candidate = |candidate| extract_error(job, candidate, scans);
    LogDiagnosis {
        root_cause: extract_candidate(root_cause.candidate),
        consequence: root_cause.consequence.map(extract_candidate),
        earlier_error: root_cause::find_related_error(root_cause.candidate, scans).map(extract_candidate),
    }
}

/// Whether the omitted parts of the logs are unlikely to change the result.
fn is_conclusive(job: &Job, root_cause: Option<&RootCause>, scans: &[LogScan]) -> bool {
    match root_cause.map(|root_cause| root_cause.candidate.error) {
        Some(error) if error.is_slurm_kill() => {
            // Other ranks' symptoms suggest that the job had failed before Slurm killed it.
            !scans.iter().flat_map(LogScan::iter_candidates).any(|other| other.error.get_rank() == Rank::Symptom)
        }
        Some(error) => {
            error.get_rank() >= Rank::Fatal && !matches!(error.get_cause(), Cause::CommunicationError | Cause::Crash)
        }
        None => job.state != State::Failed && job.state != State::Completed,
    }
}
