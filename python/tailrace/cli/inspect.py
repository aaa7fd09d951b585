"""`tailrace inspect`: what loading a model would find, without reading its weights."""

import argparse
import re
from pathlib import Path

from tailrace import _core
from tailrace._loading.hub import model_folder
from tailrace._loading.loading import engine_options
from tailrace._log import set_level, show
from tailrace._pooling.pooler import with_scored_tokens
from tailrace._pooling.recipe import read_recipe
from tailrace.cli import model_flags
from tailrace.text.template_config import ChatTemplateConfig, choose_template
from tailrace.text.templates import MODELS
from tailrace.text.vocabulary import load_vocabulary
from tailrace.vision.processors import check_processor

_UNITS = {"": 10**9, "g": 10**9, "gb": 10**9, "gib": 2**30, "mb": 10**6, "mib": 2**20}
_FORMATS = {
    "hf": "unquantised",
    "awq": "4-bit AWQ",
    "gptq": "4-bit GPTQ",
    "compressed-tensors": "4-bit compressed-tensors",
    "fp8": "FP8",
    "mxfp4": "MXFP4",
    "nvfp4": "NVFP4",
    "int8": "int8",
}


def size(text: str) -> int:
    parts = re.fullmatch(r"(\d{1,7}(?:\.\d+)?) ?([a-z]*)", text.lower())
    if not parts or parts[2] not in _UNITS or float(parts[1]) * _UNITS[parts[2]] < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 24GB or 23034MiB")
    return int(float(parts[1]) * _UNITS[parts[2]])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_flags.add_arguments(parser)
    parser.add_argument(
        "--gpu-memory",
        "--card-memory",
        type=size,
        default=0,
        metavar="SIZE",
        help="plan for GPUs of this size, such as 24GB, instead",
    )


def main(arguments: argparse.Namespace) -> int:
    set_level(arguments.log_level)
    config = model_flags.engine_config(arguments)
    if arguments.gpu_memory and config.device == "cpu":
        raise _core.InvalidArgumentError("--gpu-memory plans for GPUs, but --device is cpu; remove one of them")
    if config.nnodes > 1 and not arguments.gpu_memory:
        raise _core.InvalidArgumentError("the other nodes' memory cannot be seen from here; add --gpu-memory")
    options = engine_options(config, model_flags.speculative_config(arguments), weights=False)
    if config.nnodes > 1:
        options.nnodes, options.node_rank, options.dist_init_addr, options.devices = 1, 0, "", []
    folder = _folder(arguments)
    if recipe := read_recipe(folder, config):
        found = _core.inspect_pooling(str(folder), options, with_scored_tokens(folder, recipe), arguments.gpu_memory)
    else:
        found = _core.inspect(str(folder), options, arguments.gpu_memory)
    problems = _grouped(found.problems)
    template = _template(folder, model_flags.template_config(arguments), found, problems)
    if not (found.problems or config.language_model_only):
        try:
            check_processor(folder)
        except _core.CheckpointError as error:
            problems.append(str(error))

    lines = [f"model: {folder}", f"family: {' '.join(filter(None, (found.family, found.variant))) or 'unknown'}"]
    if found.model_format:
        lines += [f"format: {_FORMATS[found.model_format]}, {found.dtype}", f"context: {found.context_limit} tokens"]
    lines.append(f"gives: {recipe.gives}" if recipe else f"template: {template}")
    if found.ranks and not recipe:
        drafter = f"; the drafter is {_bytes(found.drafter_bytes)} of rank 0's weights" * bool(found.drafter_bytes)
        lines.append(f"speculation: {found.speculation or 'none'}{drafter}")
    lines += _plan(found, estimated=bool(arguments.gpu_memory))
    lines += [f"problems: {len(problems) or 'none'}", *(f"- {problem}" for problem in problems)]
    show("\n".join(lines))
    return int(bool(problems or found.misfit))


def _folder(arguments: argparse.Namespace) -> Path:
    """Of a Hub model only the small files are fetched, so its weights must be in the cache already."""
    name = arguments.model_path
    return model_folder(name, weights=False, download_dir=arguments.download_dir, revision=arguments.revision)


def _grouped(problems: list[str]) -> list[str]:
    """One line for a fault that every layer repeats."""
    kinds: dict[str, list[str]] = {}
    for problem in problems:
        file, mark, rest = problem.partition("tensor `")
        kinds.setdefault(re.sub(r"\.\d+\.", ".", rest) if mark else file, []).append(problem)
    return [
        first + f" The same goes for {len(others)} more layer{'s' * (len(others) > 1)}." * bool(others)
        for first, *others in kinds.values()
    ]


def _template(folder: Path, config: ChatTemplateConfig | None, found: _core.Inspection, problems: list[str]) -> str:
    try:
        vocabulary = load_vocabulary(folder)
        if found.problems:  # The choice depends on the variant, which the tensors tell.
            return "unknown"
        template = choose_template(config, found.family, vocabulary, found.variant)
    except _core.TailraceError as error:
        problems.append(str(error))
        return "unknown"
    name = next((name for name, kind in MODELS.module_dict.items() if kind is type(template)), "hf")
    return {"hf": "hf (the checkpoint's own Jinja)", "base": "base (prompts go as they are)"}.get(name, name)


def _bytes(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _plan(found: _core.Inspection, estimated: bool) -> list[str]:
    about = "about " * estimated
    lines = []
    for index, rank in enumerate(found.ranks):
        line = (
            f"rank {index}: {rank.device}, {about}{_bytes(rank.free_bytes)} free; weights {_bytes(rank.weight_bytes)}"
        )
        if not found.misfit:
            line += f", a step's buffers {about}{_bytes(rank.step_bytes)}"
        if found.cache_tokens:
            line += f", KV cache {about}{_bytes(rank.cache_bytes)}"
        lines.append(line)
    if found.misfit:
        lines.append(f"fits: no. {found.misfit}")
    elif found.ranks:
        lines += [f"KV tokens: {about}{found.cache_tokens}"] * bool(found.cache_tokens)
        if found.host_cache_tokens:
            lines.append(f"host cache: {_bytes(found.host_cache_bytes)}, {found.host_cache_tokens} tokens")
        lines += [f"session_len: {found.session_len}", f"max_batch_size: {found.max_batch_size}", "fits: yes"]
    if estimated and found.ranks:
        lines.append(
            "note: The weights are exact. The free memory and a step's buffers are estimates, and so is all that "
            "follows from them; allow 1 GB a GPU either way."
        )
    return lines + [f"note: {note}" for note in found.notes]
