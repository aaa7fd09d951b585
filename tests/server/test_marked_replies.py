"""gpt-oss and Gemma 4 mark their replies with special tokens, so every route and the pipeline must read those."""

import functools
import json
import re
from typing import NamedTuple
from unittest import mock

import pytest

from support.chats import add_markers
from support.round_trips import ROUTES
from support.scripted import scripted, strict, write_model
from support.servers import MODEL, said
from support.tool_calls import ARGUMENTS, CALLS, TOOLS, with_pattern
from tailrace import GenerationConfig
from tailrace.cli import chat as console

NEXT = "<|end|><|start|>assistant"
THINKS = {"enable_thinking": True}


class Family(NamedTuple):
    folder: str
    thought: str
    text: str  # What stands before an answer.
    preamble: str
    call: str
    stops: tuple
    # Tokens that lead a random model out of its reasoning.
    leads: tuple


FAMILIES = {
    "gpt-oss": Family(
        "gpt-oss-20b",
        f"<|channel|>analysis<|message|>Two steps.{NEXT}",
        "<|channel|>final<|message|>",
        f"<|channel|>commentary<|message|>Let me look.{NEXT}",
        f"<|channel|>commentary to=functions.get_weather <|constrain|>json<|message|>{ARGUMENTS}",
        ("<|return|>", "<|call|>"),
        ("<|end|>",),
    ),
    "gemma4": Family(
        "gemma-4-31B-it",
        "<|channel>thought\nTwo steps.\n<channel|>",
        "",
        "Let me look.",
        CALLS["gemma4"],
        ("<turn|>", "<|tool_response>"),
        ("<channel|>",),
    ),
}


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, tmp_path_factory, shared_checkpoints):
    family = FAMILIES[request.param]
    template = (shared_checkpoints / family.folder / "chat_template.jinja").read_text()
    with scripted(add_markers(write_model(tmp_path_factory.mktemp("model")), template)) as server:
        server.clients, server.family = (strict(server.openai()), strict(server.anthropic())), family
        yield server


@pytest.fixture
def server(served):
    served.script.reads, served.script.text = False, f"{served.family.thought}{served.family.text}It rains."
    return served


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat", "anthropic", "responses", "previous_response_id"])
def test_a_reply_sent_back_is_in_the_next_prompt(server, route, stream):
    family = server.family
    call = family.call.replace("get_weather", "read").replace("city", "path")
    server.script.text = family.thought + family.preamble + call
    with mock.patch.dict(server.pipe.chat_template._settings.named_tokens, THINKS):
        ROUTES[route](server, stream)
    turn = server.script.prompt.partition("Hello")[2]
    assert re.search(r"Two steps\..*Let me look\..*read.*上海 42.*read.*\bok\b", turn, re.DOTALL), turn


@pytest.mark.parametrize("stream", [False, True])
def test_the_clients_get_reasoning_and_answer_apart(server, stream):
    openai, anthropic = server.clients
    fields = {"model": MODEL, "messages": said(), "reasoning_effort": "low", "stop": ["s"]}
    if stream:
        with openai.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
            completion = events.get_final_completion()
    else:
        completion = openai.chat.completions.create(**fields)
    message, usage = completion.choices[0].message, completion.usage
    assert (message.reasoning_content, message.content) == ("Two steps.", "It rain")
    answer = usage.completion_tokens - usage.completion_tokens_details.reasoning_tokens
    assert abs(answer - len(server.pipe.tokenizer.encode("It rain"))) <= 1
    response = openai.responses.create(model=MODEL, input="Hello", reasoning={"effort": "low"})
    assert (response.output[0].content[0].text, response.output_text) == ("Two steps.", "It rains.")
    blocks = anthropic.messages.create(model=MODEL, messages=said(), max_tokens=99, thinking={"type": "adaptive"})
    assert (blocks.content[0].thinking, blocks.content[1].text) == ("Two steps.", "It rains.")


def test_an_interactive_session_keeps_only_the_answers(server):
    server.script.text = f"{server.family.thought * bool(server.family.text)}{server.family.text}It rains."
    for _ in range(2):
        assert (
            server.answer("/v1/chat/interactive", prompt="Hi", session_id=7, interactive_mode=True)["text"]
            == "It rains."
        )
    assert "It rains." in server.script.prompt and "Two steps" not in server.script.prompt


def test_the_pipeline_reads_its_replies(server):
    pipe, family = server.pipe, server.family
    whole = pipe("Hello", **THINKS)
    assert (whole.reasoning_content, whole.text, whole.tool_calls) == ("Two steps.", "It rains.", None)
    raw = pipe("Hello", GenerationConfig(skip_special_tokens=False), **THINKS)
    assert (raw.text, raw.reasoning_content) == (server.script.text, None)
    assert pipe.chat("Hello", **THINKS).history == [("Hello", "It rains.")]

    server.script.text = family.thought + family.call
    first, *rest = pipe.stream_infer("Hello", tools=TOOLS, **THINKS)
    assert rest[-1].finish_reason == "stop" and not any(item.tool_calls for item in rest[:-1])
    for item in rest:
        first.extend(item)
    assert (first.reasoning_content, first.text) == ("Two steps.", "")
    assert [call["function"] for call in first.tool_calls] == [{"name": "get_weather", "arguments": ARGUMENTS}]
    turn = {"role": "assistant", "reasoning_content": first.reasoning_content, "tool_calls": first.tool_calls}
    again = pipe([*said(), turn, {"role": "tool", "content": "wet"}], tools=TOOLS, **THINKS)
    assert "上海 42" in pipe.tokenizer.decode(again.prompt_token_ids)


def test_what_the_parser_holds_comes_before_a_stream_s_empty_last_item(server):
    server.script.text = f"{server.family.text}Yes <|tool" if not server.family.text else " to"
    *items, last = server.pipe.stream_infer("Hello", tools=TOOLS)
    assert ("".join(item.text for item in items), last.text) == (server.script.text, "")


def test_the_console_keeps_reasoning_off_standard_output(server, capsys):
    with mock.patch.object(server.pipe, "chat", functools.partial(server.pipe.chat, **THINKS)):
        assert console._answer(server.pipe, server.pipe.session(), "Hello")
    assert tuple(capsys.readouterr()) == ("It rains.\n", "Two steps.\n\n")


def test_a_real_reply_stops_at_the_format_s_tokens_and_keeps_to_its_grammar(server):
    server.script.text, pipe, ids = None, server.pipe, server.pipe._runner.vocabulary.control_ids
    for word in (*server.family.stops, *server.family.leads):
        response = pipe("Hello", GenerationConfig(max_new_tokens=2, logit_bias={ids[word]: 100}))
        assert response.finish_reason == ("stop" if word in server.family.stops else "length")
    bias = {ids[word]: 100 for word in server.family.leads}
    for seed in range(3):
        config = GenerationConfig(response_format=with_pattern("yes|no"), logit_bias=bias, top_k=0, random_seed=seed)
        config.do_sample = True
        assert pipe("Hello", config, **THINKS).text in ("yes", "no")
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"enum": ["x"]}}}}}]
    fields = {"messages": said(), "tools": tools, "tool_choice": {"function": {"name": "f"}, "type": "function"}}
    [choice] = server.answer("/v1/chat/completions", **fields, logit_bias=bias, **THINKS)["choices"]
    assert json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"]) in ({}, {"a": "x"})
