"""Fits a conversation to a template.

A template gets what transformers would give it wherever it can hold that. Where it would refuse a part, drop it or
move it to the front, that part takes another shape, in its own place, so that earlier turns stay in the prefix cache.
"""

import itertools
import re
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace._log import notice
from tailrace._options import BOOLEAN, optional
from tailrace.text import tool_history
from tailrace.text.call_formats import CallFormat
from tailrace.text.codec import shared_length
from tailrace.text.conversation import Message, Texts
from tailrace.text.reasoning import THINK, Markers
from tailrace.text.shield import mark
from tailrace.text.template_traits import EFFORTS, Traits
from tailrace.text.tools import as_json_text, functions_by_name

# Variables for a format of calls and for markers of reasoning that the template does not show. None can name them.
CALL_FORMAT, MARKERS = "tailrace call format", "tailrace markers"

_CONTINUE_HERE = mark("continue")
_TEXT_HERE = re.compile(mark(r"text(\d+)"))
_FILLER = " "  # Some templates refuse an empty turn.
_WITH_TOOLS = "You are a helpful assistant with some tools."


def is_continued(messages: list[Message], variables: dict[str, Any]) -> bool:
    """Unless the variables say, the last message is if it is the assistant's."""
    for name in ("continue_final_message", "add_generation_prompt"):
        optional(BOOLEAN).check(name, variables.get(name))
    asked, last = variables.get("continue_final_message"), messages[-1] if messages else {}
    if asked and variables.get("add_generation_prompt"):
        raise InvalidArgumentError("continue_final_message and add_generation_prompt are both true; choose one")
    if asked and (not last or last.get("tool_calls")):
        raise InvalidArgumentError("continue_final_message is true, but the last message has no text to continue")
    if asked is None and variables.get("add_generation_prompt") is None:
        return last.get("role") == "assistant" and not last.get("tool_calls")
    return bool(asked)


def fitted_prompt(traits: Traits, messages: list[Message], variables: dict[str, Any]) -> str:
    continues = is_continued(messages, variables)
    variables = _variables(traits, variables, continues)
    chosen = variables.pop(CALL_FORMAT, None)
    call_format = chosen if isinstance(chosen, CallFormat) else traits.format
    messages = [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]
    if continues:
        messages[-1] = _appended(messages[-1], f"{_CONTINUE_HERE} ")
    markers = variables.pop(MARKERS, None)
    messages = _with_reasoning(traits, messages, markers if isinstance(markers, Markers) else traits.markers)
    messages = _with_systems(traits, _with_tools(traits, messages, variables, call_format))
    try:
        text = _filled(traits, messages, variables)
    except InvalidArgumentError as refusal:
        try:
            text = _filled_strictly(traits, messages, variables)
        except InvalidArgumentError:
            raise refusal from None
    if not continues:
        is_off = variables["add_generation_prompt"] and variables.get("enable_thinking") is False
        return text + traits.format.no_reasoning * is_off
    opened, found, rest = text.rpartition(_CONTINUE_HERE)
    if not found:
        raise InvalidArgumentError("the model's chat template drops the last message; end on the user's turn")
    # The space after the mark is gone if the template trims content.
    return opened if rest.startswith(" ") else opened.rstrip()


def _filled_strictly(traits: Traits, messages: list[Message], variables: dict[str, Any]) -> str:
    """For a template that has refused the conversation as it stood."""
    if variables.get("tools"):
        variables = variables | {"tools": tool_history.completed(variables["tools"])}
    turns = _alternating(tool_history.paired(messages))
    try:
        return _filled(traits, turns, variables)
    except InvalidArgumentError:  # Qwen3.5's wants a turn of the user's that is more than a tool's result.
        count = _leading_systems(turns)
        return _filled(traits, [*turns[:count], {"role": "user", "content": _FILLER}, *turns[count:]], variables)


def _variables(traits: Traits, given: dict[str, Any], continues: bool) -> dict[str, Any]:
    variables = {name: value for name, value in given.items() if name != "continue_final_message"}
    variables["add_generation_prompt"] = not continues and given.get("add_generation_prompt") is not False
    if (effort := variables.get("reasoning_effort")) in EFFORTS:
        variables["reasoning_effort"] = traits.nearest_effort(str(effort))
        if effort == "none":
            variables.setdefault("enable_thinking", False)
    if isinstance(thinks := variables.get("enable_thinking"), bool):
        return traits.switch.get(thinks, {}) | variables
    return variables


