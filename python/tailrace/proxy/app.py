"""A proxy's routes: those that speak for all nodes, and all others passed to one."""

import asyncio
import contextlib
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.parser import text_string_to_metric_families
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from tailrace.proxy.forwarding import Forwarded, Routed, onward_headers, route_of
from tailrace.proxy.nodes import Node, Nodes, Route
from tailrace.server.exchange import Exchange
from tailrace.server.gate import Gate
from tailrace.server.routing import make_router, no_such_route
from tailrace.server.settings import ServerSettings
from tailrace.server.wire import json_response

_GATHER_SECONDS = 10
# Named one by one, so that no client reaches a node's routes for control.
_GENERATING_PATHS = (
    "/generate",
    "/v1/chat/completions",
    "/v1/chat/interactive",
    "/v1/completions",
    "/v1/encode",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/responses",
)

_router = make_router("Proxy")


def nodes_of(request: Request) -> Nodes:
    nodes: Nodes = request.app.state.nodes
    return nodes


async def _generate(body: Routed, request: Request) -> Response:
    return Forwarded(nodes_of(request), await route_of(body, Exchange.of(request.scope)))


async def _from_any_node(request: Request) -> Response:
    return Forwarded(nodes_of(request), Route(request.path_params.get("model"), [], None))


for _path in _GENERATING_PATHS:
    _router.post(_path)(_generate)
for _path in ("/", "/redoc", "/openapi.json", "/v1/models/{model:path}"):
    _router.get(_path)(_from_any_node)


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


async def _model_cards(request: Request, **plain: Any) -> list[dict[str, Any]]:
    """The nodes' own cards, where they give them."""
    cards = {name: {"id": name, **plain} for node in nodes_of(request).serving(None) for name in node.models}
    for body in (await _gather(request)).values():
        with contextlib.suppress(ValueError, LookupError, TypeError):
            cards |= {card["id"]: card for card in json.loads(body)["data"] if card["id"] in cards}
    return list(cards.values())


@_router.get("/v1/models")
async def models(request: Request) -> Response:
    cards = await _model_cards(request, object="model", created=0, owned_by="lmdeploy")
    return json_response({"object": "list", "data": cards})


@_router.get("/anthropic/v1/models")
async def anthropic_models(request: Request) -> Response:
    cards = await _model_cards(request, type="model")
    first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
    return json_response({"data": cards, "has_more": False, "first_id": first, "last_id": last})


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
    families = _Families({})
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
    for router in (_router, metrics, *more):
        app.include_router(router)
    return Gate(app, settings)
