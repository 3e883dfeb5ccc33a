//! Lists the errors in one log, and counts the ordinary output between them.

use super::catalog::{CandidateCache, CatalogMatcher, LineContext, LineMatch, Rank};
use super::frame::is_raised_in_user_code;
use super::line::{LogLine, split_lines};
use super::stale::count_stale_errors;
use super::{LogExcerpt, block};
use crate::model::{Cause, Job, State};
use foldhash::HashMap;

/// The number of lines of ordinary output that may separate an error from its detail.
const MAX_DETAIL_GAP: usize = 2;
const HELP_RULER_WIDTH: usize = 74;
const MAX_HELP_LINES: usize = 40;
/// The number of lines of ordinary output that may separate an error from the report of the exit.
const MAX_EXIT_REPORT_GAP: usize = 4;

pub struct LogScan<'a> {
    pub log: &'a LogExcerpt,
    pub is_workflow_step: bool,
    pub lines: Vec<LogLine<'a>>,
    pub errors: Vec<ErrorLine<'a>>,
    /// The number of lines that are not errors, stack frames or known noise.
    pub output_line_count: usize,
    /// The indices of those lines, without the omitted ones.
    pub output_indices: Vec<usize>,
}

pub struct ErrorLine<'a> {
    pub matched: LineMatch<'a>,
    pub line_index: usize,
    /// The index of the line that introduces this error's message, such as `Fatal error:`.
    pub heading_index: Option<usize>,
    /// The number of lines of ordinary output before the error.
    pub output_offset: usize,
    /// The log shows that a process exited on this error.
    pub is_terminal: bool,
    /// The shell, a launcher or the program itself reports the exit just after the error.
    pub has_exit_report: bool,
}

/// An error and the log that contains it.
#[derive(Clone, Copy)]
pub struct ErrorCandidate<'a> {
    pub scan: &'a LogScan<'a>,
    pub error: &'a ErrorLine<'a>,
}

impl<'a> ErrorCandidate<'a> {
    pub fn get_line(&self) -> &'a LogLine<'a> {
        &self.scan.lines[self.error.line_index]
    }

    pub fn count_output_after(&self) -> usize {
        self.scan.count_output_after(self.error)
    }
}

impl ErrorLine<'_> {
    pub fn get_cause(&self) -> Cause {
        self.matched.entry.cause
    }

    pub fn get_rank(&self) -> Rank {
        self.matched.rank
    }

    pub fn is_weak(&self) -> bool {
        self.matched.is_weak()
    }

    /// Whether a program or its launcher reports that a process has exited, without the reason.
    pub fn is_exit_report(&self) -> bool {
        self.get_rank() == Rank::Secondary && self.matched.entry.terminal
    }

    /// Whether programs print an error like this one only as they exit.
    fn is_always_terminal(&self) -> bool {
        use Cause::*;
        let entry = self.matched.entry;
        let is_catchable = !entry.is_program_specific()
            || matches!(entry.cause, GpuOutOfMemory | NumericalError | NetworkError | DiskFull | Authentication)
            || entry.exit_code.is_some();
        entry.rank >= Rank::Fatal && self.get_rank() >= Rank::Fatal && !is_catchable
    }

    /// Whether this is Slurm's message that it killed the job.
    pub fn is_slurm_kill(&self) -> bool {
        self.get_rank() == Rank::Decisive
            && matches!(self.get_cause(), Cause::TimeLimit | Cause::Cancelled | Cause::Preempted | Cause::NodeFailure)
    }

    /// Whether `next` reports the same error more precisely: it adds the cause, or captures a value.
    fn is_refined_by(&self, next: &Self) -> bool {
        if self.get_rank() < Rank::Vague
            || next.get_rank() < Rank::Error
            || next.is_slurm_kill()
            || next.output_offset - self.output_offset > MAX_DETAIL_GAP
        {
            return false;
        }
        let entry = self.matched.entry;
        if self.get_cause() == next.get_cause() {
            return entry.has_specific_cause() && !self.matched.has_captures && next.matched.has_captures;
        }
        let lacks_cause =
            self.matched.is_heading || entry.general && (!entry.has_specific_cause() || entry.cause == Cause::Crash);
        // These two causes belong to the script's next command.
        lacks_cause
            && next.matched.entry.has_specific_cause()
            && !matches!(next.get_cause(), Cause::CommandNotFound | Cause::Crash)
    }
}

