"""Pages behind a sliding window are freed, and no answer changes for it."""

import functools

import numpy as np
import pytest

from support.matching import open_engine, random_prompts
from support.requests import last_updates, make_request, run
from support.saved_models import AWKWARD, save_model, sharp_model
from tailrace import OutOfMemoryError

SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
WINDOW = 100
MODELS = {
    "windowed": ("mistral", {"sliding_window": WINDOW}),
    "mixed": ("qwen2", {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}),
}
SETTINGS = {"max_prefill_token_num": 64, "session_len": 1024, "batch_invariant": True}
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(scope="module")
def folder_for(tmp_path_factory):
    @functools.cache
    def save(name):
        model_type, fields = MODELS[name]
        model = sharp_model(model_type, num_hidden_layers=3, max_position_embeddings=32768, **SMALL, **fields)
        return save_model(model, tmp_path_factory.mktemp(name))

    return save


def prompts(*lengths):
    return random_prompts(lengths, AWKWARD["vocab_size"])


def sampled(prompt, tokens=8, **fields):
    return make_request(prompt, max_new_tokens=tokens, temperature=1.0, seed=1, output_logits="generation", **fields)


def assert_same(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert (one.finish_reason, one.token_ids) == ("length", other.token_ids)
        np.testing.assert_array_equal(one.logits, other.logits)


def test_a_long_request_holds_pages_for_its_window_alone(folder_for, device):
    [prompt] = prompts(32_000)
    settings = SETTINGS | {"session_len": 32768}
    with open_engine(folder_for("windowed"), device, cache_max_entry_count=512, **settings) as engine:
        ids, held = engine.submit([sampled(prompt, 100)]), set()
        while not (expected := engine.poll(0.001)):
            held.add(engine.stats().pages_in_use)
        assert [update.request_id for update in expected] == ids
    # The window and a step's 64 rows touch four pages at most.
    assert 2 <= max(held) <= 4
    with open_engine(folder_for("windowed"), device, cache_max_entry_count=4, **settings) as engine:
        assert_same(run(engine, sampled(prompt, 100)), expected)


def test_a_session_needs_pages_for_its_full_layers_and_its_windows(folder_for):
    # One layer of 16 pages and two of 4 make 8 pages of all three.
    with open_engine(folder_for("mixed"), cache_max_entry_count=8, **SETTINGS) as engine:
        assert run(engine, sampled(*prompts(1016)))[0].finish_reason == "length"
    with (
        pytest.raises(OutOfMemoryError, match="raise cache_max_entry_count to 8, or lower session_len to 832"),
        open_engine(folder_for("mixed"), cache_max_entry_count=7, **SETTINGS),
    ):
        pass


@each_model
@pytest.mark.parametrize(("pages", "early_hit"), [(64, 256), (8, 0)], ids=["kept", "evicted"])
def test_a_prefix_hit_needs_only_its_last_window(folder_for, device, name, pages, early_hit):
    first, tail = prompts(900, 30)
    later = [first + tail, first[:300] + tail]
    with open_engine(folder_for(name), device, cache_max_entry_count=64, **SETTINGS) as engine:
        expected = [run(engine, sampled(prompt, repetition_penalty=1.5))[0] for prompt in later]
    with open_engine(
        folder_for(name), device, cache_max_entry_count=pages, enable_prefix_caching=True, **SETTINGS
    ) as engine:
        run(engine, sampled(first))
        found = [run(engine, sampled(prompt, repetition_penalty=1.5))[0] for prompt in later]
    assert [update.cached_tokens for update in found] == [896, early_hit]
    assert_same(found, expected)


@each_model
@pytest.mark.parametrize("caches", [False, True])
def test_preemption_changes_no_bit(folder_for, device, name, caches):
    def requests():
        return [sampled(prompt, 400, frequency_penalty=0.5) for prompt in prompts(5, 20, 40, 60)]

    with open_engine(folder_for(name), device, cache_max_entry_count=64, **SETTINGS) as engine:
        expected = run(engine, *requests())
    with open_engine(
        folder_for(name), device, cache_max_entry_count=8, enable_prefix_caching=caches, **SETTINGS
    ) as engine:
        found = last_updates(engine, engine.submit(requests()))
        assert engine.stats().preemptions > 0 and engine.stats().pages_in_use == 0
    assert_same(found, expected)


@each_model
def test_a_quantized_cache_frees_pages_too(folder_for, device, name):
    [prompt] = prompts(1000)

    def answer(pages, **settings):
        with open_engine(folder_for(name), device, cache_max_entry_count=pages, **SETTINGS, **settings) as engine:
            return run(engine, sampled(prompt))

    roomy = answer(64, quant_policy=8)
    assert_same(answer(12, quant_policy=8), roomy)
    found, exact = np.array(roomy[0].logits[0]), np.array(answer(64)[0].logits[0])
    assert 0 < np.linalg.norm(found - exact) < 0.1 * np.linalg.norm(exact)


@each_model
def test_penalties_count_tokens_that_have_left_the_window(folder_for, device, name):
    [prompt] = prompts(300)
    with open_engine(folder_for(name), device, cache_max_entry_count=8, **SETTINGS) as engine:
        penalties = {"repetition_penalty": 1.5, "frequency_penalty": 2.0}
        [update] = run(engine, make_request(prompt, max_new_tokens=400, output_logits="generation", **penalties))
    seen, drawn = np.zeros(AWKWARD["vocab_size"], bool), np.zeros(AWKWARD["vocab_size"], np.float32)
    seen[prompt] = True
    for token, logits in zip(update.token_ids, np.array(update.logits), strict=True):
        scores = np.where(seen, np.where(logits > 0, logits / 1.5, logits * 1.5), logits) - 2 * drawn
        assert scores[token] > scores.max() - 1e-4
        seen[token] = True
        drawn[token] += 1
