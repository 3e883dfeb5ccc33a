"""Command run times, and their scaling with input size."""

import os
import re
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import harness
from harness import (
    BINARY,
    FIRST_ID,
    Metrics,
    build_failed_capture,
    create_temp_directory,
    run_interleaved,
    time_command,
    write_config,
)


def measure_seconds(command: Sequence[str], env: dict[str, str] | None = None) -> Metrics:
    return {"s": time_command(command, env)}


def write_stream(path: Path, size: int) -> int:
    """Jobs of 200 captures and two events each. While a job runs, its clock and its usage differ in every capture."""
    terminal_capture, start = harness.read_real_capture("failed-exit-1", 2), datetime(2026, 6, 28, 0, 9, 39)
    snapshots = []
    for index in range(200):
        text = harness.RUNNING_CAPTURE if index < 190 else terminal_capture
        text = re.sub(
            r"captured .*", (start + timedelta(seconds=5 * index)).strftime("captured %a %b %d %T SAST %Y"), text
        )
        if index < 190:
            text = text.replace("RunTime=00:00:15", f"RunTime=00:{index // 12:02}:{index % 12 * 5:02}")
            text = text.replace("MaxRAM=1.4G", f"MaxRAM={1 + index / 50:.1f}G").replace("710299516", str(index * 7919))
        snapshots.append(text)
    jobs = size // sum(map(len, snapshots)) + 1
    with path.open("w") as stream:
        # Interleave the snapshots of 100 jobs at a time, as on a cluster.
        for first in range(0, jobs, 100):
            ids = [str(FIRST_ID + job) for job in range(first, min(jobs, first + 100))]
            stream.writelines(text.replace("963667", job) for text in snapshots for job in ids)
    return jobs


def write_distinct_records(path: Path, job_count: int) -> None:
    with path.open("w") as capture:
        for job in range(job_count):
            capture.write(build_failed_capture(job, f"u{job % 50}") if job % 2 else harness.build_running_capture(job))


def measure_replay() -> Metrics:
    with create_temp_directory() as directory:
        jobs, command = (
            write_stream(directory / "stream", 10**9),
            [BINARY, "replay", "--json", str(directory / "stream")],
        )
        measure_wc = partial(measure_seconds, ["wc", "-w", str(directory / "stream")], {"LC_ALL": "C"})
        metrics = run_interleaved(3, jobherald=partial(measure_seconds, command), wc=measure_wc)
        return metrics | {
            "ratio": metrics["jobherald_s"] / metrics["wc_s"],
            "jobs": jobs,
            "mib": harness.measure_peak_mib(command),
        }


def measure_distinct_records() -> Metrics:
    """100,000 records as text, half running and half failed. BASELINE_BINARY names another version to compare with."""
    with create_temp_directory() as directory:
        write_distinct_records(capture := directory / "capture.txt", 100_000)
        binaries = {"": BINARY} | ({"baseline_": path} if (path := os.environ.get("BASELINE_BINARY")) else {})
        commands = {
            f"{prefix}{arguments[0]}": partial(measure_seconds, [binary, *arguments, str(capture)])
            for prefix, binary in binaries.items()
            for arguments in (["replay"], ["why", "--record"])
        }
        return run_interleaved(3, **commands)


def measure_unknown_jobs() -> Metrics:
    """The CPU time that 2,000 "Invalid job id" captures add to a replay of 2,000 and of 20,000 running tasks."""
    header = "JOB DETAILS FOR JOB {}\n\ncaptured Sun Jun 28 00:19:39 SAST 2026\n\n"
    record = "JobId={0} ArrayJobId=1 ArrayTaskId={0} JobName=task\n" + harness.RUNNING_CAPTURE.split("\n\n", 4)[4]
    # Fifty times as many, so that their cost exceeds the noise.
    error = "slurm_load_jobs error: Invalid job id specified\n"
    unknown = "".join(header.format(FIRST_ID + job) + error for job in range(100_000))
    metrics = Metrics()
    with create_temp_directory() as directory:
        for task_count in (2_000, 20_000):
            tasks = "".join(header.format(task) + record.format(task) for task in range(2, task_count + 2))
            (directory / "tasks").write_text(tasks)
            (directory / "both").write_text(tasks + unknown)
            replays = {
                name: partial(harness.measure_usage, [BINARY, "replay", "--json", str(directory / name)])
                for name in ("tasks", "both")
            }
            usage = run_interleaved(9, **replays)
            metrics[f"beside_{task_count}_ms"] = (usage["both_cpu_s"] - usage["tasks_cpu_s"]) / 50 * 1000
    return metrics


def measure_why_log() -> Metrics:
    """The larger log has the same first and last megabyte, with a sparse region between."""
    lines = "".join(f"[rank0] step {step}: loss 0.{step:05}, lr 3e-4, 51.2 it/s\n" for step in range(20_000)).encode()
    error = b"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
    with create_temp_directory() as directory:
        (directory / "small").write_bytes(lines + error)
        with open(directory / "large", "wb") as large:
            large.write(lines)
            large.seek(10**10)
            large.write(lines + error)
        why = [BINARY, "why", "--log"]
        return run_interleaved(
            31,
            mb=partial(measure_seconds, [*why, f"{directory}/small"]),
            ten_gb=partial(measure_seconds, [*why, f"{directory}/large"]),
        )


def measure_scaling() -> Metrics:
    """Each command on 10,000 jobs and on 100,000: half live, half failed and waiting in a digest."""

    def measure_commands(jobs: int) -> Metrics:
        with create_temp_directory() as directory:
            capture = directory / "capture.txt"
            write_distinct_records(capture, jobs)
            jobherald = write_config(
                directory, harness.build_webhook_config("http://127.0.0.1:9/", 'digest = "weekly"')
            )
            time_command([*jobherald, "watch", "--once", "--from-start"])
            commands = {
                "replay": ["replay", str(capture)],
                "why": ["why", "--record", str(capture)],
                "digest": ["digest"],
                "status": ["status"],
                "history": ["history", str(FIRST_ID + 1)],
                "start": ["watch", "--once"],
            }
            return run_interleaved(
                3, **{name: partial(measure_seconds, [*jobherald, *arguments]) for name, arguments in commands.items()}
            )

    baseline, tenfold = measure_commands(10_000), measure_commands(100_000)
    return baseline | {key.replace("_s", "_times"): tenfold[key] / baseline[key] for key in baseline}
