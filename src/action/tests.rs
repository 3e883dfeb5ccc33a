use super::dependents::{RerunParent, plan_repairs};
use super::error::{LimitOrigin, Refusal};
use super::options::RerunOptions;
use super::plan::{Limits, Planner, SlurmState, get_limits_key};
use super::policy::{check_eligibility, check_history};
use super::record::{FailurePoint, Rerun, RerunRecord, ResourceChanges, RunId, Stage, format_selectors};
use super::resubmit::{OriginalSubmission, plan_submission};
use crate::diagnose::{WorkflowEngine, diagnose_event};
use crate::model::{Cause, Event, EventKind, Job, Seconds, State, Timestamp};
use crate::rule::RerunPolicy;
use crate::slurm::JobSettings;

const GIB: u64 = 1 << 30;

fn create_event(state: State, modify: impl FnOnce(&mut Job)) -> Event {
    let mut job = Job {
        id: "7".into(),
        name: Some("fit".into()),
        user: Some("alice".into()),
        restarts: Some(0),
        state,
        ..Job::default()
    };
    job.files.work_dir = Some("/w".into());
    job.allocation.memory = Some(4 * GIB);
    job.allocation.cpus = Some(4);
    job.allocation.nodes = Some("n1".into());
    job.times.time_limit = Some(Seconds::hours(3));
    job.times.run_time = Some(Seconds::hours(3));
    modify(&mut job);
    let mut event = Event::new(EventKind::from_terminal_state(&job.state), Timestamp::EPOCH, job);
    diagnose_event(&mut event, None, None);
    event
}

fn create_state(job: &Job, limits: Limits) -> SlurmState {
    let settings =
        JobSettings { is_requeueable: true, min_memory: job.allocation.memory, excluded_nodes: Some("n9".into()) };
    SlurmState {
        jobs: [(job.id.clone(), job.clone())].into(),
        settings: [(job.id.clone(), settings)].into(),
        limits: [(get_limits_key(job), limits)].into(),
        ..SlurmState::default()
    }
}

fn plan_changes(
    event: &Event,
    options: &RerunOptions,
    limits: Limits,
    rule_limits: Limits,
) -> Result<ResourceChanges, Refusal> {
    let state = create_state(&event.job, limits);
    Planner::new(&[event], &state, options, rule_limits).plan_rerun(event).map(|rerun| rerun.changes)
}

#[test]
fn suggested_memory_is_reduced_to_the_limits_and_requested_memory_is_refused() {
    let event = create_event(State::OutOfMemory, |_| {});
    let create_limits = |size: u64| Limits { max_memory: Some(size * GIB), ..Limits::default() };
    let plan_memory = |requested: Option<u64>, slurm_limit, rule_limit| {
        let options = RerunOptions { memory: requested.map(|size| size * GIB), ..RerunOptions::default() };
        plan_changes(&event, &options, create_limits(slurm_limit), create_limits(rule_limit))
            .map(|changes| changes.memory.unwrap() / GIB)
    };
    let create_refusal = |limit, origin| Err(Refusal::MemoryLimit { requested: 8 * GIB, limit: limit * GIB, origin });
    assert_eq!(plan_memory(None, 99, 99), Ok(8));
    assert_eq!(plan_memory(None, 6, 99), Ok(6));
    assert_eq!(plan_memory(None, 99, 5), Ok(5));
    assert_eq!(plan_memory(Some(20), 99, 99), Ok(20));
    assert_eq!(plan_memory(None, 99, 4), create_refusal(4, LimitOrigin::Rule));
    assert_eq!(plan_memory(Some(8), 6, 99), create_refusal(6, LimitOrigin::Slurm));
}

