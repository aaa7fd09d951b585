"""Every vision family gives transformers' logits after an image, on every device."""

import dataclasses
import functools

import numpy as np
import pytest

from support.checkpoints import Recipe
from support.images import blotches, encode, image_part, open_pipeline, user
from support.matching import DECODE_STEPS, MEAN_KL_LIMITS, Run, assert_match, divergences, kl_limit
from support.vision_checkpoints import VisionRecipe, write_vision_checkpoint
from support.vision_references import VisionReference
from tailrace import GenerationConfig, _core
from tailrace._loading.libraries import library_folders

AWQ = Recipe("internlm2", group_size=128, head_dim=128, heads=2, kv_heads=1, shards=3)
RECIPES = {
    "xcomposer2-vl": VisionRecipe("vl", Recipe("internlm2", "bfloat16", shards=2)),
    "xcomposer2-4khd": VisionRecipe("4khd", Recipe("internlm2", shards=2)),
    "xcomposer2-4khd-awq": VisionRecipe("4khd", AWQ),
    "xcomposer2-4khd-awq-unsaid": VisionRecipe("4khd", AWQ, says_awq=False),
    "xcomposer2d5": VisionRecipe("2.5", Recipe("internlm2", shards=2)),
    "xcomposer2d5-awq": VisionRecipe("2.5", AWQ),
    "internvl2-300m-qwen2": VisionRecipe("300m", Recipe("qwen2", tied=True), internvl_tile=448),
    "internvl2-300m-internlm2-awq": VisionRecipe("300m", AWQ),
    "internvl2-6b-internlm2": VisionRecipe("6b", Recipe("internlm2", "bfloat16", shards=3), hidden_size=256),
    "internvl2-6b-qwen2": VisionRecipe("6b", Recipe("qwen2"), hidden_size=256),
    "internvl2-padded-mlp": VisionRecipe("300m", intermediate_size=100),
    "internvl2-older": VisionRecipe("300m", layers=3, select_layer=-2, ps_version="v1"),
}
# Each image's size and tile budget: one lying and one upright, and a grid of two by two where tiles are small.
IMAGES = {
    "vl": [((278, 182), 1)],
    "4khd": [((300, 270), 4), ((90, 230), 2)],
    "2.5": [((300, 700), 2)],
    "300m": [((278, 182), 6), ((100, 110), 1)],
    "6b": [((182, 278), 12), ((300, 100), 3)],
}


@pytest.fixture(scope="module")
def folder_for(tmp_path_factory):
    return functools.cache(lambda recipe: write_vision_checkpoint(tmp_path_factory.mktemp("model"), recipe))


def images_for(recipe):
    return [(blotches(seed, size), budget) for seed, (size, budget) in enumerate(IMAGES[recipe.kind])]


def run_with_images(pipe, images):
    """The run, and the places of its image rows."""
    parts = [image_part(image, max_dynamic_patch=budget) for image, budget in images]
    prompt = [user("What is " + " or ".join(["<IMAGE_TOKEN>"] * len(images)) + " a picture of?", *parts)]
    fields = {"temperature": 1.0, "top_k": 0, "random_seed": 1, "ignore_eos": True, "output_logits": "all"}
    response = pipe(prompt, GenerationConfig(max_new_tokens=DECODE_STEPS + 1, **fields))
    assert response.finish_reason == "length", response.error_message
    ids = encode(pipe, prompt)
    run = Run(len(ids), ids + response.token_ids[:-1], response.logits.numpy())
    return run, [place for place, token in enumerate(ids) if token == 0]


@functools.cache
def reference_for(recipe, places, lora=True):
    reference = VisionReference(recipe, lora)
    reference.show(list(places), images_for(recipe))
    return reference


@pytest.mark.parametrize("name", RECIPES)
def test_logits_match(folder_for, device, name):
    recipe = RECIPES[name]
    with open_pipeline(folder_for(recipe), device, max_prefill_token_num=700) as pipe:
        assert pipe.backend_config.model_format == ("awq" if recipe.decoder.group_size else "hf")
        run, places = run_with_images(pipe, images_for(recipe))
        assert_match(reference_for(recipe, tuple(places)), [run], kl_limit(pipe._runner.engine, device))


@pytest.mark.parametrize("name", ["xcomposer2-4khd-awq", "xcomposer2d5"])
def test_the_match_needs_the_lora(folder_for, name):
    recipe = RECIPES[name]
    with open_pipeline(folder_for(recipe)) as pipe:
        run, places = run_with_images(pipe, images_for(recipe))
    [rows] = divergences(reference_for(recipe, tuple(places), lora=False), [run])
    assert rows[run.prompt_length :].mean() > 5 * max(MEAN_KL_LIMITS.values())


@pytest.mark.parametrize(
    ("name", "rows"),
    [("xcomposer2-vl", 1225), ("xcomposer2d5", 841), ("xcomposer2-4khd", 3661), ("internvl2-300m-qwen2", 1792)],
)
def test_the_rows_of_a_small_image(folder_for, name, rows):
    with open_pipeline(folder_for(RECIPES[name]), session_len=4608) as pipe:
        assert encode(pipe, ("describe this image", blotches(0))).count(0) == rows


def test_the_lora_sets_of_other_modes_are_never_read(folder_for, device):
    """They hold NaN, so the logits show that none is used. Here no byte is loaded for them either."""

    def bytes_loaded(recipe):
        options, reports = _core.EngineOptions(), []
        options.device, options.session_len, options.cache_max_entry_count = device, 64, 2
        options.library_folders = library_folders()
        engine = _core.Engine(str(folder_for(recipe)), options, lambda *figures: reports.append(figures))
        engine.close()
        return reports[-1], engine.info.weight_bytes

    whole = RECIPES["xcomposer2d5-awq"]
    bare = dataclasses.replace(whole, extra_loras=False)
    whole_size, bare_size = (sum(file.stat().st_size for file in folder_for(r).glob("*.bin")) for r in (whole, bare))
    assert whole_size > 1.3 * bare_size
    assert bytes_loaded(whole) == bytes_loaded(bare)


@pytest.mark.parametrize("name", ["xcomposer2d5", "internvl2-6b-qwen2"])
def test_the_language_model_alone(folder_for, name):
    config = GenerationConfig(max_new_tokens=4, ignore_eos=True, output_logits="all")
    with open_pipeline(folder_for(RECIPES[name])) as pipe:
        expected, weight_bytes = pipe("Describe a river.", config), pipe._runner.info.weight_bytes
    with open_pipeline(folder_for(RECIPES[name]), language_model_only=True) as pipe:
        text, image = pipe(["Describe a river.", ("What is it?", blotches(0))], config)
        assert pipe._runner.info.weight_bytes < 0.7 * weight_bytes
    np.testing.assert_array_equal(text.logits, expected.logits)
    assert image.error_code == "unsupported_feature"
    assert "language_model_only" in image.error_message
