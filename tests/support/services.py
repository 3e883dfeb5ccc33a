"""Strict mocks of the chat services and of a webhook receiver, written from each service's published contract.

Each has `settings`, the `[notifier.*]` table that targets it.
"""

import base64
import re
from urllib.parse import unquote

from standardwebhooks import Webhook as Verifier

from .services_block_kit import parse_slack_message
from .services_http import AcceptedMessage, HttpService, Response
from .services_markup import HtmlValidator, count_utf16_units, strip_backtick_code, strip_markdown_code


def assert_known_keys(body, *keys):
    assert set(body) <= set(keys), f"unknown keys {set(body) - set(keys)}"
    return body


def assert_request(request, method, path, token=None):
    assert (request.method, unquote(request.path)) == (method, path)
    assert request.headers["Authorization"] == (token and f"Bearer {token}")


class Slack(HttpService):
    """An incoming webhook."""

    payload_error = Response(400, "invalid_blocks")
    permanent_error = Response(403, "invalid_token")
    is_interactive = False

    @property
    def settings(self):
        return {"type": "slack", "webhook_url": f"{self.url}/services/T0/B0/{self.secret}"}

    def build_rate_limit_response(self, seconds):
        return Response(429, {"retry_after": seconds, "ok": False, "error": "rate_limited"}, {"Retry-After": seconds})

    def handle_request(self, request):
        assert_request(request, "POST", f"/services/T0/B0/{self.secret}")
        self.messages.append(self.parse_body(request.json))
        return Response(200, "ok")

    def parse_body(self, body, *extra_keys):
        assert_known_keys(body, "text", "blocks", "parse", "unfurl_links", "unfurl_media", *extra_keys)
        assert (body["parse"], body["unfurl_links"], body["unfurl_media"]) == ("none", False, False)
        message = parse_slack_message(body)
        assert self.is_interactive or not message.buttons, "no app receives the clicks"
        return message


class SlackBot(Slack):
    """The Web API, which returns errors with HTTP 200."""

    secrets = ("xoxb-1-s3cr3tS3CR3T",)
    payload_error = Response(200, {"ok": False, "error": "invalid_blocks"})
    permanent_error = Response(200, {"ok": False, "error": "channel_not_found"})
    user_ids = (("alice@example.org", "U0ALICE"),)

    @property
    def settings(self):
        return {"type": "slack", "token": self.secret, "channel": "C0OPS", "api_url": f"{self.url}/api"}

    def handle_request(self, request):
        if request.path == "/api/users.lookupByEmail":
            assert_request(request, "GET", request.path, self.secret)
            user_id = dict(self.user_ids).get(request.query["email"])
            return Response(
                200, {"ok": True, "user": {"id": user_id}} if user_id else {"ok": False, "error": "users_not_found"}
            )
        (content_type,) = request.headers.get_all("Content-Type")
        assert re.fullmatch("application/json; ?charset=utf-8", content_type)
        if request.path == "/api/conversations.open":
            assert_request(request, "POST", request.path, self.secret)
            return Response(200, {"ok": True, "channel": {"id": "D" + request.json["users"][1:]}})
        assert_request(request, "POST", "/api/chat.postMessage", self.secret)
        body = request.json
        posted = self.parse_body(body, "channel", "thread_ts", "reply_broadcast")
        posted.id = f"1700000000.{len(self.messages) + 1:05}0"
        posted.channel = body["channel"]
        posted.thread = body.get("thread_ts")
        posted.in_channel = not posted.thread or body.get("reply_broadcast", False)
        assert posted.thread in [None, *self.list_root_ids(posted.channel)]
        self.messages.append(posted)
        return Response(200, {"ok": True, "channel": posted.channel, "ts": posted.id})

    def list_root_ids(self, channel):
        return [first.id for first in self.messages if first.channel == channel and not first.thread]


