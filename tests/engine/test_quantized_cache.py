"""`quant_policy` shrinks the KV cache at a bounded loss, with chunks, cached prefixes, preemption and ranks."""

from pydoc_data.topics import topics

import numpy as np
import pytest

from support.checkpoints import Recipe, reference_model, write_checkpoint
from support.crowds import SETTINGS, bits, run_crowd
from support.matching import divergences, generate, open_engine, random_prompts
from support.requests import make_request, run
from tailrace import Tokenizer

RECIPE = Recipe(head_dim=128)
# Random weights have far sharper attention than real ones. The lower bounds show that the cache is rounded at all.
KL_RANGES = {8: (1e-5, 0.005), 4: (0.005, 0.8)}

pytestmark = pytest.mark.parametrize("policy", KL_RANGES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), RECIPE)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_loss_is_bounded(folder, device, policy, ranks):
    with open_engine(folder, device, quant_policy=policy, devices=[0] * ranks, tp=ranks) as engine:
        runs = generate(engine, random_prompts([50, 110], RECIPE.vocabulary))
    least, most = KL_RANGES[policy]
    for found, rows in zip(runs, divergences(reference_model(RECIPE), runs), strict=True):
        assert least < rows[: found.prompt_length].mean() < most
        assert least < rows[found.prompt_length :].mean() < most


def test_chunks_cached_prefixes_and_preemption_change_no_bit(folder, device, policy):
    alone, together = (
        run_crowd(folder, device, quant_policy=policy, batch_invariant=True, **SETTINGS[name])[0]
        for name in ("alone", "all")
    )
    assert bits(together) == bits(alone)


def test_the_cache_is_smaller(tmp_path, device, policy):
    deep = write_checkpoint(tmp_path, Recipe(layers=16))
    sizes = []
    for setting in (0, policy):
        with open_engine(deep, device, quant_policy=setting) as engine:
            sizes.append(engine.info.cache_bytes)
    assert policy / 16 < sizes[1] / sizes[0] < policy / 16 + 0.09


def test_the_loss_on_real_weights(smollm2, device, policy):
    prompt = Tokenizer(smollm2).encode(topics["assignment"])[:100]
    logprobs = []
    for setting in (0, policy):
        with open_engine(smollm2, device, quant_policy=setting, dtype="float16") as engine:
            (update,) = run(engine, make_request(prompt, max_new_tokens=1, output_logits="all"))
            logits = np.array(update.logits, dtype=np.float64)
            logprobs.append(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))
    exact, found = logprobs
    assert (np.exp(exact) * (exact - found)).sum(-1).mean() < {8: 0.002, 4: 0.3}[policy]
