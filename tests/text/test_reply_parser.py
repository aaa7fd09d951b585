import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.chats import joined
from support.tool_calls import ARGUMENTS, CALLS, TOOLS
from tailrace.text.call_formats import CALL_FORMATS
from tailrace.text.call_reader import Offer
from tailrace.text.cursor import Cursor
from tailrace.text.reasoning import MISTRAL_THINK, Reasoning
from tailrace.text.reply_parser import ReplyParser
from tailrace.text.tools import arguments_object, functions_by_name

CALL = ("get_weather", ARGUMENTS)
OPTIONAL, INSIDE = Reasoning(), Reasoning(begun=True)
NAMED = f'"name": "get_weather", "arguments": {ARGUMENTS}'
TAGS = "<function=get_weather>\n<parameter=city>\n上海 42\n</parameter>\n<parameter=days>\n3\n</parameter>\n</function>"
KEYS = CALLS["glm47"].removeprefix("<tool_call>")


def new_parser(name, reasoning=None, tools=TOOLS, **options):
    return ReplyParser(reasoning, name and Offer(CALL_FORMATS[name], functions_by_name(tools)), **options)


def parse(parts, name=None, reasoning=None, finish="stop", **options):
    parser = new_parser(name, reasoning, **options)
    deltas = [delta for part in parts[:-1] for delta in parser.feed(part)] + parser.feed(parts[-1], finish)
    is_open = False
    for delta in deltas:
        assert not (is_open and (delta.reasoning or delta.content))
        for call in delta.calls:
            assert call.opens != is_open
            is_open = not call.closes
    reply = joined(deltas)
    assert not is_open
    assert [call.index for call in reply.calls] == list(range(parser.call_count))
    assert len({call.id for call in reply.calls}) == len(reply.calls)
    return reply._replace(calls=[(call.name, call.arguments) for call in reply.calls])


def parsed(text, *arguments, **options):
    """Which is the same whole, cut in two, and a character at a time."""
    whole = parse([text], *arguments, **options)
    for parts in ([*text, ""], *([text[:cut], text[cut:]] for cut in range(1, len(text), 5))):
        assert parse(parts, *arguments, **options) == whole
    return whole


@pytest.mark.parametrize("name", CALLS)
def test_each_format_at_every_split(name):
    text = f"<think>\nRain?\n</think>\n\nLet me look.\n{CALLS[name]}\n{CALLS[name]}\n"
    for cut in range(len(text) + 1):
        assert parse([text[:cut], text[cut:]], name, OPTIONAL) == ("Rain?", "Let me look.", [CALL, CALL])
    assert parse([text], name, INSIDE, several=False).calls == [CALL]


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=60)
@given(data=st.data())
def test_deltas_join_to_the_whole_of_any_text(name, data):
    call, markers = CALLS[name], CALL_FORMATS[name]
    words = [call, call.removeprefix(markers.opener), markers.opener, markers.closer, "<think>", "</think>", "<", "\n"]
    words += [*" \"'{}[],\\a", "```", "<|plugin|>", "get_time", TAGS]
    parts = st.builds(lambda start, end: call[start:end], st.integers(0, len(call)), st.integers(0, len(call)))
    text = "".join(data.draw(st.lists(st.sampled_from(words) | parts, max_size=7)))
    options = {
        "reasoning": data.draw(st.sampled_from([None, OPTIONAL, INSIDE])),
        "finish": data.draw(st.sampled_from(["stop", "length"])),
        "hidden": data.draw(st.sampled_from([(), ("<|action_start|>", "<|plugin|>", "<|assistant|>", "</think>")])),
    }
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)), max_size=3)))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(pieces, name, **options) == parse([*text, ""], name, **options) == parse([text], name, **options)


