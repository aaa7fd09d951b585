"""A proxy's routes: those that speak for all nodes, and all others passed to one."""

import asyncio
import contextlib
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.parser import text_string_to_metric_families
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from tailrace._http.admission import AdmissionMiddleware
from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace._http.routing import make_router, no_such_route
from tailrace._http.wire import json_response
from tailrace.proxy import turns
from tailrace.proxy.forwarding import Forwarded, onward_headers
from tailrace.proxy.nodes import Node, Nodes, Route
from tailrace.proxy.routed import Named, Routed, maker_of, route_of
from tailrace.server import version
from tailrace.server.chat_page import route as chat_page
from tailrace.server.metrics import dropped_log_lines
from tailrace.server.reference import reference_page
from tailrace.server.routes.models import model_card, model_list
from tailrace.server.settings import ServerSettings

_GATHER_SECONDS = 10
_STORED_PATH = "/v1/responses/{response}"
# Named one by one, so that no client reaches a node's routes for control.
_GENERATING_PATHS = (
    "/detokenize",
    "/generate",
    "/get_ppl",
    "/tokenize",
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/encode",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/responses",
    "/v1/responses/input_tokens",
)
_POOLING_PATHS = ("/classify", "/pooling", "/rerank", "/v1/embeddings", "/v1/rerank", "/v2/rerank")

_router = make_router("Proxy")


def nodes_of(request: Request) -> Nodes:
    nodes: Nodes = request.app.state.nodes
    return nodes


def _to_its_model(request: Request, route: Route) -> Response:
    nodes_of(request).check_model_is_clear(route)
    return Forwarded(nodes_of(request), route)


async def _generate(body: Routed, request: Request) -> Response:
    return _to_its_model(request, await route_of(body, request.scope, nodes_of(request)))


async def _pool(body: Named, request: Request) -> Response:
    """No prefix is cached, so the model alone chooses among the nodes."""
    return _to_its_model(request, Route(body.model_name(), [], None))


async def _tokenizer_info(request: Request) -> Response:
    return _to_its_model(request, Route(request.query_params.get("model") or None, [], None))


async def _from_any_node(request: Request) -> Response:
    named = request.path_params
    if ".." in Exchange.of(request.scope).path.split("/"):  # A relay before the node could make another route of it.
        raise HttpError("a path may not hold `..`", status=404)
    return Forwarded(nodes_of(request), Route(named.get("model"), [], None, maker_of(named.get("response"))))


async def _from_schema(request: Request, make: Callable[[Any], Response]) -> Response:
    for node in nodes_of(request).well():
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            reply = await node.upstream.fetch("GET", b"/openapi.json", onward_headers(request.scope), _GATHER_SECONDS)
            return await asyncio.to_thread(make, json.loads(reply.body))
    raise HttpError("no server behind this proxy gives a reference of its API", status=404)


async def _reference(request: Request) -> Response:
    """Made here, as a node's own page may load scripts."""
    return await _from_schema(request, reference_page)


async def _schema(request: Request) -> Response:
    if not (root := request.scope.get("root_path")):
        return await _from_any_node(request)
    return await _from_schema(request, lambda schema: json_response(schema | {"servers": [{"url": root}]}))


for _path in _GENERATING_PATHS:
    _router.post(_path)(_generate)
for _path in _POOLING_PATHS:
    _router.post(_path)(_pool)
for _path in ("/v1/models/{model:path}", _STORED_PATH, f"{_STORED_PATH}/input_items"):
    _router.get(_path)(_from_any_node)
_router.delete(_STORED_PATH)(_from_any_node)
_router.get("/openapi.json")(_schema)
_router.get("/tokenizer_info")(_tokenizer_info)
for _path in ("/", "/redoc"):
    _router.get(_path)(_reference)


async def _gather(request: Request) -> dict[Node, bytes]:
    """What each node that is well answers to the same request."""
    answers: dict[Node, bytes] = {}
    # Not `request.url`, whose path an older Starlette lets the Host header choose.
    path = Exchange.of(request.scope).path.encode()
    # Prometheus accepts formats that the merging cannot read.
    headers = [header for header in onward_headers(request.scope) if header[0] != b"accept"]

    async def ask(node: Node) -> None:
        with contextlib.suppress(OSError):
            status, body = await node.upstream.fetch("GET", path, headers, _GATHER_SECONDS)
            if status == 200:
                answers[node] = body

    await asyncio.gather(*map(ask, nodes_of(request).well()))
    return answers


@_router.get("/v1/models")
@_router.get("/anthropic/v1/models")
async def models(request: Request) -> Response:
    """The nodes' own cards, where they give them."""
    cards = {name: model_card(name) for node in nodes_of(request).serving(None) for name in node.models}
    for body in (await _gather(request)).values():
        with contextlib.suppress(ValueError, LookupError, TypeError):
            cards |= {card["id"]: cards[card["id"]] | card for card in json.loads(body)["data"] if card["id"] in cards}
    return json_response(model_list(list(cards.values())))


@_router.head("/health")
@_router.get("/health")
async def health(request: Request) -> Response:
    nodes = nodes_of(request)
    well = len(nodes.well())
    fields = {"message": f"{well} of {len(nodes.by_url)} servers are well", "servers": well}
    return json_response({"status": "healthy" if well else "unhealthy", **fields}, 200 if well else 503)


class _Families(NamedTuple):
    by_name: dict[str, Metric]

    def collect(self) -> Iterable[Metric]:
        return self.by_name.values()


def _merged_metrics(answers: dict[Node, bytes]) -> Response:
    own = dropped_log_lines({})
    families = _Families({own.name: own})
    for node, body in answers.items():
        with contextlib.suppress(ValueError):
            for family in text_string_to_metric_families(body.decode()):
                merged = families.by_name.setdefault(
                    family.name, Metric(family.name, family.documentation, family.type)
                )
                merged.samples += [
                    sample._replace(labels=sample.labels | {"node": node.url}) for sample in family.samples
                ]
    encode, kind = choose_encoder("")
    return Response(encode(families), headers={"Content-Type": kind})


async def _metrics(request: Request) -> Response:
    return await asyncio.to_thread(_merged_metrics, await _gather(request))


def make_app(nodes: Nodes, settings: ServerSettings, *more: APIRouter) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    app.state.nodes, app.state.settings = nodes, settings
    app.add_exception_handler(HTTPException, no_such_route)
    metrics = make_router("Proxy")
    if not settings.disable_metrics:
        metrics.get("/metrics")(_metrics)
    for router in (_router, turns.router, version.router, chat_page.router, metrics, *more):
        app.include_router(router)
    return AdmissionMiddleware(app, settings)
