"""`rerun` and `action = "rerun"` on a real Slurm. Each scenario is a thread, so that all share one cluster's time."""

import os
import pwd
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import tomli_w

from support.installation import wait_until
from support.slurm_cluster import SLURM_TIMEOUT_S, EventRecorder, chown_to_user, list_version_params, run_cluster
from support.slurm_scenarios import (
    FAIL_ONCE_COMMAND,
    MEMORY_ERROR_COMMAND,
    kill_processes,
    pause_scontrol,
    run_scenarios,
)

pytestmark = pytest.mark.slurm

CONF = [
    "AccountingStoreFlags=job_script",
    "MinJobAge=45",
    "PartitionName=short Nodes=ALL MaxTime=10 MaxMemPerNode=1000",
]
#: It needs more than the 100M that `submit` requests, and less than twice that.
OOM_COMMAND = """echo run $SLURM_RESTART_COUNT
python3 -c 'import os, time; data = b"x"*(140 << 20); time.sleep(6 if "SLURM_RESTART_COUNT" in os.environ else 200)'"""
SCENARIOS = {}


def register_scenario(function):
    SCENARIOS[function.__name__] = function
    return function


class Scenario:
    """The jobs of one scenario have its name, and its rules match only those."""

    def __init__(self, slurm_cluster, binary, name):
        self.cluster, self.binary, self.name = slurm_cluster, binary, name
        self.installation = slurm_cluster.create_installation(binary, "rerun", "alice").configure(source=None)
        self.work = slurm_cluster.work

    def submit(self, command, *options, user="alice"):
        return self.cluster.submit(command, "-J", self.name, *options, user=user)

    def submit_failure(self, command, *options, user="alice"):
        job = self.submit(command, *options, user=user)
        self.cluster.wait_for_state("FAILED", job)
        return job

    def submit_script(self, text, *options, arguments=()):
        script = self.work / f"{self.name}.sh"
        script.write_text(f"#!/bin/bash\n{text}\n")
        return self.cluster.run("sbatch", "--parsable", "--mem=100", *options, script, *arguments, user="alice").strip()

    def query_field(self, job, field):
        return self.cluster.run("squeue", "-h", "-t", "all", "-O", f"{field}:200", "-j", job).strip()

    def rerun(self, *arguments, **options):
        result = self.installation.run("rerun", *arguments, **options)
        return result.stdout + result.stderr

    def build_rule(self, **keys):
        return {"job_name": self.name, "on": "failed", "action": "rerun"} | keys

    def create_recorder(self, rule=None, **options):
        """A watcher that alice runs, whose home is the scenario's."""
        recorder = EventRecorder(self.cluster, self.binary, "alice", rules=[rule or self.build_rule()], **options)
        recorder.installation.env["HOME"] = self.installation.env["HOME"]
        return recorder

    def start_rerun(self, *arguments):
        command, options = self.installation.build_command(["rerun", *arguments], None, None)
        return subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)

    def assert_one_rerun(self, job):
        self.cluster.wait_for_state("COMPLETED", job)
        assert (self.query_field(job, "RestartCnt"), self.query_field(job, "MinMemory")) == ("1", "200M")


def get_action_advice(event):
    return next(advice["text"] for advice in event["advice"] if advice["kind"] in ("rerun", "no-rerun"))


@contextmanager
def create_site_recorder(scenario, **settings):
    """Root's watcher, with a subscription of alice's that reruns the scenario's jobs."""
    directory = scenario.installation.directory
    subscription = directory / "alice.toml"
    subscription.write_text(tomli_w.dumps({"rule": [scenario.build_rule(cause="out-of-memory", notify="owner")]}))
    subscription.chmod(0o600)
    chown_to_user(subscription, "alice")
    rules = [{"on": ["failed", "requeued", "completed"], "job_name": scenario.name}]
    subscriptions = {"path": str(directory / "{user}.toml")} | settings
    with EventRecorder(
        scenario.cluster, scenario.binary, source={"users": "all"}, rules=rules, subscriptions=subscriptions
    ) as recorder:
        yield recorder


