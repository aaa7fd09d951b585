"""The path that every request takes: prompt building, the engine, the detokeniser."""

import contextlib
import functools
import itertools
import logging
import queue
import weakref
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, Generic, cast

from tailrace import _core
from tailrace._engine_config import EngineConfig, SpeculativeConfig
from tailrace._generation_config import GenerationConfig, samples
from tailrace._loading.loading import load
from tailrace._log import logger
from tailrace._response import Response
from tailrace._runtime.dispatcher import Dispatcher, Item, Job, Sink
from tailrace._runtime.generation import Compiled, Generation, Recipe
from tailrace._runtime.late_prompts import Encode, LatePrompts, once
from tailrace._runtime.read_generation import Planner, ReadGeneration
from tailrace.text.chat_format import ChatFormat
from tailrace.text.prompts import (
    TEXT_ONLY,
    EncodedPrompt,
    Prompt,
    PromptEncoder,
    PromptTooLongError,
    has_images,
    snapshot,
)
from tailrace.text.template_config import ChatTemplateConfig, choose_template
from tailrace.text.token_prompts import TokenPrompt
from tailrace.text.windows import Room
from tailrace.vision.processors import check_processor
from tailrace.vision.reader import ImageMemory, ImageReader
from tailrace.vision.sources import ImagePolicy
from tailrace.vision.tiling import tiling_for

# A signal that lands on another thread, or a notebook's interrupt, does not wake a wait.
_INTERRUPT_SECONDS = 0.1


