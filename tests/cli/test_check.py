"""`check` detects common set-up errors and prints the fix."""

import re
import shutil
import subprocess
import tomllib

import pytest
import tomli_w

from support.host import CURRENT_USER, create_public_directory
from support.installation import ROOT, wait_until
from support.records import build_capture
from support.services import Mattermost, Slack
from support.services_mail import Relay


def run_check(installation, *arguments, status=0, **options):
    """Returns the concatenated findings, with their advice, by label."""
    output = installation.run("check", *arguments, status=status, **options).stdout
    findings = dict.fromkeys(["ok", "warning", "failed", "mistake"], "")
    for kind, text in re.findall(r"^(ok|warning|failed|mistake) +(.*(?:\n .*)*)", output, re.MULTILINE):
        findings[kind] += text + "\n"
    assert "\x1b" not in output and not any(secret in output for secret in Slack.secrets + Relay.secrets)
    return findings


def write_subscription_file(installation, user=CURRENT_USER, **tables):
    path = installation.directory / f"subscriptions/{user}.toml"
    path.parent.mkdir(exist_ok=True)
    path.write_text(tomli_w.dumps(tables))
    path.chmod(0o600)
    shutil.chown(path, user)
    return path


def test_valid_installation_passes_and_sends_nothing(installation, relay, start_mock):
    slack = start_mock(Slack)
    installation.configure(smtp=relay.smtp, notifier={"ops": slack.settings}, rule=[{"notify": ["ops", "owner"]}])
    installation.config.chmod(0o600)
    installation.append(build_capture(1))
    installation.start_watcher()
    assert installation.run("check").stdout.endswith("All is well.\n")
    assert not slack.requests and not relay.messages


def test_check_creates_no_state(installation):
    assert "No watcher is running" in run_check(installation.configure())["warning"] and not installation.state.exists()


def test_send_tests_every_notifier_even_if_one_fails(installation, relay, start_mock):
    slack, mattermost = start_mock(Slack), start_mock(Mattermost)
    installation.configure(smtp=relay.smtp, notifier={"ops": slack.settings})
    write_subscription_file(installation, notifier={"mine": mattermost.settings})
    run_check(installation, "--send")
    assert [len(service.messages) for service in [slack, mattermost, relay]] == [1, 1, 0]

    write_subscription_file(installation, notifier={"mine": mattermost.settings}, rule=[{"notify": "owner"}])
    slack.scripted_responses.append(slack.permanent_error)
    assert "ops: " in run_check(installation, "--send", status=1)["failed"]
    assert [len(service.messages) for service in [slack, mattermost, relay]] == [1, 2, 1]


def test_rejected_relay_login_fails(installation, start_mock):
    relay = start_mock(Relay, login=True)
    installation.configure(smtp=relay.smtp | {"user": "unknown-user"})
    assert "`user` and `password`" in run_check(installation, status=1)["failed"]


def test_missing_sendmail_and_relay_fails(installation):
    installation.configure(smtp={"sendmail": str(installation.directory / "none")}, rule=[{"notify": "owner"}])
    assert "[smtp] url" in run_check(installation, status=1)["failed"]


def test_relay_without_domain_warns(installation, relay):
    installation.configure(smtp={"url": relay.smtp["url"]}, rule=[{"notify": "owner"}])
    assert "Set `domain`" in run_check(installation)["warning"]


def test_missing_squeue_fails(installation):
    assert (
        "squeue was not found" in run_check(installation.configure(source=None), status=1, env={"PATH": ""})["failed"]
    )


def test_missing_or_invalid_capture_warns(installation):
    assert "nothing is there yet" in run_check(installation.configure())["warning"]
    installation.append("not a capture\n")
    assert "holds no job's record" in run_check(installation)["warning"]


def test_unusable_state_dir_fails(installation):
    installation.state.touch()
    assert "`state_dir`" in run_check(installation.configure(), status=1)["failed"]


def test_unset_secret_variable_is_a_config_error(installation):
    installation.configure(notifier={"ops": {"type": "slack", "webhook_url": {"env": "OPS"}}})
    assert "OPS is not set" in run_check(installation, "--send", status=2)["mistake"]


