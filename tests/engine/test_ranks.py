"""A model sharded among ranks gives the logits of the whole one."""

import dataclasses
import shutil

import numpy as np
import pytest
import torch

from support.checkpoints import Recipe, write_checkpoint
from support.gpus import needs_gpu
from support.matching import DECODE_STEPS, WORST_ROW_FACTOR, open_engine, random_prompts
from support.requests import make_request, run
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from tailrace import _core

KL_LIMIT = 0.001
RANK_COUNTS = (2, 3, 4, 8)
IMAGE_START = 3


def _decoder(family, vocabulary, hidden_size, intermediate_size, heads, kv_heads, **fields):
    sizes = {
        "vocabulary": vocabulary,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "heads": heads,
        "kv_heads": kv_heads,
    }
    return Recipe(family, head_dim=hidden_size // heads, shards=4, **sizes, **fields)


# At their published widths, with two layers.
MODELS = {
    "glm4-9b": _decoder("glm4", 151552, 4096, 13696, 32, 2, biased=True),
    "internvl2-1b": VisionRecipe(
        "300m", _decoder("qwen2", 151655, 896, 4864, 14, 2, tied=True), 1024, 4096, internvl_tile=448
    ),
    "internvl2-26b": VisionRecipe(
        "6b", _decoder("internlm2", 92553, 6144, 16384, 48, 8), 3200, 12800, internvl_tile=448
    ),
    "xcomposer2": VisionRecipe("4khd", _decoder("internlm2", 92544, 4096, 14336, 32, 8), 1024, 4096, rank=256),
}


def with_decoder(model, **changes):
    if isinstance(model, Recipe):
        return dataclasses.replace(model, **changes)
    return dataclasses.replace(model, decoder=with_decoder(model.decoder, **changes))


def reduced(model):
    """Keeps the counts of heads and of the MLP's groups."""
    decoder = getattr(model, "decoder", model)
    model = with_decoder(model, hidden_size=128, vocabulary=1003, head_dim=64 if decoder.heads == 14 else 32)
    if isinstance(model, Recipe):
        return model
    return dataclasses.replace(model, hidden_size=128, intermediate_size=192, layers=3, internvl_tile=112, rank=32)


def write(folder, model, device="cpu"):
    return (write_checkpoint if isinstance(model, Recipe) else write_vision_checkpoint)(folder, model, device)


def prompts_for(engine):
    """One of text alone, whose reply crosses a page's edge, and one with any picture that the model takes."""
    info = engine.info
    if info.vision is None:
        return [(prompt, None) for prompt in random_prompts([50, 7], info.vocab_size)]
    # Nine tiles make uneven parts for two ranks; large ones would cost too many rows of logits.
    size = info.vision.tile_size
    columns, rows = (3, 3) if size < 200 else (1, 1) if info.family == "xcomposer2" else (2, 1)
    pixels = np.random.default_rng(0).integers(0, 256, (rows * size, columns * size, 3), dtype=np.uint8)
    text, pictured = random_prompts([50, info.vision.image_rows(columns, rows) + 8], info.vocab_size)
    return [(text, None), (pictured, _core.Picture(pixels))]


def continue_all(engine, prompts, new_tokens, rows):
    requests = []
    for seed, (tokens, picture) in enumerate(prompts):
        requests.append(make_request(tokens, max_new_tokens=new_tokens, temperature=1.0, seed=seed, output_logits=rows))
        if picture:
            requests[-1].add_image(IMAGE_START, picture)
    updates = run(engine, *requests)
    assert [update.error_message for update in updates] == [""] * len(prompts)
    return updates


def divergence(expected, found):
    expected, found = (torch.from_numpy(np.array(logits)).double().log_softmax(-1) for logits in (expected, found))
    return (expected.exp() * (expected - found)).sum(-1)


def logits_at(whole, prompt, picture, reply):
    """The rows from which `reply` would be drawn."""
    [update] = continue_all(whole, [(prompt + reply[:-1], picture)], 0, "all")
    return np.array(update.logits[-len(reply) :])


def assert_shards_match(folder, device, rank_counts=RANK_COUNTS):
    settings = {"session_len": 1024, "cache_max_entry_count": 64, "max_prefill_token_num": 1024}
    settings |= {"max_tile_batch": 9, "tile_cache_size": 9}
    with open_engine(folder, device, **settings) as whole:
        prompts, known = prompts_for(whole), {}
        for ranks in rank_counts:
            with open_engine(folder, device, devices=[0] * ranks, **settings) as sharded:
                updates = continue_all(sharded, prompts, DECODE_STEPS + 1, "generation")
                assert len(sharded.info.rank_weight_bytes) == ranks
                assert max(sharded.info.rank_weight_bytes) < 0.8 * whole.info.weight_bytes
            for (prompt, picture), update in zip(prompts, updates, strict=True):
                text = (*prompt, *update.token_ids)
                if text not in known:
                    known[text] = logits_at(whole, prompt, picture, update.token_ids)
                rows = divergence(known[text], update.logits)
                assert rows.mean() < KL_LIMIT, f"{ranks} ranks, prompt of {len(prompt)}: mean KL {rows.mean():.2e}"
                assert rows.max() < WORST_ROW_FACTOR * KL_LIMIT, f"{ranks} ranks: KL {rows.max():.2e}"


@pytest.mark.parametrize("group_size", [0, 128], ids=["16-bit", "4-bit"])
@pytest.mark.parametrize("name", MODELS)
def test_reduced_models_on_the_cpu(tmp_path, name, group_size):
    assert_shards_match(write(tmp_path, with_decoder(reduced(MODELS[name]), group_size=group_size)), "cpu")


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("group_size", [0, 128], ids=["16-bit", "4-bit"])
@pytest.mark.parametrize("name", MODELS)
def test_real_widths_on_one_gpu(tmp_path, name, group_size):
    # Quantising leaves the vocabulary's tables alone, so writing their gigabytes twice would show nothing more.
    model = with_decoder(MODELS[name], group_size=group_size, **({"vocabulary": 8003} if group_size else {}))
    try:
        write(tmp_path / "model", model, "cuda")
        torch.cuda.empty_cache()
        assert_shards_match(tmp_path / "model", "cuda")
    finally:
        shutil.rmtree(tmp_path / "model")


def test_ranks_may_have_no_heads_and_no_mlp(tmp_path, device):
    recipe = Recipe("llama", group_size=128, biased=True, tied=True)
    assert_shards_match(write(tmp_path, recipe), device, [7])


def test_quantised_heads_too_small_to_part(tmp_path):
    recipe = Recipe("llama", group_size=32, heads=6, kv_heads=2, head_dim=16, hidden_size=96)
    assert_shards_match(write(tmp_path, recipe), "cpu", [6])
