"""Random checkpoints in each family's published layout, and the same models in transformers.

`write_checkpoint(folder, Recipe(family="glm4", group_size=128))` writes a folder that `pipeline` opens, and
`reference_model` of the same recipe is its equal in f32.
"""

import functools
import json
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from support import checkpoint_layouts as layouts
from support import checkpoint_tokenizers as tokenizers

# Standard deviations. Flat logits or attention would hide almost any mistake.
LOGIT_SPREAD = 4.0
SCORE_SPREAD = 3.0
SPIKE = 1000.0
SPIKED_CHANNELS = [5, 70]


@dataclass(frozen=True)
class Recipe:
    family: str = "llama"
    dtype: str = "float16"
    group_size: int = 0  # Of 4-bit weights; 0 leaves them dense.
    shards: int = 1
    vocabulary: int = 515
    hidden_size: int = 256
    intermediate_size: int = 384
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    positions: int = 4096
    epsilon: float = 0.05  # Large enough to matter.
    rope_theta: float = 50000.0
    rope_scaling: dict | None = None
    tied: bool = False
    biased: bool = False  # Adds the biases that the family's config can switch on.
    spiked: bool = False  # Makes two channels of the residual, and two inside each MLP, a thousand times the rest.
    seed: int = 0
    packing: str = "awq"  # Or gptq or gptq_v2.

    def __hash__(self):
        return hash(repr(self))


@dataclass(frozen=True)
class Family:
    config: Callable
    modules: Callable
    write_tokenizer: Callable
    biases: str = ""
    optional_biases: str = ""


FAMILIES = {
    "llama": Family(
        layouts.llama_config, layouts.llama_modules, tokenizers.write_byte_level, "", "q k v o gate up down"
    ),
    "qwen2": Family(layouts.qwen2_config, layouts.llama_modules, tokenizers.write_byte_level, "q k v"),
    "internlm2": Family(layouts.internlm2_config, layouts.internlm2_modules, tokenizers.write_internlm2, "", "q k v o"),
    "glm4": Family(layouts.glm4_config, layouts.glm4_modules, tokenizers.write_glm4, "q k v", "o gate up down"),
}


def _random_modules(recipe):
    generator = torch.Generator(torch.empty(0).device).manual_seed(recipe.seed)
    family = FAMILIES[recipe.family]
    biases = family.biases.split() + (family.optional_biases.split() if recipe.biased else [])

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    def norm(scale=1.0):
        return {"weight": scale * (1 + 0.3 * normal(recipe.hidden_size))}

    def layer():
        queries, keys = recipe.heads * recipe.head_dim, recipe.kv_heads * recipe.head_dim
        modules = {"attention_norm": norm(), "mlp_norm": norm()}
        for name, outputs, inputs, gain in [
            ("q", queries, recipe.hidden_size, math.sqrt(SCORE_SPREAD)),
            ("k", keys, recipe.hidden_size, math.sqrt(SCORE_SPREAD)),
            ("v", keys, recipe.hidden_size, 1),
            ("o", recipe.hidden_size, queries, 1),
            ("gate", recipe.intermediate_size, recipe.hidden_size, 1),
            ("up", recipe.intermediate_size, recipe.hidden_size, 1),
            ("down", recipe.hidden_size, recipe.intermediate_size, 0.7),
        ]:
            modules[name] = {"weight": normal(outputs, inputs) * gain / math.sqrt(inputs)}
            if name in biases:
                modules[name]["bias"] = 0.4 * normal(outputs)
        return modules

    outer = {name: {"weight": normal(recipe.vocabulary, recipe.hidden_size)} for name in ("embeddings", "head")}
    # Random signs keep a tied head from always predicting its own input.
    outer["norm"] = norm(normal(recipe.hidden_size).sign() * LOGIT_SPREAD / math.sqrt(recipe.hidden_size))
    return outer, [layer() for _ in range(recipe.layers)]


def _plant_spikes(recipe, outer, layers):
    """As in trained models, the weights that follow a spike scale it back down."""
    outer["embeddings"]["weight"][:, SPIKED_CHANNELS] += SPIKE
    root_mean_square = SPIKE * math.sqrt(len(SPIKED_CHANNELS) / recipe.hidden_size)
    for norm in [outer["norm"], *(layer[name] for layer in layers for name in ("attention_norm", "mlp_norm"))]:
        norm["weight"] *= root_mean_square / math.sqrt(2)
        norm["weight"][SPIKED_CHANNELS] /= SPIKE
    for layer in layers:
        layer["up"]["weight"][SPIKED_CHANNELS] *= SPIKE
        layer["down"]["weight"][:, SPIKED_CHANNELS] /= SPIKE


def _quantise(weight, group_size):
    groups = weight.unflatten(1, (-1, group_size))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scales = ((high - low) / 15).half().float()
    zeros = (-low / scales).round().clamp(0, 15)
    nibbles = ((groups / scales).round() + zeros).clamp(0, 15)
    return {"qweight": nibbles.flatten(1).long(), "qzeros": zeros[..., 0].long(), "scales": scales[..., 0]}


