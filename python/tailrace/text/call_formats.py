"""How each family writes a tool call: what reads one, and the grammar that forces one."""

import abc
import json
import re
from typing import Any

from tailrace.text.grammar import Grammar
from tailrace.text.tools import STRICT_JSON, Function

Functions = dict[str, Function]
Call = tuple[str, Any]  # A name and its arguments.

_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)
_GAP = re.compile(r"[\s;]*")


class CallFormat(abc.ABC):
    opener: str
    closer = ""  # If empty, a call ends at the next opener or with the reply.
    inner_markers: tuple[str, ...] = ()
    separator = "\n"
    opens_bare = False  # Whether a call that begins the reply lacks the opener.

    @abc.abstractmethod
    def read(self, body: str, functions: Functions) -> list[Call]:
        """Of the text between the markers. Raises ValueError if it is no call."""

    @abc.abstractmethod
    def body_grammar(self, grammar: Grammar, function: Function) -> str: ...

    def bare_beginnings(self, functions: Functions) -> list[str]:
        """How a call without the opener may begin."""
        return []

    def is_cut_short(self, body: str) -> bool:
        """Whether the marker after `body` lies within a JSON string."""
        return '"' in _JSON_STRING.sub("", body)

    def calls_grammar(self, grammar: Grammar, functions: Functions, several: bool) -> str:
        bodies = grammar.any_of([self.body_grammar(grammar, function) for function in functions.values()])
        opener, rest = grammar.marker(self.opener), f"{bodies} {grammar.marker(self.closer)}"
        first = rest if self.opens_bare else f"{opener} {rest}"
        return f"{first} ({grammar.plain(self.separator)} {opener} {rest})*" if several else first


def _parameters(function: Function) -> dict[str, Any]:
    """A function takes only the parameters that it lists, unless its schema says otherwise."""
    schema: dict[str, Any] = function.get("parameters") or {"properties": {}}
    lists_all = "properties" in schema and schema.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf"))
    closed = {"additionalProperties": False} if lists_all else {}
    return closed | schema | {"type": "object"}


class _JsonCalls(CallFormat):
    arguments_key = "parameters"
    before = after = ""

    def read(self, body: str, functions: Functions) -> list[Call]:
        calls = []
        while body := body[_GAP.match(body).end() :]:  # type: ignore[union-attr]
            call, end = STRICT_JSON.raw_decode(body)
            if not isinstance(call, dict) or not isinstance(call.get("name"), str):
                raise ValueError(body)
            arguments = call.get("arguments", call.get("parameters")) or {}
            calls.append((call["name"], STRICT_JSON.decode(arguments) if isinstance(arguments, str) else arguments))
            body = body[end:]
        return calls

    def body_grammar(self, grammar: Grammar, function: Function) -> str:
        head = f'{self.before}{{"name": "{function["name"]}", "{self.arguments_key}": '
        return f"{grammar.plain(head)} {grammar.json(_parameters(function))} {grammar.plain('}' + self.after)}"


class _Qwen(_JsonCalls):
    opener, closer = "<tool_call>", "</tool_call>"
    arguments_key = "arguments"
    before = after = "\n"


class _InternLm(_JsonCalls):
    opener, closer = "<|action_start|><|plugin|>", "<|action_end|>"
    before = "\n"
    separator = ""


class _Llama3(_JsonCalls):
    opener = "<|python_tag|>"
    separator = ""
    opens_bare = True

    def bare_beginnings(self, functions: Functions) -> list[str]:
        return ['{"name"', '{"type": "function"']


class _Glm4(CallFormat):
    """A call is a turn of the assistant's, with the function's name before the newline."""

    opener = "<|assistant|>"
    separator = ""
    opens_bare = True

    def read(self, body: str, functions: Functions) -> list[Call]:
        name, _, arguments = body.strip().partition("\n")
        return [(name, STRICT_JSON.decode(arguments))]

    def body_grammar(self, grammar: Grammar, function: Function) -> str:
        return " ".join([grammar.plain(function["name"] + "\n"), grammar.json(_parameters(function))])

    def bare_beginnings(self, functions: Functions) -> list[str]:
        return [f"{name}\n" for name in functions]


