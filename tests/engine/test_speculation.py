"""Drafts change no bit of any answer. Each comparison also shows that drafts were accepted while it ran."""

import contextlib
import dataclasses
import functools
import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import write_adapter
from support.checkpoints import Recipe, write_checkpoint
from support.fixed_drafts import fixed_drafts
from support.images import blotches
from support.matching import open_engine
from support.requests import make_request, run
from support.saved_models import save_model, sharp_model
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace import GenerationConfig, SpeculativeConfig, TurbomindEngineConfig, pipeline

# The letters w to z, in the byte-level tokenizer.
FAVOURITES = [89, 90, 91, 92]
SETTINGS = {"batch_invariant": True, "session_len": 512, "max_batch_size": 8, "cache_max_entry_count": 64}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
WRITERS = {
    "dense": lambda folder: write_checkpoint(folder, Recipe()),
    "awq": lambda folder: write_checkpoint(folder, Recipe(group_size=128)),
    "bfloat16": lambda folder: write_checkpoint(folder, Recipe("glm4", "bfloat16", head_dim=128, heads=2)),
    "windows": lambda folder: save_model(
        sharp_model("qwen2", use_sliding_window=True, sliding_window=20, max_window_layers=1), folder
    ),
    "experts": lambda folder: save_model(sharp_model("qwen3_moe", **EXPERTS), folder),
    "vision": lambda folder: write_vision_checkpoint(folder, VisionRecipe()),
}
SAMPLED = {"temperature": 1.5, "top_k": 0}
OUTPUTS = {"logprobs": 5, "output_logits": "generation", "output_hidden_states": "generation"}
CHOICES = {
    "greedy": {},
    "sampled": SAMPLED,
    "filtered": {"temperature": 2.0, "top_k": 3, "top_p": 0.95, "min_p": 0.01},
    "penalised": {"repetition_penalty": 1.3, "presence_penalty": 1.0, "frequency_penalty": 0.4},
    "penalised and sampled": SAMPLED | {"repetition_penalty": 1.1, "frequency_penalty": 0.3},
    "biased": SAMPLED | {"logit_bias": {FAVOURITES[0]: 4.0}, "bad_token_ids": FAVOURITES[1:2]},
    "greedy with outputs": OUTPUTS,
    "sampled with outputs": SAMPLED | OUTPUTS | {"output_logits": "all", "output_hidden_states": "all"},
}


@pytest.fixture(scope="module")
def folder_for(tmp_path_factory):
    """A model that nearly always says one of four tokens, so that look-up is often right, and often wrong."""

    @functools.cache
    def write(name):
        path = WRITERS[name](tmp_path_factory.mktemp(name)) / "model.safetensors"
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
        [head] = (
            tensor
            for key, tensor in tensors.items()
            if key.endswith(("lm_head.weight", "output.weight", "output_layer.weight"))
        )
        loud = 2.5 * head[:2]
        head *= 0.05
        head[FAVOURITES] = torch.cat([loud, -loud])
        path.unlink()
        save_file(tensors, path, {"format": "pt"})
        return path.parent

    return write


@contextlib.contextmanager
def engines(folder, device, drafting=None, **settings):
    """One without drafts, and one with."""
    drafting = {"fixed_drafts": True} if drafting is None else drafting
    with (
        open_engine(folder, device, speculative_method="none", **SETTINGS | settings) as plain,
        open_engine(folder, device, **SETTINGS | settings | drafting) as drafted,
    ):
        yield plain, drafted
        assert plain.stats().draft_tokens == 0


@contextlib.contextmanager
def pipelines(folder, device):
    config = TurbomindEngineConfig(device=device, **SETTINGS)
    with (
        fixed_drafts(),
        pipeline(folder, config, speculative_config=SpeculativeConfig("none")) as plain,
        pipeline(folder, config) as drafted,
    ):
        yield plain, drafted


@contextlib.contextmanager
def accepting(engine, least=5):
    before = engine.stats().accepted_drafts
    yield
    assert engine.stats().accepted_drafts - before >= least


def requests(lengths=(9, 58, 100), **fields):
    """Their replies cross the edges of pages."""
    fields = {"max_new_tokens": 70, "temperature": 0.0} | fields
    prompts = (random.Random(length).choices(FAVOURITES, k=length) for length in lengths)
    return [make_request(prompt, seed=seed, **fields) for seed, prompt in enumerate(prompts)]


def assert_same_updates(pair, asked):
    plain, drafted = pair
    expected = run(plain, *asked)
    with accepting(drafted):
        found = run(drafted, *asked)
    for one, other in zip(found, expected, strict=True):
        assert one.finish_reason in ("stop", "length"), one.error_message
        for name in ("token_ids", "finish_reason", "logprobs", "top_logprobs"):
            assert getattr(one, name) == getattr(other, name), name
        for name in ("logits", "hidden_states"):
            np.testing.assert_array_equal(getattr(one, name), getattr(other, name), name)
    return found


