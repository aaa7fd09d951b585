"""The server's socket, opened and checked before the model loads."""

import contextlib
import errno
import ipaddress
import os
import socket
import ssl

from tailrace._core import InvalidArgumentError
from tailrace._log import logger
from tailrace.server.settings import ServerSettings

BACKLOG = 4096


def listen(settings: ServerSettings) -> socket.socket:
    """Whoever connects during the load waits for it to end."""
    host, port = settings.server_name, settings.server_port
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise InvalidArgumentError(
                f"port {port} on {host} is in use; stop what holds it, or choose another with --server-port"
            ) from None
        raise InvalidArgumentError(
            f"cannot listen on {host}:{port}: {error}; check --server-name and --server-port"
        ) from None
    # Connections inherit this. asyncio sets it only on sockets that were made with an explicit protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket, settings: ServerSettings, host: str = "") -> str:
    host = host or settings.server_name or listener.getsockname()[0]
    return f"http{'s' * settings.ssl}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def warn_if_open(listener: socket.socket, settings: ServerSettings) -> None:
    if not settings.api_keys and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning(
            "anyone who can reach this machine can use the server; pass --api-keys, or --server-name 127.0.0.1"
        )


def tls_files() -> tuple[str, str]:
    """The certificate and its key."""
    certificate, key = os.environ.get("SSL_CERTFILE"), os.environ.get("SSL_KEYFILE")
    if not certificate or not key:
        raise InvalidArgumentError("--ssl needs the paths of two PEM files, in SSL_CERTFILE and SSL_KEYFILE")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InvalidArgumentError(
            f"SSL_CERTFILE={certificate} and SSL_KEYFILE={key} are not a certificate and its unencrypted key: {error}"
        ) from None
    return certificate, key


def allow_many_connections() -> None:
    """The usual limit of 1024 open files is fewer than a card's streams and their queue."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536) if hard < 0 else hard, hard))
