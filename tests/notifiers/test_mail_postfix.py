"""SMTP error attribution against a real Postfix. `tests/install-services` unpacks it."""

import time

import pytest

from support.installation import run_watch_once, wait_until
from support.records import build_capture
from support.services_postfix import Postfix
from support.services_setup import build_failures, configure_owner_mail, list_addresses

pytestmark = pytest.mark.services


def wait_for_queued_mail(postfix, user_count):
    wait_until(lambda: len(postfix.list_queue_files()) >= user_count, postfix.read_log, timeout_s=60)
    assert postfix.list_recipients() == list_addresses(user_count)


def test_default_ehlo_name_passes_the_fqdn_check(installation, start_mock):
    postfix = start_mock(Postfix, smtpd_helo_restrictions="reject_invalid_helo_hostname reject_non_fqdn_helo_hostname")
    run_watch_once(configure_owner_mail(installation, postfix.smtp), *build_failures(2))
    assert postfix.list_recipients() == list_addresses(2)


@pytest.mark.parametrize(
    ("parameters", "expected_reply"),
    [
        ({"smtpd_helo_restrictions": "reject_non_fqdn_helo_hostname"}, "504 5.5.2 <login1>: Helo command rejected"),
        (
            {"smtpd_reject_unlisted_sender": "yes", "local_recipient_maps": "inline:{user1=x,user2=x,user3=x}"},
            "550 5.1.0 <hpc@example.org>: Sender address rejected",
        ),
        ({"smtpd_client_restrictions": "reject"}, "Client host rejected: Access denied"),
        ({"smtpd_relay_restrictions": "reject"}, "Recipient address rejected: Access denied"),
        ({"mydestination": ""}, "Relay access denied"),
        (
            {"smtpd_end_of_data_restrictions": "check_sender_access static:{550 5.7.1 over quota}"},
            "Sender address rejected: over quota",
        ),
    ],
    ids=["helo", "sender", "client", "all-recipients", "no-relaying", "sender-after-data"],
)
def test_rejection_of_all_mail_keeps_it_queued_and_is_quoted(installation, start_mock, parameters, expected_reply):
    postfix = start_mock(Postfix, **parameters)
    configure_owner_mail(installation, postfix.smtp | {"hello_name": "login1"})
    run_watch_once(installation, *build_failures(3), status=1)
    assert not installation.get_status()["given_up"]
    assert expected_reply in installation.run("status", status=None).stdout
    assert expected_reply in installation.run("history", 1).stdout

    postfix.reconfigure()
    installation.start_watcher()
    wait_for_queued_mail(postfix, 3)


def test_relay_denial_for_all_mail_after_a_delivery_pauses_no_recipient(installation, start_mock):
    postfix = start_mock(Postfix)
    configure_owner_mail(installation, postfix.smtp).start_watcher()
    installation.append(*build_failures(1))
    wait_for_queued_mail(postfix, 1)
    postfix.reconfigure(mydestination="")
    installation.append(*build_failures(2, first_job_id=2))
    wait_until(lambda: postfix.read_log().count("<user3@example.org>: Relay access denied") >= 2, postfix.read_log)
    assert not installation.get_status()["given_up"]
    postfix.reconfigure()
    wait_for_queued_mail(postfix, 3)


@pytest.mark.parametrize(
    ("address", "expected_reply"),
    [("ann@outside.example.net", "Relay access denied"), ("typo@example.org", "User unknown")],
)
def test_rejected_recipient_is_not_retried_while_other_mail_is_accepted(
    installation, start_mock, address, expected_reply
):
    postfix = start_mock(Postfix, local_recipient_maps="inline:{user1=x}")
    configure_owner_mail(installation, postfix.smtp).start_watcher()
    installation.append(build_capture(100, user="ann", mail=(address, "FAIL")), *build_failures(1))
    wait_until(
        lambda: any(expected_reply in entry["error"] for entry in installation.get_status()["given_up"]),
        postfix.read_log,
    )
    time.sleep(3)
    assert postfix.read_log().count(f"to=<{address}>") <= 2
    assert postfix.list_recipients() == list_addresses(1)


def test_error_limit_of_a_session_does_not_affect_valid_recipients(installation, start_mock):
    known_users = ",".join(f"user{job_id}=x" for job_id in range(1, 11))
    postfix = start_mock(Postfix, local_recipient_maps=f"inline:{{{known_users}}}", smtpd_hard_error_limit=1)
    run_watch_once(configure_owner_mail(installation, postfix.smtp), *reversed(build_failures(20)), status=1)
    assert postfix.list_recipients() == list_addresses(10)


def test_connection_limit_does_not_fail_any_attempt(installation, start_mock):
    postfix = start_mock(Postfix, smtpd_client_connection_count_limit=2)
    run_watch_once(configure_owner_mail(installation, postfix.smtp), *build_failures(30))
    assert postfix.list_recipients() == list_addresses(30)


def test_oversized_message_is_resent_as_plain_text(installation, start_mock):
    postfix = start_mock(Postfix, message_size_limit=2000)
    run_watch_once(configure_owner_mail(installation, postfix.smtp), *build_failures(1))
    (message,) = postfix.read_messages()
    assert message.raw.get_content_type() == "text/plain"


def test_slow_recipients_do_not_delay_other_mail(installation, start_mock):
    slow_addresses = [f"slow{index}@example.org" for index in range(4)]
    delays = ",".join(f"{{{address}=sleep 30}}" for address in slow_addresses)
    postfix = start_mock(Postfix, smtpd_recipient_restrictions=f"check_recipient_access inline:{{{delays}}}")
    configure_owner_mail(installation, postfix.smtp).start_watcher()
    installation.append(build_capture(100, user="ann", mail=(",".join(slow_addresses), "FAIL")))
    # The readiness check made the first connection.
    wait_until(lambda: postfix.read_log().count(": connect from") >= 5, postfix.read_log)
    installation.append(*build_failures(5))
    wait_until(lambda: len(postfix.list_queue_files()) >= 5, postfix.read_log, timeout_s=15)
    assert postfix.list_recipients() == list_addresses(5)


def test_slow_acknowledgement_causes_no_duplicate(installation, start_mock):
    postfix = start_mock(Postfix, smtpd_end_of_data_restrictions="sleep 42")
    run_watch_once(configure_owner_mail(installation, postfix.smtp), *build_failures(1))
    assert postfix.list_recipients() == list_addresses(1)
