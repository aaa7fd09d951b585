"""Gemma 3 and 4 give transformers' logits after images, on every device and at any `tp`."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from support.edited_checkpoints import edited
from support.images import blotches, encode, image_part, open_pipeline, user
from support.matching import MEAN_KL_LIMITS, assert_match, divergences, open_engine
from support.requests import run
from support.saved_gemmas import FULL, GEMMA3, GEMMA4, GEMMA4_E, WINDOWED, sharp_gemma
from support.saved_vision_models import pictured_request, run_with
from support.sharp_towers import Shown, around, text_of, write_with_tower
from support.text_folders import edit_json
from tailrace import CheckpointError, GenerationConfig

# Heads of 72, as published, and an MLP that no tile divides.
TOWER = {"hidden_size": 144, "intermediate_size": 204, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP = TOWER | {"patch_size": 4, "image_size": 96, "vision_use_head": False, "layer_norm_eps": 0.05}
LARGE_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 72, "patch_size": 4, "position_embedding_size": 240}
LARGE_TOWER |= {"standardize": True, "rms_norm_eps": 0.05}
E_TOWER = LARGE_TOWER | {"hidden_size": 128, "head_dim": 64, "standardize": False, "use_clipped_linears": True}
NO_TOWER = {"patch_size": 4, "mm_embed_dim": 136, "output_proj_dims": 136, "mm_posemb_size": 80, "rms_norm_eps": 0.05}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": [WINDOWED, FULL], "num_attention_heads": 2}
BOTH_WAYS = GEMMA4 | TWO_LAYERS | {"use_bidirectional_attention": "vision"}
UNIFIED = {key: value for key, value in BOTH_WAYS.items() if key != "hidden_size_per_layer_input"}
# The model's type, its decoder, its tower and its own fields.
MODELS = {
    "3": ("gemma3", GEMMA3 | TWO_LAYERS | {"final_logit_softcapping": None}, SIGLIP, {"mm_tokens_per_image": 64}),
    "4-large": ("gemma4", BOTH_WAYS, LARGE_TOWER, {}),
    "4-e": ("gemma4", GEMMA4_E | {"num_attention_heads": 2, "pad_token_id": 5}, E_TOWER, {}),
    "4-unified": ("gemma4_unified", UNIFIED, NO_TOWER, {}),
}
GEMMA3_PROCESSOR = transformers.Gemma3ImageProcessorPil(size={"height": 96, "width": 96})
GEMMA4_PROCESSOR = transformers.Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=70)
# For Gemma 4, 10 x 6 tokens, 4 x 14 and 70 x 1. All are longer than the window.
IMAGES = [blotches(seed, size) for seed, size in enumerate([(278, 182), (90, 260), (400, 5)])]


def shown(name, model, images=IMAGES):
    if name == "3":
        pixels = GEMMA3_PROCESSOR(images, return_tensors="pt").pixel_values
        return Shown(model, {"pixel_values": pixels}, "token_type_ids")
    # The unified model's processor needs torchvision. Its patches are as large as a token.
    whole = {"patch_size": 12, "pooling_kernel_size": 1} if name == "4-unified" else {}
    inputs = GEMMA4_PROCESSOR(images, return_tensors="pt", **whole)
    return Shown(model, {key: inputs[key] for key in ("pixel_values", "image_position_ids")}, "mm_token_type_ids")


def write(folder, name, model, **options):
    if name == "3":
        return write_with_tower(folder, model, GEMMA3_PROCESSOR, ["<start_of_image>", "<end_of_image>"], **options)
    return write_with_tower(folder, model, GEMMA4_PROCESSOR, ["<|image>", "<image|>"], **options)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def model_and_folder(name, published=True):
        model_type, decoder, tower, fields = MODELS[name]
        model = around(sharp_gemma(f"{model_type}_text", torch.float16, **decoder), model_type, tower, **fields)
        return model, write(tmp_path_factory.mktemp(name), name, model, published=published)

    return model_and_folder


@pytest.fixture(scope="module")
def pipes(saved):
    with open_pipeline(saved("3")[1]) as gemma3, open_pipeline(saved("4-large")[1]) as gemma4:
        yield {"3": gemma3, "4-large": gemma4}


def limit_of(pipe, device):
    """A CPU's activations are f32."""
    return MEAN_KL_LIMITS["float16" if device == "cpu" else pipe._runner.info.vision.dtype]


@pytest.mark.parametrize(
    ("name", "ranks", "published"),
    [*((name, 1, True) for name in MODELS), ("3", 2, False), ("4-large", 3, False), ("4-unified", 2, False)],
)
def test_the_logits_match(saved, device, name, ranks, published):
    model, folder = saved(name, published)
    # A step could end within each image.
    with open_pipeline(folder, device, max_prefill_token_num=75, tp=ranks, devices=[0] * ranks) as pipe:
        assert_match(shown(name, model), [run_with(pipe, IMAGES)], limit_of(pipe, device))


