"""Each quantiser's files mean to us what they mean to its own reader, and no field of theirs is passed over."""

import functools
import inspect
import json

import numpy as np
import pytest
import torch
import transformers

from support.checkpoints import Recipe, write_checkpoint
from support.edited_checkpoints import TINY, edited, logits_of
from support.matching import open_engine
from support.quantized_models import Fp8, Int4, save_quantized
from support.saved_models import sharp_model
from tailrace import CheckpointError

SHIFTS = torch.arange(0, 32, 4)
BY_GPTQMODEL = {"meta": {"quantizer": ["optimum:2.1.0", "gptqmodel:7.3.4"]}}
SCHEMES = {
    "fp8-block": Fp8("fp8", "block", (32, 32)),
    "fp8-tensor": Fp8("fp8", "tensor"),
    "fp8-row": Fp8("compressed-tensors", "channel"),
    "int4": Int4("compressed-tensors", 32),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def folder(name):
        if name not in SCHEMES:
            recipe = Recipe(**TINY | {"hidden_size": 128, "head_dim": 64}, group_size=32, packing=name)
            return write_checkpoint(tmp_path_factory.mktemp(name), recipe)
        model = sharp_model("llama", hidden_size=128, intermediate_size=128, num_attention_heads=2)
        return save_quantized(model, tmp_path_factory.mktemp(name), SCHEMES[name])

    return folder


def declaring(**fields):
    return {"quantization_config": fields}


def pack(points):
    return (points << SHIFTS).sum(-1)


def gptqmodel_packs(points):
    """The words, and the zero points that its reader finds in them."""
    return pack(points) - 0x11111111, points


def autogptq_packs(points):
    words = functools.reduce(torch.bitwise_or, ((points - 1) << SHIFTS).unbind(-1))
    return words, ((words[..., None] >> SHIFTS) + 1) & 15


def with_zero_points(change):
    """Random ones, a third of which are 0 or 1."""

    def tensors(stored):
        generator = torch.Generator().manual_seed(0)
        for name in sorted(name for name in stored if name.endswith("qzeros")):
            points = torch.randint(0, 24, (*stored[name].shape, 8), generator=generator)
            stored[name] = change(torch.where(points < 16, points, points % 2)).to(torch.int32)
        return stored

    return tensors


@pytest.mark.parametrize(("packs", "fields"), [(gptqmodel_packs, BY_GPTQMODEL), (autogptq_packs, {})])
def test_a_zero_point_of_0_reads_as_its_writer_reads_it(packs, fields, device, saved, tmp_path):
    plain = edited(saved("gptq_v2"), tmp_path / "v2", {}, with_zero_points(lambda points: pack(packs(points)[1])))
    fields = declaring(checkpoint_format="gptq", **fields)
    first = edited(saved("gptq_v2"), tmp_path / "v1", fields, with_zero_points(lambda points: packs(points)[0]))
    ranks = {"devices": [0, 0]}
    np.testing.assert_array_equal(logits_of(first, device, **ranks), logits_of(plain, device, **ranks))


def test_a_borrow_that_autogptq_cannot_write_needs_no_note_of_the_writer(saved, tmp_path):
    def with_high_top(points):
        points[..., -1] = 9
        return points

    plain = edited(saved("gptq_v2"), tmp_path / "v2", {}, with_zero_points(lambda points: pack(with_high_top(points))))
    borrowing = with_zero_points(lambda points: gptqmodel_packs(with_high_top(points))[0])
    first = edited(saved("gptq_v2"), tmp_path / "v1", declaring(checkpoint_format="gptq"), borrowing)
    np.testing.assert_array_equal(logits_of(first), logits_of(plain))


@pytest.mark.parametrize(
    ("method", "file"), [("block", "config.json"), ("tensor", "config.json"), ("row", "quantize_config.json")]
)
def test_gptqmodels_fp8_scales_divide(method, file, device, saved, tmp_path):
    def with_scales(invert):
        def tensors(stored):
            for name in [name for name in stored if "weight_scale" in name]:
                scales = stored.pop(name).float().log2().round().exp2()  # Their reciprocals are exact.
                scales = scales[:, 0] if method == "row" else scales
                stored[name.removesuffix("_inv") + "_inv"] = 1 / scales if invert else scales
            return stored

        return tensors

    source = saved(f"fp8-{method}")
    fields = {"bits": 8, "group_size": -1, "desc_act": False, "lm_head": False, "pack_dtype": "int32", **BY_GPTQMODEL}
    fields |= dict.fromkeys(("method", "quant_method"), "fp8")
    fields |= dict.fromkeys(("format", "checkpoint_format"), "float8_e4m3fn")
    fields |= {"weight_scale_method": method, "weight_scale_semantics": "inverse"}
    declared = declaring(**fields) if file == "config.json" else {"quantization_config": None}
    inverse = edited(source, tmp_path / "inverse", declared, with_scales(True))
    if file != "config.json":
        (inverse / file).write_text(json.dumps(fields))
    plain = edited(source, tmp_path / "plain", {}, with_scales(False))
    np.testing.assert_array_equal(logits_of(inverse, device), logits_of(plain, device))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("awq", {"zero_point": False, "method": "awq", "format": "gemm", "checkpoint_format": "gemm", **BY_GPTQMODEL}),
        ("awq", {"backend": "autoawq", "do_fuse": True, "fuse_max_seq_len": 512, "exllama_config": {"version": 2}}),
        ("gptq", {"provider": "auto-round", "autoround_version": "0.5.1", "iters": 50, "data_type": "int"}),
        ("gptq", {"group_size": 64, "dynamic": {"-:.*gate$": {}, "+:.*proj": {"group_size": 32, "mse": 2.4}}}),
        ("gptq", {"damp_percent": 0.1, "model_file_base_name": "model", "next_years_switch": False}),
        ("int4", {"version": "0.12.0", "quantization_status": "compressed", "global_compression_ratio": 1.9}),
    ],
)
def test_harmless_fields_change_nothing(name, fields, saved, tmp_path):
    folder = edited(saved(name), tmp_path / "model", declaring(**fields))
    np.testing.assert_array_equal(logits_of(folder), logits_of(saved(name)))


