"""Tools, earlier calls and their results, for a template that takes them in another shape or not at all."""

import hashlib
import itertools
import re
from typing import Any

from tailrace.text.call_formats import CallFormat
from tailrace.text.conversation import Message
from tailrace.text.schemas import Schema, field
from tailrace.text.template_traits import Traits, named_id
from tailrace.text.tools import INVALID_JSON, Function, as_json_text, function_of, functions_by_name

_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")
_TOOL_PROMPT = """# Tools

You can call these functions. Each line describes one, with a JSON Schema of its arguments.

{functions}

To call a function, write its name and its arguments like this:

{example}

You may make several calls. Then end your turn: each result comes back{where}. If no function is needed, just answer."""
_RESULTS_IN_TEXT = " between <tool_response> and </tool_response>"


def tool_prompt(tools: Any, call_format: CallFormat, results_in_text: bool) -> str:
    return _TOOL_PROMPT.format(
        functions="\n".join(map(as_json_text, functions_by_name(tools).values())),
        example=call_format.write([("function_name", {"key": "value"})]),
        where=_RESULTS_IN_TEXT * results_in_text,
    )


def _function(call: Any) -> Function:
    function = function_of("a tool call", call)
    return function | {"arguments": function.get("arguments", {})}


def with_calls_in_text(message: Message, call_format: CallFormat) -> Message:
    """As the model wrote them."""
    if not message.get("tool_calls"):
        return message
    functions = map(_function, message["tool_calls"])
    calls = [(each["name"], each["arguments"]) for each in functions]
    written = call_format.write(
        [(name, given if isinstance(given, dict) else {INVALID_JSON: given}) for name, given in calls]
    )
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message.get("content"), written]))}


def with_results_in_text(messages: list[Message], only_lone: bool = False) -> list[Message]:
    """Results that follow one another become one turn of the user's."""
    turns: list[Message] = []
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if are_results and not (only_lone and turns and turns[-1].get("tool_calls")):
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            turns.append({"role": "user", "content": "\n".join(results)})
        else:
            turns += group
    return turns


def has_lone_results(messages: list[Message]) -> bool:
    return any(
        message["role"] == "tool" and before.get("role") != "tool" and not before.get("tool_calls")
        for before, message in itertools.pairwise([{}, *messages])
    )


def with_results_in_order(messages: list[Message]) -> list[Message]:
    """Clients pair results with calls by their ids, in any order, and a model that is shown no ids by their places."""
    turns: list[Message] = []
    calling: list[Message] = []  # The turns of calls just before.
    for are_results, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if not are_results:
            calling = [*itertools.takewhile(lambda message: message.get("tool_calls"), reversed(run))][::-1]
            turns += run
            continue
        ids = [(str(call.get("id")), at) for at, turn in enumerate(calling) for call in turn["tool_calls"]]
        places = {call_id: (at, place) for place, (call_id, at) in enumerate(ids)}
        if len(places) == len(ids) and all(str(result.get("tool_call_id")) in places for result in run):
            del turns[-len(calling) :]
            placed = [((at, -1), turn) for at, turn in enumerate(calling)]
            placed += [(places[str(result.get("tool_call_id"))], result) for result in run]
            run = [message for _, message in sorted(placed, key=lambda pair: pair[0])]
        turns += run
    return turns


def with_arguments_for(traits: Traits, message: Message) -> Message:
    if not (message.get("tool_calls") and traits.calls):
        return message
    calls = []
    for call in message["tool_calls"]:
        function = _function(call)
        arguments = function["arguments"]
        if isinstance(arguments, dict) and [*arguments] == [INVALID_JSON] and traits.arguments_as_text:
            arguments = arguments[INVALID_JSON]
        if traits.calls.arguments_as_text:
            arguments = as_json_text(arguments)
        calls.append(call | {"function": function | {"arguments": arguments}})
    return message | {"tool_calls": calls, "content": message.get("content") or traits.calls.no_content}


def paired(messages: list[Message], kind: str = "") -> list[Message]:
    """Each call has an id, and each result its call's id and name. A result without an id answers the next call.

    `kind` is a CallShape's kind of ids.
    """
    numbers = itertools.count()

    def fit(call_id: str, name: str = "") -> str:
        if kind == "named" and name:
            return named_id(name, next(numbers))
        is_fit = kind != "short" or _SHORT_ID.fullmatch(call_id)
        return call_id if is_fit else hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    turns: list[Message] = []
    known: dict[str, tuple[str, str]] = {}  # By the id that a call came with, its new one and its name.
    order = iter(known)
    for place, message in enumerate(messages):
        fields: Message = {}
        if given := message.get("tool_calls"):
            calls, known = [], {}
            for at, call in enumerate(given):
                call_id, name = str(call.get("id") or f"{place}.{at}"), _function(call)["name"]
                known[call_id] = fit(call_id, name), name
                calls.append(call | {"id": known[call_id][0]})
            fields, order = {"tool_calls": calls}, iter(known)
        elif message["role"] == "tool":
            next_id = next(order, str(place))
            call_id = str(message.get("tool_call_id") or next_id)
            call_id, name = known.get(call_id) or (fit(call_id), "tool")
            fields = {"tool_call_id": call_id, "name": message.get("name") or name}
        turns.append(message | fields)
    return turns


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each is followed by its result. The messages are `paired`."""
    turns: list[Message] = []
    waiting: dict[str, list[Message]] = {}  # By a call's id, its turn and its results.
    for message in [*messages, {}]:
        if message.get("role") == "tool" and waiting:
            waiting.get(message["tool_call_id"], next(reversed(waiting.values()))).append(message)
            continue
        turns += itertools.chain.from_iterable(waiting.values())
        waiting = {}
        for call in message.get("tool_calls") or ():
            said = {"role": "assistant", "content": ""} if waiting else message
            waiting.setdefault(call["id"], []).append(said | {"tool_calls": [call]})
        if message and not waiting:
            turns.append(message)
    return turns


def _with_defaults_as_text(parameters: Schema) -> Schema:
    """gpt-oss's template joins the default of a choice to its own text."""
    changed = {
        key: schema | {"default": as_json_text(schema["default"])}
        for key, schema in field(parameters, "properties", dict).items()
        if isinstance(schema, dict) and "default" in schema and ("enum" in schema or "oneOf" in schema)
    }
    return parameters | {"properties": parameters["properties"] | changed} if changed else parameters


def completed(tools: Any) -> list[Any]:
    """With the fields that the protocols let a client leave out."""
    defaults: Function = {"description": "", "parameters": {"type": "object", "properties": {}}}
    functions = [
        function | {key: defaults[key] for key in defaults if key not in function}
        for function in functions_by_name(tools).values()
    ]
    return [
        {"type": "function", "function": each | {"parameters": _with_defaults_as_text(each["parameters"])}}
        for each in functions
    ]
