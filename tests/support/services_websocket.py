"""Serves WebSocket connections on the port of an `HttpService`. The `websockets` package implements the protocol."""

import json
import select
import socket
import ssl
from contextlib import suppress

from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.server import ServerProtocol

from .installation import wait_until
from .services_http import Upgrade


class WebSocket:
    """One connection. Its methods need the service's lock."""

    def __init__(self, request):
        self.protocol = ServerProtocol()
        self.socket = None
        #: If true, nothing is read or written, as after a firewall has dropped the connection's state.
        self.is_stalled = False
        self.pong_count = 0
        headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        self.protocol.receive_data(f"{request.method} {request.target} HTTP/1.1\r\n{headers}\r\n".encode())
        response = self.protocol.accept(*self.protocol.events_received())
        assert response.status_code == 101, self.protocol.handshake_exc
        self.protocol.send_response(response)

    def flush(self):
        if self.socket and not self.is_stalled:
            with suppress(OSError):
                self.socket.sendall(b"".join(self.protocol.data_to_send()))

    def send_text(self, text):
        if self.protocol.state is State.OPEN:
            self.protocol.send_text(text.encode())
            self.flush()

    def send_json(self, value):
        self.send_text(json.dumps(value))

    def send_ping(self):
        self.protocol.send_ping(b"ping")
        self.flush()

    def abort(self):
        """Closes the TCP connection without a close frame."""
        with suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def read_frames(self):
        """Returns the frames that have arrived, or None at the end of the stream."""
        self.socket.setblocking(False)
        try:
            data = self.socket.recv(1 << 20)
        except (BlockingIOError, ssl.SSLWantReadError):
            return []
        except OSError:
            return None
        finally:
            self.socket.setblocking(True)
        if not data:
            return None
        if self.is_stalled:
            return []
        self.protocol.receive_data(data)
        self.flush()
        return [event for event in self.protocol.events_received() if isinstance(event, Frame)]


class WebSocketMixin:
    """For an `HttpService` that defines `handle_message(connection, value)`."""

    #: If true, new connections are refused. Other requests still succeed.
    is_refusing_connections = False

    def __init__(self, **options):
        #: The open connections, oldest first.
        self.connections = []
        self.connection_count = 0
        super().__init__(**options)

    def accept_connection(self, request, on_open):
        connection = WebSocket(request)

        def serve(stream):
            with self.lock:
                if self.is_refusing_connections:
                    return
                connection.socket = stream
                connection.flush()
                on_open(connection)
                self.connections.append(connection)
                self.connection_count += 1
            try:
                while not self.closing.is_set() and self.read_messages(connection):
                    select.select([stream], [], [], 0.2)
            finally:
                with self.lock:
                    if connection in self.connections:
                        self.connections.remove(connection)

        return Upgrade(serve)

    def read_messages(self, connection):
        """Returns whether the connection is still open."""
        with self.lock:
            frames = connection.read_frames()
            for frame in frames or []:
                try:
                    if frame.opcode is Opcode.PONG:
                        connection.pong_count += 1
                    elif frame.opcode not in (Opcode.PING, Opcode.CLOSE):
                        assert frame.opcode is Opcode.TEXT and frame.fin
                        self.handle_message(connection, json.loads(frame.data))
                except Exception as error:  # Any exception means that the message is malformed.
                    self.violations.append(f"WebSocket message {frame}: {error!r}")
            if connection.protocol.parser_exc:
                self.violations.append(f"WebSocket frame: {connection.protocol.parser_exc!r}")
            return frames is not None and connection.protocol.state is State.OPEN

    def wait_for_connection(self, count=1):
        """Waits until a connection is open and `count` have been opened in total. Returns the newest."""
        get_newest = lambda: self.connection_count >= count and self.connections[-1:]  # noqa: E731
        return wait_until(get_newest, f"WebSocket connection {count}", 90)[0]

    def abort_connections(self):
        with self.lock:
            while self.connections:
                self.connections.pop().abort()
