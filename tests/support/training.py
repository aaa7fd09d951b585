"""A tiny model's sizes, and what training could make of it."""

import shutil

import torch
from safetensors.torch import load_file, save_file

RECIPE = {"positions": 60_000, "layers": 1, "hidden_size": 64, "intermediate_size": 64, "heads": 1, "kv_heads": 1}


def trained_copy(folder, target):
    """In one file of weights."""
    shutil.copytree(folder, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors*"))
    generator = torch.Generator().manual_seed(3)
    tensors = {name: each for file in sorted(folder.glob("*.safetensors")) for name, each in load_file(file).items()}
    for each in tensors.values():
        each.mul_(1 + 0.2 * torch.randn(each.shape, generator=generator))
    save_file(tensors, target / "model.safetensors")
    return target
