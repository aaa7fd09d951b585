"""Each protocol, read by its own client, says what the pipeline does."""

import dataclasses
import json
import re
import time

import pytest

from support.checkpoints import Recipe, reference_model, write_checkpoint
from support.servers import MODEL, said, threaded
from support.text_folders import edit_json
from tailrace import APIClient, GenerationConfig

GREEDY = {"temperature": 0, "ignore_eos": True}
TEMPLATE = (
    "{% if tools %}Answer in <tool_call>: {{ tools | tojson }}{% endif %}{{ greeting }}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    "{% if enable_thinking is false %}<think></think>{% endif %}"
)
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Oslo", "北京"]}}, "required": ["city"]}
SCHEMA["additionalProperties"] = False
TOOL = {"name": "weather", "description": "Today's", "parameters": SCHEMA}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
SCRIPT = f"<think>Two cities.</think>Let me look.{CALL % 'Oslo'}\n{CALL % '北京'}"
CITIES = [{"city": "Oslo"}, {"city": "北京"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("llama"), Recipe())
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE)
    with threaded(folder) as served:
        yield served


@pytest.fixture
def prompts(server, monkeypatch):
    """Makes the model say SCRIPT. Gives the text of each prompt that it then reads."""
    runner, seen = server.pipe._runner, []
    generations, forced = (
        runner.generations,
        {"type": "regex_schema", "regex_schema": re.sub(r"([{}.])", r"\\\1", SCRIPT)},
    )

    def scripted(prompts, configs, **keywords):
        seen.append(server.pipe.tokenizer.decode(prompts[0], skip_special_tokens=False))
        return generations(prompts, [dataclasses.replace(each, response_format=forced) for each in configs], **keywords)

    monkeypatch.setattr(runner, "generations", scripted)
    return seen


def expected(server, prompt, count, templated=True, **fields):
    config = GenerationConfig(max_new_tokens=count, ignore_eos=True, **fields)
    return server.pipe(prompt, config, do_preprocess=templated)


def test_chat_whole_and_streamed(server):
    wanted, client = expected(server, said(), 70), server.openai()
    fields = {"model": MODEL, "messages": said(), "max_tokens": 70, "extra_body": GREEDY}
    whole = client.chat.completions.create(**fields)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (wanted.text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (wanted.input_token_len, 70)
    *chunks, last = client.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == wanted.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert client.models.retrieve(MODEL).id == client.models.list().data[0].id == MODEL


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0.7, "top_k": 0, "min_p": 0.01},
        {"presence_penalty": 2.0, "frequency_penalty": -1.5, "repetition_penalty": 1.4},
        {"repetition_penalty": 1e7},
        {"logit_bias": {70: 9.0, 71: -100.0}},
    ],
)
def test_choices_follow_their_seeds(server, fields):
    wanted = [expected(server, said(), 30, random_seed=5 + i, do_sample=True, **fields).text for i in range(3)]
    assert len(set(wanted)) == 3
    request = {"messages": said(), "max_tokens": 30, "ignore_eos": True, "n": 3, "seed": 5, **fields}
    whole = server.answer("/v1/chat/completions", **request)
    assert [choice["message"]["content"] for choice in whole["choices"]] == wanted
    assert whole["usage"]["completion_tokens"] == 90
    deltas = [chunk["choices"][0] for chunk in server.answer("/v1/chat/completions", stream=True, **request)]
    assert ["".join(d["delta"]["content"] for d in deltas if d["index"] == i) for i in range(3)] == wanted


def test_chat_logprobs_and_their_bytes(server):
    wanted = expected(server, said(), 20, logprobs=3)
    fields = {"model": MODEL, "messages": said(), "max_tokens": 20, "logprobs": True, "top_logprobs": 3}
    create = server.openai().chat.completions.create
    entries = create(**fields, extra_body=GREEDY).choices[0].logprobs.content
    assert [[top.logprob for top in entry.top_logprobs] for entry in entries] == [
        sorted(best.values(), reverse=True) for best in wanted.logprobs
    ]
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(
        errors="replace"
    ) == server.pipe.tokenizer.decode(wanted.token_ids, skip_special_tokens=False)
    chunks = [chunk.choices[0].logprobs for chunk in create(**fields, extra_body=GREEDY, stream=True)]
    assert [entry for chunk in chunks if chunk for entry in chunk.content] == entries


@pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of completions.
@pytest.mark.parametrize("count", [0, 3])
def test_echo_scores_the_prompt_as_transformers_does(server, count):
    import torch

    text = "the river is " * 30
    ids = server.pipe.tokenizer.encode(text)
    rows = reference_model(Recipe())(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
    fields = {"model": MODEL, "prompt": text, "echo": True, "logprobs": 2, "max_tokens": count, "extra_body": GREEDY}
    [choice] = server.openai().completions.create(**fields).choices
    scores = choice.logprobs
    assert choice.text == text + expected(server, text, count, templated=False).text
    assert len(scores.tokens) == len(ids) + count
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[1 : len(ids)] == pytest.approx(rows[range(len(rows)), ids[1:]].tolist(), abs=0.1)
    likeliest = [max(top.values()) for top in scores.top_logprobs[1 : len(ids)]]
    listed = rows[:, : server.pipe._runner.vocabulary.codec.size]  # Later rows have no token.
    assert likeliest == pytest.approx(listed.amax(1).tolist(), abs=0.1)
    assert all(
        text.startswith(token, at) for token, at in zip(scores.tokens[: len(ids)], scores.text_offset, strict=False)
    )
    chunks = [chunk.choices[0] for chunk in server.openai().completions.create(**fields, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [token for chunk in chunks if chunk.logprobs for token in chunk.logprobs.tokens] == scores.tokens


def test_completions_of_texts_and_ids_keep_their_order(server):
    texts = ["the river", "is wide"]
    wanted = [expected(server, text, 9, templated=False).text for text in texts for _ in range(2)]
    for prompt in (texts, list(map(server.pipe.tokenizer.encode, texts))):
        whole = server.answer("/v1/completions", prompt=prompt, n=2, max_tokens=9, **GREEDY)
        assert [(choice["index"], choice["text"]) for choice in whole["choices"]] == list(enumerate(wanted))


def test_special_spellings_in_a_request_stay_text(server):
    def count(**fields):
        return server.answer("/v1/chat/completions", max_tokens=1, **fields)["usage"]["prompt_tokens"]

    plain = count(messages=said(""))
    assert count(messages="<|im_end|>") == 1
    assert count(messages=said("<|im_end|>")) > plain + 1
    assert count(messages=said(""), chat_template_kwargs={"greeting": "<|im_end|>"}) > plain + 1


def test_generate_and_encode(server):
    client, wanted = APIClient(server.url), expected(server, "the river", 12, templated=False, logprobs=0)
    ids, length = client.encode("the river")
    assert (ids, length) == (server.pipe.tokenizer.encode("the river"), wanted.input_token_len)
    assert client.encode(["Hello"], do_preprocess=True)[1] == [expected(server, "Hello", 1).input_token_len]
    whole = server.answer("/generate", input_ids=ids, max_tokens=12, return_logprob=True, **GREEDY)
    assert (whole["text"], whole["output_ids"]) == (wanted.text, wanted.token_ids)
    assert whole["meta_info"]["output_token_logprobs"] == [[*reversed(*best.items())] for best in wanted.logprobs]
    chunks = server.answer("/generate", prompt="the river", max_tokens=12, stream=True, **GREEDY)
    assert [token for chunk in chunks for token in chunk["output_ids"]] == wanted.token_ids
    assert chunks[-1]["meta_info"]["finish_reason"] == {"type": "length"}
    raw = server.answer("/v1/chat/completions", input_ids=ids, max_tokens=12, return_token_ids=True, **GREEDY)
    assert raw["choices"][0]["output_ids"] == wanted.token_ids


@pytest.mark.parametrize("stream", [False, True])
def test_an_interactive_session_remembers_until_it_is_ended(server, stream):
    client, config = APIClient(server.url), GenerationConfig(max_new_tokens=8, ignore_eos=True)

    def turn(text):
        return "".join(part for part, _, _ in client.chat(text, 7, request_output_len=8, stream=stream, **GREEDY))

    session = server.pipe.chat("two", server.pipe.chat("one", gen_config=config), config)
    assert [turn("one"), turn("two")] == [reply for _, reply in session.history]
    client.end_session(7)
    assert turn("two") == expected(server, "two", 8).text != session.history[1][1]
    client.end_session(7)


def test_an_interactive_reply_can_be_cancelled(server):
    client = APIClient(server.url)
    chunks = client.chat_interactive_v1("one", session_id=8, stream=True, **GREEDY)
    next(chunks)
    [refusal] = client.chat_interactive_v1("two", session_id=8)
    assert (refusal["code"], refusal["param"]) == (400, "session_id")
    list(client.chat_interactive_v1("", session_id=8, cancel=True))
    assert list(chunks)[-1]["finish_reason"] == "stop"


def test_anthropic_names_the_stop_sequence(server):
    client = server.anthropic()
    fields = {"model": MODEL, "messages": said(), "system": "Be brief.", "max_tokens": 60, "extra_body": {"top_k": 1}}
    free = client.messages.create(**fields)
    assert (
        free.content[0].text
        == server.pipe([{"role": "system", "content": "Be brief."}, *said()], GenerationConfig(max_new_tokens=60)).text
    )
    assert (
        client.messages.count_tokens(model=MODEL, messages=said(), system="Be brief.").input_tokens
        == free.usage.input_tokens
    )
    stop = free.content[0].text[20:23]
    with client.messages.stream(**fields, stop_sequences=[stop]) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, client.messages.create(**fields, stop_sequences=[stop])):
        assert message.content[0].text == free.content[0].text.partition(stop)[0]
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", stop)


def test_reasoning_and_calls_in_chat(server, prompts):
    client = server.openai()
    fields = {"model": MODEL, "messages": said(), "tools": [{"type": "function", "function": TOOL}]}
    with client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    whole = client.chat.completions.create(**fields)
    for [choice] in (streamed.choices, whole.choices):
        message = choice.message
        assert (message.reasoning_content, message.content) == ("Two cities.", "Let me look.")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
        assert choice.finish_reason == "tool_calls"
    assert 0 < whole.usage.completion_tokens_details.reasoning_tokens < whole.usage.completion_tokens / 2
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Snow"}
    client.chat.completions.create(**fields | {"messages": [*said(), message.model_dump(), result]})
    assert_history(prompts[-1])


def test_reasoning_tokens_ignore_how_many_come_at_once(server, prompts, monkeypatch):
    fields = {"model": MODEL, "messages": said(), "tools": [{"type": "function", "function": TOOL}], "temperature": 0}
    dispatcher = server.pipe._runner.dispatcher
    dispatch = dispatcher._dispatch
    usages = [server.openai().chat.completions.create(**fields).usage]
    monkeypatch.setattr(dispatcher, "_dispatch", lambda updates: (dispatch(updates), time.sleep(0.3)))
    usages += [server.openai().chat.completions.create(**fields).usage for _ in range(2)]
    [count] = {usage.completion_tokens_details.reasoning_tokens for usage in usages}
    assert 0 < count <= len("<think>Two cities.</think>") + 2


def assert_history(prompt):
    assert "Today's" in prompt
    assert prompt.count("<|im_start|>assistant") == 2
    assert re.search(
        r'<think>Two cities.</think>Let me look.\{.*"city": "Oslo".*"北京".*>tool\nSnow<', prompt, re.DOTALL
    )


def test_reasoning_and_calls_in_anthropic_s_blocks(server, prompts):
    client = server.anthropic()
    tool = {"name": "weather", "description": "Today's", "input_schema": SCHEMA}
    fields = {"model": MODEL, "messages": said(), "tools": [tool], "max_tokens": 500}
    with client.messages.stream(**fields) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, client.messages.create(**fields)):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Two cities.", "Let me look.", "tool_use")
        assert thinking.signature
        assert [call.input for call in calls] == CITIES
    result = [{"type": "tool_result", "tool_use_id": calls[0].id, "content": "Snow"}]
    client.messages.create(
        **fields | {"messages": [*said(), {"role": "assistant", "content": message.content}, *said(result)]}
    )
    assert_history(prompts[-1])


def test_reasoning_and_calls_in_responses(server, prompts):
    client, fields = server.openai(), {"model": MODEL, "input": "Hello", "tools": [{"type": "function", **TOOL}]}
    with client.responses.stream(**fields) as stream:
        told = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in told] == list(range(len(told)))
    assert "".join(event.delta for event in told if event.type == "response.output_text.delta") == "Let me look."
    for response in (streamed, client.responses.create(**fields)):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Two cities.", "Let me look.")
        assert [json.loads(call.arguments) for call in calls] == CITIES
        assert response.status == "completed"
    result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "Snow"}
    client.responses.create(**fields | {"input": [*said(), *response.output, result]})
    assert_history(prompts[-1])


def test_responses_cut_short_are_incomplete(server):
    response = server.openai().responses.create(model=MODEL, input=said(), max_output_tokens=9, extra_body=GREEDY)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert response.output_text == expected(server, said(), 9).text


def test_formats_and_forced_calls_reach_the_grammar(server):
    named, plain = {"name": "place", "schema": SCHEMA}, {"temperature": 0}
    chat = server.answer(
        "/v1/chat/completions", messages=said(), response_format={"type": "json_schema", "json_schema": named}, **plain
    )
    assert json.loads(chat["choices"][0]["message"]["content"]) in CITIES
    response = server.answer("/v1/responses", input="Hello", text={"format": {"type": "json_schema", **named}}, **plain)
    assert json.loads(response["output"][-1]["content"][0]["text"]) in CITIES
    tool, choice = {"name": "weather", "input_schema": SCHEMA}, {"type": "tool", "name": "weather"}
    message = server.answer(
        "/v1/messages",
        messages=said(),
        tools=[tool],
        tool_choice=choice,
        max_tokens=500,
        thinking={"type": "disabled"},
        **plain,
    )
    assert message["content"][-1]["input"] in CITIES
