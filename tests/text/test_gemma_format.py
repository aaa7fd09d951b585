"""Gemma 4's calls, which are not JSON, and its turns, which go on after a tool's result."""

import json

import jsonschema
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from support import checkpoint_tokenizers as tiny
from support.chats import chat_with
from support.text_folders import edit_json
from support.tool_calls import ARGUMENTS, CALLS, TOOLS, with_pattern
from tailrace import InvalidArgumentError, Tokenizer
from tailrace.text.call_formats import CALL_FORMATS

GEMMA, ASK = CALL_FORMATS["gemma4"], {"role": "user", "content": "Rain?"}
THINKS = {"enable_thinking": True}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return chat_with(tmp_path_factory.mktemp("gemma"), tiny.CHATML + "{# <|tool_call><channel|> #}", "special tokens")


@pytest.fixture(scope="module")
def published(tmp_path_factory, shared_checkpoints):
    source = (shared_checkpoints / "gemma-4-31B-it" / "chat_template.jinja").read_text()
    return chat_with(tmp_path_factory.mktemp("published"), source, "special tokens")


def exchange(arguments, **fields):
    call = {"id": "1", "type": "function", "function": {"name": "get_weather", "arguments": arguments}}
    result = {"role": "tool", "tool_call_id": "1", "content": "wet"}
    return [ASK, {"role": "assistant", "tool_calls": [call], **fields}, result]


KEYS = st.sampled_from(["a", "B", "c d", "$ref", "a=b", "上"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | st.text('a"\\\n,:{}<é', max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=40)
@given(arguments=st.dictionaries(KEYS, VALUES, max_size=3))
def test_we_read_and_write_calls_as_the_published_template_writes_them(published, arguments):
    reference = transformers.utils.chat_template_utils.render_jinja_template
    [theirs], _ = reference([exchange(arguments)], chat_template=published.vocabulary.settings.templates["default"])
    call = GEMMA.write([("get_weather", arguments)])
    assert f"model\n{call}<|tool_response>" in theirs
    [(_, read)] = published.reply(published.plan(tools=TOOLS), call).calls
    assert json.loads(read) == arguments


@pytest.mark.parametrize("thinks", [False, True])
def test_the_turn_goes_on_after_a_result(published, thinks):
    messages = exchange(ARGUMENTS, content="Wait.", reasoning_content="So.")
    request = {"messages": messages, "tools": TOOLS, "variables": {"enable_thinking": thinks}}
    assert published.text(published.prompt(**request)).endswith(
        f"<|turn>model\n<|channel>thought\nSo.\n<channel|>Wait.{CALLS['gemma4']}<|tool_response>"
        'response:get_weather{value:<|"|>wet<|"|>}<tool_response|>' + "<|channel>thought\n" * thinks
    )
    written = "Wet.\n<channel|>Yes." if thinks else "<|channel>thought\n<channel|>Yes."
    assert published.reply(published.plan(**request), written) == ("Wet." * thinks, "Yes.", [])


def test_reasoning_is_off_unless_asked_for_and_stays_free(published):
    thought = "<|channel>thought\nHm.\n<channel|>yes"
    for variables in ({}, THINKS):
        plan = published.plan((), with_pattern("yes"), variables=variables)
        assert (published.accepts(plan, thought), published.accepts(plan, "no")) == (bool(variables), False)
    assert published.reply(plan, thought) == ("Hm.", "yes", [])


def test_a_quote_that_the_model_spells_out_is_text(chat):
    before, after = CALLS["gemma4"].split("上海 42")
    ids = [token for row in chat.vocabulary.encode([before, *'<|"|><tool_call|>', after]) for token in row]
    plan = chat.plan(tools=TOOLS, tool_choice="required")
    assert chat.takes(chat.masks(plan.config.grammar), ids)
    assert json.loads(chat.read(plan, ids).calls[0].arguments) == {"city": '<|"|><tool_call|>', "days": 3}


FLAG, NONE = {"type": "boolean"}, {"additionalProperties": False}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}}}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({}, [{"a": [1, "x", None]}, "x"], []),
        ({"$ref": "#/$defs/tree"}, [{"kids": [{"kids": [{}]}]}], [{"kids": [{"kids": [1]}]}]),
        (
            {"type": "object", "properties": dict.fromkeys(("c", "B", "a", "x:y"), FLAG), "required": ["B"]} | NONE,
            [{"B": True}, {"a": True, "B": True, "c": False, "x:y": True}],
            [{}, {"a": True, "c": True}, {"B": True, "d": True}],
        ),
        (
            {"type": "object", "properties": {"ab": {"type": "null"}, "no": False}, "additionalProperties": FLAG},
            [{}, {"a": True, "abc": True}, {"ab": None, "b": True}],
            [{"ab": True}, {"no": True}, {"b": 1}],
        ),
        ({"type": "object", "minProperties": 1, "maxProperties": 2}, [{"a": 1, "b": 2}], [{}, dict.fromkeys("abc")]),
        ({"type": "array", "items": FLAG, "minItems": 2, "maxItems": 3}, [[True] * 3], [[True], [True] * 4, [1, 1]]),
        ({"type": "array", "prefixItems": [FLAG, {"const": "a"}], "items": False}, [[], [True, "a"]], [[True, "b"]]),
        ({"type": "array", "items": False}, [[]], [[1]]),
        ({"enum": [{"b": "", "a": [1]}, "1", 1]}, [{"a": [1], "b": ""}, "1", 1], [2]),
        ({"type": ["integer", "string"], "multipleOf": 5, "maximum": 10, "maxLength": 1}, [10, ""], [15, 7, "ab"]),
        ({"oneOf": [{"const": "a"}, {"const": "b"}, FLAG]}, ["a", True], ["c"]),
    ],
)
def test_the_grammar_allows_what_the_schema_does(chat, schema, good, bad):
    whole = {"properties": {"a": schema}, "required": ["a"], "$defs": {"tree": TREE | NONE}}
    plan = chat.plan(tools=[{"name": "f", "parameters": whole}], tool_choice={"name": "f"})
    accepted = [chat.accepts(plan, GEMMA.write([("f", {"a": value})])) for value in good + bad]
    assert accepted == [True] * len(good) + [False] * len(bad)
    for seed in range(4 * bool(bad) * ("minProperties" not in schema)):  # A walk through any value may never end.
        [call] = chat.read(plan, chat.walk(chat.masks(plan.config.grammar), seed)).calls
        jsonschema.validate(json.loads(call.arguments), whole)


def test_what_the_grammar_cannot_keep_to_is_refused(chat):
    for more in ({"minProperties": 2}, {"patternProperties": {"a": {}}, "properties": {"b": {}}}, {"if": {}}):
        with pytest.raises(InvalidArgumentError, match=f"cannot be enforced: it has {next(iter(more))}"):
            chat.plan(tools=[{"name": "f", "parameters": more}], tool_choice="required")


@pytest.mark.parametrize(("fields", "count"), [({}, 1), ({"add_bos_token": False}, 0)])
def test_raw_text_gets_the_bos_that_some_of_gemma_s_tokenizers_lack(tmp_path, fields, count):
    tiny.write_byte_level(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="GemmaTokenizer", bos_token="<|im_start|>", **fields)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("A river").count(tokenizer.bos_token_id) == count
    assert tokenizer.encode("<|im_start|>A river").count(tokenizer.bos_token_id) == 1
