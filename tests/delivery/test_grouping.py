"""Bursts, arrays and repeated failures are grouped into summaries that count every job."""

import re
from itertools import pairwise

import pytest

from support.host import CURRENT_USER, Clock, write_subscription, write_user_file
from support.installation import run_watch_once, wait_until
from support.records import build_capture
from support.services import Mattermost, Slack
from support.sink import list_failure_counts, list_titles


@pytest.fixture
def chat(start_mock):
    return start_mock(Mattermost)


@pytest.fixture
def chat_installation(installation, chat):
    """An installation that sends every failure to `chat`."""
    return installation.configure(logs={"min_uid": 0}, notifier={"chat": chat.settings}, rule=[{"notify": "chat"}])


def build_task(index, state="FAILED", **fields):
    return build_capture(100_000 + index, state, array=(500, index), script="/lab/sweep.sh", **fields)


def build_pending_tasks(indices, **fields):
    return build_capture(500, "PENDING", array=(500, indices), script="/lab/sweep.sh", **fields)


def build_last_task(index, state="FAILED", **fields):
    """The last task inherits the array's job id."""
    return build_capture(500, state, array=(500, index), script="/lab/sweep.sh", **fields)


def test_array_of_10000_failures_sends_first_message_and_one_summary(chat_installation, chat):
    log = write_user_file(chat_installation.directory / "task.out", "sweep.sh: line 4: pythn: command not found\n")
    watcher = chat_installation.start_watcher()
    chat_installation.append(
        build_pending_tasks("0-9999", user=CURRENT_USER), build_task(0, user=CURRENT_USER, log=log)
    )
    wait_until(lambda: chat.messages)
    chat_installation.append(
        *(build_task(index, user=CURRENT_USER, log=log) for index in range(1, 9000)),
        *(build_task(index, "TIMEOUT", user=CURRENT_USER, log="/dev/null") for index in range(9000, 9999)),
        build_last_task(9999, "TIMEOUT", user=CURRENT_USER, log="/dev/null"),
    )
    wait_until(lambda: len(chat.messages) > 1, timeout_s=120)
    watcher.stop()
    run_watch_once(chat_installation)
    first, summary = (message.text.replace(",", "") for message in chat.messages)
    assert "500_0" in first and "has ended: 10000 failed" in summary and "--array=0-9999" in summary
    assert "9000 failed: command not found" in summary and "1000 failed: time limit" in summary
    assert "pythn: command not found" in summary


def test_array_summary_counts_unmatched_tasks_and_lists_failed_indices(chat_installation, chat):
    failed = {3, 4, 5, 17, 40, 41, 99}
    states = ["FAILED" if index in failed else "COMPLETED" for index in range(100)]
    chat_installation.start_watcher()
    chat_installation.append(
        build_pending_tasks("0-99"),
        *(build_task(index, state) for index, state in enumerate(states[:99])),
        build_last_task(99),
    )
    wait_until(lambda: len(chat.messages) == 2)
    assert "7 failed, 93 completed" in list_titles(chat)[1]
    listed = [part.split("-") for part in re.search(r"--array=([\d,-]+)", chat.messages[1].text)[1].split(",")]
    assert {index for part in listed for index in range(int(part[0]), int(part[-1]) + 1)} == failed


@pytest.mark.parametrize("has_pending_records", [True, False], ids=["with pending", "terminal only"])
def test_slow_array_is_summarized_at_most_hourly(chat_installation, chat, has_pending_records):
    clock = Clock(chat_installation, "2027-01-04T12:00Z")
    for index in range(19):
        run_watch_once(
            chat_installation, build_pending_tasks(f"{index + 1}-20") if has_pending_records else "", build_task(index)
        )
        clock.advance(601)
    run_watch_once(chat_installation, build_task(19), build_last_task(20))
    clock.advance(5 if has_pending_records else 3600)
    run_watch_once(chat_installation)
    assert len(chat.messages) == 5, list_titles(chat)
    assert "has ended: 21 failed" in list_titles(chat)[-1]


