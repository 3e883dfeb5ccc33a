"""`init`: generation of the configuration, the site file and the systemd units."""

import os
import pty
import shutil
import subprocess
import tomllib

import pytest

from support.host import CURRENT_USER
from support.installation import ROOT
from support.records import build_capture
from support.services import Mattermost, Slack


@pytest.fixture
def installation(installation):
    """An installation with an empty PATH, so neither Slurm nor cron is found."""
    installation.env["PATH"] = ""
    installation.user_config = installation.directory / ".config/jobherald/config.toml"
    return installation


def replay_notifiers(installation, *captures):
    installation.capture.write_text("".join(captures))
    return [event["notify"] for event in installation.run_json("replay", installation.capture)]


def run_init_interactively(installation, arguments, *input_lines):
    master_fd, slave_fd = pty.openpty()
    os.write(master_fd, "".join(input_lines).encode())
    command, options = installation.build_command(["init", *arguments], None, None)
    result = subprocess.run(command, stdin=slave_fd, capture_output=True, text=True, timeout=60, **options)
    os.close(master_fd)
    os.close(slave_fd)
    return result


def test_flags_write_private_config_and_send_test_message(installation, start_mock):
    slack = start_mock(Slack)
    output = installation.run("init", "--slack", slack.settings["webhook_url"]).stdout
    assert len(slack.messages) == 1 and slack.secret not in output
    assert all(
        method in output
        for method in ["systemctl --user", "crontab -e", "scrontab -e", f"{installation.binary} watch --once"]
    )
    assert installation.user_config.stat().st_mode & 0o777 == 0o600
    assert replay_notifiers(
        installation, build_capture(1, user=CURRENT_USER), build_capture(2, "COMPLETED", user=CURRENT_USER)
    ) == [["slack"], []]


def test_existing_files_are_kept_without_force(installation):
    installation.user_config.parent.mkdir(parents=True)
    installation.user_config.write_text("mine, and broken")
    assert "--force" in installation.run("init", "--no-test", status=2).stderr
    assert installation.user_config.read_text() == "mine, and broken"
    installation.run("init", "--no-test", "--force")
    assert installation.user_config.stat().st_mode & 0o777 == 0o600 and replay_notifiers(
        installation, build_capture(1)
    ) == [["owner"]]

    installation.site_file.write_text('user = "ours"')
    for option in ["--site", "--declare"]:
        assert "site.toml exists" in installation.run("init", option, status=2).stderr
    assert installation.site_file.read_text() == 'user = "ours"' and not installation.config.exists()


@pytest.mark.parametrize("arguments", [["--slack", "no-url"], ["--smtp", "host:25"], ["--accounts", "nlp"]])
def test_invalid_options_write_nothing(installation, arguments):
    installation.run("init", *arguments, status=2)
    assert list(installation.directory.iterdir()) == []


def test_failed_test_send_keeps_the_config(installation, relay):
    relay.scripted_responses.append(relay.permanent_error)
    output = installation.run("init", "--email", "me@example.org", "--smtp", relay.smtp["url"], status=1).stderr
    assert "550" in output and "check --send" in output and installation.user_config.exists()


def test_prompts_repeat_until_input_is_valid(installation, start_mock):
    mattermost = start_mock(Mattermost)
    url = mattermost.settings["webhook_url"]
    result = run_init_interactively(
        installation, [], "irc\n", "Mattermost\n", "\n", "no-url\n", f" {url} \n", "nlp, vision\n"
    )
    assert result.returncode == 0, result.stderr
    assert "type one of those" in result.stdout and "starts with https://" in result.stdout and mattermost.messages
    config = tomllib.loads(installation.user_config.read_text())
    assert config["source"] == [{"type": "slurm", "accounts": ["nlp", "vision"]}]
    assert "weekly mon 08:00" in [rule.get("digest") for rule in config["rule"]]


def test_eof_at_a_prompt_writes_nothing(installation):
    assert run_init_interactively(installation, [], "slack\n", "\x04").returncode == 1
    assert list(installation.directory.iterdir()) == []