@pytest.mark.parametrize("weights", ["fp8-row", "fp8-tensor", "dense"])
def test_a_scheme_for_the_kv_cache_leaves_it_exact(weights, saved, tmp_path):
    source = write_checkpoint(tmp_path / "dense", Recipe(**TINY)) if weights == "dense" else saved(weights)
    fields = {"kv_cache_scheme": "static" if weights == "fp8-tensor" else {"num_bits": 8, "type": "float"}}
    if weights == "dense":
        fields |= {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}}
    scales = {f"model.layers.{layer}.self_attn.{kind}_scale": torch.ones(1) for layer in (0, 1) for kind in "kv"}
    folder = edited(source, tmp_path / "model", declaring(**fields), lambda stored: stored | scales)
    np.testing.assert_array_equal(logits_of(folder), logits_of(source))
    with open_engine(folder) as engine:
        assert any("quant_policy" in notice for notice in engine.info.notices)


def in_scheme(**fields):
    return {"config_groups": {"group_0": fields}}


@pytest.mark.parametrize(
    ("name", "fields", "field"),
    [
        *((name, {"spinquant_config": {"r4": True}}, "spinquant_config") for name in ("awq", "gptq", *SCHEMES)),
        ("int4", in_scheme(weights={"codebook": "nf4"}), "weights.codebook"),
        ("int4", in_scheme(weights={"dynamic": True}), "weights.dynamic"),
        ("gptq", {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
        ("gptq", {"dynamic": {"+:.*down": {"bits": 8}}}, "down.bits"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"format": "gptq_v2"}, "format"),
        ("gptq", {"act_bits": 8}, "act_bits"),
        ("awq", {"backend": "llm-awq"}, "backend"),
        ("awq", {"rotation": "hadamard"}, "rotation"),
        ("awq", {"w_bit": 3}, "w_bit"),
        ("fp8-block", {"format": "float8_e4m3fnuz"}, "format"),
        ("fp8-block", {"weight_scale_semantics": "squared"}, "weight_scale_semantics"),
        ("fp8-block", {"dynamic": {"+:.*down": {"weight_block_size": [48, 32]}}}, "down.weight_block_size"),
    ],
)
def test_any_other_field_is_refused_by_name(name, fields, field, saved):
    overrides = json.dumps(declaring(**fields))
    with pytest.raises(CheckpointError, match=f"{field}` is"):
        logits_of(saved(name), config_overrides=overrides)


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("gptq", ["GPTQConfig"]),
        ("awq", ["AwqConfig", "GPTQConfig"]),
        ("fp8-block", ["FineGrainedFP8Config"]),
        ("int4", ["CompressedTensorsConfig"]),
    ],
)
def test_every_field_of_transformers_is_read_or_known_to_be_harmless(name, classes, saved):
    unknown = []
    for kind in classes:
        for field in inspect.signature(getattr(transformers, kind)).parameters.keys() - {"kwargs"}:
            try:
                with open_engine(saved(name), config_overrides=json.dumps(declaring(**{field: [[1]]})), num_threads=1):
                    pass
            except CheckpointError as refusal:
                unknown += [field] * ("does not know" in str(refusal))
    assert not unknown
