"""The work of turning a request's parameters into jobs, done off the event loop."""

import bisect
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from tailrace._core import InvalidArgumentError, TailraceError
from tailrace._generation_config import GenerationConfig
from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._pipeline import VARIABLES
from tailrace._runtime.generation import error_code
from tailrace._runtime.runner import Runner
from tailrace.server.generate_params import GenerateParams, TokenIds
from tailrace.server.replies import Choice
from tailrace.server.settings import ServerSettings, sampling_defaults
from tailrace.text.chat_format import ChatFormat, ChatPlan, check_parser_names
from tailrace.text.content import is_media_kind
from tailrace.text.prompts import Prompt
from tailrace.vision.sources import ImagePolicy

_TOO_LONG = "context_length_exceeded"


def _characters(value: Any) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(len, value)) + sum(map(_characters, value.values()))
    return sum(map(_characters, value)) if isinstance(value, list) else 0


def _prompt_characters(prompt: Prompt | TokenIds) -> int:
    """Of all that a template may write. Only a part of a message's content can be an image or a video."""
    if not isinstance(prompt, list):
        return _characters(prompt)
    size = 0
    for message in prompt:
        content = message.get("content")
        if isinstance(content, list):
            content = [part for part in content if not is_media_kind(part)]
        size += _characters(message | {"content": content})
    return size


def _refusal(error: TailraceError, field: str) -> HttpError:
    code, message = error_code(error), str(error)
    if code == _TOO_LONG and "prompt is too long" not in message:  # Clients look for these words.
        message = f"the prompt is too long for the context length: {message}"
    return HttpError.from_code(code, message, field)


