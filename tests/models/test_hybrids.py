"""Qwen3.5 and Qwen3-Next give transformers' logits, in every format, however they are sharded, and with LoRA."""

import copy
import functools
import json
import re
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import PEFT_PREFIX, random_half
from support.expert_checkpoints import Awq
from support.hybrid_checkpoints import FULL, LINEAR, TINY, Mtp, experts, hybrid_model, save_hybrid
from support.matching import (
    MEAN_KL_LIMITS,
    Run,
    assert_match,
    divergences,
    generate,
    kl_limit,
    open_engine,
    random_prompts,
)
from support.quantized_models import Fp8, Int4
from support.requests import make_request, run
from support.saved_models import AWKWARD
from tailrace import _core

VOCABULARY = AWKWARD["vocab_size"]
DENSE, MOE, NEXT = "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"
NESTED = "model.language_model."
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
# A GPU's LoRA writes eight outputs at a time.
EIGHT_HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 8}


@dataclass(frozen=True)
class Case:
    family: str
    fields: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float16
    scheme: Awq | Int4 | Fp8 | None = None
    fused: bool = False
    body: str = "model."


CASES = {
    "dense": Case(DENSE, EIGHT_HEADS | {"head_dim": 256, "num_attention_heads": 6}, body=NESTED),
    "dense-bf16": Case(
        DENSE, {"linear_num_value_heads": 6, "tie_word_embeddings": True, "head_dim": 128}, torch.bfloat16
    ),
    "dense-yarn": Case(DENSE, {"linear_num_value_heads": 2, "attention_bias": True, "rope_parameters": YARN}),
    "dense-fp8": Case(DENSE, {"head_dim": 256}, torch.bfloat16, Fp8("fp8", "block"), body=NESTED),
    "dense-awq": Case(DENSE, {"linear_num_key_heads": 3, "linear_num_value_heads": 3}, scheme=Awq(128)),
    "dense-gptq": Case(DENSE, scheme=Int4("gptq", 64, scatter="alike")),
    "moe-fused": Case(MOE, experts(7, 3, 72), torch.bfloat16, fused=True, body=NESTED),
    "moe-fp8": Case(MOE, experts(5, 2), torch.bfloat16, Fp8("fp8", "block")),
    "moe-compressed": Case(MOE, experts(5, 2), scheme=Int4("compressed-tensors", 32)),
    "next": Case(NEXT, EIGHT_HEADS | experts(12, 10, 40) | {"mlp_only_layers": [1]}),
    "next-fp8": Case(NEXT, experts(4, 2), torch.bfloat16, Fp8("fp8", "block")),
    "next-awq": Case(NEXT, experts(4, 2) | {"norm_topk_prob": False}, scheme=Awq(64)),
}
TINY_CASES = {"tiny": Case(DENSE, TINY), "tiny-moe": Case(MOE, TINY | experts(4, 2, 32))}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """From a case's name to its folder and its model in transformers."""

    @functools.cache
    def save(name):
        case = (CASES | TINY_CASES)[name]
        model = hybrid_model(case.family, case.dtype, **case.fields)
        return save_hybrid(model, tmp_path_factory.mktemp(name), case.dtype, case.scheme, case.fused, case.body), model

    return save


def check(folder, reference, device, lengths=(50, 110), **settings):
    with open_engine(folder, device, **settings) as engine:
        assert engine.info.family == reference.config.model_type
        assert_match(reference, generate(engine, random_prompts(lengths, VOCABULARY)), kl_limit(engine, device))


@pytest.mark.parametrize("name", CASES)
def test_matches_transformers(name, device, saved):
    check(*saved(name), device)
    if device == "cuda":  # One sequence, and many, take other kernels.
        for lengths in [700], [1 + i % 7 for i in range(33)]:
            check(*saved(name), device, lengths, session_len=800, max_batch_size=33, cache_max_entry_count=256)


# Evenly and not, and with a rank that gets no key head.
@pytest.mark.parametrize(
    ("name", "ranks"),
    [("dense", 2), ("dense", 3), ("dense-awq", 2), ("dense-fp8", 2), ("moe-fused", 3), ("next", 3), ("next-awq", 2)],
)
def test_matches_on_several_ranks_in_short_steps(name, ranks, device, saved):
    check(*saved(name), device, [70], tp=ranks, devices=[0] * ranks, max_prefill_token_num=23)


