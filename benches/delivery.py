"""Delivery throughput and latency, with a fully durable outbox."""

import http.client
import json
import os
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

import harness
from harness import (
    FIRST_ID,
    Metrics,
    build_failed_capture,
    build_webhook_config,
    create_temp_directory,
    run_interleaved,
    run_watcher,
    write_config,
)
from receivers import Arrivals, build_smtp_protocol_factory, create_webhook_protocol, run_receiver

BURST_SIZE = 10_000

#: Serializes a range of jobs, and returns the function that submits them.
Feed = Callable[[range], Callable[[], object]]
Implementation = Callable[[Path, str], AbstractContextManager[tuple[int, Feed]]]


@contextmanager
def run_jobherald(directory: Path, url: str) -> Iterator[tuple[int, Feed]]:
    command = write_config(directory, build_webhook_config(url))
    with open(directory / "capture.txt", "ab", buffering=0) as capture, run_watcher(command, directory) as pid:
        yield pid, lambda jobs: partial(capture.write, "".join(map(build_failed_capture, jobs)).encode())


@contextmanager
def run_alertmanager(directory: Path, url: str) -> Iterator[tuple[int, Feed]]:
    route = {"receiver": "hook", "group_by": ["..."], "group_wait": "0s"}
    receiver = {"name": "hook", "webhook_configs": [{"url": url, "send_resolved": False}]}
    (directory / "config.yml").write_text(json.dumps({"route": route, "receivers": [receiver]}))
    port = harness.find_free_port()
    options = [f"--config.file={directory}/config.yml", f"--storage.path={directory}/data", "--log.level=error"]
    options += [f"--web.listen-address=127.0.0.1:{port}", f"--web.external-url=http://127.0.0.1:{port}"]
    with harness.run_service(["prometheus-alertmanager", "--cluster.listen-address=", *options], directory) as pid:
        harness.wait_until(lambda: harness.is_listening(port), "Alertmanager to start")
        api = http.client.HTTPConnection("127.0.0.1", port)

        def post_alerts(body: bytes) -> None:
            api.request("POST", "/api/v2/alerts", body, {"Content-Type": "application/json"})
            api.getresponse().read()

        def build_alert(job: int) -> object:
            labels = {"alertname": "JobFailed", "job_id": str(FIRST_ID + job), "exit": "127"}
            return {"labels": labels, "annotations": {"hint": "command not found"}}

        yield pid, lambda jobs: partial(post_alerts, json.dumps(list(map(build_alert, jobs))).encode())


def measure_latency(implementation: Implementation) -> Metrics:
    """200 jobs, one at a time."""
    latencies = list[float]()
    with (
        create_temp_directory() as directory,
        run_receiver(create_webhook_protocol, 200) as arrivals,
        implementation(directory, arrivals.url) as (_, feed),
    ):
        time.sleep(0.5)
        for job in range(200):
            submit, started_at = feed(range(job, job + 1)), time.monotonic()
            submit()
            latencies.append(arrivals.wait_for_count(job + 1) - started_at)
    return {"latency_ms": median(latencies) * 1000}


def measure_burst(implementation: Implementation) -> Metrics:
    """`BURST_SIZE` jobs in batches of 100."""
    with (
        create_temp_directory() as directory,
        run_receiver(create_webhook_protocol, BURST_SIZE) as arrivals,
        implementation(directory, arrivals.url) as (pid, feed),
    ):
        time.sleep(0.5)
        batches = [feed(range(first, first + 100)) for first in range(0, BURST_SIZE, 100)]
        cpu, started_at = harness.get_cpu_seconds(pid), time.monotonic()
        for submit in batches:
            submit()
        rate = BURST_SIZE / (arrivals.wait_for_count(BURST_SIZE) - started_at)
        return {"per_s": rate, "cpu_s": harness.get_cpu_seconds(pid) - cpu, "peak_mib": harness.get_peak_mib(pid)}


def run_trial(implementation: Implementation) -> Metrics:
    return measure_latency(implementation) | measure_burst(implementation)


def measure_fsync_ms() -> float:
    times = []
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(30):
            started_at = time.monotonic()
            file.write(b"x" * 4096)
            os.fsync(file.fileno())
            times.append(time.monotonic() - started_at)
    return median(times) * 1000


def measure_race() -> Metrics:
    metrics = run_interleaved(
        5, jobherald=partial(run_trial, run_jobherald), alertmanager=partial(run_trial, run_alertmanager)
    )
    ratios = {
        key: metrics[f"jobherald_{key}"] / metrics[f"alertmanager_{key}"] for key in ("per_s", "cpu_s", "peak_mib")
    }
    return metrics | {f"ratio_{key}": ratio for key, ratio in ratios.items()} | {"fsync_ms": measure_fsync_ms()}


def time_delivery(directory: Path, arrivals: Arrivals, captures: list[str], delivered_count: int = 0) -> float:
    """Appends `captures`, and returns the seconds until all have arrived."""
    text, started_at = "".join(captures), time.monotonic()
    with open(directory / "capture.txt", "a") as capture:
        capture.write(text)
    return arrivals.wait_for_count(delivered_count + len(captures)) - started_at


