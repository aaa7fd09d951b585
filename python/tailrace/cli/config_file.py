"""`--config FILE`: a command's flags in YAML.

A value stays text until its flag reads it, so YAML's own guesses at types never apply: `no` can name a model.
"""

import argparse
import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from tailrace._core import InvalidArgumentError
from tailrace._options import suggestion
from tailrace.text.files import read_text

_TAG = "tag:yaml.org,2002:"
_PLAIN_TAGS = {_TAG + name for name in ("str", "int", "float", "bool", "null", "timestamp", "value")}
_VARIABLE = re.compile(r"\$[{(]\w.*[})]|(^|[/=])\$[A-Za-z_]")
_EXPECTED: dict[object, str] = {int: "a whole number, in digits", float: "a number, such as 0.5"}


class _MistakeError(Exception):
    def __init__(self, node: yaml.Node, message: str) -> None:
        super().__init__(f"line {node.start_mark.line + 1}: {message}")


def read(file: str, parser: argparse.ArgumentParser) -> dict[str, Any]:
    """The values by their `dest`. No message quotes a line, as it may hold an API key."""
    try:
        path = Path(os.path.expanduser(file))
        return _values(yaml.compose(read_text(path), yaml.SafeLoader), parser)
    except _MistakeError as error:
        raise InvalidArgumentError(f"{file}, {error}") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = ", ".join(filter(None, (error.context, error.problem)))
        cause = re.sub(r" '[^']{3,}'", "", cause) if "alias" in cause or "handle" in cause else cause
        raise InvalidArgumentError(
            f"{file}, line {line}: this is not YAML ({cause}). Write one `flag: value` on each line, indent with "
            "spaces, and put quotes around a value that has punctuation, such as '*'"
        ) from None
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise InvalidArgumentError(f"--config {file} cannot be read: {error}. Give a YAML file in UTF-8") from None


def _values(root: yaml.Node | None, parser: argparse.ArgumentParser) -> dict[str, Any]:
    if root is None:
        raise ValueError("it has no settings")
    if not isinstance(root, yaml.MappingNode):
        raise _MistakeError(root, "write one `flag: value` on each line, with a space after the colon")
    actions = {
        flag.removeprefix("--"): action
        for action in parser._actions
        for flag in action.option_strings or ("model", "model-path")
        if action.dest not in ("help", "config")
    }
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    for key, node in root.value:
        written = _text("a key", key)
        name = written.replace("_", "-").removeprefix("--")
        if not (action := actions.get(name)):
            raise _MistakeError(key, f"`{parser.prog}` has no setting {written!r}{suggestion(name, list(actions))}")
        if action.dest in lines:
            raise _MistakeError(key, f"{name} sets what line {lines[action.dest]} has set; remove one of them")
        lines[action.dest] = key.start_mark.line + 1
        values[action.dest] = _value(name, action, node)
    return values


def _value(name: str, action: argparse.Action, node: yaml.Node) -> Any:
    if action.nargs == 0:
        is_on = yaml.SafeLoader.bool_values.get(_text(name, node).lower())
        if is_on is None:
            raise _MistakeError(node, f"{name} is {node.value!r}; set it to true or false")
        return is_on != (action.const is False or name.startswith("no-"))
    if action.type is json.loads and isinstance(node, yaml.MappingNode):
        return _json(name, node)
    if name == "devices" and isinstance(node, yaml.SequenceNode):
        return _converted(name, action, node, ",".join(_text(name, item) for item in node.value))
    if action.nargs not in ("+", "*"):
        return _converted(name, action, node, _text(name, node))
    if name == "adapters" and isinstance(node, yaml.MappingNode):
        return [f"{_text(name, key)}={_text(name, path)}" for key, path in node.value]
    items: list[Any] = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if not items and action.nargs == "+":
        raise _MistakeError(node, f"{name} is an empty list; give it an item, or remove it")
    for item in items:
        if re.search(r"[\s,]", _text(name, item)) and item.style not in ("'", '"'):
            raise _MistakeError(item, f"{name} has a space or a comma; write a list as [a, b], or quote the one item")
    return [_converted(name, action, item, item.value) for item in items]


def _text(name: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _MistakeError(node, f"{name} has a list or a mapping in place of one value; if that is text, quote it")
    if node.tag == f"{_TAG}null":
        raise _MistakeError(node, f"{name} has no value; give it one, or remove it")
    if node.tag not in _PLAIN_TAGS:
        raise _MistakeError(node, f"{name} has a YAML tag or merge, which is not read; if that is text, quote it")
    if _VARIABLE.search(node.value) and node.style in (None, '"'):
        raise _MistakeError(
            node,
            f"{name} has a variable, and none is expanded here; pass it on the command line, or if that is text, put "
            "it in single quotes",
        )
    if not node.style and node.end_mark.line > node.start_mark.line:
        raise _MistakeError(node, f"{name} runs on into the next line; unindent that line, or quote the value")
    return str(node.value)


def _converted(name: str, action: argparse.Action, node: yaml.Node, text: str) -> Any:
    if action.metavar == "FOLDER":  # On the command line, the shell does this.
        text = os.path.expanduser(text)
    try:
        value = action.type(text) if callable(action.type) else text
    except ValueError:
        expected = _EXPECTED.get(action.type, f"what --{name} takes on the command line")
        raise _MistakeError(node, f"{name} is {text!r}; set it to {expected}") from None
    if action.choices and value not in action.choices:
        raise _MistakeError(node, f"{name} is {text!r}; set it to one of {', '.join(action.choices)}")
    return value


def _json(name: str, node: yaml.Node) -> Any:
    """No flag gives these a type, so a bare word is read as JSON, and refused if YAML alone gives it a meaning."""
    if isinstance(node, yaml.SequenceNode):
        return [_json(name, item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        fields: dict[str, Any] = {}
        for key, item in node.value:
            if _text(name, key) in fields:
                raise _MistakeError(key, f"{name} has {key.value!r} twice; remove one of them")
            fields[key.value] = _json(f"{name}.{key.value}", item)
        return fields
    if node.tag == f"{_TAG}null" and node.value:
        return None
    text = _text(name, node)
    if isinstance(node, yaml.ScalarNode) and node.style:
        return text
    try:
        return json.loads(text.lower() if node.tag == f"{_TAG}bool" else text)
    except ValueError:
        if node.tag == f"{_TAG}str":
            return text
        raise _MistakeError(
            node, f"{name} is {text!r}; write true, false or a number as in JSON, or quote it"
        ) from None
