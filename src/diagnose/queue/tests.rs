use super::*;
use crate::diagnose::{diagnose_event, get_pending_cause};
use crate::model::{Diagnosis, Event, EventKind, Seconds, State};
use crate::parse::limits::parse_limits;
use crate::parse::scheduler;

const NOW: Timestamp = Timestamp::from_unix(1_800_000_000);

/// As Slurm 22.05 prints it, without the TRES that no test uses.
const LIMITS_22_05: &str = "Current Association Manager state
Association Records
ClusterName=rig Account=root UserName= Partition= Priority=0 ID=1 ParentAccount= Lft=1 DefAssoc=No GrpJobs=N(1) GrpWall=N(0.00) GrpTRES=cpu=N(5),mem=N(100) MaxJobs= MaxWallPJ= MaxTRESPJ=
ClusterName=rig Account=science UserName= Partition= Priority=0 ID=2 ParentAccount=root(1) Lft=2 DefAssoc=No GrpJobs=N(1) GrpWall=9999(12.50) GrpTRES=cpu=6(5),gres/gpu=4(3) MaxJobs= MaxWallPJ= MaxTRESPJ=
ClusterName=rig Account=lab UserName= Partition= Priority=0 ID=3 ParentAccount=science(2) Lft=3 DefAssoc=No GrpJobs=N(1) GrpWall=N(0.00) GrpTRES=cpu=N(5),mem=N(100) MaxJobs= MaxWallPJ= MaxTRESPJ=cpu=4
ClusterName=rig Account=lab UserName=alice(1001) Partition= Priority=0 ID=4 ParentAccount= Lft=4 DefAssoc=Yes GrpJobs=N(1) GrpWall=N(0.00) GrpTRES=cpu=N(5),mem=N(100) MaxJobs=9(1) MaxWallPJ= MaxTRESPJ=cpu=4
QOS Records
QOS=normal(1) UsageRaw=0.000000 GrpJobs=N(0) GrpTRES=cpu=N(0) MaxWallPJ= MaxTRESPJ= MinPrioThresh=  MinTRESPJ= PreemptMode=OFF Priority=0 Account Limits=No Accounts User Limits=No Users
QOS=large(2) UsageRaw=0.000000 GrpJobs=N(1) GrpTRES=cpu=64(5) MaxWallPJ=6000 MaxTRESPJ=cpu=32 MinPrioThresh=  MinTRESPJ= PreemptMode=OFF Priority=0 Account Limits= lab={MaxJobsPA=N(1) MaxTRESPA=cpu=20(5),mem=N(100)} User Limits= 1002={MaxJobsPU=5(0) MaxTRESPU=cpu=7(0)} 1001={MaxJobsPU=5(1) MaxTRESPU=cpu=7(5),mem=4096(100)}
";

const PARTITIONS: &str = "\
PartitionName=main AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL Default=YES QoS=N/A Hidden=NO MaxNodes=UNLIMITED MaxTime=1-00:00:00 MinNodes=0 Nodes=n[1-2] State=UP MaxMemPerNode=UNLIMITED TRES=cpu=16,mem=16000M,node=2,billing=16
PartitionName=short AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL Default=NO QoS=N/A Hidden=NO MaxNodes=1 MaxTime=00:47:00 MinNodes=0 Nodes=n1 State=UP MaxMemPerNode=2048 TRES=cpu=8,mem=8000M,node=1,billing=8
";

fn create_state(limits: &str, qos_options: &str) -> SchedulerState {
    let nodes =
        scheduler::parse_nodes("n1|main|8|8000|mixed|none\nn1|short|8|8000|mixed|none\nn2|main|8|8000|drained*|a|b\n");
    SchedulerState {
        settings: scheduler::parse_settings("AccountingStorageEnforce = associations,limits\nPrivateData = none\n"),
        partitions: scheduler::parse_partitions(PARTITIONS),
        accounting: parse_limits(limits, qos_options),
        node_limits: list_node_limits(&nodes),
        nodes,
        ..SchedulerState::default()
    }
}

fn create_job(id: &str, state: State, reason: &str) -> Job {
    let mut job =
        Job { id: id.into(), user: Some("alice".into()), state, reason: Some(reason.into()), ..Job::default() };
    job.submission.account = Some("lab".into());
    job.submission.partition = Some("main".into());
    job.submission.qos = Some("normal".into());
    job.times.time_limit = Some(Seconds::hours(3));
    job
}

