"""Every job type on a real Slurm with accounting, through Slurm's commands, slurmrestd and `why`."""

import re
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support.slurm_cluster import (
    EVENTS,
    SLURM_TIMEOUT_S,
    EventRecorder,
    format_job_id,
    list_version_params,
    run_cluster,
)

pytestmark = pytest.mark.slurm

CONF = [
    "ScronParameters=enable",
    "PreemptType=preempt/partition_prio",
    "PreemptMode=REQUEUE",
    "PartitionName=low Nodes=n3 PriorityTier=1",
    "PartitionName=high Nodes=n3 PriorityTier=9",
    "PartitionName=failing Nodes=n4",
]
INTERFERING_ENV = {
    "SLURM_TIME_FORMAT": "relative",
    "SLURM_BITSTR_LEN": "2",
    "SQUEUE_FORMAT": "%j",
    "SQUEUE_STATES": "SUSPENDED",
    "SQUEUE_PARTITION": "failing",
    "SQUEUE_USERS": "bob",
    "SQUEUE_ARRAY": "1",
    "SACCT_FORMAT": "JobName",
    "SCONTROL_JSON": "1",
    "TZ": "Pacific/Kiritimati",
    "LC_ALL": "de_DE.UTF-8",
}
ALLOCATE_MEMORY_COMMAND = "python3 -c 'import time; held = b\"x\" * (80 << 20); time.sleep({})'"


@pytest.fixture(scope="module", params=list_version_params("jobs"))
def site(request, binary):
    """The slow jobs are submitted first, so that they run while the other tests do."""
    with ExitStack() as stack:
        slurm_cluster = stack.enter_context(
            run_cluster(request.param, "--accounting", "--rest", "--nodes", "4", conf=CONF)
        )
        slurm_cluster.run("scontrol", "update", "PartitionName=main", "Nodes=n[1-2]")
        rules = [{"on": EVENTS}, {"time_used": "> 50%"}, {"memory_used": "> 80%"}]
        commands = stack.enter_context(EventRecorder(slurm_cluster, binary, source={"users": "all"}, rules=rules))
        rest = {"type": "slurmrestd", "url": f"unix:{slurm_cluster.rest}", "interval": "2s"}
        rest = stack.enter_context(EventRecorder(slurm_cluster, binary, "alice", rest))
        commands.installation.start_watcher(env=INTERFERING_ENV)
        rest.installation.start_watcher()
        site = SimpleNamespace(
            slurm_cluster=slurm_cluster,
            commands=commands,
            rest=rest,
            timeout_job=slurm_cluster.submit("sleep 600", "--time=1"),
        )
        # Debian 12 ships no scrontab.
        if slurm_cluster.version != "22.05":
            site.cron = stack.enter_context(EventRecorder(slurm_cluster, binary, "alice"))
            site.cron.run_once()
            site.infrequent = stack.enter_context(EventRecorder(slurm_cluster, binary, "alice"))
            site.infrequent.run_once()
            table = [
                "#SCRON -J nightly --mem=100",
                "* * * * * sleep 3; exit 3",
                "#SCRON -J tidy --mem=100",
                f"* * * * * PATH={slurm_cluster.env['PATH']} {binary} watch"
                f" --once --config {site.cron.installation.config}",
                "#SCRON --mem=100",
                f"* * * * * {binary} --version",
            ]
            lines = [f"{line} -D {slurm_cluster.work}" if line.startswith("#") else line for line in table]
            slurm_cluster.run("scrontab", "-", user="alice", input="\n".join(lines) + "\n")
        yield site


@pytest.fixture
def slurm_cluster(site):
    return site.slurm_cluster


@pytest.fixture
def wait_for_event(site):
    """Waits for an event from both sources, asserts that they agree, and returns the `slurm` source's."""

    def wait_for_agreed_event(job, kind, count=1):
        events = [recorder.wait_for_event(job, kind, count) for recorder in (site.commands, site.rest)]
        keys = ["id", "name", "user", "account", "partition", "state", "exit_code", "signal", "time_limit_s"]
        compared_values = [
            [event["id"], *(event["job"][key] for key in keys), (event["diagnosis"] or {}).get("cause")]
            for event in events
        ]
        assert compared_values[0] == compared_values[1]
        return events[0]

    return wait_for_agreed_event


