//! Selects the one error that explains why a job ended.

use super::catalog::Rank;
use super::completed::find_hidden_failure;
use super::scan::{ErrorCandidate, ErrorLine, LogScan};
use crate::model::{Cause, Exit, Job, State};
use std::cmp::Reverse;

// These limits count lines of ordinary output.
/// Errors that are no further apart belong to one failure.
const MAX_ERROR_GAP_LINES: usize = 30;
/// The job continued after a non-fatal error that more lines follow.
const MAX_LINES_AFTER_ERROR: usize = 60;
/// The same limit where a later error is another candidate.
const MAX_LINES_AFTER_HANDLED_ERROR: usize = 15;
/// A minor error is a candidate only if no more lines follow, which leaves room for its own explanation.
const MAX_LINES_AFTER_MINOR_ERROR: usize = 8;
/// Lines that are no further apart are adjacent.
const MAX_ADJACENT_GAP_LINES: usize = 3;

pub struct RootCause<'a> {
    pub candidate: ErrorCandidate<'a>,
    /// The later error that `candidate` led to.
    pub consequence: Option<ErrorCandidate<'a>>,
}

pub fn select_root_cause<'a>(job: &Job, scans: &'a [LogScan<'a>]) -> Option<RootCause<'a>> {
    let failure = match get_recorded_cause(job) {
        Some(recorded) => {
            match select_strongest(scans.iter().filter_map(|scan| find_failure_before_hang(job, scan, recorded))) {
                Some(failure) => failure,
                None => return Some(RootCause { candidate: find_slurm_message(recorded, scans)?, consequence: None }),
            }
        }
        None if job.state == State::Completed => find_hidden_failure(job, scans)?,
        None => select_strongest(scans.iter().filter_map(|scan| find_last_failure(job, scan, &scan.errors)))
            .filter(|failure| agrees_with_exit(failure.error, job))?,
    };
    let failure = find_first_occurrence(failure);
    Some(match find_explaining_error(failure, scans).or_else(|| find_failed_producer(failure, scans)) {
        Some(candidate) => RootCause { candidate, consequence: Some(failure) },
        None => RootCause { candidate: failure, consequence: None },
    })
}

fn select_strongest<'a>(candidates: impl Iterator<Item = ErrorCandidate<'a>>) -> Option<ErrorCandidate<'a>> {
    candidates.min_by_key(|ErrorCandidate { error, .. }| {
        Reverse((error.get_rank(), error.matched.entry.has_specific_cause(), error.is_terminal))
    })
}

/// A loop repeats an error for each of its inputs.
fn find_first_occurrence(failure: ErrorCandidate) -> ErrorCandidate {
    let entry = failure.error.matched.entry;
    let is_same_error = |other: &ErrorCandidate| {
        std::ptr::eq(other.error.matched.entry, entry)
            && other.error.get_rank() == failure.error.get_rank()
            && other.error.is_terminal
    };
    if entry.is_program_specific() {
        failure.scan.iter_candidates().find(is_same_error).unwrap_or(failure)
    } else {
        failure
    }
}

/// A script without `set -e` continues after a command has failed, and its next command then lacks its input.
fn find_failed_producer<'a>(failure: ErrorCandidate<'a>, scans: &'a [LogScan<'a>]) -> Option<ErrorCandidate<'a>> {
    if !matches!(failure.error.get_cause(), Cause::FileNotFound | Cause::BadData) {
        return None;
    }
    iter_earlier(failure, scans).find(|earlier| {
        let is_same_log = std::ptr::eq(earlier.scan, failure.scan);
        let is_other_command = !is_same_log || earlier.error.output_offset < failure.error.output_offset;
        earlier.error.is_terminal && earlier.error.get_rank() >= Rank::Fatal && is_other_command
    })
}

/// Returns the cause if Slurm itself ended the job or one of its steps.
pub fn get_recorded_cause(job: &Job) -> Option<Cause> {
    match job.state {
        State::Timeout | State::Deadline => Some(Cause::TimeLimit),
        State::Cancelled => Some(Cause::Cancelled),
        State::Preempted => Some(Cause::Preempted),
        State::NodeFail | State::BootFail => Some(Cause::NodeFailure),
        State::OutOfMemory => Some(Cause::OutOfMemory),
        _ => (job.outcome.derived_exit == Some(Exit::OUT_OF_MEMORY)).then_some(Cause::OutOfMemory),
    }
}

