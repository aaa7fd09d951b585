"""Random linears in each weight format, for random_awq.py, with the `quantization_config` that declares it."""

from typing import Any

import torch

from random_files import DEVICE

Tensors = dict[str, torch.Tensor]


def _bytes(rows: int, columns: int, low: int = 0, high: int = 256) -> torch.Tensor:
    return torch.randint(low, high, (rows, columns), dtype=torch.uint8, device=DEVICE).cpu()


def _fp16(rows: int, columns: int, spread: float) -> Tensors:
    return {"weight": (torch.randn(rows, columns, device=DEVICE) * spread).half().cpu()}


def _awq(rows: int, columns: int, spread: float) -> Tensors:
    groups = columns // 128
    # Zero points of 7 or 8 keep the weights centred, so that activations stay bounded through many layers.
    zeros = sum(torch.randint(7, 9, (groups, rows // 8)) << 4 * nibble for nibble in range(8))
    return {
        "qweight": _bytes(columns, rows // 2).view(torch.int32),
        "qzeros": zeros.to(torch.int32),
        "scales": ((0.5 + torch.rand(groups, rows)) * spread / 4.6).half(),
    }


def _int8(rows: int, columns: int, spread: float) -> Tensors:
    scales = (0.5 + torch.rand(rows, 1)) * spread / 74
    return {"weight": _bytes(rows, columns).view(torch.int8), "weight_scale": scales.half()}


def _fp8(rows: int, columns: int, spread: float) -> Tensors:
    values = (torch.randn(rows, columns, device=DEVICE) * 64).clamp(-448, 448).to(torch.float8_e4m3fn).cpu()
    return {"weight": values, "weight_scale": torch.tensor(spread / 64), "input_scale": torch.tensor(16 / 448)}


def _mxfp4(rows: int, columns: int, spread: float) -> Tensors:
    exponent = 127 + int(torch.tensor(spread / 2.9).log2().round())
    return {
        "weight_packed": _bytes(rows, columns // 2),
        "weight_scale": _bytes(rows, columns // 32, exponent - 1, exponent + 1),
    }


def _nvfp4(rows: int, columns: int, spread: float) -> Tensors:
    return {
        "weight": _bytes(rows, columns // 2),
        "weight_scale": _bytes(rows, columns // 16, 112, 127).view(torch.float8_e4m3fn),  # From 128 to 448.
        "weight_scale_2": torch.tensor(spread / 2.9 / 280),
    }


_DRAWS = {"fp16": _fp16, "awq": _awq, "fp8": _fp8, "int8": _int8, "mxfp4": _mxfp4, "nvfp4": _nvfp4}
FORMATS = tuple(_DRAWS)


def linear(name: str, rows: int, columns: int, form: str, gain: float = 1.0) -> Tensors:
    return {f"{name}.{part}": values for part, values in _DRAWS[form](rows, columns, gain * columns**-0.5).items()}


def declaration(form: str, kept: list[str]) -> dict[str, Any]:
    """The config's fields for it. The linears that `kept` names stay in 16 bits."""
    fields: dict[str, Any]
    if form == "fp16":
        return {}
    if form == "awq":
        fields = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 128, "zero_point": True}
        fields |= {"modules_to_not_convert": kept} if kept else {}
    elif form == "fp8":
        fields = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["lm_head", *kept]}
    elif form == "nvfp4":
        fields = {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16}
        fields["ignore"] = [pattern for name in ("lm_head", *kept) for pattern in (f"*{name}", f"{name}.*")]
    else:
        scheme: dict[str, Any] = {"weights": {"type": "float", "num_bits": 4, "strategy": "group", "group_size": 32}}
        if form == "int8":
            integers = {"type": "int", "num_bits": 8, "symmetric": True}
            scheme["weights"] = integers | {"strategy": "channel"}
            scheme["input_activations"] = integers | {"strategy": "token", "dynamic": True}
        fields = {
            "quant_method": "compressed-tensors",
            "format": "int-quantized" if form == "int8" else "mxfp4-pack-quantized",
            "config_groups": {"group_0": {"targets": ["Linear"], **scheme}},
            "ignore": [rf"re:(.*\.)?{name}(\..*)?$" for name in ("lm_head", *kept)],
        }
    return {"quantization_config": fields}
