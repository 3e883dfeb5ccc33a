"""Under injected faults, no event is lost and only sends interrupted by SIGKILL are repeated.

JOBHERALD_FAULTS=long runs 10,000 events with 200 kills. JOBHERALD_SEED seeds the fault schedule.
"""

import base64
import contextlib
import hmac
import os
import random
import shutil
import subprocess
import time
from collections import Counter, defaultdict

import pytest

from support.host import Clock
from support.installation import run_watch_once, wait_until
from support.records import build_capture
from support.services_http import NO_RESPONSE, Response
from support.sink import Sink, list_event_kinds, list_failure_counts

IS_LONG = os.environ.get("JOBHERALD_FAULTS") == "long"
JOB_COUNT, BATCH_COUNT = (5000, 200) if IS_LONG else (300, 12)
SEED = int(os.environ.get("JOBHERALD_SEED", 1))


def build_signing_key(watcher):
    return f"watcher {watcher:24}".encode()


class FlakySink(Sink):
    """Fails each request with `probability`. Each watcher has its own signing key, which identifies the sender."""

    def __init__(self, probability):
        self.probability, self.rng, self.senders, self.failure_count = probability, random.Random(SEED), [], 0
        super().__init__()

    def respond(self, request):
        if self.rng.random() < self.probability:
            self.failure_count += 1
            fault = self.rng.choice(
                [None, Response(500), self.build_rate_limit_response(0), self.transient_error, *[NO_RESPONSE] * IS_LONG]
            )
            if fault is None:
                raise ConnectionResetError
            return fault
        # A killed watcher can leave a truncated request.
        if len(request.body) < int(request.headers.get("Content-Length", 1)):
            raise ConnectionResetError
        return super().respond(request)

    def handle_request(self, request):
        signed = f"{request.headers['webhook-id']}.{request.headers['webhook-timestamp']}.".encode() + request.body
        signature = base64.b64decode(request.headers["webhook-signature"].removeprefix("v1,"))
        self.senders.append(
            next(n for n in range(1000) if hmac.digest(build_signing_key(n), signed, "sha256") == signature)
        )
        return super().handle_request(request)


class TmpfsDisk:
    """A 96 MiB tmpfs mounted at `directory`."""

    def __init__(self, directory):
        self.directory = directory
        directory.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m,mode=700", "state", directory], check=True)

    def exhaust_space(self):
        with contextlib.suppress(OSError), (self.directory / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 20))

    def free_space(self):
        (self.directory / "filler").unlink(missing_ok=True)


@pytest.fixture
def disk(installation):
    yield TmpfsDisk(installation.state)
    subprocess.run(["umount", "--lazy", installation.state], check=True)