def _appended(message: Message, text: str) -> Message:
    content = message.get("content") or ""
    if isinstance(content, Texts):
        return message | {"content": Texts.of(content + text, [*content.parts[:-1], content.parts[-1] + text])}
    return message | {"content": f"{content}{text}"}


def _joined(messages: list[Message], like: Message) -> Message:
    if len(messages) == 1:
        return like | {"content": messages[0]["content"]}
    return like | {"content": "\n\n".join(str(message["content"]) for message in messages if message["content"])}


def _with_reasoning(traits: Traits, messages: list[Message], markers: Markers | None) -> list[Message]:
    """A template with no place for it gets that of the turns since the user's last, as the model wrote it."""
    users = [place for place, message in enumerate(messages) if message["role"] == "user"]
    turns = list(messages)
    for place, message in enumerate(messages):
        if not (reasoning := message.get("reasoning_content")):
            continue
        content = message.get("content") or ""
        if traits.reasoning_field:
            if content and message.get("tool_calls") and not traits.reasoning_and_text_with_calls:
                reasoning, content = f"{reasoning}\n\n{content}", ""
            fields = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), reasoning)
            turns[place] = message | fields | {"content": content}
        elif not traits.reasoning_part and place > (users[-1] if users else -1) and (markers or not traits.tools):
            opener, closer = markers or THINK
            turns[place] = message | {"content": f"{opener}\n{reasoning}\n{closer}\n\n{content}"}
    return turns


def _with_tools(
    traits: Traits, messages: list[Message], variables: dict[str, Any], call_format: CallFormat
) -> list[Message]:
    """Takes the tools out of the variables if the template has no place for them."""
    has_calls = any(message.get("tool_calls") for message in messages)
    if has_calls and not (traits.calls and traits.calls.ids):
        messages = tool_history.with_results_in_order(messages)
    if (has_calls or variables.get("tools")) and not traits.tools:
        is_own = call_format is traits.format and (traits.calls is not None or traits.tools_in_system)
        if tools := variables.pop("tools", None):
            messages = _with_tools_in_system(traits, messages, tools, call_format, is_own)
        if not is_own:
            messages = [tool_history.with_calls_in_text(message, call_format) for message in messages]
            return tool_history.with_results_in_text(messages)
    if has_calls and traits.calls is None:
        messages = [tool_history.with_calls_in_text(message, call_format) for message in messages]
    elif has_calls and traits.calls:
        splits = any(len(message.get("tool_calls") or ()) > 1 for message in messages) and not traits.several_calls
        if splits or traits.calls.ids:
            messages = tool_history.paired(messages, traits.calls.ids)
        messages = tool_history.one_call_a_turn(messages) if splits else messages
    if tool_history.has_lone_results(messages):
        if not traits.lone_results:
            return tool_history.with_results_in_text(messages, only_lone=True)
        if traits.calls and traits.calls.ids:
            return tool_history.paired(messages, traits.calls.ids)
    return messages


def _with_tools_in_system(
    traits: Traits, messages: list[Message], tools: Any, call_format: CallFormat, is_own: bool
) -> list[Message]:
    """`is_own` is whether the template writes results itself."""
    count = _leading_systems(messages)
    systems, rest = messages[:count], messages[count:]
    if is_own and traits.tools_in_system:
        listed = as_json_text(list(functions_by_name(tools).values()))
        systems = systems or [{"role": "system", "content": _WITH_TOOLS}]
        return [_joined(systems, {"role": "system", "tools": listed}), *rest]
    if not traits.has_told:
        traits.has_told = True
        notice("the chat template has no place for tools, so Tailrace describes them in the system message")
    prompt = {"role": "system", "content": tool_history.tool_prompt(tools, call_format, results_in_text=not is_own)}
    return [_joined([*systems, prompt], prompt), *rest]


def _leading_systems(messages: list[Message]) -> int:
    return next((place for place, message in enumerate(messages) if message["role"] != "system"), len(messages))