def _stored_modules(recipe):
    """The weights, with no more precision than the files keep."""
    outer, layers = _random_modules(recipe)
    if recipe.spiked:
        _plant_spikes(recipe, outer, layers)
    if recipe.tied:
        outer["head"] = outer["embeddings"]
    for modules in [outer, *layers]:
        for module in modules.values():
            module.update({part: values.to(getattr(torch, recipe.dtype)).float() for part, values in module.items()})
            if recipe.group_size and modules is not outer and module["weight"].dim() == 2:
                module.update(_quantise(module.pop("weight"), recipe.group_size))
                if recipe.packing == "gptq":  # It stores each zero point less one.
                    module["qzeros"] = (module["qzeros"] - 1).clamp(min=0)
    return outer, layers


def _pack_awq(nibbles):
    """[outputs, n] values from 0 to 15 become [n, outputs / 8] words."""
    ordered = nibbles.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]]
    return (ordered << torch.arange(0, 32, 4)).sum(2).to(torch.int32)


def _pack_gptq(nibbles, part):
    """Weights pack along their inputs, and zero points along their outputs."""
    words = ((nibbles if part == "qweight" else nibbles.T).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2)
    return (words.T if part == "qweight" else words).to(torch.int32)


def checkpoint_tensors(recipe, device="cpu"):
    """A GPU draws its numbers quickly, but they are not those of `reference_model`."""
    with torch.device(device):
        return {name: tensor.cpu() for name, tensor in _tensors_on_default_device(recipe).items()}


def _tensors_on_default_device(recipe):
    outer, layers = _stored_modules(recipe)
    if recipe.tied:
        outer["head"] = {}
    tensors = {}
    for name, module in FAMILIES[recipe.family].modules(recipe, outer, layers).items():
        for part, values in module.items():
            if part in ("qweight", "qzeros"):
                stored = _pack_awq(values) if recipe.packing == "awq" else _pack_gptq(values, part)
            else:
                stored = values.T.half() if part == "scales" else values.to(getattr(torch, recipe.dtype))
            tensors[f"{name}.{part}"] = stored.contiguous()
    return tensors


def write_tensors(folder, tensors, shards, pickled=False):
    stem, ending = ("pytorch_model", "bin") if pickled else ("model", "safetensors")
    save = torch.save if pickled else functools.partial(save_file, metadata={"format": "pt"})
    if shards == 1:
        save(tensors, folder / f"{stem}.{ending}")
        return
    files = [f"{stem}-{shard + 1:05}-of-{shards:05}.{ending}" for shard in range(shards)]
    weight_map = {name: files[place * shards // len(tensors)] for place, name in enumerate(tensors)}
    contents = [{name: tensors[name] for name in tensors if weight_map[name] == file} for file in files]
    with ThreadPoolExecutor() as pool:
        list(pool.map(save, contents, [folder / file for file in files]))
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": weight_map}
    (folder / f"{stem}.{ending}.index.json").write_text(json.dumps(index, indent=2))


def write_text_files(folder, recipe):
    """Writes a tokenizer, and returns the config that goes with it."""
    folder.mkdir(parents=True, exist_ok=True)
    family = FAMILIES[recipe.family]
    config = family.config(recipe) | family.write_tokenizer(folder)
    config |= {"tie_word_embeddings": recipe.tied, "torch_dtype": recipe.dtype}
    if recipe.packing != "awq":
        fields = {"bits": 4, "group_size": recipe.group_size, "checkpoint_format": recipe.packing}
        config["quantization_config"] = {"quant_method": "gptq", "sym": False, "desc_act": False, **fields}
    elif recipe.group_size:
        config["quantization_config"] = {
            "quant_method": "awq",
            "version": "gemm",
            "bits": 4,
            "group_size": recipe.group_size,
            "zero_point": True,
        }
    return config


def write_checkpoint(folder, recipe, device="cpu"):
    """Writes the config, the weights and a tokenizer. Returns the folder."""
    folder = Path(folder)
    config = write_text_files(folder, recipe)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    write_tensors(folder, checkpoint_tensors(recipe, device), recipe.shards)
    return folder


def _dense_weight(module, recipe):
    if "weight" in module:
        return module["weight"]
    groups = module["qweight"].unflatten(1, (module["scales"].shape[1], -1))
    zeros = module["qzeros"] + (recipe.packing == "gptq")
    return ((groups - zeros[..., None]) * module["scales"][..., None]).flatten(1)


def reference_model(recipe):
    """The recipe's model in f32. transformers has no InternLM2, which is a Llama under other names."""
    import transformers

    fields = layouts.llama_config(recipe) | {"head_dim": recipe.head_dim, "pad_token_id": None}
    fields |= {"attention_bias": False, "mlp_bias": False, "tie_word_embeddings": False}
    del fields["model_type"], fields["architectures"]
    fields["rope_scaling"] = recipe.rope_scaling and dict(recipe.rope_scaling)
    model_type = {"qwen2": "qwen2", "glm4": "glm"}.get(recipe.family, "llama")
    if model_type == "glm":
        fields["eos_token_id"] = 0
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **fields))

    name_modules = layouts.native_glm_modules if model_type == "glm" else layouts.llama_modules
    modules = name_modules(recipe, *_stored_modules(recipe))
    for name, module in modules.items():
        target = model.get_submodule(name)
        target.weight.data.copy_(_dense_weight(module, recipe))
        if "bias" in module:
            target.bias = torch.nn.Parameter(module["bias"])
    return model.eval().requires_grad_(False)
