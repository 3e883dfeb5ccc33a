"""`replay`: the five real captures, diagnosis from the record alone, and terminal output."""

import os
import pty
import subprocess

import pytest

from support.installation import CAPTURES
from support.records import build_capture
from support.snapshots import assert_snapshot


@pytest.fixture(autouse=True)
def configure_installation(installation):
    installation.configure()


def replay_events(installation, *captures):
    return installation.run_json("replay", "-", input="".join(captures))


@pytest.mark.parametrize("path", sorted(CAPTURES.glob("*.txt")), ids=lambda path: path.stem)
def test_real_captures_match_snapshots(installation, path):
    result = installation.run("replay", path)
    assert_snapshot(path.stem, result.stdout)
    assert result.stderr == ""


def test_replay_needs_no_config_and_stores_nothing(create_installation):
    unconfigured = create_installation("bare")
    assert len(unconfigured.run_json("replay", CAPTURES)) == 10
    assert list(unconfigured.directory.iterdir()) == []


def test_json_has_documented_fields(installation):
    _, failed = installation.run_json("replay", CAPTURES / "pending-then-127.txt")
    assert list(failed) == ["id", "event", "previous_state", "job", "diagnosis", "advice", "notify"]
    assert (failed["event"], failed["previous_state"], failed["diagnosis"]["evidence"]) == ("failed", "PENDING", None)
    expected = {
        **{"id": "1010684", "array_job_id": None, "array_task_id": None, "name": "cuda_check.sh"},
        **{"user": "usrfiv005", "account": "a100free", "partition": "a100", "state": "FAILED"},
        **{"reason": "NonZeroExitCode", "exit_code": 127, "signal": 0, "run_time_s": 0, "time_limit_s": 180},
        "stdout": "/scratch/usrfiv005/tmp/cuda_test_out.log",
    }
    assert {key: failed["job"][key] for key in expected} == expected


@pytest.mark.parametrize("zone", ["Africa/Johannesburg", "America/Chicago", "Asia/Tokyo"])
def test_output_is_independent_of_tz(installation, zone):
    for format_options in [[], ["--json"]]:
        command = ["replay", CAPTURES / "pending-then-127.txt", *format_options]
        assert installation.run(*command, env={"TZ": zone}).stdout == installation.run(*command).stdout


TERMINAL_STATE_CASES = [
    # State, exit, reason, cause, and expected text of the diagnosis.
    ("TIMEOUT", "0:0", None, "time-limit", "time limit of 1 h"),
    ("TIMEOUT", "0:15", "InactiveLimit", "time-limit", "stopped answering"),
    ("OUT_OF_MEMORY", "0:125", None, "out-of-memory", "limit of 4G"),
    ("NODE_FAIL", "0:0", None, "node-failure", "`n1`"),
    ("BOOT_FAIL", "0:1", "NodeDown", "node-failure", "did not boot"),
    ("PREEMPTED", "0:15", None, "preempted", "higher priority"),
    ("DEADLINE", "0:15", "DeadLine", "time-limit", "--deadline"),
    ("CANCELLED", "0:15", None, "cancelled", "does not say who"),
    ("CANCELLED", "0:9", None, "cancelled", "SIGKILL"),
    ("CANCELLED", "0:0", None, "cancelled", "stopped it after"),
    ("CANCELLED", "0:125", None, "cancelled", "stopped it after"),
    ("FAILED", "1:0", None, "unknown", "log was not read"),
    ("FAILED", "2:0", None, "unknown", "wrong option"),
    ("FAILED", "0:0", "None", "unknown", "no exit code or signal"),
    ("FAILED", "124:0", None, "unknown", "`timeout`"),
    ("FAILED", "126:0", None, "permission-denied", "chmod"),
    ("FAILED", "127:0", None, "command-not-found", "module load"),
    ("FAILED", "128:0", None, "unknown", "code 128"),
    ("FAILED", "255:0", None, "unknown", "MPI"),
    ("FAILED", "0:125", "OutOfMemory", "out-of-memory", "out of memory"),
    ("FAILED", "0:53", "RaisedSignal:53(Real-time_signal_19)", "launch-error", "output file"),
    ("FAILED", "0:1", "JobLaunchFailure", "launch-error", "could not launch"),
    ("FAILED", "0:11", "JobLaunchFailure", "crash", "segmentation fault"),
    ("FAILED", "0:40", "RaisedSignal:40", "unknown", "signal 40"),
]
CAUSE_BY_SIGNAL = {
    **{1: "unknown", 2: "unknown", 3: "unknown", 4: "crash", 5: "crash", 6: "crash", 7: "crash", 8: "crash"},
    **{9: "unknown", 10: "unknown", 11: "crash", 12: "unknown", 13: "unknown", 14: "unknown", 15: "unknown"},
    **{24: "time-limit", 25: "disk-full", 31: "crash"},
}


