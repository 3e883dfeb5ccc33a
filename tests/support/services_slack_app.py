"""A Slack workspace with an app in Socket Mode, created from the manifest in config/.

Slack's retry schedule, the lifetime of a `response_url` and the routing among several connections are not modelled,
since no primary source confirms them. A test that needs a duplicate calls `resend_envelope`.
"""

import html
import json
import time
import uuid
from dataclasses import dataclass, field

from .installation import ROOT
from .services import SlackBot, assert_known_keys, assert_request
from .services_block_kit import parse_slack_message
from .services_http import AcceptedMessage, Response
from .services_websocket import WebSocket, WebSocketMixin

MANIFEST = json.loads((ROOT / "config/slack-app-manifest.json").read_text())
#: The bot scopes that each Web API method needs.
METHOD_SCOPES = {
    "auth.test": set(),
    "chat.postEphemeral": {"chat:write"},
    "chat.postMessage": {"chat:write"},
    "chat.update": {"chat:write"},
    "conversations.open": {"im:write"},
    "users.lookupByEmail": {"users:read", "users:read.email"},
}
MESSAGE_KEYS = ("text", "blocks", "parse", "unfurl_links", "unfurl_media")


@dataclass
class Envelope:
    body: dict
    connection: WebSocket
    user_id: str | None
    channel: str
    sent_at: float = field(default_factory=time.monotonic)
    acknowledged_at: float | None = None


@dataclass
class ResponseTarget:
    """What a `response_url` posts to. `message` holds the clicked button."""

    user_id: str
    channel: str
    message: AcceptedMessage | None = None


def format_user_id(user):
    return f"U0{user.upper()}"


