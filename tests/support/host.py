"""Overrides the host's clock, mounts and user files for one installation."""

import os
import pwd
import shlex
import tempfile
import time
from datetime import datetime
from pathlib import Path

import tomli_w

CURRENT_USER = pwd.getpwuid(os.geteuid()).pw_name


def create_public_directory():
    """Unlike `tmp_path`, the result is world-readable and short enough for a Unix socket path."""
    directory = Path(tempfile.mkdtemp(prefix="jh-"))
    directory.chmod(0o755)
    return directory


def write_user_file(path, text, user=CURRENT_USER, mode=0o600):
    """Atomically writes a file owned by `user`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temp_path = path.with_name(f".{path.name}.tmp")
    temp_path.write_text(text)
    os.chown(temp_path, pwd.getpwnam(user).pw_uid, -1)
    temp_path.chmod(mode)
    return temp_path.replace(path)


def write_subscription(installation, user, **tables):
    """Writes `user`'s subscription file at the default path of `Installation.configure`."""
    return write_user_file(installation.directory / f"subscriptions/{user}.toml", tomli_w.dumps(tables), user)


def build_subscription_settings(installation, *services):
    """Returns a `[subscriptions]` table whose `allow_hosts` lists `services`."""
    hosts = [f"127.0.0.1:{service.port}" for service in services]
    return {"path": str(installation.directory / "subscriptions/{user}.toml"), "allow_hosts": hosts}


def use_mount_namespace(installation, *commands):
    """Runs later commands in a private mount namespace, set up by the shell `commands`. Needs root."""
    script = shlex.quote("; ".join(["set -e", *commands, 'exec "$@"']))
    wrapper = f'#!/bin/sh\nexec unshare --mount sh -c {script} - {installation.binary} "$@"\n'
    installation.binary = write_user_file(installation.directory / "isolated", wrapper, mode=0o755)


def build_hung_mount_command(directory):
    """For `use_mount_namespace`: a FUSE mount that never responds, like an unreachable NFS server."""
    directory.mkdir(parents=True, exist_ok=True)
    options = "fd=9,rootmode=40000,user_id=0,group_id=0,allow_other"
    return f"exec 9<>/dev/fuse; mount --internal-only --no-canonicalize -t fuse -o {options} hung {directory}"


def build_home_override_command(installation, **directories):
    """For `use_mount_namespace`: overrides home directories, by user name."""
    accounts = [
        [*account[:5], directories.get(account.pw_name, account.pw_dir), account[6]] for account in pwd.getpwall()
    ]
    text = "".join(":".join(map(str, account)) + "\n" for account in accounts)
    return f"mount --bind {write_user_file(installation.directory / 'passwd', text, mode=0o644)} /etc/passwd"


class Clock:
    """Offsets the wall clock of an installation's processes. Changes also apply to running processes."""

    def __init__(self, installation, start_time):
        self.file = installation.directory / "clock"
        self.set_time(start_time)
        installation.env["JOBHERALD_CLOCK_FILE"] = str(self.file)

    def set_time(self, timestamp):
        """`timestamp` is ISO 8601 with an offset."""
        self.offset = 0
        self.advance(datetime.fromisoformat(timestamp).timestamp() - time.time())

    def advance(self, seconds):
        self.offset += seconds
        write_user_file(self.file, f"{self.offset:+.3f}\n", mode=0o644)