def test_site_option_writes_private_config_and_public_site_file(installation, relay):
    result = run_init_interactively(
        installation, ["--site"], "email\nhpc@example.org\n", relay.smtp["url"], "\nexample.org\n\nno\n"
    )
    assert result.returncode == 0 and "systemctl enable --now jobherald" in result.stdout and len(relay.messages) == 1
    assert [path.stat().st_mode & 0o777 for path in [installation.config, installation.site_file]] == [0o600, 0o644]
    assert tomllib.loads(installation.site_file.read_text())["user"] == CURRENT_USER
    installation.env["JOBHERALD_CONFIG"] = str(installation.config)
    assert replay_notifiers(installation, build_capture(1), build_capture(2, batch=False)) == [["owner", "email"], []]
    rules = tomllib.loads(installation.config.read_text())["rule"]
    owner_conditions = [(rule["on"], rule.get("cause")) for rule in rules if rule["notify"] == "owner"]
    assert {("pending", "never-starts"), ("completed", "*")} <= set(owner_conditions)


def test_mail_prog_option_creates_spool_and_requested_rule(installation):
    spool = installation.directory / "spool"
    installation.site_file.write_text(f'mail_spool = "{spool}"')
    assert "MailProg=" in installation.run("init", "--site", "--mail-prog", "--force", "--no-test").stdout
    assert spool.stat().st_mode & 0o777 == 0o700
    installation.env["JOBHERALD_CONFIG"] = str(installation.config)
    requested_capture = build_capture(1, "COMPLETED", mail=("me", "END"))
    assert replay_notifiers(installation, requested_capture, build_capture(2, "COMPLETED")) == [["owner"], []]


def test_unit_inherits_path_and_slurm_conf(installation):
    slurm = installation.directory / "my slurm"
    slurm.mkdir()
    (slurm / "squeue").touch()
    unit = installation.run(
        "init", "--unit", "--config", "50%.toml", env={"PATH": str(slurm), "SLURM_CONF": "/a.conf"}
    ).stdout
    assert f"ExecStart={installation.binary} watch --config '{installation.directory}/50%%.toml'\n" in unit
    assert f"Environment=PATH='{slurm}:/usr/bin:/bin'\nEnvironment=SLURM_CONF=/a.conf\n" in unit


@pytest.mark.root
@pytest.mark.parametrize("options", [[], ["--site"]])
def test_systemd_accepts_the_units(installation, options):
    unit = installation.directory / "jobherald.service"
    unit.write_text(installation.run("init", "--unit", *options).stdout)
    result = subprocess.run(["systemd-analyze", "verify", "--man=no", unit], capture_output=True, text=True)
    assert result.returncode == 0 and "jobherald" not in result.stderr, result.stderr


@pytest.mark.root
def test_unit_capabilities_suffice_to_read_a_private_home(create_installation, users):
    site, alice = create_installation("site"), create_installation("alice", "alice")
    alice.directory.chmod(0o700)
    log, subscription = alice.directory / "job.out", alice.directory / "subscriptions.toml"
    log.write_text("job.sh: line 3: torchrun: command not found\n")
    subscription.write_text('[[rule]]\nnotify = "owner"\n')
    for path in [log, subscription]:
        shutil.chown(path, "alice")
        path.chmod(0o600)
    site.configure(subscriptions={"path": str(site.directory.parent / "{user}/subscriptions.toml")})
    site.append(build_capture(7, user="alice", log=log))

    unit = (ROOT / "config/systemd/jobherald.service").read_text()
    capabilities = unit.split("CapabilityBoundingSet=")[1].split("\n")[0].lower().replace("cap_", ",+").replace(" ", "")
    command, options = site.build_command(["watch", "--once", "--from-start", "--dry-run"], None, None)
    confined = ["setpriv", "--no-new-privs", f"--bounding-set=-all{capabilities}", *command]
    output = subprocess.run(confined, capture_output=True, text=True, check=True, **options).stdout
    assert "Would send to owner (alice@" in output and "torchrun" in output
