use super::{NOW, create_job, create_rule};
use crate::model::{Event, EventKind, Exit, Job, Mail, MailTypes, Mismatch, Seconds, State};
use crate::rule::RuleInput;

fn evaluate_conditions(conditions: &str, kind: EventKind, job: &Job) -> Result<(), Mismatch> {
    let event = Event::new(kind, NOW, job.clone());
    create_rule(conditions, &[], 1).evaluate_facts(&RuleInput::from_event(&event, false))
}

#[test]
fn event_kind_is_implied_by_the_other_keys() {
    for (conditions, expected, other) in [
        ("", EventKind::Failed, EventKind::Completed),
        ("waited = '1h'", EventKind::Pending, EventKind::Failed),
        ("time_used = '90%'", EventKind::Running, EventKind::Failed),
        ("exit_code = 0", EventKind::Completed, EventKind::Lost),
        ("state = 'running'", EventKind::Started, EventKind::Running),
        ("on = 'started'\nwaited = '1h'", EventKind::Started, EventKind::Pending),
    ] {
        let rule = create_rule(conditions, &[], 1);
        assert!(rule.applies_to_kind(expected) && !rule.applies_to_kind(other), "{conditions}");
    }
}

#[test]
fn each_key_matches_its_field_or_is_reported_as_the_mismatch() {
    let mut job = create_job(State::Failed);
    job.submission.partition = Some("cpu,gpu".into());
    job.allocation.nodes = Some("gpu[10-12]".into());
    job.outcome.exit = Some(Exit { code: 2, signal: 0 });
    job.times.run_time = Some(Seconds::hours(2));
    for (key, matching, other) in [
        ("user", "['bob', 'ALI*']", "'bob'"),
        ("job", "'[5-10]'", "70"),
        ("job_name", "'tr?in'", "'test'"),
        ("partition", "'gpu'", "'debug'"),
        ("node", "'gpu[12-20]'", "'gpu13'"),
        ("exit_code", "'> 1'", "1"),
        ("run_time", "'90m'", "'< 1h'"),
        ("interactive", "false", "true"),
    ] {
        let evaluate_value = |value| evaluate_conditions(&format!("{key} = {value}"), EventKind::Failed, &job);
        assert_eq!(evaluate_value(matching), Ok(()), "{key}");
        assert_eq!(evaluate_value(other), Err(Mismatch::Condition(key.into())));
    }
}

#[test]
fn comparison_with_an_unknown_value_does_not_match() {
    let result = evaluate_conditions("gpus = '!= 1'", EventKind::Failed, &create_job(State::Failed));
    assert_eq!(result, Err(Mismatch::Condition("gpus".into())));
}

#[test]
fn unless_excludes_only_if_all_keys_of_one_table_match() {
    let evaluate_failure = |conditions| evaluate_conditions(conditions, EventKind::Failed, &create_job(State::Failed));
    assert_eq!(evaluate_failure("unless = { user = 'alice', job_name = 'test' }"), Ok(()));
    assert_eq!(evaluate_failure("unless = [{ user = 'bob' }, { job_name = 'train' }]"), Err(Mismatch::Unless));
}

#[test]
fn requested_follows_the_mail_type() {
    let job = Job { mail: Some(Mail { types: MailTypes::FAIL, ..Mail::default() }), ..create_job(State::Failed) };
    let kinds = [EventKind::Failed, EventKind::Lost, EventKind::Completed, EventKind::Started];
    assert_eq!(
        kinds.map(|kind| evaluate_conditions("requested = true", kind, &job).is_ok()),
        [true, true, false, false]
    );
}

#[test]
fn mismatch_is_serialized_as_one_string() {
    let mismatches = vec![Mismatch::On, Mismatch::OptedOut, Mismatch::Condition("user".into())];
    let json = r#"["on","opted_out","user"]"#;
    assert_eq!(serde_json::to_string(&mismatches).unwrap(), json);
    assert_eq!(serde_json::from_str::<Vec<Mismatch>>(json).unwrap(), mismatches);
}
