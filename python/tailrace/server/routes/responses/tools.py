"""The Responses API's tools as functions. OpenAI's models know some by type alone; ours are told what those take."""

import itertools
import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from tailrace._http.errors import HttpError
from tailrace.server.routes.custom_tools import (
    INTEGER,
    LEFT_OUT,
    STRING,
    array_of,
    cannot_choose,
    check_tool_count,
    custom_function,
    object_of,
    one_of,
)
from tailrace.server.routes.known_fields import UNKNOWN_FIELDS
from tailrace.text.tools import Function

_KNOWN_KEYS = {"type", "name", "description", "parameters", "strict", "format", "output_schema"}
_KNOWN_KEYS |= {"defer_loading", "allowed_callers", "async"}
_TYPES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("timeout_ms", "max_output_length", "x", "y", "scroll_x", "scroll_y"), INTEGER),
    **dict.fromkeys(("command", "commands", "keys"), array_of(STRING)),
    "button": one_of("left right wheel back forward"),
}
_ACTIONS = {
    "screenshot": "",
    "wait": "",
    "click": "button x y",
    "double_click": "x y",
    "move": "x y",
    "drag": "path",
    "scroll": "x y scroll_x scroll_y",
    "keypress": "keys",
    "type": "text",
}
_PATH = array_of(object_of("x y", _TYPES))
_ACTION = {
    "anyOf": [
        object_of(f"type {names}", _TYPES | {"type": one_of(kind), "path": _PATH}) for kind, names in _ACTIONS.items()
    ]
}
_PATCH = (
    "Creates, updates or deletes one file. To create, each line of diff starts with +. To update, each change starts "
    "with a line @@, and its lines start with a space to keep, - to remove or + to add. To delete, diff is empty."
)
# By type: what it does, and its parameters.
_KNOWN_BY_TYPE = {
    "local_shell": ("Runs a program with its arguments.", object_of("command working_directory? timeout_ms?", _TYPES)),
    "shell": ("Runs shell commands in order.", object_of("commands timeout_ms? max_output_length?", _TYPES)),
    "apply_patch": (_PATCH, object_of("type path diff", {"type": one_of("create_file update_file delete_file")})),
    "computer": ("Works a screen's mouse and keyboard.", object_of("actions", {"actions": array_of(_ACTION)})),
    "computer_use_preview": ("Works a screen's mouse and keyboard.", object_of("action", {"action": _ACTION})),
}
_SEARCH = "Finds more tools.", object_of("query", {})


class Offered(NamedTuple):
    function: Function
    type: str
    name: str = ""  # The client's.
    namespace: str | None = None
    is_deferred: bool = False


def function_name(name: Any, namespace: Any) -> str:
    return f"{namespace}__{name}" if namespace else str(name)


def _name_of_type(kind: Any) -> str:
    """Of the function that stands for a tool with no name."""
    return "computer" if kind in ("computer_use", "computer_use_preview") else str(kind)


def _entries(given: Any, field: str = "tools") -> list[dict[str, Any]]:
    if not isinstance(given, list) or not all(isinstance(entry, dict) for entry in given):
        raise HttpError(f"{field} must hold its tools as a list of objects", field)
    return given


def _own_function(tool: dict[str, Any]) -> Function:
    if isinstance(tool.get("function"), dict):  # As chat completions have it.
        tool = tool["function"]
    UNKNOWN_FIELDS.tell(tool.keys() - _KNOWN_KEYS)
    if tool.get("type") == "custom":
        return custom_function(tool)
    function = {key: tool[key] for key in ("name", "description", "parameters") if tool.get(key) is not None}
    if returned := tool.get("output_schema"):
        told = f"It returns JSON with this schema: {json.dumps(returned, ensure_ascii=False)}"
        function["description"] = f"{function.get('description', '')}\n{told}".lstrip()
    return function | ({"strict": True} if tool.get("strict") else {})


def _function_by_type(tool: dict[str, Any]) -> Function | None:
    """None for a tool that the provider would run."""
    kind = tool["type"]
    if kind == "tool_search" and tool.get("execution") == "client":
        description, schema = tool.get("description") or _SEARCH[0], tool.get("parameters") or _SEARCH[1]
        return {"name": kind, "description": description, "parameters": schema}
    environment = tool.get("environment") or {"type": "local"}
    place = environment.get("type") if isinstance(environment, dict) else None
    if kind not in _KNOWN_BY_TYPE or (kind == "shell" and place != "local"):
        return None
    description, schema = _KNOWN_BY_TYPE[kind]
    if kind == "computer_use_preview":
        description += f" It is {tool.get('display_width')} by {tool.get('display_height')} pixels, on {environment}."
    elif kind == "shell" and environment.get("skills"):
        description += f" These folders hold skills: {json.dumps(environment['skills'], ensure_ascii=False)}"
    return {"name": _name_of_type(kind), "description": description, "parameters": schema, "strict": True}


