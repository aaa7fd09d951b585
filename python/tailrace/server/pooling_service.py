"""The core of a server whose model gives vectors or scores."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from starlette.requests import Request

from tailrace._core import InvalidArgumentError, TailraceError
from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace._http.routing import SHORT_BODY
from tailrace._pipeline import Pipeline
from tailrace._pooling.inputs import Input, InputTooLongError, Reading
from tailrace._pooling.pooler import Pooler, Use, Vectors, generator_refusal
from tailrace.server.base_service import BaseService
from tailrace.server.settings import ServerSettings

_Result = TypeVar("_Result")
# Less work than this takes less time than handing it to a thread.
_BYTES_ON_THE_LOOP, _VALUES_ON_THE_LOOP = 1024, 4096
# A text is far less work than a reply, so this many take one place in the queue.
_TEXTS_A_PLACE = 64


class PoolingService(BaseService):
    runner: Pooler

    def __init__(self, pipe: Pipeline, pooler: Pooler, settings: ServerSettings) -> None:
        super().__init__(pipe, pooler, settings)
        # No short request waits behind a long one.
        self._pools = [ThreadPoolExecutor(4, "tailrace-prepare") for _ in range(2)]

    @staticmethod
    def serving(request: Request, model: str | None, *uses: Use) -> "PoolingService":
        """Raises unless the model has one of these uses."""
        service = BaseService.of(request)
        if model is not None:
            service.adapter_for(model)
        if not isinstance(service, PoolingService):
            raise generator_refusal(uses[0])
        refusals = [service.runner.refusal(use) for use in uses]
        if refusals[0] and all(refusals):
            raise refusals[0]
        return service

    async def answer(
        self, request: Request, inputs: Sequence[Input], reading: Reading, word: Callable[[Vectors, int], _Result]
    ) -> _Result:
        """`word` makes the reply from the model's results and the count of tokens read."""
        exchange = Exchange.of(request.scope)
        exchange.details["model"] = self.name
        shared = len(reading.query or "") + len(reading.prompt or "")
        if sum(map(len, inputs)) + shared * len(inputs) > limits.LISTED_CHARACTERS:
            raise HttpError(
                f"the texts have over {limits.LISTED_CHARACTERS} characters in all; send fewer", reading.name
            )
        self._admit(exchange, -(-len(inputs) // _TEXTS_A_PLACE))
        await self._wait_for_turn(exchange, None)
        futures: list[Future[Vectors]] = []
        is_over = False

        def feed() -> None:
            for chunk in self.runner.encoder.chunks(inputs, reading):
                futures.append(self.runner.submit(chunk.request))
                exchange.prompt_tokens += chunk.tokens
                if is_over:
                    futures[-1].cancel()
                    return

        loop, pool = asyncio.get_running_loop(), self._pools[len(exchange.body) > SHORT_BODY]
        outcome = "abort"
        try:
            if len(exchange.body) + shared * len(inputs) <= _BYTES_ON_THE_LOOP:
                feed()
            else:
                await loop.run_in_executor(pool, feed)
            parts = [await asyncio.wrap_future(future) for future in futures]

            def finish() -> _Result:
                return word(self.runner.checked(parts), exchange.prompt_tokens)

            is_small = len(inputs) * self.runner.width <= _VALUES_ON_THE_LOOP
            reply = finish() if is_small else await loop.run_in_executor(pool, finish)
            outcome = "stop"
        except TailraceError as error:
            outcome = "error"
            raise self._refusal(error, reading.name) from None
        finally:
            is_over = True
            for future in futures:
                future.cancel()
            self._count(exchange, outcome)
        return reply

    def _refusal(self, error: TailraceError, field: str) -> HttpError:
        if isinstance(error, InputTooLongError):
            return HttpError.from_code("context_length_exceeded", str(error), field)
        if isinstance(error, InvalidArgumentError):
            return HttpError(str(error), field if str(error).startswith(field) else None)
        problem = self.problem()
        return HttpError.from_code("engine_unavailable" if problem else "internal_error", problem or str(error))

    def _count(self, exchange: Exchange, outcome: str) -> None:
        self.metrics.finished[outcome] += 1
        self.metrics.prompt_tokens += exchange.prompt_tokens
        if outcome == "stop":
            self.metrics.request_prompt_tokens.observe(exchange.prompt_tokens)
            self.metrics.e2e_request_latency_seconds.observe(time.perf_counter() - exchange.arrival)
