"""What models write and agents send, through a server, under templates with the published ones' quirks."""

import json

import pytest

from support.chat_templates import TEMPLATES
from support.checkpoints import write_checkpoint
from support.scripted import TINY, scripted
from support.servers import said
from support.text_folders import edit_json
from support.tool_calls import with_schema

OPTIONAL_TEXT = {"anyOf": [{"type": "string"}, {"type": "null"}]}
LS = {"name": "ls", "parameters": {"type": "object", "properties": dict.fromkeys(("path", "a", "b"), OPTIONAL_TEXT)}}
TOOLS = [{"type": "function", "function": LS}]


@pytest.fixture(scope="module")
def server(request, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), TINY)
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATES[request.param])
    with scripted(folder) as server:
        server.script.reads = False
        yield server


def under(*templates):
    return pytest.mark.parametrize("server", templates, indirect=True)


def chat(server, text, messages=None, **fields):
    """The reasoning, the content, the calls and the reason, which a stream must give too."""
    server.script.text = text
    fields["messages"] = messages or said()
    [choice] = server.answer("/v1/chat/completions", **fields)["choices"]
    message = choice["message"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or ()]
    whole = message.get("reasoning_content") or "", message["content"] or ""
    deltas = [chunk["choices"][0]["delta"] for chunk in server.answer("/v1/chat/completions", stream=True, **fields)]
    assert tuple("".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning_content", "content")) == whole
    streamed = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls") or ()]
    assert "".join(streamed) == "".join(arguments for _, arguments in calls)
    return *whole, [(name, json.loads(arguments)) for name, arguments in calls], choice["finish_reason"]


@under("tags")
def test_an_optional_string_stays_a_string(server):
    values = {"path": "10115", "a": "true", "b": "1.10"}
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    text = f"<tool_call>\n<function=ls>\n{tags}</function>\n</tool_call>"
    assert chat(server, text, tools=TOOLS) == ("", "", [("ls", values)], "tool_calls")


@under("tags")
def test_a_call_without_its_opening_tag(server):
    text = "Let me look.\n\n<function=ls>\n<parameter=path>\nsrc\n</parameter>\n</function>\n</tool_call>"
    assert chat(server, text, tools=TOOLS) == ("", "Let me look.", [("ls", {"path": "src"})], "tool_calls")


@under("tags")
def test_a_stop_string_bounds_only_the_answer(server):
    text = "<think>\nThe Question: is easy.\n</think>\n\nFour.\nQuestion: next"
    assert chat(server, text, stop=["Question:"]) == ("The Question: is easy.", "Four.\n", [], "stop")
    reply = server.answer("/v1/messages", messages=said(), max_tokens=99, stop_sequences=["Question:"])
    assert [block[block["type"]] for block in reply["content"]] == ["The Question: is easy.", "Four.\n"]


@under("tags")
def test_a_call_that_was_cut_short_in_the_history(server):
    call = {"id": "1", "type": "function", "function": {"name": "ls", "arguments": '{"path": "sr'}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    turns += [{"role": "tool", "tool_call_id": "1", "content": "Bad JSON"}]
    assert chat(server, "Sorry.", said() + turns, tools=TOOLS)[1] == "Sorry."
    assert '{"path": "sr' in server.script.prompt


@under("tags")
def test_a_record_from_zod(server):
    server.script.text = None
    schema = {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "boolean"}}
    fields = {"response_format": with_schema(schema), "enable_thinking": False, "max_tokens": 1}
    assert (
        server.answer("/v1/chat/completions", messages=said(), **fields)["choices"][0]["message"]["content"][0] == "{"
    )


@under("last system")
def test_a_continued_answer_is_content(server):
    messages = [*said("Capital?"), {"role": "assistant", "content": "The capital is"}]
    assert chat(server, " Paris.", messages) == ("", " Paris.", [], "stop")
    reply = server.answer("/v1/messages", messages=messages, max_tokens=99)
    assert [(block["type"], block.get("text")) for block in reply["content"]] == [("text", " Paris.")]


@under("last system")
def test_a_template_with_no_place_for_tools(server):
    text = 'So.</think><tool_call>\n{"name": "ls", "arguments": {}}\n</tool_call>'
    assert chat(server, text, tools=TOOLS) == ("So.", "", [("ls", {})], "tool_calls")
    assert json.dumps(LS) in server.script.prompt


@under("last system", "thinking parts")
def test_instructions_and_a_developers_message(server):
    server.script.text = "Done."
    server.answer("/v1/responses", instructions="First.", input=[{"role": "developer", "content": "Second."}, *said()])
    assert "First.\n\nSecond." in server.script.prompt


@under("thinking parts")
def test_mistrals_reasoning_and_calls(server):
    text = '[THINK]So.[/THINK]Wait.[TOOL_CALLS]ls[ARGS]{"path": "a"}[TOOL_CALLS]ls[ARGS]{}'
    assert chat(server, text, tools=TOOLS) == ("So.", "Wait.", [("ls", {"path": "a"}), ("ls", {})], "tool_calls")
