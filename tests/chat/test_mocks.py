"""Independent clients accept the Slack and Mattermost mocks, and the mocks reject a client that breaks the protocol."""

import asyncio
import json
import os
import queue
import threading
from contextlib import suppress

import pytest
from mattermostautodriver import TypedDriver
from mattermostautodriver.exceptions import NoAccessTokenProvided
from mattermostautodriver.websocket import Websocket
from slack_sdk import WebClient, WebhookClient
from slack_sdk.errors import SlackApiError, SlackObjectFormationError
from slack_sdk.socket_mode import SocketModeClient
from slack_sdk.socket_mode.response import SocketModeResponse
from websockets.sync.client import connect

from support.installation import wait_until
from support.services_block_kit import parse_slack_message
from support.services_mattermost_events import REPLAY_EVENT_COUNT, MattermostServer
from support.services_slack_app import SlackApp

TIMEOUT_S = 30
LITERAL_TEXT = {"parse": "none", "unfurl_links": False, "unfurl_media": False}


@pytest.fixture(autouse=True)
def remove_proxy_variables(monkeypatch):
    """The clients would send loopback requests to a proxy from the environment."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


def build_actions_block(label="Go", value="1", count=1):
    button = {"type": "button", "text": {"type": "plain_text", "text": label}, "value": value}
    return {"type": "actions", "elements": [button | {"action_id": str(index)} for index in range(count)]}


def build_section_block(text):
    return {"type": "section", "text": {"type": "mrkdwn", "verbatim": True, "text": text}}


# Slack


@pytest.fixture
def slack(start_mock):
    return start_mock(SlackApp, ack_timeout_s=TIMEOUT_S)


@pytest.fixture
def web_client(slack):
    return WebClient(slack.secret, base_url=f"{slack.url}/api/")


@pytest.fixture
def socket_requests(slack, web_client):
    """The requests that `slack_sdk`'s Socket Mode client has parsed and acknowledged."""
    requests = queue.Queue()

    def acknowledge_request(client, request):
        payload = {"text": "accepted"} if request.accepts_response_payload else None
        client.send_socket_mode_response(SocketModeResponse(request.envelope_id, payload))
        requests.put(request)

    client = SocketModeClient(slack.app_token, web_client=web_client, ping_interval=TIMEOUT_S)
    client.socket_mode_request_listeners.append(acknowledge_request)
    client.connect()
    slack.wait_for_connection()
    yield requests
    # `close` waits for the monitor thread's sleep of `ping_interval`.
    client.auto_reconnect_enabled = False
    threading.Thread(target=client.close, daemon=True).start()


def test_slack_sdk_receives_commands_events_and_retries(slack, socket_requests):
    envelope = slack.send_slash_command("alice", "why <7>")
    request = socket_requests.get(timeout=TIMEOUT_S)
    assert (request.type, request.payload["text"]) == ("slash_commands", "why &lt;7&gt;")
    wait_until(lambda: envelope.acknowledged_at)
    assert WebhookClient(request.payload["response_url"]).send(text="done").status_code == 200
    assert [message.text for message in slack.list_private_messages("alice")] == ["accepted", "done"]
    assert slack.list_channel_messages() == []

    envelope = slack.send_direct_message("alice", "list")
    first = socket_requests.get(timeout=TIMEOUT_S)
    slack.resend_envelope(envelope)
    retry = socket_requests.get(timeout=TIMEOUT_S)
    assert (first.type, first.payload["event"]["text"], retry.retry_attempt) == ("events_api", "list", 1)
    assert first.payload == retry.payload and first.envelope_id != retry.envelope_id


def test_slack_sdk_receives_a_click_and_updates_the_message(slack, web_client, socket_requests):
    posted = web_client.chat_postMessage(channel="C0OPS", text="first", blocks=[build_actions_block()], **LITERAL_TEXT)
    slack.click_button("bob", slack.messages[0], "0")
    payload = socket_requests.get(timeout=TIMEOUT_S).payload
    assert (payload["actions"][0]["value"], payload["message"]["ts"]) == ("1", posted["ts"])
    WebhookClient(payload["response_url"]).send(text="second", replace_original=True)
    web_client.chat_update(channel="C0OPS", ts=posted["ts"], text="third", blocks=[], parse="none")
    web_client.api_call("chat.postEphemeral", json={"channel": "C0OPS", "user": "U0BOB", "text": "private"})
    versions = [(message.id, message.text, len(message.buttons)) for message in slack.list_channel_messages()]
    assert versions == [(posted["ts"], "first", 1), (posted["ts"], "second", 0), (posted["ts"], "third", 0)]
    assert [message.text for message in slack.list_private_messages("bob")] == ["private"]
    with pytest.raises(SlackApiError, match="message_not_found"):
        web_client.chat_update(channel="C0OPS", ts="1.2", text="text", blocks=[], parse="none")


def test_slack_sdk_reconnects_on_a_refresh(slack, socket_requests):
    slack.send_disconnect("refresh_requested")
    slack.wait_for_connection(2)
    envelope = slack.send_direct_message("alice", "list")
    wait_until(lambda: envelope.acknowledged_at)
    assert slack.tickets == set()


def test_slack_rejects_other_tokens(slack, web_client):
    for token, error in [(slack.secret, "not_allowed_token_type"), ("xapp-other", "invalid_auth")]:
        with pytest.raises(SlackApiError, match=error):
            web_client.apps_connections_open(app_token=token)


