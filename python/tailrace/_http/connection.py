"""uvicorn's fast HTTP parser, with the limits that it lacks on a request's head and on unread replies."""

import asyncio
import re
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from tailrace._http import limits
from tailrace._http.outlet import Backlog, Outlet

_UPGRADE = re.compile(rb"\r\n(?=upgrade:)", re.IGNORECASE)
_MOST_PIPELINED = 64


class Connection(HttpToolsProtocol):
    _in_head = True
    _held_bytes = 0  # Since the parser last passed anything on.
    _deadline: asyncio.TimerHandle | None = None

    def __init__(self, backlog: Backlog, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._backlog = backlog
        self._cycles: list[Any] = []

    def connection_made(self, transport: Any) -> None:
        self._outlet = Outlet(transport, self._backlog)
        super().connection_made(cast("asyncio.Transport", self._outlet))
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        self._outlet.forget()
        # uvicorn tells only the last of pipelined requests, which is not the one that is running.
        for cycle in self._cycles:
            cycle.disconnected = not cycle.response_complete
            cycle.message_event.set()
        self._cycles = []
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        self._outlet.pause()

    def resume_writing(self) -> None:
        self._outlet.resume()

    def data_received(self, data: bytes) -> None:
        if self._outlet.is_closing():
            return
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
        if len(self.pipeline) >= _MOST_PIPELINED:
            self.transport.abort()
            raise ConnectionError("too many pipelined requests")  # Stops the parser.
        super().on_headers_complete()
        self._cycles = [cycle for cycle in (*self._cycles, self.cycle) if not cycle.response_complete]

    def on_body(self, body: bytes) -> None:
        self._held_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_head = True
        if self.cycle and self.cycle.response_complete:
            self._await_head()
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self._in_head and not self.pipeline:  # It was refused, and nothing watches the rest of its body.
            self._await_head()
        super().on_response_complete()

    def _await_head(self) -> None:
        self._stop_waiting()
        self._deadline = self.loop.call_later(limits.SILENCE_SECONDS, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
