"""Tests without a real Slurm: saved tables and JSON, slurmrestd's token, the MailProg spool, and failing commands."""

import json
import re
import subprocess

import pytest

from support.installation import ROOT
from support.records import build_record
from support.scripted_slurm import ScriptedSlurm
from support.services_http import HttpService, Response
from support.slurm_cluster import format_job_id

FIXTURES = ROOT / "tests/fixtures/slurm"


def read_fixture(name):
    return (FIXTURES / name).read_text()


@pytest.fixture
def parse_jobs(installation):
    """A function that returns the id and the given `keys` of each job in `text`."""

    def parse_jobs(text, *keys):
        jobs = [result["job"] for result in installation.run_json("why", "--record", "-", input=text)]
        return [(format_job_id(job), *(job[key] for key in keys)) for job in jobs]

    return parse_jobs


@pytest.fixture
def explain_record(installation):
    return lambda text: installation.run("why", "--record", "-", input=text).stdout


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("array-cancelled-pending", [("204_1-5", "held", "CANCELLED", 0)]),
        ("cancelled-no-time-limit", [("206", "nolimit", "CANCELLED", 0)]),
        ("name-comma", [("207", "1,2-R-ligand-Cu2+", "FAILED", 1)]),
        ("srun-no-stdout", [("220", "interactive", "COMPLETED", 0)]),
        ("array-mixed", [(f"203_{n}", "sweep", *(("FAILED", 1) if n == 3 else ("COMPLETED", 0))) for n in range(1, 6)]),
    ],
)
def test_sacct_table_variants_parse_identically(parse_jobs, name, expected):
    text = read_fixture(f"{name}.sacct")
    for saved in (
        text,
        "\ufeff" + text.replace("\n", "\r\n"),
        f"$ sacct -P -o JobID,State | head\n{text}$ ",
        text.replace("\n", "|\n"),
        text.replace("|", ";"),
        text.replace("|", "\t"),
        re.sub("(?m)^", "    ", text),
    ):
        assert parse_jobs(saved, "name", "state", "exit_code") == expected, saved


def test_default_padded_sacct_table_is_parsed(parse_jobs):
    text = """\
JobID           JobName  Partition    Account  AllocCPUS      State ExitCode
------------ ---------- ---------- ---------- ---------- ---------- --------
12             my tests       main        lab          1 CANCELLED+      0:0
12.batch          batch                   lab          1  CANCELLED     0:15
1234567_12   long-name+       main        lab          1 OUT_OF_ME+    0:125
1234567_12.+      batch                   lab          1 OUT_OF_ME+    0:125
"""
    expected = [("12", "my tests", "CANCELLED", 15), ("1234567_12", "long-name+", "OUT_OF_MEMORY", 125)]
    for margin in ["", "    ", "> "]:
        assert parse_jobs(re.sub("(?m)^", margin, text), "name", "state", "signal") == expected


PADDED_TABLE = """\
JobID           JobName      State ExitCode
------------ ---------- ---------- --------
12345678_123      sweep  CANCELLED      0:0
12345678_12+      batch  CANCELLED     0:15
12345678_12+      sweep     FAILED      1:0
12345678_12+      batch     FAILED      1:0
"""


@pytest.mark.parametrize("text", [PADDED_TABLE, re.sub(" +", " ", PADDED_TABLE)], ids=["padded", "without its padding"])
def test_truncated_id_is_not_taken_for_another_job(installation, parse_jobs, text):
    assert parse_jobs(text, "state", "signal") == [("12345678_123", "CANCELLED", 15)]
    assert "id is truncated" in installation.run("why", "--record", "-", input=text).stderr


def test_diagnosis_claims_nothing_from_missing_columns(explain_record):
    assert "never ran" not in explain_record("JobID|State|ExitCode\n5|CANCELLED|0:0\n")
    assert "never ran" in explain_record("JobID|State|ExitCode|Elapsed\n5|CANCELLED|0:0|00:00:00\n")
    assert "prints 255 as 127" in explain_record("JobID|State|ExitCode\n5|FAILED|127:0\n")


def test_oom_component_determines_the_cause(explain_record):
    text = explain_record("JobID|State|ExitCode|Elapsed\n5+0|FAILED|1:0|00:01:00\n5+1|OUT_OF_MEMORY|0:125|00:01:00\n")
    assert "memory" in text.splitlines()[0]


def test_delimiter_in_free_text_shifts_no_column(parse_jobs):
    text = "JobID|Constraints|State|JobName|ExitCode\n1|a100|v100|FAILED|x|2:0\n2||FAILED|a|COMPLETED|0:0|3:0\n"
    assert parse_jobs(text, "name", "state", "exit_code") == [
        ("1", "x", "FAILED", 2),
        ("2", "a|COMPLETED|0:0", "FAILED", 3),
    ]


