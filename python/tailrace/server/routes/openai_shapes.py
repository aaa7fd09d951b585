"""What OpenAI's chat and completion routes have in common."""

import itertools
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from typing import Any

from fastapi import Request, Response
from pydantic import Field

from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace._http.wire import (
    DONE,
    EventStream,
    EventTemplate,
    JsonReply,
    Sliced,
    Text,
    data_event,
    event_parts,
    json_parts,
    new_id,
    openai_failure,
)
from tailrace.server.replies import Choice, Piece, Replies
from tailrace.server.routes.fields import Sampling
from tailrace.server.routes.known_fields import Fields


class StreamOptions(Fields):
    HARMLESS = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAiRequest(Sampling):
    model: str
    n: int = Field(1, ge=1, le=limits.CHOICES)
    best_of: int | None = Field(None, ge=1, le=limits.CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: int | None = Field(None, ge=0, le=limits.PROMPT_TOP_LOGPROBS)
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    def candidates(self) -> int:
        """How many replies are made for each prompt."""
        count = self.best_of or self.n
        if count < self.n or (count > self.n and self.stream):
            raise HttpError(f"best_of is {count}; set it to n, or without stream to more", "best_of")
        return count

    def top_count(self, asked: int | None) -> int | None:
        """GenerationConfig's `logprobs`. `best_of` needs the chosen tokens'."""
        return 0 if asked is None and self.candidates() > self.n else asked


class Writer:
    """One request's reply, whole or as chunks. A subclass describes the choices."""

    ID_PREFIX = WHOLE = CHUNK = ""

    def __init__(self, body: OpenAiRequest, *, only_text: bool) -> None:
        """`only_text` says that a piece of plain content is described by that and its index alone."""
        self.choices: Sequence[Choice] = ()  # Once the request has started.
        self._body = body
        options = body.stream_options
        self._counts, self._counts_always = options.include_usage, options.continuous_usage_stats
        self._only_text = only_text and not (body.return_token_ids or self._counts_always)
        self._ended: set[int] = set()
        kind = self.CHUNK if body.stream else self.WHOLE
        self._head = {"id": new_id(self.ID_PREFIX), "object": kind, "created": int(time.time()), "model": body.model}

    def describe(self, piece: Piece) -> dict[str, Any]:
        """Called for each choice's pieces in their order."""
        raise NotImplementedError

    def nothing(self, index: int) -> dict[str, Any]:
        """A choice's description in a chunk that only keeps the stream alive."""
        raise NotImplementedError

    def opening(self) -> str:
        """What goes ahead of a stream's other chunks. It is given once."""
        return ""

    def about_prompt(self) -> dict[str, Any]:
        """More keys for the whole reply, or for the first chunk with news."""
        return {}

    def chunk(self, *choices: dict[str, Any]) -> dict[str, Any]:
        return self._head | {"choices": choices} | ({"usage": None} if self._counts else {})

    async def respond(self, request: Request, start: Callable[[], Awaitable[Replies]]) -> Response:
        if self._body.stream:
            return EventStream(Exchange.of(request.scope), self._events(start), openai_failure, self._keep_alive)
        replies = await start()
        self.choices = replies.choices
        kept = self._best(await replies.whole())
        described = Sliced(
            lambda: (json_parts(self.describe(piece) | {"index": index}) for index, piece in enumerate(kept))
        )
        return JsonReply(self._head | {"choices": described, "usage": self._usage()} | self.about_prompt())

    def _best(self, wholes: list[Piece]) -> list[Piece]:
        """Of each prompt's candidates, the `n` with the highest logprob a token."""
        count, n = self._body.candidates(), self._body.n
        if count == n:
            return wholes

        def loss(piece: Piece) -> float:
            return -sum(map(dict.__getitem__, piece.logprobs, piece.token_ids)) / max(len(piece.token_ids), 1)

        groups = (wholes[start : start + count] for start in range(0, len(wholes), count))
        return [piece for group in groups for piece in sorted(group, key=loss)[:n]]

    def _usage(self, piece: Piece | None = None) -> dict[str, Any]:
        """Of the request, where a prompt counts once however many choices it has, or of one choice so far."""
        choices = self.choices[piece.index : piece.index + 1] if piece else self.choices
        firsts = choices[:: self._body.candidates()]
        read = sum(len(choice.prompt) for choice in firsts)
        written = piece.token_count if piece else sum(choice.token_count for choice in choices)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(choice.cached_tokens for choice in firsts)},
            "completion_tokens_details": {"reasoning_tokens": sum(choice.reasoning_tokens for choice in choices)},
        }

    def _keep_alive(self) -> str:
        index = next(index for index in itertools.count() if index not in self._ended)
        return self.opening() or data_event(self.chunk(self.nothing(index)))

    def _chunk_of(self, piece: Piece) -> dict[str, Any]:
        if piece.finish_reason:
            self._ended.add(piece.index)
        chunk = self.chunk(self.describe(piece))
        return chunk | {"usage": self._usage(piece)} if self._counts_always else chunk

    async def _events(self, start: Callable[[], Awaitable[Replies]]) -> AsyncGenerator[Text, None]:
        replies = await start()
        self.choices = replies.choices
        yield self.opening()
        about = self.about_prompt()
        if self._only_text and not about:
            holes = (Piece(choice.index, 0, EventTemplate.HOLE, [], []) for choice in self.choices)
            templates = [EventTemplate(data_event(self._chunk_of(hole))) for hole in holes]
            async for pieces in replies:
                text = ""
                for piece in pieces:
                    if piece.content:
                        text += templates[piece.index](piece.content)
                    elif piece.finish_reason or piece.reasoning or piece.calls:
                        text += data_event(self._chunk_of(piece))
                yield text
        else:
            extras = itertools.chain([about], itertools.repeat({}))
            async for pieces in replies:
                yield (part for piece in pieces for part in event_parts(self._chunk_of(piece) | next(extras)))
        yield (data_event(self.chunk() | {"usage": self._usage()}) if self._counts else "") + DONE
