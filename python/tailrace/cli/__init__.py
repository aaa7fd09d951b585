"""The `tailrace` command, which `lmdeploy` is another name for."""

import argparse
import os
import sys
from typing import NoReturn

from tailrace._core import TailraceError
from tailrace._log import logger
from tailrace._version import __version__
from tailrace.cli import chat, check_env
from tailrace.text.templates import MODELS

# LMDeploy's other commands, and what to say of them.
_LACKING = {
    "serve": "this release of Tailrace has no server; `chat` and the Python pipeline run models",
    "lite": "this release of Tailrace has no quantiser; it runs AWQ checkpoints made elsewhere",
    "convert": "Tailrace runs published checkpoints as they are; give `chat` or `pipeline` the model's own folder",
}


def _list_templates(arguments: argparse.Namespace) -> int:
    print("The supported chat template names are:", *sorted(MODELS.module_dict), sep="\n")
    return 0


def _parser(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(name, description="Tailrace runs large language models, as LMDeploy does.")
    parser.add_argument("-v", "--version", action="version", version=f"tailrace {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for command, summary, module in (
        ("chat", "talk to a model, on a terminal or through a pipe", chat),
        ("check_env", "show the cards, the driver and the kernels, and why a card cannot be used", check_env),
    ):
        subparser = commands.add_parser(command, help=summary, description=summary)
        module.add_arguments(subparser)
        subparser.set_defaults(main=module.main)
    commands.add_parser("list", help="list the chat templates").set_defaults(main=_list_templates)
    return parser


def _with_hyphens(word: str) -> str:
    """LMDeploy takes --session_len for --session-len."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word


def _main(name: str, words: list[str]) -> int:
    if real := check_env.real_lmdeploy():
        logger.warning(
            "LMDeploy itself is installed in %s, so `import lmdeploy` and the `lmdeploy` command run it, not Tailrace. "
            "To switch, run `pip uninstall lmdeploy` and install Tailrace again, or import `tailrace`",
            real,
        )
    if words and words[0] in _LACKING:
        logger.error("`%s %s` is not available: %s", name, words[0], _LACKING[words[0]])
        return 2
    parser = _parser(name)
    arguments = parser.parse_args(list(map(_with_hyphens, words)))
    if "main" not in arguments:
        parser.print_help()
        return 0
    status: int = arguments.main(arguments)
    sys.stdout.flush()
    return status


def run(name: str = "tailrace") -> NoReturn:
    try:
        sys.exit(_main(name, sys.argv[1:]))
    except TailraceError as error:
        sys.exit(f"{name}: error: {error}")
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
