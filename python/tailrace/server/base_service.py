"""What a server has whatever its model is for: its names, its health, and who may start."""

import time
from collections.abc import Awaitable, Callable

from starlette.requests import Request

from tailrace._core import InvalidArgumentError, TailraceError
from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace._pipeline import Pipeline
from tailrace._pooling.pooler import Pooler
from tailrace._runtime.runner import Runner
from tailrace.server.aborts import Ticket
from tailrace.server.metrics import Metrics
from tailrace.server.settings import ServerSettings
from tailrace.server.turns import Turn, Turns

_SHOWN_SETTINGS = (
    "session_len",
    "max_batch_size",
    "tp",
    "model_format",
    "cache_max_entry_count",
    "enable_prefix_caching",
)


class BaseService:
    """Only the event loop calls this."""

    def __init__(self, pipe: Pipeline, runner: Runner | Pooler, settings: ServerSettings) -> None:
        self.runner = runner
        self.names = settings.served_names() or [pipe.model_name]
        self.name = self.names[0]
        if shared := [name for name in self.names if name in self.runner.adapter_names]:
            raise InvalidArgumentError(f"the model and an adapter are both named {shared[0]!r}; rename one of them")
        self.models = [*self.names, *self.runner.adapter_names]
        self.on_new_models: Callable[[], Awaitable[None]] | None = None
        self.session_len = pipe.session_len
        self.created = int(time.time())
        self.draining = False
        config = {name: str(getattr(pipe.backend_config, name)) for name in _SHOWN_SETTINGS}
        self.metrics = Metrics(self.name, self.runner.engine, config, self.runner.adapter_names)
        self.unfinished = 0
        self.settings = settings
        self._turns = Turns(settings.max_concurrent_requests) if settings.max_concurrent_requests else None

    @staticmethod
    def of(request: Request) -> "BaseService":
        service: BaseService = request.app.state.service
        return service

    def problem(self) -> str:
        """Why no request can be answered, if that is so."""
        if self.draining:
            return "the server is shutting down"
        try:
            self.runner.dispatcher.check_open()
        except TailraceError:
            return "the engine has stopped; restart the server"
        return self.runner.engine.stats().fault

    def refusal(self) -> str:
        """Why a server that is well generates nothing for now, if that is so."""
        return self.runner.engine.refusal() if isinstance(self.runner, Runner) else ""

    def is_sleeping(self) -> bool:
        return isinstance(self.runner, Runner) and self.runner.engine.live_model.is_sleeping

    def adapter_for(self, model: str, field: str = "model") -> str:
        """The adapter that a request's `model` names; empty for the model itself."""
        if model not in self.models:
            raise HttpError(f"The model {model[:200]!r} does not exist.", field, 404, "model_not_found")
        return "" if model in self.names else model

    def _admit(self, exchange: Exchange, count: int) -> None:
        if problem := self.problem():
            raise HttpError.from_code("engine_unavailable", problem)
        running = min(self.runner.info.max_batch_size, self.settings.max_concurrent_requests or limits.PROMPTS)
        if self.unfinished and self.unfinished + count > running + self.settings.max_queued_requests:
            raise HttpError(
                f"the queue is full, with {self.unfinished} replies unfinished; try again shortly, or start the "
                "server with a larger --max-queued-requests",
                status=429,
            )

        def release() -> None:
            self.unfinished -= count

        self.unfinished += count
        exchange.cleanup.callback(release)

    async def _wait_for_turn(self, exchange: Exchange, ticket: Ticket | None) -> Turn | None:
        turn = Turn(self._turns, exchange.owner) if self._turns else None
        if turn:
            exchange.cleanup.callback(turn.give_back)
            self.metrics.held_back += 1
            try:
                await (ticket.wait_for(turn.take()) if ticket else turn.take())
            finally:
                self.metrics.held_back -= 1

        def leave() -> None:
            self.metrics.routed -= 1

        self.metrics.routed += 1
        exchange.cleanup.callback(leave)
        return turn