#[test]
fn timeout_gets_the_estimated_limit_or_else_twice_the_old_one() {
    let mut event = create_event(State::Timeout, |_| {});
    let plan =
        |event: &Event| plan_changes(event, &RerunOptions::default(), Limits::default(), Limits::default()).unwrap();
    assert_eq!(plan(&event), ResourceChanges { time_limit: Some(Seconds::hours(6)), ..ResourceChanges::default() });
    event.diagnosis.as_mut().unwrap().estimated_time_limit = Some(Seconds::minutes(500));
    assert_eq!(plan(&event).time_limit, Some(Seconds::hours(9)));
}

#[test]
fn failed_node_is_excluded_unless_it_is_the_only_one() {
    let event = create_event(State::NodeFail, |_| {});
    let plan_nodes = |nodes: &[&str], requested: Option<&str>| {
        let options = RerunOptions { excluded_nodes: requested.map(Into::into), ..RerunOptions::default() };
        let limits = Limits { nodes: nodes.iter().map(ToString::to_string).collect(), ..Limits::default() };
        plan_changes(&event, &options, limits, Limits::default()).map(|changes| changes.excluded_nodes)
    };
    assert_eq!(plan_nodes(&["n1", "n2"], None), Ok(Some("n9,n1".into())));
    assert_eq!(plan_nodes(&["n1", "n9"], None), Ok(None));
    assert_eq!(plan_nodes(&["n1", "n2"], Some("n[1-2]")), Err(Refusal::TooFewNodes("n9,n[1-2]".into())));
}

#[test]
fn run_is_confirmed_by_owner_submit_time_restarts_and_state() {
    let job = create_event(State::OutOfMemory, |_| {}).job;
    let state = create_state(&job, Limits::default());
    assert!(state.confirm_run(&job).is_ok());
    let modifications: [fn(&mut Job); 4] = [
        |job| job.user = Some("bob".into()),
        |job| job.times.submit = Some(Timestamp::from_unix(1)),
        |job| job.restarts = Some(1),
        |job| job.state = State::Timeout,
    ];
    for modify in modifications {
        assert_eq!(state.confirm_run(&create_event(State::OutOfMemory, modify).job), Err(Refusal::Unconfirmed));
    }
}

#[test]
fn rules_leave_hangs_and_other_programs_jobs_alone() {
    let check = |state, modify: fn(&mut Job)| check_eligibility(&create_event(state, modify));
    assert_eq!(check(State::Timeout, |_| {}), Ok(()));
    assert_eq!(check(State::Timeout, |job| job.files.silent_for = Some(Seconds::hours(2))), Err(Refusal::Hang));
    assert_eq!(check(State::Cancelled, |_| {}), Err(Refusal::Cancelled));
    assert_eq!(check(State::OutOfMemory, |job| job.submission.batch = Some(false)), Err(Refusal::NotPlainBatchJob));
    for (name, engine) in [
        ("snakejob.map.3.sh", WorkflowEngine::Snakemake),
        ("nf-ALIGN_(1)", WorkflowEngine::Nextflow),
        ("submitit", WorkflowEngine::Submitit),
    ] {
        let event = create_event(State::OutOfMemory, |job| job.name = Some(name.into()));
        assert_eq!(check_eligibility(&event), Err(Refusal::Workflow(engine)));
    }
}

#[test]
fn reruns_stop_at_the_maximum_or_without_progress() {
    let run = RunId::from_job(&create_event(State::OutOfMemory, |_| {}).job);
    let create_failure = |cause, seconds, output: &str| FailurePoint {
        cause: Some(cause),
        run_time: Seconds(seconds),
        peak_memory: None,
        last_output: output.into(),
    };
    let check = |previous: FailurePoint, current: FailurePoint, max_reruns| {
        let rerun =
            Rerun { run: run.clone(), changes: ResourceChanges::default(), logs: Vec::new(), failure: Some(previous) };
        let record =
            RerunRecord { rerun, recorded_at: Timestamp::EPOCH, stage: Stage::Released { update_error: None } };
        let policy = RerunPolicy { max_reruns, max_memory: None, max_time: None };
        check_history(&RunId { restarts: 1, ..run.clone() }, &current, &[record], &policy)
    };
    let create_oom = |seconds, output| create_failure(Cause::OutOfMemory, seconds, output);
    let create_timeout = |seconds, output| create_failure(Cause::TimeLimit, seconds, output);
    assert_eq!(check(create_oom(100, "a"), create_oom(105, "a"), 2), Err(Refusal::NoProgress));
    assert_eq!(check(create_oom(100, "a"), create_oom(200, "a"), 2), Ok(()));
    assert_eq!(check(create_oom(100, "a"), create_oom(200, "b"), 1), Err(Refusal::MaxReruns(1)));
    assert_eq!(check(create_timeout(100, "a"), create_timeout(200, "a"), 2), Err(Refusal::NoProgress));
    assert_eq!(check(create_timeout(100, "a"), create_timeout(200, "b"), 2), Ok(()));
}