@pytest.fixture
def cli(site, binary):
    installation = site.slurm_cluster.create_installation(binary, "why", "alice")
    installation.env |= INTERFERING_ENV
    return installation


def list_agreed_event_kinds(site, job):
    site.commands.wait_until_idle()
    assert site.commands.list_event_kinds(job) == site.rest.list_event_kinds(job)
    return site.commands.list_event_kinds(job)


def test_unconfigured_watcher_prints_only_own_jobs(slurm_cluster, binary, wait_for_event):
    installation = slurm_cluster.create_installation(binary, "bare", "alice")
    old_job = slurm_cluster.submit("exit 1")
    wait_for_event(old_job, "failed")
    watcher = installation.start_watcher()
    other_user_job, own_job = (
        slurm_cluster.submit("exit 1", user="bob"),
        slurm_cluster.submit("nosuchtool --fast", "-J", "align"),
    )
    slurm_cluster.wait_for_state("FAILED", other_user_job, own_job)
    watcher.stop()
    output = installation.run("watch", "--once").stdout
    installation.close()

    output = watcher.output + output
    assert "watching slurm (alice)" in watcher.log
    assert output.count(f"Job {own_job} `align` failed: `nosuchtool` was not found") == 1
    assert f"From `{slurm_cluster.work}/slurm-{own_job}.out`" in output
    assert f"Job {old_job} " not in output and f"Job {other_user_job} " not in output


def test_log_with_filename_pattern_is_diagnosed(slurm_cluster, wait_for_event):
    job = slurm_cluster.submit("python3 -c 'import nosuchpackage'", "-o", "my log.%x.%j.%N.txt", "-J", "fit")
    event = wait_for_event(job, "failed")
    assert (event["job"]["reason"], event["job"]["exit_code"]) == ("NonZeroExitCode", 1)
    assert event["diagnosis"]["cause"] == "missing-package"
    assert event["diagnosis"]["evidence"]["path"] == str(next(slurm_cluster.work.glob(f"my log.fit.{job}.*.txt")))


def test_job_text_cannot_forge_a_key_or_job(site, slurm_cluster, wait_for_event):
    victim = slurm_cluster.submit_blocked("true")
    wait_for_event(victim, "started")
    real = slurm_cluster.run("scontrol", "show", "job", victim)
    forged = "x\n\n" + real.replace("RUNNING", "FAILED").replace("ExitCode=0:0", "ExitCode=9:0")[:900]
    names = ["x JobState=FAILED", f"a|b\n{victim}|FAILED|1:0", 'q" , "job_state": "FAILED', "1,2-R-ligand-Cu2+ é"]
    jobs = [slurm_cluster.submit("true", "-J", name, "--comment", forged) for name in names]
    for job, name in zip(jobs, names, strict=True):
        assert wait_for_event(job, "completed")["job"]["name"] == name
    slurm_cluster.release_jobs(victim)
    wait_for_event(victim, "completed")
    assert list_agreed_event_kinds(site, victim) == ["started", "completed"]


def test_cancellation_names_the_requester(slurm_cluster, wait_for_event):
    own_job, admin_cancelled_job, held_job = (
        slurm_cluster.submit_blocked("true"),
        slurm_cluster.submit_blocked("true"),
        slurm_cluster.submit("true", "--hold"),
    )
    wait_for_event(own_job, "started")
    wait_for_event(admin_cancelled_job, "started")
    assert wait_for_event(held_job, "pending")["diagnosis"]["cause"] == "held"
    slurm_cluster.run("scancel", own_job, held_job, user="alice")
    slurm_cluster.run("scancel", admin_cancelled_job)
    assert "Its owner, `alice`, asked" in wait_for_event(own_job, "cancelled")["text"]
    assert "`root` asked" in wait_for_event(admin_cancelled_job, "cancelled")["text"]
    assert wait_for_event(admin_cancelled_job, "cancelled")["job"]["signal"] == 15
    assert "It never ran. Its owner" in wait_for_event(held_job, "cancelled")["text"]


