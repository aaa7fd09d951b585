"""Turns a request's tokens into text as they come, and finds its stop strings."""

import bisect
import codecs
from collections.abc import Mapping, Sequence

from tailrace.text.reasoning import Reasoning
from tailrace.text.vocabulary import Vocabulary


class ReplyText:
    """What `add` returns never depends on how the tokens were grouped.

    Text is held back while it ends in part of a character or of a stop string. `token_count` says how many tokens the
    text given so far accounts for: those that begin within it.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        *,
        skip_special: bool = True,
        stop_strings: Sequence[str] = (),
        include_stop: bool = False,
        min_tokens: int = 0,
        opening: str = "",
        kept_ids: frozenset[int] = frozenset(),
        stand_ins: Mapping[int, str] | None = None,
        reasoning: Reasoning | None = None,
    ) -> None:
        """`opening` is a character that belongs to the template if the reply begins with it.

        `kept_ids` are never skipped, and `stand_ins` replace their tokens. Stop strings spare `reasoning`.
        """
        self.token_count = 0
        self.stopped = ""  # The stop string that ended the reply.
        self._vocabulary = vocabulary
        self._skip_special = skip_special
        self._stop_strings = stop_strings
        self._include_stop = include_stop
        self._min_tokens = min_tokens
        self.opening = opening
        self._kept_ids = kept_ids
        self._stand_ins = stand_ins or {}
        self._finder = reasoning.finder() if reasoning and stop_strings else None  # Until the answer begins.
        self._answer_from = 0  # How much of `_held` lies before the answer.
        self._unfinished = b""
        self._held = ""
        self._held_starts: list[int] = []  # Where in `_held` each token not yet counted begins.

    def add(self, ids: Sequence[int], last: bool) -> str:
        if not self._stop_strings:
            self.token_count += len(ids)
            return self._decode(ids, last)
        for token in ids:
            self._held_starts.append(len(self._held))
            if (end := self._stop_in(self._decode([token], last=False))) is not None:
                return self._release(end)
        if not last:
            return self._release(self._undecided_from())
        if (end := self._stop_in(self._decode([], last=True), last=True)) is not None:
            return self._release(end)
        return self._release(len(self._held) + 1)

    def _decode(self, ids: Sequence[int], last: bool) -> str:
        if not self._stand_ins:
            return self._spell(ids, last)
        pieces, start = [], 0
        for place, token in enumerate(ids):
            if token in self._stand_ins:
                pieces += [self._spell(ids[start:place], last=True), self._stand_ins[token]]
                start = place + 1
        return "".join([*pieces, self._spell(ids[start:], last)])

    def _spell(self, ids: Sequence[int], last: bool) -> str:
        if self._kept_ids.isdisjoint(ids):
            data = self._unfinished + self._vocabulary.to_bytes(ids, self._skip_special)
        else:
            skips = (self._skip_special and token not in self._kept_ids for token in ids)
            data = self._unfinished + b"".join(map(self._vocabulary.to_bytes, zip(ids), skips))
        text, used = codecs.utf_8_decode(data, "replace", last)
        self._unfinished = data[used:]
        if text and self.opening:
            text, self.opening = text.removeprefix(self.opening), ""
        return text

    def _stop_in(self, gained: str, last: bool = False) -> int | None:
        """Holds `gained` too. If that completes a stop string, gives where the reply ends."""
        known = len(self._held)
        self._held += gained
        if finder := self._finder:
            known = self._answer_from = finder.skip(self._held, self._answer_from, last)
            if not finder.found:
                return None
            self._finder = None
        if self.token_count + len(self._held_starts) <= self._min_tokens:
            return None
        starts = (
            (self._held.find(stop, max(known - len(stop) + 1, self._answer_from)), stop) for stop in self._stop_strings
        )
        matches = [(start + len(stop), start) for start, stop in starts if start >= 0]
        if not matches:
            return None
        end, start = min(matches)
        self.stopped = self._held[start:end]
        return end if self._include_stop else start

    def _undecided_from(self) -> int:
        if self._finder:
            return self._answer_from
        held = self._held
        earliest = len(held)
        for stop in self._stop_strings:
            start = held.find(stop[0], max(len(held) - len(stop) + 1, self._answer_from), earliest)
            while start >= 0 and not stop.startswith(held[start:]):
                start = held.find(stop[0], start + 1, earliest)
            if start >= 0:
                earliest = start
        return earliest

    def _release(self, end: int) -> str:
        counted = bisect.bisect_left(self._held_starts, end)
        self.token_count += counted
        self._answer_from = self._answer_from and max(self._answer_from - end, 0)
        self._held_starts = [start - end for start in self._held_starts[counted:]]
        text, self._held = self._held[:end], self._held[end:]
        return text
