//! Measures how far a job had come when it reached its time limit.

use super::line::LogLine;
use super::pattern::{get_group, lazy_regex};
use super::scan::LogScan;
use crate::model::{Seconds, Timestamp};
use jiff::civil::DateTime;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// A counter other than an epoch count is current only if it occurs this close to the end of the log.
const MAX_LINES_AFTER_COUNTER: usize = 200;
/// The number of lines without a timestamp that may end a log whose idle time is measured.
const MAX_LINES_AFTER_TIMESTAMP: usize = 3;
const MAX_SETUP_LINES: usize = 30;
const MIN_IDLE_TIME: Seconds = Seconds::minutes(15);

lazy_regex!(
    NAMED_COUNTER = r"(?i)\b(?<unit>epoch|step|iter(ation)?|round|episode|generation|frame|sample|batch|file|trial|cycle)s?[ :=#\[(]*(?<done>\d+) ?(/|of|out of) ?(?<total>\d+)\b"
);
lazy_regex!(PROGRESS_BAR = r"\| *(?<done>\d+)/(?<total>\d+) \[(?<elapsed>[\d:]+)<(?<remaining>[\d:]+)");
lazy_regex!(PERCENTAGE = r"(?i)(progress\W+(?<before>\d+)(\.\d+)? ?%|\b(?<after>\d+)(\.\d+)? ?% (done|complete))");
lazy_regex!(TIMESTAMP = r"\b(?<date>\d{4}[-/]\d\d[-/]\d\d)[ T](?<time>\d\d:\d\d:\d\d)");

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum ProgressUnit {
    Epoch,
    Step,
    Percent,
}

/// The state of the job's outermost loop.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoopProgress {
    pub unit: ProgressUnit,
    /// The count at which this run started, which is not 0 if it resumed from a checkpoint.
    pub start: u64,
    pub done: u64,
    pub total: u64,
    /// From a progress bar's own figures. The elapsed time may also come from the counter's timestamps.
    pub elapsed_time: Option<Seconds>,
    pub remaining_time: Option<Seconds>,
    /// The log shows no other loop and little output before this one, so it began near the start of the job.
    pub is_only_loop: bool,
}

/// The successive values of one counter.
struct CounterSeries {
    progress: LoopProgress,
    first_line_index: usize,
    last_line_index: usize,
    has_advanced: bool,
    /// An inner loop's counter starts again, so it does not measure the whole job.
    has_restarted: bool,
}

pub fn find_progress(scans: &[LogScan]) -> Option<LoopProgress> {
    let outermost = scans.iter().filter_map(|scan| find_outermost_series(&scan.lines));
    outermost.map(|series| series.progress).min_by_key(|progress| progress.unit)
}

fn find_outermost_series(lines: &[LogLine]) -> Option<CounterSeries> {
    let mut all_series: BTreeMap<(ProgressUnit, u64), CounterSeries> = BTreeMap::new();
    for (index, line) in lines.iter().enumerate() {
        for progress in parse_counters(&line.text) {
            let series = all_series.entry((progress.unit, progress.total)).or_insert_with(|| CounterSeries {
                progress: progress.clone(),
                first_line_index: index,
                last_line_index: index,
                has_advanced: false,
                has_restarted: false,
            });
            let previous = &series.progress;
            // A run starts one printing interval before its first count.
            let start = match progress.done.checked_sub(previous.done) {
                Some(interval @ 1..) if !series.has_advanced => previous.done.saturating_sub(interval),
                _ => previous.start,
            };
            series.has_advanced |= progress.done > previous.done;
            // Ranks print slightly out of order.
            series.has_restarted |= progress.done < previous.done / 2;
            series.last_line_index = index;
            series.progress = LoopProgress { start, ..progress };
        }
    }
    let is_current = |series: &CounterSeries| {
        let LoopProgress { unit, start, done, total, remaining_time: remaining_seconds, .. } = series.progress;
        let is_recent = unit == ProgressUnit::Epoch || lines.len() - series.last_line_index <= MAX_LINES_AFTER_COUNTER;
        let is_counter = series.has_advanced || unit == ProgressUnit::Epoch || remaining_seconds.is_some();
        is_recent && is_counter && !series.has_restarted && start < done && done < total
    };
    let series_count = all_series.len();
    let current = all_series.into_values().filter(is_current);
    let mut outermost =
        current.min_by_key(|series| (series.progress.unit != ProgressUnit::Epoch, series.first_line_index))?;
    outermost.progress.is_only_loop = series_count == 1 && outermost.first_line_index <= MAX_SETUP_LINES;
    if outermost.progress.elapsed_time.is_none()
        && let Some(first) = parse_timestamp(&lines[outermost.first_line_index])
        && let Some(last) = parse_timestamp(&lines[outermost.last_line_index])
        && last > first
    {
        outermost.progress.elapsed_time = Some(last - first);
    }
    Some(outermost)
}

