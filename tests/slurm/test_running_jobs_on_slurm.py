"""A job that crashed but still runs, from its crash until Slurm has forgotten it."""

from contextlib import closing
from datetime import UTC, datetime

import pytest

from support.host import Clock
from support.installation import wait_until
from support.slurm_cluster import SLURM_TIMEOUT_S, list_version_params, run_cluster

pytestmark = pytest.mark.slurm

CRASH_COMMAND = """python3 -c 'raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")'"""


@pytest.fixture(params=list_version_params("running"))
def slurm_cluster(request):
    with run_cluster(request.param, conf=["MinJobAge=2"]) as slurm_cluster:
        yield slurm_cluster


def test_crash_is_explained_reported_and_remembered(slurm_cluster, binary, sink):
    def list_events(kind):
        return {event["job"]["id"]: event for event in sink.events if event["event"] == kind}

    def wait_for(predicate):
        wait_until(predicate, lambda: sink.events, SLURM_TIMEOUT_S, 0.3)

    with closing(slurm_cluster.create_installation(binary, "watcher", "alice")) as installation:
        rules = [{"on": "running", "cause": "*", "notify": "sink"}, {"on": ["started", "cancelled"], "notify": "sink"}]
        installation.configure(
            source=[{"type": "slurm", "interval": "1s"}], notifier={"sink": sink.settings}, rule=rules
        )
        clock = Clock(installation, datetime.now(UTC).isoformat())
        installation.start_watcher()
        crashed = slurm_cluster.submit(f"{CRASH_COMMAND}; sleep 600", "--job-name=crashed")
        healthy = slurm_cluster.submit(f"{CRASH_COMMAND}; echo second stage; sleep 600", "--job-name=healthy")
        wait_for(lambda: len(list_events("started")) == 2)
        wait_for(lambda: f"scancel {crashed}" in installation.run("why", "crashed").stdout)
        wait_for(lambda: "second stage" in installation.run("why", "healthy").stdout)
        assert "scancel" not in installation.run("why", "healthy").stdout
        other = slurm_cluster.create_installation(binary, "other", "bob").configure()
        text = other.run("why", "--user", "alice", "crashed").stdout
        assert f"Job {crashed}" in text and "CUDA" not in text

        clock.advance(600)
        wait_for(lambda: list_events("running"))
        slurm_cluster.run("scancel", crashed, healthy)
        wait_for(lambda: len(list_events("cancelled")) == 2)
        causes = {job: event["diagnosis"]["cause"] for job, event in list_events("running").items()}
        assert causes == {crashed: "gpu-out-of-memory"}
        slurm_cluster.wait_for_state(None, crashed)
        (slurm_cluster.work / f"slurm-{crashed}.out").unlink()
        assert "CUDA out of memory" in installation.run("why", "crashed").stdout
