//! Decides whether a job that is still running has crashed.

use super::catalog::{Catalog, Rank};
use super::extract::extract_last_output;
use super::line::LogLine;
use super::pattern::lazy_regex;
use super::root_cause::{RootCause, find_last_failure};
use super::scan::{ErrorCandidate, LogScan};
use super::{LogExcerpt, LogReport, extract_diagnosis};
use crate::model::{Cause, Job};
use std::cmp::Reverse;

// What torchrun, Open MPI and MPICH print about a process that has exited.
lazy_regex!(
    EXIT_SUMMARY =
        r"^(?:\S+ FAILED$|Failures:|Root Cause \(|\[\d+\]:$|\[\S+:\d+\] (?:Signal|Failing|\*\*\*|\[ ?\d+\])|=   )"
);

impl Catalog {
    /// Returns the last output of a running job, and a diagnosis if its output ends with a fatal error.
    pub(super) fn analyze_running(&self, job: &Job, logs: &[LogExcerpt]) -> LogReport {
        let scans: Vec<_> = logs.iter().map(|log| LogScan::new(self.get_matcher(), job, log, false)).collect();
        // In a log that an array's tasks share, an error may be another task's.
        let own_scans = scans.iter().filter(|scan| job.array_job_id.is_none() || job.is_identified_by(&scan.log.path));
        let crash =
            own_scans.filter_map(|scan| find_crash(job, scan)).min_by_key(|crash| Reverse(crash.error.get_rank()));
        let stdout_path = job.get_stdout_path();
        let stdout_scan = scans.iter().find(|scan| Some(&scan.log.path) == stdout_path.as_ref());
        let data = crash.map(|candidate| extract_diagnosis(job, &RootCause { candidate, consequence: None }, &scans));
        LogReport {
            diagnosis: data.as_ref().map(|data| self.write_diagnosis(job, data)),
            subject: data.as_ref().map(|data| data.root_cause.to_subject()),
            last_output: stdout_scan
                .and_then(|scan| extract_last_output(std::slice::from_ref(scan)))
                .or_else(|| extract_last_output(&scans)),
            ..LogReport::default()
        }
    }
}

fn find_crash<'a>(job: &Job, scan: &'a LogScan<'a>) -> Option<ErrorCandidate<'a>> {
    // Everything up to Slurm's kill of the job belongs to an earlier run.
    let kill_index = (scan.errors.iter())
        .rposition(|error| error.is_slurm_kill() && scan.lines[error.line_index].text.contains("*** JOB"));
    let errors = &scan.errors[kill_index.map_or(0, |index| index + 1)..];
    let failure = find_last_failure(job, scan, errors)?;
    (is_fatal(failure) && !has_continued(failure)).then_some(failure)
}

fn is_fatal(ErrorCandidate { error, .. }: ErrorCandidate) -> bool {
    use Cause::*;
    let is_process_failure =
        matches!(error.get_cause(), OutOfMemory | GpuOutOfMemory | GpuError | Crash | CommunicationError)
            && error.get_rank() >= Rank::Fatal;
    let has_exited = error.is_terminal && error.get_rank() >= Rank::Vague;
    !error.is_slurm_kill() && (is_process_failure || has_exited)
}

/// Whether the process that printed `failure`, or its script, has written ordinary output since.
fn has_continued(failure: ErrorCandidate) -> bool {
    let scan = failure.scan;
    let iter_output_after = |line_index: usize| {
        let indices = scan.output_indices.iter().filter(move |&&index| index > line_index);
        indices.map(|&index| &scan.lines[index]).filter(|line| !is_part_of_error(line))
    };
    // The error's own details, and its launcher's report of the exit, may follow it.
    let last_exit = scan.errors.iter().rfind(|error| error.is_terminal || error.is_exit_report());
    let end_index = last_exit.map_or(0, |error| error.line_index).max(failure.error.line_index);
    // The other ranks of a PyTorch job cannot finish without this one, whatever they print meanwhile.
    let label = failure.get_line().process_label();
    let is_other_rank = |line: &LogLine| {
        label.starts_with("[rank") && line.process_label().starts_with("[rank") && line.process_label() != label
    };
    !iter_output_after(end_index).all(is_other_rank)
}

fn is_part_of_error(line: &LogLine) -> bool {
    line.get_indent() >= 2
        || !line.get_content().contains(char::is_alphanumeric)
        || EXIT_SUMMARY.is_match(line.text.as_bytes())
}
