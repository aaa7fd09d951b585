"""Tools and calls to them, from the shapes that OpenAI's protocol gives them."""

import dataclasses
import json
import os
import re
import reprlib
from typing import Any, NoReturn

from tailrace._core import InvalidArgumentError

MAX_TOOLS = 512
MAX_DEPTH = 64
_NAME = re.compile(r'[^\s<>"\\\ud800-\udfff]{1,256}')

Function = dict[str, Any]  # A name, and perhaps a description and the parameters' JSON Schema.


@dataclasses.dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # A JSON object.
    index: int = 0
    id: str = dataclasses.field(default_factory=lambda: f"call_{os.urandom(12).hex()}", compare=False)


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


STRICT_JSON = json.JSONDecoder(parse_constant=_refuse_constant, strict=False)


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


def functions_by_name(tools: Any) -> dict[str, Function]:
    if not isinstance(tools, (list, tuple)) or len(tools) > MAX_TOOLS:
        raise InvalidArgumentError(f"tools is {reprlib.repr(tools)}; give a list of at most {MAX_TOOLS}")
    functions: dict[str, Function] = {}
    for index, tool in enumerate(tools):
        function = {key: value for key, value in function_of(f"tools[{index}]", tool).items() if value is not None}
        if not isinstance(function.get("parameters", {}), dict):
            raise InvalidArgumentError(f"the parameters of tools[{index}] must be a JSON Schema object")
        if functions.setdefault(function["name"], function) is not function:
            raise InvalidArgumentError(f"tools has two functions named {function['name']!r}; rename one")
    return functions


def with_decoded_calls(message: dict[str, Any]) -> dict[str, Any]:
    """Templates expect the arguments of earlier calls as objects. Any that is not JSON, or is too deep, stays text."""
    calls = message.get("tool_calls")
    if not calls:
        return {key: value for key, value in message.items() if key != "tool_calls"}
    if not isinstance(calls, (list, tuple)):
        raise InvalidArgumentError(f"a message's tool_calls is {reprlib.repr(calls)}; give a list")
    return message | {"tool_calls": [_decoded(call) for call in calls]}


def _decoded(call: Any) -> dict[str, Any]:
    function = function_of("an entry of a message's tool_calls", call)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            decoded = STRICT_JSON.decode(arguments)
            arguments = decoded if depth_of(decoded) <= MAX_DEPTH else arguments
        except (ValueError, RecursionError):
            pass
    outer = {} if call is function else call
    return outer | {"type": "function", "function": function | {"arguments": arguments}}


def depth_of(value: Any) -> int:
    """How deep a JSON value nests."""
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
        depth += 1
    return depth
