"""Mail: addresses, rate limits, connection reuse, TLS, logins and sendmail."""

import time
from collections import deque

import pytest

from support.host import CURRENT_USER
from support.installation import run_watch_once, wait_until
from support.records import build_capture
from support.services_mail import Relay, parse_mail
from support.services_setup import (
    build_capture_with_log,
    build_failures,
    configure_owner_mail,
    create_site_certificate,
    wait_for_all_users,
)


def test_owner_mail_has_both_parts_and_unsubscribe_instructions(installation, relay):
    run_watch_once(
        configure_owner_mail(installation, relay.smtp | {"hello_name": "login1.example.org"}),
        build_capture(7, user="ann", name="größe"),
    )
    (mail,) = relay.messages
    assert (mail.raw["From"], mail.raw["To"]) == ("HPC <hpc@example.org>", "ann@example.org")
    assert mail.raw["Subject"] == "Job 7 größe failed: a command was not found"
    assert mail.raw.get_content_type() == "multipart/alternative" and mail.id.endswith("@example.org>")
    for part in mail.raw.iter_parts():
        assert all(words in part.get_content() for words in ["größe", "jobherald mute", "jobherald unsubscribe"])
    assert relay.ehlo_names == ["login1.example.org"]


def test_each_address_gets_a_separate_message(installation, relay):
    team = {"type": "email", "to": ["a@example.org", "A@example.org", "b"]}
    installation.configure(smtp=relay.smtp, notifier={"team": team}, rule=[{"on": "failed", "notify": "team"}])
    run_watch_once(installation, build_capture(7))
    assert relay.list_recipients() == ["a@example.org", "b@example.org"]
    assert len({mail.id for mail in relay.messages}) == 2
    assert not any("unsubscribe" in mail.text for mail in relay.messages)


@pytest.mark.parametrize(
    ("mail_user", "expected"),
    [
        ("bob", ["bob@example.org"]),
        ("@example.org", ["ann@example.org"]),
        ("ann@example.org,bob@example.org", ["ann@example.org", "bob@example.org"]),
        (f"mailto:ann@example.org,slack:U01,mattermost:{'a' * 26},bob", ["ann@example.org", "bob@example.org"]),
        ("cy,ann@cs.example.edu,ann@example.com", ["ann@cs.example.edu", "c.young@example.net"]),
        ("ann@example.com,|id@example.org,-oQ/tmp@example.org", ["ann@example.org"]),
    ],
)
def test_mail_user_is_resolved_and_restricted_to_allowed_domains(installation, relay, mail_user, expected):
    (installation.directory / "addresses").write_bytes(b"\xef\xbb\xbf# visitors\r\ncy: c.young@example.net\r\n")
    limits = {"addresses": "addresses", "allow_domains": ["example.edu"]}
    run_watch_once(
        configure_owner_mail(installation, relay.smtp | limits), build_capture(7, user="ann", mail=(mail_user, "FAIL"))
    )
    assert relay.list_recipients() == expected


def test_log_is_quoted_only_to_the_owners_address(installation, relay):
    configure_owner_mail(installation, relay.smtp, logs={"min_uid": 0})
    log = "bash: line 1: private-tool: command not found\n"
    run_watch_once(
        installation, build_capture_with_log(installation, 7, log, mail=(f"{CURRENT_USER},colleague", "FAIL"))
    )
    quoted = {mail.channel: "private-tool" in mail.text for mail in relay.messages}
    assert quoted == {f"{CURRENT_USER}@example.org": True, "colleague@example.org": False}


def test_rejected_recipient_does_not_block_others(installation, relay):
    relay.on_recipient = {
        "ann@outside.example.net": "550 5.7.1 relaying denied",
        "your_email@example.com": "550 5.1.1 no such user",
    }.get
    mail_users = ["ann@outside.example.net", "your_email@example.com,bob@example.org", "cy@example.org"]
    jobs = [build_capture(job, user=f"user{job}", mail=(address, "FAIL")) for job, address in enumerate(mail_users, 1)]
    run_watch_once(configure_owner_mail(installation, relay.smtp), *jobs, status=1)
    recipients = sorted(mail.channel for mail in relay.messages if mail.raw["Subject"].startswith("Job "))
    assert recipients == ["bob@example.org", "cy@example.org"]
    status = installation.run("status", status=None).stdout
    assert "your_email@example.com" in status and "550 5.1.1" in status and "550 5.7.1" in status


