"""Streams many requests at an OpenAI server and times them.

While a reply arrives, its bytes are only stamped and kept, on a bare connection, so that one process outpaces a GPU.
"""

import asyncio
import dataclasses
import itertools
import json
import random
import re
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import httptools
from tqdm import tqdm

from tailrace._core import TailraceError
from tailrace._http.listening import allow_many_connections
from tailrace._http.upstream import address_of
from tailrace.server.api_client import get_model_list, get_text

_Chunks = list[tuple[float, bytes]]
_ACCEPTED_DRAFTS = re.compile(
    r"^\w+:spec_decode_num_accepted_tokens_total(?:\{.*\})? (\d+(?:\.\d+)?(?:e\+\d+)?)$", re.M
)


class Turn(NamedTuple):
    pause: float  # Seconds after the reply before it.
    message: str


class Task(NamedTuple):
    prompt: str
    max_tokens: int
    later_turns: tuple[Turn, ...] = ()


class Target:
    def __init__(
        self,
        url: str,
        model: str | None = None,
        api_key: str | None = None,
        chat: bool = False,
        ignore_eos: bool = True,
        timeout: float = 600,
    ) -> None:
        root = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self.address = address_of(root)
        self.timeout = timeout
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        model = model or next(iter(get_model_list(f"{root}/v1/models", headers) or ()), None)
        if model is None:
            raise TailraceError(f"{root}/v1/models lists no model; check --api-key, or pass --model")
        self._metrics = f"{root}/metrics", dict(headers)
        self._chat = chat
        self._fields = {"model": model, "temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        self._fields |= {"ignore_eos": True} if ignore_eos else {}
        headers |= {"Host": self.address.authority, "Content-Type": "application/json"}
        self._head = f"POST {self.address.root}/v1/{'chat/' * chat}completions HTTP/1.1\r\n"
        self._head += "".join(f"{name}: {value}\r\n" for name, value in headers.items())

    def accepted_drafts(self) -> float:
        """So far, by LMDeploy's or vLLM's metrics. It is 0 for a server that shows none."""
        counts = _ACCEPTED_DRAFTS.findall(get_text(*self._metrics) or "")
        return sum(map(float, counts))

    def request(self, task: Task, later: Sequence[str] = ()) -> bytes:
        """`later` is the conversation after the task's prompt: a reply, a message, and so on."""
        texts, roles = [task.prompt, *later], itertools.cycle(("user", "assistant"))
        prompt: dict[str, Any] = {"prompt": "".join(texts) if later else task.prompt}
        if self._chat:
            prompt = {"messages": [{"role": next(roles), "content": text} for text in texts]}
        body = json.dumps(self._fields | prompt | {"max_tokens": task.max_tokens})
        return f"{self._head}Content-Length: {len(body)}\r\n\r\n{body}".encode()


class _Connection(asyncio.Protocol):
    """The `on_` methods are httptools' callbacks."""

    def __init__(self) -> None:
        self.reusable = True
        self._parser = httptools.HttpResponseParser(self)
        self._chunks: _Chunks = []
        self._ended: asyncio.Future[None] | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast("asyncio.Transport", transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError:
            self.transport.abort()

    def on_body(self, data: bytes) -> None:
        self._chunks.append((time.perf_counter(), data))

    def on_message_complete(self) -> None:
        self.reusable = self.reusable and self._parser.should_keep_alive()
        if self._ended and not self._ended.done():
            self._ended.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        self.reusable = False
        self.on_message_complete()

    async def exchange(self, request: bytes) -> _Chunks:
        self._chunks, self._ended = [], asyncio.get_running_loop().create_future()
        self.transport.write(request)
        await self._ended
        if (status := self._parser.get_status_code()) not in (0, 200):
            raise ValueError(
                f"status {status}: {b''.join(data for _, data in self._chunks)[:300].decode(errors='replace')}"
            )
        return self._chunks


@dataclasses.dataclass
class _Timing:
    start: float
    arrivals: list[float] = dataclasses.field(default_factory=list)  # Of the events that held text.
    end: float = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


def _read_reply(start: float, chunks: _Chunks) -> tuple[_Timing, str]:
    timing, unfinished, pieces = _Timing(start), b"", []
    usage: dict[str, Any] = {}
    for moment, data in chunks:
        *lines, unfinished = (unfinished + data).split(b"\n")
        for line in lines:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
            if event.get("error"):
                raise ValueError(f"the stream failed: {event['error']}")
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                delta = choice.get("delta") or {}
                pieces.append(choice.get("text") or delta.get("content") or "")
                if pieces[-1] or delta.get("reasoning_content") or delta.get("reasoning"):
                    timing.arrivals.append(moment)
                if choice.get("finish_reason"):
                    timing.end = moment
    if not timing.end:
        raise ValueError("the stream ended without a finish_reason")
    timing.input_tokens = usage.get("prompt_tokens", 0)
    timing.output_tokens = usage.get("completion_tokens", len(timing.arrivals))
    timing.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return timing, "".join(pieces)


async def _run(target: Target, requests: list[tuple[float, Task, bytes]], concurrency: int) -> list[_Timing | str]:
    """Each task comes with the second at which it is due, and its first request.

    A failure gives its reason in place of a timing, and ends its conversation.
    """
    loop, began = asyncio.get_running_loop(), time.perf_counter()
    waiting = iter(requests)
    outcomes: list[_Timing | str] = []

    async def client() -> None:
        connection: _Connection | None = None

        async def send(request: bytes) -> _Chunks:
            nonlocal connection
            if connection is None or not connection.reusable:
                host, port, tls = target.address[:3]
                _, connection = await loop.create_connection(_Connection, host, port, ssl=tls or None)
            return await connection.exchange(request)

        async def ask(start: float, request: bytes) -> str:
            timing, reply = _read_reply(start, await asyncio.wait_for(send(request), target.timeout))
            outcomes.append(timing)
            progress.update()
            return reply

        for due, task, request in waiting:
            await asyncio.sleep(max(began + due - time.perf_counter(), 0))
            # At a set rate, the wait for a free client counts too: a user would have felt it.
            start = began + due if due else time.perf_counter()
            try:
                texts = [await ask(start, request)]
                for turn in task.later_turns:
                    await asyncio.sleep(turn.pause)
                    texts.append(turn.message)
                    next_request = target.request(task, texts)
                    texts.append(await ask(time.perf_counter(), next_request))
            except (OSError, ValueError, AttributeError, TypeError, asyncio.TimeoutError) as error:
                outcomes.append(str(error) or f"no answer in {target.timeout:g} s")
                if connection:
                    connection.transport.abort()
                connection = None
                progress.update()
        if connection:
            connection.transport.close()

    turns = sum(1 + len(task.later_turns) for _, task, _ in requests)
    with tqdm(total=turns, unit="request", leave=False, disable=None) as progress:
        await asyncio.gather(*(client() for _ in range(min(concurrency, len(requests)))))
    return outcomes


def _spread(seconds: list[float]) -> dict[str, float]:
    if not seconds:
        return {}
    ordered = sorted(seconds)
    ranks = {f"p{percent}": ordered[(len(ordered) * percent + 99) // 100 - 1] for percent in (50, 75, 95, 99)}
    return {name: 1000 * value for name, value in ({"mean": statistics.fmean(ordered)} | ranks).items()}


def measure(
    target: Target, tasks: list[Task], concurrency: int, rate: float | None = None, rng: random.Random | None = None
) -> tuple[dict[str, Any], list[str]]:
    """The figures, and why each failed request did."""
    allow_many_connections()
    rng = rng or random.Random()
    due = itertools.accumulate(rng.expovariate(rate) if rate else 0.0 for _ in tasks)
    requests = list(zip(due, tasks, map(target.request, tasks), strict=True))
    began = time.perf_counter()
    outcomes = asyncio.run(_run(target, requests, concurrency))
    timings = [outcome for outcome in outcomes if isinstance(outcome, _Timing)]
    seconds = time.perf_counter() - began
    read, written = sum(each.input_tokens for each in timings), sum(each.output_tokens for each in timings)
    spoken = [each for each in timings if each.arrivals]
    figures = {
        "requests": len(timings),
        "failed": len(outcomes) - len(timings),
        "seconds": seconds,
        "input_tokens": read,
        "cached_input_tokens": sum(each.cached_tokens for each in timings),
        "output_tokens": written,
        "requests_per_second": len(timings) / seconds,
        "input_tokens_per_second": read / seconds,
        "output_tokens_per_second": written / seconds,
        "first_token_ms": _spread([each.arrivals[0] - each.start for each in spoken]),
        "inter_token_ms": _spread([b - a for each in spoken for a, b in itertools.pairwise(each.arrivals)]),
        "per_output_token_ms": _spread(
            [(each.end - each.arrivals[0]) / (each.output_tokens - 1) for each in spoken if each.output_tokens > 1]
        ),
        "request_ms": _spread([each.end - each.start for each in timings]),
    }
    return figures, [outcome for outcome in outcomes if isinstance(outcome, str)]