@pytest.mark.parametrize(("state", "exit", "reason", "cause", "expected_text"), TERMINAL_STATE_CASES)
def test_terminal_state_maps_to_cause(installation, state, exit, reason, cause, expected_text):
    [event] = replay_events(installation, build_capture(1, state, exit=exit, reason=reason))
    diagnosis = event["diagnosis"]
    assert (event["event"], event["job"]["state"]) == ("cancelled" if state == "CANCELLED" else "failed", state)
    assert diagnosis["cause"] == cause and expected_text in diagnosis["summary"] + diagnosis["hint"]


def test_signal_and_shell_exit_code_have_same_cause(installation):
    for exit in [lambda signal: f"0:{signal}", lambda signal: f"{128 + signal}:0"]:
        events = replay_events(
            installation, *(build_capture(signal, exit=exit(signal), node=f"n{signal}") for signal in CAUSE_BY_SIGNAL)
        )
        assert {int(event["job"]["id"]): event["diagnosis"]["cause"] for event in events} == CAUSE_BY_SIGNAL
        assert all(f"signal {event['job']['id']} (SIG" in event["diagnosis"]["summary"] for event in events)


def test_slurm_exit_markers_are_not_reported_as_signals(installation):
    marked = [
        build_capture(1, exit="0:53"),
        build_capture(2, "OUT_OF_MEMORY"),
        build_capture(3, "CANCELLED", exit="0:125"),
    ]
    assert "signal" not in installation.run("replay", "-", input="".join(marked)).stdout


def test_sigkill_is_probable_oom_only_near_memory_limit(installation):
    below_limit, near_limit = replay_events(
        installation, build_capture(1, exit="0:9", memory="2G"), build_capture(2, exit="0:9", memory="3.99G")
    )
    assert below_limit["diagnosis"]["cause"] == "unknown" and below_limit["advice"] == []
    assert near_limit["diagnosis"]["summary"].startswith(
        "It probably ran out of memory. It had used over 99% of its 4G"
    )


@pytest.mark.parametrize(
    ("derived", "cause"),
    [("0:0", None), ("0:15", None), ("0:9", None), ("3:0", "unknown"), ("0:11", "crash"), ("0:125", "out-of-memory")],
)
def test_completed_job_is_diagnosed_by_derived_exit_code(installation, derived, cause):
    [event] = replay_events(installation, build_capture(1, "COMPLETED", derived=derived))
    assert (event["event"], event["diagnosis"] and event["diagnosis"]["cause"]) == ("completed", cause)


@pytest.mark.parametrize(
    ("state", "expected_kinds"),
    [
        *[(state, []) for state in ["COMPLETING", "STAGE_OUT", "CONFIGURING", "REVOKED", "SOMETHING_NEW", "?"]],
        *[(state, []) for state in ["RESIZING", "SIGNALING"]],
        *[(state, ["suspended", "resumed"]) for state in ["SUSPENDED", "STOPPED"]],
    ],
)
def test_state_flags_are_not_terminal(installation, state, expected_kinds):
    stream = [
        build_capture(1, snapshot_state, after=60 + number)
        for number, snapshot_state in enumerate(["RUNNING", state, "RUNNING", "FAILED"])
    ]
    assert [event["event"] for event in replay_events(installation, *stream)] == ["started", *expected_kinds, "failed"]


REASONS_BY_CAUSE = {
    "queue-wait": "None Priority Resources BeginTime Licenses Reservation JobArrayTaskLimit Prolog SchedDefer",
    "dependency": "Dependency",
    "queue-limit": "AssocGrpCpuLimit QOSGrpMemLimit AssocGrpGRESRunMinutes QOSMaxGRESPerUser MaxNodePerAccount"
    " AssocMaxSubmitJobLimit AssocGrpBillingMinutes QOSUsageThreshold",
    "never-starts": "DependencyNeverSatisfied PartitionTimeLimit PartitionNodeLimit BadConstraints QOSMinGRES"
    " AssocMaxMemPerJob InvalidQOS ReservationDeleted Job's_QOS_not_known,_so_it_can't_use_this_partition",
    "held": "JobHeldUser JobHeldAdmin JobHoldMaxRequeue launch_failed_requeued_held job_requeued_in_held_state",
    "nodes-unavailable": "PartitionDown ReqNodeNotAvail,_UnavailableNodes:n[1-2]"
    " ReqNodeNotAvail,_Reserved_for_maintenance"
    " Nodes_required_for_job_are_DOWN,_DRAINED_or_reserved_for_jobs_in_higher_priority_partitions",
    "unknown": "SomethingNew",
}


@pytest.mark.parametrize("cause", REASONS_BY_CAUSE)
def test_pending_reason_maps_to_cause(installation, cause):
    reasons = REASONS_BY_CAUSE[cause].split()
    events = replay_events(
        installation,
        *(build_capture(job, "PENDING", reason=reason, after=600) for job, reason in enumerate(reasons, 1)),
    )
    assert [(event["event"], event["diagnosis"]["cause"]) for event in events] == [("pending", cause)] * len(reasons)


@pytest.mark.parametrize(
    ("reason", "has_estimate"), [("Priority", True), ("JobHeldAdmin", False), ("InvalidQOS", False)]
)
def test_start_estimate_is_shown_only_for_startable_jobs(installation, reason, has_estimate):
    text = build_capture(1, "PENDING", reason=reason, after=600).replace(
        "StartTime=Unknown", "StartTime=2026-07-09T14:10:00"
    )
    assert (
        "estimate of its start is 9 Jul 14:10, in 2 h" in installation.run("replay", "-", input=text).stdout
    ) == has_estimate


def test_scancel_hint_targets_only_pending_tasks(installation):
    [event] = replay_events(installation, build_capture(7, "PENDING", reason="JobHeldUser", array=(7, "3-9")))
    assert "`scancel -t PD 7`" in event["diagnosis"]["hint"]


def test_cancellation_after_requeue_mentions_the_requeue(installation):
    [event] = replay_events(installation, build_capture(1, "CANCELLED", exit="0:0", node="", run_time=0, restarts=1))
    assert "since its requeue" in event["diagnosis"]["summary"]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"state": "OUT_OF_MEMORY"}, ["--mem=8G"]),
        ({"state": "OUT_OF_MEMORY", "tres": "cpu=4,mem=40G,node=4"}, ["--mem=20G"]),
        ({"state": "TIMEOUT", "limit": 86400, "run_time": 86400}, ["--time=2-00:00:00"]),
        ({"state": "COMPLETED", "run_time": 3000, "memory": "1G", "tres": "cpu=1,mem=64G,node=1"}, ["--mem=2G"]),
        ({"state": "COMPLETED", "run_time": 3600, "limit": 86400}, ["--time=01:30:00"]),
        ({"state": "COMPLETED", "run_time": 3000, "memory": "3G"}, []),
        ({"state": "COMPLETED", "run_time": 24, "memory": "1G", "tres": "cpu=1,mem=64G,node=1", "limit": 86400}, []),
        ({"state": "FAILED", "run_time": 3000, "memory": "1G", "tres": "cpu=1,mem=64G,node=1", "limit": 86400}, []),
    ],
)
def test_advice_gives_values_only_when_usage_supports_them(installation, fields, options):
    [event] = replay_events(installation, build_capture(1, **fields))
    assert [advice["text"].split("`")[1] for advice in event["advice"]] == options


