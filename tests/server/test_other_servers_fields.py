"""vLLM's and SGLang's fields and routes, and the requests of lm-evaluation-harness."""

import json
import logging
import re

import pytest

from support.scripted import scripted, write_model
from support.servers import said
from support.text_folders import edit_json
from tailrace._http import limits
from tailrace.server.routes.known_fields import UNKNOWN_FIELDS

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
SCHEMA = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"], "additionalProperties": False}
TEXT = "the river runs from the hills"
BOS = "<|endoftext|>"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_model(tmp_path_factory.mktemp("model"))
    edit_json(folder / "tokenizer_config.json", bos_token=BOS, add_bos_token=True)
    with scripted(folder, {"session_len": 256}) as served:
        served.script.text = None
        yield served


def completed(server, **fields):
    return server.answer(COMPLETIONS, **{"prompt": TEXT, "max_tokens": 20, "return_token_ids": True} | fields)[
        "choices"
    ][0]


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_json": SCHEMA}, '{"a": 7}'),
        ({"guided_json": json.dumps(SCHEMA)}, '{"a": 7}'),
        ({"json_schema": json.dumps(SCHEMA)}, '{"a": 7}'),
        ({"structured_outputs": {"json": SCHEMA}}, '{"a": 7}'),
        ({"structured_outputs": {"json_object": True}}, "(?s){.*"),
        ({"guided_choice": ["a.b", "c|d"]}, r"a\.b|c\|d"),
        ({"structured_outputs": {"choice": ["up", "down"]}}, "up|down"),
        ({"guided_regex": r"\d{3}"}, r"\d{3}"),
        ({"regex": r"\d{3}"}, r"\d{3}"),
        ({"structured_outputs": {"regex": r"\d{3}"}}, r"\d{3}"),
        ({"guided_grammar": 'start: "x" ("y" | "z")'}, "x[yz]"),
        ({"ebnf": 'root ::= "x" ("y" | "z")'}, "x[yz]"),
        ({"structured_outputs": {"grammar": 'root ::= "x" ("y" | "z")'}}, "x[yz]"),
    ],
)
def test_constraints(server, fields, pattern):
    assert re.fullmatch(pattern, completed(server, **fields)["text"])
    chat = server.answer(CHAT, messages=said(), max_tokens=20, enable_thinking=False, **fields)
    assert re.fullmatch(pattern, chat["choices"][0]["message"]["content"])
    assert re.fullmatch(
        pattern, server.answer(GENERATE, text=TEXT, sampling_params=fields | {"max_new_tokens": 20})["text"]
    )


def test_sampling_fields(server):
    greedy = completed(server, temperature=0, ignore_eos=True)["token_ids"]
    assert completed(server, top_p=0, ignore_eos=True)["token_ids"] == greedy
    assert completed(server, top_k=-1, seed=3, temperature=2) == completed(server, top_k=0, seed=3, temperature=2)
    assert set(completed(server, allowed_token_ids=[70, 71], temperature=2)["token_ids"]) <= {70, 71}
    ends = {"temperature": 0, "logit_bias": {server.pipe.tokenizer.eos_token_id: 100}}
    assert [len(completed(server, **ends, min_tokens=count)["token_ids"]) for count in (0, 5)] == [0, 5]
    [at] = server.pipe.tokenizer.encode("@", add_bos=False)
    assert ["@" in completed(server, logit_bias={at: 100}, bad_words=words)["text"] for words in ([], ["@"])] == [
        True,
        False,
    ]


def test_best_of_keeps_the_likeliest(server):
    fields = {"prompt": [TEXT, "the sea"], "max_tokens": 5, "seed": 1, "temperature": 2, "ignore_eos": True}
    every = server.answer(COMPLETIONS, **fields, n=4, logprobs=0)["choices"]
    best = [max(group, key=lambda c: sum(c["logprobs"]["token_logprobs"]))["text"] for group in (every[:4], every[4:])]
    kept = server.answer(COMPLETIONS, **fields, best_of=4)
    assert [(c["index"], c["text"], c["logprobs"]) for c in kept["choices"]] == [(0, best[0], None), (1, best[1], None)]
    assert kept["usage"]["completion_tokens"] == 40


