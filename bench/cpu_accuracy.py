"""Measures what the CPU's shortcuts cost on a real model in 4 bits, against transformers in f32 on the same weights.

The weights are rounded to the nearest, in AWQ's layout. The KL covers 8-bit rows and 16-bit attention. The shortlisted
head is judged by whether top-k sampling draws the very tokens that it does with the whole head.

    cpu_accuracy.py [MODEL] [--text FILE] [--tokens 768] [--group-size 128]
"""

import argparse
import json
import os
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tailrace import GenerationConfig, TurbomindEngineConfig, pipeline

SEQUENCES, DRAWS, TOP_K = 8, 64, 50


def in_words(levels: torch.Tensor) -> torch.Tensor:
    """From [outputs, rows] to AWQ's [rows, outputs / 8]."""
    eights = levels.T.int().unflatten(1, (-1, 8))
    return sum(eights[..., output] << 4 * nibble for nibble, output in enumerate((0, 2, 4, 6, 1, 3, 5, 7))).contiguous()


@torch.no_grad()
def round_model(network, folder: Path, group_size: int) -> None:
    """Rounds the network's own weights, and writes the same to `folder`."""
    tensors = {}
    for name, weight in network.named_parameters():
        if not name.endswith("_proj.weight"):
            tensors[name] = weight.half()
            weight.copy_(tensors[name])
            continue
        groups = weight.unflatten(1, (-1, group_size))
        low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
        scales = ((high - low) / 15).clamp(min=1e-5).half()
        zeros = (-low / scales).round().clamp(0, 15)
        levels = ((groups / scales).round() + zeros).clamp(0, 15)
        groups.copy_((levels - zeros) * scales)
        stem = name.removesuffix("weight")
        tensors |= {f"{stem}qweight": in_words(levels.flatten(1)), f"{stem}qzeros": in_words(zeros[..., 0])}
        tensors[f"{stem}scales"] = scales[..., 0].T.contiguous()
    save_file(tensors, folder / "model.safetensors")
    packing = {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": group_size, "zero_point": True}
    config = network.config.to_dict() | {"dtype": "float16", "quantization_config": packing}
    (folder / "config.json").write_text(json.dumps(config))


def exact_logits(model: str, folder: Path, group_size: int, ids: list[int]) -> torch.Tensor:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    round_model(network, folder, group_size)
    with torch.inference_mode():
        return network(torch.tensor([ids])).logits[0]


def report_divergence(pipe, text: str, exact: torch.Tensor) -> None:
    logits = pipe(text, GenerationConfig(max_new_tokens=1, output_logits="all"), do_preprocess=False).logits
    expected, found = exact.double().log_softmax(-1), logits.double().log_softmax(-1)
    rows = (expected.exp() * (expected - found)).sum(-1)
    agreed = (expected.argmax(-1) == found.argmax(-1)).double().mean()
    print(f"KL over {len(rows)} tokens: mean {rows.mean():.5f}, worst {rows.max():.4f}; same best token {agreed:.1%}")


def report_shortlist(pipe, text: str) -> None:
    prompts = [text[200 * sequence :][:80] for sequence in range(SEQUENCES)]
    # Hot, so that the last of the k are often drawn. Logprobs take the whole head.
    fields = {"max_new_tokens": DRAWS, "ignore_eos": True, "top_k": TOP_K, "temperature": 2.0, "random_seed": 1}
    listed, whole = (pipe(prompts, GenerationConfig(**fields, logprobs=n), do_preprocess=False) for n in (None, 1))
    same = sum(left.token_ids == right.token_ids for left, right in zip(listed, whole, strict=True))
    print(f"Shortlisted head: {same} of {SEQUENCES} replies of {DRAWS} tokens at top_k={TOP_K} are the whole head's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a folder or Hub id")
    parser.add_argument("--text", type=Path, help="default: the topics of Python's own help")
    parser.add_argument("--tokens", type=int, default=768)
    parser.add_argument("--group-size", type=int, choices=(32, 64, 128), default=128)
    options = parser.parse_args()
    os.environ["TAILRACE_CACHE_GB"] = "0"
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    whole = options.text.read_text() if options.text else "\n\n".join(topics[name] for name in sorted(topics))
    text = tokenizer.decode(tokenizer.encode(whole, verbose=False)[: options.tokens])
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        exact = exact_logits(options.model, Path(folder), options.group_size, tokenizer.encode(text))
        with pipeline(folder, TurbomindEngineConfig(device="cpu"), log_level="ERROR") as pipe:
            report_divergence(pipe, text, exact)
            report_shortlist(pipe, text)


if __name__ == "__main__":
    main()