def test_heterogeneous_job_is_one_message(explain_record):
    text = explain_record(read_fixture("het-job.sacct"))
    assert text.count("Job ") == 1 and "Component 1" in text


def test_memory_is_largest_step_total(explain_record):
    rows = ["JobID|MaxRSS|NTasks|ReqMem|State", "5|||1000M|COMPLETED", "5.batch|20M|1||COMPLETED"]
    rows += ["5.0|100M|2||COMPLETED", "5.1|95M|10||COMPLETED"]
    assert "950M of 1000M" in explain_record("\n".join(rows))


def test_missing_state_column_gives_null_state(parse_jobs, explain_record):
    text = "JobID|AllocTRES\n7|cpu=2,gres/gpu:a100_1g.5gb=2,gres/gpu=2,mem=8G,node=1\n"
    assert parse_jobs(text, "gpus", "state") == [("7", 2, None)]
    assert explain_record(text).startswith("Job 7 has no state in this record")


def test_finished_scrontab_run_has_exit_code(installation):
    events = installation.run_json("replay", FIXTURES / "scrontab.scontrol")
    assert [(event["event"], event["job"]["exit_code"]) for event in events] == [("started", 0), ("failed", 3)]


@pytest.mark.parametrize("version", ["22.05", "24.11"])
def test_controller_and_accounting_json_are_parsed(parse_jobs, explain_record, version):
    keys = "name", "user", "state", "reason", "exit_code", "signal"
    ((_, *values),) = parse_jobs(read_fixture(f"controller-{version}.json"), *keys)
    assert values == ["exit-127", "alice", "FAILED", "NonZeroExitCode", 127, 0]
    accounting_json = read_fixture(f"accounting-{version}.json")
    assert sorted(job[1:] for job in parse_jobs(accounting_json, "state", "signal")) == [
        ("CANCELLED", 15),
        ("FAILED", 0),
    ]
    assert "`root` asked for that" in explain_record(accounting_json)


def test_json_with_errors_is_rejected_only_without_jobs(installation, parse_jobs):
    reply = json.loads(read_fixture("controller-24.11.json"))
    errors = [{"description": "Unable to contact slurm controller"}]
    assert (
        len(parse_jobs(json.dumps(reply | {"errors": errors})))
        == len(parse_jobs(json.dumps(reply | {"errors": None})))
        == 1
    )
    failed = json.dumps(reply | {"errors": errors, "jobs": []})
    assert "Unable to contact" in installation.run("why", "--record", "-", input=failed, status=1).stderr


class Slurmrestd(HttpService):
    """A mock of API v0.0.42 without accounting. Debian's slurmrestd has no JWT plugin, so it accepts no token."""

    def __init__(self):
        super().__init__()
        self.token, self.reply = self.secret, json.loads(read_fixture("controller-24.11.json"))

    def handle_request(self, request):
        assert request.method == "GET" and request.headers["X-SLURM-USER-NAME"] == "alice"
        if request.headers["X-SLURM-USER-TOKEN"] != self.token:
            return Response(401, "Authentication failure")
        return (
            Response(200, self.reply)
            if request.path == "/slurm/v0.0.42/jobs"
            else Response(404, "Unable find requested URL")
        )


def test_slurmrestd_token_is_reread_and_errors_mark_no_job_lost(installation, start_mock, hook):
    slurm, token = start_mock(Slurmrestd), installation.directory / "token"
    token.write_text(f"SLURM_JWT={slurm.token}\n")
    source = {"url": slurm.url, "token": {"file": str(token)}, "token_user": "alice", "users": "all", "interval": "1s"}
    installation.configure(
        source=[{"type": "slurmrestd"} | source],
        notifier={"hook": hook.settings},
        rule=[{"on": ["failed", "lost"], "notify": "hook"}],
    )
    terminal_reply, (job,) = slurm.reply, slurm.reply["jobs"]
    slurm.reply = terminal_reply | {"jobs": [job | {"job_state": ["RUNNING"]}]}
    watcher = installation.start_watcher()
    slurm.token = "renewed"
    watcher.wait_for_log("check the source's token")
    token.write_text("renewed")
    watcher.wait_for_log("can be read again")
    watcher.stop()
    assert slurm.secret not in watcher.log

    for status, reply in [(200, {"jobs": [], "errors": [{"error": "down"}]}), (500, ""), (200, "<html>"), (200, {})]:
        slurm.scripted_responses.append(Response(status, reply))
        assert "slurmrestd" in installation.run("watch", "--once", status=1).stderr
    # The exit code of a COMPLETING job may still change.
    slurm.reply = terminal_reply | {"jobs": [job | {"job_state": ["FAILED", "COMPLETING"]}]}
    installation.run("watch", "--once")
    assert hook.messages == []
    slurm.reply = terminal_reply
    installation.run("watch", "--once")
    assert [event["event"] for post in hook.messages for event in post.raw["events"]] == ["failed"]


