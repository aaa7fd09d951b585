"""`tailrace serve`: the HTTP server, and a console that talks to one."""

import argparse
import dataclasses
import functools
import sys
from typing import Any

from tailrace._core import TailraceError
from tailrace._log import logger, set_level
from tailrace.cli import chat, model_flags
from tailrace.server.api_client import APIClient
from tailrace.server.settings import ServerSettings

# Each sets the field of ServerSettings that has its name.
_SERVER_FLAGS: dict[str, dict[str, Any]] = {
    "--server-name": {"metavar": "HOST", "help": "the address to listen on; default: %(default)s"},
    "--server-port": {"type": int, "metavar": "PORT", "help": "default: 23333; 0 takes any free port"},
    "--model-name": {"dest": "served_name", "metavar": "NAME", "help": "what clients call the model; default: MODEL"},
    "--api-keys": {"nargs": "+", "metavar": "KEY", "help": "every request must then carry one of these"},
    "--ssl": {"action": "store_true", "help": "serve HTTPS, with the files in SSL_CERTFILE and SSL_KEYFILE"},
    "--allow-origins": {"nargs": "+", "metavar": "ORIGIN", "help": "for CORS; default: all"},
    "--allow-methods": {"nargs": "+", "metavar": "METHOD", "help": "for CORS; default: all"},
    "--allow-headers": {"nargs": "+", "metavar": "HEADER", "help": "for CORS; default: all"},
    "--allow-credentials": {"action": "store_true", "help": "for CORS"},
    "--allowed-media-domains": {"nargs": "+", "metavar": "HOST", "help": "fetch images from these hosts alone"},
    "--allowed-media-folders": {"nargs": "+", "metavar": "FOLDER", "help": "let requests name images under these"},
    "--max-concurrent-requests": {"type": int, "metavar": "N", "help": "further requests wait"},
    "--max-queued-requests": {"type": int, "metavar": "N", "help": "further ones are refused; default: 8192"},
    "--drain-seconds": {"type": float, "metavar": "S", "help": "how long requests get after SIGTERM; default: 30"},
    "--generation-config": {
        "metavar": "FOLDER",
        "help": "sampling defaults: auto (the model's), lmdeploy, or a folder",
    },
    "--tool-call-parser": {"metavar": "NAME", "help": "default: chosen from the chat template"},
    "--reasoning-parser": {"metavar": "NAME", "help": "default: chosen from the chat template"},
    "--disable-fastapi-docs": {"action": "store_true", "help": "serve no API documentation"},
    "--disable-metrics": {"action": "store_true", "help": "serve no /metrics"},
    "--enable-metrics": {"action": "store_false", "dest": "disable_metrics", "help": argparse.SUPPRESS},
    **{flag: {"help": argparse.SUPPRESS} for flag in ("--proxy-url", "--qos-config-path")},
    **{
        flag: {"action": "store_true", "help": argparse.SUPPRESS}
        for flag in ("--allow-terminate-by-client", "--enable-abort-handling")
    },
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    summary = "answer OpenAI's, Anthropic's and LMDeploy's protocols"
    server = commands.add_parser("api_server", help=summary, description=summary, conflict_handler="resolve")
    model_flags.add_arguments(server)
    group = server.add_argument_group("server")
    for flag, settings in _SERVER_FLAGS.items():
        group.add_argument(flag, default=None, **settings)
    as_lmdeploy = parser.prog.startswith("lmdeploy")
    server.set_defaults(server_name="0.0.0.0" if as_lmdeploy else "127.0.0.1", model_name=None, action=_api_server)

    summary = "talk to a running server"
    client = commands.add_parser("api_client", help=summary, description=summary)
    client.add_argument("api_server_url", metavar="URL")
    client.add_argument("--api-key")
    client.add_argument("--session-id", type=int, default=1, help="under which the server keeps the conversation")
    client.set_defaults(action=_api_client)


def main(arguments: argparse.Namespace) -> int:
    status: int = arguments.action(arguments)
    return status


def _api_server(arguments: argparse.Namespace) -> int:
    from tailrace.server.listening import listen

    set_level(arguments.log_level)
    given = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(ServerSettings)}
    settings = ServerSettings(**{name: value for name, value in given.items() if value is not None})
    if arguments.node_rank:
        model_flags.open_pipeline(arguments)  # It serves nothing, and ends the process.
    with listen(settings) as listener:
        from tailrace.server.running import run

        run(listener, settings, functools.partial(model_flags.open_pipeline, arguments))
    return 0


def _api_client(arguments: argparse.Namespace) -> int:
    client, session_id = APIClient(arguments.api_server_url, arguments.api_key), arguments.session_id
    client.end_session(session_id)
    interactive = sys.stdin.isatty()
    failed = False
    for message in chat.messages(interactive):
        if message == "exit":
            break
        try:
            if message == "end":
                client.end_session(session_id)
                continue
            for text, _, _ in client.chat(message, session_id, stream=True):
                print(text, end="", flush=True)
            print(flush=True)
        except TailraceError as error:
            logger.error("%s", error)
            failed = True
    client.end_session(session_id)
    return int(failed and not interactive)
