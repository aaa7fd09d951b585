"""What OpenAI's chat and completion routes have in common."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from typing import Any

from fastapi import Response
from pydantic import Field

from tailrace.server import limits
from tailrace.server.fields import Sampling
from tailrace.server.replies import Piece, Replies
from tailrace.server.routing import Body
from tailrace.server.wire import DONE, EventStream, Stencil, data_event, finite, json_response, new_id, openai_failure

Describe = Callable[[Piece], dict[str, Any]]


class StreamOptions(Body):
    include_usage: bool = False


class OpenAiRequest(Sampling):
    model: str
    n: int = Field(1, ge=1, le=limits.CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: dict[str, Any] | None = None


def best_first(logprobs: dict[int, float], count: int) -> list[tuple[int, float]]:
    ranked = sorted(logprobs.items(), key=lambda item: -item[1])
    return [(token, finite(logprob)) for token, logprob in ranked[:count]]


def _usage(replies: Replies, body: OpenAiRequest) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    firsts = replies.choices[:: body.n]
    read, written = sum(len(choice.prompt) for choice in firsts), sum(choice.token_count for choice in replies.choices)
    return {
        "prompt_tokens": read,
        "completion_tokens": written,
        "total_tokens": read + written,
        "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
        "completion_tokens_details": {"reasoning_tokens": sum(choice.reasoning_tokens for choice in replies.choices)},
    }


def envelope(id_prefix: str, kind: str, body: OpenAiRequest) -> dict[str, Any]:
    return {"id": new_id(id_prefix), "object": kind, "created": int(time.time()), "model": body.model}


async def whole_response(head: dict[str, Any], body: OpenAiRequest, replies: Replies, describe: Describe) -> Response:
    wholes = await replies.whole()

    def respond() -> Response:
        return json_response(head | {"choices": list(map(describe, wholes)), "usage": _usage(replies, body)})

    # Describing many logprobs takes long enough for other streams to feel it.
    scored = wholes[0].logprobs or replies.choices[0].prompt_logprobs
    return await asyncio.to_thread(respond) if scored else respond()


def streamed_response(
    head: dict[str, Any], body: OpenAiRequest, replies: Replies, describe: Describe, only_text: bool
) -> Response:
    """`only_text` says that a piece of plain content is described by that and its index alone."""
    counts = body.stream_options.include_usage

    def event(piece: Piece) -> str:
        return data_event(head | {"choices": [describe(piece)]} | ({"usage": None} if counts else {}))

    async def events() -> AsyncGenerator[str, None]:
        indices = range(len(replies.choices) if only_text else 0)
        stencils = [Stencil(event(Piece(index, 0, Stencil.HOLE, [], []))) for index in indices]
        async for pieces in replies:
            text = ""
            for piece in pieces:
                if not only_text or piece.finish_reason or piece.reasoning or piece.calls:
                    text += event(piece)
                elif piece.content:
                    text += stencils[piece.index](piece.content)
            yield text
        yield (data_event(head | {"choices": [], "usage": _usage(replies, body)}) if counts else "") + DONE

    return EventStream(replies.exchange, events(), openai_failure)
