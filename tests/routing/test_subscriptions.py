"""Subscription files under a site watcher: features and restrictions."""

import os
import pwd

import pytest
import tomli_w

from support.host import (
    Clock,
    build_home_override_command,
    build_subscription_settings,
    use_mount_namespace,
    write_subscription,
    write_user_file,
)
from support.installation import run_watch_once, wait_until
from support.records import build_capture
from support.services import Slack
from support.services_http import Response
from support.services_setup import build_subscription
from support.sink import Sink, list_failure_counts, list_mail_to, list_titles


@pytest.fixture
def configure_site(installation, relay, sink):
    """Returns a function that configures the site watcher. Users may post to `sink` and to the `allowed` mocks."""

    def configure(*allowed, **tables):
        defaults = {"smtp": relay.smtp, "subscriptions": build_subscription_settings(installation, sink, *allowed)}
        return installation.configure(**defaults | tables)

    return configure


def list_error_notices(relay, user):
    return [mail.text for mail in list_mail_to(relay, user) if "is invalid" in mail.text]


@pytest.mark.root
@pytest.mark.usefixtures("users")
def test_subscription_applies_only_to_owners_jobs(configure_site, sink, start_mock):
    chat = start_mock(Slack)
    installation = configure_site(chat)
    write_subscription(installation, "alice", **build_subscription(sink, user="*", on=["failed", "incident"]))
    write_subscription(installation, "bob", **build_subscription(chat, on="completed"))
    jobs = [(user, state) for user in ["alice", "bob", "carol"] for state in ["NODE_FAIL", "COMPLETED"]]
    run_watch_once(installation, *(build_capture(job, state, user=user) for job, (user, state) in enumerate(jobs, 1)))
    assert len(sink.events) == 1 and sink.jobs == [1]
    assert [title.split()[1] for title in list_titles(chat)] == ["4"]


@pytest.mark.root
@pytest.mark.usefixtures("users")
def test_subscription_in_private_home_is_read_and_survives_unmount(configure_site, sink):
    installation = configure_site(subscriptions={"allow_hosts": [f"127.0.0.1:{sink.port}"]})
    home = installation.directory / "alice"
    path = write_user_file(
        home / ".config/jobherald/subscriptions.toml", tomli_w.dumps(build_subscription(sink)), "alice"
    )
    os.chown(home, pwd.getpwnam("alice").pw_uid, -1)
    home.chmod(0o700)
    use_mount_namespace(installation, build_home_override_command(installation, alice=home))
    run_watch_once(installation, build_capture(1, user="alice"))
    unmounted = home.rename(installation.directory / "unmounted")
    run_watch_once(installation, build_capture(2, user="alice"))
    unmounted.rename(home)
    path.unlink()
    run_watch_once(installation, build_capture(3, user="alice"))
    assert sink.jobs == [1, 2]


def test_subscription_is_loaded_lazily_and_reloaded_on_change(configure_site, sink, start_mock, subscriber):
    other, site_sink = start_mock(Sink), start_mock(Sink)
    installation = configure_site(other, notifier={"all": site_sink.settings}, rule=[{"notify": "all"}])
    path = write_subscription(installation, subscriber, **build_subscription(sink))
    write_user_file(path.with_name("nobody.toml"), "nonsense = 1", mode=0o644)
    installation.start_watcher()

    def fail_job(job):
        installation.append(build_capture(job, user=subscriber))
        wait_until(lambda: job in site_sink.jobs and not installation.get_status()["waiting"])

    fail_job(1)
    write_subscription(installation, subscriber, **build_subscription(other))
    fail_job(2)
    path.unlink()
    fail_job(3)
    assert (sink.jobs, other.jobs) == ([1], [2])
    assert "mistake" not in installation.watchers[0].log


@pytest.mark.root
@pytest.mark.usefixtures("users")
def test_invalid_subscription_keeps_last_valid_version_and_notifies_owner_once(configure_site, sink, relay):
    installation = configure_site()
    path = write_subscription(installation, "alice", **build_subscription(sink))
    write_subscription(installation, "bob", **build_subscription(sink))
    valid_text, watcher = path.read_text(), installation.start_watcher()
    installation.append(build_capture(1, user="alice"))
    wait_until(lambda: sink.jobs == [1])
    write_user_file(path, '[[rule]]\nnotify = "owner"\nstaet = "FAILED"\n', "alice")
    installation.append(build_capture(2, user="alice"), build_capture(3, user="bob"))
    wait_until(lambda: sink.jobs == [1, 2, 3] and relay.messages)
    watcher.reload()
    watcher.wait_for_log("reloaded")
    installation.append(build_capture(4, user="alice"))
    wait_until(lambda: 4 in sink.jobs)
    watcher.stop()
    run_watch_once(installation, build_capture(5, user="alice"))

    (notice,) = list_error_notices(relay, "alice")
    assert f"{path}, line 3" in notice and "staet" in notice and "last valid version remains in effect" in notice
    assert sink.jobs == [1, 2, 3, 4, 5] and len(relay.messages) == 1 and "staet" not in watcher.log

    for job, text in [(6, valid_text), (7, "[[rule")]:
        write_user_file(path, text, "alice")
        run_watch_once(installation, build_capture(job, user="alice"))
    assert len(list_error_notices(relay, "alice")) == 2


