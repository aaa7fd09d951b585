"""Tools in prompts, and grammars, without a model: a reply is any walk through the tokens that the masks allow."""

import json
import random
import re
import subprocess
import sys

import jsonschema
import numpy as np
import pytest
import tokenizers

from support import checkpoint_tokenizers as tiny
from support.text_folders import KINDS, edit_json, text_folder
from support.tool_calls import ARGUMENTS, CALLS, CLOCK, TOOLS, WEATHER, with_pattern, with_schema
from tailrace import GenerationConfig, InvalidArgumentError
from tailrace.text.call_formats import CALL_FORMATS
from tailrace.text.chat_format import ChatFormat
from tailrace.text.grammar import Grammar
from tailrace.text.prompts import PromptEncoder
from tailrace.text.reply import ReplyText
from tailrace.text.template_config import choose_template
from tailrace.text.token_masks import TokenMasks
from tailrace.text.vocabulary import load_vocabulary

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
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>"]
MARKERS += ["</arg_value>", "<|python_tag|>", "<|assistant|>", "<|action_start|>", "<|plugin|>", "<|action_end|>"]


class Chat:
    def __init__(self, folder, family="llama"):
        self.vocabulary = load_vocabulary(folder)
        self.template = choose_template(None, family, self.vocabulary)
        self.width = self.vocabulary.codec.size + 5
        self.end = self.vocabulary.eos_id

    def plan(self, parsers=(), response_format=None, variables=None, **request):
        config = GenerationConfig(response_format=response_format)
        return ChatFormat(self.template, self.vocabulary, *parsers).plan(config, variables or {}, **request)

    def prompt(self, messages, **request):
        [ids] = PromptEncoder(self.vocabulary, self.template).encode([messages], True, self.plan(**request).variables)
        return ids

    def masks(self, grammar):
        return TokenMasks(grammar, self.vocabulary, self.width, [self.end])

    def answer_masks(self, response_format):
        grammar = Grammar("response_format", self.vocabulary.control_ids)
        return self.masks(grammar.finish(grammar.answer(response_format)))

    def allowed(self, masks):
        assert len(masks.mask) == -(-self.width // 32) * 4
        return np.unpackbits(np.frombuffer(masks.mask, np.uint8), count=self.width, bitorder="little").nonzero()[0]

    def walk(self, masks, seed):
        masks, ids, choose = masks.fork(), [], random.Random(seed).choice
        while (token := int(choose(self.allowed(masks)))) != self.end:
            ids.append(token)
            if not masks.advance(token):
                break
        return ids

    def accepts(self, plan, text):
        masks = self.masks(plan.config.grammar)
        goes_on = True
        for token in self.vocabulary.encode([text])[0]:
            if not goes_on or token not in self.allowed(masks):
                return False
            goes_on = masks.advance(token)
        return not goes_on or self.end in self.allowed(masks)

    def read(self, plan, ids):
        text = ReplyText(self.vocabulary, kept_ids=plan.config.kept_ids).add(ids, last=True)
        return plan.new_parser().add(text, last=True)


@pytest.fixture(scope="module")
def chat(request):
    return Chat(text_folder(request.param, request), KINDS[request.param][0])


@pytest.fixture(scope="module", params=["text", "ordinary tokens", "special tokens"])
def marked(request, tmp_path_factory):
    """Families differ in what their markers are made of."""
    folder = tmp_path_factory.mktemp("marked")
    tiny.write_byte_level(folder)
    model = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    if request.param != "text":
        (model.add_tokens if request.param == "ordinary tokens" else model.add_special_tokens)(MARKERS)
    model.save(str(folder / "tokenizer.json"))
    return Chat(folder)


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


@pytest.mark.parametrize(
    ("ending", "tool_call_parser", "thought"),
    [
        ("", None, False),
        ("{# <tool_call> </think> #}", "qwen", False),
        ("{# <tool_call><function= #}<think>\n", "qwen3coder", True),
        ("{# <tool_call><arg_key> #}<think>{% if not enable_thinking %}</think>{% endif %}", "glm47", False),
        ("{# ipython #}", "llama3", False),
    ],
)
def test_parsers_are_chosen_from_the_template(tmp_path, ending, tool_call_parser, thought):
    tiny.write_byte_level(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=tiny.CHATML + ending)
    chat = Chat(tmp_path)
    assert ChatFormat(chat.template, chat.vocabulary).tool_call_parser == tool_call_parser
    assert chat.plan().new_parser().add("Hm", last=True).reasoning == "Hm" * thought
    thinking = chat.plan(variables={"enable_thinking": True}).new_parser()
    assert thinking.in_reasoning == ("<think>" in ending)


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
        ({"parsers": ["hermes"]}, "--tool-call-parser"),
    ],
)
def test_bad_tools_say_why(chat, fields, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        chat.plan(**fields)


def test_llguidance_is_imported_only_when_used():
    script = "import sys, tailrace._runner, tailrace.text.chat_format; sys.exit('llguidance' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
