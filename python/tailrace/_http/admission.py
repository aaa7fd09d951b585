"""What every request passes first: its origin, its key, the limits on its body, and a watch on its connection."""

import asyncio
import functools
import hashlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from tailrace._http import limits
from tailrace._http.access import PUBLIC_PATHS, Access
from tailrace._http.bodies import body_parts, is_upload
from tailrace._http.errors import HttpError
from tailrace._http.exchange import ID_HEADER, POLLED_PATHS, Exchange
from tailrace._http.wire import error_response
from tailrace.server.settings import ServerSettings

if TYPE_CHECKING:
    from tailrace._http.tracing import RequestSpan

_OPEN_PATHS = (*PUBLIC_PATHS, "/nodes/status")


def _digest(key: bytes) -> str:
    """Keys are compared by digest, so the time taken tells nothing of them."""
    return hashlib.sha256(key).hexdigest()


def offered_keys(headers: Headers) -> list[str]:
    """The digests of what the request has in either header."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = (bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [_digest(key.encode("latin-1")) for key in keys if key]


def owner_of(key: str) -> str:
    return _digest(key.encode(errors="surrogateescape"))


def has_first_key(scope: Scope, settings: ServerSettings) -> bool:
    """The first key is the operator's. With no keys, `Access` has decided."""
    return not settings.api_keys or Exchange.of(scope).owner == owner_of(settings.api_keys[0])


def _span_maker(endpoint: str) -> "Callable[[str, Headers], RequestSpan]":
    from tailrace._http.tracing import RequestSpan, tracer_for

    return functools.partial(RequestSpan, tracer_for(endpoint))


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._access = Access(settings)
        self._keys = set(map(owner_of, settings.api_keys or ()))
        self._root = (settings.root_path or "").rstrip("/")
        self._start_span = _span_maker(settings.otlp_traces_endpoint) if settings.otlp_traces_endpoint else None
        self._held_bytes = 0
        self._entrance: ASGIApp = self._admit
        if self._access.origins:
            self._entrance = CORSMiddleware(
                self._admit,
                allow_origins=self._access.origins,
                allow_methods=settings.allow_methods or ["*"],
                allow_headers=settings.allow_headers or ["*"],
                allow_credentials=settings.allow_credentials,
                expose_headers=[ID_HEADER, "retry-after"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if root := self._root:
            # A reverse proxy may have taken the prefix off. ASGI wants it on.
            scope["root_path"] = root
            if not f"{scope['path']}/".startswith(f"{root}/"):
                scope["path"] = root + scope["path"]
        headers = Headers(scope=scope)
        exchange = Exchange(scope, send, self._access.client(scope, headers), headers)
        if self._start_span and exchange.path not in POLLED_PATHS:
            exchange.span = self._start_span(scope["method"], headers)
        try:
            self._access.check(scope, headers)
        except HttpError as error:
            await error_response(exchange, error)(scope, receive, exchange.send)
        else:
            await self._entrance(scope, receive, exchange.send)
        finally:
            exchange.close(getattr(scope.get("route"), "path", None))

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, headers = Exchange.of(scope), Headers(scope=scope)
        reads_itself = is_upload(exchange.path, headers)
        try:
            if self._keys and exchange.path not in _OPEN_PATHS:
                exchange.owner = self._owner(headers)
            if not (reads_itself or await self._read_body(exchange, headers, receive)):
                return
        except HttpError as error:
            await error_response(exchange, error)(scope, receive, send)
            return
        if reads_itself:
            await self._app(scope, receive, send)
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
        for digest in offered_keys(headers):
            if digest in self._keys:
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
        try:
            async for part in body_parts(headers, receive, limits.BODY_BYTES):
                parts.append(part)
                size += len(part)
                self._held_bytes += len(part)
                if part and self._held_bytes > limits.ALL_BODIES_BYTES:
                    most = limits.ALL_BODIES_BYTES >> 20
                    raise HttpError(f"the server already holds {most} MiB of requests; try again shortly", status=429)
        except ClientDisconnect:
            return False
        exchange.body = b"".join(parts)
        return True