class FaultInjectionRun:
    """Appends each job's start and failure in batches, and injects faults between the batches."""

    def __init__(self, installation, receiver, relay=None):
        self.installation, self.receiver, self.rng, self.killed_indices = (
            installation,
            receiver,
            random.Random(SEED),
            set(),
        )
        installation.configure(
            notifier={"hook": receiver.settings | {"secret": {"env": "KEY"}}}
            | ({"mail": relay.settings} if relay else {}),
            rule=[{"on": ["started", "failed"], "notify": "hook"}, *([{"notify": "mail"}] if relay else [])],
            smtp=relay and relay.smtp,
        )
        steps = [
            (job + offset, job, state) for job in range(1, JOB_COUNT + 1) for offset, state in self.draw_state_offsets()
        ]
        self.captures = [build_capture(job, state, user=f"user{job % 50}") for _, job, state in sorted(steps)]
        self.start_watcher()

    def draw_state_offsets(self):
        return [(0, "RUNNING"), (self.rng.choice([0.5, 3, 100]), "FAILED")]

    def start_watcher(self):
        key = base64.b64encode(build_signing_key(len(self.installation.watchers))).decode()
        self.watcher = self.installation.start_watcher("--from-start", wait=False, env={"KEY": f"whsec_{key}"})

    def kill_and_restart(self):
        assert self.watcher.process.poll() is None, self.watcher.log
        self.killed_indices.add(len(self.installation.watchers) - 1)
        self.watcher.kill()
        self.start_watcher()

    def stop_and_restart(self):
        self.watcher.wait_for_log("watching").stop()
        self.start_watcher()

    def rotate_capture(self):
        # As with logrotate, a higher number is older.
        rotated_path = self.installation.capture.with_suffix(
            f".txt.{999 - len(list(self.installation.directory.glob('capture.*')))}"
        )
        if self.rng.random() < 0.5:
            self.installation.capture.rename(rotated_path)
        else:
            shutil.copy(self.installation.capture, rotated_path)
        self.installation.capture.write_text("")

    def run_batches(self, *faults):
        """Calls each of `faults` after each batch of captures."""
        for batch_index in range(BATCH_COUNT):
            self.installation.append(
                *self.captures[
                    2 * JOB_COUNT * batch_index // BATCH_COUNT : 2 * JOB_COUNT * (batch_index + 1) // BATCH_COUNT
                ]
            )
            time.sleep(self.rng.random() ** 2 * 0.5)
            for fault in faults:
                fault()

    def with_probability(self, fault, probability=0.3):
        return lambda: self.rng.random() < probability and fault()

    def assert_delivery(self):
        receiver = self.receiver
        self.wait_for_all_events()
        wait_until(lambda: not self.installation.get_status()["waiting"], timeout_s=300)
        self.watcher.wait_for_log("watching").stop()
        copies, kinds_by_job = defaultdict(list), defaultdict(list)
        for message, sender in zip(receiver.messages, receiver.senders, strict=True):
            (event,) = message.raw["events"]
            copies[event["job"]["id"], event["event"]].append((sender, message.id))
            kinds_by_job[event["job"]["id"]].append(event["event"])
        assert len(copies) == 2 * JOB_COUNT and self.installation.get_status()["given_up"] == []
        for job, kinds in kinds_by_job.items():
            assert list(dict.fromkeys(kinds)) == ["started", "failed"], job
        for event, deliveries in copies.items():
            senders = sorted(sender for sender, _ in deliveries)
            assert len({id for _, id in deliveries}) == 1, event
            assert len(set(senders)) == len(senders) and set(senders[:-1]) <= self.killed_indices, event
        duplicate_count = len(receiver.messages) - len(copies)
        print(f"{len(copies)} events, {len(self.killed_indices)} kills")
        print(f"{receiver.failure_count} failed requests, {duplicate_count} duplicates")

    def wait_for_all_events(self):
        """Fails if no new event arrives for 60 s."""
        while (count := self.count_received()) < 2 * JOB_COUNT:
            wait_until(lambda count=count: time.sleep(0.1) or self.count_received() > count, self.describe_missing, 60)

    def count_received(self):
        return len({message.id for message in list(self.receiver.messages)})

    def describe_missing(self):
        jobs = set(range(1, JOB_COUNT + 1)) - {job for job, count in Counter(self.receiver.jobs).items() if count > 1}
        return f"jobs {sorted(jobs)}\n{self.installation.get_status()}\n{self.watcher.log}"


def test_sigkill_loses_no_event_and_repeats_only_uncommitted_sends(installation, start_mock):
    injection = FaultInjectionRun(installation, start_mock(FlakySink, probability=0))
    injection.run_batches(injection.kill_and_restart)
    injection.assert_delivery()


def test_no_duplicates_without_sigkill(installation, start_mock):
    injection = FaultInjectionRun(installation, start_mock(FlakySink, probability=0.003 if IS_LONG else 0.03))
    injection.watcher.wait_for_log("watching")
    injection.run_batches(
        injection.with_probability(injection.rotate_capture),
        injection.with_probability(injection.stop_and_restart, 4 / BATCH_COUNT),
    )
    injection.assert_delivery()
    assert injection.receiver.failure_count > 0


@pytest.mark.root
def test_combined_faults_lose_no_event(installation, start_mock, relay, disk):
    clock = Clock(installation, "2027-01-04T12:00Z")
    injection = FaultInjectionRun(installation, start_mock(FlakySink, probability=0.003 if IS_LONG else 0.02), relay)
    injection.watcher.wait_for_log("watching")

    def fill_disk():
        injection.watcher.wait_for_log("watching")
        disk.exhaust_space()

    injection.run_batches(
        injection.with_probability(injection.rotate_capture),
        injection.with_probability(lambda: clock.advance(injection.rng.choice([-7200, -90, 90, 7200]))),
        injection.with_probability(lambda: relay.scripted_responses.append(relay.transient_error)),
        disk.free_space,
        injection.kill_and_restart,
        injection.with_probability(fill_disk),
    )
    disk.free_space()
    injection.wait_for_all_events()
    relay.scripted_responses.clear()
    clock.advance(5 * 3600)
    wait_until(lambda: not installation.get_status()["held"], timeout_s=300)
    injection.assert_delivery()
    counts = set(zip([mail.id for mail in relay.messages], list_failure_counts(relay), strict=True))
    assert sum(count for _, count in counts) == JOB_COUNT and len(dict(counts)) == len(counts)