class Runner:
    """A loaded model. It closes when the last pipeline or stream lets go of it, or when Python exits."""

    def __init__(
        self,
        folder: Path,
        config: EngineConfig,
        template_config: ChatTemplateConfig | None,
        max_log_len: int | None,
        speculation: SpeculativeConfig | None,
    ) -> None:
        if not config.language_model_only:
            check_processor(folder)
        self.engine, self.vocabulary = load(folder, config, speculation)
        self.folder = folder
        self._first_adapters = list(config.adapters or ())
        self.info = self.engine.info
        self.dispatcher = Dispatcher(self.engine)
        self.close = weakref.finalize(self, self.dispatcher.close)
        self._max_log_len = max_log_len
        self._gives_sampled_logprobs = config.logprobs_mode == "processed_logprobs"
        eos_ids = (self.vocabulary.eos_id, *self.vocabulary.settings.eos_ids)
        self._eos_ids = [token for token in eos_ids if token is not None and token < self.info.vocab_size]
        try:
            self.engine.set_unused_ids(self.vocabulary.codec.unused_ids(self.info.vocab_size))
            template = choose_template(template_config, self.info.family, self.vocabulary, self.info.variant)
            self.encoder = PromptEncoder(self.vocabulary, template, self._image_reader(folder, config))
        except BaseException:
            self.close()
            raise

    @property
    def adapter_names(self) -> list[str]:
        """Those that the config lists come first, in its order."""
        names = self.engine.live_model.adapter_names
        return list(dict.fromkeys([*(name for name in self._first_adapters if name in names), *names]))

    def _image_reader(self, folder: Path, config: EngineConfig) -> ImageReader | str:
        vision = self.info.vision
        if vision is None:
            return "language_model_only is set" if config.language_model_only else TEXT_ONLY
        tiling = tiling_for(self.info.family, self.info.variant, vision, folder, self.info.session_len)
        return ImageReader(tiling, self.info.session_len)

    def prepare(
        self,
        prompts: Sequence[Prompt | TokenPrompt],
        configs: Sequence[GenerationConfig],
        *,
        stream: bool,
        templated: bool,
        variables: dict[str, Any],
        policy: ImagePolicy,
        adapters: Sequence[str] = (),
        memory: ImageMemory | None = None,
    ) -> "Batch[Response]":
        """A bad config raises. A bad prompt gets an error Response, and the rest go on. Images are read later.

        Each prompt has its config's `n` jobs, and their indices run on from one prompt to the next.
        """
        uses_template = [templated and not isinstance(prompt, TokenPrompt) for prompt in prompts]
        groups = self._groups(configs, stream, uses_template, adapters or [""] * len(prompts), variables)
        encode = functools.partial(self.encode, templated=templated, variables=variables, policy=policy, memory=memory)
        most = self.info.session_len - 1
        if any(config.max_new_tokens == 0 for config in configs):
            most += 1
            encode = functools.partial(encode, most_tokens=most)
        encoded: dict[int, list[int] | _core.TailraceError] = {}
        texts: dict[int, Prompt] = {}
        late: list[tuple[Generation, Encode]] = []
        for place, prompt in enumerate(prompts):
            if isinstance(prompt, TokenPrompt):
                encoded[place] = self._checked_ids(prompt, most)
            elif has_images(prompt):
                read = once(functools.partial(lambda kept: encode([kept])[0], snapshot(prompt)))
                late += [(job, read) for job in groups[place]]
            else:
                texts[place] = prompt
        encoded.update(zip(texts, encode(list(texts.values())), strict=True))
        places = sorted(encoded)
        jobs = [job for place in places for job in groups[place]]
        repeated = [encoded[place] for place in places for _ in groups[place]]
        return Batch(self, *_with_prompts(jobs, repeated), LatePrompts(self.dispatcher, late))

    def _groups(
        self,
        configs: Sequence[GenerationConfig],
        stream: bool,
        templated: Sequence[bool],
        adapters: Sequence[str],
        variables: dict[str, Any],
    ) -> list[list[Generation]]:
        """Each prompt's jobs."""
        groups: list[list[Generation]] = []
        indices = itertools.count()
        template, planner = self.encoder.template, None
        if template._traits(has_tools=True).format.is_always_read and template._has_turns:
            planner = Planner(ChatFormat(template, self.vocabulary), variables, self.vocabulary, self.engine)
        recipes = self._recipes(configs, templated)
        for config, recipe, adapter, is_chat in zip(configs, recipes, adapters, templated, strict=True):
            new_job: Callable[..., Generation] = Generation
            if planner and is_chat:
                new_job = functools.partial(ReadGeneration, plan=planner.plan(config, recipe))
            groups.append([new_job(next(indices), recipe, self.vocabulary, stream=stream) for _ in range(config.n)])
            for offset, job in enumerate(groups[-1]):
                job.gives_prompt, job.request.adapter_name = True, adapter
                job.request.seed = (job.request.seed + offset) % 2**64
        if any(config.n > 1 and not samples(config) for config in configs):
            logger.warning("n is above 1 but decoding is greedy, so a prompt's replies are alike; set do_sample=True")
        return groups

    def _checked_ids(self, prompt: TokenPrompt, most: int) -> list[int] | _core.TailraceError:
        if len(prompt) > most:
            return self.too_long(len(prompt))
        logger.info("a prompt of %d token ids", len(prompt))
        return prompt.ids(self.info.vocab_size)

    def encode(
        self,
        prompts: list[Prompt],
        *,
        templated: bool,
        variables: dict[str, Any],
        policy: ImagePolicy,
        memory: ImageMemory | None = None,
        most_tokens: int | None = None,
        keep_last: int | None = None,
    ) -> list[EncodedPrompt | _core.TailraceError]:
        """The first half of `prepare`. It blocks while images are fetched, decoded and resized.

        A prompt may have `most_tokens`, or else must leave room for a reply. `keep_last` drops its earlier tokens.
        """
        only_counted = (most_tokens or 0) > self.info.session_len
        room = Room(self.info.session_len - 1 if most_tokens is None else most_tokens, keep_last, only_counted)
        limit = "the most that is counted, whatever the context length; send less" if only_counted else self._limit()
        results = self.encoder.encode(prompts, templated, variables, policy, memory, room, limit)
        if logger.isEnabledFor(logging.INFO):
            for prompt, ids in zip(prompts, results, strict=True):
                count = len(ids) if isinstance(ids, list) else 0
                logger.info("a prompt of %d tokens: %r", count, str(prompt)[: self._max_log_len])
        return results

    def too_long(self, count: int) -> PromptTooLongError:
        return PromptTooLongError(f"{count} tokens > {self.info.session_len - 1} maximum", self._limit(), count)

    def _limit(self) -> str:
        length, most = self.info.session_len, self.info.context_limit
        advice = f", or raise session_len (--session-len), up to {most}" if length < most else ""
        return f"as the context length of {length} must hold the reply too; shorten it{advice}"

    def generations(
        self, prompts: Sequence[list[int]], configs: Sequence[GenerationConfig], *, stream: bool, templated: bool
    ) -> list[Generation]:
        """The second half, for plain ids or what `encode` gave. A prompt may be there several times."""
        recipes = self._recipes(configs, [templated] * len(configs))
        jobs = [Generation(index, recipe, self.vocabulary, stream=stream) for index, recipe in enumerate(recipes)]
        return _with_prompts(jobs, prompts)[0]

    def _recipes(self, configs: Sequence[GenerationConfig], templated: Sequence[bool]) -> list[Recipe]:
        self.dispatcher.check_open()
        template = self.encoder.template
        stop_words = list(template.stop_words or ())
        turn_ends = (template.eoa.strip(), *template._traits(has_tools=True).format.stop_words)
        stop_words += [word for word in turn_ends if word in self.vocabulary.control_ids]
        keys = list(zip(map(id, configs), templated, strict=True))
        distinct = dict(zip(keys, configs, strict=True))
        recipes = {key: Recipe(config, self.vocabulary, self._eos_ids, stop_words) for key, config in distinct.items()}
        compiled: Compiled = {}
        for key, config in distinct.items():
            opening = template._reply_opening if key[1] else ""
            recipes[key].constrain(config, self.vocabulary, self.engine, opening, compiled)
            recipes[key].choose_tokens(config, self.engine, self._gives_sampled_logprobs)
        return [recipes[key] for key in keys]


