"""Writes what a reply must match, in llguidance's dialect of Lark."""

import json
import re
import reprlib
from typing import Any, TypeGuard

from tailrace._core import InvalidArgumentError
from tailrace.text.codec import Splitter
from tailrace.text.schema_limits import SchemaBudget, check_limit
from tailrace.text.schema_rewrites import rewritten
from tailrace.text.schemas import Schema
from tailrace.text.tools import MAX_DEPTH, depth_of

ANY_TEXT = "/(?s:.*)/"

_PATTERN_CHARACTERS = 16_384
_GRAMMAR_CHARACTERS = 65_536
_GBNF_RULE = re.compile(r"^[ \t]*[\w-]+[ \t]*::=", re.MULTILINE)
# Strings, patterns and comments, within which `%json` is only text.
_LARK_PIECE = re.compile(r'"(?:\\.|[^"\\\n])*"?|(?://|#).*|/(?:\\.|[^/\\\n])*/?|%json\s*')
# Given free whitespace, a model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FORMATS = (
    "{'type': 'text'}, {'type': 'json_object'}, {'type': 'json_schema', 'json_schema': {'schema': {...}}}, "
    "{'type': 'regex_schema', 'regex_schema': '...'}, {'type': 'choice', 'choice': ['...']} or "
    "{'type': 'grammar', 'grammar': '...'}"
)


class Grammar:
    """Methods return expressions, to be joined with spaces, `|`, brackets and `?*+` and given to `finish`."""

    def __init__(self, field: str, control_ids: dict[str, int]) -> None:
        """Errors name `field`."""
        self.field = field
        self.text = ""
        self.is_free = False  # Whether the reply may begin with any text.
        self._split = Splitter(control_ids)
        self._rules: dict[tuple[str, str], str] = {}
        self._promised: dict[str, str] = {}
        self._given, self._compiled = SchemaBudget(field), SchemaBudget(field)

    def finish(self, start: str) -> "Grammar":
        rules = [f"{name}{attributes}: {body}" for (attributes, body), name in self._rules.items()]
        rules += [f"{name}: {body}" for name, body in self._promised.items()]
        self.text = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *rules])
        return self

    def plain(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False) if text else ""

    def marker(self, text: str) -> str:
        """Like `plain`, but a special token's spelling stands for that token."""
        return " ".join(self.plain(piece) if isinstance(piece, str) else f"<[{piece}]>" for piece in self._split(text))

    def is_special(self, text: str) -> bool:
        return any(isinstance(piece, int) for piece in self._split(text))

    def any_of(self, expressions: list[str]) -> str:
        if not expressions:
            raise InvalidArgumentError(f"{self.field} cannot be enforced: nothing that this model can write matches it")
        return self._rule(" | ".join(expressions))

    def promise(self) -> str:
        """A rule that others may use before `fulfil` has given it a body, so that rules can nest without end."""
        name = f"nested{len(self._promised)}"
        self._promised[name] = ""
        return name

    def fulfil(self, name: str, expression: str) -> None:
        self._promised[name] = expression

    def word(self, expression: str) -> str:
        """Of strings and patterns, which may here be joined with `&` and `~` too."""
        return self._rules.setdefault(("", f"({expression})"), f"WORD{len(self._rules)}")

    def ended(self, expression: str, marker: str) -> str:
        """A `word`, up to the first place where the marker follows it, and the marker."""
        spelled = self._rule(f"({expression}) {self.plain(marker)}", "[lazy]")
        first, *rest = self._split(marker)
        if isinstance(first, str) and not rest:
            return spelled
        # A parser cannot tell a special token from its spelling.
        lead = first if isinstance(first, str) else ""
        before = self.word(f"({expression}) {self.plain(lead)}")
        return self.any_of([spelled, f"{before} {self.marker(marker.removeprefix(lead))}"])

    def until(self, marker: str) -> str:
        """Any text, and the marker that ends it."""
        return self.ended(ANY_TEXT, marker)

    def closed_by(self, mark: str, expression: str = ANY_TEXT) -> str:
        """A `word` and the mark, for a parser that tells a special token from its spelling."""
        if self.is_special(mark):
            return f"{self.word(expression)} {self.marker(mark)}"
        return self.ended(f"({expression}) & ~({ANY_TEXT} {self.plain(mark)} {ANY_TEXT})", mark)

    def checked(self, schema: Schema) -> Schema:
        """A caller's, within the limits and in the terms that llguidance knows."""
        try:
            text = json.dumps(schema, allow_nan=False, ensure_ascii=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"{self.field} holds a schema that is not JSON: {error}") from error
        self._given.spend("characters of schema", len(text))
        schema = json.loads(text)
        check_limit(self.field, "levels of nesting", depth_of(schema), MAX_DEPTH)
        self._given.spend_on(schema)
        return rewritten(schema)

    def json(self, schema: Schema, is_checked: bool = False) -> str:
        schema = schema if is_checked else self.checked(schema)
        body = f"%json {json.dumps(schema | {'x-guidance': _LAYOUT}, ensure_ascii=False)}"
        self._compiled.spend("characters of schema once its references are followed", len(body))
        if ("", body) not in self._rules:
            self._compiled.spend_on(schema)  # A rewrite may have added to it.
        return self._rule(body)

    def lark(self, text: str) -> str:
        """A caller's grammar, which may be in llama.cpp's GBNF too."""
        check_limit(self.field, "characters of grammar", len(text), _GRAMMAR_CHARACTERS)
        try:
            if _GBNF_RULE.search(text):
                from llguidance.gbnf_to_lark import gbnf_to_lark

                text = gbnf_to_lark(text)
            schemas = [
                json.JSONDecoder().raw_decode(text, piece.end())[0]
                for piece in _LARK_PIECE.finditer(text)
                if piece[0].startswith("%")
            ]
        except Exception as error:  # The converter raises plain Exception.
            raise InvalidArgumentError(f"{self.field} holds a grammar that cannot be read: {error}"[:400]) from error
        for schema in schemas:
            self.checked(schema)
        return self._rule(f"%lark {{\n{text}\n}}")

    def regex(self, pattern: str) -> str:
        from llguidance import regex_to_lark

        check_limit(self.field, "characters of pattern", len(pattern), _PATTERN_CHARACTERS)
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
        if kind == "grammar" and isinstance(given, str):
            return self.lark(given)
        if kind == "choice" and isinstance(given, list) and given and all(isinstance(text, str) for text in given):
            self.checked({"enum": given})
            return self.word(" | ".join(json.dumps(text, ensure_ascii=False) for text in given))
        if kind == "json_schema" and isinstance(given, dict):
            schema = given.get("schema", given.get("json_schema", given if "type" in given else None))
            if isinstance(schema, dict):
                return self.json(schema)
        raise InvalidArgumentError(f"response_format is {reprlib.repr(response_format)}; set it to {_FORMATS}")

    def _rule(self, body: str, attributes: str = "") -> str:
        return self._rules.setdefault((attributes, body), f"rule{len(self._rules)}")


def constrains(response_format: dict[str, Any] | None) -> TypeGuard[dict[str, Any]]:
    return response_format is not None and response_format.get("type") != "text"