@register_scenario
def site_watcher_reruns_oom_job_as_its_owner(scenario):
    with create_site_recorder(scenario) as recorder:
        with pause_scontrol(recorder.installation, "requeuehold") as wait_for_pause:
            recorder.installation.start_watcher(env={"SITE_SECRET": "1"})
            job = scenario.submit(OOM_COMMAND)
            dependent = scenario.submit("true", f"--dependency=afterok:{job}")
            process = Path(f"/proc/{wait_for_pause()[0]}")
            assert process.stat().st_uid == pwd.getpwnam("alice").pw_uid
            assert b"SITE_SECRET" not in (process / "environ").read_bytes()
            assert recorder.list_event_kinds(job) == []
        recorder.wait_for_event(job, "completed")
        assert recorder.list_event_kinds(job) == ["failed", "requeued", "completed"]
        text = recorder.wait_for_event(job, "failed")["text"]
        assert re.search(r"rerun by your rule, with `--mem=2[05]0M`", text) and f"`scancel {job}`" in text, text
        assert "It blocks" not in text
        assert "rerun by your rule" in recorder.installation.run("history", job).stdout
        scenario.cluster.wait_for_state("COMPLETED", dependent)
        assert "memory limit" in (scenario.work / f"slurm-{job}.out.run1").read_text()
        assert (scenario.work / f"slurm-{job}.out").read_text() == "run 1\n"


@register_scenario
def site_can_forbid_reruns(scenario):
    with create_site_recorder(scenario, allow_actions=False) as recorder:
        recorder.installation.start_watcher()
        job = scenario.submit(MEMORY_ERROR_COMMAND)
        assert "the site forbids" in recorder.wait_for_event(job, "failed")["text"]
        assert scenario.query_field(job, "RestartCnt") == "0"


@register_scenario
def array_reruns_failed_tasks_with_arguments_and_environment(scenario):
    script = """printf '<%s>' "$@" "$GREETING" $SLURM_RESTART_COUNT; echo
[ -n "$SLURM_RESTART_COUNT" ] && exit
case $SLURM_ARRAY_TASK_ID in 2) exit 1;; 4) python3 -c 'import missing_module'; exit 0;; esac"""
    job = scenario.submit_script(script, "--array=1-4", "--export=ALL,GREETING=a b", arguments=["c d", "$(e)"])
    dependent = scenario.submit("true", f"--dependency=afterok:{job}")
    wait_until(lambda: scenario.cluster.get_states(job) == {"COMPLETED", "FAILED"}, "the array", SLURM_TIMEOUT_S, 0.5)
    assert f"{job}_[2,4]" in scenario.rerun(job, "--dry-run")
    assert "not confirmed" in scenario.rerun(job, input="n\n", status=1)
    assert f"dependency of job `{dependent}` was repaired" in scenario.rerun(job, input="y\n")
    scenario.cluster.wait_for_state("COMPLETED", dependent)
    outputs = [(scenario.work / f"slurm-{job}_{task}.out").read_text() for task in range(1, 5)]
    assert outputs == ["<c d><$(e)><a b>\n", "<c d><$(e)><a b><1>\n"] * 2


@register_scenario
def purged_job_is_submitted_again(scenario):
    script = 'echo "$@" $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE; [ $SLURM_MEM_PER_NODE = 300 ]'
    job = scenario.submit_script(script, "-J", "my job", "-c2", arguments=["$(id)"])
    dependent = scenario.submit("true", f"--dependency=afterok:{job}")
    (scenario.work / f"{scenario.name}.sh").unlink()
    scenario.cluster.wait_for_state(None, job)
    assert "not confirmed" in scenario.rerun(job, status=1)
    output = scenario.rerun(job, "--mem=300M", "--yes")
    assert "sbatch --parsable '--job-name=my job'" in output and "current environment" in output
    new_job = re.search(r"again as job (\d+)", output)[1]
    scenario.cluster.wait_for_state("COMPLETED", dependent)
    assert (scenario.work / f"slurm-{new_job}.out").read_text() == "$(id) 2 300\n"
    assert f"already submitted again as job {new_job}" in scenario.rerun(job, "--yes", status=1)


