"""A connection's writing side, which never makes a reply wait for its reader.

A reply that waited would hold its turn, and the engine would go on piling up its tokens. So what the reader has not
taken is kept here, under a deadline and a cap that all connections share.
"""

import asyncio
from typing import Any

from tailrace._http import limits
from tailrace._log import logger

LEAST_BYTES = 2**16  # What a peer must move in each `limits.SILENCE_SECONDS`, while there is more to move.
ALL_UNREAD_BYTES = 2**30
_SLICE_BYTES = 2**16


class Backlog:
    """One server's outlets that hold bytes. The first has been behind for longest."""

    def __init__(self) -> None:
        self.outlets: dict[Outlet, None] = {}
        self.size = 0


class Outlet:
    """Stands in for the transport."""

    def __init__(self, transport: asyncio.Transport, backlog: Backlog) -> None:
        self._transport, self._backlog = transport, backlog
        self._loop = asyncio.get_running_loop()
        self._held = bytearray()
        self._taken = 0  # Since the deadline was set.
        self._paused = self._closing = False
        self._deadline: asyncio.TimerHandle | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def is_closing(self) -> bool:
        return self._closing or self._transport.is_closing()

    def write(self, data: bytes) -> None:
        if self.is_closing():
            return
        if not (self._paused or self._held or len(data) > _SLICE_BYTES):
            self._transport.write(data)
            return
        backlog = self._backlog
        self._held += data
        backlog.size += len(data)
        backlog.outlets[self] = None
        self._feed()
        if self._held:
            self._watch()
        while backlog.size > ALL_UNREAD_BYTES:
            next(iter(backlog.outlets))._cut(f"unread replies have passed {ALL_UNREAD_BYTES >> 20} MiB")

    def close(self) -> None:
        """Once all has been read, or the reader has missed a deadline."""
        if not self.is_closing():
            self._closing = True
            self._watch()
            self._feed()

    def pause(self) -> None:
        self._paused = True

    def resume(self) -> None:
        self._paused = False
        self._loop.call_soon(self._feed)  # asyncio's transport must not be closed from within its own callback.

    def forget(self) -> None:
        """The connection has ended."""
        self._closing = True
        self._release(len(self._held))
        if self._deadline:
            self._deadline.cancel()

    def _feed(self) -> None:
        while self._held and not self._paused and not self._transport.is_closing():
            data = bytes(self._held[:_SLICE_BYTES])
            self._release(len(data))
            self._taken += len(data)
            self._transport.write(data)
        if self._closing and not self._held:
            self._transport.close()

    def _release(self, size: int) -> None:
        del self._held[:size]
        self._backlog.size -= size
        if not self._held:
            self._backlog.outlets.pop(self, None)
            self._taken = LEAST_BYTES  # It has caught up, which is enough.

    def _watch(self) -> None:
        if self._deadline is None:
            self._taken = 0
            self._deadline = self._loop.call_later(limits.SILENCE_SECONDS, self._judge)

    def _judge(self) -> None:
        self._deadline = None
        if not self._held and not self._closing:
            return
        if self._taken >= LEAST_BYTES:
            self._watch()
        else:
            self._cut(f"it read less than {LEAST_BYTES >> 10} KiB of its reply in {limits.SILENCE_SECONDS} s")

    def _cut(self, reason: str) -> None:
        host, port, *_ = self._transport.get_extra_info("peername") or ("-", 0)
        logger.warning("%s:%s is cut off, as %s", host, port, reason)
        self.forget()
        self._transport.abort()
