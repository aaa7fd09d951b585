"""What goes beside the quantised weights: the config, the tokenizer, and the code that other engines import."""

import json
import shutil
from pathlib import Path
from typing import Any

from tailrace.lite._work_folder import RECORD, write_json
from tailrace.text.files import read_text

# Beyond what a pipeline fetches.
HUB_FILES = ("*.py", "*.tiktoken", "LICENSE*")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".index.json", ".part")
_NOT_COPIED = ("config.json", "quantize_config.json", "README.md", RECORD)
_UNQUANTISED_MODULES = {
    "smolvlm": ("vision_model", "connector"),
    "internvl": ("vision_tower", "multi_modal_projector"),
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), ("visual",)),
}


def files_to_copy(source: Path) -> list[Path]:
    named = (file for file in source.iterdir() if not file.name.startswith(".") and not file.name.endswith(_WEIGHTS))
    return sorted(file for file in named if file.is_file() and file.name not in _NOT_COPIED)


def _declaration(format: str, group_size: int) -> dict[str, Any]:
    common = {"quant_method": format, "bits": 4, "group_size": group_size}
    if format == "awq":
        return common | {"version": "gemm", "zero_point": True}
    return common | {"checkpoint_format": "gptq", "sym": True, "desc_act": False}


def write_other_files(source: Path, folder: Path, family: str, format: str, group_size: int, dtype: str) -> None:
    for file in files_to_copy(source):
        shutil.copyfile(file, folder / file.name)
    config = json.loads(read_text(source / "config.json"))
    # Where LMDeploy puts it, and so where other engines look.
    decoder = config["llm_config"] if family == "internvl2" else config
    if format != "unrounded":
        decoder["quantization_config"] = _declaration(format, group_size)
        if family in _UNQUANTISED_MODULES:
            decoder["quantization_config"]["modules_to_not_convert"] = [*_UNQUANTISED_MODULES[family], "lm_head"]
    if dtype != "auto":
        for part in (config, decoder):
            part["dtype" if "dtype" in part else "torch_dtype"] = dtype
    write_json(folder / "config.json", config)
