"""Reads tool calls from a reply, while it comes.

Models drop markers and borrow one another's layouts, so one reader takes them all. What it needs is the name of a
function that was offered, and the beginning of its arguments. From there on the text is a call, however it goes on.
"""

import dataclasses
import enum
import functools
import json
import re
from collections.abc import Collection
from typing import Protocol

from tailrace.text.bare_values import BareValue, Parameters
from tailrace.text.call_formats import CallFormat
from tailrace.text.cursor import BLANKS, Cursor, Reading, Words, Write
from tailrace.text.loose_json import QUOTES, RawQuote, as_json, copy_value, escaped, read_value
from tailrace.text.tools import Functions

_NAME_KEYS = ("name", "function", "tool", "tool_name")
_ARGUMENTS_KEYS = ("arguments", "parameters", "args", "input")
_NOTE_KEYS = ("id", "type", "index")

_FENCES = Words("```json", "```xml", "```")
_FUNCTION, _END_FUNCTION = Words("<function=", "<function name=", "<invoke name="), Words("</function>", "</invoke>")
_PARAMETER, _END_PARAMETER = Words("<parameter=", "<parameter name="), Words("</parameter>")
_KEY, _END_KEY = Words("<arg_key>"), Words("</arg_key>")
_VALUE, _END_VALUE = Words("<arg_value>"), Words("</arg_value>")
_ANY_PARAMETER = Words("<parameter ", "<parameter=", "<parameter>")
_NEXT_KEY = Words("<arg_key>", "\n<arg_key>")
_CALL_ID = Words("[CALL_ID]")
_NEWLINE, _BRACE, _BRACKET, _ANGLE, _ROUND = Words("\r\n", "\n"), Words("}"), Words("]"), Words(">"), Words(")")

_BETWEEN = re.compile(r"[\s,;]*")
_AROUND_NAME = re.compile(r"""["' ]*""")
_TO_TAG = re.compile(r"[^<>\n]*")
_UNMARKED = re.compile(r"[^<\[\r\n]*")
_CALL_NUMBER = re.compile(r"[:0-9]*")
_ALPHANUMERIC = re.compile(r"\w*")


class Place(enum.IntEnum):
    """Where a reply has got to. The further down, the less it takes for unmarked text to be a call."""

    QUOTED = 0  # In code, which may show a call without making one.
    WITHIN_LINE = 1
    LINE = 2
    START = 3


class Calls(Protocol):
    def open_call(self, name: str) -> None: ...

    def add_arguments(self, text: str) -> None: ...

    def close_call(self) -> None: ...


class _Trial:
    def open_call(self, name: str) -> None:
        pass

    add_arguments = open_call

    def close_call(self) -> None:
        pass


@dataclasses.dataclass(frozen=True)
class Offer:
    """What a reply may call, and how."""

    format: CallFormat
    functions: Functions
    guarded: Collection[str] = ()  # A grammar checks calls to these, so a call counts only as that spells it.
    calls_or_answer: bool = False  # The grammar allows no text around calls, and an answer holds none.
    quote: str = ""  # What stands in for the format's, if anything does.

    @functools.cached_property
    def names(self) -> Words:
        return Words(*self.functions, *(f"functions.{name}" for name in self.functions))

    @functools.cached_property
    def heads(self) -> Words:
        """Those after which the grammar checks the arguments, though the opener is missing."""
        checks = self.format.opens_bare if self.calls_or_answer else self.format.head_tells
        return Words(*map(self.format.head, self.guarded if checks else ()))

    @functools.cached_property
    def openers(self) -> Words:
        return Words(self.format.opener, *self.format.other_openers)

    @functools.cached_property
    def closers(self) -> Words:
        return Words(self.format.closer, *self.format.other_closers)

    @functools.cached_property
    def call_openers(self) -> Words:
        return Words(self.format.call_opener, *self.format.other_call_openers)

    @functools.cached_property
    def call_closers(self) -> Words:
        return Words(self.format.call_closer)

    @functools.cached_property
    def after_name(self) -> Words:
        return Words(self.format.after_name)

    @functools.cached_property
    def next_parameter(self) -> Words:
        """Only as the format has it, since XML within a value may have much the same tag."""
        return Words("<parameter=", "\n<parameter=") if self.format.pads_values else Words("\n<parameter name=")

    @functools.cached_property
    def next_call(self) -> Words:
        form = self.format
        return Words(form.opener, *form.other_openers, *map(form.head, () if form.joint is None else self.functions))

    @functools.cached_property
    def raw_quote(self) -> RawQuote | None:
        return RawQuote(self.quote or self.format.quote) if self.format.quote else None

    @functools.cached_property
    def ends(self) -> Words:
        """Each shows that a call is over."""
        form, tags = self.format, ("</function>", "</invoke>", "</parameter>")
        return Words(form.opener, form.closer, form.call_closer, *form.other_closers, *tags)


