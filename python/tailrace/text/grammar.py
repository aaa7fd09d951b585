"""Writes what a reply must match, in llguidance's dialect of Lark."""

import json
import reprlib
from typing import Any, TypeGuard

from tailrace._core import InvalidArgumentError
from tailrace.text.codec import Splitter
from tailrace.text.tools import MAX_DEPTH, depth_of

MAX_SCHEMA_CHARACTERS = 262_144
MAX_PATTERN_CHARACTERS = 16_384
# Given free whitespace, a model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMATS = (
    "{'type': 'text'}, {'type': 'json_object'}, {'type': 'json_schema', 'json_schema': {'schema': {...}}} or "
    "{'type': 'regex_schema', 'regex_schema': '...'}"
)


class Grammar:
    """Methods return expressions, to be joined with spaces, `|`, brackets and `?*+` and given to `finish`."""

    def __init__(self, field: str, control_ids: dict[str, int]) -> None:
        """Errors name `field`."""
        self.field = field
        self.text = ""
        self._split = Splitter(control_ids)
        self._rules: dict[tuple[str, str], str] = {}
        self._schema_characters = 0

    def finish(self, start: str) -> "Grammar":
        rules = [f"{name}{attributes}: {body}" for (attributes, body), name in self._rules.items()]
        self.text = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *rules])
        return self

    def plain(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False) if text else ""

    def marker(self, text: str) -> str:
        """Like `plain`, but a special token's spelling stands for that token."""
        return " ".join(self.plain(piece) if isinstance(piece, str) else f"<[{piece}]>" for piece in self._split(text))

    def any_of(self, expressions: list[str]) -> str:
        return self._rule(" | ".join(expressions))

    def until(self, marker: str) -> str:
        """Any text, and the marker that ends it."""
        first, *rest = self._split(marker)
        if isinstance(first, int):
            return f"/(?s:.*)/ {self.marker(marker)}"
        ending = self._rule(f"/(?s:.*)/ {self.plain(first)}", "[lazy]")
        return f"{ending} {self.marker(marker.removeprefix(first))}" if rest else ending

    def json(self, schema: dict[str, Any]) -> str:
        try:
            text = json.dumps(schema | {"x-guidance": _LAYOUT}, allow_nan=False, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"{self.field} holds a schema that is not JSON: {error}") from error
        self._schema_characters += len(text)
        self._limit("characters of schema", self._schema_characters, MAX_SCHEMA_CHARACTERS)
        self._limit("levels of nesting", depth_of(json.loads(text)), MAX_DEPTH)
        return self._rule(f"%json {text}")

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark

        self._limit("characters of pattern", len(pattern), MAX_PATTERN_CHARACTERS)
        if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
            raise InvalidArgumentError(f"{self.field} holds a pattern that ends in a lone backslash; double it")
        try:
            return f"/{regex_to_lark(pattern or '()', 'dw')}/"
        except UnicodeError as error:
            raise InvalidArgumentError(f"{self.field} holds a pattern that is not Unicode text: {error}") from error

    def answer(self, response_format: dict[str, Any]) -> str:
        kind = response_format.get("type")
        given = response_format.get(kind) if isinstance(kind, str) else None
        if kind == "json_object":
            return self.json({"type": "object"})
        if kind == "regex_schema" and isinstance(given, str):
            return self.regex(given)
        if kind == "json_schema" and isinstance(given, dict):
            schema = given.get("schema", given.get("json_schema", given if "type" in given else None))
            if isinstance(schema, dict):
                return self.json(schema)
        raise InvalidArgumentError(f"response_format is {reprlib.repr(response_format)}; set it to {_FORMATS}")

    def _rule(self, body: str, attributes: str = "") -> str:
        return self._rules.setdefault((attributes, body), f"rule{len(self._rules)}")

    def _limit(self, what: str, count: int, most: int) -> None:
        if count > most:
            raise InvalidArgumentError(f"{self.field} has {count} {what}, and the limit is {most}; simplify it")


def constrains(response_format: dict[str, Any] | None) -> TypeGuard[dict[str, Any]]:
    return response_format is not None and response_format.get("type") != "text"
