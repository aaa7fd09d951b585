"""LMDeploy's interactive route, whose conversations stay on the server."""

import collections
import dataclasses
import time
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import Request, Response
from pydantic import Field

from tailrace.server import limits
from tailrace.server.chat import ChatMessages, plain_messages
from tailrace.server.errors import HttpError
from tailrace.server.exchange import Exchange
from tailrace.server.fields import ImageData, Sampling, image_parts
from tailrace.server.orders import Order
from tailrace.server.replies import Piece
from tailrace.server.routing import make_router
from tailrace.server.service import Service, SessionKey
from tailrace.server.wire import EventStream, interactive_failure, json_response, to_json

router = make_router("LMDeploy")


class InteractiveRequest(Sampling):
    prompt: str | ChatMessages = ""
    image_url: ImageData | None = None
    interactive_mode: bool = False
    stream: bool = False
    cancel: bool = False
    request_output_len: int | None = Field(None, ge=0)
    temperature: float | None = Field(0.8, ge=0, le=2)
    top_p: float | None = Field(0.8, gt=0, le=1)
    top_k: int | None = Field(40, ge=0, lt=2**31)
    adapter_name: str | None = None

    def turn(self) -> list[dict[str, Any]]:
        images = image_parts(self.image_url)
        if isinstance(self.prompt, str):
            return [{"role": "user", "content": [self.prompt, *images] if images else self.prompt}]
        if images:
            raise HttpError("image_url goes with a string prompt; put the images in the messages", "image_url")
        return plain_messages(self.prompt)


@dataclasses.dataclass
class _History:
    messages: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    tokens: int = 0
    size: int = 0
    used: float = dataclasses.field(default_factory=time.monotonic)


class Sessions:
    """Least recently used first."""

    def __init__(self) -> None:
        self._histories: collections.OrderedDict[SessionKey, _History] = collections.OrderedDict()
        self._size = 0

    def find(self, key: SessionKey) -> _History:
        oldest = time.monotonic() - limits.SESSION_IDLE_SECONDS
        while self._histories and next(iter(self._histories.values())).used < oldest:
            self.forget(next(iter(self._histories)))
        return self._histories.get(key) or _History()

    def check_room(self, key: SessionKey, size: int) -> None:
        full = key not in self._histories and len(self._histories) >= limits.SESSIONS
        if full or self._size + size > limits.ALL_SESSIONS_BYTES:
            raise HttpError(
                f"the server keeps at most {limits.SESSIONS} sessions, in {limits.ALL_SESSIONS_BYTES >> 20} MiB; end "
                "one with interactive_mode false",
                "session_id",
                429,
            )

    def keep(self, key: SessionKey, history: _History) -> None:
        self.forget(key)
        self._histories[key] = history
        self._size += history.size

    def forget(self, key: SessionKey) -> None:
        self._size -= self._histories.pop(key, _History()).size


def _describe(piece: Piece, prompt_tokens: int, history: _History) -> dict[str, Any]:
    return {
        "text": piece.content,
        "tokens": piece.token_count,
        "input_tokens": max(prompt_tokens - history.tokens, 0),
        "history_tokens": history.tokens,
        "finish_reason": "stop" if piece.finish_reason == "abort" else piece.finish_reason,
    }


@router.post("/v1/chat/interactive")
async def interactive(body: InteractiveRequest, request: Request) -> Response:
    """One more turn of a session, which the server keeps until a call with `interactive_mode` false."""
    service, exchange = Service.of(request), Exchange.of(request.scope)
    sessions: Sessions = request.app.state.sessions
    key = exchange.owner, body.session_id
    adapter = service.adapter_for(body.adapter_name or service.name, "adapter_name")
    if body.cancel and body.session_id == -1:
        raise HttpError("cancel needs the session_id of the reply to end", "session_id")
    history = sessions.find(key)
    remembers = body.interactive_mode and body.session_id != -1
    if body.cancel or body.request_output_len == 0:
        service.cancel(key)
        if not body.cancel and not remembers:
            sessions.forget(key)
        return json_response(_describe(Piece(0, 0, "", [], [], finish_reason="stop"), 0, _History()))
    if remembers:
        sessions.check_room(key, len(exchange.body))
    messages = history.messages + body.turn()
    config = body.config(body.request_output_len)
    order = Order("prompt", [messages], config, templated=True, parsed=False, session_id=body.session_id)
    replies = await service.start(request, order, adapter)
    prompt_tokens = len(replies.choices[0].prompt)
    if remembers:
        sessions.check_room(key, len(exchange.body))
        sessions.keep(key, dataclasses.replace(history, used=time.monotonic()))
    else:
        sessions.forget(key)

    def record(text: str, tokens: int) -> None:
        if remembers and sessions.find(key).messages is history.messages:  # Else it was ended meanwhile.
            size = history.size + len(exchange.body) + len(text)
            sessions.keep(
                key, _History([*messages, {"role": "assistant", "content": text}], prompt_tokens + tokens, size)
            )

    async def lines() -> AsyncGenerator[str, None]:
        text = ""
        async for pieces in replies:
            text += "".join(piece.content for piece in pieces)
            if pieces[-1].finish_reason:
                record(text, pieces[-1].token_count)
            yield "".join(to_json(_describe(piece, prompt_tokens, history)) + "\n" for piece in pieces)

    if body.stream:
        return EventStream(exchange, lines(), interactive_failure)
    [whole] = await replies.whole()
    record(whole.content, whole.token_count)
    return json_response(_describe(whole, prompt_tokens, history))
