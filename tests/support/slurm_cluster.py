"""A real Slurm cluster on loopback (tests/slurm/rig), and a watcher that records its events."""

import os
import pwd
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest

from .installation import ROOT, Installation, wait_until
from .services import Webhook

SCRIPT = ROOT / "tests/slurm/rig"
SUITES = {"22.05": [], "24.11": ["--suite", "trixie"]}
# `SLURM_SUITE=sid` tests only that Debian suite's Slurm, after `tests/slurm/rig install --suite sid`.
if suite := os.environ.get("SLURM_SUITE"):
    SUITES = {suite: ["--suite", suite]}
#: Slurm checks time limits every 30 seconds, and scrontab runs once a minute.
SLURM_TIMEOUT_S = 240
EVENTS = ["pending", "started", "suspended", "resumed", "requeued", "completed", "failed", "cancelled", "lost"]


def list_version_params(group, excluding=()):
    """Returns fixture parameters. Each version has one xdist group, so that its cluster starts only once."""
    selected = [version for version in SUITES if version not in excluding]
    return [pytest.param(version, marks=pytest.mark.xdist_group(f"{group}-{version}")) for version in selected]


class TestCluster:
    __test__ = False  # Prevents collection by pytest.

    def __init__(self, directory, version):
        self.directory, self.version, self.slurm = directory, version, directory / "slurm"
        self.conf, self.work, self.rest = self.slurm / "slurm.conf", self.slurm / "work", self.slurm / "run/rest"

    def run_script(self, subcommand, *arguments):
        result = subprocess.run([SCRIPT, subcommand, self.slurm, *arguments], capture_output=True, text=True)
        assert result.returncode == 0, result.stderr

    @contextmanager
    def stop_daemon(self, daemon):
        self.run_script("stop", daemon)
        try:
            yield
        finally:
            self.run_script("start", daemon)

    def run(self, *command, user="root", check=True, input=""):
        command = [SCRIPT, "as", self.slurm, user, *map(str, command)]
        result = subprocess.run(command, input=input, capture_output=True, text=True, timeout=SLURM_TIMEOUT_S)
        assert not check or result.returncode == 0, result.stderr
        return result.stdout

    @property
    def env(self):
        """The environment variables that select this cluster."""
        return {"SLURM_CONF": str(self.conf), "PATH": self.run("printenv", "PATH").strip()}

    def submit(self, script, *options, user="alice"):
        return self.run("sbatch", "--parsable", "--mem=100", *options, "--wrap", script, user=user).strip()

    def submit_blocked(self, script, *options, user="alice"):
        """Submits a job that runs `script` after `release_jobs` is called for it."""
        wait_command = "until [ -e release-${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID} ]; do sleep 0.5; done"
        return self.submit(f"{wait_command}; {script}", *options, user=user)

    def release_jobs(self, *jobs):
        for job in jobs:
            (self.work / f"release-{job}").touch()

    def remove_requeue_delay(self, job):
        """slurmd refuses a launch in the second in which it revoked the credential of the previous run."""
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now+2")

    def get_states(self, job):
        return set(self.run("squeue", "--local", "-ah", "-t", "all", "-o", "%T", "-j", job, check=False).split())

    def wait_for_state(self, state, *jobs):
        """If `state` is None, waits until slurmctld has purged the jobs."""
        expected = {state} if state else set()
        for job in jobs:
            wait_until(
                lambda job=job: self.get_states(job) == expected, f"job {job} to be {state}", SLURM_TIMEOUT_S, 0.3
            )

    def count_requests(self):
        """Counts slurmctld's query RPCs by type, excluding those of `sdiag` itself."""
        counts = re.findall(r"(REQUEST_\w*(?:INFO|LAYOUT|STATE)\w*) +\( *\d+\) count:(\d+)", self.run("sdiag"))
        return Counter({name: int(count) for name, count in counts if name != "REQUEST_STATS_INFO"})

    def create_installation(self, binary, name, user=None):
        installation = Installation(binary, Path(tempfile.mkdtemp(prefix=f"{name}-", dir=self.directory)), user)
        installation.directory.chmod(0o755)
        installation.env |= self.env
        return installation


@contextmanager
def run_cluster(version, *options, conf=(), prepare=lambda slurm_cluster: ()):
    """`prepare` is called before Slurm starts, and returns additional lines of slurm.conf."""
    slurm_cluster = TestCluster(Path(tempfile.mkdtemp(prefix="jh-")), version)
    slurm_cluster.directory.chmod(0o755)
    lines = [word for line in [*conf, *prepare(slurm_cluster)] for word in ("--conf", line)]
    slurm_cluster.run_script("up", *SUITES[version], *options, *lines)
    try:
        yield slurm_cluster
    finally:
        slurm_cluster.run_script("down")
        shutil.rmtree(slurm_cluster.directory)


def chown_to_user(path, user):
    os.chown(path, pwd.getpwnam(user).pw_uid, pwd.getpwnam(user).pw_gid)


def format_job_id(job):
    return f"{job['array_job_id']}_{job['array_task_id']}" if job["array_job_id"] else job["id"]


class EventRecorder:
    """An installation whose rules, by default one for every event, post to a webhook."""

    def __init__(self, slurm_cluster, binary, user=None, source=None, rules=({"on": EVENTS},), **tables):
        self.installation, self.hook = slurm_cluster.create_installation(binary, "listener", user), Webhook()
        sources = source if isinstance(source, list) else [source or {}]
        self.installation.configure(
            source=[{"type": "slurm", "interval": "1s"} | source for source in sources],
            notifier={"hook": self.hook.settings | {"quote_logs": True}},
            rule=[rule | {"notify": "hook"} for rule in rules],
            **tables,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.installation.close()
        self.hook.close()
        assert self.hook.violations == []

    def run_once(self, **options):
        return self.installation.run("watch", "--once", **options)

    def list_events(self, job=None):
        """Returns the events of a job, an array or a task, each with its message's `text`."""
        events = [event | {"text": post.text} for post in list(self.hook.messages) for event in post.raw["events"]]
        get_job_ids = lambda event: (event["job"]["array_job_id"], format_job_id(event["job"])) if event["job"] else ()  # noqa: E731
        return [event for event in events if job is None or job in get_job_ids(event)]

    def list_event_kinds(self, job):
        """Excludes `pending`, which depends on the host's load."""
        return [event["event"] for event in self.list_events(job) if event["event"] != "pending"]

    def wait_for_event(self, job, kind, count=1):
        def find_event():
            events = [event for event in self.list_events(job) if event["event"] == kind]
            return len(events) >= count and events[count - 1]

        read_logs = lambda: "".join(watcher.log for watcher in self.installation.watchers)  # noqa: E731
        return wait_until(
            find_event,
            lambda: f"{kind} of job {job}, after {self.list_event_kinds(job)}\n{read_logs()}",
            SLURM_TIMEOUT_S,
            0.1,
        )

    def wait_until_idle(self):
        """Waits until two more polls have completed and the outbox is empty."""
        for _ in range(2):
            get_poll_times = lambda: [source["last_round"] or 0 for source in self.installation.get_status()["sources"]]  # noqa: E731
            latest = max(get_poll_times())
            wait_until(lambda: min(get_poll_times()) > latest, "a poll", SLURM_TIMEOUT_S, 0.3)  # noqa: B023
        wait_until(lambda: not self.installation.get_status()["waiting"], "delivery", SLURM_TIMEOUT_S, 0.3)
