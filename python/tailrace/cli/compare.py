"""`tailrace compare`: how far one checkpoint's predictions are from another's."""

import argparse

from tailrace._loading.hub import model_folder
from tailrace._log import set_level, show
from tailrace._options import integer
from tailrace.cli.quantize import add_loading_arguments
from tailrace.lite._comparison_size import LENGTH, SAMPLES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("first", metavar="A", help="the original: a checkpoint's folder, or a Hub id")
    parser.add_argument("second", metavar="B", help="the checkpoint to judge")
    parser.add_argument(
        "--dataset", help="a text, JSON or CSV file, or a name such as wikitext2; default: A's own text"
    )
    parser.add_argument("--samples", type=int, default=SAMPLES, help="default: %(default)s")
    parser.add_argument("--seqlen", type=int, default=LENGTH, help="tokens of text in a sample; default: %(default)s")
    add_loading_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    # Imported here, since every command imports this module for its flags.
    from tailrace.lite._comparison import compare
    from tailrace.lite._running import Hardware

    set_level(arguments.log_level)
    integer(1).check("--samples", arguments.samples)
    integer(2).check("--seqlen", arguments.seqlen)
    hardware = Hardware.named(arguments.device, arguments.num_threads)
    first, second = (
        model_folder(name, weights=True, download_dir=arguments.download_dir)
        for name in (arguments.first, arguments.second)
    )
    dtypes = arguments.dtype, arguments.dtype
    show(compare(first, second, hardware, arguments.dataset, arguments.samples, arguments.seqlen, dtypes))
    return 0
