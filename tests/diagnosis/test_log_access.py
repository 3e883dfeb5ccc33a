"""Job logs: access control, lookup, diagnosis and the visibility of excerpts."""

import os
import pwd
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from support.host import (
    CURRENT_USER,
    build_home_override_command,
    build_hung_mount_command,
    build_subscription_settings,
    use_mount_namespace,
    write_subscription,
    write_user_file,
)
from support.installation import run_watch_once, wait_until
from support.records import SUBMIT_TIME, build_capture, build_header, build_record
from support.scripted_slurm import ScriptedSlurm
from support.services import Slack
from support.sink import Sink, list_mail_to, list_titles

#: Must appear only in messages that may quote the log.
PRIVATE_MARKER = "confidential_lib"
TRACEBACK = f"Traceback (most recent call last):\nModuleNotFoundError: No module named '{PRIVATE_MARKER}'\n"
MISSING_MODULE = "the Python module that it imports was not found"
TERMINAL_EVENTS = ["completed", "failed"]


@pytest.fixture
def personal(installation, sink):
    """The current user's watcher, which sends completions, failures and incidents to `sink`."""
    rules = [{"on": [*TERMINAL_EVENTS, "incident"], "notify": "sink"}]
    return installation.configure(logs={"min_uid": 0}, notifier={"sink": sink.settings}, rule=rules)


@pytest.fixture
def site(installation, sink, users):
    """Root's watcher. alice and bob subscribe `sink`, so it receives excerpts of their logs."""
    installation.configure(subscriptions=build_subscription_settings(installation, sink))
    for user in ["alice", "bob"]:
        write_subscription(installation, user, notifier={"mine": sink.settings}, rule=[{"notify": "mine"}])
    return installation


def build_failure(job, log, user=CURRENT_USER, **fields):
    return build_capture(job, user=user, log=log, exit="1:0", **fields)


def get_evidence(sink, job):
    return (sink.get_event(job)["diagnosis"]["evidence"] or {}).get("text", "")


def list_marker_presence(messages):
    return [PRIVATE_MARKER in message.text for message in messages]


# Access control


@pytest.mark.root
def test_log_is_read_with_owners_uid_and_supplementary_groups(site, sink):
    home, project = site.directory / "home", site.directory / "project"
    for directory, user, group, mode in [(home, pwd.getpwnam("alice").pw_uid, 0, 0o700), (project, 0, 54321, 0o750)]:
        write_user_file(directory / "job.out", TRACEBACK, "alice")
        os.chown(directory, user, group)
        directory.chmod(mode)
    write_user_file(project / "bob.out", TRACEBACK, "bob")
    groups = write_user_file(
        site.directory / "group", Path("/etc/group").read_text() + "project:x:54321:alice\n", mode=0o644
    )
    use_mount_namespace(site, f"mount --bind {groups} /etc/group")
    run_watch_once(
        site,
        build_failure(1, home / "job.out", "alice"),
        build_failure(2, project / "job.out", "alice"),
        build_failure(3, project / "bob.out", "bob"),
    )
    # bob's log is readable by root, but not by bob.
    assert [PRIVATE_MARKER in get_evidence(sink, job) for job in (1, 2, 3)] == [True, True, False]


@pytest.mark.root
def test_only_owners_regular_file_is_read(site, sink):
    directory = site.directory
    mine, unreadable = (
        write_user_file(directory / "mine", TRACEBACK, "alice"),
        write_user_file(directory / "closed", TRACEBACK, "bob"),
    )
    readable, root_owned = (
        write_user_file(directory / "readable", TRACEBACK, "bob", 0o644),
        write_user_file(directory / "roots", TRACEBACK, "root", 0o644),
    )
    for target in [mine, unreadable, readable]:
        (directory / f"soft-{target.name}").symlink_to(target)
        (directory / f"hard-{target.name}").hardlink_to(target)
    os.mkfifo(directory / "fifo")
    os.mknod(directory / "zeros", 0o20600, os.makedev(1, 5))
    for name in ["fifo", "zeros"]:
        os.chown(directory / name, pwd.getpwnam("alice").pw_uid, -1)
    rejected = [unreadable, readable, root_owned, directory, directory / "fifo", directory / "zeros"]
    rejected += [directory / f"{link}-{target}" for link in ["soft", "hard"] for target in ["closed", "readable"]]
    logs = [*rejected, directory / "soft-mine", directory / "hard-mine"]
    result = run_watch_once(site, *(build_failure(job, log, "alice") for job, log in enumerate(logs, 1)))
    assert [job for job in sink.jobs if get_evidence(sink, job)] == [len(logs) - 1, len(logs)]
    assert len(sink.jobs) == len(logs) and "timed out" not in result.stderr


