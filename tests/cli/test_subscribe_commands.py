"""`subscribe`, `unsubscribe` and `mute`, and how a watcher applies the file that they write."""

import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest
import tomli_w

from support.host import CURRENT_USER
from support.installation import wait_until
from support.records import build_capture
from support.services import Mattermost, Slack

WEBHOOK_URL = "https://chat.invalid/services/T0/B0/s3cr3t"
COMMENTED_TOML = f"""# My file.

# Nights are for sleep.
quiet_hours = "23:00-06:00"  # in winter

# The lab's channel.
[notifier.slack]
type = "slack"
webhook_url = "{WEBHOOK_URL}"

# What matters.
[[rule]]
on = "started"  # to plan the day
notify = "slack"  # for now

# The end.
"""


@pytest.fixture
def subscription_path(installation):
    installation.configure()
    (installation.directory / "subscriptions").mkdir()
    path = installation.directory / f"subscriptions/{CURRENT_USER}.toml"
    path.touch(0o600)
    return path


def load_toml(subscription_path):
    return tomllib.loads(subscription_path.read_text())


def write_site_file(installation, **keys):
    site = {"user": "the-site", "serves_subscriptions": True, "socket": str(installation.directory / "control.sock")}
    installation.site_file.write_text(tomli_w.dumps(site | keys))


def replay_notified_events(installation, *captures):
    installation.capture.write_text("".join(captures))
    return [
        (event["job"]["id"], event["event"])
        for event in installation.run_json("replay", installation.capture)
        if event["notify"]
    ]


def test_subscribe_then_watch_delivers_a_message(installation, start_mock):
    slack = start_mock(Slack)
    installation.env |= {"XDG_RUNTIME_DIR": str(installation.directory), "PATH": ""}
    (installation.directory / "systemd").mkdir()
    installation.configure(subscriptions=None)
    output = installation.run("subscribe", "--slack", "-", input=slack.settings["webhook_url"] + "\r\n").stdout
    assert "No watcher is running" in output and "systemctl --user enable" in output and "crontab" not in output
    assert slack.secret not in output and "test" in slack.messages[0].text.lower()
    assert (installation.directory / ".config/jobherald/subscriptions.toml").stat().st_mode & 0o777 == 0o600

    watcher = installation.start_watcher()
    assert f"(pid {watcher.process.pid})" in installation.run("subscribe").stdout
    installation.append(build_capture(7, user=CURRENT_USER))
    assert "command was not found" in wait_until(lambda: slack.messages[1:])[0].text
    watcher.stop()
    installation.run("watch", "--once")
    assert "Your last poll ran on" in installation.run("subscribe").stdout


def test_default_rules_match_expected_events(installation, subscription_path):
    installation.run("subscribe", "--slack", WEBHOOK_URL, "--no-test")
    long_run = {"run_time": 7200, "limit": 9000}
    assert replay_notified_events(
        installation,
        build_capture(1, user=CURRENT_USER),
        build_capture(2, user=CURRENT_USER, batch=False),
        build_capture(3, "COMPLETED", user=CURRENT_USER),
        build_capture(4, "COMPLETED", user=CURRENT_USER, derived="1:0"),
        build_capture(5, "COMPLETED", user=CURRENT_USER, **long_run),
        build_capture(6, "PENDING", user=CURRENT_USER, after=7200),
        build_capture(7, "PENDING", user=CURRENT_USER, reason="DependencyNeverSatisfied"),
        build_capture(8, "CANCELLED", user=CURRENT_USER),
        build_capture(9, "CANCELLED", user=CURRENT_USER, **long_run),
        build_capture(10),
    ) == [("1", "failed"), ("4", "completed"), ("5", "completed"), ("7", "pending"), ("9", "cancelled")]


