"""Reads JSON as models write it, and writes it as JSON while it comes.

It forgives what has one reading: Python's quotes and constants, bare keys, a comma too many, control characters and
unknown escapes in strings, and brackets left open where the call ends. It also reads Gemma's
notation, whose keys are bare and whose strings stand unescaped between two marks.
"""

import json
import re

from tailrace.text.cursor import Cursor, Reading, Words, Write
from tailrace.text.tools import MAX_DEPTH

QUOTES = ('"', "'")
CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}

_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORD = re.compile(r"[\w.+-]*")
_UNESCAPED = re.compile(r"""[^"'\\]*""")
_ESCAPES = frozenset('"\\/bfnrt')
_HEX = frozenset("0123456789abcdefABCDEF")
_NO_WORDS = Words()
_TO_COLON = re.compile(r"[^:,{}\[\]<>\ud800-\udfff]*")


class RawQuote(Words):
    """The mark around a string that has no escapes."""

    def __init__(self, mark: str) -> None:
        super().__init__(mark)
        self.within = re.compile(f"[^{re.escape(mark[0])}]*")


def escaped(text: str) -> str:
    """As it stands within a JSON string."""
    return json.encoder.encode_basestring(text)[1:-1]


def copy_value(cursor: Cursor, write: Write, ends: Words = _NO_WORDS, raw: RawQuote | None = None) -> Reading[bool]:
    """False where it cannot go on. `(key=value)` is an object, and any of `ends` closes what is open."""
    closers: list[str] = []
    while True:
        character = yield from cursor.next_after_blanks()
        is_first = character in _CLOSERS and len(closers) < MAX_DEPTH and not (closers and character == "(")
        if is_first:
            closers.append(_CLOSERS[cursor.step()])
            write(character.replace("(", "{"))
        elif not (yield from _copy_scalar(cursor, write, raw)):
            return False
        while closers:
            has_comma = (yield from cursor.next_after_blanks()) == "," and not is_first and bool(cursor.step())
            if (yield from cursor.next_after_blanks()) == closers[-1]:
                cursor.step()
            elif is_first or has_comma:
                break
            elif not ((yield from cursor.sees(ends)) or (yield from cursor.finished())):
                return False
            write(closers.pop().replace(")", "}"))
            is_first = False
        if not closers:
            return True
        write("" if is_first else ", ")
        if closers[-1] != "]" and not (yield from _copy_key(cursor, write, raw)):
            return False


def read_value(cursor: Cursor, ends: Words = _NO_WORDS) -> Reading[str | None]:
    pieces: list[str] = []
    return "".join(pieces) if (yield from copy_value(cursor, pieces.append, ends)) else None


def as_json(text: str) -> str | None:
    """Of a text that is one value."""
    cursor, found = Cursor(text.strip(), ended=True), []

    def read() -> Reading[None]:
        value = yield from read_value(cursor)
        found.append(None if (yield from cursor.peek()) else value)

    next(read(), None)
    return found[0]


def _copy_key(cursor: Cursor, write: Write, raw: RawQuote | None) -> Reading[bool]:
    if (yield from cursor.peek()) in QUOTES or (raw and (yield from cursor.sees(raw))):
        if not (yield from _copy_scalar(cursor, write, raw)):
            return False
    elif key := (yield from cursor.span(_TO_COLON if raw else _WORD)):
        key += (yield from _rest_of_key(cursor)) if raw else ""
        write(f'"{escaped(key.rstrip())}"')
    else:
        return False
    if (yield from cursor.next_after_blanks()) not in (":", "="):
        return False
    cursor.step()
    write(": ")
    return True


def _rest_of_key(cursor: Cursor) -> Reading[str]:
    """Gemma's template leaves a key such as `test:unit` bare too. No value is a word with a colon after it."""
    pieces: list[str] = []
    while (yield from cursor.peek()) == ":":
        start = cursor.place
        cursor.step()
        word = (yield from cursor.span(_TO_COLON)) if (yield from cursor.peek()).isalpha() else ""
        if not word or len(word.split()) > 1 or (yield from cursor.peek()) != ":":
            cursor.go_to(start)
            break
        pieces.append(f":{word}")
    return "".join(pieces)


def _copy_scalar(cursor: Cursor, write: Write, raw: RawQuote | None) -> Reading[bool]:
    if raw and (yield from cursor.take(raw)):
        return (yield from _copy_raw_string(cursor, write, raw))
    if (yield from cursor.peek()) in QUOTES:
        return (yield from _copy_string(cursor, write))
    word = yield from cursor.span(_WORD)
    write(CONSTANTS.get(word, word))
    return word in CONSTANTS or bool(_NUMBER.fullmatch(word))


def _copy_raw_string(cursor: Cursor, write: Write, raw: RawQuote) -> Reading[bool]:
    write('"')
    while True:
        yield from cursor.run(raw.within, lambda text: write(escaped(text)))
        if not (yield from cursor.peek()):
            return False
        if (yield from cursor.take(raw)):
            write('"')
            return True
        write(escaped(cursor.step()))


def _copy_string(cursor: Cursor, write: Write) -> Reading[bool]:
    def write_escaped(text: str) -> None:
        write(escaped(text))

    quote = cursor.step()
    write('"')
    while True:
        yield from cursor.run(_UNESCAPED, write_escaped)
        if not (yield from cursor.peek()):
            return False
        if (character := cursor.step()) == quote:
            write('"')
            return True
        write((yield from _escape(cursor)) if character == "\\" else escaped(character))


def _escape(cursor: Cursor) -> Reading[str]:
    """After its backslash. One that JSON lacks, as in a pattern or a Windows path, stands for itself."""
    character = yield from cursor.peek()
    if character in _ESCAPES:
        return "\\" + cursor.step()
    if character == "'":
        return cursor.step()
    code = cursor.step() if character == "u" else ""
    while 0 < len(code) < len("u0000") and (yield from cursor.peek()) in _HEX:
        code += cursor.step()
    return ("\\" if len(code) == len("u0000") else "\\\\") + code
