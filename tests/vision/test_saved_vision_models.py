"""Qwen-VL and the later InternVLs give transformers' logits after images, on every device and at any `tp`."""

import dataclasses
import functools
import json
import shutil
import types

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from support.checkpoints import Recipe
from support.expert_checkpoints import routed_model
from support.images import blotches, encode, image_part, open_pipeline, user
from support.matching import MEAN_KL_LIMITS, assert_match, divergences, kl_limit, open_engine
from support.quantizing import quantized
from support.requests import run
from support.saved_models import sharp_model
from support.saved_vision_models import (
    IMAGE_ID,
    QwenRecipe,
    ShownImages,
    internvl_model,
    internvl_processor,
    pictured_request,
    qwen_model,
    run_with,
    write_authors_internvl,
    write_internvl,
    write_qwen,
)
from support.text_folders import edit_json
from support.vision_checkpoints import VisionRecipe
from tailrace import CheckpointError, GenerationConfig, _core
from tailrace.text.content import ImagePart
from tailrace.vision.tiling import tiling_for

DECODER = QwenRecipe().decoder
WIDE_HEADS = dataclasses.replace(DECODER, head_dim=128, heads=2, kv_heads=1)
QWENS = {
    "2.5": QwenRecipe(),
    "2.5-nested": QwenRecipe(
        decoder=dataclasses.replace(DECODER, dtype="bfloat16", tied=True), heads=1, head_dim=128, published=False
    ),
    "2.5-awq": QwenRecipe(decoder=dataclasses.replace(WIDE_HEADS, group_size=128)),
    "2": QwenRecipe("qwen2_vl", dataclasses.replace(WIDE_HEADS, tied=True), heads=3),
    "2-nested": QwenRecipe("qwen2_vl", head_dim=64, published=False),
}
# 10 x 6 tokens, with cut windows at both edges; then 3 x 9, and one that is enlarged to 3 x 2.
IMAGES = [blotches(seed, size) for seed, size in enumerate([(278, 182), (90, 260), (30, 20)])]
SMALL_TOWER = VisionRecipe("300m", Recipe("qwen2", hidden_size=320))
LARGE_TOWER = VisionRecipe("6b", Recipe("qwen2", hidden_size=320), hidden_size=256, layers=3, select_layer=-2)
INTERNLM3 = {"model_type": "internlm3", "architectures": ["InternLM3ForCausalLM"], "bias": False, "qkv_bias": False}
# Every expert is chosen, since rounding would turn an image row's near tie into another choice.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
# The layout, the tower, the decoder's type and its fields.
INTERNVLS = {
    "hf-qwen2": ("published", SMALL_TOWER, "qwen2", {"tie_word_embeddings": True}),
    "hf-qwen3": ("nested", LARGE_TOWER, "qwen3", {}),
    "hf-llama": ("published", LARGE_TOWER, "llama", {"num_attention_heads": 4}),
    "hf-qwen3-moe": ("published", SMALL_TOWER, "qwen3_moe", EXPERTS),
    "qwen3-moe": ("authors", SMALL_TOWER, "qwen3_moe", EXPERTS),
    "qwen3": ("authors", SMALL_TOWER, "qwen3", {}),
    "llama": ("authors", LARGE_TOWER, "llama", {"num_attention_heads": 4}),
    "internlm3": ("authors", SMALL_TOWER, "llama", {"num_attention_heads": 4}),
}


@pytest.fixture(scope="module")
def qwen_folder(tmp_path_factory):
    return functools.cache(lambda name="2.5": write_qwen(tmp_path_factory.mktemp("qwen"), QWENS[name]))


@pytest.fixture(scope="module")
def qwen_pipe(qwen_folder):
    with open_pipeline(qwen_folder()) as pipe:
        yield pipe


