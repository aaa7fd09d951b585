"""The server's socket, opened and checked before the model loads."""

import contextlib
import errno
import ipaddress
import os
import socket
import ssl
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace._log import logger, notice
from tailrace.server.settings import ServerSettings

BACKLOG = 4096
_LOOPBACK = "127.0.0.1"
_UNSENT_BYTES = 2**17
_TCP_NOTSENT_LOWAT = 25  # Linux's number, for which conda's Python has no name.


def _address(settings: ServerSettings) -> tuple[socket.AddressFamily, Any]:
    found = socket.getaddrinfo(settings.server_name or _LOOPBACK, settings.server_port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def is_loopback(settings: ServerSettings) -> bool:
    return ipaddress.ip_address(_address(settings)[1][0]).is_loopback


def listen(settings: ServerSettings) -> socket.socket:
    host, port = settings.server_name or _LOOPBACK, settings.server_port
    try:
        family, address = _address(settings)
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
    # The kernel would otherwise hide megabytes of a reply that is not being read from the deadline on writes.
    with contextlib.suppress(OSError):
        listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _UNSENT_BYTES)
    return listener


def url_of(listener: socket.socket, settings: ServerSettings, host: str = "") -> str:
    host = host or settings.server_name or listener.getsockname()[0]
    return f"http{'s' * settings.ssl}://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def tell_who_can_connect(settings: ServerSettings) -> None:
    if settings.server_name is None:
        keys = "" if settings.api_keys else " and --api-keys"
        notice(f"only this machine can connect; to let others in, pass --server-name 0.0.0.0{keys}")
    elif not settings.api_keys and not is_loopback(settings):
        logger.warning("anyone who can reach %s can use the server, as it has no --api-keys", settings.server_name)
    if not settings.allow_origins and (settings.allow_credentials or settings.allow_methods or settings.allow_headers):
        notice("no web page is let in, so the other CORS flags have no effect until --allow-origins names one")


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
    """The usual limit of 1024 open files is fewer than a GPU's running requests and their queue."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 65536) if hard < 0 else hard, hard))