fn create_pending_job(reason: &str, partition: &str, qos: &str) -> Job {
    let mut job = create_job("9", State::Pending, reason);
    job.submission.partition = Some(partition.into());
    job.submission.qos = Some(qos.into());
    job
}

fn diagnose_job(mut job: Job, tres: &[(&str, u64)], state: &SchedulerState) -> Diagnosis {
    let tres = tres.iter().map(|&(name, count)| (name.into(), count)).collect();
    let request = PendingRequest { tres, has_time_min: Some(false), ..PendingRequest::default() };
    let facts = QueueAnalyzer::new(state, &QueueRanking::default()).find_facts(&job, &request, NOW);
    job.queue_facts = Some(Box::new(facts));
    let mut event = Event::new(EventKind::Pending, NOW, job);
    diagnose_event(&mut event, None, None);
    event.diagnosis.unwrap()
}

#[test]
fn user_limits_are_found_in_both_formats() {
    let limits_24_11 = LIMITS_22_05
        .replace(" 1001={", " alice(1001)={")
        .replace(" 1002={", " bob(1002)={")
        .replace("Lft=4", "Lineage=/science/lab/0-alice/");
    for limits in [LIMITS_22_05, &limits_24_11] {
        let job = create_pending_job("QOSMaxCpuPerUserLimit", "main", "large");
        let diagnosis = diagnose_job(job, &[("cpu", 3)], &create_state(limits, ""));
        assert_eq!(diagnosis.cause, Cause::QueueLimit);
        assert_eq!(diagnosis.summary.headline(), "Your jobs already use 5 of 7 CPUs, and it asks for 3 CPUs");
    }
}

#[test]
fn reason_selects_among_the_full_limits_of_a_parent_account() {
    let state = create_state(LIMITS_22_05, "");
    for (reason, expected) in [("AssocGrpGRES", "3 of 4 GPUs"), ("AssocGrpCpuLimit", "5 of 6 CPUs")] {
        let diagnosis =
            diagnose_job(create_pending_job(reason, "main", "normal"), &[("cpu", 2), ("gres/gpu", 2)], &state);
        assert!(diagnosis.summary.contains(expected) && diagnosis.summary.contains("`science`"), "{diagnosis:?}");
    }
}

#[test]
fn qos_limit_replaces_that_of_the_association() {
    let state = create_state(LIMITS_22_05, "");
    let get_cause = |qos| diagnose_job(create_pending_job("Priority", "main", qos), &[("cpu", 7)], &state).cause;
    assert_eq!([get_cause("normal"), get_cause("large")], [Cause::NeverStarts, Cause::QueueWait]);
}

#[test]
fn partition_time_limit_applies_unless_overridden() {
    let get_cause = |partition, qos_options| {
        let state = create_state(LIMITS_22_05, qos_options);
        diagnose_job(create_pending_job("Dependency", partition, "large"), &[("cpu", 1)], &state).cause
    };
    assert_eq!(get_cause("short", ""), Cause::NeverStarts);
    assert_eq!(get_cause("short", "large|PartitionTimeLimit|1.000000|"), Cause::Dependency);
    assert_eq!(get_cause("short,main", ""), Cause::Dependency);
    assert_eq!(get_cause("short,unlisted", ""), Cause::Dependency);
}

#[test]
fn unreadable_limits_leave_only_those_that_slurm_confirms() {
    let state = create_state("", "");
    let diagnose = |reason| diagnose_job(create_pending_job(reason, "short", "large"), &[("cpu", 1)], &state);
    assert_eq!(diagnose("Priority").cause, Cause::QueueWait);
    assert!(diagnose("PartitionTimeLimit").hint.contains("`scontrol update JobId=9 TimeLimit=00:47:00`"));
}

#[test]
fn private_usage_hides_the_limits_of_accounts() {
    let mut state = create_state(LIMITS_22_05, "");
    state.settings.private_data = Some(vec!["usage".into()]);
    let diagnosis = diagnose_job(create_pending_job("AssocGrpCpuLimit", "main", "normal"), &[("cpu", 2)], &state);
    assert!(!diagnosis.summary.contains("science"), "{diagnosis:?}");
}

