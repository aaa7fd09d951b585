"""Measures what a quantised KV cache costs on real weights: the mean KL from the same engine with a 16-bit cache.

cache_accuracy.py [MODEL ...] [--device cpu] [--tokens 1024] [--text FILE ...]
"""

import argparse
from pathlib import Path

import torch

from quantize import held_out_texts
from tailrace import GenerationConfig, TurbomindEngineConfig, pipeline

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]


def logprobs(model: str, config: TurbomindEngineConfig, texts: list[str], tokens: int) -> torch.Tensor:
    with pipeline(model, config, log_level="ERROR") as pipe:
        prompts = [pipe.tokenizer.decode(pipe.tokenizer.encode(text[: 16 * tokens])[:tokens]) for text in texts]
        replies = pipe(prompts, GenerationConfig(max_new_tokens=1, output_logits="all"), do_preprocess=False)
        return torch.cat([reply.logits for reply in replies]).log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help="folders or Hub ids")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--tokens", type=int, default=1024, help="of each text")
    parser.add_argument("--text", type=Path, nargs="+", default=[], help="default: technical prose and licences")
    options = parser.parse_args()
    texts = list(held_out_texts(options.text).values())
    for model in options.models:
        exact = None
        for policy in (0, 8, 4):
            config = TurbomindEngineConfig(device=options.device, quant_policy=policy)
            found = logprobs(model, config, texts, options.tokens)
            if exact is None:
                exact = found
                continue
            divergence = (exact.exp() * (exact - found)).sum(-1).mean()
            agreed = (exact.argmax(-1) == found.argmax(-1)).float().mean()
            print(f"{model}, {policy} bits: mean KL {divergence:.5f}; same best token {agreed:.1%}", flush=True)


if __name__ == "__main__":
    main()
