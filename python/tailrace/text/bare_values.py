"""Arguments of the formats that write a string bare and any other value as JSON. Only the schema tells which it is."""

import contextlib
import json
import operator
import re
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace.text.cursor import Write
from tailrace.text.grammar import Grammar
from tailrace.text.loose_json import CONSTANTS, as_json, escaped
from tailrace.text.schema_rewrites import STANDARD_FORMATS
from tailrace.text.schemas import (
    Resolver,
    Schema,
    TangledSchemaError,
    choices_of,
    field,
    kind_of,
    kinds_of,
    parts_of,
    standalone,
)
from tailrace.text.tools import STRICT_JSON

_BEGINNINGS = {"object": "{", "array": "[", "integer": "-0123456789", "number": "-0123456789"}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)


class Parameters:
    """A function's, for reading its calls. A schema that cannot be followed allows anything."""

    def __init__(self, root: Schema) -> None:
        self._resolver = Resolver(root)
        self._shapes = self._alternatives(root)
        self._known: dict[str | None, list[Schema]] = {}

    def __contains__(self, key: str) -> bool:
        return any(key in field(shape, "properties", dict) for shape in self._shapes)

    def of(self, key: str) -> list[Schema]:
        shapes, listed = self._shapes, key if key in self else None
        if listed not in self._known:
            found = [shape["properties"][key] for shape in shapes if key in field(shape, "properties", dict)]
            # A caller's patterns are never run here, where one could take for ever.
            found = found or [each for shape in shapes for each in field(shape, "patternProperties", dict).values()]
            found = found or [shape.get("additionalProperties") for shape in shapes]
            self._known[listed] = self._alternatives({"anyOf": found})
        return self._known[listed]

    def _alternatives(self, schema: Any) -> list[Schema]:
        with contextlib.suppress(TangledSchemaError):
            return self._resolver.alternatives(schema) or [{}]
        return [{}]


class BareValue:
    """Writes one as JSON, while it comes if it can only be a string."""

    def __init__(self, allowed: list[Schema], write: Write) -> None:
        self.kinds = frozenset().union(*map(kinds_of, allowed))
        self._allowed = allowed
        self._write = write
        self._held: list[str] = []
        self._watches = any("string" in kinds_of(each) and choices_of(each) is None for each in allowed)
        self._is_text = False

    def add(self, text: str) -> None:
        if self._is_text:
            self._write(escaped(text))
            return
        self._held.append(text)
        if self._watches and not text.isspace():
            so_far = "".join(self._held)
            word = so_far.strip()
            if any(word[0] in _BEGINNINGS.get(kind, "") for kind in self.kinds):
                self._watches = False
            elif self.kinds == {"string"} or not any(constant.startswith(word) for constant in CONSTANTS):
                self._is_text = True
                self._write('"' + escaped(so_far))

    def end(self, whole: bool) -> None:
        if self._is_text:
            self._write('"' * whole)
        else:
            text = "".join(self._held)
            self._write(self._as_json(text) if whole else '"' * ("string" in self.kinds) + escaped(text))

    def _as_json(self, text: str) -> str:
        quoted, word = f'"{escaped(text)}"', text.strip()
        if any(text in (choices_of(each) or ()) for each in self._allowed):
            return quoted
        if "string" not in self.kinds and word.lower() in CONSTANTS:
            word = word.lower()
        try:
            # Jinja spells constants as Python does, and models learn that.
            spelled = CONSTANTS.get(word, word) if "string" in self.kinds else as_json(word) or ""
            value = STRICT_JSON.decode(spelled)
        except (ValueError, RecursionError):
            return quoted
        if isinstance(value, str):
            fits = any(value in (choices_of(each) or ()) for each in self._allowed)
        else:
            fits = any(_admits(each, value) for each in self._allowed)
        return (as_json(spelled) or quoted) if fits or "string" not in self.kinds else quoted


def _admits(alternative: Schema, value: Any) -> bool:
    """As far as is needed to tell a value from a string that looks like one."""
    if kind_of(value) not in kinds_of(alternative):
        return False
    if (choices := choices_of(alternative)) is not None:
        return value in choices
    if isinstance(value, dict):
        return all(key in value for key in field(alternative, "required", list) if isinstance(key, str))
    bounds: list[tuple[Any, Any]] = [
        (holds, part.get(key)) for part in parts_of(alternative) for key, holds in _BOUNDS.items()
    ]
    numbers = ("integer", "number")
    return kind_of(value) not in numbers or all(holds(value, at) for holds, at in bounds if kind_of(at) in numbers)


def value_grammar(grammar: Grammar, schema: Any, resolver: Resolver, gap: str, closer: str) -> str:
    """A value that fits the schema, the `gap`, and the `closer`."""
    allowed, root = resolver.alternatives(schema), resolver.root
    ending = grammar.marker(gap + closer)
    if allowed and not any("string" in kinds_of(each) for each in allowed):
        return f"{grammar.json(standalone(schema, root), is_checked=True)} {ending}"
    texts: list[str] = []
    others: list[Schema] = []
    for each in allowed:
        kinds = kinds_of(each)
        if (choices := choices_of(each)) is not None:
            texts += [
                grammar.plain(value if isinstance(value, str) else json.dumps(value)) or '""' for value in choices
            ]
            continue
        if "string" in kinds:
            if not (rules := string_rules(grammar, each)):
                return grammar.until(closer)
            texts.append(" & ".join([*rules, f"~(/(?s:.*)/ {grammar.plain(closer)} /(?s:.*)/)"]))
        texts += ['"null"'] * ("null" in kinds) + ['"true" | "false"'] * ("boolean" in kinds)
        if rest := kinds - {"string", "null", "boolean"}:
            others.append(each | {"type": sorted(rest)})
    values = [grammar.ended(" | ".join(f"({text})" for text in texts), gap + closer)] if texts else []
    if others:
        values.append(f"{grammar.json(standalone({'anyOf': others}, root), is_checked=True)} {ending}")
    return grammar.any_of(values)


def string_rules(grammar: Grammar, alternative: Schema) -> list[str]:
    rules = []
    for part in parts_of(alternative):
        if "minLength" in part or "maxLength" in part:
            most = field(part, "maxLength", int) if "maxLength" in part else ""
            rules.append(f"/(?s:.{{{field(part, 'minLength', int)},{most}}})/")
        if pattern := field(part, "pattern", str):
            rules.append(grammar.regex(searched(pattern)))
        if name := field(part, "format", str):
            if name not in STANDARD_FORMATS:
                raise InvalidArgumentError(f"{grammar.field} cannot be enforced: Unknown format: {name[:80]}")
            rules.append(grammar.regex(STANDARD_FORMATS[name]))
    return rules


def searched(pattern: str) -> str:
    """A schema's pattern may match any part of a string, and a grammar's matches all of it."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)
    return "|".join(
        "(?s:.*)" * ("^" not in branch)
        + "".join(piece for piece in branch if piece not in ("^", "$"))
        + "(?s:.*)" * ("$" not in branch)
        for branch in branches
    )
