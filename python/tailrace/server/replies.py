"""From the dispatcher's thread to the event loop, which is woken once a step for all requests together."""

import asyncio
import collections
import contextlib
import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any, Literal

from tailrace import _core
from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace._response import Response
from tailrace._runtime.dispatcher import Job
from tailrace._runtime.generation import Generation
from tailrace.server.metrics import Metrics
from tailrace.text.reply_parser import ReplyParser
from tailrace.text.tools import ToolCall, joined_calls

_MOST_AT_ONCE = 256  # Of a backlog's items, before the loop has a turn.


@dataclasses.dataclass(slots=True)
class Piece:
    """What a choice has gained. In a stream it is of one `kind`, and a last piece has only a `finish_reason`."""

    index: int
    token_count: int  # So far.
    content: str
    token_ids: list[int]
    logprobs: list[dict[int, float]]
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()  # In a stream, fragments of them.
    finish_reason: str | None = None
    kind: str = "content"  # Or reasoning, or calls, or empty while the parser has yet to place the tokens.
    routed_experts: Any = None  # Comes with the `finish_reason`.

    def extend(self, later: "Piece") -> None:
        self.token_count, self.finish_reason, self.kind = later.token_count, later.finish_reason, later.kind
        self.routed_experts = later.routed_experts
        self.content += later.content
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.reasoning += later.reasoning
        if later.calls:
            self.calls = joined_calls([*self.calls, *later.calls])


class Choice(Job["Choice"]):
    """One reply. The dispatcher's item is the choice itself, which by then has left its news with `replies`."""

    def __init__(self, generation: Generation, prompt: list[int], parser: ReplyParser | None) -> None:
        super().__init__(generation.index, generation.request)
        self.generation, self.prompt, self.parser = generation, prompt, parser
        self.replies: Replies | None = None  # Until the end has been counted.
        self.finish_reason: str | None = None
        self.token_count = self.cached_tokens = self.reasoning_tokens = 0
        self.prompt_logprobs: list[dict[int, float]] = []  # For each token after the first.
        self.first_step = self.first_token = self.last_token = 0.0
        self.counted = 0

    def advance(self, update: _core.Update) -> list["Choice"]:
        if not self.first_step:
            self.first_step = time.perf_counter() - update.running_seconds
        if not self.token_count:
            likeliest = update.prompt_top_logprobs
            for place, logprob in enumerate(update.prompt_logprobs):
                token = self.prompt[len(self.prompt_logprobs) + 1]
                self.prompt_logprobs.append((likeliest[place] if likeliest else {}) | {token: logprob})
        return self._leave(self.generation.advance(update))

    def fail(self, code: str, message: str) -> "Choice":
        self._leave([self.generation.fail(code, message)])
        return self

    def abort(self) -> "Choice":
        """For one that the engine was never given."""
        self._leave([self.generation.abort()])
        return self

    def _leave(self, responses: list[Response]) -> list["Choice"]:
        if not responses or self.replies is None:
            return []
        last = responses[-1]
        self.token_count, self.cached_tokens = last.generate_token_len, last.cached_tokens
        self.replies.inbox += responses
        self.finished, self.finish_reason = self.generation.finished, last.finish_reason
        return [self]

    def pieces(self, response: Response) -> list[Piece]:
        reason: str | None = response.finish_reason
        count, logprobs = response.generate_token_len, response.logprobs or []
        if parser := self.parser:
            is_whole = reason == "stop" and not self.generation.was_cut
            pieces = self._parsed(parser, response, None if reason is None else "stop" if is_whole else "length")
            pieces[0].token_ids, pieces[0].logprobs = response.token_ids, logprobs
            reason = "tool_calls" if is_whole and parser.call_count else reason
        else:
            pieces = [Piece(self.index, count, response.text, response.token_ids, logprobs)]
        if reason is None:
            return pieces
        gained = [piece for piece in pieces if piece.content or piece.reasoning or piece.calls or piece.token_ids]
        return [
            *gained,
            Piece(self.index, count, "", [], [], finish_reason=reason, routed_experts=response.routed_experts),
        ]

    def _parsed(self, parser: ReplyParser, response: Response, finish: Literal["stop", "length"] | None) -> list[Piece]:
        index, count, was_reasoning = self.index, response.generate_token_len, parser.in_reasoning
        pieces = []
        for delta in parser.feed(response.text, finish):
            if delta.reasoning:
                pieces.append(Piece(index, count, "", [], [], delta.reasoning, kind="reasoning"))
            if delta.content:
                pieces.append(Piece(index, count, delta.content, [], []))
            if delta.calls:
                pieces.append(Piece(index, count, "", [], [], calls=delta.calls, kind="calls"))
        if reasons := was_reasoning or parser.in_reasoning:
            self.reasoning_tokens += len(response.token_ids)
        return pieces or [Piece(index, count, "", [], [], kind="reasoning" if reasons else "")]