@pytest.mark.parametrize(
    ("reply", "is_queued"),
    [
        ("554 5.7.1 <ann@example.org>: Access denied", True),
        ("550 relay not permitted", True),
        ("550 5.1.1 user unknown in relay recipient table", False),
        ("550 no such user", False),
    ],
)
def test_policy_rejection_stays_queued_and_unknown_user_fails(installation, relay, reply, is_queued):
    relay.on_recipient = lambda _: reply
    run_watch_once(configure_owner_mail(installation, relay.smtp), build_capture(7, user="ann"), status=1)
    relay.on_recipient = lambda _: None
    run_watch_once(installation, status=0 if is_queued else None)
    assert (
        relay.list_recipients() == ["ann@example.org"] * is_queued
        and bool(installation.get_status()["given_up"]) != is_queued
    )


@pytest.mark.parametrize("reply", ["452 4.2.2 too many messages, over quota", "450 mailbox busy"])
def test_full_mailbox_does_not_slow_other_mail(installation, relay, reply):
    relay.on_recipient = {"full@example.org": reply}.get
    run_watch_once(
        configure_owner_mail(installation, relay.smtp), build_capture(100, user="full"), *build_failures(20), status=1
    )
    wait_for_all_users(relay, 20, timeout_s=120)
    # A rate-limit reply would cause several transactions in one attempt.
    assert f"waiting after {len(relay.attempt_times) - 20} attempt" in installation.run("history", 100).stdout


def test_transient_error_causes_exactly_one_retry(installation, relay):
    relay.scripted_responses.append("451 4.7.1 greylisted, come back later")
    configure_owner_mail(installation, relay.smtp).start_watcher()
    installation.append(*build_failures(20))
    wait_for_all_users(relay, 20, timeout_s=120)
    assert len(relay.attempt_times) == 21


def test_send_rate_adapts_to_a_limit_of_ten_per_second(installation, relay):
    recent, refused = deque(maxlen=10), []

    def limit_rate(_address):
        if len(recent) == 10 and time.monotonic() - recent[0] < 1:
            refused.append(time.monotonic())
            return "451 4.7.1 rate limit, try again later"
        recent.append(time.monotonic())

    relay.on_recipient = limit_rate
    configure_owner_mail(installation, relay.smtp).start_watcher()
    installation.append(*build_failures(200))
    wait_for_all_users(relay, 200, timeout_s=120)
    assert len(refused) <= 20 and relay.max_open_count <= 4


@pytest.mark.parametrize("max_logins", [1, 5])
def test_connections_are_reused_when_logins_are_limited(installation, start_mock, max_logins):
    context, ca_file = create_site_certificate(installation.directory)
    relay = start_mock(Relay, starttls=context, login=True)
    relay.on_login = lambda: "454 4.7.0 Too many login attempts" if len(relay.logins) > max_logins else None
    relay.scripted_responses.extend([relay.transient_error] * 8)
    configure_owner_mail(installation, relay.smtp, ca_file=ca_file).start_watcher()
    installation.append(*build_failures(50))
    wait_for_all_users(relay, 50, timeout_s=120)
    assert len(relay.logins) <= 4


def test_closed_idle_connection_is_replaced_without_an_error(installation, relay):
    watcher = configure_owner_mail(installation, relay.smtp).start_watcher()
    installation.append(*build_failures(30))
    wait_for_all_users(relay, 30, timeout_s=120)
    wait_until(lambda: not installation.get_status()["waiting"])
    relay.close_connections()
    installation.append(*build_failures(30, first_job_id=31))
    wait_for_all_users(relay, 60, timeout_s=120)
    assert "cannot send" not in watcher.log