def test_the_prompt_s_tokens(server):
    ids = server.pipe.tokenizer.encode(TEXT)
    assert completed(server)["prompt_token_ids"] == ids
    assert completed(server, add_special_tokens=False)["prompt_token_ids"] == ids[1:]
    assert completed(server, prompt=BOS + TEXT, add_special_tokens=False)["prompt_token_ids"] == ids
    for prompt in (TEXT, ids):
        assert completed(server, prompt=prompt, truncate_prompt_tokens=3)["prompt_token_ids"] == ids[-3:]
    assert len(completed(server, prompt="~" * 70000, truncate_prompt_tokens=-1)["prompt_token_ids"]) == 256 - 20
    chunks = server.answer(COMPLETIONS, prompt=TEXT, max_tokens=4, temperature=0, return_token_ids=True, stream=True)
    assert [t for c in chunks for t in c["choices"][0]["token_ids"]] == completed(server, max_tokens=4, temperature=0)[
        "token_ids"
    ]
    chat = server.answer(CHAT, messages=said(), max_tokens=1, return_token_ids=True, return_prompt_text=True)
    assert chat["prompt_token_ids"] == server.answer("/tokenize", messages=said())["tokens"]
    assert chat["prompt_text"] == server.script.prompt


def test_prompt_logprobs_are_those_of_generation(server):
    ids = server.pipe.tokenizer.encode(TEXT)
    first, *places = completed(server, prompt_logprobs=3, max_tokens=1)["prompt_logprobs"]
    assert first is None and all(str(token) in place for token, place in zip(ids[1:], places, strict=True))
    drawn = completed(server, prompt=ids[:-1], logprobs=3, max_tokens=1, temperature=0, return_tokens_as_token_ids=True)
    ranked = {f"token_id:{token}": entry["logprob"] for token, entry in places[-1].items() if entry["rank"]}
    assert ranked == pytest.approx(drawn["logprobs"]["top_logprobs"][0], abs=1e-3)
    chat = server.answer(CHAT, messages=said(), max_tokens=1, prompt_logprobs=0)
    assert len(chat["prompt_logprobs"]) == chat["usage"]["prompt_tokens"]
    about = server.answer(
        GENERATE, input_ids=ids, return_logprob=True, logprob_start_len=0, top_logprobs_num=1, max_new_tokens=1
    )["meta_info"]
    assert [entry[:2] for entry in about["input_token_logprobs"]] == [
        [None, ids[0]],
        *([pytest.approx(place[str(token)]["logprob"]), token] for token, place in zip(ids[1:], places, strict=True)),
    ]
    assert f"token_id:{about['input_top_logprobs'][-1][0][1]}" == next(iter(ranked))


def test_how_a_chat_s_prompt_ends(server):
    turns = [*said(), {"role": "assistant", "content": "Well"}]
    for fields, ending in (
        ({"continue_final_message": True, "add_generation_prompt": False}, "assistant\nWell"),
        ({"add_generation_prompt": True}, "Well<|im_end|>\n<|im_start|>assistant\n"),
        ({"add_generation_prompt": False, "continue_final_message": False}, "Well<|im_end|>\n"),
        ({"add_generation_prompt": True, "documents": [{"text": "Paper"}]}, '"Paper"}]]<|im_start|>assistant\n'),
    ):
        server.answer(CHAT, messages=turns, max_tokens=1, **fields)
        assert server.script.prompt.endswith(ending)
    echoed = server.answer(CHAT, messages=turns, echo=True, guided_choice=["!"])
    assert echoed["choices"][0]["message"]["content"] == "Well!"


def test_sglang_s_generate(server):
    sampling = {"max_new_tokens": 6, "temperature": 2, "sampling_seed": 4, "ignore_eos": True, "n": 2}
    wanted = server.answer(COMPLETIONS, prompt=[TEXT, "sea"], max_tokens=6, temperature=2, seed=4, ignore_eos=True, n=2)
    texts = [choice["text"] for choice in wanted["choices"]]
    assert [reply["text"] for reply in server.answer(GENERATE, text=[TEXT, "sea"], sampling_params=sampling)] == texts
    chunks = server.answer(GENERATE, text=TEXT, sampling_params=sampling, stream=True)
    assert ["".join(chunk["text"] for chunk in chunks if chunk["index"] == index) for index in (0, 1)] == texts[:2]


