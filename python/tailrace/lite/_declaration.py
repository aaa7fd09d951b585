"""The result's `quantization_config`, from which other engines learn its layout and what stays in 16 bits."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from tailrace.vision.processors import QWEN_TYPES

_TOWERS = {
    "smolvlm": ("vision_model", "connector"),
    **dict.fromkeys(("internvl", "interns1", "mistral3"), ("vision_tower", "multi_modal_projector")),
    **dict.fromkeys(QWEN_TYPES, ("visual",)),
}
# Named if the checkpoint has them. transformers finds a tower only by its whole path.
_BESIDE_THE_DECODER = ("model.visual", "mtp", "model.time_series", "time_series_forecaster")


def declaration(
    format: str, group_size: int, family: str, kept: Sequence[str], tensors: Collection[str]
) -> dict[str, Any]:
    """`kept` are the modules of the decoder's layers that stay in 16 bits, and `tensors` all the result's names."""
    fields: dict[str, Any] = {"quant_method": format, "bits": 4, "group_size": group_size}
    if format == "awq":
        fields |= {"version": "gemm", "zero_point": True}
    else:
        fields |= {"checkpoint_format": "gptq", "sym": True, "desc_act": False}
    present = {module for name in tensors for module in _BESIDE_THE_DECODER if name.startswith(f"{module}.")}
    beside = [*_TOWERS.get(family, ()), *sorted(present), *_whole_layers(tensors)]
    if not beside and not kept:
        return fields
    # Whole names, since some engines match any part of one, and would find "mlp.gate" in a dense "mlp.gate_proj".
    fields["modules_to_not_convert"] = [*beside, *kept, "lm_head"]
    if format == "gptq":  # Its readers take patterns instead.
        endings = sorted({module.rpartition(".")[2] for module in kept})
        patterns = [rf"(.*\.)?{re.escape(module)}\..*" for module in beside] + [rf".*\.{each}$" for each in endings]
        fields["dynamic"] = {f"-:{pattern}": {} for pattern in patterns}
    return fields


def _whole_layers(tensors: Collection[str]) -> list[str]:
    """Those with nothing quantised: GLM keeps its MTP head as the layer after the last."""
    layers = {name: found[0] for name in tensors if (found := re.match(r"model\.layers\.\d+", name))}
    return sorted({*layers.values()} - {layer for name, layer in layers.items() if name.endswith(".qweight")})
