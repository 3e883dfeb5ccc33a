"""A Mattermost server with its WebSocket, whose bot is a member of one channel."""

import json
import re
import time
import uuid
from collections import deque
from dataclasses import dataclass, field

from .installation import wait_until
from .services import MattermostBot, assert_known_keys
from .services_http import Response
from .services_websocket import WebSocket, WebSocketMixin

REPLAY_EVENT_COUNT = 128
USER_IDS = {"alice": MattermostBot.ALICE, "bob": "e" * 26, "carol": "f" * 26}


def create_id():
    return uuid.uuid4().hex[:26]


@dataclass
class Session:
    """The events of one `connection_id`, which outlives its connection."""

    connection: WebSocket
    next_seq: int = 0
    #: If true, events get a `seq` and can be replayed, but are not sent.
    is_dropping_events: bool = False
    recent_events: deque = field(default_factory=lambda: deque(maxlen=REPLAY_EVENT_COUNT))

    def send_event(self, event):
        self.recent_events.append(event | {"seq": self.next_seq})
        self.next_seq += 1
        if not self.is_dropping_events:
            self.connection.send_json(self.recent_events[-1])


class MattermostServer(WebSocketMixin, MattermostBot):
    """`messages` holds the bot's posts and their updates, and `posts` everyone's. Users are passed by name."""

    direct_channels = tuple(zip(USER_IDS.values(), ("d" * 26, "g" * 26, "h" * 26), strict=True))

    def __init__(self, **options):
        self.sessions, self.posts = {}, {}
        #: By post id and emoji name: whether the bot's reaction is still there.
        self.bot_reactions = {}
        self.resume_count = self.latest_time_ms = 0
        self.is_token_revoked = False
        super().__init__(**options)

    @property
    def settings(self):
        return super().settings | {"commands": True}

    # Requests from the bot

    def handle_request(self, request):
        path = self.get_api_path(request)
        if path == "websocket":
            assert "Origin" not in request.headers
            if self.is_refusing_connections:
                return self.transient_error
            return self.accept_connection(request, lambda connection: self.open_session(connection, request))
        if not self.is_valid_token(request.headers["Authorization"]):
            return self.permanent_error
        routes = {
            r"GET channels/(\w+)/posts": self.list_posts,
            r"PUT posts/(\w+)/patch": self.patch_post,
            r"POST reactions": self.create_reaction,
            r"DELETE users/(?:me|b{26})/posts/(\w+)/reactions/([\w+-]+)": self.delete_reaction,
        }
        for pattern, handle_route in routes.items():
            if match := re.fullmatch(pattern, f"{request.method} {path}"):
                return handle_route(request, *match.groups())
        response = super().handle_request(request)
        if path == "posts" and response.status == 201 and response.body["id"] not in self.posts:
            message = self.messages[-1]
            self.add_post(self.BOT, message.channel, message.text, id=message.id, root_id=message.thread or "")
        return response

    def is_valid_token(self, authorization):
        return authorization == f"Bearer {self.secret}" and not self.is_token_revoked

    def open_session(self, connection, request):
        """The upgrade succeeds without a valid token, but no `hello` follows."""
        if not self.is_valid_token(request.headers["Authorization"]):
            return
        session = self.sessions.get(request.query.get("connection_id"))
        if session and "sequence_number" in request.query:
            first_seq = int(request.query["sequence_number"])
            if session.next_seq - len(session.recent_events) <= first_seq <= session.next_seq:
                session.connection = connection
                self.resume_count += 1
                for event in session.recent_events:
                    if event["seq"] >= first_seq:
                        connection.send_json(event)
                return
        self.create_session(connection)

    def create_session(self, connection):
        connection_id = create_id()
        self.sessions[connection_id] = Session(connection)
        hello = {"event": "hello", "data": {"connection_id": connection_id}, "broadcast": {"user_id": self.BOT}}
        self.sessions[connection_id].send_event(hello)

    def handle_message(self, connection, value):
        assert assert_known_keys(value, "seq", "action", "data")["seq"] > 0
        assert value["action"] in ("authentication_challenge", "ping")
        if value["action"] == "authentication_challenge":
            if not self.is_valid_token(f"Bearer {value['data']['token']}"):
                return connection.abort()
            self.create_session(connection)
        connection.send_json({"status": "OK", "seq_reply": value["seq"]})

    def list_posts(self, request, channel):
        since_ms = int(assert_known_keys(request.query, "since")["since"])
        posts = [post for post in self.posts.values() if post["channel_id"] == channel and post["update_at"] > since_ms]
        posts.sort(key=lambda post: post["create_at"], reverse=True)
        return Response(200, {"order": [post["id"] for post in posts], "posts": {post["id"]: post for post in posts}})

    def patch_post(self, request, post_id):
        post, body = self.posts[post_id], assert_known_keys(request.json, "message")
        assert post["user_id"] == self.BOT
        message = self.parse_post(body["message"], body, post["channel_id"])
        message.id, message.thread, message.is_update = post_id, post["root_id"] or None, True
        self.messages.append(message)
        post |= {"message": body["message"], "update_at": self.create_timestamp()}
        self.broadcast_event("post_edited", {"post": json.dumps(post)}, post["channel_id"])
        return Response(200, post)

    def create_reaction(self, request):
        body = assert_known_keys(request.json, "user_id", "post_id", "emoji_name")
        assert body["user_id"] == self.BOT
        self.bot_reactions[body["post_id"], body["emoji_name"]] = True
        return Response(200, self.add_reaction(**body))

    def delete_reaction(self, request, post_id, emoji_name):
        self.bot_reactions[post_id, emoji_name] = False
        return Response(200, {"status": "OK"})

    def list_root_ids(self, channel):
        return [post["id"] for post in self.posts.values() if post["channel_id"] == channel and not post["root_id"]]

    # Events to the bot

    def create_timestamp(self, age_s=0):
        """Returns Unix milliseconds. No two are equal, since no person acts twice in a millisecond."""
        self.latest_time_ms = max(self.latest_time_ms + 1, int(time.time() * 1000))
        return self.latest_time_ms - age_s * 1000

    def describe_channel(self, channel):
        description = {"id": channel, "type": "O", "name": "gpu-alerts"}
        for user_id, direct_channel in self.direct_channels:
            if direct_channel == channel:
                description |= {"type": "D", "name": "__".join(sorted([user_id, self.BOT]))}
        return description

    def broadcast_event(self, name, data, channel):
        with self.lock:
            for session in self.sessions.values():
                session.send_event({"event": name, "data": data, "broadcast": {"channel_id": channel}})

    def broadcast_post(self, post, sender_name="@someone"):
        channel = self.describe_channel(post["channel_id"])
        data = {"post": json.dumps(post), "channel_type": channel["type"], "channel_name": channel["name"]}
        self.broadcast_event("posted", data | {"sender_name": sender_name, "team_id": ""}, channel["id"])

    def add_post(self, user_id, channel, text, age_s=0, sender_name="@someone", **fields):
        with self.lock:
            post = {"id": create_id(), "user_id": user_id, "channel_id": channel, "root_id": "", "message": text}
            time_ms = self.create_timestamp(age_s)
            post |= {"create_at": time_ms, "update_at": time_ms, "delete_at": 0, "edit_at": 0}
            post |= {"type": "", "props": {}, **fields}
            self.posts[post["id"]] = post
            self.broadcast_post(post, sender_name)
            return post

    def add_reaction(self, user_id, post_id, emoji_name, age_s=0):
        with self.lock:
            reaction = {"user_id": user_id, "post_id": post_id, "emoji_name": emoji_name}
            reaction["create_at"] = self.create_timestamp(age_s)
            self.broadcast_event(
                "reaction_added", {"reaction": json.dumps(reaction)}, self.posts[post_id]["channel_id"]
            )
            return reaction

    def revoke_token(self):
        self.is_token_revoked = True

    def forget_sessions(self):
        """As after a restart of the server: the next connection cannot resume."""
        with self.lock:
            self.sessions.clear()

    # What users do and see

    def get_direct_channel(self, user):
        return dict(self.direct_channels)[USER_IDS[user]]

    def send_direct_message(self, user, text, **fields):
        return self.add_post(USER_IDS[user], self.get_direct_channel(user), text, **fields)

    def wait_for_bot_reaction(self, message):
        """Unlike a person, a test could respond to a post before the bot has received the post's id."""
        wait_until(lambda: message.id in dict(list(self.bot_reactions)), "the bot's reaction", 90)

    def send_thread_reply(self, user, message, text):
        self.wait_for_bot_reaction(message)
        return self.add_post(USER_IDS[user], message.channel, text, root_id=message.thread or message.id)

    def send_reaction(self, user, message, emoji_name, age_s=0):
        self.wait_for_bot_reaction(message)
        return self.add_reaction(USER_IDS[user], message.id, emoji_name, age_s)

    def list_private_messages(self, user):
        return [message for message in list(self.messages) if message.channel == self.get_direct_channel(user)]

    def list_channel_messages(self):
        """Returns every version of every post of the bot in `CHANNEL`."""
        return [message for message in list(self.messages) if message.channel == self.CHANNEL]
