"""The base of the HTTP mocks: a loopback server, scripted responses and a list of accepted messages."""

import json
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes
    at: float = field(default_factory=time.monotonic)

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def query(self):
        return {key: values[0] for key, values in parse_qs(urlsplit(self.target).query).items()}

    @property
    def json(self):
        assert self.headers["Content-Type"].startswith("application/json")
        return json.loads(self.body)


@dataclass
class Response:
    status: int = 200
    body: object = ""
    headers: dict = field(default_factory=dict)


#: In `scripted_responses`: read the request and never respond.
NO_RESPONSE = Response(0)


@dataclass
class Upgrade:
    """In place of a `Response`: `serve` is called with the socket, which is closed when it returns."""

    serve: Callable[[socket.socket], None]


@dataclass
class AcceptedMessage:
    """A message that a service accepted."""

    #: The visible text.
    text: str
    #: The part of `text` in which the service interprets mentions, links and markup.
    active_text: str
    raw: object
    id: str | None = None
    channel: str | None = None
    thread: str | None = None
    #: False for a reply that appears only in its thread.
    in_channel: bool = True
    #: The id of the only user who sees an ephemeral message.
    viewer: str | None = None
    #: True if this replaces the earlier message with the same `id`.
    is_update: bool = False
    #: Block Kit button elements, each with its `block_id`.
    buttons: list = field(default_factory=list)


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Ignores disconnects and TLS handshake errors, which tests cause on purpose."""

    def close(self):
        self.shutdown()
        self.server_close()


class HttpService:
    """Responds from `scripted_responses`, then with `handle_request`. Records invalid requests in `violations`."""

    secrets = ("s3cr3tS3CR3Ts3cr3t",)
    #: The response to an invalid message.
    payload_error = Response(400)
    #: The response when the destination is permanently invalid.
    permanent_error = Response(404)
    transient_error = Response(503, "<html>upstream is down: reply-body-marker</html>")

    def __init__(self, tls=None, host="127.0.0.1"):
        self.scripted_responses, self.requests, self.messages, self.violations = deque(), [], [], []
        self.closing = threading.Event()
        self.lock = threading.RLock()
        service = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def setup(self):
                if tls:
                    self.request = tls.wrap_socket(self.request, server_side=True)
                super().setup()

            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                with service.lock:
                    response = service.respond(Request(self.command, self.path, self.headers, body))
                if response is NO_RESPONSE:
                    service.closing.wait()
                    return
                if isinstance(response, Upgrade):
                    self.close_connection = True
                    response.serve(self.connection)
                    return
                is_json = not isinstance(response.body, str)
                body = (json.dumps(response.body) if is_json else response.body).encode()
                headers = {"Content-Length": len(body)} | ({"Content-Type": "application/json"} if is_json else {})
                self.send_response(response.status)
                for name, value in (headers | response.headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_PUT = do_DELETE = do_POST

            def log_message(self, *_):
                pass

        self.server = Server(Handler)
        self.port = self.server.server_port
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        self.secret = self.secrets[0]

    def respond(self, request):
        self.requests.append(request)
        if self.scripted_responses:
            return self.scripted_responses.popleft()
        try:
            return self.handle_request(request)
        except Exception as error:  # Any exception means that the request is malformed.
            self.violations.append(f"{request.method} {request.path}: {error!r}")
            return self.payload_error

    @property
    def attempt_times(self):
        """The start time of each request."""
        return [request.at for request in self.requests]

    def build_rate_limit_response(self, seconds):
        return Response(429, "", {"Retry-After": seconds})

    def close(self):
        self.closing.set()
        self.server.close()


class Proxy:
    """A CONNECT proxy without name resolution: every tunnel connects to the requested port on loopback."""

    def __init__(self, ports):
        self.violations = violations = []
        self.tunnels = tunnels = []

        class Handler(BaseHTTPRequestHandler):
            def do_CONNECT(self):
                tunnels.append(self.path)
                port = int(self.path.rsplit(":", 1)[1])
                if port not in ports:
                    return violations.append(self.path)
                with socket.create_connection(("127.0.0.1", port)) as upstream:
                    self.send_response(200)
                    self.end_headers()
                    peers = {upstream: self.connection, self.connection: upstream}
                    while data := (ready := select.select(peers, [], [])[0][0]).recv(65536):
                        peers[ready].sendall(data)

            def do_POST(self):
                tunnels.append(self.path)
                self.send_error(502)

            def log_message(self, *_):
                pass

        self.server = Server(Handler)
        self.url = f"http://127.0.0.1:{self.server.server_port}"

    def close(self):
        self.server.close()
