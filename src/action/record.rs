//! The data of one rerun, as it is planned and as the journal stores it.

use super::error::Refusal;
use crate::model::{Cause, Event, Job, Seconds, Text, Timestamp, format_text};
use crate::util::text::{compute_fingerprint, get_file_name};
use serde::{Deserialize, Serialize};

/// Allows for the difference between this host's clock and the controller's.
const CLOCK_TOLERANCE: Seconds = Seconds::minutes(5);
/// A requeue that comes later than this after its record is someone else's.
const MAX_REQUEUE_DELAY: Seconds = Seconds::hours(1);

/// One run of a job or array task.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunId {
    pub id: Text,
    pub parent_id: Text,
    pub task: Option<u32>,
    /// Distinguishes equal ids of different clusters, whose names vary between configurations.
    pub work_dir: Option<Text>,
    pub submit: Option<Timestamp>,
    pub restarts: u32,
}

impl RunId {
    pub fn from_job(job: &Job) -> Self {
        Self {
            id: job.id.clone(),
            parent_id: job.get_parent_id().clone(),
            task: job.array_task_id.as_ref().and_then(|task| task.parse().ok()),
            work_dir: job.files.work_dir.clone(),
            submit: job.times.submit,
            restarts: job.restarts.unwrap_or(0),
        }
    }
}

/// `None` keeps the job's value.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ResourceChanges {
    /// Bytes per node.
    pub memory: Option<u64>,
    /// The same amount, for a job that requests its memory per CPU.
    pub memory_per_cpu: Option<u64>,
    pub time_limit: Option<Seconds>,
    /// Includes the nodes that the job already excludes.
    pub excluded_nodes: Option<String>,
}

/// How far a run got before it failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FailurePoint {
    pub cause: Option<Cause>,
    pub run_time: Seconds,
    pub peak_memory: Option<u64>,
    /// A fingerprint of the program's last output.
    pub last_output: String,
}

impl FailurePoint {
    pub fn from_event(event: &Event) -> Self {
        let evidence = event.diagnosis.iter().flat_map(|diagnosis| &diagnosis.evidence);
        // Slurm's own messages contain the time and the limit, so they always differ.
        let is_program_output = |line: &&String| !line.contains("slurmstepd") && !line.contains("error: ");
        let lines = evidence.flat_map(|evidence| evidence.before.iter().chain([&evidence.text]));
        let lines: Vec<_> = lines.filter(is_program_output).map(String::as_bytes).collect();
        Self {
            cause: event.get_cause(),
            run_time: event.job.times.run_time.unwrap_or_default(),
            peak_memory: event.job.usage.peak_memory,
            last_output: compute_fingerprint(&lines),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rerun {
    pub run: RunId,
    pub changes: ResourceChanges,
    /// The logs that the next run would overwrite. After the rerun, only those that were preserved.
    pub logs: Vec<String>,
    /// Set if a rule requested the rerun.
    pub failure: Option<FailurePoint>,
}

impl Rerun {
    pub fn get_preserved_path(&self, log: &str) -> String {
        let run_number = self.run.restarts.saturating_add(1);
        // Many jobs may have written to a file whose name has no job id.
        if get_file_name(log).contains(self.run.parent_id.as_str()) {
            format!("{log}.run{run_number}")
        } else {
            format!("{log}.{}.run{run_number}", self.run.id)
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// Recorded before the requeue, so the job may be held.
    Requeueing,
    /// `update_error` is Slurm's reason for refusing the changes.
    Released {
        update_error: Option<String>,
    },
    /// Recorded before `sbatch` runs.
    Submitting,
    Submitted {
        job_id: Text,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RerunRecord {
    pub rerun: Rerun,
    pub recorded_at: Timestamp,
    pub stage: Stage,
}

impl RerunRecord {
    /// Fails if the run has been submitted again, or if an `sbatch` for it may still be in progress.
    pub fn check_submission(&self, now: Timestamp) -> Result<(), Refusal> {
        match &self.stage {
            Stage::Submitted { job_id } => Err(Refusal::AlreadySubmitted(job_id.clone())),
            Stage::Submitting if now - self.recorded_at < Seconds::minutes(10) => Err(Refusal::MaybeSubmitted),
            _ => Ok(()),
        }
    }

    /// Whether `job` is the run that this rerun began. A requeue resets the submit time.
    pub fn is_next_run(&self, job: &Job) -> bool {
        let run = &self.rerun.run;
        let submit_range = self.recorded_at - CLOCK_TOLERANCE..self.recorded_at + MAX_REQUEUE_DELAY;
        job.id == run.id
            && job.files.work_dir == run.work_dir
            && job.restarts == run.restarts.checked_add(1)
            && job.times.submit.is_some_and(|submit| submit_range.contains(&submit))
    }
}

/// Whether `scontrol requeuehold` holds `job`. Any other hold has another reason.
pub fn is_held_by_requeue(job: &Job) -> bool {
    job.reason.as_deref() == Some("job_requeued_in_held_state")
}

/// Returns the arguments by which scontrol selects `runs`: one for each job, and one for many tasks of an array.
pub fn format_selectors<'a>(runs: impl IntoIterator<Item = &'a RunId>) -> Vec<Text> {
    /// Keeps an argument below the kernel's limit of 128 KiB.
    const MAX_RANGES: usize = 5000;
    let mut runs: Vec<_> = runs.into_iter().map(|run| (&run.parent_id, run.task)).collect();
    runs.sort();
    let mut selectors = Vec::new();
    for group in runs.chunk_by(|a, b| a.0 == b.0) {
        let parent_id = group[0].0;
        let tasks: Vec<u32> = group.iter().filter_map(|(_, task)| *task).collect();
        let format_range = |range: &[u32]| match range {
            [first, .., last] => format!("{first}-{last}"),
            _ => range[0].to_string(),
        };
        let ranges: Vec<_> = tasks.chunk_by(|a, b| a + 1 == *b).map(format_range).collect();
        match tasks[..] {
            [] => selectors.push(parent_id.clone()),
            [task] => selectors.push(format_text!("{parent_id}_{task}")),
            _ => selectors
                .extend(ranges.chunks(MAX_RANGES).map(|chunk| format_text!("{parent_id}_[{}]", chunk.join(",")))),
        }
    }
    selectors
}
