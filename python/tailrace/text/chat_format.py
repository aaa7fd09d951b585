"""A model's way with tools and reasoning, and what that makes of one chat request."""

import functools
import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from tailrace._core import InvalidArgumentError
from tailrace._generation_config import GenerationConfig, ParsedGenerationConfig
from tailrace._log import notice
from tailrace._options import one_of, optional
from tailrace.text import harmony
from tailrace.text.call_formats import CALL_FORMATS, HARMONY
from tailrace.text.call_reader import Offer
from tailrace.text.fitting import CALL_FORMAT, MARKERS
from tailrace.text.grammar import Grammar, constrains
from tailrace.text.prompts import EncodedPrompt, Ending
from tailrace.text.reasoning import ALL_MARKERS, GEMMA_THOUGHT, MISTRAL_THINK, THINK, Markers, Reasoning
from tailrace.text.reply_parser import ReplyParser, stand_ins_for
from tailrace.text.templates import BaseChatTemplate
from tailrace.text.tools import Functions, function_of, functions_by_name
from tailrace.text.vocabulary import Vocabulary

# Whether a reply begins within its reasoning when neither the prompt nor the request says. None is never.
_THINKS_UNASKED = {
    **dict.fromkeys(("default", "deepseek-r1", "deepseek_r1", "qwen-qwq", "intern-s1", "interns1"), True),
    **dict.fromkeys(("deepseek-v3", "deepseek_v3", "deepseek-v32", "deepseek-v3.2", "deepseek-v4"), False),
    **dict.fromkeys(("qwen3", "qwen3-thinking", "glm45", "nemotron_v3", "olmo3", "mistral", "gemma4"), None),
    **dict.fromkeys(("minimax_m2", "minimax-m2", "kimi_k2", "kimi-k2", "glm47"), None),
    **dict.fromkeys(("gpt-oss", "openai_gptoss"), None),
}
_OWN_MARKERS = {"mistral": MISTRAL_THINK, "gemma4": GEMMA_THOUGHT}
# One name of LMDeploy's or vLLM's may stand for two layouts, and then the template says which.
_OTHER_LAYOUTS = {"mistral": "mistral-list", "glm47": "glm45"}
TOOL_CALL_PARSERS = tuple(CALL_FORMATS)
REASONING_PARSERS = tuple(_THINKS_UNASKED)


def check_parser_names(tool_call_parser: str | None, reasoning_parser: str | None) -> None:
    optional(one_of(*TOOL_CALL_PARSERS)).check("--tool-call-parser", tool_call_parser)
    optional(one_of(*REASONING_PARSERS)).check("--reasoning-parser", reasoning_parser)


class ReplyPlan(NamedTuple):
    config: GenerationConfig  # It survives dataclasses.replace.
    new_parser: Callable[[], ReplyParser] | None  # One for each choice, if there is anything to parse.


class ChatPlan(NamedTuple):
    variables: dict[str, Any]  # For the template.
    after: Callable[[list[int]], ReplyPlan]  # Of the prompt that they made.


