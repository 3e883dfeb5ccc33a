"""Event generation from a record stream, and rule matching."""

from datetime import timedelta

import pytest

from support.installation import CAPTURES
from support.records import SUBMIT_TIME, build_capture, build_header, build_record
from support.slurm_cluster import format_job_id

HOOK = {"type": "webhook", "url": "http://127.0.0.1:9/unused"}
REQUEUE_TIME = SUBMIT_TIME + timedelta(hours=1)


@pytest.fixture
def replay_stream(installation):
    def replay_stream(stream, *rules):
        installation.configure(
            cluster="hpc", notifier={"hook": HOOK}, rule=[{"notify": "hook"} | rule for rule in rules]
        )
        return installation.run_json("replay", "-", input="".join(stream))

    return replay_stream


@pytest.fixture
def match_events(replay_stream):
    """Returns a function that formats the events of a stream that match the given rules."""
    return lambda *arguments: ", ".join(
        f"{format_job_id(event['job'])} {event['event']}" for event in replay_stream(*arguments) if event["notify"]
    )


@pytest.fixture
def emit_events(replay_stream):
    return lambda *stream: ", ".join(
        f"{format_job_id(event['job'])} {event['event']}" for event in replay_stream(stream)
    )


#: Four failures that differ in every condition key.
FAILURES = [
    build_capture(1, "RUNNING", run_time=5),
    build_capture(1),
    build_capture(
        2, "TIMEOUT", user="bob-x", name="Sweep [3]", account="nlp-a", run_time=3600, node="g[01-03]", memory="1G"
    ),
    build_capture(
        31, "OUT_OF_MEMORY", array=(30, 1), partition="debug", tres="cpu=1,mem=4G,node=1,gres/gpu=2", memory="3.9G"
    ),
    build_capture(
        4, exit="0:11", reason="RaisedSignal:11(Segmentation_fault)", batch=False, comment="rule/align", run_time=1
    )
    .replace("QOS=normal", "QOS=high")
    .replace("SubmitTime=2026-07-09T12", "SubmitTime=2026-07-09T02")
    .replace("EligibleTime=2026-07-09T12", "EligibleTime=2026-07-09T07"),
]
CONDITION_CASES = [
    ({}, "1 2 30_1 4"),
    ({"state": "FAILED"}, "1 4"),
    ({"state": ["timeout", "OUT_OF_MEMORY"]}, "2 30_1"),
    ({"previous_state": "RUNNING"}, "1"),
    ({"reason": "NonZeroExitCode"}, "1"),
    ({"reason": "RaisedSignal"}, "4"),
    ({"reason": "*Segmentation fault*"}, "4"),
    ({"exit_code": 127}, "1"),
    ({"exit_code": "!= 127"}, "2 30_1 4"),
    ({"exit_code": [1, ">= 126"]}, "1"),
    ({"signal": 15}, "2"),
    ({"signal": "SEGV"}, "4"),
    ({"cause": "command-not-found"}, "1"),
    ({"cause": ["*memory", "crash"]}, "30_1 4"),
    ({"job": 2}, "2"),
    *[({"job": job}, "30_1") for job in [30, 31, "30_1", "30_*"]],
    ({"job_name": "sweep*"}, "2"),
    ({"job_name": "Sweep [3]"}, "2"),
    ({"job_name": "rain"}, ""),
    ({"user": "{bob,carol}-?"}, "2"),
    ({"account": "nlp*"}, "2"),
    ({"partition": ["debug", "gpu"]}, "30_1"),
    ({"qos": "high"}, "4"),
    ({"node": "g02"}, "2"),
    ({"node": "g04"}, ""),
    ({"node": "G[03-12]"}, "2"),
    ({"node": "g[10-13],n[2,3]"}, ""),
    ({"job": "30_[0-10]"}, "30_1"),
    ({"job": "30_[10-12]"}, ""),
    ({"cluster": "hpc"}, "1 2 30_1 4"),
    ({"cluster": "other"}, ""),
    ({"comment": "*"}, "4"),
    ({"gpus": "> 0"}, "30_1"),
    ({"gpus": 0}, "1 2 4"),
    ({"run_time": "> 1m"}, "2"),
    ({"run_time": "1m"}, "1 2 30_1"),
    ({"run_time": "< 00:00:10"}, "4"),
    ({"on": "failed", "waited": "> 4h"}, "4"),
    ({"on": "failed", "waited": "> 6h"}, ""),
    ({"on": "failed", "time_used": ">= 100%"}, "2"),
    ({"on": "failed", "memory_used": "> 90%"}, "30_1"),
    ({"on": "failed", "memory_used": "< 90%"}, "2"),
    ({"on": "failed", "silent_for": "> 1s"}, ""),
    ({"interactive": True}, "4"),
    ({"interactive": False}, "1 2 30_1"),
    ({"state": "FAILED", "reason": "NonZeroExitCode", "exit_code": 1}, ""),
    ({"unless": {"partition": "debug*"}}, "1 2 4"),
    ({"unless": {"state": "FAILED", "exit_code": 127}}, "2 30_1 4"),
    ({"unless": [{"user": "bob*"}, {"interactive": True}]}, "1 30_1"),
    ({"unless": {"comment": "*"}}, "1 2 30_1"),
    ({"unless": {"account": "lab", "unless": {"gpus": 2}}}, "2 30_1"),
]


@pytest.mark.parametrize(("rule", "jobs"), CONDITION_CASES, ids=[str(rule) for rule, _ in CONDITION_CASES])
def test_condition_matches_expected_jobs(match_events, rule, jobs):
    assert match_events(FAILURES, rule) == ", ".join(f"{job} failed" for job in jobs.split())


MAIL_OPTIONS = ("me@example.org", "BEGIN,REQUEUE")
#: One event of every kind.
LIFECYCLE = [
    build_capture(1, "PENDING", after=600, mail=MAIL_OPTIONS),
    build_capture(1, "RUNNING", run_time=700, mail=MAIL_OPTIONS),
    build_capture(1, "SUSPENDED", run_time=800),
    build_capture(1, "RUNNING", run_time=900),
    build_capture(1, "RUNNING", run_time=3400, memory="3.9G"),
    build_capture(1, "PENDING", restarts=1, submitted=REQUEUE_TIME, after=5, reason="BeginTime"),
    build_capture(1, "COMPLETED", restarts=1, submitted=REQUEUE_TIME),
    build_capture(2),
    build_capture(3, "CANCELLED"),
    build_capture(4, "COMPLETING"),
    build_header(4, after=900),
]
EVENT_KIND_CASES = [
    ({}, "2 failed"),
    ({"user": "*"}, "2 failed"),
    ({"state": "PENDING"}, "1 pending"),
    ({"state": "RUNNING"}, "1 started, 1 resumed"),
    ({"state": "RUNNING", "run_time": "> 30m"}, "1 running"),
    ({"state": "SUSPENDED"}, "1 suspended"),
    ({"state": "REQUEUED"}, "1 requeued"),
    ({"state": ["COMPLETED", "CANCELLED"]}, "1 completed, 3 cancelled"),
    ({"requested": True}, "1 started, 1 requeued"),
    ({"waited": "> 5m"}, "1 pending"),
    ({"time_used": "> 90%"}, "1 running"),
    ({"memory_used": "> 90%"}, "1 running"),
    ({"exit_code": 0}, "1 completed, 3 cancelled"),
    ({"signal": 15}, "3 cancelled"),
    ({"cause": "*"}, "1 pending, 2 failed, 3 cancelled, 4 lost"),
    ({"reason": ["Priority", "NonZero*"]}, "1 pending, 2 failed"),
    ({"on": ["lost", "Resumed"]}, "1 resumed, 4 lost"),
    ({"on": "started", "previous_state": "PENDING"}, "1 started"),
    ({"on": "completed", "exit_code": 127}, ""),
    # A capture does not record who cancelled the job.
    ({"cancelled_by": ["owner", "other"]}, ""),
    ({"on": "cancelled", "unless": {"cancelled_by": "owner"}}, "3 cancelled"),
]