/// Returns the line that best shows the `recorded` cause. Slurm also records a preempted job as cancelled.
fn find_slurm_message<'a>(recorded: Cause, scans: &'a [LogScan<'a>]) -> Option<ErrorCandidate<'a>> {
    let shows_cause = |candidate: &ErrorCandidate| {
        let is_preemption = candidate.error.get_cause() == Cause::Preempted
            && candidate.get_line().text.contains("DUE TO PREEMPTION")
            && candidate.count_output_after() <= MAX_ERROR_GAP_LINES;
        candidate.error.get_cause() == recorded || recorded == Cause::Cancelled && is_preemption
    };
    let candidates = scans.iter().flat_map(LogScan::iter_candidates).filter(shows_cause);
    candidates.min_by_key(|candidate| (Reverse(candidate.error.get_rank()), candidate.error.get_cause() != recorded))
}

/// Returns the first of the strongest errors in the log's last group of errors. The later ones mostly result from it.
pub fn find_last_failure<'a>(
    job: &Job,
    scan: &'a LogScan<'a>,
    errors: &'a [ErrorLine<'a>],
) -> Option<ErrorCandidate<'a>> {
    let errors: Vec<_> = errors.iter().filter(|error| is_relevant(job, scan, error)).collect();
    select_in_group(scan, select_last_group(&errors))
}