@register_scenario
def no_requeue_job_is_submitted_only_on_request(scenario):
    with scenario.create_recorder() as recorder:
        recorder.installation.start_watcher()
        job = scenario.submit("[ $SLURM_MEM_PER_NODE = 200 ]", "--no-requeue")
        assert "an exact rerun is impossible" in recorder.wait_for_event(job, "failed")["text"]
    output = scenario.rerun(job, "--mem=200", "--yes")
    scenario.cluster.wait_for_state("COMPLETED", re.search(r"again as job (\d+)", output)[1])


@register_scenario
def refusals_change_nothing(scenario):
    job = scenario.submit("false", "-p", "short", "-t", "5")
    other_job = scenario.submit_failure("false", user="bob")
    scenario.cluster.wait_for_state("FAILED", job)
    assert "belongs to `bob`" in scenario.rerun(other_job, "--yes", status=1)
    assert "belongs to `alice`" in scenario.rerun(job, "--yes", status=1, user="root")
    assert "exceeds the limit of 00:10:00" in scenario.rerun(job, "--time=11", "--yes", status=1)
    assert "exceeds the limit of 1000M" in scenario.rerun(job, "--mem=2G", "--yes", status=1)
    assert "too few nodes" in scenario.rerun(job, "--exclude=n[1-2]", "--yes", status=1)
    assert [scenario.query_field(each, "RestartCnt") for each in (job, other_job)] == ["0", "0"]


@register_scenario
def forged_capture_triggers_nothing(scenario):
    jobs = [scenario.submit("true"), scenario.submit_failure("false")]
    scenario.cluster.wait_for_state("COMPLETED", jobs[0])
    with scenario.create_recorder(scenario.build_rule(cause="out-of-memory")) as recorder:
        installation = recorder.installation
        installation.configure(
            source=[{"type": "capture", "path": str(installation.capture), "verify": False}],
            notifier={"hook": recorder.hook.settings},
            rule=[scenario.build_rule(cause="out-of-memory", notify="hook")],
        )
        records = [scenario.cluster.run("env", "TZ=UTC", "scontrol", "show", "job", job) for job in jobs]
        installation.append(records[0].replace("JobState=COMPLETED", "JobState=OUT_OF_MEMORY"))
        installation.append(records[1].replace("ExitCode=1:0", "ExitCode=0:125"))
        installation.run("watch", "--once", "--from-start")
        for job in jobs:
            assert "Slurm does not confirm" in get_action_advice(recorder.wait_for_event(job, "failed"))
            assert scenario.query_field(job, "RestartCnt") == "0"


@register_scenario
def dry_run_never_acts(scenario):
    with scenario.create_recorder() as recorder:
        watcher = recorder.installation.start_watcher("--dry-run")
        job = scenario.submit(MEMORY_ERROR_COMMAND)
        wait_until(lambda: "this is a dry run" in watcher.output, lambda: watcher.output, SLURM_TIMEOUT_S)
        assert scenario.query_field(job, "RestartCnt") == "0"


@register_scenario
def two_watchers_rerun_once_and_then_stop(scenario):
    rule = scenario.build_rule(max_reruns=1)
    with scenario.create_recorder(rule) as first, scenario.create_recorder(rule) as second:
        first.installation.start_watcher()
        second.installation.start_watcher()
        job = scenario.submit(MEMORY_ERROR_COMMAND)
        for recorder in (first, second):
            has_stopped = lambda: any("max_reruns" in event["text"] for event in recorder.list_events(job))  # noqa: B023, E731
            wait_until(has_stopped, lambda: str(recorder.list_events(job)), SLURM_TIMEOUT_S, 0.3)  # noqa: B023
        assert (scenario.query_field(job, "RestartCnt"), scenario.query_field(job, "MinMemory")) == ("1", "200M")


