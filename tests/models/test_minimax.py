"""MiniMax-M2 gives transformers' logits, however its heads are divided among ranks."""

import json

import pytest
import torch

from support.matching import open_engine
from support.saved_checks import assert_differs, check
from support.saved_models import save_model, sharp_model
from tailrace import CheckpointError

FIELDS = {"num_local_experts": 6, "num_experts_per_tok": 2, "rotary_dim": 32, "intermediate_size": 192}
FIELDS |= {"num_attention_heads": 4, "bos_token_id": None, "eos_token_id": None}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = sharp_model("minimax_m2", **FIELDS)
    generator = torch.Generator().manual_seed(1)
    for layer in model.model.layers:
        layer.mlp.gate.weight.div_(16)
        layer.mlp.e_score_correction_bias.copy_((0.3 * torch.randn(6, generator=generator)).half())
        # Heads of different sizes tell one norm over them all from a norm on each.
        for linear in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            linear.weight[:64].mul_(2)
    folder = save_model(model, tmp_path_factory.mktemp("minimax"))
    # As published, `rotary_dim` alone says how much of a head rotates.
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 5e6}))
    return model, folder


# With three ranks two hold the same keys, and with five one has no heads.
@pytest.mark.parametrize("tp", [1, 2, 3, 5])
def test_matches_transformers(tp, device, saved):
    check(*saved, device, tp=tp, devices=[0] * tp)


@pytest.mark.parametrize("overrides", [{"rotary_dim": 64}, {"num_experts_per_tok": 3}])
def test_each_field_counts(overrides, saved):
    assert_differs(*saved, config_overrides=json.dumps(overrides))


@pytest.mark.parametrize(
    "overrides", [{"qk_norm_type": "per_head"}, {"scoring_func": "softmax"}, {"use_routing_bias": False}]
)
def test_the_authors_other_settings_are_refused(overrides, saved):
    (key,) = overrides
    with pytest.raises(CheckpointError, match=key), open_engine(saved[1], config_overrides=json.dumps(overrides)):
        pass
