"""Holds the same multi-turn chats with one server and with two replicas, and compares their cached tokens.

It then times many streams from one server, directly and through `serve proxy`.

    replicas.py [--model FOLDER] [--chats 32] [--turns 4] [FLAG OF api_server...]
"""

import argparse
import contextlib
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

import random_awq
from tailrace.cli.load_generator import Target, Task, measure

TINY = (8, 256, 2, 2, 256, 512)
AT_ONCE = 16


@contextlib.contextmanager
def serving(*words: str) -> Iterator[str]:
    with tempfile.NamedTemporaryFile("ab") as log:
        process = subprocess.Popen([sys.executable, "-m", "tailrace", "serve", *words, "--server-port=0"], stderr=log)
        try:
            while not (found := re.search(r"^tailrace: serving .* at (\S+)\n", Path(log.name).read_text(), re.M)):
                if process.poll() is not None:
                    sys.exit(Path(log.name).read_text())
                time.sleep(0.1)
            yield found[1]
        finally:
            process.terminate()
            process.wait()


def words(generator: random.Random, count: int) -> str:
    return " ".join(f"w{generator.randrange(3, 500)}" for _ in range(count))


def cached_tokens(url: str, chats: int, turns: int) -> int:
    """Chats share a system message, and nothing else."""
    system = {"role": "system", "content": words(random.Random(-1), 100)}

    def chat(number: int) -> int:
        generator, messages, cached = random.Random(number + 2), [system], 0
        for _ in range(turns):
            messages.append({"role": "user", "content": words(generator, generator.randrange(50, 300))})
            fields = {"model": "m", "messages": messages, "max_tokens": 32, "temperature": 0, "ignore_eos": True}
            reply = client.post("/v1/chat/completions", json=fields).raise_for_status().json()
            messages.append(reply["choices"][0]["message"])
            cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached

    with httpx.Client(base_url=url, timeout=None) as client, ThreadPoolExecutor(AT_ONCE) as pool:
        total = sum(pool.map(chat, range(chats)))
        shares = re.findall(r"^lmdeploy:prompt_tokens_total\S* (\S+)$", client.get("/metrics").text, re.M)
    print(f"{total:,} cached tokens; each server's prompt tokens: {', '.join(f'{float(n):,.0f}' for n in shares)}")
    return total


def streaming_rate(url: str) -> float:
    figures, errors = measure(Target(url), [Task(f"w{number + 3}", 128) for number in range(256)], 64)
    if errors:
        sys.exit(errors[0])
    return figures["output_tokens"] / figures["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="default: a tiny one with random weights")
    parser.add_argument("--chats", type=int, default=32)
    parser.add_argument("--turns", type=int, default=4)
    arguments, flags = parser.parse_known_args()
    if not any(flag.startswith("--speculative-") for flag in flags):
        flags.append("--speculative-algorithm=none")  # Random weights loop, which look-up predicts perfectly.
    with tempfile.TemporaryDirectory() as scratch:
        random_awq.SHAPES["tiny"] = TINY
        random_awq.write(Path(scratch), "tiny", "fp16")
        server = ["api_server", arguments.model or scratch, "--model-name=m", "--session-len=4096", *flags]
        totals = []
        for more in ([], ["--replicas=2"]):
            with serving(*server, *more) as url:
                totals.append(cached_tokens(url, arguments.chats, arguments.turns))
        print(f"two replicas get {totals[1] / totals[0]:.1%} of one server's cached tokens")
        with serving("proxy") as proxy, serving("api_server", scratch, *flags) as url:
            httpx.post(f"{proxy}/nodes/add", json={"url": url}).raise_for_status()
            print(f"64 streams: {streaming_rate(url):,.0f} tokens/s directly, {streaming_rate(proxy):,.0f} by proxy")


if __name__ == "__main__":
    main()
