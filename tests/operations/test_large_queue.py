"""A queue that is large enough for the watcher to pack its jobs."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

from support.installation import wait_until
from support.records import build_capture, build_record
from support.scripted_slurm import ScriptedSlurm

JOB_COUNT = 5000


def test_each_change_in_a_large_queue_is_reported_once(installation, hook):
    slurm = ScriptedSlurm(installation.directory)
    rules = [
        {"on": ["started", "failed", "lost"], "notify": "hook"},
        {"on": "pending", "cause": "never-starts", "notify": "hook"},
    ]
    installation.configure(source=[slurm.source], notifier={"hook": hook.settings}, rule=rules)
    submitted = datetime.now(UTC) - timedelta(minutes=5)
    records = {job: build_record(job, "RUNNING", submitted=submitted) for job in range(1, JOB_COUNT)}

    def poll_events():
        known_count = len(hook.messages)
        slurm.set_records(*records.values())
        installation.run("watch", "--once")
        events = [event for post in hook.messages[known_count:] for event in post.raw["events"]]
        return sorted((int(event["job"]["id"]), event["event"]) for event in events)

    assert poll_events() == []
    slurm.take_calls()
    records[5] = build_record(5, "FAILED", submitted=submitted)
    del records[3000]
    records[JOB_COUNT] = build_record(JOB_COUNT, "RUNNING", submitted=submitted)
    records[20_000] = build_record(
        20_000, "PENDING", reason="Dependency", dependency="afterok:5(unfulfilled)", submitted=submitted
    )
    assert poll_events() == [(5, "failed"), (3000, "lost"), (JOB_COUNT, "started"), (20_000, "pending")]
    # The first poll stored every job's mail settings, so a restart does not list them again.
    assert not [call for call in slurm.take_calls() if call.endswith("show job")]
    assert poll_events() == []


def test_a_live_job_takes_less_than_1_kib(installation):
    def measure_peak_kib():
        watcher = installation.start_watcher(wait=False)
        wait_until(lambda: "watching" in watcher.log, lambda: watcher.log, timeout_s=180)
        peak_kib = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{watcher.process.pid}/status").read_text())[1])
        watcher.stop()
        return peak_kib

    peaks = []
    for job_count in (10_000, 35_000):
        installation.configure(state_dir=str(installation.directory / f"state-{job_count}"))
        with installation.capture.open("w") as capture:
            capture.writelines(build_capture(job, "RUNNING", user=f"user{job % 50}") for job in range(1, job_count))
        # The first read, and a restart.
        peaks.append([measure_peak_kib(), measure_peak_kib()])
    for small, large in zip(*peaks, strict=True):
        assert (large - small) / 25_000 < 1, peaks
