"""Whatever the server replies can be sent back, and the next prompt then holds all of it.

The official clients gather each stream, and check every reply and event against their types.
"""

import json
import re

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support import tool_calls
from support.round_trips import NAMES, ROUTES, SCHEMA, through_anthropic
from support.scripted import call, scripted, strict, write_model
from support.servers import MODEL, said
from support.text_folders import edit_json
from tailrace.server.routes.anthropic.tool_input import ToolInput
from tailrace.server.routes.custom_tools import CustomInput
from tailrace.text.tools import arguments_object

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
WORDS = st.text(st.sampled_from('ab"\\/{}é北😀 \n\u2028'), min_size=1, max_size=6).map(lambda text: f"x{text}y")
CALLS = st.lists(
    st.tuples(st.sampled_from(NAMES), st.fixed_dictionaries({}, optional={"path": WORDS, "lines": st.just([1, None])})),
    max_size=3,
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scripted(write_model(tmp_path_factory.mktemp("model"))) as served:
        served.script.reads = False
        served.clients = strict(served.openai()), strict(served.anthropic())
        yield served


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ROUTES)
@settings(max_examples=4)
@example(reasoning="Two.", text="Let me look.", calls=[("read", {"path": "北"}), ("write", {})], after="Wait.")
@given(reasoning=st.just("") | WORDS, text=st.just("") | WORDS, calls=CALLS, after=st.just("") | WORDS)
def test_a_reply_sent_back_is_in_the_next_prompt(server, route, stream, reasoning, text, calls, after):
    thought, after = f"<think>{reasoning}</think>" * bool(reasoning), after * bool(calls)
    server.script.text = thought + text + "\n".join(call(name, **arguments) for name, arguments in calls) + after
    ROUTES[route](server, stream)
    turn, *rest = server.script.prompt.split("<|im_start|>assistant\n")[1].split("<|im_end|>")
    said_again, *written = turn.replace("</tool_call>", "").split("<tool_call>")
    assert re.fullmatch(rf"{re.escape(thought + text)}\s*{re.escape(after)}", said_again)
    assert [tuple(json.loads(each).values()) for each in written] == calls
    assert "".join(rest).count("tool\nok") == len(calls)


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_was_cut_short_can_be_sent_back(server, stream):
    server.script.text = call("read", path="x" * 200)
    openai, anthropic = server.clients
    fields = {"model": MODEL, "input": said(), "tools": [{"type": "function", "name": "read"}], "max_output_tokens": 90}
    response = openai.responses.create(**fields, stream=stream)
    response = list(response)[-1].response if stream else response
    [item] = response.output
    assert (response.status, item.status, item.arguments[:12]) == ("incomplete", "incomplete", '{"path": "xx')
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "Bad JSON"}
    openai.responses.create(**fields | {"input": [*said(), item, result]})
    assert "xxxx" in server.script.prompt
    fields = {"model": MODEL, "messages": said(), "tools": [{"name": "read", "input_schema": SCHEMA}], "max_tokens": 90}
    if stream:
        with anthropic.messages.stream(**fields) as events:
            message = events.get_final_message()
    else:
        message = anthropic.messages.create(**fields)
    assert message.stop_reason == "max_tokens"
    anthropic.messages.create(
        **fields | {"messages": [*said(), {"role": "assistant", "content": message.content}, *said()]}
    )


@pytest.mark.parametrize(
    "arguments",
    [
        '{"path": oops}',
        '{"path": "a" "b"}',
        '{"path": "a", "lines": [1,, 2]}',
        '{"path": "a\\q"}',
        '"a"',
        '{"path": "\\ud800"}',
    ],
)
@pytest.mark.parametrize("route", ["chat", "anthropic", "responses", "previous_response_id"])
def test_a_malformed_call_can_be_sent_back(server, route, arguments):
    server.script.text = f'<tool_call>\n{{"name": "read", "arguments": {arguments}}}\n</tool_call>'
    for stream in (False, True):
        ROUTES[route](server, stream)
        assert "read" in server.script.prompt.split("<|im_start|>assistant\n")[1]