class _Choice(NamedTuple):
    functions: Functions  # Those that may be called.
    forced: bool
    several: bool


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
        self._traits = template._traits(has_tools=True)
        shown = self._traits.call_format
        self._controls = vocabulary.control_ids
        if CALL_FORMATS.get(tool_call_parser or "") is HARMONY or reasoning_parser in ("gpt-oss", "openai_gptoss"):
            if shown != "gpt-oss" and harmony.CHANNEL not in self._controls:
                raise InvalidArgumentError(
                    "this model has no tokens for the harmony format; leave out --tool-call-parser and "
                    "--reasoning-parser, and the chat template will choose them"
                )
            tool_call_parser = "gpt-oss"
        elif shown == "gpt-oss" and (tool_call_parser or reasoning_parser):
            notice("the chat template is in the harmony format, which has its own parser; the named one is not used")
            tool_call_parser = None
        is_other_layout = shown is not None and _OTHER_LAYOUTS.get(tool_call_parser or "") == shown
        self.tool_call_parser = shown if is_other_layout else tool_call_parser or shown
        self._format = CALL_FORMATS[self.tool_call_parser or "qwen"]
        self.is_always_read = self._format.is_always_read
        self._tells = self.tool_call_parser is None
        named = reasoning_parser and (_OWN_MARKERS.get(reasoning_parser) or self._traits.markers or THINK)
        self._reasons = bool(named or self._traits.markers)
        # A fine-tune may have tokens for reasoning of which its template knows nothing.
        special = next((markers for markers in ALL_MARKERS if markers.closer in self._controls), None)
        self._markers = named or self._traits.markers or special
        self._thinks_unasked = None if self._markers == GEMMA_THOUGHT else _THINKS_UNASKED.get(reasoning_parser or "")
        self._template = template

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
        shown, choice = _choose(functions_by_name(tools or []), tool_choice, parallel_tool_calls)
        variables = dict(variables)
        effort = variables.get("reasoning_effort")
        for thinks in (variables.get("thinking"), None if effort is None else effort != "none"):
            if isinstance(thinks, bool):
                variables.setdefault("enable_thinking", thinks)
        if shown:
            variables["tools"] = [{"type": "function", "function": function} for function in shown.values()]
            if self.tool_call_parser != self._traits.call_format:
                variables[CALL_FORMAT] = self._format
            if self._markers != self._traits.markers:
                variables[MARKERS] = self._markers
            if self._tells and self._traits.tools:
                self._tells = False
                notice(
                    "the chat template does not show a known format of tool calls, so they are read as JSON with a "
                    "name and arguments; --tool-call-parser chooses another format"
                )
        after = functools.partial(self._reply_plan, config, choice, variables.get("enable_thinking"))
        return ChatPlan(variables, after)

    def _reply_plan(self, config: GenerationConfig, choice: _Choice, thinks: Any, prompt: list[int]) -> ReplyPlan:
        ending = prompt.ending if isinstance(prompt, EncodedPrompt) else Ending()
        is_harmony = self._format is HARMONY
        marks = harmony.MARKS if is_harmony else (self._format.quote,) * bool(choice.functions)
        stand_ins = stand_ins_for([mark for mark in marks if mark in self._controls])
        reasoning: Reasoning | None = None
        if is_harmony:
            reasoning = harmony.Channels.after(ending.text, stand_ins)
        elif self._markers:
            reasoning = self._reasoning(self._markers, ending, thinks)
        if not reasoning and not choice.functions:
            return ReplyPlan(config, None)
        markers = [*(reasoning.markers if reasoning else ()), *(self._format.markers if choice.functions else ())]
        special = [] if is_harmony else [text for text in self._controls if any(text in each for each in markers)]
        parsed = ParsedGenerationConfig(
            **vars(config),
            kept_ids=frozenset(map(self._controls.__getitem__, special)),
            stand_ins={self._controls[mark]: character for mark, character in stand_ins.items()},
            reasoning=reasoning,
        )
        is_bound = choice.forced or constrains(config.response_format)
        guarded = {name: None for name, entry in choice.functions.items() if is_bound or entry.get("strict") is True}
        quote = stand_ins.get(self._format.quote, "")
        offer = Offer(self._format, choice.functions, guarded, is_bound, quote) if choice.functions else None
        if is_bound or guarded:
            expected = reasoning if self._reasons or is_harmony or not is_bound else None
            parsed.grammar = self._grammar(config, expected, offer, choice, is_bound)
        hidden = [*special, *stand_ins] if config.skip_special_tokens else []
        kind = harmony.HarmonyParser if is_harmony else ReplyParser
        return ReplyPlan(
            parsed,
            functools.partial(kind, reasoning, offer, several=choice.several, hidden=hidden, stand_ins=stand_ins),
        )

    def _reasoning(self, markers: Markers, ending: Ending, thinks: Any) -> Reasoning | None:
        """None where the prompt has left the model in its answer."""
        opener, closer = markers
        text, said = ending.text.rstrip(), ending.said.strip()
        if ending.continues and said:
            begun = said.startswith(opener) or text.removesuffix(said).rstrip().endswith(opener)
            is_open = begun and closer not in said and text.endswith(said)
            return Reasoning(markers, begun=True, has_text=said != opener) if is_open else None
        if text.endswith(closer):
            return None
        if text.endswith(opener):
            return Reasoning(markers, begun=True)
        # A template may also write the first words of the reasoning.
        start = text.rfind(opener)
        in_turn = start > text.rfind(closer) and text.find(said, max(start - len(said), 0)) < 0
        if in_turn and not any(control in text[start + len(opener) :] for control in self._controls):
            return Reasoning(markers, begun=True)
        unasked = self._thinks_unasked
        return Reasoning(markers, begun=unasked is not None and bool(unasked if thinks is None else thinks))

    def _grammar(
        self,
        config: GenerationConfig,
        reasoning: Reasoning | None,
        offer: Offer | None,
        choice: _Choice,
        is_bound: bool,
    ) -> Grammar:
        """Reasoning stays free. With a format and tools that are not forced, the reply is calls or the answer."""
        answer = config.response_format if constrains(config.response_format) and not choice.forced else None
        grammar = Grammar(" or ".join(["response_format"] * bool(answer) + ["tools"] * bool(offer)), self._controls)
        grammar.is_free = not is_bound
        if isinstance(reasoning, harmony.Channels):
            return grammar.finish(harmony.reply_rule(grammar, reasoning, offer, answer, is_bound))
        replies = []
        if offer and is_bound:
            replies.append(offer.format.calls_grammar(grammar, offer.functions, choice.several))
        elif offer:
            replies.append(offer.format.text_grammar(grammar, offer.functions, offer.guarded, choice.several))
        if answer:
            opening = "" if reasoning else self._template._reply_opening
            replies.append(f"{grammar.plain(opening)} {grammar.answer(answer)}")
        reply = grammar.any_of(replies)
        if not reasoning:
            return grammar.finish(reply)
        opener, closer = reasoning.markers
        thought = grammar.until(closer) + r" /\n{1,2}/?" * is_bound
        if not reasoning.begun:
            think = grammar.ended(r"/\n?/" if is_bound else r"/\s*/", opener)
            return grammar.finish(f"({think} {thought})? {reply}")
        again = f"{grammar.marker(opener)}?" if opener in self._controls else ""
        return grammar.finish(f"{again} {thought} {reply}")


