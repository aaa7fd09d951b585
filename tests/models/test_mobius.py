"""Intern-S2-Mobius gives the logits of transformers' Qwen3.5-MoE, once that has the same experts in several layers."""

import json
import re

import pytest
import torch
import transformers

from support.edited_checkpoints import edited
from support.hybrid_checkpoints import FULL, LINEAR, TINY, Mtp, experts, hybrid_model, save_hybrid
from support.images import blotches, open_pipeline
from support.matching import MEAN_KL_LIMITS, assert_match, generate, kl_limit, open_engine, random_prompts
from support.quantized_models import Fp8
from support.quantizing import quantized
from support.saved_models import AWKWARD, sharp_model
from support.saved_qwen3_vision import PROCESSOR, Qwen3Recipe, qwen3_model, write_qwen3
from support.saved_vision_models import ShownImages, run_with
from tailrace import CheckpointError, InvalidArgumentError

BANKS = 2
LAYERS = {"layer_types": [LINEAR, FULL, FULL, LINEAR]}


def as_banks(tensors):
    """Under the names that LMDeploy reads."""
    renamed = {}
    for name, values in tensors.items():
        routed = re.fullmatch(r"(model.*)layers\.(\d+)\.mlp\.((?:experts|gate)\..*)", name)
        if not routed or int(routed[2]) < BANKS:
            renamed[routed.expand(r"\1meta_mlp.\2.\3") if routed else name] = values
    return renamed


def saved_mobius(folder, fields, scheme=None, mtp_fields=None):
    """The reference, and the folder. Qwen3.5's own files are beside it, in `plain`."""
    model = hybrid_model("qwen3_5_moe_text", **LAYERS | fields)
    layers = model.model.layers
    for layer, first in zip(layers[BANKS:], layers, strict=False):
        # With the norm too, the router's choice stays far from a tie.
        for name in ("mlp.gate", "mlp.experts", "post_attention_layernorm"):
            layer.get_submodule(name).load_state_dict(first.get_submodule(name).state_dict())
    mtp = mtp_fields and Mtp(model, **fields | mtp_fields)
    plain = save_hybrid(model, folder / "plain", scheme=scheme, fused=not scheme, body="model.language_model.", mtp=mtp)
    text = json.loads((plain / "config.json").read_text()) | {"model_type": "interns2_mobius_text", "num_blocks": BANKS}
    text |= {f"mtp_{key}": value for key, value in (mtp_fields or {}).items()}
    own = edited(plain, folder / "mobius", tensors=as_banks)
    (own / "config.json").write_text(json.dumps({"model_type": "interns2_mobius", "text_config": text}))
    return model, own


def run(engine):
    return generate(engine, random_prompts([50], AWKWARD["vocab_size"]))


@pytest.mark.parametrize(("scheme", "tp"), [(None, 1), (Fp8("fp8", "block"), 3)], ids=["fused", "fp8"])
def test_matches_transformers(scheme, tp, device, tmp_path):
    model, folder = saved_mobius(tmp_path, experts(6, 2), scheme)
    with open_engine(folder, device, language_model_only=True, tp=tp, devices=[0] * tp) as engine:
        assert_match(model, run(engine), kl_limit(engine, device))


def test_a_bank_is_loaded_once_and_the_mtp_head_has_its_own_experts(tmp_path):
    model, folder = saved_mobius(tmp_path, TINY | experts(8, 3, 32), None, {"num_experts": 4, "num_experts_per_tok": 2})
    with open_engine(folder, language_model_only=True) as engine:
        assert engine.info.speculation == "MTP and look-up"
        assert_match(model, run(engine), MEAN_KL_LIMITS["float16"])
    sizes = []
    for each in (tmp_path / "plain", folder):
        with open_engine(each, language_model_only=True, speculative_method="none") as engine:
            sizes.append(engine.info.weight_bytes)
    bank = sum(values.numel() for values in model.model.layers[0].mlp.experts.parameters())
    assert sizes[0] - sizes[1] >= (len(model.model.layers) - BANKS) * bank * torch.float16.itemsize
    overrides = json.dumps({"text_config": {"num_blocks": 4}})
    refusal = pytest.raises(CheckpointError, match=r"meta_mlp\.2")
    with refusal, open_engine(folder, language_model_only=True, config_overrides=overrides):
        pass


def test_a_bank_of_the_published_count(tmp_path):
    sizes = TINY | experts(2560, 8, 8) | {"layer_types": [FULL], "num_hidden_layers": 1, "num_attention_heads": 4}
    model = sharp_model("qwen3_5_moe_text", **sizes)
    layer = model.model.layers[0]
    layer.mlp.gate.weight.mul_(1 / 8)
    layer.mlp.experts.gate_up_proj.mul_(1 / 2)
    plain = save_hybrid(model, tmp_path / "plain", fused=True, body="model.language_model.")
    fields = {"model_type": "interns2_mobius", "text_config": json.loads((plain / "config.json").read_text())}
    with open_engine(edited(plain, tmp_path / "mobius", fields, as_banks), language_model_only=True) as engine:
        assert_match(model, run(engine), MEAN_KL_LIMITS["float16"])


def test_it_takes_images_and_cannot_be_quantised(tmp_path):
    recipe, images = Qwen3Recipe("qwen3_5_moe"), [blotches(0)]
    model = qwen3_model(recipe)
    (tmp_path / "plain").mkdir()
    fields = {"model_type": "interns2_mobius", "text_config": {"num_blocks": BANKS}}
    folder = edited(write_qwen3(tmp_path / "plain", recipe, model), tmp_path / "mobius", fields, as_banks)
    inputs = transformers.Qwen2VLImageProcessorPil(**PROCESSOR)(images, return_tensors="pt")
    with open_pipeline(folder) as pipe:
        assert_match(ShownImages(model, inputs), [run_with(pipe, images)], MEAN_KL_LIMITS["float16"])
    with pytest.raises(InvalidArgumentError, match="layers share their experts"):
        quantized(folder, tmp_path / "awq")