class SlackApp(WebSocketMixin, SlackBot):
    """`messages` also holds each update and each ephemeral message. Users are passed by name."""

    secrets = (*SlackBot.secrets, "xapp-1-s3cr3tS3CR3T", "ticket-s3cr3t", "response-s3cr3t")
    is_interactive = MANIFEST["settings"]["interactivity"]["is_enabled"]
    CHANNEL, TEAM, APP, BOT = "C0OPS", "T0SITE", "A0HERALD", "U0HERALD"

    def __init__(self, ack_timeout_s=3, **options):
        self.ack_timeout_s = ack_timeout_s
        self.app_token = self.secrets[1]
        self.tickets, self.envelopes, self.response_targets, self.user_messages = set(), {}, {}, []
        super().__init__(**options)

    @property
    def settings(self):
        return super().settings | {"app_token": self.secrets[1]}

    # Requests from the app

    def handle_request(self, request):
        if request.path == "/link/":
            self.tickets.remove(request.query["ticket"])
            return self.accept_connection(request, self.send_hello)
        if request.path in self.response_targets:
            assert_request(request, "POST", request.path)
            self.add_response(self.response_targets[request.path], request.json)
            return Response(200, "ok")
        method = request.path.removeprefix("/api/")
        if method == "apps.connections.open":
            return self.create_connection_url(request)
        assert METHOD_SCOPES[method] <= set(MANIFEST["oauth_config"]["scopes"]["bot"]), "missing_scope"
        if method == "auth.test":
            assert_request(request, "POST", request.path, self.secret)
            return Response(200, {"ok": True, "team_id": self.TEAM, "user_id": self.BOT, "bot_id": "B0HERALD"})
        if method in ("chat.update", "chat.postEphemeral"):
            assert_request(request, "POST", request.path, self.secret)
            return (self.update_message if method == "chat.update" else self.post_ephemeral)(request.json)
        response = super().handle_request(request)
        if method == "chat.postMessage" and response.body["channel"].startswith("D") and self.connections:
            self.send_event(response.body["channel"], request.json["text"], user=self.BOT, bot_id="B0HERALD")
        return response

    def create_connection_url(self, request):
        assert request.method == "POST" and request.body in (b"", b"{}") and MANIFEST["settings"]["socket_mode_enabled"]
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token != self.app_token:
            errors = {"": "not_authed", self.secret: "not_allowed_token_type"}
            return Response(200, {"ok": False, "error": errors.get(token, "invalid_auth")})
        if self.is_refusing_connections:
            return self.transient_error
        self.tickets.add(ticket := f"{self.secrets[2]}-{uuid.uuid4()}")
        return Response(200, {"ok": True, "url": f"ws{self.url.removeprefix('http')}/link/?ticket={ticket}"})

    def send_hello(self, connection):
        hello = {"type": "hello", "num_connections": len(self.connections) + 1, "connection_info": {"app_id": self.APP}}
        connection.send_json(hello | {"debug_info": {"approximate_connection_time": 18060}})

    def handle_message(self, connection, value):
        envelope = self.envelopes[assert_known_keys(value, "envelope_id", "payload")["envelope_id"]]
        assert envelope.acknowledged_at is None, "the envelope is already acknowledged"
        assert connection is envelope.connection, "another connection delivered the envelope"
        envelope.acknowledged_at = time.monotonic()
        assert envelope.acknowledged_at - envelope.sent_at <= self.ack_timeout_s, "the acknowledgement is late"
        if "payload" in value:
            assert envelope.body["accepts_response_payload"], "the envelope accepts no payload"
            self.add_response(ResponseTarget(envelope.user_id, envelope.channel), value["payload"])

    def add_response(self, target, body):
        assert_known_keys(body, *MESSAGE_KEYS, "response_type", "replace_original", "delete_original", "thread_ts")
        if body.get("delete_original"):
            return self.add_update(target.message, AcceptedMessage("", "", body))
        # What an omitted `replace_original` does after a click is unconfirmed.
        assert not target.message or "replace_original" in body
        message = parse_slack_message(body)
        if body.get("replace_original"):
            return self.add_update(target.message, message)
        assert body.get("response_type", "ephemeral") in ("ephemeral", "in_channel")
        viewer = None if body.get("response_type") == "in_channel" else target.user_id
        self.add_message(message, target.channel, viewer)

    def add_message(self, message, channel, viewer):
        message.id, message.channel, message.viewer = f"1600000000.{len(self.messages):06}", channel, viewer
        self.messages.append(message)

    def add_update(self, original, message):
        message.id, message.channel, message.viewer = original.id, original.channel, original.viewer
        message.thread, message.is_update = original.thread, True
        self.messages.append(message)

    def update_message(self, body):
        assert assert_known_keys(body, "channel", "ts", "text", "blocks", "parse")["parse"] == "none"
        for original in self.messages:
            if (original.channel, original.id) == (body["channel"], body["ts"]):
                assert not original.viewer, "whether an ephemeral message can be updated is unconfirmed"
                self.add_update(original, parse_slack_message(body))
                return Response(200, {"ok": True, "channel": original.channel, "ts": original.id})
        return Response(200, {"ok": False, "error": "message_not_found"})

    def post_ephemeral(self, body):
        assert_known_keys(body, *MESSAGE_KEYS, "channel", "user", "thread_ts")
        if body["channel"] not in (self.CHANNEL, "D" + body["user"][1:]):
            return Response(200, {"ok": False, "error": "user_not_in_channel"})
        self.add_message(parse_slack_message(body), body["channel"], body["user"])
        return Response(200, {"ok": True, "message_ts": self.messages[-1].id})

    def list_root_ids(self, channel):
        return super().list_root_ids(channel) + [
            sent["ts"] for sent in self.user_messages if sent["channel"] == channel
        ]

    # Envelopes to the app

    def send_envelope(self, body, user_id, channel, connection=None):
        with self.lock:
            body = body | {"envelope_id": str(uuid.uuid4())}
            envelope = Envelope(body, connection or self.connections[-1], user_id, channel)
            self.envelopes[body["envelope_id"]] = envelope
            envelope.connection.send_json(body)
            return envelope

    def resend_envelope(self, envelope):
        """Sends the same payload in a new envelope."""
        retry = {"retry_attempt": envelope.body["retry_attempt"] + 1} if "retry_attempt" in envelope.body else {}
        return self.send_envelope(envelope.body | retry, envelope.user_id, envelope.channel)

    def send_disconnect(self, reason):
        with self.lock:
            self.connections[-1].send_json({"type": "disconnect", "reason": reason})

    def revoke_token(self):
        self.app_token = None

    def create_response_url(self, target):
        path = f"/actions/{self.TEAM}/{self.secrets[3]}-{uuid.uuid4()}"
        self.response_targets[path] = target
        return self.url + path

    def send_event(self, channel, text, age_s=0, team_id=TEAM, **fields):
        assert "message.im" in MANIFEST["settings"]["event_subscriptions"]["bot_events"]
        sent_at = time.time() - age_s
        event = {"type": "message", "channel": channel, "channel_type": "im", "text": html.escape(text, quote=False)}
        event |= {"ts": f"{sent_at:.6f}", "event_ts": f"{sent_at:.6f}", **fields}
        self.user_messages.append(event)
        payload = {"type": "event_callback", "team_id": team_id, "api_app_id": self.APP, "event": event}
        payload |= {"event_id": f"Ev{uuid.uuid4().hex[:10].upper()}", "event_time": int(sent_at)}
        body = {"type": "events_api", "accepts_response_payload": False, "retry_attempt": 0, "retry_reason": ""}
        return self.send_envelope(body | {"payload": payload}, event.get("user"), channel)

    # What users do and see

    def get_direct_channel(self, user):
        return "D" + format_user_id(user)[1:]

    def send_direct_message(self, user, text, **fields):
        return self.send_event(self.get_direct_channel(user), text, user=format_user_id(user), **fields)

    def send_slash_command(self, user, text, connection=None, **fields):
        """Sends the manifest's command in `CHANNEL`. `fields` override the payload's."""
        (command,) = MANIFEST["features"]["slash_commands"]
        user_id = format_user_id(user)
        payload = {
            "command": command["command"],
            "text": html.escape(text, quote=False),
            "user_id": user_id,
            "user_name": user,
            "team_id": self.TEAM,
            "channel_id": self.CHANNEL,
            "api_app_id": self.APP,
            "is_enterprise_install": "false",
            "trigger_id": str(uuid.uuid4()),
            "response_url": self.create_response_url(ResponseTarget(user_id, self.CHANNEL)),
        }
        body = {"type": "slash_commands", "accepts_response_payload": True, "payload": payload | fields}
        return self.send_envelope(body, user_id, self.CHANNEL, connection)

    def click_button(self, user, message, action_id, age_s=0, value=None, has_message=True, **fields):
        """`fields` override the payload's, in which `message` is optional."""
        user_id = format_user_id(user)
        (button,) = [button for button in message.buttons if button["action_id"] == action_id]
        container = {"type": "message", "message_ts": message.id, "channel_id": message.channel}
        payload = {
            "type": "block_actions",
            "user": {"id": user_id, "username": user, "team_id": self.TEAM},
            "team": {"id": self.TEAM},
            "api_app_id": self.APP,
            "channel": {"id": message.channel},
            "container": container | {"is_ephemeral": bool(message.viewer)},
            "trigger_id": str(uuid.uuid4()),
            "response_url": self.create_response_url(ResponseTarget(user_id, message.channel, message)),
            "actions": [button | {"value": value or button["value"], "action_ts": f"{time.time() - age_s:.6f}"}],
        }
        if has_message and not message.viewer:
            payload["message"] = {"type": "message", "ts": message.id, "bot_id": "B0HERALD"}
            payload["message"] |= {"text": message.raw["text"], "blocks": message.raw["blocks"]}
            payload["message"] |= {"thread_ts": message.thread} if message.thread else {}
        body = {"type": "interactive", "accepts_response_payload": False, "payload": payload | fields}
        return self.send_envelope(body, user_id, message.channel)

    def list_private_messages(self, user):
        return [
            message
            for message in list(self.messages)
            if message.viewer == format_user_id(user) or message.channel == self.get_direct_channel(user)
        ]

    def list_channel_messages(self):
        """Returns every version of every message that the members of `CHANNEL` could see."""
        return [message for message in list(self.messages) if message.channel == self.CHANNEL and not message.viewer]
