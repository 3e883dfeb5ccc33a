"""The packaged unit under a real systemd."""

import pytest

from support.host import write_user_file
from support.installation import wait_until
from support.records import build_capture
from support.systemd import Systemd

pytestmark = pytest.mark.root

#: Queues a message as Exim's and Postfix's sendmail do: in a directory of the mail user, then chowned to that user.
#: Exim also needs its setuid bit to take effect.
SENDMAIL = """#!/bin/sh
set -e
grep -q 'NoNewPrivs:.0' /proc/self/status
cat >{queue}/incoming
chown mail:mail {queue}/incoming
chmod 640 {queue}/incoming
mv {queue}/incoming {queue}/message
"""


@pytest.fixture
def systemd(binary, directory):
    instance = Systemd(binary, directory)
    try:
        instance.wait_until_booted()
        yield instance
    finally:
        instance.close()


def start_service(systemd, installation):
    installation.append("")
    systemd.run(f"install -D -m 600 {installation.config} /etc/jobherald/config.toml; jobherald init --declare")
    systemd.run("systemctl start jobherald")
    wait_until(lambda: "watching" in systemd.read_log(), systemd.read_log)


@pytest.mark.parametrize("state_dir", ["/var/lib/jobherald", "/var/local/notifier", "/home/slurm/notifier"])
def test_any_state_directory_is_writable(systemd, installation, sink, state_dir):
    installation.configure(
        state_dir=state_dir, socket=None, notifier={"sink": sink.settings}, rule=[{"notify": "sink"}]
    )
    start_service(systemd, installation)
    installation.append(build_capture(7))
    wait_until(lambda: sink.jobs == [7], systemd.read_log)
    assert "failed" in systemd.run("jobherald history 7 --config /etc/jobherald/config.toml").stdout
    assert "serves_subscriptions = true" in systemd.run("cat /etc/jobherald/site.toml").stdout


@pytest.mark.parametrize("queue", ["/var/spool/exim4/input", "/var/spool/postfix/maildrop"])
def test_sendmail_can_write_to_the_mail_queue(systemd, installation, queue):
    sendmail = write_user_file(installation.directory / "sendmail", SENDMAIL.format(queue=queue), mode=0o755)
    systemd.run(f"install -d -m 750 -o mail -g mail {queue}")
    notifier = {"staff": {"type": "email", "to": "staff@example.org"}}
    installation.configure(smtp={"sendmail": str(sendmail)}, notifier=notifier, rule=[{"notify": "staff"}])
    start_service(systemd, installation)
    installation.append(build_capture(7))
    wait_until(
        lambda: "Job 7" in systemd.run(f"cat {queue}/message", check=False).stdout, systemd.read_log, interval_s=0.2
    )


def test_a_custom_mail_spool_is_writable_and_system_directories_are_not(systemd, installation):
    systemd.run("install -d -m 700 -o mail /var/spool/slurm-mail; touch /var/spool/slurm-mail/entry")
    start_service(systemd, installation.configure())
    in_service = "nsenter --mount --target $(systemctl show --value -p MainPID jobherald)"
    systemd.run(f"{in_service} rm /var/spool/slurm-mail/entry")
    for directory in ["/etc", "/usr/bin"]:
        assert "Read-only" in systemd.run(f"{in_service} touch {directory}/probe", check=False).stderr
