"""How each family writes a tool call, as text and as a grammar. call_reader.py reads them all."""

import abc
import json
from collections.abc import Collection
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace.text.bare_values import value_grammar
from tailrace.text.grammar import ANY_TEXT, Grammar
from tailrace.text.schemas import Resolver, Schema, TangledSchemaError, field
from tailrace.text.tools import Function, Functions, as_json_text, long_id, short_id


class CallFormat(abc.ABC):
    """A call is the opener, `before`, the head, the arguments, `after` and the closer."""

    opener: str
    closer = ""  # If empty, a call ends with its arguments.
    before = after = ""
    separator = "\n"
    joint = ""  # If not empty, one opener and closer hold all the calls, with this between them.
    other_openers: tuple[str, ...] = ()  # What models write in the opener's place.
    other_closers: tuple[str, ...] = ()
    inner_markers: tuple[str, ...] = ()
    opens_bare = False  # Whether a call that begins the reply lacks the opener.
    names_first = False  # Whether the head begins with the function's name.
    head_tells = True  # Whether the head alone shows that a call has begun.
    new_id = staticmethod(long_id)

    @abc.abstractmethod
    def head(self, name: str) -> str: ...

    @abc.abstractmethod
    def _arguments(self, arguments: Any) -> str: ...

    @abc.abstractmethod
    def _arguments_grammar(self, grammar: Grammar, parameters: Schema) -> str: ...

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """Of names and their arguments."""
        lead, trail = self.opener + self.before, self.after + self.closer
        bodies = [self.head(name) + self._arguments(arguments) for name, arguments in calls]
        text = lead + (self.joint or trail + self.separator + lead).join(bodies) + trail
        return text.removeprefix(self.opener) if self.opens_bare else text

    def calls_grammar(self, grammar: Grammar, functions: Functions, several: bool) -> str:
        """Nothing but calls, whose arguments fit their schemas."""
        opener, rest = (
            grammar.marker(self.opener),
            self._opened(grammar, self._rules(grammar, functions, functions), several),
        )
        first = rest if self.opens_bare else f"{opener} {rest}"
        return f"{first} ({grammar.plain(self.separator)} {opener} {rest})*" if several and not self.joint else first

    def text_grammar(self, grammar: Grammar, functions: Functions, strict: Collection[str], several: bool) -> str:
        """Any text, in which whatever begins a call to a strict function goes on to arguments that fit."""
        arguments = self._rules(grammar, functions, strict)
        calls = [f"{grammar.until(self.opener)} {self._opened(grammar, arguments, several)}"]
        for name in strict if self.head_tells else ():
            head = grammar.ended(r"/\s*/" if self.names_first else ANY_TEXT, self.head(name))
            calls.append(f"{head} {arguments[name]}")
        if grammar.is_special(self.closer):
            calls.append(f"{ANY_TEXT} {grammar.marker(self.closer)}")
        return f"{grammar.any_of(calls)}* {ANY_TEXT}"

    def _rules(self, grammar: Grammar, functions: Functions, checked: Collection[str]) -> dict[str, str]:
        """For each function's arguments."""
        schemas = {name: grammar.checked(_parameters(functions[name])) for name in checked}
        return {name: self._arguments_grammar(grammar, schemas.get(name, {"type": "object"})) for name in functions}

    def _opened(self, grammar: Grammar, arguments: dict[str, str], several: bool) -> str:
        body = grammar.any_of([f"{grammar.plain(self.head(name))} {rule}" for name, rule in arguments.items()])
        more = f"({grammar.plain(self.joint)} {body})*" if several and self.joint else ""
        return f"{self._before_grammar(grammar)} {body} {more} {grammar.marker(self.after + self.closer)}"

    def _before_grammar(self, grammar: Grammar) -> str:
        return grammar.plain(self.before)


