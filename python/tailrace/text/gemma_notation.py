"""Gemma 4's notation for arguments: JSON with bare, sorted keys, whose strings stand unescaped between two marks."""

import json
import re
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace.text.bare_values import searched, string_rules
from tailrace.text.grammar import ANY_TEXT, Grammar
from tailrace.text.schemas import (
    Resolver,
    Schema,
    TangledSchemaError,
    choices_of,
    field,
    kinds_of,
    mapped,
    parts_of,
)
from tailrace.text.tools import as_json_text

QUOTE = '<|"|>'

_BARE_KEY = re.compile(r"""(?![\s"'])[^:,{}\[\]<>]+(?<!\s)""")
_UNLISTED_KEY = r"/[^:,{}\[\]<>\s\x22\x27]+/"
_SCALARS = frozenset(("null", "boolean", "integer", "number"))
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COMMA = '","'
_UNENFORCED = (
    *("not", "if", "uniqueItems", "contains", "unevaluatedItems", "unevaluatedProperties", "propertyNames"),
    *("dependentRequired", "dependentSchemas", "dependencies"),
)


def _pieces(value: Any) -> list[str | None]:
    """None stands for the quote."""
    if isinstance(value, str):
        return [None, value, None]
    if isinstance(value, dict):
        brackets, items = "{}", [[*_key(key), *_pieces(value[key])] for key in sorted(value, key=_order)]
    elif isinstance(value, (list, tuple)):
        brackets, items = "[]", list(map(_pieces, value))
    else:
        return [as_json_text(value)]
    return [brackets[0], *[piece for item in items for piece in (",", *item)][1:], brackets[1]]


def _key(key: Any) -> list[str | None]:
    return [f"{key}:"] if _BARE_KEY.fullmatch(str(key)) else [None, str(key), None, ":"]


def _order(key: Any) -> str:
    """That of Jinja's dictsort, in which the model is shown the parameters and has learned to write them."""
    return str(key).lower()


def written(value: Any) -> str:
    return "".join(QUOTE if piece is None else piece for piece in _pieces(value))


def value_rule(grammar: Grammar, schema: Schema) -> str:
    """The schema has been `checked`."""
    try:
        return _Rules(grammar, schema).finish()
    except TangledSchemaError as error:
        raise InvalidArgumentError(f"{grammar.field} holds a schema that cannot be enforced: {error}") from None


