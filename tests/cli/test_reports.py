"""`list` and `report` from a watcher's store, and what each role sees through the socket."""

import csv
import io
import json
import sqlite3
from datetime import timedelta
from html.parser import HTMLParser

import pytest

from support.host import CURRENT_USER, Clock, write_user_file
from support.installation import ROOT, run_watch_once, wait_until
from support.records import SUBMIT_TIME, build_capture

GPU_TRES = "cpu=4,mem=8G,node=2,gres/gpu=2"


@pytest.fixture
def clock(installation):
    return Clock(installation.configure(), "2026-07-10T12:00:00+00:00")


def read_report(installation, *arguments):
    return [json.loads(line) for line in installation.run("report", "--format", "json", *arguments).stdout.splitlines()]


def read_rows(installation, key, *arguments, columns=("job_count", "failed_count", "cpu_hours", "gpu_hours")):
    return {row[key]: [row[column] for column in columns] for row in read_report(installation, "--by", key, *arguments)}


def build_mixed_jobs():
    return [
        build_capture(1, "COMPLETED", user="ann-x", run_time=3600, tres=GPU_TRES, node="g[1-2]", memory="2G"),
        build_capture(2, user="ann-x", run_time=1800, tres=GPU_TRES, node="g[2-3]", partition="gpu"),
        build_capture(3, "TIMEOUT", user="ben-x", run_time=3600, account="other"),
        build_capture(4, "CANCELLED", user="ben-x", run_time=900),
        build_capture(5, "RUNNING", user="ben-x"),
        build_capture(6, "PENDING", user="ann-x"),
    ]


def test_totals_by_each_key(installation, clock):
    run_watch_once(installation, *build_mixed_jobs())
    assert read_rows(installation, "user") == {"ann-x": [2, 1, 6, 3], "ben-x": [2, 1, 1.25, 0]}
    assert read_rows(installation, "account") == {"lab": [3, 1, 6.25, 3], "other": [1, 1, 1, 0]}
    assert read_rows(installation, "partition") == {"gpu": [1, 1, 2, 1], "main": [3, 1, 5.25, 2]}
    assert read_rows(installation, "cause") == {"command-not-found": [1, 1, 2, 1], "time-limit": [1, 1, 1, 0]}
    nodes = {"g1": [1, 0, 2, 1], "g2": [2, 1, 3, 1.5], "g3": [1, 1, 1, 0.5], "n1": [2, 1, 1.25, 0]}
    assert read_rows(installation, "node") == nodes
    assert read_rows(installation, "user", "--account", "other") == {"ben-x": [1, 1, 1, 0]}
    assert read_rows(installation, "user", "--since", "1h") == {}
    total = read_report(installation, "--user", "ann-x")[0]
    assert (total["section"], total["gpu_hours_lost"], total["cpu_hours_unused"]) == ("total", 1, None)
    assert (total["memory_gib_hours"], total["memory_gib_hours_unused"]) == (12, 6)
    lines = installation.run("report", "--by", "user").stdout.split("\n\n")[1].splitlines()
    assert lines[1].split()[:3] == ["ann-x", "2", "1"] and len({len(line) for line in lines}) == 1


def test_list_has_ended_then_live_jobs(installation, clock):
    run_watch_once(installation, *build_mixed_jobs())
    assert [(job["id"], job["state"], job["cause"]) for job in installation.run_json("list")] == [
        ("4", "CANCELLED", "cancelled"),
        ("2", "FAILED", "command-not-found"),
        ("1", "COMPLETED", None),
        ("3", "TIMEOUT", "time-limit"),
        ("5", "RUNNING", None),
        ("6", "PENDING", "queue-wait"),
    ]
    assert [job["id"] for job in installation.run_json("list", "--failed", "--user", "ben-x")] == ["3"]
    run_watch_once(installation, build_capture(7, run_time=10), build_capture(8, run_time=20))
    limited = installation.run("list", "--failed", "--limit", 1)
    assert "time-limit: " in limited.stdout and "command-not-found" not in limited.stdout
    assert "only the latest 1" in limited.stderr


def test_corrected_and_repeated_endings_count_once(installation, clock):
    run_watch_once(installation, build_capture(1, run_time=3600), build_capture(1, run_time=3600, memory="1G"))
    assert read_rows(installation, "account") == {"lab": [1, 1, 1, 0]}
    run_watch_once(installation, build_capture(1, "COMPLETED", run_time=7200))
    assert read_rows(installation, "account") == {"lab": [1, 0, 2, 0]}


def test_requeued_job_counts_once_with_the_hours_of_every_run(installation, clock):
    resubmitted = SUBMIT_TIME + timedelta(hours=2)
    second_run = build_capture(1, "COMPLETED", run_time=1800, restarts=1, submitted=resubmitted)
    run_watch_once(installation, build_capture(1, "RUNNING", run_time=3600), second_run)
    assert read_rows(installation, "account", columns=["job_count", "requeue_count", "cpu_hours"]) == {
        "lab": [1, 1, 1.5]
    }


