//! Sample messages, for testing a notifier or a template.

use super::{Message, MessageKind};
use crate::model::{
    Advice, AdviceKind, Allocation, Cause, Diagnosis, Event, EventKind, Evidence, Exit, Job, JobFiles, JobOutcome,
    JobTimes, ResourceUsage, Seconds, State, Submission, Timestamp, Visibility,
};
use crate::util::time::DAY;

/// Returns a sample failure that is marked as a test, for `check --send` and `subscribe`.
pub fn create_test_message(user: &str, now: Timestamp) -> Message {
    // Services deduplicate by message id, so each test needs a unique one.
    let id = format!("{:032x}", fastrand::u128(..));
    let event = Event { id: id.clone(), ..create_failure(user, now) };
    Message { is_test: true, ..create_message(id, MessageKind::Single, [event]) }
}

pub(super) fn create_failure(user: &str, now: Timestamp) -> Event {
    let job = Job {
        id: "12345".into(),
        name: Some("train.sh".into()),
        user: Some(user.into()),
        state: State::Failed,
        reason: Some("NonZeroExitCode".into()),
        submission: Submission {
            account: Some("lab".into()),
            partition: Some("gpu".into()),
            command: Some("/scratch/example/train.sh".into()),
            ..Submission::default()
        },
        files: JobFiles { stdout: Some("/scratch/example/slurm-%j.out".into()), ..JobFiles::default() },
        outcome: JobOutcome { exit: Some(Exit { code: 127, signal: 0 }), ..JobOutcome::default() },
        times: JobTimes {
            submit: Some(now - Seconds::minutes(20)),
            start: Some(now - Seconds::minutes(2)),
            end: Some(now),
            run_time: Some(Seconds::minutes(2)),
            time_limit: Some(Seconds::hours(4)),
            ..JobTimes::default()
        },
        allocation: Allocation {
            nodes: Some("gpu07".into()),
            cpus: Some(8),
            gpus: Some(1),
            memory: Some(32 << 30),
            ..Allocation::default()
        },
        usage: ResourceUsage { peak_memory: Some(3 << 30), ..ResourceUsage::default() },
        ..Job::default()
    };
    let diagnosis = Diagnosis {
        evidence: Some(Evidence {
            path: "/scratch/example/slurm-12345.out".into(),
            text: "train.sh: line 9: torchrun: command not found".into(),
            before: vec!["Copying the data set to local disk".into(), "Starting training".into()],
            after: Vec::new(),
        }),
        ..Diagnosis::new(
            Cause::CommandNotFound,
            "A command was not found. The script calls `torchrun`, which is not on the job's `PATH`.",
            "Load the module or activate the environment that provides `torchrun` in the script itself, then submit it again.",
        )
    };
    Event {
        previous_state: Some(State::Running),
        diagnosis: Some(diagnosis),
        ..Event::new(EventKind::Failed, now, job)
    }
}

pub(super) fn create_success(user: &str, now: Timestamp) -> Event {
    let Event { job, .. } = create_failure(user, now);
    let job = Job {
        state: State::Completed,
        reason: None,
        outcome: JobOutcome { exit: Some(Exit::default()), ..job.outcome },
        ..job
    };
    let advice =
        vec![Advice { kind: AdviceKind::Memory, text: "It used 3G of its 32G of memory. Try `--mem=4G`.".into() }];
    Event { kind: EventKind::Completed, job, diagnosis: None, advice, ..create_failure(user, now) }
}

fn create_message(id: String, form: MessageKind, events: impl IntoIterator<Item = Event>) -> Message {
    Message::new(id, form, events.into_iter().map(|event| event.with_visibility(Visibility::Private)))
}

/// Returns messages of every form, with both complete and empty job records.
pub(super) fn create_all_forms() -> Vec<Message> {
    const NOW: Timestamp = Timestamp::from_unix(1_750_000_000);
    let create_empty_event =
        |kind| Event { kind, job: Job::default(), diagnosis: None, ..create_failure("alice", NOW) };
    let incident =
        Event { diagnosis: create_failure("alice", NOW).diagnosis, ..create_empty_event(EventKind::Incident) };
    let mut events = vec![create_failure("alice", NOW), create_success("bob", NOW), incident];
    events.extend(
        [EventKind::Pending, EventKind::Started, EventKind::Running, EventKind::Cancelled, EventKind::Lost]
            .map(create_empty_event),
    );
    let mut messages: Vec<_> =
        events.iter().map(|event| create_message(String::new(), MessageKind::Single, [event.clone()])).collect();
    for (task, event) in events.iter_mut().enumerate() {
        event.job.array_job_id = Some("12345".into());
        event.job.array_task_id = Some(task.to_string().into());
    }
    let forms =
        [MessageKind::Summary, MessageKind::Array { finished: true }, MessageKind::Digest { from: NOW - DAY, to: NOW }];
    messages.extend(forms.map(|form| create_message(String::new(), form, events.iter().cloned())));
    messages
}
