"""The scheduler's facts about pending jobs, in `why` and in a watcher's messages."""

import json
import re
from contextlib import contextmanager, nullcontext

import pytest

from support.installation import wait_until
from support.slurm_cluster import SLURM_TIMEOUT_S, EventRecorder, list_version_params, run_cluster

pytestmark = pytest.mark.slurm

REASON_TIMEOUT_S = 45
CONF = [
    "Licenses=solver:2",
    "AccountingStorageEnforce=associations,limits,qos,safe",
    "PartitionName=short Nodes=n1 MaxTime=47",
    "PartitionName=single Nodes=n1",
    "PartitionName=second Nodes=n2",
    "PartitionName=closed Nodes=n1 State=DOWN",
]


@pytest.fixture(scope="module", params=list_version_params("waiting"))
def shared_cluster(request):
    with run_cluster(request.param, "--accounting", conf=CONF) as slurm_cluster:
        yield slurm_cluster


@pytest.fixture
def slurm_cluster(shared_cluster):
    yield shared_cluster
    for user in ("alice", "bob"):
        shared_cluster.run("scancel", f"--user={user}")
    wait_until(lambda: not shared_cluster.run("squeue", "-ah"), "an empty queue", SLURM_TIMEOUT_S, 0.3)


@pytest.fixture
def explain_job(slurm_cluster, binary):
    """Waits until Slurm's reason for a job matches, and returns the diagnosis that `why` gives its owner."""
    installation = slurm_cluster.create_installation(binary, "why", "alice")

    def get_diagnosis(job, reason):
        wait_for_reason(slurm_cluster, job, reason)
        return json.loads(installation.run("why", "--json", job).stdout.splitlines()[-1])["diagnosis"]

    yield get_diagnosis
    installation.close()


def wait_for_reason(slurm_cluster, job, pattern):
    def get_reason():
        return slurm_cluster.run("squeue", "-ah", "-t", "PD", "-o", "%r", "-j", job)

    wait_until(lambda: re.search(pattern, get_reason()), lambda: f"{pattern}: {get_reason()}", REASON_TIMEOUT_S, 0.3)


def start_job(slurm_cluster, *options, user="alice"):
    job = slurm_cluster.submit("sleep 600", *options, user=user)
    slurm_cluster.wait_for_state("RUNNING", job)
    return job


def run_suggested_command(slurm_cluster, diagnosis):
    slurm_cluster.run(*re.search(r"`(scontrol update [^`]+)`", diagnosis["hint"])[1].split(), user="alice")


@contextmanager
def set_limit(slurm_cluster, entity, setting):
    """`entity` is `qos normal`, `account lab` or `user alice`."""
    slurm_cluster.run("sacctmgr", "-iQ", "modify", *entity.split(), "set", setting)
    try:
        yield
    finally:
        slurm_cluster.run("sacctmgr", "-iQ", "modify", *entity.split(), "set", setting.rsplit("=", 1)[0] + "=-1")


@contextmanager
def drain_node(slurm_cluster, node, reason):
    slurm_cluster.run("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}")
    try:
        yield
    finally:
        slurm_cluster.run("scontrol", "update", f"NodeName={node}", "State=RESUME")


@contextmanager
def schedule_maintenance(slurm_cluster, name):
    settings = "StartTime=now+5hours Duration=120 Nodes=n2 Users=root Flags=maint"
    slurm_cluster.run("scontrol", "create", "reservation", f"ReservationName={name}", *settings.split())
    try:
        yield
    finally:
        slurm_cluster.run("scontrol", "delete", f"ReservationName={name}")


