"""Qwen3-VL and Qwen3.5 give transformers' logits after images, on every device and at any `tp`."""

import copy
import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from support.adapters import PEFT_PREFIX, random_half
from support.images import blotches, encode, image_part, open_pipeline, user
from support.matching import MEAN_KL_LIMITS, assert_match, divergences, kl_limit, open_engine
from support.quantizing import quantized
from support.requests import run
from support.saved_qwen3_vision import PROCESSOR, Qwen3Recipe, qwen3_model, write_qwen3
from support.saved_vision_models import IMAGE_ID, ShownImages, pictured_request, run_with
from support.text_folders import edit_json
from tailrace import CheckpointError, GenerationConfig, _core

RECIPES = {
    "vl": Qwen3Recipe("qwen3_vl", tied=True),
    "vl-moe": Qwen3Recipe("qwen3_vl_moe", torch.bfloat16, heads=2, head_dim=64),
    "3.5": Qwen3Recipe("qwen3_5"),
    "3.5-moe": Qwen3Recipe("qwen3_5_moe"),
}
# 9 x 6 tokens, which stretch the position table; 3 x 8, which also shrink it; and one that is enlarged to 3 x 2.
IMAGES = [blotches(seed, size) for seed, size in enumerate([(278, 182), (90, 260), (30, 20)])]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder_and_model(name="vl"):
        model = qwen3_model(RECIPES[name])
        return write_qwen3(tmp_path_factory.mktemp("qwen3"), RECIPES[name], model), model

    return folder_and_model


@pytest.fixture(scope="module")
def found(saved):
    @functools.cache
    def run_of(name):
        with open_pipeline(saved(name)[0]) as pipe:
            return run_with(pipe, IMAGES)

    return run_of


def shown(model, images=IMAGES):
    return ShownImages(model, transformers.Qwen2VLImageProcessorPil(**PROCESSOR)(images, return_tensors="pt"))


@pytest.mark.parametrize(("name", "ranks"), [*((name, 1) for name in RECIPES), ("vl", 2), ("vl", 4), ("3.5-moe", 2)])
def test_the_logits_match(saved, device, name, ranks):
    folder, model = saved(name)
    # Chunks end within the first two images.
    with open_pipeline(folder, device, max_prefill_token_num=40, tp=ranks, devices=[0] * ranks) as pipe:
        assert_match(shown(model), [run_with(pipe, IMAGES)], kl_limit(pipe._runner.engine, device))


def test_deepstack_passes_round_the_ranks_in_parts(saved, device):
    """All but attention takes 1,024 rows at a time on a CPU, and 16,384 on a GPU."""
    folder, model = saved()
    images = [IMAGES[2], blotches(3, (608, 480) if device == "cpu" else (2208, 1952)), IMAGES[1]]
    limits = {"session_len": 4608, "max_prefill_token_num": 4608}
    overrides = {"text_config": {"max_position_embeddings": 4608}}
    with open_pipeline(folder, device, tp=2, devices=[0, 0], hf_overrides=overrides, **limits) as pipe:
        assert_match(shown(model, images), [run_with(pipe, images)], MEAN_KL_LIMITS["float16"])


def drop_level(level):
    return lambda model: model.visual.deepstack_merger_list[level].register_forward_hook(lambda *call: 0 * call[2])


def swap_levels(model):
    model.language_model.register_forward_pre_hook(
        lambda *call: call[2]["deepstack_visual_embeds"].reverse(), with_kwargs=True
    )


def drop_table(model):
    model.visual.pos_embed.weight.zero_()


def misalign_corners(model):
    model.visual.interpolation_align_corners = False


def scale_as_padded_heads(model):
    for block in model.visual.blocks:
        block.attn.scaling = 80**-0.5


