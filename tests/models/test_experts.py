"""Mixtures of experts that transformers saves give its logits, on every device and however they are sharded."""

import copy
import functools
import json
import re
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import PEFT_PREFIX, random_half
from support.expert_checkpoints import Awq, routed_model, save_routed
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
from support.quantized_models import Fp4, Fp8, Int4
from support.requests import make_request, run
from support.saved_models import AWKWARD, save_model, sharp_model
from tailrace import TurbomindEngineConfig, _core

VOCABULARY = AWKWARD["vocab_size"]


@dataclass(frozen=True)
class Case:
    family: str
    fields: dict
    dtype: torch.dtype = torch.float16
    scheme: Awq | Int4 | Fp4 | Fp8 | None = None
    fused: bool = False  # Saves all of a layer's experts in two tensors.


def qwen(count, chosen, expert_size, **fields):
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": expert_size, **fields}


def qwen2(count, chosen, expert_size, shared_size, **fields):
    return qwen(count, chosen, expert_size, shared_expert_intermediate_size=shared_size, **fields)


def mixtral(count, expert_size, **fields):
    return {"num_local_experts": count, "intermediate_size": expert_size, **fields}


CASES = {
    "qwen3-bf16": Case("qwen3_moe", qwen(19, 3, 72, norm_topk_prob=True, head_dim=128), torch.bfloat16),
    "qwen3-awq128": Case(
        "qwen3_moe",
        qwen(16, 4, 256, mlp_only_layers=[0], hidden_size=384, intermediate_size=384, norm_topk_prob=True),
        scheme=Awq(128),
    ),
    "qwen3-fp8": Case("qwen3_moe", qwen(6, 2, 256), torch.bfloat16, Fp8("fp8", "block")),
    "qwen3-nvfp4": Case("qwen3_moe", qwen(5, 2, 96), torch.bfloat16, Fp4("modelopt")),
    "qwen3-desc_act": Case("qwen3_moe", qwen(5, 2, 256), scheme=Int4("gptq", 64, scatter="apart")),
    "qwen2-fp16": Case(
        "qwen2_moe", qwen2(12, 4, 88, 200, num_hidden_layers=4, decoder_sparse_step=2, intermediate_size=136)
    ),
    "qwen2-awq32": Case("qwen2_moe", qwen2(7, 2, 96, 160), scheme=Awq(32)),
    "mixtral-fp16-fused": Case("mixtral", mixtral(5, 1032), fused=True),
    "mixtral-awq64": Case("mixtral", mixtral(3, 192, sliding_window=70), scheme=Awq(64)),
}
# Decoding from here crosses the edge of the first page, and of the second.
PROMPT_LENGTHS = [50, 110]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """From a case's name to its folder and its model in transformers."""

    @functools.cache
    def save(name):
        case, folder = CASES[name], tmp_path_factory.mktemp(name)
        model = routed_model(case.family, case.dtype, **case.fields)
        return folder, save_routed(model, folder, case.dtype, case.scheme, case.fused)

    return save


def check(saved, name, device, lengths, **settings):
    folder, reference = saved(name)
    with open_engine(folder, device, **settings) as engine:
        assert engine.info.family == CASES[name].family
        assert engine.info.dtype == str(CASES[name].dtype).removeprefix("torch.")
        assert_match(reference, generate(engine, random_prompts(lengths, VOCABULARY)), kl_limit(engine, device))


@pytest.mark.parametrize("name", CASES)
def test_matches_transformers(name, device, saved):
    check(saved, name, device, PROMPT_LENGTHS)
    if device == "cuda":  # One sequence, and many, take other kernels.
        for lengths in [700], [3 + i % 5 for i in range(33)]:
            check(saved, name, device, lengths, session_len=800, max_batch_size=33, cache_max_entry_count=64)


# By intermediate_size, evenly and not; by whole experts; and with ranks that get no expert or no shared one.
@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        ("qwen3-awq128", 2),
        ("qwen3-fp8", 2),
        ("qwen3-desc_act", 2),
        ("mixtral-fp16-fused", 2),
        ("qwen2-fp16", 3),
        ("qwen3-bf16", 4),
        ("mixtral-awq64", 4),
    ],
)
def test_matches_when_sharded_among_ranks(name, ranks, device, saved):
    check(saved, name, device, [50], tp=ranks, devices=[0] * ranks)


def test_ep_deals_out_whole_experts(device, saved):
    check(saved, "mixtral-fp16-fused", device, [50], tp=2, ep=2, devices=[0, 0])
    folder = saved("mixtral-fp16-fused")[0]
    first, second = (rank.weight_bytes for rank in inspect(folder, tp=2, ep=2).ranks)
    one_expert = 3 * AWKWARD["hidden_size"] * 1032 * 2
    assert first - second == pytest.approx(AWKWARD["num_hidden_layers"] * one_expert, rel=0.05)  # Three, and two.


def test_ep_counts_the_ranks_and_needs_experts(saved, tmp_path):
    assert TurbomindEngineConfig(ep=4).tp == 4
    with pytest.raises(_core.InvalidArgumentError, match="ep is 2 and tp is 4"):
        open_engine(saved("mixtral-fp16-fused")[0], tp=4, ep=2).__enter__()
    dense = save_model(sharp_model("llama", num_hidden_layers=1, num_attention_heads=4), tmp_path)
    with pytest.raises(_core.InvalidArgumentError, match="has no experts"):
        open_engine(dense, tp=2, ep=2).__enter__()


