"""A private Postfix instance on loopback. It has no delivery agent, so accepted mail stays in its queue."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from .installation import ROOT, wait_until
from .services_mail import parse_mail

INSTALL_DIRECTORY = ROOT / "target/services/postfix"
#: An existing system account, in place of the user `postfix` that the package would create.
MAIL_OWNER = "daemon"
MASTER_CF = """\
127.0.0.1:{port} inet n - n - - smtpd
cleanup unix n - n - 0 cleanup
rewrite unix - - n - - trivial-rewrite
proxymap unix - - n - - proxymap
anvil unix - - n - 1 anvil
postlog unix-dgram n - n - 1 postlogd
"""


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Postfix:
    """Accepts mail for example.org only. Keyword arguments are main.cf parameters. Needs root."""

    violations = ()

    def __init__(self, **parameters):
        assert INSTALL_DIRECTORY.exists(), "run tests/install-services first"
        self.directory = Path(tempfile.mkdtemp(prefix="jh-postfix-"))
        self.directory.chmod(0o755)
        for name in ["config", "queue/pid"]:
            (self.directory / name).mkdir(parents=True)
        for name in ["data", "queue/incoming", "queue/private", "queue/public"]:
            (self.directory / name).mkdir()
            shutil.chown(self.directory / name, MAIL_OWNER)
        self.port = find_free_port()
        self.smtp = {"url": f"smtp://127.0.0.1:{self.port}", "from": "hpc@example.org", "domain": "example.org"}
        self.env = {
            "MAIL_CONFIG": str(self.directory / "config"),
            "LD_LIBRARY_PATH": str(INSTALL_DIRECTORY / "usr/lib/postfix"),
        }
        self.start_master(parameters)

    def write_config(self, parameters):
        defaults = {
            "compatibility_level": "3.6",
            "queue_directory": self.directory / "queue",
            "data_directory": self.directory / "data",
            "daemon_directory": INSTALL_DIRECTORY / "usr/lib/postfix/sbin",
            "meta_directory": self.directory / "config",
            "shlib_directory": "no",
            "import_environment": "MAIL_CONFIG LD_LIBRARY_PATH",
            "mail_owner": MAIL_OWNER,
            "setgid_group": "mail",
            "maillog_file": self.directory / "maillog",
            "maillog_file_prefixes": self.directory,
            "inet_interfaces": "127.0.0.1",
            "inet_protocols": "ipv4",
            "smtpd_peername_lookup": "no",
            "myhostname": "relay.example.org",
            "mydestination": "example.org",
            "mynetworks": "",
            "alias_maps": "",
            "local_recipient_maps": "",
            "smtpd_relay_restrictions": "reject_unauth_destination",
            "smtpd_error_sleep_time": "0",
            "in_flow_delay": "0",
        }
        lines = [f"{name} = {value}\n" for name, value in (defaults | parameters).items()]
        (self.directory / "config/main.cf").write_text("".join(lines))
        (self.directory / "config/master.cf").write_text(MASTER_CF.format(port=self.port))
        # Postfix waits until a recently modified configuration file is a few seconds old.
        for path in (self.directory / "config").iterdir():
            os.utime(path, (0, 0))

    def start_master(self, parameters):
        self.write_config(parameters)
        with (self.directory / "maillog").open("a") as log_file:
            command = [INSTALL_DIRECTORY / "usr/lib/postfix/sbin/master", "-d"]
            self.master = subprocess.Popen(command, env=self.env, stderr=log_file, start_new_session=True)
        wait_until(lambda: is_listening(self.port) or self.master.poll() is not None, self.read_log)
        assert self.master.poll() is None, self.read_log()

    def stop_master(self):
        os.killpg(self.master.pid, signal.SIGKILL)
        self.master.wait()
        wait_until(lambda: not is_listening(self.port))

    def reconfigure(self, **parameters):
        self.stop_master()
        self.start_master(parameters)

    def read_log(self):
        return (self.directory / "maillog").read_text()

    def list_queue_files(self):
        """Postfix marks a complete queue file as executable."""
        return [path for path in (self.directory / "queue/incoming").iterdir() if os.access(path, os.X_OK)]

    def read_messages(self):
        messages = []
        for path in self.list_queue_files():
            command = [INSTALL_DIRECTORY / "usr/sbin/postcat", "-bh", path]
            data = subprocess.run(command, env=self.env, capture_output=True, check=True).stdout
            messages.append(parse_mail(data, None))
        return messages

    def list_recipients(self):
        return sorted(message.raw["To"] for message in self.read_messages())

    def close(self):
        self.stop_master()
        shutil.rmtree(self.directory)
