"""Turns texts, pairs and token ids into the engine's requests, a few hundred at a time."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tailrace import _core
from tailrace._core import CheckpointError, InvalidArgumentError
from tailrace._pooling.recipe import Recipe, Templating
from tailrace.text.jinja_template import JinjaTemplate
from tailrace.text.shield import mark
from tailrace.text.vocabulary import Vocabulary
from tailrace.text.windows import Room, Unfinished

Input = str | list[int]

# Enough for a tokenizer's threads to share. The first chunk is smaller, so that the device starts early, and later ones
# grow slowly, since tokenising is not much faster than a GPU.
_CHUNK_TEXTS, _CHUNK_CHARACTERS, _FIRST_CHARACTERS = 512, 2**18, 2**16
_CONTENT = mark("content")


class InputTooLongError(InvalidArgumentError):
    pass


@dataclasses.dataclass(frozen=True)
class Reading:
    """How one call's inputs are read."""

    name: str  # Of their list, for messages.
    query: str | None = None  # Each input is then the second text of a pair.
    prompt: str | None = None
    prompt_name: str | None = None
    truncate: bool = False
    most_tokens: int | None = None  # A lower limit than the model's.
    most_document_tokens: int | None = None
    checks_frame: bool = False  # Whether ids must have what the tokenizer puts around a text.


class Chunk(NamedTuple):
    request: _core.PoolingRequest
    tokens: int


