//! Determines why a job ended or is pending, from its record, its logs and earlier failures.
//!
//! The modules here classify a job into typed values. Those in [`text`] write the sentences for them.

mod advice;
mod crash;
mod exit;
pub mod fixes;
mod gpu;
mod history;
pub mod log;
mod memory;
mod pending;
pub mod queue;
mod requeue;
mod resources;
pub mod script;
mod termination;
mod text;
mod timeout;

pub use crash::add_crash_text;
pub use history::{FailureHistory, FailureRecord};
pub use pending::get_pending_cause;
pub use resources::{
    ResourceFix, WorkflowEngine, detect_workflow_engine, is_fixed_by_rerun, is_plain_batch_job, suggest_resources,
};

use crate::model::{Cause, Diagnosis, DiagnosisText, Event, EventKind, Job, State, WarningKind};
use advice::Recommendation;
use log::LogReport;

/// Sets the diagnosis and advice of `event`. `report` is the analysis of its logs, and `warning` is set by a `running` rule.
pub fn diagnose_event(event: &mut Event, report: impl Into<LogReport>, warning: Option<WarningKind>) {
    let mut report = report.into();
    let job = &event.job;
    event.diagnosis = match event.kind {
        EventKind::Pending => {
            let wait = pending::classify_wait(job, event.at);
            Some(create_diagnosis(wait.cause, text::describe_wait(&wait, job, event.at)))
        }
        EventKind::Running => report
            .diagnosis
            .take()
            .or_else(|| warning.map(|kind| create_diagnosis(kind.to_cause(), text::describe_warning(kind, job)))),
        EventKind::Requeued => requeue::classify_requeue(job)
            .map(|reason| create_diagnosis(reason.to_cause(), text::describe_requeue(reason, job))),
        EventKind::Lost => Some(create_diagnosis(Cause::Unknown, text::describe_lost_job(job))),
        EventKind::Completed | EventKind::Failed | EventKind::Cancelled => {
            merge_diagnoses(&job.state, diagnose_record(job), report.diagnosis.take())
        }
        EventKind::Started | EventKind::Suspended | EventKind::Resumed | EventKind::Incident => return,
    };
    if let Some(diagnosis) = &mut event.diagnosis
        && diagnosis.evidence.is_none()
    {
        diagnosis.evidence = report.last_output.take();
        diagnosis.findings.extend(report.inconclusive_error.as_ref().map(text::describe_earlier_error));
    }
    if event.kind == EventKind::Running && event.diagnosis.is_none() {
        event.last_output = report.last_output.take();
    }
    let mut recommendations = advice::list_recommendations(event);
    memory::apply_log_report(event, &report, &mut recommendations);
    timeout::apply_log_report(event, &report, &mut recommendations);
    if event.kind == EventKind::Completed && event.diagnosis.is_none() && report.inconclusive_error.is_some() {
        recommendations.insert(0, Recommendation::CheckResults);
        event.log_error = report.inconclusive_error;
    }
    event.advice = recommendations.iter().map(|item| text::describe_recommendation(item, &event.job)).collect();
    if event.kind.is_terminal()
        && let Some(blocked_jobs) = event.job.queue_facts.as_ref().and_then(|facts| facts.blocked_jobs.as_deref())
    {
        event.advice.push(text::describe_blocked_jobs(blocked_jobs));
    }
}

/// Adds the diagnosis of `root`, the job at the far end of the dependencies of the job of `event`.
pub fn add_root_diagnosis(event: &mut Event, root: &Event) {
    if let (Some(diagnosis), Some(root_diagnosis)) = (&mut event.diagnosis, &root.diagnosis) {
        diagnosis.findings.push(text::describe_root_diagnosis(&root.job, root_diagnosis));
    }
}

fn create_diagnosis(cause: Cause, text: DiagnosisText) -> Diagnosis {
    Diagnosis::new(cause, text.summary, text.hint)
}

fn diagnose_record(job: &Job) -> Option<Diagnosis> {
    let termination = termination::classify_termination(job)?;
    Some(create_diagnosis(termination.to_cause(), text::describe_termination(&termination, job)))
}

/// A log is more informative than an exit code. Where Slurm itself stopped the job, the record's text has the numbers.
fn merge_diagnoses(state: &State, from_record: Option<Diagnosis>, from_log: Option<Diagnosis>) -> Option<Diagnosis> {
    let (record, mut log) = match (from_record, from_log) {
        (Some(record), Some(log)) => (record, log),
        (record, log) => return record.or(log),
    };
    let is_stopped_by_slurm = !matches!(state, State::Failed | State::Completed);
    if log.cause == record.cause && is_stopped_by_slurm || log.cause == Cause::Unknown && record.cause != Cause::Unknown
    {
        return Some(Diagnosis { evidence: log.evidence, findings: log.findings, link: log.link, ..record });
    }
    if is_stopped_by_slurm && log.cause != Cause::Preempted {
        let sentences = text::describe_stop_after_error(state, &record);
        log.summary.append_sentence(&sentences);
        if let Some(public) = &mut log.public {
            public.summary.extend([" ", &sentences]);
        }
    }
    Some(log)
}