def norm_before_joining(model):
    for merger in model.visual.deepstack_merger_list:
        merger.norm.forward = lambda rows, norm=merger.norm: torch.addcmul(
            norm.bias, torch.layer_norm(rows.unflatten(1, (4, -1)), [rows.shape[1] // 4]).flatten(1), norm.weight
        )


def take_sections_whole(model):
    rotary = model.language_model.rotary_emb
    rotary.recomposition_frequencies = lambda angles: torch.cat(
        [run[axis] for axis, run in enumerate(angles.split(rotary.mrope_section, -1))] * 2, -1
    )


def never_end_sections(model):
    model.language_model.rotary_emb.mrope_section = [99] * 3


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        *(("vl", drop_level(level)) for level in range(3)),
        *(("vl", fault) for fault in (swap_levels, drop_table, misalign_corners, scale_as_padded_heads)),
        *(("vl", fault) for fault in (norm_before_joining, take_sections_whole, never_end_sections)),
        *(("3.5", fault) for fault in (drop_table, take_sections_whole, never_end_sections)),
    ],
)
def test_the_match_needs_each_feature(saved, found, name, fault):
    model = copy.deepcopy(saved(name)[1])
    fault(model.model)
    [rows] = divergences(shown(model), [found(name)])
    assert rows.mean() > 3 * MEAN_KL_LIMITS["float16"]


