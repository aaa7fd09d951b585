"""Kills the replicas behind a proxy in turn under mixed load, and checks every reply and the processes' memory.

It exits with 1 unless each reply equals the one given before any kill, or is an error that says to try again. One
replica is spared, so that its memory can be followed. Every third signal is SIGTERM, and the others are SIGKILL.

    soak.py MODEL [--seconds 600] [--replicas 3] [--callers 12] [--kill-every 10] [--ray]
"""

import argparse
import collections
import contextlib
import itertools
import json
import random
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import httpx
import psutil

from replicas import serving

Json = dict[str, Any]

PATIENCE_SECONDS = 120
# Enough to keep evicting from the servers' caches, and so few that the proxy soon knows every prefix.
SALTS = 32
PROMPTS = [f"Describe {thing}. " * times for thing in ("a river", "a mill", "the sea") for times in (1, 30)]
DIGITS = {"type": "regex_schema", "regex_schema": "[0-9]{12}"}


class Kind(NamedTuple):
    path: str
    fields: Callable[[str], Json]
    text: Callable[[Json], str]
    """Of the reply, or of one event."""
    last_line: str = ""
    """What a stream that has ended holds."""


def chat(**more: Any) -> Callable[[str], Json]:
    return lambda prompt: {"messages": [{"role": "user", "content": prompt}], "max_tokens": 24} | more


def message_text(reply: Json) -> str:
    return reply["choices"][0]["message"]["content"]


KINDS = {
    "chat": Kind("/v1/chat/completions", chat(), message_text),
    "chat, streamed": Kind(
        "/v1/chat/completions", chat(stream=True), lambda event: event["choices"][0]["delta"]["content"], "[DONE]"
    ),
    "structured": Kind("/v1/chat/completions", chat(response_format=DIGITS), message_text),
    "completions": Kind(
        "/v1/completions",
        lambda prompt: {"prompt": prompt, "max_tokens": 12, "n": 2, "logprobs": 2},
        lambda reply: json.dumps([choice["text"] for choice in reply["choices"]]),
    ),
    "messages, streamed": Kind(
        "/v1/messages", chat(stream=True), lambda event: event.get("delta", {}).get("text", ""), "message_stop"
    ),
    "responses, streamed": Kind(
        "/v1/responses",
        lambda prompt: {"input": prompt, "max_output_tokens": 24, "stream": True, "store": False},
        lambda event: event.get("delta", ""),
        '"usage":{',
    ),
    "invalid": Kind("/v1/chat/completions", chat(top_p=2), lambda reply: reply["error"]["message"]),
}


class RefusedError(Exception):
    """An error that a client can read, and that says to try again."""


def ask(client: httpx.Client, kind: Kind, prompt: str, salt: int = 0, leaves_early: bool = False) -> str | None:
    body = kind.fields(prompt) | {"model": "m", "temperature": 0, "cache_salt": str(salt)}
    with client.stream("POST", kind.path, json=body) as response:
        if leaves_early:
            return None
        text = response.read().decode()
    is_stream = response.headers["content-type"].startswith("text/event-stream")
    parts = [line[6:] for line in text.split("\n") if line.startswith("data: {")] if is_stream else [text]
    objects = [json.loads(part) for part in parts]
    if (error := objects[-1].get("error")) and response.status_code != 400:
        if "again" not in error["message"]:
            raise ValueError(f"{response.status_code}: {error['message']}")
        raise RefusedError(error["message"])
    if kind.last_line not in text:
        raise ValueError("a stream ended with neither its last event nor an error")
    return "".join(map(kind.text, objects))


