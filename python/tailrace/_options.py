"""Dataclass fields that carry their own rule, so that each option is declared and checked in one place."""

import dataclasses
import functools
import math
import numbers
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from tailrace._core import InvalidArgumentError

INT32_MAX = 2**31 - 1


class Rule(NamedTuple):
    holds: Callable[[Any], bool]
    expected: str

    def check(self, name: str, value: object) -> None:
        if not self.holds(value):
            raise InvalidArgumentError(f"{name} is {reprlib.repr(value)}; set it to {self.expected}")


def is_integer(value: object) -> bool:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def is_number(value: Any) -> bool:
    """Finite in the engine's 32 bits, too."""
    is_real: bool = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return is_real and bool(abs(value) < 3e38)


def integer(low: int, high: int = INT32_MAX) -> Rule:
    return Rule(lambda value: is_integer(value) and low <= value <= high, f"an integer from {low} to {high}")


def number(low: float, high: float = math.inf) -> Rule:
    expected = f"a number from {low} to {high}" if high < math.inf else f"a finite number of at least {low}"
    return Rule(lambda value: is_number(value) and low <= value <= high, expected)


def one_of(*choices: object) -> Rule:
    return Rule(lambda value: value in choices, f"one of {', '.join(map(repr, choices))}")


def instance(kind: type | tuple[type, ...], expected: str) -> Rule:
    return Rule(lambda value: isinstance(value, kind), expected)


def list_of(rule: Rule) -> Rule:
    expected = f"a list in which each item is {rule.expected}"
    return Rule(lambda value: isinstance(value, (list, tuple)) and all(map(rule.holds, value)), expected)


def optional(rule: Rule) -> Rule:
    return Rule(lambda value: value is None or rule.holds(value), f"None or {rule.expected}")


BOOLEAN = Rule(lambda value: value in (True, False), "True or False")
TEXT = instance(str, "a string")
WORDS = list_of(Rule(lambda value: isinstance(value, str) and value != "", "a string that is not empty"))
TOKEN_ID = integer(0)


def option(default: Any, rule: Rule) -> Any:
    return dataclasses.field(default=default, metadata={"rule": optional(rule) if default is None else rule})


def unsupported(default: Any, what: str, *harmless: object) -> Any:
    """An option of LMDeploy's that must stay at its default, or at a value that asks for nothing more."""
    expected = f"{default!r}, as this release of Tailrace has no {what}"
    rule = Rule(lambda value: value in (default, *harmless), expected)
    return dataclasses.field(default=default, repr=False, metadata={"rule": rule})


def ignored(default: Any) -> Any:
    """An option that only tunes LMDeploy's internals: any value is accepted, with a notice."""
    return dataclasses.field(default=default, repr=False, metadata={"ignored": True})


@functools.cache
def _fields(config_type: Any) -> dict[str, dataclasses.Field[Any]]:
    return {field.name: field for field in dataclasses.fields(config_type)}


class Options:
    """Checked when built, and again when used, since callers change configs in between."""

    def __post_init__(self) -> None:
        check(self)


def check(config: Options) -> None:
    kind: type = type(config)
    fields = _fields(kind)
    for name, value in vars(config).items():
        field = fields.get(name)
        if field is None:
            raise InvalidArgumentError(f"{kind.__name__} has no field {name!r}{suggestion(name, list(fields))}")
        if value is not field.default and "rule" in field.metadata:
            field.metadata["rule"].check(f"{kind.__name__}.{name}", value)


def ignored_options(config: Options) -> list[str]:
    kind: type = type(config)
    fields = _fields(kind).items()
    return [name for name, field in fields if "ignored" in field.metadata and getattr(config, name) != field.default]


def suggestion(name: str, known: list[str]) -> str:
    import difflib

    close = difflib.get_close_matches(name, known, n=1)
    return f"; did you mean {close[0]!r}?" if close else "; remove it"
