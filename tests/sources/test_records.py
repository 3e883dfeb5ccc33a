"""Record parsing: the formats that sites write and users paste, and errors for malformed records."""

import gzip
import re
import textwrap

import pytest

from support.installation import CAPTURES
from support.records import build_capture, build_header, build_record
from support.snapshots import FIXTURES

REAL_CAPTURE = (CAPTURES / "failed-exit-1.txt").read_text()
#: The last record of a real run, as `scontrol show job -d` printed it.
PLAIN_RECORD = "JobId=" + (FIXTURES / "scenarios/exit-127.txt").read_text().rpartition("\nJobId=")[2]


@pytest.fixture(autouse=True)
def configure_installation(installation):
    installation.configure()


def replay_without_warnings(installation, text):
    result = installation.run("replay", "-", input=text)
    assert result.stderr == ""
    return installation.run_json("replay", "-", input=text)


def summarize_events(events):
    return [f"{event['job']['id']} {event['event']}" for event in events]


def map_lines(transform):
    return lambda text: "\n".join(map(transform, text.split("\n")))


def build_wrapper(width):
    return lambda text: textwrap.fill(text, width, break_long_words=False, break_on_hyphens=False)


def join_lines(text):
    return " ".join(text.split()) + "\n"


COMMON_VARIANTS = {
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "a byte-order mark": lambda text: "\ufeff" + text,
    "no line break at the end": str.rstrip,
    "spaces at each line's end": map_lines(lambda line: line + "  "),
    "indented": map_lines(lambda line: "\t" + line),
    "no indentation": map_lines(str.lstrip),
    "non-breaking indentation": lambda text: text.replace("\n   ", "\n\xa0\xa0 "),
    "quoted twice": map_lines(lambda line: "> > " + line),
    "commented out": map_lines(lambda line: "# " + line),
    "in an email": lambda text: f"Hello,\n\n```\n[me@login ~]$ scontrol show job 15\n{text}\n```\nThanks!\n",
}
CAPTURE_VARIANTS = {
    "no banner": lambda text: text.replace("UCT HPC cluster", ""),
    "a banner on its own lines": lambda text: text.replace("UCT HPC cluster", "\n==== Große Halle ====\n(node 1)\n\n"),
    "no blank lines": lambda text: re.sub("\n+", "\n", text),
    "with the UserId key": lambda text: text.replace("\nusrone001(", "\n   UserId=usrone001("),
    "no full name": lambda text: text.replace(" First User", ""),
    "a full name with brackets": lambda text: text.replace("First User", "Zoë O'Neil (Physics), Jr."),
    "truncated numbers in the usage block": lambda text: text.replace(
        "AveDiskRead=710299516", "AveDiskRead=11516204802+"
    ),
    "a twelve-hour clock": lambda text: re.sub(r"Sun Jun 28 00(\S+) SAST 2026", r"Sun 28 Jun 2026 12\1 AM SAST", text),
    "unknown keys": lambda text: text.replace("   Power=", "   Power= Mood=fine\n   New:Key/x=1"),
}
PASTE_VARIANTS = {
    "on one line": join_lines,
    "without -d": lambda text: re.sub(r" +(DerivedExitCode|JOB_GRES|Nodes)=.*\n", "", text),
    "on the prompt's line": lambda text: "$ scontrol show job 15 " + text,
    "in markup": lambda text: f"<pre>{text}</pre>",
    "with bold keys": lambda text: re.sub(r"(JobState=\S+ Reason=\S+|(?<= )ExitCode=\S+)", r"**\1**", text),
    "double-spaced": lambda text: text.replace("\n", "\n\n"),
    "wrapped by a mail program": map_lines(build_wrapper(50)),
    **{
        f"rewrapped at {width}": lambda text, width=width: build_wrapper(width)(join_lines(text))
        for width in [40, 72, 132]
    },
    "as Slurm 14.03 prints it": lambda text: text.replace("JobName=", "Name=").replace("OverSubscribe", "Shared"),
    "with its script, from -dd": lambda text: text.rstrip() + "\n   BatchScript=\n#!/bin/sh\nstdout=x\nexit 1\n",
    "as Slurm 22.05 prints it": lambda text: re.sub(" +ReqTRES=.*\n", "", text).replace("AllocTRES", "TRES"),
    "as Slurm 25.11 prints it": lambda text: text.replace("   UserId", "   SLUID=s5K1KKYAYG5D00\n   UserId").replace(
        "   WorkDir", "   SubmitLine=sbatch --export=A=b --wrap x Partition=y\n   WorkDir"
    ),
}


@pytest.mark.parametrize("variant", COMMON_VARIANTS | CAPTURE_VARIANTS)
def test_capture_variants_give_same_events(installation, variant):
    changed = (COMMON_VARIANTS | CAPTURE_VARIANTS)[variant](REAL_CAPTURE + "\n")
    assert changed != REAL_CAPTURE + "\n"
    assert replay_without_warnings(installation, changed) == installation.run_json(
        "replay", CAPTURES / "failed-exit-1.txt"
    )


@pytest.mark.parametrize("variant", COMMON_VARIANTS | PASTE_VARIANTS)
def test_plain_output_variants_give_same_event(installation, variant):
    changed = (COMMON_VARIANTS | PASTE_VARIANTS)[variant](PLAIN_RECORD)
    [event] = replay_without_warnings(installation, changed)
    assert changed != PLAIN_RECORD and [event] == installation.run_json("replay", "-", input=PLAIN_RECORD)
    assert (event["job"]["name"], event["job"]["stdout"]) == ("exit-127", "/scratch/lab/slurm-15.out")


def test_missing_job_id_line_uses_header_id_and_script_name(installation):
    job = replay_without_warnings(installation, REAL_CAPTURE)[-1]["job"]
    assert (job["id"], job["name"], job["user"]) == ("963667", "run_train_smoke.sh", "usrone001")


@pytest.mark.parametrize(
    ("sample", "expected_text"), [("1.5G", "1.5G of 4G"), ("1151620480+", "4G asked"), ("0G", "4G asked")]
)
def test_truncated_memory_sample_is_ignored(installation, sample, expected_text):
    assert expected_text in installation.run("replay", "-", input=build_capture(1, "RUNNING", memory=sample)).stdout


def test_empty_values_are_null(installation):
    [event] = replay_without_warnings(
        installation, build_capture(1, account="(null)", partition="", node="", name="(null)", script="(null)")
    )
    assert [event["job"][key] for key in ["account", "partition", "nodes", "name"]] == [None] * 4


@pytest.mark.parametrize("zone", ["UTC", "CEST", "PDT", "+0545", "IST", "XYZT"])
def test_wait_time_is_independent_of_time_zone(installation, zone):
    text = build_capture(1, "PENDING", after=7200).replace(" UTC ", f" {zone} ")
    assert "waited 2 h." in installation.run("replay", "-", input=text, env={"TZ": "America/New_York"}).stdout


def test_reason_may_contain_spaces(installation):
    [event] = replay_without_warnings(installation, build_capture(1, "PENDING", reason="launch failed requeued held"))
    assert (event["job"]["reason"], event["diagnosis"]["cause"]) == ("launch_failed_requeued_held", "held")


@pytest.mark.parametrize("separator", ["\n\n", "\n   \n\n", "\n"])
def test_header_may_have_several_records(installation, separator):
    tasks = [build_record(7 + task, array=(7, task)).rstrip() for task in range(3)]
    events = replay_without_warnings(installation, build_header(7) + separator.join(tasks))
    assert [(event["job"]["array_job_id"], event["job"]["array_task_id"]) for event in events] == [
        ("7", str(task)) for task in range(3)
    ]


@pytest.mark.parametrize(
    "scontrol_output", ["", "slurm_load_jobs error: Invalid job id specified\n", "Job 1 not found\n"]
)
def test_header_without_record_marks_active_job_lost(installation, scontrol_output):
    empty_capture = build_header(1, after=500) + scontrol_output
    assert summarize_events(
        replay_without_warnings(installation, build_capture(1, "RUNNING") + empty_capture + empty_capture)
    ) == ["1 started", "1 lost"]
    assert summarize_events(replay_without_warnings(installation, build_capture(1) + empty_capture)) == ["1 failed"]


def test_unreachable_controller_marks_no_job_lost(installation):
    error_capture = (
        build_header(1, after=500) + "slurm_load_jobs error: Unable to contact slurm controller (connect failure)\n"
    )
    assert summarize_events(
        replay_without_warnings(installation, build_capture(1, "RUNNING") + error_capture + build_capture(1, after=600))
    ) == [
        "1 started",
        "1 failed",
    ]


