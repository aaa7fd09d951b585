"""Times vision towers against transformers', and the first token of the full-size 4-bit XComposer2-4KHD.

The checkpoints are random, and written on the GPU. Each figure is a median, with a new image each time.

    vision.py [--only tower|qwen|first-token] [--tiny]
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from random_awq import DEVICE
from support.checkpoints import Recipe
from support.full_size_xcomposer import full_size, write_xcomposer
from support.images import blotches, encode, saved
from support.matching import open_engine
from support.requests import make_request, run
from support.vision_checkpoints import VisionRecipe, image_tensors, write_vision_checkpoint
from tailrace import GenerationConfig, SpeculativeConfig, TurbomindEngineConfig, _core, pipeline

WARM_UP, RUNS = 2, 9
# A decoder of InternVL2-1B's hidden_size that does almost nothing, as the engine has no way to run a tower alone.
STUB = Recipe("qwen2", "bfloat16", hidden_size=896, intermediate_size=128, layers=1, heads=1, kv_heads=1)
INTERNVIT_300M = VisionRecipe("300m", STUB, hidden_size=1024, intermediate_size=4096, layers=24, internvl_tile=448)


def median_ms(work: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    seconds = []
    for given in inputs:
        started = time.perf_counter()
        work(given)
        seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds[WARM_UP:])


def our_tower(folder: Path, tile: int) -> float:
    """From bytes on the host to the stub's first token: the upload, normalising, the tower, the projector, the stub."""
    generator = np.random.default_rng(0)
    with open_engine(folder, DEVICE, session_len=4096, cache_max_entry_count=64) as engine:
        rows, requests = engine.info.vision.tile_rows, []
        for _ in range(WARM_UP + RUNS):
            requests.append(make_request([0] * (13 * rows + 1), max_new_tokens=1, stream=False))
            for first, (down, across) in ((0, (3, 4)), (12 * rows, (1, 1))):
                pixels = generator.integers(0, 256, (down * tile, across * tile, 3), np.uint8)
                requests[-1].add_image(first, _core.Picture(pixels))
        result = median_ms(lambda request: run(engine, request), requests)
        assert engine.stats().tiles_encoded == 13 * len(requests)
    return result


@torch.inference_mode()
def their_tower(recipe: VisionRecipe) -> float:
    """From normalised tiles on the GPU to the projector's rows there."""
    from support.vision_references import InternVlTower

    tower = InternVlTower(recipe, image_tensors(recipe, DEVICE))
    tower.model.to(DEVICE)
    assert tower.model.vision_tower.config._attn_implementation == "sdpa"
    tiles = torch.randn(WARM_UP + RUNS, 13, 3, recipe.tile, recipe.tile, dtype=torch.bfloat16, device=DEVICE)
    return median_ms(lambda pixels: tower.encode(pixels)[0, 0].item(), list(tiles))


def tower(folder: Path, tiny: bool) -> None:
    recipe = VisionRecipe("300m", STUB) if tiny else INTERNVIT_300M
    ours = our_tower(write_vision_checkpoint(folder, recipe, DEVICE), recipe.tile)
    theirs = their_tower(recipe)
    print("InternViT-300M and its projector, 13 tiles, bfloat16")
    print(f"  {'Tailrace, with the upload and a stub decoder':50}{ours:8.1f} ms")
    print(f"  {'transformers with SDPA, tiles already on the GPU':50}{theirs:8.1f} ms   {theirs / ours:.2f}x ours")


@torch.inference_mode()
def qwen(folder: Path, tiny: bool) -> None:
    """Each side is timed as for `tower`."""
    import transformers

    sizes = {"hidden_size": 160, "num_heads": 2, "depth": 2} if tiny else {"hidden_size": 1280}
    text = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Qwen2_5_VLConfig(
        text_config=text | {"num_key_value_heads": 1}, vision_config=sizes | {"out_hidden_size": 128}
    )
    with torch.device(DEVICE):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder)
    generator = np.random.default_rng(0)

    def times(engine: _core.Engine, across: int, down: int) -> tuple[float, float]:
        requests = [make_request([0] * (across * down + 1), max_new_tokens=1) for _ in range(WARM_UP + 3)]
        for request in requests:
            request.add_image(0, _core.Picture(generator.integers(0, 256, (28 * down, 28 * across, 3), np.uint8)))
        patches = torch.randn(4 * across * down, 1176, dtype=torch.bfloat16, device=DEVICE)
        grid = torch.tensor([[1, 2 * down, 2 * across]], device=DEVICE)
        return median_ms(lambda request: run(engine, request), requests), median_ms(
            lambda _: model.model.visual(patches, grid).pooler_output[0, 0].item(), requests
        )

    print("Qwen2.5-VL's tower and merger, bfloat16: Tailrace with a stub decoder, and transformers with SDPA")
    with open_engine(folder, DEVICE, session_len=8192, cache_max_entry_count=128) as engine:
        for across, down in [(5, 3)] if tiny else [(16, 16), (46, 26), (69, 39)]:
            ours, theirs = times(engine, across, down)
            print(f"  {f'{28 * across} x {28 * down}':14}{ours:8.1f} ms{theirs:8.1f} ms   {theirs / ours:.2f}x ours")


def first_token(folder: Path, tiny: bool) -> None:
    """From a JPEG's bytes to the pipeline's Response, with the default settings."""
    recipe = (
        VisionRecipe("4khd", Recipe("internlm2", group_size=128, positions=8192), hidden_size=64)
        if tiny
        else full_size("4khd")
    )
    write_xcomposer(folder, recipe)
    torch.cuda.empty_cache()
    prompts = [("describe this image", saved(blotches(seed), "JPEG")) for seed in range(WARM_UP + RUNS)]
    config, replies = GenerationConfig(max_new_tokens=1, ignore_eos=True), []
    with pipeline(folder, TurbomindEngineConfig(device=DEVICE), speculative_config=SpeculativeConfig("none")) as pipe:
        whole = median_ms(lambda prompt: replies.append(pipe(prompt, config)), prompts)
        assert [reply.generate_token_len for reply in replies] == [1] * len(prompts), replies[0].error_message
        assert pipe._runner.engine.stats().tiles_encoded == 25 * len(prompts)
        host = median_ms(lambda prompt: encode(pipe, prompt), prompts)
    last = replies[-1]
    print(f"XComposer2-4KHD in 4 bits, a 278 x 182 JPEG: {last.input_token_len} tokens, {last.cached_tokens} cached")
    print(f"  {'first token':50}{whole:8.1f} ms")
    print(f"  {'of which decoding, resizing, hashing, tokenising':50}{host:8.1f} ms")


if __name__ == "__main__":
    benchmarks = {"tower": tower, "qwen": qwen, "first-token": first_token}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=benchmarks)
    parser.add_argument("--tiny", action="store_true", help="small models, to try the script itself on a CPU")
    arguments = parser.parse_args()
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", "with tiny models" * arguments.tiny)
    for name in [arguments.only] if arguments.only else benchmarks:
        with tempfile.TemporaryDirectory() as scratch:
            benchmarks[name](Path(scratch), arguments.tiny)
