"""The core that every protocol shares: who may start, and when."""

import asyncio
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from tailrace._core import InvalidArgumentError, TailraceError
from tailrace._pipeline import Pipeline
from tailrace.server import limits
from tailrace.server.errors import HttpError
from tailrace.server.exchange import Exchange
from tailrace.server.metrics import Metrics
from tailrace.server.orders import Order, Preparer
from tailrace.server.replies import Relay, Replies
from tailrace.server.settings import ServerSettings

SessionKey = tuple[str, int]  # The owner and the session's id.
_Result = TypeVar("_Result")
_SHORT_BODY = 2**15
_SHOWN_SETTINGS = (
    "session_len",
    "max_batch_size",
    "tp",
    "model_format",
    "cache_max_entry_count",
    "enable_prefix_caching",
)


class Service:
    """Only the event loop calls this."""

    def __init__(self, pipe: Pipeline, settings: ServerSettings) -> None:
        self.runner = pipe._runner
        self.name = settings.served_name or pipe.model_name
        if self.name in self.runner.adapter_names:
            raise InvalidArgumentError(f"the model and an adapter are both named {self.name!r}; rename one of them")
        self.models = [self.name, *self.runner.adapter_names]
        self.session_len = pipe.session_len
        self.created = int(time.time())
        self.draining = False
        config = {name: str(getattr(pipe.backend_config, name)) for name in _SHOWN_SETTINGS}
        self.metrics = Metrics(self.name, self.runner.engine, config)
        self._preparer = Preparer(self.runner, settings)
        self._settings = settings
        self._turns = asyncio.Semaphore(settings.max_concurrent_requests) if settings.max_concurrent_requests else None
        self._image_turns = asyncio.Semaphore(limits.IMAGE_REQUESTS)
        self.unfinished = 0
        self._in_session: dict[SessionKey, Replies | None] = {}
        # Apart, so that a short prompt never waits behind a long one, nor either behind a download.
        self._short, self._long, self._images = (
            ThreadPoolExecutor(threads, f"tailrace-{name}")
            for name, threads in (("short", 2), ("long", 4), ("images", 32))
        )

    @staticmethod
    def of(request: Request) -> "Service":
        service: Service = request.app.state.service
        return service

    @functools.cached_property
    def _relay(self) -> Relay:
        return Relay(self.runner.engine, self.metrics)

    def problem(self) -> str:
        """Why no request can be answered, if that is so."""
        if self.draining:
            return "the server is shutting down"
        try:
            self.runner.dispatcher.check_open()
        except TailraceError:
            return "the engine has stopped; restart the server"
        return self.runner.engine.stats().fault

    def adapter_for(self, model: str, field: str = "model") -> str:
        """The adapter that a request's `model` names; empty for the model itself."""
        if model not in self.models:
            raise HttpError(f"The model {model[:200]!r} does not exist.", field, 404, "model_not_found")
        return "" if model == self.name else model

    async def encode(self, request: Request, order: Order) -> list[list[int]]:
        exchange = Exchange.of(request.scope)
        self._admit(exchange, 1)
        return await self._off_the_loop(exchange, order, functools.partial(self._preparer.encode, order))

    async def start(self, request: Request, order: Order, adapter: str = "") -> Replies:
        """Returns once the engine has accepted the order. Whatever ends the exchange cancels what is left of it."""
        exchange = Exchange.of(request.scope)
        count = len(order.prompts) * order.n
        if count > limits.PROMPTS:
            raise HttpError(f"n times the prompts is {count} replies; ask for at most {limits.PROMPTS}", "n")
        self._admit(exchange, count)
        key = exchange.owner, order.session_id
        if order.session_id != -1:
            if key in self._in_session:
                raise HttpError(f"session_id {order.session_id} is in use; wait for its reply, or use -1", "session_id")
            self._in_session[key] = None
            exchange.cleanup.callback(self._in_session.pop, key)
        await self._wait_for_turn(exchange)
        if order.has_images():
            await self._image_turns.acquire()
            exchange.cleanup.callback(self._image_turns.release)

        prepare = functools.partial(self._preparer.choices, order, exchange.owner, adapter)
        choices = await self._off_the_loop(exchange, order, prepare)
        exchange.prompt_tokens = sum(len(choice.prompt) for choice in choices[:: order.n])
        replies = Replies(exchange, choices, order.field)
        if key in self._in_session:
            self._in_session[key] = replies
        try:
            self.runner.dispatcher.submit(choices, self._relay)
        except TailraceError as error:
            raise HttpError.from_code("engine_unavailable", self.problem() or str(error)) from None
        exchange.cleanup.callback(self.runner.dispatcher.cancel, choices)
        await replies.begin()
        return replies

    def cancel(self, key: SessionKey) -> None:
        if replies := self._in_session.get(key):
            replies.cancelled = True
            self.runner.dispatcher.cancel(replies.choices)

    def _admit(self, exchange: Exchange, count: int) -> None:
        if problem := self.problem():
            raise HttpError.from_code("engine_unavailable", problem)
        running = min(self.runner.info.max_batch_size, self._settings.max_concurrent_requests or limits.PROMPTS)
        if self.unfinished and self.unfinished + count > running + self._settings.max_queued_requests:
            raise HttpError(
                f"the queue is full, with {self.unfinished} replies unfinished; try again shortly, or start the "
                "server with a larger --max-queued-requests",
                status=429,
            )

        def release() -> None:
            self.unfinished -= count

        self.unfinished += count
        exchange.cleanup.callback(release)

    async def _wait_for_turn(self, exchange: Exchange) -> None:
        if self._turns:
            self.metrics.held_back += 1
            try:
                await self._turns.acquire()
            finally:
                self.metrics.held_back -= 1
            exchange.cleanup.callback(self._turns.release)

        def leave() -> None:
            self.metrics.routed -= 1

        self.metrics.routed += 1
        exchange.cleanup.callback(leave)

    async def _off_the_loop(self, exchange: Exchange, order: Order, work: Callable[[], _Result]) -> _Result:
        has_grammar = order.tools or order.config.get("response_format")
        is_long = len(exchange.body) > _SHORT_BODY or has_grammar or order.session_id != -1
        pool = self._images if order.has_images() else self._long if is_long else self._short
        try:
            return await asyncio.get_running_loop().run_in_executor(pool, work)
        except TailraceError:
            if problem := self.problem():
                raise HttpError.from_code("engine_unavailable", problem) from None
            raise
