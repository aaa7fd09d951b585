"""LMDeploy's interactive route, whose conversations stay on the server."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import Request, Response
from pydantic import Field

from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace._http.routing import built, make_router
from tailrace._http.wire import EventStream, interactive_failure, json_response, to_json
from tailrace.server.api_client import SESSION_HEADER
from tailrace.server.replies import Piece, Replies
from tailrace.server.routes.chat_request import ChatMessages, plain_messages
from tailrace.server.routes.fields import ImageData, Sampling, TopK, image_parts
from tailrace.server.service import Service
from tailrace.server.sessions import SESSION_PATH, History, Sessions, asked_id, session_lost

router = make_router("LMDeploy")


class InteractiveRequest(Sampling):
    prompt: str | ChatMessages = ""
    image_url: ImageData | None = None
    interactive_mode: bool = False
    stream: bool = False
    cancel: bool = False
    request_output_len: int | None = Field(None, ge=0)
    temperature: float | None = Field(0.8, ge=0, le=2)
    top_p: float | None = Field(0.8, ge=0, le=1)
    top_k: TopK | None = 40

    def turn(self) -> list[dict[str, Any]]:
        images = image_parts(self.image_url)
        if isinstance(self.prompt, str):
            return [{"role": "user", "content": [self.prompt, *images] if images else self.prompt}]
        if images:
            raise HttpError("image_url goes with a string prompt; put the images in the messages", "image_url")
        return plain_messages(self.prompt)


def _describe(piece: Piece, prompt_tokens: int, history: History) -> dict[str, Any]:
    return {
        "text": piece.content,
        "tokens": piece.token_count,
        "input_tokens": max(prompt_tokens - history.tokens, 0),
        "history_tokens": history.tokens,
        "finish_reason": "stop" if piece.finish_reason == "abort" else piece.finish_reason,
    }


@router.get(SESSION_PATH, include_in_schema=False)
async def session(request: Request) -> Response:
    """A proxy asks this of a session that it has no record of."""
    sessions: Sessions = request.app.state.sessions
    key = Exchange.of(request.scope).owner, asked_id(request)
    return json_response({"known": sessions.knows(key), "any": sessions.knows_any()})


@router.post("/v1/chat/interactive")
async def interactive(body: InteractiveRequest, request: Request) -> Response:
    """One more turn of a session, which the server keeps until a call with `interactive_mode` false."""
    service, exchange = Service.of(request), Exchange.of(request.scope)
    sessions: Sessions = request.app.state.sessions
    key = exchange.owner, body.session_id
    adapter = service.adapter_of(body)
    if body.cancel and body.session_id == -1:
        raise HttpError("cancel needs the session_id of the reply to end", "session_id")
    remembers = body.interactive_mode and body.session_id != -1
    if body.cancel or body.request_output_len == 0:
        service.cancel(key)
        if not body.cancel and not remembers:
            sessions.forget(key)
        return json_response(_describe(Piece(0, 0, "", [], [], finish_reason="stop"), 0, History()))
    # An id alone cannot tell a first turn from a later one whose history went with an earlier process.
    claim = request.headers.get(SESSION_HEADER) if body.session_id != -1 else None
    if claim == "new":
        sessions.forget(key)
    found = sessions.find(key)
    if found is None and ((expired := sessions.knows(key)) or claim == "continued"):
        if not remembers:
            sessions.forget(key)
        raise session_lost("it was idle for too long" if expired else "its server has restarted, or it was ended")
    history = found or History()
    if remembers:
        sessions.check_room(key, len(exchange.body))
    messages = history.messages + await built(request, body.turn)
    config = body.config(body.request_output_len)
    params = await built(
        request, functools.partial(body.params_of, "prompt", [messages], config, templated=True, parsed=False)
    )
    prompt_tokens = written = 0

    async def start() -> Replies:
        nonlocal prompt_tokens, remembers
        if (now := sessions.find(key)) and now.tokens != history.tokens:
            message = f"session_id {body.session_id} had another turn meanwhile; send this one again"
            raise HttpError(message, "session_id")
        replies = await service.start(request, params, adapter)
        prompt_tokens = len(replies.choices[0].prompt)
        remembers = remembers and (found is None or sessions.knows(key))  # Else it was ended while this turn waited.
        if remembers:
            sessions.check_room(key, len(exchange.body))
            sessions.keep(key, dataclasses.replace(history, used=time.monotonic()))
        else:
            sessions.forget(key)
        return replies

    def record(text: str, tokens: int) -> None:
        if remembers and sessions.knows(key):  # Else it was ended meanwhile.
            size = history.size + len(exchange.body) + len(text)
            sessions.keep(
                key, History([*messages, {"role": "assistant", "content": text}], prompt_tokens + tokens, size)
            )

    def line(piece: Piece) -> str:
        return to_json(_describe(piece, prompt_tokens, history)) + "\n"

    def keep_alive() -> str:
        nonlocal found
        if remembers and found is None and not sessions.knows(key) and not prompt_tokens:
            # The status line goes out with this, and a proxy then counts the session as begun.
            with contextlib.suppress(HttpError):
                sessions.check_room(key, len(exchange.body))
                sessions.keep(key, found := dataclasses.replace(history, used=time.monotonic()))
        return line(Piece(0, written, "", [], []))

    async def lines() -> AsyncGenerator[str, None]:
        nonlocal written
        text = ""
        async for pieces in await start():
            text += "".join(piece.content for piece in pieces)
            written = pieces[-1].token_count
            if pieces[-1].finish_reason:
                record(text, written)
            yield "".join(map(line, pieces))

    if body.stream:
        return EventStream(exchange, lines(), interactive_failure, keep_alive)
    [whole] = await (await start()).whole()
    record(whole.content, whole.token_count)
    return json_response(_describe(whole, prompt_tokens, history))
