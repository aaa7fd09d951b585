"""The decoders of Gemma 3 and 4 give transformers' logits, and each of their features counts."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.matching import assert_match, open_engine, random_prompts
from support.requests import last_updates, make_request
from support.saved_checks import assert_differs, check, run
from support.saved_gemmas import FULL, GEMMA3, GEMMA4, GEMMA4_E, GEMMA4_LARGE, GEMMA4_MOE, WINDOWED, sharp_gemma
from support.saved_models import AWKWARD, save_model
from support.text_folders import edit_json
from tailrace import CheckpointError, InvalidArgumentError

LINEAR = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}
GEMMA3_ROPES = {FULL: LINEAR, WINDOWED: {"rope_type": "default", "rope_theta": 1e4}}
UNIFIED = {key: value for key, value in GEMMA4_LARGE.items() if key != "hidden_size_per_layer_input"}
MODELS = {
    "3": ("gemma3_text", torch.float16, GEMMA3 | {"rope_parameters": GEMMA3_ROPES}),
    "4-dense": ("gemma4_text", torch.bfloat16, GEMMA4_LARGE),
    "4-moe": ("gemma4_text", torch.float16, GEMMA4_MOE),
    "4-e": ("gemma4_text", torch.float16, GEMMA4_E),
    "4-unified": ("gemma4_unified_text", torch.float16, UNIFIED | {"attention_bias": True}),
    "4-equal-heads": (
        "gemma4_text",
        torch.float16,
        GEMMA4 | {"head_dim": 64, "global_head_dim": 64, "attention_k_eq_v": True, "tie_word_embeddings": False},
    ),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def model_and_folder(name):
        model_type, dtype, fields = MODELS[name]
        model = sharp_gemma(model_type, dtype, **fields)
        return model, save_model(model, tmp_path_factory.mktemp(name), dtype)

    return model_and_folder


@pytest.mark.parametrize("name", MODELS)
def test_matches_what_transformers_saves(name, device, saved):
    check(*saved(name), device)


@pytest.mark.parametrize(("name", "tp"), [("3", 3), ("4-dense", 2), ("4-moe", 5), ("4-e", 3)])
def test_matches_on_several_ranks_in_short_steps(name, tp, device, saved):
    check(*saved(name), device, tp=tp, devices=[0] * tp, max_prefill_token_num=23)


def test_gemma_3_with_a_quantised_cache(device, saved):
    model, folder = saved("3")
    with open_engine(folder, device, quant_policy=8) as engine:
        assert_match(model, run(engine), 0.005)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        (
            "3",
            {"rope_parameters": None, "layer_types": None, "sliding_window_pattern": 2, "rope_theta": 1e6}
            | {"rope_local_base_freq": 1e4, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("4-moe", {"per_layer_config": None, "global_head_dim": 512, "num_global_key_value_heads": 1}),
    ],
)
def test_the_published_layout(name, fields, saved, tmp_path):
    model, folder = saved(name)
    text = {key: value for key, value in (json.loads((folder / "config.json").read_text()) | fields).items() if value}
    family = text["model_type"].removesuffix("_text")
    config = {"model_type": family, "text_config": text | {"hidden_size_per_layer_input": 0}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    body = "language_model.model." if family == "gemma3" else "model.language_model."
    tensors = load_file(folder / "model.safetensors")
    save_file({key.replace("model.", body, 1): tensors[key] for key in tensors}, tmp_path / "model.safetensors")
    check(model, tmp_path, "cpu", language_model_only=True)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("3", {"query_pre_attn_scalar": 256}),
        ("3", {"sliding_window": 38}),
        ("3", {"final_logit_softcapping": None}),
        ("3", {"rope_parameters": {FULL: {"factor": 4.0}}}),
        ("3", {"rope_parameters": {WINDOWED: {"rope_theta": 1e6}}}),
        ("4-moe", {"rope_parameters": {FULL: {"partial_rotary_factor": 0.125}}}),
        ("4-moe", {"rope_parameters": {FULL: {"factor": 2.0}}}),
        ("4-moe", {"top_k_experts": 3}),
        ("4-e", {"rms_norm_eps": 0.01}),
    ],
)
def test_each_field_counts(name, overrides, saved):
    assert_differs(*saved(name), config_overrides=json.dumps(overrides))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("3", "layers.0.post_attention_layernorm.weight"),
        ("4-moe", "layers.1.layer_scalar"),
        ("4-moe", "layers.0.router.scale"),
        ("4-moe", "layers.0.router.per_expert_scale"),
        ("4-moe", "layers.0.post_feedforward_layernorm.weight"),
        ("4-moe", "layers.0.post_feedforward_layernorm_1.weight"),
        ("4-moe", "layers.0.post_feedforward_layernorm_2.weight"),
        ("4-e", "embed_tokens_per_layer.weight"),
        ("4-e", "per_layer_projection_norm.weight"),
        ("4-e", "layers.2.self_attn.k_norm.weight"),
    ],
)
def test_each_tensor_counts(name, tensor, saved, tmp_path):
    model, folder = saved(name)
    shutil.copy(folder / "config.json", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors[f"model.{tensor}"].fill_(0.5)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_differs(model, tmp_path)


@pytest.mark.parametrize("name", ["3", "4-moe", "4-e"])
def test_chunks_prefix_hits_and_drafts_change_no_token(name, saved):
    (start,) = random_prompts([70], AWKWARD["vocab_size"])
    prompts = [start * 2, start * 2 + start[:30]]

    def replies(**settings):
        with open_engine(saved(name)[1], **settings) as engine:
            requests = [make_request(prompt, max_new_tokens=40, temperature=0.3, seed=1) for prompt in prompts]
            return [last_updates(engine, engine.submit([request]))[0] for request in requests]

    plain = replies(speculative_method="none")
    fast = replies(enable_prefix_caching=True, max_prefill_token_num=29, speculative_method="lookup")
    assert [update.token_ids for update in fast] == [update.token_ids for update in plain]
    assert fast[1].cached_tokens == 128


@pytest.mark.parametrize(
    ("name", "fields", "words"),
    [
        ("3", {"attn_logit_softcapping": 50.0}, "does not cap attention's scores"),
        ("3", {"hidden_activation": "gelu"}, "gelu_pytorch_tanh"),
        ("3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("3", {"layer_types": [FULL]}, "each of the 3 layers"),
        ("4-moe", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("4-moe", {"per_layer_config": {"2": {"head_dim": 384}}}, "should be half"),
        ("4-moe", {"per_layer_config": {"2": {"sliding_window": 3}}}, "only heads may differ"),
        ("4-moe", {"per_layer_config": {"0": {"head_dim": 512}}}, "leave the windowed ones alone"),
        ("4-moe", {"per_layer_config": {"x": {}}}, "a layer's number"),
        ("4-e", {"num_kv_shared_layers": 5}, "no earlier layer"),
        ("4-e", {"num_kv_shared_layers": 6}, "no earlier layer"),
        ("4-e", {"vocab_size_per_layer_input": 100}, "at least `vocab_size`"),
        ("4-e", {"hidden_size_per_layer_input": 32}, r"per_layer_input_gate.weight` has shape \[24, 320]"),
    ],
)
def test_what_it_cannot_honour_is_refused(name, fields, words, saved, tmp_path):
    folder = shutil.copytree(saved(name)[1], tmp_path / "model")
    edit_json(folder / "config.json", **fields)
    with pytest.raises(CheckpointError, match=words), open_engine(folder):
        pass


def test_dynamic_ntk_is_refused(saved):
    with pytest.raises(InvalidArgumentError, match="dynamic NTK"), open_engine(saved("3")[1], rope_scaling_factor=2.0):
        pass
