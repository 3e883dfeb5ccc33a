"""The store's size for each job, the cost of `history`, and memory while a destination is down."""

import random
import subprocess
from collections.abc import Callable
from functools import partial
from statistics import median

import harness
from harness import (
    FIRST_ID,
    Metrics,
    build_failed_capture,
    build_webhook_config,
    create_temp_directory,
    run_watcher,
    time_command,
    wait_until,
    write_config,
)
from receivers import create_webhook_protocol, run_receiver


def build_varied_capture(index: int) -> str:
    """A failed job of one of 500 users, with its own directory, script, node and times."""
    rng = random.Random(index)
    user, project = f"user{rng.randrange(500)}", rng.choice(["climate", "vision", "md", "genomes", "llm"])
    text = build_failed_capture(index, user, f"/scratch/{user}/{project}/logs/run-{FIRST_ID + index}.log")
    text = text.replace("usrfiv005/tmp", f"{user}/{project}").replace("cuda_check", f"step_{rng.randrange(1000)}")
    text = text.replace("srvrocgpu010", f"node{rng.randrange(1000):03}")
    text = text.replace("T16:53:08", f"T{rng.randrange(21):02}:{rng.randrange(60):02}:{rng.randrange(60):02}")
    return text.replace("ExitCode=127:0", f"ExitCode={rng.choice([1, 1, 2, 126, 127, 139])}:0")


def measure_bytes_per_job(build_capture: Callable[[int], str], rule_count: int) -> float:
    job_count = 10_000
    conditions = [f'user = "user{index}"' if index % 2 else f'name = "step_{index}*"' for index in range(1, rule_count)]
    rules = "".join(f'[[rule]]\n{condition}\nnotify = "hook"\n' for condition in conditions)
    with create_temp_directory() as directory, run_receiver(create_webhook_protocol, job_count) as arrivals:
        jobherald = write_config(directory, build_webhook_config(arrivals.url) + rules)
        (directory / "capture.txt").write_text("".join(map(build_capture, range(job_count))))
        time_command([*jobherald, "watch", "--once", "--from-start"])
        arrivals.wait_for_count(job_count)
        return sum(file.stat().st_size for file in (directory / "state").iterdir()) / job_count


def measure_disk() -> Metrics:
    """10,000 failures that are each sent to a webhook: those of `race`, and varied ones."""
    return {
        f"{name}_bytes_with_{rule_count}_rules": measure_bytes_per_job(build_capture, rule_count)
        for name, build_capture in [("race", build_failed_capture), ("varied", build_varied_capture)]
        for rule_count in (1, 50, 200)
    }


def measure_history() -> Metrics:
    """`history` of one task of a 30,000-task array, against that of an unknown job."""

    def build_task_capture(task: int) -> str:
        first_line = f"JobId={FIRST_ID + task} ArrayJobId={FIRST_ID} ArrayTaskId={task} JobName=task"
        return build_failed_capture(task).replace("usrfiv005(", f"{first_line}\n   UserId=usrfiv005(")

    with create_temp_directory() as directory:
        jobherald = write_config(directory)
        (directory / "capture.txt").write_text("".join(map(build_task_capture, range(30_000))))
        time_command([*jobherald, "watch", "--once", "--from-start"])

        def time_history(job: str, status: int) -> float:
            command = ["sh", "-c", f'"$@" 2>/dev/null; [ $? = {status} ]', "sh", *jobherald, "history", job]
            return median(time_command(command) for _ in range(31)) * 1000

        task_ms, unknown_ms = time_history(f"{FIRST_ID}_15000", 0), time_history("1", 1)
    return {"task_ms": task_ms, "unknown_ms": unknown_ms, "ratio": task_ms / unknown_ms}


def measure_outage() -> Metrics:
    """A week of 24,000 failures a day, an hour at a time, for a webhook that refuses connections."""
    jobs_per_hour, metrics = 1000, Metrics()
    with create_temp_directory() as directory:
        (clock := directory / "clock").write_text("0")
        jobherald = write_config(directory, build_webhook_config(f"http://127.0.0.1:{harness.find_free_port()}/"))

        def is_stored(job: int) -> bool:
            return subprocess.run([*jobherald, "history", str(FIRST_ID + job)], capture_output=True).returncode == 0

        with run_watcher(jobherald, directory, {"JOBHERALD_CLOCK_FILE": str(clock)}) as pid:
            for hour in range(7 * 24):
                jobs = range(hour * jobs_per_hour, (hour + 1) * jobs_per_hour)
                (directory / "next").write_text("".join(map(build_failed_capture, jobs)))
                (directory / "next").rename(directory / "capture.txt")
                wait_until(partial(is_stored, jobs[-1]), "an hour's jobs", 0.05)
                (directory / "next").write_text(str((hour + 1) * 3600))
                (directory / "next").rename(clock)
                if hour + 1 in (24, 4 * 24, 7 * 24):
                    metrics[f"day_{(hour + 1) // 24}_peak_mib"] = harness.get_peak_mib(pid)
    return metrics
