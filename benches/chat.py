"""`why`, `list` and `log` as Slack slash commands, on stores of two sizes. Slack is the tests' mock, on loopback."""

import sys
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from importlib import import_module
from pathlib import Path
from statistics import median

from harness import BINARY, FIRST_ID, ROOT, Metrics, create_temp_directory, wait_until

# The tests' modules have no type annotations, so an import statement would fail `mypy --strict`.
sys.path.append(str(ROOT / "tests"))
chat, host, records = (import_module(f"support.{name}") for name in ("chat", "host", "records"))
Installation = import_module("support.installation").Installation

OWNER = "nobody"
USER_COUNT = 50
#: The three commands together stay below the limit of 60 a minute.
SAMPLE_COUNT = 15


def build_captures(job_count: int, log: Path) -> list[str]:
    """Builds 6 days of jobs, a seventh of them failed. `OWNER` has one job in `USER_COUNT`, including the first."""
    start = datetime.now(UTC) - timedelta(days=6, hours=1)
    return [
        records.build_capture(
            FIRST_ID + index,
            "COMPLETED" if index % 7 else "FAILED",
            user=f"user{index % USER_COUNT}" if index % USER_COUNT else OWNER,
            submitted=start + timedelta(days=6) * index / job_count,
            log=log,
        )
        for index in range(job_count)
    ]


def install_empty_slurm(directory: Path) -> None:
    """Installs commands that know no job, so that every reply comes from the store."""
    directory.mkdir()
    for name in ("squeue", "scontrol"):
        (directory / name).write_text("#!/bin/sh\n")
        (directory / name).chmod(0o755)


def measure_commands(job_count: int) -> Metrics:
    with (
        create_temp_directory() as directory,
        closing(chat.SlackApp()) as slack,
        closing(Installation(BINARY, directory)) as installation,
    ):
        log_text = "step 1: loss 0.5\n" * 100_000 + "job.sh: line 1: nvcc: command not found\n"
        log = host.write_user_file(directory / "job.out", log_text, OWNER)
        install_empty_slurm(directory / "bin")
        installation.env["PATH"] = f"{directory}/bin:/usr/bin:/bin"
        chat.configure_bot(installation, slack, rule=[{"on": "lost", "notify": "bot"}])
        installation.append(*build_captures(job_count, log))
        installation.run("watch", "--once", "--from-start")
        chat.start_connected_watcher(installation, slack)
        client = chat.use_site_socket(Installation(BINARY, directory / "client", OWNER), installation)
        owner = chat.ChatUser(slack, "alice").link_account(client)

        def time_command(command: str, expected: str) -> tuple[float, float]:
            """Returns the seconds until the acknowledgement and until the reply."""
            reply_count = len(slack.messages)
            envelope = slack.send_slash_command(owner.name, command)
            wait_until(lambda: envelope.acknowledged_at and slack.messages[reply_count:], command, 0.001)
            replied_at = time.monotonic()
            if expected not in slack.messages[-1].text or slack.violations:
                sys.exit(f"unexpected reply to `{command}`: {slack.messages[-1].text} {slack.violations}")
            return envelope.acknowledged_at - envelope.sent_at, replied_at - envelope.sent_at

        metrics: Metrics = {}
        for command, expected in [(f"why {FIRST_ID}", "nvcc"), ("list", "train"), (f"log {FIRST_ID}", "nvcc")]:
            ack_times, reply_times = zip(*(time_command(command, expected) for _ in range(SAMPLE_COUNT)), strict=True)
            name = command.split()[0]
            metrics[f"{name}_ack_max_ms"] = 1000 * max(ack_times)
            metrics[f"{name}_reply_ms"] = 1000 * median(reply_times)
        return metrics


def measure() -> Metrics:
    baseline, tenfold = measure_commands(10_000), measure_commands(100_000)
    return baseline | {f"tenfold_{key}": value for key, value in tenfold.items()}