@pytest.mark.parametrize("arguments", ['{"path": "say "hi""}', '{"lines": [1, {"a": oops}], "path": "a"}', "{,}"])
def test_anthropic_s_stream_gives_no_part_of_a_malformed_call_for_its_arguments(server, arguments):
    server.script.text = f'<tool_call>\n{{"name": "read", "arguments": {arguments}}}\n</tool_call>'
    whole, streamed = (through_anthropic(server, stream).content[0].input for stream in (False, True))
    assert list(whole) == ["INVALID_JSON"]
    assert {key: value for key, value in streamed.items() if value is not None} == whole


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.text(max_size=2), VALUES, max_size=3), st.text('{}[]",:\\ 1a', max_size=3), st.data())
def test_anthropic_s_streamed_input_is_json_whatever_the_model_slips_in(value, slip, data):
    text = json.dumps(value)
    at, size = data.draw(st.integers(0, len(text))), data.draw(st.integers(1, 9))
    text, streamed = text[:at] + slip + text[at:], ToolInput()
    sent = "".join(streamed.add(text[start : start + size]) for start in range(0, len(text), size))
    found, expected = json.loads(sent + streamed.end(text)), arguments_object(text)
    assert found == (dict.fromkeys(found) | expected if "INVALID_JSON" in expected else expected)
    assert slip or sent == text[:-1]


# Each with the format that its model writes.
PUBLISHED = {
    "Qwen3-VL-4B-Instruct": "qwen",
    "Qwen3.6-35B-A3B": "qwen3coder",
    "Qwen3.8-27B": "qwen3coder",
    "Nemotron-3-Nano-30B-A3B": "qwen3coder",
    "GLM-4.5": "glm47",
    "SmolLM3-3B": "qwen",
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_round_trip_through_published_templates(shared_checkpoints, tmp_path, name):
    template = (shared_checkpoints / name / "chat_template.jinja").read_text()
    edit_json(write_model(tmp_path) / "tokenizer_config.json", chat_template=template)
    calls = tool_calls.CALLS[PUBLISHED[name]].replace("get_weather", "read").replace("city", "path")
    reasons = "<think>" in template
    with scripted(tmp_path) as server:
        server.clients, server.script.reads = (strict(server.openai()), strict(server.anthropic())), False
        thought = "Two steps.\n</think>\n\n" * reasons
        server.script.text = lambda prompt: (
            "<think>\n" * (reasons and not prompt.rstrip().endswith("<think>"))
            + f"{thought}Let me look.\n{calls}\n{calls}"
        )
        for route in ("chat", "anthropic's signature", "responses"):
            ROUTES[route](server, route == "chat")
            prompt = server.script.prompt
            assert ("Two steps." in prompt, "Let me look." in prompt, prompt.count("上海 42")) == (reasons, True, 2), (
                route
            )


@pytest.mark.parametrize("stream", [False, True])
def test_the_older_functions(server, stream):
    server.script.text = call("read", path="a") + call("read", path="b")
    completions = server.clients[0].chat.completions
    fields = {"model": MODEL, "messages": said(), "functions": [{"name": "read", "parameters": SCHEMA}]}
    if stream:
        with completions.stream(**fields) as events:
            [choice] = events.get_final_completion().choices
    else:
        [choice] = completions.create(**fields).choices
    function = choice.message.function_call
    assert (choice.finish_reason, function.name, json.loads(function.arguments)) == (
        "function_call",
        "read",
        {"path": "a"},
    )
    assert not choice.message.tool_calls
    completions.create(
        **fields | {"messages": [*said(), choice.message, {"role": "function", "name": "read", "content": "ok"}]}
    )
    assert '{"path": "a"}}</tool_call><|im_end|>\n<|im_start|>tool\nok' in server.script.prompt
    completions.create(**fields, function_call="none")
    assert "read" not in server.script.prompt


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Hmm."},
        {"reasoning": "Hmm."},
        {"reasoning_text": "Hmm."},
        {"thinking": "Hmm."},
        {"reasoning": "Hmm.", "reasoning_content": "Hmm."},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hmm."}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hmm.", "signature": "s"}]},
        {"content": [{"type": "thinking", "thinking": "Hmm."}, {"type": "text", "text": "Yes."}]},
    ],
)
def test_each_spelling_of_returned_reasoning(server, fields):
    server.answer(CHAT, messages=[*said(), {"role": "assistant", "content": "Yes."} | fields, *said()], max_tokens=1)
    assert "assistant\n<think>Hmm.</think>Yes.<|im_end|>" in server.script.prompt


