"""The path that every request takes: prompt building, the engine, the detokeniser."""

import contextlib
import logging
import queue
import weakref
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any, Generic

from tailrace import _core
from tailrace._dispatcher import Dispatcher, Item, Job, Sink
from tailrace._engine_config import EngineConfig
from tailrace._generation import Generation, Recipe
from tailrace._generation_config import GenerationConfig
from tailrace._loading import load
from tailrace._log import logger
from tailrace._response import Response
from tailrace.text.prompts import Prompt, PromptEncoder, UnsupportedPromptError
from tailrace.text.template_config import ChatTemplateConfig, choose_template

# A signal that lands on another thread, or a notebook's interrupt, does not wake a wait.
_INTERRUPT_SECONDS = 0.1


class Runner:
    """A loaded model. It closes when the last pipeline or stream lets go of it, or when Python exits."""

    def __init__(
        self, folder: Path, config: EngineConfig, template_config: ChatTemplateConfig | None, max_log_len: int | None
    ) -> None:
        self.engine, self.vocabulary = load(folder, config)
        self.info = self.engine.info
        self.dispatcher = Dispatcher(self.engine)
        self.close = weakref.finalize(self, self.dispatcher.close)
        self._max_log_len = max_log_len
        eos_ids = (self.vocabulary.eos_id, *self.vocabulary.settings.eos_ids)
        self._eos_ids = [token for token in eos_ids if token is not None and token < self.info.vocab_size]
        try:
            template = choose_template(template_config, self.info.family, self.vocabulary)
        except BaseException:
            self.close()
            raise
        self.encoder = PromptEncoder(self.vocabulary, template)

    def prepare(
        self,
        prompts: list[Prompt],
        configs: Sequence[GenerationConfig],
        *,
        stream: bool,
        templated: bool,
        variables: dict[str, Any],
    ) -> "Batch[Response]":
        """A bad config raises. A bad prompt gets an error Response, and the rest go on."""
        self.dispatcher.check_open()
        template = self.encoder.template
        stop_words = list(template.stop_words or ())
        if template.eoa.strip() in self.vocabulary.control_ids:
            stop_words.append(template.eoa.strip())
        distinct = {id(config): config for config in configs}
        recipes = {key: Recipe(config, self.vocabulary, self._eos_ids, stop_words) for key, config in distinct.items()}
        opening = template._reply_opening if templated else ""
        for key, config in distinct.items():
            recipes[key].constrain(config, self.vocabulary, self.engine, opening)

        jobs, refused = [], []
        for index, encoded in enumerate(self.encoder.encode(prompts, templated, variables)):
            ids = encoded if isinstance(encoded, list) else []
            job = Generation(index, ids, recipes[id(configs[index])], self.vocabulary, stream=stream, opening=opening)
            if isinstance(encoded, list):
                jobs.append(job)
            else:
                refused.append(job.fail(_error_code(encoded), str(encoded)))
            if logger.isEnabledFor(logging.INFO):
                logger.info("prompt %d, %d tokens: %r", index, len(ids), str(prompts[index])[: self._max_log_len])
        return Batch(self, jobs, refused)


def _error_code(error: _core.TailraceError) -> str:
    if isinstance(error, UnsupportedPromptError):
        return "unsupported_feature"
    return "invalid_request" if isinstance(error, _core.InvalidArgumentError) else "preprocess_failed"


class Batch(Generic[Item]):
    """Jobs that reach the engine together. Each gives exactly one item that has a `finish_reason`, as its last."""

    def __init__(self, runner: Runner, jobs: Sequence[Job[Item]], refused: Sequence[Item] = ()) -> None:
        self._runner = runner
        self._jobs = jobs
        self._refused = refused

    def start(self, sink: Sink[Item]) -> None:
        if self._refused:
            sink(list(self._refused))
        if self._jobs:
            self._runner.dispatcher.submit(self._jobs, sink)

    def cancel(self, index: int | None = None) -> None:
        """All the jobs, or the one for a prompt. Those still running end with `abort`."""
        self._runner.dispatcher.cancel([job for job in self._jobs if index in (None, job.index)])

    def results(self) -> Generator[Item, None, None]:
        """Starts the jobs and blocks for their items. Closing it, or Ctrl-C, cancels them."""
        inbox: queue.SimpleQueue[list[Item]] = queue.SimpleQueue()
        running = len(self._jobs) + len(self._refused)
        try:
            self.start(inbox.put)
            while running:
                items: list[Item] = []
                with contextlib.suppress(queue.Empty):
                    items = inbox.get(timeout=_INTERRUPT_SECONDS)
                for item in items:
                    running -= item.finish_reason is not None
                    yield item
        finally:
            if running:
                self.cancel()
