"""Mixtures of experts that transformers saves give its logits, on every device and however they are cut."""

import copy
import functools
import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from support.checkpoint_tokenizers import write_byte_level
from support.expert_checkpoints import Awq, routed_model, save_routed
from support.matching import (
    MEAN_KL_LIMITS,
    assert_match,
    divergences,
    generate,
    kl_limit,
    open_engine,
    random_prompts,
)
from support.quantized_models import Fp8, Int4
from support.quantizing import quantized
from support.saved_models import AWKWARD
from tailrace import _core

VOCABULARY = AWKWARD["vocab_size"]


@dataclass(frozen=True)
class Case:
    family: str
    fields: dict
    dtype: torch.dtype = torch.float16
    scheme: Awq | Int4 | Fp8 | None = None
    fused: bool = False  # Saves all of a layer's experts in two tensors.


def qwen(count, chosen, width, **fields):
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width, **fields}


def qwen2(count, chosen, width, shared_width, **fields):
    return qwen(count, chosen, width, shared_expert_intermediate_size=shared_width, **fields)


def mixtral(count, width, **fields):
    return {"num_local_experts": count, "intermediate_size": width, **fields}


CASES = {
    "qwen3-bf16": Case("qwen3_moe", qwen(19, 3, 72, norm_topk_prob=True, head_dim=128), torch.bfloat16),
    "qwen3-awq128": Case(
        "qwen3_moe",
        qwen(16, 4, 256, mlp_only_layers=[0], hidden_size=384, intermediate_size=384, norm_topk_prob=True),
        scheme=Awq(128),
    ),
    "qwen3-fp8": Case("qwen3_moe", qwen(6, 2, 256), torch.bfloat16, Fp8("fp8", "block")),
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
    if device == "cuda":  # One stream, and many, take other kernels.
        for lengths in [700], [3 + i % 5 for i in range(33)]:
            check(saved, name, device, lengths, session_len=800, max_batch_size=33, cache_max_entry_count=64)


# By width, evenly and not; by whole experts; and with ranks that get no expert, or none of the shared one.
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
def test_matches_when_cut_among_ranks(name, ranks, device, saved):
    check(saved, name, device, [50], tp=ranks, devices=[0] * ranks)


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
        ({"num_experts": 300}, "`num_experts` is 300"),
        ({"num_local_experts": 11}, "`num_local_experts` is 11. Make them equal"),
        ({"moe_intermediate_size": 96}, r"experts\.0\.gate_proj.*moe_intermediate_size"),
        ({"decoder_sparse_step": 1}, r"layers\.0\.mlp\.gate\.weight"),
    ],
)
def test_a_config_that_contradicts_the_experts_is_refused(overrides, complaint, saved):
    with pytest.raises(_core.CheckpointError, match=complaint):
        open_engine(saved("qwen2-fp16")[0], config_overrides=json.dumps(overrides)).__enter__()


def test_the_quantiser_refuses_experts_by_name(saved, tmp_path):
    source = shutil.copytree(saved("qwen2-fp16")[0], tmp_path / "source")
    write_byte_level(source)
    with pytest.raises(_core.InvalidArgumentError, match=r"mixture of experts \(qwen2_moe\)"):
        quantized(source, tmp_path / "out")
