"""Tools that are not plain functions. To the model, every tool is a function."""

import json
import re
from typing import Any

from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace.server.routes.known_fields import Once
from tailrace.text.tools import Function, arguments_object

LEFT_OUT = Once("a request offered the tool {}, which its provider would run, so the model is not told of it")
_SHOWN_GRAMMARS = Once("the Lark grammar of the custom tool {} is shown to the model, and is not enforced")
_INPUT_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_LONGEST_OPENING = 64
# As much of a JSON string as is whole. Half a surrogate pair waits for the other.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]\w\w\\u[0-9a-fA-F]{4}|\\u(?![dD][89abAB])[0-9a-fA-F]{4})*', re.DOTALL
)
STRING, INTEGER, NUMBER, BOOLEAN = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))


def array_of(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


def one_of(words: str) -> dict[str, Any]:
    return {"type": "string", "enum": words.split()}


def object_of(names: str, types: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """The schema of an object with these properties, such as "path depth?". One that `types` lacks is a string."""
    properties = {name.rstrip("?"): types.get(name.rstrip("?"), STRING) for name in names.split()}
    required = [name for name in names.split() if not name.endswith("?")]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def check_tool_count(count: int) -> None:
    if count > limits.KNOWN_TOOLS:
        raise HttpError(f"the request has over {limits.KNOWN_TOOLS} tools and changes to them; send fewer", "tools")


def cannot_choose(tool: Any) -> HttpError:
    return HttpError(
        f"tool_choice demands {str(tool)[:100]!r}, but this server runs no tool itself, and offers the model only "
        "those that the client runs",
        "tool_choice",
    )


def custom_function(tool: Any) -> Function:
    """OpenAI's custom tool takes free text, which is the function's one argument."""
    wanted = (tool.get("format") or {}) if isinstance(tool, dict) else None
    grammar = wanted.get("grammar", wanted) if isinstance(wanted, dict) else None
    if not isinstance(grammar, dict):
        raise HttpError("tools has a custom tool that is not {'name': ..., 'format': {...}}", "tools")
    argument, more = dict(STRING), {}
    if wanted and wanted.get("type") != "text":
        syntax, definition = grammar.get("syntax"), grammar.get("definition")
        if syntax not in ("lark", "regex") or not isinstance(definition, str):
            raise HttpError("tools has a custom tool whose format needs a definition, in lark or regex", "tools")
        if syntax == "regex":
            argument["pattern"], more = f"^(?:{definition.removeprefix('^')})$", {"strict": True}
        else:
            argument["description"] = f"Text that follows this Lark grammar:\n{definition}"
            _SHOWN_GRAMMARS.tell([str(tool.get("name"))])
    described = {"description": tool["description"]} if tool.get("description") else {}
    return {"name": tool.get("name"), **described, "parameters": object_of("input", {"input": argument}), **more}


class CustomInput:
    """Takes a custom tool's text out of the fragments of `{"input": "..."}`, as they come."""

    def __init__(self) -> None:
        self._held = ""
        self._inside = False
        self.is_whole = False

    def add(self, fragment: str, last: bool) -> str:
        if self.is_whole:
            return ""
        self._held += fragment
        if not self._inside:
            opening = _INPUT_OPENING.match(self._held, 0, _LONGEST_OPENING)
            if not opening:
                return self._from_another_layout() if last else ""
            self._inside, self._held = True, self._held[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._held)
        taken, self._held = self._held[: whole.end() if whole else 0], self._held[whole.end() if whole else 0 :]
        self.is_whole = self._held.startswith('"')
        try:
            text: str = json.loads(f'"{taken}"', strict=False)
        except ValueError:
            text = taken
        if last and not self.is_whole and len(self._held) > len(r"\ud800\udc0"):  # An escape that JSON lacks.
            text += self._held.rstrip().removesuffix("}").rstrip().removesuffix('"')
        return text.encode(errors="replace").decode()

    def _from_another_layout(self) -> str:
        arguments = arguments_object(self._held)
        self.is_whole = "INVALID_JSON" not in arguments
        values = [arguments["input"]] if "input" in arguments else list(arguments.values())
        text = values[0] if len(values) == 1 and isinstance(values[0], str) else self._held
        return text.encode(errors="replace").decode()