OFF = "<think></think>"


@pytest.mark.parametrize(
    ("fields", "sign"),
    [
        ({}, None),
        ({"enable_thinking": False}, OFF),
        ({"chat_template_kwargs": {"enable_thinking": False}, "enable_thinking": True}, OFF),
        ({"reasoning_effort": "none"}, OFF),
        ({"reasoning": {"effort": "none"}}, OFF),
        ({"reasoning": {"enabled": False}}, OFF),
        ({"thinking": {"type": "disabled"}}, OFF),
        ({"thinking": {"type": "between_tools"}}, OFF),
        ({"thinking": False}, OFF),
        ({"think": False}, OFF),
        ({"thinking_budget": 0}, OFF),
        ({"thinking": {"type": "adaptive"}}, None),
        ({"reasoning_effort": "low"}, "[effort low]"),
        ({"reasoning": {"effort": "high"}}, "[effort high]"),
        ({"think": "medium"}, "[effort medium]"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "[effort low]"),
        ({"reasoning": {"max_tokens": 30000}}, "[effort high]"),
    ],
)
def test_each_way_to_switch_reasoning_or_set_its_effort(server, fields, sign):
    for path in (CHAT, MESSAGES):
        server.answer(path, messages=said(), max_tokens=1, **fields)
    server.answer(RESPONSES, input="Hello", max_output_tokens=1, **fields)
    for prompt in server.script.prompts[-3:]:
        assert (OFF in prompt) == (sign == OFF) and (sign in prompt if sign else "effort" not in prompt)


def test_anthropic_s_effort(server):
    fields = {"messages": said(), "max_tokens": 1, "output_config": {"effort": "low"}}
    server.answer(MESSAGES, **fields)
    assert "[effort low]" in server.script.prompt
    server.answer(MESSAGES, **fields | {"messages": [*said(), {"role": "system", "output_config": {"effort": "high"}}]})
    assert "[effort high]" in server.script.prompt
    server.answer(MESSAGES, **fields, thinking={"type": "disabled"})
    assert server.script.prompt.endswith(OFF)


def test_reasoning_can_be_kept_from_the_client(server):
    server.script.text = "<think>Hmm.</think>Yes."
    for fields in ({"include_reasoning": False}, {"reasoning": {"exclude": True}}):
        for stream in (False, True):
            reply = server.post(CHAT, messages=said(), stream=stream, **fields).text
            assert '"H' not in reply and '"Y' in reply


def test_earlier_reasoning_is_cleared_on_request(server):
    def turn(text):
        return [*said(), {"role": "assistant", "content": [{"type": "thinking", "thinking": text}]}]

    edit = {"type": "clear_thinking_20251015", "keep": {"type": "thinking_turns", "value": 1}}
    server.answer(
        MESSAGES, messages=[*turn("One"), *turn("Two"), *said()], max_tokens=1, context_management={"edits": [edit]}
    )
    assert "One" not in server.script.prompt and "Two" in server.script.prompt
    thought = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "One"}]}
    server.answer(RESPONSES, input=[*said(), thought, *said()], reasoning={"context": "current_turn"})
    assert "One" not in server.script.prompt


@settings(max_examples=50)
@given(st.text(), st.booleans(), st.data())
def test_a_custom_tool_s_text_is_the_same_however_it_is_cut(text, escaped, data):
    arguments = json.dumps({"input": text}, ensure_ascii=escaped)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(arguments)))))
    reader = CustomInput()
    taken = [reader.add(arguments[start:end], False) for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert ("".join(taken), reader.add("", True), reader.is_whole) == (text, "", True)