def test_default_rules_use_cancelled_by_when_known(installation, subscription_path):
    installation.run("subscribe", "--slack", WEBHOOK_URL, "--no-test")
    rows = [
        f"1|{CURRENT_USER}|CANCELLED by {CURRENT_USER}|0:15|05:00:00",
        f"2|{CURRENT_USER}|CANCELLED by an-admin|0:15|00:00:10",
    ]
    assert replay_notified_events(installation, "JobID|User|State|ExitCode|Elapsed\n" + "\n".join(rows) + "\n") == [
        ("2", "cancelled")
    ]


def test_commands_are_idempotent(installation, subscription_path):
    for arguments in [
        ["subscribe", "--no-test", "--slack", WEBHOOK_URL],
        ["subscribe", "--no-test", "--email", "me@example.org", "--digest"],
        ["subscribe", "--no-test", "--to", "slack,email", "--on", "started", "--job-name", "a*"],
        ["subscribe", "--quiet-hours", "22:00-07:00", "--site-mail", "off"],
        ["mute", "12"],
    ]:
        before = subscription_path.read_text()
        installation.run(*arguments)
        after_first_run = subscription_path.read_text()
        installation.run(*arguments)
        assert before != after_first_run == subscription_path.read_text()


def test_notifiers_share_rules_and_are_replaced_only_by_name(installation, subscription_path):
    installation.run("subscribe", "--no-test", "--slack", WEBHOOK_URL)
    rule_count = len(load_toml(subscription_path)["rule"])
    installation.run("subscribe", "--no-test", "--slack", WEBHOOK_URL + "2")
    assert [rule["notify"] for rule in load_toml(subscription_path)["rule"]] == [["slack", "slack-2"]] * rule_count
    installation.run("subscribe", "--no-test", "--email", "me@example.org", "--name", "slack")
    assert load_toml(subscription_path)["notifier"]["slack"] == {"type": "email", "to": "me@example.org"}
    installation.run("unsubscribe", "slack")
    assert [rule["notify"] for rule in load_toml(subscription_path)["rule"]] == ["slack-2"] * rule_count
    assert list(load_toml(subscription_path)["notifier"]) == ["slack-2"] and "site_mail" not in load_toml(
        subscription_path
    )


def test_new_digest_schedule_replaces_the_old(installation, subscription_path):
    installation.run("subscribe", "--no-test", "--slack", WEBHOOK_URL, "--digest")
    installation.run("subscribe", "--digest", "Weekly Fri 16:30")
    assert {rule["digest"] for rule in load_toml(subscription_path)["rule"]} == {"weekly fri 16:30"}


def test_digest_lists_long_pending_job_only_until_it_starts(installation, subscription_path):
    installation.run("subscribe", "--no-test", "--slack", WEBHOOK_URL, "--digest")
    waited = 2 * 86400
    installation.append(*(build_capture(job, "PENDING", user=CURRENT_USER, after=waited) for job in (701, 702)))
    running = build_capture(701, "RUNNING", user=CURRENT_USER, after=waited + 60)
    installation.append(
        running.replace("StartTime=2026-07-09", "StartTime=2026-07-11"),
        build_capture(703, "RUNNING", user=CURRENT_USER),
    )
    installation.run("watch", "--once", "--from-start")
    digest = installation.run("digest").stdout
    assert "702" in digest and "701" not in digest and "703" not in digest


def test_options_become_a_rule(installation, subscription_path):
    name = 'a"\n[[rule]]\n*'
    installation.run("subscribe", "--no-test", "--slack", WEBHOOK_URL, "--exit-code", "1,> 100", "--job-name", name)
    installation.run("subscribe", "--job", "12")
    assert load_toml(subscription_path)["rule"] == [
        {"exit_code": [1, "> 100"], "job_name": name, "interactive": False, "notify": "slack"},
        {"on": ["completed", "failed", "cancelled", "lost"], "job": "12", "notify": "slack"},
    ]


