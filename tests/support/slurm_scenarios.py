"""For tests of actions on a real Slurm: concurrent scenarios on one cluster, and crashes at a chosen step."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from .installation import wait_until
from .slurm_cluster import SLURM_TIMEOUT_S, chown_to_user

FAIL_ONCE_COMMAND = '[ -n "$SLURM_RESTART_COUNT" ]'
#: Its log shows that it ran out of memory, without the wait for Slurm's sampling.
MEMORY_ERROR_COMMAND = "python3 -c 'raise MemoryError'"


def run_scenarios(request, functions, create_scenario):
    """Runs those of `functions` that the session selected as the parameter `name`. Yields their futures by name."""
    names = {item.callspec.params.get("name") for item in request.session.items if hasattr(item, "callspec")}
    with ThreadPoolExecutor(8) as executor:
        yield {
            name: executor.submit(lambda name=name: functions[name](create_scenario(name)))
            for name in functions
            if name in names
        }


@contextmanager
def pause_scontrol(installation, step):
    """Yields a function that waits until `scontrol STEP` is about to run, and returns its pid and its parent's."""
    directory = installation.directory / f"bin-{step}"
    directory.mkdir()
    chown_to_user(directory, "alice")
    original_path = installation.env["PATH"]
    (directory / "scontrol").write_text(
        f'#!/bin/sh\nif [ "$3" = {step} ] && mkdir {directory}/paused 2>/dev/null; then\n'
        f"echo $$ $PPID >{directory}/pids; until [ -e {directory}/resume ]; do sleep 0.1; done; fi\n"
        f'PATH={original_path} exec scontrol "$@"\n'
    )
    (directory / "scontrol").chmod(0o755)
    installation.env["PATH"] = f"{directory}:{original_path}"
    pids = directory / "pids"
    try:
        yield lambda: wait_until(
            lambda: pids.exists() and [int(pid) for pid in pids.read_text().split()], step, SLURM_TIMEOUT_S
        )
    finally:
        (directory / "resume").touch()
        installation.env["PATH"] = original_path


def kill_processes(pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
