"""JSON on the wire, whole and as a stream of events."""

import asyncio
import json
import secrets
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange

DONE = "data: [DONE]\n\n"
INSTANCE = secrets.token_hex(4)  # In every id, so that a proxy can tell which server holds a stored response or item.
_LEAST_LOGPROB = -9999.0
_SLICE_CHARACTERS = 2**15
_SLICE_NUMBERS = 4096

Text = str | Iterator[str]  # In parts, where it may be long.

# ASCII only, since clients that split a stream into lines also split at U+2028 and its like.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def new_id(prefix: str) -> str:
    return prefix + INSTANCE + secrets.token_hex(12)


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return max(logprob, _LEAST_LOGPROB)


def data_event(value: Any) -> str:
    return f"data: {to_json(value)}\n\n"


def named_event(name: str, /, **fields: Any) -> str:
    return f"event: {name}\n{data_event({'type': name, **fields})}"


def openai_failure(error: HttpError) -> str:
    return data_event(error.openai_body()) + DONE


def anthropic_failure(error: HttpError) -> str:
    return named_event("error", **error.anthropic_body())


def interactive_failure(error: HttpError) -> str:
    return to_json(error.openai_body()) + "\n"


class EventTemplate:
    """An event that varies in one string, serialised once: most of a stream's events are such."""

    HOLE = secrets.token_hex(16)

    def __init__(self, event: str) -> None:
        self._before, self._after = event.split(to_json(self.HOLE))

    def __call__(self, text: str) -> str:
        return f"{self._before}{to_json(text)}{self._after}"


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def error_response(exchange: Exchange, error: Exception) -> Response:
    refusal = exchange.fail(error)
    return json_response(refusal.body_for(exchange.path), refusal.status, refusal.headers)


class Sliced:
    """A JSON array that is serialised only as it is sent. At once, a long one would hold up every other request."""

    def __init__(self, elements: Callable[[], Iterable[Text]]) -> None:
        """`elements` gives the JSON of each, or of several with their commas."""
        self._elements = elements

    def parts(self) -> Iterator[str]:
        yield "["
        for place, element in enumerate(self._elements()):
            if place:
                yield ","
            yield from (element,) if isinstance(element, str) else element
        yield "]"


def sliced(numbers: list[int]) -> Sliced | list[int]:
    if len(numbers) <= _SLICE_NUMBERS:
        return numbers
    starts = range(0, len(numbers), _SLICE_NUMBERS)
    return Sliced(lambda: (to_json(numbers[start : start + _SLICE_NUMBERS])[1:-1] for start in starts))


def json_parts(value: Any) -> Iterator[str]:
    """The JSON of a value that may hold `Sliced` arrays."""
    arrays: list[Sliced] = []

    def hole(array: Sliced) -> str:
        arrays.append(array)
        return EventTemplate.HOLE

    text = json.dumps(value, separators=(",", ":"), allow_nan=False, default=hole)
    first, *rest = text.split(f'"{EventTemplate.HOLE}"')
    yield first
    for array, after in zip(arrays, rest, strict=True):
        yield from array.parts()
        yield after


def event_parts(value: Any, name: str = "") -> Iterator[str]:
    yield f"event: {name}\ndata: " if name else "data: "
    yield from json_parts(value)
    yield "\n\n"


def _slices(parts: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Each with whether more follow."""
    held: list[str] = []
    size = 0
    for part in parts:
        if size >= _SLICE_CHARACTERS:
            yield "".join(held), True
            held, size = [], 0
        held.append(part)
        size += len(part)
    yield "".join(held), False


class JsonReply(Response):
    """A whole reply that may hold `Sliced` arrays. The loop has a turn after each slice."""

    media_type = "application/json"

    def __init__(self, value: Any) -> None:
        self.status_code, self.background = 200, None
        self.init_headers()
        self._slices = _slices(json_parts(value))
        self._first = next(self._slices)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        text, more = self._first
        length = [] if more else [(b"content-length", b"%d" % len(text))]
        await send({"type": "http.response.start", "status": 200, "headers": [*self.raw_headers, *length]})
        while more:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            await asyncio.sleep(0)
            text, more = next(self._slices)
        await send({"type": "http.response.body", "body": text.encode()})


class EventStream(Response):
    """Writes what `events` gives, and `keep_alive()` when they fall silent.

    The status line goes out with the first of either, so until then a failure is an ordinary refusal. After that,
    `failure` words the last event.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        exchange: Exchange,
        events: AsyncGenerator[Text, None],
        failure: Callable[[HttpError], Text],
        keep_alive: Callable[[], Text],
    ) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._exchange, self._events, self._failure, self._keep_alive = exchange, events, failure, keep_alive
        self._begun = self._midway = False
        self._silent = False  # Since the watch last looked.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        watch = asyncio.ensure_future(self._watch())
        last: Text = ""
        try:
            async for text in self._events:
                if not isinstance(text, str):
                    await self._write_slices(text)
                elif self._begun and text:  # Once a token, so without a further call.
                    self._silent = False
                    await self._exchange.write({"type": "http.response.body", "body": text.encode(), "more_body": True})
                else:
                    await self._write(text)
        except Exception as error:
            if not self._begun:
                await error_response(self._exchange, error)(scope, receive, send)
                return
            last = self._failure(self._exchange.fail(error))
        finally:
            watch.cancel()
            await self._events.aclose()
        await self._write_slices([last] if isinstance(last, str) else last)
        await send({"type": "http.response.body", "body": b""})

    async def _write(self, text: str) -> None:
        if not text:
            return
        self._silent = False
        if not self._begun:
            self._begun = True
            await self._send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        await self._exchange.write({"type": "http.response.body", "body": text.encode(), "more_body": True})

    async def _write_slices(self, parts: Iterable[str]) -> None:
        for text, self._midway in _slices(parts):
            await self._write(text)
            if self._midway:
                await asyncio.sleep(0)

    async def _watch(self) -> None:
        while True:
            self._silent = True
            await asyncio.sleep(limits.KEEP_ALIVE_SECONDS / 2)
            if self._silent and not self._midway:
                await self._write("".join(self._keep_alive()))