def test_procfs_file_is_not_read(personal, sink):
    personal.env["WORDS"] = f"\n{TRACEBACK}"
    watcher = personal.start_watcher()
    environment = Path(f"/proc/{watcher.process.pid}/environ")
    copy = write_user_file(personal.directory / "copy", environment.read_text().replace("\0", "\n"))
    personal.append(build_failure(1, environment), build_failure(2, copy))
    wait_until(lambda: sink.jobs == [1, 2])
    assert not get_evidence(sink, 1) and PRIVATE_MARKER in get_evidence(sink, 2)


@pytest.mark.root
def test_system_user_log_is_not_read_and_record_uid_is_ignored(installation, sink, users):
    installation.configure(notifier={"sink": sink.settings}, rule=[{"notify": "sink"}])
    logs = {
        user: write_user_file(installation.directory / f"{user}.out", TRACEBACK, user)
        for user in ["root", "daemon", "bob"]
    }
    bob_uid_suffix = f"({pwd.getpwnam('bob').pw_uid})"
    run_watch_once(
        installation,
        build_failure(1, logs["root"], "root"),
        build_failure(2, logs["daemon"], "daemon"),
        build_failure(3, logs["bob"], "alice").replace("(4242)", bob_uid_suffix),
        build_failure(4, logs["bob"], "nobody-here").replace("(4242)", bob_uid_suffix),
        build_failure(5, logs["bob"], bob_uid_suffix.strip("()")),
        build_failure(6, logs["bob"], "bob"),
    )
    assert [sink.get_event(job)["diagnosis"]["cause"] for job in range(1, 7)] == [*["unknown"] * 5, "missing-package"]


def test_ambiguous_record_does_not_open_log(personal, sink):
    log = write_user_file(personal.directory / "job.out", TRACEBACK)
    run_watch_once(
        personal,
        build_failure(1, log, comment=f"x\n   StdOut={log}\n   StdErr={log}"),
        build_header(2) + build_record(2, user=CURRENT_USER) + build_record(3, user=CURRENT_USER, log=log, exit="1:0"),
        build_failure(4, log),
    )
    assert [bool(get_evidence(sink, job)) for job in (1, 3, 4)] == [False, False, True]


def test_log_reading_can_be_disabled(installation, sink):
    installation.configure(
        logs={"read": False, "min_uid": 0}, notifier={"sink": sink.settings}, rule=[{"notify": "sink"}]
    )
    run_watch_once(installation, build_failure(1, write_user_file(installation.directory / "job.out", TRACEBACK)))
    assert sink.get_event(1)["diagnosis"]["cause"] == "unknown"


@pytest.mark.root
def test_hung_mount_affects_only_its_logs(site, sink):
    use_mount_namespace(site, build_hung_mount_command(site.directory / "hung"))
    watcher, log = site.start_watcher(), write_user_file(site.directory / "bob.out", TRACEBACK, "bob")
    site.append(build_failure(1, site.directory / "hung/job.out", "alice"), build_failure(2, log, "bob"))
    wait_until(lambda: sink.jobs == [1, 2])
    site.append(build_failure(3, site.directory / "hung/job.out", "alice"))
    wait_until(lambda: sink.jobs == [1, 2, 3])
    assert not get_evidence(sink, 1) and PRIVATE_MARKER in get_evidence(sink, 2)
    assert watcher.log.count("timed out after") == 1
    watcher.stop()


