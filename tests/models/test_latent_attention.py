"""GLM-4.7-Flash and DeepSeek give transformers' logits from a cache of latents, and so do their MTP heads."""

import copy
import functools
import json
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from support import draft_traces
from support.adapters import PEFT_PREFIX, random_half
from support.edited_checkpoints import edited, logits_of
from support.expert_checkpoints import Awq
from support.hybrid_checkpoints import save_hybrid
from support.latent_checkpoints import GLM, TINY, V2, V3, NextLayer, latent_model
from support.matching import Run, assert_match, generate, kl_limit, open_engine, random_prompts
from support.quantized_models import Fp8, Int4
from support.requests import make_request, run
from support.saved_models import AWKWARD
from tailrace import CheckpointError, InvalidArgumentError, _core

VOCABULARY = AWKWARD["vocab_size"]
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
GLM_HEADS = {"num_attention_heads": 5, "qk_nope_head_dim": 192, "v_head_dim": 256, "hidden_size": 320}
GROUPS = {"n_group": 2, "topk_group": 1}
NO_HEAD = {"speculative_method": "lookup"}
EXACT_HEAD = {"round_drafter": False, "fixed_drafts": True, "lookup_overrules": False, "num_threads": 1}


def yarn(mscale, mscale_all_dim):
    rope = YARN | {"mscale": mscale, "mscale_all_dim": mscale_all_dim}
    return {"rope_parameters": rope, "max_position_embeddings": 2560}


@dataclass(frozen=True)
class Case:
    family: str
    fields: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float16
    scheme: Awq | Int4 | Fp8 | None = None
    kept: tuple[str, ...] = ()


CASES = {
    "glm": Case(GLM, GLM_HEADS),
    "glm-fp8": Case(GLM, GLM_HEADS, torch.bfloat16, Fp8("compressed-tensors", "channel")),
    "glm-half-split": Case(
        GLM, {"rope_interleave": False, "attention_bias": True}, scheme=Int4("gptq", 64, scatter="alike")
    ),
    "v2-lite": Case(V2, {"q_lora_rank": None} | yarn(0.707, 0.707), torch.bfloat16),
    "v2-lite-awq": Case(V2, {"q_lora_rank": None}, scheme=Awq(64), kept=("kv_a_proj_with_mqa.weight",)),
    "v2": Case(V2, GROUPS | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0}),
    "v3-fp8": Case(V3, GROUPS | yarn(1.0, 0.3), scheme=Fp8("fp8", "block")),
    "v3-awq": Case(V3, scheme=Awq(128), kept=("kv_a_proj_with_mqa.weight",)),
}
TINY_CASES = {"tiny": Case(V3, TINY | yarn(1.0, 0.5))}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """From a case's name to its folder, its model in transformers, and any MTP head."""

    @functools.cache
    def save(name):
        case = (CASES | TINY_CASES)[name]
        model = latent_model(case.family, case.dtype, **case.fields)
        head = None if case.family == V2 else NextLayer(model, case.dtype, **case.fields)
        kept = (*case.kept, "eh_proj.weight", "embed_tokens.weight", "head.weight")
        folder = save_hybrid(model, tmp_path_factory.mktemp(name), case.dtype, case.scheme, mtp=head, kept=kept)
        return folder, model, head

    return save


def check(folder, reference, device="cpu", lengths=(50, 110), **settings):
    with open_engine(folder, device, **settings) as engine:
        assert_match(reference, generate(engine, random_prompts(lengths, VOCABULARY)), kl_limit(engine, device))
        return engine.info


@pytest.mark.parametrize("name", CASES)
def test_matches_transformers(name, device, saved):
    folder, model, _ = saved(name)
    assert check(folder, model, device, **NO_HEAD).family == model.config.model_type
    if device == "cuda":  # One sequence, and many, take other kernels.
        for lengths in [700], [1 + i % 7 for i in range(33)]:
            check(folder, model, device, lengths, session_len=800, max_batch_size=33, cache_max_entry_count=256)


# Unevenly, and with a rank that gets no head.
@pytest.mark.parametrize(("name", "ranks"), [("glm", 2), ("v2-lite", 3), ("v3-fp8", 3), ("v3-awq", 5)])
def test_matches_on_several_ranks_in_short_steps(name, ranks, device, saved):
    check(*saved(name)[:2], device, [70], tp=ranks, devices=[0] * ranks, max_prefill_token_num=23)


def test_kimi_k2_is_a_deepseek_v3_and_the_cpu_takes_any_sizes(saved, tmp_path):
    folder, model, _ = saved("tiny")
    assert check(edited(folder, tmp_path / "kimi", {"model_type": "kimi_k2"}), model).family == "kimi_k2"


@pytest.mark.parametrize(
    "fields", [{"rope_interleave": False}, {"rope_parameters": {"mscale": 2.0, "mscale_all_dim": 1.0}}], ids=str
)
def test_each_field_counts(fields, saved, tmp_path):
    folder, model, _ = saved("tiny")
    with pytest.raises(AssertionError, match="mean KL"):
        check(edited(folder, tmp_path / "wrong", fields), model)


@pytest.mark.parametrize("key", ["norm_topk_prob", "rope_interleave", "truncate"])
def test_a_null_switch_is_off_as_in_transformers(key, saved, tmp_path):
    def logits(value):
        fields = {"rope_parameters": {key: value}} if key == "truncate" else {key: value}
        return logits_of(edited(saved("tiny")[0], tmp_path / str(value), fields))

    found = logits(None)
    np.testing.assert_array_equal(found, logits(False))
    assert not np.array_equal(found, logits(True))