@pytest.fixture(scope="module")
def internvl(tmp_path_factory):
    @functools.cache
    def folder_and_model(name):
        layout, recipe, model_type, fields = INTERNVLS[name]
        folder = tmp_path_factory.mktemp("internvl")
        decoder = (routed_model if fields is EXPERTS else sharp_model)(model_type, torch.float16, **fields)
        model = internvl_model(recipe, decoder)
        if layout == "authors":
            return write_authors_internvl(folder, recipe, decoder, **(INTERNLM3 if name == "internlm3" else {})), model
        return write_internvl(folder, recipe, model, layout == "published"), model

    return folder_and_model


def qwen_reference(name, images=IMAGES, plain_positions=False, **tower_fields):
    inputs = transformers.Qwen2VLImageProcessorPil()(images, return_tensors="pt")
    return ShownImages(qwen_model(QWENS[name], **tower_fields), inputs, plain_positions)


@pytest.mark.parametrize(("name", "ranks"), [*((name, 1) for name in QWENS), ("2.5-awq", 2), ("2", 4)])
def test_qwens_logits_match(qwen_folder, device, name, ranks):
    # Chunks end within the first two images.
    with open_pipeline(qwen_folder(name), device, max_prefill_token_num=45, tp=ranks, devices=[0] * ranks) as pipe:
        assert_match(qwen_reference(name), [run_with(pipe, IMAGES)], kl_limit(pipe._runner.engine, device))


def test_a_picture_of_several_parts_passes_round_the_ranks(qwen_folder, device):
    """All but attention takes 1,024 rows at a time on a CPU, and 16,384 on a GPU."""
    images = [IMAGES[2], blotches(3, (532, 420) if device == "cpu" else (1932, 1708)), IMAGES[1]]
    inputs = transformers.Qwen2VLImageProcessorPil(max_pixels=12845056)(images, return_tensors="pt")
    limits = {"session_len": 4608, "max_prefill_token_num": 4608, "hf_overrides": {"max_position_embeddings": 4608}}
    with open_pipeline(qwen_folder(), device, tp=2, devices=[0, 0], **limits) as pipe:
        assert_match(ShownImages(qwen_model(QWENS["2.5"]), inputs), [run_with(pipe, images)], MEAN_KL_LIMITS["float16"])


@pytest.mark.parametrize("fault", [{"plain_positions": True}, {"fullatt_block_indexes": [0, 1, 2]}])
def test_the_match_needs_the_positions_and_the_windows(qwen_pipe, fault):
    found = run_with(qwen_pipe, IMAGES)
    [rows] = divergences(qwen_reference("2.5", **fault), [found])
    assert rows[found.prompt_length :].mean() > 5 * max(MEAN_KL_LIMITS.values())


@pytest.mark.parametrize("name", INTERNVLS)
def test_internvls_logits_match(internvl, device, name):
    folder, model = internvl(name)
    inputs = internvl_processor(INTERNVLS[name][1])(
        IMAGES[:2], crop_to_patches=True, max_patches=6, return_tensors="pt"
    )
    with open_pipeline(folder, device) as pipe:
        assert_match(ShownImages(model, inputs), [run_with(pipe, IMAGES[:2])], MEAN_KL_LIMITS["float16"])


def test_bits_ignore_chunks_caches_neighbours_and_preemption(qwen_folder):
    """The first two share a prefix that ends within a picture, and 4 x 6 takes as many tokens as 6 x 4."""
    grids = [[(5, 9), (6, 4)], [(5, 9), (6, 4), (1, 1)], [(4, 6), (7, 3)], [(6, 4), (9, 5), (2, 11)]]
    requests = [pictured_request(seed, own, 140) for seed, own in enumerate(grids)]
    with open_engine(qwen_folder()) as engine:
        expected = [run(engine, request)[0] for request in requests]
    tight = {"max_prefill_token_num": 17, "cache_max_entry_count": 7, "max_tile_batch": 45, "tile_cache_size": 70}
    with open_engine(qwen_folder(), enable_prefix_caching=True, **tight) as engine:
        for _ in range(2):
            found = run(engine, *requests)
            assert [(one.token_ids, one.logprobs) for one in found] == [(e.token_ids, e.logprobs) for e in expected]
        run(engine, requests[0])
        assert run(engine, requests[1])[0].cached_tokens == 64
        assert engine.stats().preemptions > 0
        assert engine.stats().tiles_reused > 0
        [refused] = run(engine, pictured_request(0, [(23, 2)]))
        assert f"Lower max_pixels to {45 * 28 * 28}" in refused.error_message