def test_world_readable_secret_warns(installation, start_mock):
    slack, hook = start_mock(Slack), installation.directory / "hook"
    hook.write_text(slack.settings["webhook_url"])
    installation.configure(notifier={"a": slack.settings, "b": {"type": "slack", "webhook_url": {"file": "hook"}}})
    files = [installation.config, hook, write_subscription_file(installation, notifier={"c": slack.settings})]
    for readable_file in [*files, None]:
        for file in files:
            file.chmod(0o644 if file == readable_file else 0o600)
        reported_paths = re.findall(r"`chmod 600 (\S+)`", run_check(installation)["warning"])
        assert reported_paths == [str(readable_file)] * bool(readable_file)


def test_only_unmatchable_rules_warn(installation, relay):
    unmatchable_rules = [
        {"on": "completed", "state": "FAILED"},
        {"on": "completed", "exit_code": "> 0"},
        {"exit_code": 300},
        {"on": "pending", "cause": "out-of-memory"},
        {"on": "started", "cause": "*"},
        {"on": "failed", "cancelled_by": "other"},
        {"on": "pending", "memory_used": "> 90%"},
        {"state": "COMPLETING"},
        {"run_time": "< 0"},
        {"on": "failed", "unless": {"on": ["failed", "lost"]}},
        {"cluster": "elsewhere"},
    ]
    matchable_rules = [
        {"on": ["completed", "failed"], "state": "TIMEOUT"},
        {"on": "completed", "cause": "*"},
        {"cause": "never-starts"},
        {"cancelled_by": "other"},
        {"state": "RUNNING", "time_used": "> 90%"},
        {"state": "REQUEUED"},
        {"requested": True},
        {"on": "incident", "node": "gpu*"},
        {"on": "failed", "unless": {"on": "failed", "partition": "debug"}},
        {"cluster": "h*"},
    ]
    installation.configure(
        cluster="hpc",
        smtp=relay.smtp,
        rule=[rule | {"notify": "owner"} for rule in unmatchable_rules + matchable_rules],
    )
    write_subscription_file(installation, rule=[{"user": "somebody-else", "notify": "owner"}])
    findings = re.findall(r"^(.*) can never match", run_check(installation)["warning"], re.MULTILINE)
    assert findings == [f"rule {number + 1}" for number in range(len(unmatchable_rules))] + ["your rule 1"]


def test_invalid_subscription_reports_its_line(installation):
    path = write_subscription_file(installation.configure(), rule=[{"notify": "owner"}])
    path.chmod(0o666)
    assert "chmod 600" in run_check(installation, status=2)["mistake"]
    write_subscription_file(installation).write_text('\nsite_mial = "off"')
    assert "line 2: unknown key `site_mial`; did you mean `site_mail`?" in run_check(installation, status=2)["mistake"]


def test_invalid_template_is_a_config_error(installation):
    (installation.directory / "templates").mkdir()
    (installation.directory / "templates/single.txt").write_text("{{ job.name | no_such_filter }}")
    assert "single.txt" in run_check(installation.configure(templates="templates"), status=2)["mistake"]


def test_catalog_entry_must_match_its_samples(installation):
    (installation.directory / "causes").mkdir()
    (installation.directory / "causes/ours.toml").write_text(
        tomli_w.dumps(
            {
                "ours": {
                    "cause": "crash",
                    "rank": "fatal",
                    "summary": "The solver diverged.",
                    "hint": "Reduce the time step.",
                    "patterns": ["solver diverged"],
                    "samples": ["solver converged"],
                }
            }
        )
    )
    assert "ours" in run_check(installation.configure(causes="causes"), status=2)["mistake"]


def test_outdated_site_file_warns(installation, start_mock):
    installation.configure().run("init", "--declare")
    assert "agrees with the configuration" in run_check(installation)["ok"]
    installation.configure(
        notifier={"lab": start_mock(Slack).settings | {"shared": True}},
        socket=str(installation.directory / "new"),
        subscriptions={"allow_actions": False},
    )
    assert "differ in: socket, shared, allow_actions\n" in run_check(installation)["warning"]
    installation.run("init", "--declare", "--force")
    assert "agrees with the configuration" in run_check(installation)["ok"]