class Mattermost(HttpService):
    """An incoming webhook of a site under a sub-path."""

    payload_error = Response(400, {"id": "web.incoming_webhook.general.app_error", "status_code": 400})
    permanent_error = Response(501, {"id": "web.incoming_webhook.disabled.app_error", "status_code": 501})
    users = ("alice",)
    #: The users who share a team with the webhook's owner or the bot.
    team_members = ("alice",)
    is_deleted = False
    #: Older servers return an error id for each cause.
    has_specific_error_ids = False

    def build_error(self, status, cause):
        error_id = f"web.incoming_webhook.{cause if self.has_specific_error_ids else 'general'}.app_error"
        return Response(status, {"id": error_id, "message": f"Failed for webhook {self.secret}", "status_code": status})

    @property
    def settings(self):
        return {"type": "mattermost", "webhook_url": f"{self.url}/chat/hooks/{self.secret}"}

    def build_rate_limit_response(self, seconds):
        return Response(429, "limit exceeded", {"Retry-After": seconds, "X-RateLimit-Reset": seconds})

    def handle_request(self, request):
        assert_request(request, "POST", f"/chat/hooks/{self.secret}")
        body = assert_known_keys(request.json, "text", "channel")
        channel = body.get("channel")
        if self.is_deleted:
            return self.build_error(400, "invalid")
        if channel and channel.startswith("@"):
            if channel[1:] not in self.users:
                return self.build_error(400, "user")
            if channel[1:] not in self.team_members:
                return self.build_error(403, "permissions")
        elif channel and not re.fullmatch("[a-z0-9_-]+", channel):
            return self.build_error(404, "channel")
        # A webhook converts these to mentions and links, even inside code.
        assert not re.search(r"<[!@]|<[^\n<|>]+\|[^|\n>]+>", body["text"])
        self.messages.append(self.parse_post(body["text"], body, channel))
        return Response(200, "ok")

    def parse_post(self, text, body, channel):
        assert 0 < len(text) <= 4000
        return AcceptedMessage(text, strip_markdown_code(text), body, channel=channel)


class MattermostBot(Mattermost):
    permanent_error = Response(
        401,
        {"id": "api.context.session_expired.app_error", "message": "Expired", "request_id": "1", "status_code": 401},
    )
    CHANNEL, BOT, ALICE = "c" * 26, "b" * 26, "a" * 26
    hides_addresses = False
    base_path = "/chat"
    #: Maps each user's id to the id of their direct channel with the bot.
    direct_channels = ((ALICE, "d" * 26),)

    @property
    def settings(self):
        return {"type": "mattermost", "url": self.url + self.base_path, "token": self.secret, "channel": self.CHANNEL}

    def get_api_path(self, request):
        assert request.path.startswith(f"{self.base_path}/api/v4/")
        return unquote(request.path).removeprefix(f"{self.base_path}/api/v4/")

    def handle_request(self, request):
        assert request.headers["Authorization"] == f"Bearer {self.secret}"
        path = self.get_api_path(request)
        if request.method == "GET":
            if path.startswith("users/email/") and self.hides_addresses:
                return Response(403, {"status_code": 403})
            found = {
                "users/me": {"id": self.BOT},
                "users/me/teams": [{"name": "staff"}, {"name": "lab"}],
                "users/email/alice@example.org": {"id": self.ALICE, "delete_at": 0},
                "users/username/alice": {"id": self.ALICE, "delete_at": 0},
                "teams/name/lab/channels/name/gpu-alerts": {"id": self.CHANNEL, "delete_at": 0},
            }.get(path)
            return Response(200, found) if found else Response(404, {"status_code": 404})
        if path == "channels/direct":
            bot_id, user_id = request.json
            assert bot_id == self.BOT
            if "alice" not in self.team_members:
                return Response(403, {"status_code": 403})
            return Response(201, {"id": dict(self.direct_channels)[user_id]})
        assert (request.method, path) == ("POST", "posts")
        body = assert_known_keys(request.json, "channel_id", "message", "root_id", "pending_post_id")
        for existing in self.messages:
            if existing.raw.get("pending_post_id") == body["pending_post_id"]:
                return Response(201, {"id": existing.id})
        assert body["channel_id"] in (self.CHANNEL, *dict(self.direct_channels).values())
        posted = self.parse_post(body["message"], body, body["channel_id"])
        posted.id = f"{len(self.requests):026}"
        posted.thread = body["root_id"] or None
        posted.in_channel = not body["root_id"]
        if posted.thread not in [None, *self.list_root_ids(posted.channel)]:
            return self.payload_error
        self.messages.append(posted)
        return Response(201, {"id": posted.id})

    def list_root_ids(self, channel):
        return [first.id for first in self.messages if first.channel == channel and not first.thread]


