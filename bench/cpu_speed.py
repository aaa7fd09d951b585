"""Times a 4-bit checkpoint from random_awq.py on the CPU, in turn with the machine's limits and with any peers.

A workload is streams x prompt tokens + steps. It gives tokens/s for decoding, and for prefill if the prompt is long.
A limit is the best seen in the run; every other figure is a median over the rounds. A peer is a command line of
llama-batched-bench, from llama.cpp or ik_llama.cpp, with a model of the same shape.

    cpu_speed.py FOLDER [--workloads 1x512+0 16x8+16 ...] [--peer 'NAME=llama-batched-bench -m MODEL.gguf' ...]
"""

import argparse
import json
import random
import re
import shlex
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tailrace import GenerationConfig, TurbomindEngineConfig, _core, pipeline

LEAST_TIMED_PROMPT = 256
# AWQ's own bits for a weight, with groups of 128.
BITS = 4.156
# Seconds of prefill, and of the steps after the first token.
Seconds = tuple[float, float]


class Workload(NamedTuple):
    streams: int
    prompt: int
    steps: int

    def rates(self, seconds: Seconds) -> dict[str, float]:
        rates = {}
        if self.prompt >= LEAST_TIMED_PROMPT:
            rates[f"prefill {self.streams}x{self.prompt}"] = self.streams * self.prompt / seconds[0]
        if self.steps:
            rates[f"decode {self.streams}x{self.prompt}"] = self.streams * self.steps / seconds[1]
        return rates


def workload(text: str) -> Workload:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)\+(\d+)", text)):
        raise ValueError(text)
    return Workload(*map(int, match.groups()))


def time_ours(pipe, work: Workload) -> Seconds:
    prompts = [" ".join(f"w{random.randrange(3, 500)}" for _ in range(work.prompt)) for _ in range(work.streams)]
    config = GenerationConfig(max_new_tokens=work.steps + 1, ignore_eos=True)
    counts, all_begun = [0] * work.streams, None
    start = time.perf_counter()
    for reply in pipe.stream_infer(prompts, gen_config=config, do_preprocess=False):
        counts[reply.index] = reply.generate_token_len
        if all_begun is None and min(counts) > 0:
            all_begun = time.perf_counter(), sum(counts)
    end = time.perf_counter()
    if counts != [work.steps + 1] * work.streams or reply.input_token_len != work.prompt:
        sys.exit(f"Asked for {work}, but got {counts} tokens after {reply.input_token_len}.")
    begun, early = all_begun
    # Streams that began early have had more than their first token.
    return begun - start, (end - begun) * work.streams * work.steps / max(sum(counts) - early, 1)


def time_peer(command: str, works: list[Workload], threads: int) -> list[Seconds]:
    """One process serves workloads that differ only in their streams."""
    streams, (_, prompt, steps) = [work.streams for work in works], works[0]
    flags = {"-t": threads, "-c": max(streams) * max(prompt + steps, 256), "-npp": prompt, "-ntg": steps}
    flags["-npl"] = ",".join(map(str, streams))
    words = [*shlex.split(command), *(str(word) for pair in flags.items() for word in pair)]
    text = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace").stdout
    rows = [line.split("|") for line in text.splitlines() if re.match(r"\|\s*\d+ \|", line)]
    if len(rows) != len(works):
        sys.exit(f"{shlex.join(words)} gave {len(rows)} rows of figures, not {len(works)}:\n{text[-2000:]}")
    return [(float(row[5]), float(row[7])) for row in rows]


def ceiling(name: str, folder: Path, limits: dict[str, float]) -> float:
    """Tokens/s if nothing but the weights' products took time."""
    config = json.loads((folder / "config.json").read_text())
    width = config["hidden_size"]
    kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
    in_layers = config["num_hidden_layers"] * width * (2 * width + 2 * kv_width + 3 * config["intermediate_size"])
    if name.startswith("prefill"):
        return limits["products"] / in_layers
    weights, streams = in_layers + width * config["vocab_size"], int(name.split()[1].partition("x")[0])
    return min(limits["products"] / weights, streams * limits["bytes"] / (weights * BITS / 8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    usual = [Workload(1, 512, 0), *(Workload(streams, 8, 16) for streams in (1, 4, 16, 32)), Workload(1, 8192, 16)]
    parser.add_argument("--workloads", type=workload, nargs="+", default=usual)
    parser.add_argument("--peer", action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=_core.default_thread_count())
    parser.add_argument("--limits", type=Path, default=Path(__file__).parents[1] / "build/tree/bin/cpu_limits")
    options = parser.parse_args()
    if not options.limits.is_file():
        parser.error(f"there is no {options.limits}; run `scripts/setup test`, or give --limits")
    peers = dict(peer.partition("=")[::2] for peer in options.peer)
    alike = defaultdict(list)
    for work in options.workloads:
        alike[work.prompt, work.steps].append(work)

    figures, limits = defaultdict(lambda: defaultdict(list)), defaultdict(float)
    settings = {"num_threads": options.threads, "session_len": max(sum(key) + 2 for key in alike)}
    config = TurbomindEngineConfig(device="cpu", enable_prefix_caching=False, **settings)
    with pipeline(options.folder, config, log_level="ERROR") as pipe:
        # The peers' caches are written before they are timed, so ours is too.
        time_ours(pipe, Workload(max(work.streams for work in options.workloads), 1, 0))
        for _ in range(options.rounds):
            for name, rate in json.loads(subprocess.check_output([options.limits, str(options.threads)])).items():
                limits[name] = max(limits[name], rate)
            for works in alike.values():
                timed = {"tailrace": [time_ours(pipe, work) for work in works]}
                timed |= {peer: time_peer(command, works, options.threads) for peer, command in peers.items()}
                for engine, all_seconds in timed.items():
                    for work, seconds in zip(works, all_seconds, strict=True):
                        for name, rate in work.rates(seconds).items():
                            figures[name][engine].append(rate)

    print(f"{options.threads} threads: {limits['bytes'] / 1e9:.1f} GB/s, {limits['products'] / 1e9:.0f} int8 GMAC/s\n")
    print("| tokens/s | The limit | Our share | " + " | ".join(["tailrace", *peers]) + " |")
    print("|---" * (4 + len(peers)) + "|")
    for name, engines in figures.items():
        most, rates = ceiling(name, options.folder, limits), [statistics.median(each) for each in engines.values()]
        share = f"{rates[0] / most:.0%}" if most else ""
        print(f"| {name} | {most:.1f} | {share} | " + " | ".join(f"{rate:.1f}" for rate in rates) + " |")


if __name__ == "__main__":
    main()