@pytest.mark.parametrize(("rule", "events"), EVENT_KIND_CASES, ids=[str(rule) for rule, _ in EVENT_KIND_CASES])
def test_conditions_imply_event_kinds(match_events, rule, events):
    assert match_events(LIFECYCLE, rule) == events


def test_cancelled_by_uses_accounting_data(match_events):
    table = ["JobID|User|State|ExitCode\n", "1|root|CANCELLED by 0|0:0\n", "2|alice|CANCELLED by 0|0:0\n"]
    table.append("3|alice|CANCELLED by 4242|0:0\n")  # This uid cannot be resolved, so it matches neither value.
    assert match_events(table, {"cancelled_by": "owner"}) == "1 cancelled"
    assert match_events(table, {"cancelled_by": "other"}) == "2 cancelled"


def test_example_rules_match_real_captures(match_events):
    stream = [path.read_text() + "\n" for path in sorted(CAPTURES.glob("*.txt"))]
    assert match_events(stream, {"state": "FAILED", "reason": "NonZeroExitCode", "exit_code": 127}) == "1010684 failed"
    cancelled = {"on": "cancelled", "signal": 15, "run_time": "> 1h", "unless": {"partition": "debug*"}}
    assert match_events(stream, cancelled) == "172092 cancelled"
    assert match_events(stream, {"on": "pending", "reason": "Priority", "waited": "> 4h"}) == "1010684 pending"


def test_all_rules_are_evaluated_and_notifiers_deduplicated(installation):
    rules = [{"notify": "a"}, {"exit_code": 127, "notify": ["b", "a"]}, {"exit_code": 1, "notify": "c"}]
    installation.configure(notifier={name: HOOK | {"url": HOOK["url"] + name} for name in "abc"}, rule=rules)
    assert [event["notify"] for event in installation.run_json("replay", "-", input=build_capture(1))] == [["a", "b"]]
    assert "To: nobody" in installation.run("replay", "-", input=build_capture(1, "COMPLETED")).stdout


def build_pending_captures(*snapshots, **fields):
    return [build_capture(1, "PENDING", reason=reason, after=after, **fields) for reason, after in snapshots]


def test_normal_pending_reason_is_reported_after_one_minute(match_events):
    assert match_events(build_pending_captures(("Priority", 1), ("Resources", 59)), {"on": "pending"}) == ""
    assert match_events(build_pending_captures(("Priority", 60)), {"on": "pending"}) == "1 pending"
    assert match_events(build_pending_captures(("JobHeldUser", 1)), {"on": "pending"}) == "1 pending"


def test_pending_rule_fires_once_per_cause(replay_stream):
    reasons = ["Priority", "Priority", "Resources", "QOSMaxJobsPerUserLimit", "Priority", "AssocGrpCpuLimit"]
    stream = build_pending_captures(*((reason, 3000 * hour) for hour, reason in enumerate(reasons, 1)))
    diagnoses = [event["diagnosis"] for event in replay_stream(stream, {"waited": "> 1h"}) if event["notify"]]
    assert [diagnosis["cause"] for diagnosis in diagnoses] == ["queue-wait", "queue-limit"]
    assert "waited 1 h 40 min" in diagnoses[0]["summary"]


def test_running_rule_fires_once_per_run(match_events, emit_events):
    def build_run(**fields):
        return [build_capture(1, "RUNNING", run_time=seconds, **fields) for seconds in [60, 2000, 2100, 3400, 3500]]

    assert match_events(build_run(), {"time_used": "> 50%"}, {"time_used": "> 90%"}) == "1 running, 1 running"
    assert (
        match_events(build_run() + build_run(restarts=1, submitted=REQUEUE_TIME), {"time_used": "> 90%"})
        == "1 running, 1 running"
    )
    assert emit_events(*build_run()) == "1 started"


def test_fired_rule_does_not_repeat_after_restart(installation, hook):
    installation.configure(notifier={"hook": hook.settings}, rule=[{"waited": "> 1h", "notify": "hook"}])
    for after, messages in [(600, 0), (4000, 1), (5000, 1)]:
        installation.append(build_capture(1, "PENDING", after=after))
        installation.run("watch", "--once", "--from-start")
        assert len(hook.messages) == messages