def _with_prompts(
    jobs: list[Generation], prompts: Sequence[list[int] | _core.TailraceError]
) -> tuple[list[Generation], list[Response]]:
    """The jobs that can run, and the Responses of the others."""
    ready, refused = [], []
    for job, given in zip(jobs, prompts, strict=True):
        prompt = job.checked(given)
        if isinstance(prompt, list):
            job.set_prompt(prompt)
            ready.append(job)
        else:
            refused.append(job.refuse(prompt))
    return ready, refused


class Batch(Generic[Item]):
    """Jobs that start together. Each gives exactly one item that has a `finish_reason`, as its last."""

    def __init__(
        self, runner: Runner, jobs: Sequence[Job[Item]], refused: Sequence[Item] = (), late: LatePrompts | None = None
    ) -> None:
        self._runner = runner
        self._jobs = jobs
        self._refused = refused
        self._late = late

    def __len__(self) -> int:
        return len(self._jobs) + len(self._refused) + len(self._late or ())

    def start(self, sink: Sink[Item]) -> None:
        if self._refused:
            sink(list(self._refused))
        if self._jobs:
            self._runner.dispatcher.submit(self._jobs, sink)
        if self._late:
            self._late.start(cast("Sink[Response]", sink))

    def cancel(self, index: int | None = None) -> None:
        """All the jobs, or the one for a prompt. Those still running end with `abort`."""
        self._runner.dispatcher.cancel([job for job in self._jobs if index in (None, job.index)])
        if self._late:
            self._late.cancel(index)

    def results(self) -> Generator[Item, None, None]:
        """Starts the jobs and blocks for their items. Closing it, or Ctrl-C, cancels them."""
        inbox: queue.SimpleQueue[list[Item]] = queue.SimpleQueue()
        running = len(self)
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
