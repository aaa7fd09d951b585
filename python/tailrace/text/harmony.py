"""gpt-oss's replies: a series of messages, each with a header that names its channel and perhaps a recipient.

<|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>ANSWER<|return|>
<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
"""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tailrace.text.call_reader import Offer
from tailrace.text.codec import any_of
from tailrace.text.cursor import BLANKS, Cursor, Reading, Words, Write
from tailrace.text.grammar import ANY_TEXT, Grammar
from tailrace.text.loose_json import copy_value
from tailrace.text.reasoning import Finder, Markers, Reasoning
from tailrace.text.reply_parser import CONTENT, REASONING, ReplyParser

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, RETURN, CALL = "<|end|>", "<|return|>", "<|call|>"
MARKS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, CALL)

_LONGEST_HEADER = 400  # A function's name has at most 256 characters.
_RECIPIENT = re.compile(r"(?<!\w)to=(\S+)")
_CHANNEL_NAME = re.compile(r"\s*([a-z]*)")
_ALL = re.compile(r"(?s).*")


class _Marks(NamedTuple):
    """As a reply's text has them."""

    start: str
    channel: str
    constrain: str
    message: str
    ends: tuple[str, ...]

    @classmethod
    def of(cls, stand_ins: Mapping[str, str]) -> "_Marks":
        start, channel, constrain, message, *ends = (stand_ins.get(mark, mark) for mark in MARKS)
        return cls(start, channel, constrain, message, tuple(ends))

    @property
    def header_openers(self) -> tuple[str, ...]:
        return self.start, self.channel, self.constrain, self.message, "to="


@dataclasses.dataclass(frozen=True)
class Channels(Reasoning):
    """Where a prompt has left the model."""

    markers: Markers = Markers(MESSAGE, END)  # noqa: RUF009 - It is a tuple.
    channel: str = ""  # That of a message which the prompt has begun.
    marks: _Marks = _Marks.of({})  # noqa: RUF009

    @classmethod
    def after(cls, prompt: str, stand_ins: Mapping[str, str]) -> "Channels":
        header, begun, text = prompt.rpartition(START)[2].partition(MESSAGE)
        is_open = begun and not any(mark in text for mark in (END, RETURN, CALL))
        channel = ("analysis" if f"{CHANNEL}analysis" in header else "final") if is_open else ""
        return cls(begun=channel == "analysis", channel=channel, marks=_Marks.of(stand_ins))

    def finder(self) -> Finder:
        return _FinalFinder(self)


class _FinalFinder:
    def __init__(self, channels: Channels) -> None:
        self.found = False
        self._marks = channels.marks
        self._is_answering = channels.channel == "final"
        self._has_headers = channels.begun

    def skip(self, text: str, start: int, last: bool) -> int:
        marks = self._marks
        if not self._has_headers:
            rest = text[start:].lstrip()
            self._has_headers = not self._is_answering and rest.startswith(marks.header_openers)
            if not self._has_headers:
                is_undecided = any(opener.startswith(rest) for opener in marks.header_openers)
                self.found = self._is_answering or last or not is_undecided
                return start
        while (header := text.find(marks.channel, start)) >= 0:
            if (end := text.find(marks.message, header)) < 0:
                is_overlong = len(text) - header > _LONGEST_HEADER
                return len(text) if last or is_overlong else header
            start = end + len(marks.message)
            if text[header + len(marks.channel) : end].lstrip().startswith("final"):
                self.found = True
                return start
        return len(text) if last else max(len(text) - len(marks.channel) + 1, start)


