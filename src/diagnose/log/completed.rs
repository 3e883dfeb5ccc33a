//! Decides whether a job that exited with 0 has in fact failed.

use super::catalog::Rank;
use super::line::LogLine;
use super::pattern::lazy_regex;
use super::root_cause::{find_last_failure, follows_step_abort, select_among};
use super::scan::{ErrorCandidate, LogScan};
use crate::model::{Cause, Job};
use std::cmp::Reverse;

/// A script's closing lines and a site's job summary may follow an error that ended the work.
const MAX_TRAILING_LINES: usize = 20;
/// The same limit for an error that programs also print when they continue.
const MAX_TRAILING_LINES_AFTER_MESSAGE: usize = 3;
/// The number of lines after an error that may announce a recovery.
const MAX_RECOVERY_DISTANCE: usize = 8;
/// The number of lines before an exception that may be its traceback.
const MAX_TRACEBACK_LINES: usize = 60;
/// The number of lines before an error that are looked for after it.
const COMPARED_LINE_COUNT: usize = 5;

lazy_regex!(
    RECOVERY = r"(?i)\b(re-?try(ing)?|trying again|attempt #?[2-9]|second attempt|restarting|resuming|recover(ed|ing)|fall(ing)? ?back|skipping|continuing|reducing)\b"
);
lazy_regex!(SUCCESS = r"(?i)\b(successfully|succeeded|normal termination|terminated normally|non-fatal)\b");
lazy_regex!(MISSING_FILE = r"\.\w+: command not found");
lazy_regex!(ERROR_LABEL = r"^\W*(?i:(fatal )?error)\b");
lazy_regex!(
    /// A pattern that matches no file is routine.
    FILE_TRANSFER = r"^(cp|mv|mkdir|rsync): [^*]*$"
);
lazy_regex!(TASK_LAUNCH = r"execve\(|chdir|Could not open std");
lazy_regex!(INFO_LEVEL = r"\bINFO\b");