def assert_same_responses(pair, prompts, configs, least=5, **keywords):
    plain, drafted = pair
    expected = plain(prompts, configs, **keywords)
    with accepting(drafted._runner.engine, least):
        found = drafted(prompts, configs, **keywords)
    for one, other in zip(found, expected, strict=True):
        assert one.finish_reason in ("stop", "length"), one.error_message
        for name in ("text", "token_ids", "generate_token_len", "finish_reason", "logprobs"):
            assert getattr(one, name) == getattr(other, name), name
        for name in ("logits", "last_hidden_state"):
            np.testing.assert_array_equal(getattr(one, name), getattr(other, name), name)
    return found


@pytest.mark.parametrize("name", ["dense", "awq"])
def test_every_way_of_choosing_tokens(folder_for, device, name):
    with engines(folder_for(name), device) as pair:
        for label, fields in CHOICES.items():
            print(label)
            assert_same_updates(pair, requests(**fields))
        assert_same_updates(
            pair, [requests([30 + place], **fields)[0] for place, fields in enumerate(CHOICES.values())]
        )
        stats = pair[1].stats()
        assert stats.draft_rounds <= stats.draft_tokens
        assert sum(stats.accepted_by_position) == stats.accepted_drafts < stats.draft_tokens
        assert stats.accepted_by_position == sorted(stats.accepted_by_position, reverse=True)
        assert len(stats.accepted_by_position) == pair[1].info.max_drafts
        assert stats.accepted_by_position[2] > 0


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bfloat16", {}),
        ("windows", {}),
        ("experts", {}),
        ("dense", {"quant_policy": 8}),
        ("dense", {"quant_policy": 4}),
        ("dense", {"tp": 2, "devices": [0, 0]}),
        ("dense", {"max_prefill_token_num": 16}),
    ],
    ids=str,
)
def test_models_and_settings(folder_for, device, name, settings):
    with engines(folder_for(name), device, **settings) as pair:
        assert len(pair[1].info.rank_weight_bytes) == settings.get("tp", 1)
        assert_same_updates(pair, requests())
        assert_same_updates(pair, requests(**SAMPLED, **OUTPUTS))


@pytest.mark.parametrize("most", [1, 15])
def test_the_most_drafts(folder_for, device, most):
    with engines(folder_for("dense"), device, {"fixed_drafts": True, "num_speculative_tokens": most}) as pair:
        assert_same_updates(pair, requests(**SAMPLED, **OUTPUTS))
        stats = pair[1].stats()
        assert (most + 1) / 2 * stats.draft_rounds <= stats.draft_tokens <= most * stats.draft_rounds


def test_the_defaults_draft_a_reply_that_loops(folder_for, device):
    with engines(folder_for("dense"), device, {}) as pair:
        assert (pair[0].info.speculation, pair[1].info.speculation) == ("", "look-up")
        assert_same_updates(pair, requests([9], max_new_tokens=200, logit_bias={FAVOURITES[0]: 100.0}, logprobs=1))


def test_min_new_tokens_refuses_a_drafted_stop(folder_for, device):
    with engines(folder_for("dense"), device) as pair:
        for least in range(24, 30):
            asked = requests(min_new_tokens=least, stop_token_ids=FAVOURITES[::2], **SAMPLED, **OUTPUTS)
            for update in assert_same_updates(pair, asked):
                assert update.finish_reason == "stop"
                assert not set(update.token_ids[:least]) & set(FAVOURITES[::2])


def test_a_stop_id_or_a_limit_at_each_place_of_a_draft(folder_for, device):
    text = list(range(100, 160))
    repeat = functools.partial(make_request, text, replayed_tokens=text, temperature=0.0, **OUTPUTS)
    with engines(folder_for("dense"), device) as pair:
        places = range(2, 20)
        stopped = assert_same_updates(pair, [repeat(max_new_tokens=60, stop_token_ids=[text[at]]) for at in places])
        cut = assert_same_updates(pair, [repeat(max_new_tokens=at + 1) for at in places])
        for updates, reason in ((stopped, "stop"), (cut, "length")):
            assert [(each.token_ids, each.finish_reason) for each in updates] == [
                (text[: at + 1], reason) for at in places
            ]


def test_adapters_in_one_batch(folder_for, device, tmp_path):
    adapters = {f"rank-{rank}": write_adapter(tmp_path / str(rank), Recipe(), rank) for rank in (8, 16)}
    with engines(folder_for("dense"), device, adapters=adapters) as pair:
        asked = [each for name in ("", *adapters) for each in requests([58], adapter_name=name, **SAMPLED, **OUTPUTS)]
        assert len({tuple(update.logprobs) for update in assert_same_updates(pair, asked)}) == 3


