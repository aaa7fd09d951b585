"""The flags for API keys, of the servers and of their clients."""

import argparse

from tailrace.server.keys import VARIABLE, find_keys, hide_from_ps


def add_to_server(parser: "argparse._ActionsContainer") -> None:
    summary = f"every request must then carry one of these; default: those in {VARIABLE}"
    parser.add_argument("--api-keys", "--api-key", nargs="+", action="extend", metavar="KEY", help=summary)
    parser.add_argument("--api-keys-file", metavar="FILE", help="more keys, one on each line")


def add_to_client(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--api-key", dest="api_keys", nargs=1, metavar="KEY", help=f"default: the first in {VARIABLE}")
    parser.add_argument("--api-keys-file", metavar="FILE", help="send the first key in this file")


def keys(arguments: argparse.Namespace) -> list[str] | None:
    hide_from_ps(arguments.api_keys or ())
    return find_keys(arguments.api_keys, arguments.api_keys_file)


def client_key(arguments: argparse.Namespace) -> str | None:
    """A script may pass an empty key, for a server that asks for none."""
    return None if arguments.api_keys == [""] else next(iter(keys(arguments) or ()), None)
