"""Incidents from many jobs. tests/incidents measures the detectors on simulated sites."""

import json
from datetime import timedelta

import pytest

from support.host import write_user_file
from support.installation import run_watch_once
from support.records import SUBMIT_TIME, build_capture


def build_history(failing_users):
    """Builds 20 days of jobs of 6 users on 5 nodes. The jobs of `failing_users` crash on n3 from the fifth day."""
    captures = []
    for index in range(240):
        user, node = f"user-{index % 6}", f"n{index % 5}"
        has_failed = node == "n3" and user in failing_users and index >= 60
        fields = {"user": user, "node": node, "submitted": SUBMIT_TIME + timedelta(hours=2 * index)}
        outcome = {"state": "FAILED", "exit": "0:11"} if has_failed else {"state": "COMPLETED"}
        captures.append(build_capture(index + 1, **outcome, **fields))
    return captures


def list_incidents(events):
    return [event["diagnosis"] for event in events if event["event"] == "incident"]


def test_node_that_fails_for_days_is_reported_across_restarts(installation, sink):
    installation.configure(notifier={"sink": sink.settings}, rule=[{"on": "incident", "notify": "sink"}])
    captures = build_history({f"user-{index}" for index in range(6)})[:120]
    for start in range(0, len(captures), 10):
        run_watch_once(installation, *captures[start : start + 10])
    [summary] = sink.incidents
    assert "`n3` far more often than on its peers" in summary
    [incident] = list_incidents(installation.run_json("replay", installation.capture))
    assert "`64`, `69`, `74`" in incident["summary"] and "NodeName=n3 State=DRAIN" in incident["hint"]


def test_one_users_failures_do_not_accuse_a_node(installation):
    installation.append(*build_history({"user-1"}))
    submit_times = [SUBMIT_TIME + timedelta(days=20, hours=2 * index) for index in range(40)]
    for index, submitted in enumerate(submit_times):
        installation.append(build_capture(1000 + index, "NODE_FAIL", user="user-1", node="n3", submitted=submitted))
    assert list_incidents(installation.run_json("replay", installation.capture)) == []


@pytest.mark.root
@pytest.mark.parametrize(("libraries", "is_shared"), [(["secret"] * 4, True), (["a", "b", "c", "d"], False)])
def test_error_of_several_users_is_reported_once_without_log_text(installation, users, libraries, is_shared):
    installation.configure()
    for job, (user, library) in enumerate(zip(["alice", "bob", "carol", "alice"], libraries, strict=True), 1):
        log = installation.directory / f"{job}.out"
        error = f"error while loading shared libraries: lib{library}.so.1: cannot open shared object file"
        write_user_file(log, f"./{user}-solver: {error}: No such file or directory\n", user)
        installation.append(build_capture(job, user=user, log=log, node=f"n{job}"))
    events = installation.run_json("replay", installation.capture)
    incidents = list_incidents(events)
    assert [incident["cause"] for incident in incidents] == ["missing-library"] * is_shared
    assert "secret" not in json.dumps(incidents) and "solver" not in json.dumps(incidents)
    last_failure = [event for event in events if event["event"] == "failed"][-1]
    assert ("Others see this too" in json.dumps(last_failure["advice"])) == is_shared
