//! Finds rules that can never match, and notifiers that no rule references.

use super::CheckReport;
use crate::config::{Config, OWNER, RuleSet, SourceSettings, Users};
use crate::model::{Cause, EventKind, Phase, State};
use crate::rule::patterns::{Choice, Comparison, Glob};
use crate::rule::{Conditions, Rule};
use crate::util::values::List;
use strum::{IntoEnumIterator, VariantNames};

/// `owner` is given for a subscription.
pub fn check_rules(report: &mut CheckReport, rule_set: &RuleSet, owner: Option<&str>, config: &Config) {
    for rule in &rule_set.rules {
        if let Some(reason) = find_contradiction(rule).or_else(|| find_scope_mismatch(&rule.conditions, owner, config))
        {
            report.add_warning(
                format!("{} can never match, since {reason}", rule.label),
                "All the keys of a rule must hold at once. Change that key, or write two rules.",
            );
        }
    }
    for (name, _) in rule_set.notifiers.iter().filter(|(name, entry)| !entry.shared && *name != OWNER) {
        if !rule_set.rules.iter().any(|rule| rule.notify.contains(name)) {
            report.add_warning(
                format!("no rule names the notifier {name}"),
                format!("Add a [[rule]] with notify = \"{name}\"."),
            );
        }
    }
}

/// Returns the reason if no event can satisfy all conditions of `rule`.
pub fn find_contradiction(rule: &Rule) -> Option<String> {
    let conditions = &rule.conditions;
    let kinds =
        EventKind::VARIANTS.iter().filter_map(|name| name.parse().ok()).filter(|&kind| rule.applies_to_kind(kind));
    let conflicts: Option<Vec<_>> = kinds
        .map(|kind| {
            Some(format!(
                "`{}` never holds for the event `{}`",
                find_unsatisfiable_key(conditions, kind)?,
                kind.as_str()
            ))
        })
        .collect();
    Some(conflicts?.into_iter().next().unwrap_or_else(|| "no event reports entering its `state`".into()))
}

fn has_no_match<T>(expected: &Option<List<T>>, is_possible: impl Fn(&T) -> bool) -> bool {
    expected.as_ref().is_some_and(|expected| !expected.iter().any(is_possible))
}

fn is_negative<U>(expected: &Option<List<Comparison<U>>>) -> bool {
    has_no_match(expected, |expected| {
        expected.matches_value(0.0) || expected.matches_value(expected.bound) || expected.matches_value(f64::MAX)
    })
}

/// Returns the first key that no event of `kind` can satisfy.
fn find_unsatisfiable_key(conditions: &Conditions, kind: EventKind) -> Option<&'static str> {
    use EventKind::*;
    let is_possible_state = |Choice(state): &Choice<State>| match (kind, state.get_phase()) {
        (Requeued | Lost, _) => true,
        (Pending, Phase::Pending) => *state != State::Requeued,
        (Started | Running | Resumed, Phase::Running | Phase::Indeterminate) | (Suspended, Phase::Suspended) => true,
        (_, Phase::Ended) => kind == EventKind::from_terminal_state(state),
        _ => false,
    };
    let is_possible_cause = |cause: Cause| match kind {
        Started | Resumed => false,
        Pending => cause >= Cause::QueueWait || cause == Cause::Unknown,
        Completed | Running => cause < Cause::QueueWait,
        _ => true,
    };
    let max_exit_code = if kind == Completed { 0 } else { 255 };
    let excludes_all = |unless: &Conditions| !has_no_match(&unless.on, |on| on.0 == kind) && has_only_on_key(unless);
    [
        ("state", has_no_match(&conditions.state, is_possible_state)),
        (
            "cause",
            has_no_match(&conditions.cause, |causes| {
                Cause::iter().any(|cause| causes.contains_cause(cause) && is_possible_cause(cause))
            }),
        ),
        (
            "exit_code",
            has_no_match(&conditions.exit_code, |code| {
                kind != Incident && (0..=max_exit_code).any(|n| code.matches_value(n.into()))
            }),
        ),
        (
            "signal",
            has_no_match(&conditions.signal, |signal| {
                kind != Incident && (0..=127).any(|n| signal.matches_value(n.into()))
            }),
        ),
        ("cancelled_by", conditions.cancelled_by.is_some() && kind != Cancelled),
        ("requested", conditions.requested == Some(true) && matches!(kind, Suspended | Resumed | Incident)),
        ("job_name", conditions.job_name.is_some() && kind == Incident),
        ("account", conditions.account.is_some() && kind == Incident),
        ("gpus", is_negative(&conditions.gpus)),
        ("run_time", is_negative(&conditions.run_time)),
        ("waited", is_negative(&conditions.waited)),
        ("time_used", has_no_match(&conditions.time_used, |used| kind != Pending || used.matches_value(0.0))),
        ("memory_used", conditions.memory_used.is_some() && kind == Pending),
        ("silent_for", conditions.silent_for.is_some() && kind == Pending),
        ("gpu_idle_for", conditions.gpu_idle_for.is_some() && matches!(kind, Pending | Incident)),
        ("unless", conditions.unless.iter().any(excludes_all)),
    ]
    .into_iter()
    .find_map(|(key, is_unsatisfiable)| is_unsatisfiable.then_some(key))
}