def test_the_inner_norms_have_an_epsilon_of_their_own(saved):
    folder, model, _ = saved("tiny")
    wrong = copy.deepcopy(model)
    for layer in wrong.model.layers:
        layer.self_attn.kv_a_layernorm.variance_epsilon = model.config.rms_norm_eps
    with pytest.raises(AssertionError, match="mean KL"):
        check(folder, wrong)


def test_bits_ignore_neighbours_chunks_the_prefix_cache_and_drafts(device, saved):
    folder = saved("glm")[0]
    [start, other] = random_prompts([70, 30], VOCABULARY)
    prompt = start + start[:20]

    def logits(engine, *others):
        script = {"max_new_tokens": 30, "replayed_tokens": start[20:50], "output_logits": "generation"}
        update = run(engine, make_request(prompt, **script), *(make_request(each, **script) for each in others))[0]
        return np.array(update.logits), update

    with open_engine(folder, device, batch_invariant=True, speculative_method="none") as engine:
        wanted, _ = logits(engine)
    settings = {"enable_prefix_caching": True, "max_prefill_token_num": 23, "fixed_drafts": True} | NO_HEAD
    with open_engine(folder, device, batch_invariant=True, **settings) as engine:
        assert np.array_equal(logits(engine, other)[0], wanted)
        found, update = logits(engine)
        assert engine.stats().accepted_drafts > 0
    assert np.array_equal(found, wanted)
    assert update.cached_tokens == 64


@pytest.mark.parametrize(
    "settings", [{}, {"speculative_method": "deepseek_mtp", "devices": [0, 0], "max_prefill_token_num": 23}], ids=str
)
def test_the_layer_after_the_last_drafts(settings, device, saved):
    folder, _, head = saved("tiny" if device == "cpu" else "glm")
    [tokens] = random_prompts([62], VOCABULARY)
    for accepted in (0, 3, 1):
        drafts = head.propose(tokens, 3).drafts
        tokens = [*tokens, *drafts[:accepted], (drafts[accepted % 3] + 1) % VOCABULARY]
    with open_engine(folder, device, **EXACT_HEAD | settings) as engine:
        assert engine.info.speculation == "MTP and look-up"
        traces = draft_traces.replay(engine, (tokens[:61], tokens[61:]), (tokens[:1], tokens[1:4]))
    draft_traces.assert_match(head, traces)
    assert {0, 3} <= set(draft_traces.accepted_counts(*traces[0]))


@pytest.mark.parametrize(("name", "rounds", "limit"), [("glm", True, 1), ("v3-awq", False, 0.03)])
def test_a_head_in_4_bits(name, rounds, limit, device, saved):
    folder, _, head = saved(name)
    [tokens] = random_prompts([40], VOCABULARY)
    with open_engine(folder, device, **EXACT_HEAD | {"round_drafter": rounds}) as engine:
        [trace] = draft_traces.replay(engine, (tokens[:-4], tokens[-4:]))
    assert draft_traces.compare(head, *trace)[0].mean() < limit


def test_a_head_without_its_projection_is_left_out_with_a_notice(saved, tmp_path):
    folder, model, _ = saved("tiny")
    cut = edited(folder, tmp_path / "cut", {}, lambda stored: {n: t for n, t in stored.items() if "eh_proj" not in n})
    info = check(cut, model)
    assert info.speculation == "look-up"
    assert any("eh_proj" in notice for notice in info.notices)


def write_adapter(folder, model, parts):
    """Returns the model with the adapter merged in."""
    merged, tensors, generator = copy.deepcopy(model), {}, torch.Generator().manual_seed(0)
    for name, module in merged.named_modules():
        if name.endswith(parts):
            down = random_half((8, module.in_features), 1, generator)
            up = random_half((module.out_features, 8), 0.4, generator)
            up[: model.config.n_routed_experts] = 0  # The router's channels.
            module.weight += up @ down
            tensors |= {f"{PEFT_PREFIX}{name}.lora_A.weight": down, f"{PEFT_PREFIX}{name}.lora_B.weight": up}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": parts}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def test_lora_adapts_all_but_the_expansion(device, saved, tmp_path):
    folder, model, _ = saved("glm")
    merged = write_adapter(tmp_path, model, ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"))
    [prompt] = random_prompts([40], VOCABULARY)
    with open_engine(folder, device, adapters={"a": str(tmp_path)}, devices=[0, 0]) as engine:
        [update] = run(engine, make_request(prompt, max_new_tokens=9, output_logits="all", adapter_name="a"))
        runs = [Run(len(prompt), prompt + update.token_ids[:-1], np.array(update.logits))]
        assert_match(merged, runs, kl_limit(engine, device))

    write_adapter(tmp_path, model, ("kv_b_proj",))
    with pytest.raises(CheckpointError, match=r"adapts `kv_b_proj`.*merge_and_unload"):
        open_engine(folder, adapters={"a": str(tmp_path)}).__enter__()


def test_what_cannot_run_is_refused_by_name(saved, tmp_path):
    folder = saved("tiny")[0]
    with pytest.raises(InvalidArgumentError, match=r"quant_policy is 8.*latent attention"):
        open_engine(folder, quant_policy=8).__enter__()
    with pytest.raises(CheckpointError, match=r"`head_dim` is 32.*qk_rope_head_dim"):
        open_engine(edited(folder, tmp_path / "wrong", {"head_dim": 32})).__enter__()
    with pytest.raises(InvalidArgumentError, match="cannot quantise latent attention"):
        _core.QuantizationJob(str(folder), _core.EngineOptions(), "awq", 32, False)
    assert "`kv_lora_rank`" in _core.inspect(str(folder), _core.EngineOptions(), 80 * 10**9).misfit