def _from_turn(messages: list[dict[str, Any]], first: int, start: int) -> list[dict[str, Any]]:
    """The instructions, which end at `first`, then the turns from `start` on, led by the user's message before them."""
    asked = next((place for place in range(start, first - 1, -1) if messages[place]["role"] == "user"), start)
    return messages[:first] + [messages[asked]] * (asked < start) + messages[start:]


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
        self._most_encoded = max(self._most_characters, limits.ENCODE_CHARACTERS)

    def encode(self, params: GenerateParams) -> list[list[int]]:
        """Only counts or shows the tokens, so the context need not hold them."""
        self._check_text(params, sum(map(_prompt_characters, params.prompts)), self._most_encoded)
        return self._encoded(params, self._plan(params)[1], limits.ENCODE_TOKENS)

    def choices(self, params: GenerateParams, cache_salt: str, adapter: str) -> list[Choice]:
        sizes = list(map(_prompt_characters, params.prompts))
        longest = self._most_encoded if params.keep_last else self._most_characters
        self._check_text(params, 0 if params.drops_turns else max(sizes, default=0), longest)
        if len(sizes) > 1 and sum(sizes) > limits.LISTED_CHARACTERS:
            message = f"{params.field} has {sum(sizes)} characters; send at most {limits.LISTED_CHARACTERS} at once"
            raise HttpError(message, params.field)
        config, plan = self._plan(params)
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            self.check_ids(name, list(getattr(config, name) or ()))
        for word in config.bad_words or ():
            if not self._runner.vocabulary.tokens_for_word(word):
                raise HttpError(f"bad_words has {word[:64]!r}, but only a word of one token can be banned", "bad_words")
        encoded = self._fitted(params, plan, config) if params.drops_turns else self._encoded(params, plan)
        for ids in encoded:
            self._check_length(params.field, len(ids))
        prompts = [ids for ids in encoded for _ in range(params.n)]
        if params.n > 1 and (total := sum(map(len, prompts))) > limits.FANNED_TOKENS:
            raise HttpError(f"n times the prompts is {total} tokens; ask for at most {limits.FANNED_TOKENS}", "n")
        self._check_logprobs(config, prompts, params.prompt_logprobs)
        reading = plan.after(encoded[0]) if plan else None  # A request with a template has one prompt.
        configs = [reading.config if reading else config] * len(prompts)
        generations = self._runner.generations(prompts, configs, stream=True, templated=params.templated)
        first_seed = int.from_bytes(os.urandom(8), "little") if config.random_seed is None else config.random_seed
        for job in generations:
            request = job.request
            request.cache_salt, request.adapter_name = cache_salt, adapter
            request.seed = first_seed + (job.index if config.random_seed is None else job.index % params.n)
            if params.prompt_logprobs is not None:
                request.prompt_logprobs, request.prompt_top_logprobs = True, params.prompt_logprobs
        new_parser = reading.new_parser if reading else None
        return [Choice(job, prompts[job.index], new_parser() if new_parser else None) for job in generations]

    def check_ids(self, field: str, ids: list[int]) -> None:
        count = self._runner.info.vocab_size
        if ids and max(ids) >= count:
            raise HttpError(f"{field} holds the token id {max(ids)}, but the model's ids end at {count - 1}", field)

    def _plan(self, params: GenerateParams) -> tuple[GenerationConfig, ChatPlan | None]:
        config = GenerationConfig(do_sample=True, **self._defaults | params.config)
        VARIABLES.check("chat_template_kwargs", params.variables)
        if not params.templated and (params.variables or (params.tools and params.tool_choice != "none")):
            name = next(iter(params.variables), "tools")
            raise HttpError(f"{name} needs the chat template; send a list of messages, with do_preprocess on", name)
        if not (params.templated and (params.parsed or self._chat.is_always_read)):
            return config, None
        # The encoder shields these two itself, and takes the rest for a program's own.
        shield = self._runner.vocabulary.shield
        variables = {
            name: value if name in ("tools", "documents") else shield.value(value)
            for name, value in params.variables.items()
        }
        return config, self._chat.plan(
            config,
            variables,
            tools=params.tools,
            tool_choice=params.tool_choice,
            parallel_tool_calls=params.parallel_tool_calls,
        )

    def _encoded(
        self, params: GenerateParams, plan: ChatPlan | None, most_tokens: int | None = None
    ) -> list[list[int]]:
        keep_last = params.keep_last
        if keep_last == -1:
            keep_last = self._runner.info.session_len - self._reply_room(params.config.get("max_new_tokens"), 2)
        given = [
            self._as_text(params.field, prompt) if isinstance(prompt, TokenIds) else prompt for prompt in params.prompts
        ]
        texts = [prompt for prompt in given if not isinstance(prompt, TokenIds)]
        results = self._runner.encode(
            texts,
            templated=params.templated,
            variables=plan.variables if plan else {},
            policy=self._policy,
            most_tokens=most_tokens,
            keep_last=keep_last,
        )
        encoded = []
        for text, ids in zip(texts, results, strict=True):
            if isinstance(ids, TailraceError):
                raise _refusal(ids, params.field)
            encoded.append(ids if params.add_special_tokens is None else self._opened(params, text, ids))
        rows = iter(encoded)
        return [prompt.ids[-(keep_last or 0) :] if isinstance(prompt, TokenIds) else next(rows) for prompt in given]

    def _opened(self, params: GenerateParams, prompt: Prompt, ids: list[int]) -> list[int]:
        """A template writes its own opening tokens. Any other prompt has been given the tokenizer's."""
        vocabulary = self._runner.vocabulary
        opening = vocabulary.opened([])
        is_opened = ids[: len(opening)] == opening
        if not opening or bool(params.add_special_tokens) != params.templated or is_opened == params.templated:
            return ids
        if params.templated or not isinstance(prompt, str):
            message = "add_special_tokens cannot change a prompt of messages or images; leave it out"
            raise HttpError(message, "add_special_tokens")
        is_written = prompt.startswith(vocabulary.to_bytes(opening, skip_special=False).decode(errors="replace"))
        return ids if is_written else ids[len(opening) :]

    def _reply_room(self, limit: int | None, share: int) -> int:
        """What a shortened prompt leaves for the reply: its limit, up to one `share`th of the context."""
        most = self._runner.info.session_len // share
        return max(most if limit is None else min(limit, most), 1)

    def _fitted(self, params: GenerateParams, plan: ChatPlan | None, config: GenerationConfig) -> list[list[int]]:
        """The conversation whole if it fits. Otherwise as many of its last turns as leave room for the reply."""
        [messages] = params.prompts
        assert isinstance(messages, list)

        def encoded(kept: list[dict[str, Any]], most_tokens: int | None = None) -> list[list[int]]:
            self._check_text(params, _prompt_characters(kept), self._most_characters)
            return self._encoded(dataclasses.replace(params, prompts=[kept]), plan, most_tokens)

        def attempt(kept: list[dict[str, Any]], most_tokens: int | None = None) -> list[list[int]] | None:
            try:
                return encoded(kept, most_tokens)
            except HttpError as error:
                if error.code != _TOO_LONG:
                    raise
                return None

        if whole := attempt(messages):
            return whole
        roles = [message["role"] for message in messages]
        first = next((place for place, role in enumerate(roles) if role not in ("system", "developer")), 0)
        starts = [place for place, role in enumerate(roles) if role in ("user", "assistant")] or [first]
        most = self._runner.info.session_len - self._reply_room(config.max_new_tokens, 4)
        found = bisect.bisect(starts, False, key=lambda start: bool(attempt(_from_turn(messages, first, start), most)))
        return encoded(_from_turn(messages, first, starts[min(found, len(starts) - 1)]))

    def _as_text(self, field: str, prompt: TokenIds) -> Prompt | TokenIds:
        """Images find their places in text, so ids that come with some are decoded."""
        self.check_ids(field, prompt.ids)
        if not prompt.images:
            return prompt
        self._check_length(field, len(prompt.ids))
        text = self._runner.vocabulary.to_bytes(prompt.ids, skip_special=False).decode(errors="replace")
        return [{"role": "user", "content": [text, *prompt.images]}]

    def _check_text(self, params: GenerateParams, characters: int, most: int) -> None:
        size = characters + _characters([params.tools, params.variables])
        if size > most:
            raise HttpError(
                f"the prompt is too long: {params.field} has {size} characters, far past the context length of "
                f"{self._runner.info.session_len} tokens; shorten it",
                params.field,
                code=_TOO_LONG,
            )

    def _check_logprobs(self, config: GenerationConfig, prompts: Sequence[list[int]], of_prompts: int | None) -> None:
        count, limit = 0 if of_prompts is None else (of_prompts + 1) * sum(map(len, prompts)), config.max_new_tokens
        if config.logprobs is not None:
            rooms = (self._runner.info.session_len - len(ids) for ids in prompts)
            count += (config.logprobs + 1) * sum(room if limit is None else min(room, limit) for room in rooms)
        if count > limits.LOGPROBS:
            message = f"the replies could hold {count} logprobs; lower max_tokens or n, for at most {limits.LOGPROBS}"
            raise HttpError(message, "logprobs")

    def _check_length(self, field: str, length: int) -> None:
        if length == 0:
            raise HttpError(f"{field} is empty; give at least one token", field)
        if length >= self._runner.info.session_len:
            raise _refusal(self._runner.too_long(length), field)


def check_settings(settings: ServerSettings) -> None:
    """What can be found wrong before the model loads."""
    check_parser_names(settings.tool_call_parser, settings.reasoning_parser)
    sampling_defaults(settings.generation_config, None)
    for kind, folders in (("media", settings.allowed_media_folders), ("weight", settings.allowed_weight_folders)):
        for folder in folders or ():
            if not os.path.isdir(folder):  # noqa: PTH112 - Path.is_dir raises for an overlong name.
                raise InvalidArgumentError(f"--allowed-{kind}-folders names {folder}, which is not a folder")
