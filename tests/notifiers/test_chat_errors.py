"""Chat responses whose status code alone is misleading."""

import pytest

from support.installation import run_watch_once, wait_until
from support.records import build_capture
from support.services import Discord, Matrix, Mattermost, MattermostBot, Ntfy, Slack, SlackBot, Teams, Telegram, Webhook
from support.services_http import Response
from support.services_setup import configure_notifier

CHAT_TYPES = [Slack, SlackBot, Mattermost, MattermostBot, Teams, Discord, Telegram, Matrix, Ntfy]
DIRECT = {"channel": None, "direct": True}


def wait_for_status_text(installation, expected):
    wait_until(lambda: expected in installation.run("status", status=None).stdout, f"{expected!r} in the status")


@pytest.mark.parametrize("service_type", CHAT_TYPES)
def test_error_body_with_status_200_is_retried(installation, start_mock, service_type):
    service = start_mock(service_type)
    service.scripted_responses.append(Response(200, "Request blocked by the gateway"))
    configure_notifier(installation, service).start_watcher()
    installation.append(build_capture(7))
    wait_until(lambda: service.messages)
    assert len(service.attempt_times) == 2


@pytest.mark.parametrize(("upstream_status", "is_full_format"), [(429, True), (413, False)])
def test_teams_status_in_the_body_is_applied(installation, start_mock, upstream_status, is_full_format):
    teams = start_mock(Teams)
    teams.scripted_responses.append(
        Response(200, f"Microsoft Teams endpoint returned HTTP error {upstream_status} with ContextId 1")
    )
    configure_notifier(installation, teams).start_watcher()
    installation.append(build_capture(7))
    (message,) = wait_until(lambda: teams.messages)
    assert ("Partition" in message.text) == is_full_format


@pytest.mark.parametrize(
    ("service_type", "settings"),
    [(Mattermost, {}), (Mattermost, DIRECT), (MattermostBot, DIRECT), (Slack, {}), (Webhook, {})],
)
def test_plain_http_to_a_tls_port_reports_the_scheme(installation, start_mock, service_type, settings):
    service = start_mock(service_type)
    service.scripted_responses.extend(
        [Response(400, "<title>400 The plain HTTP request was sent to HTTPS port</title>")] * 100
    )
    configure_notifier(installation, service, settings).start_watcher()
    installation.append(build_capture(7))
    wait_for_status_text(installation, "scheme must be https://")


def test_html_error_page_reports_the_proxy(installation, start_mock):
    chat = start_mock(Mattermost)
    chat.scripted_responses.extend([Response(400, "<html>Bad Request</html>")] * 100)
    configure_notifier(installation, chat).start_watcher()
    installation.append(build_capture(7))
    wait_for_status_text(installation, "check the URL and the proxy")


@pytest.mark.parametrize(
    ("service_type", "has_specific_error_ids"), [(Mattermost, False), (Mattermost, True), (MattermostBot, False)]
)
def test_mattermost_user_without_a_shared_team_gets_mail(
    installation, start_mock, relay, service_type, has_specific_error_ids
):
    chat = start_mock(service_type)
    chat.has_specific_error_ids = has_specific_error_ids
    chat.team_members = ()
    run_watch_once(configure_notifier(installation, chat, DIRECT, smtp=relay.smtp), build_capture(7, user="alice"))
    assert chat.messages == [] and relay.list_recipients() == ["alice@example.org"]


@pytest.mark.parametrize("has_specific_error_ids", [False, True])
def test_deleted_mattermost_webhook_is_reported(installation, start_mock, relay, has_specific_error_ids):
    chat = start_mock(Mattermost)
    chat.has_specific_error_ids = has_specific_error_ids
    chat.is_deleted = True
    configure_notifier(installation, chat, DIRECT, smtp=relay.smtp).start_watcher()
    installation.append(build_capture(7, user="alice"))
    wait_for_status_text(installation, "the webhook does not exist")
    assert not any(mail.raw["Subject"].startswith("Job 7") for mail in relay.messages)


def test_wrong_mattermost_url_is_not_mistaken_for_an_unknown_user(installation, start_mock, relay):
    bot = start_mock(MattermostBot)
    bot.scripted_responses.extend([Response(404, {"status_code": 404})] * 100)
    configure_notifier(installation, bot, DIRECT, smtp=relay.smtp).start_watcher()
    installation.append(build_capture(7, user="alice"))
    wait_for_status_text(installation, "the URL is wrong")
