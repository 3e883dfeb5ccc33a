"""Store validation, migration, persistence and pruning."""

import contextlib
import re
import sqlite3
import subprocess

import pytest

from support.host import Clock, use_mount_namespace
from support.installation import ROOT, run_watch_once
from support.records import build_capture
from support.sink import Sink, list_mail_to

TABLES = ["runs", "events", "messages", "outbox", "rate_counters", "threads", "failure_records"]


def open_database(installation):
    return contextlib.closing(sqlite3.connect(installation.state / "jobherald.db", isolation_level=None))


def count_rows(installation):
    with open_database(installation) as db:
        return {table: db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in TABLES}


def read_format_1_dump(installation):
    """Renames the subscriber: if the account existed on this host, the watcher would delete its subscription."""
    dump = (ROOT / "tests/fixtures/store-1.sql").read_text().replace("@DIRECTORY@", str(installation.directory))
    return re.sub(r"\bann\b", "no-such-user", dump)


def configure_webhook(installation, sink, name="hook", **tables):
    return installation.configure(**{"notifier": {name: sink.settings}, "rule": [{"notify": name}]} | tables)


def test_store_is_private_and_contains_no_site_secret(installation, sink):
    run_watch_once(configure_webhook(installation, sink), build_capture(1))
    file = installation.state / "jobherald.db"
    assert (installation.state.stat().st_mode & 0o777, file.stat().st_mode & 0o777) == (0o700, 0o600)
    assert sink.jobs == [1] and sink.secret.encode() not in file.read_bytes()


