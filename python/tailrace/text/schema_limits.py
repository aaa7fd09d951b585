"""How large a request's schemas may be, as llguidance takes quadratic time in some of these."""

import collections

from tailrace._core import InvalidArgumentError
from tailrace.text.schemas import Schema, field, mapped

_IN_ALL = {
    "characters of schema": 262_144,
    "characters of schema once its references are followed": 2**21,
    "properties": 5000,
    "patternProperties": 64,
    "enum values": 10_000,
    "alternatives": 2000,
}
_PROPERTIES_OF_ONE = 1000


def check_limit(name: str, what: str, count: int, most: int) -> None:
    if count > most:
        raise InvalidArgumentError(f"{name} has {count} {what}, and the limit is {most}; simplify it")


class SchemaBudget:
    def __init__(self, name: str) -> None:
        self._name = name
        self._spent: collections.Counter[str] = collections.Counter()

    def spend(self, what: str, count: int) -> None:
        self._spent[what] += count
        check_limit(self._name, what, self._spent[what], _IN_ALL[what])

    def spend_on(self, schema: Schema) -> None:
        mapped(schema, self._spend_on_part)

    def _spend_on_part(self, schema: Schema) -> None:
        required = (name for name in field(schema, "required", list) if isinstance(name, str))
        properties = len({*field(schema, "properties", dict), *required}) + len(field(schema, "prefixItems", list))
        check_limit(self._name, "properties in one object", properties, _PROPERTIES_OF_ONE)
        self.spend("properties", properties)
        self.spend("patternProperties", len(field(schema, "patternProperties", dict)))
        self.spend("enum values", len(field(schema, "enum", list)))
        self.spend("alternatives", sum(len(field(schema, key, list)) for key in ("anyOf", "oneOf", "allOf")))
