"""A place in a text that is still arriving.

Its readers are generators, which yield until the text can answer them. So what they read never depends on how the
text was cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from tailrace.text.codec import any_of

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]
Write = Callable[[str], object]

BLANKS = re.compile(r"\s*")


class Words:
    """Texts of which the longest that is there is taken."""

    def __init__(self, *texts: str) -> None:
        self.pattern = re.compile(any_of(filter(None, texts)))
        self.beginnings = {text[:length] for text in texts for length in range(len(text))}
        self.longest = max(map(len, texts), default=0)


def ignore(text: str) -> None:
    pass


class Cursor:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.ended = ended
        self.cut = False  # Whether it ended before its writer had finished.
        self._text = text
        self._at = 0
        self._past: list[str] = []
        self._past_length = 0

    def add(self, text: str) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
            self._past_length += self._at
        self._text, self._at = self._text[self._at :] + text, 0

    @property
    def place(self) -> int:
        return self._past_length + self._at

    def go_to(self, place: int) -> None:
        """One at which it has been."""
        pieces = [self._text]
        while place < self._past_length:
            pieces.append(self._past.pop())
            self._past_length -= len(pieces[-1])
        self._text, self._at = "".join(reversed(pieces)), place - self._past_length

    def step(self, count: int = 1) -> str:
        """Takes what is known to be there."""
        self._at += count
        return self._text[self._at - count : self._at]

    def peek(self) -> Reading[str]:
        """The next character, or none at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def finished(self) -> Reading[bool]:
        """Whether the writer chose to end here."""
        return not (yield from self.peek()) and not self.cut

    def sees(self, words: Words) -> Reading[str]:
        while (
            len(self._text) - self._at < words.longest and not self.ended and self._text[self._at :] in words.beginnings
        ):
            yield
        found = words.pattern.match(self._text, self._at)
        return found[0] if found else ""

    def take(self, words: Words) -> Reading[str]:
        return self.step(len((yield from self.sees(words))))

    def run(self, characters: re.Pattern[str], write: Write = ignore) -> Reading[None]:
        """Hands on a run of a class of characters, as it comes."""
        while True:
            if (found := characters.match(self._text, self._at)) and (text := found[0]):
                self._at += len(text)
                write(text)
            if self._at < len(self._text) or self.ended:
                return
            yield

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        pieces: list[str] = []
        yield from self.run(characters, pieces.append)
        return "".join(pieces)

    def next_after_blanks(self) -> Reading[str]:
        yield from self.run(BLANKS)
        return self._text[self._at : self._at + 1]

    def take_after_blanks(self, words: Words) -> Reading[str]:
        """The blanks stay if no word follows them."""
        start = self.place
        yield from self.run(BLANKS)
        if not (word := (yield from self.take(words))):
            self.go_to(start)
        return word