@pytest.mark.parametrize("name", ["qwen3-awq128", "qwen2-fp16"])
def test_a_stream_can_ignore_its_neighbours(name, device, saved):
    prompts = random_prompts([40, 150, 7], VOCABULARY)
    with open_engine(saved(name)[0], device, batch_invariant=True) as engine:
        assert np.array_equal(generate(engine, prompts[:1])[0].logits, generate(engine, prompts)[0].logits)


def renormalise(block):
    block.gate.norm_topk_prob = True


def choose_fewer(block):
    block.gate.top_k -= 1


def hold_the_shared_gate_still(block):
    block.shared_expert_gate.weight.zero_()


@pytest.mark.parametrize("mistake", [renormalise, choose_fewer, hold_the_shared_gate_still])
def test_a_mistake_in_one_layer_breaks_the_match(mistake, saved):
    folder, reference = saved("qwen2-fp16")
    with open_engine(folder) as engine:
        runs = generate(engine, random_prompts([50], VOCABULARY))
    reference = copy.deepcopy(reference)
    mistake(reference.model.layers[-1].mlp)
    assert divergences(reference, runs)[0].mean() > MEAN_KL_LIMITS["bfloat16"]


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ({"num_experts_per_tok": 13}, "`num_experts_per_tok` is 13"),
        ({"num_experts": 2600}, "`num_experts` is 2600"),
        ({"num_local_experts": 11}, "`num_local_experts` is 11. Make them equal"),
        ({"moe_intermediate_size": 96}, r"experts\.0\.gate_proj.*moe_intermediate_size"),
        ({"decoder_sparse_step": 1}, r"layers\.0\.mlp\.gate\.weight"),
    ],
)
def test_a_config_that_contradicts_the_experts_is_refused(overrides, complaint, saved):
    with pytest.raises(_core.CheckpointError, match=complaint):
        open_engine(saved("qwen2-fp16")[0], config_overrides=json.dumps(overrides)).__enter__()


def adapter_on(linear, shape, folder):
    """Its options, and what it adds to the linear's weight."""
    generator = torch.Generator().manual_seed(0)
    lora_a, lora_b = (random_half(size, 1, generator) for size in ((4, shape[1]), (shape[0], 4)))
    halves = {f"{PEFT_PREFIX}{linear}.lora_A.weight": lora_a, f"{PEFT_PREFIX}{linear}.lora_B.weight": lora_b}
    save_file(halves, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": [linear.rpartition(".")[2]]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return {"adapters": {"own": folder}}, lora_b @ lora_a


def test_an_adapter_may_change_attention_but_no_expert(saved, tmp_path):
    folder, reference = saved("qwen2-fp16")
    reference, linear = copy.deepcopy(reference), "model.layers.1.self_attn.v_proj"
    weight = reference.get_submodule(linear).weight
    options, change = adapter_on(linear, weight.shape, tmp_path)
    weight += change
    [prompt] = random_prompts([50], VOCABULARY)
    with open_engine(folder, **options) as engine:
        [update] = run(engine, make_request(prompt, adapter_name="own", max_new_tokens=1, output_logits="all"))
    assert divergences(reference, [Run(50, prompt, np.array(update.logits))])[0].mean() < MEAN_KL_LIMITS["float16"]

    options, _ = adapter_on("model.layers.1.mlp.experts.0.up_proj", (88, weight.shape[1]), tmp_path)
    with pytest.raises(_core.CheckpointError, match=r"experts\.0\.up_proj"):
        open_engine(folder, **options).__enter__()


def inspect(folder, **settings):
    """For a GPU, which it need not have."""
    options = _core.EngineOptions()
    for name, value in settings.items():
        setattr(options, name, value)
    return _core.inspect(str(folder), options, 24 * 10**9)


def test_inspecting_plans_for_the_experts_and_lists_a_layer_of_them_once(saved):
    folder = saved("mixtral-fp16-fused")[0]
    found = inspect(folder, tp=2)
    assert (found.misfit, found.problems) == ("", [])
    stored = (folder / "model.safetensors").stat().st_size
    assert sum(rank.weight_bytes for rank in found.ranks) == pytest.approx(stored, rel=0.05)
    wrong = inspect(saved("qwen3-bf16")[0], config_overrides=json.dumps({"moe_intermediate_size": 80}))
    assert 0 < len(wrong.problems) <= 2 * 3  # Two layers, of three linears.


def test_a_gpu_refuses_an_expert_that_is_ordered_unlike_the_rest(saved, tmp_path):
    folder = shutil.copytree(saved("qwen3-desc_act")[0], tmp_path / "model")
    assert inspect(folder).misfit == ""
    tensors = load_file(saved("qwen3-desc_act")[0] / "model.safetensors")
    name = "model.layers.1.mlp.experts.3.up_proj.g_idx"
    save_file(tensors | {name: tensors[name].roll(1)}, folder / "model.safetensors")
    assert re.search(r"layers\.1\.mlp\.experts\.3\..*cannot reorder.*device='cpu'", inspect(folder).misfit)