@contextmanager
def run_jobherald_with_logs(directory: Path, url: str) -> Iterator[tuple[int, Feed]]:
    """Each job is one of 100 users', and has a 20 KB log in a private home."""
    progress = "".join(f"epoch {epoch}: loss 0.{epoch:04}, 51.2 samples a second\n" for epoch in range(450))
    error = 'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\nModuleNotFoundError: '
    # Only a job whose log was read has this cause.
    rule = build_webhook_config(url, 'cause = "missing-package"')
    # Slurm's clients, where they are installed without a controller, would add a script lookup's timeout.
    command = write_config(directory, rule, f'type = "capture"\npath = "{directory}/capture.txt"\nverify = false')
    with (
        harness.create_local_users(directory, 100) as users,
        open(directory / "capture.txt", "ab", buffering=0) as capture,
        run_watcher(command, directory) as pid,
    ):

        def create_failure(job: int) -> str:
            path = directory / users[job % 100] / f"{job}.out"
            harness.write_as_owner(path, f"{progress}{error}No module named 'model{job}'\n")
            return build_failed_capture(job, path.parent.name, str(path))

        yield pid, lambda jobs: partial(capture.write, "".join(map(create_failure, jobs)).encode())


def measure_log_diagnosis() -> Metrics:
    """The burst of `race`, with every log read, diagnosed and inspected as its owner."""
    metrics = run_interleaved(
        3,
        jobherald=partial(measure_burst, run_jobherald_with_logs),
        alertmanager=partial(measure_burst, run_alertmanager),
    )
    return metrics | {"ratio_per_s": metrics["jobherald_per_s"] / metrics["alertmanager_per_s"]}


def measure_mail() -> Metrics:
    """2,000 mails to as many users, against aiosmtpd's maximum rate for the same mail from a raw socket."""
    count = 2000

    def measure_jobherald(sample: Path) -> Metrics:
        with (
            create_temp_directory() as directory,
            run_receiver(build_smtp_protocol_factory(sample.write_bytes), count) as arrivals,
        ):
            smtp = (
                f'[smtp]\nurl = "smtp://127.0.0.1:{arrivals.port}"\nfrom = "hpc@example.org"\ndomain = "example.org"\n'
            )
            with run_watcher(write_config(directory, smtp + '[[rule]]\nnotify = "owner"\n'), directory):
                return {
                    "per_s": count
                    / time_delivery(directory, arrivals, [build_failed_capture(job, f"u{job}") for job in range(count)])
                }

    def measure_raw_socket(sample: Path) -> Metrics:
        text = sample.read_bytes().replace(b"\r\n.", b"\r\n..")

        def send_mails(port: int, jobs: range) -> None:
            with socket.create_connection(("127.0.0.1", port)) as connection:
                connection.recv(999)
                lines = [b"HELO bench\r\n"]
                for job in jobs:
                    lines += [b"MAIL FROM:<hpc@example.org>\r\n", b"RCPT TO:<u@example.org>\r\n", b"DATA\r\n"]
                    lines.append(b"X-Job: Job %d\r\n%s.\r\n" % (FIRST_ID + job, text))
                for line in lines:
                    connection.sendall(line)
                    connection.recv(999)

        with run_receiver(build_smtp_protocol_factory(len), count) as arrivals, ThreadPoolExecutor(4) as pool:
            started_at = time.monotonic()
            list(pool.map(partial(send_mails, arrivals.port), [range(first, count, 4) for first in range(4)]))
            return {"per_s": count / (arrivals.wait_for_count(count) - started_at)}

    with create_temp_directory() as directory:
        metrics = run_interleaved(
            3,
            jobherald=partial(measure_jobherald, directory / "mail"),
            server=partial(measure_raw_socket, directory / "mail"),
        )
    return metrics | {"ratio": metrics["jobherald_per_s"] / metrics["server_per_s"]}


def measure_subscribers() -> Metrics:
    """5,000 failures, of one subscriber or of one each. `first` reads the files, and `later` uses the cached rules."""
    count = 5000

    def run_once(user_count: int) -> Metrics:
        with (
            create_temp_directory() as directory,
            harness.create_local_users(directory, user_count) as users,
            run_receiver(create_webhook_protocol, 2 * count) as arrivals,
        ):
            for user in users:
                harness.write_as_owner(directory / user / "subscriptions.toml", build_webhook_config(arrivals.url))
            settings = '[subscriptions]\npath = "{home}/subscriptions.toml"\nallow_hosts = ["127.0.0.1"]\n'
            with run_watcher(write_config(directory, settings + "[logs]\nread = false\n"), directory):
                captures = [build_failed_capture(job, users[job % user_count]) for job in range(2 * count)]
                first = time_delivery(directory, arrivals, captures[:count])
                later = time_delivery(directory, arrivals, captures[count:], count)
                return {"first_us": first / count * 1e6, "later_us": later / count * 1e6}

    metrics = run_interleaved(3, one=partial(run_once, 1), many=partial(run_once, count))
    return metrics | {
        f"ratio_{when}": metrics[f"many_{when}_us"] / metrics[f"one_{when}_us"] for when in ("first", "later")
    }
