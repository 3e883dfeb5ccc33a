"""Acknowledgements, reconnection, duplicates, and how a lost connection is reported."""

import pytest

from support.chat import SERVICE_OPTIONS, ChatUser, configure_bot, start_connected_watcher, wait_for_message
from support.host import CURRENT_USER
from support.installation import wait_until
from support.monitoring import fetch_metrics, fetch_url
from support.records import build_capture, build_record
from support.services_http import Proxy
from support.services_mattermost_events import MattermostServer
from support.services_setup import build_env_without_certificates, create_site_certificate
from support.services_slack_app import SlackApp

slack_only = pytest.mark.parametrize("service_type", [SlackApp])
mattermost_only = pytest.mark.parametrize("service_type", [MattermostServer])


def get_chat_status(installation):
    """Waits until the watcher has stored it."""
    (status,) = wait_until(lambda: installation.get_status().get("chat"), interval_s=0.1)
    return status


def test_reply_follows_a_reconnect_in_mid_command(service, slurm, owner):
    slurm.set_records(build_record(7, user=CURRENT_USER))
    with slurm.block_commands() as has_call:
        service.send_direct_message(owner.name, "why 7")
        wait_until(has_call)
        service.abort_connections()
        service.wait_for_connection(2)
    owner.wait_for_reply("Job 7")
    assert owner.wait_until_idle() == []


def test_slow_command_delays_no_other_account_and_no_notification(installation, service, slurm, owner, unlinked_user):
    slurm.set_records(build_record(7, user=CURRENT_USER))
    with slurm.block_commands() as has_call:
        service.send_direct_message(owner.name, "why 7")
        wait_until(has_call)
        unlinked_user.wait_until_idle()
        installation.append(build_capture(8))
        wait_for_message(service.list_channel_messages, "Job 8")
        assert owner.list_messages()[owner.read_count :] == []
    owner.wait_for_reply("Job 7")


def test_lost_connection_is_reported_and_delays_no_notification(installation, service, address):
    watcher = start_connected_watcher(configure_bot(installation, service, metrics={"listen": address}), service)
    wait_until(lambda: get_chat_status(installation)["is_connected"])
    assert "the watcher is connected" in installation.run("check", status=None).stdout
    assert fetch_metrics(address)['chat_connected{notifier="bot"}'] == 1

    service.is_refusing_connections = True
    service.abort_connections()
    wait_until(lambda: "503" in (get_chat_status(installation)["error"] or ""), interval_s=0.1)
    installation.append(build_capture(7))
    wait_for_message(service.list_channel_messages, "Job 7")
    status, check = installation.run("status", status=None).stdout, installation.run("check", status=1).stdout
    assert "not connected since" in status and "the watcher is not connected" in check
    assert fetch_metrics(address)['chat_connected{notifier="bot"}'] == 0 and fetch_url(address, "/healthz")[0] == 200

    service.is_refusing_connections = False
    wait_until(lambda: get_chat_status(installation)["is_connected"], timeout_s=90, interval_s=0.1)
    ChatUser(service, "alice").wait_until_idle()
    assert [secret for secret in service.secrets if secret in watcher.log + status + check] == []


def test_metrics_count_requests_by_result(installation, service, address, unlinked_user):
    start_connected_watcher(configure_bot(installation, service, metrics={"listen": address}), service)
    request = service.send_direct_message(unlinked_user.name, "list")
    (service.resend_envelope if isinstance(service, SlackApp) else service.broadcast_post)(request)
    unlinked_user.wait_until_idle()
    metrics = fetch_metrics(address)
    assert [metrics[f'chat_requests_total{{result="{name}"}}'] for name in ("ok", "refused", "duplicate")] == [1, 1, 1]


def test_rejected_token_is_reported(installation, service):
    service.revoke_token()
    configure_bot(installation, service).start_watcher()
    assert "token" in wait_until(lambda: get_chat_status(installation)["error"], interval_s=0.1)
    assert "token" in installation.run("check", status=1).stdout


def test_stalled_connection_is_replaced(service, watcher):
    service.connections[0].is_stalled = True
    service.wait_for_connection(2)
    ChatUser(service, "alice").wait_until_idle()


def test_pings_are_answered_and_unknown_messages_are_skipped(service, owner):
    (connection,) = service.connections
    with service.lock:
        for text in ["not JSON", "[]", '{"type": "new_type"}', '{"event": "posted", "data": {"post": "{"}}']:
            connection.send_text(text)
        connection.send_ping()
    wait_until(lambda: connection.pong_count)
    assert owner.wait_until_idle() == [] and service.connection_count == 1


