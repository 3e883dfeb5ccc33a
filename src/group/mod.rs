//! Decides whether an event is sent at once or grouped with others, so that no destination is flooded.

mod counter;
#[cfg(test)]
mod tests;

pub use counter::{GroupingTime, MIN_GROUP_WAIT, RateCounter, RateCounters};

use crate::model::{Cause, Event, EventKind, GroupingPolicy, Seconds, Timestamp};
use crate::track::{self, ArrayProgress};
use crate::util::text;
use crate::util::time::{DAY, HOUR, MINUTE};
use counter::RateLimit;

const PER_USER: RateLimit = RateLimit { max_immediate: 3, reset_after: MINUTE };
const ALL_USERS: RateLimit = RateLimit { max_immediate: 6, reset_after: MINUTE };
const SUMMARIES: RateLimit = RateLimit { max_immediate: 0, reset_after: MINUTE };
const ARRAY_SUMMARIES: RateLimit = RateLimit { max_immediate: 3, reset_after: MINUTE };
const SAME_HEADLINE: RateLimit = RateLimit { max_immediate: 3, reset_after: Seconds::minutes(45) };
/// Higher than `SAME_HEADLINE`, for a script that is fixed one error at a time.
const SAME_CAUSE: RateLimit = RateLimit { max_immediate: 10, reset_after: Seconds::minutes(45) };
const ARRAY_TASKS: RateLimit = RateLimit { max_immediate: 1, reset_after: Seconds::days(7) };
/// A warning is useful only while its job runs.
const MAX_WARNING_WAIT: Seconds = MINUTE;

/// The group key of events over a rate limit.
pub const BURST_KEY: &str = "burst";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupKind {
    Summary,
    Array,
    Digest,
}

#[derive(Debug, PartialEq)]
pub enum GroupingDecision {
    Immediate,
    /// The event joins the destination's open message with this `key`, or opens one.
    Grouped {
        kind: GroupKind,
        key: String,
        due: Timestamp,
    },
}

fn group_by(kind: GroupKind, key: impl Into<String>, due: Timestamp) -> GroupingDecision {
    GroupingDecision::Grouped { kind, key: key.into(), due }
}

pub fn get_array_key(array: &str) -> String {
    format!("array {array}")
}

pub fn is_warning(event: &Event) -> bool {
    event.kind == EventKind::Running
}

pub fn decide_grouping<C: RateCounters>(
    event: &Event,
    policy: GroupingPolicy,
    counters: &C,
    clock: GroupingTime,
) -> Result<GroupingDecision, C::Error> {
    let job = &event.job;
    let get_key = || get_array_key(&track::get_parent_key(job));
    let is_task = job.array_job_id.is_some() && !(job.is_task_range() && event.kind == EventKind::Pending);
    match policy {
        GroupingPolicy::Never => return Ok(GroupingDecision::Immediate),
        GroupingPolicy::Digest(schedule, due) => return Ok(group_by(GroupKind::Digest, schedule.to_string(), due)),
        GroupingPolicy::Quiet(until) => return Ok(group_by(GroupKind::Summary, "quiet", until)),
        GroupingPolicy::ArrayEnd => return Ok(group_by(GroupKind::Array, get_key(), clock.now + DAY)),
        GroupingPolicy::AsNeeded | GroupingPolicy::EachTask if is_warning(event) => {
            return decide_warning_grouping(event, counters, clock);
        }
        GroupingPolicy::AsNeeded if is_task => {
            // Failures have their own counter, so that the first is sent even after a success.
            let name = format!("{} {} {}", get_key(), event.kind.as_str(), event.is_failure());
            if counters.update_counter(&name, |counter| counter.count_event(&ARRAY_TASKS, clock))? {
                return Ok(group_by(GroupKind::Array, get_key(), clock.now + HOUR));
            }
        }
        GroupingPolicy::AsNeeded | GroupingPolicy::EachTask => {}
    }

    if let Some(due) = get_repeat_due(event, counters, clock)? {
        return Ok(group_by(GroupKind::Summary, BURST_KEY, due.max(get_burst_due(counters, clock)?)));
    }
    let user_counter = format!("user {}", job.user.as_deref().unwrap_or_default());
    if !exceeds_burst_limit(&user_counter, "all", counters, clock)? {
        return Ok(GroupingDecision::Immediate);
    }
    let due = get_burst_due(counters, clock)?;
    // The user's other events wait until `due` too, or a job's terminal event could overtake its start.
    counters.update_counter(&user_counter, |counter| counter.due = due)?;
    Ok(group_by(GroupKind::Summary, BURST_KEY, due))
}

