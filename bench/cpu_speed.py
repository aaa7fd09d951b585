"""Times a 4-bit checkpoint from random_awq.py on the CPU, in turn with the machine's limits and with any peers.

A workload is sequences x prompt tokens + steps. It gives tokens/s for decoding, and for prefill if the prompt is long.
A shared machine's limits drift, so they are measured before each of our turns. Figures are medians over the rounds.
A peer is a command line of llama-batched-bench, from llama.cpp or ik_llama.cpp, with a model of the same shape.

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

from tailrace import GenerationConfig, SpeculativeConfig, TurbomindEngineConfig, _core, pipeline

LEAST_TIMED_PROMPT = 256
# AWQ's own bits for a weight, with groups of 128.
BITS = 4.156
# Seconds of prefill, and of the steps after the first token.
Seconds = tuple[float, float]


class Workload(NamedTuple):
    sequences: int
    prompt: int
    steps: int

    def rates(self, seconds: Seconds) -> dict[str, float]:
        rates = {}
        if self.prompt >= LEAST_TIMED_PROMPT:
            rates[f"prefill {self.sequences}x{self.prompt}"] = self.sequences * self.prompt / seconds[0]
        if self.steps:
            rates[f"decode {self.sequences}x{self.prompt}"] = self.sequences * self.steps / seconds[1]
        return rates


def workload(text: str) -> Workload:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)\+(\d+)", text)):
        raise ValueError(text)
    return Workload(*map(int, match.groups()))


def time_ours(pipe, work: Workload) -> Seconds:
    prompts = [" ".join(f"w{random.randrange(3, 500)}" for _ in range(work.prompt)) for _ in range(work.sequences)]
    config = GenerationConfig(max_new_tokens=work.steps + 1, ignore_eos=True)
    counts, all_begun = [0] * work.sequences, None
    start = time.perf_counter()
    for reply in pipe.stream_infer(prompts, gen_config=config, do_preprocess=False):
        counts[reply.index] = reply.generate_token_len
        if all_begun is None and min(counts) > 0:
            all_begun = time.perf_counter(), sum(counts)
    end = time.perf_counter()
    if counts != [work.steps + 1] * work.sequences or reply.input_token_len != work.prompt:
        sys.exit(f"Asked for {work}, but got {counts} tokens after {reply.input_token_len}.")
    begun, early = all_begun
    # Sequences that began early have had more than their first token.
    return begun - start, (end - begun) * work.sequences * work.steps / max(sum(counts) - early, 1)


def time_peer(command: str, works: list[Workload], threads: int) -> list[Seconds]:
    """One process serves workloads that differ only in their sequences."""
    sequences, (_, prompt, steps) = [work.sequences for work in works], works[0]
    flags = {"-t": threads, "-c": max(sequences) * max(prompt + steps, 256), "-npp": prompt, "-ntg": steps}
    flags["-npl"] = ",".join(map(str, sequences))
    words = [*shlex.split(command), *(str(word) for pair in flags.items() for word in pair)]
    text = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace").stdout
    rows = [line.split("|") for line in text.splitlines() if re.match(r"\|\s*\d+ \|", line)]
    if len(rows) != len(works):
        sys.exit(f"{shlex.join(words)} gave {len(rows)} rows of figures, not {len(works)}:\n{text[-2000:]}")
    return [(float(row[5]), float(row[7])) for row in rows]


def ceiling(name: str, folder: Path, limits: dict[str, float]) -> float:
    """Tokens/s if nothing but the weights' GEMMs took time."""
    config = json.loads((folder / "config.json").read_text())
    hidden_size = config["hidden_size"]
    kv_size = hidden_size * config["num_key_value_heads"] // config["num_attention_heads"]
    in_layers = (
        config["num_hidden_layers"] * hidden_size * (2 * hidden_size + 2 * kv_size + 3 * config["intermediate_size"])
    )
    if name.startswith("prefill"):
        return limits["products"] / in_layers
    weights, sequences = in_layers + hidden_size * config["vocab_size"], int(name.split()[1].partition("x")[0])
    return min(limits["products"] / weights, sequences * limits["bytes"] / (weights * BITS / 8))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    usual = [Workload(1, 512, 0), *(Workload(sequences, 8, 16) for sequences in (1, 4, 16, 32)), Workload(1, 8192, 16)]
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

    figures, readings = defaultdict(lambda: defaultdict(list)), []
    settings = {"num_threads": options.threads, "session_len": max(sum(key) + 2 for key in alike)}
    config = TurbomindEngineConfig(device="cpu", enable_prefix_caching=False, **settings)
    with pipeline(options.folder, config, log_level="ERROR", speculative_config=SpeculativeConfig("none")) as pipe:
        # The peers' caches are written before they are timed, so ours is too.
        time_ours(pipe, Workload(max(work.sequences for work in options.workloads), 1, 0))
        for works in options.rounds * list(alike.values()):
            for work in works:
                readings.append(json.loads(subprocess.check_output([options.limits, str(options.threads)])))
                for name, rate in work.rates(time_ours(pipe, work)).items():
                    most = ceiling(name, options.folder, readings[-1])
                    figures[name]["The limit"].append(most)
                    figures[name]["Our share, %"].append(100 * rate / most)
                    figures[name]["tailrace"].append(rate)
            for peer, command in peers.items():
                for work, seconds in zip(works, time_peer(command, works, options.threads), strict=True):
                    for name, rate in work.rates(seconds).items():
                        figures[name][peer].append(rate)

    for name, unit in (("bytes", "GB/s"), ("products", "int8 GMAC/s")):
        rates = sorted(reading[name] / 1e9 for reading in readings)
        print(f"{options.threads} threads: {statistics.median(rates):.0f} {unit} ({rates[0]:.0f} to {rates[-1]:.0f})")
    columns = list(next(iter(figures.values())))
    print("\n| tokens/s | " + " | ".join(columns) + " |\n" + "|---" * (1 + len(columns)) + "|")
    for name, row in figures.items():
        print(f"| {name} | " + " | ".join(f"{statistics.median(row[column]):.1f}" for column in columns) + " |")


if __name__ == "__main__":
    main()
