"""`tailrace serve`: the HTTP server, its replicas, the proxy, and a console that talks to any of them."""

import argparse
import dataclasses
import functools
import os
import socket
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tailrace._core import InvalidArgumentError, TailraceError
from tailrace._loading.hub import adapter_folders, drafter_folder, model_folder
from tailrace._log import FORMATS, LEVELS, logger, notice, set_level, use_format
from tailrace._options import integer
from tailrace.cli import chat, gradio, key_flags, model_flags
from tailrace.server.api_client import APIClient
from tailrace.server.log_stream import never_block
from tailrace.server.settings import ServerSettings

# Each sets the field of ServerSettings that has its name.
_SERVER_FLAGS: dict[str, dict[str, Any]] = {
    "--server-name": {"metavar": "HOST", "help": "the address to listen on; default: 127.0.0.1"},
    "--server-port": {"type": int, "metavar": "PORT", "help": "default: 23333; 0 takes any free port"},
    "--model-name": {
        "dest": "served_name",
        "nargs": "+",
        "metavar": "NAME",
        "help": "what clients may call the model; default: MODEL",
    },
    "--root-path": {"metavar": "PATH", "help": "the prefix under which a reverse proxy shows the server, such as /llm"},
    "--ssl": {"action": "store_true", "help": "serve HTTPS, with the files in SSL_CERTFILE and SSL_KEYFILE"},
    "--allowed-hosts": {"nargs": "+", "metavar": "NAME", "help": "answer to these names, as behind a reverse proxy"},
    "--trusted-proxies": {"nargs": "+", "metavar": "NETWORK", "help": "believe X-Forwarded-For from these addresses"},
    "--allow-origins": {"nargs": "+", "metavar": "ORIGIN", "help": "the web pages that may call (CORS); default: none"},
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
    "--log-format": {"choices": FORMATS, "help": "default: text"},
    "--otlp-traces-endpoint": {"metavar": "URL", "help": "send OpenTelemetry traces to this collector, over HTTP"},
    "--enable-metrics": {"action": "store_false", "dest": "disable_metrics", "help": argparse.SUPPRESS},
    "--proxy-url": {"metavar": "URL", "help": "join this `serve proxy`"},
    "--allow-terminate-by-client": {"action": "store_true", "help": "let GET /terminate stop the server"},
    "--qos-config-path": {"help": argparse.SUPPRESS},
    "--enable-abort-handling": {"action": "store_true", "help": "let POST /abort_request end a key's own requests"},
    "--enable-training-routes": {"action": "store_true", "help": "let the first key sleep, wake and change the model"},
    "--enable-adapter-routes": {"action": "store_true", "help": "let the first key load and unload adapters"},
    "--allowed-weight-folders": {"nargs": "+", "metavar": "FOLDER", "help": "those routes may read under these"},
}
_REPLICA_FLAGS: dict[str, dict[str, Any]] = {
    "--replicas": {"type": int, "metavar": "N", "help": "serve this many copies of the model, on Ray Serve"},
    "--max-replicas": {"type": int, "metavar": "N", "help": "let Ray add copies under load, up to this many"},
    "--requests-per-replica": {"type": int, "metavar": "N", "help": "Ray's aim; default: 64 on GPUs, 4 on CPUs"},
    "--ray-address": {"metavar": "ADDRESS", "help": "an existing Ray cluster; default: start one here"},
}
_PROXY_SHARES = (
    "--server-name",
    "--root-path",
    "--ssl",
    "--allowed-hosts",
    "--trusted-proxies",
    "--drain-seconds",
    "--disable-metrics",
    "--log-format",
    "--otlp-traces-endpoint",
)
_CORS_FLAGS = ("--allow-origins", "--allow-methods", "--allow-headers", "--allow-credentials")
# They serve only to split prefill from decode.
_DISAGGREGATION_FLAGS: dict[str, dict[str, Any]] = {
    "--migration-protocol": {},
    "--link-type": {},
    "--dummy-prefill": {"action": "store_true"},
    "--disable-gdr": {"action": "store_true"},
}


