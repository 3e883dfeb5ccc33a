//! Text for the scheduler's facts about a job. Hints have the placeholders `{id}` and `{scancel}`.

use super::create_text;
use super::limits::{describe_conflicts, format_time_update};
use crate::diagnose::pending::ReasonClass;
use crate::model::{
    Advice, AdviceKind, BlockedJobs, Cause, DependencyRoot, Diagnosis, DiagnosisText, Finding, FindingKind, Job,
    NodeGroup, NodeOutage, PartitionRule, Phase, QueueFacts, QueuePosition, ReservationWindow, Seconds, Timestamp,
};
use crate::util::text::{format_count, format_duration, quote_code};

/// A suggested time limit ends this long before a reservation, which leaves time to read the message.
const RESERVATION_MARGIN: Seconds = Seconds::minutes(10);

/// Returns the text that replaces `generic`, which is that of Slurm's reason alone.
pub fn apply_facts(generic: DiagnosisText, class: ReasonClass, job: &Job, at: Timestamp) -> DiagnosisText {
    let Some(facts) = job.queue_facts.as_deref() else { return generic };
    let mut text = if let Some(root) = facts.root.as_deref().filter(|root| root.is_broken) {
        describe_broken_chain(root, facts, job)
    } else if let Some(text) = describe_conflicts(&facts.conflicts, job) {
        text
    } else if let Some(rule) = &facts.partition_rule {
        describe_partition_rule(rule, generic)
    } else if let Some(window) = &facts.reservation {
        describe_reservation(window, class, job, at)
    } else if let Some(outage) = &facts.outage {
        describe_outage(outage, generic)
    } else if let Some(position) = &facts.position {
        describe_position(position, class, generic)
    } else if let Some(root) = facts.root.as_deref().filter(|root| root.state.is_some()) {
        describe_intact_chain(root, class, generic)
    } else {
        generic
    };
    if let Some(partition) = facts.alternative_partition.as_deref().filter(|name| is_shell_word(name)) {
        let command = format!("`scontrol update JobId={{id}} Partition={partition}`");
        text.hint += &format!(" It fits partition `{partition}` as it is: {command}.");
    }
    text
}

fn is_shell_word(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte))
}

fn describe_broken_chain(root: &DependencyRoot, facts: &QueueFacts, job: &Job) -> DiagnosisText {
    let id = quote_code(&root.id);
    let relation = match &root.parent {
        Some(parent) => format!("which it depends on through job {}", quote_code(parent)),
        None if root.kind == "afternotok" => "whose failure it waited for".into(),
        None => "which it depends on".into(),
    };
    if root.cause == Some(Cause::NeverStarts) {
        let summary = format!("Job {id}, {relation}, cannot start, so it will not start either.");
        return create_text(summary, format!("Fix that job: `jobherald why {}` says how.", root.id));
    }
    let outcome = if root.kind == "afternotok" { "did not fail" } else { "did not succeed" };
    let mut summary = format!("Job {id}, {relation}, {outcome}, so it will never start.");
    let mut cancel = "Cancel it with `{scancel} {id}` and submit it again".to_owned();
    if let Some(blocked) = facts.blocked_jobs.as_deref().filter(|blocked| blocked.count > 1) {
        summary += &format!(" That job blocks {}.", write_blocked_jobs(blocked));
        if let Some(command) = format_cancel_command(blocked) {
            cancel = format!("Cancel them with {command} and submit them again");
        }
    }
    let subject = if job.is_task_range() { "these tasks" } else { "it" };
    let condition = if root.kind == "afternotok" {
        "with `afterok` or `afterany`, if it should follow a success"
    } else {
        "once that job is fixed"
    };
    let hint = format!(
        "{cancel} {condition}, or let {subject} run regardless with `scontrol update JobId={{id}} Dependency=`."
    );
    create_text(summary, hint)
}

fn describe_intact_chain(root: &DependencyRoot, class: ReasonClass, generic: DiagnosisText) -> DiagnosisText {
    let (ReasonClass::Dependency, Some(state)) = (class, &root.state) else { return generic };
    let through = root.parent.as_ref().map_or_else(String::new, |id| format!(", through job {},", quote_code(id)));
    let reason = root.reason.as_ref().map_or_else(String::new, |reason| format!(" ({})", quote_code(reason)));
    let id = quote_code(&root.id);
    let summary = format!("It depends{through} on job {id}, which is {}{reason}.", quote_code(state.as_str()));
    let hint = match root.cause {
        Some(Cause::Held) => format!("That job is on hold: `jobherald why {}` says how to release it.", root.id),
        _ if state.get_phase() == Phase::Pending => {
            format!("{} `jobherald why {}` says why that job waits.", generic.hint, root.id)
        }
        _ => generic.hint,
    };
    create_text(summary, hint)
}

/// Returns `2 pending jobs: `5`, `6``.
fn write_blocked_jobs(blocked: &BlockedJobs) -> String {
    let ids: Vec<_> = blocked.ids.iter().map(|id| quote_code(id)).collect();
    let separator = if blocked.count > ids.len() { ", among them" } else { ":" };
    format!("{}{separator} {}", format_count(blocked.count, "pending job"), ids.join(", "))
}