impl<'a> LogScan<'a> {
    pub fn new(matcher: &'a CatalogMatcher, job: &Job, log: &'a LogExcerpt, is_workflow_step: bool) -> Self {
        let lines = split_lines(&log.text);
        let mut scanner = LogScanner::new(matcher, &lines);
        for index in 0..lines.len() {
            scanner.scan_line(index);
        }
        let LogScanner { errors, output_line_count, output_indices, .. } = scanner;
        let mut scan = Self { log, is_workflow_step, lines, errors, output_line_count, output_indices };
        // A step may have been a job of its own, of which only the failure is known.
        let step_job = Job { state: State::Failed, ..Job::default() };
        let job = if is_workflow_step { &step_job } else { job };
        let stale_count = count_stale_errors(&scan, job);
        scan.errors.drain(..stale_count);
        scan.demote_by_exit_code(job);
        scan.mark_terminal_errors();
        scan
    }

    pub fn iter_candidates(&'a self) -> impl DoubleEndedIterator<Item = ErrorCandidate<'a>> + ExactSizeIterator {
        self.errors.iter().map(move |error| ErrorCandidate { scan: self, error })
    }

    /// Much ordinary output after an error shows that the job continued.
    pub fn count_output_after(&self, error: &ErrorLine) -> usize {
        self.output_line_count - error.output_offset
    }

    /// Attributes each exit report to the errors just before it.
    fn mark_terminal_errors(&mut self) {
        let is_r_error = |index: usize| {
            self.lines[index].get_content().starts_with("Error in ") && self.lines[index].text.contains(" :")
        };
        let mut report_offset = None;
        // R also prints the errors that `try` catches. Only the last one before `Execution halted` was uncaught.
        let mut is_halted = false;
        for error in self.errors.iter_mut().rev() {
            // Exits after a kill result from the kill.
            if error.is_slurm_kill() || error.get_cause() == Cause::TimeLimit {
                report_offset = None;
                continue;
            }
            if error.is_exit_report() {
                report_offset = Some(error.output_offset);
                is_halted = true;
                continue;
            }
            // The message may be on the line below.
            if error.get_rank() == Rank::Fatal
                && (error.line_index.saturating_sub(1)..=error.line_index).any(is_r_error)
            {
                error.has_exit_report = std::mem::take(&mut is_halted);
                if !error.has_exit_report && !error.matched.entry.is_program_specific() {
                    error.matched.rank = Rank::Error;
                }
            } else if error.get_rank() >= Rank::Vague {
                error.has_exit_report =
                    report_offset.is_some_and(|offset| offset - error.output_offset <= MAX_EXIT_REPORT_GAP);
            }
            error.is_terminal |= error.has_exit_report || error.is_always_terminal();
            // A program often reports an error and then crashes.
            if error.is_terminal && error.get_cause() == Cause::Crash {
                report_offset = Some(error.output_offset);
            }
        }
    }

    /// The shell continues after a command that it cannot run, unless that was the last one.
    fn demote_by_exit_code(&mut self, job: &Job) {
        for error in &mut self.errors {
            let (Some(expected), Some(exit)) = (error.matched.entry.exit_code, job.outcome.exit) else { continue };
            let is_last_output = exit.is_success() && self.output_line_count - error.output_offset <= MAX_DETAIL_GAP;
            if exit.code != expected && !is_last_output {
                error.matched.rank = error.get_rank().min(Rank::Error);
            }
        }
    }
}

struct LogScanner<'a, 'lines> {
    matcher: &'a CatalogMatcher,
    lines: &'lines [LogLine<'a>],
    /// Ranks and loops repeat most lines.
    match_cache: HashMap<&'lines str, LineMatch<'a>>,
    candidate_cache: CandidateCache,
    errors: Vec<ErrorLine<'a>>,
    output_line_count: usize,
    output_indices: Vec<usize>,
    /// The output offset of the last error that is not a weak match.
    last_error_offset: Option<usize>,
    /// The index of the ruler that opened one of Open MPI's help messages.
    help_start: Option<usize>,
    /// The indent of the Python frame whose source code follows.
    frame_indent: Option<usize>,
    /// The output offset at which a handled traceback began.
    handled_start: Option<usize>,
    /// The line index at which the last handled traceback ended.
    handled_end: Option<usize>,
}

