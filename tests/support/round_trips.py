"""Each asks through an official client, and sends the reply back with the results of its calls."""

import re

from support.servers import MODEL, said

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}, "lines": {"type": "array"}}}
NAMES = ("read", "write")


def through_chat(server, stream):
    completions = server.clients[0].chat.completions
    tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in NAMES]
    fields = {"model": MODEL, "messages": said(), "tools": tools, "n": 2}
    if stream:
        with completions.stream(**fields) as events:
            choices = events.get_final_completion().choices
    else:
        choices = completions.create(**fields).choices
    assert [(choice.index, choice.message.role) for choice in choices] == [(0, "assistant"), (1, "assistant")]
    message = choices[1].message
    results = [{"role": "tool", "tool_call_id": each.id, "content": "ok"} for each in message.tool_calls or ()]
    completions.create(**fields | {"messages": [*said(), message, *(results or said())], "max_tokens": 1})


def through_anthropic(server, stream, **more):
    messages = server.clients[1].messages
    tools = [{"name": name, "input_schema": SCHEMA} for name in NAMES]
    fields = {"model": MODEL, "messages": said(), "tools": tools, "max_tokens": 900, **more}
    if stream:
        with messages.stream(**fields) as events:
            message = events.get_final_message()
    else:
        message = messages.create(**fields)
    calls = [block for block in message.content if block.type == "tool_use"]
    assert message.stop_reason == ("tool_use" if calls else "end_turn")
    results = [{"type": "tool_result", "tool_use_id": each.id, "content": "ok"} for each in calls]
    turns = [*said(), {"role": "assistant", "content": message.content}, *said(results or "Hello")]
    messages.create(**fields | {"messages": turns, "max_tokens": 1})
    return message


def through_anthropic_unseen(server, stream):
    message = through_anthropic(server, stream, thinking={"type": "adaptive", "display": "omitted"})
    assert not any(block.thinking for block in message.content if block.type == "thinking")


def through_responses(server, stream, send_back=lambda response: {"input": [*said(), *response.output]}, **more):
    responses = server.clients[0].responses
    tools = [{"type": "function", "name": name, "parameters": SCHEMA, "strict": False} for name in NAMES]
    fields = {"model": MODEL, "input": said(), "tools": tools, **more}
    if stream:
        with responses.stream(**fields) as events:
            told = list(events)
            response = events.get_final_response()
        assert [event.sequence_number for event in told] == list(range(len(told)))
        for item in response.output:
            deltas = [
                e.delta for e in told if re.search(r"(g_text|t_text|ments).delta", e.type) and e.item_id == item.id
            ]
            assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
    else:
        response = responses.create(**fields)
    calls = [item for item in response.output if item.type == "function_call"]
    results = [{"type": "function_call_output", "call_id": each.call_id, "output": "ok"} for each in calls]
    returned = send_back(response)
    returned["input"] += results or said()
    responses.create(**fields | returned, max_output_tokens=1)


def through_the_store(server, stream):
    through_responses(server, stream, lambda response: {"input": [], "previous_response_id": response.id})


def through_references(server, stream):
    def references(response):
        return {"input": [*said(), *({"type": "item_reference", "id": item.id} for item in response.output)]}

    through_responses(server, stream, references)


def through_responses_without(dropped, **asked):
    def lacking(response):
        items = [item.to_dict() for item in response.output]
        return {"input": [*said(), *(item | dropped if item["type"] == "reasoning" else item for item in items)]}

    return lambda server, stream: through_responses(server, stream, lacking, store=False, **asked)


ROUTES = {
    "chat": through_chat,
    "anthropic": through_anthropic,
    "anthropic's signature": through_anthropic_unseen,
    "responses": through_responses,
    "previous_response_id": through_the_store,
    "item_reference": through_references,
    "encrypted_content": through_responses_without({"content": None}, include=["reasoning.encrypted_content"]),
    "summary": through_responses_without({"content": None}, reasoning={"summary": "auto"}),
}
