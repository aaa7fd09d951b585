"""Requests to another server, over bare connections: with aiohttp, a proxy takes a quarter more CPU time."""

import asyncio
import contextlib
import functools
import ssl
import time
import urllib.parse
from collections.abc import AsyncIterator, Iterable
from typing import NamedTuple, cast

import httptools

from tailrace._core import InvalidArgumentError
from tailrace._http import limits

HeaderList = list[tuple[bytes, bytes]]

_CONNECT_SECONDS = 5
# Shorter than any server keeps an idle connection, so that none is closed as we write to it.
_IDLE_SECONDS = 2
_MOST_UNREAD_BYTES = 2**20
_MOST_HEAD_BYTES = _SLICE_BYTES = 2**16
_MOST_REPLY_BYTES = 2**30


class Reply(NamedTuple):
    status: int
    body: bytes


class Address(NamedTuple):
    host: str
    port: int
    tls: bool
    authority: str  # For the Host header.
    root: str  # What goes before a route's path.


def address_of(url: str) -> Address:
    try:
        parts = urllib.parse.urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("it needs http:// or https://, and a host")
        if not (url.isascii() and url.isprintable()) or any(mark in url for mark in " @?#"):
            raise ValueError("it may have only a host, a port and a path, in ASCII")
        parts.hostname.encode("idna")
        tls = parts.scheme == "https"
        return Address(parts.hostname, parts.port or (443 if tls else 80), tls, parts.netloc, parts.path.rstrip("/"))
    except ValueError as error:
        raise InvalidArgumentError(f"{url[:200]!r} is not a server's address: {error}") from None


class Answer(asyncio.Protocol):
    """A connection, and the answer that is arriving on it. The `on_` methods are httptools' callbacks."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._news = asyncio.Event()
        self._lost, self._is_whole = False, True
        self._unsent = memoryview(b"")
        self._stall: asyncio.TimerHandle | None = None
        self.idle_since = 0.0
        self._expect()

    def _expect(self) -> None:
        self.status = 0
        self.headers: HeaderList = []
        self._unread = bytearray()
        self._head_bytes = 0
        self._complete = self._kept_alive = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self.transport.abort()
        self._head_bytes += 0 if self.status else len(data)
        if self._head_bytes > _MOST_HEAD_BYTES:
            self.transport.abort()
        elif len(self._unread) > _MOST_UNREAD_BYTES:
            self.transport.pause_reading()
        self._news.set()

    def connection_lost(self, error: Exception | None) -> None:
        self._lost = True
        self._news.set()

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()

    def on_body(self, data: bytes) -> None:
        self._unread += data

    def on_message_complete(self) -> None:
        self._complete, self._kept_alive = True, self._parser.should_keep_alive()

    def is_reusable(self) -> bool:
        return self._kept_alive and self._is_whole and not self._lost and not self._unread

    async def begin(self, request: bytes) -> None:
        self._expect()
        self._unsent = memoryview(request)
        self._write_more()
        try:
            while not self.status:
                await self._wait()
        finally:
            if self._unsent:  # The answer came early, and the next request would be taken for the rest of this one.
                self._unsent, self._is_whole = memoryview(b""), False

    def pause_writing(self) -> None:
        self._stall = asyncio.get_running_loop().call_later(limits.SILENCE_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        if self._stall:
            self._stall.cancel()
        self._stall = None
        asyncio.get_running_loop().call_soon(self._write_more)

    def _write_more(self) -> None:
        """In slices, so that the deadline is on the server's progress and not on the request's size."""
        while self._unsent and not self._stall and not self.transport.is_closing():
            part, self._unsent = self._unsent[:_SLICE_BYTES], self._unsent[_SLICE_BYTES:]
            self.transport.write(part)

    async def read(self) -> bytes:
        """All of the body that has come since the last call, or nothing at its end."""
        while not self._unread and not self._complete:
            await self._wait()
        data, self._unread = bytes(self._unread), bytearray()
        if len(data) > _MOST_UNREAD_BYTES and not self._lost:
            self.transport.resume_reading()
        return data

    async def read_whole(self) -> bytes:
        body = bytearray()
        while data := await self.read():
            body += data
            if len(body) > _MOST_REPLY_BYTES:
                raise ConnectionError(f"the reply is longer than {_MOST_REPLY_BYTES} bytes")
        return bytes(body)

    async def _wait(self) -> None:
        if self._lost:
            raise ConnectionError("the connection closed")
        self._news.clear()
        await self._news.wait()


@functools.cache
def _certificates() -> ssl.SSLContext:
    return ssl.create_default_context()


class Upstream:
    """Every failure to talk to it is an OSError."""

    def __init__(self, url: str, key: str | None = None) -> None:
        """`key` takes the place of the callers' own."""
        self.address = address_of(url)
        self._key = bearer([key] if key else None)
        self._idle: list[Answer] = []
        self._busy: set[Answer] = set()

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, target: bytes, headers: Iterable[tuple[bytes, bytes]], body: bytes = b""
    ) -> AsyncIterator[Answer]:
        """Leaving before the answer's end closes the connection, which cancels the request."""
        root, authority = self.address.root.encode(), self.address.authority.encode()
        if self._key:
            headers = [*(header for header in headers if header[0] != b"authorization"), *self._key]
        head = [b"%s %s%s HTTP/1.1" % (method.encode(), root, target), b"host: " + authority]
        head += [b"content-length: %d" % len(body), *(b"%s: %s" % header for header in headers)]
        answer = await self._connection()
        self._busy.add(answer)
        try:
            await answer.begin(b"\r\n".join([*head, b"", body]))
            yield answer
        finally:
            self._busy.discard(answer)
            if answer.is_reusable():
                answer.idle_since = time.monotonic()
                self._idle.append(answer)
            else:
                answer.transport.abort()

    async def fetch(self, method: str, target: bytes, headers: HeaderList, seconds: float, body: bytes = b"") -> Reply:
        async def whole() -> Reply:
            async with self.request(method, target, headers, body) as answer:
                return Reply(answer.status, await answer.read_whole())

        try:
            return await asyncio.wait_for(whole(), seconds)
        except asyncio.TimeoutError:
            raise ConnectionError(f"no answer came in {seconds:g} s") from None

    def cut(self) -> None:
        """Fails every request under way."""
        for answer in (*self._idle, *self._busy):
            answer.transport.abort()
        self._idle.clear()

    async def _connection(self) -> Answer:
        while self._idle:
            answer = self._idle.pop()
            if answer.is_reusable() and time.monotonic() - answer.idle_since < _IDLE_SECONDS:
                return answer
            answer.transport.abort()
        tls = _certificates() if self.address.tls else None
        connecting = asyncio.get_running_loop().create_connection(Answer, self.address.host, self.address.port, ssl=tls)
        try:
            return (await asyncio.wait_for(connecting, _CONNECT_SECONDS))[1]
        except asyncio.TimeoutError:
            raise ConnectionError(f"no connection was made in {_CONNECT_SECONDS} s") from None


def bearer(keys: list[str] | None) -> HeaderList:
    return [(b"authorization", f"Bearer {keys[0]}".encode(errors="surrogateescape"))] if keys else []
