//! The output of `squeue`, queried with a delimiter that no job's text can hold.

use super::fields::{Field, JobBuilder};
use super::scheduler::parse_request;
use crate::model::{Job, State};
use jiff::tz::TimeZone;

const COLUMNS: [(&str, Field); 30] = [
    ("JobID", Field::Id),
    ("ArrayJobID", Field::ArrayJob),
    ("ArrayTaskID", Field::ArrayTask),
    ("HetJobID", Field::HetJob),
    ("UserName", Field::User),
    ("Account", Field::Account),
    ("Partition", Field::Partition),
    ("QOS", Field::Qos),
    ("State", Field::State),
    ("Reason", Field::Reason),
    ("exit_code", Field::Exit),
    ("DerivedEC", Field::DerivedExit),
    ("RestartCnt", Field::Restarts),
    ("SubmitTime", Field::Submit),
    ("EligibleTime", Field::Eligible),
    ("StartTime", Field::Start),
    ("EndTime", Field::End),
    ("TimeUsed", Field::RunTime),
    ("TimeLimit", Field::TimeLimit),
    ("NodeList", Field::Nodes),
    ("BatchHost", Field::BatchHost),
    ("BatchFlag", Field::Batch),
    ("tres-alloc", Field::AllocatedTres),
    ("Dependency", Field::Dependency),
    ("Name", Field::Name),
    ("Command", Field::Command),
    ("WorkDir", Field::WorkDir),
    ("StdOut", Field::StdOut),
    ("StdErr", Field::StdErr),
    ("Comment", Field::Comment),
];

/// They follow [`COLUMNS`], and matter only for a pending job.
const REQUEST_COLUMNS: [&str; 4] = ["Licenses", "ReqNodes", "Reservation", "Feature"];
const WIDTH: usize = COLUMNS.len() + REQUEST_COLUMNS.len();

#[derive(Clone, Debug, thiserror::Error)]
pub enum OutputError {
    #[error("its output does not have the requested columns")]
    WrongColumns,
    #[error("its output is truncated, or is not a list of jobs")]
    Truncated,
    #[error("it ignores SLURM_TIME_FORMAT")]
    WrongTimeFormat,
}

/// The value of `SQUEUE_FORMAT2`. The delimiter must not start with a digit, which would be read as a width.
pub fn build_format(delimiter: &str) -> String {
    let names = COLUMNS.into_iter().map(|(name, _)| name).chain(REQUEST_COLUMNS);
    names.map(|name| format!("{name}:{delimiter}")).collect::<Vec<_>>().join(",")
}

/// The length in bytes of the complete rows at the start of `text`.
pub fn measure_complete_rows(text: &[u8], delimiter: &str) -> usize {
    let row_ends = memchr::memmem::find_iter(text, delimiter).skip(WIDTH - 1).step_by(WIDTH);
    row_ends.map(|at| at + delimiter.len() + 1).take_while(|&end| end <= text.len()).last().unwrap_or(0)
}

pub fn parse_output(text: &str, delimiter: &str, zone: &TimeZone) -> Result<Vec<Job>, OutputError> {
    let mut jobs = Vec::new();
    for_each_row(text, delimiter, WIDTH, |values| {
        let mut builder = JobBuilder::new(zone);
        let mut tres = "";
        for (&(_, field), value) in COLUMNS.iter().zip(values) {
            builder.set_field(field, value);
            if field == Field::AllocatedTres {
                tres = value;
            }
        }
        let mut job = builder.into_job();
        if job.submission.batch == Some(false) {
            job.files.stdout = None;
            job.files.stderr = None;
        }
        if job.state == State::Pending {
            job.request = values.last_chunk().map(|&columns| Box::new(parse_request(tres, columns)));
        }
        job.assume_default_log();
        jobs.push(job);
    })?;
    Ok(jobs)
}

/// Truncated or misaligned output is rejected entirely: jobs missing from it would be reported as lost.
pub(super) fn for_each_row(
    text: &str,
    delimiter: &str,
    width: usize,
    mut visit_row: impl FnMut(&[&str]),
) -> Result<(), OutputError> {
    let mut start = 0;
    let mut row = Vec::with_capacity(width);
    for end in memchr::memmem::find_iter(text.as_bytes(), delimiter) {
        let value = &text[start..end];
        // The id starts its line, and with `--clusters` a heading comes above it.
        row.push(if row.is_empty() { value.rsplit('\n').next().unwrap_or(value) } else { value });
        start = end + delimiter.len();
        if row.len() == width {
            if !row[0].starts_with(|c: char| c.is_ascii_digit()) || !text[start..].starts_with('\n') {
                return Err(OutputError::WrongColumns);
            }
            visit_row(&row);
            row.clear();
        }
    }
    if row.is_empty() && is_banner(&text[start..]) { Ok(()) } else { Err(OutputError::Truncated) }
}

/// Whether text outside the rows is a site's banner, rather than a truncated row, an error or jobs in another format.
fn is_banner(text: &str) -> bool {
    const STATE_CODES: [&str; 6] = ["R", "PD", "CG", "CD", "F", "S"];
    let is_id = |word: &str| word.split(['_', '+', '.']).next().is_some_and(|id| id.parse::<u32>().is_ok());
    let is_state = |word: &str| {
        let state = State::parse(word);
        STATE_CODES.contains(&word) || (!matches!(state, State::Other(_)) && state.as_str() == word)
    };
    !text.lines().any(|line| {
        let words: Vec<_> = line.split([' ', '\t', '|']).filter(|word| !word.is_empty()).collect();
        match words[..] {
            [] => false,
            [first, ..] if first.eq_ignore_ascii_case("JobID") || first.starts_with(['{', '<']) => true,
            [only] if is_id(only) => true,
            [first, ..] if is_id(first) && words.iter().any(|word| is_state(word)) => true,
            _ => words.iter().any(|word| ["error:", "fatal:"].iter().any(|label| word.eq_ignore_ascii_case(label))),
        }
    })
}
