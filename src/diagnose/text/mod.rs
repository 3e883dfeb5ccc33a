//! The sentences for record-level diagnoses. The parent's modules classify a job; these only write text.

mod advice;
mod exit;
mod gpu;
mod history;
mod limits;
mod live;
mod log;
mod pending;
mod queue;
mod termination;

pub use advice::{
    describe_recommendation, write_implausible_allocation_hint, write_memory_hint, write_time_limit_hint,
};
pub use history::{describe_node_incident, describe_node_rate, describe_shared_error};
pub use live::{describe_requeue, describe_warning};
pub use log::{describe_earlier_error, describe_progress, describe_stall, describe_stop_after_error};
pub use pending::describe_wait;
pub use queue::{describe_blocked_jobs, describe_root_diagnosis};
pub use termination::{describe_lost_job, describe_termination};

use crate::model::{DiagnosisText, Job, Seconds};
use crate::util::text::{format_duration, format_size, quote_code};

fn create_text(summary: impl Into<String>, hint: impl Into<String>) -> DiagnosisText {
    DiagnosisText { summary: summary.into(), hint: hint.into() }
}

/// Returns `63%`. A value is never rounded to 0% or 100%.
fn format_percentage(fraction: f64) -> String {
    match fraction {
        ..0.01 => "under 1%".into(),
        0.995..1.0 => "over 99%".into(),
        _ => format!("{:.0}%", fraction * 100.0),
    }
}

/// Returns a command that ends with the job's id, such as `scancel 203_3`.
fn format_command(prefix: &str, job: &Job) -> String {
    let id = if job.is_task_range() { job.get_parent_id().clone() } else { job.get_label() };
    quote_code(&format!("{prefix}{}", if id.is_empty() { "JOB" } else { &id }))
}

/// Returns `4G`, or `4G per node` for a job with several nodes.
fn format_memory_limit(bytes_per_node: u64, job: &Job) -> String {
    format!("{}{}", format_size(bytes_per_node), if job.is_multi_node() { " per node" } else { "" })
}

/// Returns ` after 5 min` for the preposition `after`, or an empty string if `time` is unknown.
fn format_time_phrase(preposition: &str, time: Option<Seconds>) -> String {
    time.map_or_else(String::new, |time| format!(" {preposition} {}", format_duration(time)))
}

fn format_node(job: &Job) -> String {
    job.get_suspect_node().map_or_else(|| "A node".into(), |node| format!("Node {}", quote_code(node)))
}

fn write_node_failure(job: &Job) -> String {
    format!("{} failed while the job was running. That is usually not the job's fault.", format_node(job))
}

/// Returns a sentence that directs the reader to search the log for `target`.
fn write_log_hint(job: &Job, target: &str) -> String {
    match job.get_stderr_path() {
        Some(path) => format!("Open {} for {target}.", quote_code(&path)),
        None if job.submission.batch == Some(false) => format!("Look in the terminal that started it for {target}."),
        None => format!("Look at the end of the job's output for {target}."),
    }
}
