use super::*;
use crate::model::{Cause, JobFiles, JobOutcome, JobTimes, State};

const SUBMIT: Timestamp = Timestamp::from_unix(1_000_000);
const NOW: Timestamp = Timestamp::from_unix(2_000_000);

/// A tracker that collects its transitions.
#[derive(Default)]
struct Harness {
    tracker: Tracker,
    transitions: Vec<Transition>,
}

impl Harness {
    /// `elapsed` is the snapshot's time in seconds after [`SUBMIT`]. Slurm's own records have a listing source.
    fn observe_job(&mut self, elapsed: i64, job: Job) {
        let listing_source = (job.trust == Trust::Slurm).then(|| Text::from("slurm"));
        let snapshot = Snapshot { at: SUBMIT + Seconds(elapsed), is_dated: true, job };
        self.tracker.observe_snapshot(snapshot, listing_source.as_ref(), NOW, &mut self.transitions);
        // Every scenario also shows that packing loses nothing.
        self.tracker.runs.pack_runs();
    }

    fn finish_poll(&mut self, elapsed: i64) {
        self.tracker.finish_listing(
            &"slurm".into(),
            SUBMIT + Seconds(elapsed - 20),
            SUBMIT + Seconds(elapsed),
            &mut self.transitions,
        );
        self.tracker.finish_batch(&mut self.transitions);
    }

    /// Replaces the tracker by one loaded from its serialized runs.
    fn restart_tracker(&mut self) {
        let previous = std::mem::take(&mut self.tracker);
        for key in previous.runs.find_keys(|_| true) {
            let run = previous.get_run(&key).unwrap();
            self.tracker.restore_run(key, serde_json::from_str(&serde_json::to_string(&run).unwrap()).unwrap());
        }
    }

    fn format_events(&self) -> String {
        let format_event = |Transition { event, is_repeat, .. }: &Transition| {
            format!("{} {}{}", event.job.get_label(), event.kind.as_str(), if *is_repeat { " again" } else { "" })
        };
        self.transitions.iter().map(format_event).collect::<Vec<_>>().join(", ")
    }

    fn get_last_event(&self) -> &Event {
        &self.transitions.last().unwrap().event
    }
}

fn build_capture(state: State) -> Job {
    Job {
        id: "7".into(),
        state,
        restarts: Some(0),
        times: JobTimes { submit: Some(SUBMIT), ..JobTimes::default() },
        ..Job::default()
    }
}

fn build_record(state: State) -> Job {
    Job { trust: Trust::Slurm, ..build_capture(state) }
}

fn build_task(id: &str, tasks: &str, state: State) -> Job {
    Job { id: id.into(), array_job_id: Some("7".into()), array_task_id: Some(tasks.into()), ..build_record(state) }
}

fn build_ending(state: State, elapsed: i64) -> Job {
    Job {
        times: JobTimes { end: Some(SUBMIT + Seconds(elapsed)), ..build_capture(state.clone()).times },
        ..build_capture(state)
    }
}

#[test]
fn event_ids_are_stable() {
    let mut harness = Harness::default();
    let key = get_run_key(&build_capture(State::Pending));
    let fire_rule = |harness: &mut Harness, kind, cause| {
        harness.transitions.extend(harness.tracker.record_fired_rules(
            &key,
            kind,
            &[FiredRule { rule: 1, cause, mark: 0 }],
        ));
    };
    harness.observe_job(0, build_capture(State::Pending));
    fire_rule(&mut harness, EventKind::Pending, Some(Cause::QueueWait));
    harness.observe_job(10, build_capture(State::Running));
    fire_rule(&mut harness, EventKind::Running, None);
    harness.observe_job(20, build_capture(State::Suspended));
    harness.observe_job(30, build_capture(State::Timeout));
    let ids: Vec<_> = harness.transitions.iter().map(|transition| transition.event.id.as_str()).collect();
    assert_eq!(
        ids,
        [
            "f7e15655716c119e700d6099e3f98b35",
            "22258ca82f1988737af2f1632e227f76",
            "9598a8608a1e826ea43ff1dad185f0d5",
            "924c13699a5114f33463a4e2867856a4",
            "e5000ac6bdaa3ce5880238385526a6fd"
        ]
    );
}