def test_duplicate_and_stale_snapshots_emit_no_events(emit_events):
    events = emit_events(*LIFECYCLE)
    assert events == (
        "1 pending, 1 started, 1 suspended, 1 resumed, 1 requeued, 1 completed, 2 failed, 3 cancelled, 4 lost"
    )
    assert emit_events(*(text for end in range(len(LIFECYCLE)) for text in LIFECYCLE[: end + 1])) == events


def test_lost_job_can_reach_terminal_state(emit_events):
    assert (
        emit_events(build_capture(1, "RUNNING"), build_header(1, after=500), build_capture(1, after=600))
        == "1 started, 1 lost, 1 failed"
    )


def test_unseen_job_is_not_reported_lost(emit_events):
    assert emit_events(build_header(1), build_capture(2)) == "2 failed"


def test_requeued_job_emits_events_again(emit_events):
    rerun = {"restarts": 1, "submitted": REQUEUE_TIME}
    stream = [
        build_capture(1, "RUNNING", run_time=5),
        build_capture(1),
        build_capture(1, "RUNNING", run_time=5, **rerun),
    ]
    assert emit_events(*stream, build_capture(1, **rerun)) == "1 started, 1 failed, 1 requeued, 1 started, 1 failed"


def test_reused_job_id_is_a_new_job(replay_stream):
    events = replay_stream(
        [build_capture(1), build_capture(1, submitted=SUBMIT_TIME + timedelta(days=400)), build_capture(1)]
    )
    assert [(event["event"], event["previous_state"]) for event in events] == [("failed", None)] * 2
    assert events[0]["id"] != events[1]["id"]


def test_array_tasks_are_distinguished_when_last_task_inherits_array_id(emit_events):
    first = (
        build_header(7, 10) + build_record(7, "PENDING", array=(7, "2-3")) + build_record(8, "RUNNING", array=(7, 1))
    )
    second = (
        build_header(7, 20)
        + build_record(7, "RUNNING", array=(7, 3))
        + build_record(9, array=(7, 2))
        + build_record(8, array=(7, 1))
    )
    assert (
        emit_events(first, second, build_header(7, 900)) == "7_1 started, 7_3 started, 7_2 failed, 7_1 failed, 7_3 lost"
    )


def test_scrontab_runs_emit_terminal_events_but_no_pending_events(emit_events):
    def build_cron_run(run_index, state, exit, reason):
        fields = {
            "restarts": run_index,
            "submitted": SUBMIT_TIME + timedelta(days=run_index),
            "exit": exit,
            "reason": reason,
        }
        text = build_capture(1, state, more='CronJob=Yes CrontabSpec="0 23 * * *"', after=600, **fields)
        return text.replace("T12:00:00\n   StartTime=Unknown", "T23:00:00\n   StartTime=Unknown")

    stream = [
        *[build_cron_run(0, "PENDING", "0:0", "BeginTime"), build_cron_run(0, "RUNNING", "0:0", "None")],
        *[build_cron_run(1, "PENDING", "3:0", "NonZeroExitCode"), build_cron_run(1, "RUNNING", "0:0", "None")],
        build_cron_run(2, "PENDING", "0:0", "BeginTime"),
    ]
    assert emit_events(*stream) == "1 started, 1 failed, 1 started, 1 completed"


@pytest.mark.parametrize(
    ("key", "value", "expected_hint"),
    [
        ("exit_cod", 1, "exit_code"),
        ("state", "FALIED", "FAILED"),
        ("on", "fail", "failed"),
        ("cause", "out-of-memry", "out-of-memory"),
        ("waited", 4, "with its unit"),
        ("time_used", 0.9, "90%"),
        ("user", "[a", "unclosed"),
        ("node", "g*[10-12]", "cannot be combined with"),
        ("user", [], "empty"),
        ("unless", {"partiton": "x"}, "partition"),
    ],
)
def test_invalid_rule_is_rejected_with_hint(installation, key, value, expected_hint):
    installation.configure(rule=[{key: value, "notify": "owner"}])
    assert expected_hint in installation.run("replay", "-", input=build_capture(1), status=2).stderr
