"""`tailrace inspect` names what Tailrace lacks for the well-known families and formats that it cannot run."""

import json

import pytest

from tailrace import cli

MIXED = {"a.q_proj": {"quant_algo": "FP8"}, "a.up_proj": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


@pytest.fixture
def problem(tmp_path, capsys):
    def of_the_config(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert cli._main("tailrace", ["inspect", str(tmp_path), "--device", "cpu"]) == 1
        (line,) = (line for line in capsys.readouterr().out.splitlines() if "config.json: `" in line)
        return line

    return of_the_config


@pytest.mark.parametrize(
    ("model_type", "name", "lacks"),
    [
        ("gpt_oss", "gpt-oss", "attention sinks"),
        ("gemma3_text", "Gemma 3", "a gated GELU"),
        ("gemma4", "Gemma 4", "heads of 512"),
        ("deepseek_v2", "DeepSeek-V2", "latent attention"),
        ("deepseek_v3", "DeepSeek-V3", "latent attention and a sigmoid router"),
        ("deepseek_v32", "DeepSeek-V3.2", "indexer"),
        ("deepseek_v4", "DeepSeek-V4", "compressed caches"),
        ("glm4_moe", "GLM-4.5", "a sigmoid router"),
        ("glm4_moe_lite", "GLM-4.7-Flash", "latent attention"),
        ("glm_moe_dsa", "GLM-5", "indexer"),
        ("minimax_m2", "MiniMax-M2", "norms over all heads"),
        ("nemotron_h", "Nemotron", "Mamba-2"),
        ("bert", "BERT", "text encoders"),
    ],
)
def test_a_family(model_type, name, lacks, problem):
    line = problem(model_type=model_type)
    assert f"cannot run {name}" in line
    assert lacks in line
    assert "kernels for" not in line


@pytest.mark.parametrize(
    ("model_type", "declared", "words"),
    [
        ("gpt_oss", {"quant_method": "mxfp4"}, "harmony format, as well as kernels for MXFP4 weights."),
        ("gemma4", NVFP4, "capped logits, as well as kernels for NVFP4 weights."),
        ("qwen3", NVFP4, 'quant_algo` is "NVFP4", but Tailrace lacks kernels for NVFP4'),
        ("qwen3_5", NVFP4 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}, "lacks kernels for NVFP4"),
        ("llama", {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "lacks kernels for NVFP4"),
        ("llama", {"quant_method": "mxfp4"}, "lacks kernels for MXFP4"),
        ("llama", NVFP4 | {"quant_algo": "FP8"}, 'quant_method` is "modelopt", but Tailrace runs'),
    ],
)
def test_a_format(model_type, declared, words, problem):
    assert words in problem(model_type=model_type, quantization_config=declared)


def test_a_format_that_only_modelopts_own_file_declares(problem, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert "lacks kernels for NVFP4" in problem(model_type="llama")
