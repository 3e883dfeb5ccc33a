"""Each event is in exactly one digest, across restarts and clock changes."""

import pytest

from support.host import Clock
from support.installation import run_watch_once, wait_until
from support.records import build_capture
from support.services import Slack
from support.sink import list_titles

TERMINAL_EVENTS = ["completed", "failed", "cancelled"]


def list_digest_jobs(sink):
    return [[int(event["job"]["id"]) for event in message.raw["events"]] for message in sink.messages]


def configure_digest(installation, sink, schedule):
    rules = [{"on": TERMINAL_EVENTS, "notify": "sink", "digest": schedule}]
    return installation.configure(timezone="Europe/Berlin", notifier={"sink": sink.settings}, rule=rules)


@pytest.mark.parametrize(
    "steps",
    [
        # 02:30 is skipped on the spring date and occurs twice on the autumn date.
        [("03-27T12:00+01", 0), ("03-28T01:59+01", 0), ("03-28T03:29+02", 0), ("03-28T03:31+02", 1)],
        [("10-30T12:00+02", 0), ("10-31T02:29+02", 0), ("10-31T02:31+02", 1), ("10-31T02:31+01", 1)],
    ],
    ids=["spring", "autumn"],
)
def test_daily_digest_is_sent_once_across_dst_transition(installation, sink, steps):
    clock = Clock(configure_digest(installation, sink, "daily 02:30"), "2027-01-01T00:00Z")
    for job, (timestamp, expected_count) in enumerate(steps, 1):
        clock.set_time(f"2027-{timestamp}:00")
        run_watch_once(installation)
        run_watch_once(installation, build_capture(job))
        assert len(sink.messages) == expected_count, timestamp
    clock.advance(24 * 3600)
    run_watch_once(installation)
    assert len(sink.messages) == 2 and sink.jobs == [1, 2, 3, 4]


def test_digests_survive_sigkill_downtime_and_backward_clock_step(installation, sink):
    clock = Clock(configure_digest(installation, sink, "daily 08:00"), "2027-01-04T12:00+01:00")

    def append_failure(job):
        installation.append(build_capture(job))
        wait_until(lambda: installation.run("history", job, status=None).returncode == 0)

    watcher = installation.start_watcher()
    append_failure(1)
    watcher.kill()
    watcher = installation.start_watcher()
    append_failure(2)
    clock.set_time("2027-01-05T08:00:00+01:00")
    wait_until(lambda: sink.messages)
    clock.set_time("2027-01-05T07:00+01:00")
    append_failure(3)
    watcher.stop()
    assert list_digest_jobs(sink) == [[1, 2]]

    installation.append(build_capture(1), build_capture(4))
    for day in (9, 10, 11, 12):
        clock.set_time(f"2027-01-{day:02}T09:00+01:00")
        run_watch_once(installation)
    assert sink.jobs == [1, 2, 3, 4] and all(list_digest_jobs(sink))


def test_retried_digest_keeps_its_events_and_id(installation, sink):
    clock = Clock(configure_digest(installation, sink, "weekly mon 08:00"), "2027-01-05T12:00+01:00")
    run_watch_once(installation, build_capture(1), build_capture(2))
    clock.set_time("2027-01-11T08:01+01:00")
    sink.scripted_responses.extend([sink.transient_error] * 2)
    run_watch_once(installation, status=1)
    run_watch_once(installation, build_capture(3), status=1)
    clock.set_time("2027-01-18T08:01+01:00")
    run_watch_once(installation)
    assert sorted(list_digest_jobs(sink)) == [[1, 2], [3]]
    assert {request.json["id"] for request in sink.requests} == {message.id for message in sink.messages}


def test_event_appears_once_in_digest_and_once_immediately(installation, sink):
    rules = [
        {"notify": "sink"},
        {"notify": "sink", "digest": "weekly"},
        {"on": TERMINAL_EVENTS, "notify": "sink", "digest": "weekly"},
    ]
    run_watch_once(
        installation.configure(notifier={"sink": sink.settings}, rule=rules),
        build_capture(1),
        build_capture(2, "COMPLETED"),
    )
    installation.run("digest", "--send")
    assert list_digest_jobs(sink) == [[1], [1, 2]]


@pytest.mark.parametrize("is_running", [False, True], ids=["no watcher", "a watcher"])
def test_digest_command_previews_and_sends_once(installation, sink, is_running):
    run_watch_once(configure_digest(installation, sink, "weekly"))
    assert installation.run("digest").stdout == "No digest is pending.\n"
    run_watch_once(installation, build_capture(1), build_capture(2, "COMPLETED"))
    if is_running:
        installation.start_watcher()
    preview = installation.run("digest").stdout
    assert "For sink, due " in preview and "2 jobs, 1 failed" in preview and sink.requests == []
    assert installation.run("digest", "--send").stdout.startswith("1 digest to send.")
    wait_until(lambda: sink.messages)
    assert installation.run("digest", "--send").stdout.startswith("0 digests") and list_digest_jobs(sink) == [[1, 2]]


@pytest.mark.root
def test_unprivileged_watcher_sends_account_alerts_and_weekly_digest(create_installation, relay, start_mock, users):
    chat, lead = start_mock(Slack), create_installation("lead", "carol")
    lead.configure(
        smtp=relay.smtp,
        notifier={"chat": chat.settings, "me": {"type": "email", "to": "carol"}},
        rule=[
            {"account": "nlp", "notify": "chat"},
            {"account": "nlp", "on": TERMINAL_EVENTS, "notify": "me", "digest": "weekly mon 08:00"},
        ],
    )
    clock = Clock(lead, "2027-01-05T12:00Z")
    run_watch_once(
        lead,
        build_capture(1, user="alice", account="nlp"),
        build_capture(2, "COMPLETED", user="bob", account="nlp"),
        build_capture(3),
    )
    assert len(chat.messages) == 1 and relay.messages == []
    clock.set_time("2027-01-11T08:00:01Z")
    run_watch_once(lead)
    (title,) = list_titles(relay)
    assert "nlp" in title and "2 jobs, 1 failed" in title


def test_digest_of_100000_jobs_fits_gmail_size_limit(installation, relay, start_mock):
    chat = start_mock(Slack)
    rules = [{"on": TERMINAL_EVENTS, "notify": ["mail", "chat"], "digest": "weekly"}]
    installation.configure(smtp=relay.smtp, notifier={"mail": relay.settings, "chat": chat.settings}, rule=rules)
    states = ["COMPLETED"] * 6 + ["FAILED", "TIMEOUT", "OUT_OF_MEMORY", "CANCELLED"]
    for first in range(0, 100_000, 10_000):
        jobs = range(first + 1, first + 10_001)
        run_watch_once(
            installation,
            *(build_capture(job, states[job % 10], user=f"user{job % 997}", name=f"run-{job}") for job in jobs),
        )
    installation.run("digest", "--send")
    (mail,) = relay.messages
    assert len(mail.raw.as_bytes()) < 102_000 and mail.raw.get_body("html")
    for (title,) in [list_titles(relay), list_titles(chat)]:
        assert "100000 jobs 30000 failed" in title.replace(",", "")
