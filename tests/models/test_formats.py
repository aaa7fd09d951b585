"""Each weight format gives the logits of transformers with the weights that it stands for, at any `tp`."""

import functools
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.matching import MEAN_KL_LIMITS, assert_match, divergences, generate, kl_limit, open_engine, random_prompts
from support.quantized_models import WHOLE, ByRow, Fp4, Fp8, Int4, ModelOptMix, save_quantized
from support.saved_models import AWKWARD, sharp_model
from tailrace import CheckpointError, InvalidArgumentError

COMPRESSED = "compressed-tensors"
# The widths, 320, 384 and 416, leave most of these a short last group or block.
FORMATS = {
    "gptq-desc_act": ("gptq", torch.float16, Int4("gptq", scatter="alike")),
    "gptq_v2-desc_act-apart": ("gptq", torch.float16, Int4("gptq_v2", 64, scatter="apart")),
    "gptq-one-group": ("gptq", torch.float16, Int4("gptq", WHOLE, symmetric=True)),
    "int4-symmetric": (COMPRESSED, torch.bfloat16, Int4(COMPRESSED, symmetric=True)),
    "int4-g_idx": (COMPRESSED, torch.float16, Int4(COMPRESSED, 32, scatter="alike")),
    "int4-channel": (COMPRESSED, torch.float16, Int4(COMPRESSED, WHOLE)),
    "fp8-block": ("fp8", torch.bfloat16, Fp8("fp8", "block")),
    "fp8-tensor": ("fp8", torch.float16, Fp8("fp8", "tensor")),
    "compressed-fp8-block": ("fp8", torch.float16, Fp8(COMPRESSED, "block", (48, 64))),
    "compressed-fp8-row": ("fp8", torch.bfloat16, Fp8(COMPRESSED, "channel")),
    "compressed-fp8-tensor": ("fp8", torch.float16, Fp8(COMPRESSED, "tensor")),
    "modelopt-nvfp4": ("nvfp4", torch.bfloat16, Fp4("modelopt")),
    "modelopt-mixed": ("nvfp4", torch.float16, ModelOptMix()),
    "compressed-nvfp4": ("nvfp4", torch.float16, Fp4(COMPRESSED)),
    "compressed-mxfp4": ("mxfp4", torch.bfloat16, Fp4(COMPRESSED, 32)),
    "compressed-int8": ("int8", torch.bfloat16, ByRow(COMPRESSED)),
    "smooth_quant-int8": ("int8", torch.float16, ByRow("smooth_quant")),
    "smooth_quant-fp8": ("fp8", torch.float16, ByRow("smooth_quant", torch.float8_e4m3fn)),
}
DOWN = "model.layers.1.mlp.down_proj"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def model_and_folder(name):
        _, dtype, scheme = FORMATS[name]
        model = sharp_model("qwen2", dtype, vocab_size=520 if name == "modelopt-mixed" else AWKWARD["vocab_size"])
        return model, save_quantized(model, tmp_path_factory.mktemp(name), scheme, dtype)

    return model_and_folder


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("name", FORMATS)
def test_matches_transformers(name, tp, device, saved):
    model, folder = saved(name)
    model_format, dtype, _ = FORMATS[name]
    with open_engine(folder, device, model_format=model_format, tp=tp, devices=[0] * tp) as engine:
        assert (engine.info.model_format, f"torch.{engine.info.dtype}") == (model_format, str(dtype))
        # The CPU rounds no inputs for 8-bit weights.
        limit = MEAN_KL_LIMITS[engine.info.dtype] if model_format in ("fp8", "int8") else kl_limit(engine, device)
        assert_match(model, generate(engine, random_prompts([50], AWKWARD["vocab_size"])), limit)


@pytest.mark.parametrize("name", ["fp8-tensor", "compressed-fp8-row"])
def test_auto_rounds_activations_only_where_the_checkpoint_declares_it(name, device, saved, tmp_path):
    model, folder = saved(name)
    undeclared = shutil.copytree(folder, tmp_path / "undeclared")
    config = json.loads((folder / "config.json").read_text())
    declaration = config["quantization_config"]
    declaration.pop("activation_scheme", None)
    for scheme in declaration.get("config_groups", {}).values():
        scheme["input_activations"] = None
    (undeclared / "config.json").write_text(json.dumps(config))
    prompts = random_prompts([520], AWKWARD["vocab_size"])

    def loss(path, activations="auto", **settings):
        with open_engine(path, device, session_len=640, activations=activations, **settings) as engine:
            limit = MEAN_KL_LIMITS[engine.info.dtype]
            return divergences(model, generate(engine, prompts))[0].mean(), limit

    exact, limit = loss(folder, activations="16bit")
    assert exact < limit
    assert loss(undeclared)[0] == exact
    assert loss(folder, batch_invariant=True)[0] < limit
    if device != "cpu" and torch.cuda.get_device_capability() >= (8, 9):
        assert 2 * exact < loss(folder)[0] < 0.25
    else:
        assert loss(folder)[0] == exact


def test_model_format_takes_either_name_of_compressed_fp8(saved):
    with open_engine(saved("compressed-fp8-row")[1], model_format=COMPRESSED) as engine:
        assert engine.info.model_format == "fp8"
    refusal = pytest.raises(InvalidArgumentError, match=r"'fp8', but the tensors .* are 'compressed-tensors'")
    with refusal, open_engine(saved("int4-channel")[1], model_format="fp8"):
        pass


