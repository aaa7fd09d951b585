"""From texts and chats to samples of tokens."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from tailrace import _core
from tailrace._log import notice
from tailrace.lite._chat_cutting import cut_chats
from tailrace.lite._documents import Document
from tailrace.text.prompts import EncodedPrompt, PromptEncoder
from tailrace.text.vocabulary import Vocabulary
from tailrace.vision.sources import ImagePolicy

# Hardly any text averages more letters to a token.
_LETTERS_A_TOKEN = 16
_LETTERS_AT_ONCE = 2**20
_SAMPLES_BETWEEN_CHECKS = 16

_Item = TypeVar("_Item")


def _spread(items: Sequence[_Item], count: int) -> list[_Item]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


class Sampler:
    def __init__(
        self,
        vocabulary: Vocabulary,
        encoder: PromptEncoder,
        vision: _core.VisionInfo | None,
        check: Callable[[list[int]], None] = lambda sample: None,
        check_room: Callable[[int], None] = lambda tokens: None,
    ) -> None:
        """`check` raises for a sample that the model cannot take, and `check_room` for too many tokens in all."""
        self._vocabulary, self._encoder, self._vision = vocabulary, encoder, vision
        self._check, self._check_room = check, check_room
        self._takes_tools = True

    def samples(self, documents: list[Document], count: int, length: int) -> list[list[int]]:
        """At most `count`, evenly spread. Each chat is one; texts are joined, and cut into runs of `length` tokens."""
        texts = [each for each in documents if isinstance(each.body, str)]
        runs = self._runs("\n\n".join(str(each.body).strip() for each in texts), count, length) if texts else []
        candidates: list[tuple[Document, list[int] | None]] = [(texts[0], run) for run in runs]
        candidates += [(each, None) for each in documents if not isinstance(each.body, str)]
        if len(candidates) > count:  # A file that repeats itself could give the same one at every stride.
            distinct = {hash(repr(run or document[1:])): (document, run) for document, run in candidates}
            candidates = list(distinct.values())
        chosen = _spread(candidates, count)
        samples, tokens = [], 0
        for document, run in chosen:
            with _named(document):
                samples.append(run or self._chat(document))
            tokens += min(len(samples[-1]), length)
            if len(samples) % _SAMPLES_BETWEEN_CHECKS == 0:
                self._check_room(tokens)
        cut_chats([each for each in samples if isinstance(each, EncodedPrompt)], length, self._vision)
        for (document, _), sample in zip(chosen, samples, strict=True):
            with _named(document):
                self._check(sample)
        self._check_room(sum(map(len, samples)))
        return samples

    def _runs(self, text: str, count: int, length: int) -> list[list[int]]:
        letters = _LETTERS_A_TOKEN * length
        self._check_room(min(count * length, len(text) // _LETTERS_A_TOKEN))
        if len(text) > count * letters:  # Tokenising all of a large file would take minutes.
            # Even steps would meet the same words in every text, if the texts are alike in length and opening.
            chance, slack = random.Random(0), len(text) // count - letters
            starts = [start + chance.randint(0, slack) for start in _spread(range(len(text)), count)]
            runs = [ids[:length] for ids in self._encoded(text[start : start + letters] for start in starts)]
        else:
            ids: list[int] = []
            for piece in self._encoded(
                text[at : at + _LETTERS_AT_ONCE] for at in range(0, len(text), _LETTERS_AT_ONCE)
            ):
                ids += piece
                self._check_room(min(count * length, len(ids)))
            runs = [ids[first : first + length] for first in range(0, len(ids), length)]
        return [list(self._vocabulary.opened(run)[:length]) for run in runs if run]

    def _encoded(self, texts: Iterable[str]) -> Iterator[list[int]]:
        """One at a time, as a tokenizer takes a hundred times a text's size."""
        return (self._vocabulary.encode([text])[0] for text in texts)

    def _chat(self, chat: Document) -> list[int]:
        def encode(**variables: Any) -> EncodedPrompt | _core.TailraceError:
            policy = ImagePolicy(trusted=True)
            return self._encoder.encode([chat.body], templated=True, variables=variables, policy=policy)[0]

        ids = encode(tools=chat.tools) if chat.tools else encode()
        if chat.tools and isinstance(refusal := ids, _core.TailraceError) and isinstance(ids := encode(), list):
            if self._takes_tools:
                notice(f"{chat.origin}, and any like it, is read without its tools: {refusal}")
            self._takes_tools = False
        if isinstance(ids, _core.TailraceError):
            raise ids
        return ids


@contextlib.contextmanager
def _named(document: Document) -> Iterator[None]:
    try:
        yield
    except _core.TailraceError as error:
        raise _core.InvalidArgumentError(f"{document.origin}: {error}") from None