def test_ten_of_512_experts(device, tmp_path):
    sizes = {"hidden_size": 576, "layer_types": [LINEAR, FULL], "decoder_sparse_step": 2}
    model = hybrid_model(NEXT, **experts(512, 10, 8), **sizes)
    # So many scores lie so close that nothing else may reach them.
    for name, weight in model.named_parameters():
        if name.endswith(("o_proj.weight", "out_proj.weight", "0.mlp.down_proj.weight")):
            weight[:512] = 0
    model.model.layers[1].mlp.gate.weight[:, 512:] = 0
    check(save_hybrid(model, tmp_path, fused=True), model, device, [40])


def test_the_cpu_takes_heads_of_other_sizes(saved):
    check(*saved("tiny"), "cpu")


@pytest.fixture(scope="module")
def dense_runs(saved):
    with open_engine(saved("dense")[0]) as engine:
        return generate(engine, random_prompts([50], VOCABULARY))


def _without_gates(weight):
    weight.unflatten(0, (-1, 2, 256))[:, 1] = 0


@pytest.mark.parametrize(
    ("tensor", "change"),
    [
        ("2.linear_attn.conv1d.weight", lambda weight: weight[..., 0].zero_()),
        ("2.linear_attn.conv1d.weight", lambda weight: weight.copy_(weight.flip(2))),
        ("2.linear_attn.A_log", lambda weight: weight.fill_(-30)),
        ("2.linear_attn.dt_bias", torch.Tensor.zero_),
        ("2.linear_attn.in_proj_a.weight", torch.Tensor.zero_),
        ("2.linear_attn.in_proj_b.weight", torch.Tensor.zero_),
        ("2.linear_attn.in_proj_z.weight", torch.Tensor.neg_),
        ("2.linear_attn.norm.weight", lambda weight: weight.add_(1)),
        ("1.self_attn.q_proj.weight", _without_gates),
        ("1.self_attn.q_norm.weight", lambda weight: weight.sub_(1)),
        ("1.self_attn.k_norm.weight", lambda weight: weight.sub_(1)),
        ("2.input_layernorm.weight", lambda weight: weight.sub_(1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_in_one_layer_would_break_the_match(tensor, change, saved, dense_runs):
    reference = copy.deepcopy(saved("dense")[1])
    change(reference.model.layers.get_parameter(tensor))
    assert divergences(reference, dense_runs)[0].mean() > 5 * MEAN_KL_LIMITS["float16"]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("dense", {"partial_rotary_factor": 1, "rope_parameters": {"partial_rotary_factor": 1}}),
        ("dense", {"rms_norm_eps": 1e-6}),
        ("next", {"num_experts_per_tok": 2}),
        ("next-awq", {"norm_topk_prob": True}),
    ],
    ids=str,
)
def test_each_field_counts(name, overrides, saved):
    folder, reference = saved(name)
    with open_engine(folder, config_overrides=json.dumps(overrides)) as engine:
        runs, limit = generate(engine, random_prompts([50], VOCABULARY)), kl_limit(engine, "cpu")
    assert divergences(reference, runs)[0].mean() > max(limit, MEAN_KL_LIMITS["bfloat16"])


def test_what_is_left_out_takes_transformers_default(saved):
    left_out = ["layer_types", "partial_rotary_factor", "rope_parameters", "norm_topk_prob"]
    overrides = dict.fromkeys(left_out) | {"full_attention_interval": 2}
    check(*saved("next"), "cpu", [20], config_overrides=json.dumps(overrides))


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ({"linear_conv_kernel_dim": 3}, "`linear_conv_kernel_dim` is 3.*4 taps"),
        ({"layer_types": [LINEAR] * 3}, "`layer_types`.*at least one"),
        ({"layer_types": None}, "`full_attention_interval`.*at least one"),
        ({"layer_types": [LINEAR, FULL]}, "each of the 3 layers"),
        ({"layer_types": [LINEAR, FULL, "sliding_attention"]}, "`layer_types`"),
        ({"layer_types": [FULL, LINEAR, LINEAR]}, r"layers\.0\.self_attn\.q_proj"),
        ({"output_gate_type": "sigmoid"}, "`output_gate_type`"),
        ({"attn_output_gate": False}, "`attn_output_gate`"),
        ({"hidden_act": "gelu"}, "`hidden_act`"),
        ({"norm_topk_prob": False}, "`norm_topk_prob`"),
        ({"linear_num_key_heads": 3}, "should divide `linear_num_value_heads`"),
        ({"linear_key_head_dim": 32}, "in_proj_qkv.*linear_key_head_dim"),
        ({"rope_parameters": {"mrope_interleaved": False}}, "mrope_interleaved`"),
        ({"rope_parameters": {"mrope_section": [1, 1]}}, "mrope_section`"),
        ({"rope_parameters": {"partial_rotary_factor": 0.2}}, "whole pairs"),
        ({"partial_rotary_factor": 0.5}, "Make them equal"),
    ],
    ids=str,
)
def test_what_cannot_run_is_refused_by_name(overrides, complaint, saved):
    with pytest.raises(_core.CheckpointError, match=complaint):
        open_engine(saved("tiny-moe")[0], config_overrides=json.dumps(overrides)).__enter__()