class Teams(HttpService):
    permanent_error = Response(401, {"error": {"code": "AuthorizationFailed"}})

    @property
    def settings(self):
        return {"type": "teams", "webhook_url": f"{self.url}/invoke?api-version=1&sp=%2Frun&sig={self.secret}"}

    def handle_request(self, request):
        assert (request.method, request.target) == ("POST", f"/invoke?api-version=1&sp=%2Frun&sig={self.secret}")
        assert len(request.body) < 20_000 and request.json["type"] == "message"
        (attachment,) = request.json["attachments"]
        card = attachment["content"]
        assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
        assert (card["type"], card["version"]) == ("AdaptiveCard", "1.4") and "entities" not in card["msteams"]
        self.messages.append(AcceptedMessage("\n".join(map(self.extract_text, card["body"])), "", request.json))
        return Response(202)

    def extract_text(self, element):
        """Accepts only elements that render text literally."""
        if element["type"] == "Container":
            return "\n".join(map(self.extract_text, element["items"]))
        if element["type"] == "ActionSet":
            return " ".join(action["url"] for action in element["actions"])
        assert element["type"] == "RichTextBlock" and {run["type"] for run in element["inlines"]} == {"TextRun"}
        return "".join(run["text"] for run in element["inlines"])


class Discord(HttpService):
    payload_error = Response(400, {"code": 50035, "message": "Invalid Form Body"})
    permanent_error = Response(404, {"code": 10015, "message": "Unknown Webhook"})

    @property
    def settings(self):
        return {"type": "discord", "webhook_url": f"{self.url}/api/webhooks/1/{self.secret}?thread_id=7"}

    def build_rate_limit_response(self, seconds):
        return Response(429, {"message": "You are being rate limited.", "retry_after": seconds + 0.1, "global": False})

    def handle_request(self, request):
        assert_request(request, "POST", f"/api/webhooks/1/{self.secret}")
        assert re.fullmatch(r"DiscordBot \(https://\S+, [\d.]+\)", request.headers["User-Agent"])
        body = assert_known_keys(request.json, "content", "embeds", "allowed_mentions")
        assert request.query == {"thread_id": "7", "wait": "true"} and body["allowed_mentions"] == {"parse": []}
        texts = [
            body["content"],
            *(assert_known_keys(embed, "description", "color")["description"] for embed in body.get("embeds", [])),
        ]
        assert count_utf16_units(texts[0]) <= 2000 and all(0 < count_utf16_units(text) <= 4096 for text in texts)
        self.messages.append(AcceptedMessage("\n".join(texts), "\n".join(map(strip_backtick_code, texts)), body))
        return Response(200, {"id": str(len(self.messages))})


