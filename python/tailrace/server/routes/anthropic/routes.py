"""Anthropic's routes."""

import functools
from collections.abc import AsyncGenerator

from fastapi import Request, Response

from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace._http.routing import built, make_router
from tailrace._http.wire import EventStream, JsonReply, Text, anthropic_failure, json_response
from tailrace.server.routes.anthropic.reply import Writer
from tailrace.server.routes.anthropic.request import CountRequest, MessagesRequest
from tailrace.server.service import Service

router = make_router("Anthropic")


def _adapter(request: Request, body: CountRequest) -> str:
    if not request.headers.get("anthropic-version"):
        raise HttpError("Missing required header: anthropic-version")
    return Service.of(request).adapter_of(body)


@router.post("/v1/messages")
async def messages(body: MessagesRequest, request: Request) -> Response:
    """A reply to a conversation. One that ends on the assistant's turn is continued."""
    service, adapter = Service.of(request), _adapter(request, body)
    params, toolbox = await built(request, body.generation_params)
    writer = Writer(body, toolbox.members, service.session_len)

    async def events() -> AsyncGenerator[Text, None]:
        replies = await service.start(request, params, adapter)
        [writer.choice] = replies.choices
        yield writer.start()
        async for pieces in replies:
            for piece in pieces:
                writer.add(piece)
            yield writer.events()

    if body.stream:
        return EventStream(Exchange.of(request.scope), events(), anthropic_failure, writer.keep_alive)
    async for _ in events():
        pass
    return JsonReply(writer.message())


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, request: Request) -> Response:
    """The tokens of the prompt that /v1/messages would read, cached or not."""
    _adapter(request, body)
    params, _ = await built(request, functools.partial(body.to_params, {}))
    [ids] = await Service.of(request).encode(request, params)
    return json_response({"input_tokens": len(ids)})