@pytest.mark.root
def test_hung_home_blocks_no_message(installation, sink, users):
    installation.configure(subscriptions=None, notifier={"sink": sink.settings}, rule=[{"notify": "sink"}])
    use_mount_namespace(
        installation,
        build_hung_mount_command(installation.directory / "hung"),
        build_home_override_command(installation, alice=installation.directory / "hung/alice"),
    )
    result = run_watch_once(installation, build_capture(1, user="alice"), build_capture(2))
    assert sink.jobs == [1, 2] and "`alice` timed out" in result.stderr


# Lookup and reading


def test_node_placeholder_is_resolved_unless_ambiguous(personal, sink):
    for name in ["1-n1.out", "2-n1.cluster.out", "3-a.out", "3-b.out"]:
        write_user_file(personal.directory / name, TRACEBACK)
    run_watch_once(personal, *(build_failure(job, personal.directory / "%j-%N.out") for job in (1, 2, 3)))
    assert [bool(get_evidence(sink, job)) for job in (1, 2, 3)] == [True, True, False]


@pytest.mark.root
@pytest.mark.parametrize(
    "step_reference",
    [
        "Error in rule align:\n    jobid: 3\n    log: {}/.command.err (check log file(s) for error details)\n",
        "ERROR ~ Error executing process > 'align'\n\nWork dir:\n  {}\n",
    ],
    ids=["snakemake", "nextflow"],
)
def test_workflow_step_log_is_followed_once_and_ownership_checked(site, sink, step_reference):
    write_user_file(site.directory / "1/.command.err", TRACEBACK, "alice")
    write_user_file(site.directory / "2/.command.err", TRACEBACK, "bob", 0o644)
    write_user_file(site.directory / "3/.command.err", step_reference.format(site.directory / "1"), "alice")
    logs = [
        write_user_file(site.directory / f"{job}.out", step_reference.format(site.directory / str(job)), "alice")
        for job in (1, 2, 3)
    ]
    run_watch_once(site, *(build_failure(job, log, "alice") for job, log in enumerate(logs, 1)))
    assert [PRIVATE_MARKER in str(sink.get_event(job)) for job in (1, 2, 3)] == [True, False, False]
    assert sink.get_event(1)["diagnosis"]["evidence"]["path"] == str(site.directory / "1/.command.err")


def test_tail_of_terabyte_log_is_read(personal, sink):
    log = write_user_file(personal.directory / "huge.out", "starting\n")
    os.truncate(log, 1 << 40)
    personal.append("\n", TRACEBACK, to=log)
    run_watch_once(personal, build_failure(1, log))
    assert PRIVATE_MARKER in get_evidence(sink, 1)


def test_secrets_are_masked_in_messages_and_store(installation, relay):
    installation.configure(logs={"min_uid": 0}, smtp=relay.smtp, rule=[{"notify": "owner"}])
    secrets = ["hunter2hunter2", "hf_" + "a1B2" * 9, "pa55w0rdInUrl"]
    lines = [
        f"+ export DB_PASSWORD={secrets[0]}",
        f"using {secrets[1]}",
        f"fatal: Authentication failed for 'https://me:{secrets[2]}@git.example.org/x.git/'",
    ]
    result = run_watch_once(
        installation, build_failure(1, write_user_file(installation.directory / "job.out", "\n".join(lines) + "\n"))
    )
    (mail,) = relay.messages
    assert "DB_PASSWORD=***" in mail.text and "me:***@git.example.org" in mail.text
    stored = b"".join(file.read_bytes() for file in installation.state.iterdir()).decode(errors="replace")
    assert [secret for secret in secrets if secret in mail.text + stored + result.stderr] == []


# Visibility


