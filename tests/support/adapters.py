"""LoRA adapters for the random checkpoints, and what they should do to a reference model. Neither needs PEFT."""

import copy
import functools
import json
import math
import re

import torch
from safetensors.torch import load_file, save_file

from support import checkpoint_layouts as layouts
from support.checkpoints import FAMILIES, _random_modules, reference_model

PEFT_PREFIX = "base_model.model."
# Of an adapter's term, beside a linear's own result of about 1.
STRENGTH = 0.4

reference_for = functools.cache(reference_model)


@functools.cache
def _numbered_outputs(recipe, name_modules):
    """For each of the layers' linears, its inputs, and a number for each output that is the same in every layout."""
    outer, layers = _random_modules(recipe)
    first = 0
    for module in (module for layer in layers for module in layer.values() if module["weight"].dim() == 2):
        module["numbers"] = first + torch.arange(len(module["weight"]))
        first += len(module["weight"])
    named = name_modules(recipe, outer, layers).items()
    return {name: (module["weight"].shape[1], module["numbers"]) for name, module in named if "numbers" in module}


def linear_shapes(recipe):
    """Outputs and inputs, by the checkpoint's own names."""
    numbered = _numbered_outputs(recipe, FAMILIES[recipe.family].modules)
    return {name: (len(numbers), inputs) for name, (inputs, numbers) in numbered.items()}


def random_half(shape, gain, generator):
    return torch.randn(shape, generator=generator) * gain / math.sqrt(shape[1])


def write_adapter(folder, recipe, rank, targets=".*", dtype=torch.float32, prefix=PEFT_PREFIX, seed=0):
    """`targets` is a regular expression for the ends of the linears' names. Returns the folder."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    tensors = {}
    for name, (outputs, inputs) in linear_shapes(recipe).items():
        if re.search(f"({targets})$", name):
            tensors[f"{prefix}{name}.lora_A.weight"] = random_half((rank, inputs), 1, generator).to(dtype)
            tensors[f"{prefix}{name}.lora_B.weight"] = random_half((outputs, rank), STRENGTH / 2, generator).to(dtype)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": f".*({targets})"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def weight_changes(folder, prefix=PEFT_PREFIX):
    """What an adapter from `write_adapter` adds to each linear's weight."""
    tensors = {
        name.removeprefix(prefix): half.float()
        for name, half in load_file(folder / "adapter_model.safetensors").items()
    }
    names = [name.removesuffix(".lora_A.weight") for name in tensors if "lora_A" in name]
    return {name: 2 * tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"] for name in names}


def changed_reference(recipe, changes):
    """The recipe's reference model, which may name and fuse its linears in another way than `changes` does."""
    stored = _numbered_outputs(recipe, FAMILIES[recipe.family].modules)
    size = sum(len(numbers) for _, numbers in stored.values())
    rows = torch.zeros(size, max(inputs for inputs, _ in stored.values()))
    for name, change in changes.items():
        inputs, numbers = stored[name]
        rows[numbers, :inputs] = change
    reference = copy.deepcopy(reference_for(recipe))
    own_layout = layouts.native_glm_modules if recipe.family == "glm4" else layouts.llama_modules
    for name, (inputs, numbers) in _numbered_outputs(recipe, own_layout).items():
        reference.get_submodule(name).weight.data += rows[numbers, :inputs]
    return reference
