"""The search of a 64 MiB log whose ends show no root cause, against `rg -ci 'error|fail'` on the same file."""

import json
import subprocess
from functools import partial
from pathlib import Path

from commands import measure_seconds
from harness import BINARY, Metrics, create_temp_directory, run_interleaved

LOG_BYTES = 64 << 20
ROOT_CAUSE = b"[rank5]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.\n"
SYMPTOM = "[rank{}]: RuntimeError: NCCL error: remote process exited or there was a network error\n"
STEP = "[rank{}]: step {}: loss 0.{:05}, lr 3e-4, 51.2 it/s\n"


def write_log(path: Path, filler: bytes) -> None:
    """Writes 1 MB of ordinary output, the root cause, and `filler` up to `LOG_BYTES`."""
    head = "".join(STEP.format(step % 128, step, step) for step in range(20_000)).encode() + ROOT_CAUSE
    tail = "".join(map(SYMPTOM.format, range(128))).encode()
    path.write_bytes(head + filler * ((LOG_BYTES - len(head) - len(tail)) // len(filler)) + tail)


def measure() -> Metrics:
    """`sparse` is filled with ordinary output, and `dense` with other ranks' errors."""
    fillers = {
        "sparse": "".join(STEP.format(step % 128, step, step) for step in range(2_000)),
        "dense": "".join(map(SYMPTOM.format, range(128))),
    }
    metrics: Metrics = {}
    with create_temp_directory() as directory:
        for name, filler in fillers.items():
            path = directory / name
            write_log(path, filler.encode())
            why = [BINARY, "why", "--log", str(path), "--json"]
            cause = json.loads(subprocess.check_output(why))["diagnosis"]["cause"]
            assert cause == "gpu-out-of-memory", f"{name}: the search found {cause}"
            times = run_interleaved(
                11,
                jobherald=partial(measure_seconds, why),
                rg=partial(measure_seconds, ["rg", "-ci", "error|fail", str(path)]),
            )
            metrics |= {f"{name}_{key}": value for key, value in times.items()}
            metrics[f"{name}_ratio"] = times["jobherald_s"] / times["rg_s"]
    return metrics
