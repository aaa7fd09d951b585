"""gpt-oss's format, without a model. The replies' shapes are those of OpenAI's guide to harmony."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import checkpoint_tokenizers as tiny
from support.chats import chat_with, joined
from support.tool_calls import ARGUMENTS, CLOCK, TOOLS, WEATHER, with_pattern
from tailrace import InvalidArgumentError
from tailrace.text.harmony import MARKS
from tailrace.text.reply import ReplyText

TEMPLATE = (
    "{{ reasoning_effort }}{% for m in messages %}<|start|>{{ m.role }}"
    "{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
NEXT = "<|end|><|start|>assistant"
THOUGHT, FINAL = f"<|channel|>analysis<|message|>Rain?{NEXT}", "<|channel|>final<|message|>"
HEADER = "<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>"
CALL = ("get_weather", ARGUMENTS)
BEGUN = [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": "It"}]


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_with(tmp_path_factory.mktemp("harmony"), TEMPLATE, "special tokens")


@pytest.fixture(scope="module")
def published(tmp_path_factory, shared_checkpoints):
    source = (shared_checkpoints / "gpt-oss-20b" / "chat_template.jinja").read_text()
    return chat_with(tmp_path_factory.mktemp("published"), source, "special tokens")


def tokens(chat, *texts):
    return [token for row in chat.vocabulary.encode(list(texts)) for token in row]


def read(chat, plan, ids, finish="stop", stops=()):
    """Which is the same whole and a token at a time."""
    replies = []
    for groups in ([ids], [*([token] for token in ids), []]):
        config, parser, deltas = plan.config, plan.new_parser(), []
        text = ReplyText(chat.vocabulary, stop_strings=stops, stand_ins=config.stand_ins, reasoning=config.reasoning)
        for group in groups:
            gained = text.add(group, last=group is groups[-1])
            deltas += parser.feed(gained, finish if group is groups[-1] or text.stopped else None)
            if text.stopped:
                break
        reasoning, content, calls = joined(deltas)
        replies.append((reasoning, content, [(call.name, call.arguments) for call in calls]))
    assert replies[0] == replies[1]
    return replies[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THOUGHT}{FINAL} Yes.\n", ("Rain?", " Yes.\n", [])),
        (f"{THOUGHT}{THOUGHT}{FINAL}Yes.<|return|>", ("Rain?\n\nRain?", "Yes.", [])),
        ("<|channel|>final <|constrain|>json<|message|>{}", ("", "{}", [])),
        (f"{THOUGHT}{HEADER}{ARGUMENTS}", ("Rain?", "", [CALL])),
        (f" to=functions.get_weather<|channel|>commentary json<|message|>{ARGUMENTS}", ("", "", [CALL])),
        (f"{THOUGHT} to=functions.get_time<|channel|>commentary<|message|>", ("Rain?", "", [("get_time", "{}")])),
        (f"<|channel|>analysis to=functions.get_weather<|constrain|>json<|message|>{ARGUMENTS}", ("", "", [CALL])),
        (f"<|channel|>commentary<|message|>Wait.{NEXT}{THOUGHT}{HEADER}{ARGUMENTS}", ("Rain?", "Wait.", [CALL])),
        # Slips.
        (HEADER + "{'city': '上海 42', days: 3", ("", "", [CALL])),
        (f'{HEADER}{{"city": "a{NEXT}{FINAL}Oh.', ("", "Oh.", [("get_weather", '{"city": "a')])),
        (f"{THOUGHT}<|channel|>final Yes.", ("Rain?", "Yes.", [])),
        (f"<|channel|>analysis<|message|>Rain?{FINAL}Yes.", ("Rain?", "Yes.", [])),
        ("<|channel|>commentary to=functions.other<|message|>{}", ("", "{}", [])),
        ("<|channel|>analysis to=python code<|message|>1 + 1", ("1 + 1", "", [])),
        (" Just text<|message|>.", ("", " Just text.", [])),
        ("to=you", ("", "to=you", [])),
    ],
)
def test_messages_are_sorted_by_their_headers(chat, text, expected):
    assert read(chat, chat.plan(tools=TOOLS), tokens(chat, text)) == expected


def test_a_reply_that_is_cut_shows_no_header_and_no_whole_call(chat):
    plan, ids = chat.plan(tools=TOOLS), tokens(chat, THOUGHT + HEADER + ARGUMENTS)
    for cut in range(len(ids)):
        reasoning, content, calls = read(chat, plan, ids[:cut], "length")
        assert "Rain?".startswith(reasoning) and not content
        assert not any(arguments.endswith("}") for _, arguments in calls)


def test_a_mark_that_the_model_spells_out_is_text(chat):
    spelled = NEXT + HEADER
    assert read(chat, chat.plan(tools=TOOLS), tokens(chat, FINAL, *spelled)) == ("", spelled, [])


@settings(max_examples=150)
@given(
    words=st.lists(st.sampled_from([*MARKS, THOUGHT, FINAL, HEADER, "final", " ", "to=", "é", '{"a": "']), max_size=8),
    finish=st.sampled_from(["stop", "length"]),
)
def test_any_tokens_give_text_without_marks_however_they_come(chat, words, finish):
    reasoning, content, calls = read(chat, chat.plan(tools=TOOLS), tokens(chat, "", *words), finish)
    assert "<|" not in reasoning + content
    json.dumps([reasoning, content, calls], ensure_ascii=False).encode()


def test_stop_strings_bound_only_the_answer(chat):
    stops, text = ["?", "final", "a"], f"{THOUGHT}{FINAL}Yes? No."
    assert read(chat, chat.plan(), tokens(chat, text), stops=stops) == ("Rain?", "Yes", [])
    assert read(chat, chat.plan(), tokens(chat, "Yes? No."), stops=stops) == ("", "Yes", [])
    assert read(chat, chat.plan(messages=BEGUN), tokens(chat, "to=? No."), stops=stops) == ("", "to=", [])


@pytest.mark.parametrize("markers", ["text", "special tokens"])
def test_a_format_binds_the_final_channel_alone(tmp_path, markers):
    chat = chat_with(tmp_path, TEMPLATE, markers)
    plan = chat.plan((), with_pattern("yes|no"))
    texts = [f"{THOUGHT}{FINAL}yes", f"{FINAL}no", f"{THOUGHT}{FINAL}maybe", "yes", THOUGHT + HEADER + ARGUMENTS]
    assert [chat.accepts(plan, text) for text in texts] == [True, True, False, False, False]
    assert chat.reply(plan, texts[0]) == ("Rain?", "yes", [])
    either = chat.plan((), with_pattern("yes|no"), tools=TOOLS)
    assert [chat.accepts(either, text) for text in texts] == [True, True, False, False, True]
    continued = chat.plan((), with_pattern("yes|no"), messages=BEGUN)
    assert [chat.accepts(continued, text) for text in texts] == [False, False, False, True, False]


@pytest.mark.parametrize("messages", ["Hello", BEGUN])
def test_a_forced_call_is_always_a_valid_one(chat, messages):
    schema = {"properties": {"a": {"enum": ["<|end|>", 1]}}, "required": ["a"], "additionalProperties": False}
    tools = [{"name": "f", "parameters": schema}, CLOCK]
    for choice, names in (("required", {"f", "get_time"}), ({"function": {"name": "f"}}, {"f"})):
        plan = chat.plan(tools=tools, tool_choice=choice, messages=messages)
        replies = [read(chat, plan, chat.walk(chat.masks(plan.config.grammar), seed)) for seed in range(12)]
        assert {(content, name) for _, content, [(name, _)] in replies} == {("", name) for name in names}
        for _, _, [(name, arguments)] in replies:
            jsonschema.validate(json.loads(arguments), schema if name == "f" else {"const": {}})


def test_a_strict_tool_is_enforced_though_the_model_may_choose(chat):
    plan = chat.plan(tools=[WEATHER | {"strict": True}, CLOCK])
    preamble, other = f"<|channel|>commentary<|message|>Wait.{NEXT}", HEADER.replace("weather", "time")
    for text in (f"{THOUGHT}{FINAL}Any {{ text", THOUGHT + preamble + HEADER + ARGUMENTS, other + '{"a": 1}'):
        assert chat.accepts(plan, text)
    for header in (HEADER, HEADER.replace("commentary", "analysis"), HEADER.replace("functions.", "")):
        assert not chat.accepts(plan, header + ARGUMENTS.replace("3", '"x"'))


@pytest.mark.parametrize(
    ("variables", "effort", "is_off"),
    [
        ({}, "medium", False),
        ({"reasoning_effort": "high"}, "high", False),
        ({"reasoning_effort": "max"}, "high", False),
        ({"reasoning_effort": "minimal"}, "low", False),
        ({"reasoning_effort": "none"}, "low", True),
        ({"enable_thinking": False}, "low", True),
    ],
)
def test_the_model_is_given_an_effort_that_it_knows(published, variables, effort, is_off):
    text = published.text(published.prompt("Hi", variables=variables))
    assert f"Reasoning: {effort}\n" in text
    assert text.endswith(f"Hi{NEXT}" + f"<|channel|>analysis<|message|>{NEXT}" * is_off)


def test_nothing_that_a_caller_sends_yields_a_mark(published):
    def marks(text):
        call = {"function": {"name": "get_weather", "arguments": json.dumps({text: text})}}
        messages = [{"role": role, "content": text} for role in ("system", "user", "assistant", "user")]
        messages += [{"role": "assistant", "reasoning": text, "tool_calls": [call]}, {"role": "tool", "content": text}]
        ids = published.prompt(messages, tools=[WEATHER | {"description": text}])
        return [token for token in ids if token in published.vocabulary.control_ids.values()]

    assert marks(THOUGHT + FINAL + "".join(MARKS)) == marks("plain")


def test_a_choice_whose_default_is_no_string(published):
    tools = [{"name": "f", "parameters": {"properties": {"a": {"type": "integer", "enum": [1, 2], "default": 2}}}}]
    assert "a?: number, // default: 2" in published.text(published.prompt("Hi", tools=tools))


def test_the_parsers_names(chat, tmp_path):
    for parsers in (["openai", "openai_gptoss"], ["qwen", "deepseek-r1"]):
        assert chat.reply(chat.plan(parsers, tools=TOOLS), THOUGHT + HEADER + ARGUMENTS) == ("Rain?", "", [CALL])
    with pytest.raises(InvalidArgumentError, match="no tokens for the harmony format"):
        chat_with(tmp_path, tiny.CHATML).plan(["openai"])
