"""What a proxy reads of a request, to choose its node."""

import asyncio
import re
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Scope

from tailrace._http.admission import offered_keys
from tailrace._http.exchange import Exchange
from tailrace._http.routing import Body
from tailrace.proxy.affinity import marks_of
from tailrace.proxy.nodes import Nodes, Route

_HASHED_ON_THE_LOOP = 2**16
_MAKER = re.compile(r"[a-z]+_([0-9a-f]{8})")


class Named(Body):
    model: Any = None

    def model_name(self) -> str | None:
        return self.model if isinstance(self.model, str) and self.model else None


class Routed(Named):
    """The fields that choose a node, under each protocol's names. The node checks them."""

    adapter_name: Any = None
    lora_path: Any = None
    messages: Any = None
    prompt: Any = None
    text: Any = None
    input: Any = None
    input_ids: Any = None
    system: Any = None
    instructions: Any = None
    cache_salt: Any = None
    extra_key: Any = None
    previous_response_id: Any = None
    session_id: Any = -1

    def route(self, caller: str, model: str | None) -> Route:
        context = [caller, self.cache_salt, self.extra_key, model, self.system, self.instructions]
        marks = marks_of(context, self.messages or self.prompt or self.input or self.input_ids or self.text)
        session = (caller, self.session_id) if isinstance(self.session_id, int) and self.session_id != -1 else None
        return Route(model, marks, session, self._maker())

    def _maker(self) -> str | None:
        items = [item for item in self.input if isinstance(item, dict)] if isinstance(self.input, list) else []
        references = (item.get("id") for item in items if item.get("type") == "item_reference" or len(item) == 1)
        return maker_of(self.previous_response_id or next(references, None))


def maker_of(stored_id: object) -> str | None:
    """The part of a stored response's or item's id that all of one server's share."""
    if not isinstance(stored_id, str):
        return None
    return found[1] if (found := _MAKER.match(stored_id)) else ""


def caller_of(scope: Scope) -> str:
    """A proxy with no keys may stand before nodes that have some."""
    return Exchange.of(scope).owner or next(iter(offered_keys(Headers(scope=scope))), "")


async def route_of(body: Routed, scope: Scope, nodes: Nodes) -> Route:
    adapters = (name for name in (body.adapter_name, body.lora_path) if isinstance(name, str) and nodes.serving(name))
    model = next(adapters, body.model_name())
    if len(Exchange.of(scope).body) <= _HASHED_ON_THE_LOOP:
        return body.route(caller_of(scope), model)
    return await asyncio.to_thread(body.route, caller_of(scope), model)
