"""The interactive route behind a proxy: a turn goes to the node that has its history, or fails."""

import asyncio
import json

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from tailrace._http.errors import HttpError
from tailrace._http.routing import make_router
from tailrace._http.upstream import HeaderList
from tailrace._http.wire import json_response
from tailrace.proxy.forwarding import INTERACTIVE, Forwarded, ProxyError, onward_headers
from tailrace.proxy.nodes import Node, Nodes, Route
from tailrace.proxy.routed import Routed, caller_of, route_of
from tailrace.proxy.sessions import ENDED, session_name
from tailrace.server.api_client import SESSION_HEADER
from tailrace.server.sessions import SESSION_PATH, asked_id, session_lost

_PATIENCE_SECONDS = 5
_NOTHING = {"text": "", "tokens": 0, "input_tokens": 0, "history_tokens": 0, "finish_reason": "stop"}

router = make_router("Proxy")


class TurnRequest(Routed):
    """These are read as the node reads them, so that "7" is session 7."""

    session_id: int = -1
    interactive_mode: bool = False
    cancel: bool = False
    request_output_len: int | None = None


async def _find(nodes: Nodes, scope: Scope, session_id: int) -> str | None:
    """The address of the session's node. The nodes are asked about one that may have begun under another proxy."""
    name = session_name(caller_of(scope), session_id)
    if (url := nodes.keepers.url(name)) is not None:
        return url
    target, headers = f"{SESSION_PATH}?id={session_id}".encode(), onward_headers(scope)

    async def knows(node: Node) -> bool | None:
        try:
            status, body = await node.upstream.fetch("GET", target, headers, _PATIENCE_SECONDS)
            answer = json.loads(body) if status == 200 else {}
            node.may_have_older_sessions &= answer.get("any") is not False
            return None if status == 503 else answer.get("known") is True
        except OSError:
            return None
        except (ValueError, AttributeError, RecursionError):  # It is not one of ours.
            return False

    def matters(node: Node) -> bool:
        return nodes.keepers.has_forgotten and node.may_have_older_sessions

    asked = [node for node in nodes.by_url.values() if node.failing_since is None or matters(node)]
    answers = dict(zip(asked, await asyncio.gather(*map(knows, asked)), strict=True))
    holder = next((node for node in asked if answers[node]), None)
    if holder and nodes.keepers.url(name) is None:
        nodes.keepers.note(name, holder.url)
    elif not holder and any(answers[node] is None and matters(node) for node in asked):
        message = "a server that may hold this session is not answering; try again shortly"
        raise ProxyError(message, status=503, code="engine_unavailable")
    return nodes.keepers.url(name)


class _Turn(Forwarded):
    def __init__(self, nodes: Nodes, route: Route, body: TurnRequest, name: str, claim: str | None) -> None:
        super().__init__(nodes, route)
        self._name, self._claim = name, claim
        self._is_turn = not body.cancel and body.request_output_len != 0
        self._ends = not body.cancel and not body.interactive_mode
        self._keeper = nodes.keepers.url(name)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._keeper:
            if self._is_turn:
                self._nodes.check_model_is_clear(self._route)
            await super()._forward(scope, receive, send)
            return
        node = self._nodes.by_url.get(self._keeper)
        if node and self._is_turn and self._route.model not in (None, *node.models):
            raise HttpError(f"this session is with the model {node.models[0]!r}; end it, or use a new id", "model")
        try:
            if node:
                await super()._forward(scope, receive, send)
                return
        except ProxyError as error:
            if self._streaming or error.status != 503:
                raise
            if self._is_turn or not self._ends:
                message = "the server that holds this session is not answering; try again shortly, or end the session"
                raise ProxyError(message, "session_id", 503, "engine_unavailable") from None
        if self._ends:
            self._nodes.keepers.note(self._name, ENDED)
        if self._is_turn:
            raise session_lost("its server has left the proxy")
        await json_response(_NOTHING)(scope, receive, send)

    def _choose(self, tried: list[Node]) -> Node | None:
        if not self._keeper:
            return super()._choose(tried)
        return None if tried or self._nodes.closed else self._nodes.by_url.get(self._keeper)

    def _onward_headers(self, scope: Scope) -> HeaderList:
        headers = [header for header in super()._onward_headers(scope) if header[0] != SESSION_HEADER.encode()]
        claim = "continued" if self._keeper else self._claim or ("new" if self._keeper == ENDED else None)
        return [*headers, (SESSION_HEADER.encode(), claim.encode("latin-1"))] if claim else headers

    def _answered(self, node: Node, status: int) -> None:
        if self._ends:
            if self._keeper and status in (200, 410):
                self._nodes.keepers.note(self._name, None)
        elif self._is_turn and status == 200:
            self._nodes.keepers.note(self._name, node.url)


@router.post(INTERACTIVE)
async def interactive(body: TurnRequest, request: Request) -> Response:
    nodes: Nodes = request.app.state.nodes
    route = await route_of(body, request.scope, nodes)
    if route.session is None:
        nodes.check_model_is_clear(route)
        return Forwarded(nodes, route)
    name, claim = session_name(*route.session), request.headers.get(SESSION_HEADER)
    if claim == "new":
        nodes.keepers.note(name, ENDED)
    await _find(nodes, request.scope, body.session_id)
    return _Turn(nodes, route, body, name, claim)


@router.get(SESSION_PATH)
async def session(request: Request) -> Response:
    """For a proxy before this one."""
    url = await _find(request.app.state.nodes, request.scope, asked_id(request))
    return json_response({"known": bool(url), "any": True})