class _TaggedCalls(CallFormat):
    """Each argument has tags of its own. A string stands bare between them, and any other value is JSON."""

    opener, closer = "<tool_call>", "</tool_call>"
    whole: re.Pattern[str]  # The name, and all arguments.
    argument: re.Pattern[str]  # A key and its value.
    around_name: tuple[str, str]
    around_key: tuple[str, str]
    after_value: str
    ending = ""

    def is_cut_short(self, body: str) -> bool:
        return body.rfind(self.around_key[0]) > body.rfind(self.after_value.strip())

    def read(self, body: str, functions: Functions) -> list[Call]:
        whole = self.whole.fullmatch(body.strip())
        if not whole or whole[1] not in functions:
            raise ValueError(body)
        schemas, arguments, at = _properties(functions[whole[1]]), {}, 0
        while argument := self.argument.match(whole[2], at):
            arguments[argument[1]] = _typed(argument[2], schemas.get(argument[1], {}))
            at = argument.end()
        if whole[2][at:].strip():
            raise ValueError(body)
        return [(whole[1], arguments)]

    def body_grammar(self, grammar: Grammar, function: Function) -> str:
        def between(markers: tuple[str, str], text: str) -> str:
            return f"{grammar.marker(markers[0])} {grammar.plain(text)} {grammar.marker(markers[1])}"

        parameters = _parameters(function)
        required = parameters.get("required")
        parts = [between(self.around_name, function["name"])]
        for key, schema in _properties(function).items():
            argument = f"({between(self.around_key, key)} {self._value_grammar(grammar, schema, parameters)})"
            parts.append(argument if isinstance(required, list) and key in required else f"{argument}?")
        return " ".join([*parts, grammar.marker(self.ending)])

    def _value_grammar(self, grammar: Grammar, schema: dict[str, Any], parameters: dict[str, Any]) -> str:
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(choices, list) and choices:
            texts = [choice if isinstance(choice, str) else json.dumps(choice) for choice in choices]
            value = grammar.any_of([grammar.plain(text) or '""' for text in texts])
        elif _types(schema) == {"string"}:
            return grammar.until(self.after_value)
        else:
            value = grammar.json(
                {key: parameters[key] for key in ("$defs", "definitions") if key in parameters} | schema
            )
        return f"{value} {grammar.marker(self.after_value)}"


def _properties(function: Function) -> dict[str, dict[str, Any]]:
    properties = _parameters(function).get("properties")
    listed = properties.items() if isinstance(properties, dict) else ()
    return {key: schema if isinstance(schema, dict) else {} for key, schema in listed}


def _types(schema: dict[str, Any]) -> set[str]:
    kind = schema.get("type")
    return {name for name in (kind if isinstance(kind, list) else [kind]) if isinstance(name, str)}


def _typed(text: str, schema: dict[str, Any]) -> Any:
    choices = schema.get("enum")
    if _types(schema) == {"string"} or text == schema.get("const") or (isinstance(choices, list) and text in choices):
        return text
    try:
        # Jinja spells these as Python does, and models learn that.
        value = STRICT_JSON.decode({"True": "true", "False": "false", "None": "null"}.get(text, text))
    except ValueError:
        return text
    return text if _types(schema) == {"string", "null"} and not isinstance(value, str | None) else value


class _Qwen3Coder(_TaggedCalls):
    whole = re.compile(r"<function=([^>]*)>(.*)</function>", re.DOTALL)
    argument = re.compile(r"\s*<parameter=([^>]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
    around_name = "\n<function=", ">"
    around_key = "\n<parameter=", ">\n"
    after_value = "\n</parameter>"
    ending = "\n</function>\n"


class _Glm47(_TaggedCalls):
    whole = re.compile(r"([^\s<]*)(.*)", re.DOTALL)
    argument = re.compile(r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>", re.DOTALL)
    around_name = "", ""
    around_key = "<arg_key>", "</arg_key><arg_value>"
    after_value = "</arg_value>"
    inner_markers = (*around_key, after_value)
    separator = ""


CALL_FORMATS: dict[str, CallFormat] = {
    **dict.fromkeys(("qwen", "qwen2d5", "qwen3"), _Qwen()),
    **dict.fromkeys(("internlm", "intern-s1"), _InternLm()),
    "llama3": _Llama3(),
    **dict.fromkeys(("qwen3coder", "interns2-preview"), _Qwen3Coder()),
    "glm4": _Glm4(),
    "glm47": _Glm47(),
}