class HarmonyParser(ReplyParser):
    """`analysis` is reasoning, a message to a function is a call, and all else is content.

    Headers count as reasoning where tokens are counted, since they are no part of the answer.
    """

    def _read(self, reasoning: Reasoning | None) -> Reading[None]:
        cursor, marks = self._cursor, _Marks.of(self._stand_ins)
        self._marks = marks
        self._ends, self._bounds = Words(*marks.ends), Words(marks.start, marks.channel, *marks.ends)
        self._plain = re.compile(f"[^{re.escape(''.join(mark[0] for mark in (*marks[:-1], *marks.ends)))}]*")
        self._gaps = dict.fromkeys((REASONING, CONTENT), "")
        openers = Words(*marks.header_openers)
        if isinstance(reasoning, Channels) and reasoning.channel:
            yield from self._read_text(reasoning.channel)
        while (yield from cursor.peek()):
            start = cursor.place
            yield from cursor.run(BLANKS)
            if not (yield from cursor.sees(openers)):
                cursor.go_to(start)
                yield from self._read_text("final")
                continue
            self.in_reasoning = True
            channel, recipient = yield from self._read_header()
            if name := self._function_named(recipient):
                yield from self._read_call(name)
            else:
                yield from self._read_text(channel)

    def _read_header(self) -> Reading[tuple[str, str]]:
        """The channel and the recipient, which may stand on either side of it."""
        cursor, marks = self._cursor, self._marks
        start, header, opener = cursor.place, "", Words(marks.message)
        while not (is_whole := bool((yield from cursor.take(opener)))):
            if len(header) > _LONGEST_HEADER or not (yield from cursor.peek()) or (yield from cursor.sees(self._ends)):
                break
            header += cursor.step()
        before, marked, after = header.partition(marks.channel)
        named = _CHANNEL_NAME.match(after)
        channel = named[1] if named else ""
        if is_whole:
            recipient = _RECIPIENT.search(re.sub(any_of(marks[:-1]), " ", header))
            return channel, recipient[1] if recipient else ""
        if (yield from cursor.peek()) or not cursor.cut:
            # The model has left out the mark, and the text follows the channel's name.
            channel = next((name for name in ("analysis", "commentary", "final") if channel.startswith(name)), "")
            role = header.removeprefix(marks.start).removeprefix("assistant")
            cursor.go_to(start + (len(before + marked + channel) if marked else len(header) - len(role)))
            yield from cursor.run(BLANKS)
        return channel, ""

    def _function_named(self, recipient: str) -> str:
        functions = self._offer.functions if self._offer else {}
        return next((name for name in (recipient.removeprefix("functions."), recipient) if name in functions), "")

    def _read_body(self, write: Write) -> Reading[None]:
        cursor = self._cursor
        while True:
            yield from cursor.run(self._plain, write)
            if not (yield from cursor.peek()) or (yield from cursor.sees(self._bounds)):
                return
            write(cursor.step())

    def _read_text(self, channel: str) -> Reading[None]:
        self.in_reasoning = channel == "analysis"
        kind = REASONING if self.in_reasoning else CONTENT
        gap = self._gaps[kind]

        def write(text: str) -> None:
            nonlocal gap
            self._gains.append((kind, gap + text))
            gap, self._gaps[kind] = "", "\n\n"

        yield from self._read_body(write)
        yield from self._cursor.take(self._ends)

    def _read_call(self, name: str) -> Reading[None]:
        """The arguments have a cursor of their own, so that an unclosed string cannot swallow the message's end."""
        cursor, arguments = self._cursor, Cursor()
        reading = _copy_arguments(arguments, self.add_arguments)

        def write(text: str) -> None:
            arguments.add(text)
            next(reading, None)

        self.in_reasoning = False
        self.open_call(name)
        yield from self._read_body(write)
        arguments.ended, arguments.cut = True, cursor.cut and not (yield from cursor.peek())
        next(reading, None)
        self.close_call()
        yield from cursor.take(self._ends)


def _copy_arguments(cursor: Cursor, write: Write) -> Reading[None]:
    if not (yield from cursor.next_after_blanks()):
        write("{" if cursor.cut else "{}")
    elif not (yield from copy_value(cursor, write)):
        yield from cursor.run(_ALL, write)


def reply_rule(
    grammar: Grammar, channels: Channels, offer: Offer | None, answer: dict[str, Any] | None, is_bound: bool
) -> str:
    """Reasoning stays free. The reply ends with one call, or with the final message."""
    channel, message = grammar.marker(CHANNEL), grammar.marker(MESSAGE)
    as_json = f'(" "? {grammar.marker(CONSTRAIN)} "json" | " json")?'
    rest_of_text = f"{grammar.closed_by(END)} {grammar.marker(f'{START}assistant')}"
    final = grammar.answer(answer) if answer else "" if is_bound else ANY_TEXT
    calls = []
    if offer:
        for name, arguments in offer.format.argument_rules(grammar, offer.functions, offer.guarded).items():
            to = f" to=functions.{name}"
            header = f'{channel} {grammar.plain("commentary" + to)} | {grammar.plain(to)} {channel} "commentary"'
            calls.append(f"({header}) {as_json} {message} {arguments}")
    ending = grammar.any_of(calls + [f'{channel} "final" {as_json} {message} {final}'] * bool(final))
    if is_bound:
        reply = f'({channel} "analysis" {message} {rest_of_text})? {ending}'
    else:
        reply = f'({channel} ("analysis" | "commentary") {message} {rest_of_text})* {ending}'
    if channels.channel != "final":
        return f"{rest_of_text} {reply}" if channels.begun else reply
    called = [f"{grammar.marker(f'{END}{START}assistant')} {grammar.any_of(calls)}"] if calls else []
    return grammar.any_of([final] * bool(final) + called)
