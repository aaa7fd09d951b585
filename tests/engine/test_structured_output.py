"""Constrained replies, of real SmolLM2 and of tiny models with other tokenizers."""

import json
import re

import jsonschema
import pytest

from support.chats import joined
from support.checkpoints import Recipe, write_checkpoint
from support.tool_calls import CLOCK, WEATHER, with_pattern, with_schema
from tailrace import GenerationConfig, InvalidArgumentError, TurbomindEngineConfig, pipeline
from tailrace.text.chat_format import ChatFormat

QUESTION = "What is the capital of France?"
CITY = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 12},
        "millions": {"type": "integer", "minimum": 1, "maximum": 40},
        "size": {"enum": ["small", "large"]},
    },
    "required": ["city", "millions", "size"],
    "additionalProperties": False,
}


def open_pipeline(folder, device):
    return pipeline(folder, TurbomindEngineConfig(device=device, session_len=512, cache_max_entry_count=64))


@pytest.fixture(scope="module")
def pipe(smollm2):
    with open_pipeline(smollm2, "cpu") as pipe:
        yield pipe


def config(response_format=None, **fields):
    return GenerationConfig(**{"max_new_tokens": 60} | fields, response_format=response_format)


def test_replies_keep_to_their_schemas_and_patterns(smollm2, device):
    patterns = [r"(Paris|Rome), \d{4}", r"[A-Z][a-z]{2,12}( [a-z]{1,8}){0,9}\.?", "巴黎|罗马"]
    configs = [config(with_schema(CITY), temperature=seed * 0.6, random_seed=seed) for seed in range(3)]
    configs += [config(with_pattern(pattern)) for pattern in patterns]
    with open_pipeline(smollm2, device) as pipe:
        *replies, free = pipe([QUESTION] * 7, [*configs, config()])
    assert [reply.finish_reason for reply in replies] == ["stop"] * 6
    for reply in replies[:3]:
        jsonschema.validate(json.loads(reply.text), CITY)
    for reply, pattern in zip(replies[3:], patterns, strict=True):
        assert re.fullmatch(pattern, reply.text)
    assert json.loads(replies[0].text)["city"] == "Paris"
    assert replies[4].text.startswith("The capital of ")
    assert free.text == "The capital of France is Paris."


def test_neighbours_get_the_same_bits(pipe):
    free = config(max_new_tokens=12, temperature=1.0, random_seed=1, output_logits="generation")
    alone = pipe("Describe a river.", free)
    masked, beside = pipe([QUESTION, "Describe a river."], [config({"type": "json_object"}, max_new_tokens=8), free])
    assert masked.text.startswith("{")
    assert beside.token_ids == alone.token_ids
    assert (beside.logits == alone.logits).all()


def test_how_a_constrained_reply_ends(pipe):
    def ask(pattern, **fields):
        reply = pipe(QUESTION, config(with_pattern(pattern), **fields))
        return reply.text, reply.finish_reason

    assert ask("Paris", ignore_eos=True, min_new_tokens=20) == ("Paris", "stop")
    assert ask("Paris, France", stop_words=[","]) == ("Paris", "stop")
    assert ask("(ab){100}", max_new_tokens=2)[1] == "length"
    assert ask("7", bad_token_ids=pipe.tokenizer.encode("7")) == ("", "error")
    with pytest.raises(InvalidArgumentError, match="response_format"):
        ask("(")


def test_a_grammar_that_fails_midway_ends_its_request_alone(pipe):
    # SmolLM2 has no token for this byte.
    failed, other = pipe([QUESTION] * 2, [config(with_pattern(r"Paris\x04")), config(with_pattern("Paris"))])
    assert (failed.finish_reason, failed.error_code, other.text) == ("error", "invalid_request", "Paris")
    assert "response_format cannot be enforced" in failed.error_message


@pytest.mark.parametrize("family", ["internlm2", "glm4"])
def test_a_family_keeps_to_a_pattern_and_calls_a_named_tool(tmp_path, family):
    parameters = CITY | {"properties": CITY["properties"] | {"city": {"enum": ["Paris", "上海"]}}}
    tools = [WEATHER | {"parameters": parameters}, CLOCK]
    write_checkpoint(tmp_path, Recipe(family=family))
    with pipeline(tmp_path, TurbomindEngineConfig(device="cpu", session_len=2048)) as pipe:
        assert re.fullmatch("[a-z]{9}", pipe("a", config(with_pattern("[a-z]{9}"))).text)
        chat = ChatFormat(pipe.chat_template, pipe._runner.vocabulary)
        plan = chat.plan(config(max_new_tokens=200), {}, tools=tools, tool_choice={"name": "get_weather"})
        reading = plan.after(*pipe._runner.encoder.encode(["a"], True, plan.variables))
        reply = joined(reading.new_parser().feed(pipe("a", reading.config, **plan.variables).text, "stop"))
    assert (reply.content, [call.name for call in reply.calls]) == ("", ["get_weather"])
    jsonschema.validate(json.loads(reply.calls[0].arguments), parameters)
