"""Sorts a reply's text, as it comes, into reasoning, content and tool calls."""

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from typing import Literal

from tailrace.text.call_formats import CallFormat, Functions
from tailrace.text.codec import any_of
from tailrace.text.tools import ToolCall

THINK, END_THINK = "<think>", "</think>"
# Whether the reply begins within its reasoning, may open with some, or is not searched for any.
Reasoning = Literal["inside", "optional", "none"]


@dataclasses.dataclass
class Delta:
    """What a reply has gained, in the order of these fields. A call comes whole."""

    reasoning: str = ""
    content: str = ""
    calls: list[ToolCall] = dataclasses.field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.content or self.calls)


class ReplyParser:
    """The deltas join to the same whole however the text is cut. Whitespace that touches a marker is dropped."""

    def __init__(
        self,
        reasoning: Reasoning = "none",
        call_format: CallFormat | None = None,
        functions: Functions | None = None,
        *,
        several: bool = True,
        hidden: Sequence[str] = (),
    ) -> None:
        """`hidden` are special tokens that the text keeps only for this parser's sake."""
        self.call_count = 0
        self.in_reasoning = reasoning == "inside"
        self._format = call_format
        self._functions = functions or {}
        self._several = several
        self._hidden = hidden
        self._held = ""
        self._last = False
        self._delta = Delta()
        self._call_opening = ""  # What came before the body of the call in hand: content, should that be no call.
        self._searched = 0  # How much of that body is known to hold no end.
        # Each state takes what it can from `_held`, and says whether to go on.
        self._state: Callable[[], bool] = self._before_answer if reasoning == "none" else self._before_reasoning
        self._strips = False

    def add(self, text: str, last: bool) -> Delta:
        self._held += text
        self._last = last
        self._delta = Delta()
        while True:
            if self._strips:
                self._held = self._held.lstrip()
                self._strips = not self._held
            if not self._state():
                return self._delta

    def _enter(self, state: Callable[[], bool], skip: int = 0, strip: bool = False) -> bool:
        self._state, self._held = state, self._held[skip:]
        self._strips |= strip
        return True

    def _begins_with(self, beginnings: Sequence[str]) -> bool | None:
        """None while it is too early to tell."""
        text = self._held.lstrip()
        if text.startswith(tuple(beginnings)):
            return True
        return None if not self._last and any(beginning.startswith(text) for beginning in beginnings) else False

    def _before_reasoning(self) -> bool:
        opens = self._begins_with([THINK])
        if opens is None:
            return False
        self.in_reasoning |= opens
        if not self.in_reasoning:
            return self._enter(self._before_answer)
        return self._enter(self._reasoning, self._held.index(THINK) + len(THINK) if opens else 0, strip=True)

    def _reasoning(self) -> bool:
        text, found = self._take_until([END_THINK])
        self._delta.reasoning += text
        if not found:
            return False
        self.in_reasoning = False
        return self._enter(self._before_answer, len(self._held) - len(self._held.lstrip()) + len(END_THINK), strip=True)

    def _before_answer(self) -> bool:
        is_call = self._begins_with(self._format.bare_beginnings(self._functions)) if self._format else False
        return is_call is not None and self._enter(self._call if is_call else self._content)

    def _content(self) -> bool:
        text, found = self._take_until([self._format.opener] if self._format else [])
        self._delta.content += text
        if not found or not self._format:
            return False
        self._call_opening = self._held[: self._held.index(self._format.opener) + len(self._format.opener)]
        return self._enter(self._call, len(self._call_opening))

    def _call(self) -> bool:
        if not self._format:
            return False
        marker, closer = self._format.closer or self._format.opener, self._format.closer
        end = self._held.find(marker, self._searched)
        while end >= 0 and self._format.is_cut_short(self._held[:end]):
            end = self._held.find(marker, end + 1)
        if end < 0 and not self._last:
            self._searched = max(len(self._held) - len(marker) + 1, 0)
            return False
        end = len(self._held) if end < 0 else end
        calls = self._read(self._format, self._held[:end])
        if not calls:
            self._delta.content += self._visible(self._call_opening + self._held[: end + len(closer)])
        for name, arguments in calls:
            if self._several or not self.call_count:
                self._delta.calls.append(ToolCall(name, arguments, self.call_count))
                self.call_count += 1
        self._call_opening, self._searched = "", 0
        return self._enter(self._content, end + len(closer), strip=bool(calls))

    def _read(self, call_format: CallFormat, body: str) -> list[tuple[str, str]]:
        try:
            calls = call_format.read(body, self._functions)
            if all(name in self._functions and isinstance(arguments, dict) for name, arguments in calls):
                return [(name, _to_json(arguments)) for name, arguments in calls]
        except (ValueError, RecursionError):
            pass
        return []

    def _take_until(self, markers: list[str]) -> tuple[str, bool]:
        """Takes the text that is sure to lie before any of the markers, bar whitespace that may touch one."""
        held = self._held
        starts = [start for marker in markers if (start := held.find(marker)) >= 0]
        end = min(starts, default=len(held))
        if not starts and not self._last:
            end -= max((_overlap(held, marker) for marker in (*markers, *self._hidden)), default=0)
        if starts or (markers and not self._last):
            end = len(held[:end].rstrip())
        self._held = held[end:]
        return self._visible(held[:end]), bool(starts)

    def _visible(self, text: str) -> str:
        return re.sub(any_of(self._hidden), "", text) if self._hidden else text


def _overlap(text: str, marker: str) -> int:
    """The length of the longest end of `text` that begins the marker and does not complete it."""
    start = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) - start if start >= 0 else 0


def _to_json(arguments: object) -> str:
    """An escape in the model's JSON may name half a surrogate pair, which only an escape can carry."""
    return json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
