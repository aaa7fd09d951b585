"""Prompts with images reach the engine one by one, each from its own thread, so that none holds up another."""

import collections
import threading
from collections.abc import Callable, Sequence

from tailrace import _core
from tailrace._log import logger
from tailrace._response import Response
from tailrace._runtime.dispatcher import Dispatcher, Sink
from tailrace._runtime.generation import Generation
from tailrace.text.prompts import EncodedPrompt

# Of one batch. Each holds its pixels, tens of megabytes at most, until it ends.
_MOST_UNDER_WAY = 64

Encode = Callable[[], EncodedPrompt | _core.TailraceError]


def once(encode: Encode) -> Encode:
    """For a prompt with several replies, whose threads must not each fetch its images."""
    lock = threading.Lock()
    results: list[EncodedPrompt | _core.TailraceError] = []

    def shared() -> EncodedPrompt | _core.TailraceError:
        with lock:
            if not results:
                results.append(encode())
        return results[0]

    return shared


class LatePrompts:
    def __init__(self, dispatcher: Dispatcher, prompts: Sequence[tuple[Generation, Encode]]) -> None:
        self._jobs = [job for job, _ in prompts]
        self._dispatcher = dispatcher
        self._queued = collections.deque(prompts)
        # Whoever takes a job out of here must end it or submit it. That needs no lock, which `cancel` cannot take.
        self._unsubmitted = {job.index: job for job in self._jobs}
        self._cancelled: set[int | None] = set()
        self._sink: Sink[Response] | None = None

    def __len__(self) -> int:
        return len(self._jobs)

    def start(self, sink: Sink[Response]) -> None:
        self._sink = sink
        for _ in range(min(len(self), _MOST_UNDER_WAY)):
            self._start_next()

    def cancel(self, index: int | None) -> None:
        """Ends them at once, though a download may go on until it times out."""
        if self._sink is None:
            return
        self._cancelled.add(index)
        taken = [self._unsubmitted.pop(key, None) for key in (list(self._unsubmitted) if index is None else [index])]
        if aborted := [job.abort() for job in taken if job]:
            self._sink(aborted)
        self._dispatcher.cancel([job for job in self._jobs if index in (None, job.index)])

    def _start_next(self) -> None:
        while True:
            try:
                job, encode = self._queued.popleft()
            except IndexError:
                return None
            if job.index not in self._unsubmitted:
                continue
            try:
                return threading.Thread(
                    target=self._run, args=(job, encode), name="tailrace-image", daemon=True
                ).start()
            except RuntimeError as error:
                if self._unsubmitted.pop(job.index, None) and self._sink:
                    self._sink([job.fail("internal_error", f"its images cannot be read: {error}")])

    def _run(self, job: Generation, encode: Encode) -> None:
        try:
            encoded = job.checked(encode())
        except Exception as error:
            logger.exception("a prompt's images could not be prepared")
            encoded = _core.TailraceError(f"{type(error).__name__}: {error}")
        if not self._unsubmitted.pop(job.index, None):
            return self._start_next()
        if isinstance(encoded, _core.TailraceError):
            return self._deliver([job.refuse(encoded)])
        try:
            job.set_prompt(encoded)
            job.request.caller = id(self)
            self._dispatcher.submit([job], self._deliver)
        except Exception as error:
            return self._deliver([job.fail("engine_unavailable", str(error))])
        job.request = _core.Request()  # A long batch would otherwise keep every image until its end.
        if self._cancelled & {None, job.index}:
            self._dispatcher.cancel([job])
        return None

    def _deliver(self, responses: list[Response]) -> None:
        for response in responses:
            if response.finish_reason:
                self._start_next()
        if self._sink:
            self._sink(responses)
