"""Runs the binary with an isolated configuration and state directory."""

import json
import os
import pwd
import signal
import subprocess
import time
from pathlib import Path

import tomli_w

ROOT = Path(__file__).parents[2]
CAPTURES = ROOT / "captures"


def wait_until(predicate, description="", timeout_s=30, interval_s=0.02):
    """Polls `predicate` and returns its first truthy result. `description` is a string or a function returning one."""
    deadline = time.monotonic() + timeout_s
    while not (value := predicate()):
        assert time.monotonic() < deadline, (
            f"timed out after {timeout_s} s waiting for {description() if callable(description) else description}"
        )
        time.sleep(interval_s)
    return value


def get_user_options(user):
    """Returns the `subprocess` arguments that run a command as `user`."""
    if user is None:
        return {}
    account = pwd.getpwnam(user)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": os.getgrouplist(user, account.pw_gid)}


class Watcher:
    def __init__(self, command, log, **options):
        self.log_path, self.output_path = log, log.with_suffix(".out")
        with log.open("w") as stderr, self.output_path.open("w") as stdout:
            self.process = subprocess.Popen(command, stdout=stdout, stderr=stderr, **options)

    @property
    def log(self):
        return self.log_path.read_text()

    @property
    def output(self):
        return self.output_path.read_text()

    def wait_for_log(self, text, count=1):
        wait_until(lambda: self.log.count(text) >= count or self.process.poll() is not None, lambda: self.log)
        assert self.log.count(text) >= count, self.log
        return self

    def reload(self):
        self.process.send_signal(signal.SIGHUP)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()


class Installation:
    """A configuration, a state directory and a capture file. If `user` is set, that user owns and runs them."""

    def __init__(self, binary, directory, user=None):
        self.binary, self.directory, self.user, self.watchers = binary, directory, user, []
        self.config, self.state, self.capture = (
            directory / "config.toml",
            directory / "state",
            directory / "capture.txt",
        )
        self.site_file = directory / "site.toml"
        directory.mkdir(exist_ok=True)
        if user:
            os.chown(directory, pwd.getpwnam(user).pw_uid, -1)
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(directory),
            "TZ": "UTC",
            "JOBHERALD_SITE": str(self.site_file),
        }
        # Without a configuration, an installed `squeue` would query DNS for a controller.
        self.env["SLURM_CONF"] = "/dev/null"

    def configure(self, **tables):
        """Writes the configuration. `tables` override the defaults, and None removes a key."""
        defaults = {
            "state_dir": str(self.state),
            "socket": str(self.directory / "control.sock"),
            "source": [{"type": "capture", "path": str(self.capture)}],
            # Tests must not use the host's sendmail.
            "smtp": {"sendmail": str(self.directory / "no-sendmail")},
            "subscriptions": {"path": str(self.directory / "subscriptions/{user}.toml")},
        }
        self.config.write_text(
            tomli_w.dumps({key: value for key, value in (defaults | tables).items() if value is not None})
        )
        self.env["JOBHERALD_CONFIG"] = str(self.config)
        return self

    def append(self, *texts, to=None):
        with (to or self.capture).open("a") as file:
            file.write("".join(texts))

    def build_command(self, arguments, env, user):
        return [self.binary, *map(str, arguments)], {
            "env": self.env | (env or {}),
            "cwd": self.directory,
            **get_user_options(user or self.user),
        }

    def run(self, *arguments, status=0, input=None, env=None, user=None):
        """Runs a command to completion, and asserts its exit status unless `status` is None."""
        command, options = self.build_command(arguments, env, user)
        result = subprocess.run(command, input=input or "", capture_output=True, text=True, timeout=120, **options)
        assert status in (None, result.returncode), f"status {result.returncode}\n{result.stdout}\n{result.stderr}"
        return result

    def run_json(self, *arguments, **options):
        return [json.loads(line) for line in self.run(*arguments, "--json", **options).stdout.split("\n") if line]

    def get_status(self):
        return self.run_json("status")[0]

    def start_watcher(self, *arguments, wait=True, env=None, user=None, **popen):
        """Starts `watch`. If `wait` is true, blocks until the initial read of the sources is complete."""
        command, options = self.build_command(["watch", *arguments], env, user)
        self.watchers.append(Watcher(command, self.directory / f"watch-{len(self.watchers)}.log", **options, **popen))
        return self.watchers[-1].wait_for_log("watching") if wait else self.watchers[-1]

    def close(self):
        for watcher in self.watchers:
            watcher.kill()
            assert "panicked" not in watcher.log, watcher.log


def run_watch_once(installation, *captures, status=0, **options):
    """Appends `captures` to the capture file and runs `watch --once`."""
    installation.append(*captures)
    return installation.run("watch", "--once", "--from-start", status=status, **options)
