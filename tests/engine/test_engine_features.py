"""Batching, chunking, the prefix cache and preemption change no bit on the CPU, and no answer on a GPU."""

import numpy as np
import pytest
import torch

from support.checkpoints import Recipe, reference_model, write_checkpoint
from support.crowds import NEW_TOKENS, ROOMY, SETTINGS, bits, crowd, run_crowd
from support.matching import WORST_ROW_FACTOR, divergences, generate, kl_limit, open_engine, random_prompts
from support.requests import make_request, run
from tailrace import InvalidArgumentError

RECIPES = {"fp16": Recipe(), "awq": Recipe("internlm2", group_size=128)}
# These models' sharp attention magnifies a rounding of 4%. A wrong scale or order would pass 1.
FP8_KL_LIMIT = 0.25


@pytest.fixture(scope="module", params=RECIPES)
def recipe(request):
    return RECIPES[request.param]


@pytest.fixture(scope="module")
def folder(recipe, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), recipe)


@pytest.fixture(scope="module")
def reference(recipe):
    return reference_model(recipe)


@pytest.fixture(scope="module")
def bits_alone(folder):
    return bits(run_crowd(folder, "cpu", max_batch_size=1, num_threads=1)[0])


def assert_close(expected, found, limit):
    expected, found = (torch.as_tensor(logits).double().log_softmax(-1) for logits in (expected, found))
    divergence = (expected.exp() * (expected - found)).sum(-1)
    assert divergence.mean() < limit
    assert divergence.max() < WORST_ROW_FACTOR * limit


def assert_answers_are_right(reference, updates, limit):
    for request, update in zip(crowd(), updates, strict=True):
        text = torch.tensor([request.prompt + update.token_ids[:-1]])
        assert_close(reference(text).logits[0, -NEW_TOKENS:], update.logits, limit)


@pytest.mark.parametrize("name", SETTINGS)
def test_answers_are_right(folder, reference, bits_alone, device, name):
    updates, limit = run_crowd(folder, device, **SETTINGS[name])
    if device == "cpu":
        assert bits(updates) == bits_alone
        if name != "alone":
            return
    assert_answers_are_right(reference, updates, limit)


@pytest.mark.parametrize("quant_policy", [0, 8])
def test_batch_invariance_keeps_every_bit(folder, reference, device, quant_policy):
    if device == "cpu" and quant_policy == 0:
        pytest.skip("the test above holds the CPU to this")
    fixed = {"batch_invariant": True, "quant_policy": quant_policy}
    alone, limit = run_crowd(folder, device, **SETTINGS["alone"], **fixed)
    for name in ["all"] if device == "cpu" else list(SETTINGS)[1:]:
        assert bits(run_crowd(folder, device, **SETTINGS[name], **fixed)[0]) == bits(alone), name
    if quant_policy == 0:
        assert_answers_are_right(reference, alone, limit)


@pytest.mark.parametrize("threads", [2, 3, 5])
def test_the_thread_count_changes_no_bit(folder, bits_alone, threads):
    assert bits(run_crowd(folder, "cpu", num_threads=threads)[0]) == bits_alone


def test_the_same_batch_gives_the_same_bits(folder, device):
    first, second = (bits(run_crowd(folder, device, **SETTINGS["all"])[0]) for _ in range(2))
    assert first == second


def test_running_ahead_gives_the_tokens_of_running_in_step(folder, device):
    """Fetching logits makes the host wait for each step, so only a run without them is truly ahead."""
    with open_engine(folder, device, **ROOMY | SETTINGS["preempted"]) as engine:
        requests = crowd()
        in_step = run(engine, *requests)
        for request in requests:
            request.output_logits = "none"
        for found, expected in zip(run(engine, *requests), in_step, strict=True):
            assert (found.token_ids, found.logprobs) == (expected.token_ids, expected.logprobs)


def test_fp8_activations_round_long_prompts_alone(folder, reference, device):
    settings = {"session_len": 640, "activations": "fp8"}
    if device == "cpu":
        with pytest.raises(InvalidArgumentError, match="activations is 'fp8', which needs a GPU"):
            open_engine(folder, device, **settings).__enter__()
        return
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    with open_engine(folder, device, **settings) as engine:
        short, long = (divergences(reference, generate(engine, random_prompts([n], 515)))[0].mean() for n in (400, 600))
        assert short < kl_limit(engine, device) < long < FP8_KL_LIMIT


def test_prompt_outputs_span_chunks_and_passes_of_the_head(folder, reference, device):
    (prompt,) = random_prompts([600], 515)
    everything = {"output_logits": "all", "output_hidden_states": "all", "prompt_logprobs": True}
    with open_engine(folder, device, session_len=640, max_prefill_token_num=400, enable_prefix_caching=True) as engine:
        run(engine, make_request(prompt, max_new_tokens=1))
        (update,) = run(engine, make_request(prompt, max_new_tokens=0, **everything))
        limit = kl_limit(engine, device)
    assert (update.finish_reason, update.token_ids, update.cached_tokens) == ("length", [], 0)
    assert_close(reference(torch.tensor([prompt])).logits[0], update.logits, limit)
    assert_close(reference.lm_head(torch.from_numpy(update.hidden_states)), update.logits, limit)
    expected = torch.from_numpy(update.logits).log_softmax(-1)[range(599), prompt[1:]]
    np.testing.assert_allclose(update.prompt_logprobs, expected, atol=1e-3)


def test_embeddings_stand_in_for_tokens_and_key_the_cache(folder, reference, device):
    prompt, hidden, other = random_prompts([200, 60, 60], 515)
    table = reference.get_input_embeddings().weight.numpy()

    def with_embeddings(tokens):
        request = make_request(prompt, max_new_tokens=1, output_logits="generation")
        request.add_embeddings(100, table[tokens])
        return request

    with open_engine(folder, device, max_prefill_token_num=37, enable_prefix_caching=True) as engine:
        for tokens, cached in [(hidden, 0), (other, 64), (hidden, 192)]:
            (update,) = run(engine, with_embeddings(tokens))
            assert update.cached_tokens == cached
            expected = reference(torch.tensor([prompt[:100] + tokens + prompt[160:]])).logits[0, -1:]
            assert_close(expected, update.logits, WORST_ROW_FACTOR * kl_limit(engine, device))


def test_the_cache_keys_on_salt_and_rope_stretch_and_holds_answers(tmp_path, device):
    folder = write_checkpoint(tmp_path, Recipe(positions=192, rope_scaling={"type": "dynamic", "factor": 4.0}))
    (prompt,) = random_prompts([70], 515)
    with open_engine(folder, device, enable_prefix_caching=True) as engine:
        (first,) = run(engine, make_request(prompt, max_new_tokens=70))
        turn = prompt + first.token_ids

        def cached(tokens, salt=""):
            return run(engine, make_request(tokens, max_new_tokens=1, cache_salt=salt))[0].cached_tokens

        assert cached(turn) == 128
        assert [cached(turn, "key\udcff"), cached(turn, "key\udcff")] == [0, 128]
        assert cached(turn + prompt) == 0