#[test]
fn outage_has_the_complete_reason() {
    let job = create_pending_job("ReqNodeNotAvail,_UnavailableNodes:n2", "main", "normal");
    let summary = diagnose_job(job, &[], &create_state(LIMITS_22_05, "")).summary;
    assert!(summary.contains("1 of the 2 nodes that it could use. Node `n2` is `drained`: `a|b`."), "{summary}");
}

#[test]
fn job_limits_are_the_tightest_that_apply() {
    let state = create_state(LIMITS_22_05, "");
    let get_limits = |partition, qos| find_job_limits(&create_pending_job("", partition, qos), &state);
    let create_limits = |minutes, memory: u64| JobLimits {
        max_time: Some(Seconds::minutes(minutes)),
        max_memory_per_node: Some(memory << 20),
    };
    assert_eq!(get_limits("short", "normal"), create_limits(47, 2048));
    assert_eq!(get_limits("main", "normal"), create_limits(1440, 8000));
    assert_eq!(get_limits("main", "large"), create_limits(1440, 4096));
    assert_eq!(get_limits("unlisted", "large"), JobLimits::default());
}

#[test]
fn ranking_counts_eligible_tasks_of_the_same_partition() {
    let listing =
        "1|1-4%2|90|a|Resources\n2|N/A|80|a|Dependency\n3|N/A|95|b|Priority\n5|N/A|70|a|Priority\n4|N/A|70|a|None\n";
    let ranking = QueueRanking::new(scheduler::parse_queue(listing));
    let counts = ["1", "2", "3", "5"].map(|id| ranking.find_position(id).map(|position| position.ahead_count));
    assert_eq!(counts, [Some(0), None, Some(0), Some(5)]);
}

fn create_dependent(id: &str, dependency: &str) -> Job {
    let reason = if dependency.ends_with("(failed)") { "DependencyNeverSatisfied" } else { "Dependency" };
    let mut job = create_job(id, State::Pending, reason);
    job.submission.dependency = Some(dependency.into());
    job
}

fn resolve_dependencies(jobs: &mut [Job], shows_other_users: bool) {
    let mut graph = DependencyGraph::default();
    for job in &*jobs {
        graph.insert_job(job);
    }
    graph.resolve_chains(jobs.iter(), shows_other_users).add_to(jobs);
}

#[test]
fn long_chain_leads_to_its_root() {
    const LENGTH: usize = 100_000;
    let mut jobs = vec![create_job("1", State::Failed, "NonZeroExitCode")];
    jobs.extend((2..=LENGTH).map(|id| create_dependent(&id.to_string(), &format!("afterok:{}(unfulfilled)", id - 1))));
    resolve_dependencies(&mut jobs, true);
    let last = &jobs[LENGTH - 1];
    assert_eq!(get_pending_cause(last), Cause::NeverStarts);
    assert_eq!(Event::new(EventKind::Pending, NOW, last.clone()).get_inspected_job().id, "1");
    assert_eq!(jobs[0].queue_facts.as_ref().unwrap().blocked_jobs.as_ref().unwrap().count, LENGTH - 1);
}

#[test]
fn satisfiable_dependencies_are_not_broken() {
    let mut jobs = [
        create_job("1", State::Failed, "NonZeroExitCode"),
        create_job("2", State::Running, ""),
        create_dependent("3", "afterok:1(failed)?afterok:2(unfulfilled)"),
        create_dependent("4", "afterany:1(unfulfilled)"),
        create_dependent("5", "afterok:6(unfulfilled)"),
        create_dependent("6", "afterok:5(unfulfilled)"),
        create_dependent("7", "singleton(unfulfilled)"),
    ];
    resolve_dependencies(&mut jobs, true);
    assert!(jobs[2..].iter().all(|job| get_pending_cause(job) == Cause::Dependency));
}

#[test]
fn root_of_another_user_has_no_record_and_may_be_private() {
    for (shows_other_users, expected_state) in [(true, Some(State::Failed)), (false, None)] {
        let root = Job { user: Some("bob".into()), ..create_job("1", State::Failed, "NonZeroExitCode") };
        let mut jobs = [root, create_dependent("2", "afterok:1(failed)")];
        resolve_dependencies(&mut jobs, shows_other_users);
        let root = jobs[1].queue_facts.as_ref().unwrap().root.as_ref().unwrap();
        assert_eq!((&root.state, &root.record), (&expected_state, &None));
        assert_eq!(jobs[0].queue_facts, None);
    }
}