def _with_systems(traits: Traits, messages: list[Message]) -> list[Message]:
    count = _leading_systems(messages)
    systems, rest = messages[:count], messages[count:]
    if any(message["role"] == "system" for message in rest) and not traits.late_system:
        rest = _without_systems(rest)
    if not systems:
        return rest
    users = [place for place, message in enumerate(rest) if message["role"] == "user"]
    if not (traits.system and (users or traits.system_alone)):
        return _without_systems(systems + rest)
    if users and users[-1] < len(rest) - 1 and not traits.system_before_others:
        user = rest[users[-1]]
        return [*rest[: users[-1]], _joined([*systems, user], user), *rest[users[-1] + 1 :]]
    return systems + rest if count == 1 or traits.several_systems else [_joined(systems, systems[0]), *rest]


def _without_systems(messages: list[Message]) -> list[Message]:
    """Each joins the user's turn or the result before it, or else the user's turn after it."""
    groups: list[tuple[Message | None, list[Message]]] = []  # A message, and all that it is to hold.
    for message in messages:
        host, held = groups[-1] if groups else ({"role": ""}, [])
        if message["role"] == "system" and (host is None or host["role"] in ("user", "tool")):
            held.append(message)
        elif message["role"] == "user" and host is None:
            groups[-1] = message, [*held, message]
        else:
            groups.append((None if message["role"] == "system" else message, [message]))
    return [_joined(held, host or {"role": "user"}) for host, held in groups]


def _alternating(messages: list[Message]) -> list[Message]:
    """For a template that wants the user and the assistant in turn, with calls and results only in between."""
    count = _leading_systems(messages)
    turns, asked = messages[:count], False
    for role, group in itertools.groupby(messages[count:], lambda message: message["role"]):
        run = list(group)
        if role in ("user", "assistant"):
            if asked == (role == "user"):
                turns.append({"role": "assistant" if asked else "user", "content": _FILLER})
            calls = [call for message in run for call in message.get("tool_calls") or ()]
            merged = _joined(run, run[-1] | ({"tool_calls": calls} if calls else {}))
            run, asked = (
                [merged | {"content": merged["content"] or _FILLER * (not calls)}],
                role == "user" or bool(calls),
            )
        turns += run
    return turns if count < len(messages) else [*turns, {"role": "user", "content": _FILLER}]


def _filled(traits: Traits, messages: list[Message], variables: dict[str, Any]) -> str:
    """Text that a template would drop from a turn of calls is put back in front of them."""
    turns, dropped = [], {}
    for place, given in enumerate(messages):
        message = given
        if message.get("tool_calls") and message.get("content") and not traits.text_with_calls:
            first, *others = message["tool_calls"]
            function = first.get("function", first)
            first = first | {"function": function | {"name": mark(f"text{place}") + function["name"]}}
            dropped[str(place)], message = message["content"], message | {"content": "", "tool_calls": [first, *others]}
        turns.append(_with_parts(traits, tool_history.with_arguments_for(traits, message)))
    text = traits.fill(turns, variables)
    if not dropped:
        return text
    pieces = _TEXT_HERE.split(text)
    for at in range(1, len(pieces), 2):
        before, lead = pieces[at - 1], traits.before_call_name
        start = len(before) - shared_length(reversed(lead), reversed(before))
        said = dropped.pop(pieces[at], "")
        gap = "\n" if said and before.startswith("{", start) else ""
        pieces[at - 1 : at + 1] = before[:start], f"{said}{gap}{before[start:]}"
    return "".join(pieces)


def _with_parts(traits: Traits, message: Message) -> Message:
    content, reasoning = message.get("content"), message.get("reasoning_content")
    thinks = bool(reasoning) and not traits.reasoning_field and traits.reasoning_part
    is_listed = isinstance(content, Texts) and traits.reads_parts(message["role"])
    if not (thinks or is_listed) or (message.get("tool_calls") and not traits.parts_with_calls):
        return message
    texts = content.parts if isinstance(content, Texts) else [content] * bool(content)
    parts = [{"type": "thinking", "thinking": reasoning}] * thinks + [{"type": "text", "text": text} for text in texts]
    return message | {"content": parts}
