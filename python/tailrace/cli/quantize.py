"""`tailrace quantize`, and LMDeploy's `lite auto_awq` and `lite auto_gptq`."""

import argparse

from tailrace import lite
from tailrace._engine_config import DTYPES
from tailrace._log import LEVELS, notice, set_level


def truth(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither True nor False")
    return text.lower() in ("true", "1")


def add_loading_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda, or a GPU such as cuda:1")
    parser.add_argument("--threads", type=int, dest="num_threads", help="CPU threads; default: the cores allowed")
    parser.add_argument("--dtype", choices=DTYPES, default="auto", help="default: the checkpoint's own")
    parser.add_argument("--download-dir", help="where downloads are kept")
    parser.add_argument("--log-level", type=str.upper, choices=LEVELS, default="WARNING", metavar="LEVEL")
    parser.add_argument("--trust-remote-code", action="store_true", help="accepted; no checkpoint's code is ever run")


def add_arguments(parser: argparse.ArgumentParser, format: str | None = None) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint's folder, or a Hub id")
    add("--work-dir", default="./work_dir", help="the folder for the result; default: %(default)s")
    add("--overwrite", action="store_true", help="replace an earlier result there, once the new one passes its check")
    if format is None:
        add("--format", choices=("awq", "gptq"), default="awq", help="the files' layout; default: %(default)s")
    else:
        parser.set_defaults(format=format)
    add("--calib-dataset", help="a text, JSON or CSV file, or a name such as wikitext2; default: the model's own text")
    add("--calib-samples", type=int, default=64, help="0 skips calibration; default: %(default)s")
    add("--calib-seqlen", type=int, default=256, help="tokens of text in a sample; default: %(default)s")
    add("--w-bits", type=int, default=4, help="only 4")
    add("--w-group-size", type=int, default=128, help="32, 64 or 128; default: %(default)s")
    add("--w-sym", action="store_true", help="fix every zero point at 8, as GPTQ always does")
    add("--revision", help="the Hub branch, tag or commit")
    add("--batch-size", type=int, default=1, help=argparse.SUPPRESS)
    add("--search-scale", type=truth, nargs="?", const=True, help=argparse.SUPPRESS)
    add_loading_arguments(parser)


def add_lite_commands(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for format in ("awq", "gptq"):
        summary = f"write a 4-bit {format.upper()} copy of a model"
        add_arguments(commands.add_parser(f"auto_{format}", help=summary, description=summary), format)


def main(arguments: argparse.Namespace) -> int:
    keywords = dict(vars(arguments))
    del keywords["main"]
    set_level(keywords.pop("log_level"))
    try:
        lite._run(**keywords)
    except KeyboardInterrupt:
        notice("interrupted; the same command resumes after the last finished layer")
        raise
    return 0