def test_editing_users_skips_no_previously_watched_job(installation, hook):
    slurm = ScriptedSlurm(installation.directory)

    def poll_failed_jobs(users, *records):
        rule = {"on": "failed", "notify": "hook"}
        installation.configure(source=[slurm.source | {"users": users}], notifier={"hook": hook.settings}, rule=[rule])
        slurm.set_records(*records)
        installation.run("watch", "--once")
        return [event["job"]["id"] for post in hook.messages for event in post.raw["events"]]

    assert poll_failed_jobs(["root"], build_record(1, "RUNNING", user="root")) == []
    assert sorted(
        poll_failed_jobs(
            "all", build_record(1, user="root"), build_record(2, user="root"), build_record(3, user="newcomer")
        )
    ) == ["1", "2"]


@pytest.fixture
def invoke_mail_prog(installation, relay):
    """Configures a site with an empty queue, and returns a function that invokes its MailProg."""
    spool, bin_dir = installation.directory / "spool", installation.directory / "bin"
    spool.mkdir(0o700)
    bin_dir.mkdir()
    (bin_dir / "jobherald-mail").symlink_to(installation.binary)
    installation.site_file.write_text(f'mail_spool = "{spool}"\n')
    (bin_dir / "squeue").write_text("#!/bin/sh\n")
    (bin_dir / "squeue").chmod(0o755)
    source = {"type": "slurm", "users": "all", "bin_dir": str(bin_dir)}
    installation.configure(source=[source], smtp=relay.smtp, rule=[{"requested": True, "notify": "owner"}])

    def invoke(subject, address, **variables):
        env = {f"SLURM_JOB_{name}": value for name, value in variables.items()} | {
            "JOBHERALD_SITE": installation.site_file
        }
        subprocess.run([bin_dir / "jobherald-mail", "-s", subject, address], env=env, check=True)

    return invoke


END_MAIL_VARIABLES = {
    "ID": "7",
    "USER": "alice",
    "NAME": "rerun_Failed_samples",
    "MAIL_TYPE": "Ended",
    "STATE": "COMPLETED",
}


def test_spool_entry_for_purged_job_is_trusted_except_subject(installation, relay, invoke_mail_prog):
    for _ in range(2):
        invoke_mail_prog("Slurm Job_id=8 Name=x Failed, FAILED, ExitCode 1", "a@example.org,b", **END_MAIL_VARIABLES)
        (installation.directory / "spool/0.call").write_text("not a call")
        installation.run("watch", "--once")
    assert sorted(mail.channel for mail in relay.messages) == ["a@example.org", "b@example.org"]
    assert {mail.raw["Subject"] for mail in relay.messages} == {"Job 7 rerun_Failed_samples completed"}
    assert [path.name for path in (installation.directory / "spool").iterdir()] == ["0.bad"]


def test_world_writable_spool_is_ignored(installation, relay, invoke_mail_prog):
    invoke_mail_prog("subject", "a@example.org", **END_MAIL_VARIABLES)
    (installation.directory / "spool").chmod(0o777)
    assert "could be forged" in installation.run("watch", "--once").stderr
    assert relay.messages == []


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ("exec sleep 600", "did not answer in time"),
        ("echo 'squeue: error: Invalid user: x' >&2", "Invalid user"),
        ("echo 'JOBID PARTITION NAME USER ST'; echo '1 main train ann R'", "not a list of jobs"),
        ("{real} | head -c -9", "truncated"),
    ],
)
def test_invalid_squeue_output_marks_no_job_lost(installation, hook, script, error):
    slurm = ScriptedSlurm(installation.directory)
    installation.configure(
        source=[slurm.source], notifier={"hook": hook.settings}, rule=[{"on": "lost", "notify": "hook"}]
    )
    slurm.set_records(build_record(1, "RUNNING"), build_record(2, "RUNNING"))
    installation.run("watch", "--once")
    squeue = slurm.directory / "squeue"
    real = squeue.rename(installation.directory / "squeue")
    for name in ["records", "options", "calls"]:
        (installation.directory / name).symlink_to(slurm.directory / name)
    squeue.write_text(f"#!/bin/sh\n{script.format(real=real)}\n")
    squeue.chmod(0o755)
    assert error in installation.run("watch", "--once", status=1).stderr
    assert hook.messages == []