def test_modelopts_own_file_may_declare_the_format_alone(saved, tmp_path):
    model, folder = saved("modelopt-nvfp4")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": None}))

    def declare(algorithm):
        fields = {
            "quant_algo": algorithm,
            "kv_cache_quant_algo": "FP8",
            "group_size": 16,
            "exclude_modules": ["lm_head"],
        }
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": fields}))

    declare("NVFP4")
    with open_engine(tmp_path) as engine:
        assert "quantised KV cache goes unused" in " ".join(engine.info.notices)
        assert_match(model, generate(engine, random_prompts([20], AWKWARD["vocab_size"])), kl_limit(engine, "cpu"))
    declare("NVFP4_AWQ")
    with pytest.raises(CheckpointError, match=r"hf_quant_config.json.*NVFP4_AWQ.*runs NVFP4"), open_engine(tmp_path):
        pass


def test_smooth_quant_in_a_bin_file(saved, tmp_path):
    model, folder = saved("smooth_quant-int8")
    shutil.copy(folder / "config.json", tmp_path)
    torch.save(load_file(folder / "model.safetensors"), tmp_path / "pytorch_model.bin")
    with open_engine(tmp_path) as engine:
        assert_match(model, generate(engine, random_prompts([20], AWKWARD["vocab_size"])), MEAN_KL_LIMITS["float16"])


def in_scheme(**fields):
    return {"config_groups": {"group_0": fields}}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("int4-symmetric", in_scheme(weights={"num_bits": 8}), "weights.num_bits` is 8.*4-bit AWQ.*FP8"),
        ("int4-symmetric", in_scheme(weights={"symmetric": False}), "weight_zero_point`, which is not among"),
        ("int4-symmetric", in_scheme(weights={"group_size": 16}), "group_size` is 16.*multiple of 32"),
        ("int4-g_idx", in_scheme(weights={"group_size": 64}), "group_size` is 64.*groups of 32"),
        ("int4-symmetric", in_scheme(input_activations={"num_bits": 8}), "input_activations` is"),
        ("int4-symmetric", {"format": "mxfp8-quantized"}, 'format` is "mxfp8'),
        ("compressed-nvfp4", in_scheme(weights={"group_size": 32}), "group_size` is 32.*NVFP4"),
        ("compressed-int8", in_scheme(weights={"symmetric": False}), "symmetric` is false.*symmetric int8"),
        ("modelopt-nvfp4", {"quant_algo": "W4A16_AWQ"}, 'quant_algo` is "W4A16_AWQ".*runs NVFP4'),
        ("modelopt-mixed", {"quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "lm_head.quant_algo` is"),
        ("smooth_quant-fp8", {"quant_dtype": "float8_e5m2"}, 'quant_dtype` is "float8_e5m2"'),
        ("int4-symmetric", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format` is"),
        ("int4-symmetric", {"transform_config": {"config_groups": {}}}, "applies no transforms"),
        ("compressed-fp8-row", in_scheme(weights={"num_bits": 6}), "num_bits` is 6"),
        ("fp8-block", {"fmt": "e5m2"}, 'fmt` is "e5m2".*E4M3'),
        ("fp8-block", {"weight_block_size": [128, 0]}, r"weight_block_size` is \[128,0\]"),
        ("fp8-block", {"weight_block_size": [64, 64]}, r"weight_scale_inv` has shape \[3, 3\].*64 x 64"),
        ("fp8-block", {"quant_method": "bitsandbytes"}, '"bitsandbytes", but Tailrace runs.*compressed-tensors'),
        ("fp8-block", {"quant_method": "awq", "fmt": None}, 'laid out as "fp8"'),
    ],
)
def test_a_format_that_cannot_run_is_refused_by_name(name, fields, message, saved):
    overrides = json.dumps({"quantization_config": fields})
    with pytest.raises(CheckpointError, match=message), open_engine(saved(name)[1], config_overrides=overrides):
        pass


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq-desc_act", "g_idx", None, "g_idx`, which is not among"),
        ("gptq-desc_act", "g_idx", lambda groups: groups + 1, "names group 4, but its scales have groups 0 to 3"),
        ("int4-g_idx", "weight_g_idx", lambda groups: groups - 1, "names group -1"),
        ("int4-channel", "weight_zero_point", lambda zeros: zeros[1:], r"\[39, 1\], but its scales call for \[40, 1\]"),
        ("int4-channel", "weight_packed", lambda words: words.repeat(1, 2), r"intermediate_size / 8\] = \[320, 52\]"),
        ("fp8-block", "weight", lambda values: values.view(torch.int8), "type I8, but should be F8_E4M3"),
        ("fp8-block", "weight_scale_inv", None, "has type F8_E4M3"),
        ("modelopt-nvfp4", "weight_scale_2", None, "weight_scale_2`, which is not among"),
        ("modelopt-nvfp4", "weight_scale_2", lambda scale: scale.repeat(2), "should be one number"),
        ("modelopt-nvfp4", "weight_scale", lambda scales: scales[1:], r"\[319, 26\], but should be \[320, 416 / 16\]"),
        ("modelopt-nvfp4", "weight", lambda codes: codes.repeat(1, 2), r"intermediate_size / 2\] = \[320, 208\]"),
        ("compressed-nvfp4", "weight_global_scale", torch.zeros_like, "is 0, which leaves no finite weight"),
    ],
)
def test_a_faulty_tensor_is_named(name, part, change, message, saved, tmp_path):
    folder = saved(name)[1]
    shutil.copy(folder / "config.json", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    old = tensors.pop(f"{DOWN}.{part}")
    save_file(tensors | ({f"{DOWN}.{part}": change(old)} if change else {}), tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=f"{DOWN}.*{message}"), open_engine(tmp_path):
        pass