def build_webhook_subscription(url):
    return {"notifier": {"mine": {"type": "webhook", "url": url}}, "rule": [{"notify": "mine"}]}


EXPECTED_ERRORS = {
    "other owner": "belongs to another user",
    "symlink to other owner": "belongs to another user",
    "unreadable": "may not read it",
    "writable by others": "others may write to it",
    "fifo": "not a regular file",
    "too large": "larger than 256 KiB",
    "site notifier": "unknown notifier 'ops'",
    "env": "cannot use { env } or { file }",
    "file": "cannot use { env } or { file }",
    "unlisted port": "allow_hosts",
    "password in url": "allow_hosts",
    "source table": "unknown key 'source'",
    "too many destinations": "21 destinations",
    "too many rules": "at most 200 rules",
}


@pytest.mark.root
@pytest.mark.usefixtures("users")
@pytest.mark.parametrize("violation", EXPECTED_ERRORS)
def test_invalid_subscription_is_rejected_without_affecting_other_users(
    configure_site, sink, relay, start_mock, violation
):
    unlisted, other_user_sink = start_mock(Sink), start_mock(Sink)
    installation, url = configure_site(other_user_sink, notifier={"ops": sink.settings}), sink.settings["url"]
    installation.env["SITE_URL"] = url
    write_subscription(installation, "bob", **build_subscription(other_user_sink))
    tables = {
        "site notifier": {"rule": [{"notify": "ops"}]},
        "env": build_webhook_subscription({"env": "SITE_URL"}),
        "file": build_webhook_subscription({"file": str(write_user_file(installation.directory / "secret", url))}),
        "unlisted port": build_subscription(unlisted),
        "password in url": build_webhook_subscription(url.replace("//", "//me:word@")),
        "source table": build_subscription(sink) | {"source": [{"type": "capture", "path": str(installation.capture)}]},
        "too many destinations": {
            "notifier": {"all": {"type": "email", "to": [f"user{number}" for number in range(21)]}},
            "rule": [{"notify": "all"}],
        },
        "too many rules": build_subscription(sink) | {"rule": [{"notify": "mine"}] * 201},
    }
    path = write_subscription(installation, "alice", **tables.get(violation, build_subscription(sink)))
    text = path.read_text()
    if violation == "other owner":
        write_user_file(path, text, "bob", 0o644)
    elif violation == "symlink to other owner":
        path.unlink()
        path.symlink_to(write_user_file(installation.directory / "bobs", text, "bob", 0o644))
    elif violation == "unreadable":
        write_user_file(path, text, "root")
    elif violation == "writable by others":
        path.chmod(0o620)
    elif violation == "fifo":
        path.unlink()
        os.mkfifo(path, 0o644)
    elif violation == "too large":
        write_user_file(path, text + "#" * (256 << 10), "alice")
    run_watch_once(installation, build_capture(1, user="alice"), build_capture(2, user="bob"))

    (notice,) = list_error_notices(relay, "alice")
    assert EXPECTED_ERRORS[violation] in notice and "ignored until it is fixed" in notice and sink.secret not in notice
    assert (sink.requests, unlisted.requests, other_user_sink.jobs, len(relay.messages)) == ([], [], [2], 1)


@pytest.mark.root
@pytest.mark.usefixtures("users")
def test_symlink_does_not_disclose_file_in_private_directory(configure_site, relay):
    installation = configure_site()
    hidden = write_user_file(installation.directory / "closed/hidden", "")
    hidden.parent.chmod(0o700)
    (installation.directory / "subscriptions").mkdir()
    (installation.directory / "subscriptions/alice.toml").symlink_to(hidden)
    run_watch_once(installation, build_capture(1, user="alice"))
    assert relay.messages == []


@pytest.mark.root
@pytest.mark.usefixtures("users")
def test_root_owned_subscription_is_accepted(configure_site, sink):
    installation = configure_site()
    write_user_file(
        installation.directory / "subscriptions/alice.toml", tomli_w.dumps(build_subscription(sink)), "root", 0o644
    )
    run_watch_once(installation, build_capture(1, user="alice"))
    assert sink.jobs == [1]


