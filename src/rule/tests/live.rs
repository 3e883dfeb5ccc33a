use super::{NOW, create_job, create_rule};
use crate::model::{EventKind, Job, Mail, MailTypes, Seconds, Snapshot, State, WarningKind};
use crate::rule::{self, Rule};
use crate::track::{Run, Tracker};

fn create_run(job: Job) -> Run {
    let mut tracker = Tracker::default();
    let key = tracker.observe_snapshot(Snapshot { at: NOW, is_dated: true, job }, None, NOW, &mut Vec::new()).unwrap();
    tracker.get_run(&key).unwrap().into_owned()
}

/// Returns a running job with a time limit of 100 minutes.
fn create_running_job(run_minutes: i64) -> Job {
    let mut job = create_job(State::Running);
    job.times.run_time = Some(Seconds::minutes(run_minutes));
    job.times.time_limit = Some(Seconds::minutes(100));
    job
}

/// Records the rules that fire in `run`, and returns their warning kind and ids.
fn fire_rules(run: &mut Run, rules: &[Rule]) -> Option<(Option<WarningKind>, Vec<u64>)> {
    let firing = rule::find_firing_rules(run, rules.iter())?;
    let ids = firing.fired_rules.iter().map(|fired| fired.rule).collect();
    run.fired_rules.extend(firing.fired_rules);
    Some((firing.warning_kind, ids))
}

#[test]
fn rule_fires_once_for_each_notifier() {
    let rules = [create_rule("time_used = '90%'", &["owner"], 1)];
    assert_eq!(fire_rules(&mut create_run(create_running_job(89)), &rules), None);
    let mut run = create_run(create_running_job(90));
    assert_eq!(fire_rules(&mut run, &rules), Some((Some(WarningKind::Time), vec![1])));
    assert_eq!(fire_rules(&mut run, &rules), None);
    let extended_rules = [create_rule("time_used = '90%'", &["owner", "channel"], 1)];
    assert_eq!(fire_rules(&mut run, &extended_rules), Some((Some(WarningKind::Time), vec![2])));
}

#[test]
fn different_warning_kinds_fire_in_separate_calls() {
    let mut job = create_running_job(95);
    job.allocation.memory = Some(100);
    job.usage.sampled_memory = Some(99);
    let mut run = create_run(job);
    let rules = [create_rule("time_used = '90%'", &["owner"], 1), create_rule("memory_used = '90%'", &["owner"], 2)];
    assert_eq!(fire_rules(&mut run, &rules), Some((Some(WarningKind::Time), vec![1])));
    assert_eq!(fire_rules(&mut run, &rules), Some((Some(WarningKind::Memory), vec![2])));
}

#[test]
fn requested_warning_fires_again_at_each_threshold() {
    let mail = Mail { types: MailTypes::TIME_LIMIT_50 | MailTypes::TIME_LIMIT_90, ..Mail::default() };
    let mut run = create_run(Job { mail: Some(mail), ..create_running_job(1) });
    let rules = [create_rule("requested = true", &["owner"], 1)];
    let has_fired = [49, 50, 80, 90, 99].map(|minutes| {
        run.job.times.run_time = Some(Seconds::minutes(minutes));
        fire_rules(&mut run, &rules).is_some()
    });
    assert_eq!(has_fired, [false, true, false, true, false]);
}

#[test]
fn queue_wait_is_reported_only_after_one_minute() {
    let get_fired_kind = |wait| {
        let mut job = Job { reason: Some("Priority".into()), ..create_job(State::Pending) };
        job.times.submit = Some(NOW - wait);
        rule::find_firing_rules(&create_run(job), std::iter::empty()).map(|firing| firing.kind)
    };
    assert_eq!([Seconds(59), Seconds(60)].map(get_fired_kind), [None, Some(EventKind::Pending)]);
}