@pytest.mark.parametrize("user_count", [1, 7, 2000])
def test_burst_of_2000_failures_sends_at_most_10_messages(installation, chat, sink, user_count):
    installation.configure(notifier={"chat": chat.settings, "sink": sink.settings}, rule=[{"notify": ["chat", "sink"]}])
    clock = Clock(installation, "2027-01-04T12:00Z")
    installation.start_watcher()
    for batch_index in range(20):
        clock.set_time(f"2027-01-04T12:00:{batch_index * 3:02}Z")
        installation.append(
            *(
                build_capture(job + 1, user=f"user{job % user_count}")
                for job in range(batch_index * 100, batch_index * 100 + 100)
            )
        )
        wait_until(lambda batch_index=batch_index: len(sink.messages) == batch_index * 100 + 100)
        wait_until(lambda: not installation.get_status()["waiting"])
    clock.advance(120)
    wait_until(lambda: sum(list_failure_counts(chat)) == 2000, lambda: list_titles(chat))
    assert len(chat.messages) <= 10 and list_failure_counts(chat)[:3] == [1, 1, 1]
    assert [len(message.raw["events"]) for message in sink.messages] == [1] * 2000


def test_repeated_failure_is_summarized_at_increasing_intervals(chat_installation, chat):
    clock = Clock(chat_installation, "2027-01-04T22:00Z")
    for job in range(1, 73):
        run_watch_once(chat_installation, build_capture(job, script="/lab/cron.sh"))
        clock.advance(300)
    clock.advance(4 * 3600)
    run_watch_once(chat_installation)
    counts = list_failure_counts(chat)
    assert sum(counts) == 72 and counts[:3] == [1, 1, 1] and len(counts) <= 7, counts
    assert all(earlier < later for earlier, later in pairwise(counts[2:])), counts
    run_watch_once(chat_installation, build_capture(100, script="/lab/cron.sh"))
    assert "Job 100 " in list_titles(chat)[-1]


@pytest.mark.parametrize(("gap_s", "ungrouped_count"), [(120, 3), (570, 3), (630, 12)])
def test_rate_limit_does_not_reset_between_once_runs_within_10_minutes(chat_installation, chat, gap_s, ungrouped_count):
    clock = Clock(chat_installation, "2027-01-04T12:00Z")
    for first in (1, 6, 11, 16):
        run_watch_once(chat_installation, *(build_capture(job) for job in range(first, first + 5)))
        clock.advance(gap_s)
    clock.advance(300)
    run_watch_once(chat_installation)
    counts = list_failure_counts(chat)
    assert sum(counts) == 20 and counts.count(1) == ungrouped_count, counts


def test_empty_poll_resets_rate_limit(chat_installation, chat):
    clock = Clock(chat_installation, "2027-01-04T12:00Z")
    for jobs in [range(1, 6), [], [6, 7]]:
        run_watch_once(chat_installation, *map(build_capture, jobs))
        clock.advance(300)
    assert list_failure_counts(chat) == [1, 1, 1, 2, 1, 1]


@pytest.mark.parametrize(
    ("suffixes", "ungrouped_count"), [(range(12), 3), ("abcdefghijkl", 10)], ids=["digits", "letters"]
)
def test_distinct_errors_of_one_script_have_higher_rate_limit(chat_installation, chat, suffixes, ungrouped_count):
    clock = Clock(chat_installation, "2027-01-04T12:00Z")
    for job, suffix in enumerate(suffixes, 1):
        log = write_user_file(
            chat_installation.directory / f"{job}.out", f"run.sh: line 4: tool{suffix}: command not found\n"
        )
        run_watch_once(chat_installation, build_capture(job, user=CURRENT_USER, script="/lab/run.sh", log=log))
        clock.advance(120)
    clock.advance(4 * 3600)
    run_watch_once(chat_installation)
    counts = list_failure_counts(chat)
    assert (
        sum(counts) == 12 and counts[:ungrouped_count] == [1] * ungrouped_count and 1 not in counts[ungrouped_count:]
    ), counts


def test_simultaneous_array_summaries_are_grouped(chat_installation, chat):
    arrays = range(100, 3100, 100)
    run_watch_once(
        chat_installation,
        *(build_capture(array + index, array=(array, index)) for array in arrays for index in range(4)),
    )
    assert len(chat.messages) == 7 and sum("has ended: 4 failed" in title for title in list_titles(chat)) == 3
    # Each array's first task is counted twice: individually or in the burst, and in its array's summary.
    assert sum(list_failure_counts(chat)) == 120 + 3, list_titles(chat)


