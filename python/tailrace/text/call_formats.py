"""How each family writes a tool call, as text and as a grammar. call_reader.py reads them all."""

import abc
import json
from collections.abc import Callable, Collection
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace.text import gemma_notation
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
    joint: str | None = None  # If there is one, one opener and closer hold all the calls, with this between them.
    call_opener = call_closer = ""  # Around each call, within those. The function's name follows this opener.
    other_call_openers: tuple[str, ...] = ()
    after_name = "[ARGS]"
    other_openers: tuple[str, ...] = ()  # What models write in the opener's place.
    other_closers: tuple[str, ...] = ()
    inner_markers: tuple[str, ...] = ()
    opens_bare = False  # Whether a call that begins the reply lacks the opener.
    names_first = False  # Whether the head begins with the function's name.
    head_tells = True  # Whether the head alone shows that a call has begun.
    pads_values = True  # Whether newlines just within `<parameter>` tags belong to the tags.
    quote = ""  # The mark around a string, where that is not JSON's.
    new_id = staticmethod(long_id)

    # What else a template that shows this format implies.
    stop_words: tuple[str, ...] = ()
    is_always_read = False  # Its replies make no sense with their special tokens left out.
    efforts: tuple[str, ...] = ()  # Those that the model knows, where its template takes any.
    no_reasoning = ""  # What ends a prompt to switch reasoning off, where the template cannot.

    @property
    def markers(self) -> tuple[str, ...]:
        return self.opener, self.closer, self.call_opener, self.call_closer, *self.inner_markers

    @abc.abstractmethod
    def head(self, name: str) -> str: ...

    @abc.abstractmethod
    def _arguments(self, arguments: Any) -> str: ...

    @abc.abstractmethod
    def _arguments_grammar(self, grammar: Grammar, parameters: Schema) -> str: ...

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """Of names and their arguments."""
        lead, trail = self.opener + self.before, self.after + self.closer
        bodies = [
            self.call_opener + self.head(name) + self._number(place) + self._arguments(arguments) + self.call_closer
            for place, (name, arguments) in enumerate(calls)
        ]
        text = lead + (trail + self.separator + lead if self.joint is None else self.joint).join(bodies) + trail
        return text.removeprefix(self.opener) if self.opens_bare else text

    def _number(self, place: int) -> str:
        return ""

    def calls_grammar(self, grammar: Grammar, functions: Functions, several: bool) -> str:
        """Nothing but calls, whose arguments fit their schemas."""
        opener, rest = (
            grammar.marker(self.opener),
            self._opened(grammar, self.argument_rules(grammar, functions, functions), several),
        )
        first = rest if self.opens_bare else f"{opener} {rest}"
        repeats = several and self.joint is None
        return f"{first} ({grammar.plain(self.separator)} {opener} {rest})*" if repeats else first

    def text_grammar(self, grammar: Grammar, functions: Functions, strict: Collection[str], several: bool) -> str:
        """Any text, in which whatever begins a call to a strict function goes on to arguments that fit."""
        arguments = self.argument_rules(grammar, functions, strict)
        calls = [f"{grammar.until(self.opener)} {self._opened(grammar, arguments, several)}"]
        for name in strict if self.head_tells else ():
            head = grammar.ended(r"/\s*/" if self.names_first else ANY_TEXT, self.head(name))
            calls.append(f"{head} {arguments[name]}")
        if grammar.is_special(self.closer):
            calls.append(f"{ANY_TEXT} {grammar.marker(self.closer)}")
        return f"{grammar.any_of(calls)}* {ANY_TEXT}"

    def argument_rules(self, grammar: Grammar, functions: Functions, checked: Collection[str]) -> dict[str, str]:
        """For each function's arguments."""
        schemas = {name: grammar.checked(_parameters(functions[name])) for name in checked}
        return {name: self._arguments_grammar(grammar, schemas.get(name, {"type": "object"})) for name in functions}

    def _opened(self, grammar: Grammar, arguments: dict[str, str], several: bool) -> str:
        named = grammar.any_of([f"{grammar.plain(self.head(name))} {rule}" for name, rule in arguments.items()])
        body = f"{grammar.marker(self.call_opener)} {named} {grammar.marker(self.call_closer)}"
        more = f"({grammar.plain(self.joint)} {body})*" if several and self.joint is not None else ""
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


class _InternS1(_InternLm):
    after = separator = "\n"


class _Phi4Mini(_JsonCalls):
    opener, closer = "<|tool_call|>", "<|/tool_call|>"
    other_openers, other_closers = ("<|tool_calls|>", "functools"), ("<|/tool_calls|>",)
    before, joint, after = "[", ", ", "]"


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


class _NamedCalls(CallFormat):
    """Each call is the function's name and its arguments, within marks of its own."""

    separator = ""
    head_tells = False
    around_arguments = "", ""

    def head(self, name: str) -> str:
        return name

    def _arguments(self, arguments: Any) -> str:
        return as_json_text(arguments).join(self.around_arguments)

    def _arguments_grammar(self, grammar: Grammar, parameters: Schema) -> str:
        before, after = map(grammar.marker, self.around_arguments)
        return f"{before} {grammar.json(parameters, is_checked=True)} {after}"


class _DeepSeekV31(_NamedCalls):
    opener, closer = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    call_opener, call_closer = "<｜tool▁call▁begin｜>", "<｜tool▁call▁end｜>"
    after_name = "<｜tool▁sep｜>"
    around_arguments = after_name, ""
    inner_markers = (after_name,)
    joint = ""


