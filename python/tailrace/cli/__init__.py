"""The `tailrace` command, which `lmdeploy` is another name for."""

import argparse
import json
import os
import sys
from typing import Any, NoReturn

from tailrace._core import TailraceError
from tailrace._log import is_json, logger
from tailrace._version import __version__
from tailrace.cli import bench, chat, check_env, compare, inspect, quantize, run_script, serve
from tailrace.text.templates import MODELS

# LMDeploy's other commands, and what to say of them.
_LACKING = {
    "lite calibrate": "`lite auto_awq` calibrates by itself, and needs no file of statistics",
    "lite smooth_quant": "Tailrace runs such checkpoints but does not write them; use `lite auto_awq`",
    "lite kv_qparams": "`--quant-policy 8` or `4` scales each token as it is cached, and needs no statistics",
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
        ("serve", "run the HTTP server, or talk to one", serve),
        ("quantize", "write a 4-bit copy of a model, and check it", quantize),
        ("compare", "show how far one checkpoint's predictions are from another's", compare),
        ("bench", "time a running server", bench),
        ("inspect", "show a model's family, problems and memory plan, from its headers alone", inspect),
        ("check_env", "show the GPUs, the driver and the kernels, and why a GPU cannot be used", check_env),
    ):
        subparser = commands.add_parser(command, help=summary, description=summary)
        module.add_arguments(subparser)
        subparser.set_defaults(main=module.main)
    script = commands.add_parser("run", help=run_script.SUMMARY, description=run_script.SUMMARY)
    script.add_argument("script", nargs="+", metavar="WORD", help="the script and its arguments")
    lite = commands.add_parser("lite", help="LMDeploy's names for quantize")
    quantize.add_lite_commands(lite)
    lite.set_defaults(main=quantize.main)
    commands.add_parser("list", help="list the chat templates").set_defaults(main=_list_templates)
    return parser


def _as_parsed(words: list[str]) -> list[str]:
    """LMDeploy takes --session_len for --session-len, and `--hf-overrides.a.b 1` for the JSON {"a": {"b": 1}}."""
    parsed: list[str] = []
    nested: dict[str, Any] = {}
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        flag, *keys = name.split(".")
        flag = flag.replace("_", "-")
        if not word.startswith("--"):
            parsed.append(word)
        elif keys:
            _put(nested, [flag, *keys], value if equals else next(rest, ""))
        else:
            parsed.append(flag + equals + value)
    return parsed + [f"{flag}={json.dumps(value)}" for flag, value in nested.items()]


def _put(tree: dict[str, Any], keys: list[str], text: str) -> None:
    for key in keys[:-1]:
        if not isinstance(tree.get(key), dict):
            tree[key] = {}
        tree = tree[key]
    try:
        tree[keys[-1]] = json.loads(text)
    except ValueError:
        tree[keys[-1]] = text


def _main(name: str, words: list[str]) -> int:
    if words[:1] == ["run"] and words[1:2] not in ([], ["-h"], ["--help"]):
        run_script.main(words[1:])
    if real := check_env.real_lmdeploy():
        logger.warning(
            "LMDeploy itself is installed in %s, so `import lmdeploy` and the `lmdeploy` command run it, not Tailrace. "
            "To switch, run `pip uninstall lmdeploy` and install Tailrace again. To try us, use `tailrace run`",
            real,
        )
    for command in (" ".join(words[:1]), " ".join(words[:2])):
        if command in _LACKING:
            logger.error("`%s %s` is not available: %s", name, command, _LACKING[command])
            return 2
    parser = _parser(name)
    arguments = parser.parse_args(_as_parsed(words))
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
        if is_json():
            logger.critical("%s", error)
            sys.exit(1)
        sys.exit(f"{name}: error: {error}")
    except KeyboardInterrupt:
        print(file=sys.stderr)
        sys.exit(130)
    except BrokenPipeError:
        # Python flushes standard output once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