class CallReader:
    def __init__(self, cursor: Cursor, offer: Offer, calls: Calls) -> None:
        self._cursor, self._offer, self._calls = cursor, offer, calls
        self._parameters: dict[str, Parameters] = {}
        self._marked = False  # Whether an opener stands before the call in hand.
        self._checked = False  # Whether a grammar has it in hand too.
        self._is_sound = True
        self._closed = False

    def read(self, place: Place) -> Reading[bool]:
        """The calls that begin here. If there are none, the cursor is left wherever that became clear."""
        cursor, offer = self._cursor, self._offer
        start = cursor.place
        if opener := (yield from cursor.take(offer.openers)):
            self._marked = True
            return (yield from self._group(Place.START, checked=opener == offer.format.opener))
        self._marked = False
        character = yield from cursor.peek()
        if place == Place.QUOTED or (place == Place.WITHIN_LINE and character not in "{[<"):
            return False
        if place == Place.WITHIN_LINE and character != "<":
            # JSON within a line may be an example, unless nothing but the closer or the end follows it.
            calls, self._calls, self._is_sound = self._calls, _Trial(), True
            found = (yield from self._group(Place.LINE, checked=False)) and self._is_sound
            self._calls = calls
            yield from cursor.run(BLANKS)
            if not (found and (self._closed or (yield from cursor.finished()))):
                return False
            cursor.go_to(start)
        return (yield from self._group(place, checked=False))

    def _group(self, place: Place, checked: bool) -> Reading[bool]:
        """Calls one after another, and what wraps them."""
        cursor, offer = self._cursor, self._offer
        start = cursor.place
        fenced = place == Place.START and (yield from cursor.take_after_blanks(_FENCES))
        listed = (yield from cursor.next_after_blanks()) == "[" and bool(cursor.step())
        yield from cursor.run(BLANKS)
        may_name = (
            self._marked or (place >= Place.LINE and offer.format.names_first) or (listed and place == Place.START)
        )
        if not (yield from self._call(checked, may_name, leads=place == Place.START and cursor.place == start)):
            return False
        self._marked &= listed or bool(offer.format.closer)
        while True:
            end = cursor.place
            yield from cursor.run(_BETWEEN)
            if not (yield from self._call(checked and self._marked, listed or offer.format.names_first, leads=False)):
                break
        cursor.go_to(end)
        while (yield from cursor.take_after_blanks(_BRACE)):
            pass
        for wrapping, word in ((listed, _BRACKET), (fenced, _FENCES)):
            if wrapping:
                yield from cursor.take_after_blanks(word)
        self._closed = bool((yield from cursor.take_after_blanks(offer.closers)))
        return True

    def _call(self, checked: bool, may_name: bool, leads: bool) -> Reading[bool]:
        cursor, offer = self._cursor, self._offer
        self._checked = checked or (
            (leads or not offer.format.names_first) and bool((yield from cursor.sees(offer.heads)))
        )
        if (yield from cursor.take(offer.call_openers)):
            yield from cursor.run(BLANKS)
            if found := (yield from self._named_call(is_opened=True)):
                yield from cursor.take_after_blanks(offer.call_closers)
            return found
        character = yield from cursor.peek()
        if character == "{":
            return (yield from self._json_call())
        if character == "<":
            return (yield from self._function_call())
        return may_name and (yield from self._named_call())

    def _offered(self, name: object) -> str:
        """Empty unless it may be called here."""
        functions = self._offer.functions
        if not isinstance(name, str):
            return ""
        name = name if name in functions else name.strip().removeprefix("functions.")
        return name if name in functions and (self._checked or name not in self._offer.guarded) else ""

    def _parameters_of(self, name: str) -> Parameters:
        if name not in self._parameters:
            self._parameters[name] = Parameters(self._offer.functions[name].get("parameters") or {})
        return self._parameters[name]

    def _whole(self, name: str, arguments: str) -> bool:
        self._calls.open_call(name)
        self._calls.add_arguments(arguments)
        self._calls.close_call()
        return True

    def _is_over(self) -> Reading[bool]:
        yield from self._cursor.run(BLANKS)
        return bool((yield from self._cursor.sees(self._offer.ends))) or (yield from self._cursor.finished())

    def _json_call(self) -> Reading[bool]:
        """{"name": ..., "arguments": ...}, in any order, and perhaps under "function"."""
        cursor, name, depth = self._cursor, "", 0
        arguments: str | None = None
        others: dict[str, str] = {}
        while depth < 2 and (yield from cursor.next_after_blanks()) == "{":
            depth += len(cursor.step())
        while (key := (yield from self._key())) is not None:
            character = yield from cursor.next_after_blanks()
            is_known = self._marked or key in (*_NAME_KEYS, *_ARGUMENTS_KEYS, *_NOTE_KEYS)
            if key == "function" and character == "{" and depth < 2:
                depth += len(cursor.step())
            elif key in _ARGUMENTS_KEYS and character == "{" and name and others.keys() <= {*_NOTE_KEYS}:
                if (yield from self._json_arguments(name)):
                    yield from self._rest_of_object(depth)
                return True
            elif not (is_known and (value := (yield from read_value(cursor, self._offer.ends)))):
                return False
            elif key in _NAME_KEYS and not name:
                if not (character in QUOTES and (name := self._offered(json.loads(value)))):
                    return False
            elif key in _ARGUMENTS_KEYS and arguments is None and (found := _object_in(value)):
                arguments = found
            else:
                others[key] = value
        if not name or not ((yield from cursor.next_after_blanks()) == "}" or (yield from self._is_over())):
            return False
        yield from self._rest_of_object(depth)
        if arguments is None and others and all(key in self._parameters_of(name) for key in others):
            members = ", ".join(f'"{escaped(key)}": {value}' for key, value in others.items())
            arguments, others = f"{{{members}}}", {}
        if arguments is None and not (self._marked or self._offer.format.opens_bare):
            end = cursor.place
            if not (yield from cursor.take_after_blanks(self._offer.closers)):
                return False
            cursor.go_to(end)
        return others.keys() <= {*_NOTE_KEYS} and self._whole(name, arguments or "{}")

    def _key(self) -> Reading[str | None]:
        """A member's, with its colon. If there is none, the cursor stays."""
        cursor = self._cursor
        start = cursor.place
        yield from cursor.run(_BETWEEN)
        key = (yield from read_value(cursor)) if (yield from cursor.peek()) in QUOTES else None
        if key is not None and (yield from cursor.next_after_blanks()) == ":":
            cursor.step()
            return str(json.loads(key))
        cursor.go_to(start)
        if (yield from cursor.peek()) == ",":
            cursor.step()
        return None

    def _rest_of_object(self, depth: int) -> Reading[None]:
        for _ in range(depth):
            while (yield from self._key()) is not None:
                yield from read_value(self._cursor, self._offer.ends)
            if not (yield from self._cursor.take_after_blanks(_BRACE)):
                return

    def _json_arguments(self, name: str) -> Reading[bool]:
        """Whether they were sound. If not, the rest of the call is handed on as it stands."""
        cursor, write = self._cursor, self._calls.add_arguments
        self._calls.open_call(name)
        if not (is_sound := (yield from copy_value(cursor, write, self._offer.ends, self._offer.raw_quote))):
            self._is_sound = False
            while (yield from cursor.peek()) and not (yield from cursor.sees(self._offer.ends)):
                write(cursor.step())
                yield from cursor.run(_UNMARKED, write)
        self._calls.close_call()
        return is_sound

    def _named_call(self, is_opened: bool = False) -> Reading[bool]:
        """The name, and then JSON, Python's keywords or GLM's tags."""
        cursor = self._cursor
        if not (name := self._offered((yield from cursor.take(self._offer.names)))):
            return False
        if (yield from cursor.take_after_blanks(_CALL_ID)):
            yield from cursor.run(_ALPHANUMERIC)
        if is_opened and (yield from cursor.peek()) == ":":
            yield from cursor.run(_CALL_NUMBER)
        is_parted = yield from cursor.take_after_blanks(self._offer.after_name)
        is_plain = is_parted or is_opened or self._marked or self._checked
        fenced = is_plain and (yield from cursor.take_after_blanks(_FENCES))
        start = cursor.place
        character = yield from cursor.next_after_blanks()
        if (yield from cursor.sees(_KEY)):
            return (yield from self._tagged_arguments(name, _KEY))
        if character not in ("{", "("):
            closes = (yield from cursor.sees(self._offer.closers)) or (is_plain and (yield from self._is_over()))
            return bool(closes) and self._whole(name, "{}")
        if character == "(" and cursor.place > start:
            return False
        start = cursor.place
        cursor.step()
        following = yield from cursor.next_after_blanks()
        wrapped = character == "(" and following == "{"
        if character == "(" and not wrapped:
            key = yield from cursor.span(_ALPHANUMERIC)
            has_keyword = key in self._parameters_of(name) and (yield from cursor.next_after_blanks()) == "="
            # A line of code may well begin so.
            if not (has_keyword or following == ")") or (self._offer.format.names_first and not is_plain):
                return False
        elif not (is_plain or wrapped or following in (*QUOTES, "}")):
            return False
        if not wrapped:
            cursor.go_to(start)
        yield from self._json_arguments(name)
        for wrapping, word in ((wrapped, _ROUND), (fenced, _FENCES)):
            if wrapping:
                yield from cursor.take_after_blanks(word)
        return True

    def _function_call(self) -> Reading[bool]:
        """<function=NAME> or MiniMax's <invoke>, and then tags of parameters or, as Llama has it, JSON."""
        cursor = self._cursor
        if not (yield from cursor.take(_FUNCTION)):
            return False
        yield from cursor.run(_AROUND_NAME)
        if not (name := self._offered((yield from cursor.take(self._offer.names)))):
            return False
        yield from cursor.run(_AROUND_NAME)
        yield from cursor.take(_ANGLE)
        if (yield from cursor.next_after_blanks()) == "{":
            yield from self._json_arguments(name)
        elif (yield from cursor.sees(_PARAMETER)):
            if not (yield from self._tagged_arguments(name, _PARAMETER)):
                return False
        elif (yield from cursor.sees(self._offer.ends)) or (self._marked and (yield from cursor.finished())):
            self._whole(name, "{}")
        else:
            return False
        yield from cursor.take_after_blanks(_END_PARAMETER)
        yield from cursor.take_after_blanks(_END_FUNCTION)
        return True

    def _tagged_key(self, tag: Words) -> Reading[str | None]:
        """With the tags up to its value."""
        cursor = self._cursor
        if not (yield from cursor.take_after_blanks(tag)):
            return None
        key = (yield from cursor.span(_TO_TAG)).strip("\"' \r")
        if tag is _PARAMETER:
            return key if (yield from cursor.take(_ANGLE)) or (yield from cursor.peek()) == "\n" else None
        yield from cursor.take_after_blanks(_END_KEY)
        return key if (yield from cursor.take_after_blanks(_VALUE)) else None

    def _tagged_arguments(self, name: str, tag: Words) -> Reading[bool]:
        cursor, write = self._cursor, self._calls.add_arguments
        if (key := (yield from self._tagged_key(tag))) is None:
            return False
        self._calls.open_call(name)
        seen: set[str] = set()
        while key is not None:
            write(f'{", " if seen else "{"}"{escaped(key)}": ')
            seen.add(key)
            if not (yield from self._tagged_value(name, key, tag, seen)):
                break
            end = cursor.place
            if (key := (yield from self._tagged_key(tag))) is None:
                is_cut = not (yield from cursor.next_after_blanks()) or (yield from self._is_cut_tag())
                if is_cut and cursor.cut:  # More arguments might have come, and half a tag is no content.
                    cursor.step(len((yield from cursor.peek())))
                    yield from cursor.run(_TO_TAG)
                    break
                cursor.go_to(end)
                write("}" * (yield from self._is_over()))
        self._calls.close_call()
        return True

    def _tagged_value(self, name: str, key: str, tag: Words, seen: set[str]) -> Reading[bool]:
        """Whether it ended before the reply did."""
        cursor, write = self._cursor, self._calls.add_arguments
        is_padded = tag is _PARAMETER and self._offer.format.pads_values
        gap = Words((yield from cursor.take(_NEWLINE)) or "\n") if is_padded else None
        value = BareValue(self._parameters_of(name).of(key), write)
        add: Write = value.add
        is_json = "string" not in value.kinds and (yield from cursor.peek()) in ("{", "[")
        if is_json:
            yield from copy_value(cursor, write, self._offer.ends)

            def add(text: str) -> None:
                write("".join(text.split()))

        depth = 0  # Of tags like its own, as in an XML file.
        while True:
            yield from cursor.run(_UNMARKED, add)
            start = cursor.place
            is_there = bool((yield from cursor.peek()))
            if gap:
                yield from cursor.take(gap)
            if not is_there or (yield from self._value_ends(name, tag, seen, depth > 0)):
                if not is_json:
                    value.end(whole=is_there)
                return is_there
            cursor.go_to(start)
            depth = max(depth + (yield from self._nesting(tag)), 0)
            add(cursor.step())

    def _nesting(self, tag: Words) -> Reading[int]:
        """1 before an opening tag like the value's own, and -1 before such a closing one."""
        cursor = self._cursor
        if (yield from cursor.sees(_END_PARAMETER if tag is _PARAMETER else _END_VALUE)):
            return -1
        if not (yield from cursor.sees(_ANY_PARAMETER if tag is _PARAMETER else _VALUE)):
            return 0
        start = cursor.place
        cursor.step()
        is_empty = (yield from cursor.span(_TO_TAG)).endswith("/")
        cursor.go_to(start)
        return int(not is_empty)

    def _value_ends(self, name: str, tag: Words, seen: set[str], is_nested: bool) -> Reading[bool]:
        """A value may hold tags, and its own closing tag may be missing, so what follows decides."""
        cursor, offer = self._cursor, self._offer
        is_exact = self._checked and name in offer.guarded
        is_closed = bool((yield from cursor.take(_END_PARAMETER if tag is _PARAMETER else _END_VALUE)))
        if is_exact or not (is_closed or (yield from cursor.peek()) in ("<", "\n")):
            return is_closed
        start = cursor.place
        if is_closed and not is_nested:
            # Models repeat the last closing tag. Ahead of another argument, the first of two is the value's.
            repeats = yield from cursor.take_after_blanks(_END_PARAMETER)
            ends = not (yield from cursor.next_after_blanks()) or bool((yield from cursor.sees(offer.ends)))
            ends = ends or (not repeats and bool((yield from cursor.sees(tag)) or (yield from self._is_cut_tag())))
        elif (yield from cursor.sees(offer.next_parameter if tag is _PARAMETER else _NEXT_KEY)):
            key, listed = (yield from self._tagged_key(tag)), self._parameters_of(name)
            is_free = is_closed and not any(each in listed for each in seen)
            ends = key is not None and key not in seen and (key in listed or is_free)
        elif is_closed or (yield from cursor.peek()) == "<":
            ends = bool((yield from cursor.take_after_blanks(_END_FUNCTION))) or is_closed
            ends |= bool((yield from cursor.take_after_blanks(offer.closers)))
            yield from cursor.run(BLANKS)
            ends = ends and bool((yield from cursor.finished()) or (yield from cursor.sees(offer.next_call)))
        else:
            ends = False
        cursor.go_to(start)
        return ends

    def _is_cut_tag(self) -> Reading[bool]:
        cursor = self._cursor
        start = cursor.place
        if (yield from cursor.peek()) != "<":
            return False
        cursor.step()
        yield from cursor.run(_TO_TAG)
        is_cut = not (yield from cursor.peek())
        cursor.go_to(start)
        return is_cut


def _object_in(value: str) -> str | None:
    """Arguments may come as a string of JSON, or as null for none."""
    text = json.loads(value) if value.startswith('"') else value
    found = "{}" if text.strip() in ("", "null", "[]") else as_json(text.encode(errors="backslashreplace").decode())
    return found if found and found.startswith("{") else None