/// Returns the root cause of the last of `errors`, however much output follows it.
pub fn select_among<'a>(scan: &'a LogScan<'a>, errors: &'a [ErrorLine<'a>]) -> Option<ErrorCandidate<'a>> {
    let last_offset = errors.last()?.output_offset;
    let is_near =
        |error: &&ErrorLine| error.is_terminal || last_offset - error.output_offset <= MAX_LINES_AFTER_MINOR_ERROR;
    select_in_group(scan, select_last_group(&errors.iter().filter(is_near).collect::<Vec<_>>()))
}

fn is_relevant(job: &Job, scan: &LogScan, error: &ErrorLine) -> bool {
    match error.get_rank() {
        _ if error.is_slurm_kill() => get_recorded_cause(job).is_none(),
        Rank::Secondary if error.get_cause() == Cause::OutOfMemory && follows_step_abort(scan, error) => false,
        Rank::Fatal | Rank::Decisive => true,
        _ if error.is_terminal && error.get_cause() != Cause::Unknown => true,
        Rank::Secondary if error.is_exit_report() && error.get_cause() == Cause::ProgramError => true,
        // A usage message may be long.
        Rank::Minor if error.get_cause() == Cause::BadArguments => {
            scan.count_output_after(error) <= MAX_LINES_AFTER_ERROR
        }
        Rank::Minor if error.get_cause() == Cause::EnvironmentSetup && precedes_program_exit(scan, error) => false,
        rank if rank == Rank::Minor || error.is_weak() => scan.count_output_after(error) <= MAX_LINES_AFTER_MINOR_ERROR,
        _ => scan.count_output_after(error) <= MAX_LINES_AFTER_ERROR,
    }
}

/// Whether a program ran after `error` and stopped itself, so that `error` did not prevent its start.
fn precedes_program_exit(scan: &LogScan, error: &ErrorLine) -> bool {
    let mut later = scan.errors.iter().filter(|other| other.line_index > error.line_index);
    later.any(|other| other.is_exit_report() && other.get_cause() == Cause::ProgramError)
}

/// Once `srun` aborts a step, it kills the remaining tasks.
pub fn follows_step_abort(scan: &LogScan, error: &ErrorLine) -> bool {
    let mut preceding = scan.lines[..error.line_index].iter().rev().take(MAX_ADJACENT_GAP_LINES);
    preceding.any(|line| line.get_content().starts_with("srun: Job step aborted"))
}

fn select_last_group<'a, 'b>(errors: &'b [&'a ErrorLine<'a>]) -> &'b [&'a ErrorLine<'a>] {
    // An exit report may come long after its error, so the group must contain a known error.
    let Some(last_known) = errors.iter().rposition(|error| error.get_rank() >= Rank::Error) else { return errors };
    let is_gap = |pair: &[&ErrorLine]| pair[1].output_offset - pair[0].output_offset > MAX_ERROR_GAP_LINES;
    let group = &errors[errors[..=last_known].windows(2).rposition(is_gap).map_or(0, |gap| gap + 1)..];
    let known = errors[last_known];
    // A later error shows that the job continued, unless it is the other ranks noticing that one has exited.
    let supersedes = |error: &&ErrorLine| {
        let max_gap = if known.is_terminal || known.get_rank() >= Rank::Fatal {
            MAX_LINES_AFTER_ERROR
        } else {
            MAX_LINES_AFTER_HANDLED_ERROR
        };
        error.output_offset > known.output_offset + max_gap
            && error.get_rank() >= Rank::Vague
            && !(known.get_rank() >= Rank::Fatal && error.get_rank() == Rank::Symptom)
    };
    &group[group.iter().position(supersedes).unwrap_or(0)..]
}

/// Returns the first of the strongest errors in `group`, or the error just before it that gives its reason.
fn select_in_group<'a>(scan: &'a LogScan<'a>, group: &[&'a ErrorLine<'a>]) -> Option<ErrorCandidate<'a>> {
    let get_strength = |error: &ErrorLine| match error.get_rank() {
        // The last command sets the exit status.
        Rank::Minor => (Rank::Minor, error.line_index),
        Rank::Error if error.has_exit_report => (Rank::Fatal, 0),
        Rank::Secondary if error.get_cause() == Cause::Unknown => (Rank::Ignore, 0),
        rank => (rank, 0),
    };
    let group = &group[count_handled_errors(group)..];
    let strongest = *group.iter().min_by_key(|error| Reverse(get_strength(error)))?;
    let reason = group.iter().find(|error| is_reason_for(error, strongest));
    Some(ErrorCandidate { scan, error: reason.unwrap_or(&strongest) })
}

/// Returns how many errors the program printed and continued after, before an unrelated error ended it.
fn count_handled_errors(group: &[&ErrorLine]) -> usize {
    let terminal = group.iter().find(|error| error.is_terminal && error.get_rank() >= Rank::Vague);
    let Some(terminal) = terminal.or_else(|| group.iter().rfind(|error| error.get_rank() == Rank::Error)) else {
        return 0;
    };
    if matches!(terminal.get_cause(), Cause::CommunicationError | Cause::FileNotFound | Cause::Crash) {
        return 0;
    }
    let is_handled = |error: &&&ErrorLine| {
        // A handler that prints an exception lets the program print more.
        let is_printed_exception = error.get_rank() == Rank::Fatal && !error.is_terminal && error.matched.entry.general;
        let max_gap = if is_printed_exception || error.is_weak() { 0 } else { MAX_LINES_AFTER_MINOR_ERROR };
        error.get_rank() < Rank::Decisive
            && error.get_rank() <= terminal.get_rank()
            && error.output_offset + max_gap < terminal.output_offset
    };
    group.iter().take_while(is_handled).count()
}

fn is_reason_for(error: &ErrorLine, strongest: &ErrorLine) -> bool {
    let is_just_before = error.line_index < strongest.line_index
        && strongest.output_offset - error.output_offset <= MAX_ADJACENT_GAP_LINES;
    match (error.get_rank(), strongest.get_cause()) {
        // The next command lacks the file that a missing command should have written.
        (Rank::Error, Cause::FileNotFound) => error.get_cause() == Cause::CommandNotFound && is_just_before,
        // A program often reports an error and then crashes.
        (Rank::Error, Cause::Crash) => is_just_before,
        // An uncaught C++ exception only wraps its reason.
        (Rank::Symptom, Cause::Crash) => strongest.matched.entry.general,
        _ => false,
    }
}

/// Returns an earlier error that leads to `failure`, as a failed `module load` leads to `command not found`.
fn find_explaining_error<'a>(failure: ErrorCandidate<'a>, scans: &'a [LogScan<'a>]) -> Option<ErrorCandidate<'a>> {
    let entry = failure.error.matched.entry;
    // A program named by its path is missing for the same reasons as one looked up in PATH.
    let is_command = entry.exit_code == Some(127) && failure.error.get_rank() == Rank::Fatal;
    let cause = if is_command { Cause::CommandNotFound } else { entry.cause };
    iter_earlier(failure, scans).find(|earlier| {
        let earlier_entry = earlier.error.matched.entry;
        earlier_entry.explains.contains(&cause) && !std::ptr::eq(earlier_entry, entry)
    })
}

