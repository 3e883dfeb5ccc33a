//! Identifies the errors that earlier jobs, or earlier runs of this job, left in the same file.

use super::catalog::Rank;
use super::pattern::lazy_regex;
use super::scan::{ErrorLine, LogScan};
use crate::model::{Cause, Job, State};

/// The number of lines that a job may still print after Slurm has killed it.
const MAX_LINES_AFTER_KILL: usize = 30;

lazy_regex!(
    JOB_ID = r"\*\*\* JOB ([0-9]+) |/job([0-9]+)/slurm_script|event(?:s|\(s\))? in (?:StepId=|step )([0-9]+)\."
);

/// Returns how many of the first errors in `scan` do not belong to this run of `job`.
pub fn count_stale_errors(scan: &LogScan, job: &Job) -> usize {
    // Indented lines are quotations, such as Nextflow's of the jobs that it submits.
    let errors: Vec<_> = (scan.errors.iter().enumerate())
        .filter(|(_, error)| scan.lines[error.line_index].get_indent() < 2)
        .map(|(index, error)| (index, error, parse_job_id(&scan.lines[error.line_index].text)))
        .collect();
    let own_id = job.id.parse().ok().or_else(|| errors.iter().rev().find_map(|&(_, _, id)| id));
    let last_error = scan.errors.iter().rfind(|error| !error.is_slurm_kill() && error.get_rank() >= Rank::Vague);
    let continues_after = |kill: &ErrorLine| {
        let distance = last_error.and_then(|error| error.line_index.checked_sub(kill.line_index));
        scan.count_output_after(kill) > MAX_LINES_AFTER_KILL
            || distance.is_some_and(|line_count| job.outcome.exit.is_some() || line_count > MAX_LINES_AFTER_KILL)
    };
    let is_stale = |error: &ErrorLine, id: Option<u64>| match (error.is_slurm_kill(), id.is_some() && id != own_id) {
        (true, true) => true,
        (true, false) => job.state == State::Completed || job.state == State::Failed && continues_after(error),
        // An array's tasks may share a file, in which their lines are interleaved.
        (false, is_other_job) => is_other_job && job.array_job_id.is_none(),
    };
    let last_stale = errors.iter().rfind(|&&(_, error, id)| is_stale(error, id));
    let stale_count = last_stale.map_or(0, |&(index, ..)| index + 1).max(count_errors_before_rerun(scan));
    // Jobs that share a file may be killed together, in any order.
    let own_kill = errors.iter().rfind(|&&(_, error, id)| error.is_slurm_kill() && !is_stale(error, id));
    own_kill.map_or(stale_count, |&(index, ..)| stale_count.min(index))
}

/// Returns how many errors belong to earlier runs of a Python script that has since failed again.
///
/// Ranks that fail together also repeat a traceback, but from the same line and with no new start between them.
fn count_errors_before_rerun(scan: &LogScan) -> usize {
    let lines = &scan.lines;
    let is_outermost_frame = |&index: &usize| {
        lines[index - 1].text.starts_with("Traceback (")
            && lines[index].get_content().ends_with("in <module>")
            && !lines[index.saturating_sub(2)].chains_tracebacks()
    };
    let frames: Vec<_> = (1..lines.len()).filter(is_outermost_frame).collect();
    let count_errors_before = |line_index: usize| scan.errors.partition_point(|error| error.line_index < line_index);
    let is_rerun = |earlier: usize, later: usize| {
        let get_script = |index: usize| lines[index].get_content().split('"').nth(1);
        let has_restarted = || lines[earlier..later - 1].iter().any(|line| line.text == lines[0].text);
        // A lost peer or a missing file may follow from the earlier failure.
        let is_independent = |error: &ErrorLine| {
            error.get_rank() == Rank::Fatal
                && !matches!(error.get_cause(), Cause::CommunicationError | Cause::FileNotFound)
        };
        get_script(earlier) == get_script(later)
            && (lines[earlier].text != lines[later].text || has_restarted())
            && scan.errors.get(count_errors_before(later)).is_some_and(is_independent)
    };
    let Some(pair) = frames.windows(2).rfind(|pair| is_rerun(pair[0], pair[1])) else { return 0 };
    let earlier_errors = &scan.errors[..count_errors_before(pair[1])];
    earlier_errors.iter().rposition(|error| error.get_rank() == Rank::Fatal).map_or(0, |index| index + 1)
}

/// Returns the job id in one of Slurm's messages or in the path of the batch script.
fn parse_job_id(line: &str) -> Option<u64> {
    let id = JOB_ID.captures(line.as_bytes())?.iter().skip(1).flatten().next()?;
    str::from_utf8(id.as_bytes()).ok()?.parse().ok()
}