class Telegram(HttpService):
    secrets = ("123456:s3cr3tS3CR3Ts3cr3t", "s3cr3tS3CR3Ts3cr3t")
    payload_error = Response(400, {"ok": False, "error_code": 400, "description": "Bad Request: can't parse entities"})
    permanent_error = Response(400, {"ok": False, "error_code": 400, "description": "Bad Request: chat not found"})

    @property
    def settings(self):
        return {"type": "telegram", "token": self.secret, "chat_id": -1001234567890, "api_url": self.url}

    def build_rate_limit_response(self, seconds):
        return Response(429, {"ok": False, "error_code": 429, "parameters": {"retry_after": seconds}})

    def handle_request(self, request):
        assert (request.method, request.target) == ("POST", f"/bot{self.secret}/sendMessage")
        body = assert_known_keys(
            request.json, "chat_id", "text", "parse_mode", "link_preview_options", "reply_parameters"
        )
        assert (body["chat_id"], body["parse_mode"]) == (-1001234567890, "HTML")
        assert body["link_preview_options"] == {"is_disabled": True} and not re.search(
            "&(?!amp;|lt;|gt;|quot;)", body["text"]
        )
        page = HtmlValidator(body["text"], "b code pre a")
        assert 0 < count_utf16_units(page.text) <= 4096
        message_id = len(self.messages) + 1
        thread = body.get("reply_parameters", {}).get("message_id")
        self.messages.append(
            AcceptedMessage(page.text, " ".join([page.outside_code, *page.links]), body, message_id, thread=thread)
        )
        return Response(200, {"ok": True, "result": {"message_id": message_id}})


class Matrix(HttpService):
    payload_error = Response(413, {"errcode": "M_TOO_LARGE"})
    permanent_error = Response(403, {"errcode": "M_FORBIDDEN"})

    @property
    def settings(self):
        return {"type": "matrix", "url": self.url, "token": self.secret, "room": "!room:example.org"}

    def build_rate_limit_response(self, seconds):
        return Response(429, {"errcode": "M_LIMIT_EXCEEDED", "retry_after_ms": seconds * 1000})

    def handle_request(self, request):
        transaction = request.path.rsplit("/", 1)[1]
        assert_request(
            request, "PUT", f"/_matrix/client/v3/rooms/!room:example.org/send/m.room.message/{transaction}", self.secret
        )
        body = assert_known_keys(
            request.json, "msgtype", "body", "format", "formatted_body", "m.mentions", "m.relates_to"
        )
        assert (body["msgtype"], body["m.mentions"]) == ("m.text", {}) and len(request.body) < 65_000
        posted = AcceptedMessage(body["body"], "", body, f"${transaction}")
        if "format" in body:
            page = HtmlValidator(body["formatted_body"], "p b code pre a ul li")
            posted.text = page.text
            posted.active_text = " ".join([page.outside_code, *page.links])
        if relation := body.get("m.relates_to"):
            posted.thread = relation["m.in_reply_to"]["event_id"]
            posted.in_channel = "rel_type" not in relation
        if posted.id not in [existing.id for existing in self.messages]:
            self.messages.append(posted)
        return Response(200, {"event_id": posted.id})


class Ntfy(HttpService):
    secrets = ("s3cr3t-topic", "tk_s3cr3tS3CR3T")
    permanent_error = Response(403, {"code": 40301, "http": 403, "error": "forbidden"})

    @property
    def settings(self):
        return {"type": "ntfy", "url": self.url, "topic": self.secrets[0], "token": self.secrets[1]}

    def handle_request(self, request):
        assert_request(request, "POST", "/", self.secrets[1])
        body = assert_known_keys(request.json, "topic", "title", "message", "tags", "priority")
        assert body["topic"] == self.secrets[0] and 0 < len(body["message"].encode()) < 4096
        self.messages.append(AcceptedMessage(f"{body.get('title', '')}\n{body['message']}", "", body))
        return Response(200, {"id": "x"})


class Webhook(HttpService):
    """A receiver that verifies each request's signature."""

    secrets = ("s3cr3tS3CR3Ts3cr3t", base64.b64encode(b"a signing key of thirty-two byte").decode())
    permanent_error = Response(410)

    @property
    def settings(self):
        return {"type": "webhook", "url": f"{self.url}/{self.secret}", "secret": f"whsec_{self.secrets[1]}"}

    def handle_request(self, request):
        assert_request(request, "POST", f"/{self.secret}")
        Verifier(self.settings["secret"]).verify(request.body, dict(request.headers))
        body = assert_known_keys(request.json, "id", "title", "text", "events", "omitted")
        assert body["id"] == request.headers["webhook-id"] and body["events"] and body["text"].startswith(body["title"])
        self.messages.append(AcceptedMessage(body["text"], "", body, body["id"]))
        return Response(204)