@settings(max_examples=40)
@given(
    st.tuples(*[st.integers(5, 900) | st.sampled_from([14, 42, 70, 98])] * 2),
    st.just({})
    | st.fixed_dictionaries({"min_pixels": st.integers(1, 90000), "max_pixels": st.integers(90000, 400000)}),
)
def test_qwens_pixels_are_the_processors(qwen_pipe, size, options):
    image = blotches(0, size)
    [(_, picture)] = encode(qwen_pipe, [user(image_part(image, **options))]).pictures
    bounds = {"min_pixels": 3136, "max_pixels": 12845056} | options
    expected = transformers.Qwen2VLImageProcessorPil(**bounds, do_rescale=False, do_normalize=False)([image])
    assert (1, picture.height // 14, picture.width // 14) == tuple(expected.image_grid_thw[0])
    pixels = np.frombuffer(picture.tobytes(), np.uint8).reshape(picture.height // 28, 2, 14, -1, 2, 14, 3)
    patches = np.asarray(expected.pixel_values).reshape(-1, 3, 2, 14, 14)[:, :, 0]
    np.testing.assert_array_equal(pixels.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 14, 14), patches)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [({}, 36 * 25), ({"max_dynamic_patch": 1}, 19 * 13), ({"resized_width": 280, "resized_height": 420}, 10 * 15)],
)
def test_other_options_of_an_image(qwen_pipe, options, tokens):
    assert encode(qwen_pipe, [user(image_part(blotches(0, (1000, 700)), **options))]).count(IMAGE_ID) == tokens


def test_the_default_size_gives_way_to_the_towers_memory(qwen_folder, caplog):
    vision = types.SimpleNamespace(tile_size=28, max_picture_tiles=24)
    _, picture, _ = tiling_for("qwen2_vl", "", vision, qwen_folder(), 4096).lay_out(IMAGES[0], ImagePart(None), False)
    assert picture.size == (6 * 28, 3 * 28)
    assert f"shrunk to {24 * 28 * 28} pixels" in caplog.text


def prompt_text(pipe, prompt):
    ids = [token for token in encode(pipe, prompt) if token != IMAGE_ID]
    return pipe._runner.vocabulary.to_bytes(ids, skip_special=False).decode()


def test_the_prompts(qwen_pipe, internvl):
    turn = "<|im_start|>user\n{}What?<|im_end|>\n<|im_start|>assistant\n"
    assert prompt_text(qwen_pipe, ("What?", IMAGES[1:])) == turn.format("<|vision_start|><|vision_end|>" * 2)
    with open_pipeline(internvl("hf-qwen2")[0]) as pipe:
        assert prompt_text(pipe, ("What?", IMAGES[0])) == turn.format("<img></img>\n")
    system = (
        "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
    )
    with open_pipeline(internvl("qwen3")[0]) as pipe:
        expected = f"<|im_start|>system\n{system}<|im_end|>\n" + turn.format("<img></img>\n")
        assert prompt_text(pipe, ("What?", IMAGES[0])) == expected
        assert "use max_dynamic_patch" in pipe([user(image_part(IMAGES[0], max_pixels=5000))]).error_message


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"type": "audio_url", "audio_url": {"url": "river.wav"}}, "type audio_url"),
        (image_part(blotches(0, (603, 3))), "over 200 times"),
        (image_part(IMAGES[0], min_pixels=9000, max_pixels=8000), "keep it within max_pixels"),
        (image_part(IMAGES[0], max_pixels=0), "max_pixels is 0"),
        (image_part(IMAGES[0], resized_width=280), "give both"),
        (image_part(IMAGES[0], min_pixels=1 << 30), "session_len is 4096"),
    ],
)
def test_a_bad_part_is_refused(qwen_pipe, part, message):
    assert message in qwen_pipe([user(part, "What?")]).error_message