@pytest.mark.parametrize(
    ("entity", "setting", "expected"),
    [
        ("qos normal", "MaxTRESPerUser=cpu=7", ["5 of 7 CPUs", "asks for 3 CPUs", "QOS `normal`"]),
        ("account lab", "GrpTRES=mem=150", ["100M of 150M of memory", "account `lab`", "`GrpTRES`"]),
        ("user alice", "MaxJobs=1", ["1 of 1 job", "`MaxJobs`"]),
        ("account lab", "GrpTRESRunMins=cpu=200", ["of 200 CPU-minutes", "asks for 90 CPU-minutes"]),
    ],
)
def test_limit_in_use_is_quantified(slurm_cluster, explain_job, entity, setting, expected):
    with set_limit(slurm_cluster, entity, setting):
        start_job(slurm_cluster, "-c5", "-t30")
        diagnosis = explain_job(slurm_cluster.submit("true", "-c3", "-t30"), "QOS|Assoc")
    assert diagnosis["cause"] == "queue-limit"
    assert [text for text in expected if text not in diagnosis["summary"]] == [], diagnosis


@pytest.mark.parametrize(
    ("entity", "setting", "expected"),
    [
        ("qos normal", "MaxTRESPerUser=cpu=2", "3 CPUs, but QOS `normal` allows 2 CPUs per user"),
        ("qos normal", "MaxWall=20", "TimeLimit=00:20:00"),
        ("user alice", "MaxTRES=mem=60", "MinMemoryNode=60"),
        ("account lab", "GrpTRESMins=cpu=75", "90 CPU-minutes, but account `lab` allows 75 CPU-minutes"),
    ],
)
def test_request_above_limit_never_starts(slurm_cluster, explain_job, entity, setting, expected):
    with set_limit(slurm_cluster, entity, setting):
        for options, reason in [([], "QOS|Assoc"), (["--begin=now+1day"], "BeginTime")]:
            diagnosis = explain_job(slurm_cluster.submit("true", "-c3", "-t30", *options), reason)
            assert diagnosis["cause"] == "never-starts"
            assert expected in diagnosis["summary"] + diagnosis["hint"]


def test_suggested_time_limit_starts_the_job(slurm_cluster, explain_job):
    over_partition = slurm_cluster.submit("true", "-pshort", "-t180")
    diagnosis = explain_job(over_partition, "PartitionTimeLimit")
    assert "partition `short` allows 47 min" in diagnosis["summary"]
    assert "Partition=main" in diagnosis["hint"]
    run_suggested_command(slurm_cluster, diagnosis)
    slurm_cluster.wait_for_state("COMPLETED", over_partition)

    with schedule_maintenance(slurm_cluster, "firmware"):
        before_maintenance = slurm_cluster.submit("true", "-psecond", "-t20:00:00")
        diagnosis = explain_job(before_maintenance, "ReqNodeNotAvail")
        assert "`firmware`" in diagnosis["summary"]
        run_suggested_command(slurm_cluster, diagnosis)
        slurm_cluster.wait_for_state("COMPLETED", before_maintenance)


def test_time_min_is_not_a_violation(slurm_cluster, explain_job):
    job = slurm_cluster.submit("true", "-pshort", "-t180", "--time-min=10", "--begin=now+1day")
    assert explain_job(job, "BeginTime")["cause"] == "queue-wait"


def test_closed_partition_has_an_alternative(slurm_cluster, explain_job):
    job = slurm_cluster.submit("true", "-pclosed", "-t5")
    diagnosis = explain_job(job, "PartitionDown")
    assert "Partition `closed` has `State=DOWN`" in diagnosis["summary"]
    run_suggested_command(slurm_cluster, diagnosis)
    slurm_cluster.wait_for_state("COMPLETED", job)


def test_licenses_in_use_are_counted(slurm_cluster, explain_job):
    start_job(slurm_cluster, "-Lsolver:2", user="bob")
    assert "2 of 2 `solver` licences" in explain_job(slurm_cluster.submit("true", "-Lsolver"), "Licenses")["summary"]


def test_position_counts_only_eligible_jobs(slurm_cluster, explain_job):
    start_job(slurm_cluster, "-psingle", "-c8", user="bob")
    slurm_cluster.submit("true", "-psingle", "-c8", "--array=1-3", user="bob")
    slurm_cluster.submit("true", "-psingle", "-c8", "--hold", user="bob")
    diagnosis = explain_job(slurm_cluster.submit("true", "-psingle", "-c8"), "Priority")
    assert "3 pending jobs are ahead of it in partition `single`" in diagnosis["summary"]


