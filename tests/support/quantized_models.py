"""Saves a transformers model with its linears in one of the quantised formats."""

import json
import math
import zlib
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file

from support.saved_models import save_model

WHOLE = -1


def _words(nibbles):
    """Packs along the last axis."""
    return (nibbles.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).to(torch.int32)


@dataclass(frozen=True)
class Int4:
    method: str  # gptq, gptq_v2 or compressed-tensors.
    group_size: int = 128
    symmetric: bool = False
    scatter: str = ""  # "alike" in linears that share an input, as under desc_act; or "apart".

    def config(self):
        if self.method != "compressed-tensors":
            fields = {"group_size": self.group_size, "sym": self.symmetric, "desc_act": bool(self.scatter)}
            return {"quant_method": "gptq", "checkpoint_format": self.method, "bits": 4, **fields}
        grouped = self.group_size != WHOLE
        return compressed_tensors(
            "pack-quantized",
            type="int",
            num_bits=4,
            symmetric=self.symmetric,
            strategy="group" if grouped else "channel",
            group_size=self.group_size if grouped else None,
        )

    def quantize(self, name, weight, dtype):
        """The tensors to store, and the weights that they stand for."""
        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (inputs if self.group_size == WHOLE else self.group_size)
        if self.scatter:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()) if self.scatter == "apart" else 0)
            groups = groups[torch.randperm(inputs, generator=generator)]
        members = [weight[:, groups == group] for group in groups.unique()]
        low, high = (torch.stack([bound(part, 1) for part in members], 1) for bound in (torch.amin, torch.amax))
        scales = ((2 * torch.maximum(high, -low) if self.symmetric else high - low) / 15).to(dtype)
        zeros = torch.full_like(low, 8) if self.symmetric else (-low / scales).round().clamp(1, 15)
        levels = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 15)
        if self.method == "compressed-tensors":
            parts = {
                "weight_packed": _words(levels),
                "weight_scale": scales,
                "weight_shape": torch.tensor(weight.shape),
            }
            parts |= {} if self.symmetric else {"weight_zero_point": _words(zeros.T).T}
            parts |= {"weight_g_idx": groups.int()} if self.scatter else {}
        else:
            stored_zeros = _words(zeros.T - int(self.method == "gptq"))
            parts = {"qweight": _words(levels).T, "qzeros": stored_zeros, "scales": scales.T, "g_idx": groups.int()}
        return parts, (levels - zeros[:, groups]) * scales[:, groups]


@dataclass(frozen=True)
class Fp8:
    method: str  # fp8 or compressed-tensors.
    strategy: str  # block, channel or tensor.
    block: tuple[int, int] = (128, 128)

    def config(self):
        block = list(self.block) if self.strategy == "block" else None
        if self.method == "fp8":
            scheme = "static" if self.strategy == "tensor" else "dynamic"
            return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": scheme, "weight_block_size": block}
        weights = {"type": "float", "num_bits": 8, "strategy": self.strategy, "block_structure": block}
        return compressed_tensors("float-quantized", {"type": "float", "num_bits": 8, "dynamic": True}, **weights)

    def quantize(self, _name, weight, dtype):
        block = {"block": self.block, "channel": (1, weight.shape[1]), "tensor": tuple(weight.shape)}[self.strategy]
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
        # Random weights would give every block nearly the same scale, and hide the use of a wrong one.
        scales *= 1 + torch.arange(scales.numel()).reshape(scales.shape) * math.e % 2
        scales = scales if self.method == "fp8" else scales.to(dtype)
        spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: len(weight), : weight.shape[1]]
        values = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        name = "weight_scale_inv" if (self.method, self.strategy) == ("fp8", "block") else "weight_scale"
        parts = {"weight": values, name: scales}
        if self.strategy == "tensor":
            parts |= {name: scales.reshape(() if self.method == "fp8" else 1), "input_scale": torch.tensor(0.02)}
        return parts, values.float() * spread


