//! Slurm's own rules for `--mail-type`.

use super::RuleInput;
use crate::model::{EventKind, Job, MailTypes, State};

fn get_mail_types(job: &Job) -> MailTypes {
    job.mail.as_ref().map(|mail| mail.types).unwrap_or_default()
}

/// Whether `job` is in an array without `ARRAY_TASKS`, which gets one message at its start and one summary at its end.
pub fn is_summarized_array(job: &Job) -> bool {
    job.array_job_id.is_some() && !get_mail_types(job).has_any(MailTypes::ARRAY_TASKS)
}

/// Returns the highest requested `TIME_LIMIT_*` percentage that `job` has reached.
pub fn get_time_threshold(job: &Job) -> Option<u8> {
    let thresholds = [(90, MailTypes::TIME_LIMIT_90), (80, MailTypes::TIME_LIMIT_80), (50, MailTypes::TIME_LIMIT_50)];
    let used = job.get_time_fraction()? * 100.0;
    thresholds
        .into_iter()
        .find(|&(threshold, mail_type)| get_mail_types(job).has_any(mail_type) && used >= f64::from(threshold))
        .map(|(threshold, _)| threshold)
}

pub fn is_requested(&RuleInput { kind, job, is_later_task, .. }: &RuleInput) -> bool {
    let has_type = |types| get_mail_types(job).has_any(types);
    let has_invalid_dependency = job.get_reason_code() == Some("DependencyNeverSatisfied");
    match kind {
        EventKind::Started => has_type(MailTypes::BEGIN) && !(is_later_task && is_summarized_array(job)),
        EventKind::Running => get_time_threshold(job).is_some(),
        EventKind::Pending => has_invalid_dependency && has_type(MailTypes::INVALID_DEPEND),
        EventKind::Requeued => {
            // Slurm mails FAIL for a run that a node failure ended, even if the job is requeued.
            let has_node_failed = matches!(job.outcome.requeued_as, Some(State::NodeFail | State::BootFail));
            has_type(MailTypes::REQUEUE) || (has_node_failed && has_type(MailTypes::FAIL) && !is_summarized_array(job))
        }
        EventKind::Completed => has_type(MailTypes::END),
        EventKind::Failed => {
            has_type(MailTypes::END | MailTypes::FAIL)
                || (job.state == State::Timeout && has_type(MailTypes::TIME_LIMIT))
        }
        EventKind::Cancelled => {
            // Slurm reports an array with killed tasks as "Ended". Unless its owner killed them, that is a failure.
            let was_killed = is_summarized_array(job) && job.has_run() && job.is_cancelled_by_owner() != Some(true);
            has_type(MailTypes::END)
                || (was_killed && has_type(MailTypes::FAIL))
                || (has_invalid_dependency && job.outcome.cancelled_by.is_none() && has_type(MailTypes::INVALID_DEPEND))
        }
        EventKind::Lost => has_type(MailTypes::END | MailTypes::FAIL),
        EventKind::Suspended | EventKind::Resumed | EventKind::Incident => false,
    }
}
