"""A diagnosis or advice claims only what the record supports, and a saved record keeps what the live source gives."""

import json
from datetime import timedelta

import pytest

from support.records import SUBMIT_TIME, build_capture, build_header, build_record

HOOK = {"type": "webhook", "url": "http://127.0.0.1:9/unused"}


@pytest.fixture(autouse=True)
def configure_installation(installation):
    installation.configure()


def explain_json(installation, text):
    [result] = installation.run_json("why", "--record", "-", input=text)
    return result


def explain_text(installation, text):
    return installation.run("why", "--record", "-", input=text).stdout


def get_advice(installation, text):
    return {item["kind"]: item["text"] for item in explain_json(installation, text)["advice"]}


def format_table(*rows):
    return "\n".join(rows) + "\n"


def replay_events(installation, *texts, **options):
    return installation.run_json("replay", "-", input="".join(texts), **options)


def list_kinds(events):
    return [event["event"] for event in events]


USAGE_HEADER = "JobID|State|ExitCode|Elapsed|ReqMem|MaxRSS|NNodes|NTasks|AllocCPUS|TotalCPU"


def test_memory_advice_covers_the_only_measured_node(installation):
    table = format_table(
        USAGE_HEADER,
        "5|COMPLETED|0:0|01:00:00|100Gn||10||40|04:00:00",
        "5.batch|COMPLETED|0:0|01:00:00|100Gn|20G|1|1|4|04:00:00",
    )
    advice = get_advice(installation, table)
    assert "20G of 100G per node" in advice["memory"] and "--mem=30G" in advice["memory"]
    assert "1 of its 10 nodes" in advice["cpu"]


def test_memory_advice_counts_the_tasks_on_one_node(installation):
    table = format_table(
        USAGE_HEADER, "5|COMPLETED|0:0|01:00:00|100Gn||4||8|08:00:00", "5.0|COMPLETED|0:0|01:00:00||10G|4|8|8|08:00:00"
    )
    assert "--mem=30G" in get_advice(installation, table)["memory"]


def test_largest_task_times_task_count_is_not_shown_above_the_limit(installation):
    table = format_table(
        USAGE_HEADER,
        "5|COMPLETED|0:0|01:00:00|64G||1||32|32:00:00",
        "5.batch|COMPLETED|0:0|01:00:00||5M|1|1|32|00:00:01",
        "5.0|COMPLETED|0:0|01:00:00||20G|1|32|32|32:00:00",
    )
    output = explain_text(installation, table)
    assert "64G" in output and "of 64G" not in output and "--mem" not in output


def test_out_of_memory_limit_is_per_node(installation):
    result = explain_json(installation, build_capture(1, "OUT_OF_MEMORY", tres="cpu=4,mem=16G,node=4", node="n[1-4]"))
    assert "4G per node" in result["diagnosis"]["summary"] and "--mem=8G" in result["advice"][0]["text"]


@pytest.mark.parametrize(
    ("cpu_time", "memory", "has_advice"), [("00:00.004", "", True), ("00:00:00", "1M", True), ("00:00:00", "", False)]
)
def test_idle_cpus_get_advice_if_usage_was_measured(installation, cpu_time, memory, has_advice):
    table = format_table(
        USAGE_HEADER,
        f"5|COMPLETED|0:0|00:05:20|1G||1||6|{cpu_time}",
        f"5.batch|COMPLETED|0:0|00:05:20||{memory}|1|1|6|{cpu_time}",
    )
    assert ("Ask for 1," in get_advice(installation, table).get("cpu", "")) == has_advice


@pytest.mark.parametrize(
    "text",
    [
        format_table("JobID|State|ExitCode", "5|PENDING|0:0"),
        json.dumps({"jobs": [{"job_id": 5, "state": {"current": ["PENDING"], "reason": "None"}}]}),
        build_capture(5, "PENDING", reason="Cleaning", after=7200),
        build_capture(5, "PENDING", reason="BeginTime", after=7200),
        build_capture(5, "PENDING", reason="Prolog_failed_on_n1"),
    ],
    ids=["table", "json", "transient", "past begin time", "free text"],
)
def test_start_is_not_promised_without_evidence(installation, text):
    hint = explain_json(installation, text)["diagnosis"]["hint"]
    assert "by itself" not in hint and "squeue" in hint


@pytest.mark.parametrize(
    ("reason", "cause"),
    [
        ("Reservation_course_is_invalid", "never-starts"),
        ("ReqNodeNotAvail,_UnavailableNodes:", "queue-wait"),
        ("PartitionCpuLimit", "never-starts"),
        ("HRESDisabled", "nodes-unavailable"),
    ],
)
def test_pending_reason_has_its_cause(installation, reason, cause):
    assert explain_json(installation, build_capture(5, "PENDING", reason=reason))["diagnosis"]["cause"] == cause


def test_configuring_job_is_explained(installation):
    assert "booting" in explain_text(installation, build_capture(5, "CONFIGURING"))


def test_timeout_before_the_limit_is_not_attributed_to_the_limit(installation):
    result = explain_json(installation, build_capture(5, "TIMEOUT", run_time=63, limit=36000))
    assert "before its own time limit of 10 h" in result["diagnosis"]["summary"] and result["advice"] == []


