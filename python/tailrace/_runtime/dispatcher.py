"""The one thread that takes every request's updates from the engine and passes them on."""

import abc
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, Generic, Protocol, TypeVar, cast

from tailrace import _core
from tailrace._log import logger

_POLL_SECONDS = 5.0
# Logprobs made into Python objects in one turn: about a millisecond's worth, which is all that other requests wait.
_MOST_LOGPROBS = 8192


class _Outcome(Protocol):
    @property
    def finish_reason(self) -> str | None: ...


Item = TypeVar("Item", bound=_Outcome)


class Job(abc.ABC, Generic[Item]):
    """One request, and what turns its updates into items for the caller."""

    def __init__(self, index: int, request: _core.Request) -> None:
        self.index = index
        self.request = request
        self.request_id: int | None = None
        self.finished = False

    @abc.abstractmethod
    def advance(self, update: _core.Update) -> list[Item]:
        """Sets `finished` with the last item. Doing so before the engine has finished cancels the request."""

    @abc.abstractmethod
    def fail(self, code: str, message: str) -> Item:
        """The last item of a job that cannot go on."""


# Called on the dispatcher's thread, once a step at most, with the items of all the jobs that share it. It must not
# block: a blocking caller passes a queue's `put`, and an event loop a wrapper of `call_soon_threadsafe`.
Sink = Callable[[list[Item]], None]


class Dispatcher:
    def __init__(self, engine: _core.Engine | _core.PoolingEngine) -> None:
        self._engine = cast("_core.Engine", engine)  # Each job has the request that its engine takes.
        self._jobs: dict[int, tuple[Job[Any], Sink[Any]]] = {}
        self._submitting = threading.Lock()
        self._closing = False
        self._closed = threading.Event()
        self._process = os.getpid()
        self._thread = threading.Thread(target=self._run, name="tailrace-dispatcher", daemon=True)
        self._thread.start()

    def check_open(self) -> None:
        if self._process != os.getpid():
            raise _core.TailraceError("a pipeline does not survive a fork; make it in the process that uses it")
        if self._closing:
            raise _core.TailraceError("the pipeline is closed; make a new one")

    def submit(self, jobs: Sequence[Job[Item]], sink: Sink[Item]) -> None:
        self.check_open()
        with self._submitting:
            self.check_open()
            batches: list[list[int]] = []
            try:
                # No Python runs between the call and keeping its result, so Ctrl-C cannot lose the ids.
                batches.extend(map(self._engine.submit, [[job.request for job in jobs]]))
                for job, request_id in zip(jobs, batches[0], strict=True):
                    job.request_id = request_id
                    self._jobs[request_id] = job, sink
            except BaseException:
                for request_id in itertools.chain(*batches):
                    self._engine.cancel(request_id)
                raise

    def cancel(self, jobs: Sequence[Job[Any]]) -> None:
        """Takes no lock, as the garbage collector may call it anywhere, for an abandoned stream."""
        for job in jobs:
            if job.request_id is not None and not job.finished and not self._closing and self._process == os.getpid():
                self._engine.cancel(job.request_id)

    def close(self) -> None:
        if self._process != os.getpid():
            return
        self._closing = True
        try:
            self._engine.close()
        finally:
            self._closed.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        try:
            while not self._closing:
                self._dispatch(self._engine.poll(_POLL_SECONDS, _MOST_LOGPROBS))
            self._closed.wait()
            self._dispatch(self._engine.poll(0))
        finally:
            with self._submitting:
                self._closing = True
                left, self._jobs = self._jobs, {}
            for job, sink in left.values():
                _deliver(sink, [job.fail("engine_unavailable", "the pipeline closed before this request ended")])

    def _dispatch(self, updates: list[_core.Update]) -> None:
        items: dict[Sink[Any], list[Any]] = {}
        for update in updates:
            if (entry := self._jobs.get(update.request_id)) is None:
                # The engine can answer before `submit` has noted whose request it was.
                with self._submitting:
                    entry = self._jobs.get(update.request_id)
            if entry is None:
                continue
            job, sink = entry
            try:
                gained = job.advance(update)
            except Exception as error:
                logger.exception("a request failed")
                gained = [job.fail("internal_error", f"{type(error).__name__}: {error}")]
            if gained:
                items.setdefault(sink, []).extend(gained)
            if job.finished:
                del self._jobs[update.request_id]
                if update.finish_reason is None:
                    self._engine.cancel(update.request_id)
        for sink, batch in items.items():
            _deliver(sink, batch)


def _deliver(sink: Sink[Item], items: list[Item]) -> None:
    try:
        sink(items)
    except Exception:
        logger.exception("a request's results could not be delivered")