impl<'a, 'lines> LogScanner<'a, 'lines> {
    fn new(matcher: &'a CatalogMatcher, lines: &'lines [LogLine<'a>]) -> Self {
        Self {
            matcher,
            lines,
            match_cache: HashMap::default(),
            candidate_cache: CandidateCache::default(),
            errors: Vec::new(),
            output_line_count: 0,
            output_indices: Vec::new(),
            last_error_offset: None,
            help_start: None,
            frame_indent: None,
            handled_start: None,
            handled_end: None,
        }
    }

    fn scan_line(&mut self, index: usize) {
        let line = &self.lines[index];
        self.output_line_count += line.omitted_line_count;
        if line.get_content().starts_with("File \"") {
            self.frame_indent = Some(line.get_indent());
            if self.match_output_line(line).is_some_and(|matched| matched.rank == Rank::Handled) {
                self.handled_start = Some(self.output_line_count);
            }
            return;
        }
        if self.frame_indent.is_some_and(|indent| line.get_indent() > indent) {
            return;
        }
        let follows_frame = self.frame_indent.take().is_some();
        if line.chains_tracebacks() {
            self.chain_traceback(index);
            return;
        }
        // R prints where an error surfaced, and then the error itself.
        if line.get_content().starts_with("Caused by error") {
            self.errors.pop_if(|outer| outer.matched.is_heading);
        }
        // Java prints the outermost exception first.
        if line.get_content().starts_with("Caused by: ")
            && let Some(outer) = self.errors.last_mut()
            && outer.get_rank() == Rank::Fatal
            && outer.output_offset == self.output_line_count
            && !outer.matched.entry.has_specific_cause()
        {
            outer.matched.rank = Rank::Vague;
        }
        let heading_index = self.find_heading(index);
        let mut matched = match heading_index {
            Some(_) => self.matcher.match_line(&line.searched_text(), LineContext::ErrorMessage),
            None => self.match_output_line(line),
        };
        // An exception's name need not end in `Error`.
        if follows_frame
            && line.is_exception()
            && self.is_in_traceback()
            && matched.as_ref().is_none_or(LineMatch::is_weak)
        {
            matched = self.matcher.match_line(&format!("Exception: {}", line.searched_text()), LineContext::Output);
        }
        let is_output = !self.track_help_message(index) && heading_index.is_none() && line.is_output();
        let Some(matched) = matched else {
            if is_output {
                self.count_output(index);
            }
            return;
        };
        self.handled_start.take_if(|start| self.output_line_count - *start > MAX_DETAIL_GAP);
        match matched.rank {
            Rank::Ignore => {}
            Rank::Handled => self.handled_start = Some(self.output_line_count),
            _ if self.handled_start.is_some() && line.is_exception() => {
                self.handled_start = None;
                self.handled_end = Some(index);
            }
            Rank::Secondary if self.handled_start.is_some() => {}
            _ if matched.is_weak() && heading_index.is_some() => {}
            _ => {
                let error = ErrorLine {
                    is_terminal: matched.is_terminal && matched.rank > Rank::Secondary
                        || matched.rank >= Rank::Secondary
                            && line.is_exception()
                            && block::is_uncaught_exception(self.lines, index),
                    matched,
                    line_index: index,
                    heading_index,
                    output_offset: self.output_line_count,
                    has_exit_report: false,
                };
                // A weak match is ordinary output, unless it is part of a run of errors.
                if is_output && error.is_weak() && self.last_error_offset != Some(self.output_line_count) {
                    self.count_output(index);
                } else if !error.is_weak() {
                    self.last_error_offset = Some(self.output_line_count);
                }
                if error.matched.entry.follows_message {
                    self.push_preceding_message(&error);
                }
                self.push_error(error);
            }
        }
    }

    fn match_output_line(&mut self, line: &'lines LogLine) -> Option<LineMatch<'a>> {
        if let Some(matched) = self.match_cache.get(line.get_content()) {
            return Some(matched.clone());
        }
        let matched = self.matcher.match_with_cache(&line.searched_text(), &mut self.candidate_cache)?;
        self.match_cache.insert(line.get_content(), matched.clone());
        Some(matched)
    }

    fn count_output(&mut self, index: usize) {
        self.output_line_count += 1;
        self.output_indices.push(index);
    }

    /// Returns whether the line at `index` is inside a help message of Open MPI.
    fn track_help_message(&mut self, index: usize) -> bool {
        self.help_start.take_if(|start| index - *start > MAX_HELP_LINES);
        let content = self.lines[index].get_content();
        if content.len() == HELP_RULER_WIDTH && content.bytes().all(|byte| byte == b'-') {
            self.help_start = self.help_start.xor(Some(index));
        }
        self.help_start.is_some()
    }

    /// Adds the line before `marker` as an error, unless it already is one.
    fn push_preceding_message(&mut self, marker: &ErrorLine<'a>) {
        let mut preceding = block::iter_preceding(self.lines, marker.line_index).take(MAX_DETAIL_GAP + 1);
        let Some(line_index) = preceding.find(|&index| self.lines[index].has_alphanumeric()) else { return };
        let has_reason = self.errors.iter().rfind(|error| !error.is_weak()).is_some_and(|error| {
            error.get_rank() >= Rank::Vague && marker.output_offset - error.output_offset <= MAX_DETAIL_GAP
        });
        let matched = self.matcher.match_line(&self.lines[line_index].searched_text(), LineContext::ErrorMessage);
        if has_reason
            || matched.as_ref().is_some_and(|matched| {
                matched.entry.is_noise() || matched.rank == Rank::Secondary && !matched.is_weak()
            })
        {
            return;
        }
        let mut matched = matched.filter(|matched| !matched.is_weak()).unwrap_or_else(|| marker.matched.clone());
        matched.rank = matched.rank.max(Rank::Vague);
        self.errors.pop_if(|error| error.line_index == line_index);
        self.errors.push(ErrorLine { matched, line_index, heading_index: None, ..*marker });
    }

    /// Handles the line between two chained Python tracebacks.
    fn chain_traceback(&mut self, index: usize) {
        if self.handled_end.is_some_and(|end| index - end <= MAX_DETAIL_GAP) {
            self.handled_start = Some(self.output_line_count);
        } else if let Some(inner) = self.errors.last_mut()
            && !inner.matched.entry.has_specific_cause()
            && !(self.lines[index].get_content().starts_with("The above")
                && is_raised_in_user_code(self.lines, inner.line_index))
        {
            // The outer exception is more informative, unless it only wraps one from the user's own code.
            inner.matched.rank = inner.get_rank().min(Rank::Error);
        }
    }

    /// Returns the index of the heading whose message includes the line at `index`.
    fn find_heading(&self, index: usize) -> Option<usize> {
        let last = self.errors.last()?;
        let heading_index = if last.matched.is_heading { last.line_index } else { last.heading_index? };
        let is_in_message = last.output_offset == self.output_line_count
            && block::list_lines_under_heading(self.lines, heading_index).contains(&index);
        is_in_message.then_some(heading_index)
    }

    fn is_in_traceback(&self) -> bool {
        self.errors.last().is_some_and(|last| {
            last.output_offset == self.output_line_count && self.lines[last.line_index].starts_traceback()
        })
    }

    /// Adds `error`, in place of the previous error if it refines that one.
    fn push_error(&mut self, mut error: ErrorLine<'a>) {
        let errors = &mut self.errors;
        let previous = (0..errors.len()).rev().take(MAX_DETAIL_GAP + 1).find(|&index| !errors[index].is_weak());
        if let Some(index) = previous
            && errors[index].is_refined_by(&error)
        {
            error.matched.rank = error.get_rank().max(errors[index].get_rank());
            error.is_terminal |= errors[index].is_terminal;
            errors.truncate(index);
        }
        errors.push(error);
    }
}
