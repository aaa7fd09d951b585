"""Small mixtures of experts that transformers builds and saves, in 16 bits or quantised."""

import copy
import json
import math
from dataclasses import dataclass

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import checkpoints
from support.saved_models import sharp_model


@dataclass(frozen=True)
class Awq:
    """Like the schemes of `quantized_models`."""

    group_size: int

    def config(self):
        return {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": self.group_size, "zero_point": True}

    def quantize(self, _name, weight, dtype):
        module = checkpoints._quantise(weight, self.group_size)
        parts = {part: checkpoints._pack_awq(module[part]) for part in ("qweight", "qzeros")}
        return parts | {"scales": module["scales"].T.to(dtype)}, checkpoints._dense_weight(module, checkpoints.Recipe())


def routed_model(model_type, dtype, **fields):
    """Rounding turns a near tie among experts into another choice, which no tolerance covers.

    So each router mostly reads channels of its own, which layers hardly write, and whose embeddings are evenly spaced.
    """
    model = sharp_model(model_type, dtype, **fields)
    generator = torch.Generator().manual_seed(0)
    layers, embeddings = model.model.layers, model.model.embed_tokens.weight
    routed = [layer for layer in layers if hasattr(layer.mlp, "experts")]
    count = len(routed[0].mlp.gate.weight)
    for name, weight in layers.named_parameters():
        if weight.dim() == 3:
            weight *= math.sqrt(weight.shape[1] / weight.shape[2])
        if name.endswith("gate.weight"):
            weight *= (1 if "shared" in name else 0.1 / count) / math.sqrt(weight.shape[1])
        if name.removesuffix(".weight").endswith(("o_proj", "down_proj")):
            weight[..., : len(routed) * count, :] /= 256
    for index, layer in enumerate(routed):
        own = slice(index * count, (index + 1) * count)
        embeddings[:, own] = 3 * torch.rand(len(embeddings), count, generator=generator).argsort(1) / count - 1.5
        layer.post_attention_layernorm.weight[own] = 1
        layer.mlp.gate.weight[:, own] = 2 * torch.eye(count)
    for weight in model.parameters():
        weight.copy_(weight.to(dtype))
    return model


def save_routed(model, folder, dtype, scheme=None, fused=False):
    """Returns the model in f32 that the files stand for. A scheme leaves the routers as they are."""
    copy.deepcopy(model).to(dtype).save_pretrained(folder, save_original_format=not fused)
    if scheme is None:
        return model
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    rounded = {name: tensor.float() for name, tensor in tensors.items()}
    for name, weight in rounded.items():
        if ".layers." in name and weight.dim() == 2 and not name.endswith("gate.weight"):
            del tensors[name]
            stem = name.removesuffix(".weight")
            # The name seeds any scattering, which only linears of one block share.
            parts, rounded[name] = scheme.quantize(stem.rpartition(".")[0], weight, dtype)
            tensors |= {f"{stem}.{part}": values.contiguous().clone() for part, values in parts.items()}
    save_file(rounded, path, {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    path.unlink()
    save_file(tensors, path, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme.config()}))
    return model.eval().requires_grad_(False)
