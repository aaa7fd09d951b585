"""Tools in prompts, and grammars, without a model: a reply is any walk through the tokens that the masks allow."""

import json
import re
import subprocess
import sys

import jsonschema
import pytest

from support import checkpoint_tokenizers as tiny
from support.chats import Chat, chat_with
from support.text_folders import KINDS, text_folder
from support.tool_calls import ARGUMENTS, CALLS, CLOCK, TOOLS, WEATHER, with_pattern, with_schema
from tailrace import InvalidArgumentError
from tailrace.text.call_formats import CALL_FORMATS
from tailrace.text.chat_format import ChatFormat

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"enum": ["上海", "Oslo", "7"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 30},
        "flags": {"type": "array", "items": {"$ref": "#/$defs/flag"}, "maxItems": 2},
    },
    "required": ["city", "flags"],
    "additionalProperties": False,
    "$defs": {"flag": {"type": ["boolean", "null"]}},
}


@pytest.fixture(scope="module")
def chat(request):
    return Chat(text_folder(request.param, request), KINDS[request.param][0])


@pytest.fixture(scope="module", params=["text", "ordinary tokens", "special tokens"])
def marked(request, tmp_path_factory):
    """Families differ in what their markers are made of."""
    return chat_with(tmp_path_factory.mktemp("marked"), markers=request.param)


@pytest.mark.parametrize("chat", KINDS, indirect=True)
def test_every_tokenizer_keeps_to_schemas_and_patterns(chat):
    pattern = r"[A-Z]\w{1,3} (é|中|🌊)+/\d?(<\|im_end\|>|</s>|<\|user\|>)"
    of_schema, of_pattern = map(chat.answer_masks, (with_schema(SCHEMA), with_pattern(pattern)))
    for seed in range(8):
        jsonschema.validate(json.loads(chat.vocabulary.to_bytes(chat.walk(of_schema, seed), True)), SCHEMA)
        assert re.fullmatch(pattern, chat.vocabulary.to_bytes(chat.walk(of_pattern, seed), True).decode())


@pytest.mark.parametrize("name", CALLS)
def test_a_forced_call_is_always_a_valid_one(marked, name):
    tools = [{"name": "forecast", "parameters": SCHEMA}, CLOCK]
    for choice, names in (("required", {"forecast", "get_time"}), ({"function": {"name": "forecast"}}, {"forecast"})):
        plan = marked.plan([name], tools=tools, tool_choice=choice)
        masks = marked.masks(plan.config.grammar)
        replies = [marked.read(plan, marked.walk(masks, seed)) for seed in range(12)]
        assert all(reply.calls and not reply.content for reply in replies)
        assert (max(len(reply.calls) for reply in replies) > 1) == (choice == "required")
        assert {call.name for reply in replies for call in reply.calls} == names
        for call in (call for reply in replies for call in reply.calls):
            jsonschema.validate(json.loads(call.arguments), SCHEMA if call.name == "forecast" else {"const": {}})


@pytest.mark.parametrize("name", CALLS)
def test_a_grammar_leaves_reasoning_free_and_takes_the_models_own_call(marked, name):
    call = CALLS[name].removeprefix(CALL_FORMATS[name].opener if CALL_FORMATS[name].opens_bare else "")
    plan = marked.plan([name, "default"], tools=TOOLS, tool_choice="required")
    text = f"<think>\nRain? {{ <b>\n</think>\n\n{call}"
    assert marked.accepts(plan, text)
    assert not marked.accepts(plan, text.replace("3", "x"))
    assert not marked.accepts(plan, "<think>So</think>\nYes")
    reply = marked.read(plan, marked.vocabulary.encode([text])[0])
    assert (reply.reasoning, reply.content, reply.calls[0].arguments) == ("Rain? { <b>", "", ARGUMENTS)

    either = marked.plan([name, "deepseek-v3"], with_pattern("yes|no"), tools=TOOLS)
    texts = (call, "no", "<think>Hm</think>\nyes", "maybe")
    assert [marked.accepts(either, text) for text in texts] == [True, True, True, False]


