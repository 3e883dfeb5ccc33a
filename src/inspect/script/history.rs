//! Finds the last successful run of a script.

use crate::diagnose::script::ScriptRun;
use crate::model::{Job, Seconds, State, Text};
use crate::slurm::{Cluster, Commands, Selection, SubmissionRow, collect_queue};
use crate::util::time::DAY;

/// The second range is searched only if the first has no run, and never by a watcher.
const SEARCH_RANGES: [Seconds; 2] = [DAY, Seconds::days(30)];

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct SuccessKey {
    pub user: Text,
    /// The cluster, and [`ScriptRun::compute_key`].
    pub script: String,
}

impl SuccessKey {
    pub(super) fn new(job: &Job, submit_line: Option<&str>) -> Option<Self> {
        let script = ScriptRun::compute_key(job, submit_line)?;
        Some(Self {
            user: job.user.clone()?,
            script: format!("{}/{script}", job.cluster.as_deref().unwrap_or_default()),
        })
    }
}

#[async_trait::async_trait]
pub trait SuccessStore: Send + Sync {
    async fn load_success(&self, key: SuccessKey) -> Option<ScriptRun>;
}

/// A task of the same array shows that the script works, so nothing has changed.
pub fn is_earlier_run(success: &Job, job: &Job) -> bool {
    success.get_parent_id() != job.get_parent_id() && success.times.submit <= job.times.submit
}

/// Searches accounting if it has the job's `submit_line`, and else the controller.
pub async fn find_success_in_slurm(
    commands: &Commands,
    job: &Job,
    submit_line: Option<&str>,
    is_watcher: bool,
) -> Option<ScriptRun> {
    let success = match submit_line {
        Some(line) => search_accounting(commands, job, line, &SEARCH_RANGES[..if is_watcher { 1 } else { 2 }]).await?,
        None => search_controller(commands, job).await?,
    };
    if !is_earlier_run(&success, job) {
        return None;
    }
    let submitted = commands.fetch_script(&success).await;
    Some(ScriptRun::new(&success, submitted.text.as_deref(), submitted.submit_line.as_deref()))
}

async fn search_accounting(commands: &Commands, job: &Job, submit_line: &str, ranges: &[Seconds]) -> Option<Job> {
    // Accounting has no `Command`, so both keys come from submit lines.
    let compute_key = |name: Option<&Text>, work_dir: Option<&Text>, line: &str| {
        let mut row = Job { name: name.cloned(), ..Job::default() };
        row.files.work_dir = work_dir.cloned();
        ScriptRun::compute_key(&row, Some(line))
    };
    let key = Some(compute_key(job.name.as_ref(), job.files.work_dir.as_ref(), submit_line)?);
    let is_match = |row: &SubmissionRow| {
        row.submit <= job.times.submit && compute_key(Some(&row.name), Some(&row.work_dir), &row.submit_line) == key
    };
    let end = if job.state == State::Running { job.times.start? } else { job.times.end? } + Seconds(1);
    for &range in ranges {
        let mut rows = commands.list_completed_submissions(job.user.as_ref()?, end - range, end).await.ok()?;
        rows.sort_by_key(|row| row.end);
        if let Some(row) = rows.into_iter().rfind(is_match) {
            let runs = commands.query_rows(std::slice::from_ref(&row.label)).await.ok()?;
            let is_same_run =
                |run: &Job| run.state == State::Completed && run.user == job.user && run.times.end == row.end;
            return runs.into_iter().rfind(is_same_run);
        }
    }
    None
}

/// The listing holds only the caller's jobs.
async fn search_controller(commands: &Commands, job: &Job) -> Option<Job> {
    let key = Some(ScriptRun::compute_key(job, None)?);
    let selection = Selection::Scope(job.times.submit?, job.times.submit?);
    let (jobs, _) = collect_queue(async |jobs| commands.query_squeue(selection, jobs).await).await.ok()?;
    let is_match = |other: &Job| {
        other.state == State::Completed
            && other.user == job.user
            && other.times.submit <= job.times.submit
            && ScriptRun::compute_key(other, None) == key
    };
    jobs.into_iter().filter(is_match).max_by_key(|other| other.times.end)
}
