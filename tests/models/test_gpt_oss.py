"""gpt-oss gives transformers' logits, in 16 bits and with the published MXFP4 experts."""

import copy
import functools
import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.matching import assert_match, divergences, kl_limit, open_engine
from support.saved_checks import assert_differs, run
from support.saved_models import AWKWARD, save_model, sharp_model
from support.text_folders import edit_json

YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128, "rope_theta": 150000.0}
FIELDS = {"num_local_experts": 6, "num_experts_per_tok": 4, "sliding_window": 37, "num_attention_heads": 8}
# As in the real ones, the two widths are equal, and 128 does not divide them.
FIELDS |= {"intermediate_size": AWKWARD["hidden_size"], "rope_parameters": YARN | {"truncate": False}}
KEPT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]


def random_mxfp4(shape, spread, generator):
    """Blocks and scales for the weights `shape`, which is [experts, inputs, outputs], and transformers' reading."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
    middle = 127 + round(math.log2(spread / 4))
    scales = torch.randint(middle - 1, middle + 2, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
    return blocks, scales, convert_moe_packed_tensors(blocks, scales).float().cpu()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def model_and_folder(form, dtype=torch.float16):
        model = sharp_model("gpt_oss", dtype, **FIELDS)
        generator = torch.Generator().manual_seed(1)
        packed = {}
        for name, values in model.named_parameters():
            if name.endswith("sinks"):
                values.mul_(4).add_(3).copy_(values.to(dtype))
            elif name.endswith("router.weight"):
                values.div_(16)
            elif name.endswith(("gate_up_proj", "down_proj")):
                # Gates often pass the clamp at 7.
                spread = (4 if "gate_up" in name else 0.06) / math.sqrt(values.shape[1])
                blocks, scales, weights = random_mxfp4(values.shape, spread, generator)
                values.copy_(weights)
                packed[name] = {f"{name}_blocks": blocks, f"{name}_scales": scales}
        folder = save_model(model, tmp_path_factory.mktemp(form), dtype)
        if form == "mxfp4":
            tensors = load_file(folder / "model.safetensors")
            for name, parts in packed.items():
                del tensors[name]
                tensors |= parts
            save_file(tensors, folder / "model.safetensors")
            declared = {"quant_method": "mxfp4", "modules_to_not_convert": KEPT}
            edit_json(folder / "config.json", quantization_config=declared)
        return model, folder

    return model_and_folder


def bfloat16_distance(model, runs):
    """How far transformers' own bfloat16 is from its float32. Gates near the clamp magnify each rounding."""
    rounded = copy.deepcopy(model).bfloat16()
    own = [replace(each, logits=rounded(torch.tensor([each.tokens])).logits[0].float().numpy()) for each in runs]
    return torch.cat(divergences(model, own)).mean().item()


@pytest.mark.parametrize(
    ("form", "dtype", "tp"),
    [("hf", torch.float16, 1), ("hf", torch.float16, 3), ("mxfp4", torch.bfloat16, 1), ("mxfp4", torch.float16, 2)],
)
def test_matches_transformers(form, dtype, tp, device, saved):
    model, folder = saved(form, dtype)
    with open_engine(folder, device, tp=tp, devices=[0] * tp, max_prefill_token_num=23 if tp > 1 else 256) as engine:
        assert engine.info.model_format == form
        runs, limit = run(engine), kl_limit(engine, device)
    if dtype == torch.bfloat16:
        limit = max(limit, 1.5 * bfloat16_distance(model, runs))
    assert_match(model, runs, limit)


@pytest.mark.parametrize(
    "overrides",
    [
        {"sliding_window": 38},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"rope_parameters": {"truncate": True}},
        {"num_experts_per_tok": 3},
    ],
)
def test_each_field_counts(overrides, saved):
    assert_differs(*saved("hf"), config_overrides=json.dumps(overrides))


def test_even_layers_have_the_window_by_default(saved):
    model, folder = saved("hf")
    with open_engine(folder, config_overrides=json.dumps({"layer_types": None})) as engine:
        assert_match(model, run(engine), kl_limit(engine, "cpu"))


@pytest.mark.parametrize(
    "tensor",
    [
        "self_attn.sinks",
        "self_attn.o_proj.bias",
        "mlp.router.bias",
        "mlp.experts.gate_up_proj_bias",
        "mlp.experts.down_proj_bias",
    ],
)
def test_each_tensor_counts(tensor, saved, tmp_path):
    model, folder = saved("hf")
    shutil.copy(folder / "config.json", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    tensors[f"model.layers.0.{tensor}"].zero_()
    save_file(tensors, tmp_path / "model.safetensors")
    assert_differs(model, tmp_path)