@pytest.mark.root
@pytest.mark.parametrize("is_slurm_source", [False, True], ids=["capture", "slurm"])
def test_excerpt_visibility_depends_on_route(installation, relay, start_mock, users, is_slurm_source):
    channel, shared, trusted, mine = (start_mock(Slack) for _ in range(4))
    tickets, archive, slurm = start_mock(Sink), start_mock(Sink), ScriptedSlurm(installation.directory)
    notifiers = {
        "channel": channel.settings,
        "trusted": trusted.settings | {"quote_logs": True},
        "tickets": tickets.settings,
        "archive": archive.settings | {"quote_logs": True},
        "support": relay.settings,
    }
    installation.configure(
        smtp=relay.smtp,
        subscriptions=build_subscription_settings(installation, mine),
        notifier=notifiers | {"shared": shared.settings | {"shared": True}},
        rule=[{"notify": ["owner", *notifiers]}],
        **({"source": [slurm.source]} if is_slurm_source else {}),
    )
    write_subscription(installation, "alice", notifier={"mine": mine.settings}, rule=[{"notify": ["mine", "shared"]}])
    log = write_user_file(installation.directory / "slurm-1.out", TRACEBACK, "alice")
    job = build_record(1, user="alice", log=log, exit="1:0", mail=("alice,friend@example.org", "FAIL"))
    slurm.set_records(job)
    result = run_watch_once(installation, build_header(1) + job)

    for private in [list_mail_to(relay, "alice"), mine.messages]:
        assert list_marker_presence(private) == [True]
    for requires_slurm_source in [list_mail_to(relay, "friend"), trusted.messages, archive.messages]:
        assert list_marker_presence(requires_slurm_source) == [is_slurm_source]
    for public in [list_mail_to(relay, "support"), channel.messages, shared.messages, tickets.messages]:
        assert list_marker_presence(public) == [False] and MISSING_MODULE in public[0].text
    assert tickets.get_event(1)["diagnosis"]["evidence"] is None and PRIVATE_MARKER not in result.stdout + result.stderr


@pytest.mark.root
@pytest.mark.parametrize("form", ["summary", "array", "digest"])
def test_grouped_message_quotes_only_recipients_logs(installation, relay, start_mock, users, form):
    channel, webhook = start_mock(Slack), start_mock(Sink)
    installation.configure(
        smtp=relay.smtp,
        notifier={"channel": channel.settings, "program": webhook.settings, "bob": {"type": "email", "to": "bob"}},
        rule=[{"notify": ["owner", "channel", "program", "bob"]} | ({"digest": "weekly"} if form == "digest" else {})],
    )
    log = write_user_file(installation.directory / "job.out", TRACEBACK, "alice")
    bob_log = write_user_file(
        installation.directory / "bob.out", "job.sh: line 3: bobs_tool: command not found\n", "bob"
    )
    run_watch_once(
        installation,
        *(build_failure(job, log, "alice", array=(8, job) if form == "array" else None) for job in range(1, 9)),
        *(build_capture(job, user="bob", log=bob_log) for job in range(11, 19)),
    )
    installation.run("digest", "--send")

    assert f"{5 if form == 'summary' else 8} failed" in list_mail_to(relay, "alice")[-1].text
    assert all(list_marker_presence(list_mail_to(relay, "alice"))) and not any(
        list_marker_presence(list_mail_to(relay, "bob"))
    )
    assert all(any(word in mail.text for mail in list_mail_to(relay, "bob")) for word in ["bobs_tool", "package"])
    for public in [channel, webhook]:
        assert public.messages and not any(
            PRIVATE_MARKER in post.text or "bobs_tool" in post.text for post in public.messages
        )


@pytest.mark.root
def test_forged_record_does_not_disclose_real_event(installation, relay, users):
    slurm, submitted = ScriptedSlurm(installation.directory), datetime.now(UTC) - timedelta(hours=1)
    installation.configure(
        source=[{"type": "capture", "path": str(installation.capture)}, slurm.source],
        smtp=relay.smtp,
        rule=[{"notify": "owner", "digest": "weekly"}],
    )
    real = {
        "user": "alice",
        "log": write_user_file(installation.directory / "slurm-1.out", TRACEBACK, "alice"),
        "submitted": submitted,
    }
    run_watch_once(installation, build_capture(1, user="bob", submitted=submitted))
    slurm.set_records(build_record(1, "RUNNING", **real))
    run_watch_once(installation)
    slurm.set_records(build_record(1, exit="1:0", **real))
    run_watch_once(installation)
    installation.run("digest", "--send")
    assert list_marker_presence(list_mail_to(relay, "alice")) == [True] and list_marker_presence(
        list_mail_to(relay, "bob")
    ) == [False]
    assert "alice" not in list_mail_to(relay, "bob")[0].text