@pytest.mark.parametrize("tls_mode", ["tls", "starttls"])
def test_tls_and_login_work_with_the_site_ca(installation, start_mock, tls_mode):
    context, ca_file = create_site_certificate(installation.directory)
    relay = start_mock(Relay, login=True, **{tls_mode: context})
    result = run_watch_once(configure_owner_mail(installation, relay.smtp), *build_failures(1), status=1)
    assert "certificate" in result.stderr and relay.logins == []
    (installation.directory / "password").write_text(f"{relay.PASSWORD}\n")
    configure_owner_mail(
        installation, relay.smtp | {"password": {"file": str(installation.directory / "password")}}, ca_file=ca_file
    ).start_watcher()
    wait_for_all_users(relay, 1, timeout_s=120)


def test_required_tls_is_never_downgraded(installation, start_mock):
    relay = start_mock(Relay, login=True)
    result = run_watch_once(
        configure_owner_mail(installation, relay.smtp | {"url": relay.smtp["url"] + "?tls=required"}),
        build_capture(7),
        status=1,
    )
    assert "STARTTLS" in result.stderr and (relay.logins, relay.messages) == ([], [])


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"password": "wr0ng-passw0rd"}, "cannot log in"),
        ({"user": None, "password": None}, "requires TLS or a login"),
    ],
)
def test_mail_stays_queued_until_credentials_are_fixed(installation, start_mock, overrides, expected):
    relay = start_mock(Relay, login=True)
    smtp = {key: value for key, value in (relay.smtp | overrides).items() if value}
    result = run_watch_once(configure_owner_mail(installation, smtp), *build_failures(10), status=1)
    assert expected in result.stderr and "passw0rd" not in result.stderr and len(relay.logins) <= 1
    configure_owner_mail(installation, relay.smtp).start_watcher()
    wait_for_all_users(relay, 10, timeout_s=120)


def install_fake_sendmail(installation, status=0, stderr=""):
    """Puts a script on PATH that records its arguments and input."""
    program = installation.directory / "bin/sendmail"
    program.parent.mkdir(exist_ok=True)
    program.write_text(f'#!/bin/sh\necho "$@" >> "$0.calls"\ncat > "$0.mail"\necho "{stderr}" >&2\nexit {status}\n')
    program.chmod(0o755)
    installation.env["PATH"] = f"{program.parent}:{installation.env['PATH']}"
    return program.with_suffix(".calls"), program.with_suffix(".mail")


@pytest.mark.parametrize(("smtp", "to"), [({}, "ann"), ({"domain": "example.org"}, "ann@example.org")])
def test_sendmail_is_used_without_a_relay(installation, smtp, to):
    calls, mail = install_fake_sendmail(installation)
    run_watch_once(configure_owner_mail(installation, smtp | {"from": "hpc@example.org"}), build_capture(7, user="ann"))
    assert calls.read_text() == f"-i -f hpc@example.org -- {to}\n"
    assert b"\r" not in mail.read_bytes() and "Job 7" in parse_mail(mail.read_bytes(), to).text


@pytest.mark.parametrize(
    ("status", "stderr", "is_queued"),
    [(75, "queue is full", True), (67, "user unknown", False), (65, "550 5.1.0 Sender address rejected", True)],
    ids=["EX_TEMPFAIL", "EX_NOUSER", "EX_DATAERR"],
)
def test_sendmail_error_is_classified_and_quoted(installation, status, stderr, is_queued):
    install_fake_sendmail(installation, status, stderr)
    run_watch_once(configure_owner_mail(installation, None), build_capture(7, user="ann"), status=1)
    assert bool(installation.get_status()["waiting"]) == is_queued
    assert stderr in installation.run("status", status=None).stdout


def test_missing_sendmail_path_is_reported(installation):
    configure_owner_mail(installation, {"sendmail": "/nonexistent/sendmail"}).append(build_capture(7))
    result = installation.run("check", status=None)
    assert result.returncode != 0 and "/nonexistent/sendmail" in result.stdout + result.stderr
