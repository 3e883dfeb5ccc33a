//! The variables of a summary, an array's report and a digest.

use super::{EventView, format_job_id, to_trusted_value};
use crate::model::{Timestamp, VisibleEvent};
use crate::render::stats::{ErrorGroup, EventOutcome, EventStats};
use crate::render::usage::{UsageStats, WasteRanking};
use crate::render::{Detail, Message, MessageKind, Style};
use crate::report::{ResourceTotals, UsageTotals};
use crate::util::time::HOUR;
use minijinja::{Value, context};
use std::cmp::Reverse;
use std::sync::Arc;

const MAX_LISTED_USERS: usize = 50;

pub fn build_variables(message: &Message, stats: &EventStats, detail: Detail, style: &Style) -> Value {
    // An example in a summary quotes fewer log lines than a single-event message.
    let has_few_groups = detail == Detail::Full && stats.groups.len() <= 6;
    let example_detail = if has_few_groups { Detail::Chat } else { detail.min(Detail::Short) };
    let create_view = |event: &Arc<VisibleEvent>| EventView::create_value(event, example_detail);
    let count_jobs = |groups: &[ErrorGroup]| groups.iter().map(|group| group.count).sum::<usize>();
    let outcomes = stats.groups.chunk_by(|a, b| a.outcome == b.outcome);
    let form_variables = match message.form {
        MessageKind::Array { finished } => context! { array => describe_array(message, stats, finished) },
        MessageKind::Digest { from, to } => {
            context! { from => format_time(from, style), to => format_time(to, style), usage => describe_usage(&stats.usage, create_view) }
        }
        MessageKind::Single | MessageKind::Summary => context! {},
    };
    context! {
        total => count_jobs(&stats.groups),
        failures => stats.groups.iter().filter(|group| group.outcome.is_failure()).map(|group| group.count).sum::<usize>(),
        outcomes => outcomes.map(|groups| context! { count => count_jobs(groups), ..describe_outcome(groups[0].outcome) }).collect::<Value>(),
        groups => stats.groups.iter().map(|group| describe_group(group, create_view)).collect::<Value>(),
        incidents => stats.incidents.iter().map(create_view).collect::<Value>(),
        incident_count => stats.incident_count,
        user => stats.user.as_str(),
        account => stats.account.as_str(),
        name => stats.name.as_str(),
        ..form_variables
    }
}

fn describe_outcome(outcome: EventOutcome) -> Value {
    context! { outcome => <&str>::from(outcome), tone => to_trusted_value(outcome.to_tone().into()) }
}

fn describe_group(group: &ErrorGroup, create_view: impl Fn(&Arc<VisibleEvent>) -> Value) -> Value {
    let users = group.users.sort_by_frequency();
    let names = group.names.sort_by_frequency();
    let list_first = |counts: &[(&str, usize)], length| {
        counts.iter().take(length).map(|&(name, count)| context! { name, count }).collect::<Value>()
    };
    context! {
        cause => group.cause.map(|cause| cause.as_str()),
        mixed => group.is_mixed,
        count => group.count,
        user_count => users.len(),
        users => list_first(&users, 10),
        name_count => names.len(),
        names => list_first(&names, 20),
        events => group.examples.iter().map(&create_view).collect::<Value>(),
        members => group.members.iter().map(&create_view).collect::<Value>(),
        ..describe_outcome(group.outcome)
    }
}

fn describe_array(message: &Message, stats: &EventStats, finished: bool) -> Value {
    let job = message.events.first().map(|event| &event.job);
    // It is pasted into a shell, so a path that would need quoting is left out.
    let is_shell_safe =
        |path: &&str| path.len() <= 200 && path.bytes().all(|b| b.is_ascii_alphanumeric() || b"/._-".contains(&b));
    context! {
        finished,
        id => job.map(|job| format_job_id(job.get_parent_id())),
        script => job.and_then(|job| job.submission.command.as_deref()).filter(is_shell_safe).map(to_trusted_value),
        failed_indices => stats.failed_indices.clone().map(Value::from_safe_string),
    }
}

fn describe_usage(usage: &UsageStats, create_view: impl Fn(&Arc<VisibleEvent>) -> Value) -> Value {
    let list_jobs = |ranking: &WasteRanking| ranking.0.iter().map(|(_, event)| create_view(event)).collect::<Value>();
    let totals = &usage.totals;
    let mut users: Vec<_> = usage.by_user.iter().collect();
    users.sort_by_key(|(_, totals)| Reverse((totals.gpu.allocated, totals.cpu.allocated, totals.job_count)));
    context! {
        cpu => describe_hours(&totals.cpu),
        gpu => describe_hours(&totals.gpu),
        started => totals.count_started(),
        waits => totals.wait_counts.iter().copied().collect::<Value>(),
        mean_wait => totals.get_mean_wait().unwrap_or_default().0,
        longest_wait => totals.longest_wait.0,
        user_count => users.len(),
        users => users.iter().take(MAX_LISTED_USERS).map(|(name, totals)| describe_user(name, totals)).collect::<Value>(),
        unused_memory => list_jobs(&usage.unused_memory),
        unused_time => list_jobs(&usage.unused_time),
    }
}

fn describe_user(name: &str, totals: &UsageTotals) -> Value {
    context! {
        name,
        count => totals.job_count,
        failures => totals.failed_count,
        cpu => describe_hours(&totals.cpu),
        gpu => describe_hours(&totals.gpu),
    }
}

/// The template variable `used` is the allocated hours.
fn describe_hours(totals: &ResourceTotals) -> Value {
    let to_hours = |seconds: i64| seconds as f64 / HOUR.as_f64();
    context! { used => to_hours(totals.allocated), unused => to_hours(totals.unused), lost => to_hours(totals.lost) }
}

fn format_time(time: Timestamp, style: &Style) -> Option<Value> {
    let local = style.zone.to_datetime(jiff::Timestamp::from_second(time.as_unix()).ok()?);
    Some(to_trusted_value(&local.strftime("%a %-d %b %Y, %H:%M").to_string()))
}
