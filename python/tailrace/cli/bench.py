"""`tailrace bench serve`: times any server that speaks OpenAI's protocol."""

import argparse
import json
import math
import random
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailrace._core import InvalidArgumentError
from tailrace._log import logger
from tailrace._options import integer, number, optional
from tailrace.cli import key_flags
from tailrace.text.files import read_text

if TYPE_CHECKING:
    from tailrace.cli.load_generator import Task

# Each is one token in common vocabularies.
_WORDS = (
    "time year people way day man thing woman life child world school state family student group country problem hand "
    "part place case week company system program question work night point home water room mother area money story"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    summary = "send streamed requests to an OpenAI server, and report throughput and latency"
    serve = commands.add_parser("serve", help=summary, description=summary)
    serve.add_argument("url", metavar="URL", help="such as http://127.0.0.1:23333")
    serve.add_argument("--model", help="default: the first that the server lists")
    key_flags.add_to_client(serve)
    serve.add_argument("--chat", action="store_true", help="use chat completions, not completions")
    serve.add_argument("--concurrency", type=int, default=64, help="the most requests under way; default: 64")
    serve.add_argument("--request-rate", type=float, help="Poisson arrivals a second; default: as fast as allowed")
    serve.add_argument("--num-prompts", type=int, help="default: 256, or all of --prompts")
    serve.add_argument("--input-len", type=int, default=256, help="words in a random prompt; default: 256")
    serve.add_argument("--output-len", type=int, default=256, help="tokens in a reply; default: 256")
    serve.add_argument("--prompts", type=Path, metavar="FILE", help="JSON lines with a prompt, and perhaps max_tokens")
    serve.add_argument("--shared-len", type=int, help="random words that every prompt starts with; default: none")
    serve.add_argument("--turns", type=int, default=1, help="each prompt opens a conversation of so many; default: 1")
    serve.add_argument("--turn-len", type=int, help="random words that each later turn adds; default: 256")
    serve.add_argument("--pause", type=float, help="mean seconds before each later turn; default: 0")
    serve.add_argument("--respect-eos", action="store_true", help="do not send ignore_eos, which OpenAI lacks")
    serve.add_argument("--timeout", type=float, default=600, help="seconds for one request; default: 600")
    serve.add_argument("--seed", type=int, help="of the random prompts; default: new ones, which no cache holds")
    serve.add_argument("--json", action="store_true", help="print the figures as JSON")


def _random_text(rng: random.Random, words: int) -> str:
    return " ".join(rng.choices(_WORDS.split(), k=words))


def _conversations(arguments: argparse.Namespace, rng: random.Random) -> "list[Task]":
    from tailrace.cli.load_generator import Task, Turn

    if arguments.turns == 1 and (arguments.turn_len is not None or arguments.pause is not None):
        raise InvalidArgumentError("--turn-len and --pause describe later turns; give --turns 2 or more")

    def turn() -> Turn:
        pause = rng.expovariate(1 / arguments.pause) if arguments.pause else 0
        return Turn(pause, "\n" + _random_text(rng, arguments.turn_len or 256))

    shared = _random_text(rng, arguments.shared_len) + "\n" if arguments.shared_len else ""
    return [
        Task(
            f"{shared}{task.prompt}" if shared else task.prompt,
            task.max_tokens,
            tuple(turn() for _ in range(arguments.turns - 1)),
        )
        for task in _first_turns(arguments, rng)
    ]


def _first_turns(arguments: argparse.Namespace, rng: random.Random) -> "list[Task]":
    from tailrace.cli.load_generator import Task

    if arguments.prompts is None:
        texts = (_random_text(rng, arguments.input_len) for _ in range(arguments.num_prompts or 256))
        return [Task(text, arguments.output_len) for text in texts]
    try:
        rows = [json.loads(line) for line in read_text(arguments.prompts).split("\n") if line.strip()]
        tasks = [Task(row["prompt"], row.get("max_tokens", arguments.output_len)) for row in rows]
        if not tasks:
            raise ValueError("it is empty")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InvalidArgumentError(
            f'{arguments.prompts} must have lines like {{"prompt": "...", "max_tokens": 64}}: {error!r}'
        ) from error
    return tasks[: arguments.num_prompts]


def _print_table(figures: dict[str, Any]) -> None:
    for name, value in figures.items():
        if not isinstance(value, dict):
            print(f"{name.replace('_', ' '):<28}{value:>10,.{2 * isinstance(value, float)}f}")
    spreads = {name: value for name, value in figures.items() if isinstance(value, dict) and value}
    for place, (name, spread) in enumerate(spreads.items()):
        if place == 0:
            print(f"\n{'':<28}" + "".join(f"{column:>10}" for column in spread))
        print(f"{name.replace('_', ' '):<28}" + "".join(f"{value:>10,.2f}" for value in spread.values()))


def main(arguments: argparse.Namespace) -> int:
    from tailrace.cli import load_generator

    key = key_flags.client_key(arguments)
    for name in ("concurrency", "num_prompts", "input_len", "output_len", "shared_len", "turns", "turn_len"):
        optional(integer(1)).check(f"--{name.replace('_', '-')}", getattr(arguments, name))
    optional(number(0)).check("--pause", arguments.pause)
    number(0.001).check("--timeout", arguments.timeout)
    rate = None if arguments.request_rate == math.inf else arguments.request_rate
    optional(number(0.001)).check("--request-rate", rate)
    rng = random.Random(arguments.seed)
    tasks = _conversations(arguments, rng)
    target = load_generator.Target(
        arguments.url, arguments.model, key, arguments.chat, not arguments.respect_eos, arguments.timeout
    )
    accepted = None if arguments.prompts else target.accepted_drafts()
    figures, errors = load_generator.measure(target, tasks, arguments.concurrency, rate, rng)
    if arguments.json:
        print(json.dumps(figures))
    else:
        _print_table(figures)
    if accepted is not None and target.accepted_drafts() > accepted:
        logger.warning(
            "the server accepted drafts, and replies to random prompts are far easier to draft than real ones; start "
            "it with --speculative-algorithm none, or give --prompts"
        )
    if errors:
        logger.error(
            "%d of %d requests failed; the first: %s", len(errors), len(errors) + figures["requests"], errors[0]
        )
    return int(bool(errors))