@pytest.mark.parametrize(
    "encode_text", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")], ids=["plain", "windows"]
)
def test_edits_preserve_comments(installation, subscription_path, encode_text):
    subscription_path.write_bytes(encode_text(COMMENTED_TOML).encode())
    installation.run("subscribe", "--no-test", "--email", "me@example.org", "--on", "started", "--interactive")
    installation.run("subscribe", "--quiet-hours", "22:00-07:00")
    assert subscription_path.read_text().startswith(
        COMMENTED_TOML.replace("23:00-06", "22:00-07").replace('"slack"  #', '["slack", "email"]  #')
    )
    for arguments in [["mute"], ["mute", "--off"], ["subscribe", "--quiet-hours", "off"], ["unsubscribe"]]:
        installation.run(*arguments)
    assert load_toml(subscription_path) == {"site_mail": "off"}
    comment_lines = [line for line in COMMENTED_TOML.splitlines() if line.startswith("#")]
    assert [line for line in subscription_path.read_text().splitlines() if line.startswith("#")] == comment_lines


@pytest.mark.parametrize(
    "text",
    [
        'notifier = { a = { type = "email", to = "a" } }\nrule = [{ on = "started", notify = "a" }]\nmute = []',
        'notifier.a.type = "email"\nnotifier.a.to = "a"\n[[rule]]\non = "started"\nnotify = ["a"]',
        '[notifier]\na = { type = "email", to = "a" }\n[[rule]]\nnotify = "a"\n[rule.unless]\npartition = "debug"',
    ],
)
def test_any_toml_style_is_editable(installation, subscription_path, text):
    subscription_path.write_text(text)
    rule = load_toml(subscription_path)["rule"][0]
    installation.run("subscribe", "--no-test", "--slack", WEBHOOK_URL, "--on", "requeued")
    installation.run("mute")
    assert load_toml(subscription_path)["rule"] == [rule, {"on": "requeued", "interactive": False, "notify": "slack"}]
    installation.run("unsubscribe", "a")
    assert (
        list(load_toml(subscription_path)["notifier"]) == ["slack"] and len(load_toml(subscription_path)["rule"]) == 1
    )


def test_latin_1_file_is_read_but_not_rewritten(installation, subscription_path):
    content = COMMENTED_TOML.replace("My file", "Jürgen's file").encode("latin-1")
    subscription_path.write_bytes(content)
    assert "To slack" in installation.run("subscribe").stdout
    assert "as UTF-8" in installation.run("mute", "12", status=2).stderr
    assert subscription_path.read_bytes() == content


def test_group_writable_file_is_reported_as_ignored(installation, subscription_path):
    subscription_path.write_text(COMMENTED_TOML)
    assert "ignored" not in installation.run("subscribe").stdout
    subscription_path.chmod(0o664)
    assert (
        f"ignored while others may write to it: run `chmod 600 {subscription_path}`"
        in installation.run("subscribe").stdout
    )


def test_unsubscribe_reports_remaining_config_rules(installation, subscription_path):
    installation.configure(rule=[{"notify": "owner"}])
    assert f"The rules in {installation.config} apply as well." in installation.run("unsubscribe").stdout


def test_replay_as_accepts_subscription_notifier(installation, subscription_path):
    subscription_path.write_text(COMMENTED_TOML)
    installation.append(build_capture(7, user=CURRENT_USER))
    assert '"mrkdwn"' in installation.run("replay", "--as", "slack", installation.capture).stdout
    assert "did you mean `slack`?" in installation.run("replay", "--as", "slak", installation.capture, status=2).stderr


def test_edit_preserves_symlink(installation, subscription_path):
    target = subscription_path.rename(installation.directory / "dotfile.toml")
    subscription_path.symlink_to(target)
    installation.run("mute")
    assert subscription_path.is_symlink() and load_toml(target) == {"mute": [{}]}