def test_reload_keeps_stops_and_starts_the_connection(installation, service, watcher, owner):
    watcher.reload()
    watcher.wait_for_log("reloaded")
    owner.wait_until_idle()
    assert service.connection_count == 1
    configure_bot(installation, service, {"app_token": None, "commands": None})
    watcher.reload()
    wait_until(lambda: not service.connections)
    wait_until(lambda: "chat" not in installation.get_status(), interval_s=0.1)
    configure_bot(installation, service)
    watcher.reload()
    service.wait_for_connection(2)
    owner.send_command("mute 7", "Muted")


def test_proxy_and_site_ca_apply_to_the_connection(installation, start_mock, service_type):
    """The host name is reserved, so the mock is reachable only through the proxy."""
    context, ca_file = create_site_certificate(installation.directory, "chat.invalid")
    service = start_mock(service_type, tls=context, host="chat.invalid", **SERVICE_OPTIONS[service_type])
    proxy = start_mock(Proxy, ports=[service.port])
    configure_bot(installation, service, proxy=proxy.url, ca_file=ca_file)
    start_connected_watcher(installation, service, env=build_env_without_certificates(installation.directory))
    ChatUser(service, "alice").link_account(installation)
    assert set(proxy.tunnels) == {f"chat.invalid:{service.port}"}


@slack_only
def test_acknowledgement_precedes_slurms_response(service, slurm, owner):
    slurm.set_records(build_record(7, user=CURRENT_USER))
    with slurm.block_commands() as has_call:
        envelopes = [service.send_slash_command(owner.name, "why 7")]
        wait_until(has_call)
        envelopes += [service.send_slash_command(owner.name, "list"), service.send_direct_message(owner.name, "list")]
        envelopes.append(service.send_envelope({"type": "new_type", "payload": {}}, None, service.CHANNEL))
        wait_until(lambda: all(envelope.acknowledged_at for envelope in envelopes))
        assert owner.count_messages("Job 7") == 0
    owner.wait_for_reply("Job 7")


@slack_only
@pytest.mark.parametrize("reason", ["warning", "refresh_requested"])
def test_old_connection_is_read_until_its_replacement_is_open(service, owner, reason):
    service.is_refusing_connections = True
    request_count = len(service.requests)
    service.send_disconnect(reason)
    wait_until(lambda: any("connections.open" in request.path for request in service.requests[request_count:]))
    owner.send_command("mute 7", "Muted")
    service.is_refusing_connections = False
    service.wait_for_connection(2)
    owner.send_command("unmute 7", "Ended 1 mute")


@slack_only
def test_other_disconnect_closes_and_reconnects(service, owner):
    (old_connection,) = service.connections
    service.send_disconnect("link_disabled")
    service.wait_for_connection(2)
    wait_until(lambda: old_connection not in service.connections)
    owner.wait_until_idle()


@slack_only
def test_repeated_envelope_is_acknowledged_and_ignored(installation, service, watcher, owner):
    envelopes = [service.send_direct_message(owner.name, "mute 7"), service.send_slash_command(owner.name, "mute 8")]
    repeats = [service.resend_envelope(envelope) for envelope in envelopes]
    assert len(owner.wait_until_idle()) == 2
    watcher.kill()
    start_connected_watcher(installation, service)
    repeats += [service.resend_envelope(envelope) for envelope in envelopes]
    assert owner.wait_until_idle() == []
    wait_until(lambda: all(repeat.acknowledged_at for repeat in repeats))


@mattermost_only
def test_repeated_post_is_ignored(installation, service, watcher, owner):
    post = service.send_direct_message(owner.name, "mute 7")
    service.broadcast_post(post)
    assert len(owner.wait_until_idle()) == 1
    watcher.kill()
    start_connected_watcher(installation, service)
    service.broadcast_post(post)
    assert owner.wait_until_idle() == []


@mattermost_only
@pytest.mark.parametrize("can_resume", [True, False])
def test_post_sent_while_disconnected_is_handled_once(service, owner, can_resume):
    with service.lock:
        service.abort_connections()
        if not can_resume:
            service.forget_sessions()
        service.send_direct_message(owner.name, "mute 7")
    owner.wait_for_reply("Muted")
    assert owner.wait_until_idle() == [] and service.resume_count == can_resume


@mattermost_only
def test_gap_in_the_sequence_loses_no_post(service, owner):
    with service.lock:
        (session,) = service.sessions.values()
        session.is_dropping_events = True
        service.send_direct_message(owner.name, "mute 7")
        session.is_dropping_events = False
        service.send_direct_message(owner.name, "unmute 7")
    owner.wait_for_reply("Ended 1 mute")
