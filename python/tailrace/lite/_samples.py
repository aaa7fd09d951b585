"""From texts and chats to samples of tokens."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from tailrace import _core
from tailrace.lite._documents import Document
from tailrace.lite._running import pictures_of
from tailrace.text.prompts import PromptEncoder
from tailrace.text.vocabulary import Vocabulary
from tailrace.vision.sources import ImagePolicy

# Hardly any text averages more letters to a token.
_LETTERS_A_TOKEN = 16

_Item = TypeVar("_Item")


def _spread(items: Sequence[_Item], count: int) -> list[_Item]:
    count = min(count, len(items))
    return [items[index * len(items) // count] for index in range(count)]


def image_rows(sample: list[int], vision: _core.VisionInfo | None) -> list[range]:
    if vision is None:
        return []
    size = vision.tile_size
    return [
        range(first, first + vision.image_rows(picture.width // size, picture.height // size))
        for first, picture in pictures_of(sample)
    ]


class Sampler:
    def __init__(
        self,
        vocabulary: Vocabulary,
        encoder: PromptEncoder,
        vision: _core.VisionInfo | None,
        check: Callable[[list[int]], None] = lambda sample: None,
    ) -> None:
        """`check` raises for a sample that the model cannot take."""
        self._vocabulary, self._encoder, self._vision, self._check = vocabulary, encoder, vision, check

    def samples(self, documents: list[Document], count: int, length: int) -> list[list[int]]:
        """At most `count`, evenly spread. Each chat is one; texts are joined, and cut into runs of `length` tokens."""
        texts = [each for each in documents if isinstance(each.body, str)]
        runs = self._runs("\n\n".join(str(each.body).strip() for each in texts), count, length) if texts else []
        candidates: list[tuple[Document, list[int] | None]] = [(texts[0], run) for run in runs]
        candidates += [(each, None) for each in documents if not isinstance(each.body, str)]
        samples = []
        for document, run in _spread(candidates, count):
            try:
                samples.append(run or self._chat(document, length))
                self._check(samples[-1])
            except _core.TailraceError as error:
                raise _core.InvalidArgumentError(f"{document.origin}: {error}") from None
        return samples

    def _runs(self, text: str, count: int, length: int) -> list[list[int]]:
        letters = _LETTERS_A_TOKEN * length
        if len(text) > count * letters:  # Tokenising all of a large file would take minutes.
            starts = _spread(range(len(text)), count)
            runs = self._vocabulary.encode([text[start : start + letters] for start in starts])
        else:
            [ids] = self._vocabulary.encode([text])
            runs = [ids[first : first + length] for first in range(0, len(ids), length)]
        return [self._vocabulary.opened(run)[:length] for run in runs if run]

    def _chat(self, chat: Document, length: int) -> list[int]:
        """Images come on top of `length`, and none is cut off."""
        [ids] = self._encoder.encode([chat.body], templated=True, variables={}, policy=ImagePolicy(trusted=True))
        if isinstance(ids, _core.TailraceError):
            raise ids
        images = image_rows(ids, self._vision)
        del ids[max([length + sum(map(len, images)), *(rows.stop + 1 for rows in images)]) :]
        return ids