def outcome_of_one(client: httpx.Client, expected: dict[tuple[str, str], str | None], generator: random.Random) -> str:
    name, prompt = generator.choice(list(expected))
    try:
        text = ask(client, KINDS[name], prompt, generator.randrange(SALTS), leaves_early=generator.random() < 0.05)
    except RefusedError as error:
        time.sleep(0.1)
        return f"clear error: {error}"
    except (httpx.HTTPError, ValueError, LookupError) as error:
        return f"FAULT in {name}: {error!r}"
    if text is None:
        return "left by its caller"
    return "answered" if text == expected[name, prompt] else f"FAULT in {name}: another text"


def listener(url: str) -> psutil.Process | None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            ports = [each.laddr.port for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
            if httpx.URL(url).port in ports:
                return process
    return None


def wait_for_nodes(client: httpx.Client, count: int, gone: str = "") -> set[str]:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        urls = set(re.findall(r'node="([^"]+)"', client.get("/metrics").text)) - {gone}
        if len(urls) == count:
            return urls
        time.sleep(0.5)
    raise TimeoutError(f"the proxy has not had {count} replicas for {PATIENCE_SECONDS} s")


def soak(client: httpx.Client, arguments: argparse.Namespace, restart: Callable[[], object]) -> list[str]:
    spared, *victims = wait_for_nodes(client, arguments.replicas)
    watched = [listener(str(client.base_url)), listener(spared)]
    expected = {(name, prompt): ask(client, KINDS[name], prompt) for name in KINDS for prompt in PROMPTS}
    stop, began = threading.Event(), time.monotonic()

    def call(seed: int) -> list[str]:
        generator, seen = random.Random(seed), []
        while not stop.is_set():
            seen.append(outcome_of_one(client, expected, generator))
        return seen

    print("seconds  signal    proxy: MiB  files  spared: MiB  files")
    with ThreadPoolExecutor(arguments.callers) as pool, contextlib.ExitStack() as ending:
        ending.callback(stop.set)
        callers = [pool.submit(call, seed) for seed in range(arguments.callers)]
        for turn in itertools.count():
            time.sleep(arguments.kill_every)
            if (seconds := time.monotonic() - began) > arguments.seconds:
                break
            sent = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM)[turn % 3]
            use = (f"{each.memory_info().rss / 2**20:12.1f} {each.num_fds():6}" for each in watched)
            print(f"{seconds:7.0f}  {sent.name}", *use, flush=True)
            oldest = victims.pop(0)
            listener(oldest).send_signal(sent)
            restart()
            victims += wait_for_nodes(client, arguments.replicas, oldest) - {spared, *victims}
    return [outcome for caller in callers for outcome in caller.result()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--replicas", type=int, default=3, choices=range(2, 17), metavar="N")
    parser.add_argument("--callers", type=int, default=12)
    parser.add_argument("--kill-every", type=float, default=10, help="seconds from a replica's return to the next kill")
    parser.add_argument("--ray", action="store_true", help="let Ray replace the replicas of `--replicas`")
    arguments = parser.parse_args()
    # Replies on the CPU ignore their batch. A small cache fills soon, so that it is not taken for a leak.
    server = ["api_server", arguments.model, "--model-name=m", "--device=cpu", "--threads=1", "--session-len=512"]
    server += [f"--max-batch-size={arguments.callers}", "--cache-max-entry-count=64"]
    with contextlib.ExitStack() as stack:

        def start() -> None:
            if not arguments.ray:
                stack.enter_context(serving(*server, f"--proxy-url={url}"))

        front = [*server, f"--replicas={arguments.replicas}"] if arguments.ray else ["proxy", "--disable-cache-status"]
        url = stack.enter_context(serving(*front))
        for _ in range(arguments.replicas):
            start()
        headers = {"anthropic-version": "2023-06-01"}
        client = stack.enter_context(httpx.Client(base_url=url, headers=headers, timeout=PATIENCE_SECONDS))
        counts = collections.Counter(soak(client, arguments, start))
    for outcome, count in counts.most_common():
        print(f"{count:7,}  {outcome}")
    sys.exit(any(outcome.startswith("FAULT") for outcome in counts))


if __name__ == "__main__":
    main()