@pytest.mark.parametrize("name", CALLS)
def test_a_strict_tool_is_enforced_though_the_model_may_choose(marked, name):
    call, form = CALLS[name], CALL_FORMATS[name]
    plan = marked.plan([name, "qwen3"], tools=[WEATHER | {"strict": True}, CLOCK])
    wrong = call.replace("3", '"x"')
    free = form.opener * form.opens_bare + form.write([("get_time", {"any": "thing"})])
    for text in (
        "Just {text}, <b> [1].",
        f"<think>{form.head('get_weather')} x</think>\nLet me look.\n{call}\nand\n{call}",
        free,
    ):
        assert marked.accepts(plan, text), text
    assert marked.reply(plan, f"Let me look.\n{call}{free}")[1:] == (
        "Let me look.",
        [("get_weather", ARGUMENTS), ("get_time", '{"any": "thing"}')],
    )
    assert not marked.accepts(plan, f"So:\n{wrong}")
    assert not marked.accepts(plan, call.replace("city", "town"))
    # Whatever spelling gets past the grammar, it is no call.
    others = [text.replace("3", '"x"') for text in CALLS.values()]
    others += [text.removeprefix(each.opener) for text in others for each in CALL_FORMATS.values()]
    for text in {lead + other for other in others for lead in ("", "So:\n", "```\n", f"{call}\n")}:
        if any('"x"' in arguments for _, arguments in marked.reply(plan, text).calls):
            assert not marked.accepts(plan, text), text
            assert not marked.accepts(plan, text, spelled=True), text
    if form.head_tells:
        assert marked.accepts(plan, bare := call.removeprefix(form.opener + form.before))
        assert marked.reply(plan, bare).calls == [("get_weather", ARGUMENTS)]


def test_allowed_tools_are_all_shown_but_only_some_are_called(marked):
    def choice(mode):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [{"name": "get_time"}]}}

    prompt = marked.text(marked.prompt("Hi", tools=TOOLS, tool_choice=choice("auto")))
    assert prompt == marked.text(marked.prompt("Hi", tools=TOOLS))
    assert marked.reply(marked.plan(tools=TOOLS, tool_choice=choice("auto")), CALLS["qwen"]).calls == []
    forced = marked.plan(tools=TOOLS, tool_choice=choice("required"))
    texts = (CALLS["qwen"], CALL_FORMATS["qwen"].write([("get_time", {})]))
    assert [marked.accepts(forced, text) for text in texts] == [False, True]


def test_an_answer_that_looks_like_a_call_stays_the_answer(marked):
    text = '{"name": "get_time", "arguments": {"a": "<function=get_time></function>"}}'
    plan = marked.plan(["qwen"], {"type": "json_object"}, tools=TOOLS)
    assert marked.accepts(plan, text)
    assert marked.reply(plan, text) == ("", text, [])


@pytest.mark.parametrize(
    "response_format",
    [
        {"type": "choice", "choice": ["yes", "yes (é)", 'n"o']},
        {"type": "grammar", "grammar": 'start: "yes" MORE? | "n\\"o" // %json\nMORE: " (é)"'},
        {"type": "grammar", "grammar": 'root ::= "yes" more? | "n\\"o"\nmore ::= " (é)"'},
    ],
)
def test_choices_and_grammars(marked, response_format):
    masks = marked.answer_masks(response_format)
    assert {marked.text(marked.walk(masks, seed)) for seed in range(20)} == {"yes", "yes (é)", 'n"o'}


def test_vllms_names_for_parsers(marked):
    text = f"<think>So</think>Yes{CALLS['qwen']}"
    plan = marked.plan(["hermes", "qwen3"], tools=TOOLS)
    assert marked.reply(plan, text) == ("So", "Yes", [("get_weather", ARGUMENTS)])
    assert marked.reply(plan, "Yes") == ("", "Yes", [])
    for name, ours in (("llama3_json", "llama3"), ("qwen3_coder", "qwen3coder"), ("qwen3_xml", "qwen3coder")):
        assert marked.accepts(
            marked.plan([name], tools=TOOLS, tool_choice="required"), CALLS[ours].removeprefix("<|python_tag|>")
        )


def said(*texts):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(texts)]