/// Returns the error that ended the job's work.
pub fn find_hidden_failure<'a>(job: &Job, scans: &'a [LogScan<'a>]) -> Option<ErrorCandidate<'a>> {
    let has_failed_step = job.outcome.derived_exit.is_some_and(|exit| !exit.is_success());
    let failures = scans.iter().filter_map(|scan| {
        let last_failure = find_last_failure(job, scan, &scan.errors);
        if has_failed_step && last_failure.is_some_and(|failure| failure.error.get_rank() >= Rank::Vague) {
            return last_failure;
        }
        let last_index = scan.iter_candidates().rposition(has_ended_work)?;
        select_among(scan, &scan.errors[..=last_index])
    });
    failures.min_by_key(|failure| Reverse(failure.error.get_rank()))
}

/// Returns an error to quote where the logs have errors that need not have ended the job's work.
pub fn find_inconclusive_error<'a>(scans: &'a [LogScan<'a>]) -> Option<ErrorCandidate<'a>> {
    let is_reported_as_error = |candidate: &ErrorCandidate| {
        let line = candidate.get_line().get_content().to_ascii_lowercase();
        (candidate.error.get_rank() >= Rank::Vague || !candidate.error.matched.entry.explains.is_empty())
            && (candidate.error.get_rank() >= Rank::Fatal
                || candidate.error.matched.entry.is_program_specific()
                || line.contains("error")
                || line.contains("no such file")
                || line.contains("permission denied"))
    };
    let errors = scans.iter().flat_map(LogScan::iter_candidates).filter(is_reported_as_error);
    errors.min_by_key(|candidate| Reverse(candidate.error.get_rank()))
}

fn has_ended_work(candidate: ErrorCandidate) -> bool {
    let ErrorCandidate { scan, error } = candidate;
    let trailing_count = candidate.count_output_after();
    let entry = error.matched.entry;
    let is_failure = match error.get_rank() {
        // The reader of a pipe, such as `head`, has had enough.
        _ if candidate.get_line().text.contains("Broken pipe") => false,
        _ if is_slurmstepd_internal(candidate) => false,
        Rank::Secondary if follows_step_abort(scan, error) => false,
        _ if error.has_exit_report => true,
        _ if error.is_terminal => trailing_count <= MAX_TRAILING_LINES || !has_continued(candidate),
        Rank::Fatal if !entry.has_specific_cause() && is_from_background_thread(candidate) => false,
        Rank::Fatal | Rank::Decisive => {
            let is_final =
                entry.is_program_specific() && !matches!(entry.cause, Cause::GpuOutOfMemory | Cause::NetworkError);
            trailing_count <= 1 || is_final && trailing_count <= MAX_TRAILING_LINES && !reports_success(candidate)
        }
        Rank::Error if entry.exit_code == Some(127) => {
            let is_incidental =
                !MISSING_FILE.is_match(candidate.get_line().get_content().as_bytes()) && is_followed_by_loop(candidate);
            trailing_count <= MAX_TRAILING_LINES && !is_incidental && !reports_success(candidate)
        }
        Rank::Vague | Rank::Error => is_final_message(candidate),
        Rank::Secondary if error.is_exit_report() && entry.cause != Cause::Crash => {
            trailing_count <= MAX_TRAILING_LINES
        }
        Rank::Symptom if entry.cause == Cause::CommunicationError => trailing_count == 0,
        // The shell or a launcher reports `Killed` or `Aborted`.
        Rank::Symptom | Rank::Secondary => {
            entry.has_specific_cause() && trailing_count <= MAX_TRAILING_LINES_AFTER_MESSAGE
        }
        // A program that prints its usage does no work.
        _ if entry.cause == Cause::BadArguments && entry.is_program_specific() => is_last_activity(candidate),
        _ => scan.output_line_count == 0 && FILE_TRANSFER.is_match(candidate.get_line().get_content().as_bytes()),
    };
    is_failure && !announces_recovery(candidate)
}

/// Whether an error that programs may also continue after was in fact the end of the work.
fn is_final_message(candidate: ErrorCandidate) -> bool {
    let content = candidate.get_line().get_content();
    let entry = candidate.error.matched.entry;
    let trailing_count = candidate.count_output_after();
    // R prints `Execution halted` after an error that it did not catch.
    if content.starts_with("Error in ") && content.contains(" :") {
        return false;
    }
    // Beside a program's ordinary work, a message of no known kind may concern a minor step.
    if !entry.has_specific_cause() && trailing_count > 0 && is_beside_loop(candidate) {
        return false;
    }
    if logs_further_work(candidate) {
        return false;
    }
    let is_labelled = ERROR_LABEL.is_match(content.as_bytes()) || entry.cause == Cause::StorageError;
    (is_labelled || trailing_count <= MAX_TRAILING_LINES_AFTER_MESSAGE) && is_last_activity(candidate)
}

/// Whether slurmstepd reports an error of its own, such as in accounting or clean-up. One that stops a step gives that
/// step an exit status.
fn is_slurmstepd_internal(candidate: ErrorCandidate) -> bool {
    let content = candidate.get_line().get_content();
    content.starts_with("slurmstepd")
        && candidate.error.get_rank() != Rank::Decisive
        && !matches!(candidate.error.get_cause(), Cause::ContainerError | Cause::OutOfMemory)
        && !TASK_LAUNCH.is_match(content.as_bytes())
}

/// Whether the error is a logger's record, and the logger then records more than a shutdown.
fn logs_further_work(ErrorCandidate { scan, error }: ErrorCandidate) -> bool {
    let following = scan.lines[error.line_index + 1..].iter().take(MAX_TRAILING_LINES);
    scan.lines[error.line_index].text.contains("ERROR")
        && following.filter(|line| INFO_LEVEL.is_match(line.text.as_bytes())).count() > MAX_TRAILING_LINES_AFTER_MESSAGE
}

/// Whether a Python thread raised the exception after the program's output. The main thread does not notice that.
fn is_from_background_thread(ErrorCandidate { scan, error }: ErrorCandidate) -> bool {
    let preceding = scan.lines[..error.line_index].iter().rev().take(MAX_TRACEBACK_LINES);
    let mut frames = preceding.take_while(|line| !line.get_content().starts_with("Traceback"));
    error.output_offset > COMPARED_LINE_COUNT && frames.any(|line| line.text.ends_with("in _bootstrap_inner"))
}

/// Whether only a script's closing lines follow the error.
fn is_last_activity(candidate: ErrorCandidate) -> bool {
    candidate.count_output_after() <= MAX_TRAILING_LINES
        && !is_followed_by_loop(candidate)
        && !reports_success(candidate)
}

/// Whether a retry or a fallback follows the error, and then some output.
fn announces_recovery(candidate: ErrorCandidate) -> bool {
    let mut following = candidate.scan.lines[candidate.error.line_index + 1..].iter().take(MAX_RECOVERY_DISTANCE);
    candidate.count_output_after() > 0
        && following.any(|line| line.get_indent() < 2 && RECOVERY.is_match(line.get_content().as_bytes()))
}

fn reports_success(ErrorCandidate { scan, error }: ErrorCandidate) -> bool {
    scan.lines[error.line_index + 1..].iter().any(|line| SUCCESS.is_match(line.get_content().as_bytes()))
}

fn is_followed_by_loop(ErrorCandidate { scan, error }: ErrorCandidate) -> bool {
    count_repetitions(scan, scan.output_indices.iter().filter(|&&index| index > error.line_index)) > COMPARED_LINE_COUNT
}

fn is_beside_loop(ErrorCandidate { scan, error }: ErrorCandidate) -> bool {
    let (before, after) =
        scan.output_indices.split_at(scan.output_indices.partition_point(|&index| index < error.line_index));
    let adjacent = before.last().into_iter().chain(after);
    count_repetitions(scan, before.iter().rev()) > COMPARED_LINE_COUNT || count_repetitions(scan, adjacent) > 1
}

/// Returns the largest number of lines among the first of `indices` that differ only in their numbers.
fn count_repetitions<'a>(scan: &LogScan, indices: impl Iterator<Item = &'a usize>) -> usize {
    let mut formats: Vec<_> =
        indices.take(MAX_TRAILING_LINES).map(|&index| extract_letters(&scan.lines[index])).collect();
    formats.sort_unstable();
    formats.chunk_by(|a, b| a == b).map(<[_]>::len).max().unwrap_or(0)
}

fn extract_letters(line: &LogLine) -> String {
    line.text.chars().filter(char::is_ascii_alphabetic).collect()
}

/// Whether the program's output from just before the error continues after it, with other numbers.
fn has_continued(ErrorCandidate { scan, error }: ErrorCandidate) -> bool {
    let get_letters = |index: &usize| extract_letters(&scan.lines[*index]);
    let (before, after) =
        scan.output_indices.split_at(scan.output_indices.partition_point(|&index| index < error.line_index));
    let formats: Vec<_> =
        before.iter().rev().take(COMPARED_LINE_COUNT).map(get_letters).filter(|letters| letters.len() > 3).collect();
    after.iter().take(MAX_TRAILING_LINES).filter(|index| formats.contains(&get_letters(index))).count()
        > COMPARED_LINE_COUNT
}
