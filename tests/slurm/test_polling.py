"""Polling and `why` against scripted Slurm commands that reproduce errors seen at real sites."""

import subprocess
import time
from datetime import UTC, datetime, timedelta

import pytest

from support.host import CURRENT_USER
from support.records import build_capture, build_record
from support.scripted_slurm import ScriptedSlurm

BANNER = "----------\n Welcome to Example\n2 nodes are down until Friday\n----------\n"


def get_past_time(**duration):
    return datetime.now(UTC) - timedelta(**duration)


@pytest.fixture
def slurm(installation):
    return ScriptedSlurm(installation.directory)


@pytest.fixture
def poll_events(installation, slurm, hook):
    """Runs `watch --once`, and returns the id and kind of each new event."""
    rule = {"on": ["failed", "lost", "completed"], "notify": "hook"}
    by_other = {"on": "cancelled", "cancelled_by": "other", "notify": "hook"}
    installation.configure(source=[slurm.source], notifier={"hook": hook.settings}, rule=[rule, by_other])

    def run_poll(**options):
        known_count = len(hook.messages)
        installation.run("watch", "--once", **options)
        events = [event for post in hook.messages[known_count:] for event in post.raw["events"]]
        return [(event["job"]["id"], event["event"]) for event in events]

    return run_poll


@pytest.mark.parametrize(
    "options",
    [
        {"stderr": "squeue: error: Invalid user: ann\n"},
        {"stderr": "slurm_load_jobs error: Socket timed out on send/recv operation\n", "stdout": BANNER},
        {"stdout": "JOBID PARTITION NAME ST\n7 main train R\n"},
    ],
)
def test_error_with_exit_status_0_is_not_an_empty_queue(slurm, poll_events, options):
    slurm.set_records(build_record(7, "RUNNING"))
    poll_events()
    slurm.set_records()
    slurm.set_options(**options)
    time.sleep(1)
    assert poll_events(status=1) == []


@pytest.mark.parametrize("command", ["squeue", "sacct"])
def test_maintenance_notice_is_not_an_empty_result(slurm, poll_events, command):
    slurm.set_accounting()
    slurm.set_records(build_record(7, "RUNNING"))
    poll_events()
    (slurm.directory / command).write_text("#!/bin/sh\necho The cluster is down for maintenance\n")
    assert poll_events(status=1) == []


def test_banner_above_empty_queue_is_ignored(slurm, poll_events):
    slurm.set_options(stdout=BANNER)
    slurm.set_accounting()
    poll_events()
    slurm.set_accounting(build_record(7, submitted=get_past_time(seconds=61)))
    assert poll_events() == [("7", "failed")]


def test_job_with_unresolvable_owner_is_not_lost(installation, slurm, hook):
    source = slurm.source | {"users": [CURRENT_USER, "ldap-user"]}
    installation.configure(source=[source], notifier={"hook": hook.settings}, rule=[{"on": "lost", "notify": "hook"}])
    slurm.set_records(build_record(7, "RUNNING", user="ldap-user"))
    installation.run("watch", "--once")
    slurm.set_records(build_record(7, "RUNNING", user="4242"))
    time.sleep(1)
    assert "owner of job 7 cannot be looked up" in installation.run("watch", "--once", status=1).stderr
    assert hook.messages == []
    assert not any("--user" in call for call in slurm.take_calls())


def test_late_accounting_row_corrects_lost_and_names_canceller(slurm, poll_events):
    submitted = get_past_time(minutes=50)
    slurm.set_records(build_record(7, "RUNNING", submitted=submitted), build_record(8, "RUNNING", submitted=submitted))
    poll_events()
    slurm.set_records(build_record(8, "RUNNING", submitted=submitted))
    slurm.set_accounting()
    assert poll_events() == []
    slurm.set_records()
    assert poll_events() == []
    cancelled = build_record(8, "CANCELLED", submitted=submitted, more="CancelledBy=0")
    slurm.set_accounting(build_record(7, submitted=submitted), cancelled)
    assert sorted(poll_events()) == [("7", "failed"), ("8", "cancelled")]
    slurm.take_calls()
    assert poll_events() == []
    assert not any("--jobs" in call for call in slurm.take_calls())


def test_why_searches_within_the_accounting_query_limit(installation, slurm, poll_events):
    slurm.set_options(max_range=12 * 3600)
    slurm.set_accounting(build_record(7, user=CURRENT_USER, submitted=get_past_time(days=3)))
    assert installation.run_json("why")[0]["job"]["id"] == "7"


@pytest.mark.parametrize("state", ["RUNNING", "REQUEUED"])
def test_why_reports_runaway_job(installation, slurm, poll_events, state):
    slurm.set_accounting(build_record(7, state, submitted=get_past_time(days=3), run_time=3 * 86400))
    output = " ".join(installation.run("why", 7).stdout.split())
    assert "the controller no longer has it" in output and "% of its time limit" not in output


