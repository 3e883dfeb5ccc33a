//! The facts of one ended run that reports add up.

use crate::model::{Cause, Event, EventKind, Job, Seconds, Text, Timestamp, Trust};
use strum::{EnumString, IntoStaticStr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumString, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum RunOutcome {
    Completed,
    /// Also a COMPLETED job whose record or log shows an error.
    Failed,
    Cancelled,
    Lost,
    /// Its hours count, but the job is counted at its last run.
    Requeued,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct JobOwner {
    pub cluster: Option<Text>,
    pub user: Option<Text>,
    pub account: Option<Text>,
}

/// In CPU-seconds, GPU-seconds or MiB-seconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ResourceUse {
    pub allocated: i64,
    /// `None` if Slurm did not measure it.
    pub used: Option<i64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct JobRecord {
    pub label: Text,
    pub owner: JobOwner,
    pub partition: Option<Text>,
    pub nodes: Option<Text>,
    pub outcome: RunOutcome,
    pub cause: Option<Cause>,
    pub is_verified: bool,
    pub ended_at: Timestamp,
    /// More than 1 for array tasks that were cancelled before they started.
    pub task_count: i64,
    /// `None` if it never started.
    pub wait: Option<Seconds>,
    pub cpu: ResourceUse,
    pub memory: ResourceUse,
    pub gpu: ResourceUse,
}

impl JobRecord {
    /// `None` unless `event` ends a run.
    pub fn from_event(event: &Event) -> Option<Self> {
        let outcome = match event.kind {
            _ if event.is_failure() => RunOutcome::Failed,
            EventKind::Completed => RunOutcome::Completed,
            EventKind::Cancelled => RunOutcome::Cancelled,
            EventKind::Lost => RunOutcome::Lost,
            EventKind::Requeued => RunOutcome::Requeued,
            _ => return None,
        };
        let job = &event.job;
        // A lost job's run time is only that of its last snapshot.
        let has_usage = job.has_run() && outcome != RunOutcome::Lost;
        let measure = |measure_component| {
            if has_usage { sum_components(job, measure_component) } else { ResourceUse::default() }
        };
        let is_requeued = outcome == RunOutcome::Requeued;
        Some(Self {
            label: job.get_label(),
            owner: JobOwner::from(job),
            partition: job.submission.partition.clone(),
            nodes: job.allocation.nodes.clone(),
            outcome,
            cause: event.get_cause(),
            is_verified: job.trust == Trust::Slurm,
            ended_at: if outcome == RunOutcome::Lost { event.at } else { job.times.end.unwrap_or(event.at) },
            task_count: job.count_tasks() as i64,
            wait: if job.has_run() && !is_requeued { job.get_queue_wait(event.at) } else { None },
            cpu: measure(measure_cpu),
            memory: measure(measure_memory),
            gpu: measure(measure_gpu),
        })
    }
}

impl From<&Job> for JobOwner {
    fn from(job: &Job) -> Self {
        Self { cluster: job.cluster.clone(), user: job.user.clone(), account: job.submission.account.clone() }
    }
}

/// A heterogeneous job is measured only if each component that has the resource is.
fn sum_components(job: &Job, measure: fn(&Job) -> ResourceUse) -> ResourceUse {
    let parts = std::iter::once(job).chain(job.components.iter().flatten()).map(measure);
    let add_parts = |sum: ResourceUse, part: ResourceUse| ResourceUse {
        allocated: sum.allocated.saturating_add(part.allocated),
        used: sum.used.zip(part.used).map(|(sum, part)| sum.saturating_add(part)),
    };
    parts.filter(|part| part.allocated > 0).reduce(add_parts).unwrap_or_default()
}

fn multiply_by_run_time(amount: u64, job: &Job) -> i64 {
    job.times.run_time.unwrap_or_default().0.max(0).saturating_mul(amount.try_into().unwrap_or(i64::MAX))
}

fn measure_cpu(job: &Job) -> ResourceUse {
    ResourceUse {
        allocated: multiply_by_run_time(job.allocation.cpus.unwrap_or(0).into(), job),
        used: job.usage.cpu_time.map(|time| time.0),
    }
}

/// A job needs its peak for as long as it runs.
fn measure_memory(job: &Job) -> ResourceUse {
    ResourceUse {
        allocated: multiply_by_run_time(job.allocation.memory.unwrap_or(0) >> 20, job),
        used: job.get_max_memory().map(|bytes| multiply_by_run_time(bytes >> 20, job)),
    }
}

fn measure_gpu(job: &Job) -> ResourceUse {
    let allocated = multiply_by_run_time(job.allocation.gpus.unwrap_or(0).into(), job);
    ResourceUse {
        allocated,
        used: job.get_gpu_efficiency().map(|fraction| (allocated as f64 * fraction).round() as i64),
    }
}