@pytest.mark.parametrize(
    ("model", "file", "path", "value"),
    [
        ("2.5", "config", "rope_scaling.mrope_section", [16, 24, 24]),
        ("2.5", "config", "rope_scaling.mrope_interleaved", True),
        ("2.5", "config", "vision_config.hidden_act", "gelu"),
        ("2.5", "config", "vision_config.window_size", 27),
        ("2.5", "config", "vision_config.num_heads", 3),
        ("2.5", "config", "vision_config.in_chans", 4),
        ("2.5", "config", "model_type", "qwen2_5_omni"),
        ("2.5", "preprocessor_config", "image_mean", [0.5, 0.5, 0.5]),
        ("2.5", "preprocessor_config", "merge_size", 3),
        ("2.5", "preprocessor_config", "do_resize", False),
        ("hf-qwen2", "config", "vision_config.use_mean_pooling", False),
        ("hf-qwen2", "config", "vision_config.image_size", [112, 224]),
        ("hf-qwen2", "config", "vision_feature_select_strategy", "full"),
        ("hf-qwen2", "config", "projector_hidden_act", "silu"),
        ("hf-qwen2", "config", "text_config.model_type", "gpt_oss"),
        ("hf-qwen2", "preprocessor_config", "size", {"height": 384, "hidden_size": 384}),
    ],
)
def test_a_setting_that_we_cannot_follow_is_refused(qwen_folder, internvl, tmp_path, model, file, path, value):
    folder = shutil.copytree(qwen_folder() if model in QWENS else internvl(model)[0], tmp_path / "model")
    values = json.loads((folder / f"{file}.json").read_text())
    *outer, key = path.split(".")
    functools.reduce(dict.get, outer, values)[key] = value
    edit_json(folder / f"{file}.json", **values)
    with pytest.raises(CheckpointError, match=key):
        open_pipeline(folder)


def test_a_gpu_refuses_other_heads(qwen_folder):
    options = _core.EngineOptions()
    assert not _core.inspect(str(qwen_folder()), options, 24 << 30).misfit
    options.config_overrides = json.dumps({"vision_config": {"num_heads": 4}})
    assert "heads have 40 dimensions" in _core.inspect(str(qwen_folder()), options, 24 << 30).misfit


def test_qwen_without_its_tower(qwen_folder, qwen_pipe):
    config = GenerationConfig(max_new_tokens=4, ignore_eos=True, output_logits="all")
    with open_pipeline(qwen_folder(), language_model_only=True) as pipe:
        assert torch.equal(pipe("A river.", config).logits, qwen_pipe("A river.", config).logits)


def test_qwen_is_quantised_on_samples_with_images(qwen_folder, tmp_path, device):
    IMAGES[0].save(tmp_path / "river.png")
    chat = [user(image_part("river.png", max_pixels=20000), "What?"), {"role": "assistant", "content": "Water."}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}) + "\n" + json.dumps("A text. " * 40))
    outcome = quantized(qwen_folder("2-nested"), tmp_path / "out", device, calib_dataset=tmp_path / "chats.jsonl")
    [(_, picture)] = outcome.samples[-1].pictures
    assert picture.width * picture.height <= 20000
    with open_pipeline(outcome.folder, device) as pipe:
        [rows] = divergences(qwen_reference("2-nested"), [run_with(pipe, IMAGES)])
    assert rows.mean() < 0.7
