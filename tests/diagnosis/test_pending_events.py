"""Events pending on a user's files: every log is read, other jobs are not delayed, and a crash loses no event."""

import contextlib
import os
import sqlite3
from datetime import UTC, datetime, timedelta

import pytest
import tomli_w

from support.host import (
    CURRENT_USER,
    Clock,
    build_home_override_command,
    build_hung_mount_command,
    build_subscription_settings,
    use_mount_namespace,
    write_subscription,
    write_user_file,
)
from support.installation import run_watch_once, wait_until
from support.records import SUBMIT_TIME, build_capture, build_record
from support.scripted_slurm import ScriptedSlurm
from support.services_setup import build_subscription
from support.sink import list_mail_to

TRACEBACK = "Traceback (most recent call last):\nModuleNotFoundError: No module named 'torch'\n"


@pytest.fixture
def personal(installation, sink):
    rules = [{"on": ["started", "completed", "failed"], "notify": "sink"}]
    return installation.configure(logs={"min_uid": 0}, notifier={"sink": sink.settings}, rule=rules)


def get_cause(sink, job):
    last_event = next(event for event in reversed(sink.events) if event["job"]["id"] == str(job))
    return (last_event["diagnosis"] or {}).get("cause")


def count_rows(installation, table):
    with contextlib.closing(sqlite3.connect(installation.state / "jobherald.db")) as store:
        return store.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_every_log_of_a_burst_is_read(personal, sink):
    tasks = range(1001, 1301)
    logs = {
        job: write_user_file(personal.directory / f"{job}.out", TRACEBACK if job % 2 else "done\n") for job in tasks
    }
    successes = [
        build_capture(job, "COMPLETED", user=CURRENT_USER, log=log, array=(1300, job - 1000))
        for job, log in logs.items()
    ]
    run_watch_once(
        personal,
        *successes,
        build_capture(
            2000, user=CURRENT_USER, exit="1:0", log=write_user_file(personal.directory / "2000.out", TRACEBACK)
        ),
    )
    diagnosed = [int(event["job"]["id"]) for event in sink.events if event["diagnosis"]]
    assert sorted(diagnosed) == [*tasks[::2], 2000]
    assert get_cause(sink, 2000) == "missing-package"


def test_missing_log_delays_no_other_job(personal, sink):
    personal.start_watcher()
    log = write_user_file(personal.directory / "2.out", TRACEBACK)
    personal.append(
        build_capture(1, user=CURRENT_USER, log=personal.directory / "1.out"),
        build_capture(2, user=CURRENT_USER, log=log),
    )
    wait_until(lambda: 2 in sink.jobs)
    assert sink.jobs == [2]
    wait_until(lambda: sink.jobs == [1, 2])


def test_log_created_after_job_end_is_read(personal, sink):
    personal.start_watcher()
    log = personal.directory / "late.out"
    personal.append(build_capture(1, user=CURRENT_USER, exit="1:0", log=log))
    wait_until(lambda: count_rows(personal, "pending_events"))
    write_user_file(log, TRACEBACK)
    wait_until(lambda: sink.jobs)
    assert get_cause(sink, 1) == "missing-package"


@pytest.mark.root
def test_pending_event_survives_crash_in_per_job_order(personal, sink):
    binary = personal.binary
    use_mount_namespace(personal, build_hung_mount_command(personal.directory / "hung"))
    watcher = personal.start_watcher()
    log = personal.directory / "hung/job.out"
    rerun = {"restarts": 1, "submitted": SUBMIT_TIME + timedelta(hours=1)}
    # The first diagnosis compiles the catalog, which on a loaded machine can outlast job 1's timeout.
    personal.append(
        build_capture(3, user=CURRENT_USER, exit="1:0", log=write_user_file(personal.directory / "3.out", TRACEBACK))
    )
    wait_until(lambda: sink.jobs)
    personal.append(
        build_capture(1, user=CURRENT_USER, exit="1:0", log=log),
        build_capture(1, "RUNNING", user=CURRENT_USER, log=log, **rerun),
        build_capture(2, user=CURRENT_USER, exit="1:0", log=write_user_file(personal.directory / "2.out", TRACEBACK)),
    )
    wait_until(lambda: len(sink.jobs) > 1)
    watcher.kill()
    assert sink.jobs == [2, 3] and get_cause(sink, 2) == "missing-package"

    personal.binary = binary
    write_user_file(log, TRACEBACK)
    run_watch_once(personal)
    events = [event for event in sink.events if event["job"]["id"] == "1"]
    assert [event["event"] for event in events] == ["failed", "started"]
    assert events[0]["diagnosis"]["cause"] == "missing-package"
    assert count_rows(personal, "pending_events") == 0