@pytest.mark.parametrize(
    ("corruption", "expected_error"),
    [
        ("text", "is damaged"),
        ("truncated", "is damaged"),
        ("overwritten pages", "is damaged"),
        ("invalid row", "is damaged"),
        ("foreign", "is not a jobherald store"),
        ("newer", "from a newer version"),
    ],
)
def test_invalid_store_is_rejected_and_not_modified(installation, sink, corruption, expected_error):
    run_watch_once(
        configure_webhook(installation, sink),
        *(build_capture(job) for job in range(1, 51)),
        build_capture(51, "RUNNING"),
    )
    file = installation.state / "jobherald.db"
    valid_bytes = file.read_bytes()
    corrupt_bytes = {
        "text": b"notes\n" * 1000,
        "truncated": valid_bytes[: len(valid_bytes) // 2],
        "overwritten pages": valid_bytes[:8192] + b"\xff" * (len(valid_bytes) - 8192),
        "foreign": b"",
    }
    file.write_bytes(corrupt_bytes.get(corruption, valid_bytes))
    scripts = {
        "invalid row": "UPDATE sources SET value = '{'",
        "foreign": "CREATE TABLE recipes (name); PRAGMA user_version = 7",
        "newer": "PRAGMA user_version = 1000",
    }
    if corruption in scripts:
        with open_database(installation) as db:
            db.executescript(scripts[corruption])
    before = file.read_bytes()
    installation.append(build_capture(52))
    for command in [["watch", "--once"], ["watch"], ["status"]]:
        error = installation.run(*command, status=1).stderr
        assert expected_error in error and "left untouched" in error and str(file) in error, command
    assert file.read_bytes() == before and 52 not in sink.jobs


@pytest.mark.root
def test_documented_recovery_preserves_queued_messages(installation, sink):
    sink.scripted_responses.append(sink.transient_error)
    run_watch_once(configure_webhook(installation, sink), build_capture(1), status=1)
    with open_database(installation) as db:
        (page,) = db.execute("SELECT rootpage FROM sqlite_schema WHERE name = 'runs_by_age'").fetchone()
        (page_size,) = db.execute("PRAGMA page_size").fetchone()
    with (installation.state / "jobherald.db").open("r+b") as file:
        file.seek((page - 1) * page_size)
        file.write(b"\xff" * page_size)
    assert "is damaged" in run_watch_once(installation, status=1).stderr
    recovery_script = re.search(
        "# With the watcher stopped:(.*?)```", (ROOT / "docs/delivery.md").read_text(), re.DOTALL
    )[1]
    subprocess.run(["sh", "-ec", recovery_script], cwd=installation.state, check=True)
    run_watch_once(installation, build_capture(2))
    assert sink.jobs == [1, 2]


def test_format_1_store_is_fully_migrated(installation, relay):
    """Never regenerate the dump: it represents deployed stores, and each format change needs a migration."""
    installation.configure(
        keep="36500d",
        smtp=relay.smtp,
        notifier={name: {"type": "email", "to": name} for name in ["down", "dead", "weekly"]},
        rule=[{"on": ["started", "failed"], "notify": "down"}],
    )
    installation.state.mkdir()
    with open_database(installation) as db:
        db.executescript(read_format_1_dump(installation))
    assert "to dead (dead@example.org): failed" in installation.run("history", 1).stdout
    assert "2 jobs" in installation.run("digest").stdout and len(installation.get_status()["sources"]) == 1

    failure = {"user": "no-such-user", "script": "/scratch/a.sh"}
    tasks = [build_capture(10 + index, array=(13, index), user="ben") for index in range(4)]
    run_watch_once(
        installation,
        build_capture(1, **failure),
        build_capture(3, "RUNNING", **failure),
        build_capture(3, **failure),
        *tasks,
    )
    installation.run("retry")

    titles = {name: [mail.raw["Subject"] for mail in list_mail_to(relay, name)] for name in ["down", "dead", "weekly"]}
    assert len(titles["dead"]) == len(titles["weekly"]) == 1 and "has ended: 4 failed" in titles["down"][-1], titles
    assert [title for title in titles["down"] if "Job 1 " in title or "13_0" in title or "started" in title] == []
    assert "Job 2 " in titles["down"][0] and "pythn: command not found" in list_mail_to(relay, "no-such-user")[0].text
    # The subscription, the job's thread id and the script's failure history were all migrated.
    (third,) = list_mail_to(relay, "no-such-user.at.home")
    assert "third failure" in third.text and third.thread


def read_tables(db):
    db.row_factory = sqlite3.Row
    names = [row["name"] for row in db.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
    return {name: [dict(row) for row in db.execute(f"SELECT * FROM {name}")] for name in names}


def test_format_1_migration_preserves_every_column(installation):
    renamed = {
        "memories": "failure_records",
        "verdicts": "evaluations",
        "touched": "updated_at",
        "gates": "rate_counters",
        "family": "parent_id",
        "is_ending": "is_terminal",
        "fold": "group_key",
        "horizon": "last_event_seq",
        "is_for_program": "is_machine_readable",
        "is_owners": "is_visible_to_owner",
        "paused_why": "pause_reason",
        "untold": "unreported_message",
    }
    installation.configure().state.mkdir()
    with open_database(installation) as db:
        db.executescript(read_format_1_dump(installation))
        db.executescript(
            "UPDATE destinations SET not_before = 1783598600, throttled_at = 1783598521 WHERE seq = 1;"
            "UPDATE destinations SET untold = 3 WHERE seq = 2; UPDATE messages SET horizon = 4 WHERE seq = 3"
        )
        before = read_tables(db)
        db.executescript((ROOT / "src/store/migrations/format-2.sql").read_text())
        after = read_tables(db)
    queues = {queue["destination"]: queue for queue in after["queues"]}
    after["destinations"] = [queues[row["seq"]] | row for row in after["destinations"]]
    for table, old_rows in before.items():
        for old_row, new_row in zip(old_rows, after[renamed.get(table, table)], strict=True):
            expected = {renamed.get(key, key): value for key, value in old_row.items() if value is not None}
            assert expected.items() <= new_row.items(), table
    assert [event["array_task"] for event in after["events"]] == [0, 1, 2, None, None, None, None]


def test_read_only_commands_do_not_migrate_a_format_1_store(installation):
    installation.configure().state.mkdir()
    with open_database(installation) as db:
        db.executescript(read_format_1_dump(installation))
        db.execute("PRAGMA journal_mode = WAL")
    before = {path: path.read_bytes() for path in installation.state.iterdir()}
    assert "13_1 failed" in installation.run("history", "13_1").stdout
    assert [group["notifier"] for group in installation.get_status()["given_up"]] == ["dead"]
    assert {path: path.read_bytes() for path in installation.state.iterdir()} == before


def test_missing_file_lock_support_is_reported(installation):
    source = installation.directory / "no_locks.c"
    source.write_text("""
        #include <errno.h>
        #include <fcntl.h>
        #include <stdarg.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int fcntl(int fd, int command, ...) {
            if (command == F_SETLK || command == F_GETLK) { errno = ENOSYS; return -1; }
            va_list arguments;
            va_start(arguments, command);
            return syscall(SYS_fcntl, fd, command, va_arg(arguments, long));
        }
        int fcntl64(int fd, int command, ...) __attribute__((alias("fcntl")));
    """)
    library = source.with_suffix(".so")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    error = installation.configure().run("watch", "--once", status=1, env={"LD_PRELOAD": str(library)}).stderr
    assert "does not support file locks" in error and "state_dir" in error


@pytest.mark.root
def test_digests_are_sent_without_a_temporary_directory(installation, relay):
    installation.configure(smtp=relay.smtp, rule=[{"notify": "owner", "digest": "weekly"}])
    run_watch_once(installation, *(build_capture(job, user=f"user{job}") for job in range(1, 601)))
    mounts = [f"mount --rbind -o ro {path} {path}" for path in ["/tmp", "/var/tmp"]]
    use_mount_namespace(installation, f"mount --bind {installation.state} {installation.state}", *mounts, "cd /tmp")
    installation.run("digest", "--send")
    assert len(relay.messages) == 600


def test_queued_messages_follow_renamed_notifier(installation, sink):
    sink.scripted_responses.append(sink.transient_error)
    run_watch_once(configure_webhook(installation, sink, "old"), build_capture(1), status=1)
    run_watch_once(configure_webhook(installation, sink, "new"), build_capture(1))
    assert sink.jobs == [1]


def test_messages_of_removed_notifier_can_be_retried_after_it_is_restored(installation, sink, start_mock):
    other = start_mock(Sink)
    sink.scripted_responses.append(sink.transient_error)
    run_watch_once(configure_webhook(installation, sink, "old"), build_capture(1), status=1)
    run_watch_once(configure_webhook(installation, other, "other"), status=1)
    (group,) = installation.get_status()["given_up"]
    assert group["notifier"] == "old" and "no longer configured" in group["error"] and other.requests == []
    configure_webhook(installation, sink, "old").run("retry")
    assert sink.jobs == [1]


def test_dry_run_does_not_modify_store_or_outbox(installation, sink):
    sink.scripted_responses.append(sink.transient_error)
    run_watch_once(configure_webhook(installation, sink), build_capture(1), status=1)
    installation.append(build_capture(2))
    before = count_rows(installation)
    output = installation.run("watch", "--once", "--dry-run").stdout
    assert output.count("Would send to hook") == 1 and "Job 2 `train` failed" in output
    assert output.endswith("Dry run: 1 message about 1 event would be sent to 1 destination.\n")
    assert count_rows(installation) == before and sink.jobs == []
    run_watch_once(installation)
    assert sink.jobs == [1, 2]


def test_store_size_is_bounded_and_pruning_empties_it(installation, sink, relay):
    rules = [{"notify": ["hook", "owner"]}, {"notify": "hook", "digest": "daily"}]
    clock, sizes = (
        Clock(configure_webhook(installation, sink, keep="2d", smtp=relay.smtp, rule=rules), "2027-01-04T12:00Z"),
        [],
    )
    for day in range(12):
        run_watch_once(installation, *(build_capture(day * 1000 + job) for job in range(1, 101)))
        sizes.append((count_rows(installation), (installation.state / "jobherald.db").stat().st_size))
        clock.advance(25 * 3600 if day % 2 else 23.5 * 3600)
    assert sizes[11][0] == sizes[5][0] and sizes[11][1] <= sizes[5][1] * 1.1 and all(sizes[11][0].values())
    for _ in range(2):
        clock.advance(3 * 86400)
        run_watch_once(installation)
    assert count_rows(installation) == dict.fromkeys(TABLES, 0)
    with open_database(installation) as db:
        assert db.execute("SELECT address FROM destinations").fetchall() == []


def test_pruning_retains_unsent_messages(installation, sink, start_mock):
    rejecting, weekly = start_mock(Sink), start_mock(Sink)
    rejecting.scripted_responses.extend([rejecting.permanent_error] * 100)
    installation.configure(
        keep="1d",
        notifier={"hook": sink.settings, "dead": rejecting.settings, "weekly": weekly.settings},
        rule=[
            {"job": "1", "notify": "hook"},
            {"job": "2", "notify": "dead"},
            {"job": "3", "notify": "weekly", "digest": "weekly mon 08:00"},
        ],
    )
    clock = Clock(installation, "2027-01-04T12:00Z")
    run_watch_once(installation, build_capture(1), build_capture(2), build_capture(3), status=1)
    for timestamp in ["2027-01-10T12:00Z", "2027-03-01T12:00Z"]:
        clock.set_time(timestamp)
        run_watch_once(installation, status=None)
    assert "older than `keep`" in installation.run("history", 1, status=1).stderr
    rejecting.scripted_responses.clear()
    installation.run("retry")
    assert (sink.jobs, rejecting.jobs, weekly.jobs) == ([1], [2], [3])
