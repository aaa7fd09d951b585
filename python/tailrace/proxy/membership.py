"""LMDeploy's /nodes routes, through which servers join and leave a proxy."""

import json
from typing import Annotated, Literal

from fastapi import Request, Response
from pydantic import Field

from tailrace._http.admission import has_first_key
from tailrace._http.errors import HttpError
from tailrace._http.routing import Body, make_router, read_json
from tailrace._http.upstream import HeaderList, bearer
from tailrace._http.wire import json_response
from tailrace.proxy.app import nodes_of
from tailrace.proxy.nodes import Node, Nodes, health_problem

_PATIENCE_SECONDS = 10
_MOST_NODES = 1024
_LONGEST_URL = 2048

router = make_router("Nodes")


class Status(Body):
    models: list[Annotated[str, Field(max_length=4096)]] = Field(default=[], max_length=4096)
    speed: float | None = Field(default=None, ge=0, le=1e15)
    role: Literal[1] = 1  # Both prefill and decode.


class Member(Body):
    url: str = Field(max_length=_LONGEST_URL)
    status: Status = Status()

    def address(self) -> str:
        return self.url.rstrip("/")


class Returning(Member):
    was_removed: bool = False  # The server remembers it, for a proxy that keeps no file.
    has_new_models: bool = False  # It has loaded or unloaded an adapter.


def _key(request: Request) -> HeaderList:
    """Every change starts here. A node is sent everyone's prompts and keys, so not every client's key may add one."""
    settings = request.app.state.settings
    if not has_first_key(request.scope, settings):
        raise HttpError("only the proxy's first key may change its nodes", status=403, code="key_not_allowed")
    return bearer(settings.api_keys)


async def _models_at(node: Node, key: HeaderList) -> list[str]:
    try:
        status, body = await node.upstream.fetch("GET", b"/v1/models", key, _PATIENCE_SECONDS)
        if status != 200:
            raise ValueError(f"it gives {status}")
        if not (cards := json.loads(body)["data"]):
            raise ValueError("the list is empty")
        return [str(card["id"]) for card in cards]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise HttpError(
            f"{node.url}/v1/models lists no models: {error}. Check the url, and that the server takes the proxy's "
            "first key, or name them in status.models",
            "url",
        ) from None


@router.get("/nodes/status")
async def status(request: Request) -> Response:
    return json_response({url: node.status() for url, node in nodes_of(request).by_url.items()})


async def _node(body: Member, key: HeaderList) -> Node:
    speed = body.status.speed
    node = Node(body.address(), body.status.models, speed if speed and speed > 1e-15 else None)
    node.models = node.models or await _models_at(node, key)
    return node


def _add(node: Node, nodes: Nodes) -> None:
    if node.url not in nodes.by_url and len(nodes.by_url) >= _MOST_NODES:
        raise HttpError(f"the proxy has its limit of {_MOST_NODES} nodes; remove one first", "url")
    nodes.add(node)


@router.post("/nodes/add")
async def add(body: Member, request: Request) -> Response:
    _add(await _node(body, _key(request)), nodes_of(request))
    return json_response("Added successfully")


@router.post("/nodes/rejoin")
async def rejoin(body: Returning, request: Request) -> Response:
    """A server's heartbeat. It changes at most a member's models, and nothing for one that was removed on purpose."""
    key, nodes, url = _key(request), nodes_of(request), body.address()

    def was_lost() -> bool:
        return not (url in nodes.by_url or url in nodes.dismissed or body.was_removed)

    if was_lost():
        node = await _node(body, key)
        problem = await health_problem(node)  # The way back may be what is broken.
        if problem:
            node.upstream.cut()
            raise HttpError(f"the proxy cannot use {url}: {problem}", "url")
        if was_lost():  # An operator may have acted meanwhile.
            _add(node, nodes)
            return json_response({"state": "rejoined"})
    if body.has_new_models and body.status.models and url in nodes.by_url:
        nodes.by_url[url].models = body.status.models
        nodes.on_change()
    return json_response({"state": "member" if url in nodes.by_url else "removed"})


@router.post("/nodes/remove")
async def remove(request: Request) -> Response:
    """Takes `url` in a JSON body, or `?node_url=`."""
    _key(request)
    url = request.query_params.get("node_url")
    body = Member.model_construct(url=url[:_LONGEST_URL]) if url else await read_json(Member, request)
    nodes_of(request).dismiss(body.address())
    return json_response("Deleted successfully")


async def _terminate(request: Request, url: str) -> str:
    """Why the node goes on running, if it does."""
    key, nodes = _key(request), nodes_of(request)
    if not (node := nodes.by_url.get(url)):
        return f"{url} is not one of /nodes/status"
    nodes.dismiss(url)
    try:
        status, _ = await node.upstream.fetch("GET", b"/terminate", key, _PATIENCE_SECONDS)
    except OSError as error:
        return f"{url} did not answer: {error}"
    return "" if status == 200 else f"{url} gave {status}; it needs --allow-terminate-by-client"


@router.post("/nodes/terminate")
async def terminate(body: Member, request: Request) -> Response:
    problem = await _terminate(request, body.address())
    return json_response(f"Failed to terminate node {problem}" if problem else "Terminated successfully")


@router.get("/nodes/terminate_all")
async def terminate_all(request: Request) -> Response:
    _key(request)
    problems = "; ".join(filter(None, [await _terminate(request, url) for url in list(nodes_of(request).by_url)]))
    return json_response(
        f"Failed to terminate all nodes: {problems}" if problems else "All nodes terminated successfully"
    )
