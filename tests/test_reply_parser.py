import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.tool_calls import ARGUMENTS, CALLS, TOOLS
from tailrace.text.call_formats import CALL_FORMATS
from tailrace.text.reply_parser import ReplyParser
from tailrace.text.tools import functions_by_name

CALL = ("get_weather", ARGUMENTS)


def parse(parts, name=None, reasoning="none", **options):
    parser = ReplyParser(reasoning, CALL_FORMATS.get(name), functions_by_name(TOOLS), **options)
    deltas = [parser.add(part, last=place + 1 == len(parts)) for place, part in enumerate(parts)]
    calls = [call for delta in deltas for call in delta.calls]
    assert [call.index for call in calls] == list(range(parser.call_count))
    assert len({call.id for call in calls}) == len(calls)
    return (
        "".join(delta.reasoning for delta in deltas),
        "".join(delta.content for delta in deltas),
        [(call.name, call.arguments) for call in calls],
    )


@pytest.mark.parametrize("name", CALLS)
def test_each_format_at_every_split(name):
    text = f"<think>\nRain?\n</think>\n\nLet me look.\n{CALLS[name]}\n{CALLS[name]}\n"
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], name, "optional") == ("Rain?", "Let me look.", [CALL, CALL])
    assert parse([text], name, "inside", several=False)[2] == [CALL]


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=150)
@given(data=st.data())
def test_deltas_join_to_the_whole_of_any_text(name, data):
    call, markers = CALLS[name], CALL_FORMATS[name]
    words = [call, call.removeprefix(markers.opener), markers.opener, markers.closer, "<think>", "</think>", "<", "\n"]
    parts = st.builds(lambda start, end: call[start:end], st.integers(0, len(call)), st.integers(0, len(call)))
    text = "".join(data.draw(st.lists(st.sampled_from([*words, " ", '"', "<|plugin|>", "a"]) | parts, max_size=7)))
    reasoning = data.draw(st.sampled_from(["none", "optional", "inside"]))
    hidden = data.draw(st.sampled_from([(), ("<|action_start|>", "<|plugin|>", "<|assistant|>", "</think>")]))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=3)))
    whole = parse([text], name, reasoning, hidden=hidden)
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(pieces, name, reasoning, hidden=hidden) == whole
    assert parse([*text, ""], name, reasoning, hidden=hidden) == whole


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", 'See <tool_call>{"name": "get_time", "arguments": [1]}</tool_call> there'),
        ("qwen", '<tool_call>{"name": "unknown"}</tool_call>\n'),
        ("qwen", '<tool_call>{"name": "get_time", "arguments": {"a": NaN}}</tool_call>'),
        ("qwen", '<tool_call>{"name": "get_time", "arguments": {"a": 1e999}}</tool_call>'),
        ("qwen", "<tool_call>" + "[" * 100_000),
        ("qwen", CALLS["qwen"][:50]),
        ("glm47", "<tool_call>get_weather<arg_key>city</arg_key></tool_call>"),
        ("glm4", "get_weather\nis the function for that. "),
        ("llama3", '{"name": "Ada", "age": 36}'),
        (None, f"  </think> {CALLS['qwen']} "),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_no_call_stays_content(name, text):
    assert parse([text], name, "optional") == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("glm4", 'get_weather\n{"city": "a"}', {"city": "a"}),
        ("llama3", '{"name": "get_weather", "parameters": {"city": "a"}}', {"city": "a"}),
        ("qwen", '<tool_call>{"name": "get_time"}', {}),
        ("qwen", '<tool_call>{"name": "get_time", "arguments": "{\\"a\\": 1}"}</tool_call>', {"a": 1}),
        ("qwen", '<tool_call>{"name":"get_time","arguments":{"a":"</tool_call>"}}</tool_call>', {"a": "</tool_call>"}),
        ("qwen", '<tool_call>{"name": "get_time", "arguments": {"a": "\\ud800"}}</tool_call>', {"a": "\ud800"}),
        ("glm47", CALLS["glm47"].replace("上海 ", ""), {"city": "42", "days": 3}),
        ("qwen3coder", CALLS["qwen3coder"].replace("上海 42", "</tool_call>"), {"city": "</tool_call>", "days": 3}),
    ],
)
def test_looser_calls(name, text, arguments):
    _, content, [(_, found)] = parse([*text], name)
    assert (content, json.loads(found.encode())) == ("", arguments)


def test_reasoning():
    assert parse(["So.\n</think>\n\nYes </think>"], reasoning="inside") == ("So.", "Yes </think>", [])
    assert parse(["Never done"], reasoning="inside") == ("Never done", "", [])
    assert parse(["Yes <think>"], reasoning="optional") == ("", "Yes <think>", [])
    assert parse([f"<think>{CALLS['qwen']}</think>"], "qwen", "optional") == (CALLS["qwen"], "", [])


def test_text_is_held_only_while_it_may_be_a_marker():
    parser = ReplyParser("optional", CALL_FORMATS["glm4"], functions_by_name(TOOLS))
    assert [parser.add(text, last=False).content for text in ("get", " it", " <|", "x")] == ["", "get it", "", " <|x"]