def test_unread_log_is_reported_as_unread(installation):
    summary = explain_json(installation, build_capture(5, exit="1:0"))["diagnosis"]["summary"]
    assert "log was not read" in summary and "cannot tell why" not in summary


def test_array_bitmap_is_decoded(installation):
    job = {"job_id": 5, "array": {"job_id": 5, "task": "0xF08A"}, "state": {"current": ["CANCELLED"]}}
    assert explain_json(installation, json.dumps({"jobs": [job]}))["job"]["array_task_id"] == "1,3,7,12-15"


def test_failed_step_is_found_without_a_derived_exit_column(installation):
    steps = ["5.batch|COMPLETED|0:0", "5.0|CANCELLED|0:11", "5.1|CANCELLED|0:15"]
    table = format_table("JobID|State|ExitCode", "5|COMPLETED|0:0", *steps)
    assert explain_json(installation, table)["diagnosis"]["cause"] == "crash"


@pytest.mark.parametrize("next_rows", [[], ["5|PENDING|0:0"]])
def test_exit_code_of_a_requeued_run_is_shown(installation, next_rows):
    assert "exit code 3" in explain_text(
        installation, format_table("JobID|State|ExitCode", "5|REQUEUED|3:0", *next_rows)
    )


@pytest.mark.parametrize("is_one_line", [False, True])
def test_values_keep_their_spaces(installation, is_one_line):
    text = build_record(5, user="ann lee", account="deep learning", partition="big mem").replace("-09T", "-09 ")
    text = " ".join(text.split()) + "\n" if is_one_line else text
    [event] = replay_events(installation, text)
    assert [event["job"][key] for key in ["user", "account", "partition"]] == ["ann lee", "deep learning", "big mem"]
    assert event["id"] == replay_events(installation, build_record(5))[0]["id"]


def test_excerpt_without_exit_code_is_explained(installation):
    result = explain_json(
        installation, "JobId=5 JobName=train\n   JobState=TIMEOUT Reason=TimeLimit Dependency=(null)\n"
    )
    assert (result["job"]["exit_code"], result["diagnosis"]["cause"]) == (None, "time-limit")


@pytest.mark.parametrize("user_id", ["****", "****(****)"])
def test_redacted_user_is_unknown(installation, user_id):
    assert explain_json(installation, build_record(5).replace("nobody-here(4242)", user_id))["job"]["user"] is None


def test_requeue_in_the_repeated_hour_is_reported(installation):
    def build_capture_at(state, captured, submit_time, restarts):
        text = build_record(5, state, restarts=restarts).replace("2026-07-09T12:00:00", f"2026-10-25T{submit_time}")
        return f"JOB DETAILS FOR JOB 5\n\ncaptured Sun Oct 25 {captured} 2026\n\n{text}"

    first_run = build_capture_at("RUNNING", "02:55:00 CEST", "02:50:00", 0)
    second_run = build_capture_at("FAILED", "02:20:00 CET", "02:10:00", 1)
    events = replay_events(
        installation, first_run, second_run, first_run, second_run, env={"TZ": "CET-1CEST,M3.5.0,M10.5.0/3"}
    )
    assert list_kinds(events) == ["started", "requeued", "failed"]


def test_later_capture_corrects_a_forged_terminal_state(installation):
    real_failure = build_capture(5, run_time=600)
    events = replay_events(
        installation, build_capture(5, "RUNNING", run_time=5), build_capture(5, "COMPLETED"), real_failure, real_failure
    )
    assert list_kinds(events) == ["started", "completed", "failed"]


def test_cancelled_pending_tasks_are_counted(installation):
    tasks = [build_record(job, "COMPLETED", array=(7, task)) for job, task in [(7, 3), (8, 1), (9, 2)]]
    events = replay_events(
        installation, build_capture(7, "PENDING", array=(7, "1-10"), after=10), build_header(7), *tasks
    )
    assert list_kinds(events) == ["completed"] * 3 + ["cancelled"]
    assert events[-1]["job"]["array_task_id"] == "4-10"


@pytest.mark.parametrize(("state", "expected_notifiers"), [("NODE_FAIL", ["hook"]), ("PREEMPTED", [])])
def test_mail_type_fail_covers_a_requeue_after_node_failure(installation, state, expected_notifiers):
    installation.configure(notifier={"hook": HOOK}, rule=[{"requested": True, "notify": "hook"}])
    installation.append(build_capture(5, "RUNNING", mail=("ann@example.org", "FAIL")))
    table = installation.directory / "sacct.txt"
    table.write_text(format_table("JobID|State|ExitCode", f"5|{state}|0:0", "5|PENDING|0:0"))
    [requeue] = [
        event for event in installation.run_json("replay", installation.capture, table) if event["event"] == "requeued"
    ]
    assert requeue["notify"] == expected_notifiers


def test_incident_for_a_down_node_names_its_jobs_and_advises_no_drain(installation):
    failures = [
        build_capture(job, "NODE_FAIL", user=f"user-{job}", submitted=SUBMIT_TIME + timedelta(seconds=job))
        for job in [1, 2, 3]
    ]
    diagnosis = replay_events(installation, *failures)[-1]["diagnosis"]
    assert "`n1` went down" in diagnosis["summary"] and "`1`, `2`, `3`" in diagnosis["summary"]
    assert "DRAIN" not in diagnosis["hint"]