@register_scenario
def killed_command_still_releases_its_job(scenario):
    job = scenario.submit_failure(FAIL_ONCE_COMMAND)
    with pause_scontrol(scenario.installation, "update") as wait_for_pause:
        command = scenario.start_rerun(job, "--mem=200", "--yes")
        wait_for_pause()
        command.kill()
        command.wait()
    scenario.assert_one_rerun(job)


def kill_command_and_child(scenario, step):
    job = scenario.submit_failure(FAIL_ONCE_COMMAND)
    with pause_scontrol(scenario.installation, step) as wait_for_pause:
        command = scenario.start_rerun(job, "--mem=200", "--yes")
        kill_processes([command.pid, *reversed(wait_for_pause())])
        command.wait()
    return job


@register_scenario
def watcher_releases_job_of_killed_command(scenario):
    job = kill_command_and_child(scenario, "update")
    unrelated_job = scenario.submit_failure("false")
    scenario.cluster.run("scontrol", "requeuehold", unrelated_job, user="alice")
    with scenario.create_recorder({"on": "lost"}) as recorder:
        recorder.installation.start_watcher()
        scenario.assert_one_rerun(job)
    assert scenario.query_field(unrelated_job, "Reason") == "job requeued in held state"


def check_command_recovery(scenario, step):
    job = kill_command_and_child(scenario, step)
    scenario.rerun(job, "--mem=200", "--yes")
    scenario.assert_one_rerun(job)


def check_watcher_recovery(scenario, step):
    with scenario.create_recorder() as recorder:
        with pause_scontrol(recorder.installation, step) as wait_for_pause:
            watcher = recorder.installation.start_watcher()
            job = scenario.submit(f"{FAIL_ONCE_COMMAND} || {MEMORY_ERROR_COMMAND}")
            kill_processes([watcher.process.pid, *reversed(wait_for_pause())])
            watcher.process.wait()
        recorder.installation.start_watcher()
        assert "rerun by your rule" in get_action_advice(recorder.wait_for_event(job, "failed"))
        scenario.assert_one_rerun(job)


for step in ("requeuehold", "update", "release"):
    SCENARIOS[f"command_killed_at_{step}"] = lambda scenario, step=step: check_command_recovery(scenario, step)
    SCENARIOS[f"watcher_killed_at_{step}"] = lambda scenario, step=step: check_watcher_recovery(scenario, step)


@pytest.fixture(scope="module", params=list_version_params("rerun"))
def slurm_cluster(request):
    with run_cluster(request.param, "--accounting", conf=CONF) as slurm_cluster:
        yield slurm_cluster


@pytest.fixture(scope="module")
def results(request, slurm_cluster, binary):
    """The futures of the selected scenarios."""
    yield from run_scenarios(request, SCENARIOS, lambda name: Scenario(slurm_cluster, binary, name))


@pytest.mark.parametrize("name", SCENARIOS)
def test_scenario(results, name):
    results[name].result()


def test_request_count_is_independent_of_the_task_count(slurm_cluster, binary):
    """`JOBHERALD_RERUN_TASKS=1000` is the full measurement."""
    task_count = int(os.environ.get("JOBHERALD_RERUN_TASKS", 30))
    scenario = Scenario(slurm_cluster, binary, "many")
    job = scenario.submit_failure("false", f"--array=1-{task_count}", user="bob")
    chown_to_user(scenario.installation.directory, "bob")
    count_requests = lambda: int(re.search(r"\bbob +\( *\d+\) count:(\d+)", slurm_cluster.run("sdiag"))[1])  # noqa: E731
    count_before = count_requests()
    assert f"Requeued job `{job}_[1-{task_count}]`" in scenario.rerun(job, "--mem=200", "--yes", user="bob")
    request_count = count_requests() - count_before
    print(f"{request_count} requests for {task_count} tasks")
    assert request_count < 30, "the default burst of rl_enable"