def test_array_tasks_are_reported_once_by_task_id(site, slurm_cluster, wait_for_event, cli):
    array = slurm_cluster.submit("exit $((SLURM_ARRAY_TASK_ID == 3))", "--array=1-5%2")
    for task in range(1, 6):
        wait_for_event(f"{array}_{task}", "failed" if task == 3 else "completed")
    site.commands.wait_until_idle()
    terminal_events = [
        event for event in site.commands.list_events(array) if event["event"] not in ("pending", "started")
    ]
    assert sorted(format_job_id(event["job"]) for event in terminal_events) == [
        f"{array}_{task}" for task in range(1, 6)
    ]
    assert wait_for_event(f"{array}_3", "failed")["text"].startswith(f"Job {array}_3 ")

    summary = cli.run("why", array).stdout
    assert "has ended: 1 failed, 4 completed" in summary and "--array=3" in summary
    assert [format_job_id(result["job"]) for result in cli.run_json("why", f"{array}_3", f"{array}_5")] == [
        f"{array}_3",
        f"{array}_5",
    ]


def test_cancelled_pending_array_is_one_event(site, slurm_cluster, wait_for_event, cli):
    array = slurm_cluster.submit("true", "--array=1-19:2%2", "--hold")
    wait_for_event(array, "pending")
    assert cli.run_json("why", f"{array}_7")[0]["diagnosis"]["cause"] == "held"
    slurm_cluster.run("scancel", array, user="alice")
    assert wait_for_event(array, "cancelled")["job"]["array_task_id"] == "1-19:2%2"
    assert list_agreed_event_kinds(site, array) == ["cancelled"]


def test_heterogeneous_job_is_one_message(site, slurm_cluster, wait_for_event, cli):
    options = ["--parsable", "--mem=100", "-n1", ":", "--mem=100", "-n1"]
    job = slurm_cluster.run("sbatch", *options, "--wrap", "srun --het-group=1 false", user="alice").strip()
    component = str(int(job) + 1)
    wait_for_event(job, "failed")
    assert re.search(f"Component 1 +job {component}, FAILED", cli.run("why", job).stdout)
    assert list_agreed_event_kinds(site, component) == [] and site.commands.list_event_kinds(job).count("failed") == 1
    assert [result["job"]["id"] for result in cli.run_json("why", job, f"{job}+1")] == [job, job]


def test_srun_and_salloc_have_no_log(slurm_cluster, wait_for_event):
    for command in (["srun"], ["salloc"]):
        job = slurm_cluster.run(
            *command, "--mem=100", "sh", "-c", "echo $SLURM_JOB_ID; exit 4", user="alice", check=False
        )
        event = wait_for_event(job.strip(), "failed")
        assert (event["job"]["exit_code"], event["job"]["stdout"]) == (4, None)
        assert "the terminal that started it" in event["diagnosis"]["hint"]


def test_suspend_resume_and_requeue_are_reported_in_order(site, slurm_cluster, wait_for_event, cli):
    job = slurm_cluster.submit_blocked("exit 2")
    wait_for_event(job, "started")
    assert cli.run("why", job).stdout.startswith(f"Job {job} `wrap` is still running")
    for subcommand, event in [("suspend", "suspended"), ("resume", "resumed"), ("requeue", "requeued")]:
        slurm_cluster.run("scontrol", subcommand, job)
        assert wait_for_event(job, event)["diagnosis"] is None
    slurm_cluster.wait_for_state("PENDING", job)
    slurm_cluster.remove_requeue_delay(job)
    wait_for_event(job, "started", 2)
    slurm_cluster.release_jobs(job)
    wait_for_event(job, "failed")
    assert list_agreed_event_kinds(site, job) == ["started", "suspended", "resumed", "requeued", "started", "failed"]