class _DeepSeekV3(_DeepSeekV31):
    """R1's too."""

    call_opener = f"{_DeepSeekV31.call_opener}function{_DeepSeekV31.after_name}"
    other_call_openers = (_DeepSeekV31.call_opener,)
    around_arguments = "\n```json\n", "\n```"
    joint = "\n"


class _KimiK2(_NamedCalls):
    """A call's id stands for its name. It counts the conversation's calls."""

    opener, closer = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
    call_opener, call_closer = "<|tool_call_begin|>", "<|tool_call_end|>"
    after_name = "<|tool_call_argument_begin|>"
    around_arguments = after_name, ""
    inner_markers = (after_name,)
    joint = ""

    def head(self, name: str) -> str:
        return f"functions.{name}"

    def _number(self, place: int) -> str:
        return f":{place}"

    def _arguments_grammar(self, grammar: Grammar, parameters: Schema) -> str:
        return f"/:[0-9]{{1,6}}/ {super()._arguments_grammar(grammar, parameters)}"


class _Gemma4(_NamedCalls):
    opener, closer = "<|tool_call>", "<tool_call|>"
    call_opener = "call:"
    quote = gemma_notation.QUOTE
    stop_words = ("<turn|>", "<|tool_response>")
    is_always_read = True

    def _arguments(self, arguments: Any) -> str:
        return gemma_notation.written(arguments)

    def _arguments_grammar(self, grammar: Grammar, parameters: Schema) -> str:
        return gemma_notation.value_rule(grammar, parameters)


class _Harmony(_NamedCalls):
    """A call is one of a reply's messages, which harmony.py reads and constrains."""

    opener, closer = "<|channel|>commentary to=functions.", "<|call|>"
    separator = "<|start|>assistant"
    stop_words = ("<|return|>", "<|call|>")
    is_always_read = True
    efforts = ("low", "medium", "high")
    no_reasoning = "<|channel|>analysis<|message|><|end|><|start|>assistant"

    def _arguments(self, arguments: Any) -> str:
        return f" <|constrain|>json<|message|>{as_json_text(arguments)}"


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


class _MiniMaxM2(_TaggedCalls):
    opener, closer = "<minimax:tool_call>", "</minimax:tool_call>"
    before, joint = "\n", ""
    around_key = '\n<parameter name="', '">'
    after_value = "", "</parameter>"
    ending = "\n</invoke>\n"
    pads_values = False

    def head(self, name: str) -> str:
        return f'<invoke name="{name}">'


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


HARMONY = _Harmony()
# LMDeploy's names, then vLLM's and SGLang's.
CALL_FORMATS: dict[str, CallFormat] = {
    **dict.fromkeys(("qwen", "qwen2d5", "qwen3", "hermes", "qwen25"), _Qwen()),
    "internlm": _InternLm(),
    **dict.fromkeys(("intern-s1", "interns1"), _InternS1()),
    **dict.fromkeys(("llama3", "llama3_json", "llama4_json"), _Llama3()),
    **dict.fromkeys(("qwen3coder", "interns2-preview", "qwen3_coder", "qwen3_xml"), _Qwen3Coder()),
    "glm4": _Glm4(),
    **dict.fromkeys(("glm45", "glm"), _Glm45()),
    "glm47": _Glm47(),
    "mistral": _Mistral(),
    "mistral-list": _MistralList(),
    **dict.fromkeys(("gpt-oss", "openai", "harmony"), HARMONY),
    "gemma4": _Gemma4(),
    **dict.fromkeys(("kimi-k2", "kimi_k2"), _KimiK2()),
    **dict.fromkeys(("deepseek-v3", "deepseek_v3", "deepseekv3"), _DeepSeekV3()),
    **dict.fromkeys(("deepseek-v31", "deepseek_v31", "deepseekv31"), _DeepSeekV31()),
    **dict.fromkeys(("minimax-m2", "minimax_m2"), _MiniMaxM2()),
    **dict.fromkeys(("phi4-mini", "phi4_mini_json"), _Phi4Mini()),
}
# What gives a format away in a Jinja template, the most telling first.
_SIGNS = {
    "<|channel|>": "gpt-oss",
    "<|tool_call>": "gemma4",
    "<minimax:tool_call>": "minimax-m2",
    "<|tool_call_begin|>": "kimi-k2",
    "tool_declare<|im_middle|>": "kimi-k2",
    "<|/tool|>": "phi4-mini",
    "functools[": "phi4-mini",
    "</arg_key>\n<arg_value>": "glm45",
    "<arg_key>": "glm47",
    "<function=": "qwen3coder",
    "<tool_call>": "qwen",
    "\n<|action_end|>": "intern-s1",
    "<|action_start|>": "internlm",
    "[ARGS]": "mistral",
    "[TOOL_CALLS]": "mistral-list",
    "<|python_tag|>": "llama3",
    "ipython": "llama3",
    "<|observation|>": "glm4",
}


def format_shown_by(source: str, is_token: Callable[[str], bool]) -> str | None:
    # Models that were distilled from DeepSeek's keep its template, but have no tokens for its calls.
    if _DeepSeekV31.call_opener in source and is_token(_DeepSeekV31.call_opener):
        return "deepseek-v3" if "```json" in source else "deepseek-v31"
    return next((name for sign, name in _SIGNS.items() if sign in source), None)
