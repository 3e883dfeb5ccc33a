"""Boots a real systemd as PID 1 of new namespaces, with the packaged unit as its only service. Needs root."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

from .installation import ROOT, wait_until

#: These get a private, writable overlay. /run and the homes are empty, and /tmp is shared with the test.
BOOT_SCRIPT = """
set -e
mount -t tmpfs tmpfs "$1/overlays"
for directory in etc usr var; do
    layer="$1/overlays/$directory"
    mkdir -p "$layer/upper" "$layer/work"
    mount -t overlay -o "lowerdir=/$directory,upperdir=$layer/upper,workdir=$layer/work" overlay "/$directory"
done
for directory in /run /home /dev/shm; do mount -t tmpfs -o mode=755 tmpfs "$directory"; done
mount -o bind,ro /proc/sys /proc/sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
install "$2" /usr/bin/jobherald
export container=test SYSTEMD_UNIT_PATH="$1/units" SYSTEMD_GENERATOR_PATH="$1/none"
exec /lib/systemd/systemd --system --unit=basic.target --log-target=null --show-status=no
"""


class Systemd:
    def __init__(self, binary, directory):
        self.log = directory / "service.log"
        units = directory / "units"
        (units / "jobherald.service.d").mkdir(parents=True)
        (directory / "overlays").mkdir()
        # Empty targets, so that none of the machine's own units runs.
        for target in ["sysinit", "basic"]:
            (units / f"{target}.target").write_text("[Unit]\nDefaultDependencies=no\n")
        shutil.copy(os.environ.get("JOBHERALD_UNIT", ROOT / "config/systemd/jobherald.service"), units)
        (units / "jobherald.service.d/log.conf").write_text(f"[Service]\nStandardOutput=append:{self.log}\n")

        mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
        cgroup_root = next(fields[1] for fields in mounts if fields[2] == "cgroup2")
        own_cgroup = Path("/proc/self/cgroup").read_text().split("0::/")[1].splitlines()[0]
        self.cgroup = Path(cgroup_root, own_cgroup, f"jobherald-test-{os.getpid()}")
        self.cgroup.mkdir()
        unshare = ["unshare", "--pid", "--kill-child", "--mount-proc", "--cgroup", "--uts", "--ipc"]
        enter_cgroup = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', self.cgroup]
        self.process = subprocess.Popen([*enter_cgroup, *unshare, "sh", "-c", BOOT_SCRIPT, "-", directory, binary])

    def wait_until_booted(self):
        self.pid = int(wait_until(self.find_init_pid, "systemd's process"))
        wait_until(lambda: self.run("systemctl is-active basic.target", check=False).returncode == 0, "systemd")

    def find_init_pid(self):
        assert self.process.poll() is None, "systemd exited"
        result = subprocess.run(["pgrep", "-x", "-P", str(self.process.pid), "systemd"], capture_output=True)
        return result.stdout

    def run(self, script, check=True):
        command = ["nsenter", "--target", str(self.pid), "--mount", "--pid", "--cgroup", "sh", "-ec", script]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert not check or result.returncode == 0, result.stdout + result.stderr + self.read_log()
        return result

    def read_log(self):
        return self.log.read_text() if self.log.exists() else ""

    def close(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        wait_until(lambda: "populated 0" in (self.cgroup / "cgroup.events").read_text(), "the namespace to end")
        for directory, _, _ in os.walk(self.cgroup, topdown=False):
            os.rmdir(directory)