class _Parser(argparse.ArgumentParser):
    """What `--config` holds becomes the defaults, so the command line wins."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, rest = super().parse_known_args(args, namespace)
        if (file := getattr(arguments, "config", None)) is not None:
            from tailrace.cli import config_file

            values = config_file.read(file, self)
            # --api-keys would add to its default, where it must replace it.
            left = [dest for dest in values if getattr(arguments, dest) == self.get_default(dest)]
            self.set_defaults(**{dest: values[dest] for dest in left})
            arguments, rest = super().parse_known_args(args, namespace)
        if "model_path" in arguments and arguments.model_path is None:
            # In `--model-name NAME MODEL`, the flag has taken both words.
            if len(arguments.served_name or ()) < 2 or arguments.served_name is self.get_default("served_name"):
                self.error("give MODEL, on the command line or as `model` in the file of --config")
            arguments.model_path = arguments.served_name.pop()
        return arguments, rest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, parser_class=_Parser)
    summary = "answer OpenAI's, Anthropic's and LMDeploy's protocols"
    server = commands.add_parser("api_server", help=summary, description=summary, conflict_handler="resolve")
    model_flags.add_arguments(server, needs_model=False)
    group = server.add_argument_group("server")
    opens = parser.prog.startswith("lmdeploy")
    _add_server_flags(group, _SERVER_FLAGS, opens)
    group = server.add_argument_group("replicas")
    for flag, settings in _REPLICA_FLAGS.items():
        group.add_argument(flag, **settings)
    group.add_argument("--dp", type=int, metavar="N", help="LMDeploy's name for --replicas; 1 is a single server")
    server.set_defaults(key_opens=opens, model_name=None, action=_api_server)
    gradio.add_command(commands, server)

    summary = "share requests among the servers that join"
    proxy = commands.add_parser("proxy", help=summary, description=summary)
    _add_server_flags(proxy, (*_PROXY_SHARES, *_CORS_FLAGS), opens)
    _add_proxy_arguments(proxy)
    proxy.set_defaults(key_opens=opens, action=_proxy)

    summary = "talk to a running server"
    client = commands.add_parser("api_client", help=summary, description=summary)
    client.add_argument("api_server_url", metavar="URL")
    key_flags.add_to_client(client)
    client.add_argument("--model", help="an adapter, or one of a proxy's models")
    client.add_argument("--session-id", type=int, help="continue this conversation, and keep it; default: a new one")
    client.set_defaults(action=_api_client)


def _add_server_flags(parser: "argparse._ActionsContainer", flags: Iterable[str], key_opens: bool) -> None:
    parser.add_argument("--config", metavar="FILE", help="more flags, in YAML; the command line wins")
    for flag in flags:
        action = parser.add_argument(flag, default=None, **_SERVER_FLAGS[flag])
        if flag == "--server-name" and key_opens:
            action.help = f"{action.help}, or with a key 0.0.0.0"
    key_flags.add_to_server(parser)


def _add_proxy_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-nodes-from", nargs="+", metavar="NETWORK", help="who else may join, if there is no key"
    )
    parser.add_argument("--server-port", type=int, default=8000, metavar="PORT", help="default: 8000")
    strategies = ("min_expected_latency", "random", "min_observed_latency")
    parser.add_argument("--routing-strategy", "--strategy", choices=strategies, default=strategies[0])
    parser.add_argument("--disable-cache-status", action="store_true", help="forget the nodes at a restart")
    parser.add_argument("--log-level", type=str.upper, choices=LEVELS, default="WARNING", metavar="LEVEL")
    parser.add_argument("--serving-strategy", default="Hybrid", help=argparse.SUPPRESS)
    for flag, settings in _DISAGGREGATION_FLAGS.items():
        parser.add_argument(flag, dest=flag, help=argparse.SUPPRESS, **settings)


def main(arguments: argparse.Namespace) -> int:
    status: int = arguments.action(arguments)
    return status


def _given(arguments: argparse.Namespace, kind: Any) -> dict[str, Any]:
    values = {field.name: getattr(arguments, field.name, None) for field in dataclasses.fields(kind)}
    return {name: value for name, value in values.items() if value is not None}


def server_settings(arguments: argparse.Namespace) -> ServerSettings:
    given: dict[str, Any] = _given(arguments, ServerSettings) | {"api_keys": key_flags.keys(arguments)}
    if arguments.key_opens and given["api_keys"]:
        given.setdefault("server_name", "0.0.0.0")
    return ServerSettings(**given)


def _start_log(arguments: argparse.Namespace) -> None:
    never_block()
    set_level(arguments.log_level)
    use_format(arguments.log_format or ServerSettings.log_format)


def _dp_as_replicas(arguments: argparse.Namespace) -> None:
    """Scripts pass `--dp 1` by habit, and that must not need Ray."""
    count, arguments.dp = arguments.dp, None
    if count is None:
        return
    integer(1).check("--dp", count)
    if count > 1 and (arguments.ep or 1) > 1:
        raise InvalidArgumentError(
            "with --ep, LMDeploy's --dp makes attention data parallel, which Tailrace lacks; remove --dp, or use "
            "--replicas for servers that have --ep devices each"
        )
    if arguments.replicas not in (None, count):
        raise InvalidArgumentError(f"--dp is {count} and --replicas is {arguments.replicas}; give one of them")
    if count > 1:
        arguments.replicas = count


def _api_server(arguments: argparse.Namespace) -> int:
    from tailrace._http.listening import listen

    _start_log(arguments)
    settings = server_settings(arguments)
    _dp_as_replicas(arguments)
    has_replicas = any(getattr(arguments, flag[2:].replace("-", "_")) is not None for flag in _REPLICA_FLAGS)
    if arguments.node_rank and not has_replicas:
        model_flags.open_pipeline(arguments)  # It serves nothing, and ends the process.
    with listen(settings) as listener:
        gradio.tell_address(arguments, listener, settings)
        if has_replicas:
            _replicas(arguments, listener, settings)
        else:
            from tailrace.server.running import run

            run(listener, settings, functools.partial(model_flags.open_pipeline, arguments))
    return 0


def _replicas(arguments: argparse.Namespace, listener: socket.socket, settings: ServerSettings) -> None:
    from tailrace.proxy import replicas
    from tailrace.server.loading import LoadingServer

    wanted = replicas.ReplicaSettings(**_given(arguments, replicas.ReplicaSettings))
    config = model_flags.engine_config(arguments)
    speculation = model_flags.speculative_config(arguments)
    replicas.check(wanted, config, settings)
    name = arguments.model_path
    settings.served_name = settings.served_names() or name
    if adapters := config.adapters:
        config.adapters = {
            adapter: Path(at).absolute() if Path(at).exists() else at for adapter, at in adapters.items()
        }
    if (drafter := arguments.speculative_draft_model) and Path(drafter).exists():
        arguments.speculative_draft_model = Path(drafter).absolute()
    with LoadingServer(listener, settings) as loading:
        if wanted.ray_address is None:  # Fetched once, here, where its progress shows.
            arguments.model_path = model_folder(
                name, weights=True, download_dir=config.download_dir, revision=config.revision
            )
            adapter_folders(config.adapters, config.download_dir)
            drafter_folder(speculation, config.download_dir)
        elif Path(name).exists():  # A cluster's workers start in another folder.
            arguments.model_path = Path(name).absolute()
        opener = functools.partial(model_flags.open_pipeline, arguments)
        replicas.run(listener, settings, wanted, config, opener, loading)


def _proxy(arguments: argparse.Namespace) -> int:
    from tailrace._http.listening import listen

    _start_log(arguments)
    settings = server_settings(arguments)
    if arguments.serving_strategy != "Hybrid":
        raise InvalidArgumentError(
            f"--serving-strategy is {arguments.serving_strategy}; set it to Hybrid, as Tailrace prefills and decodes "
            "on the same server"
        )
    if idle := [flag for flag in _DISAGGREGATION_FLAGS if getattr(arguments, flag)]:
        notice(f"these options have no effect under --serving-strategy Hybrid: {', '.join(idle)}")
    with listen(settings) as listener:
        from tailrace.proxy.running import run

        run(listener, settings, arguments.routing_strategy, remembers=not arguments.disable_cache_status)
    return 0


def _api_client(arguments: argparse.Namespace) -> int:
    client = APIClient(arguments.api_server_url, key_flags.client_key(arguments))
    own_id = int.from_bytes(os.urandom(6), "little")
    client.end_session(own_id)  # Nobody has that id, so this only tries the address and the key.
    if arguments.session_id is not None:
        return _converse(client, arguments.session_id, arguments.model)
    try:
        return _converse(client, own_id, arguments.model)
    finally:
        client.end_session(own_id)


def _converse(client: APIClient, session_id: int, model: str | None) -> int:
    interactive = sys.stdin.isatty()
    failed = False
    for message in chat.messages(interactive):
        if message == "exit":
            break
        try:
            if message == "end":
                client.end_session(session_id)
                continue
            for text, _, _ in client.chat(message, session_id, stream=True, model=model):
                print(text, end="", flush=True)
            print(flush=True)
        except TailraceError as error:
            logger.error("%s", error)
            if "history is gone" in str(error):
                notice("type `end` to start a new conversation")
            failed = True
    return int(failed and not interactive)