#[test]
fn real_ending_replaces_a_forged_one_whatever_its_date() {
    for forged_at in [20, NOW.as_unix()] {
        let mut harness = Harness::default();
        harness.observe_job(10, build_capture(State::Running));
        for _ in 0..2 {
            harness.observe_job(forged_at, build_ending(State::Completed, 20));
            harness.observe_job(500, build_ending(State::Failed, 500));
            harness.restart_tracker();
        }
        assert_eq!(harness.format_events(), "7 started, 7 completed, 7 failed");
    }
}

#[test]
fn real_ending_has_another_id_than_a_forged_one_with_the_same_state() {
    let mut harness = Harness::default();
    harness.observe_job(10, build_capture(State::Running));
    harness.observe_job(20, build_ending(State::Failed, 20));
    harness.observe_job(100, build_capture(State::Running));
    harness.observe_job(20, build_ending(State::Failed, 20));
    assert!(harness.tracker.get_run("/7").unwrap().is_live());
    harness.observe_job(500, build_ending(State::Failed, 500));
    assert_eq!(harness.format_events(), "7 started, 7 failed, 7 failed");
    assert_ne!(harness.transitions[1].event.id, harness.transitions[2].event.id);
}

#[test]
fn forged_later_run_does_not_hide_the_real_one() {
    for forged_at in [20, NOW.as_unix()] {
        let mut harness = Harness::default();
        harness.observe_job(10, build_capture(State::Running));
        harness.observe_job(
            forged_at,
            Job {
                times: JobTimes { submit: Some(SUBMIT + Seconds(15)), ..build_capture(State::Completed).times },
                ..build_capture(State::Completed)
            },
        );
        harness.observe_job(500, build_capture(State::Failed));
        assert_eq!(harness.format_events(), "7 started, 7 completed, 7 failed");
    }
}

#[test]
fn capture_cannot_change_an_ending_that_slurm_confirmed() {
    let mut harness = Harness::default();
    harness.observe_job(
        10,
        Job {
            files: JobFiles { stdout: Some("/log".into()), ..build_capture(State::Failed).files },
            ..build_capture(State::Failed)
        },
    );
    harness.observe_job(10, build_record(State::Failed));
    harness.observe_job(500, build_capture(State::Completed));
    harness.observe_job(600, build_capture(State::Running));
    assert_eq!(harness.format_events(), "7 failed");
}

#[test]
fn late_row_corrects_a_lost_run() {
    let mut harness = Harness::default();
    harness.observe_job(10, build_record(State::Running));
    harness.finish_poll(100);
    harness.restart_tracker();
    harness.observe_job(50, build_record(State::Failed));
    assert_eq!(harness.format_events(), "7 started, 7 lost, 7 failed");
}

#[test]
fn late_row_adds_the_canceller() {
    let mut harness = Harness::default();
    harness.observe_job(10, build_record(State::Cancelled));
    harness.observe_job(
        10,
        Job {
            outcome: JobOutcome { cancelled_by: Some("root".into()), ..build_record(State::Cancelled).outcome },
            ..build_record(State::Cancelled)
        },
    );
    assert_eq!(harness.format_events(), "7 cancelled, 7 cancelled again");
    assert_eq!(harness.get_last_event().job.outcome.cancelled_by.as_deref(), Some("root"));
}

#[test]
fn late_row_adds_the_cause_of_a_requeue() {
    let mut harness = Harness::default();
    harness.observe_job(10, build_record(State::Running));
    harness.observe_job(
        60,
        Job {
            restarts: Some(1),
            times: JobTimes { submit: Some(SUBMIT + Seconds(50)), ..build_record(State::Pending).times },
            ..build_record(State::Pending)
        },
    );
    for _ in 0..2 {
        harness.observe_job(
            50,
            Job {
                outcome: JobOutcome { superseded: Some(true), ..build_record(State::NodeFail).outcome },
                ..build_record(State::NodeFail)
            },
        );
    }
    assert_eq!(harness.format_events(), "7 started, 7 requeued, 7 requeued again");
    assert_eq!(harness.get_last_event().id, harness.transitions[1].event.id);
    assert_eq!(harness.get_last_event().job.outcome.requeued_as, Some(State::NodeFail));
}