def test_redirect_is_not_followed(configure_site, sink, start_mock, subscriber):
    installation, redirect_target = configure_site(), start_mock(Sink)
    write_subscription(installation, subscriber, **build_subscription(sink))
    sink.scripted_responses.extend([Response(307, "", {"Location": redirect_target.settings["url"]})] * 100)
    run_watch_once(installation, build_capture(1, user=subscriber), status=1)
    assert (
        redirect_target.requests == []
        and "redirects are not followed" in installation.get_status()["given_up"][0]["error"]
    )


@pytest.mark.root
@pytest.mark.usefixtures("users")
def test_host_removed_from_allow_hosts_is_not_notified(configure_site, sink, relay):
    installation = configure_site()
    write_subscription(installation, "alice", **build_subscription(sink))
    watcher = installation.start_watcher()
    installation.append(build_capture(1, user="alice"))
    wait_until(lambda: sink.jobs)
    configure_site(subscriptions=build_subscription_settings(installation))
    watcher.reload()
    watcher.wait_for_log("reloaded")
    installation.append(build_capture(2, user="alice"))
    (notice,) = wait_until(lambda: list_error_notices(relay, "alice"))
    watcher.stop()
    assert sink.jobs == [1] and "ignored until it is fixed" in notice


def test_shared_notifier_receives_each_event_once(configure_site, start_mock, subscriber):
    lab = start_mock(Sink)
    installation = configure_site(
        notifier={"lab": lab.settings | {"shared": True}}, rule=[{"job": "2", "notify": "lab"}]
    )
    write_subscription(installation, subscriber, rule=[{"notify": "lab"}])
    run_watch_once(
        installation, build_capture(1, user=subscriber), build_capture(2, user=subscriber), build_capture(3, user="bob")
    )
    assert lab.jobs == [1, 2]


def test_mail_respects_allowed_domains_and_address_file(configure_site, relay, installation, subscriber):
    addresses = write_user_file(installation.directory / "addresses", f"{subscriber} a.smith@partner.example\n")
    configure_site(smtp=relay.smtp | {"allow_domains": ["example.org"], "addresses": str(addresses)})
    to = {"type": "email", "to": ["home@example.net", "desk@lab.example.org"]}
    write_subscription(installation, subscriber, notifier={"mine": to}, rule=[{"notify": ["mine", "owner"]}])
    run_watch_once(installation, build_capture(1, user=subscriber, mail=("x@example.net", "FAIL")))
    assert sorted(mail.channel for mail in relay.messages) == ["a.smith@partner.example", "desk@lab.example.org"]


@pytest.mark.root
@pytest.mark.usefixtures("users")
def test_mute_suppresses_owner_messages_but_not_site_channel(configure_site, sink, relay, start_mock):
    ops = start_mock(Sink)
    installation = configure_site(notifier={"ops": ops.settings}, rule=[{"notify": ["owner", "ops"]}])
    clock = Clock(installation, "2027-01-04T12:00Z")
    mutes = [{"job": "1"}, {"job_name": "sweep*", "until": "2027-01-04T20:00:00Z"}]
    write_subscription(installation, "alice", mute=mutes, **build_subscription(sink))
    run_watch_once(
        installation,
        *(build_capture(job, user="alice", name=name) for job, name in enumerate(["a", "sweep-1", "b"], 1)),
    )
    clock.set_time("2027-01-04T20:01Z")
    run_watch_once(installation, build_capture(4, user="alice", name="sweep-2"))
    assert (sink.jobs, len(relay.messages), ops.jobs) == ([3, 4], 2, [1, 2, 3, 4])
    assert "the job is muted" in installation.run("history", 2).stdout


def test_mute_expires_at_its_end_time(configure_site, sink, subscriber):
    installation = configure_site()
    clock = Clock(installation, "2027-01-04T12:00Z")
    mutes = [{"job_name": "sweep*", "until": "2027-01-04T20:00:00Z"}]
    write_subscription(installation, subscriber, mute=mutes, **build_subscription(sink))
    run_watch_once(installation, build_capture(1, user=subscriber, name="sweep-1"), build_capture(2, user=subscriber))
    clock.set_time("2027-01-04T20:01Z")
    run_watch_once(installation, build_capture(3, user=subscriber, name="sweep-2"))
    assert sink.jobs == [2, 3]


