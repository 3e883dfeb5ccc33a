//! Decides which buttons a message gets. It is pure.

use crate::action::RunMarker;
use crate::diagnose::{is_fixed_by_rerun, suggest_resources};
use crate::model::{AdviceKind, Cause, Event, EventKind, Phase};
use crate::notify::{Button, ButtonAction, Controls};
use crate::pipeline::lookup::is_job_id;
use crate::render::{Message, MessageKind};
use crate::service::JobTarget;
use crate::util::sbatch::format_memory;
use crate::util::text::{format_duration, quote_code};
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

/// Returns `None` unless `message` is about one job or array.
pub fn build_controls(message: &Message, allows_actions: bool) -> Option<Controls> {
    let events: Vec<&Event> = message.events.iter().map(|event| &***event).collect();
    let is_array = matches!(message.form, MessageKind::Array { .. }) && events.len() > 1;
    if !is_array && (events.len() > 1 || matches!(message.form, MessageKind::Digest { .. })) {
        return None;
    }
    let failures: Vec<_> = events.iter().copied().filter(|event| can_rerun(event)).collect();
    let event = *failures.first().or(events.first())?;
    let job = &event.job;
    let id = if is_array || job.is_task_range() { job.get_parent_id().clone() } else { job.get_label() };
    if event.kind == EventKind::Incident || !is_job_id(&id) {
        return None;
    }
    let mut buttons = Vec::new();
    if allows_actions && !failures.is_empty() {
        buttons.push(Button { action: ButtonAction::Rerun, label: write_rerun_label(&failures) });
    }
    if allows_actions && !is_array && is_stuck(event) {
        buttons.push(Button { action: ButtonAction::Cancel, label: "Cancel job".into() });
    }
    if events.iter().any(|event| event.is_failure() || !event.kind.is_terminal()) {
        buttons.push(Button { action: ButtonAction::Mute, label: "Mute this job".into() });
    }
    let target = JobTarget {
        id: id.into(),
        cluster: job.cluster.clone(),
        owner: job.user.clone(),
        run: Some(RunMarker::from_job(job)),
        is_pending: job.state.get_phase() == Phase::Pending,
    };
    Some(Controls { value: BASE64_URL_SAFE_NO_PAD.encode(serde_json::to_vec(&target).ok()?), buttons })
}

/// The inverse of [`Controls::value`].
pub fn decode_target(value: &str) -> Option<JobTarget> {
    let target: JobTarget = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(value).ok()?).ok()?;
    (is_job_id(&target.id) && target.run.is_some()).then_some(target)
}

fn can_rerun(event: &Event) -> bool {
    is_fixed_by_rerun(event) && event.find_action_advice().is_none_or(|advice| advice.kind != AdviceKind::Rerun)
}

/// Whether the job will never start, or runs without doing any work. A job that only nears a limit is not stuck.
fn is_stuck(event: &Event) -> bool {
    let Some(diagnosis) = &event.diagnosis else { return false };
    match (event.job.state.get_phase(), diagnosis.cause) {
        (Phase::Pending, cause) => cause == Cause::NeverStarts,
        (Phase::Running, Cause::TimeLimit | Cause::OutOfMemory) => event.job.files.crash_cause.is_some(),
        (Phase::Running, _) => event.kind == EventKind::Running,
        _ => false,
    }
}

/// Tasks share the largest suggestion, as in the rerun's plan.
fn write_rerun_label(failures: &[&Event]) -> String {
    let fixes: Vec<_> = failures.iter().map(|event| suggest_resources(event)).collect();
    let memory = fixes.iter().filter_map(|fix| fix.memory).max().map(format_memory);
    let time_limit = fixes.iter().filter_map(|fix| fix.time_limit).max().map(format_duration);
    let limits: Vec<_> = memory.into_iter().chain(time_limit).collect();
    let mut nodes: Vec<_> = fixes.iter().filter_map(|fix| fix.excluded_node.as_deref()).collect();
    nodes.sort();
    nodes.dedup();
    let mut label = String::from("Rerun");
    if !limits.is_empty() {
        label += &format!(" with {}", limits.join(" and "));
    }
    match nodes[..] {
        [] => label,
        [node] => format!("{label} without {}", quote_code(node)),
        _ => format!("{label} without {} nodes", nodes.len()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::diagnose::diagnose_event;
    use crate::model::{Job, Seconds, State, Timestamp, Visibility};

    fn create_event(kind: EventKind, state: State, reason: &str) -> Event {
        let mut job = Job { id: "7".into(), state, reason: Some(reason.into()), ..Job::default() };
        job.allocation.memory = Some(48 << 30);
        job.times.run_time = Some(Seconds(100));
        let mut event = Event::new(kind, Timestamp::EPOCH, job);
        diagnose_event(&mut event, None, None);
        event
    }

    fn create_message(form: MessageKind, events: &[Event]) -> Message {
        Message::new(String::new(), form, events.iter().map(|event| event.clone().with_visibility(Visibility::Public)))
    }

    fn list_labels(event: Event, allows_actions: bool) -> Vec<String> {
        let controls = build_controls(&create_message(MessageKind::Single, &[event]), allows_actions).unwrap();
        assert_eq!(decode_target(&controls.value).unwrap().id, "7");
        controls.buttons.into_iter().map(|button| button.label).collect()
    }

    #[test]
    fn buttons_follow_the_diagnosis() {
        let out_of_memory = create_event(EventKind::Failed, State::OutOfMemory, "None");
        assert_eq!(list_labels(out_of_memory.clone(), true), ["Rerun with 96G", "Mute this job"]);
        assert_eq!(list_labels(out_of_memory, false), ["Mute this job"]);
        let never_starts = create_event(EventKind::Pending, State::Pending, "DependencyNeverSatisfied");
        assert_eq!(list_labels(never_starts, true), ["Cancel job", "Mute this job"]);
        assert_eq!(list_labels(create_event(EventKind::Pending, State::Pending, "Priority"), true), ["Mute this job"]);
        assert!(list_labels(create_event(EventKind::Completed, State::Completed, "None"), true).is_empty());
    }

    #[test]
    fn summary_of_several_jobs_has_no_controls() {
        let event = create_event(EventKind::Failed, State::OutOfMemory, "None");
        assert_eq!(build_controls(&create_message(MessageKind::Summary, &[event.clone(), event]), true), None);
    }

    #[test]
    fn value_with_an_invalid_id_is_rejected() {
        let value = BASE64_URL_SAFE_NO_PAD.encode(r#"{"id": "--me", "run": {"id": "7"}, "is_pending": false}"#);
        assert_eq!([decode_target(&value), decode_target("7")], [None, None]);
    }
}