/// `None` if the list is truncated. `-t PD` spares the running tasks of an array.
fn format_cancel_command(blocked: &BlockedJobs) -> Option<String> {
    (blocked.count == blocked.ids.len()).then(|| quote_code(&format!("scancel -t PD {}", blocked.ids.join(" "))))
}

/// For the message of the job that others depend on.
pub fn describe_blocked_jobs(blocked: &BlockedJobs) -> Advice {
    let mut text = format!("It blocks {}.", write_blocked_jobs(blocked));
    if let Some(command) = format_cancel_command(blocked) {
        text += &format!(" {command} cancels {}.", if blocked.count == 1 { "that job" } else { "them" });
    }
    Advice { kind: AdviceKind::History, text }
}

/// The diagnosis may quote the root's log, so it is a finding, which is private.
pub fn describe_root_diagnosis(root: &Job, diagnosis: &Diagnosis) -> Finding {
    let label = root.get_label();
    let text = format!(
        "Job {} ended {}: {}. {} says more.",
        quote_code(&label),
        quote_code(root.state.as_str()),
        diagnosis.summary.headline(),
        quote_code(&format!("jobherald why {label}"))
    );
    Finding { kind: FindingKind::EarlierError, text }
}

fn describe_partition_rule(rule: &PartitionRule, generic: DiagnosisText) -> DiagnosisText {
    let setting = quote_code(&format!("{}={}", rule.key, rule.value));
    let summary = format!("{} Partition {} has {setting}.", generic.summary, quote_code(&rule.partition));
    create_text(summary, generic.hint)
}

fn describe_reservation(window: &ReservationWindow, class: ReasonClass, job: &Job, at: Timestamp) -> DiagnosisText {
    let name = quote_code(&window.name);
    let start = job.format_local_time(window.start);
    let end = job.format_local_time(window.end);
    if class == ReasonClass::Reservation {
        let summary = if window.start > at {
            format!("Its reservation {name} begins on {start}, in {}.", format_duration(window.start - at))
        } else {
            format!("Its reservation {name} has no room for it now, and ends on {end}.")
        };
        return create_text(summary, "Nothing: it will start by itself.");
    }
    let noun = if class == ReasonClass::Maintenance { "maintenance reservation" } else { "reservation" };
    let mut hint = format!("It can start after {end}.");
    if window.start <= at {
        return create_text(format!("Nodes that it needs are in the {noun} {name} until {end}."), hint);
    }
    let remaining = window.start - at;
    let time_limit = job.times.time_limit.map_or_else(|| "unlimited".into(), format_duration);
    let summary = format!(
        "It would overlap the {noun} {name}. That begins on {start}, in {}, and the job's time limit is {time_limit}.",
        format_duration(remaining)
    );
    let fitting_time = remaining - RESERVATION_MARGIN.min(remaining / 4);
    if fitting_time >= Seconds::minutes(1) {
        hint += &format!(" If it needs less time, {} lets it start before.", format_time_update(fitting_time));
    }
    create_text(summary, hint)
}

fn describe_outage(outage: &NodeOutage, generic: DiagnosisText) -> DiagnosisText {
    let groups: Vec<_> = outage.groups.iter().map(write_node_group).collect();
    let groups = groups.join(" ");
    if outage.unavailable_count == outage.candidate_count {
        let summary = format!("The nodes that it needs are out of service. {groups}");
        return create_text(summary, "It can start when the administrators return them to service.");
    }
    let summary = format!(
        "{} Out of service: {} of the {} nodes that it could use. {groups}",
        generic.summary, outage.unavailable_count, outage.candidate_count
    );
    create_text(summary, "It can start when enough suitable nodes are free or back in service.")
}

fn write_node_group(group: &NodeGroup) -> String {
    let first_node = quote_code(&group.first_node);
    let subject = match group.node_count {
        1 => format!("Node {first_node} is"),
        count => format!("Node {first_node} and {} more are", count - 1),
    };
    let reason = group.reason.as_ref().map_or_else(String::new, |reason| format!(": {}", quote_code(reason)));
    format!("{subject} {}{reason}.", quote_code(&group.state))
}

fn describe_position(position: &QueuePosition, class: ReasonClass, generic: DiagnosisText) -> DiagnosisText {
    let partition = quote_code(&position.partition);
    let summary = match position.ahead_count {
        0 => format!("{} No pending job is ahead of it in partition {partition}.", generic.summary),
        count => {
            let verb = if count == 1 { "is" } else { "are" };
            let ahead = format!("{} {verb} ahead of it in partition {partition}.", format_count(count, "pending job"));
            if class == ReasonClass::Priority { ahead } else { format!("{} {ahead}", generic.summary) }
        }
    };
    create_text(
        summary,
        "Nothing: it will start by itself. A shorter `--time` or fewer resources can let it start sooner.",
    )
}
