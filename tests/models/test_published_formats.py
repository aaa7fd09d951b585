"""`tailrace inspect` plans NVIDIA's NVFP4 releases at full size, over sparse files that hold headers and no weights."""

import fnmatch
import json
import math
import re
import shutil

import pytest
import torch
import transformers

from tailrace import cli

BYTES = {"U8": 1, "F8_E4M3": 1, "BF16": 2, "F32": 4}


def stored_tensors(folder):
    """The type and shape of each, as ModelOpt exports them."""
    declared = json.loads((folder / "config.json").read_text())["quantization_config"]
    with torch.device("meta"):
        model = transformers.AutoModelForImageTextToText.from_config(transformers.AutoConfig.from_pretrained(folder))
    tensors = {name: ("BF16", list(values.shape)) for name, values in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    for name, linear in model.named_modules():
        if not isinstance(linear, torch.nn.Linear) or any(fnmatch.fnmatch(name, each) for each in declared["ignore"]):
            continue
        algorithm = declared.get("quantized_layers", {name: declared}).get(name, {}).get("quant_algo")
        rows, columns = linear.weight.shape
        parts = {"weight": ("F8_E4M3", [rows, columns]), "weight_scale": ("F32", []), "input_scale": ("F32", [])}
        if algorithm != "FP8":
            parts |= {"weight": ("U8", [rows, columns // 2]), "weight_scale": ("F8_E4M3", [rows, columns // 16])}
            parts["weight_scale_2"] = ("F32", [])
        tensors |= {f"{name}.{part}": each for part, each in parts.items() if algorithm}
    return tensors


def write_sparse(path, tensors):
    """Returns the bytes of the tensors."""
    entries, end = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + BYTES[dtype] * math.prod(shape)
        entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    return end


@pytest.mark.parametrize("name", ["Qwen3.6-27B-NVFP4", "gemma-4-31B-it-NVFP4"])
def test_it_plans_with_no_16_bit_copy(name, shared_checkpoints, tmp_path, capsys):
    for file in (shared_checkpoints / name).iterdir():
        shutil.copyfile(file, tmp_path / file.name)
    stored = write_sparse(tmp_path / "model.safetensors", stored_tensors(tmp_path))
    cli._main("tailrace", ["inspect", str(tmp_path), "--gpu-memory", "48GB", "--language-model-only"])
    report = capsys.readouterr().out
    assert "format: NVFP4, bfloat16" in report
    assert "fits: yes" in report
    assert 0.9 * stored < 1e9 * float(re.search(r"weights ([\d.]+) GB", report)[1]) < 1.05 * stored
