"""Sorts a reply's text, as it comes, into reasoning, content and tool calls."""

import dataclasses
import functools
import itertools
import operator
import re
from collections.abc import Mapping, Sequence

from tailrace.text.call_reader import CallReader, Offer, Place
from tailrace.text.cursor import BLANKS, Cursor, Reading, Words
from tailrace.text.reasoning import Reasoning
from tailrace.text.tools import ToolCall

REASONING, CONTENT = "reasoning", "content"
_FENCE = Words("```")
# Text that proves to be no call is read again from its second character, but only so often.
_REREADS, _SPARE_CHARACTERS = 4, 4096
_words = functools.lru_cache(256)(Words)


def stand_ins_for(spellings: Sequence[str]) -> dict[str, str]:
    """Halves of surrogate pairs, which no decoded text holds. So a model cannot spell them."""
    return {spelling: chr(0xD900 + place) for place, spelling in enumerate(spellings)}


@dataclasses.dataclass(slots=True)
class Delta:
    """What a reply has gained, in the order of these fields."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class _Call:
    name: str
    index: int
    id: str
    is_new: bool = True
    is_closed: bool = False


class ReplyParser:
    """The deltas join to the same whole however the text is cut. Whitespace that touches a marker is dropped."""

    def __init__(
        self,
        reasoning: Reasoning | None = None,
        offer: Offer | None = None,
        *,
        several: bool = True,
        hidden: Sequence[str] = (),
        stand_ins: Mapping[str, str] | None = None,
    ) -> None:
        """`hidden` are special tokens that the text keeps only for this parser's sake.

        `stand_ins` has the characters that take the places of some special tokens, by their spellings.
        """
        self.call_count = 0
        self.in_reasoning = bool(reasoning and reasoning.begun)
        self._offer = offer
        self._several = several
        self._hidden_texts = hidden
        self._hidden = _words(*hidden)
        self._stand_ins = stand_ins or {}
        self._spelled = {ord(character): spelling for spelling, character in self._stand_ins.items()}
        self._shown = {code: "" if spelling in hidden else spelling for code, spelling in self._spelled.items()}
        self._cursor = Cursor()
        self._gains: list[tuple[str | _Call, str]] = []
        self._kind = CONTENT
        self._blanks: list[str] = []  # Held, as a marker may follow.
        self._last_said = ""
        self._call: _Call | None = None
        self._reading = self._read(reasoning)

    def feed(self, text: str, finish: str | None = None) -> list[Delta]:
        """`finish` is "stop" if the model ended the reply here, and anything else if it was cut."""
        cursor = self._cursor
        cursor.add(text)
        if finish is not None:
            cursor.ended, cursor.cut = True, finish != "stop"
        next(self._reading, None)
        gains, self._gains = self._gains, []
        if self._stand_ins:
            gains = [(to, gain.translate(self._shown if isinstance(to, str) else self._spelled)) for to, gain in gains]
        if len(gains) == 1 and isinstance(kind := gains[0][0], str):
            return [Delta(gains[0][1]) if kind is REASONING else Delta("", gains[0][1])]
        deltas: list[Delta] = []
        for kind, group in itertools.groupby(gains, operator.itemgetter(0)):
            gained = "".join(map(operator.itemgetter(1), group))
            if not deltas or kind is REASONING or (deltas[-1].calls and kind is CONTENT):
                deltas.append(Delta())
            if isinstance(kind, str):
                setattr(deltas[-1], kind, gained)
            else:
                deltas[-1].calls.append(ToolCall(kind.name, gained, kind.index, kind.id, kind.is_new, kind.is_closed))
                kind.is_new = False
        return deltas

    def open_call(self, name: str) -> None:
        if self._offer and (self._several or not self.call_count):
            self._call = _Call(name, self.call_count, self._offer.format.new_id())
            self._gains.append((self._call, ""))
            self.call_count += 1

    def add_arguments(self, text: str) -> None:
        if self._call and text:
            self._gains.append((self._call, text))

    def close_call(self) -> None:
        if self._call:
            self._gains.append((self._call, ""))
            self._call.is_closed, self._call = True, None

    def _say(self, text: str) -> None:
        said = text.rstrip()
        if said:
            self._gains.append((self._kind, "".join([*self._blanks, said]) if self._blanks else said))
            self._blanks, self._last_said = [], said
        if len(said) < len(text):
            self._blanks.append(text[len(said) :])

    def _say_all(self, text: str = "") -> None:
        if text := "".join([*self._blanks, text]) if self._blanks else text:
            self._gains.append((self._kind, text))
            self._blanks = []

    def _up_to(self, *markers: str) -> re.Pattern[str]:
        """A run of characters with which no marker begins."""
        firsts = "".join(sorted({text[0] for text in (*markers, *self._hidden_texts)}))
        return re.compile(f"[^{re.escape(firsts)}]*" if firsts else "(?s).*")

    def _read(self, reasoning: Reasoning | None) -> Reading[None]:
        cursor = self._cursor
        if reasoning and ((yield from cursor.take_after_blanks(_words(reasoning.markers.opener))) or reasoning.begun):
            self._kind, self.in_reasoning = REASONING, True
            if not reasoning.has_text:
                yield from cursor.run(BLANKS)
            yield from self._read_reasoning(reasoning.markers.closer)
            self._kind, self.in_reasoning, self._blanks, self._last_said = CONTENT, False, [], ""
            yield from cursor.run(BLANKS)
        if self._offer:
            yield from self._read_calls_and_text(self._offer)
        plain = self._up_to()
        while True:
            yield from cursor.run(plain, self._say_all)
            if not (yield from cursor.peek()):
                return self._say_all()
            if not (yield from cursor.take(self._hidden)):
                self._say_all(cursor.step())

    def _read_reasoning(self, closer: str) -> Reading[None]:
        cursor, offer = self._cursor, self._offer
        watches = offer is not None and not offer.guarded
        openers = _words(*[offer.format.opener] if offer and watches else [])
        plain, closers = self._up_to(closer, *[offer.format.opener] if offer else []), _words(closer)
        while True:
            yield from cursor.run(plain, self._say)
            if not (yield from cursor.peek()):
                return self._say_all()
            if (yield from cursor.take(closers)):
                return None
            if watches and self._begins_line() and (yield from cursor.sees(openers)):
                watches = False
                if (yield from self._ends_in_calls(plain, closers)):
                    return None
            elif not (yield from cursor.take(self._hidden)):
                self._say(cursor.step())

    def _ends_in_calls(self, plain: re.Pattern[str], closers: Words) -> Reading[bool]:
        """Models go from reasoning to calls without closing it. They may also draft a call, and reason on."""
        cursor, start = self._cursor, self._cursor.place
        while (yield from cursor.peek()) and not (yield from cursor.sees(closers)):
            cursor.step()
            yield from cursor.run(plain)
        is_finished, length = (yield from cursor.finished()), cursor.place - start
        cursor.go_to(start)
        deltas = ReplyParser(None, self._offer).feed(cursor.step(length), "stop") if is_finished else []
        cursor.go_to(start)
        return bool(deltas) and not any(delta.content for delta in deltas)

    def _begins_line(self) -> bool:
        return not self._last_said or any("\n" in blanks for blanks in self._blanks)

    def _read_calls_and_text(self, offer: Offer) -> Reading[None]:
        cursor = self._cursor
        reader = CallReader(cursor, offer, self)
        begins_with_text = offer.format.names_first or offer.format.call_opener[:1].isalpha()
        plain = self._up_to(offer.format.opener, "<", "{", "[", "`", *"\n" * begins_with_text)
        is_first, is_fenced, reread = True, False, 0
        while True:
            yield from cursor.run(BLANKS, self._say)
            if not (yield from cursor.peek()):
                return
            start = cursor.place
            if is_fenced or (self._last_said.endswith("`") and not self._blanks):
                place = Place.QUOTED
            else:
                place = Place.START if is_first else Place.LINE if self._begins_line() else Place.WITHIN_LINE
            is_first = False
            if (yield from reader.read(place)):
                self._blanks, self._last_said = [], ""
                yield from cursor.run(BLANKS)
                continue
            length = cursor.place - start
            cursor.go_to(start)
            if offer.calls_or_answer and not self.call_count:
                return
            reread += length
            if length and reread > _REREADS * (start + length) + _SPARE_CHARACTERS:
                self._say(self._hidden.pattern.sub("", cursor.step(length)))
            elif fence := (yield from cursor.take(_FENCE)):
                is_fenced = not is_fenced and self._begins_line()
                self._say(fence)
            elif not (yield from cursor.take(self._hidden)):
                self._say(cursor.step())
            yield from cursor.run(plain, self._say)
