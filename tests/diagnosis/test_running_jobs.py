"""Jobs that crashed but still run."""

import os
import time
from datetime import timedelta

import pytest

from support.host import CURRENT_USER, Clock, write_user_file
from support.installation import run_watch_once, wait_until
from support.records import SUBMIT_TIME, build_capture, build_record
from support.scripted_slurm import ScriptedSlurm
from support.sink import Sink

#: Must appear only in messages that may quote the log.
PRIVATE_MARKER = "confidential_lib"
TRACEBACK = (
    'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n    import x\n'
    f"ModuleNotFoundError: No module named '{PRIVATE_MARKER}'\n"
)
CRASH_RULE = {"on": "running", "cause": "*", "notify": "sink"}


def write_log(installation, name, text, written_after_s=60, user=CURRENT_USER):
    """Writes a log whose mtime is `written_after_s` seconds after the job's start."""
    path = write_user_file(installation.directory / name, text, user)
    os.utime(path, (time.time(), SUBMIT_TIME.timestamp() + written_after_s))
    return path


def build_running(job, log, run_time, user=CURRENT_USER, **fields):
    return build_capture(job, "RUNNING", user=user, log=log, run_time=run_time, limit=86400, **fields)


def create_clock(installation, run_time):
    return Clock(installation, (SUBMIT_TIME + timedelta(seconds=run_time)).isoformat())


def configure(installation, sink, *rules, **tables):
    return installation.configure(logs={"min_uid": 0}, notifier={"sink": sink.settings}, rule=list(rules), **tables)


def test_crash_is_reported_once_after_the_idle_time(installation, sink):
    configure(installation, sink, CRASH_RULE)
    log = write_log(installation, "1.out", "epoch 1\n" + TRACEBACK)

    def poll(run_time):
        create_clock(installation, run_time)
        run_watch_once(installation, build_running(1, log, run_time))

    poll(340)
    assert sink.events == []
    poll(660)
    event = sink.get_event(1)
    diagnosis = event["diagnosis"]
    assert (event["event"], diagnosis["cause"]) == ("running", "missing-package")
    assert "nothing in the 10 min since that error" in diagnosis["summary"]
    assert PRIVATE_MARKER in diagnosis["evidence"]["text"] and diagnosis["commands"][0] == "scancel 1"
    write_log(installation, "1.out", "Segmentation fault (core dumped)\n", 700)
    poll(2000)
    assert sink.jobs == [1]


def test_only_a_final_error_of_this_run_is_a_crash(installation, sink):
    configure(installation, sink, CRASH_RULE)
    create_clock(installation, 3600)
    kill = "slurmstepd: error: *** JOB 4 ON n1 CANCELLED AT 2026-07-09T11:00:00 DUE TO JOB REQUEUE ***\n"
    texts = {
        1: TRACEBACK,
        2: TRACEBACK + "starting the second stage\n",
        3: "epoch 1\nWARNING: could not write the cache\n",
        4: TRACEBACK + kill,
    }
    captures = [build_running(job, write_log(installation, f"{job}.out", text), 3600) for job, text in texts.items()]
    captures.append(build_running(5, write_log(installation, "5.out", TRACEBACK, -600), 3600))
    # The error ends stderr, and stdout continues after it.
    stdout, stderr = write_log(installation, "6.out", "step 9\n", 900), write_log(installation, "6.err", TRACEBACK)
    captures.append(build_running(6, stdout, 3600).replace(f"StdErr={stdout}", f"StdErr={stderr}"))
    captures.append(build_running(8, write_log(installation, "all.out", TRACEBACK), 3600, array=(7, 1)))
    run_watch_once(installation, *captures)
    assert sink.jobs == [1]


@pytest.mark.parametrize(
    ("text", "has_crashed"),
    [
        ("".join(f"[rank1]: {line}\n" for line in TRACEBACK.splitlines()) + "[rank0]: waiting at step 3\n", True),
        ("".join(f"[rank1]: {line}\n" for line in TRACEBACK.splitlines()) + "[rank1]: step 4\n", False),
        (TRACEBACK + "=====\ntrain.py FAILED\n-----\nRoot Cause (first observed failure):\n[0]:\n  rank : 0\n", True),
    ],
)
def test_output_of_other_ranks_and_launchers_is_no_progress(installation, text, has_crashed):
    capture = build_running(1, write_log(installation, "1.out", text), 3600)
    assert ("scancel 1" in installation.configure().run("why", "--record", "-", input=capture).stdout) == has_crashed