def _parameters(function: Function) -> Schema:
    """A function takes only the parameters that it lists, unless its schema says otherwise."""
    schema: Schema = function.get("parameters") or {"properties": {}}
    lists_all = "properties" in schema and schema.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf"))
    closed = {"additionalProperties": False} if lists_all else {}
    return closed | schema | {"type": "object"}


class _JsonCalls(CallFormat):
    arguments_key = "arguments"

    def head(self, name: str) -> str:
        return f'{{"name": "{name}", "{self.arguments_key}":'

    def _arguments(self, arguments: Any) -> str:
        return f" {as_json_text(arguments)}}}"

    def _arguments_grammar(self, grammar: Grammar, parameters: Schema) -> str:
        return f'" " {grammar.json(parameters, is_checked=True)} "}}"'


class _Qwen(_JsonCalls):
    opener, closer = "<tool_call>", "</tool_call>"
    other_openers, other_closers = ("<function_call>", "<tools>"), ("</function_call>", "</tools>")
    before = after = "\n"


class _InternLm(_JsonCalls):
    opener, closer = "<|action_start|><|plugin|>", "<|action_end|>"
    other_openers = ("<|action_start|>", "<|action_start|> <|plugin|>", "<|action_start|>\n<|plugin|>", "<|plugin|>")
    arguments_key = "parameters"
    before = "\n"
    separator = ""


class _Llama3(_JsonCalls):
    opener = "<|python_tag|>"
    arguments_key = "parameters"
    separator = ""
    opens_bare = True


_MISTRAL_ID = "/[a-zA-Z0-9]{9}/"


class _MistralList(_JsonCalls):
    """Up to Mistral Small 3.1."""

    opener = "[TOOL_CALLS]"
    before, joint, after = "[", ", ", "]"
    inner_markers = ("[CALL_ID]", "[ARGS]")
    new_id = staticmethod(short_id)

    def _before_grammar(self, grammar: Grammar) -> str:
        return '" "? "["'

    def _arguments_grammar(self, grammar: Grammar, parameters: Schema) -> str:
        key, quote = grammar.plain(', "id": "'), grammar.plain('"')
        return f'" " {grammar.json(parameters, is_checked=True)} ({key} {_MISTRAL_ID} {quote})? "}}"'


class _Mistral(CallFormat):
    opener = "[TOOL_CALLS]"
    inner_markers = ("[CALL_ID]", "[ARGS]")
    separator = ""
    names_first, head_tells = True, False
    new_id = staticmethod(short_id)

    def head(self, name: str) -> str:
        return name

    def _arguments(self, arguments: Any) -> str:
        return f"[ARGS]{as_json_text(arguments)}"

    def _arguments_grammar(self, grammar: Grammar, parameters: Schema) -> str:
        call_id, arguments = map(grammar.marker, self.inner_markers)
        return f"({call_id} {_MISTRAL_ID})? {arguments} {grammar.json(parameters, is_checked=True)}"


class _Glm4(CallFormat):
    """A call is a turn of the assistant's, with the function's name before the newline."""

    opener = "<|assistant|>"
    separator = ""
    opens_bare = names_first = True

    def head(self, name: str) -> str:
        return f"{name}\n"

    def _arguments(self, arguments: Any) -> str:
        return as_json_text(arguments)

    def _arguments_grammar(self, grammar: Grammar, parameters: Schema) -> str:
        return grammar.json(parameters, is_checked=True)