def test_preemption_and_node_failure_are_diagnosed(site, slurm_cluster, wait_for_event):
    jobs = {
        (cause, requeues): slurm_cluster.submit_blocked(
            "true", "-p", partition, "-c4", "--requeue" if requeues else "--no-requeue"
        )
        for cause, partition in [("preempted", "low"), ("node-failure", "failing")]
        for requeues in (True, False)
    }
    for job in jobs.values():
        wait_for_event(job, "started")
    slurm_cluster.submit("true", "-p", "high", "-c8")
    slurm_cluster.run("scontrol", "update", "NodeName=n4", "State=DOWN", "Reason=test")
    # A job is COMPLETING until its node is back.
    slurm_cluster.run("scontrol", "update", "NodeName=n4", "State=RESUME", check=False)
    for (cause, requeues), job in jobs.items():
        assert wait_for_event(job, "requeued" if requeues else "failed")["diagnosis"]["cause"] == cause
    for (_, requeues), job in jobs.items():
        assert list_agreed_event_kinds(site, job) == ["started", "requeued" if requeues else "failed"]
    slurm_cluster.run("scancel", *jobs.values(), check=False)


def test_unsatisfiable_dependency_names_parent_and_its_state(slurm_cluster, wait_for_event, cli):
    parent = slurm_cluster.submit_blocked("nosuchtool")
    blocked_job = slurm_cluster.submit("true", f"--dependency=afterok:{parent}")
    killed_job = slurm_cluster.submit("true", f"--dependency=afterok:{parent}", "--kill-on-invalid-dep=yes")
    assert wait_for_event(blocked_job, "pending")["diagnosis"]["cause"] == "dependency"
    slurm_cluster.release_jobs(parent)
    assert f"job `{parent}`, which it depends on, did not succeed" in wait_for_event(blocked_job, "pending", 2)["text"]
    assert wait_for_event(killed_job, "cancelled")["diagnosis"]["cause"] == "dependency"
    assert f"Job `{parent}` ended `FAILED`: `nosuchtool` was not found" in cli.run("why", blocked_job).stdout
    assert cli.run_json("why", killed_job)[0]["diagnosis"]["cause"] == "dependency"


def test_memory_warning_counts_all_tasks(site, slurm_cluster, cli):
    job = slurm_cluster.submit(f"srun {ALLOCATE_MEMORY_COMMAND.format(600)}", "-n2", "-N1", "--mem=200")
    warning = site.commands.wait_for_event(job, "running")
    assert warning["diagnosis"]["cause"] == "out-of-memory" and warning["job"]["state"] == "RUNNING"
    assert re.search(r"Memory +1[6-9]\dM of 200M", cli.run("why", job).stdout)
    slurm_cluster.run("scancel", job)
    site.commands.wait_for_event(job, "cancelled")
    assert re.search(r"Memory +1[6-9]\dM of 200M \(\d\d%\)\n", cli.run("why", job).stdout)
    assert site.commands.list_event_kinds(job) == ["started", "running", "cancelled"]


def test_why_without_job_explains_latest_own_failure(slurm_cluster, binary):
    installation = slurm_cluster.create_installation(binary, "why", "bob")
    jobs = []
    for script, user, state in [
        ("exit 1", "bob", "FAILED"),
        ("nosuchtool", "bob", "FAILED"),
        ("true", "bob", "COMPLETED"),
        ("exit 1", "alice", "FAILED"),
    ]:
        jobs.append(slurm_cluster.submit(script, user=user))
        slurm_cluster.wait_for_state(state, jobs[-1])
    (result,) = installation.run_json("why")
    assert (result["job"]["id"], result["diagnosis"]["cause"]) == (jobs[1], "command-not-found")
    result = installation.run("why", "99999", jobs[0], status=1)
    assert "Slurm knows no job 99999" in result.stderr and f"Job {jobs[0]} " in result.stdout


def test_why_skips_log_unreadable_by_caller(slurm_cluster, binary, wait_for_event):
    job = slurm_cluster.submit("chmod 600 slurm-$SLURM_JOB_ID.out; secrettool")
    wait_for_event(job, "failed")
    output = slurm_cluster.create_installation(binary, "why", "bob").run("why", job).stdout
    assert "a command was not found" in output and "secrettool" not in output


