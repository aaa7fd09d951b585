"""Anthropic's tools as functions. Its own models know some by type alone, so ours are told what those take."""

import itertools
import json
import re
from collections.abc import Iterable
from typing import Any, Literal

from pydantic import Field

from tailrace._http.errors import HttpError
from tailrace._http.routing import Items
from tailrace.server.routes.custom_tools import (
    BOOLEAN,
    INTEGER,
    LEFT_OUT,
    NUMBER,
    STRING,
    array_of,
    cannot_choose,
    check_tool_count,
    object_of,
    one_of,
)
from tailrace.server.routes.known_fields import Fields
from tailrace.text.tools import Function

_INTEGERS = array_of(INTEGER)
_POINT = object_of("type x y", {"type": one_of("coordinate"), "x": INTEGER, "y": INTEGER})
_ELEMENT = object_of("type ref", {"type": one_of("ref")})
_TYPES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("insert_line", "repeat", "scroll_amount", "depth", "duration", "timeout_seconds"), INTEGER),
    **dict.fromkeys(("view_range", "coordinate", "start_coordinate", "region"), _INTEGERS),
    **dict.fromkeys(("paths", "document_ids"), array_of(STRING)),
    "restart": BOOLEAN,
    "scroll_direction": one_of("up down left right"),
    "filter": one_of("all interactive"),
    "from": _POINT,
    "target": {"anyOf": [_POINT, _ELEMENT]},
    "value": {"anyOf": [STRING, NUMBER, BOOLEAN]},
}
_CLICKS = ("left_click", "right_click", "middle_click", "double_click", "triple_click")
# Each member's parameters.
_COMPUTER = {
    **dict.fromkeys(("screenshot", "cursor_position", "left_mouse_down", "left_mouse_up"), ""),
    **dict.fromkeys(_CLICKS, "coordinate? text?"),
    "left_click_drag": "start_coordinate coordinate text?",
    "mouse_move": "coordinate",
    "scroll": "scroll_direction scroll_amount coordinate? text?",
    "type": "text",
    "key": "text repeat?",
    "hold_key": "text duration",
    "wait": "duration",
    "zoom": "region",
}
_IN_A_TAB = {
    **dict.fromkeys(("screenshot", "get_page_text", "read_console", "read_network"), ""),
    **dict.fromkeys(_CLICKS, "target modifiers?"),
    **dict.fromkeys(("hover", "mouse_move", "left_mouse_down", "left_mouse_up", "scroll_to"), "target"),
    **{name: _COMPUTER[name] for name in ("type", "key", "hold_key", "wait", "zoom")},
    "navigate": "url",
    "read_page": "depth? filter? ref?",
    "find": "query",
    "form_input": "target value",
    "left_click_drag": "from target",
    "scroll": "target scroll_direction scroll_amount?",
    "javascript_exec": "text",
    "file_upload": "target paths? document_ids?",
}
_BROWSER = {name: f"{names} tab_id?" for name, names in _IN_A_TAB.items()}
_BROWSER |= {"list_tabs": "", "new_tab": "", "switch_tab": "tab_id", "close_tab": "tab_id"}
_TOOLSETS = {"computer": _COMPUTER, "browser": _BROWSER}
_ONLY_IF_ENABLED = ("javascript_exec", "file_upload", "read_console", "read_network")  # These can give data away.
_TAKES_A_POINT = ("mouse_move", "left_mouse_down", "left_mouse_up", "left_click_drag", "scroll")
_TAKES_AN_ELEMENT = ("scroll_to", "form_input", "file_upload")
_EDITING = "file_text? old_str? new_str? insert_line? view_range?"


class Member(Fields):
    enabled: bool | None = None
    defer_loading: bool = False


class Tool(Fields):
    HARMLESS = ("cache_control", "eager_input_streaming", "display_number")

    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: dict[str, Any] | None = None
    input_examples: Items[dict[str, Any]] = []
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: Items[str] = ["direct"]
    configs: dict[str, Member | None] = Field({}, max_length=64)
    max_characters: int | None = None
    max_wait_seconds: int | None = None
    display_width_px: int | None = None
    display_height_px: int | None = None
    enable_zoom: bool = False

    @classmethod
    def reshaped(cls, value: dict[str, Any]) -> dict[str, Any]:
        """The options of a tool that is left out are no concern of ours."""
        kind = value.get("type")
        is_ours = not isinstance(kind, str) or _family(kind) in (*_FAMILIES, "custom")
        return value if is_ours else {name: value[name] for name in ("type", "name") if name in value}


def _family(kind: str) -> str:
    return re.sub(r"_\d{8}$", "", kind)


_FAMILIES = ("bash", "text_editor", "memory", "computer", "wait", "computer_toolset", "browser_toolset")


