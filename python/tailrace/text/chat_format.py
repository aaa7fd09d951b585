"""A model's way with tools and reasoning, and what that makes of one chat request."""

import dataclasses
import functools
import reprlib
from collections.abc import Callable
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace._generation_config import GenerationConfig, ParsedGenerationConfig
from tailrace._options import one_of, optional
from tailrace.text.call_formats import CALL_FORMATS, CallFormat, Functions
from tailrace.text.grammar import Grammar, constrains
from tailrace.text.jinja_template import JinjaTemplate
from tailrace.text.reply_parser import END_THINK, THINK, Reasoning, ReplyParser
from tailrace.text.templates import BaseChatTemplate
from tailrace.text.tools import function_of, functions_by_name
from tailrace.text.vocabulary import Vocabulary

# Whether a reply begins within its reasoning when the request does not say.
_THINKS_UNASKED = {
    **dict.fromkeys(("default", "deepseek-r1", "qwen-qwq", "intern-s1"), True),
    **dict.fromkeys(("deepseek-v3", "deepseek-v32", "deepseek-v3.2", "deepseek-v4"), False),
}
# What gives a format away in a Jinja template, the most telling first.
_SIGNS = {
    "<arg_key>": "glm47",
    "<function=": "qwen3coder",
    "<tool_call>": "qwen",
    "<|action_start|>": "internlm",
    "<|python_tag|>": "llama3",
    "ipython": "llama3",
    "<|observation|>": "glm4",
}
TOOL_CALL_PARSERS = tuple(CALL_FORMATS)
REASONING_PARSERS = tuple(_THINKS_UNASKED)


def check_parser_names(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    optional(one_of(*TOOL_CALL_PARSERS)).check("--tool-call-parser", tool_call_parser)
    optional(one_of(*REASONING_PARSERS)).check("--reasoning-parser", reasoning_parser)


@dataclasses.dataclass(frozen=True)
class ChatPlan:
    config: GenerationConfig  # It survives dataclasses.replace.
    variables: dict[str, Any]  # For the template.
    new_parser: Callable[[], ReplyParser]  # One for each choice.


class ChatFormat:
    def __init__(
        self,
        template: BaseChatTemplate,
        vocabulary: Vocabulary,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        """A parser that is not named is chosen from the template."""
        check_parser_names(tool_call_parser, reasoning_parser)
        source = "".join(vocabulary.settings.templates.values()) if isinstance(template, JinjaTemplate) else ""
        signed = next((name for sign, name in _SIGNS.items() if sign in source), None)
        self.tool_call_parser = tool_call_parser or template._tool_call_parser or signed
        self.reasons = reasoning_parser is not None or THINK in source or END_THINK in source
        self._reasoning_parser = reasoning_parser
        self._template = template
        self._controls = vocabulary.control_ids

    def plan(
        self,
        config: GenerationConfig,
        variables: dict[str, Any],
        *,
        tools: Any = None,
        tool_choice: Any = None,
        parallel_tool_calls: bool = True,
    ) -> ChatPlan:
        """`tools` and `tool_choice` are as OpenAI has them. An InvalidArgumentError's message names the field."""
        functions, forced = _choose(functions_by_name(tools or []), tool_choice)
        call_format = self._call_format() if functions else None
        several = parallel_tool_calls and not isinstance(tool_choice, dict)
        reasoning = self._reasoning(variables)
        markers = [THINK, END_THINK] * (reasoning != "none")
        if call_format:
            variables = variables | {"tools": [{"type": "function", "function": entry} for entry in functions.values()]}
            markers += [call_format.opener, call_format.closer, *call_format.inner_markers]
        if markers:
            special = [text for text in self._controls if any(text in marker for marker in markers)]
            config = ParsedGenerationConfig(
                **vars(config), kept_ids=frozenset(map(self._controls.__getitem__, special))
            )
            if forced or constrains(config.response_format):
                config.grammar = self._grammar(config, reasoning, functions, forced, several)
        hidden = special if markers and config.skip_special_tokens else []
        parser = functools.partial(ReplyParser, reasoning, call_format, functions, several=several, hidden=hidden)
        return ChatPlan(config, variables, parser)

    def _call_format(self) -> CallFormat:
        if self.tool_call_parser is None:
            raise InvalidArgumentError(
                "tools were given, but the chat template does not show how this model calls them; leave them out, or "
                "start the server with --tool-call-parser"
            )
        return CALL_FORMATS[self.tool_call_parser]

    def _reasoning(self, variables: dict[str, Any]) -> Reasoning:
        if not self.reasons:
            return "none"
        if self._reasoning_parser is None:
            switches = {name: value for name, value in variables.items() if name not in ("tools", "documents")}
            prompt = self._template.messages2prompt([{"role": "user", "content": "Hello"}], **switches).rstrip()
            return "inside" if prompt.endswith(THINK) else "none" if prompt.endswith(END_THINK) else "optional"
        asked = variables.get("enable_thinking", variables.get("thinking"))
        return "inside" if (_THINKS_UNASKED[self._reasoning_parser] if asked is None else asked) else "optional"

    def _grammar(
        self, config: GenerationConfig, reasoning: Reasoning, functions: Functions, forced: bool, several: bool
    ) -> Grammar:
        """Reasoning stays free. With tools that are not forced, the reply is either calls or the answer."""
        field = "tools" if forced else "response_format or tools" if functions else "response_format"
        grammar = Grammar(field, self._controls)
        replies = [self._call_format().calls_grammar(grammar, functions, several)] if functions else []
        if config.response_format and not forced:
            opening = self._template._reply_opening if reasoning == "none" else ""
            replies.append(f"{grammar.plain(opening)} {grammar.answer(config.response_format)}")
        reply = grammar.any_of(replies)
        if reasoning == "none":
            return grammar.finish(reply)
        think, thought = grammar.marker(THINK), f"{grammar.until(END_THINK)} /\\n{{1,2}}/?"
        if reasoning == "optional":
            return grammar.finish(f"({think} {thought})? {reply}")
        return grammar.finish(f"{think}? {thought} {reply}" if THINK in self._controls else f"{thought} {reply}")


def _choose(functions: Functions, tool_choice: Any) -> tuple[Functions, bool]:
    """The functions that the model is offered, and whether it must call one."""
    if tool_choice in (None, "auto", "none"):
        return {} if tool_choice == "none" else functions, False
    if isinstance(tool_choice, dict):
        name = function_of("tool_choice", tool_choice)["name"]
        if name not in functions:
            raise InvalidArgumentError(f"tool_choice names {name!r}, which is not among the tools")
        return {name: functions[name]}, True
    if tool_choice != "required":
        raise InvalidArgumentError(
            f"tool_choice is {reprlib.repr(tool_choice)}; set it to 'auto', 'none', 'required' or a function"
        )
    if not functions:
        raise InvalidArgumentError("tool_choice is 'required', but there are no tools; give some")
    return functions, True
