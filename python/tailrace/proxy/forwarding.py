"""Passes a request to a node, and to another if that one fails before any of its answer has gone out."""

import asyncio
import time
import urllib.parse
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tailrace.proxy.affinity import marks_of
from tailrace.proxy.nodes import Node, Nodes, Route
from tailrace.server.errors import HttpError
from tailrace.server.exchange import Exchange
from tailrace.server.routing import Body
from tailrace.server.upstream import Answer, HeaderList
from tailrace.server.wire import anthropic_failure, error_response, interactive_failure, named_event, openai_failure

_MOST_TRIES = 3  # So that a request which kills its node does not kill them all.
_MOST_PROXIES = 4
_VIA = (b"via", b"1.1 tailrace")
_BUSY_STATUSES = (429, 503)
_HASHED_ON_THE_LOOP = 2**16
_MOST_EVENT_BYTES = 2**28
_LMDEPLOY_CODES = {404: 10400, 503: 10401, 502: 10402}
_INTERACTIVE = "/v1/chat/interactive"
_OWN_HEADERS = {b"connection", b"content-length", b"date", b"expect", b"host", b"keep-alive", b"origin", b"server"}
_OWN_HEADERS |= {b"accept-encoding", b"proxy-authorization", b"te", b"trailer", b"transfer-encoding", b"upgrade"}


class ProxyError(HttpError):
    """With the two keys that LMDeploy's proxy words its errors in."""

    def openai_body(self) -> dict[str, Any]:
        return super().openai_body() | {"error_code": _LMDEPLOY_CODES[self.status], "text": str(self)}


class Routed(Body):
    """The fields that choose a node, under each protocol's names. The node checks them."""

    model: Any = None
    messages: Any = None
    prompt: Any = None
    input: Any = None
    input_ids: Any = None
    system: Any = None
    instructions: Any = None
    session_id: Any = -1

    def route(self, exchange: Exchange) -> Route:
        model = self.model if isinstance(self.model, str) else None
        context = [exchange.owner, model, self.system, self.instructions]
        marks = marks_of(context, self.messages or self.prompt or self.input or self.input_ids)
        is_kept = isinstance(self.session_id, int) and self.session_id != -1
        return Route(model, marks, (exchange.owner, self.session_id) if is_kept else None)


async def route_of(body: Routed, exchange: Exchange) -> Route:
    if len(exchange.body) <= _HASHED_ON_THE_LOOP:
        return body.route(exchange)
    return await asyncio.to_thread(body.route, exchange)


def passed_on(headers: HeaderList) -> HeaderList:
    return [(name, value) for name, value in headers if name not in _OWN_HEADERS]


def onward_headers(scope: Scope) -> HeaderList:
    headers = passed_on(scope["headers"])
    if headers.count(_VIA) >= _MOST_PROXIES:
        raise HttpError(f"the request has passed {_MOST_PROXIES} proxies; remove the node that leads back", status=508)
    client = scope.get("client")
    return [*headers, _VIA, *([(b"x-forwarded-for", client[0].encode())] if client else [])]


def _last_event(path: str, error: HttpError) -> str:
    if path == _INTERACTIVE:
        return interactive_failure(error)
    if path == "/v1/messages":
        return anthropic_failure(error)
    if path == "/v1/responses":
        return named_event("error", code="server_error", message=str(error), param=None, error={"message": str(error)})
    return openai_failure(error)


def _head(answer: Answer, *more: tuple[bytes, bytes]) -> Message:
    """CORS is the proxy's own business."""
    headers = [header for header in passed_on(answer.headers) if not header[0].startswith(b"access-control-")]
    return {"type": "http.response.start", "status": answer.status, "headers": [*headers, *more]}


class Forwarded(Response):
    def __init__(self, nodes: Nodes, route: Route) -> None:
        self.background = None
        self._nodes, self._route = nodes, route
        self._streaming = False
        self._status = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange.of(scope)
        try:
            await self._try_nodes(scope, send)
        except HttpError as error:
            if self._streaming:
                last = _last_event(exchange.path, exchange.fail(error))
                await send({"type": "http.response.body", "body": last.encode()})
            else:
                await error_response(exchange, error)(scope, receive, send)

    async def _try_nodes(self, scope: Scope, send: Send) -> None:
        model = self._route.model
        if model is not None and self._nodes.by_url and not self._nodes.serving(model):
            raise ProxyError(f"The model {model[:200]!r} does not exist.", "model", 404, "model_not_found")
        tried: list[Node] = []
        refusal = None
        keeper = self._nodes.keeper(self._route) if Exchange.of(scope).path == _INTERACTIVE else None
        while len(tried) < _MOST_TRIES and (node := self._nodes.choose(self._route, tried)):
            tried.append(node)
            began = time.monotonic()
            node.unfinished += 1
            try:
                if not (refusal := await self._relay(node, scope, send)):
                    if self._status == 200:  # A refusal is quick, and says nothing of speed.
                        node.latency.append(time.monotonic() - began)
                    return
                if node is keeper and refusal[0]["status"] == 429:
                    break  # Another node would answer without the conversation's history.
            except OSError as error:
                node.fail(str(error))
                if self._streaming:
                    message = "the server that was answering has failed; send the request again"
                    raise ProxyError(message, status=502, code="engine_unavailable") from None
            finally:
                node.unfinished -= 1
        if not refusal:
            raise ProxyError("no server is able to answer; try again shortly", status=503, code="engine_unavailable")
        for part in refusal:
            await send(part)

    async def _relay(self, node: Node, scope: Scope, send: Send) -> list[Message] | None:
        """If the node is busy, its answer is returned and not sent."""
        exchange = Exchange.of(scope)
        target = urllib.parse.quote(exchange.path, errors="replace").encode()
        target += b"?" + scope["query_string"] if scope["query_string"] else b""
        async with node.upstream.request(scope["method"], target, onward_headers(scope), exchange.body) as answer:
            self._status = answer.status
            if dict(answer.headers).get(b"content-type", b"").startswith(b"text/event-stream"):
                await self._stream(answer, exchange, send)
                return None
            body = await answer.read_whole()
            whole = [
                _head(answer, (b"content-length", b"%d" % len(body))),
                {"type": "http.response.body", "body": body},
            ]
            if answer.status in _BUSY_STATUSES:
                return whole
        for part in whole:
            await send(part)
        return None

    async def _stream(self, answer: Answer, exchange: Exchange, send: Send) -> None:
        """Only whole events go out, so that an error can follow any of them."""
        ending, held = b"\n" if exchange.path == _INTERACTIVE else b"\n\n", b""
        while data := await answer.read():
            events, found, held = (held + data).rpartition(ending)
            if len(held) > _MOST_EVENT_BYTES:
                raise ConnectionError(f"an event is longer than {_MOST_EVENT_BYTES} bytes")
            if found:
                await self._begin_stream(answer, send)
                await exchange.write({"type": "http.response.body", "body": events + found, "more_body": True})
        await self._begin_stream(answer, send)
        await send({"type": "http.response.body", "body": held})

    async def _begin_stream(self, answer: Answer, send: Send) -> None:
        if not self._streaming:
            self._streaming = True
            await send(_head(answer))
