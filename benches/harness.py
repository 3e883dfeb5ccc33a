"""Shared benchmark code: synthetic jobs and users, process control, and measurement."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median

Metrics = dict[str, float]

ROOT = Path(__file__).parents[1]
BINARY = os.environ["JOBHERALD_BINARY"]
ENV = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
FIRST_ID, FIRST_UID = 7_000_000, 200_000


def read_real_capture(name: str, index: int) -> str:
    banner = "UCT HPC cluster"
    return banner + (ROOT / "captures" / f"{name}.txt").read_text().split(banner)[index]


FAILED_CAPTURE, RUNNING_CAPTURE = read_real_capture("pending-then-127", 2), read_real_capture("failed-exit-1", 1)


def build_failed_capture(index: int, user: str = "usrfiv005", log: str = "/scratch/none") -> str:
    text = FAILED_CAPTURE.replace("1010684", str(FIRST_ID + index)).replace("usrfiv005(", f"{user}(")
    for stream in ("err", "out"):
        text = text.replace(f"/scratch/usrfiv005/tmp/cuda_test_{stream}.log", log)
    return text


def build_running_capture(index: int) -> str:
    return RUNNING_CAPTURE.replace("963667", str(FIRST_ID + index))


@contextmanager
def create_temp_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="jh-") as directory:
        os.chmod(directory, 0o755)
        yield Path(directory)


@contextmanager
def create_local_users(directory: Path, count: int) -> Iterator[list[str]]:
    """Creates `count` users with private homes under `directory`, visible only in this mount namespace."""
    names, lines = [f"bench{index}" for index in range(count)], [Path("/etc/passwd").read_text()]
    for uid, name in enumerate(names, FIRST_UID):
        (directory / name).mkdir(0o700)
        os.chown(directory / name, uid, 100)
        lines.append(f"{name}:x:{uid}:100::{directory / name}:/bin/sh\n")
    (directory / "passwd").write_text("".join(lines))
    subprocess.run(["mount", "--bind", directory / "passwd", "/etc/passwd"], check=True)
    try:
        yield names
    finally:
        subprocess.run(["umount", "--lazy", "/etc/passwd"], check=True)


def write_as_owner(path: Path, text: str) -> None:
    path.write_text(text)
    os.chown(path, path.parent.stat().st_uid, 100)


def write_config(directory: Path, extra_tables: str = "", source: str = "", top_level_keys: str = "") -> list[str]:
    """Writes config.toml, and returns the command prefix that uses it. The default `source` is `capture.txt`."""
    source = source or f'type = "capture"\npath = "{directory}/capture.txt"'
    head = f'state_dir = "{directory}/state"\nsocket = "{directory}/socket"\n{top_level_keys}\n[[source]]\n{source}\n'
    (directory / "config.toml").write_text(head + extra_tables)
    return [BINARY, "--config", str(directory / "config.toml")]


def build_webhook_config(url: str, rule: str = 'on = "failed"') -> str:
    return f'[notifier.hook]\ntype = "webhook"\nurl = "{url}"\n[[rule]]\n{rule}\nnotify = "hook"\n'


def wait_until(predicate: Callable[[], object], description: str, interval_s: float = 0.005) -> None:
    deadline = time.monotonic() + 300
    while not predicate():
        if time.monotonic() > deadline:
            sys.exit(f"timed out waiting for {description}")
        time.sleep(interval_s)


def find_free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_service(command: Sequence[str], directory: Path, env: dict[str, str] | None = None) -> Iterator[int]:
    with open(directory / "log", "w") as log:
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log, env=ENV | (env or {}))
    try:
        yield process.pid
    finally:
        process.kill()
        process.wait()


@contextmanager
def run_watcher(jobherald: list[str], directory: Path, env: dict[str, str] | None = None) -> Iterator[int]:
    with run_service([*jobherald, "watch"], directory, env) as pid:
        wait_until(lambda: "watching" in (directory / "log").read_text(), "jobherald to start")
        yield pid


def get_cpu_seconds(pid: int) -> float:
    """User and system time of the process and of the children that it has waited for."""
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def get_peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def time_command(command: Sequence[str], env: dict[str, str] | None = None, stdin: Path = Path(os.devnull)) -> float:
    """Runs `command`, and returns its wall-clock time in seconds."""
    with stdin.open() as source:
        started_at = time.monotonic()
        subprocess.run(command, stdin=source, stdout=subprocess.DEVNULL, env=ENV | (env or {}), check=True)
        return time.monotonic() - started_at


def measure_usage(command: Sequence[str], env: dict[str, str] | None = None) -> Metrics:
    """The peak memory of a command or of its largest child, and the CPU time of them all."""
    with tempfile.NamedTemporaryFile("r") as report:
        time_command(["/usr/bin/time", "--format=%M %U %S", f"--output={report.name}", *command], env)
        peak_kib, user_s, system_s = map(float, report.read().split())
        return {"mib": peak_kib / 1024, "cpu_s": user_s + system_s}


def measure_peak_mib(command: Sequence[str], env: dict[str, str] | None = None) -> float:
    return measure_usage(command, env)["mib"]


def run_interleaved(repeat_count: int, **implementations: Callable[[], Metrics]) -> Metrics:
    """Runs the implementations alternately, `repeat_count` times each, and returns each metric's median."""
    trials = [{name: measure() for name, measure in implementations.items()} for _ in range(repeat_count)]
    return {
        f"{name}_{key}": median(trial[name][key] for trial in trials)
        for name in implementations
        for key in trials[0][name]
    }
