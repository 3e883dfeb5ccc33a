//! Rules about pending and running jobs. Each fires once per run, and again only for a new cause.

use super::patterns::Comparison;
use super::{Rule, RuleInput, requested};
use crate::diagnose;
use crate::model::{Cause, EventKind, Job, Mismatch, Timestamp, WarningKind};
use crate::track::{FiredRule, Run};
use crate::util::time::MINUTE;
use crate::util::values::List;
use strum::IntoEnumIterator;

/// The newly matching rules that share one event.
pub struct Firing {
    pub kind: EventKind,
    pub warning_kind: Option<WarningKind>,
    pub fired_rules: Vec<FiredRule>,
}

/// The rule id for the `pending` event that `replay` and `history` show with or without a rule.
const NO_RULE: u64 = 0;

/// Returns the rules that match `run` and have not fired. Rules with another warning kind fire at the next call.
pub fn find_firing_rules<'a>(run: &Run, rules: impl Iterator<Item = &'a Rule>) -> Option<Firing> {
    let kind = run.get_live_event_kind()?;
    let job = &run.job;
    let pending_cause = (kind == EventKind::Pending).then(|| diagnose::get_pending_cause(job));
    // A new job's reason changes frequently.
    if pending_cause == Some(Cause::QueueWait)
        && job.get_queue_wait(run.last_snapshot_at).is_none_or(|waited| waited < MINUTE)
    {
        return None;
    }
    let mut firing = Firing { kind, warning_kind: None, fired_rules: Vec::new() };
    let default_rule = FiredRule { rule: NO_RULE, cause: pending_cause, mark: 0 };
    if pending_cause.is_some() && !run.fired_rules.contains(&default_rule) {
        firing.fired_rules.push(default_rule);
    }
    for rule in rules.filter(|rule| rule.applies_to_kind(kind)) {
        let warning_kind = if kind == EventKind::Running { get_warning_kind(rule, job) } else { None };
        let mark = match rule.conditions.requested {
            Some(true) => requested::get_time_threshold(job).unwrap_or(0),
            _ => 0,
        };
        let cause = pending_cause.or(warning_kind.map(WarningKind::to_cause));
        // A run crashes once, even if a later error has another cause.
        let is_crash = matches!(warning_kind, Some(WarningKind::Crash(_)));
        let is_same_cause = |fired: &FiredRule| is_crash || (fired.cause == cause && fired.mark == mark);
        let unfired_ids = rule
            .identity
            .find_unfired_ids(|id| run.fired_rules.iter().any(|fired| fired.rule == id && is_same_cause(fired)));
        let input =
            RuleInput { kind, at: run.last_snapshot_at, previous_state: None, job, cause, is_later_task: false };
        if (firing.fired_rules.is_empty() || firing.warning_kind == warning_kind)
            && !unfired_ids.is_empty()
            && rule.evaluate_facts(&input).is_ok()
        {
            firing.warning_kind = warning_kind;
            firing.fired_rules.extend(unfired_ids.into_iter().map(|id| FiredRule { rule: id, cause, mark }));
        }
    }
    (!firing.fired_rules.is_empty()).then_some(firing)
}

/// Whether `rule` would match the running `job` if it had crashed. Only then are the job's logs checked.
pub fn may_report_crash(rule: &Rule, job: &Job, at: Timestamp) -> bool {
    let Some(causes) = &rule.conditions.cause else { return false };
    if !is_crash_rule(rule) {
        return false;
    }
    let evaluate = |cause| {
        rule.evaluate_facts(&RuleInput {
            kind: EventKind::Running,
            at,
            previous_state: None,
            job,
            cause: Some(cause),
            is_later_task: false,
        })
    };
    // Of the other keys, only `unless` can depend on the cause.
    Cause::iter()
        .filter(|&cause| causes.iter().any(|pattern| pattern.contains_cause(cause)))
        .map(evaluate)
        .find(|result| !matches!(result, Err(Mismatch::Unless)))
        .is_some_and(|result| result.is_ok())
}

/// A crash rule has a `cause`, names `running` in `on`, and has no key that warns of a limit.
fn is_crash_rule(rule: &Rule) -> bool {
    rule.conditions.cause.is_some()
        && rule.conditions.on.is_some()
        && rule.applies_to_kind(EventKind::Running)
        && get_limit_warning(rule).is_none()
}

fn get_warning_kind(rule: &Rule, job: &Job) -> Option<WarningKind> {
    if is_crash_rule(rule) { job.files.crash_cause.map(WarningKind::Crash) } else { get_limit_warning(rule) }
}

fn get_limit_warning(Rule { conditions, .. }: &Rule) -> Option<WarningKind> {
    if has_lower_bound(&conditions.memory_used) {
        Some(WarningKind::Memory)
    } else if has_lower_bound(&conditions.gpu_idle_for) {
        Some(WarningKind::GpuIdle)
    } else if has_lower_bound(&conditions.silent_for) {
        Some(WarningKind::Silence)
    } else if has_lower_bound(&conditions.time_used) || conditions.requested == Some(true) {
        Some(WarningKind::Time)
    } else {
        None
    }
}

fn has_lower_bound<U>(comparisons: &Option<List<Comparison<U>>>) -> bool {
    comparisons.as_ref().is_some_and(|comparisons| comparisons.iter().any(Comparison::is_lower_bound))
}