@pytest.mark.parametrize("name", ["3", "4-large"])
def test_the_match_needs_images_that_see_themselves(saved, pipes, name):
    causal = shown(name, saved(name)[0])
    causal.marks = None
    assert divergences(causal, [run_with(pipes[name], IMAGES)])[0].mean() > 5 * max(MEAN_KL_LIMITS.values())


@pytest.mark.parametrize("name", MODELS)
def test_an_update_takes_transformers_names_under_activation_checkpointing(saved, name):
    model, folder = saved(name)
    trained = copy.deepcopy(model).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for values in trained.parameters():
        values.copy_((values * (1 + 0.2 * torch.randn(values.shape, generator=generator))).half())
    wrapped = ".layers.0._checkpoint_wrapped_module."
    with open_pipeline(folder) as pipe:
        pipe.update_weights({key.replace(".layers.0.", wrapped): each for key, each in trained.named_parameters()})
        assert_match(shown(name, trained, IMAGES[:1]), [run_with(pipe, IMAGES[:1])], limit_of(pipe, "cpu"))


def test_each_clip_counts(saved):
    """The engine has them all, so it must differ from a reference that lacks one."""
    model, folder = saved("4-e")
    with open_pipeline(folder) as pipe:
        found = run_with(pipe, IMAGES[:1])
    parts = ["self_attn.k", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"]
    for bound in (f"{part}_proj.{side}_max" for part in parts for side in ("input", "output")):
        lacking = copy.deepcopy(model)
        for layer in lacking.model.vision_tower.encoder.layers:
            layer.get_buffer(bound).fill_(torch.inf)
        assert divergences(shown("4-e", lacking, IMAGES[:1]), [found])[0].mean() > MEAN_KL_LIMITS["float16"], bound


def test_a_tower_that_overflows_float16_still_matches(saved, device, tmp_path):
    model = copy.deepcopy(saved("4-large")[0])
    for layer in model.model.vision_tower.encoder.layers:
        layer.mlp.gate_proj.linear.weight[:4] *= 1024
        layer.mlp.up_proj.linear.weight[:4] *= 1024
        layer.mlp.down_proj.linear.weight[:, :4] /= 1024
    with open_pipeline(write(tmp_path, "4-large", model), device, dtype="float16") as pipe:
        info = pipe._runner.info
        assert (info.dtype, info.vision.dtype) == ("float16", "bfloat16")
        assert any("overflow float16" in notice for notice in info.notices)
        assert_match(shown("4-large", model, IMAGES[:1]), [run_with(pipe, IMAGES[:1])], limit_of(pipe, device))


def test_bits_ignore_chunks_caches_neighbours_and_preemption(saved):
    """The first two share a prefix that ends within a picture."""
    grids = [[(5, 9), (6, 4)], [(5, 9), (6, 4), (1, 1)], [(4, 6), (7, 3)], [(6, 4), (9, 5), (2, 11)]]
    requests = [pictured_request(seed, own, 130, tile_size=12) for seed, own in enumerate(grids)]
    folder = saved("4-large")[1]
    with open_engine(folder) as engine:
        expected = [(one.token_ids, one.logprobs) for request in requests for one in run(engine, request)]
    tight = {"max_prefill_token_num": 45, "cache_max_entry_count": 6, "max_tile_batch": 90, "tile_cache_size": 90}
    with open_engine(folder, enable_prefix_caching=True, **tight) as engine:
        assert [(one.token_ids, one.logprobs) for one in run(engine, *requests)] == expected
        assert engine.stats().preemptions > 0
        run(engine, requests[0])
        [resumed] = run(engine, requests[1])
        assert (resumed.cached_tokens, resumed.token_ids, resumed.logprobs) == (64, *expected[1])
        for grid, fix in ((23, 2), "Raise max_prefill_token_num to 46"), ((81, 1), "sides of 960 at most"):
            assert fix in run(engine, pictured_request(0, [grid], tile_size=12))[0].error_message


def test_a_cpus_step_holds_the_largest_image(saved):
    with open_pipeline(saved("4-unified")[1]) as pipe:
        response = pipe([user(image_part(IMAGES[0], max_soft_tokens=1120))], GenerationConfig(max_new_tokens=1))
    assert response.finish_reason == "length", response.error_message
    assert response.input_token_len > 1100


def pixels_of(ids):
    return [np.frombuffer(one.tobytes(), np.uint8).reshape(one.height, one.width, 3) for _, one in ids.pictures]


SIZES = st.tuples(*[st.integers(4, 1400) | st.sampled_from([4, 96, 256, 512])] * 2)


@settings(max_examples=30)
@given(SIZES, st.sampled_from([{}, {"max_soft_tokens": 140}, {"max_soft_tokens": 560}]))
def test_gemma_4s_pixels_are_the_processors(pipes, size, options):
    image = blotches(0, size)
    ids = encode(pipes["4-large"], [user(image_part(image, **options))], templated=False)
    expected = GEMMA4_PROCESSOR([image], do_rescale=False, **options)
    [tokens], [pixels] = expected.num_soft_tokens_per_image, pixels_of(ids)
    patches = pixels.reshape(len(pixels) // 4, 4, -1, 4, 3).swapaxes(1, 2).reshape(-1, 48)
    np.testing.assert_array_equal(patches, expected.pixel_values[0][: 9 * tokens])
    assert text_of(pipes["4-large"], ids, "?") == f"<|image>{'?' * tokens}<image|>"


@settings(max_examples=30)
@given(SIZES, st.booleans())
def test_gemma_3s_pixels_are_the_processors(pipes, size, pans):
    image = blotches(0, size)
    ids = encode(pipes["3"], [user(image_part(image, do_pan_and_scan=pans))], templated=False)
    usual = transformers.Gemma3Processor.images_kwargs | {"do_pan_and_scan": pans}
    expected = GEMMA3_PROCESSOR([image], do_rescale=False, do_normalize=False, **usual)
    np.testing.assert_array_equal(np.stack(pixels_of(ids)).transpose(0, 3, 1, 2), expected.pixel_values)
    whole = object.__new__(transformers.Gemma3Processor)
    whole.full_image_sequence = f"\n\n<start_of_image>{'?' * 64}<end_of_image>\n\n"
    assert text_of(pipes["3"], ids, "?") == whole.replace_image_token(expected, 0)


def test_the_processors_file_can_turn_on_pan_and_scan(saved, tmp_path):
    folder = edited(saved("3")[1], tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", do_pan_and_scan=True, pan_and_scan_min_crop_size=50)
    with open_pipeline(folder) as pipe:
        for options, tiles in ({}, 4), ({"max_dynamic_patch": 2}, 3), ({"do_pan_and_scan": False}, 1):
            assert len(encode(pipe, [user(image_part(IMAGES[1], **options))]).pictures) == tiles


def test_a_calls_options_reach_its_images(pipes):
    ask = functools.partial(pipes["4-large"], ("What?", IMAGES[0]), GenerationConfig(max_new_tokens=1))
    assert ask(mm_processor_kwargs={"max_soft_tokens": 140}).input_token_len == ask().input_token_len + 14 * 9 - 10 * 6


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [
        ("4-large", {"type": "input_audio", "input_audio": {"data": ""}}, "type input_audio"),
        ("4-large", {"type": "video_url", "video_url": {"url": "river.mp4"}}, "lacks Gemma 4's video"),
        ("4-large", image_part(IMAGES[0], max_soft_tokens=100), "max_soft_tokens is 100"),
        ("4-large", image_part(IMAGES[0], max_pixels=5000), "use max_soft_tokens"),
        ("3", image_part(IMAGES[0], max_soft_tokens=70), "has max_soft_tokens"),
    ],
)
def test_a_bad_part_is_refused(pipes, name, part, message):
    assert message in pipes[name]([user(part, "What?")]).error_message


def test_audio_tensors_go_unused(saved, pipes, tmp_path):
    audio = dict.fromkeys(("model.audio_tower.output_proj.weight", "model.embed_audio.proj.weight"), torch.ones(8, 8))
    with open_pipeline(edited(saved("4-large")[1], tmp_path / "model", tensors=lambda own: own | audio)) as pipe:
        np.testing.assert_array_equal(run_with(pipe, IMAGES[:1]).logits, run_with(pipes["4-large"], IMAGES[:1]).logits)


@pytest.mark.parametrize(
    ("name", "file", "key", "value"),
    [
        ("3", "config", "mm_tokens_per_image", 25),
        ("3", "vision_config", "model_type", "clip_vision_model"),
        ("3", "preprocessor_config", "size", {"height": 224, "width": 224}),
        ("4-large", "vision_config", "num_key_value_heads", 1),
        ("4-large", "vision_config", "head_dim", 64),
        ("4-large", "vision_config", "hidden_activation", "silu"),
        ("4-large", "preprocessor_config", "pooling_kernel_size", 2),
        ("4-large", "preprocessor_config", "image_mean", [0.5, 0.5, 0.5]),
        ("4-unified", "vision_config", "output_proj_dims", 64),
    ],
)
def test_a_setting_that_we_cannot_follow_is_refused(saved, tmp_path, name, file, key, value):
    fields = {"config": {key: value}, "vision_config": {"vision_config": {key: value}}}.get(file)
    folder = edited(saved(name)[1], tmp_path / "model", fields)
    if fields is None:
        edit_json(folder / f"{file}.json", **{key: value})
    with pytest.raises(CheckpointError, match=key):
        open_pipeline(folder)