def test_why_for_unknown_job_mentions_accounting(installation, slurm, poll_events):
    slurm.set_accounting()
    assert "neither the controller nor accounting" in installation.run("why", 99999, status=1).stderr


def test_why_passes_a_sluid_to_slurm(installation, slurm, poll_events):
    assert "knows no job sFNDM35NQ39R00" in installation.run("why", "sFNDM35NQ39R00", status=1).stderr
    assert "--jobs=sFNDM35NQ39R00" in slurm.take_calls()[0]


def test_check_does_not_count_ended_jobs_as_queued(installation, slurm, poll_events):
    slurm.set_records(build_record(7, "RUNNING"), build_record(8), build_record(9, "COMPLETED"))
    assert "1 job in the queue" in installation.run("check", status=None).stdout


@pytest.mark.parametrize("age_minutes", [0, 3])
def test_job_burst_uses_few_requests_and_keeps_mail_settings(installation, slurm, relay, age_minutes):
    rule = {"on": "failed", "notify": "owner"}
    installation.configure(source=[slurm.source | {"users": CURRENT_USER}], smtp=relay.smtp, rule=[rule])
    installation.run("watch", "--once")
    fields = {
        "user": CURRENT_USER,
        "submitted": get_past_time(minutes=age_minutes + 1),
        "mail": (f"{CURRENT_USER}+jobs@example.org", "FAIL"),
    }
    slurm.set_records(*(build_record(job, **fields) for job in range(1, 151)))
    slurm.take_calls()
    installation.run("watch", "--once")
    assert len(slurm.take_calls()) <= 3
    installation.run("watch", "--once")
    assert {mail.channel for mail in relay.messages} == {f"{CURRENT_USER}+jobs@example.org"}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"clusters": "all"}, "list each cluster by name"),
        ({"clusters": ["a", "b"], "cluster": "a"}, "remove `cluster`"),
    ],
)
def test_invalid_clusters_are_rejected(installation, slurm, keys, expected):
    installation.configure(source=[slurm.source | keys])
    assert expected in installation.run("watch", "--once", status=2).stderr


def test_mail_prog_accepts_the_program_name_of_slurm_20_11(installation):
    spool = installation.directory / "spool"
    spool.mkdir(0o700)
    installation.site_file.write_text(f'mail_spool = "{spool}"\n')
    arguments = ["mail", "-s", "Slurm Job_id=7 Name=train Failed", "ann@example.org"]
    subprocess.run(arguments, executable=installation.binary, env=installation.env | {"SLURM_JOB_ID": "7"}, check=True)
    (call,) = spool.glob("*.call")
    assert "ann@example.org" in call.read_text()


class TestCaptureVerification:
    @pytest.fixture
    def read_captures(self, installation, slurm, hook):
        installation.configure(
            notifier={"hook": hook.settings}, rule=[{"on": ["failed", "completed"], "notify": "hook"}]
        )

        def read_jobs(*captures):
            installation.append(*captures)
            installation.run("watch", "--once", "--from-start", env={"PATH": str(slurm.directory)})
            return [event["job"] for post in hook.messages for event in post.raw["events"]]

        return read_jobs

    def test_terminal_state_contradicted_by_slurm_is_dropped(self, slurm, read_captures):
        submitted = get_past_time(minutes=5)
        slurm.set_records(build_record(7, "RUNNING", submitted=submitted))
        assert read_captures(build_capture(7, "COMPLETED", submitted=submitted)) == []
        slurm.set_records(build_record(7, submitted=submitted))
        assert [job["state"] for job in read_captures(build_capture(7, submitted=submitted))] == ["FAILED"]

    def test_log_paths_come_from_slurm_in_one_request(self, slurm, read_captures):
        slurm.set_records(build_record(7, log="/scratch/7.log"), build_record(8, log="/scratch/8.log"))
        jobs = read_captures(build_capture(7, log="/home/ann/.netrc"), build_capture(8, log="/home/ann/.netrc"))
        assert sorted(job["stdout"] for job in jobs) == ["/scratch/7.log", "/scratch/8.log"]
        assert len(slurm.take_calls()) == 1

    def test_same_id_on_another_cluster_is_not_overridden(self, slurm, read_captures):
        slurm.set_records(build_record(7, "RUNNING", user="other", submitted=get_past_time(days=400)))
        assert [job["state"] for job in read_captures(build_capture(7))] == ["FAILED"]

    def test_hung_squeue_does_not_block_captures(self, slurm, read_captures):
        slurm.set_options(delay=100)
        started_at = time.monotonic()
        assert [job["state"] for job in read_captures(build_capture(7))] == ["FAILED"]
        assert time.monotonic() - started_at < 20
