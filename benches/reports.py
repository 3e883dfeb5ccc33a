"""`report` on a million stored jobs, through the socket, while the watcher delivers."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import harness
from harness import Metrics, build_failed_capture, build_webhook_config, create_temp_directory, time_command
from receivers import create_webhook_protocol, run_receiver

JOB_COUNT = 1_000_000
SAMPLE_COUNT = 100


def insert_jobs(path: Path) -> float:
    """Inserts 6 days of jobs of 500 users on 1,000 nodes, a seventh of them failed. Returns the bytes per job."""
    with sqlite3.connect(path) as store:
        initial_size = path.stat().st_size
        parameters = {"count": JOB_COUNT, "now": int(time.time())}
        store.execute(
            """WITH RECURSIVE jobs(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM jobs WHERE i < :count)
            INSERT INTO job_records SELECT NULL, 50000000 + i, random() % 2000000000, 'cluster', 'user' || i % 500,
                'account' || i % 50, 'partition' || i % 3,
                iif(i % 11, printf('node%04d', i % 997), printf('node[%04d-%04d]', i % 997, i % 997 + 3)),
                iif(i % 7, 'completed', 'failed'), iif(i % 7, NULL, 'missing-package'), 1,
                :now - (:count - i) * 518400 / :count, 1, i % 9000, 57600, 31000, 235929600, 91000000,
                iif(i % 5, 0, 7200), NULL, iif(i % 7, NULL, (:now / 86400 << 44) + i % 70000), :now,
                'train-model-' || i % 100, iif(i % 7, 'COMPLETED', 'FAILED'), 7200 FROM jobs""",
            parameters,
        )
        store.execute(
            """INSERT OR IGNORE INTO job_errors SELECT error, user, error % 5000,
                'The Python package `package' || error % 5000 || '` is not installed', NULL, 1, 'A package is missing'
            FROM job_records WHERE error IS NOT NULL"""
        )
    store.close()
    return (path.stat().st_size - initial_size) / JOB_COUNT


def measure() -> Metrics:
    with create_temp_directory() as directory, run_receiver(create_webhook_protocol, 100_000) as arrivals:
        jobherald = harness.write_config(directory, build_webhook_config(arrivals.url))
        (directory / "capture.txt").touch()
        time_command([*jobherald, "watch", "--once"])
        bytes_per_job = insert_jobs(directory / "state/jobherald.db")
        report = [*jobherald, "report", "--source", "site"]

        def measure_latency(job: int) -> float:
            started_at = time.monotonic()
            with open(directory / "capture.txt", "a") as capture:
                capture.write(build_failed_capture(job))
            harness.wait_until(lambda: arrivals.has_received(job + 1), f"delivery {job}")
            return 1000 * float(arrivals.times[job] - started_at)

        with harness.run_watcher(jobherald, directory) as pid, ThreadPoolExecutor(1) as pool:
            idle_latencies = [measure_latency(job) for job in range(SAMPLE_COUNT)]
            reports = pool.submit(lambda: [time_command(report) for _ in range(5)])
            busy_latencies: list[float] = []
            while not reports.done():
                busy_latencies.append(measure_latency(SAMPLE_COUNT + len(busy_latencies)))
                time.sleep(0.05)
            return {
                "report_s": median(reports.result()),
                "list_s": time_command([*jobherald, "list", "--user", "user1"]),
                "bytes_per_job": bytes_per_job,
                "idle_delivery_ms": median(idle_latencies),
                "busy_delivery_ms": median(busy_latencies),
                "busy_delivery_max_ms": max(busy_latencies),
                "mib": harness.get_peak_mib(pid),
            }
