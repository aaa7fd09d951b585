"""What a JSON Schema allows, however that is spelled."""

import contextlib
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any

Schema = dict[str, Any]

KINDS = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))

_SPARE_STEPS, _STEPS_A_CHARACTER = 1000, 2
_MOST_LEVELS = 128
_COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "nullable")
_NAMED = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_NESTED = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)


class TangledSchemaError(ValueError):
    pass


def field(schema: Schema, key: str, kind: type[Any]) -> Any:
    """Empty unless it is of that kind, as a schema is whatever a caller sent."""
    return schema[key] if isinstance(schema.get(key), kind) else kind()


def mapped(schema: Any, change: Callable[[Schema], Any]) -> Any:
    """A copy in which each subschema has been changed, the inner ones first. Names and values are left alone."""
    if isinstance(schema, list):
        return [mapped(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    copy = dict(schema)
    for key, value in schema.items():
        if key in _NESTED:
            copy[key] = mapped(value, change)
        elif key in _NAMED and isinstance(value, dict):
            copy[key] = {name: mapped(item, change) for name, item in value.items()}
    return change(copy)


def resolved(reference: Any, root: Schema) -> Any:
    """None unless it points within the root."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    found: Any = root
    with contextlib.suppress(LookupError, TypeError, ValueError):
        for step in urllib.parse.unquote(reference).split("/")[1:]:
            found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        return found
    return None


def standalone(schema: Schema, root: Schema) -> Schema:
    """A part of the root, with what it refers to."""
    numbers: dict[str, int] = {}
    targets: list[Any] = []

    def renamed(part: Schema) -> Schema:
        if (target := resolved(part.get("$ref"), root)) is not None:
            if numbers.setdefault(part["$ref"], len(targets)) == len(targets):
                targets.append(target)
            part["$ref"] = f"#/$defs/{numbers[part['$ref']]}"
        return {key: value for key, value in part.items() if key not in ("$defs", "definitions", "$id")}

    own: Schema = mapped(schema, renamed)
    definitions = {str(number): mapped(target, renamed) for number, target in enumerate(targets)}
    return own | {"$defs": definitions} if definitions else own


class Resolver:
    """Follows the references and choices within one root, in time that is linear in its size."""

    def __init__(self, root: Schema) -> None:
        self.root = root
        self._steps = _SPARE_STEPS + _STEPS_A_CHARACTER * len(repr(root))

    def alternatives(self, schema: Any, level: int = 0) -> list[Schema]:
        """Schemas without references or choices, of which a value must fit one.

        Where parts of one set the same keyword, the later ones stand in its `allOf`.
        """
        if not isinstance(schema, dict):
            return [] if schema is False else [{}]
        self._spend(_size(schema), level)
        found = [{key: value for key, value in schema.items() if key not in _COMBINING}]
        target = resolved(schema.get("$ref"), self.root)
        if "$ref" in schema and target is None:
            raise TangledSchemaError("it refers to a schema that does not exist")
        groups = [[each] for each in (target, *field(schema, "allOf", list)) if each is not None]
        for group in [*groups, *filter(None, (field(schema, key, list) for key in ("anyOf", "oneOf")))]:
            choices = [choice for each in group for choice in self.alternatives(each, level + 1)]
            self._spend(len(found) * sum(map(_size, choices)) + len(choices) * sum(map(_size, found)), level)
            found = [_both(one, other) for one in found for other in choices]
        return [each for each in found if kinds_of(each)] + [{"type": "null"}] * (schema.get("nullable") is True)

    def _spend(self, steps: int, level: int) -> None:
        self._steps -= steps
        if self._steps < 0 or level > _MOST_LEVELS:
            raise TangledSchemaError("its references and alternatives are too many, or lead in a circle")


def _size(schema: Schema) -> int:
    listed = (schema.get(key) for key in ("properties", "required", "enum", "allOf"))
    return 1 + (len(schema) + sum(len(each) for each in listed if isinstance(each, (dict, list)))) // 4


def _both(one: Schema, other: Schema) -> Schema:
    both = other | one | {"type": sorted(_declared(one) & _declared(other))}
    clashes = {key: other[key] for key in one if key in other and one[key] != other[key]}
    if clashes.pop("properties", None) is not None:
        mine, theirs = field(one, "properties", dict), field(other, "properties", dict)
        both["properties"] = mine | theirs | {key: {"allOf": [mine[key], theirs[key]]} for key in mine if key in theirs}
    if clashes.pop("required", None) is not None:
        both["required"] = field(one, "required", list) + field(other, "required", list)
    clashes = {key: value for key, value in clashes.items() if key not in ("type", "allOf")}
    more = [*one.get("allOf", ()), *other.get("allOf", ()), *[clashes] * bool(clashes)]
    return both | {"allOf": more} if more else both


def parts_of(alternative: Schema) -> Iterator[Schema]:
    yield alternative
    yield from alternative.get("allOf", ())


def _declared(schema: Schema) -> frozenset[str]:
    given = schema.get("type")
    if given is None:
        return KINDS
    kinds = frozenset(kind for kind in (given if isinstance(given, list) else [given]) if isinstance(kind, str))
    if not kinds <= KINDS:  # Such as Python's names, which tools' authors write by hand.
        return KINDS if kinds.isdisjoint(("str", "String", "STRING")) else frozenset(("string",))
    return kinds | {"integer"} if "number" in kinds else kinds


def kind_of(value: Any) -> str:
    names = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def choices_of(alternative: Schema) -> list[Any] | None:
    """The values that it lists, if it lists any."""
    lists = [[part["const"]] for part in parts_of(alternative) if "const" in part]
    lists += [part["enum"] for part in parts_of(alternative) if isinstance(part.get("enum"), list)]
    if not lists:
        return None
    others, kinds = [set(map(repr, each)) for each in lists[1:]], _declared(alternative)
    return [value for value in lists[0] if kind_of(value) in kinds and all(repr(value) in each for each in others)]


def kinds_of(alternative: Schema) -> frozenset[str]:
    choices = choices_of(alternative)
    return _declared(alternative) if choices is None else frozenset(map(kind_of, choices))
