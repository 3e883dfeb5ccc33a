//! Text for a running or requeued job.

use super::exit::format_exit;
use super::{create_text, format_command, format_percentage, write_log_hint, write_node_failure};
use crate::diagnose::requeue::RequeueReason;
use crate::model::{DiagnosisText, Job, WarningKind};
use crate::util::text::{format_duration, format_size};
use crate::util::time::MINUTE;

pub fn describe_warning(kind: WarningKind, job: &Job) -> DiagnosisText {
    match kind {
        WarningKind::Time => {
            let limit = job.times.time_limit.unwrap_or_default();
            create_text(
                format!(
                    "It has used {} of its time limit. Slurm will stop it in {}, when its {} are up.",
                    format_percentage(job.get_time_fraction().unwrap_or(0.0)),
                    format_duration(limit - job.times.run_time.unwrap_or_default()),
                    format_duration(limit)
                ),
                "If it will not finish by then, have it save a checkpoint now, or ask the administrators to extend it.",
            )
        }
        WarningKind::Memory => create_text(
            format!(
                "It has used {} of its memory. That is {} of {}{}; beyond that it may be killed.",
                format_percentage(job.get_memory_fraction().unwrap_or(0.0)),
                format_size(job.get_max_memory().unwrap_or(0)),
                format_size(job.allocation.memory.unwrap_or(0)),
                if job.is_multi_node() { " over all its nodes" } else { "" }
            ),
            "If it is still growing, have it save a checkpoint now, and submit it again with a larger `--mem`.",
        ),
        WarningKind::Crash(_) => create_text(
            match job.files.silent_for {
                Some(idle_time) if idle_time >= MINUTE => format!(
                    "The job has not exited, and has written nothing in the {} since that error.",
                    format_duration(idle_time)
                ),
                _ => "The job has not exited, and that error is its last output so far.".into(),
            },
            format!("Unless it can recover, free its nodes with {}.", format_command("scancel ", job)),
        ),
        WarningKind::GpuIdle => super::gpu::describe_idle_gpus(job),
        WarningKind::Silence => create_text(
            format!(
                "It has written nothing for {}. It may have hung, or its output may be buffered.",
                format_duration(job.files.silent_for.unwrap_or_default())
            ),
            format!(
                "{} If it is stuck, free its nodes with {}.",
                write_log_hint(job, "where it stopped"),
                format_command("scancel ", job)
            ),
        ),
    }
}

pub fn describe_requeue(reason: RequeueReason, job: &Job) -> DiagnosisText {
    const RESTART: &str =
        "It will start again from the top of its script, and overwrite its log unless it has `--open-mode=append`.";
    match reason {
        RequeueReason::Preempted => create_text(
            "A job with higher priority preempted it. That is not the job's fault.",
            format!("Nothing. {RESTART}"),
        ),
        RequeueReason::NodeFailure => create_text(write_node_failure(job), format!("Nothing. {RESTART}")),
        RequeueReason::Exited(exit) => create_text(
            format!("Its run ended with {}.", format_exit(exit)),
            format!("{} {RESTART}", write_log_hint(job, "the error")),
        ),
    }
}