class InputEncoder:
    def __init__(self, vocabulary: Vocabulary, recipe: Recipe, info: _core.EngineInfo) -> None:
        self._vocabulary, self._recipe = vocabulary, recipe
        self._length, self._longest, self._vocab_size = info.session_len, info.context_limit, info.vocab_size
        self._controls = frozenset(vocabulary.control_ids.values()) - {vocabulary.codec.unknown_id}
        self._prefix, self._suffix = vocabulary.opened([]), vocabulary.suffix
        if recipe.templating and not (recipe.templating.source or "default" in vocabulary.settings.templates):
            raise CheckpointError("the model's files ask for its chat template, but it has none. Copy the whole model")

    def chunks(self, inputs: Sequence[Input], reading: Reading) -> Iterator[Chunk]:
        """All the inputs are of one kind."""
        limit = min(self._length, reading.most_tokens or self._length)
        prompt = self._prompt(reading)
        unpooled, keeps_opening = 0, False
        encode: Callable[[Any], tuple[list[list[int]], list[int]]]
        if inputs and not isinstance(inputs[0], str):
            if reading.prompt or reading.prompt_name:
                raise InvalidArgumentError("a prompt cannot go before token ids; send texts, or leave it out")
            encode = functools.partial(self._given, reading, limit)
        elif self._recipe.templating:
            encode = functools.partial(self._templated, reading, limit, self._recipe.templating, prompt)
            keeps_opening = True
        elif reading.query is not None:
            [query] = self._content(prompt, [reading.query], limit)
            encode = functools.partial(self._pairs, reading, limit, query)
        else:
            encode = functools.partial(self._singles, reading, limit, prompt)
            keeps_opening = not self._recipe.truncates_left
            if prompt and not self._recipe.pools_prompt:
                unpooled = len(self._prefix) + len(self._content(prompt, [""], limit)[0])
        for first, end in _runs(inputs):
            texts, second_starts = encode(inputs[first:end])
            lengths = list(map(len, texts))
            if min(lengths) == 0 or max(lengths) > limit:
                place = next(place for place, length in enumerate(lengths) if not 0 < length <= limit)
                raise self._misfit(f"{reading.name}[{first + place}]", lengths[place], limit, reading)
            if reading.truncate and keeps_opening and max(lengths) == limit and len(encode([""])[0][0]) >= limit:
                opening = "prompt" if reading.query is None else "query or the prompt"
                raise InputTooLongError(
                    f"the limit of {limit} tokens leaves no room for {reading.name}, so all would get the same result; "
                    f"shorten the {opening}, or raise the limit"
                )
            yield Chunk(_core.PoolingRequest(texts, second_starts, unpooled), sum(lengths))

    def _prompt(self, reading: Reading) -> str:
        """The model's own may spell special tokens, and a caller's may not."""
        prompts = self._recipe.prompts
        if reading.prompt is not None and reading.prompt_name is not None:
            raise InvalidArgumentError("prompt and prompt_name are both set; give one of them")
        if reading.prompt is not None:
            return self._vocabulary.shield.text(reading.prompt) if reading.prompt else ""
        if reading.prompt_name is not None and reading.prompt_name not in prompts:
            known = f"the model's are {', '.join(map(repr, prompts))}" if prompts else "the model names no prompts"
            raise InvalidArgumentError(f"prompt_name is {reading.prompt_name[:80]!r}, but {known}; or give `prompt`")
        return self._recipe.default_prompt if reading.prompt_name is None else prompts[reading.prompt_name]

    def _misfit(self, name: str, length: int, limit: int, reading: Reading) -> InvalidArgumentError:
        if length == 0:
            return InvalidArgumentError(f"{name} has no tokens; give it some text")
        paired = " with the query" * (reading.query is not None)
        problem = f"{name} is too long{paired}: at least {length} tokens > {limit} maximum"
        if reading.truncate:
            return InputTooLongError(f"{problem}, even with none of its own; shorten the prompt, or raise the limit")
        longer = f", or raise session_len (--session-len), up to {self._longest}" * (self._length < self._longest)
        return InputTooLongError(f"{problem}; shorten it, or set truncate{longer}")

    def _content(self, prompt: str, texts: Sequence[str], limit: int) -> list[list[int]]:
        """Shielding costs as much as tokenising, so only texts that gave a special token are read again with it."""
        vocabulary = self._vocabulary
        room = Room(limit, limit if self._recipe.truncates_left else None)
        if self._recipe.lowercases:
            prompt, texts = prompt.lower(), [text.lower() for text in texts]
        if prompt:
            return vocabulary.encode_shielded([prompt + vocabulary.shield.text(text) for text in texts], room)
        found = vocabulary.encode(list(texts), room)
        for place, ids in enumerate(found):
            if not self._controls.isdisjoint(ids):
                [found[place]] = vocabulary.encode_shielded([vocabulary.shield.text(texts[place])], room)
        return found

    def _cut(self, ids: list[int], count: int) -> list[int]:
        count = max(count, 0)
        if len(ids) <= count:
            return ids
        return ids[len(ids) - count :] if self._recipe.truncates_left else ids[:count]

    def _singles(self, reading: Reading, limit: int, prompt: str, texts: Sequence[str]) -> Any:
        prefix, suffix = self._prefix, self._suffix
        found = self._content(prompt, texts, limit)
        if reading.truncate:
            found = [self._cut(ids, limit - len(prefix) - len(suffix)) for ids in found]
        return [prefix + ids + suffix for ids in found], []

    def _pairs(self, reading: Reading, limit: int, query: list[int], documents: Sequence[str]) -> Any:
        frame = self._vocabulary.codec.pair_frame()
        before, between, after, is_typed = frame or (self._prefix, self._suffix + self._prefix, self._suffix, False)
        room = limit - len(before) - len(between) - len(after)
        texts, starts = [], []
        for ids in self._content("", documents, limit):
            first, second = query, self._cut(ids, reading.most_document_tokens or len(ids))
            if reading.truncate:
                # The longer one gives way first, as in transformers, and it gets any odd token.
                half = (room + (len(first) > len(second))) // 2
                first = self._cut(first, max(half, room - len(second)))
                second = self._cut(second, room - len(first))
            texts.append(before + first + between + second + after)
            starts.append(len(before) + len(first) + len(between))
        return texts, starts if is_typed else []

    def _templated(self, reading: Reading, limit: int, how: Templating, prompt: str, texts: Sequence[str]) -> Any:
        vocabulary = self._vocabulary
        source = how.source or vocabulary.settings.templates["default"]
        template = JinjaTemplate(vocabulary.settings)
        opening = [("system", prompt)] * bool(prompt or how.source)
        if reading.query is not None:
            opening.append(("query", vocabulary.shield.text(reading.query)))

        def rendered(shielded: str) -> str:
            turns = [*opening, ("user" if reading.query is None else "document", shielded)]
            messages = [
                {"role": role, "content": [{"type": "text", "text": text}] if how.in_parts else text}
                for role, text in turns
            ]
            return template._fill_in(source, messages, {"add_generation_prompt": False, **how.variables})

        _, shown, ending = rendered(_CONTENT).rpartition(_CONTENT)
        if not shown:
            raise InvalidArgumentError(f"the model's template leaves {reading.name} out, so it is not made for this")
        if most := reading.most_document_tokens:
            found = self._content("", texts, most)
            texts = [
                vocabulary.to_bytes(ids[:most], True).decode(errors="ignore") if len(ids) > most else text
                for text, ids in zip(texts, found, strict=True)
            ]
        found = vocabulary.encode_shielded([rendered(vocabulary.shield.text(text)) for text in texts], Room(limit))
        if reading.truncate:
            # The answer is read after the template's ending, so that must stay.
            [tail] = vocabulary.encode_shielded([ending])
            kept = max(limit - len(tail), 1)
            found = [ids[:kept] + tail if len(ids) > limit or isinstance(ids, Unfinished) else ids for ids in found]
        return found, []

    def _given(self, reading: Reading, limit: int, lists: Sequence[list[int]]) -> Any:
        prefix, suffix = self._prefix, self._suffix
        advice = "send texts, or ids from this model's tokenizer. With LangChain, set check_embedding_ctx_length=False"
        for ids in filter(None, lists):
            if max(ids) >= self._vocab_size:
                raise InvalidArgumentError(
                    f"{reading.name} holds the id {max(ids)}, but the model's end at {self._vocab_size - 1}; {advice}"
                )
            if reading.checks_frame and (ids[: len(prefix)], ids[len(ids) - len(suffix) :]) != (prefix, suffix):
                raise InvalidArgumentError(
                    f"{reading.name} holds ids that do not start with {prefix} and end with {suffix}, as all this "
                    f"model's texts do; {advice}"
                )
        if not reading.truncate:
            return list(lists), []
        room = limit - len(prefix) - len(suffix)
        cut = [
            ids[: len(prefix)] + self._cut(ids[len(prefix) : end], room) + ids[end:] if len(ids) > limit else ids
            for ids in lists
            for end in [len(ids) - len(suffix)]
        ]
        return cut, []


def _runs(inputs: Sequence[Input]) -> Iterator[tuple[int, int]]:
    first, size, most = 0, 0, _FIRST_CHARACTERS
    for place, length in enumerate(map(len, inputs), 1):
        size += length
        if place - first == _CHUNK_TEXTS or size >= most or place == len(inputs):
            yield first, place
            first, size, most = place, 0, min(most + most // 3, _CHUNK_CHARACTERS)
