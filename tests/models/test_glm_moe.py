"""GLM-4.5 to 4.7 give transformers' logits, and so does their MTP head."""

import copy
import functools
import json

import numpy as np
import pytest
import torch

from quantized_weights import round_plainly
from support import draft_traces
from support.checkpoint_tokenizers import write_byte_level
from support.edited_checkpoints import edited
from support.expert_checkpoints import routed_model
from support.hybrid_checkpoints import save_hybrid
from support.latent_checkpoints import NextLayer
from support.matching import assert_match, generate, kl_limit, open_engine, random_prompts
from support.quantized_models import Fp8
from support.quantizing import mean_kl, quantized, undeclared_linears
from support.requests import make_request, run
from support.saved_models import AWKWARD
from tailrace import CheckpointError
from tailrace.lite import _comparison

VOCABULARY = AWKWARD["vocab_size"]
FIELDS = {"hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 64, "attention_bias": True}
FIELDS |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "routed_scaling_factor": 2.5}
GROUPED = {"use_qk_norm": True, "n_group": 2, "topk_group": 1, "n_shared_experts": 2}


def glm_model(model_type="glm4_moe", dtype=torch.float16, dense_layers=1, **fields):
    layers = {"first_k_dense_replace": dense_layers, "num_hidden_layers": dense_layers + 1}
    model = routed_model(model_type, dtype, **FIELDS | layers | fields)
    # So large that no rounding changes a choice. As a parameter, it is saved.
    biases = torch.nn.Parameter(2 * torch.eye(FIELDS["n_routed_experts"])[5], requires_grad=False)
    model.model.layers[-1].mlp.gate.e_score_correction_bias = biases
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = glm_model(**GROUPED)
    head = NextLayer(model, build=glm_model, **GROUPED)
    return save_hybrid(model, tmp_path_factory.mktemp("glm"), mtp=head), model, head


def check(folder, reference, device="cpu", **settings):
    with open_engine(folder, device, speculative_method="none", **settings) as engine:
        assert engine.info.family == "glm4_moe"
        assert_match(reference, generate(engine, random_prompts([50], VOCABULARY)), kl_limit(engine, device))


@pytest.mark.parametrize("ranks", [1, 3])
def test_matches_transformers(ranks, device, saved):
    check(*saved[:2], device, devices=[0] * ranks)


def test_the_air_size_matches_in_fp8(device, tmp_path):
    model = glm_model(dtype=torch.bfloat16)
    check(save_hybrid(model, tmp_path, torch.bfloat16, Fp8("compressed-tensors", "channel")), model, device)


@pytest.mark.parametrize(
    "fields",
    [
        {"n_group": 1},
        {"topk_group": 2},
        {"norm_topk_prob": False},
        {"routed_scaling_factor": 2.0},
        {"partial_rotary_factor": 1.0, "rope_parameters": {"partial_rotary_factor": 1.0}},
    ],
    ids=str,
)
def test_each_field_counts(fields, saved, tmp_path):
    with pytest.raises(AssertionError, match="mean KL"):
        check(edited(saved[0], tmp_path / "wrong", fields), saved[1])


@pytest.mark.parametrize(
    ("overrides", "complaint"),
    [
        ({"n_group": 3}, "`n_group` is 3.*equal groups"),
        ({"n_group": 4}, "`topk_group` is 1.*leaves 2 experts, and a token takes 3"),
        ({"scoring_func": "softmax"}, "`scoring_func`"),
        ({"topk_method": "greedy"}, "`topk_method`"),
        ({"n_shared_experts": 1}, "n_shared_experts"),
    ],
)
def test_a_router_that_cannot_run_is_refused(overrides, complaint, saved):
    with pytest.raises(CheckpointError, match=complaint):
        open_engine(saved[0], config_overrides=json.dumps(overrides)).__enter__()


def test_the_layer_after_the_last_drafts(device, saved):
    folder, _, head = saved
    [tokens] = random_prompts([62], VOCABULARY)
    tokens += [*head.propose(tokens, 3).drafts[:2], 0, 1]
    with open_engine(folder, device, round_drafter=False, fixed_drafts=True, lookup_overrules=False) as engine:
        assert engine.info.speculation == "MTP and look-up"
        traces = draft_traces.replay(engine, (tokens[:61], tokens[61:]))
    draft_traces.assert_match(head, traces)


def test_the_quantiser_follows_the_router(tmp_path, monkeypatch):
    monkeypatch.setattr(_comparison, "compare", functools.partial(_comparison.compare, count=2, length=32))
    model = glm_model(dense_layers=0, **GROUPED)
    write_byte_level(save_hybrid(model, tmp_path / "source", mtp=NextLayer(model, build=glm_model, **GROUPED)))
    assert not undeclared_linears(quantized(tmp_path / "source", tmp_path / "awq", w_group_size=32).folder)
    [prompt] = random_prompts([64], 300)
    with open_engine(tmp_path / "awq") as engine:
        [update] = run(engine, make_request(prompt, max_new_tokens=1, output_logits="all"))
    plain = copy.deepcopy(model)
    for name, values in plain.model.layers.named_parameters():
        if "proj" in name and values.dim() > 1:
            values.copy_(round_plainly(values.flatten(0, -2), 32).view_as(values))
    exact, rough = (each(torch.tensor([prompt])).logits[0] for each in (model, plain))
    assert mean_kl(exact, np.array(update.logits)) < mean_kl(exact, rough)