class _TaggedCalls(CallFormat):
    """Each argument has tags of its own. A string stands bare between them, and any other value is JSON."""

    opener, closer = "<tool_call>", "</tool_call>"
    around_key: tuple[str, str]
    after_value: tuple[str, str]  # A gap, and the tag.
    ending = ""

    def _arguments(self, arguments: Any) -> str:
        texts = ((key, value if isinstance(value, str) else as_json_text(value)) for key, value in arguments.items())
        return (
            "".join(key.join(self.around_key) + text + "".join(self.after_value) for key, text in texts) + self.ending
        )

    def _arguments_grammar(self, grammar: Grammar, parameters: Schema) -> str:
        resolver = Resolver(parameters)
        try:
            shapes = [
                self._shape_grammar(grammar, shape, resolver) or '""' for shape in resolver.alternatives(parameters)
            ]
        except TangledSchemaError as error:
            raise InvalidArgumentError(f"{grammar.field} holds a schema that cannot be enforced: {error}") from None
        return f"{grammar.any_of(shapes)} {grammar.marker(self.ending)}"

    def _shape_grammar(self, grammar: Grammar, shape: Schema, resolver: Resolver) -> str:
        def argument(key: str, schema: Any) -> str:
            value = value_grammar(grammar, schema, resolver, *self.after_value)
            return f"({grammar.marker(self.around_key[0])} {key} {grammar.marker(self.around_key[1])} {value})"

        others = shape.get("additionalProperties", "properties" not in shape)
        required = dict.fromkeys(key for key in field(shape, "required", list) if isinstance(key, str))
        listed = field(shape, "properties", dict)
        listed = listed | {key: others or {} for key in required if key not in listed}
        parts = [
            argument(grammar.plain(key), schema) + "?" * (key not in required)
            for key, schema in listed.items()
            if key in required or resolver.alternatives(schema)
        ]
        if others is not False and shape.keys().isdisjoint(("patternProperties", "propertyNames", "maxProperties")):
            unlisted = " & ".join(
                [r"/[^<>\s\x22\x27]+/", *(f"~{json.dumps(key, ensure_ascii=False)}" for key in listed)]
            )
            parts.append(argument(grammar.word(unlisted), others) + "*")
        return " ".join(parts)


class _Qwen3Coder(_TaggedCalls):
    before = after = "\n"
    around_key = "\n<parameter=", ">\n"
    after_value = "\n", "</parameter>"
    ending = "\n</function>"

    def head(self, name: str) -> str:
        return f"<function={name}>"


class _Glm47(_TaggedCalls):
    around_key = "<arg_key>", "</arg_key><arg_value>"
    after_value = "", "</arg_value>"
    inner_markers = (*around_key, after_value[1])
    separator = ""
    names_first, head_tells = True, False

    def head(self, name: str) -> str:
        return name


class _Glm45(_Glm47):
    around_key = "\n<arg_key>", "</arg_key>\n<arg_value>"
    after = separator = "\n"


# LMDeploy's names, then vLLM's and SGLang's.
CALL_FORMATS: dict[str, CallFormat] = {
    **dict.fromkeys(("qwen", "qwen2d5", "qwen3", "hermes", "qwen25"), _Qwen()),
    **dict.fromkeys(("internlm", "intern-s1", "interns1"), _InternLm()),
    **dict.fromkeys(("llama3", "llama3_json", "llama4_json"), _Llama3()),
    **dict.fromkeys(("qwen3coder", "interns2-preview", "qwen3_coder", "qwen3_xml"), _Qwen3Coder()),
    "glm4": _Glm4(),
    **dict.fromkeys(("glm45", "glm"), _Glm45()),
    "glm47": _Glm47(),
    "mistral": _Mistral(),
    "mistral-list": _MistralList(),
}
# What gives a format away in a Jinja template, the most telling first.
_SIGNS = {
    "</arg_key>\n<arg_value>": "glm45",
    "<arg_key>": "glm47",
    "<function=": "qwen3coder",
    "<tool_call>": "qwen",
    "<|action_start|>": "internlm",
    "[ARGS]": "mistral",
    "[TOOL_CALLS]": "mistral-list",
    "<|python_tag|>": "llama3",
    "ipython": "llama3",
    "<|observation|>": "glm4",
}


def format_shown_by(source: str) -> str | None:
    return next((name for sign, name in _SIGNS.items() if sign in source), None)