@dataclass(frozen=True)
class Fp4:
    method: str  # modelopt or compressed-tensors.
    group_size: int = 16  # 32 is MXFP4.

    def config(self):
        if self.method == "modelopt":
            scheme = {"dynamic": False, "num_bits": 4, "type": "float", "group_size": 16}
            groups = {"group_0": {"input_activations": scheme, "weights": scheme, "targets": ["Linear"]}}
            fields = {"config_groups": groups, "ignore": ["lm_head"], "producer": {"name": "modelopt"}}
            return {"quant_method": "modelopt", "quant_algo": "NVFP4", **fields}
        name, strategy = ("nvfp4", "tensor_group") if self.group_size == 16 else ("mxfp4", "group")
        scheme = {"type": "float", "num_bits": 4, "group_size": self.group_size, "strategy": strategy}
        return compressed_tensors(f"{name}-pack-quantized", scheme | {"dynamic": "local"}, **scheme)

    def quantize(self, _name, weight, _dtype):
        groups = weight.unflatten(1, (-1, self.group_size))
        needed = groups.abs().amax(2) / 6
        if self.group_size == 32:
            stored = (needed.log2().ceil() + 127).to(torch.uint8)
            scales, parts = torch.exp2(stored - 127.0), {}
        else:
            # Random weights would give fused matrices nearly the same global scale.
            overall = needed.max() / 448 * (1 + 1e4 * weight.abs().mean() % 7)
            stored = (needed / overall).clamp(min=2**-9).to(torch.float8_e4m3fn)
            scales = stored.float() * overall
            parts = {"weight_scale_2": overall, "input_scale": torch.tensor(0.02)}
            if self.method != "modelopt":
                parts = {"weight_global_scale": 1 / overall[None], "input_global_scale": torch.tensor([50.0])}
        values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
        levels = torch.bucketize(groups.abs() / scales[..., None], (values[1:] + values[:-1]) / 2)
        codes = (levels + 8 * (groups < 0)).flatten(1).to(torch.uint8)
        parts["weight" if self.method == "modelopt" else "weight_packed"] = codes[:, ::2] + 16 * codes[:, 1::2]
        return parts | {"weight_scale": stored}, (values[levels] * groups.sign() * scales[..., None]).flatten(1)


@dataclass(frozen=True)
class ByRow:
    """W8A8, with a scale for each output."""

    method: str  # compressed-tensors or smooth_quant.
    stored: torch.dtype = torch.int8

    def config(self):
        if self.method == "smooth_quant":
            return {"quant_method": "smooth_quant", "quant_dtype": str(self.stored).removeprefix("torch.")}
        activations = {"type": "int", "num_bits": 8, "strategy": "token", "dynamic": True}
        return compressed_tensors("int-quantized", activations, type="int", num_bits=8, strategy="channel")

    def quantize(self, _name, weight, dtype):
        scales = weight.abs().amax(1, keepdim=True) / 127.5
        scales = scales if self.method == "smooth_quant" else scales.to(dtype)
        values = (weight / scales).round().clamp(-128, 127).to(self.stored)
        parts = {"weight": values, "scale" if self.method == "smooth_quant" else "weight_scale": scales}
        return parts, values.float() * scales


class ModelOptMix:
    """As NVIDIA's Qwen3.6: FP8 mixers, and NVFP4 for the MLPs and the head."""

    has_head = True

    def __init__(self):
        self.linears = {}

    def config(self):
        return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": self.linears}

    def quantize(self, name, weight, dtype):
        is_mixer = "attn" in name
        self.linears[name] = {"quant_algo": "FP8"} if is_mixer else {"quant_algo": "W4A16_NVFP4", "group_size": 16}
        return (Fp8("fp8", "tensor") if is_mixer else Fp4("modelopt")).quantize(name, weight, dtype)


def compressed_tensors(packing, activations=None, **weights):
    scheme = {"targets": ["Linear"], "weights": weights, "input_activations": activations, "output_activations": None}
    fields = {"format": packing, "ignore": ["lm_head"], "kv_cache_scheme": None, "config_groups": {"group_0": scheme}}
    return {"quant_method": "compressed-tensors", **fields}


def save_quantized(model, folder, scheme, dtype=torch.float16):
    """Leaves `model` with the weights that the files stand for."""
    save_model(model, folder, dtype)
    tensors = load_file(folder / "model.safetensors")
    for name, module in model.named_modules():
        if name.endswith("_proj") or (name == "lm_head" and getattr(scheme, "has_head", False)):
            del tensors[f"{name}.weight"]
            parts, module.weight.data = scheme.quantize(name, module.weight.data, dtype)
            tensors |= {f"{name}.{part}": values.contiguous().clone() for part, values in parts.items()}
    save_file(tensors, folder / "quantized", metadata={"format": "pt"})
    (folder / "quantized").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme.config()}))
    return folder