def _choose(functions: Functions, tool_choice: Any, several: bool) -> tuple[Functions, _Choice]:
    """The functions that the model is shown, and what it may do with them."""

    def named(entry: Any) -> str:
        name: str = function_of("tool_choice", entry)["name"]
        if name not in functions:
            raise InvalidArgumentError(f"tool_choice names {name!r}, which is not among the tools")
        return name

    mode, allowed = tool_choice, functions
    if isinstance(tool_choice, dict) and tool_choice.get("type") == "allowed_tools":
        fields = tool_choice.get("allowed_tools", tool_choice)
        if not isinstance(fields, dict) or not isinstance(fields.get("tools"), list):
            raise InvalidArgumentError("tool_choice has the type allowed_tools; give it a mode and a list of tools")
        mode, allowed = fields.get("mode"), {name: functions[name] for name in map(named, fields["tools"])}
    elif isinstance(tool_choice, dict):
        allowed = {(name := named(tool_choice)): functions[name]}
        return allowed, _Choice(allowed, forced=True, several=False)
    if mode == "none":
        return {}, _Choice({}, forced=False, several=several)
    if mode not in (None, "auto", "required"):
        raise InvalidArgumentError(
            f"tool_choice is {reprlib.repr(mode)}; set it to 'auto', 'none', 'required' or a function"
        )
    if mode == "required" and not allowed:
        raise InvalidArgumentError("tool_choice is 'required', but there are no tools; give some")
    return functions, _Choice(allowed, mode == "required", several)