@pytest.mark.root
@pytest.mark.parametrize("is_stopped", [False, True], ids=["running", "stopped during recovery"])
def test_full_disk_delays_events_without_loss(installation, sink, disk, is_stopped):
    watcher = installation.configure(notifier={"sink": sink.settings}, rule=[{"notify": "sink"}]).start_watcher()
    disk.exhaust_space()
    installation.append(*(build_capture(job) for job in range(1, 101)))
    watcher.wait_for_log("Nothing is lost")
    installation.append(*(build_capture(job) for job in range(101, 201)))
    # Long enough for the source to read jobs 101 to 200.
    time.sleep(1.5)
    if is_stopped:
        watcher.process.terminate()
    disk.free_space()
    if is_stopped:
        assert watcher.process.wait(30) == 0
        installation.start_watcher()
    wait_until(lambda: sink.jobs == list(range(1, 201)), lambda: sink.jobs)


def test_copytruncate_while_reading_rotated_file_loses_no_record(installation, sink):
    def copy_and_truncate(number):
        shutil.copy(installation.capture, installation.capture.with_suffix(f".txt.{number}"))
        installation.capture.write_text("")

    rules = [{"on": ["started", "failed"], "notify": "sink"}]
    run_watch_once(installation.configure(notifier={"sink": sink.settings}, rule=rules), build_capture(1))
    installation.append(build_capture(2), *(build_capture(job, "COMPLETED") for job in range(100, 10_000)))
    copy_and_truncate(1)
    installation.append(build_capture(3, "RUNNING"))
    installation.start_watcher(wait=False)
    wait_until(lambda: 2 in sink.jobs)
    copy_and_truncate(2)
    installation.append(build_capture(3))
    wait_until(lambda: sink.jobs == [1, 2, 3, 3], lambda: sink.jobs)


def test_hung_receiver_is_retried_and_blocks_no_other(installation, sink, start_mock):
    hanging = start_mock(Sink)
    hanging.scripted_responses.append(NO_RESPONSE)
    rules = [{"on": ["started", "failed"], "notify": ["hanging", "sink"]}]
    installation.configure(notifier={"hanging": hanging.settings, "sink": sink.settings}, rule=rules).start_watcher()
    installation.append(build_capture(1, "RUNNING"), build_capture(1))
    wait_until(lambda: sink.jobs == [1, 1])
    assert hanging.messages == []
    wait_until(lambda: hanging.jobs == [1, 1], timeout_s=60)
    assert list_event_kinds(hanging) == ["started", "failed"]


def test_retry_after_persists_across_restart(installation, sink):
    sink.scripted_responses.append(sink.build_rate_limit_response(3600))
    installation.configure(notifier={"sink": sink.settings}, rule=[{"notify": "sink"}])
    run_watch_once(installation, build_capture(1), status=1)
    run_watch_once(installation, build_capture(2), status=1)
    assert len(sink.requests) == 1 and installation.get_status()["waiting"][0]["messages"] == 2


def test_backward_clock_step_does_not_extend_retry_after(installation, sink):
    sink.scripted_responses.append(sink.build_rate_limit_response(10))
    clock = Clock(
        installation.configure(notifier={"sink": sink.settings}, rule=[{"notify": "sink"}]), "2027-01-04T12:00Z"
    )
    run_watch_once(installation, build_capture(1), status=1)
    clock.advance(-7200)
    run_watch_once(installation)
    assert sink.jobs == [1]


def test_all_messages_are_delivered_after_multi_day_outage(installation, relay):
    clock = Clock(installation.configure(keep="1d", smtp=relay.smtp, rule=[{"notify": "owner"}]), "2027-01-04T12:00Z")
    relay.on_sender = lambda: relay.transient_error
    for job in range(1, 6):
        run_watch_once(installation, build_capture(job), status=1)
        clock.advance(3 * 86400)
    relay.on_sender = lambda: None
    run_watch_once(installation)
    assert list_failure_counts(relay) == [1] * 5


def test_repeatedly_failing_message_does_not_block_queue(installation, start_mock):
    class SelectiveFailureSink(Sink):
        def handle_request(self, request):
            return Response(500) if request.json["events"][0]["job"]["id"] == "1" else super().handle_request(request)

    sink = start_mock(SelectiveFailureSink)
    installation.configure(notifier={"sink": sink.settings}, rule=[{"notify": "sink"}]).start_watcher()
    installation.append(build_capture(1))
    wait_until(lambda: sink.requests)
    installation.append(build_capture(2))
    wait_until(lambda: sink.jobs == [2])
    assert installation.get_status()["given_up"] == []
