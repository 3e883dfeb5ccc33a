"""A real SMTP server (aiosmtpd) on loopback, with scripted error replies."""

import asyncio
import email
import email.policy
import threading
import time
from collections import deque

from aiosmtpd.smtp import SMTP, AuthResult

from .services_http import NO_RESPONSE, AcceptedMessage
from .services_markup import HtmlValidator

HTML_TAGS = "html head meta title style body table tr td div h1 h2 h3 p b code ul li a"


def parse_mail(data, recipient):
    """Validates a message. The result's `text` contains its subject and both parts."""
    assert data.isascii() and max(map(len, data.splitlines())) <= 998 and len(data) < 80_000
    mail = email.message_from_bytes(data, policy=email.policy.default)
    assert not any(part.defects for part in mail.walk()) and mail["Auto-Submitted"] == "auto-generated"
    assert mail["Date"] and len(mail.keys()) == len(set(mail.keys())) and not mail["Bcc"]
    assert 0 < len(mail["Subject"]) <= 150 and mail["Subject"].isprintable()
    texts, links = [mail["Subject"], mail.get_body("plain").get_content().replace("\r\n", "\n")], []
    if html := mail.get_body("html"):
        page = HtmlValidator(html.get_content().replace("\r\n", "\n"), HTML_TAGS)
        texts, links = [*texts, page.text], page.links
    return AcceptedMessage("\n".join(texts), " ".join(links), mail, mail["Message-ID"], recipient, mail["In-Reply-To"])


class Relay:
    """`scripted_responses` are replies to DATA. The `on_…` hooks return an error reply, or None to accept."""

    USER, PASSWORD = "herald", "s3cr3t:p@ss/word"
    secrets = (PASSWORD,)
    payload_error = "554 5.6.0 message content rejected"
    transient_error = "451 4.3.0 queue file write error"
    permanent_error = "550 5.1.1 no such user"

    def __init__(self, tls=None, starttls=None, login=False, **options):
        self.scripted_responses, self.messages, self.violations = deque(), [], []
        self.attempt_times, self.logins, self.ehlo_names = [], [], []
        self.connections = set()
        self.max_open_count = 0
        self.on_login = self.on_sender = self.on_recipient = self.on_data = lambda *_: None
        self.needs_login = login
        self.loop = asyncio.new_event_loop()
        relay = self

        class Connection(SMTP):
            def connection_made(self, transport):
                relay.connections.add(self)
                relay.max_open_count = max(relay.max_open_count, len(relay.connections))
                super().connection_made(transport)
                self.session.message_count = 0

            def connection_lost(self, error):
                relay.connections.discard(self)
                super().connection_lost(error)

        def create_connection():
            security = {"tls_context": starttls, "require_starttls": bool(starttls), "auth_require_tls": bool(starttls)}
            return Connection(
                self, hostname="relay", authenticator=self.authenticate, loop=self.loop, **security, **options
            )

        self.server = self.loop.run_until_complete(self.loop.create_server(create_connection, "127.0.0.1", 0, ssl=tls))
        self.port = self.server.sockets[0].getsockname()[1]
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        self.settings = {"type": "email", "to": "support@example.org"}
        url = f"{'smtps' if tls else 'smtp'}://127.0.0.1:{self.port}{'?tls=required' if starttls else ''}"
        self.smtp = {"url": url, "from": "HPC <hpc@example.org>", "domain": "example.org"}
        if login:
            self.smtp |= {"user": self.USER, "password": self.PASSWORD}

    def build_rate_limit_response(self, _seconds):
        return "451 4.7.1 rate limit, try again later"

    def authenticate(self, server, session, envelope, mechanism, credentials):
        self.logins.append(time.monotonic())
        error_reply = self.on_login()
        is_valid = (credentials.login.decode(), credentials.password.decode()) == (self.USER, self.PASSWORD)
        return AuthResult(success=is_valid and not error_reply, handled=False, message=error_reply)

    async def handle_MAIL(self, server, session, envelope, address, options):
        self.ehlo_names.append(session.host_name)
        if self.needs_login and not session.authenticated:
            return "530 5.7.0 Authentication required"
        if error_reply := self.on_sender():
            return error_reply
        envelope.mail_from = address
        return "250 OK"

    async def handle_RCPT(self, server, session, envelope, address, options):
        self.attempt_times.append(time.monotonic())
        if self.scripted_responses and self.scripted_responses[0] == self.permanent_error:
            return self.scripted_responses.popleft()
        if error_reply := self.on_recipient(address):
            return error_reply
        envelope.rcpt_tos.append(address)
        session.recipient = address
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        if self.scripted_responses:
            reply = self.scripted_responses.popleft()
            return await asyncio.Future() if reply is NO_RESPONSE else reply
        if error_reply := self.on_data(session):
            return error_reply
        session.message_count += 1
        try:
            (recipient,) = envelope.rcpt_tos
            self.messages.append(parse_mail(envelope.content, recipient))
        except Exception as error:  # Any exception means that the message is malformed.
            self.violations.append(repr(error))
            return self.payload_error
        return "250 OK"

    def list_recipients(self):
        return sorted(message.channel for message in list(self.messages))

    def close_connections(self):
        """Closes every connection, as a relay does after its idle timeout."""

        async def close():
            for connection in list(self.connections):
                connection.transport.abort()
            while self.connections:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.01)

        asyncio.run_coroutine_threadsafe(close(), self.loop).result()

    def close(self):
        self.loop.call_soon_threadsafe(self.server.close)
        self.close_connections()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()