@pytest.mark.root
def test_watcher_without_rules_prints_no_other_users_log(installation, users):
    result = run_watch_once(
        installation.configure(),
        build_failure(1, write_user_file(installation.directory / "job.out", TRACEBACK, "alice"), "alice"),
    )
    assert MISSING_MODULE in result.stdout and PRIVATE_MARKER not in result.stdout


@pytest.mark.root
def test_personal_watcher_reads_only_its_users_logs(create_installation, sink, users):
    lead = create_installation("lead", "alice").configure(notifier={"sink": sink.settings}, rule=[{"notify": "sink"}])
    logs = {user: write_user_file(lead.directory / f"{user}.out", TRACEBACK, user, 0o644) for user in ["alice", "bob"]}
    run_watch_once(lead, build_failure(1, logs["alice"], "alice"), build_failure(2, logs["bob"], "bob"))
    assert PRIVATE_MARKER in get_evidence(sink, 1) and sink.get_event(2)["diagnosis"]["cause"] == "unknown"


# Diagnosis


def test_completed_job_with_traceback_is_probable_failure(installation, start_mock):
    chat = start_mock(Slack)
    installation.configure(
        logs={"min_uid": 0}, notifier={"chat": chat.settings}, rule=[{"cause": "*", "notify": "chat"}]
    )
    logs = [TRACEBACK, "UserWarning: no module named apex, falling back\nepoch 9: error rate 0.02\ndone\n"]
    paths = [write_user_file(installation.directory / f"{job}.out", text) for job, text in enumerate(logs, 1)]
    run_watch_once(
        installation, *(build_capture(job, "COMPLETED", user=CURRENT_USER, log=log) for job, log in enumerate(paths, 1))
    )
    (title,) = list_titles(chat)
    assert "Job 1 " in title and "probably failed" in title and list_marker_presence(chat.messages) == [True]


def get_advice(sink, job):
    return {item["kind"]: item["text"] for item in sink.get_event(job)["advice"]}


def test_resource_advice_has_values_and_requires_minimum_run_time(personal, sink):
    oversized_request = {"tres": "cpu=1,mem=64G,node=1", "limit": 86400, "memory": "4G"}
    run_watch_once(
        personal,
        build_capture(1, "OUT_OF_MEMORY", tres="cpu=2,mem=16G,node=2"),
        build_capture(2, "TIMEOUT", run_time=14400, limit=14400),
        *(build_capture(3, state, run_time=3600, **oversized_request) for state in ["RUNNING", "COMPLETED"]),
        *(build_capture(4, state, run_time=30, **oversized_request) for state in ["RUNNING", "COMPLETED"]),
    )
    assert "`--mem=16G`" in get_advice(sink, 1)["memory"] and "`--time=08:00:00`" in get_advice(sink, 2)["time"]
    assert "`--mem=6G`" in get_advice(sink, 3)["memory"] and "`--time=01:30:00`" in get_advice(sink, 3)["time"]
    assert get_advice(sink, 4) == {}


def write_log_with_mtime(path, offset_s):
    """Writes a log whose mtime is `offset_s` seconds after the job's start."""
    os.utime(write_user_file(path, "epoch 1\n"), (time.time(), SUBMIT_TIME.timestamp() + offset_s))
    return path


def test_timeout_with_idle_log_is_probable_hang(personal, sink):
    timeout = {"user": CURRENT_USER, "run_time": 14400, "limit": 14400}
    logs = {
        job: write_log_with_mtime(personal.directory / f"{job}.out", offset_s)
        for job, offset_s in [(1, 600), (2, 14300), (3, 600)]
    }
    run_watch_once(personal, build_capture(3, "RUNNING", log=logs[3], **timeout | {"run_time": 14100}))
    # slurmstepd's line updates the mtime, so the idle time must come from the earlier poll.
    personal.append(
        "slurmstepd: error: *** JOB 3 ON n1 CANCELLED AT 2026-07-09T16:00:00 DUE TO TIME LIMIT ***\n", to=logs[3]
    )
    run_watch_once(personal, *(build_capture(job, "TIMEOUT", log=log, **timeout) for job, log in logs.items()))
    assert ["probably hung" in sink.get_event(job)["diagnosis"]["summary"] for job in logs] == [True, False, True]
    assert ["time" in get_advice(sink, job) for job in logs] == [False, True, False]


