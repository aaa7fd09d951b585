"""uvicorn's fast HTTP parser, with the limits on a request's head that it lacks."""

import asyncio
import re
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tailrace.server import limits

_UPGRADE = re.compile(rb"\r\n(?=upgrade:)", re.IGNORECASE)


class Connection(HttpToolsProtocol):
    _in_head = True
    _held_bytes = 0  # Since the parser last passed anything on.
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # Java's client offers HTTP/2 with each POST, and the parser drops the body of a request that offers anything.
        if self._in_head and _UPGRADE.search(data):
            head, gap, body = data.partition(b"\r\n\r\n")
            data = _UPGRADE.sub(b"\r\nx-declined-", head) + gap + body
        self._held_bytes += len(data)
        super().data_received(data)
        if self._held_bytes > limits.HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"the request's headers are past the limit of {limits.HEAD_BYTES} bytes")

    def on_message_begin(self) -> None:
        self._await_head()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_head, self._held_bytes = False, 0
        self._stop_waiting()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._held_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_head = True
        super().on_message_complete()

    def _await_head(self) -> None:
        self._stop_waiting()
        self._deadline = self.loop.call_later(limits.SILENCE_SECONDS, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
