"""The core that every protocol for generating text shares."""

import asyncio
import bisect
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

from starlette.requests import Request

from tailrace._core import TailraceError
from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace._http.routing import SHORT_BODY, has_many_values
from tailrace._http.wire import to_json
from tailrace._pipeline import Pipeline
from tailrace._pooling.pooler import Pooler
from tailrace._runtime.runner import Runner
from tailrace.server.aborts import Aborts
from tailrace.server.base_service import BaseService
from tailrace.server.changes import Changes
from tailrace.server.generate_params import GenerateParams
from tailrace.server.preparer import Preparer
from tailrace.server.replies import Choice, Relay, Replies
from tailrace.server.routes.fields import Prompted
from tailrace.server.settings import ServerSettings
from tailrace.server.stored import StoredResponses
from tailrace.server.turns import Turn

SessionKey = tuple[str, int]  # The owner and the session's id.
_Result = TypeVar("_Result")
_GRAMMAR_CLASSES = (0, 2**11, 2**14)  # In characters.


def namespace(owner: str, salts: Sequence[str]) -> str:
    """Requests share cached pages and stored responses only within one."""
    return hashlib.sha256(to_json([owner, *salts]).encode()).hexdigest() if any(salts) else owner


class Service(BaseService):
    """Of a model that generates text."""

    runner: Runner

    def __init__(self, pipe: Pipeline, settings: ServerSettings) -> None:
        super().__init__(pipe, pipe._runner, settings)
        self.aborts = Aborts()
        self.changes = Changes(pipe, self._follow_adapters)
        self.stored = StoredResponses()
        self._preparer = Preparer(self.runner, settings)
        self.check_ids = self._preparer.check_ids
        self._image_turns = asyncio.Semaphore(limits.IMAGE_REQUESTS)
        self._in_session: dict[SessionKey, Replies | None] = {}
        self._pools: dict[tuple[bool, bool, bool, int], ThreadPoolExecutor] = {}
        self._callers = itertools.count(2**40)

    @staticmethod
    def of(request: Request) -> "Service":
        service = BaseService.of(request)
        if isinstance(service.runner, Pooler) and (refusal := service.runner.refusal("generate")):
            raise refusal
        return cast("Service", service)

    @functools.cached_property
    def _relay(self) -> Relay:
        return Relay(self.metrics)

    async def _follow_adapters(self) -> None:
        adapters = self.runner.adapter_names
        if self.models != [*self.names, *adapters]:
            self.models[:] = [*self.names, *adapters]  # In place, as the heartbeats to a proxy read this list.
            self.metrics.keep_adapters(adapters)
            if self.on_new_models:
                await self.on_new_models()

    def adapter_of(self, body: Prompted) -> str:
        """As `adapter_for`, where `adapter_name` may name it too."""
        by_model = "" if body.model is None else self.adapter_for(body.model)
        by_name = self.adapter_for(body.adapter_name, "adapter_name") if body.adapter_name else by_model
        if by_model and by_model != by_name:
            raise HttpError(f"model is {by_model!r}, but adapter_name names another; give one of them", "adapter_name")
        return by_name

    async def encode(self, request: Request, params: GenerateParams) -> list[list[int]]:
        exchange = Exchange.of(request.scope)
        self._admit(exchange, 1)
        return await self._off_the_loop(request, params, functools.partial(self._preparer.encode, params))

    async def start(self, request: Request, params: GenerateParams, adapter: str = "") -> Replies:
        """Returns once the engine has accepted the request. Whatever ends the exchange cancels what is left of it."""
        exchange = Exchange.of(request.scope)
        exchange.details |= {"model": self.name} | ({"adapter": adapter} if adapter else {})
        count = len(params.prompts) * params.n
        if count > limits.PROMPTS:
            raise HttpError(f"n times the prompts is {count} replies; ask for at most {limits.PROMPTS}", "n")
        self._admit(exchange, count)
        if reason := self.refusal():
            raise HttpError.from_code("engine_unavailable", reason)
        key = exchange.owner, params.session_id
        if params.session_id != -1:
            if key in self._in_session:
                raise HttpError(
                    f"session_id {params.session_id} is in use; wait for its reply, or use -1", "session_id"
                )
            self._in_session[key] = None
            exchange.cleanup.callback(self._in_session.pop, key)
        ticket = self.aborts.enter(exchange, params.session_id) if self.settings.enable_abort_handling else None
        turn = await self._wait_for_turn(exchange, ticket)
        if params.has_images:
            await self._image_turns.acquire()
            exchange.cleanup.callback(self._image_turns.release)

        prepare = functools.partial(self._preparer.choices, params, namespace(exchange.owner, params.salts), adapter)
        choices = await self._off_the_loop(request, params, prepare)
        exchange.prompt_tokens = sum(len(choice.prompt) for choice in choices[:: params.n])
        replies = Replies(exchange, choices, params.field, adapter, self.problem)
        exchange.cleanup.callback(replies.report, params.n)
        if key in self._in_session:
            self._in_session[key] = replies
        exchange.cleanup.callback(self.runner.dispatcher.cancel, choices)
        feeding = None
        if ticket and ticket.aborted:
            self._abort(replies, None)
        elif turn and count > self.runner.info.max_batch_size and not self.changes.are_under_way:
            feeding = asyncio.ensure_future(self._submit_in_turns(replies, turn))
            exchange.cleanup.callback(feeding.cancel)
            submit_rest = functools.partial(self._submit_rest, replies, feeding)
            self.changes.before.add(submit_rest)
            exchange.cleanup.callback(self.changes.before.discard, submit_rest)
        else:
            self._submit(choices)
        if ticket:
            ticket.on_abort = functools.partial(self._abort, replies, feeding)
        await replies.begin()
        return replies

    def _abort(self, replies: Replies, feeding: asyncio.Future[None] | None) -> None:
        replies.cancelled = True
        if feeding:
            feeding.cancel()
        self.runner.dispatcher.cancel(replies.choices)
        self._relay([choice.abort() for choice in replies.choices if choice.request_id is None and not choice.finished])

    def _submit_rest(self, replies: Replies, feeding: asyncio.Future[None]) -> None:
        """The engine must have a whole list before a change, or its replies would come from two models."""
        feeding.cancel()
        if rest := [choice for choice in replies.choices if choice.request_id is None and not choice.finished]:
            self._submit_part(replies, rest)

    def _submit_part(self, replies: Replies, part: list[Choice]) -> bool:
        """False if the engine refuses it, which fails the list."""
        try:
            self._submit(part)
        except HttpError as error:
            self._relay([part[0].fail("engine_unavailable", str(error))])
            return False
        if replies.cancelled:
            self.runner.dispatcher.cancel(part)
        return True

    def _submit(self, choices: list[Choice]) -> None:
        try:
            self.runner.dispatcher.submit(choices, self._relay)
        except TailraceError as error:
            raise HttpError.from_code("engine_unavailable", self.problem() or str(error)) from None

    async def _submit_in_turns(self, replies: Replies, turn: Turn) -> None:
        """A long list keeps one batch running. If others wait, it lets that end and goes to the back of the queue."""
        choices, size, caller = replies.choices, self.runner.info.max_batch_size, next(self._callers)
        for choice in choices:
            choice.request.caller = caller
        submitted = running = 0
        ended = asyncio.Event()

        def count_end() -> None:
            nonlocal running
            running -= 1
            ended.set()

        replies.on_end = count_end
        while submitted < len(choices):
            if submitted and turn.is_wanted and not running:
                turn.give_back()
                await turn.take()
            if not running or not turn.is_wanted:
                batch = choices[submitted : submitted + size - running]
                if not self._submit_part(replies, batch):
                    return
                submitted, running = submitted + len(batch), running + len(batch)
            ended.clear()
            await ended.wait()

    def cancel(self, key: SessionKey) -> None:
        if replies := self._in_session.get(key):
            replies.cancelled = True
            self.runner.dispatcher.cancel(replies.choices)

    def _pool(self, request: Request, params: GenerateParams) -> ThreadPoolExecutor:
        """Work waits only behind its like: no short prompt behind a long one, no small grammar behind a large one, and
        nothing behind a download."""
        is_long = len(Exchange.of(request.scope).body) > SHORT_BODY or params.has_history or params.session_id != -1
        is_long |= bool(params.config.get("bad_words"))  # Each is looked for in the whole vocabulary.
        grammar_class = bisect.bisect_left(_GRAMMAR_CLASSES, params.grammar_characters)
        kind = params.has_images, is_long and not params.has_images, has_many_values(request), grammar_class
        if kind not in self._pools:
            threads = (
                2 if grammar_class > 1 or has_many_values(request) else 32 if params.has_images else 4 if is_long else 2
            )
            self._pools[kind] = ThreadPoolExecutor(threads, "tailrace-prepare")
        return self._pools[kind]

    async def _off_the_loop(self, request: Request, params: GenerateParams, work: Callable[[], _Result]) -> _Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pool(request, params), work)
        except TailraceError:
            if problem := self.problem():
                raise HttpError.from_code("engine_unavailable", problem) from None
            raise