def test_silent_for_fires_once_per_run(installation, sink):
    rules = [{"silent_for": "> 1h", "notify": "sink"}]
    installation.configure(logs={"min_uid": 0}, notifier={"sink": sink.settings}, rule=rules)
    logs = {
        1: write_log_with_mtime(installation.directory / "1.out", 600),
        2: write_log_with_mtime(installation.directory / "2.out", 7000),
    }
    for run_time in [3000, 7800, 8400]:
        running = {"user": CURRENT_USER, "run_time": run_time, "limit": 86400}
        run_watch_once(installation, *(build_capture(job, "RUNNING", log=log, **running) for job, log in logs.items()))
    assert sink.jobs == [1] and "written nothing for 2 h" in sink.get_event(1)["diagnosis"]["summary"]


def test_consecutive_failures_are_counted_across_restarts_until_success(personal, sink):
    for job, state in enumerate(["FAILED"] * 4 + ["COMPLETED", "FAILED"], 1):
        run_watch_once(
            personal,
            build_capture(job, state, script="/lab/a.sh"),
            build_capture(job + 10, script="/lab/a.sh", user=f"other{job}"),
        )
    history_advice = {job: get_advice(sink, job)["history"] for job in sink.jobs if "history" in get_advice(sink, job)}
    assert history_advice == {
        3: "This is the third failure of this script in a row.",
        4: "This is the fourth failure of this script in a row.",
    }


def test_node_failure_across_users_raises_one_incident(personal, sink):
    for job, user in enumerate(["ann", "ben", "ann", "cy", "di"], 1):
        run_watch_once(personal, build_capture(job, "NODE_FAIL", user=user, node="gpu7", run_time=60 * job))
    run_watch_once(personal, build_capture(6, user="ann", node="gpu7"))
    (incident,) = sink.incidents
    assert "`gpu7` went down" in incident and "3 jobs of 2 users" in incident
    assert [job for job in sink.jobs if "not your fault" in get_advice(sink, job).get("node", "")] == [3, 4, 5]


def test_uncorrelated_failures_raise_no_incident(personal, sink):
    run_watch_once(
        personal,
        *(build_capture(job, user=f"user{job % 5}", node="n1") for job in range(1, 1001)),
        *(build_capture(job, "NODE_FAIL", user="ann", node="n2") for job in range(2001, 2011)),
        *(build_capture(job, "NODE_FAIL", user=f"user{job}", node=f"m{job}") for job in range(3001, 3011)),
        *(build_capture(4000 + n, "NODE_FAIL", user=f"user{n}", node="n3", run_time=3600 * n) for n in range(1, 11)),
        *(build_capture(job, "NODE_FAIL", user=f"user{job}", node="n4;reboot") for job in range(5001, 5011)),
    )
    assert len(sink.jobs) == 1040 and sink.incidents == []


def test_why_log_claims_no_failure_without_evidence(installation):
    failure_result = installation.run("why", "--log", "-", input="job.sh: line 3: pythn: command not found\n")
    assert "`pythn` was not found" in failure_result.stdout
    clean_log = "epoch 9 done\n"
    assert installation.run("why", "--log", "-", input=clean_log).stdout.startswith(
        "Nothing in this log shows a failure"
    )
    assert "exited with code 3" in installation.run("why", "--log", "-", "--exit", "3", input=clean_log).stdout


def test_large_log_is_searched_if_tail_has_no_cause(personal, sink):
    padding = "step done, all values within tolerance\n" * 50_000
    run_watch_once(
        personal, build_failure(1, write_user_file(personal.directory / "1.out", padding + TRACEBACK + padding))
    )
    assert PRIVATE_MARKER in get_evidence(sink, 1)