def test_time_limit_warning_precedes_timeout(site, wait_for_event):
    assert wait_for_event(site.timeout_job, "failed")["diagnosis"]["cause"] == "time-limit"
    assert site.commands.list_event_kinds(site.timeout_job) == ["started", "running", "failed"]
    warning = site.commands.wait_for_event(site.timeout_job, "running")
    assert warning["diagnosis"]["cause"] == "time-limit" and warning["job"]["run_time_s"] > 30


def get_scrontab_job_ids(slurm_cluster):
    job_ids = dict(line.split() for line in slurm_cluster.run("squeue", "-ho", "%j %i", "-u", "alice").splitlines())
    return job_ids["nightly"], job_ids["tidy"], next(job for name, job in job_ids.items() if name.endswith("jobherald"))


@pytest.mark.parametrize("site", list_version_params("jobs", excluding=["22.05"]), indirect=True)
def test_scrontab_runs_are_reported_except_watcher_jobs(site, slurm_cluster, wait_for_event):
    nightly, own_job, other_job = get_scrontab_job_ids(slurm_cluster)
    runs = [wait_for_event(nightly, "failed", count) for count in (1, 2)]
    assert [run["job"]["exit_code"] for run in runs] == [3, 3] and runs[0]["id"] != runs[1]["id"]
    assert set(site.commands.list_event_kinds(nightly)) <= {"started", "failed"}

    # This watcher is itself a scrontab job.
    assert site.cron.wait_for_event(nightly, "failed")["id"] == runs[0]["id"]
    assert (
        site.cron.list_events(own_job) == site.cron.list_events(other_job) == site.commands.list_events(other_job) == []
    )
    assert site.cron.installation.get_status()["sources"][0]["last_round"] > time.time() - SLURM_TIMEOUT_S

    # This watcher first sees the scrontab jobs among more ended jobs than one poll queries individually.
    slurm_cluster.wait_for_state("COMPLETED", *(slurm_cluster.submit("true") for _ in range(25)))
    site.infrequent.run_once()
    assert "failed" in site.infrequent.list_event_kinds(nightly) and "requeued" not in site.infrequent.list_event_kinds(
        nightly
    )
    assert site.infrequent.list_events(other_job) == []


def test_range_longer_than_64_bytes_keeps_every_index(site, slurm_cluster):
    indices = [index * index for index in range(1, 31)]
    array = slurm_cluster.submit("true", "--hold", f"--array={','.join(map(str, indices))}")
    for recorder in (site.commands, site.rest):
        recorder.wait_until_idle()
    slurm_cluster.run("scancel", array)
    for recorder in (site.commands, site.rest):
        tasks = recorder.wait_for_event(array, "cancelled")["job"]["array_task_id"]
        assert tasks == ",".join(map(str, indices))


def test_pending_tasks_cancelled_out_of_a_range_are_reported(site, slurm_cluster):
    array = slurm_cluster.submit_blocked("true", "--array=1-10%3")
    for recorder in (site.commands, site.rest):
        recorder.wait_for_event(array, "started")
        recorder.wait_until_idle()
    slurm_cluster.run("scancel", f"{array}_[4-9]")
    slurm_cluster.release_jobs(array)
    for recorder in (site.commands, site.rest):
        assert recorder.wait_for_event(array, "cancelled")["job"]["array_task_id"] == "4-9"
        recorder.wait_for_event(array, "completed", 4)


def test_no_event_is_repeated_or_lost_and_no_poll_fails(site, slurm_cluster, wait_for_event):
    wait_for_event(slurm_cluster.submit("exit 1"), "failed")
    for recorder in (site.commands, site.rest):
        recorder.wait_until_idle()
        ids = [event["id"] for event in recorder.list_events()]
        assert len(ids) == len(set(ids)) and "lost" not in recorder.list_event_kinds(None)
        assert "WARN" not in recorder.installation.watchers[0].log