/// Each kind of warning has its own counters and its own summary.
fn decide_warning_grouping<C: RateCounters>(
    event: &Event,
    counters: &C,
    clock: GroupingTime,
) -> Result<GroupingDecision, C::Error> {
    let key = format!("warning {}", event.get_cause().map_or("other", Cause::as_str));
    let user_counter = format!("{key} user {}", event.job.user.as_deref().unwrap_or_default());
    if !exceeds_burst_limit(&user_counter, &format!("{key} all"), counters, clock)? {
        return Ok(GroupingDecision::Immediate);
    }
    let due = get_summary_due(&key, MAX_WARNING_WAIT, counters, clock)?;
    Ok(group_by(GroupKind::Summary, key, due))
}

/// A user who exceeds their own limit does not count against the shared one.
fn exceeds_burst_limit<C: RateCounters>(
    user_counter: &str,
    shared_counter: &str,
    counters: &C,
    clock: GroupingTime,
) -> Result<bool, C::Error> {
    Ok(counters.update_counter(user_counter, |counter| counter.count_event(&PER_USER, clock))?
        || counters.update_counter(shared_counter, |counter| counter.count_event(&ALL_USERS, clock))?)
}

/// Counts an array summary that is due. If it exceeds the limit, returns the due time of the burst that it joins.
pub fn count_array_summary<C: RateCounters>(counters: &C, clock: GroupingTime) -> Result<Option<Timestamp>, C::Error> {
    let is_over_limit = counters.update_counter("arrays", |counter| counter.count_event(&ARRAY_SUMMARIES, clock))?;
    is_over_limit.then(|| get_burst_due(counters, clock)).transpose()
}

fn get_burst_due<C: RateCounters>(counters: &C, clock: GroupingTime) -> Result<Timestamp, C::Error> {
    get_summary_due("summaries", Seconds::minutes(5), counters, clock)
}

fn get_summary_due<C: RateCounters>(
    name: &str,
    max_wait: Seconds,
    counters: &C,
    clock: GroupingTime,
) -> Result<Timestamp, C::Error> {
    counters.update_counter(name, |counter| {
        counter.count_event(&SUMMARIES, clock);
        counter.advance_due(max_wait, clock.now)
    })
}

/// Returns a due time if the script has had this failure too often.
fn get_repeat_due<C: RateCounters>(
    event: &Event,
    counters: &C,
    clock: GroupingTime,
) -> Result<Option<Timestamp>, C::Error> {
    let diagnosis = match &event.diagnosis {
        Some(diagnosis) if event.is_failure() => diagnosis,
        _ => return Ok(None),
    };
    let user = event.job.user.as_deref().unwrap_or_default();
    let script = text::truncate_text(event.job.get_script_key().unwrap_or_default(), 300);
    let cause_counter = format!("same {user} {} {script}", diagnosis.cause.as_str());
    let headline = diagnosis.summary.headline().replace(|c: char| c.is_ascii_digit(), "");
    let headline_counter = format!("{cause_counter} {}", text::compute_fingerprint(&[headline.as_bytes()]));
    let get_due = |name: &str, limit| {
        counters.update_counter(name, |counter| {
            counter.count_event(limit, clock).then(|| counter.advance_due(Seconds::hours(4), clock.now))
        })
    };
    match get_due(&headline_counter, &SAME_HEADLINE)? {
        Some(due) => Ok(Some(due)),
        None => get_due(&cause_counter, &SAME_CAUSE),
    }
}

/// Returns the due time of an array's summary after a new event. `end` counts the final summaries sent so far.
pub fn get_array_due(
    progress: ArrayProgress,
    end: &mut RateCounter,
    created: Timestamp,
    deadline: Timestamp,
    now: Timestamp,
) -> Timestamp {
    if end.last == Timestamp::EPOCH {
        end.first = created;
    }
    end.count += u32::from(Timestamp::EPOCH < end.due && end.due <= created);
    end.last = now;
    end.due = Timestamp::EPOCH;
    let wait = match progress {
        ArrayProgress::Unfinished => return deadline,
        // More tasks followed a final summary: the source shows tasks only when they end, so wait longer.
        _ if end.count > 0 => ((now - end.first) * 2).max(MIN_GROUP_WAIT),
        // Other tasks of the same listing may be in the next batch.
        ArrayProgress::Finished => Seconds(2),
        ArrayProgress::Idle => (now - created).max(MIN_GROUP_WAIT),
    };
    end.due = deadline.min(now + wait);
    end.due
}