class _Rules:
    """llguidance compiles schemas only to JSON, so it is given only the numbers and constants."""

    def __init__(self, grammar: Grammar, root: Schema) -> None:
        self._grammar, self._resolver = grammar, Resolver(root)
        self._names: dict[str, str] = {}
        self._waiting: list[tuple[str, list[Schema]]] = []
        mapped(root, self._checked)

    def finish(self) -> str:
        grammar = self._grammar
        start = self._value(self._resolver.root) or grammar.any_of([])
        while self._waiting:
            name, alternatives = self._waiting.pop()
            grammar.fulfil(name, grammar.any_of([form for each in alternatives for form in self._forms(each)]))
        return start

    def _checked(self, schema: Schema) -> Schema:
        if unknown := next((key for key in _UNENFORCED if key in schema), None):
            raise TangledSchemaError(f"it has {unknown}")
        options = [self._resolver.alternatives(option) for option in field(schema, "oneOf", list)]
        seen: dict[str, set[str | None]] = {}  # By kind, the values that earlier options list, or None for any.
        for option in options:
            own = [(kind, choices_of(each)) for each in option for kind in kinds_of(each)]
            values = [(kind, {None} if choices is None else set(map(repr, choices))) for kind, choices in own]
            if any(kind in seen and (None in seen[kind] | texts or seen[kind] & texts) for kind, texts in values):
                raise TangledSchemaError("the alternatives of its oneOf may overlap; use anyOf")
            for kind, texts in values:
                seen.setdefault(kind, set()).update(texts)
        return schema

    def _value(self, schema: Any) -> str:
        """Empty if the schema allows nothing."""
        key = json.dumps({} if schema is True else schema)
        if key not in self._names:
            alternatives = self._resolver.alternatives(schema)
            self._names[key] = self._grammar.promise() if alternatives else ""
            self._waiting += [(self._names[key], alternatives)] * bool(alternatives)
        return self._names[key]

    def _all_of(self, schemas: list[Any]) -> str:
        return self._value(schemas[0] if len(schemas) == 1 else {"allOf": schemas} if schemas else {})

    def _literal(self, pieces: list[str | None]) -> str:
        grammar = self._grammar
        return " ".join(grammar.marker(QUOTE) if piece is None else grammar.plain(piece) for piece in pieces)

    def _forms(self, schema: Schema) -> list[str]:
        grammar, kinds = self._grammar, kinds_of(schema)
        if (choices := choices_of(schema)) is not None:
            return [self._literal(_pieces(value)) for value in choices]
        forms = []
        if scalars := kinds & _SCALARS:
            bounds = [{key: part[key] for key in _BOUNDS if key in part} for part in parts_of(schema)]
            forms.append(grammar.json({"type": sorted(scalars), "allOf": bounds}, is_checked=True))
        if "string" in kinds:
            text = " & ".join(string_rules(grammar, schema)) or ANY_TEXT
            forms.append(f"{grammar.marker(QUOTE)} {grammar.closed_by(QUOTE, text)}")
        if "array" in kinds:
            forms += self._arrays(list(parts_of(schema)))
        if "object" in kinds:
            forms += self._objects(list(parts_of(schema)))
        return forms

    def _arrays(self, parts: list[Schema]) -> list[str]:
        fewest, most = _counts(parts, "minItems", "maxItems")
        # Older drafts list the first items under `items`.
        shapes = [
            (part["items"], part.get("additionalItems", True))
            if isinstance(part.get("items"), list)
            else (field(part, "prefixItems", list), part.get("items", True))
            for part in parts
        ]
        places = range(max(len(first) for first, _ in shapes) + 1)
        *leading, item = [self._all_of([[*first[at : at + 1], rest][0] for first, rest in shapes]) for at in places]
        if "" in (*leading, item):
            most = min([*leading, item].index(""), len(leading) if most is None else most)
        if most is not None and fewest > most:
            return []
        if most == 0:
            return ['"[" "]"']
        leading = (leading or [item])[:most]
        rest = _repeated(f'"," {item}', max(fewest - len(leading), 0), most and most - len(leading))
        for place, rule in reversed(list(enumerate(leading))):
            rest = self._grammar.any_of([f"{_COMMA * bool(place)} {rule} {rest}"]) + "?" * (place >= fewest)
        return [f'"[" {rest} "]"']

    def _objects(self, parts: list[Schema]) -> list[str]:
        grammar, shape = self._grammar, parts[0]
        required = {key for key in field(shape, "required", list) if isinstance(key, str)}
        listed, patterns = field(shape, "properties", dict), field(shape, "patternProperties", dict)
        others = [part["additionalProperties"] for part in parts if "additionalProperties" in part]
        fewest, most = _counts(parts, "minProperties", "maxProperties")
        is_map = not listed and not required
        if (patterns and not is_map) or len(patterns) > 1 or any("patternProperties" in part for part in parts[1:]):
            raise TangledSchemaError("it has patternProperties beside other properties")
        if not is_map and (fewest > len(required) or most is not None):
            raise TangledSchemaError("it has minProperties or maxProperties beside properties")
        if fewest > max(len(required), 1):
            raise TangledSchemaError("it has minProperties above 1, and a grammar cannot keep keys distinct")
        keys = sorted({*listed, *required}, key=_order)
        rules = [_UNLISTED_KEY, *(f"~{grammar.plain(key)}" for key in keys if key)]
        rules += [grammar.regex(searched(pattern)) for pattern in patterns]
        value = self._all_of([*patterns.values()] or others) if most != 0 else ""
        # What may follow a member, and what may come if there has been none.
        later = first = ""
        if value:
            unlisted = f'{grammar.word(" & ".join(rules))} ":" {value}'
            later = _repeated(f'"," {unlisted}', 0, most and most - 1)
            first = f"{unlisted} {later}"
        for key in reversed(keys):
            if not (value := self._value(listed[key]) if key in listed else self._all_of(others)):
                if key in required:
                    return []
                continue
            member = f"{self._literal(_key(key))} {value}"
            first = grammar.any_of([f"{member} {later}", *[first] * (bool(first) and key not in required)])
            later = grammar.any_of([f'("," {member}){"?" * (key not in required)} {later}'])
        return [f'"{{" {first} "}}"'] * bool(first) + ['"{" "}"'] * (not required and not fewest)


def _repeated(expression: str, fewest: int, most: int | None) -> str:
    return "" if most == 0 else f"({expression}){{{fewest},{most or ''}}}"


def _counts(parts: list[Schema], fewest: str, most: str) -> tuple[int, int | None]:
    limits = [max(field(part, most, int), 0) for part in parts if most in part]
    return max(0, *(field(part, fewest, int) for part in parts)), min(limits, default=None)