@pytest.mark.root
@pytest.mark.usefixtures("users")
def test_site_mail_can_be_disabled_or_digested(configure_site, sink, relay):
    installation = configure_site(rule=[{"notify": "owner"}])
    clock = Clock(installation, "2027-01-04T12:00Z")
    write_subscription(installation, "alice", site_mail="off", **build_subscription(sink))
    write_subscription(installation, "bob", site_mail="daily 08:00", timezone="Asia/Tokyo")
    run_watch_once(
        installation, *(build_capture(job, user=user) for job, user in enumerate(["alice", "bob", "bob", "carol"], 1))
    )
    assert [mail.channel for mail in relay.messages] == ["carol@example.org"] and sink.jobs == [1]
    clock.set_time("2027-01-05T08:00:30+09:00")
    run_watch_once(installation)
    (digest,) = list_mail_to(relay, "bob")
    assert "2 failed" in digest.text and list_mail_to(relay, "alice") == []


@pytest.mark.root
@pytest.mark.usefixtures("users")
def test_shared_notifier_gets_one_digest_in_site_timezone(configure_site, start_mock):
    lab = start_mock(Sink)
    installation = configure_site(timezone="Europe/Berlin", notifier={"lab": lab.settings | {"shared": True}})
    clock = Clock(installation, "2027-01-04T12:00Z")
    for user, zone in [("alice", "Asia/Tokyo"), ("bob", "America/Chicago")]:
        write_subscription(installation, user, timezone=zone, rule=[{"notify": "lab", "digest": "daily 08:00"}])
    run_watch_once(installation, build_capture(1, user="alice"), build_capture(2, user="bob"))
    for timestamp, jobs in [("07:59", []), ("08:01", [1, 2])]:
        clock.set_time(f"2027-01-05T{timestamp}+01:00")
        run_watch_once(installation)
        assert lab.jobs == jobs
    assert len(lab.messages) == 1


@pytest.mark.root
@pytest.mark.usefixtures("users")
@pytest.mark.parametrize("is_site_rule", [False, True], ids=["user rule", "site rule"])
def test_digest_is_dropped_after_unsubscribe(configure_site, sink, relay, is_site_rule):
    installation = configure_site(rule=[{"notify": "owner", "digest": "weekly"}] * is_site_rule)
    for user in ["alice", "bob"]:
        notifier = {"type": "email", "to": f"{user}-home"}
        tables = {"notifier": {"mine": notifier}, "rule": [{"notify": "mine", "digest": "weekly"}]}
        write_subscription(installation, user, **({} if is_site_rule else tables))
    run_watch_once(installation, build_capture(1, user="alice"), build_capture(2, user="bob"))
    write_subscription(installation, "alice", site_mail="off")
    installation.run("digest", "--send")
    assert [mail.channel[:3] for mail in relay.messages] == ["bob"] and installation.get_status()["given_up"] == []
    assert "dropped, since its owner had unsubscribed" in installation.run("history", 1).stdout


@pytest.mark.root
@pytest.mark.usefixtures("users")
def test_quiet_hours_defer_and_group_messages(configure_site, start_mock):
    personal_chat, ops = start_mock(Slack), start_mock(Slack)
    installation = configure_site(personal_chat, notifier={"ops": ops.settings}, rule=[{"notify": "ops"}])
    clock = Clock(installation, "2027-01-04T23:00Z")
    write_subscription(installation, "alice", quiet_hours="22:00-07:00", **build_subscription(personal_chat))
    for job in (1, 2, 3):
        run_watch_once(installation, build_capture(job, user="alice"))
        clock.advance(2.5 * 3600)
    run_watch_once(installation)
    assert (len(personal_chat.messages), len(ops.messages)) == (0, 3)
    clock.set_time("2027-01-05T07:00:01Z")
    run_watch_once(installation)
    run_watch_once(installation, build_capture(4, user="alice"))
    assert list_failure_counts(personal_chat) == [3, 1]


@pytest.mark.root
@pytest.mark.usefixtures("users")
@pytest.mark.parametrize(
    ("declared", "is_served"),
    [
        ({"user": "root"}, True),
        ({"user": "root", "serves_subscriptions": False}, False),
        ({"user": "slurm"}, False),
        ({"user": "slurm", "serves_subscriptions": True}, True),
    ],
)
def test_personal_watcher_skips_subscriptions_served_by_site(
    create_installation, sink, start_mock, declared, is_served
):
    channel = start_mock(Sink)
    personal = create_installation("personal", "alice").configure(
        notifier={"lab": channel.settings}, rule=[{"notify": "lab"}]
    )
    write_subscription(personal, "alice", **build_subscription(sink))
    run_watch_once(personal, build_capture(1, user="alice"))
    write_user_file(personal.site_file, tomli_w.dumps(declared), mode=0o644)
    run_watch_once(personal, build_capture(2, user="alice"))
    assert (sink.jobs, channel.jobs) == ([1] if is_served else [1, 2], [1, 2])