/// Returns an earlier error that is worth showing beside `failure`, although it is not known to have caused it.
pub fn find_related_error<'a>(failure: ErrorCandidate<'a>, scans: &'a [LogScan<'a>]) -> Option<ErrorCandidate<'a>> {
    use Cause::*;
    if failure.error.is_slurm_kill() || failure.error.get_rank() <= Rank::Symptom {
        return iter_earlier(failure, scans).find(|earlier| {
            earlier.error.is_terminal
                && earlier.error.get_rank() >= Rank::Vague
                && earlier.error.get_cause() != failure.error.get_cause()
        });
    }
    if !matches!(failure.error.get_cause(), FileNotFound | BadArguments | BadData | GpuUnavailable | SyntaxError) {
        return None;
    }
    iter_earlier(failure, scans).find(|earlier| {
        let entry = earlier.error.matched.entry;
        entry.is_program_specific()
            && !std::ptr::eq(entry, failure.error.matched.entry)
            && matches!(entry.cause, EnvironmentSetup | CommandNotFound | FileNotFound)
    })
}

/// Iterates over the errors that may precede `failure`. The order of lines in different logs is unknown.
fn iter_earlier<'a>(failure: ErrorCandidate<'a>, scans: &'a [LogScan<'a>]) -> impl Iterator<Item = ErrorCandidate<'a>> {
    scans.iter().flat_map(LogScan::iter_candidates).filter(move |candidate| {
        !std::ptr::eq(candidate.scan, failure.scan) || candidate.error.line_index < failure.error.line_index
    })
}

/// Some exit statuses are more informative than a weak error, unless the two agree.
fn agrees_with_exit(error: &ErrorLine, job: &Job) -> bool {
    let cause = error.get_cause();
    match job.outcome.exit.map(|exit| if exit.signal == 0 { exit.code } else { exit.signal.saturating_add(128) }) {
        _ if error.get_rank() >= Rank::Vague => true,
        Some(126 | 127) => error.get_rank() == Rank::Minor,
        Some(134 | 137) if cause == Cause::ProgramError && !error.is_weak() => true,
        Some(137) => cause == Cause::OutOfMemory,
        Some(132..=139) => cause == Cause::Crash,
        _ => cause != Cause::Unknown,
    }
}

/// Returns the error of a job that had already failed, and whose other processes waited until Slurm killed them.
fn find_failure_before_hang<'a>(job: &Job, scan: &'a LogScan<'a>, recorded: Cause) -> Option<ErrorCandidate<'a>> {
    use Cause::*;
    if !matches!(recorded, TimeLimit | Cancelled) {
        return None;
    }
    // Errors after Slurm's message result from the kill.
    let kill_index =
        scan.errors.iter().position(|error| error.get_cause() == recorded && error.get_rank() >= Rank::Fatal);
    let errors = &scan.errors[..kill_index.unwrap_or(scan.errors.len())];
    let end_offset = kill_index.map_or(scan.output_line_count, |index| scan.errors[index].output_offset);
    let failure = find_last_failure(job, scan, errors)?;
    let error = failure.error;
    let last_error = errors.iter().rfind(|error| !error.is_weak())?;
    let is_last_output = end_offset - last_error.output_offset <= MAX_ADJACENT_GAP_LINES
        && end_offset - error.output_offset <= MAX_LINES_AFTER_HANDLED_ERROR;
    // The other ranks of a PyTorch job cannot finish without this one, whatever they print meanwhile.
    let label = failure.get_line().process_label();
    let later_lines = scan.output_indices.iter().filter(|&&index| index > error.line_index);
    let is_lost_rank = label.starts_with("[rank")
        && later_lines.map(|&index| scan.lines[index].process_label()).all(|other| other != label);
    let is_process_failure = match error.get_cause() {
        CommunicationError => error.get_rank() >= Rank::Symptom,
        OutOfMemory | GpuOutOfMemory | GpuError | Crash => error.get_rank() >= Rank::Fatal,
        _ => false,
    };
    // An error from one of the script's later commands shows that the script continued.
    let has_continued = errors.iter().any(|later| {
        later.line_index > error.line_index
            && later.get_rank() == Rank::Minor
            && later.matched.entry.is_program_specific()
    });
    let has_exited = error.is_terminal && error.get_rank() >= Rank::Vague && !has_continued;
    // Without Slurm's message the order is unknown, and the kill may have caused a crash or an exception.
    let may_follow_kill = kill_index.is_none() && matches!(error.get_cause(), Crash | ProgramError);
    let has_hung = is_last_output && (is_process_failure || has_exited) || is_lost_rank && has_exited;
    (has_hung && !may_follow_kill).then_some(failure)
}
