"""Tools and calls to them, from the shapes that OpenAI's protocol gives them."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import re
import reprlib
import string
from collections.abc import Iterable
from typing import Any, NoReturn

from tailrace._core import InvalidArgumentError

MAX_TOOLS = 512
MAX_DEPTH = 64
INVALID_JSON = "INVALID_JSON"
_NAME = re.compile(r'[^\s<>"\\\ud800-\udfff]{1,256}')

Function = dict[str, Any]  # A name, and perhaps a description and the parameters' JSON Schema.
Functions = dict[str, Function]


def long_id() -> str:
    return f"call_{os.urandom(12).hex()}"


def short_id() -> str:
    """Mistral's models take nine letters and digits."""
    letters = string.ascii_letters + string.digits
    return "".join(letters[byte % len(letters)] for byte in os.urandom(9))


@dataclasses.dataclass(frozen=True)
class ToolCall:
    """A call, or in a stream what it has gained."""

    name: str
    arguments: str  # A JSON object, unless the model broke off or wrote what has no one reading.
    index: int = 0
    id: str = dataclasses.field(default_factory=long_id, compare=False)
    opens: bool = True
    closes: bool = True


def joined_calls(gains: Iterable[ToolCall]) -> list[ToolCall]:
    groups = (list(group) for _, group in itertools.groupby(gains, lambda call: call.index))
    return [
        dataclasses.replace(group[0], arguments="".join(call.arguments for call in group), closes=group[-1].closes)
        for group in groups
    ]


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _finite(text: str) -> float:
    return number if math.isfinite(number := float(text)) else _refuse_constant(text)


STRICT_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_refuse_constant, strict=False)


def function_of(name: str, entry: Any) -> Function:
    """Of a tool or a call, which may be the function itself or hold it under "function"."""
    function = entry.get("function", entry) if isinstance(entry, dict) else None
    if not isinstance(function, dict) or entry.get("type") not in (None, "function"):
        raise InvalidArgumentError(
            f"{name} is {reprlib.repr(entry)}; give {{'type': 'function', 'function': {{'name': ..., ...}}}}"
        )
    if not (isinstance(function.get("name"), str) and _NAME.fullmatch(function["name"])):
        raise InvalidArgumentError(
            f"{name} has the name {reprlib.repr(function.get('name'))}; give 1 to 256 characters, without spaces, "
            "quotes or angle brackets"
        )
    return function


def functions_by_name(tools: Any) -> Functions:
    if not isinstance(tools, (list, tuple)) or len(tools) > MAX_TOOLS:
        raise InvalidArgumentError(f"tools is {reprlib.repr(tools)}; give a list of at most {MAX_TOOLS}")
    functions: Functions = {}
    for index, tool in enumerate(tools):
        function = {key: value for key, value in function_of(f"tools[{index}]", tool).items() if value is not None}
        if not isinstance(function.get("parameters", {}), dict):
            raise InvalidArgumentError(f"the parameters of tools[{index}] must be a JSON Schema object")
        if functions.setdefault(function["name"], function) is not function:
            raise InvalidArgumentError(f"tools has two functions named {function['name']!r}; rename one")
    return functions


def with_decoded_calls(message: dict[str, Any]) -> dict[str, Any]:
    """Templates expect the arguments of earlier calls as objects."""
    calls = message.get("tool_calls")
    if not calls:
        return {key: value for key, value in message.items() if key != "tool_calls"}
    if not isinstance(calls, (list, tuple)):
        raise InvalidArgumentError(f"a message's tool_calls is {reprlib.repr(calls)}; give a list")
    return message | {"tool_calls": [_decoded(call) for call in calls]}


def _decoded(call: Any) -> dict[str, Any]:
    function = function_of("an entry of a message's tool_calls", call)
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, dict):
        arguments = arguments_object(as_json_text(arguments))
    outer = {} if call is function else {key: value for key, value in call.items() if value is not None}
    return outer | {"type": "function", "function": function | {"arguments": arguments}}


def arguments_object(text: str) -> dict[str, Any]:
    """A call's arguments, which may be encoded twice. Text that holds no object goes whole under INVALID_JSON."""
    with contextlib.suppress(ValueError, RecursionError):
        value = STRICT_JSON.decode(text.strip() or "{}")
        value = STRICT_JSON.decode(value) if isinstance(value, str) else {} if value is None else value
        if isinstance(value, dict) and depth_of(value) <= MAX_DEPTH:
            as_json_text(value).encode()  # An escape may name half a surrogate pair.
            return value
    return {INVALID_JSON: text}


def as_json_text(value: Any, indent: int | None = None) -> str:
    """A string is taken to be that already."""
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=indent)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"a tool or a call to one is not JSON: {error}") from error


def depth_of(value: Any) -> int:
    """How deep a JSON value nests."""
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth
