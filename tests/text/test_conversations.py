"""A template gets what transformers would give it, and no conversation that a protocol allows is refused or cut."""

import functools
import json
import re

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from support.chat_templates import PUBLISHED, TEMPLATES
from support.chats import chat_with
from support.text_folders import edit_json
from support.tool_calls import ARGUMENTS, CALLS, TOOLS, WEATHER
from tailrace import InvalidArgumentError
from tailrace.text.call_formats import CALL_FORMATS
from tailrace.text.prompts import as_batch

ChatCompletionMessage = pytest.importorskip("openai.types.chat").ChatCompletionMessage

OFFERED = [{"type": "function", "function": WEATHER | {"description": "Warm, or <|im_end|>, or <"}}]


def turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(arguments, call_id="abcDEF123"):
    return {"id": call_id, "type": "function", "function": {"name": "get_weather", "arguments": arguments}}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SYSTEM, ASK = turn("system", "Be brief."), turn("user", " Rain in 上海?\n")
RESULT = turn("tool", '{"rain": true}', tool_call_id="abcDEF123")


@pytest.fixture(scope="module")
def chats(tmp_path_factory, request):
    @functools.cache
    def load(name, markers="ordinary tokens"):
        source = TEMPLATES.get(name)
        if source is None:
            source = (request.getfixturevalue("shared_checkpoints") / name / "chat_template.jinja").read_text()
        return chat_with(tmp_path_factory.mktemp("chat"), source, markers)

    return load


def shown(chat, messages, **request):
    return chat.text(chat.prompt(messages, **request))


def assert_in_order(text, *words):
    assert re.search(".*".join(map(re.escape, words)), text, re.DOTALL), text


@pytest.mark.parametrize("name", [*TEMPLATES, *PUBLISHED])
def test_the_ids_are_those_of_transformers_wherever_its_prompt_holds_everything(chats, name):
    chat = chats(name)
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(chat.folder)
    first = call({"city": "Oslo 'x'", "days": 3, "more": {"a": [None, True, 1.5]}})
    calling = turn("assistant", "", tool_calls=[first])
    second = [call({"city": "Rome"}, "xyzXYZ789"), turn("tool", "sunny", tool_call_id="xyzXYZ789")]
    answer = turn("assistant", "It will.", reasoning_content="Old thought.")
    conversations = [
        ([ASK], []),
        ([SYSTEM, ASK], ["Be brief."]),
        ([SYSTEM, turn("system", "Be kind."), ASK], ["Be brief.", "Be kind."]),
        ([SYSTEM, ASK, turn("assistant", "It ")], ["Be brief."]),
        ([SYSTEM, ASK, turn("assistant", "<think>So.</think>It will."), turn("user", "And?")], ["Be brief."]),
        ([ASK, answer, turn("user", "And?")], ["It will."] + ["Old thought."] * (name == "thinking parts")),
        ([turn("system", parts("Be ", "brief.")), turn("user", parts("Rain", "fall?"))], ["brief.", "Rainfall?"]),
        ([ASK, calling, RESULT], ["Oslo", "rain"]),
        ([SYSTEM, ASK, calling | {"content": "Wait."}, RESULT], ["Be brief.", "Wait.", "Oslo"]),
        ([ASK, calling | {"reasoning_content": "So."}, RESULT], ["So.", "Oslo"] if "VL" not in name else ["Oslo"]),
        ([ASK, calling | {"tool_calls": [first, second[0]]}, RESULT, second[1]], ["Oslo", "Rome", "sunny"]),
        ([ASK, calling, RESULT, answer, turn("user", "And?")], ["Oslo"] + ["Old"] * (name == "thinking parts")),
    ]
    switches = [{}, {"enable_thinking": True, "reasoning_effort": "low"}, {"enable_thinking": False}]
    compared = 0
    for place, (messages, words) in enumerate(conversations):
        continues = messages[-1]["role"] == "assistant"
        ending = {"continue_final_message": continues, "add_generation_prompt": not continues}
        for tools in (None, TOOLS[:1]):
            variables = switches[(place + bool(tools)) % 3] if name != "text arguments" else {}
            if name == "gpt-oss-20b" and variables == switches[2]:  # Its template has no switch, so we add one.
                variables = {}
            ours = chat.prompt(messages, variables=variables, tools=tools)
            try:
                theirs = reference.apply_chat_template(messages, tools, return_dict=False, **ending, **variables)
            except Exception:  # A template can raise anything.
                continue
            is_garbled = "{'type': 'text'" in chat.text(theirs)
            is_garbled |= "Wait." in chat.text(theirs).partition("rain")[2]  # Gemma 4's moves it past the results.
            is_garbled |= "Oslo" in chat.text(theirs) and "get_weather" not in chat.text(theirs).partition("Rain")[2]
            if not is_garbled and all(word in chat.text(theirs) for word in words + ["The weather in"] * bool(tools)):
                assert chat.text(ours) == chat.text(theirs), place
                assert ours == theirs
                compared += 1
    assert compared >= (10 if name in PUBLISHED else 2)


@pytest.mark.parametrize("name", [*TEMPLATES, *PUBLISHED])
@pytest.mark.parametrize("markers", ["ordinary tokens", "special tokens"])
def test_a_reply_can_be_sent_back(chats, name, markers):
    chat = chats(name, markers)
    traits, request = chat.template._traits(True), {"tools": OFFERED, "variables": {"enable_thinking": True}}
    opener, closer = traits.markers or ("", "")
    calls = CALL_FORMATS[traits.call_format or "qwen"].write(
        [("get_weather", {"city": city}) for city in ("Oslo", "Rome")]
    )
    written = f"{opener}Two cities.{closer}" * bool(opener) + f"Let me look.\n{calls}"
    if traits.call_format == "gpt-oss":
        opener, closer = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant"
        written = f"{opener}Two cities.{closer}<|channel|>commentary<|message|>Let me look.{closer}{calls}"
    reply = chat.read(chat.plan(messages=[SYSTEM, ASK], **request), chat.vocabulary.encode([written])[0])
    assert (reply.reasoning, reply.content, len(reply.calls)) == ("Two cities." * bool(opener), "Let me look.", 2)

    said = turn("assistant", reply.content, tool_calls=[call(each.arguments, each.id) for each in reply.calls])
    results = [turn("tool", text, tool_call_id=each.id) for text, each in zip(("wet", "dry"), reply.calls, strict=True)]
    thought = "Two cities."
    spellings = [{key: thought} for key in ("reasoning_content", "reasoning", "thinking", "reasoning_text")]
    spellings += [{"reasoning_details": [{"type": "reasoning.text", "text": thought}], "reasoning": None}]
    spellings += [{"thinking_blocks": [{"type": "thinking", "thinking": thought, "signature": "a"}]}]
    spellings += [{"content": [{"type": "thinking", "thinking": thought}, *parts(reply.content)]}]
    prompts = [shown(chat, [SYSTEM, ASK, said | spelling, *results], **request) for spelling in spellings]
    assert len(set(prompts)) == 1
    # One of these cuts reasoning out on purpose, and the others are for models that have none.
    keeps_reasoning = name not in ("last system", "short ids", "named ids", "Qwen3-VL-4B-Instruct")
    for words in (["Be brief.", "Rain in", "Oslo", "wet"], ["Oslo", "Rome", "dry"], ["Warm, or <|im_end|>, or <"]):
        assert_in_order(prompts[0], *words)
    assert_in_order(prompts[0], "Rain in", *[thought] * keeps_reasoning, "Let me look.")


TURNS = {
    "system": lambda word: [turn("system", word)],
    "developer": lambda word: [turn("developer", parts(word))],
    "user": lambda word: [turn("user", word)],
    "assistant": lambda word: [turn("assistant", word)],
    "result": lambda word: [turn("tool", word, tool_call_id="lost")],
    "call": lambda word: [
        turn("assistant", None, tool_calls=[call(ARGUMENTS, f"toolu_{word}")], refusal=None),
        turn("tool", word, tool_call_id=f"toolu_{word}"),
    ],
}


@pytest.mark.parametrize("name", [*TEMPLATES, *PUBLISHED])
@settings(max_examples=20)
@given(kinds=st.lists(st.sampled_from(list(TURNS)), min_size=1, max_size=6), tools=st.sampled_from([None, TOOLS]))
def test_any_sequence_of_turns_is_held_whole(chats, name, kinds, tools):
    words = [f"word{place}" for place in range(len(kinds))]
    messages = [message for kind, word in zip(kinds, words, strict=True) for message in TURNS[kind](word)]
    text = shown(chats(name), messages, tools=tools)
    if name == "short ids":  # It moves the opening system messages down.
        leading = next((place for place, kind in enumerate(kinds) if kind not in ("system", "developer")), 0)
        assert_in_order(text, *words[:leading])
        words = words[leading:]
    assert_in_order(text, *words)


@pytest.mark.parametrize("name", ["last system", "tags", "no system", "thinking parts"])
def test_a_late_system_message_leaves_the_prompt_before_it_alone(chats, name):
    opening = [SYSTEM, turn("developer", "Be kind."), ASK, turn("assistant", "Yes.")]
    before = shown(chats(name), opening)
    assert_in_order(before, "Be brief.\n\nBe kind.", "Rain")
    assert shown(chats(name), [*opening, turn("system", "Be late."), turn("user", "And?")]).startswith(before)


@pytest.mark.parametrize("name", [*TEMPLATES, *PUBLISHED])
def test_a_bad_call_does_not_end_a_conversation(chats, name):
    for arguments in (
        '{"path": "srx',
        '["srx"]',
        '"srx"',
        json.dumps('{"path": "srx"}'),
        "[" * 100 + '"srx"' + "]" * 100,
    ):
        text = shown(chats(name), [ASK, turn("assistant", None, tool_calls=[call(arguments)]), RESULT], tools=TOOLS)
        assert_in_order(text, "srx", "rain")
    for arguments in ("", "null", None):
        assert "rain" in shown(chats(name), [ASK, {"role": "assistant", "tool_calls": [call(arguments)]}, RESULT])


@pytest.mark.parametrize("name", ["plain", "tags", "one call", "thinking parts", *PUBLISHED])
def test_results_follow_their_calls_in_order(chats, name):
    calls = [call({"city": city}, city) for city in ("Oslo", "Rome")]
    wet, dry = turn("tool", "wet", tool_call_id="Oslo"), turn("tool", "dry", tool_call_id="Rome")
    both, first, second = (turn("assistant", "", tool_calls=some) for some in (calls, calls[:1], calls[1:]))
    for sent, ordered in (
        ([both, dry, wet], [both, wet, dry]),
        ([first, second, wet, dry], [first, wet, second, dry]),
    ):
        text = shown(chats(name), [ASK, *sent], tools=TOOLS)
        assert text == shown(chats(name), [ASK, *ordered], tools=TOOLS)
        assert_in_order(text, "Oslo", "wet", "dry")


def test_a_loop_ends_once_its_flag_leaves_it_nothing_to_do(tmp_path):
    source = (
        "{{ messages[0].content }}{% set ns = namespace(done=false) %}"
        "{% for n in some %}{% if not ns.done %}{{ n }}{% set ns.done = n == 2 %}{% endif %}{% endfor %}"
        "{% for n in others %}{% if ns.done %}{% elif n %}{{ n }}{% endif %}{% endfor %}"
        "{% for n in 'ab' %}{% if not loop.first %}{{ n }}{% endif %}{% endfor %}"
        "{% for n in [{}, {'x': 'c'}] %}{% if n.x %}{{ n.x }}{% endif %}{% endfor %}"
    )
    some, others = iter(range(100)), iter(range(100))
    assert shown(chat_with(tmp_path, source), "Hi", variables={"some": some, "others": others}) == "Hi012bc"
    assert (next(some, None), next(others, None)) == (4, 1)


def test_ids_of_nine_characters_pair_up_and_stay_the_same(chats):
    messages = [ASK, *TURNS["call"]("a"), *TURNS["call"]("b"), turn("assistant", "", tool_calls=[call("{}")]), RESULT]
    ids = re.findall(r"#([a-zA-Z0-9]{9})\b", shown(chats("short ids"), messages))
    assert (ids[::2], len(set(ids)), ids[-1]) == (ids[1::2], 3, "abcDEF123")
    assert ids[0] in shown(chats("short ids"), messages[:3])


def test_kimi_s_ids_name_their_functions_and_count_the_calls(chats):
    text = shown(chats("named ids"), [ASK, *TURNS["call"]("a"), *TURNS["call"]("a")])
    assert re.findall(r"functions\.get_weather:(\d)", text) == [*"0011"]


def test_a_template_that_reads_parts_only_in_turns_without_calls(tmp_path):
    content = "m.content if m.tool_calls or m.content is string else m.content | map(attribute='text') | join"
    chat = chat_with(tmp_path, TEMPLATES["named ids"].replace("m.content", content))
    for fields in ({"content": parts("Wait.")}, {"content": "Wait.", "reasoning_content": "So."}):
        messages = [ASK, turn("assistant", "", tool_calls=[call("{}")]) | fields, RESULT]
        assert "assistant\nWait.<|tool_calls_section_begin|>" in shown(chat, messages, tools=TOOLS)


def test_deepseek_s_template_writes_calls_and_results_though_it_has_no_place_for_tools(chats, tmp_path):
    messages, source = [ASK, *TURNS["call"]("wet")], TEMPLATES["calls without tools"]
    text = shown(chats("calls without tools"), messages, tools=TOOLS)
    assert_in_order(text, "# Tools", "begin｜>function_name<｜tool▁sep｜>", CALLS["deepseek-v31"], "tool\nwet")
    assert "<tool_response>" not in text
    # The first ones leave a call unclosed, and the distilled models have no tokens for any of this.
    for template, markers, name in (
        (source.replace("<｜tool▁calls▁end｜>", ""), "ordinary tokens", "deepseek-v31"),
        (source, "text", "qwen"),
    ):
        text = shown(chat_with(tmp_path, template, markers), messages, tools=TOOLS)
        assert_in_order(text, CALLS[name], "user\n<tool_response>\nwet")


def test_phi_s_tools_go_in_its_system_message(chats):
    text = shown(chats("tools in system"), [SYSTEM, ASK, *TURNS["call"]("wet")], tools=TOOLS[:1])
    assert_in_order(text, f"Be brief.<|tool|>{json.dumps([WEATHER])}<|/tool|>", CALLS["phi4-mini"], "tool\nwet")


def test_our_tool_prompt_teaches_the_format_that_is_read(chats):
    for parsers, example in (
        ((), '<tool_call>\n{"name": "function_name"'),
        (["qwen3_coder"], "<function=function_name>"),
    ):
        text = shown(chats("plain"), [SYSTEM, ASK], tools=TOOLS, parsers=parsers)
        assert_in_order(text, "system\nBe brief.\n\n# Tools", json.dumps(WEATHER), example, "<|im_start|>user")


def test_reasoning_that_only_the_named_parser_knows_of_comes_back(chats):
    messages = [ASK, turn("assistant", "Wait.", reasoning_content="So.", tool_calls=[call("{}")]), RESULT]
    text = shown(chats("short ids"), messages, tools=TOOLS, parsers=[None, "mistral"])
    assert "[/INST][THINK]\nSo.\n[/THINK]\n\nWait.[TOOL_CALLS]" in text


def test_the_template_for_tools_is_used_only_with_them(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(TEMPLATES["one call"])
    (tmp_path / "chat_template.jinja").write_text(TEMPLATES["plain"])
    chat = chat_with(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=None)
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for tools in (None, TOOLS):
        theirs = reference.apply_chat_template([ASK], tools, add_generation_prompt=True, return_dict=False)
        assert (chat.prompt([ASK], tools=tools), "im_start|>tools" in chat.text(theirs)) == (theirs, bool(tools))


def test_old_reasoning_is_cut_though_its_markers_are_special_tokens(chats):
    chat = chats("last system", "special tokens")
    ids = chat.prompt([ASK, turn("assistant", "<think>Old.</think>Yes <think>"), turn("user", "</think>")])
    assert "Old." not in chat.text(ids)
    assert [ids.count(chat.vocabulary.control_ids[marker]) for marker in ("<think>", "</think>")] == [1, 0]


@pytest.mark.parametrize(
    ("name", "variables", "beginning", "ending"),
    [
        ("tags", {"reasoning_effort": "high"}, "xhigh<", "assistant\n"),
        ("tags", {"reasoning_effort": "minimal"}, "low<", "assistant\n"),
        ("tags", {"reasoning_effort": "none"}, "low<", "<think></think>"),
        ("tags", {"thinking": False}, "<", "<think></think>"),
        ("text arguments", {"enable_thinking": True}, "<", "\n<think>"),
        ("text arguments", {"reasoning_effort": "low"}, "<", "\n<think>"),
        ("text arguments", {"reasoning_effort": "low", "enable_thinking": False}, "<", "\n</think>"),
    ],
)
def test_reasoning_is_switched_in_the_templates_own_terms(chats, name, variables, beginning, ending):
    text = shown(chats(name), [ASK], variables=variables)
    assert (text[: len(beginning)], text[-len(ending) :]) == (beginning, ending)


def test_how_a_prompt_ends(chats):
    def ending(messages, **variables):
        return shown(chats("plain"), messages, variables=variables).rpartition("It")[2]

    begun = [ASK, turn("assistant", "It ")]
    assert ending(begun) == ending(begun, continue_final_message=True, add_generation_prompt=False) == " "
    assert ending(begun, add_generation_prompt=False) == " <|im_end|>"
    new_turn = " <|im_end|><|im_start|>assistant\n"
    assert ending(begun, add_generation_prompt=True) == ending(begun, continue_final_message=False) == new_turn
    assert ending([turn("user", "It ")], continue_final_message=True) == " "
    with pytest.raises(InvalidArgumentError, match="both true"):
        ending(begun, continue_final_message=True, add_generation_prompt=True)


def test_a_clients_own_message_object(chats):
    fields = turn("assistant", None, tool_calls=[call(ARGUMENTS)])
    [messages], _ = as_batch([ASK, ChatCompletionMessage(**fields), RESULT])
    assert chats("tags").prompt(messages) == chats("tags").prompt([ASK, fields, RESULT])