fn parse_counters(text: &str) -> Vec<LoopProgress> {
    let text = text.as_bytes();
    // Only the last redraw in a very long line is of interest.
    let text = &text[text.len().saturating_sub(2000)..];
    let parse_number = |captures: &regex::bytes::Captures, name| get_group(captures, name)?.parse::<u64>().ok();
    let new_progress = |unit, done: u64, total| LoopProgress {
        unit,
        start: 0,
        done,
        total,
        elapsed_time: None,
        remaining_time: None,
        is_only_loop: false,
    };
    let named = NAMED_COUNTER.captures_iter(text).filter_map(|captures| {
        let is_epoch = captures["unit"].eq_ignore_ascii_case(b"epoch");
        let unit = if is_epoch { ProgressUnit::Epoch } else { ProgressUnit::Step };
        Some(new_progress(unit, parse_number(&captures, "done")?, parse_number(&captures, "total")?))
    });
    let bar = PROGRESS_BAR.captures_iter(text).last().and_then(|captures| {
        Some(LoopProgress {
            elapsed_time: parse_duration(&get_group(&captures, "elapsed")?),
            remaining_time: parse_duration(&get_group(&captures, "remaining")?),
            ..new_progress(ProgressUnit::Step, parse_number(&captures, "done")?, parse_number(&captures, "total")?)
        })
    });
    let percentage = PERCENTAGE.captures(text).and_then(|captures| {
        let done = parse_number(&captures, "before").or_else(|| parse_number(&captures, "after"))?;
        Some(new_progress(ProgressUnit::Percent, done, 100))
    });
    named.chain(bar).chain(percentage).collect()
}

/// Parses `MM:SS` or `H:MM:SS`.
fn parse_duration(text: &str) -> Option<Seconds> {
    let mut parts = text.split(':').take(3);
    parts.try_fold(0, |seconds, part| Some(seconds * 60 + i64::from(part.parse::<u32>().ok()?))).map(Seconds)
}

/// Returns for how long every log had been idle when Slurm killed the job, if that suggests a hang.
pub fn measure_idle_time(scans: &[LogScan], run_time: Option<Seconds>) -> Option<Seconds> {
    let kill = scans.iter().flat_map(LogScan::iter_candidates).rfind(|candidate| candidate.error.is_slurm_kill())?;
    let killed_at = parse_timestamp(kill.get_line())?;
    let mut timestamps = Vec::new();
    for scan in scans {
        let output = scan.lines.iter().take_while(|line| !line.text.contains("DUE TO TIME LIMIT"));
        let output: Vec<_> =
            output.filter(|line| line.is_output() && !line.get_content().starts_with("srun: ")).collect();
        let mut last_lines = output.iter().rev().take(MAX_LINES_AFTER_TIMESTAMP + 1);
        if output.len() > MAX_LINES_AFTER_TIMESTAMP && !last_lines.any(|line| parse_timestamp(line).is_some()) {
            return None;
        }
        timestamps.extend(output.into_iter().filter_map(parse_timestamp));
    }
    timestamps.sort_unstable();
    timestamps.dedup();
    let [first, _, .., last] = timestamps[..] else { return None };
    let active = last - first;
    // The program's time zone may differ from Slurm's, which adds whole hours.
    let idle = match run_time {
        Some(run_time) => (killed_at - last).min(run_time - active),
        None if resembles_zone_offset(killed_at - last) => return None,
        None => killed_at - last,
    };
    let longest_gap = timestamps.windows(2).map(|pair| pair[1] - pair[0]).max()?;
    (idle >= MIN_IDLE_TIME && idle >= active / 2 && idle > longest_gap * 3).then_some(idle)
}

fn resembles_zone_offset(difference: Seconds) -> bool {
    difference < Seconds::hours(15) && difference % Seconds::minutes(30) < Seconds::minutes(5)
}

/// Returns the line's local time, from an arbitrary origin.
fn parse_timestamp(line: &LogLine) -> Option<Timestamp> {
    let captures = TIMESTAMP.captures(line.text.as_bytes())?;
    let text = format!("{}T{}", get_group(&captures, "date")?.replace('/', "-"), get_group(&captures, "time")?);
    Some(Timestamp::from_unix(text.parse::<DateTime>().ok()?.duration_since(DateTime::ZERO).as_secs()))
}
