"""`subscribe` keeps a URL secret, and reports what a subscription does not cover."""

import socket
import subprocess
from pathlib import Path

import pytest

from support.host import CURRENT_USER, write_user_file
from support.records import build_capture
from support.services import Slack


@pytest.mark.parametrize("arguments", [["subscribe", "--slack", "{}"], ["init", "--force", "--webhook={}"]])
def test_url_is_not_in_process_list_during_test_send(installation, arguments):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/services/s3cr3t"
        command, options = installation.configure().build_command(
            [argument.format(url) for argument in arguments], None, None
        )
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, **options) as process:
            with server.accept()[0] as connection:
                command_line = Path(f"/proc/{process.pid}/cmdline").read_text()
                request = connection.recv(4096)
            process.kill()
    assert b"s3cr3t" in request
    assert "jobherald" in command_line and "s3cr3t" not in command_line


def test_omitted_url_is_read_from_stdin(installation, start_mock):
    slack = start_mock(Slack)
    installation.configure().run("subscribe", "--slack", input=slack.settings["webhook_url"] + "\n")
    assert len(slack.messages) == 1
    assert "standard input is empty" in installation.run("subscribe", "--slack", status=2).stderr


def test_account_filter_suggests_init_accounts(installation):
    arguments = ["subscribe", "--email", "lead@example.org", "--account", "lab", "--digest", "--no-test"]
    output = installation.configure().run(*arguments).stdout
    assert "only your own jobs" in output
    command = output.strip().splitlines()[-1].split()
    assert command == ["jobherald", "init", "--accounts", "lab", "--email", "lead@example.org"]
    installation.config.unlink()
    installation.run(*command[1:], "--no-test")
    assert 'accounts = ["lab"]' in installation.config.read_text()


def test_replay_warns_of_invalid_subscription(installation):
    installation.configure(logs={"min_uid": 0}).append(build_capture(7, user=CURRENT_USER))
    write_user_file(installation.directory / f"subscriptions/{CURRENT_USER}.toml", '[[rule]]\nnotfy = "owner"\n')
    errors = installation.run("replay", installation.capture).stderr
    assert f"subscription of {CURRENT_USER} is invalid" in errors and "line 2" in errors
