"""Measures what unpacking 4-bit weights costs, by rounding a real model's linears in PyTorch as each kernel does.

The weights are rounded plainly, in groups of 128. Each figure is a mean KL from the same 4-bit model with exact
weights, in f32, but the first, which is that model's from the original. It needs no GPU.

    unpacking_accuracy.py MODEL [--tokens 1024] [--text FILE ...]
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn.functional import kl_div
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantize import held_out_texts
from quantized_weights import quantize_plainly

GROUP_SIZE = 128

# From the levels, the zero points and the scales, all in f32, to the weights.
Unpack = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def exact(levels: torch.Tensor, zeros: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (levels - zeros) * scales


def by_fma(levels: torch.Tensor, zeros: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """As src/cuda/linear/fma_reader.cuh, in which four outputs share a power of two."""
    largest = scales.view(len(scales) // 4, -1).amax(1).repeat_interleave(4)[:, None, None]
    factors = 2 ** (-9 - largest.log2().floor().clamp(min=-15))
    raised = scales * factors
    return (levels * raised - (zeros * raised).half().float()).half().float() / factors


UNPACKINGS: dict[str, Unpack] = {
    "float16, by a subtraction and a product": lambda *parts: exact(*parts).half().float(),
    "float16, by one FMA": by_fma,
    "bfloat16": lambda levels, zeros, scales: exact(levels, zeros, scales.bfloat16().float()).bfloat16().float(),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"a folder or Hub id, whose widths are multiples of {GROUP_SIZE}")
    parser.add_argument("--tokens", type=int, default=1024, help="of each text")
    parser.add_argument("--text", type=Path, nargs="+", default=[], help="default: technical prose and licences")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    texts = {
        name: tokenizer(text[: 16 * options.tokens], return_tensors="pt").input_ids[:, : options.tokens]
        for name, text in held_out_texts(options.text).items()
    }
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    linears = [each for each in model.model.layers.modules() if isinstance(each, torch.nn.Linear)]
    if any(linear.in_features % GROUP_SIZE for linear in linears):
        parser.error(f"the model's widths are not multiples of {GROUP_SIZE}; try HuggingFaceTB/SmolLM2-1.7B-Instruct")
    stored = {linear: quantize_plainly(linear.weight, GROUP_SIZE, torch.float16) for linear in linears}

    def predictions(unpack: Unpack | None) -> list[torch.Tensor]:
        for linear, (levels, zeros, scales) in stored.items():
            if unpack:
                linear.weight.copy_(unpack(levels.float(), zeros, scales).flatten(1))
        return [model(ids).logits[0].double().log_softmax(-1) for ids in texts.values()]

    def report(label: str, wanted: list[torch.Tensor], found: list[torch.Tensor]) -> None:
        losses = (kl_div(*pair, reduction="batchmean", log_target=True) for pair in zip(found, wanted, strict=True))
        print(f"{label:44}", *(f"{loss:16.6f}" for loss in losses), flush=True)

    print(f"{'':44}", *(f"{name:>16}" for name in texts))
    original, four_bits = predictions(None), predictions(exact)
    report("the 4-bit weights themselves", original, four_bits)
    for label, unpack in UNPACKINGS.items():
        report(label, four_bits, predictions(unpack))


if __name__ == "__main__":
    main()
