"""Two real clusters that share one slurmdbd: first as separate clusters, then as a federation."""

from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from support.installation import wait_until
from support.slurm_cluster import SLURM_TIMEOUT_S, EventRecorder, list_version_params, run_cluster

pytestmark = pytest.mark.slurm

CONF = ["MinJobAge=2"]


@pytest.fixture(scope="module", params=list_version_params("clusters"))
def clusters(request):
    with ExitStack() as stack:
        east = stack.enter_context(
            run_cluster(request.param, "--accounting", "--nodes", "1", "--name", "east", conf=CONF)
        )
        west = run_cluster(request.param, "--join", east.slurm, "--nodes", "1", "--name", "west", conf=CONF)
        yield SimpleNamespace(east=east, west=stack.enter_context(west))


def get_exit_codes(jobs):
    return {entry["job"]["cluster"]: entry["job"]["exit_code"] for entry in jobs}


def test_clusters_are_selected_by_key_variable_and_option(clusters, binary):
    east, west = clusters.east, clusters.west
    rules = [{"on": "failed"}]
    with (
        EventRecorder(east, binary, "alice", {"clusters": ["east", "west"]}, rules) as by_key,
        EventRecorder(east, binary, "alice", rules=rules) as by_variable,
    ):
        by_key.installation.start_watcher()
        by_variable.installation.start_watcher(env={"SLURM_CLUSTERS": "west"})
        job = east.submit("exit 1")
        assert west.submit("exit 2") == job
        by_key.wait_for_event(job, "failed", 2)
        by_variable.wait_for_event(job, "failed")
        by_variable.wait_until_idle()
        assert get_exit_codes(by_key.list_events(job)) == {"east": 1, "west": 2}
        assert get_exit_codes(by_variable.list_events(job)) == {"west": 2}

        run_json = by_variable.installation.run_json
        assert get_exit_codes(run_json("why", job)) == {None: 1}
        assert get_exit_codes(run_json("why", "-M", "west", job)) == {"west": 2}
        assert get_exit_codes(run_json("why", env={"SLURM_CLUSTERS": "west"})) == {"west": 2}
        assert get_exit_codes(run_json("why", "-M", "all", job)) == {"east": 1, "west": 2}
        assert "north" in by_variable.installation.run("why", "-M", "north", job, status=1).stderr


def test_varying_banner_with_empty_queue_is_not_an_error(clusters, binary, directory):
    for name in ("squeue", "sacct"):
        (directory / name).write_text(f'#!/bin/sh\necho "Welcome, session $$"\nexec {name} "$@"\n')
        (directory / name).chmod(0o755)
    with EventRecorder(clusters.east, binary, "bob", {"bin_dir": str(directory)}) as recorder:
        assert "WARN" not in recorder.run_once().stderr


def test_federated_job_on_sibling_is_followed_from_origin(clusters, binary):
    east, west = clusters.east, clusters.west
    east.run("sacctmgr", "-i", "add", "federation", "both", "clusters=east,west")
    wait_until(
        lambda: "Synced:Yes" in east.run("scontrol", "show", "federation"), "the federation", SLURM_TIMEOUT_S, 0.5
    )
    east.run("scontrol", "update", "NodeName=n1", "State=DRAIN", "Reason=test")
    with (
        EventRecorder(east, binary, "alice") as origin,
        EventRecorder(east, binary, "alice") as periodic,
        EventRecorder(east, binary, "alice", {"clusters": ["east", "west"]}) as all_clusters,
    ):
        origin.installation.start_watcher()
        all_clusters.installation.start_watcher()
        periodic.run_once()
        job = east.submit_blocked("exit 3")
        origin.wait_for_event(job, "started")
        all_clusters.wait_for_event(job, "started")
        periodic.run_once()
        assert east.get_states(job) <= {"REVOKED"} and west.get_states(job) == {"RUNNING"}
        assert origin.installation.run_json("why", job)[0]["job"]["state"] == "RUNNING"
        east.release_jobs(job)
        assert origin.wait_for_event(job, "failed")["job"]["exit_code"] == 3
        east.wait_for_state(None, job)
        west.wait_for_state(None, job)
        periodic.run_once()
        all_clusters.wait_until_idle()
        for recorder in (origin, periodic, all_clusters):
            assert recorder.list_event_kinds(job) == ["started", "failed"]
        assert origin.installation.run_json("why", job)[0]["job"]["exit_code"] == 3