# Finding a job's own log


@pytest.mark.parametrize(
    ("pattern", "file_name"),
    [
        ("%j.%r.out", b"71.0.out"),
        ("%j.%S.out", b"71.s8FYHZ6JGMWW00.out"),
        ("%j.%b.out", b"71.%b.out"),
        ("%x-%j.out", b"before-rename-71.out"),
        ("train-71.out", b"before-rename-71.out"),
        ("caf\ufffd/71.out", b"caf\xe9/71.out"),
    ],
)
def test_log_is_found_when_slurm_reports_another_path(personal, sink, pattern, file_name):
    write_user_file(personal.directory / os.fsdecode(file_name), TRACEBACK)
    write_user_file(personal.directory / "other-171.out", "job.sh: line 1: x: command not found\n")
    run_watch_once(personal, build_capture(71, user=CURRENT_USER, exit="1:0", log=personal.directory / pattern))
    assert get_cause(sink, 71) == "missing-package"
    assert sink.get_event(71)["job"]["stdout"] == str(personal.directory / file_name.decode(errors="replace"))


def test_default_log_of_an_array_task_is_read_when_squeue_reports_the_raw_id(installation, sink):
    slurm = ScriptedSlurm(installation.directory)
    installation.configure(
        source=[slurm.source], logs={"min_uid": 0}, notifier={"sink": sink.settings}, rule=[{"notify": "sink"}]
    )
    log = write_user_file(installation.directory / "slurm-70_1.out", TRACEBACK)
    task = build_record(71, user=CURRENT_USER, exit="1:0", array=(70, 1), log=installation.directory / "slurm-71.out")
    slurm.set_records(task.replace("WorkDir=/scratch/lab", f"WorkDir={installation.directory}"))
    run_watch_once(installation)
    assert get_cause(sink, 71) == "missing-package" and sink.get_event(71)["job"]["stdout"] == str(log)


def build_sequential_capture(job, state, log):
    """Jobs run one after another, in the order of their ids."""
    exit_code = "1:0" if state == "FAILED" else None
    return build_capture(
        job, state, user=CURRENT_USER, log=log, exit=exit_code, submitted=SUBMIT_TIME + timedelta(minutes=job - 9000)
    )


def test_success_does_not_get_the_traceback_of_the_job_that_truncated_its_log(personal, sink):
    log = write_user_file(personal.directory / "train.log", TRACEBACK)
    run_watch_once(
        personal, build_sequential_capture(9001, "COMPLETED", log), build_sequential_capture(9002, "FAILED", log)
    )
    assert [get_cause(sink, job) for job in (9001, 9002)] == [None, "missing-package"]


def test_appended_log_is_read_from_where_the_previous_job_ended(personal, sink):
    log = write_user_file(personal.directory / "train.log", TRACEBACK)
    run_watch_once(personal, build_sequential_capture(9001, "FAILED", log))
    personal.append("done\n", to=log)
    run_watch_once(personal, build_sequential_capture(9002, "COMPLETED", log))
    personal.append(TRACEBACK, to=log)
    run_watch_once(personal, build_sequential_capture(9003, "COMPLETED", log))
    causes = [get_cause(sink, job) for job in (9001, 9002, 9003)]
    assert causes == ["missing-package", None, "missing-package"]


def test_truncated_log_with_the_same_error_is_read_again(personal, sink):
    for job in (9001, 9002):
        run_watch_once(
            personal,
            build_sequential_capture(job, "FAILED", write_user_file(personal.directory / "train.log", TRACEBACK)),
        )
    assert [get_cause(sink, job) for job in (9001, 9002)] == ["missing-package"] * 2


