"""What becomes of a request's field that has no declaration: it is harmless, refused, or unknown and logged once."""

import functools
import reprlib
import threading
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, NamedTuple

import pydantic

from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.routing import Body
from tailrace._log import notice

Names = tuple[str, ...]

_LONGEST_NAME = 64


class Once:
    """Logs a line for each new name, up to a limit."""

    def __init__(self, wording: str) -> None:
        self._wording = wording
        self.told: set[str] = set()
        self._lock = threading.Lock()

    def tell(self, names: Iterable[str]) -> None:
        for name in (name[:_LONGEST_NAME] for name in names):
            with self._lock:
                if len(self.told) >= limits.LOGGED_NAMES:
                    return
                if name in self.told:
                    continue
                self.told.add(name)
                is_last = len(self.told) == limits.LOGGED_NAMES
            notice(self._wording.format(ascii(name)) + "; no more of these will be logged" * is_last)


UNKNOWN_FIELDS = Once("a request had the field {}, which this server does not know and so ignores")


def spelled(*names: str) -> pydantic.AliasChoices:
    """For `validation_alias`: our name for a field, then other servers'."""
    return pydantic.AliasChoices(*names)


class _Rules(NamedTuple):
    known: frozenset[str]
    refused: dict[str, str]
    spellings: list[list[str]]


class Fields(Body):
    """A class adds to the tables of its bases."""

    HARMLESS: ClassVar[Names] = ()  # They cannot change a reply here.
    REFUSED: ClassVar[Mapping[str, str]] = {}  # Unless empty or false. Each with what this server lacks.

    @classmethod
    @functools.cache
    def _rules(cls) -> _Rules:
        refused: dict[str, str] = {}
        known, spellings = set(), []
        for name, field in cls.model_fields.items():
            alias = field.validation_alias
            names = list(map(str, alias.choices if isinstance(alias, pydantic.AliasChoices) else [alias or name]))
            known.update(names)
            spellings += [names] * (len(names) > 1)
        for base in cls.__mro__:
            refused |= {name: why for name, why in vars(base).get("REFUSED", {}).items() if name not in known}
            known.update(vars(base).get("HARMLESS", ()))
        return _Rules(frozenset(known), refused, spellings)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _sorted_out(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        value = cls.reshaped(value)
        known, refused, spellings = cls._rules()
        if others := [name for name in value if name not in known and value[name] is not None]:
            for name in others:
                if name in refused and value[name]:
                    raise HttpError(f"{name} is set, but this server {refused[name]}; leave it out", name)
            UNKNOWN_FIELDS.tell(name for name in others if name not in refused)
        for names in spellings:
            first, *rest = [name for name in names if value.get(name) is not None] or [""]
            for name in rest:
                if value[name] != value[first]:
                    raise HttpError(f"{first} and {name} are one field, with two values; give one of them", name)
        return value

    @classmethod
    def reshaped(cls, value: dict[str, Any]) -> dict[str, Any]:
        """For a class that also takes another layout."""
        return value


def refusing(lacks: Mapping[str, str]) -> pydantic.BeforeValidator:
    """For a union told apart by `type`: refuses the types in `lacks`, each with what this server lacks."""

    def check(item: Any) -> Any:
        kind = item.get("type") if isinstance(item, dict) else None
        if isinstance(kind, str) and kind in lacks:
            raise ValueError(f"its type is {reprlib.repr(kind)}, but this server {lacks[kind]}; leave it out")
        return item

    return pydantic.BeforeValidator(check)