def test_error_that_the_job_runs_past_before_the_rule_fires_is_not_reported(installation, sink):
    configure(installation, sink, CRASH_RULE | {"unless": {"cause": "missing-package", "run_time": "< 2h"}})
    clock = create_clock(installation, 8000)
    installation.start_watcher()
    logs = {job: write_log(installation, f"{job}.out", TRACEBACK) for job in (1, 2)}

    def wait_for_crash(job, run_times):
        """Repeats the captures, since a check may finish after the snapshot that started it."""
        captures = [build_running(other, logs[other], run_time) for other, run_time in run_times.items()]
        wait_until(lambda: installation.append(*captures) or job in sink.jobs, f"the crash of {job}", interval_s=0.3)

    # Both crashes are found, and only job 2 matches the rule yet.
    wait_for_crash(2, {1: 3600, 2: 8000})
    write_log(installation, "1.out", TRACEBACK + "second stage\n", 7000)
    logs[3] = write_log(installation, "3.out", TRACEBACK)
    wait_for_crash(3, {1: 8000, 3: 8000})
    assert sink.jobs == [2, 3]
    write_log(installation, "1.out", TRACEBACK, 8100)
    clock.advance(1000)
    wait_for_crash(1, {1: 9000})


def test_other_rules_do_not_report_crashes(installation, sink):
    rules = [{"cause": "*"}, {"on": "running", "cause": "out-of-memory"}, {"on": "running", "cause": "*", "job": "2"}]
    configure(installation, sink, *(rule | {"notify": "sink"} for rule in rules))
    create_clock(installation, 3600)
    logs = {job: write_log(installation, f"{job}.out", TRACEBACK) for job in (1, 2)}
    run_watch_once(installation, *(build_running(job, log, 3600) for job, log in logs.items()))
    assert sink.jobs == [2]


def test_watcher_reads_an_idle_log_again_only_after_a_change(installation, sink):
    slurm = ScriptedSlurm(installation.directory)
    configure(installation, sink, CRASH_RULE, source=[slurm.source])
    clock = create_clock(installation, 3600)
    record = lambda job: build_record(job, "RUNNING", user=CURRENT_USER, log=installation.directory / f"{job}.out")  # noqa: E731

    def add_crashed_job(job):
        """Its event shows that the checks that were due have finished."""
        write_log(installation, f"{job}.out", TRACEBACK)
        slurm.set_records(record(1), record(job))
        wait_until(lambda: job in sink.jobs, f"the crash of job {job}")

    write_log(installation, "1.out", "epoch 1\n")
    installation.start_watcher()
    add_crashed_job(2)
    # With the same mtime, the new text is not read.
    write_log(installation, "1.out", TRACEBACK)
    clock.advance(600)
    add_crashed_job(3)
    assert sink.jobs == [2, 3]
    write_log(installation, "1.out", TRACEBACK, 120)
    clock.advance(600)
    wait_until(lambda: 1 in sink.jobs, "the crash of job 1")


@pytest.mark.root
def test_site_channel_gets_the_public_wording(installation, start_mock, users):
    sink = start_mock(Sink)
    configure(installation, sink, CRASH_RULE)
    create_clock(installation, 3600)
    logs = {user: write_log(installation, f"{user}.out", TRACEBACK, user=user) for user in ("alice", "bob")}
    # Job 2 names a file of another user.
    run_watch_once(
        installation, build_running(1, logs["alice"], 3600, "alice"), build_running(2, logs["bob"], 3600, "alice")
    )
    assert sink.jobs == [1] and "`scancel 1`" in sink.get_event(1)["diagnosis"]["hint"]
    assert PRIVATE_MARKER not in sink.messages[0].text


def test_why_shows_last_output_or_fatal_error(installation):
    installation.configure()
    healthy = build_running(1, write_log(installation, "1.out", TRACEBACK + "epoch 1\npassword=hunter2hunter2\n"), 70)
    text = installation.run("why", "--record", "-", input=healthy).stdout
    assert "epoch 1" in text and "scancel" not in text and "hunter2" not in text
    (report,) = installation.run_json("why", "--record", "-", input=healthy)
    assert report["diagnosis"] is None and report["last_output"]["text"].startswith("password=")
    crashed = build_running(2, write_log(installation, "2.out", TRACEBACK), 70)
    text = installation.run("why", "--record", "-", input=crashed).stdout
    assert PRIVATE_MARKER in text and "scancel 2" in text