@pytest.mark.parametrize("markers", ["text", "special tokens"])
@pytest.mark.parametrize("parsers", [(), (None, "deepseek-r1")])
def test_where_a_reply_begins_follows_from_its_prompt(tmp_path, markers, parsers):
    chat = chat_with(tmp_path, tiny.CHATML.replace("assistant\n", "assistant\n<think>\n"), markers)
    thinking = [said("Capital?"), said("Capital?", "<think>\nIt is"), said("</think>", "Yes", "</think>")]
    answering = [
        said("Capital?", "The capital is"),
        said("<think>", "<think>So</think>It is"),
        said("A", "A <think> is"),
    ]
    for messages in thinking + answering:
        thinks = messages in thinking
        reply = chat.reply(chat.plan(parsers, messages=messages), " Paris.")
        assert (reply.reasoning, reply.content) == (
            (" " * (len(messages) == 2) + "Paris.", "") if thinks else ("", " Paris.")
        )
        plan = chat.plan(parsers, with_pattern("yes"), messages=messages)
        assert (chat.accepts(plan, "Hm</think>yes"), chat.accepts(plan, "yes")) == (thinks, not thinks)
    new_turn = chat.plan(parsers, variables={"add_generation_prompt": True}, messages=answering[0])
    assert chat.reply(new_turn, "Hm").reasoning == "Hm"


def test_reasoning_tokens_of_which_the_template_knows_nothing(tmp_path):
    chat = chat_with(tmp_path, markers="special tokens")
    assert chat.reply(chat.plan(), "[THINK]So[/THINK]Yes") == ("So", "Yes", [])


@pytest.mark.parametrize(
    ("ending", "tool_call_parser", "thought"),
    [
        ("", None, False),
        ("{# <tool_call> </think> #}", "qwen", False),
        ("{# <tool_call><function= #}<think>\n", "qwen3coder", True),
        ("{# <tool_call><arg_key> #}<think>{% if not enable_thinking %}</think>{% endif %}", "glm47", False),
        ("{# <tool_call><arg_key></arg_key>\n<arg_value> #}", "glm45", False),
        ("{# ipython #}", "llama3", False),
        ("{# [TOOL_CALLS] #}", "mistral-list", False),
        ("{# <minimax:tool_call> #}<think>\n", "minimax-m2", True),
        ("{# <|tool_call_begin|> #}", "kimi-k2", False),
        ("{# <｜tool▁call▁begin｜> #}", "deepseek-v31", False),
        ("{# <｜tool▁call▁begin｜> ```json #}<think>\n", "deepseek-v3", True),
        ("{# <|/tool|> #}", "phi4-mini", False),
        ("{# <|action_start|>\n<|action_end|> #}<think>", "intern-s1", True),
        ("{# <|tool_call> #}<|channel>thought\n", "gemma4", True),
        ("{# [TOOL_CALLS][ARGS] #}[THINK]", "mistral", True),
    ],
)
def test_parsers_are_chosen_from_the_template(tmp_path, ending, tool_call_parser, thought):
    chat = chat_with(tmp_path, tiny.CHATML + ending, "ordinary tokens")
    assert ChatFormat(chat.template, chat.vocabulary).tool_call_parser == tool_call_parser
    assert chat.reply(chat.plan(), "Hm").reasoning == "Hm" * thought
    assert chat.reply(chat.plan(variables={"enable_thinking": True}), "Hm").reasoning == "Hm" * (
        thought or "<think>" in ending
    )


def conversation(text, arguments=ARGUMENTS):
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": text, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": text or "22"},
    ]


@pytest.mark.parametrize("chat", ["internlm2"], indirect=True)
def test_internlm2_lays_tools_out_as_its_authors_do(chat):
    ids = chat.prompt(conversation("Wait."), tools=TOOLS)
    assert chat.vocabulary.to_bytes(ids, False).decode() == (
        "<s><|im_start|>system\nBe brief.<|im_end|>\n"
        f"<|im_start|>system name=<|plugin|>\n{json.dumps([WEATHER, CLOCK], indent=4)}<|im_end|>\n"
        f"<|im_start|>user\nRain?<|im_end|>\n<|im_start|>assistant\nWait.{CALLS['internlm']}<|im_end|>\n"
        "<|im_start|>environment name=<|plugin|>\nWait.<|im_end|>\n<|im_start|>assistant\n"
    )
    assert ids.count(chat.vocabulary.control_ids["<|plugin|>"]) == 3


