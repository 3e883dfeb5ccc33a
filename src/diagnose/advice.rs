//! Computes the resources to request for the next run.

use super::gpu::{GpuWaste, find_gpu_waste};
use super::termination::{TimeoutKind, classify_timeout};
use crate::model::{AdviceKind, Cause, Event, EventKind, Job, Seconds, State, Text};
use crate::util::time::HOUR;

/// The usage of a shorter run is not representative.
const MIN_RUN_TIME: Seconds = Seconds::minutes(5);
const GIB: u64 = 1 << 30;

/// The data of one [`crate::model::Advice`]. Memory sizes are bytes per node.
#[derive(Clone, Debug, PartialEq)]
pub enum Recommendation {
    MoreMemory {
        limit: u64,
        suggested: u64,
    },
    /// Derived from the size of a failed allocation in the log.
    EstimatedMemory {
        requested: u64,
        suggested: u64,
    },
    LessMemory {
        measure: MemoryMeasure,
        used: u64,
        limit: u64,
        suggested: u64,
        has_unmeasured_nodes: bool,
    },
    MoreTime {
        limit: Seconds,
        suggested: Seconds,
    },
    LessTime {
        run_time: Seconds,
        limit: Seconds,
        suggested: Seconds,
    },
    /// Extrapolated from the progress in the log.
    EstimatedTime {
        needed: Seconds,
        suggested: Seconds,
    },
    /// As `EstimatedTime`, for a job whose run time is unknown.
    TimeFactor(f64),
    FewerNodes {
        measured_count: u32,
        node_count: u32,
    },
    FewerCpus {
        busy_count: f64,
        cpu_count: u32,
        suggested_count: u32,
    },
    FewerGpus(GpuWaste),
    ExpandPath {
        path: Text,
        character: char,
    },
    /// The log of a completed job has errors.
    CheckResults,
    ExcludeNode(Text),
    /// Other users' jobs have recently failed with the same error.
    SharedError {
        other_user_count: usize,
    },
    RepeatedFailure {
        failure_count: u32,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryMeasure {
    Peak,
    PeakUpperBound,
    LastSample,
}

impl Recommendation {
    pub fn to_kind(&self) -> AdviceKind {
        match self {
            Self::MoreMemory { .. } | Self::EstimatedMemory { .. } | Self::LessMemory { .. } => AdviceKind::Memory,
            Self::MoreTime { .. } | Self::LessTime { .. } | Self::EstimatedTime { .. } | Self::TimeFactor(_) => {
                AdviceKind::Time
            }
            Self::FewerNodes { .. } | Self::FewerCpus { .. } => AdviceKind::Cpu,
            Self::FewerGpus(_) => AdviceKind::Gpu,
            Self::ExpandPath { .. } => AdviceKind::Path,
            Self::CheckResults => AdviceKind::Log,
            Self::ExcludeNode(_) => AdviceKind::Node,
            Self::SharedError { .. } | Self::RepeatedFailure { .. } => AdviceKind::History,
        }
    }
}

pub fn list_recommendations(event: &Event) -> Vec<Recommendation> {
    let job = &event.job;
    let mut recommendations = Vec::new();
    if !event.kind.is_terminal() {
        return recommendations;
    }
    match event.get_cause() {
        Some(Cause::OutOfMemory) => recommendations.extend(suggest_more_memory(job)),
        Some(Cause::TimeLimit) => recommendations.extend(suggest_more_time(job)),
        None if event.kind == EventKind::Completed && job.times.run_time >= Some(MIN_RUN_TIME) => {
            recommendations.extend(suggest_less_memory(job));
            recommendations.extend(suggest_less_time(job));
            recommendations.extend(suggest_fewer_cpus(job));
        }
        _ => {}
    }
    // A job that failed may have stopped before its GPU work.
    let ran_normally = matches!(event.get_cause(), None | Some(Cause::TimeLimit | Cause::Cancelled));
    if ran_normally && job.times.run_time >= Some(MIN_RUN_TIME) {
        recommendations.extend(find_gpu_waste(job).map(Recommendation::FewerGpus));
    }
    recommendations.extend(find_unexpanded_path(job));
    recommendations
}

fn suggest_more_memory(job: &Job) -> Option<Recommendation> {
    let limit = job.get_memory_per_node()?;
    let is_exact = !job.is_multi_node() && job.usage.peak_memory_is_upper_bound.is_none();
    let peak = if is_exact { job.get_max_memory().unwrap_or(0) } else { 0 };
    Some(Recommendation::MoreMemory { limit, suggested: (limit * 2).max(peak / 2 * 3) })
}

fn suggest_more_time(job: &Job) -> Option<Recommendation> {
    let limit = job.times.time_limit?;
    let needs_more_time = job.state == State::Timeout && classify_timeout(job) == TimeoutKind::TimeLimit;
    needs_more_time.then(|| Recommendation::MoreTime { limit, suggested: limit * 2 })
}

fn suggest_less_memory(job: &Job) -> Option<Recommendation> {
    let limit = job.get_memory_per_node()?;
    let (measure, used) = match job.usage.peak_memory {
        _ if job.is_multi_node() => (MemoryMeasure::PeakUpperBound, job.usage.node_peak_memory?),
        Some(_) if job.usage.peak_memory_is_upper_bound.is_some() => {
            (MemoryMeasure::PeakUpperBound, job.get_max_memory()?)
        }
        Some(_) => (MemoryMeasure::Peak, job.get_max_memory()?),
        // A capture's sample covers only one task.
        None if job.allocation.task_count > Some(1) => return None,
        None => (MemoryMeasure::LastSample, job.usage.sampled_memory?),
    };
    (used < limit / 2 && limit - used > 2 * GIB).then(|| Recommendation::LessMemory {
        measure,
        used,
        limit,
        suggested: (used / 2 * 3).max(GIB),
        has_unmeasured_nodes: has_unmeasured_nodes(job),
    })
}

/// Accounting measures only steps. A launcher that uses ssh starts processes outside any step.
fn has_unmeasured_nodes(job: &Job) -> bool {
    job.usage.measured_node_count.is_some() && job.usage.measured_node_count < job.allocation.node_count
}

fn suggest_less_time(job: &Job) -> Option<Recommendation> {
    let run_time = job.times.run_time?;
    let limit = job.times.time_limit?;
    (job.get_time_fraction()? < 0.25 && limit - run_time > HOUR && job.submission.batch != Some(false))
        .then(|| Recommendation::LessTime { run_time, limit, suggested: run_time * 3 / 2 })
}

fn suggest_fewer_cpus(job: &Job) -> Option<Recommendation> {
    if has_unmeasured_nodes(job) {
        return Some(Recommendation::FewerNodes {
            measured_count: job.usage.measured_node_count?,
            node_count: job.allocation.node_count?,
        });
    }
    // A site that gathers no usage records 0 CPU seconds, and no memory either.
    let cpu_time = job.usage.cpu_time.filter(|&time| time > Seconds::ZERO || job.usage.peak_memory.is_some())?;
    let cpu_count = job.allocation.cpus?;
    let busy_count = cpu_time.as_f64() / job.times.run_time?.as_f64();
    let suggested_count = (busy_count * 1.25).ceil().max(1.0) as u32;
    (cpu_count > 2 && suggested_count <= cpu_count / 2).then_some(Recommendation::FewerCpus {
        busy_count,
        cpu_count,
        suggested_count,
    })
}

fn find_unexpanded_path(job: &Job) -> Option<Recommendation> {
    let path = [&job.files.stdout, &job.files.stderr]
        .into_iter()
        .flatten()
        .find(|path| path.contains("/~/") || path.starts_with("~/") || path.contains('$'))?;
    Some(Recommendation::ExpandPath { path: path.clone(), character: if path.contains('$') { '$' } else { '~' } })
}
