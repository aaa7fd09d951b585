"""What every request passes first: CORS, the key, the limits on its body, and a watch on its connection."""

import asyncio
import hashlib

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tailrace.server import limits
from tailrace.server.errors import HttpError
from tailrace.server.exchange import Exchange
from tailrace.server.settings import ServerSettings
from tailrace.server.wire import error_response

_OPEN_PATHS = ("/health", "/", "/redoc", "/openapi.json", "/nodes/status")


def _digest(key: bytes) -> str:
    """Keys are compared by digest, so the time taken tells nothing of them."""
    return hashlib.sha256(key).hexdigest()


class Gate:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._keys = {_digest(key.encode(errors="surrogateescape")) for key in settings.api_keys or ()}
        self._held_bytes = 0
        self._cors = CORSMiddleware(
            self._admit,
            allow_origins=settings.allow_origins or ["*"],
            allow_methods=settings.allow_methods or ["*"],
            allow_headers=settings.allow_headers or ["*"],
            allow_credentials=settings.allow_credentials,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, send)
        try:
            await self._cors(scope, receive, exchange.send)
        finally:
            exchange.close()

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, headers = Exchange.of(scope), Headers(scope=scope)
        try:
            if self._keys and exchange.path not in _OPEN_PATHS:
                exchange.owner = self._owner(headers)
            if not await self._read_body(exchange, headers, receive):
                return
        except HttpError as error:
            await error_response(exchange, error)(scope, receive, send)
            return
        answering = asyncio.ensure_future(self._app(scope, receive, send))
        # With the body read, all that can come is word that the connection has closed.
        leaving = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((answering, leaving), return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            if not exchange.answered:
                answering.cancel()
            await asyncio.wait((answering,))
        if not answering.cancelled():
            answering.result()

    def _owner(self, headers: Headers) -> str:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        for key in (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")):
            if (digest := _digest(key.encode("latin-1"))) in self._keys:
                return digest
        message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        raise HttpError(message, status=401, code="invalid_api_key")

    async def _read_body(self, exchange: Exchange, headers: Headers, receive: Receive) -> bool:
        """False if the client left."""
        parts: list[bytes] = []
        size = 0

        def release() -> None:
            self._held_bytes -= size

        exchange.cleanup.callback(release)
        declared = headers.get("content-length", "").strip()
        _check_size(int(declared) if declared.isdecimal() and len(declared) < 100 else 0)
        while True:
            try:
                message = await asyncio.wait_for(receive(), limits.SILENCE_SECONDS)
            except asyncio.TimeoutError:
                raise HttpError(f"the body stalled for {limits.SILENCE_SECONDS} s", status=408) from None
            if message["type"] == "http.disconnect":
                return False
            parts.append(part := message.get("body", b""))
            size += len(part)
            self._held_bytes += len(part)
            _check_size(size)
            if part and self._held_bytes > limits.ALL_BODIES_BYTES:
                most = limits.ALL_BODIES_BYTES >> 20
                raise HttpError(f"the server already holds {most} MiB of requests; try again shortly", status=429)
            if not message.get("more_body"):
                exchange.body = b"".join(parts)
                return True


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise HttpError(f"the body has at least {size} bytes; send at most {limits.BODY_BYTES}", status=413)
