"""A webhook receiver and an SMTP server, each in its own process, that record each job's first arrival time."""

import asyncio
import multiprocessing
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from aiosmtpd.smtp import SMTP

from harness import FIRST_ID, find_free_port, is_listening, wait_until


@dataclass
class Arrivals:
    port: int
    #: By job number.
    times: Any
    count: Any

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}/hook"

    def record_arrival(self, match: re.Match[bytes] | None) -> None:
        if match and not self.times[number := int(match[1]) - FIRST_ID]:
            self.times[number] = time.monotonic()
            self.count.value += 1

    def has_received(self, count: int) -> bool:
        return bool(self.count.value >= count)

    def wait_for_count(self, count: int) -> float:
        """Waits for `count` jobs, and returns the last arrival time."""
        wait_until(lambda: self.has_received(count), f"{count} jobs")
        return float(max(self.times))


def create_webhook_protocol(arrivals: Arrivals) -> asyncio.BaseProtocol:
    """Counts at most one job per request, so batching does not raise the measured rate."""
    length, job = re.compile(rb"content-length: *(\d+)", re.I), re.compile(rb'"(?:job_)?id": ?"(\d{7,8})"')

    class WebhookProtocol(asyncio.Protocol):
        def connection_made(self, transport: Any) -> None:
            self.transport, self.buffer = transport, b""

        def data_received(self, data: bytes) -> None:
            self.buffer += data
            while (head := self.buffer.find(b"\r\n\r\n")) >= 0 and (size := length.search(self.buffer, 0, head)):
                end = head + 4 + int(size[1])
                if len(self.buffer) < end:
                    return
                arrivals.record_arrival(job.search(self.buffer, head, end))
                self.buffer = self.buffer[end:]
                self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok")

    return WebhookProtocol()


def build_smtp_protocol_factory(on_first_mail: Callable[[bytes], object]) -> Callable[[Arrivals], asyncio.BaseProtocol]:
    """Returns an aiosmtpd protocol factory that passes the first mail to `on_first_mail`."""

    def connect(arrivals: Arrivals) -> asyncio.BaseProtocol:
        class Handler:
            async def handle_DATA(self, _server: Any, _session: Any, envelope: Any) -> str:
                if not arrivals.count.value:
                    on_first_mail(envelope.content)
                arrivals.record_arrival(re.search(rb"Job (\d{7,8})", envelope.content))
                return "250 OK"

        return SMTP(Handler(), hostname="relay")

    return connect


@contextmanager
def run_receiver(protocol: Callable[[Arrivals], asyncio.BaseProtocol], jobs: int) -> Iterator[Arrivals]:
    arrivals = Arrivals(find_free_port(), multiprocessing.RawArray("d", jobs), multiprocessing.RawValue("q"))

    async def serve() -> None:
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: protocol(arrivals), "127.0.0.1", arrivals.port, backlog=4096)
        await server.serve_forever()

    process = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(serve()), daemon=True)
    process.start()
    try:
        wait_until(lambda: is_listening(arrivals.port), "the receiver")
        yield arrivals
    finally:
        process.kill()