class Replies:
    """One HTTP request's choices. Iterating gives what they have gained: the more, the busier the server is."""

    def __init__(
        self, exchange: Exchange, choices: list[Choice], field: str, adapter: str, problem: Callable[[], str]
    ) -> None:
        """`problem` tells an abort by a server that is ending from one by a sleep."""
        self._problem = problem
        self.exchange, self.adapter = exchange, adapter
        self.choices = choices
        self.inbox: collections.deque[Response] = collections.deque()
        self.cancelled = False  # By request, so that an abort is no error.
        self.waiter: asyncio.Future[None] | None = None
        self.on_end: Callable[[], None] | None = None  # Called as each choice ends.
        self._field = field
        self._running = len(choices)
        self._ready: list[Piece] = []
        for choice in choices:
            choice.replies = self

    def report(self, choices_per_prompt: int) -> None:
        """Gives the log and the span their figures, once the request has ended."""
        details, arrival = self.exchange.details, self.exchange.arrival
        details["cached_tokens"] = sum(choice.cached_tokens for choice in self.choices[::choices_per_prompt])
        for name, times in (
            ("queue_seconds", [choice.first_step for choice in self.choices if choice.counted]),
            ("first_token_seconds", [choice.first_token for choice in self.choices if choice.counted]),
        ):
            if times:
                details[name] = round(min(times) - arrival, 4)

    async def begin(self) -> None:
        """Waits for the first news, so that a request that the engine refuses still gets its status."""
        self._ready = await anext(self)

    def __aiter__(self) -> "Replies":
        return self

    async def __anext__(self) -> list[Piece]:
        if self._ready:
            pieces, self._ready = self._ready, []
            return pieces
        if not self._running:
            raise StopAsyncIteration
        if self.inbox:  # A reply that is behind must still give the loop its turns.
            await asyncio.sleep(0)
        while not self.inbox:
            self.waiter = asyncio.get_running_loop().create_future()
            await self.waiter
        pieces = []
        growing: dict[int, Piece] = {}
        for _ in range(min(len(self.inbox), _MOST_AT_ONCE)):
            for piece in self._pieces(self.inbox.popleft()):
                earlier = growing.get(piece.index)
                if earlier is None or earlier.kind not in ("", piece.kind) or piece.finish_reason:
                    growing[piece.index] = piece
                    pieces.append(piece)
                else:
                    earlier.extend(piece)
        return pieces

    def _pieces(self, response: Response) -> list[Piece]:
        if reason := response.finish_reason:
            self._running -= 1
            if reason == "error":
                raise HttpError.from_code(response.error_code or "", response.error_message or "", self._field)
            if reason == "abort" and not self.cancelled and self._problem():
                raise HttpError.from_code("engine_unavailable", "the server shut down before this reply ended")
        return self.choices[response.index].pieces(response)

    async def whole(self) -> list[Piece]:
        """One piece for each choice."""
        wholes = [Piece(choice.index, 0, "", [], []) for choice in self.choices]
        async for pieces in self:
            for piece in pieces:
                wholes[piece.index].extend(piece)
        return wholes


class Relay:
    """The one sink of every choice. On the loop, it keeps the metrics and wakes each request that has news."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._loop = asyncio.get_running_loop()

    def __call__(self, choices: list[Choice]) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._hand_out, choices)

    def _hand_out(self, choices: list[Choice]) -> None:
        now = time.perf_counter()
        for choice in choices:
            if (replies := choice.replies) is None:
                continue
            ended = choice.finish_reason  # Read first, as the dispatcher sets it last.
            if gained := choice.token_count - choice.counted:
                self._count_tokens(choice, replies.exchange, gained, now)
            if ended:
                choice.replies = None
                self._count_end(choice, ended, replies.exchange.arrival, now)
                self._count_for_adapter(choice, ended, replies, now)
                if replies.on_end:
                    replies.on_end()
            if replies.waiter and not replies.waiter.done():
                replies.waiter.set_result(None)

    def _count_tokens(self, choice: Choice, exchange: Exchange, gained: int, now: float) -> None:
        metrics = self._metrics
        if choice.counted:
            metrics.iter_token_latency.observe((now - choice.last_token) / gained, gained)
        else:
            choice.first_token = now
            metrics.time_to_first_token_seconds.observe(now - exchange.arrival)
            metrics.iter_token_latency.observe(0, gained - 1)  # These came with the first.
            metrics.prompt_tokens += len(choice.prompt)
            metrics.cached_tokens += choice.cached_tokens
        choice.last_token = now
        choice.counted += gained
        exchange.completion_tokens += gained
        metrics.generation_tokens += gained

    def _count_end(self, choice: Choice, reason: str, arrival: float, now: float) -> None:
        metrics = self._metrics
        metrics.finished[reason] += 1
        if reason not in ("stop", "length"):
            return
        if not choice.counted:
            self._count_empty(choice, now)
        metrics.request_prompt_tokens.observe(len(choice.prompt))
        metrics.request_generation_tokens.observe(choice.counted)
        metrics.request_cached_tokens.observe(choice.cached_tokens)
        metrics.request_cache_hit_ratio.observe(choice.cached_tokens / len(choice.prompt))
        metrics.e2e_request_latency_seconds.observe(now - arrival)
        metrics.request_queue_time_seconds.observe(choice.first_step - arrival)
        metrics.request_inference_time_seconds.observe(now - choice.first_step)
        metrics.request_prefill_time_seconds.observe(choice.first_token - choice.first_step)
        metrics.request_decode_time_seconds.observe(now - choice.first_token)
        if choice.counted > 1:
            metrics.time_per_output_token_seconds.observe(
                (choice.last_token - choice.first_token) / (choice.counted - 1)
            )

    def _count_for_adapter(self, choice: Choice, reason: str, replies: Replies, now: float) -> None:
        metrics, arrival = self._metrics.adapters.get(replies.adapter), replies.exchange.arrival
        if metrics is None:  # It was unloaded under the request.
            return
        metrics.finished[reason] += 1
        if choice.first_token:
            metrics.prompt_tokens += len(choice.prompt)
            metrics.generation_tokens += choice.counted
        if choice.counted:
            metrics.time_to_first_token_seconds.observe(choice.first_token - arrival)
        if reason in ("stop", "length"):
            metrics.e2e_request_latency_seconds.observe(now - arrival)

    def _count_empty(self, choice: Choice, now: float) -> None:
        choice.first_token = now
        self._metrics.prompt_tokens += len(choice.prompt)
        self._metrics.cached_tokens += choice.cached_tokens
