"""AutoRound's checkpoints give the logits of transformers with the weights that they stand for."""

import dataclasses
import functools
import json

import pytest
import torch

from support.matching import assert_match, divergences, generate, kl_limit, open_engine, random_prompts
from support.quantized_models import Int4, _words, save_quantized
from support.saved_models import AWKWARD, sharp_model
from tailrace import CheckpointError

WIDE, FINER = "model.layers.0.mlp.down_proj", "model.layers.1.self_attn.o_proj"
# The layout of the tensors, and whether they are symmetric.
PACKINGS = {
    "auto_round:auto_gptq": ("gptq", True),
    "auto_round:auto_awq": ("awq", False),
    "auto_round": ("gptq_v2", False),
}
GPTQ = "auto_round:auto_gptq"


def nibbles(words):
    return (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(-2)


def in_awqs_order(levels):
    return _words(levels.unflatten(-1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(-2))


@dataclasses.dataclass(frozen=True)
class AutoRound:
    packing: str

    def config(self):
        return {
            "quant_method": "auto-round",
            "packing_format": self.packing,
            "bits": 4,
            "group_size": 128,
            "sym": PACKINGS[self.packing][1],
            "data_type": "int",
            "iters": 1000,
            "autoround_version": "0.9.2",
            "block_name_to_quantize": "model.layers",
            # No shape would reveal groups of 96.
            "extra_config": {WIDE: {"bits": 16, "data_type": "float"}, FINER: {"group_size": 96, "act_bits": 16}},
        }

    def quantize(self, name, weight, dtype):
        if name == WIDE:
            return {"weight": weight.to(dtype)}, weight
        layout, symmetric = PACKINGS[self.packing]
        scheme = Int4("gptq" if layout == "gptq" else "gptq_v2", 96 if name == FINER else 128, symmetric)
        parts, rounded = scheme.quantize(name, weight, dtype)
        del parts["g_idx"]
        if layout == "awq":
            parts["qweight"] = in_awqs_order(nibbles(parts["qweight"].T).T)
            parts["qzeros"] = in_awqs_order(nibbles(parts["qzeros"]))
        return parts, rounded


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def model_and_folder(packing):
        model = sharp_model("qwen2")
        return model, save_quantized(model, tmp_path_factory.mktemp("auto-round"), AutoRound(packing))

    return model_and_folder


def run(engine):
    return generate(engine, random_prompts([50], AWKWARD["vocab_size"]))


def declaring(**fields):
    return {"config_overrides": json.dumps({"quantization_config": fields})}


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("packing", PACKINGS)
def test_matches_transformers(packing, tp, device, saved):
    model, folder = saved(packing)
    with open_engine(folder, device, tp=tp, devices=[0] * tp) as engine:
        assert engine.info.model_format == PACKINGS[packing][0].removesuffix("_v2")
        assert_match(model, run(engine), kl_limit(engine, device))


@pytest.mark.parametrize(
    ("packing", "claimed", "matches"),
    [(GPTQ, None, True), (GPTQ, "auto_round", False), ("auto_round", "auto_round:gptqmodel", True)],
)
def test_the_packing_tells_the_zero_points(packing, claimed, matches, saved):
    model, folder = saved(packing)
    with open_engine(folder, **declaring(packing_format=claimed)) as engine:
        assert (divergences(model, run(engine))[0].mean() < kl_limit(engine, "cpu")) == matches


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"bits": 2}, "quantization_config.bits` is 2"),
        ({"data_type": "mx_fp"}, 'data_type` is "mx_fp"'),
        ({"act_bits": 8}, "quantization_config.act_bits` is 8"),
        ({"extra_config": {"lm_head": {"bits": 8}}}, "extra_config.lm_head.bits` is 8"),
        ({"extra_config": {WIDE: {"act_bits": 8}}}, "down_proj.act_bits` is 8"),
        ({"extra_config": {FINER: {"rotation_config": {"block_size": 32}}}}, "o_proj.rotation_config` is"),
        ({"rotation_config": {"block_size": 32}}, "rotation_config` is"),
        ({"packing_format": "auto_round:llm_compressor"}, "packing_format` is .*Export it"),
        ({"packing_format": "auto_round:auto_awq"}, 'packing_format` is .*laid out as "gptq"'),
        ({"packing_format": None, "backend": "auto_round:exllamav2"}, "packing_format` is missing"),
    ],
    ids=str,
)
def test_what_cannot_run_is_refused_by_name(fields, message, saved):
    with pytest.raises(CheckpointError, match=message), open_engine(saved(GPTQ)[1], **declaring(**fields)):
        pass
