"""What every protocol's request comes down to, and the work of turning that into jobs, done off the event loop."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

from tailrace._core import InvalidArgumentError, TailraceError
from tailrace._generation import error_code
from tailrace._generation_config import GenerationConfig
from tailrace._pipeline import VARIABLES
from tailrace._runner import Runner
from tailrace.server import limits
from tailrace.server.errors import HttpError
from tailrace.server.replies import Choice
from tailrace.server.settings import ServerSettings, sampling_defaults
from tailrace.text.chat_format import ChatFormat, check_parser_names
from tailrace.text.content import is_image_kind
from tailrace.text.prompts import Prompt, has_images
from tailrace.text.reply_parser import ReplyParser
from tailrace.vision.sources import ImagePolicy

_NewParser = Callable[[], ReplyParser] | None


@dataclasses.dataclass
class TokenIds:
    ids: list[int]
    images: Sequence[dict[str, Any]] = ()


@dataclasses.dataclass
class Order:
    field: str  # Where the request had its prompts.
    prompts: Sequence[Prompt | TokenIds]
    config: dict[str, Any]  # The fields of a GenerationConfig that the request sets.
    templated: bool = False
    parsed: bool = True  # Whether a templated reply is searched for reasoning and calls.
    n: int = 1
    variables: dict[str, Any] = dataclasses.field(default_factory=dict)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    prompt_logprobs: bool = False
    session_id: int = -1

    def has_images(self) -> bool:
        return any(prompt.images if isinstance(prompt, TokenIds) else has_images(prompt) for prompt in self.prompts)


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict) and not is_image_kind(value):
        return sum(map(len, value)) + sum(map(_characters, value.values()))
    return sum(map(_characters, value)) if isinstance(value, list) else 0


class Preparer:
    def __init__(self, runner: Runner, settings: ServerSettings) -> None:
        self._runner = runner
        self._defaults = sampling_defaults(settings.generation_config, runner.folder)
        self._chat = ChatFormat(
            runner.encoder.template, runner.vocabulary, settings.tool_call_parser, settings.reasoning_parser
        )
        self._policy = ImagePolicy(
            domains=tuple(settings.allowed_media_domains or ()), folders=tuple(settings.allowed_media_folders or ())
        )
        self._most_characters = max(runner.info.session_len, 1024) * limits.CHARACTERS_PER_TOKEN

    def encode(self, order: Order) -> list[list[int]]:
        """Only counts or shows the tokens, so the context need not hold them."""
        most = max(self._most_characters, limits.ENCODE_CHARACTERS)
        self._check_text(order, [list(order.prompts)], most)
        return self._encoded(order, self._plan(order)[1])

    def choices(self, order: Order, cache_salt: str, adapter: str) -> list[Choice]:
        self._check_text(order, order.prompts, self._most_characters)
        if len(order.prompts) > 1 and (size := _characters(list(order.prompts))) > limits.LISTED_CHARACTERS:
            message = f"{order.field} has {size} characters in all; send at most {limits.LISTED_CHARACTERS} at once"
            raise HttpError(message, order.field)
        config, variables, new_parser = self._plan(order)
        self._check_ids("stop_token_ids", config.stop_token_ids or [])
        self._check_ids("logit_bias", list(config.logit_bias or ()))
        encoded = self._encoded(order, variables)
        for ids in encoded:
            self._check_length(order.field, len(ids))
        prompts = [ids for ids in encoded for _ in range(order.n)]
        if order.n > 1 and (total := sum(map(len, prompts))) > limits.FANNED_TOKENS:
            raise HttpError(f"n times the prompts is {total} tokens; ask for at most {limits.FANNED_TOKENS}", "n")
        if config.logprobs is not None:
            self._check_logprobs(config.logprobs, config.max_new_tokens, prompts, order.prompt_logprobs)
        generations = self._runner.generations(prompts, [config] * len(prompts), stream=True, templated=order.templated)
        first_seed = int.from_bytes(os.urandom(8), "little") if config.random_seed is None else config.random_seed
        for job in generations:
            job.request.cache_salt, job.request.prompt_logprobs = cache_salt, order.prompt_logprobs
            job.request.adapter_name = adapter
            job.request.seed = first_seed + (job.index if config.random_seed is None else job.index % order.n)
        return [Choice(job, prompts[job.index], new_parser and new_parser()) for job in generations]

    def _plan(self, order: Order) -> tuple[GenerationConfig, dict[str, Any], _NewParser]:
        config = GenerationConfig(do_sample=True, **self._defaults | order.config)
        VARIABLES.check("chat_template_kwargs", order.variables)
        if not order.templated and (order.variables or (order.tools and order.tool_choice != "none")):
            name = next(iter(order.variables), "tools")
            raise HttpError(f"{name} needs the chat template; send a list of messages, with do_preprocess on", name)
        if not (order.templated and order.parsed):
            return config, {}, None
        # The encoder shields these two itself, and takes the rest for a program's own.
        shield = self._runner.vocabulary.shield
        variables = {
            name: value if name in ("tools", "documents") else shield.value(value)
            for name, value in order.variables.items()
        }
        plan = self._chat.plan(
            config,
            variables,
            tools=order.tools,
            tool_choice=order.tool_choice,
            parallel_tool_calls=order.parallel_tool_calls,
        )
        return plan.config, plan.variables, None if plan.config is config else plan.new_parser

    def _encoded(self, order: Order, variables: dict[str, Any]) -> list[list[int]]:
        given = [
            self._as_text(order.field, prompt) if isinstance(prompt, TokenIds) else prompt for prompt in order.prompts
        ]
        texts = [prompt for prompt in given if not isinstance(prompt, TokenIds)]
        encoded = []
        for ids in self._runner.encode(texts, templated=order.templated, variables=variables, policy=self._policy):
            if isinstance(ids, TailraceError):
                raise HttpError.from_code(error_code(ids), str(ids), order.field)
            encoded.append(ids)
        rows = iter(encoded)
        return [prompt.ids if isinstance(prompt, TokenIds) else next(rows) for prompt in given]

    def _as_text(self, field: str, prompt: TokenIds) -> Prompt | TokenIds:
        """Images find their places in text, so ids that come with some are decoded."""
        self._check_ids(field, prompt.ids)
        if not prompt.images:
            return prompt
        self._check_length(field, len(prompt.ids))
        text = self._runner.vocabulary.to_bytes(prompt.ids, skip_special=False).decode(errors="replace")
        return [{"role": "user", "content": [text, *prompt.images]}]

    def _check_text(self, order: Order, prompts: Sequence[Any], most: int) -> None:
        size = max(map(_characters, prompts), default=0) + _characters([order.tools, order.variables])
        if size > most:
            raise HttpError(
                f"{order.field} has {size} characters, far past the context length of "
                f"{self._runner.info.session_len} tokens; shorten it",
                order.field,
                code="context_length_exceeded",
            )

    def _check_ids(self, field: str, ids: list[int]) -> None:
        count = self._runner.info.vocab_size
        if ids and max(ids) >= count:
            raise HttpError(f"{field} holds the token id {max(ids)}, but the model's ids end at {count - 1}", field)

    def _check_logprobs(self, top: int, limit: int | None, prompts: list[list[int]], of_prompts: bool) -> None:
        rooms = (self._runner.info.session_len - len(ids) for ids in prompts)
        count = (top + 1) * sum(room if limit is None else min(room, limit) for room in rooms)
        count += 2 * of_prompts * sum(map(len, prompts))
        if count > limits.LOGPROBS:
            message = f"the replies could hold {count} logprobs; lower max_tokens or n, for at most {limits.LOGPROBS}"
            raise HttpError(message, "logprobs")

    def _check_length(self, field: str, length: int) -> None:
        most = self._runner.info.session_len
        if length == 0:
            raise HttpError(f"{field} is empty; give at least one token", field)
        if length >= most:
            raise HttpError(
                f"{field} has {length} tokens, but the context length of {most} must hold the reply too; shorten it, "
                "or start the server with a larger --session-len",
                field,
                code="context_length_exceeded",
            )


def check_settings(settings: ServerSettings) -> None:
    """What can be found wrong before the model loads."""
    check_parser_names(settings.tool_call_parser, settings.reasoning_parser)
    sampling_defaults(settings.generation_config, None)
    for folder in settings.allowed_media_folders or ():
        if not os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises for an overlong name.
            raise InvalidArgumentError(f"--allowed-media-folders names {folder}, which is not a folder")