def _known_by_type(tool: Tool) -> tuple[str, dict[str, Any]]:
    """What it does, and its parameters."""
    family = _family(tool.type)
    if family == "bash":
        return "Runs a command in a shell that keeps its state, or restarts it.", object_of("command? restart?", _TYPES)
    if family == "text_editor":
        is_older = tool.type < "text_editor_20250429"
        commands = one_of("view create str_replace insert" + " undo_edit" * is_older)
        inserted = "new_str" if tool.type < "text_editor_20250728" else "insert_text"
        cut = f" A view shows at most {tool.max_characters} characters." if tool.max_characters else ""
        return (
            "Views a file or folder, creates a file from file_text, replaces the one place that has old_str with "
            f"new_str, or inserts {inserted} after insert_line.{cut}",
            object_of(f"command path {_EDITING} {inserted}?", _TYPES | {"command": commands}),
        )
    if family == "memory":
        commands = one_of("view create str_replace insert delete rename")
        return (
            "Keeps notes between conversations, in files under /memories. View that folder before you begin a task.",
            object_of(f"command path? {_EDITING} insert_text? old_path? new_path?", _TYPES | {"command": commands}),
        )
    if family == "wait":
        most = f" A wait lasts at most {tool.max_wait_seconds} seconds." if tool.max_wait_seconds else ""
        return f"Waits until a tool that is still running has a result.{most}", object_of("timeout_seconds?", _TYPES)
    actions = one_of(" ".join(name for name in _COMPUTER if name != "zoom" or tool.enable_zoom))
    names = "action coordinate? start_coordinate? text? scroll_direction? scroll_amount? duration? region?"
    return (
        f"Works the mouse and keyboard of a screen of {tool.display_width_px} by {tool.display_height_px} pixels.",
        object_of(names, _TYPES | {"action": actions}),
    )


def function_name(name: str, toolset: str | None) -> str:
    return f"{toolset}__{name}" if toolset else name


class ToolChoice(Fields):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Toolbox:
    """The tools of one request, as its conversation adds, removes and finds them."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.members: dict[str, dict[str, str]] = {}  # By function: the keys that name it in a `tool_use` block.
        self._functions: dict[str, Function] = {}
        self._deferred: set[str] = set()
        self._removed: set[str] = set()
        self._left_out: list[Tool] = []
        self._counter = itertools.count(1)
        for tool in tools:
            if tool.name in self._functions:
                raise HttpError(f"tools has two named {tool.name[:100]!r}; rename one", "tools")
            self.add(tool)

    def add(self, tool: Tool) -> None:
        check_tool_count(next(self._counter))
        family = _family(tool.type)
        if family not in (*_FAMILIES, "custom") or "direct" not in tool.allowed_callers:
            self._left_out.append(tool)
            LEFT_OUT.tell([tool.name if family == "custom" else tool.type])
        elif family.endswith("_toolset"):
            self._add_members(family.removesuffix("_toolset"), tool.configs)
        else:
            description, schema = (tool.description, tool.input_schema) if family == "custom" else _known_by_type(tool)
            if schema is None:
                raise HttpError(f"tools has {tool.name[:100]!r} with no input_schema; give it one", "tools")
            for example in tool.input_examples:
                description += f"\nAn example of its arguments: {json.dumps(example, ensure_ascii=False)}"
            function = {"name": tool.name, "description": description, "parameters": schema}
            self._keep(function | ({"strict": True} if tool.strict else {}), tool.defer_loading)

    def load(self, name: str) -> None:
        self._deferred.discard(name)

    def switch(self, name: str, on: bool) -> None:
        self.load(name)
        (self._removed.discard if on else self._removed.add)(name)

    def offered(self, choice: ToolChoice) -> tuple[list[Function], str | dict[str, str]]:
        """The functions, and the choice as OpenAI has it."""
        if choice.type == "tool":
            if choice.name not in self._functions and any(tool.name == choice.name for tool in self._left_out):
                raise cannot_choose(choice.name)
            self.load(choice.name)
        # With the provider's search left out, nothing could find a deferred tool.
        can_find = not any(tool.type.startswith("tool_search") for tool in self._left_out)
        hidden = self._removed | (self._deferred if can_find else set())
        functions = [function for name, function in self._functions.items() if name not in hidden]
        if choice.type == "any" and self._left_out and not functions:
            raise cannot_choose(self._left_out[0].type)
        return functions, {"tool": {"name": choice.name}, "any": "required"}.get(choice.type, choice.type)  # type: ignore[return-value]

    def _keep(self, function: Function, deferred: bool) -> None:
        self._functions[function["name"]] = function
        self.switch(function["name"], on=True)
        if deferred:
            self._deferred.add(function["name"])

    def _add_members(self, toolset: str, configs: dict[str, Member | None]) -> None:
        if unknown := configs.keys() - _TOOLSETS[toolset].keys():
            raise HttpError(f"tools configures {min(unknown)[:100]!r}, which the {toolset} toolset lacks", "tools")
        for member, names in _TOOLSETS[toolset].items():
            config = configs.get(member) or Member()
            if member not in _ONLY_IF_ENABLED if config.enabled is None else config.enabled:
                target = _POINT if member in _TAKES_A_POINT else _ELEMENT if member in _TAKES_AN_ELEMENT else None
                name = function_name(member, toolset)
                schema = object_of(names, _TYPES | ({"target": target} if target else {}))
                description = f"The {toolset}'s action: {member.replace('_', ' ')}."
                self._keep({"name": name, "description": description, "parameters": schema}, config.defer_loading)
                self.members[name] = {"name": member, "toolset_name": toolset}