def test_success_does_not_get_a_log_that_was_written_after_it_ended(installation, sink):
    slurm = ScriptedSlurm(installation.directory)
    rules = [{"on": "completed", "notify": "sink"}]
    installation.configure(source=[slurm.source], logs={"min_uid": 0}, notifier={"sink": sink.settings}, rule=rules)
    log = write_user_file(installation.directory / "train.log", TRACEBACK)
    slurm.set_records(
        build_record(9001, "COMPLETED", user=CURRENT_USER, log=log, submitted=datetime.now(UTC) - timedelta(seconds=80))
    )
    run_watch_once(installation)
    assert get_cause(sink, 9001) is None


# Unavailable subscription files


@pytest.fixture
def alice_home(installation, sink, relay, users):
    """Root's watcher mails owners. Alice has opted out of that, and subscribed `sink`."""
    allow_hosts = [f"127.0.0.1:{sink.port}"]
    installation.configure(smtp=relay.smtp, subscriptions={"allow_hosts": allow_hosts}, rule=[{"notify": "owner"}])
    home = installation.directory / "alice"
    text = tomli_w.dumps(build_subscription(sink) | {"site_mail": "off"})
    write_user_file(home / ".config/jobherald/subscriptions.toml", text, "alice")
    use_mount_namespace(installation, build_home_override_command(installation, alice=home))
    return home


@pytest.mark.root
def test_last_valid_subscription_serves_while_the_home_is_an_empty_mount_point(installation, sink, relay, alice_home):
    run_watch_once(installation, build_capture(1, user="alice"))
    alice_home.rename(installation.directory / "unmounted")
    alice_home.mkdir()
    run_watch_once(installation, build_capture(2, user="alice"))
    assert sink.jobs == [1, 2] and list_mail_to(relay, "alice") == []


@pytest.mark.parametrize("leaves_mount_point", [False, True])
def test_last_valid_subscription_serves_while_its_directory_is_unmounted(
    installation, sink, leaves_mount_point, subscriber
):
    installation.configure(subscriptions=build_subscription_settings(installation, sink))
    directory = write_subscription(installation, subscriber, **build_subscription(sink)).parent
    run_watch_once(installation, build_capture(1, user=subscriber))
    directory.rename(installation.directory / "unmounted")
    if leaves_mount_point:
        directory.mkdir()
    run_watch_once(installation, build_capture(2, user=subscriber))
    assert sink.jobs == [1, 2]


@pytest.mark.root
@pytest.mark.parametrize("restarts", [False, True])
def test_first_event_is_routed_when_the_home_is_available_again(installation, sink, relay, alice_home, restarts):
    unmounted = alice_home.rename(installation.directory / "unmounted")
    watcher = installation.start_watcher()
    installation.append(build_capture(1, user="alice"))
    wait_until(lambda: relay.messages)
    assert "not readable yet" in installation.run("history", 1).stdout
    if restarts:
        watcher.stop()
    unmounted.rename(alice_home)
    if restarts:
        run_watch_once(installation)
    wait_until(lambda: sink.jobs == [1] and count_rows(installation, "deferred_events") == 0)
    assert len(relay.messages) == 1


def test_new_subscriber_gets_no_earlier_event(installation, sink, subscriber):
    installation.configure(subscriptions=build_subscription_settings(installation, sink))
    run_watch_once(installation, build_capture(1, user=subscriber))
    write_subscription(installation, subscriber, **build_subscription(sink))
    run_watch_once(installation, build_capture(2, user=subscriber))
    assert sink.jobs == [2]


@pytest.mark.root
def test_departed_users_and_removed_sources_are_pruned(installation, sink, users):
    installation.configure(subscriptions=build_subscription_settings(installation, sink))
    clock = Clock(installation, datetime.now(UTC).isoformat())
    for user in ("alice", "bob"):
        write_subscription(installation, user, **build_subscription(sink))
    run_watch_once(installation, build_capture(1, user="alice"), build_capture(2, user="bob"))
    use_mount_namespace(
        installation,
        f"grep -v ^alice: /etc/passwd > {installation.directory}/passwd",
        f"mount --bind {installation.directory}/passwd /etc/passwd",
    )
    installation.capture = write_user_file(installation.directory / "other-capture.txt", "")
    installation.configure(subscriptions=build_subscription_settings(installation, sink))
    clock.advance(15 * 86400)
    run_watch_once(installation)
    assert [
        count_rows(installation, table) for table in ("subscriptions", "sources", "(SELECT DISTINCT source FROM files)")
    ] == [1, 1, 1]