WORDS = st.lists(st.sampled_from([*"a1 \n\t\"'\\<{é🌊", "null", "<b>", "</tool_call>a"]), max_size=6).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=4,
)


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=20)
@given(values=st.lists(VALUES, max_size=3))
def test_any_arguments_are_read_back(name, values):
    arguments = {f"key{place}": value for place, value in enumerate(values)}
    if name == "gemma4":  # It is written with its keys sorted.
        arguments = json.loads(json.dumps(arguments, sort_keys=True))
    kinds = ["null", "boolean", "number", "array", "object"]
    properties = {key: {"type": "string" if isinstance(value, str) else kinds} for key, value in arguments.items()}
    form = CALL_FORMATS[name]
    text = form.opener * form.opens_bare + form.write([("f", arguments)] * 2)
    reply = parse([*text, ""], name, tools=[{"name": "f", "parameters": {"properties": properties}}])
    assert reply == ("", "", [("f", json.dumps(arguments, ensure_ascii=False))] * 2)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("city", [{"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}])
def test_arguments_stream_as_they_come(name, city):
    head, _, rest = CALLS[name].partition("上海")
    parser = new_parser(name, tools=[{"name": "get_weather", "parameters": {"properties": {"city": city}}}])
    [first] = joined(parser.feed(head + "It is")).calls
    assert (first.name, first.arguments, first.opens, first.closes) == ("get_weather", '{"city": "It is', True, False)
    assert [call.arguments for call in joined(parser.feed(" far")).calls] == [" far"]
    [last] = joined(parser.feed(rest)).calls
    assert (last.arguments, last.opens, last.closes, last.id) == (' 42", "days": 3}', False, True, first.id)
    assert re.fullmatch("[a-zA-Z0-9]{9}" if "mistral" in name else "call_[0-9a-f]{24}", first.id)


@pytest.mark.parametrize("name", CALLS)
def test_a_call_that_is_cut_never_passes_for_a_whole_one(name):
    for cut in range(len(CALLS[name])):
        reply = (
            parsed(CALLS[name][:cut], name, finish="length")
            if cut % 9 == 0
            else parse([CALLS[name][:cut]], name, finish="length")
        )
        if not reply.calls:
            assert reply.content == CALLS[name][:cut]
        for _, arguments in reply.calls:
            assert arguments_object(arguments) in (json.loads(ARGUMENTS), {"INVALID_JSON": arguments}), cut
            assert arguments == ARGUMENTS or not reply.content, cut


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", 'See <tool_call>{"name": "get_time", "arguments": [1]}</tool_call> there'),
        ("qwen", '<tool_call>{"name": "unknown"}</tool_call>\n'),
        ("qwen", f"You could write {{{NAMED}}} to get it."),
        ("qwen", f"For example:\n```json\n{{{NAMED}}}\n```\n"),
        ("qwen", '<tools>\n{"name": "get_time", "description": "Now", "parameters": {}}\n</tools>'),
        ("qwen", '{"name": "get_time"}'),
        ("qwen", "[get_time](https://example.com) and [1]"),
        ("qwen3coder", "Let me look.\n\n" + TAGS.replace("get_weather", "get_weather_now") + "\n</tool_call>"),
        ("qwen3coder", "Write `<function=get_time></function>` or <function=get_time> for it."),
        ("glm47", "<tool_call>get_weather<arg_key>city</arg_key></tool_call>"),
        ("glm47", "get_time {a,b}\nget_time()\nget_time"),
        ("glm4", "get_weather\nis the function for that. "),
        ("llama3", '{"name": "Ada", "age": 36}'),
        ("mistral", "[TOOL_CALLS]unknown[ARGS]{}"),
        (None, f"  </think> {CALLS['qwen']} "),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_no_call_stays_content(name, text):
    assert parsed(text, name, OPTIONAL) == ("", text, [])


LOOSE = {
    "qwen": [
        f"{{{NAMED}}}\n</tool_call>",
        f"{{{NAMED}}}",
        f"<tool_call>{{{NAMED}}}",
        f"<tool_call>{{{NAMED}</tool_call>",
        f"<tool_call>{{{NAMED[:-1]}\n</tool_call>",
        f"<tool_call>{{{{{NAMED}}}}}</tool_call>",
        f"<tool_call>{{{NAMED}}}}}\n</tool_call>",
        f"<tool_call>[{{{NAMED},}}]</tool_call>",
        f"<tool_call>\n```json\n{{{NAMED}}}\n```\n</tool_call>",
        f"<function_call>{{{NAMED}}}</function_call>",
        f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "get_weather"}}</tool_call>',
        f'<tool_call>{{"id": "1", "type": "function", "function": {{{NAMED}}}}}</tool_call>',
        f'<tool_call>{{"name": "functions.get_weather", "arguments": {json.dumps(ARGUMENTS, ensure_ascii=False)}}}',
        f'<tool_call>{{"name": "get_weather", {ARGUMENTS[1:]}</tool_call>',
        "<tool_call>{'name': 'get_weather', 'arguments': {'city': '上海 42', days: 3,}}</tool_call>",
        f"<tool_call>\n{TAGS}\n</tool_call>",
    ],
    "internlm": [f"<|action_start|> <|plugin|>{{{NAMED}}}<|action_end|>", f"<|action_start|>{{{NAMED}}}"],
    "llama3": [
        json.dumps(
            {"type": "function", "name": "get_weather", "parameters": json.loads(ARGUMENTS)},
            indent=2,
            ensure_ascii=False,
        ),
        f"<function=get_weather>{ARGUMENTS}</function>",
        '<|python_tag|>[get_weather(city="上海 42", days=3)]',
    ],
    "glm4": [f"get_weather\n{ARGUMENTS}", f"<|assistant|>get_weather\n```json\n{ARGUMENTS}\n```"],
    "qwen3coder": [
        f"{TAGS}\n</tool_call>",
        TAGS,
        TAGS.replace("\n", ""),
        TAGS.replace("\n", "\r\n"),
        TAGS.replace("\n</parameter>", "") + "\n</tool_call>",
        TAGS.replace("</function>", "</tool_call>"),
        TAGS.replace("get_weather>", "get_weather"),
        re.sub(r"=(\w+)>", r' name="\1">', TAGS),
        f"<tool_call>{{{NAMED}}}</tool_call>",
    ],
    "glm47": [
        KEYS,
        CALLS["glm45"],
        "<tool_call>" + KEYS.replace("</arg_value>", ""),
        f"<tool_call>get_weather({ARGUMENTS})</tool_call>",
    ],
    "mistral": [
        CALLS["mistral-list"],
        f'[TOOL_CALLS] [{{{NAMED}, "id": "abcDEF123"}}]',
        f"[TOOL_CALLS]get_weather[CALL_ID]abcDEF123[ARGS]{ARGUMENTS}",
        f"[TOOL_CALLS]get_weather{ARGUMENTS}",
        f"get_weather[ARGS]{ARGUMENTS}",
        f"[{{{NAMED}}}]",
    ],
    "deepseek-v3": [CALLS["deepseek-v31"], CALLS["deepseek-v3"].removesuffix("<｜tool▁calls▁end｜>")],
    "deepseek-v31": [CALLS["deepseek-v31"].removeprefix("<｜tool▁calls▁begin｜>")],
    "kimi-k2": [CALLS["kimi-k2"].replace("functions.", " ").replace(":0", ":12 "), CALLS["kimi-k2"].replace("3}", "3")],
    "minimax-m2": [CALLS["minimax-m2"].partition("\n")[2], CALLS["minimax-m2"].replace("</invoke>", "")],
    "phi4-mini": [f"[{{{NAMED}}}]", f"<|tool_call|>{{{NAMED}}}<|/tool_call|>"],
    "gemma4": [
        CALLS["gemma4"].removeprefix("<|tool_call>"),
        CALLS["gemma4"].replace("city:", '<|"|>city<|"|>: ').replace(",", ", "),
        f"<|tool_call>call:get_weather{ARGUMENTS}<tool_call|>",
    ],
}


@pytest.mark.parametrize("name", LOOSE)
def test_a_call_with_one_reading_is_a_call(name):
    for text in LOOSE[name]:
        assert parsed(f"Let me look.\n\n{text}", name) == ("", "Let me look.", [CALL]), text
        assert parse([f"{text}\n{CALLS[name]}"], name) == ("", "", [CALL, CALL]), text


@pytest.mark.parametrize(
    ("name", "text", "content", "arguments"),
    [
        ("qwen", '<tool_call>{"name": "get_time"}', "", {}),
        ("qwen", f"```json\n{{{NAMED}}}\n```", "", json.loads(ARGUMENTS)),
        ("qwen", f"Well. {{{NAMED}}}</tool_call>", "Well.", json.loads(ARGUMENTS)),
        (
            "qwen",
            '<tool_call>{"name":"get_time","arguments":{"a":"</tool_call>"}}</tool_call>',
            "",
            {"a": "</tool_call>"},
        ),
        ("qwen", '<tool_call>{"name": "get_time", "arguments": {"a": "\\ud800"}}</tool_call>', "", {"a": "\ud800"}),
        (
            "qwen",
            '<tool_call>{"name": "get_time", "args": {"a": "\\d\\user\n", "b": True}}',
            "",
            {"a": "\\d\\user\n", "b": True},
        ),
        ("llama3", "[get_time()]", "", {}),
        ("glm47", CALLS["glm47"].replace("上海 ", ""), "", {"city": "42", "days": 3}),
        ("qwen3coder", f"Well. {TAGS}", "Well.", json.loads(ARGUMENTS)),
        ("qwen3coder", TAGS.replace("上海 42", "</tool_call>"), "", {"city": "</tool_call>", "days": 3}),
        ("qwen3coder", TAGS.replace("上海 42", "\na</parameter>b\n"), "", {"city": "\na</parameter>b\n", "days": 3}),
    ],
)
def test_looser_calls(name, text, content, arguments):
    reply = parsed(text, name)
    assert (reply.content, [json.loads(found.encode()) for _, found in reply.calls]) == (content, [arguments])


def test_a_call_beyond_repair_keeps_its_text_and_spares_the_next():
    text = '<tool_call>{"name": "get_time", "arguments": {"a": "say "hi""}}</tool_call>' + CALLS["qwen"]
    assert parsed(text, "qwen") == ("", "", [("get_time", '{"a": "say "hi""}}'), CALL])


EDIT = [{"name": "edit", "parameters": {"properties": {key: {"type": "string"} for key in ("path", "old", "new")}}}]


@pytest.mark.parametrize("name", ["qwen3coder", "minimax-m2", "glm45", "glm47"])
@pytest.mark.parametrize(
    "text",
    [
        '<parameter name="x">1</parameter>',
        '<a>\n  <parameter name="x">1</parameter>\n  <parameter name="new">2</parameter>\n</a>\n',
        '<function name="f">\n<parameter>int</parameter>\n</function>\n<function name="g"/>',
        '<parameter name="x">',
        '<parameter name="x"/>',
        "<arg_value>1</arg_value>\n<arg_key>x</arg_key>",
        *(f"It writes\n{CALLS[name]}\nfor that." for name in ("qwen3coder", "minimax-m2", "glm45")),
    ],
)
def test_a_bare_value_may_hold_tags_like_its_own(name, text):
    calls = [("edit", {"path": "a", "old": text, "new": "b"}), *[("edit", {"new": text})] * 2]
    expected = [(function, json.dumps(arguments, ensure_ascii=False)) for function, arguments in calls]
    assert parsed(CALL_FORMATS[name].write(calls), name, tools=EDIT) == ("", "", expected)


@pytest.mark.parametrize("name", ["qwen3coder", "minimax-m2"])
def test_a_tag_in_a_value_without_its_partner_spares_the_next_argument(name):
    for text, tools in (("1</parameter>", EDIT), ("<parameter>", [{"name": "edit"}])):
        arguments = {"old": text, "new": "b"}
        reply = parsed(CALL_FORMATS[name].write([("edit", arguments)]), name, tools=tools)
        assert reply == ("", "", [("edit", json.dumps(arguments))])
    assert parsed(CALLS[name].replace("</parameter>\n</", "</parameter>\n</parameter>\n</"), name).calls == [CALL]


@pytest.mark.parametrize("name", CALLS)
def test_a_name_that_only_begins_as_a_tool_s_is_no_call(name):
    text = CALLS[name].replace("get_weather", "get_weather2")
    assert parsed(text, name) == ("", text, [])


def test_gemma_s_bare_keys_may_hold_colons():
    text = '<|tool_call>call:get_time{a:{test:e2e:ci:<|"|>b:c<|"|>,xml:lang:true},d:null}<tool_call|>'
    assert parsed(text, "gemma4").calls == [("get_time", '{"a": {"test:e2e:ci": "b:c", "xml:lang": true}, "d": null}')]


def or_null(schema):
    return {"anyOf": [schema, {"type": "null"}]}


STRING = {"type": "string"}


@pytest.mark.parametrize("name", ["qwen3coder", "glm47"])
@pytest.mark.parametrize(
    ("schema", "values"),
    [
        *(
            (schema, {"10115": "10115", "true": "true", "1.10": "1.10", '"a"': '"a"', "[1]": "[1]", "none": "none"})
            for schema in (
                or_null(STRING),
                {"oneOf": [{"$ref": "#/$defs/text"}, {"const": None}]},
                {"allOf": [{"$ref": "#/$defs/text"}, {"description": "A code"}]},
                {"type": ["string", "null"]},
                {"type": "string", "nullable": True},
            )
        ),
        (or_null(STRING), {"null": None, "None": None}),
        (STRING, {"null": "null"}),
        ({"$ref": "#/$defs/code"}, {"1": "1", "true": "true", '"1"': "1"}),
        ({"anyOf": [{"type": "integer", "minimum": 10}, STRING]}, {"10": 10, "5": "5", "10.5": "10.5", "010": "010"}),
        (or_null({"type": "boolean"}), {"True": True, "FALSE": False, "null": None}),
        (or_null({"type": "array"}), {"['a', 1]": ["a", 1]}),
        ({}, {"1": 1, "a": "a", "1e999": "1e999", '{"a": 1}': {"a": 1}}),
    ],
)
def test_a_bare_value_is_what_its_whole_schema_allows(name, schema, values):
    definitions = {"text": STRING, "code": {"enum": ["1", "true"]}, "all": {"properties": {"a": schema}}}
    for parameters in ({"properties": {"a": schema}}, {"$ref": "#/$defs/all"}, {"additionalProperties": schema}):
        tools = [{"name": "f", "parameters": parameters | {"$defs": definitions}}]
        for text, value in values.items():
            call = CALL_FORMATS[name].write([("f", {"a": text})])
            for parts in ([call], [*call]):
                assert parse(parts, name, tools=tools).calls == [("f", json.dumps({"a": value}))]


def test_reasoning():
    assert parsed("So.\n</think>\n\nYes </think>", None, INSIDE) == ("So.", "Yes </think>", [])
    assert parsed("Never done", None, INSIDE) == ("Never done", "", [])
    assert parsed("Yes <think>", None, OPTIONAL) == ("", "Yes <think>", [])
    assert parsed(f"[THINK]So.[/THINK]Yes{CALLS['mistral']}", "mistral", Reasoning(MISTRAL_THINK)) == (
        "So.",
        "Yes",
        [CALL],
    )


def test_a_call_within_reasoning_counts_only_if_the_reply_ends_with_it():
    text = f"So.\n{CALLS['qwen']}"
    assert parsed(text, "qwen", INSIDE) == ("So.", "", [CALL])
    assert parsed(f"{text}</think>", "qwen", INSIDE) == parsed(text, "qwen", INSIDE, "length") == (text, "", [])
    assert parsed(f"{text} or not", "qwen", INSIDE) == (f"{text} or not", "", [])


def test_text_is_held_only_while_it_may_be_a_marker():
    parser = new_parser("glm4", OPTIONAL)
    assert [joined(parser.feed(text)).content for text in ("get", " it", " <|", "x")] == ["", "get it", "", " <|x"]


@pytest.mark.parametrize(
    "unit",
    ["[", " ", '\n{"arguments": ', '<tool_call>{"a": "', "</parameter> ", "<parameter ", "\n<function=get_time", "a\n"],
)
@pytest.mark.parametrize("lead", ["", "<tool_call>", TAGS.partition("上")[0], f"<tool_call>{{{NAMED[:45]}"])
def test_any_text_takes_linear_work(unit, lead, monkeypatch):
    reread, go_to = [], Cursor.go_to
    monkeypatch.setattr(Cursor, "go_to", lambda self, place: reread.append(self.place - place) or go_to(self, place))
    text = lead + unit * 300
    parse([text], "qwen3coder")
    assert sum(reread) < 12 * len(text) + 10_000
