//! Formats the results of queries and commands as text for a terminal.

use super::action_log::ActionRecord;
use super::history::JobHistory;
use super::links::CODE_TTL;
use super::outbox::DigestPreview;
use super::status::{SourceStatus, Status};
use crate::context::AppContext;
use crate::deliver::format_destination;
use crate::model::{Event, Mismatch, RuleEvaluation, Timestamp};
use crate::store::{Delivery, MessageForm, MessageState, UnsentGroup};
use crate::util::text::{self, format_count, format_duration, format_size, sanitize_text};
use jiff::tz::TimeZone;

fn format_time(time: Timestamp, zone: &TimeZone) -> String {
    zone.to_datetime(time.to_jiff()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

fn format_past_time(time: Timestamp, context: &AppContext) -> String {
    format!("{} ({} ago)", format_time(time, &context.config.zone), format_duration(context.clock.now() - time))
}

/// Removes control characters, because the lines include users' text.
fn join_lines(lines: &[String]) -> String {
    lines.iter().map(|line| sanitize_text(line).into_owned() + "\n").collect()
}

pub fn format_status(status: &Status, as_json: bool, context: &AppContext) -> String {
    if as_json {
        return text::to_safe_json(status).unwrap_or_default() + "\n";
    }
    let mut lines = vec![match &status.watcher {
        Some(holder) => format!("A watcher is running on {} (pid {}).", holder.host, holder.pid),
        None => "No watcher is running now.".into(),
    }];
    for source in &status.sources {
        lines.push(String::new());
        lines.extend(format_source(source, context));
    }
    for connection in &status.chat {
        let since = format_past_time(connection.since, context);
        lines.push(String::new());
        lines.push(format!("Chat: {} ({})", connection.notifier, connection.service));
        lines.push(match &connection.error {
            _ if connection.is_connected => format!("  connected since {since}"),
            Some(error) if status.watcher.is_none() => format!("  not connected: {error}"),
            Some(error) => format!("  not connected since {since}: {error}"),
            None => format!("  not connected since {since}: the first attempt is in progress"),
        });
    }
    lines.push(String::new());
    let sections =
        [("Waiting", &status.waiting), ("Held for a summary or digest", &status.held), ("Failed", &status.given_up)];
    for (heading, groups) in sections {
        let message_count = groups.iter().map(|group| group.messages as usize).sum();
        lines.push(format!("{heading}: {}", format_count(message_count, "message")));
        lines.extend(groups.iter().map(|group| format_unsent_group(group, context)));
    }
    if !status.given_up.is_empty() {
        lines.push("Fix the cause, then run `jobherald retry` to send them.".into());
    }
    join_lines(&lines)
}

fn format_source(source: &SourceStatus, context: &AppContext) -> Vec<String> {
    let mut lines = vec![format!("Source: {}", source.name)];
    lines.push(match source.host.as_ref().zip(source.last_round) {
        Some((host, time)) => {
            format!(
                "  last poll on {host} at {}; lag {}",
                format_past_time(time, context),
                format_duration(source.lag_s)
            )
        }
        None => "  no poll has completed yet".into(),
    });
    if source.bytes_behind > 0 {
        lines.push(format!("  {} unread", format_size(source.bytes_behind)));
    }
    if source.skipped_records > 0 {
        lines.push(format!(
            "  {} skipped; see the log",
            format_count(source.skipped_records as usize, "malformed record")
        ));
    }
    if source.is_silent {
        lines.push("  stale: no records within `silent_after`".into());
    }
    if let Some(error) = &source.error {
        lines.push(format!("  error: {error}"));
    }
    lines
}

fn format_unsent_group(group: &UnsentGroup, context: &AppContext) -> String {
    let destination = format_destination(&group.notifier, group.target.as_deref().unwrap_or_default());
    let owner = group.defined_by.as_ref().map_or_else(String::new, |user| format!(" of {user}"));
    let due = format_time(group.due, &context.config.zone);
    let timing = match group.state {
        MessageState::Open if group.is_digest => format!("a digest, due {due}"),
        MessageState::Open => format!("due {due}"),
        _ => format!("since {}", format_past_time(group.oldest, context)),
    };
    let error = group.error.as_ref().map_or_else(String::new, |error| format!(": {error}"));
    format!("  {} to {destination}{owner}, {timing}{error}", group.messages)
}

/// For each event: its diagnosis, its deliveries, the rules that matched, and one line for those that did not.
pub fn format_history(history: &JobHistory, actions: &[ActionRecord], zone: &TimeZone) -> String {
    let mut lines = Vec::new();
    let mut actions = actions.iter().peekable();
    for stored in &history.events {
        // In the same second, an action follows a failure and precedes any other event.
        let precedes_event = |action: &&ActionRecord| {
            action.at < stored.event.at || (action.at == stored.event.at && !stored.event.is_failure())
        };
        while let Some(action) = actions.next_if(precedes_event) {
            lines.push(format_action(action, zone));
        }
        lines.push(format_event_heading(&stored.event, zone));
        lines.extend(stored.event.find_action_advice().map(|advice| format!("    {}", advice.text)));
        lines.extend(stored.deliveries.iter().map(|delivery| format_delivery(delivery, zone)));
        lines.extend(format_evaluations(&stored.evaluations));
    }
    lines.extend(actions.map(|action| format_action(action, zone)));
    if history.is_truncated {
        lines.push(format!(
            "Only the first {} events are shown. Specify one task, such as {}_3.",
            history.events.len(),
            history.parent_id
        ));
    }
    join_lines(&lines)
}

fn format_action(action: &ActionRecord, zone: &TimeZone) -> String {
    let ActionRecord { kind, at, job, user, origin, result } = action;
    let result = result.as_deref().unwrap_or("its result is not recorded; the later events show it");
    format!("{}  {job} {kind} by {user}, from {origin}: {result}", format_time(*at, zone))
}

fn format_event_heading(event: &Event, zone: &TimeZone) -> String {
    let diagnosis = event.diagnosis.as_ref().map_or_else(String::new, |diagnosis| {
        format!(" [{}] {}", diagnosis.cause.as_str(), diagnosis.summary.headline())
    });
    let time = format_time(event.at, zone);
    format!("{time}  {} {} ({}){diagnosis}", event.job.get_label(), event.kind.as_str(), event.job.state.as_str())
}

fn format_evaluations(evaluations: &[RuleEvaluation]) -> Vec<String> {
    if evaluations.is_empty() {
        return vec!["  no rule applies".into()];
    }
    let mut lines = Vec::new();
    let mut unmatched_rules = Vec::new();
    for RuleEvaluation { rule, mismatch, .. } in evaluations {
        match describe_mismatch(mismatch.as_ref()) {
            RuleResult::Described(description) => lines.push(format!("  {rule}: {description}")),
            RuleResult::UnmatchedKey(key) => unmatched_rules.push(format!("{rule} (`{key}`)")),
        }
    }
    if !unmatched_rules.is_empty() {
        lines.push(format!("  not matched: {}", unmatched_rules.join(", ")));
    }
    lines
}

enum RuleResult<'a> {
    Described(&'static str),
    UnmatchedKey(&'a str),
}

fn describe_mismatch(mismatch: Option<&Mismatch>) -> RuleResult<'_> {
    use RuleResult::{Described, UnmatchedKey};
    match mismatch {
        None => Described("matched"),
        Some(Mismatch::On) => UnmatchedKey("on"),
        Some(Mismatch::Unless) => UnmatchedKey("unless"),
        Some(Mismatch::Condition(key)) => UnmatchedKey(key),
        Some(Mismatch::AlreadyFired) => Described("matched, but it had already fired"),
        Some(Mismatch::NotifierRemoved) => Described("matched, but its notifier was removed"),
        Some(Mismatch::NoRecipient) => Described("matched, but it has no address to send to"),
        Some(Mismatch::AddressNotAllowed) => Described("matched, but the site does not allow its address"),
        Some(Mismatch::Muted) => Described("matched, but the job is muted"),
        Some(Mismatch::OptedOut) => Described("matched, but the owner has opted out"),
        Some(Mismatch::SubscriptionUnavailable) => Described("not readable yet; this event is routed when it is"),
    }
}

fn format_delivery(delivery: &Delivery, zone: &TimeZone) -> String {
    let grouping = match delivery.form {
        MessageForm::Single => "",
        MessageForm::Digest => " in a digest",
        _ => " in a summary",
    };
    let error = delivery.error.as_deref().unwrap_or_default();
    let finished_at = format_time(delivery.finished.unwrap_or_default(), zone);
    let result = match delivery.state {
        MessageState::Sent if !error.is_empty() => format!("at {finished_at}, {error}"),
        MessageState::Sent => format!("sent{grouping} at {finished_at}"),
        MessageState::Failed => format!("failed at {finished_at}: {error}"),
        MessageState::Open => format!("held, to be sent{grouping} by {}", format_time(delivery.due, zone)),
        MessageState::Queued if delivery.attempts == 0 => "queued".into(),
        MessageState::Queued => {
            format!("waiting after {}: {error}", format_count(delivery.attempts as usize, "attempt"))
        }
    };
    format!("  to {}: {result}", format_destination(&delivery.notifier, &delivery.target))
}

pub fn format_digests(digests: &[DigestPreview], context: &AppContext) -> String {
    if digests.is_empty() {
        return "No digest is pending.\n".into();
    }
    let format_digest = |digest: &DigestPreview| {
        let due = format_time(digest.due, &context.config.zone);
        format!(
            "For {}, due {due}:\n\n{}\n",
            sanitize_text(&digest.destination),
            context.renderer.render_terminal_text(&digest.message)
        )
    };
    digests.iter().map(format_digest).collect()
}

pub fn format_link_instructions(code: &str, user: &str, has_mattermost: bool) -> String {
    let mut text =
        format!("Send this to the bot within {}:\n\n    /jobherald link {code}\n\n", format_duration(CODE_TTL));
    if has_mattermost {
        text += &format!("In Mattermost, send it as a direct message, without the first word:\n\n    link {code}\n\n");
    }
    text + &format!(
        "Whoever sends it first can read the logs of {user}, and rerun and cancel their jobs. Do not share it.\n"
    )
}

pub fn format_released_count(digest_count: usize) -> String {
    format!("{} to send.\n", format_count(digest_count, "digest"))
}

pub fn format_retried_count(message_count: usize) -> String {
    format!("{} to send again.\n", format_count(message_count, "message"))
}