def test_totals_outlive_keep(installation, clock):
    run_watch_once(installation, *build_mixed_jobs()[:4])
    read_totals = lambda: [row for row in read_report(installation, "--since", "90d") if "job_count" in row]  # noqa: E731
    before = read_totals()
    clock.advance(20 * 86400)
    installation.run("watch", "--once")
    assert installation.run_json("list", "--since", "90d") == [] and read_totals() == before
    with sqlite3.connect(installation.state / "jobherald.db") as store:
        assert store.execute("SELECT count(*) FROM job_errors").fetchone() == (0,)


def test_jobs_of_a_format_1_store_are_reported(installation, clock):
    installation.state.mkdir()
    dump = (ROOT / "tests/fixtures/store-1.sql").read_text()
    with sqlite3.connect(installation.state / "jobherald.db") as store:
        store.executescript(dump)
        failures = store.execute("SELECT count(*) FROM events WHERE json_extract(body, '$.kind') = 'failed'").fetchone()
    assert read_report(installation, "--since", "365d")[0]["failed_count"] == failures[0] > 0


class TagCollector(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text_in_every_format(installation, clock):
    installation.configure(logs={"min_uid": 0})
    line = '=HYPERLINK("x"),<script>alert(1)</script>'
    log = write_user_file(installation.directory / "job.out", f"{line}\n")
    fields = {"user": CURRENT_USER, "exit": "3:0", "log": log, "name": "a\x1b[31m\u202eb", "account": "@<img>"}
    run_watch_once(installation, build_capture(1, **fields))
    rows = list(csv.DictReader(io.StringIO(installation.run("report", "--format", "csv").stdout)))
    assert [row["text"] for row in rows if row["section"] == "undiagnosed_line"] == [f"'{line}"]
    assert [row["account"] for row in rows if row["section"] == "account"] == ["'@<img>"]
    page = TagCollector(installation.run("report", "--format", "html").stdout)
    assert line in page.text and "svg" in page.tags and not page.tags & {"script", "img", "link"}
    for arguments in [["list"], ["list", "--json"], ["report"]]:
        assert not set(installation.run(*arguments).stdout) & {"\x1b", "\u202e"}


def test_group_digest_has_totals_per_user(installation, clock, sink):
    rule = {"on": ["completed", "failed", "cancelled"], "notify": "lab", "digest": "weekly"}
    installation.configure(notifier={"lab": sink.settings}, rule=[rule])
    run_watch_once(installation, *build_mixed_jobs())
    digest = installation.run("digest").stdout
    assert "`ann-x`: 2 jobs, 1 failed, 3.0 GPU hours, 6.0 CPU hours" in digest and "`ben-x`: 2 jobs, 1 failed" in digest


@pytest.mark.root
def test_users_and_help_desk_see_only_what_they_may(installation, clock, create_installation, users):
    watcher = installation.configure(helpdesk={"groups": ["no-such-group", "carol"]}).start_watcher()
    logs = {2: "job.sh: line 1: bobs_tool: command not found\n", 3: "bobs last words\n"}
    for job, text in logs.items():
        log = write_user_file(installation.directory / f"{job}.out", text, "bob")
        installation.append(build_capture(job, user="bob", exit="127:0" if job == 2 else "3:0", log=log))
    installation.append(build_capture(1, user="alice"), build_capture(4, "RUNNING", user="bob"))
    wait_until(lambda: len(installation.run_json("list")) == 4)

    outputs = {}
    for name, expected_jobs in {"alice": "1", "bob": "234", "carol": "1234"}.items():
        client = create_installation(name, name)
        write_user_file(client.site_file, f'socket = "{installation.directory}/control.sock"\n', mode=0o644)
        client.env["JOBHERALD_CLOCK_FILE"] = str(clock.file)
        assert [job["id"] for job in client.run_json("list")] == list(expected_jobs)
        assert read_report(client)[0]["job_count"] == len(expected_jobs.rstrip("4"))
        commands = [["list", "--user", "bob"], ["report", "--user", "bob"], ["history", 2], ["history", 3]]
        outputs[name] = [client.run(*command, status=None).stdout for command in commands]
    assert not any("command-not-found" in output for output in outputs["alice"])
    assert all("bobs_tool" in output for output in outputs["bob"][:3]) and "bobs last words" in outputs["bob"][1]
    assert all("command-not-found" in output for output in outputs["carol"][:3])
    assert "bobs" not in "".join(outputs["alice"] + outputs["carol"])
    assert watcher.log.count("query by help desk member carol") == watcher.log.count("query by") == 6