class Toolbox:
    """The tools of one request, as its conversation adds, removes and finds them."""

    def __init__(self, tools: list[dict[str, Any]]) -> None:
        self.by_name: dict[str, Offered] = {}  # By the function's.
        self._removed: set[str] = set()
        self._left_out: list[str] = []
        self._counter = itertools.count(1)
        for offered in self._read(tools):
            if self.by_name.setdefault(name := offered.function["name"], offered) is not offered:
                raise HttpError(f"tools has two named {name[:100]!r}; rename one", "tools")

    def add(self, tools: Any, *, loaded: bool = True) -> None:
        for offered in self._read(tools):
            self.by_name[name := offered.function["name"]] = offered._replace(is_deferred=False) if loaded else offered
            self._removed.discard(name)

    def update(self, change: dict[str, Any]) -> None:
        """As a `configuration_update` item has it."""
        if change.get("replace") is not None:
            self._removed.update(self.by_name)
        self._removed.update(self._named(change.get("remove") or [], "input"))
        for entry in _entries(change.get("replace") or change.get("add") or [], "input"):
            if "definition" in entry:
                self.add([entry["definition"]], loaded=False)
            else:
                self._removed.difference_update(self._named([entry.get("reference")], "input"))

    def offered(self, choice: str | dict[str, Any]) -> tuple[list[Function], str | dict[str, Any]]:
        """The functions, and the choice as chat completions have it."""
        chosen: list[str] = []
        if isinstance(choice, dict):
            is_list = choice.get("type") == "allowed_tools"
            chosen, mode = self._named(choice.get("tools") if is_list else [choice], "tool_choice"), choice.get("mode")
            if not chosen and not (is_list and mode == "auto"):
                if choice.get("type") in ("function", "custom"):
                    raise HttpError(
                        f"tool_choice names {choice.get('name')!r}, which is not among the tools", "tool_choice"
                    )
                raise cannot_choose(choice.get("type"))
            listed = [{"name": name} for name in chosen]
            allowed = {"type": "allowed_tools", "allowed_tools": {"mode": mode or "required", "tools": listed}}
            choice = "none" if not chosen else allowed if is_list or len(chosen) > 1 else listed[0]
        # Only a search that the client runs can find a deferred tool.
        can_find = any(offered.type == "tool_search" for offered in self.by_name.values())
        needed = set(chosen)
        functions = [
            offered.function
            for name, offered in self.by_name.items()
            if name not in self._removed and (not (can_find and offered.is_deferred) or name in needed)
        ]
        if choice == "required" and self._left_out and not functions:
            raise cannot_choose(self._left_out[0])
        return functions, choice

    def _named(self, references: Any, field: str) -> list[str]:
        """The functions that stand for these tools. One that was left out has none."""
        check_tool_count(next(self._counter))
        names, spaces = set(), set()
        for reference in _entries(references, field):
            kind, inner = reference.get("type") or "function", reference.get("function")
            if kind == "namespace":
                spaces.add(str(reference.get("name")))
            elif kind in ("function", "custom"):
                named = inner if isinstance(inner, dict) else reference
                names.add(function_name(named.get("name"), named.get("namespace")))
            else:
                names.add(_name_of_type(kind))
        found = [name for name, offered in self.by_name.items() if name in names or offered.namespace in spaces]
        return found or [name for name, offered in self.by_name.items() if offered.name in names]

    def _read(self, tools: Any, namespace: dict[str, Any] | None = None) -> Iterable[Offered]:
        about = namespace and namespace.get("description")
        for tool in _entries(tools):
            check_tool_count(next(self._counter))
            kind, callers = tool.get("type") or "function", tool.get("allowed_callers") or ["direct"]
            if not isinstance(kind, str) or not isinstance(callers, list):
                raise HttpError("tools has one whose type is no string, or whose allowed_callers is no list", "tools")
            if kind == "namespace":
                if namespace or not isinstance(tool.get("name"), str):
                    raise HttpError("tools has a namespace with no name, or within another", "tools")
                yield from self._read(tool.get("tools"), tool)
                continue
            function = _own_function(tool) if kind in ("function", "custom") else _function_by_type(tool)
            if function is None or "direct" not in callers:
                self._left_out.append(str(function.get("name")) if function else kind)
                LEFT_OUT.tell(self._left_out[-1:])
                continue
            if not isinstance(name := function.get("name"), str):
                raise HttpError(f"tools has a {kind} with no name; give it one", "tools")
            space = namespace["name"] if namespace else None
            if about:  # Once, as a namespace may have many tools and much to say.
                function["description"] = f"On the tools named {space}__*: {about}\n\n{function.get('description', '')}"
                about = None
            is_deferred = bool(tool.get("defer_loading"))
            yield Offered(function | {"name": function_name(name, space)}, kind, name, space, is_deferred)


def typed_call(kind: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """The fields of the output item that calls a tool with no name."""
    if kind == "local_shell":
        return {"type": "local_shell_call", "action": {"type": "exec", "env": {}} | arguments}
    if kind == "shell":
        return {"type": "shell_call", "action": arguments, "environment": {"type": "local"}}
    if kind == "apply_patch":
        dropped = "diff" if arguments.get("type") == "delete_file" else None
        return {"type": "apply_patch_call", "operation": {k: v for k, v in arguments.items() if k != dropped}}
    if kind == "tool_search":
        return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
    return {"type": "computer_call", "pending_safety_checks": [], **arguments}
