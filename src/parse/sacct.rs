//! The rows of `sacct`: a job, then its steps.

use super::accounting::{self, Step};
use super::fields::{Field, JobBuilder};
use super::squeue::OutputError;
use super::usage::{GpuReading, parse_total_memory};
use super::values;
use crate::model::{Job, Text};
use foldhash::HashMap;
use jiff::tz::TimeZone;

#[derive(Clone, Copy, PartialEq)]
pub enum Column {
    /// `7`, `7_3`, `7_[4-9]` or `7+1`, and for a step, `.batch` or `.0` after that.
    Label,
    /// The largest task's peak.
    TaskMemory,
    /// With the sum of all tasks' peaks.
    TotalUsage,
    /// A table from `--clusters` or `--federation` may hold one id once for each cluster.
    Cluster,
    Plain(Field),
    Unused,
}

/// The columns that a live source requests, if its Slurm version supports them.
pub const COLUMNS: [(&str, Column); 33] = [
    ("JobID", Column::Label),
    ("JobIDRaw", Column::Plain(Field::Id)),
    ("Cluster", Column::Cluster),
    ("User", Column::Plain(Field::User)),
    ("Account", Column::Plain(Field::Account)),
    ("Partition", Column::Plain(Field::Partition)),
    ("QOS", Column::Plain(Field::Qos)),
    ("State", Column::Plain(Field::State)),
    ("Reason", Column::Plain(Field::Reason)),
    ("ExitCode", Column::Plain(Field::Exit)),
    ("DerivedExitCode", Column::Plain(Field::DerivedExit)),
    ("Submit", Column::Plain(Field::Submit)),
    ("Eligible", Column::Plain(Field::Eligible)),
    ("Start", Column::Plain(Field::Start)),
    ("End", Column::Plain(Field::End)),
    ("Elapsed", Column::Plain(Field::RunTime)),
    ("Timelimit", Column::Plain(Field::TimeLimit)),
    ("NodeList", Column::Plain(Field::Nodes)),
    ("NTasks", Column::Plain(Field::Tasks)),
    ("ReqTRES", Column::Plain(Field::RequestedTres)),
    ("AllocTRES", Column::Plain(Field::AllocatedTres)),
    ("ReqMem", Column::Plain(Field::RequestedMemory)),
    ("MaxRSS", Column::TaskMemory),
    ("TRESUsageInTot", Column::TotalUsage),
    ("TotalCPU", Column::Plain(Field::CpuTime)),
    ("WorkDir", Column::Plain(Field::WorkDir)),
    ("JobName", Column::Plain(Field::Name)),
    ("Comment", Column::Plain(Field::Comment)),
    ("AdminComment", Column::Plain(Field::AdminComment)),
    ("FailedNode", Column::Plain(Field::FailedNode)),
    ("StdOut", Column::Plain(Field::StdOut)),
    ("StdErr", Column::Plain(Field::StdErr)),
    ("Restarts", Column::Plain(Field::Restarts)),
];

pub(super) fn find_column(name: &str) -> Column {
    const OTHERS: [(&str, Field); 7] = [
        ("Name", Field::Name),
        ("ElapsedRaw", Field::RunSeconds),
        ("TimelimitRaw", Field::LimitMinutes),
        ("AllocCPUS", Field::Cpus),
        ("NCPUS", Field::Cpus),
        ("NNodes", Field::NodeCount),
        ("AllocNodes", Field::NodeCount),
    ];
    let mut known = COLUMNS.into_iter().chain(OTHERS.into_iter().map(|(name, field)| (name, Column::Plain(field))));
    known.find(|(known, _)| known.eq_ignore_ascii_case(name.trim())).map_or(Column::Unused, |(_, column)| column)
}

/// Parses live output, in which `delimiter` follows every value and `nonce` comes before every time.
///
/// The delimiter is an argument, so another user could read it from the process list and put it in a comment. The nonce is secret,
/// and a row's submit time comes before any free text, so a row made that way lacks it.
pub fn parse_delimited(
    text: &str,
    delimiter: &str,
    nonce: &str,
    columns: &[(&str, Column)],
    zone: &TimeZone,
) -> Result<Vec<Job>, OutputError> {
    let mut table = SacctTable::new(zone, false);
    super::squeue::for_each_row(text, delimiter, columns.len(), |values| {
        let row = columns.iter().map(|&(_, column)| column).zip(values.iter().copied());
        if row.clone().any(|(column, value)| column == Column::Plain(Field::Submit) && value.starts_with(nonce)) {
            table.add_row(row.map(|(column, value)| (column, value.strip_prefix(nonce).unwrap_or(value))));
        }
    })?;
    let mut jobs = table.into_jobs();
    if jobs.is_empty() && text.contains(delimiter) {
        return Err(OutputError::WrongTimeFormat);
    }
    for job in &mut jobs {
        accounting::match_controller(job);
        if let Some(usage) = &mut job.usage.gpu
            && job.allocation.gpus > Some(1)
            && counts_only_last_gpu(columns)
        {
            usage.peak_utilization = None;
        }
    }
    // Before 23.02, the controller reports `JobLaunchFailure` for a script that a signal killed.
    if is_before_23_02(columns) {
        for job in jobs.iter_mut().filter(|job| job.get_reason_code() == Some("RaisedSignal")) {
            job.reason = Some("JobLaunchFailure".into());
        }
    }
    Ok(jobs)
}

/// Whether `sacct` lacks a column which that release added.
pub fn is_before_23_02(columns: &[(&str, Column)]) -> bool {
    !columns.iter().any(|&(_, column)| column == Column::Plain(Field::FailedNode))
}

/// Whether Slurm is 23.02 or 23.11, which record the usage of only the last GPU of a step. 24.05 added `StdOut`.
pub fn counts_only_last_gpu(columns: &[(&str, Column)]) -> bool {
    !is_before_23_02(columns) && !columns.iter().any(|&(_, column)| column == Column::Plain(Field::StdOut))
}

pub(super) struct SacctTable<'a> {
    zone: &'a TimeZone,
    /// A saved table's components keep the ids that it shows. A live query's must match the controller's.
    is_saved: bool,
    jobs: Vec<Job>,
    /// The index of the latest row of each cluster and label.
    latest: HashMap<(Option<Text>, Text), usize>,
}

impl<'a> SacctTable<'a> {
    pub fn new(zone: &'a TimeZone, is_saved: bool) -> Self {
        Self { zone, is_saved, jobs: Vec::new(), latest: HashMap::default() }
    }

    pub fn add_row<'v>(&mut self, row: impl Iterator<Item = (Column, &'v str)>) {
        let mut builder = JobBuilder::new(self.zone);
        let mut label = None;
        let mut largest_task = "";
        let mut total_usage = "";
        for (column, value) in row {
            match column {
                Column::Label => label = Some(value.trim()),
                Column::Cluster => {
                    builder.job.cluster = Some(value.trim()).filter(|name| !name.is_empty()).map(Text::from)
                }
                Column::TaskMemory => largest_task = value,
                Column::TotalUsage => total_usage = value,
                Column::Plain(field) => builder.set_field(field, value),
                Column::Unused => {}
            }
        }
        let mut job = builder.into_job();
        job.outcome.exit_may_be_cut = job.outcome.exit.filter(|exit| exit.code != 0).map(|_| true);
        let label = label.map_or_else(|| job.id.clone(), Text::from);
        if let Some((label, step)) = label.split_once('.') {
            let Some(&index) = self.latest.get(&(job.cluster.clone(), label.into())) else { return };
            // The `extern` step holds the processes of ssh sessions, which can use the job's GPUs.
            if let Some(reading) = GpuReading::parse(total_usage) {
                reading.add_peak_to(&mut self.jobs[index]);
            }
            if step != "extern" {
                let step = Step {
                    is_batch: step == "batch",
                    state: job.state,
                    exit: job.outcome.exit,
                    total_memory: parse_total_memory(total_usage),
                    task_memory: values::parse_size(largest_task, 1),
                    task_count: job.allocation.task_count,
                    node_count: job.allocation.node_count,
                };
                accounting::add_step(&mut self.jobs[index], step);
            }
            return;
        }
        if let Some((array, tasks)) = label.split_once('_') {
            job.array_job_id = Some(array.into());
            job.array_task_id = Some(tasks.trim_matches(['[', ']']).into());
        } else if let Some((leader, _)) = label.split_once('+') {
            job.het_job_id = Some(leader.into());
            if self.is_saved {
                job.id.clone_from(&label);
            }
        }
        if job.id.is_empty() {
            job.id.clone_from(&label);
        }
        self.latest.insert((job.cluster.clone(), label), self.jobs.len());
        self.jobs.push(job);
    }

    pub fn into_jobs(mut self) -> Vec<Job> {
        accounting::finalize_rows(&mut self.jobs);
        self.jobs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comment_that_contains_the_delimiter_adds_no_job() {
        let columns = ["JobID", "State", "Submit", "Comment"].map(|name| (name, find_column(name)));
        let text = "1;COMPLETED;nonce100;x;\n2;FAILED;100;y;\n3;FAILED;nonce100;;\n";
        let jobs = parse_delimited(text, ";", "nonce", &columns, &TimeZone::UTC).unwrap();
        assert_eq!(
            jobs.iter().map(|job| (job.id.as_str(), job.times.submit.map(|time| time.as_unix()))).collect::<Vec<_>>(),
            [("1", Some(100)), ("3", Some(100))]
        );
        assert!(parse_delimited(text, ";", "ignored", &columns, &TimeZone::UTC).is_err());
    }
}