def test_concurrent_edits_lose_no_change(installation, subscription_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda job: installation.run("mute", job), range(8)))
    assert len(load_toml(subscription_path)["mute"]) == 8 and list(subscription_path.parent.iterdir()) == [
        subscription_path
    ]


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("[[rule]\n", ":1:"),
        ('[[rule]]\nnotify = "owner"\nonn = "failed"', "did you mean `on`"),
        ("[[mute]]\nuntil = 2030-01-01T00:00:00Z", "put the time in quotes"),
        ("#" * 300_000, "256 KiB"),
        ('[[rule]]\nnotify = "owner"\njob_name = [' + '"a*",' * 501 + "]", "at most 500 patterns"),
    ],
    ids=["syntax", "key", "unquoted", "size", "patterns"],
)
def test_invalid_file_is_not_overwritten(installation, subscription_path, text, expected_error):
    subscription_path.write_text(text)
    for arguments in [["subscribe"], ["subscribe", "--email", "me@example.org"], ["unsubscribe"], ["mute"]]:
        assert expected_error in installation.run(*arguments, status=2).stderr
    assert subscription_path.read_text() == text


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["subscribe", "--slack", "hooks.slack.com/s3cr3t"], "starts with https://"),
        (["subscribe", "--email", "a b"], "not a mail address"),
        (["subscribe", "--on", "faild"], "--on: unknown event `faild`; did you mean `failed`?"),
        (["subscribe", "--on", "failed,incident"], "belongs in the watcher's configuration"),
        (["subscribe", "--waited", "4"], "--waited: expected a time"),
        (["subscribe", "--on", "completed", "--state", "FAILED"], "can never match"),
        (["subscribe", "--digest", "hourly"], "expected a schedule"),
        (["subscribe", "--to", "slak"], "did you mean `slack`?"),
        (["subscribe", "--email", "me@example.org", "--name", "owner"], "built in"),
        (["unsubscribe", "slak"], "you have: slack"),
        (["mute", "--for", "8"], "with its unit"),
    ],
)
def test_invalid_options_change_nothing(installation, subscription_path, arguments, expected_error):
    subscription_path.write_text(COMMENTED_TOML)
    output = installation.run(*arguments, status=2).stderr
    assert expected_error in output and "s3cr3t" not in output
    assert subscription_path.read_text() == COMMENTED_TOML


def test_notifier_is_saved_after_transient_error_but_not_after_rejection(installation, subscription_path, start_mock):
    mattermost = start_mock(Mattermost)
    mattermost.scripted_responses.extend([mattermost.permanent_error, mattermost.transient_error])
    arguments = ["subscribe", "--mattermost", mattermost.settings["webhook_url"]]
    assert "nothing was changed" in installation.run(*arguments, status=1).stderr and not load_toml(subscription_path)
    assert (
        "it is saved" in installation.run(*arguments, status=1).stderr
        and "mattermost" in load_toml(subscription_path)["notifier"]
    )


def test_mutes_drop_messages_until_removed(installation, subscription_path):
    subscription_path.write_text('[[rule]]\nnotify = "owner"\n[[mute]]\nuntil = "2020-01-01T00:00:00Z"\n')
    jobs = [
        build_capture(1, user=CURRENT_USER),
        build_capture(2, user=CURRENT_USER, name="sweep-2"),
        build_capture(4, user=CURRENT_USER, array=(3, 1)),
    ]
    installation.run("mute", "3", "sweep-*", "--for", "8h")
    assert len(load_toml(subscription_path)["mute"]) == 2 and replay_notified_events(installation, *jobs) == [
        ("1", "failed")
    ]
    installation.run("mute", "--off", "sweep-*")
    assert replay_notified_events(installation, *jobs) == [("1", "failed"), ("2", "failed")]
    installation.run("mute", "all")
    assert replay_notified_events(installation, *jobs) == []
    assert (
        "Ended 2 mutes" in installation.run("mute", "--off").stdout
        and len(replay_notified_events(installation, *jobs)) == 3
    )


@pytest.mark.parametrize(
    ("tasks", "muted"),
    [("1-3", [1, 2, 3]), ("12", [12]), ("0-12:2%4", [0, 2, 12]), ("3,12", [3, 12]), ("2-9999", [2, 3, 12, 999])],
)
def test_mute_accepts_squeue_task_ranges(installation, subscription_path, tasks, muted):
    subscription_path.write_text('[[rule]]\nnotify = "owner"\n')
    indices = [0, 1, 2, 3, 12, 999]
    installation.run("mute", f"203_[{tasks}]")
    notified = replay_notified_events(
        installation, *(build_capture(300 + index, user=CURRENT_USER, array=(203, index)) for index in indices)
    )
    assert notified == [(str(300 + index), "failed") for index in indices if index not in muted]
    assert "Ended 1 mute" in installation.run("mute", "--off", f"203_[{tasks}]").stdout