@pytest.mark.parametrize("chat", ["glm4"], indirect=True)
@pytest.mark.parametrize("text", [None, "Wait."])
def test_glm4_lays_tools_out_as_its_authors_do(chat, text):
    found = chat.vocabulary.to_bytes(chat.prompt(conversation(text), tools=TOOLS[:1]), False).decode()
    assert found.startswith("[gMASK]<sop><|system|>\n你是一个名为 ChatGLM 的人工智能助手。")
    said = f"<|assistant|>\n{text}" if text else ""
    assert found.partition("\n\n")[2] == (
        f"# 可用工具\n\n## get_weather\n\n{json.dumps(WEATHER, indent=4)}\n"
        "在调用上述函数时，请使用 Json 格式表示调用的参数。"
        f"<|system|>\nBe brief.<|user|>\nRain?{said}{CALLS['glm4']}<|observation|>\n{text or 22}<|assistant|>"
    )


@pytest.mark.parametrize("chat", ["internlm2", "glm4", "published-internlm2", "published-glm4"], indirect=True)
def test_tools_calls_and_results_never_yield_a_special_id(chat):
    def controls(text):
        escaped = json.dumps({text: text}).replace("<", "\\u003c")
        messages = conversation(text, escaped) + conversation(text, json.dumps(escaped))[1:]
        ids = chat.prompt(messages, tools=[WEATHER | {"description": text}])
        return [token for token in ids if token in chat.vocabulary.control_ids.values()]

    assert controls("".join(chat.vocabulary.control_ids)) == controls("plain")


def nested(levels):
    return {"items": nested(levels - 1)} if levels else {}


@pytest.mark.parametrize("chat", ["glm4"], indirect=True)
@pytest.mark.parametrize(
    ("response_format", "cause"),
    [
        ({"type": "yaml"}, "set it to"),
        ({"type": "json_schema", "json_schema": {"name": "a"}}, "set it to"),
        (with_schema({"type": "text"}), "Invalid type: text"),
        (with_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (with_schema({"$ref": "#/$defs/absent"}), "does not exist"),
        (with_schema({"$ref": "#"}), "nothing .* matches"),
        (with_schema({"const": {1}}), "not JSON"),
        (with_schema({"const": "\ud800"}), "surrogate"),
        (with_schema({"description": "a" * 300_000}), "limit is 262144"),
        (with_schema(nested(64)), "65 levels .* limit is 64"),
        (with_pattern("("), "unclosed group"),
        (with_pattern("a\\"), "backslash"),
        (with_pattern("(?=a)"), "look-around"),
        (with_pattern("a" * 20_000), "limit is 16384"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_format_says_why(chat, response_format, cause):
    with pytest.raises(InvalidArgumentError, match=f"^response_format .*{cause}"):
        chat.answer_masks(response_format)


@pytest.mark.parametrize("chat", ["glm4"], indirect=True)
def test_the_longest_chain_of_references_compiles(chat):
    links = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(7500)} | {"7500": {"type": "null"}}
    masks = chat.answer_masks(with_schema({"$ref": "#/$defs/0", "$defs": links}))
    assert chat.vocabulary.to_bytes(chat.walk(masks, 0), True) == b"null"


@pytest.mark.parametrize("chat", ["glm4"], indirect=True)
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [CLOCK, CLOCK]}, "two functions named"),
        ({"tools": [{"name": "a b"}]}, r"tools\[0\] has the name"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] is"),
        ({"tools": [CLOCK] * 513}, "at most 512"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice is 'any'"),
        ({"tools": TOOLS, "tool_choice": {"name": "other"}}, "not among"),
        ({"parsers": ["homer"]}, "--tool-call-parser"),
    ],
)
def test_bad_tools_say_why(chat, fields, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        chat.plan(**fields)


def test_llguidance_is_imported_only_when_used():
    script = "import sys, tailrace._runtime.runner, tailrace.text.chat_format; sys.exit('llguidance' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
