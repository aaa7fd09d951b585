"""Prints tokens/s under a grammar against tokens/s without one, on a checkpoint from random_awq.py.

That checkpoint's tokens are not text. So its weights are run here with a byte-level vocabulary of the same size, made
of the commonest words and marks in Python's own library. Decoding is greedy, and each figure is a median of three.

    constrained.py MODEL [--steps 256] [--sequences 64] [--set KEY=JSON ...]
"""

import argparse
import collections
import itertools
import json
import re
import statistics
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers

import tailrace
from tailrace.text.byte_level import spell
from workloads import PIPELINE_DEFAULTS, read_settings

_PIECES = re.compile(r"[^\r\n\w]?[^\W\d_]{1,16}|\d| ?[^\s\w]{1,8}\n?|\s{1,16}")
_CORPUS_CHARACTERS = 12_000_000
_RECORD = {
    "name": {"type": "string", "maxLength": 60},
    "kind": {"enum": ["file", "folder", "link"]},
    "size": {"type": "integer", "minimum": 0, "maximum": 1_000_000},
    "hidden": {"type": "boolean"},
    "changed": {"type": "string", "format": "date"},
    "tags": {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{2,10}$"}, "maxItems": 3},
}


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


# Neither can end within the steps that are timed.
SCHEMAS = {
    "records": {"type": "array", "items": _object(_RECORD), "minItems": 500},
    "long text": {"type": "array", "items": _object({"content": {"type": "string"}}), "minItems": 500},
}


def token_texts() -> Iterator[bytes]:
    """The bytes, then words by frequency, their parts, and Chinese characters alone and in pairs. Some repeat."""
    counts: collections.Counter[str] = collections.Counter()
    read = 0
    library = Path(sysconfig.get_path("stdlib"))
    for path in sorted(itertools.chain(library.glob("*.py"), library.glob("*/*.py"))):
        if read < _CORPUS_CHARACTERS:
            text = path.read_text("utf-8", "ignore")
            read += len(text)
            counts.update(_PIECES.findall(text))
    words = [word for word, _ in counts.most_common()]
    characters = [chr(code) for code in range(0x4E00, 0x4E00 + 6000)]
    yield from (bytes([byte]) for byte in range(256))
    parts = (word[:end] for word in words for end in range(2, len(word)))
    pairs = map("".join, itertools.product(characters, repeat=2))
    yield from map(str.encode, itertools.chain(words, characters, parts, pairs))


def link_with_text_tokens(model: Path, folder: Path) -> None:
    for path in model.iterdir():
        if not path.name.startswith("tokenizer"):
            (folder / path.name).symlink_to(path.resolve())
    size = json.loads((model / "config.json").read_text())["vocab_size"]
    specials = ["<unk>", "<s>", "</s>"]
    ids = {text: index for index, text in enumerate(specials)}
    for token in itertools.takewhile(lambda _: len(ids) < size, token_texts()):
        ids.setdefault(spell(token), len(ids))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def rate(pipe: tailrace.Pipeline, schema: dict[str, Any] | None, constrained: int, free: int, steps: int) -> float:
    """Tokens/s of a constrained sequence, or of a free one if there is none, from its first token to its last."""
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    formats = [wanted] * constrained + [None] * free
    configs = [
        tailrace.GenerationConfig(max_new_tokens=steps + 1, ignore_eos=True, response_format=form) for form in formats
    ]
    prompts = [f"List the files in folder {index}, as JSON. ".ljust(64, ".") for index in range(len(formats))]
    first: dict[int, tuple[float, int]] = {}
    rates = []
    for reply in pipe.stream_infer(prompts, configs, do_preprocess=False):
        now = time.perf_counter()
        start, known = first.setdefault(reply.index, (now, reply.generate_token_len))
        if reply.finish_reason not in (None, "length"):
            raise RuntimeError(f"a reply ended with {reply.finish_reason}: {reply.error_message}")
        if reply.finish_reason and reply.index < (constrained or free):
            rates.append((reply.generate_token_len - known) / (now - start))
    return statistics.mean(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--steps", type=int, default=256)
    parser.add_argument("--sequences", type=int, default=64, help="the size of the crowd")
    parser.add_argument("--set", nargs="+", default=[], help="engine settings")
    arguments = parser.parse_args()
    crowd = arguments.sequences
    config = tailrace.TurbomindEngineConfig(**PIPELINE_DEFAULTS | read_settings(arguments.set))
    with tempfile.TemporaryDirectory() as folder:
        link_with_text_tokens(arguments.model, Path(folder))
        with tailrace.pipeline(folder, config, speculative_config=tailrace.SpeculativeConfig("none")) as pipe:

            def median(schema: dict[str, Any] | None, constrained: int, free: int) -> float:
                return statistics.median(rate(pipe, schema, constrained, free, arguments.steps) for _ in range(3))

            print(
                "| grammar | sequences | tokens/s each | without | share | draws put off |\n|---|---|---|---|---|---|"
            )
            without = {sequences: median(None, 0, sequences) for sequences in (1, crowd)}
            for name, schema in SCHEMAS.items():
                for constrained, free in ((1, 0), (crowd, 0), (1, crowd - 1)):
                    late = pipe._runner.engine.stats().late_masks
                    found, usual = median(schema, constrained, free), without[constrained + free]
                    late = pipe._runner.engine.stats().late_masks - late
                    sequences = f"{constrained} among {free} free" if free else constrained
                    share_late = late / (3 * constrained * arguments.steps)
                    print(
                        f"| {name} | {sequences} | {found:.1f} | {usual:.1f} | {found / usual:.1%} | {share_late:.1%} |"
                    )


if __name__ == "__main__":
    main()