/// Whether no key other than `on` is set. The pattern is exhaustive, so a new key cannot be forgotten.
fn has_only_on_key(conditions: &Conditions) -> bool {
    let Conditions {
        on: _,
        state: None,
        previous_state: None,
        reason: None,
        exit_code: None,
        signal: None,
        cause: None,
        job: None,
        job_name: None,
        user: None,
        account: None,
        partition: None,
        qos: None,
        node: None,
        cluster: None,
        comment: None,
        gpus: None,
        run_time: None,
        waited: None,
        time_used: None,
        memory_used: None,
        silent_for: None,
        gpu_idle_for: None,
        interactive: None,
        cancelled_by: None,
        requested: None,
        unless,
    } = conditions
    else {
        return false;
    };
    unless.is_empty()
}

/// Returns the reason if the jobs that `conditions` select are outside the watcher's scope.
fn find_scope_mismatch(conditions: &Conditions, owner: Option<&str>, config: &Config) -> Option<String> {
    let matches_none = |expected: &Option<List<Glob>>, watched: Option<Vec<String>>| {
        watched.is_some_and(|watched| has_no_match(expected, |glob| watched.iter().any(|name| glob.matches(name))))
    };
    if owner.is_some_and(|owner| matches_none(&conditions.user, Some(vec![owner.into()]))) {
        return Some("a subscription sees only its owner's jobs, and `user` is not them".into());
    }
    if conditions.silent_for.is_some() && !config.settings.logs.read {
        return Some("`silent_for` needs the logs, and [logs] has read = false".into());
    }
    // `watch PATH` and the site's watcher have sources that this configuration does not show.
    if config.sources.is_empty() || (owner.is_some() && config.get_other_site_watcher().is_some()) {
        return None;
    }
    let collect_names = |get_names: &dyn Fn(&SourceSettings) -> Option<Vec<String>>| {
        config.sources.iter().map(get_names).collect::<Option<Vec<_>>>().map(|lists| lists.concat())
    };
    let users =
        collect_names(&|source| if let Users::Only(users) = source.get_scope()?.users { Some(users) } else { None });
    let accounts = collect_names(&|source| Some(source.get_scope()?.accounts).filter(|accounts| !accounts.is_empty()));
    let clusters = collect_names(&|source| Some(source.get_cluster().iter().map(ToString::to_string).collect()));
    [
        ("user", &conditions.user, users),
        ("account", &conditions.account, accounts),
        ("cluster", &conditions.cluster, clusters),
    ]
    .into_iter()
    .find_map(|(key, expected, watched)| {
        matches_none(expected, watched).then(|| format!("no source watches its `{key}`"))
    })
}
