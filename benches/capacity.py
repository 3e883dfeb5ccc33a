"""A watcher's memory and disk usage."""

import json
import os
import subprocess
import sys
import time
from functools import partial

import harness
from harness import (
    Metrics,
    build_failed_capture,
    build_webhook_config,
    create_temp_directory,
    run_watcher,
    wait_until,
    write_config,
)
from receivers import create_webhook_protocol, run_receiver


def measure_idle_usage(pid: int) -> Metrics:
    cpu, seconds = harness.get_cpu_seconds(pid), 60
    time.sleep(seconds)
    return {"peak_mib": harness.get_peak_mib(pid), "idle_percent": (harness.get_cpu_seconds(pid) - cpu) / seconds * 100}


def measure_live_jobs() -> Metrics:
    """100,000 running jobs."""
    with create_temp_directory() as directory:
        (directory / "capture.txt").write_text("".join(map(harness.build_running_capture, range(100_000))))
        with run_watcher(write_config(directory), directory) as pid:
            return measure_idle_usage(pid)


def measure_passes(command: list[str], job_count: int, env: dict[str, str] | None = None) -> Metrics:
    """Three runs of `watch --once`: the baseline, one that stores each pending job's event, and one with no change."""
    metrics = Metrics()
    for name in ("first", "second", "third"):
        usage = harness.measure_usage([*command, "watch", "--once"], env)
        metrics[f"{name}_cpu_s"] = usage["cpu_s"]
        metrics[f"{name}_kib_a_job"] = usage["mib"] * 1024 / job_count
    return metrics


def measure_queue() -> Metrics:
    """JOBS queued jobs, from a capture and from fake Slurm commands. KINDS selects among these."""
    job_count, metrics = int(os.environ.get("JOBS", 100_000)), Metrics()
    for kind in os.environ.get("KINDS", "capture,running,pending,dependent").split(","):
        with create_temp_directory() as directory:
            if kind == "capture":
                with (directory / "capture.txt").open("w") as capture:
                    capture.writelines(map(harness.build_running_capture, range(job_count)))
                results = measure_passes(write_config(directory), job_count)
            else:
                script = f"#!{sys.executable} -S\n{(harness.ROOT / 'benches/queue_commands.py').read_text()}"
                for name in ("squeue", "scontrol"):
                    (directory / name).write_text(script)
                    (directory / name).chmod(0o755)
                source = f'type = "slurm"\nusers = "all"\nbin_dir = "{directory}"'
                env = {"QUEUE_SIZE": str(job_count), "QUEUE_KIND": kind, "QUEUE_TIME": str(int(time.time()) - 600)}
                results = measure_passes(write_config(directory, source=source), job_count, env)
            metrics |= {f"{kind}_{key}": value for key, value in results.items()}
    return metrics


def measure_idle_files() -> Metrics:
    """10,000 files of one running job each, last written an hour ago."""
    with create_temp_directory() as directory:
        (directory / "captures").mkdir()
        for job in range(10_000):
            (path := directory / "captures" / f"{job}.txt").write_text(harness.build_running_capture(job))
            os.utime(path, (time.time() - 3600,) * 2)
        with run_watcher(
            write_config(directory, source=f'type = "capture"\npath = "{directory}/captures/*.txt"'), directory
        ) as pid:
            return measure_idle_usage(pid)


def measure_retention() -> Metrics:
    """One watcher through DAYS days of JOBS_A_DAY failed jobs, each sent to a webhook, an hour at a time."""
    jobs_per_day, days = int(os.environ.get("JOBS_A_DAY", 24_000)), int(os.environ.get("DAYS", 30))
    keep, jobs_per_hour, metrics = os.environ.get("KEEP", "14d"), jobs_per_day // 24, Metrics()
    with create_temp_directory() as directory, run_receiver(create_webhook_protocol, jobs_per_day * days) as arrivals:
        (clock := directory / "clock").write_text("0")
        jobherald = write_config(directory, build_webhook_config(arrivals.url), top_level_keys=f'keep = "{keep}"')

        def is_drained() -> bool:
            return not json.loads(subprocess.check_output([*jobherald, "status", "--json"]))["waiting"]

        with run_watcher(jobherald, directory, {"JOBHERALD_CLOCK_FILE": str(clock)}) as pid:
            for hour in range(days * 24):
                first = hour * jobs_per_hour
                (directory / "next").write_text("".join(map(build_failed_capture, range(first, first + jobs_per_hour))))
                (directory / "next").rename(directory / "capture.txt")
                wait_until(partial(arrivals.has_received, first + jobs_per_hour), "an hour's jobs")
                (directory / "next").write_text(str((hour + 1) * 3600))
                (directory / "next").rename(clock)
                if (hour + 1) % 24 == 0:
                    # The watcher checks the clock once a second, and prunes afterwards.
                    time.sleep(2.2)
                if (hour + 1) % (days * 4) == 0:
                    wait_until(is_drained, "the outbox to empty")
                    day = f"day_{(hour + 1) / 24:g}"
                    metrics[f"{day}_disk_mib"] = (
                        sum(file.stat().st_size for file in (directory / "state").iterdir()) / 2**20
                    )
                    metrics[f"{day}_peak_mib"] = harness.get_peak_mib(pid)
    return metrics
