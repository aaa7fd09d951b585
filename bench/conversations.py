"""Times shared prefixes and the host cache on a checkpoint from random_awq.py, and prints the figures as JSON.

The engine `lmdeploy` is whichever package of that name comes first on the path. It runs the rows without a host cache.
Decoding is greedy, with prefix caching on and speculation off.

    shared_warm          tokens/s of 32 streams behind a cached prefix of 12,000 tokens
    shared_cold          the same, arriving together with 64 tokens each to write, prefill included
    gap                  the longest gap of 16 streams while a prompt of 30,000 arrives, and that prompt's delay
    returning            the first token of a conversation of 40,000 that is on the host, against computing it
    agents               turns/s of conversations that are three times the KV cache
    agents_without_tier  the same with no host cache

    conversations.py FOLDER [--engine tailrace] [--only NAME ...] [--scale 1] [--set KEY=JSON ...]
"""

import argparse
import importlib
import itertools
import json
import os
import random
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from workloads import read_settings

PAGE = 64
SMALL_CACHE_TOKENS = 44_800
Figures = dict[str, float]


class Bench:
    def __init__(self, package: str, folder: str, scale: float, settings: dict[str, Any]) -> None:
        self._engine = importlib.import_module(package)
        self._scale = scale
        self._rng = random.Random(0)
        config = self._engine.TurbomindEngineConfig(**{"max_batch_size": 64, "enable_prefix_caching": True} | settings)
        self.pipe = self._engine.pipeline(folder, backend_config=config)
        self.generate([self.text(3000)], 2)

    def text(self, tokens: int) -> str:
        return " ".join(f"w{self._rng.randrange(3, 90000)}" for _ in range(max(round(tokens * self._scale), 1)))

    def config(self, length: int) -> Any:
        return self._engine.GenerationConfig(max_new_tokens=length, ignore_eos=True)

    def generate(self, prompts: list[str], length: int) -> list[Any]:
        replies: list[Any] = self.pipe(prompts, gen_config=self.config(length), do_preprocess=False)
        if short := [reply for reply in replies if reply.generate_token_len != length]:
            raise RuntimeError(f"asked for {length} tokens, got {short[0].generate_token_len}: {short[0].text}")
        return replies

    def seconds(self, prompts: list[str], length: int) -> float:
        start = time.perf_counter()
        self.generate(prompts, length)
        return time.perf_counter() - start

    def branches(self, prefix: str, length: int) -> float:
        return self.seconds([f"{prefix} {self.text(16)}" for _ in range(32)], length)


def shared_warm(bench: Bench) -> Figures:
    prefix, steps = bench.text(12_000), 128
    bench.generate([prefix], 1)
    short, long = (statistics.median(bench.branches(prefix, length) for _ in range(3)) for length in (1, steps + 1))
    return {"tokens_per_s": 32 * steps / (long - short)}


def shared_cold(bench: Bench) -> Figures:
    return {"tokens_per_s": 32 * 64 / statistics.median(bench.branches(bench.text(12_000), 64) for _ in range(3))}


def _beside_streams(bench: Bench, prompt: str) -> tuple[float, float]:
    """The prompt's seconds, and the longest gap of the streams meanwhile."""
    stamps: list[list[float]] = [[] for _ in range(16)]
    prompts, flowing = [bench.text(64) for _ in stamps], threading.Event()

    def read() -> None:
        try:
            for piece in bench.pipe.stream_infer(prompts, gen_config=bench.config(128), do_preprocess=False):
                stamps[piece.index].append(time.perf_counter())
                if min(map(len, stamps)) >= 8:
                    flowing.set()
        finally:
            flowing.set()

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        flowing.wait()
        start = time.perf_counter()
        seconds = bench.seconds([prompt], 1)
        reader.result()
    if min(each[-1] for each in stamps) < start + seconds:
        raise RuntimeError("a stream ended before the prompt did")
    return seconds, max(end - begin for each in stamps for begin, end in itertools.pairwise(each) if end > start)


def gap(bench: Bench) -> Figures:
    # The first run loads the kernels for these sizes.
    (_, _), (seconds, longest) = (_beside_streams(bench, bench.text(30_000)) for _ in range(2))
    alone = bench.seconds([bench.text(30_000)], 1)
    return {"longest_ms": 1000 * longest, "prompt_s": seconds, "prompt_slower_percent": 100 * (seconds / alone - 1)}


def returning(bench: Bench) -> Figures:
    conversation = bench.text(40_000)
    computed = bench.seconds([conversation], 1)
    bench.generate([bench.text(44_000)], 1)  # This fills the KV cache.
    loaded = bench.seconds([f"{conversation} {bench.text(64)}"], 1)
    return {"computed_s": computed, "loaded_s": loaded, "times_sooner": computed / loaded}


def agents(bench: Bench) -> Figures:
    """Every agent takes a turn in each round. The first round, which computes them all, is not timed."""
    conversations, rounds = [bench.text(10_400) for _ in range(13)], 2
    bench.generate(conversations, 1)
    start = time.perf_counter()
    for _ in range(rounds):
        prompts = [f"{conversation} {bench.text(200)}" for conversation in conversations]
        replies = bench.generate(prompts, 32)
        conversations = [f"{prompt} {reply.text}" for prompt, reply in zip(prompts, replies, strict=True)]
    return {"turns_per_s": rounds * len(conversations) / (time.perf_counter() - start)}


def engines(folder: str, scale: float) -> list[tuple[dict[str, Any], dict[str, Callable[[Bench], Figures]]]]:
    """Each engine's settings, and its rows."""
    config = json.loads((Path(folder) / "config.json").read_text())
    config = config.get("text_config", config)
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"] * head_dim
    pages = max(round(SMALL_CACHE_TOKENS * scale / PAGE), 4)
    small = {"cache_max_entry_count": pages, "session_len": pages * PAGE}
    tier = {"host_cache_gb": 3.6 * pages * PAGE * token_bytes / 1e9}
    return [
        (
            {"session_len": round(32_000 * scale) + 256},
            {"shared_warm": shared_warm, "shared_cold": shared_cold, "gap": gap},
        ),
        (small | tier, {"returning": returning, "agents": agents}),
        (small, {"agents_without_tier": agents}),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--engine", choices=("tailrace", "lmdeploy"), default="tailrace")
    parser.add_argument("--only", nargs="+", help="the rows to run")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the prompts' lengths and the caches' sizes")
    parser.add_argument("--set", nargs="+", default=[], help="engine settings")
    arguments = parser.parse_args()
    os.environ["TAILRACE_SPECULATION"] = "off"
    plans = engines(arguments.folder, arguments.scale)
    if arguments.engine == "lmdeploy":
        plans = [(settings, rows) for settings, rows in plans if "host_cache_gb" not in settings]
    known = [name for _, rows in plans for name in rows]
    if unknown := set(arguments.only or []) - set(known):
        parser.error(f"{arguments.engine} has no row {', '.join(sorted(unknown))}; choose from {', '.join(known)}")
    figures = {}
    for settings, rows in plans:
        if not (wanted := [name for name in rows if name in (arguments.only or known)]):
            continue
        bench = Bench(arguments.engine, arguments.folder, arguments.scale, settings | read_settings(arguments.set))
        for name in wanted:
            figures[name] = {figure: round(value, 3) for figure, value in rows[name](bench).items()}
            print(name, figures[name], flush=True)
        bench.pipe.close()
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