def test_intern_s2_preview_is_qwen3_5_with_more_modules(tmp_path):
    fields = TINY | experts(4, 2, 32)
    model = hybrid_model(MOE, **fields)
    save_hybrid(model, tmp_path, body=NESTED, mtp=Mtp(model, **fields))
    tensors = {
        re.sub(r"^mtp\.(layers\.0\.)?", "mtp.normal.layers.0.", name): values.clone()
        for name, values in load_file(tmp_path / "model.safetensors").items()
    }
    others = ["model.time_series.encoder.weight", "time_series_forecaster.weight", "mtp.sci.layers.0.fc.weight"]
    save_file(tensors | {name: torch.ones(2) for name in others}, tmp_path / "model.safetensors")
    config = {"model_type": "intern_s2_preview", "text_config": json.loads((tmp_path / "config.json").read_text())}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with open_engine(tmp_path, language_model_only=True) as engine:
        assert (engine.info.family, engine.info.speculation) == ("intern_s2_preview", "MTP and look-up")
        assert_match(model, generate(engine, random_prompts([20], VOCABULARY)), MEAN_KL_LIMITS["float16"])


@pytest.mark.parametrize(("name", "ranks"), [("dense", 1), ("dense", 3), ("next", 2)])
def test_an_adapter_may_change_every_linear_but_the_experts(name, ranks, device, saved, tmp_path):
    folder, plain = saved(name)
    adapted, generator, halves = copy.deepcopy(plain), torch.Generator().manual_seed(0), {}
    routed = 2 * CASES[name].fields.get("num_experts", 0)
    for linear, module in adapted.named_modules():
        if isinstance(module, torch.nn.Linear) and "proj" in linear and "expert" not in linear:
            lora_a = random_half((4, module.in_features), 1, generator)
            lora_b = random_half((module.out_features, 4), 0.4, generator)
            lora_b[: routed if linear.endswith(("o_proj", "out_proj", "down_proj")) else 0] = 0
            module.weight += lora_b @ lora_a
            stem = PEFT_PREFIX + linear.replace("model.", CASES[name].body)
            halves |= {f"{stem}.lora_A.weight": lora_a, f"{stem}.lora_B.weight": lora_b}
    save_file(halves, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ".*proj.*"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))

    [prompt] = random_prompts([50], VOCABULARY)
    fields = {"max_new_tokens": 9, "output_logits": "all"}
    with open_engine(folder, device, adapters={"own": tmp_path}, devices=[0] * ranks) as engine:
        updates = run(engine, make_request(prompt, adapter_name="own", **fields), make_request(prompt, **fields))
    for reference, update in zip((adapted, plain), updates, strict=True):
        found = Run(len(prompt), prompt + update.token_ids[:-1], np.array(update.logits))
        assert_match(reference, [found], MEAN_KL_LIMITS["float16"])