#[test]
fn requeued_job_that_never_returns_is_lost_once() {
    let mut harness = Harness::default();
    for elapsed in [100, 200] {
        harness.observe_job(
            50,
            Job {
                outcome: JobOutcome { superseded: Some(true), ..build_record(State::Requeued).outcome },
                ..build_record(State::Requeued)
            },
        );
        harness.finish_poll(elapsed);
    }
    assert_eq!(harness.format_events(), "7 requeued, 7 lost");
}

#[test]
fn tasks_that_vanish_from_the_remainder_are_cancelled_before_the_array_finishes() {
    let mut harness = Harness::default();
    harness.observe_job(0, build_task("7", "1-10", State::Pending));
    harness.observe_job(10, build_task("7", "3", State::Completed));
    harness.observe_job(10, build_task("8", "1", State::Completed));
    harness.finish_poll(10);
    harness.restart_tracker();
    assert_eq!(harness.tracker.get_array_progress("/7"), Some(ArrayProgress::Unfinished));
    // Accounting is one poll behind for this task.
    harness.observe_job(9, build_task("9", "2", State::Completed));
    harness.finish_poll(40);
    harness.finish_poll(70);
    assert_eq!(harness.format_events(), "7_3 completed, 7_1 completed, 7_2 completed, 7_[4-10] cancelled");
    assert_eq!(harness.tracker.get_array_progress("/7"), Some(ArrayProgress::Finished));
}

#[test]
fn each_batch_of_vanished_tasks_has_its_own_event() {
    let mut harness = Harness::default();
    for (elapsed, tasks) in [(0, "1-10"), (30, "1-8"), (60, "1-8"), (1000, "1-5"), (1030, "1-5")] {
        harness.observe_job(elapsed, build_task("7", tasks, State::Pending));
        harness.finish_poll(elapsed);
    }
    // During the long gap, the second batch could have run and been purged.
    assert_eq!(harness.format_events(), "7_[9-10] cancelled, 7_[6-8] lost");
}

#[test]
fn truncated_expression_implies_no_vanished_task() {
    let mut harness = Harness::default();
    for (elapsed, tasks) in [(0, "1,4,9,16"), (30, "1,4,..."), (60, "1,4,...")] {
        harness.observe_job(elapsed, build_task("7", tasks, State::Pending));
        harness.finish_poll(elapsed);
    }
    assert_eq!(harness.format_events(), "");
}

#[test]
fn rename_keeps_the_name_at_start() {
    let mut harness = Harness::default();
    for (state, name) in [(State::Pending, "a"), (State::Running, "b"), (State::Running, "c"), (State::Failed, "d")] {
        harness.observe_job(10, Job { name: Some(name.into()), ..build_record(state) });
    }
    assert_eq!(harness.get_last_event().job.submission.name_at_start.as_deref(), Some("b"));
}

#[test]
fn unknown_job_is_found_by_the_current_raw_id_of_a_live_task() {
    let mut harness = Harness::default();
    harness.observe_job(10, build_task("8", "1", State::Pending));
    harness.observe_job(20, build_task("9", "1", State::Pending));
    harness.observe_job(20, build_task("90", "2", State::Pending));
    let mut mark_unknown = |cluster: Option<&Text>, id| {
        harness.tracker.mark_unknown_job(cluster, id, SUBMIT + Seconds(30), &mut harness.transitions);
        harness.format_events()
    };
    assert_eq!(mark_unknown(None, "8"), "");
    assert_eq!(mark_unknown(Some(&"other".into()), "9"), "");
    assert_eq!(mark_unknown(None, "9"), "7_1 lost");
    assert_eq!(mark_unknown(None, "9"), "7_1 lost");
}

#[test]
fn cancelled_record_without_an_index_cancels_the_pending_tasks() {
    let mut harness = Harness::default();
    harness.observe_job(10, build_task("7", "2-4", State::Pending));
    harness.finish_poll(10);
    for elapsed in [40, 70, 100] {
        harness.observe_job(elapsed, build_task("9", "2", State::Running));
        harness.observe_job(35, build_record(State::Cancelled));
        harness.finish_poll(elapsed);
        harness.restart_tracker();
    }
    assert_eq!(harness.format_events(), "7_2 started, 7_[3-4] cancelled");
}