def test_burst_of_one_user_does_not_delay_another(chat_installation, chat):
    chat_installation.start_watcher()
    chat_installation.append(
        *(build_capture(job, user="busy") for job in range(1, 501)), build_capture(9000, user="idle")
    )
    wait_until(lambda: sum(list_failure_counts(chat)) == 501, lambda: list_titles(chat))
    assert list_failure_counts(chat)[:4] == [1, 1, 1, 1] and "Job 9000 " in list_titles(chat)[3]


def test_grouped_start_precedes_its_terminal_event(installation, chat):
    installation.configure(notifier={"chat": chat.settings}, rule=[{"on": ["started", "failed"], "notify": "chat"}])
    run_watch_once(
        installation,
        *(build_capture(job, "RUNNING", user=f"user{job}") for job in range(1, 9)),
        build_capture(8, user="user8"),
    )
    assert len(chat.messages) == 7 and "2 jobs" in list_titles(chat)[6] and "1 failed" in list_titles(chat)[6]


def test_backlog_is_coalesced_after_outage(chat_installation, chat):
    clock = Clock(chat_installation, "2027-01-04T12:00Z")
    chat.scripted_responses.extend([chat.transient_error] * 100)
    for job in range(1, 25):
        run_watch_once(chat_installation, build_capture(job), status=1)
        clock.advance(3600)
    chat.scripted_responses.clear()
    run_watch_once(chat_installation)
    assert list_failure_counts(chat) == [1, 1, 1, 21]


def test_backlog_coalescing_includes_interim_array_summaries(chat_installation, chat):
    clock = Clock(chat_installation, "2027-01-04T12:00Z")
    chat.scripted_responses.extend([chat.transient_error] * 100)
    for index in range(30):
        run_watch_once(chat_installation, build_pending_tasks(f"{index + 1}-99"), build_task(index), status=1)
        clock.advance(3700)
    chat.scripted_responses.clear()
    run_watch_once(chat_installation)
    # Messages with a delivery attempt during the outage are not coalesced.
    assert len(chat.messages) <= 10, list_titles(chat)
    assert chat_installation.get_status()["waiting"] == chat_installation.get_status()["held"] == []


def test_backlog_coalescing_preserves_per_job_order(installation, chat):
    installation.configure(notifier={"chat": chat.settings}, rule=[{"on": ["started", "failed"], "notify": "chat"}])
    clock = Clock(installation, "2027-01-04T12:00Z")
    chat.scripted_responses.extend([chat.transient_error] * 3)
    others = [build_capture(job, user=f"user{job}") for job in range(2, 12)]
    for texts in [[build_capture(1, "RUNNING")], others[:5], [*others[5:], build_capture(1)]]:
        run_watch_once(installation, *texts, status=1)
        clock.advance(3600)
    run_watch_once(installation)
    assert list_failure_counts(chat) == [1, 9, 0, 1] and "Job 1 " in list_titles(chat)[3]


def test_retried_summary_preserves_per_job_order(installation, chat):
    installation.configure(notifier={"chat": chat.settings}, rule=[{"on": ["started", "failed"], "notify": "chat"}])
    write_subscription(installation, CURRENT_USER, quiet_hours="22:00-07:00")
    clock = Clock(installation, "2027-01-04T23:00Z")
    run_watch_once(installation, *(build_capture(job, "RUNNING", user=CURRENT_USER) for job in (1, 2)))
    clock.set_time("2027-01-05T08:00Z")
    chat.scripted_responses.extend([chat.transient_error] * 4)
    installation.start_watcher()
    wait_until(lambda: chat.requests)
    installation.append(build_capture(1, user=CURRENT_USER))
    wait_until(lambda: len(chat.messages) == 2)
    assert list_failure_counts(chat) == [0, 1]


def test_send_interval_applies_after_three_messages(installation, start_mock):
    slack = start_mock(Slack)
    installation.configure(notifier={"slack": slack.settings}, rule=[{"notify": "slack"}])
    run_watch_once(installation, *(build_capture(job, user=f"user{job}") for job in range(1, 7)))
    # Slack accepts one message per second, and allows short bursts.
    assert [
        sent_at - slack.attempt_times[0] >= number - 2.01 for number, sent_at in enumerate(slack.attempt_times)
    ] == [True] * 6
