"""A prefix is computed once, and returns from the host with the bits that it left with."""

import functools

import numpy as np
import pytest

import tailrace
from support.checkpoints import Recipe, write_checkpoint
from support.drafter_checkpoints import DRAFTERS, TARGET, write_drafter
from support.hybrid_checkpoints import FULL, LINEAR, Mtp, hybrid_model, save_hybrid
from support.matching import open_engine, random_prompts
from support.requests import make_request, run
from support.saved_models import save_model, sharp_model
from tailrace import InvalidArgumentError, OutOfMemoryError, cli

PAGE = 64
VOCABULARY = 200
SETTINGS = {"enable_prefix_caching": True, "session_len": 512, "cache_max_entry_count": 8, "num_threads": 1}
TIER = SETTINGS | {"host_cache_gb": 0.2}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        if name == "windowed":
            windows = {"use_sliding_window": True, "sliding_window": 100, "max_window_layers": 1}
            return save_model(sharp_model("qwen2", num_hidden_layers=3, **windows), folder)
        if name == "hybrid":
            sizes = {"layer_types": [LINEAR, FULL]}
            model = hybrid_model("qwen3_5_text", **sizes)
            return save_hybrid(model, folder, mtp=Mtp(model, **sizes))
        if name in DRAFTERS:
            return write_drafter(folder, DRAFTERS[name])
        return write_checkpoint(folder, TARGET if name == "target" else Recipe())

    return save


def ask(prompt, tokens=8, **fields):
    drawing = {"temperature": 1.0, "seed": 1, "repetition_penalty": 1.3, "output_logits": "generation"}
    return make_request(prompt, max_new_tokens=tokens, **drawing, **fields)


def evict(engine, count=8):
    run(engine, *(ask(prompt, 1) for prompt in random_prompts([PAGE + 17] * count, VOCABULARY)))


CASES = {
    "plain": ("plain", {}),
    "8-bits": ("plain", {"quant_policy": 8}),
    "4-bits": ("plain", {"quant_policy": 4}),
    "tp3": ("plain", {"devices": [0, 0, 0]}),
    "windowed": ("windowed", {}),
    "hybrid-mtp": ("hybrid", {}),
    "hybrid-tp2": ("hybrid", {"devices": [0, 0]}),
    "eagle3": ("target", {"speculative_method": "eagle3"}),
    "dflash": ("target", {"speculative_method": "dflash"}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_prefix_from_the_host_gives_the_bits_of_one_on_the_device(saved, device, case):
    name, settings = CASES[case]
    if drafter := settings.get("speculative_method"):
        settings = settings | {"speculative_model": str(saved(drafter))}
    traced = bool(drafter) or name == "hybrid"
    [prompt] = random_prompts([5 * PAGE + 20], VOCABULARY)
    with open_engine(saved(name), device, **TIER | settings, max_batch_size=1, fixed_drafts=True) as engine:
        _, expected = run(engine, ask(prompt), ask(prompt, trace_drafts=traced))
        # A hybrid has 34 states, which these take too.
        evict(engine, 36 if name == "hybrid" else 8)
        found, salted = run(engine, ask(prompt, trace_drafts=traced), ask(prompt, cache_salt="other"))
        stats = engine.stats()
    assert (found.cached_tokens, expected.cached_tokens, salted.cached_tokens) == (5 * PAGE, 5 * PAGE, 0)
    assert (stats.device_hit_tokens, stats.host_hit_tokens, stats.failed_transfers) == (5 * PAGE, 5 * PAGE, 0)
    assert found.token_ids == expected.token_ids
    np.testing.assert_array_equal(found.logits, expected.logits)
    if traced:
        assert found.proposals
        np.testing.assert_array_equal(found.draft_logits, expected.draft_logits)


def test_conversations_that_overflow_the_cache_give_the_tokens_of_an_empty_one(saved, device):
    """They are preempted, evicted and loaded while others decode."""
    texts = random_prompts([150] * 6, VOCABULARY)
    with (
        open_engine(saved("plain"), device, **TIER | {"cache_max_entry_count": 12}, batch_invariant=True) as engine,
        open_engine(saved("plain"), device, session_len=512, batch_invariant=True, num_threads=1) as empty,
    ):
        for _ in range(2):
            found, expected = (run(each, *(ask(text, 140) for text in texts)) for each in (engine, empty))
            assert [update.token_ids for update in found] == [update.token_ids for update in expected]
            texts = [[*text, *update.token_ids, 7] for text, update in zip(texts, found, strict=True)]
        stats = engine.stats()
    assert [update.cached_tokens for update in found] == [4 * PAGE] * 6
    assert stats.preemptions > 0
    assert stats.host_pages_stored >= stats.host_pages_cached > stats.pages
    assert (stats.pages_in_use, stats.failed_transfers) == (0, 0)


@pytest.mark.parametrize("name", ["plain", "windowed", "hybrid"])
def test_requests_that_arrive_together_compute_their_prefix_once(saved, device, name):
    prefix, one, other = random_prompts([2 * PAGE + 5, 100, 100], VOCABULARY)
    with open_engine(saved(name), device, **SETTINGS | {"cache_max_entry_count": 32}) as engine:
        updates = run(engine, ask(prefix + one), ask(prefix + other), ask(prefix + one), ask(other))
    assert [update.cached_tokens for update in updates] == [0, 2 * PAGE, 3 * PAGE, 0]


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"host_cache_gb": 900_000}, OutOfMemoryError, "host_cache_gb is 900000.*Lower it to"),
        ({"host_cache_gb": 1e-6}, InvalidArgumentError, "one page takes .* Raise it"),
        ({"host_cache_gb": -1}, InvalidArgumentError, "host_cache_gb"),
        ({"host_cache_gb": 1, "enable_prefix_caching": False}, InvalidArgumentError, "enable_prefix_caching is off"),
        ({"host_cache_gb": 1, "nnodes": 2, "tp": 2}, InvalidArgumentError, "host_cache_gb works on one node"),
    ],
    ids=str,
)
def test_a_size_that_cannot_serve_is_refused(saved, settings, error, words):
    with pytest.raises(error, match=words):
        tailrace.pipeline(saved("plain"), tailrace.TurbomindEngineConfig(device="cpu", **settings))


def test_inspect_shows_the_tier_and_says_when_it_is_too_small(saved, capsys):
    assert cli._main("tailrace", ["inspect", str(saved("plain")), "--gpu-memory", "80", "--host-cache-gb", "2"]) == 0
    shown = capsys.readouterr().out
    # Two layers of two KV heads take 65,536 bytes a page, and its token ids 256.
    assert f"host cache: 2.00 GB, {2 * 10**9 // 65_792 * PAGE} tokens" in shown
    assert "seldom help" in shown