def test_watcher_reports_hidden_limits_and_root_causes(slurm_cluster, explain_job, binary):
    rules = [{"on": "pending", "cause": "never-starts"}, {"on": "failed"}]
    with (
        EventRecorder(slurm_cluster, binary, source={"users": "all"}, rules=rules) as recorder,
        set_limit(slurm_cluster, "qos normal", "MaxTRESPerUser=cpu=4"),
    ):
        recorder.installation.start_watcher()
        recorder.wait_until_idle()
        too_large = slurm_cluster.submit("true", "-c5")
        assert "allows 4 CPUs per user" in recorder.wait_for_event(too_large, "pending")["diagnosis"]["summary"]

        root = slurm_cluster.submit_blocked("bowtei2 -x index")
        child = slurm_cluster.submit("true", f"-dafterok:{root}")
        grandchild = slurm_cluster.submit("true", f"-dafterok:{child}")
        foreign_child = slurm_cluster.submit("true", f"-dafterok:{root}", user="bob")
        slurm_cluster.release_jobs(root)
        assert f"scancel -t PD {child} {grandchild}`" in json.dumps(recorder.wait_for_event(root, "failed"))
        assert "bowtei2" in json.dumps(recorder.wait_for_event(grandchild, "pending")["diagnosis"])
        assert "bowtei2" not in json.dumps(recorder.wait_for_event(foreign_child, "pending")["diagnosis"])
        assert "bowtei2" in json.dumps(explain_job(grandchild, "Dependency"))


def test_scheduler_state_is_cached_between_polls(slurm_cluster, binary):
    with EventRecorder(slurm_cluster, binary, source={"users": "all"}) as recorder:
        recorder.installation.start_watcher()
        recorder.wait_until_idle()
        for job in [slurm_cluster.submit("true", "-pshort", "-t180") for _ in range(3)]:
            recorder.wait_for_event(job, "pending")
        before = slurm_cluster.count_requests()
        recorder.wait_until_idle()
        assert set(slurm_cluster.count_requests() - before) == {"REQUEST_JOB_INFO", "REQUEST_PARTITION_INFO"}


@contextmanager
def set_private_data(slurm_cluster, categories):
    def restart_with(conf):
        with slurm_cluster.stop_daemon("slurmctld"):
            slurm_cluster.conf.write_text(conf)

    original = slurm_cluster.conf.read_text()
    restart_with(f"{original}\nPrivateData={categories}\n")
    try:
        yield
    finally:
        restart_with(original)


@pytest.mark.parametrize("is_private", [False, True])
def test_root_states_only_what_the_owner_may_see(slurm_cluster, binary, is_private):
    installation = slurm_cluster.create_installation(binary, "root")

    def explain_as_root(job, reason):
        wait_for_reason(slurm_cluster, job, reason)
        return installation.run("why", job).stdout

    with set_private_data(slurm_cluster, "jobs,usage,nodes,reservations") if is_private else nullcontext():
        start_job(slurm_cluster, "-psingle", "-c8", user="bob")
        slurm_cluster.submit("true", "-psingle", "-c8", user="bob")
        texts = {"1 pending job": explain_as_root(slurm_cluster.submit("true", "-psingle", "-c8"), "Priority")}
        with drain_node(slurm_cluster, "n2", "DIMM B2 | ticket 8841"):
            job = slurm_cluster.submit("true", "-psecond")
            texts["DIMM B2 | ticket 8841"] = explain_as_root(job, "ReqNodeNotAvail|DOWN")
            slurm_cluster.run("scancel", job)
        with schedule_maintenance(slurm_cluster, "firmware"):
            job = slurm_cluster.submit("true", "-psecond", "-t20:00:00")
            texts["firmware"] = explain_as_root(job, "ReqNodeNotAvail")
        with set_limit(slurm_cluster, "account lab", "GrpTRES=cpu=9"):
            texts["8 of 9 CPUs"] = explain_as_root(slurm_cluster.submit("true", "-psecond", "-c2"), "AssocGrp")
    installation.close()
    assert {fact: fact in text for fact, text in texts.items()} == dict.fromkeys(texts, not is_private), texts
