"""Times speculative decoding beside plain decoding, and prints Markdown tables.

MODEL is a checkpoint from random_awq.py. It does all its work, but each draw is replaced by the next token of a
recorded reply, so look-up meets real text at the real cost. PROMPTS is a folder with mt_bench.jsonl, swe_agent.jsonl
and humaneval_fix.jsonl, in which each line has chat `messages`. Only decoding is timed, from each reply's first token
to its last, bar `mix`. "Length" is the tokens that a stream gains in a step. Plain decoding replays every tenth
reply of MT-Bench, every second of the agent and every 32nd repair.

    mt_bench, agent, repairs   one stream replays every reply
    agent_16                   16 streams, which share no page, replay a turn each
    wrong                      every token has been seen before, and is never followed by the same token again
    mix                        workloads.py's, with random replies, prefill included
    drafter                    each --drafter really runs, and its drafts are accepted as --length imposes. `mtp`
                               stands for MODEL's own head
    cost                       ms a step, by streams x context and by rows, with no budget
    real                       only on request. MODEL is a real one, such as SmolLM2-360M-Instruct, and nothing is
                               replayed: it repeats functions under a new name, and its tokens must be equal

    speculation.py MODEL PROMPTS [--tokenizer FOLDER] [--only NAME ...] [--drafter FOLDER ...] [--set KEY=JSON ...]
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import os
import random
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tailrace import SpeculativeConfig, TurbomindEngineConfig, _core
from tailrace._loading.hub import model_folder
from tailrace._loading.loading import engine_options
from tailrace.text.template_config import choose_template
from tailrace.text.vocabulary import load_vocabulary
from workloads import PIPELINE_DEFAULTS, mix_lengths, read_settings

NAMES = ("mix", "mt_bench", "agent", "agent_16", "repairs", "wrong", "drafter", "cost")
# Plain decoding's speed does not depend on the text, so it replays only every nth reply.
REPLAYS = {"mt_bench": ("mt_bench", 10), "agent": ("swe_agent", 2), "repairs": ("humaneval_fix", 32)}
COST_SHAPES = ((1, 64), (4, 64), (16, 64), (1, 16384), (16, 2048))
COST_ROWS = (4, 8, 16)
COST_STEPS = 48
PRIME = 61
FIRST_ID, FIRST_RANDOM_ID = 3, 100
PLAIN, LOOKUP = SpeculativeConfig("none"), SpeculativeConfig("lookup")
HEADINGS = ("Plain, tokens/s", "With drafts", "Ratio", "Length", "Drafts accepted", "Tokens timed")


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]
    conversation: int = 0


@dataclasses.dataclass
class Timing:
    tokens: int = 0
    seconds: float = 0
    drafts: int = 0
    accepted: int = 0
    draws: int = 0  # Every token of every stream, timed or not, bar each one's first.

    @property
    def rate(self) -> float:
        return self.tokens / self.seconds

    @property
    def steps(self) -> int:
        """Summed over the streams."""
        return self.draws - self.accepted

    def __add__(self, other: "Timing") -> "Timing":
        return Timing(*map(sum, zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)))


class Chats:
    def __init__(self, folder: Path, tokenizer: str) -> None:
        self._folder = folder
        self._vocabulary = load_vocabulary(model_folder(tokenizer, weights=False))
        self._template = choose_template(None, "llama", self._vocabulary)
        self.end_id = self._vocabulary.eos_id
        self.size = self._vocabulary.codec.size

    def read(self, name: str) -> list[list[dict[str, str]]]:
        with (self._folder / f"{name}.jsonl").open(encoding="utf-8") as lines:
            return [json.loads(line)["messages"] for line in lines]

    def prompt(self, messages: list[dict[str, str]]) -> list[int]:
        return self._vocabulary.encode([self._template.messages2prompt(messages)])[0]

    def turns(self, name: str) -> list[Turn]:
        return [
            Turn(self.prompt(chat[:place]), [*self._vocabulary.encode([message["content"]])[0], self.end_id], number)
            for number, chat in enumerate(self.read(name))
            for place, message in enumerate(chat)
            if message["role"] == "assistant"
        ]


def request(prompt: list[int], **fields: Any) -> _core.Request:
    made = _core.Request()
    for name, value in {"prompt": prompt, "temperature": 0.0, "stream": True, **fields}.items():
        setattr(made, name, value)
    return made


def replay(turn: Turn, **fields: Any) -> _core.Request:
    return request(turn.prompt, replayed_tokens=turn.reply, max_new_tokens=len(turn.reply), **fields)


def run(
    engine: _core.Engine, requests: Sequence[_core.Request], timed: Sequence[int] = ()
) -> tuple[Timing, list[list[int]]]:
    """Runs them together. `timed` gives each one's tokens that count; it makes the rest only to keep up the load.

    A reply is timed from the moment when all have begun. The seconds are the streams' mean, so the rate is their sum.
    """
    before = engine.stats()
    places = {request_id: place for place, request_id in enumerate(engine.submit(requests))}
    replies: list[list[int]] = [[] for _ in requests]
    running, waiting = set(places), set(places)
    timing, began, early = Timing(), 0.0, []
    while running:
        updates, now = engine.poll(600), time.perf_counter()
        for update in updates:
            if update.finish_reason == "error":
                sys.exit(update.error_message)
            place = places[update.request_id]
            replies[place] += update.token_ids
            if update.finish_reason:
                running.remove(update.request_id)
            if update.request_id in waiting and (
                len(replies[place]) >= timed[place] if timed else update.finish_reason
            ):
                waiting.remove(update.request_id)
                if began:
                    timing.tokens += len(replies[place]) - early[place]
                    timing.seconds += (now - began) / len(requests)
        if timed and waiting and len(running) < len(requests):
            sys.exit("A stream ended while others were being timed. Does the cache hold them all?")
        if not began and all(replies):
            began, early = now, [len(reply) for reply in replies]
        if not waiting:
            for request_id in running:
                engine.cancel(request_id)
    after = engine.stats()
    timing.drafts = after.draft_tokens - before.draft_tokens
    timing.accepted = after.accepted_drafts - before.accepted_drafts
    timing.draws = sum(len(reply) - 1 for reply in replies)
    return timing, replies


def in_turn(engine: _core.Engine, requests: Sequence[_core.Request]) -> Timing:
    return sum((run(engine, [each])[0] for each in requests), Timing())


def random_ids(count: int, rng: random.Random, engine: _core.Engine) -> list[int]:
    return rng.choices(range(FIRST_RANDOM_ID, engine.info.vocab_size), k=count)


def misleading(context: int, length: int, rng: random.Random, engine: _core.Engine) -> Turn:
    """Walks round a prime number of tokens with each stride in turn, so that no pair of neighbours comes twice."""
    walk = [FIRST_ID + stride * step % PRIME for stride in range(1, PRIME) for step in range(PRIME)]
    return Turn(random_ids(context - PRIME, rng, engine) + walk[:PRIME], walk[PRIME : PRIME + length])


def together(engine: _core.Engine, turns: Sequence[Turn], timed: Sequence[int], label: str) -> Timing:
    """Each stream has pages of its own. They are filled first, so that all begin to decode in the same step."""
    salts = [f"{label} {place}" for place in range(len(turns))]
    pairs = list(zip(turns, salts, strict=True))
    run(engine, [request(turn.prompt, max_new_tokens=1, cache_salt=salt) for turn, salt in pairs])
    return run(engine, [replay(turn, cache_salt=salt) for turn, salt in pairs], timed)[0]


def agents(engine: _core.Engine, turns: list[Turn], streams: int) -> Timing:
    """A stream that has ended its turn goes on, untimed, with replies that its prompt does not hold."""
    rng = random.Random(0)
    longer = []
    for place, turn in enumerate(turns[:streams]):
        unseen = turns[place:] + [other for other in turns[:place] if other.conversation != turn.conversation]
        text = [token for other in unseen for token in other.reply]
        longer.append(Turn(turn.prompt, text + random_ids(512, rng, engine)))
    return together(engine, longer, [len(turn.reply) for turn in turns[:streams]], "agent")


def mix(engine: _core.Engine, count: int) -> Timing:
    rng = random.Random(0)
    inputs, outputs = (lengths[:count] for lengths in mix_lengths())
    turns = [Turn(*(random_ids(size, rng, engine) for size in sizes)) for sizes in zip(inputs, outputs, strict=True)]
    requests = [replay(turn, stream=False) for turn in turns]
    start = time.perf_counter()
    timing, _ = run(engine, requests)
    return dataclasses.replace(timing, tokens=sum(outputs), seconds=time.perf_counter() - start)


def costs(engine: _core.Engine) -> list[str]:
    """No draft is accepted, so that a step gains one token. In brackets are the rows that were really verified."""
    cells = []
    for streams, context in COST_SHAPES:
        rng, label = random.Random(0), f"cost {streams}x{context}"
        turns = [misleading(context, 2 * COST_STEPS, rng, engine) for _ in range(streams)]
        together(engine, turns, [4] * streams, label)  # Captures the graph.
        timing = together(engine, turns, [COST_STEPS] * streams, label)
        milliseconds = 1000 * streams / timing.rate * timing.draws / timing.steps
        cells.append(f"{milliseconds:.2f}" + f" ({1 + timing.drafts / timing.steps:.1f})" * bool(timing.drafts))
    return cells


def drafter_config(folder: Path) -> SpeculativeConfig:
    if folder == Path("mtp"):
        return SpeculativeConfig("qwen3_5_mtp")
    config = json.loads((folder / "config.json").read_text())
    named = f"{config.get('architectures')} {config.get('speculators_model_type')}".lower()
    method = next((name for name in ("dspark", "dflash") if name in named), None)
    return SpeculativeConfig(method or ("eagle3" if "draft_vocab_size" in config else "eagle"), folder)


@contextlib.contextmanager
def opened(model: Path, settings: dict[str, Any], config: SpeculativeConfig, **hooks: bool) -> Iterator[_core.Engine]:
    options = engine_options(TurbomindEngineConfig(**settings), config)
    for name, value in hooks.items():
        setattr(options, name, value)
    with contextlib.closing(_core.Engine(str(model), options, None)) as engine:
        # Drafts that are right, and then wrong, so that steps of most sizes have run.
        turn = misleading(64, 32, random.Random(0), engine)
        run(engine, [replay(Turn(turn.prompt, turn.prompt + turn.reply), cache_salt="warm")])
        yield engine


Opener = Callable[..., contextlib.AbstractContextManager[_core.Engine]]


def print_heading(*cells: str) -> None:
    print("\n| " + " | ".join(cells) + " |\n" + "|---" * len(cells) + "|", flush=True)


def print_row(name: str, plain: Timing, drafted: Timing) -> None:
    accepted = f"{drafted.accepted:,} of {drafted.drafts:,}"
    cells = f"{plain.rate:,.1f} | {drafted.rate:,.1f} | {drafted.rate / plain.rate:.3f} | "
    cells += f"{drafted.draws / drafted.steps:.2f} | {accepted} | {plain.tokens:,} and {drafted.tokens:,}"
    print(f"| {name} | {cells} |", flush=True)


def replayed(open_engine: Opener, chats: Chats, names: list[str], arguments: argparse.Namespace) -> None:
    turns = functools.cache(lambda name: chats.turns(name)[: arguments.replies])

    def measure(engine: _core.Engine, name: str) -> Timing:
        if name == "mix":
            return mix(engine, arguments.mix_requests)
        if name == "agent_16":
            return agents(engine, turns("swe_agent"), 16)
        if name == "wrong":
            return in_turn(engine, [replay(misleading(64, 1024, random.Random(0), engine))])
        file, nth = REPLAYS[name]
        return in_turn(engine, [replay(turn) for turn in turns(file)[:: 1 if engine.info.speculation else nth]])

    looked_up = [name for name in names if name not in ("drafter", "cost")]
    with open_engine(PLAIN) as engine:
        if engine.info.vocab_size < chats.size:
            sys.exit(f"The tokenizer has {chats.size} tokens, and MODEL only {engine.info.vocab_size}.")
        wanted = dict.fromkeys([*looked_up, *["mt_bench"] * ("drafter" in names)])
        plain = {name: measure(engine, name) for name in wanted}
        plain_costs = costs(engine) if "cost" in names else []
    if plain:
        print_heading("Workload", *HEADINGS)
    if looked_up:
        with open_engine(LOOKUP) as engine:
            for name in looked_up:
                print_row(f"{name}, replayed", plain[name], measure(engine, name))
    for folder in arguments.drafter if "drafter" in names else ():
        with open_engine(drafter_config(folder), lookup_overrules=False) as engine:
            requests = [
                request(turn.prompt, max_new_tokens=len(turn.reply), imposed_length=arguments.length)
                for turn in turns("mt_bench")[:: REPLAYS["mt_bench"][1] // 2]
            ]
            in_turn(engine, requests[:1])
            print_row(f"{folder.name}, imposed {arguments.length}", plain["mt_bench"], in_turn(engine, requests))
    if plain_costs:
        print_heading("ms a step (rows)", *(f"{streams}x{context}" for streams, context in COST_SHAPES))
        print(f"| plain | {' | '.join(plain_costs)} |", flush=True)
        configs = {f"look-up, {rows} rows": SpeculativeConfig("lookup", "", rows - 1) for rows in COST_ROWS}
        for label, config in (configs | {folder.name: drafter_config(folder) for folder in arguments.drafter}).items():
            with open_engine(config, fixed_drafts=True, lookup_overrules=config.method == "lookup") as engine:
                print(f"| {label} | {' | '.join(costs(engine))} |", flush=True)


def real(open_engine: Opener, chats: Chats, count: int) -> None:
    prompts = []
    for *_, answer in chats.read("humaneval_fix")[:count]:
        name = re.findall(r"^def (\w+)", answer["content"], re.MULTILINE)[-1]
        task = f"```python\n{answer['content']}```\n\nRepeat this code exactly, but rename {name} to solve."
        prompts.append(chats.prompt([{"role": "user", "content": task}]))
    print_heading("Real replies", *HEADINGS)
    with open_engine(PLAIN) as plain, open_engine(LOOKUP) as drafting:
        for label, sampling in {"greedy": {}, "sampled": {"temperature": 0.7, "top_k": 50, "seed": 1}}.items():
            without, with_drafts = Timing(), Timing()
            for prompt in prompts:
                asked = request(prompt, max_new_tokens=256, stop_token_ids=[chats.end_id], **sampling)
                (first, expected), (second, found) = run(plain, [asked]), run(drafting, [asked])
                if found != expected:
                    sys.exit(f"The {label} tokens differ. On a GPU, add --set batch_invariant=true.")
                without, with_drafts = without + first, with_drafts + second
            print_row(f"{label}, equal tokens", without, with_drafts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or Hub id")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("--tokenizer", help="a folder or Hub id; default: SmolLM2's, and for `real` MODEL's own")
    parser.add_argument("--only", nargs="+", choices=(*NAMES, "real"), metavar="NAME")
    parser.add_argument("--drafter", nargs="+", type=Path, default=[], metavar="FOLDER")
    parser.add_argument("--length", type=float, default=3.7, help="imposed on a drafter; default: 3.7")
    parser.add_argument("--replies", type=int, help="the first so many of each file; default: all, and 4 for `real`")
    parser.add_argument("--mix-requests", type=int, default=500, help="of workloads.py's 1000; default: 500")
    parser.add_argument("--set", nargs="+", default=[], help="engine settings")
    arguments = parser.parse_args()
    names = arguments.only or [name for name in NAMES if name != "drafter" or arguments.drafter]
    if "drafter" in names and not arguments.drafter:
        parser.error("`drafter` needs --drafter")
    if arguments.drafter and not {"drafter", "cost"} & set(names):
        parser.error("--drafter serves only `drafter` and `cost`")
    if "real" in names and (len(names) > 1 or arguments.tokenizer):
        parser.error("`real` runs alone, with MODEL's own tokenizer")
    os.environ.pop("TAILRACE_SPECULATION", None)
    defaults = PIPELINE_DEFAULTS | {"enable_prefix_caching": True}
    if "real" in names:  # Two engines are open at once, so that they take turns on a machine whose speed drifts.
        defaults = {"session_len": 2048, "cache_max_entry_count": 64}
    model = model_folder(arguments.model, weights=True)
    open_engine = functools.partial(opened, model, defaults | read_settings(arguments.set))
    if "real" in names:
        real(open_engine, Chats(arguments.prompts, arguments.model), arguments.replies or 4)
    else:
        chats = Chats(arguments.prompts, arguments.tokenizer or "HuggingFaceTB/SmolLM2-360M-Instruct")
        replayed(open_engine, chats, names, arguments)


if __name__ == "__main__":
    main()
