"""Where a reply's reasoning begins and ends."""

import dataclasses
from typing import NamedTuple, Protocol


class Markers(NamedTuple):
    opener: str
    closer: str


THINK, MISTRAL_THINK = Markers("<think>", "</think>"), Markers("[THINK]", "[/THINK]")
GEMMA_THOUGHT = Markers("<|channel>thought", "<channel|>")
# Those that a message may hold in its text. Gemma's template takes reasoning only apart from that.
ALL_MARKERS = (MISTRAL_THINK, THINK)


def markers_shown_by(source: str) -> Markers | None:
    known = (GEMMA_THOUGHT, *ALL_MARKERS)
    return next((markers for markers in known if any(marker in source for marker in markers)), None)


class Finder(Protocol):
    """Follows a reply up to the first character that its parser would take for its answer."""

    found: bool

    def skip(self, text: str, start: int, last: bool) -> int:
        """Where in the text the answer begins, or else how much of it is sure to lie before that."""


@dataclasses.dataclass(frozen=True)
class Reasoning:
    """Of a reply that may have some."""

    markers: Markers = THINK
    begun: bool = False  # By the prompt. Otherwise there is none unless the reply opens with the marker.
    has_text: bool = False  # Whether the prompt has its first words too, so that a blank belongs to it.

    def finder(self) -> Finder:
        return _AnswerFinder(self)


class _AnswerFinder:
    def __init__(self, reasoning: Reasoning) -> None:
        self.found = False
        self._markers = reasoning.markers
        self._begun, self._closed = reasoning.begun, False

    def skip(self, text: str, start: int, last: bool) -> int:
        opener, closer = self._markers
        if not self._begun:
            rest = text[start:].lstrip()
            self._begun = rest.startswith(opener)
            if not self._begun:
                self.found = last or not opener.startswith(rest)
                return start
        if not self._closed:
            end = text.find(closer, start)
            if end < 0:
                held = text.find(closer[0], max(len(text) - len(closer) + 1, start))
                return len(text) if last or held < 0 else held
            start, self._closed = end + len(closer), True
        rest = text[start:].lstrip()
        self.found = bool(rest)
        return len(text) - len(rest)
