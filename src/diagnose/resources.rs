//! The resource changes that fix a failure, as values that a rerun can apply.

use super::advice::{Recommendation, list_recommendations};
use crate::model::{AdviceKind, Cause, Event, Job, Seconds, Text};
use crate::util::time::{HOUR, MINUTE};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResourceFix {
    /// Bytes per node.
    pub memory: Option<u64>,
    pub time_limit: Option<Seconds>,
    pub excluded_node: Option<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum WorkflowEngine {
    Snakemake,
    Nextflow,
    #[strum(serialize = "submitit")]
    Submitit,
}

/// Returns the values that the advice of the diagnosed `event` names.
pub fn suggest_resources(event: &Event) -> ResourceFix {
    let has_advice = |kind| event.advice.iter().any(|advice| advice.kind == kind);
    let mut fix = ResourceFix::default();
    for recommendation in list_recommendations(event) {
        match recommendation {
            // The advice is absent if the log or the script shows that more memory would not help.
            Recommendation::MoreMemory { suggested, .. } if has_advice(AdviceKind::Memory) => {
                let estimate = event.diagnosis.as_ref().and_then(|diagnosis| diagnosis.estimated_memory);
                fix.memory = Some(round_up_memory(estimate.unwrap_or(suggested)));
            }
            // The advice is absent if the log shows a stall.
            Recommendation::MoreTime { suggested, .. } if has_advice(AdviceKind::Time) => {
                let estimate = event.diagnosis.as_ref().and_then(|diagnosis| diagnosis.estimated_time_limit);
                fix.time_limit = Some(round_up_time(estimate.unwrap_or(suggested)));
            }
            _ => {}
        }
    }
    if matches!(event.get_cause(), Some(Cause::NodeFailure | Cause::GpuError)) || has_advice(AdviceKind::Node) {
        fix.excluded_node = event.job.get_suspect_node().cloned();
    }
    fix
}

/// Whether `jobherald rerun` would change something that made the job fail.
pub fn is_fixed_by_rerun(event: &Event) -> bool {
    event.is_failure()
        && is_plain_batch_job(&event.job)
        && detect_workflow_engine(&event.job).is_none()
        && suggest_resources(event) != ResourceFix::default()
}

/// False for an interactive, heterogeneous or scrontab job.
pub fn is_plain_batch_job(job: &Job) -> bool {
    job.submission.batch != Some(false) && job.submission.cron != Some(true) && job.het_job_id.is_none()
}

/// Recognizes the names and files that each engine gives its jobs.
pub fn detect_workflow_engine(job: &Job) -> Option<WorkflowEngine> {
    let name = job.name.as_deref().unwrap_or_default();
    let paths = [&job.submission.command, &job.files.stdout];
    let has_path =
        |parts: &[&str]| paths.into_iter().flatten().any(|path| parts.iter().any(|part| path.contains(part)));
    let has_uuid_name = job.get_display_name() != job.get_name_or_script();
    if has_uuid_name || name.starts_with("snakejob.") || has_path(&[".snakemake/"]) {
        Some(WorkflowEngine::Snakemake)
    } else if name.starts_with("nf-") || has_path(&[".command.run", ".command.log"]) {
        Some(WorkflowEngine::Nextflow)
    } else if name == "submitit" || has_path(&["submission_file_", "_0_log.out"]) {
        Some(WorkflowEngine::Submitit)
    } else {
        None
    }
}

/// Rounds up to a multiple of 1G, or of 50M below that.
pub fn round_up_memory(bytes: u64) -> u64 {
    bytes.next_multiple_of(if bytes >= 1 << 30 { 1 << 30 } else { 50 << 20 })
}

/// Rounds up to a multiple of 1 h, 15 min or 1 min.
pub fn round_up_time(time: Seconds) -> Seconds {
    let step = if time > Seconds::hours(2) {
        HOUR
    } else if time > Seconds::minutes(15) {
        Seconds::minutes(15)
    } else {
        MINUTE
    };
    step * ((time + step - Seconds(1)) / step)
}
