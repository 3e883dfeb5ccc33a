use super::*;
use crate::model::{Diagnosis, Job};
use std::cell::RefCell;
use std::collections::HashMap;

const START: Timestamp = Timestamp::from_unix(1_800_000_000);

#[derive(Default)]
struct InMemoryCounters(RefCell<HashMap<String, RateCounter>>);

impl RateCounters for InMemoryCounters {
    type Error = ();

    fn update_counter<T>(&self, name: &str, change: impl FnOnce(&mut RateCounter) -> T) -> Result<T, ()> {
        Ok(change(self.0.borrow_mut().entry(name.into()).or_default()))
    }
}

fn create_event(kind: EventKind, cause: Cause) -> Event {
    let job = Job { user: Some("alice".into()), ..Job::default() };
    Event { diagnosis: Some(Diagnosis::new(cause, "", "")), ..Event::new(kind, START, job) }
}

fn create_task_event(kind: EventKind) -> Event {
    Event::new(kind, START, Job { array_job_id: Some("7".into()), array_task_id: Some("1".into()), ..Job::default() })
}

/// Returns `None` for an event that is sent immediately.
fn get_group(event: &Event, policy: GroupingPolicy, counters: &InMemoryCounters) -> Option<(GroupKind, String)> {
    match decide_grouping(event, policy, counters, GroupingTime::new(START, None)).unwrap() {
        GroupingDecision::Immediate => None,
        GroupingDecision::Grouped { kind, key, .. } => Some((kind, key)),
    }
}

/// Returns the send times for failures given as (time, user, script). Times are seconds after `START`.
fn simulate_send_times(failures: impl Iterator<Item = (i64, i64, i64)>) -> Vec<i64> {
    let counters = InMemoryCounters::default();
    let mut send_times = Vec::new();
    let mut summary_due: Option<i64> = None;
    for (time, user, script) in failures {
        send_times.extend(summary_due.take_if(|due| *due <= time));
        let mut event = create_event(EventKind::Failed, Cause::Unknown);
        event.job.user = Some(format!("u{user}").into());
        event.job.submission.command = Some(format!("s{script}").into());
        let clock = GroupingTime::new(START + Seconds(time), None);
        match decide_grouping(&event, GroupingPolicy::AsNeeded, &counters, clock).unwrap() {
            GroupingDecision::Immediate => send_times.push(time),
            GroupingDecision::Grouped { due, .. } => {
                summary_due = Some(summary_due.unwrap_or(i64::MAX).min((due - START).0));
            }
        }
    }
    send_times.into_iter().chain(summary_due).collect()
}

#[test]
fn two_thousand_failures_in_a_minute_are_at_most_ten_messages() {
    for (users, scripts) in [(1, 1), (1, 2000), (7, 3), (50, 1), (200, 2000), (2000, 1)] {
        let sends = simulate_send_times((0..2000).map(|job| (job * 61 / 2000, job % users, job % scripts)));
        assert!(
            sends.len() <= 10 && sends[..3] == [0, 0, 0] && sends.last() < Some(&180),
            "{users} users, {scripts} scripts: {sends:?}"
        );
    }
}

#[test]
fn repeated_failure_is_sent_at_increasing_intervals() {
    let send_times = simulate_send_times((0..96).map(|index| (index * 300, 0, 0)));
    let minutes: Vec<_> = send_times.into_iter().map(|time| time / 60).collect();
    assert_eq!(minutes, [0, 5, 10, 45, 135, 375, 615]);
}

#[test]
fn array_with_only_terminal_events_is_summarized_hourly() {
    for progress in [ArrayProgress::Idle, ArrayProgress::Finished] {
        let mut counter = RateCounter::default();
        let mut open_summary: Option<(Timestamp, Timestamp)> = None;
        let mut minutes = Vec::new();
        for now in (1..200).map(|task| START + MINUTE * task) {
            minutes.extend(open_summary.take_if(|(_, due)| *due <= now).map(|(_, due)| (due - START) / MINUTE));
            let created = open_summary.map_or(now, |(created, _)| created);
            open_summary = Some((created, get_array_due(progress, &mut counter, created, created + HOUR, now)));
        }
        assert_eq!(minutes, [1, 62, 122, 182]);
    }
}

#[test]
fn summary_of_an_unfinished_array_is_due_at_its_deadline() {
    let due = get_array_due(ArrayProgress::Unfinished, &mut RateCounter::default(), START, START + HOUR, START);
    assert_eq!(due, START + HOUR);
}

#[test]
fn one_users_burst_does_not_delay_another_users_message() {
    let burst = (0..500).map(|job| (0, 0, job));
    assert_eq!(simulate_send_times(burst.chain([(1, 1, 0)])), [0, 0, 0, 1, 10]);
}

#[test]
fn warnings_are_counted_and_grouped_only_with_their_own_kind() {
    let counters = InMemoryCounters::default();
    let get_key =
        |kind, cause| get_group(&create_event(kind, cause), GroupingPolicy::AsNeeded, &counters).map(|(_, key)| key);
    assert_eq!([(); 8].map(|()| get_key(EventKind::Failed, Cause::TimeLimit))[7].as_deref(), Some(BURST_KEY));
    let keys = [(); 4].map(|()| get_key(EventKind::Running, Cause::TimeLimit));
    assert_eq!(keys, [None, None, None, Some("warning time-limit".into())]);
    assert_eq!(get_key(EventKind::Running, Cause::OutOfMemory), None);
}

#[test]
fn fixed_policies_do_not_use_counters() {
    let counters = InMemoryCounters::default();
    let event = create_task_event(EventKind::Failed);
    let schedule = "daily 08:00".parse().unwrap();
    for (policy, expected) in [
        (GroupingPolicy::Never, None),
        (GroupingPolicy::Quiet(START + HOUR), Some(GroupKind::Summary)),
        (GroupingPolicy::Digest(schedule, START + DAY), Some(GroupKind::Digest)),
        (GroupingPolicy::ArrayEnd, Some(GroupKind::Array)),
    ] {
        assert_eq!(get_group(&event, policy, &counters).map(|(kind, _)| kind), expected);
    }
    assert!(counters.0.borrow().is_empty());
}

#[test]
fn first_task_event_of_each_kind_is_sent_immediately() {
    use EventKind::{Completed, Failed};
    let counters = InMemoryCounters::default();
    let groups = [Completed, Completed, Failed, Failed]
        .map(|kind| get_group(&create_task_event(kind), GroupingPolicy::AsNeeded, &counters).map(|(kind, _)| kind));
    assert_eq!(groups, [None, Some(GroupKind::Array), None, Some(GroupKind::Array)]);
}

#[test]
fn array_summaries_over_the_limit_join_a_burst() {
    let counters = InMemoryCounters::default();
    let due_times = [(); 4].map(|()| count_array_summary(&counters, GroupingTime::new(START, None)).unwrap());
    assert_eq!(due_times, [None, None, None, Some(START + MIN_GROUP_WAIT)]);
}

#[test]
fn counter_resets_after_an_observed_idle_period_or_a_backward_clock_step() {
    let is_over_limit = |clock| {
        RateCounter { first: START, last: START, count: 9, due: Timestamp::EPOCH }.count_event(&PER_USER, clock)
    };
    let later = START + Seconds::minutes(5);
    assert!(is_over_limit(GroupingTime::new(later, Some(START))));
    assert!(!is_over_limit(GroupingTime::new(later, None)));
    assert!(!is_over_limit(GroupingTime::new(START - HOUR, None)));
}