@pytest.mark.parametrize(
    ("tasks", "expected_error"), [("1-9999999", "names no task"), ("1-999:2", "at most 256 bytes")]
)
def test_invalid_task_ranges_are_rejected(installation, subscription_path, tasks, expected_error):
    subscription_path.write_text('[[rule]]\nnotify = "owner"\n')
    assert expected_error in installation.run("mute", f"203_[{tasks}]", status=2).stderr
    assert "mute" not in load_toml(subscription_path)


def test_unsubscribing_from_all_owner_mail_drops_its_digest(installation, subscription_path, relay):
    installation.configure(smtp=relay.smtp).run("subscribe", "--no-test", "--to", "owner", "--digest")
    installation.append(build_capture(1, user=CURRENT_USER))
    installation.run("watch", "--once", "--from-start")
    installation.run("unsubscribe", "owner", "--site-mail")
    installation.run("digest", "--send")
    assert relay.messages == []


def test_site_mail_can_be_disabled_and_enabled(installation, subscription_path):
    installation.configure(rule=[{"notify": "owner"}])
    installation.run("unsubscribe")
    assert replay_notified_events(installation, build_capture(1, user=CURRENT_USER)) == []
    installation.run("subscribe", "--site-mail", "on")
    assert replay_notified_events(installation, build_capture(1, user=CURRENT_USER)) == [("1", "failed")]


def test_declared_site_restrictions_are_enforced_at_once(installation, subscription_path, start_mock):
    slack = start_mock(Slack)
    write_site_file(installation, shared=["lab"], allow_hosts=["chat.example.org"], allow_domains=["example.org"])
    assert "did you mean `lab`" in installation.run("subscribe", "--to", "labs", status=2).stderr
    assert "allow_hosts" in installation.run("subscribe", "--slack", slack.settings["webhook_url"], status=2).stderr
    assert "me@example.net" in installation.run("subscribe", "--email", "me@example.net", "--no-test", status=2).stderr
    assert not load_toml(subscription_path) and not slack.requests
    installation.run(
        "subscribe", "--no-test", "--email", "me@cs.example.org", "--mattermost", "http://chat.example.org/h"
    )
    output = installation.run("subscribe", "--to", "lab").stdout
    assert "No test was sent to lab" in output and "The site's watcher serves you" in output


def test_undeclared_site_restrictions_are_not_enforced(installation, subscription_path, start_mock):
    slack = start_mock(Slack)
    write_site_file(installation)
    installation.run("subscribe", "--to", "anything", "--slack", slack.settings["webhook_url"])
    assert load_toml(subscription_path)["rule"][0]["notify"] == ["anything", "slack"]
    subscription_path.write_text('[notifier.a]\ntype = "slack"\nwebhook_url = { env = "HOME" }')
    assert "cannot use { env }" in installation.run("subscribe", status=2).stderr


@pytest.mark.root
def test_user_subscribes_to_shared_notifier_without_reading_site_config(create_installation, users, start_mock):
    site, alice, lab = create_installation("site"), create_installation("alice", "alice"), start_mock(Slack)
    site.configure(
        notifier={"lab": lab.settings | {"shared": True}},
        subscriptions={"path": str(site.directory.parent / "{user}/subscriptions.toml")},
    )
    site.config.chmod(0o600)
    site.run("init", "--declare")
    site.start_watcher()
    alice.env["JOBHERALD_SITE"] = str(site.site_file)
    assert "serves you, and is running" in alice.run("subscribe", "--to", "lab").stdout
    site.append(build_capture(7, user="alice"))
    assert "alice" in wait_until(lambda: lab.messages)[0].text
