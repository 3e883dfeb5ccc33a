"""Queued messages keep their destination, and one notifier's errors affect no other."""

import base64

import pytest

from support.host import Clock, build_subscription_settings, write_subscription
from support.installation import run_watch_once, wait_until
from support.records import build_capture
from support.services import Mattermost
from support.services_http import Response
from support.sink import Sink, list_event_kinds, list_mail_to, list_titles


class SignedOnlySink(Sink):
    def handle_request(self, request):
        return super().handle_request(request) if request.headers.get("webhook-signature") else Response(401)


def test_digest_is_not_redirected_by_a_change_of_mail_user(installation, relay):
    rules = [{"on": ["started", "failed"], "notify": "owner", "digest": "weekly"}]
    installation.configure(smtp=relay.smtp, rule=rules)
    run_watch_once(installation, build_capture(1, "RUNNING", user="bob", mail=("alice@example.org", "END")))
    run_watch_once(installation, *(build_capture(job, user="alice") for job in (2, 3, 4)))
    run_watch_once(
        installation, build_capture(1, "RUNNING", user="bob", mail=("other@example.org", "END"), run_time=120)
    )
    installation.run("digest", "--send")
    assert [mail.channel for mail in relay.messages if "3 failed" in mail.text] == ["alice@example.org"]


def test_queued_mail_follows_a_change_of_the_mail_domain(installation, relay):
    relay.scripted_responses.append(relay.transient_error)
    rules = [{"notify": "owner"}]
    run_watch_once(
        installation.configure(smtp=relay.smtp | {"domain": "old.example.org"}, rule=rules),
        build_capture(1, user="bob"),
        status=1,
    )
    run_watch_once(installation.configure(smtp=relay.smtp, rule=rules))
    assert len(list_mail_to(relay, "bob")) == len(relay.messages) == 1


def test_rejection_of_user_notifier_does_not_pause_site_notifier(installation, start_mock, subscriber):
    sink = start_mock(SignedOnlySink)
    secret = "whsec_" + base64.b64encode(b"k" * 32).decode()
    installation.configure(
        subscriptions=build_subscription_settings(installation, sink),
        notifier={"site": sink.settings | {"secret": secret}},
        rule=[{"user": "bob", "notify": "site"}],
    )
    write_subscription(installation, subscriber, notifier={"copy": sink.settings}, rule=[{"notify": "copy"}])
    installation.start_watcher()
    installation.append(build_capture(1, user=subscriber))
    wait_until(lambda: installation.get_status()["given_up"])
    installation.append(build_capture(2, user="bob"))
    wait_until(lambda: sink.jobs == [2])
    assert {group["notifier"] for group in installation.get_status()["given_up"]} == {"copy"}


def test_single_rejection_is_retried_without_incident(installation, sink):
    sink.scripted_responses.append(Response(404))
    installation.configure(
        notifier={"hook": sink.settings}, rule=[{"on": ["failed", "incident"], "notify": "hook"}]
    ).start_watcher()
    installation.append(build_capture(1))
    wait_until(lambda: sink.requests)
    installation.append(build_capture(2))
    wait_until(lambda: sink.jobs == [1, 2])
    assert installation.get_status()["given_up"] == [] and sink.incidents == []


def test_paused_queue_drains_in_order_when_a_probe_succeeds(installation, sink):
    sink.scripted_responses.extend([Response(404)] * 100)
    installation.configure(
        notifier={"hook": sink.settings}, rule=[{"on": ["started", "failed"], "notify": "hook"}]
    ).start_watcher()
    installation.append(build_capture(1, "RUNNING"))
    wait_until(lambda: installation.get_status()["given_up"])
    # More than one page of the queue.
    installation.append(build_capture(1), *(build_capture(job) for job in range(2, 1300)))
    sink.scripted_responses.clear()
    wait_until(lambda: len(sink.messages) >= 1300, timeout_s=90)
    assert sink.jobs == [1, *range(1, 1300)]
    assert [event["event"] for event in sink.events if event["job"]["id"] == "1"] == ["started", "failed"]


@pytest.mark.parametrize("owner", ["site", "user"])
def test_corrected_url_starts_without_backoff(installation, sink, start_mock, owner, subscriber):
    corrected = start_mock(Sink)

    def configure_url(service):
        tables = {"notifier": {"hook": service.settings}, "rule": [{"on": ["started", "failed"], "notify": "hook"}]}
        if owner == "site":
            installation.configure(**tables)
        else:
            write_subscription(
                installation.configure(subscriptions=build_subscription_settings(installation, sink, corrected)),
                subscriber,
                **tables,
            )

    sink.scripted_responses.append(sink.build_rate_limit_response(3600))
    configure_url(sink)
    watcher = installation.start_watcher()
    installation.append(build_capture(1, "RUNNING", user=subscriber))
    wait_until(lambda: any(group["error"] for group in installation.get_status()["waiting"]))
    configure_url(corrected)
    if owner == "site":
        watcher.reload()
    wait_until(lambda: corrected.messages)
    installation.append(build_capture(1, user=subscriber))
    wait_until(lambda: len(corrected.messages) == 2)
    assert list_event_kinds(corrected) == ["started", "failed"] and len(sink.requests) == 1


def test_array_summary_counts_tasks_older_than_keep(installation, start_mock):
    chat = start_mock(Mattermost)
    installation.configure(keep="2d", notifier={"chat": chat.settings}, rule=[{"notify": "chat"}])
    clock = Clock(installation, "2027-01-04T12:00Z")
    for index in range(5):
        run_watch_once(
            installation,
            build_capture(500, "PENDING", array=(500, f"{index + 1}-6")),
            build_capture(600 + index, array=(500, index)),
        )
        clock.advance(86400)
    run_watch_once(installation, build_capture(605, array=(500, 5)), build_capture(500, array=(500, 6)))
    assert "has ended: 7 failed" in list_titles(chat)[-1] and "--array=0-6" in chat.messages[-1].text
    clock.advance(3 * 86400)
    run_watch_once(installation)
    assert "older than `keep`" in installation.run("history", 500, status=1).stderr


def test_warning_is_not_grouped_with_failures(installation, start_mock):
    chat = start_mock(Mattermost)
    rules = [{"notify": "chat"}, {"time_used": ">80%", "notify": "chat"}]
    installation.configure(notifier={"chat": chat.settings}, rule=rules).start_watcher()
    installation.append(*(build_capture(job) for job in range(1, 9)))
    wait_until(lambda: len(chat.messages) == 3)
    installation.append(build_capture(20, "RUNNING", run_time=3300))
    wait_until(lambda: len(chat.messages) > 3)
    assert "Warning: job 20 " in list_titles(chat)[3]


def test_owner_is_not_notified_later_than_a_shared_channel(installation, relay, start_mock):
    chat = start_mock(Mattermost)
    rules = [{"on": ["completed", "failed"], "notify": "owner"}, {"notify": "chat"}]
    installation.configure(smtp=relay.smtp, notifier={"chat": chat.settings}, rule=rules).start_watcher()
    installation.append(*(build_capture(job, "COMPLETED") for job in range(1, 9)), build_capture(9))
    wait_until(lambda: chat.messages)
    # The owner's summary would otherwise stay open for 10 s.
    wait_until(lambda: not installation.get_status()["held"], timeout_s=5)
    wait_until(lambda: any("1 failed" in title for title in list_titles(relay)))
