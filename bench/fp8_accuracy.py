"""Splits the loss of FP8 activations into its causes, by rounding a real model's linears in PyTorch as a GPU does.

Each figure is a mean KL from the original model in f32. It needs no GPU; card_accuracy.py measures the engine itself.

    tailrace quantize ORIGINAL --work-dir QUANTIZED --w-group-size 64
    fp8_accuracy.py ORIGINAL QUANTIZED [--tokens 2048] [--text FILE ...]
"""

import argparse
import copy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

from quantize import held_out_texts
from quantized_weights import load_unpacked
from tailrace import Tokenizer


def to_fp8(values: torch.Tensor, span: int) -> torch.Tensor:
    """With one scale for each `span` values that lie together."""
    runs = values.reshape(-1, span)
    scales = runs.abs().amax(1, keepdim=True).clamp(min=1e-30) / torch.finfo(torch.float8_e4m3fn).max
    return ((runs / scales).to(torch.float8_e4m3fn).float() * scales).view_as(values)


def rounded(model: torch.nn.Module, *, weights: str = "", inputs: bool = False) -> torch.nn.Module:
    """`weights` is "" for none, or what shares a scale: an "output" or a "tensor"."""
    model = copy.deepcopy(model)
    for linear in (each for each in model.model.layers.modules() if isinstance(each, torch.nn.Linear)):
        if weights:
            linear.weight.copy_(
                to_fp8(linear.weight, linear.in_features if weights == "output" else linear.weight.numel())
            )
        if inputs:
            linear.register_forward_pre_hook(lambda module, given: to_fp8(given[0], module.in_features))
    return model


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("original", help="a folder or Hub id")
    parser.add_argument("quantized", type=Path, help="a folder")
    parser.add_argument("--tokens", type=int, default=2048, help="of each text")
    parser.add_argument("--text", type=Path, nargs="+", default=[], help="default: technical prose and licences")
    options = parser.parse_args()
    tokenizer = Tokenizer(options.quantized)
    texts = {
        name: torch.tensor([tokenizer.encode(text[: 16 * options.tokens])[: options.tokens]])
        for name, text in held_out_texts(options.text).items()
    }
    original = AutoModelForCausalLM.from_pretrained(options.original, dtype=torch.float32)
    exact = {name: original(ids).logits[0].log_softmax(-1) for name, ids in texts.items()}
    four_bits = copy.deepcopy(original)
    load_unpacked(four_bits, options.quantized)
    print(f"{'':44}", *(f"{name:>16}" for name in texts))
    for label, base, rounding in (
        ("4-bit weights", four_bits, {}),
        ("  inputs rounded to FP8", four_bits, {"inputs": True}),
        ("  weights rounded again, to FP8", four_bits, {"weights": "output"}),
        ("  both, as activations='fp8' does", four_bits, {"weights": "output", "inputs": True}),
        ("FP8 weights, with a scale for each tensor", original, {"weights": "tensor"}),
        ("  inputs rounded to FP8", original, {"weights": "tensor", "inputs": True}),
    ):
        model = rounded(base, **rounding)
        found = {name: model(ids).logits[0].log_softmax(-1) for name, ids in texts.items()}
        losses = ((exact[name].exp() * (exact[name] - found[name])).sum(-1).mean() for name in texts)
        print(f"{label:44}", *(f"{loss:16.4f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main()