#[test]
fn tasks_share_a_selector_and_never_select_their_entire_array() {
    let run = RunId::from_job(&create_event(State::Failed, |_| {}).job);
    let create_task =
        |(parent_id, task): (&str, u32)| RunId { parent_id: parent_id.into(), task: Some(task), ..run.clone() };
    let tasks = [("3", 5), ("3", 1), ("3", 2), ("4", 0)].map(create_task);
    assert_eq!(format_selectors(tasks.iter().chain([&run])), ["3_[1-2,5]", "4_0", "7"]);
}

#[test]
fn dependencies_are_rewritten() {
    let rewrite = |dependency: &str, new_id, may_have_purged_failures| {
        let mut dependent = Job { id: "9".into(), ..Job::default() };
        dependent.submission.dependency = Some(dependency.into());
        let unstarted =
            Job { id: "7".into(), array_job_id: Some("7".into()), array_task_id: Some("5-6".into()), ..Job::default() };
        let jobs = [dependent, unstarted].map(|job| (job.id.clone(), job)).into();
        let parent = RerunParent { id: "7", tasks: [2].into(), new_id, may_have_purged_failures };
        plan_repairs(&parent, &jobs).into_keys().map(Option::unwrap_or_default).collect::<Vec<_>>()
    };
    assert_eq!(rewrite("afterok:7(failed),afterany:8_*(unfulfilled)", None, false), ["afterok:7,afterany:8"]);
    assert_eq!(rewrite("aftercorr:7_*(failed)", Some("20"), false), ["aftercorr:20"]);
    assert_eq!(rewrite("afterok:7_*(failed)", None, false), ["afterok:7_2:7_5:7_6"]);
    assert_eq!(rewrite("afterok:7_*(unfulfilled)", Some("20"), false), ["afterok:7_5:7_6:20"]);
    assert_eq!(rewrite("afterok:7_*(failed)", None, true), [""]);
    assert_eq!(rewrite("afterok:7(failed),afterok:3(failed)", None, false), [""]);
    assert!(rewrite("afterok:7_3(failed),afterok:77(failed)", None, false).is_empty());
}

#[test]
fn submission_has_the_recorded_resources_and_no_unknown_option() {
    let event = create_event(State::OutOfMemory, |job| job.name = Some("my fit".into()));
    let state = SlurmState::default();
    let rerun =
        Planner::new(&[&event], &state, &RerunOptions::default(), Limits::default()).plan_rerun(&event).unwrap();
    let original = OriginalSubmission {
        script: Some("#!/bin/sh\n#SBATCH -o fit.log\n".into()),
        submit_line: Some("sbatch -J my fit --hold -d afterok:3 -n2 --mem-per-cpu=1G fit.sh $(id)".into()),
        script_path: None,
    };
    let submission = plan_submission(&event.job, vec![rerun], original, &[]).unwrap();
    assert_eq!(
        submission.arguments.join("|"),
        "--parsable|--job-name=my fit|--chdir=/w|--nodes=1|--mem-per-cpu=2G|--time=03:00:00|--ntasks=2|/dev/stdin|$(id)"
    );
    assert_eq!(submission.reruns[0].logs, ["/w/fit.log"]);
}