def truncate_after(text, end):
    return text[: text.index(end) + len(end)]


@pytest.mark.parametrize(
    ("malformed", "expected_error"),
    [
        (truncate_after(build_record(2), "JobState=FAI"), "JobState"),
        (truncate_after(build_record(2), "Priority=1") + "\n", "JobState"),
        (truncate_after(build_record(2), "BatchFlag=1") + "\n", "ExitCode"),
        (truncate_after(build_record(2), "ExitCode=12"), "ExitCode"),
        (build_record(2, exit="999:0"), "`999:0`"),
        (build_record("two"), "job id"),
        (build_record(2).split("\n", 3)[3], "first lines"),
    ],
)
def test_malformed_record_is_skipped_and_reported_with_file_and_line(installation, malformed, expected_error):
    before = build_capture(1) + build_header(2)
    installation.append(before, malformed, build_capture(3))
    [warning] = installation.run("replay", installation.capture).stderr.splitlines()
    assert (
        f"{installation.capture}:{before.count(chr(10)) + 1}: skipped a record" in warning and expected_error in warning
    )
    assert summarize_events(installation.run_json("replay", installation.capture)) == ["1 failed", "3 failed"]


def test_invalid_utf8_bytes_are_replaced(installation):
    installation.capture.write_bytes(build_capture(1, name="café").encode("latin-1"))
    assert installation.run_json("replay", installation.capture)[0]["job"]["name"] == "caf\ufffd"


@pytest.mark.parametrize("content", [b"", b"Dear support,\nmy job failed.\n", bytes(range(256)) * 10])
def test_file_without_records_reports_expected_formats(installation, content):
    installation.capture.write_bytes(content)
    error = installation.run("replay", installation.capture, status=1).stderr
    assert str(installation.capture) in error and "JOB DETAILS FOR JOB" in error and "scontrol show job" in error


def test_table_padding_is_ignored(installation):
    table = "JobID|JobName|User|State|ExitCode\n7|train|alice|FAILED|127:0\n"
    assert summarize_events(replay_without_warnings(installation, table)) == ["7 failed"]
    assert replay_without_warnings(installation, table.replace("|", " | ")) == replay_without_warnings(
        installation, table
    )


def test_unparsable_date_warns_once(installation):
    stream = re.sub("captured .*", "captured jeu. 09 juil. 2026", build_capture(1) + build_capture(2))
    assert installation.run("replay", "-", input=stream).stderr.count("date -Iseconds") == 1
    assert summarize_events(installation.run_json("replay", "-", input=stream)) == ["1 failed", "2 failed"]


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [
        ("saved.txt", REAL_CAPTURE.encode("utf-16"), "save it as UTF-8"),
        ("saved.gz", gzip.compress(REAL_CAPTURE.encode()), "gzip -dc"),
        ("saved.txt", REAL_CAPTURE.replace("JobState=", "JobState=\x1b[31m").encode(), "colour codes"),
        ("saved.txt", REAL_CAPTURE.replace(" ", "\xa0").encode(), "non-breaking spaces"),
        ("saved.txt", REAL_CAPTURE.replace("\n", "\r").encode(), "CR alone"),
    ],
    ids=["UTF-16", "compressed", "coloured", "from a web page", "CR"],
)
def test_non_plain_text_file_is_rejected_with_remedy(installation, name, content, remedy):
    (installation.directory / name).write_bytes(content)
    assert remedy in installation.run("replay", installation.directory / name, status=1).stderr


def test_why_prefers_terminal_snapshot_and_reports_lost_job(installation):
    shuffled = build_capture(1, after=500) + build_capture(1, "RUNNING", run_time=5)
    assert installation.run_json("why", "--record", "-", input=shuffled)[0]["job"]["state"] == "FAILED"
    lost_job_stream = build_capture(1, "RUNNING", run_time=5) + build_header(1, after=500)
    assert "has left Slurm" in installation.run("why", "--record", "-", input=lost_job_stream).stderr


def test_completing_job_is_not_reported_as_running(installation):
    assert "is COMPLETING" in installation.run("why", "--record", "-", input=build_record(1, "COMPLETING")).stdout