def test_the_prefix_cache_holds_no_rejected_draft(folder_for, device):
    with engines(folder_for("dense"), device, {"fixed_drafts": True, "enable_prefix_caching": True}) as pair:
        first = requests(max_new_tokens=140, **SAMPLED)
        replies = assert_same_updates(pair, first)
        longer = [one.prompt + update.token_ids for one, update in zip(first, replies, strict=True)]
        again = assert_same_updates(
            pair, [make_request(ids, max_new_tokens=30, **SAMPLED, **OUTPUTS) for ids in longer]
        )
        assert [update.cached_tokens for update in again] == [128, 192, 192]


def test_stop_strings(folder_for, device):
    outputs = {"logprobs": 2, "output_logits": "generation", "output_last_hidden_state": "all"}
    config = GenerationConfig(max_new_tokens=60, random_seed=1, **SAMPLED, **outputs)
    prompt = "".join(random.Random(0).choices("wxyz", k=100))
    with pipelines(folder_for("dense"), device) as pair:
        text = pair[0](prompt, config).text
        stops = [text[start : start + 7] for start in range(8, 40)]
        configs = [
            dataclasses.replace(config, stop_words=[stop], include_stop_str_in_output=place % 2 == 1)
            for place, stop in enumerate(stops)
        ]
        found = assert_same_responses(pair, [prompt] * len(stops), configs)
        ends = [text.index(stop) + len(stop) * (place % 2) for place, stop in enumerate(stops)]
        assert [response.text for response in found] == [text[:end] for end in ends]
        streamed = list(pair[1].stream_infer([prompt] * len(stops), configs))
        for place, response in enumerate(found):
            items = [item for item in streamed if item.index == place]
            assert "".join(item.text for item in items) == response.text
            assert [scores for item in items for scores in item.logprobs or ()] == response.logprobs


def as_schema(**properties):
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


@pytest.mark.parametrize("sampling", [{}, SAMPLED], ids=["greedy", "sampled"])
def test_grammars(folder_for, device, sampling):
    quote = "0123456789 QUICK FOX JUMPS"
    letters = "".join(random.Random(0).choices("wxyz", k=60))
    config = functools.partial(GenerationConfig, max_new_tokens=200, random_seed=1, logprobs=2, **sampling)
    quoting = config(response_format=as_schema(quote={"enum": [quote, quote.lower()]}))
    # The prompt's text suggests drafts that the grammar forbids.
    narrow = config(response_format=as_schema(word={"type": "string", "pattern": "^([wx]{2}[yz]){20}$"}))
    with pipelines(folder_for("dense"), device) as pair:
        [quoted] = assert_same_responses(pair, [f"{quote} {quote.lower()}"], quoting)
        assert json.loads(quoted.text)["quote"].upper() == quote
        word, _ = assert_same_responses(pair, [letters] * 2, [narrow, config(max_new_tokens=1)])
        assert len(json.loads(word.text)["word"]) == 60
        assert_same_responses(pair, [letters] * 3, [narrow, config(max_new_tokens=60), quoting])


def test_images(folder_for, device):
    config = GenerationConfig(max_new_tokens=60, random_seed=1, output_logits="generation", **SAMPLED)
    with pipelines(folder_for("vision"), device) as pair:
        prompts = [("What is this?", blotches(seed, (112, 112))) for seed in range(2)]
        first, second = assert_same_responses(pair, prompts, config)
        assert not np.array_equal(first.logits[0], second.logits[0])


def test_no_draft_comes_from_another_request(folder_for, device):
    secret = list(range(100, 160))
    guess = functools.partial(make_request, replayed_tokens=secret, max_new_tokens=len(secret))
    with open_engine(folder_for("dense"), device, fixed_drafts=True, enable_prefix_caching=True) as engine:
        with accepting(engine, 40):
            run(engine, guess(secret * 2, cache_salt="owner"))
        before = engine.stats().accepted_drafts
        # The first takes the place that the owner's request had, and the others run beside one that has the text.
        run(engine, guess([7], cache_salt="stranger"))
        holder = make_request(secret, replayed_tokens=list(range(200, 300)), max_new_tokens=100, cache_salt="owner")
        run(engine, holder, guess([7], cache_salt="stranger"), guess([7]))
        assert engine.stats().accepted_drafts == before


def test_a_real_model(smollm2):
    code = "def mean(values):\n    total = sum(values)\n    return total / len(values)"
    config = functools.partial(GenerationConfig, max_new_tokens=24, logprobs=2, output_logits="generation")
    sampled = config(temperature=0.7, repetition_penalty=1.05, random_seed=1)
    sentence = "The river leaves the mill by a narrow channel."
    with pipelines(smollm2, "cpu") as pair:
        repeat = f"{code}\n\n# The same function, under another name.\ndef average("
        assert_same_responses(pair, [repeat] * 2, [config(), sampled], least=16, do_preprocess=False)
        copy = config(response_format=as_schema(sentence={"type": "string"}))
        [found] = assert_same_responses(pair, [f'Repeat this sentence exactly: "{sentence}"'], copy)
        assert sentence in found.text
