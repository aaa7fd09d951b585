"""A 4-bit XComposer with its real widths, as LMDeploy 0.5 saved one. A GPU draws its numbers in seconds."""

import dataclasses
import math

import torch

import random_awq
from support.checkpoints import Recipe, write_tensors
from support.vision_checkpoints import VisionRecipe, image_tensors, internlm2_linears, write_vision_text_files
from tailrace import Tokenizer

REPLY = "A river."
SHARD_BYTES = 2 * 10**9
_DECODER = Recipe(
    "internlm2",
    group_size=128,
    vocabulary=92544,
    hidden_size=4096,
    intermediate_size=14336,
    layers=32,
    heads=32,
    kv_heads=8,
    head_dim=128,
    positions=32768,
    epsilon=1e-5,
    rope_theta=1e6,
    rope_scaling={"type": "dynamic", "factor": 2.0},
)


def full_size(kind, layers=None, group_size=128):
    """`layers` shortens both the decoder and the tower. A `group_size` of 0 gives the 16-bit original."""
    decoder = dataclasses.replace(_DECODER, layers=layers or 32, group_size=group_size)
    return VisionRecipe(kind, decoder, hidden_size=1024, intermediate_size=4096, layers=layers or 24, rank=256)


def _vocabulary_tables(folder, decoder):
    """A reply from random weights would never end, so the head leads from a prompt's last token through REPLY."""
    words = Tokenizer(folder)
    # A few thousand rows, repeated, spare a CPU many seconds.
    rows = torch.arange(decoder.vocabulary) % 2039
    embeddings, head = (
        random_awq.dense(2039, decoder.hidden_size, gain)[rows] for gain in (4 * decoder.hidden_size**0.5, 1)
    )
    chain = words.encode(f"\n{REPLY}[UNUSED_TOKEN_145]", add_bos=False)
    head[chain[1:]] = embeddings[chain[:-1]] / decoder.hidden_size**0.5
    return {"model.tok_embeddings.weight": embeddings, "output.weight": head}


def write_xcomposer(folder, recipe):
    decoder = recipe.decoder
    torch.manual_seed(0)
    write_vision_text_files(folder, recipe)
    tensors = _vocabulary_tables(folder, decoder)
    norms = [f"model.layers.{layer}.{name}_norm" for layer in range(decoder.layers) for name in ("attention", "ffn")]
    tensors |= {f"{name}.weight": torch.ones(decoder.hidden_size).half() for name in ("model.norm", *norms)}
    for name, outputs, inputs in internlm2_linears(decoder):
        tensors |= random_awq.linear(name, outputs, inputs, "awq" if decoder.group_size > 0 else "fp16")
    tensors |= image_tensors(recipe, random_awq.DEVICE)
    # In the published order, each linear's unused sets lie between tensors that are needed.
    tensors = dict(sorted(tensors.items()))
    size = sum(tensor.nbytes for tensor in tensors.values())
    write_tensors(folder, tensors, max(2, math.ceil(size / SHARD_BYTES)), pickled=True)
    return folder
