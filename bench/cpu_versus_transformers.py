#!/usr/bin/env python3
"""Time prefill and decode on the CPU, taking turns with transformers in f32 at the same number of threads.

Both sides go from text to tokens, greedily, with prefix caching off. Decode is a long reply's time less that of a
one-token reply. Figures are medians over the rounds; the exit status is 1 if Tailrace is slower in either.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tailrace import GenerationConfig, SpeculativeConfig, TurbomindEngineConfig, pipeline

# From a prompt and a number of new tokens, to the numbers of tokens read and written.
Generate = Callable[[str, int], tuple[int, int]]

SENTENCE = "The river leaves the mill by a narrow channel and joins the main stream below the bridge. "


def load_tailrace(model: str, threads: int, session_len: int) -> Generate:
    config = TurbomindEngineConfig(
        device="cpu", num_threads=threads, session_len=session_len, enable_prefix_caching=False
    )
    pipe = pipeline(model, backend_config=config, speculative_config=SpeculativeConfig("none"))

    def generate(prompt: str, tokens: int) -> tuple[int, int]:
        reply = pipe(prompt, GenerationConfig(max_new_tokens=tokens, ignore_eos=True), do_preprocess=False)
        return reply.input_token_len, reply.generate_token_len

    return generate


def load_transformers(model: str, threads: int) -> Generate:
    torch.set_num_threads(threads)
    tokenizer = AutoTokenizer.from_pretrained(model)
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)

    def generate(prompt: str, tokens: int) -> tuple[int, int]:
        inputs = tokenizer(prompt, return_tensors="pt")
        with torch.inference_mode():
            output = network.generate(**inputs, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)
        prompt_tokens = inputs.input_ids.shape[1]
        return prompt_tokens, output.shape[1] - prompt_tokens

    return generate


def measure(generate: Generate, prompt: str, prompt_tokens: int, steps: int) -> dict[str, float]:
    """Tokens a second."""

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        counts = generate(prompt, tokens)
        elapsed = time.perf_counter() - start
        if counts != (prompt_tokens, tokens):
            sys.exit(f"Asked for {prompt_tokens} prompt tokens and {tokens} new ones, but got {counts}.")
        return elapsed

    prefill = seconds(1)
    return {"prefill": prompt_tokens / prefill, "decode": steps / (seconds(steps + 1) - prefill)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a folder or Hub id")
    cores = min(torch.get_num_threads(), len(os.sched_getaffinity(0)))
    parser.add_argument("--threads", type=int, default=cores, help="for each side")
    parser.add_argument("--prompt-tokens", type=int, default=512, help="about this many")
    parser.add_argument("--steps", type=int, default=64, help="tokens decoded after the first")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer.decode(
        tokenizer.encode(SENTENCE * options.prompt_tokens, verbose=False)[: options.prompt_tokens]
    )
    prompt_tokens = len(tokenizer.encode(prompt))
    engines = {
        "tailrace": load_tailrace(options.model, options.threads, prompt_tokens + options.steps + 2),
        "transformers": load_transformers(options.model, options.threads),
    }
    for generate in engines.values():
        generate(prompt, 2)
    rounds = [
        {name: measure(generate, prompt, prompt_tokens, options.steps) for name, generate in engines.items()}
        for _ in range(options.rounds)
    ]

    print(f"{options.model}, {options.threads} threads, {prompt_tokens} prompt tokens, {options.steps} decode steps")
    print(f"{'tokens/s':10}{'tailrace':>10}{'transformers':>14}{'ratio':>8}")
    ratios = []
    for phase in ("prefill", "decode"):
        ours, theirs = (statistics.median(figures[name][phase] for figures in rounds) for name in engines)
        ratios.append(ours / theirs)
        print(f"{phase:10}{ours:10.1f}{theirs:14.1f}{ratios[-1]:8.2f}")
    return 0 if min(ratios) >= 1 else 1


if __name__ == "__main__":
    sys.exit(main())