def test_directory_files_are_read_oldest_first(installation):
    spool = installation.directory / "spool"
    spool.mkdir()
    for age, (name, state) in enumerate([("capture.txt", "FAILED"), ("capture.txt.1", "RUNNING")], 1):
        (spool / name).write_text(build_capture(1, state))
        os.utime(spool / name, (1e9 - age,) * 2)
    for path in [spool, spool / "capture.*"]:
        assert [event["event"] for event in installation.run_json("replay", path)] == ["started", "failed"]


def test_unreadable_path_is_reported_and_others_are_read(installation):
    result = installation.run("replay", "missing.txt", CAPTURES / "completed.txt", status=1)
    assert "958053" in result.stdout and "cannot read missing.txt" in result.stderr


@pytest.mark.parametrize("arguments", [["replay"], ["replay", "--json"], ["watch", "--once", "--from-start"]])
def test_closed_stdout_exits_with_0_and_no_error(installation, arguments):
    installation.append(*map(build_capture, range(1, 1000)))
    command, options = installation.build_command([*arguments, installation.capture], None, None)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as process:
        assert process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def run_in_pty(installation, *arguments, **env):
    command, options = installation.build_command(arguments, {"TERM": "xterm"} | env, None)
    master_fd, slave_fd = pty.openpty()
    with (
        subprocess.Popen(command, stdout=slave_fd, stderr=slave_fd, **options),
        open(master_fd, "rb", buffering=0) as master,
    ):
        os.close(slave_fd)
        output = b""
        try:
            while chunk := master.read(65536):
                output += chunk
        except OSError:  # Reading a pty master gives EIO once the slave is closed.
            pass
    return output.decode()


def test_colour_requires_terminal_without_no_color(installation):
    installation.append(build_capture(1), build_capture(2, exit="x"))
    assert "\x1b[" in run_in_pty(installation, "replay", installation.capture)
    piped = installation.run("replay", installation.capture, env={"TERM": "xterm"})
    for plain in [
        run_in_pty(installation, "replay", installation.capture, NO_COLOR="1"),
        piped.stdout + piped.stderr,
    ]:
        assert "failed" in plain and "skipped" in plain and "\x1b" not in plain


@pytest.mark.parametrize("format_options", [[], ["--json"], ["--digest"]])
def test_job_text_cannot_inject_terminal_control_sequences(installation, format_options):
    hostile = "a\x1b]0;title\x07\x1b[2J\x9b31m\u202e\x08\x7fz"
    path = installation.directory / f"{hostile}.txt"
    free_text = {field: f"/{hostile}" for field in ["name", "comment", "script", "log"]}
    token_fields = {field: "a\x9b2J\u202ez" for field in ["user", "account", "partition", "node", "reason"]}
    path.write_text(
        build_capture(1, **free_text, **token_fields)
        + build_capture(2, "PENDING", **token_fields)
        + build_capture(3, exit="\x9b2J")
    )
    terminal_output = run_in_pty(installation, "replay", path, *format_options, NO_COLOR="1")
    assert "failed" in terminal_output and "skipped" in terminal_output
    assert set(terminal_output) & set("\x1b\x07\x9b\u202e\x08\x7f") == set()
