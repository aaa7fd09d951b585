"""The list of models. OpenAI's client and Anthropic's ask at the same path, so it has the keys of both."""

import time
from typing import Any

from fastapi import Request, Response

from tailrace._http.routing import make_router
from tailrace._http.wire import json_response
from tailrace.server.base_service import BaseService

router = make_router("Server")


def model_card(name: str, created: int = 0) -> dict[str, Any]:
    when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(created))
    card = {"id": name, "object": "model", "created": created, "owned_by": "lmdeploy"}
    return card | {"type": "model", "display_name": name, "created_at": when, "lifecycle": "active"}


def model_list(cards: list[dict[str, Any]]) -> dict[str, Any]:
    first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
    return {"object": "list", "data": cards, "has_more": False, "first_id": first, "last_id": last}


def _served_card(service: BaseService, name: str) -> dict[str, Any]:
    parent = service.name if service.adapter_for(name) else None
    lengths = dict.fromkeys(("max_model_len", "max_input_tokens", "max_tokens"), service.session_len)
    return model_card(name, service.created) | {"root": name, "parent": parent, "permission": []} | lengths


@router.get("/v1/models")
@router.get("/anthropic/v1/models")
async def models(request: Request) -> Response:
    """The served model under each of its names, then its adapters."""
    service = BaseService.of(request)
    return json_response(model_list([_served_card(service, name) for name in service.models]))


@router.get("/v1/models/{model:path}", include_in_schema=False)
async def model(request: Request) -> Response:
    return json_response(_served_card(BaseService.of(request), request.path_params["model"]))