def test_usage_in_every_chunk(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.answer(COMPLETIONS, prompt=TEXT, max_tokens=3, ignore_eos=True, stream=True, stream_options=options)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[0] > 0 and counts[-1] == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"use_beam_search": True},
        {"chat_template": "{{ 1 }}"},
        {"logits_processors": ["a.b"]},
        {"stop_regex": "a"},
        {"thinking_token_budget": 9},
        {"truncation_side": "right"},
        {"truncate_prompt_tokens": 0},
        {"allowed_token_ids": [515]},
        {"bad_words": ["hills and rivers"]},
        {"min_tokens": 2, "min_new_tokens": 3},
        {"guided_regex": "a", "guided_choice": ["b"]},
        {"best_of": 2, "stream": True},
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, fields):
    response = server.post(COMPLETIONS, prompt=TEXT, **fields)
    assert response.status_code == 400 and next(iter(fields))[:7] in response.json()["message"]


def test_an_unknown_field_is_logged_once(server, monkeypatch, caplog):
    monkeypatch.setattr(UNKNOWN_FIELDS, "told", set())
    monkeypatch.setattr(limits, "LOGGED_NAMES", 4)
    with caplog.at_level(logging.WARNING, "tailrace"):
        for _ in range(2):
            completed(server, **{"a\nb" + "c" * 999: 1}, stream_options={"inner": 1}, user="me", use_beam_search=False)
        completed(server, **{f"f{number}": 1 for number in range(99)})
    lines = [line for line in caplog.messages if "does not know" in line]
    assert [re.search("'(.*)'", line)[1][:6] for line in lines] == [r"a\nbcc", "inner", "f0", "f1"]
    assert max(map(len, lines)) < 200 and "no more" in lines[-1]


def test_tokenize_and_detokenize(server):
    tokenizer, text = server.pipe.tokenizer, "北京 " * 2000
    ids = tokenizer.encode(text)
    reply = server.answer("/tokenize", prompt=text)
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, len(ids), 256)
    assert server.answer("/detokenize", tokens=ids)["prompt"] == BOS + text
    assert server.answer("/detokenize", tokens=[ids, []], skip_special_tokens=True)["text"] == [text, ""]
    reply = server.answer("/tokenize", prompt=["the sea", TEXT], add_special_tokens=False, return_token_strs=True)
    assert list(map("".join, reply["token_strs"])) == ["the sea", TEXT]
    fields = {"messages": said(), "tools": [{"type": "function", "function": {"name": "f"}}], "enable_thinking": False}
    assert (
        server.answer("/tokenize", **fields)["count"]
        == server.answer(CHAT, **fields, max_tokens=1)["usage"]["prompt_tokens"]
    )
    for path, bad, status in (
        ("/tokenize", {}, 400),
        ("/detokenize", {"tokens": [515]}, 400),
        ("/tokenize", {"prompt": "a", "model": "x"}, 404),
    ):
        assert server.post(path, **bad).status_code == status


def test_the_requests_of_lm_evaluation_harness(server):
    """It finds the tokenizer on the server, scores each continuation by echo, and generates up to a stop string."""
    info = server.http.get("/tokenizer_info").json()
    assert (info["bos_token"], info["eos_token"], info["pad_token"]) == (BOS, "<|im_end|>", None)
    assert "<|im_start|>" in info["chat_template"]
    context, whole = (
        server.http.post("/tokenize", json={"prompt": text, "add_special_tokens": False}).json()["tokens"]
        for text in ("the river", TEXT)
    )
    assert server.http.post("/detokenize", json={"tokens": whole}).json()["prompt"] == TEXT
    fields = {"temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": True}
    scores = server.answer(COMPLETIONS, prompt=[whole, context], **fields)["choices"][0]["logprobs"]
    wanted = [server.pipe.get_ppl([ids])[0] * (len(ids) - 1) for ids in (whole, context)]
    assert -sum(scores["token_logprobs"][len(context) : -1]) == pytest.approx(wanted[0] - wanted[1], abs=1e-2)
    assert all(
        max(top.values()) >= own
        for top, own in zip(scores["top_logprobs"][1:], scores["token_logprobs"][1:], strict=True)
    )
    fields = {"temperature": 0, "max_tokens": 9, "stop": ["\n\n", info["eos_token"]], "seed": 1234}
    assert len(server.answer(COMPLETIONS, prompt=[whole, context], **fields)["choices"]) == 2