def test_slack_records_invalid_acknowledgements(slack, web_client):
    create_url = lambda: web_client.apps_connections_open(app_token=slack.app_token)["url"]  # noqa: E731

    def assert_violation(connection, envelope, expected, **fields):
        connection.send(json.dumps({"envelope_id": envelope.body["envelope_id"], **fields}))
        wait_until(lambda: slack.violations)
        assert expected in slack.violations.pop()

    with connect(create_url()) as old:
        slack.wait_for_connection()
        with connect(create_url()) as new:
            slack.wait_for_connection(2)
            envelope = slack.send_direct_message("alice", "list")
            assert_violation(old, envelope, "another connection")
            assert_violation(new, envelope, "accepts no payload", payload={"text": "text"})
            assert_violation(new, envelope, "already acknowledged")
            slack.ack_timeout_s = 0
            assert_violation(new, slack.send_direct_message("alice", "list"), "late")


@pytest.mark.parametrize(
    "blocks",
    [
        [build_section_block("text")] * 51,
        [build_section_block("")],
        [build_section_block("a & b")],
        [build_actions_block(count=26)],
        [build_actions_block(label="")],
        [build_actions_block(value="")],
    ],
)
def test_slack_rejects_invalid_blocks(blocks):
    with pytest.raises((AssertionError, SlackObjectFormationError)):
        parse_slack_message({"text": "text", "blocks": blocks})


# Mattermost


@pytest.fixture
def mattermost(start_mock):
    server = start_mock(MattermostServer)
    # The driver does not support a sub-path.
    server.base_path = ""
    return server


@pytest.fixture
def driver(mattermost):
    with TypedDriver(
        {"scheme": "http", "url": "127.0.0.1", "port": mattermost.port, "token": mattermost.secret}
    ) as driver:
        driver.login()
        yield driver


@pytest.fixture
def driver_events(mattermost, driver):
    """The events that the driver's WebSocket client has received."""
    events, loop = queue.Queue(), asyncio.new_event_loop()

    async def record_event(text):
        if "event" in (event := json.loads(text)):
            events.put(event)

    def run_client():
        with suppress(asyncio.CancelledError):
            loop.run_until_complete(task)

    task = loop.create_task(Websocket(driver.options, mattermost.secret).connect(record_event))
    thread = threading.Thread(target=run_client, daemon=True)
    thread.start()
    assert events.get(timeout=TIMEOUT_S)["event"] == "hello"
    yield events
    loop.call_soon_threadsafe(task.cancel)
    thread.join(TIMEOUT_S)
    loop.close()


@pytest.mark.filterwarnings("ignore:ssl=None is deprecated")
def test_driver_receives_posts_and_reactions(mattermost, driver, driver_events):
    question = mattermost.send_direct_message("alice", "list")
    channel = driver.channels.create_direct_channel([driver.client.userid, question["user_id"]])["id"]
    body = {"channel_id": channel, "message": "answer", "root_id": question["id"], "pending_post_id": "1"}
    answer = driver.client.post("/api/v4/posts", options=body)
    driver.client.post(
        "/api/v4/reactions", options={"user_id": mattermost.BOT, "post_id": answer["id"], "emoji_name": "x"}
    )
    mattermost.send_reaction("alice", mattermost.messages[0], "repeat")
    driver.posts.patch_post(answer["id"], message="edited")
    events = [driver_events.get(timeout=TIMEOUT_S) for _ in range(5)]
    assert [(event["seq"], event["event"]) for event in events] == list(
        enumerate(["posted", "posted", "reaction_added", "reaction_added", "post_edited"], 1)
    )
    assert json.loads(events[0]["data"]["post"]) == question and events[0]["data"]["channel_type"] == "D"
    assert json.loads(events[3]["data"]["reaction"])["user_id"] == question["user_id"]
    assert json.loads(events[4]["data"]["post"])["message"] == "edited"


def test_driver_lists_posts_since_a_time(mattermost, driver):
    old, new = (mattermost.send_direct_message("alice", "list", age_s=age_s) for age_s in (60, 0))
    path = f"/api/v4/channels/{old['channel_id']}/posts"
    assert driver.client.get(path, params={"since": old["create_at"]})["posts"] == {new["id"]: new}
    mattermost.revoke_token()
    with pytest.raises(NoAccessTokenProvided):
        driver.login()


def test_mattermost_replays_only_recent_events(mattermost):
    def receive_first_event(query):
        url = f"ws://127.0.0.1:{mattermost.port}/api/v4/websocket?{query}"
        with connect(
            url, additional_headers={"Authorization": f"Bearer {mattermost.secret}"}, max_queue=None
        ) as client:
            return json.loads(client.recv(TIMEOUT_S))

    connection_id = receive_first_event("")["data"]["connection_id"]
    for _ in range(REPLAY_EVENT_COUNT + 1):
        mattermost.send_direct_message("alice", "list")
    assert receive_first_event(f"connection_id={connection_id}&sequence_number=2")["seq"] == 2
    for query in [f"connection_id={connection_id}&sequence_number=1", f"connection_id={connection_id}"]:
        hello = receive_first_event(query)
        assert (hello["event"], hello["seq"]) == ("hello", 0) and hello["data"]["connection_id"] != connection_id