def test_an_adapter_changes_the_rows_of_images_too(saved, device, tmp_path):
    folder, model = saved()
    model, generator, halves = copy.deepcopy(model), torch.Generator().manual_seed(0), {}
    for name, linear in model.named_modules():
        if name.endswith(("q_proj", "down_proj")):
            first = halves[f"{PEFT_PREFIX}{name}.lora_A.weight"] = random_half((8, linear.in_features), 1, generator)
            second = halves[f"{PEFT_PREFIX}{name}.lora_B.weight"] = random_half(
                (linear.out_features, 8), 0.4, generator
            )
            linear.weight += second @ first
    save_file(halves, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with open_pipeline(folder, device, adapters={"a": tmp_path}) as pipe:
        assert_match(shown(model), [run_with(pipe, IMAGES, adapter_name="a")], MEAN_KL_LIMITS["float16"])


@pytest.mark.parametrize("name", ["vl", "3.5"])
def test_bits_ignore_chunks_caches_neighbours_and_preemption(saved, name):
    """The first two share a prefix that ends within a picture."""
    grids = [[(5, 9), (6, 4)], [(5, 9), (6, 4), (1, 1)], [(4, 6), (7, 3)], [(6, 4), (9, 5), (2, 11)]]
    requests = [pictured_request(seed, own, 140, tile_size=32) for seed, own in enumerate(grids)]
    with open_engine(saved(name)[0]) as engine:
        expected = [run(engine, request)[0] for request in requests]
    tight = {"max_prefill_token_num": 17, "cache_max_entry_count": 7, "max_tile_batch": 45, "tile_cache_size": 70}
    with open_engine(saved(name)[0], enable_prefix_caching=True, **tight) as engine:
        for _ in range(2):
            found = run(engine, *requests)
            assert [(one.token_ids, one.logprobs) for one in found] == [(e.token_ids, e.logprobs) for e in expected]
        run(engine, requests[0])
        [again] = run(engine, requests[1])
        assert (again.cached_tokens, again.logprobs) == (64, expected[1].logprobs)
        assert engine.stats().preemptions > 0
        assert engine.stats().tiles_reused > 0


@pytest.mark.parametrize("name", ["Qwen3-VL-4B-Instruct", "Qwen3.5-0.8B"])
def test_the_published_template_and_processor(saved, shared_checkpoints, tmp_path, name):
    folder = shutil.copytree(saved("vl" if "VL" in name else "3.5")[0], tmp_path / "model")
    for file in ("chat_template.jinja", "preprocessor_config.json"):
        shutil.copyfile(shared_checkpoints / name / file, folder / file)
    images = [blotches(0, size) for size in [(30, 20), (48, 1000), (700, 333), (336, 400)]]
    chat = [user(image_part(images[0]), "Is it a", *map(image_part, images[1:]), " river?")]
    with open_pipeline(folder) as pipe:
        ids = encode(pipe, chat)
        text = pipe._runner.vocabulary.to_bytes([id_ for id_ in ids if id_ != IMAGE_ID], skip_special=False).decode()
    expected_text = transformers.PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template(
        chat, add_generation_prompt=True, tokenize=False
    )
    assert text == expected_text.replace("<|image_pad|>", "")
    expected = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(images)
    patches = []
    for (_, picture), grid in zip(ids.pictures, expected.image_grid_thw, strict=True):
        assert (1, picture.height // 16, picture.width // 16) == tuple(grid)
        pixels = np.frombuffer(picture.tobytes(), np.uint8).reshape(picture.height // 32, 2, 16, -1, 2, 16, 3)
        patches.append(pixels.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, 16, 16) / 127.5 - 1)
    frames = np.asarray(expected.pixel_values).reshape(-1, 3, 2, 16, 16)
    np.testing.assert_allclose(np.concatenate(patches), frames[:, :, 0], atol=1e-6)


@pytest.mark.parametrize("name", ["vl", "3.5"])
def test_without_the_tower_text_is_the_same(saved, name):
    config = GenerationConfig(max_new_tokens=4, ignore_eos=True, output_logits="all")
    with open_pipeline(saved(name)[0]) as pipe:
        expected = pipe("A river.", config).logits
    with open_pipeline(saved(name)[0], language_model_only=True) as pipe:
        assert torch.equal(pipe("A river.", config).logits, expected)
        assert "image" in pipe(("What?", IMAGES[0])).error_message


@pytest.mark.parametrize("name", RECIPES)
def test_a_gpu_takes_the_heads(saved, name):
    assert not _core.inspect(str(saved(name)[0]), _core.EngineOptions(), 24 << 30).misfit


@pytest.mark.parametrize(
    ("name", "file", "path", "value"),
    [
        ("vl", "config", "text_config.rope_parameters.mrope_interleaved", False),
        ("vl", "config", "vision_config.deepstack_visual_indexes", [0, 2, 4]),
        ("vl", "config", "vision_config.deepstack_visual_indexes", [2, 0, 3]),
        ("vl", "config", "vision_config.deepstack_visual_indexes", [0, 1, 2, 3]),
        ("vl", "config", "vision_config.num_position_embeddings", 48),
        ("vl", "preprocessor_config", "image_mean", [0.48145466, 0.4578275, 0.40821073]),
        ("vl-moe", "config", "text_config.norm_topk_prob", False),
        ("3.5", "config", "vision_config.deepstack_visual_indexes", [0]),
        ("3.5", "preprocessor_config", "patch_size", 14),
    ],
)
def test_a_setting_that_we_cannot_follow_is_refused(saved, tmp_path, name, file, path, value):
    folder = shutil.copytree(saved(name)[0], tmp_path / "model")
    values = json.loads((folder / f"{file}.json").read_text())
    *outer, key = path.split(".")
    functools.reduce(dict.get, outer, values)[key] = value
    edit_json(folder / f"{file}.json", **values)
    with pytest.raises(CheckpointError, match=key):
        open_pipeline(folder)


def test_the_quantiser_keeps_the_tower(saved, tmp_path):
    folder, model = saved()
    IMAGES[0].save(tmp_path / "river.png")
    chat = [user(image_part("river.png"), "What?"), {"role": "assistant", "content": "Water."}]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}) + "\n" + json.dumps("A text. " * 40))
    outcome = quantized(folder, tmp_path / "out", "cpu", calib_dataset=tmp_path / "chats.jsonl", w_group_size=32)
    assert "visual" in (outcome.folder / "config.json").read_text().partition("modules_to_not_convert")[2][:40]
    with open_pipeline(outcome.folder) as pipe:
        [rows] = divergences(shown(model), [run_with(pipe, IMAGES)])
    assert rows.mean() < 0.7
