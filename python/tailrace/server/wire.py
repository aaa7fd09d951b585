"""JSON on the wire, whole and as a stream of events."""

import json
import secrets
from collections.abc import AsyncGenerator, Callable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tailrace.server.errors import HttpError
from tailrace.server.exchange import Exchange

DONE = "data: [DONE]\n\n"
_LEAST_LOGPROB = -9999.0

# ASCII only, since clients that split a stream into lines also split at U+2028 and its like.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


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


class Stencil:
    """An event that varies in one string, serialised once: most of a stream's events are such."""

    HOLE = new_id("hole")

    def __init__(self, event: str) -> None:
        self._before, self._after = event.split(to_json(self.HOLE))

    def __call__(self, text: str) -> str:
        return f"{self._before}{to_json(text)}{self._after}"


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(value), status, headers, "application/json")


def error_response(exchange: Exchange, error: Exception) -> Response:
    refusal = exchange.fail(error)
    return json_response(refusal.body_for(exchange.path), refusal.status, refusal.headers)


class EventStream(Response):
    """Each string from `events` is one write. If they fail midway, `failure` words the last."""

    media_type = "text/event-stream"

    def __init__(
        self, exchange: Exchange, events: AsyncGenerator[str, None], failure: Callable[[HttpError], str]
    ) -> None:
        self.status_code, self.background = 200, None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._exchange, self._events, self._failure = exchange, events, failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        last = ""
        try:
            async for text in self._events:
                if text:
                    await self._exchange.write({"type": "http.response.body", "body": text.encode(), "more_body": True})
        except Exception as error:
            last = self._failure(self._exchange.fail(error))
        finally:
            await self._events.aclose()
        await send({"type": "http.response.body", "body": last.encode()})
