"""SMTP replies of hosted relays, which Postfix does not produce. Each must affect only its own scope."""

import base64
import time

import pytest

from support.installation import run_watch_once, wait_until
from support.records import build_capture
from support.services_mail import Relay
from support.services_setup import build_failures, configure_owner_mail, wait_for_all_users


@pytest.mark.parametrize(
    "reply",
    [
        "451-Action aborted\r\n451 Mails per session limit exceeded",
        "554 5.7.0 Too many messages in this connection",
        "421 4.7.0 Closing the channel",
        "452 4.3.2 Not now",
    ],
)
def test_session_limit_causes_a_reconnect(installation, relay, reply):
    relay.on_data = lambda session: reply if session.message_count >= 5 else None
    configure_owner_mail(installation, relay.smtp).start_watcher()
    installation.append(*build_failures(40))
    wait_for_all_users(relay, 40)
    assert all(message.raw.is_multipart() for message in relay.messages)


@pytest.mark.parametrize(
    "reply",
    [
        "550 5.4.5 Daily user sending quota exceeded.",
        "554 5.2.0 STOREDRV.Submission.Exception:SendAsDeniedException; Cannot submit message.",
        "554 Transaction failed",
    ],
)
def test_rejection_of_every_body_keeps_mail_queued(installation, relay, reply):
    relay.on_data = lambda _: reply
    run_watch_once(configure_owner_mail(installation, relay.smtp), *build_failures(3), status=1)
    assert not installation.get_status()["given_up"]
    assert reply in installation.run("status", status=None).stdout and reply in installation.run("history", 1).stdout

    relay.on_data = lambda _: None
    installation.start_watcher()
    wait_for_all_users(relay, 3)


def test_unexplained_rejection_of_one_body_is_final_once_other_mail_is_accepted(installation, relay):
    relay.on_data = lambda session: "554 Transaction failed" if session.recipient == "ann@example.org" else None
    configure_owner_mail(installation, relay.smtp).start_watcher()
    installation.append(build_capture(100, user="ann"))
    wait_until(lambda: "Transaction failed" in installation.run("history", 100, status=None).stdout)
    assert not installation.get_status()["given_up"]
    installation.append(*build_failures(1))
    assert "Transaction failed" in wait_until(lambda: installation.get_status()["given_up"])[0]["error"]


def test_mailbox_error_after_the_body_is_not_resent_as_plain_text(installation, relay):
    relay.scripted_responses.append("552 5.2.2 Mailbox full")
    run_watch_once(configure_owner_mail(installation, relay.smtp), build_capture(7, user="ann"), status=1)
    assert "ann@example.org" not in relay.list_recipients()
    assert "Mailbox full" in installation.get_status()["given_up"][0]["error"]


def test_rate_limit_for_one_recipient_does_not_slow_other_mail(installation, relay):
    relay.on_recipient = {"ann@example.org": "451 4.7.500 Server busy. Please try again later"}.get
    configure_owner_mail(installation, relay.smtp).start_watcher()
    installation.append(build_capture(100, user="ann"))
    wait_until(lambda: len(relay.attempt_times) >= 5)
    installation.append(*build_failures(20))
    wait_until(lambda: relay.messages)
    started_at = time.monotonic()
    wait_for_all_users(relay, 20)
    assert time.monotonic() - started_at < 10


def test_password_in_a_reply_is_redacted(installation, start_mock):
    relay = start_mock(Relay, login=True)
    encoded = base64.b64encode(f"\0{relay.USER}\0{relay.PASSWORD}".encode()).decode()
    relay.on_login = lambda: f"535 5.7.8 rejected {relay.PASSWORD} {encoded}"
    result = run_watch_once(configure_owner_mail(installation, relay.smtp), build_capture(7), status=1)
    assert "535 5.7.8 rejected [secret] [secret]" in result.stderr