@pytest.mark.root
def test_non_root_site_declares_serves_subscriptions_false(create_installation, users):
    site = create_installation("site", "carol").configure()
    site.run("init", "--declare")
    declared = tomllib.loads(site.site_file.read_text())
    assert (declared["user"], declared["serves_subscriptions"]) == ("carol", False)
    site.site_file.write_text(tomli_w.dumps(declared | {"serves_subscriptions": True}))
    assert "differ in: serves_subscriptions\n" in run_check(site)["warning"]


@pytest.mark.root
def test_user_option_checks_log_subscription_and_address(installation, users, relay, start_mock):
    ops, user_slack, log = start_mock(Slack), start_mock(Slack), installation.directory / "job.out"
    installation.configure(
        smtp=relay.smtp,
        notifier={"ops": ops.settings},
        rule=[{"notify": ["ops", "owner"]}],
        subscriptions={"path": str(installation.directory / "subscriptions/{user}.toml"), "allow_hosts": ["127.0.0.1"]},
    )
    write_subscription_file(installation, "alice", notifier={"own": user_slack.settings}, rule=[{"notify": "own"}])
    installation.append(build_capture(7, user="alice", log=log))
    assert "is not there" in run_check(installation, "--user", "alice")["warning"]
    log.touch(0o600)
    assert "the log of job 7, is not read" in run_check(installation, "--user", "alice")["warning"]
    shutil.chown(log, "alice")
    findings = run_check(installation, "--user", "alice", "--send")["ok"]
    assert "can be read as alice" in findings and "alice@example.org" in findings and "alice.toml: 1 rule" in findings
    assert [len(service.messages) for service in [ops, user_slack, relay]] == [0, 1, 1]
    assert "only root" in run_check(installation, "--user", "alice", user="bob", status=1)["failed"]


def test_unknown_user_fails(installation):
    assert "knows no user" in run_check(installation.configure(), "--user", "nobody-here", status=1)["failed"]


@pytest.mark.slurm
def test_problematic_slurm_conf_settings_are_reported(create_installation, relay):
    rig_script, directory = ROOT / "tests/slurm/rig", create_public_directory()
    settings = ["PrivateData=jobs", "MinJobAge=120", "MailProg=/bin/echo"]
    subprocess.run(
        [rig_script, "up", directory, "--nodes", "1", *(word for line in settings for word in ["--conf", line])],
        check=True,
    )
    try:
        slurm = {"type": "slurm", "slurm_conf": str(directory / "slurm.conf")}
        lead, site = create_installation("lead", "alice"), create_installation("site")
        lead.configure(source=[slurm])
        assert not re.search("PrivateData|MinJobAge|twice", run_check(lead)["warning"])
        rules = [{"requested": True, "notify": "owner"}]
        lead.configure(source=[slurm | {"users": "all", "interval": "5m"}], smtp=relay.smtp, rule=rules)
        findings = run_check(lead)["warning"]
        for finding in ["no accounting", "add coordinator", "after 2 min (MinJobAge)", "each mail twice"]:
            assert finding in findings

        (directory / "jobherald-mail").symlink_to(site.binary)
        with (directory / "slurm.conf").open("a") as file:
            file.write(f"MailProg={directory}/jobherald-mail\n")
        site.env["SLURM_CONF"] = slurm.pop("slurm_conf")
        subprocess.run(["scontrol", "reconfigure"], env=site.env, check=True)
        site.site_file.write_text(f'mail_spool = "{site.directory}/spool"')
        site.configure(source=[slurm | {"users": "all"}])
        findings = wait_until(lambda: (findings := run_check(site, status=None))["failed"] and findings)
        assert "install -d -m 700 -o slurm" in findings["failed"] and "requested = true" in findings["warning"]
        site.run("init", "--site", "--mail-prog", "--force", "--no-test", "--smtp", relay.smtp["url"])
        findings = run_check(site)
        assert "MailProg spools its invocations" in findings["ok"] and "PrivateData" not in findings["warning"]
    finally:
        subprocess.run([rig_script, "down", directory], check=True)
        shutil.rmtree(directory)
