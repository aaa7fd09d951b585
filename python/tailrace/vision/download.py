"""Fetches a file over HTTP. For a stranger, each hop's address is checked, and that address is the one dialled."""

import contextlib
import functools
import ipaddress
import math
import os
import socket
import ssl
import threading
from typing import Any

import httpx

from tailrace._version import __version__
from tailrace.vision.sources import ImageError, ImagePolicy, Medium, check_size

_MOST_REDIRECTS = 5
_TIMEOUT_VARIABLES = ("LMDEPLOY_IMAGE_FETCH_TIMEOUT", "LMDEPLOY_FETCH_TIMEOUT")
_USUAL_TIMEOUT = 10.0
_TIMEOUTS_IN_ALL = 6
_HEADERS = {"User-Agent": f"tailrace/{__version__}", "Accept-Encoding": "identity"}
_GLOBAL_UNICAST = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if inner := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(str(inner))
        return address in _GLOBAL_UNICAST and address.is_global
    return address.is_global and not address.is_multicast


def resolve(host: str) -> list[str]:
    return list(dict.fromkeys(str(entry[4][0]) for entry in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)))


def download(url: str, policy: ImagePolicy) -> bytes:
    timeout = _timeout()
    too_slow = f"the download timed out, as it may take {timeout * _TIMEOUTS_IN_ALL:g} s and pause for {timeout:g} s"
    with contextlib.closing(_Deadline(timeout * _TIMEOUTS_IN_ALL)) as deadline:
        try:
            data = _follow(httpx.URL(url), policy, timeout, deadline)
        except ImageError:
            raise
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, OverflowError) as error:
            if not (deadline.passed or isinstance(error, httpx.TimeoutException)):
                raise ImageError(f"the download failed: {error or type(error).__name__}") from error
        else:
            if not deadline.passed:
                return data
    raise ImageError(f"{too_slow}; {_TIMEOUT_VARIABLES[0]} sets the pause")


def _timeout() -> float:
    for name in _TIMEOUT_VARIABLES:
        if text := os.environ.get(name):
            with contextlib.suppress(ValueError):
                if 0 < float(text) < math.inf:
                    return min(float(text), 86400)
            raise ImageError(f"{name} is {text!r}; set it to a number of seconds")
    return _USUAL_TIMEOUT


class _Deadline:
    """Cuts the connections, as a server that sends a byte now and then never trips a read's timeout."""

    def __init__(self, seconds: float) -> None:
        self.passed = False
        self._sockets: list[socket.socket] = []
        self._timer = threading.Timer(seconds, self._cut)
        self._timer.daemon = True
        self._timer.start()

    def trace(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith("connect_tcp.complete"):
            self._sockets.append(details["return_value"].get_extra_info("socket").dup())
        if self.passed and event.endswith(".started") and "close" not in event:
            raise TimeoutError

    def _cut(self) -> None:
        self.passed = True
        for connection in self._sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._timer.cancel()
        self._timer.join()
        for connection in self._sockets:
            connection.close()


def _follow(url: httpx.URL, policy: ImagePolicy, timeout: float, deadline: _Deadline) -> bytes:
    headers = _HEADERS | {"Accept": f"{policy.medium}/*, */*;q=0.5"}
    for _ in range(_MOST_REDIRECTS + 1):
        addresses = _addresses_to_dial(url, policy)
        # A proxy would look the name up again.
        client = httpx.Client(verify=_tls(), timeout=timeout, headers=headers, trust_env=not addresses)
        with client, contextlib.closing(_get(client, url, addresses, deadline)) as response:
            if not response.has_redirect_location:
                return _body(response, policy.medium)
            url = url.join(response.headers["location"])
    raise ImageError(f"it redirects more than {_MOST_REDIRECTS} times; give the {policy.medium}'s own URL")


@functools.cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def _addresses_to_dial(url: httpx.URL, policy: ImagePolicy) -> list[str]:
    """None need be named for a host that is allowed wherever it is."""
    if url.scheme not in ("http", "https") or not url.host:
        raise ImageError("it does not lead to an http or https URL with a host")
    host = url.raw_host.decode()
    if policy.domains:
        if not {host.rstrip("."), url.host.rstrip(".")} & {domain.lower().rstrip(".") for domain in policy.domains}:
            raise ImageError(f"the host {host} is not among the allowed media domains; send a data URL")
        return []
    if policy.trusted:
        return []
    addresses = resolve(host)
    if not addresses or not all(map(is_public, addresses)):
        raise ImageError(f"the host {host} is not public; send a data URL, or have the operator allow its domain")
    return addresses


def _get(client: httpx.Client, url: httpx.URL, addresses: list[str], deadline: _Deadline) -> httpx.Response:
    def send(target: httpx.URL, **extensions: str) -> httpx.Response:
        headers = {"Host": url.netloc.decode()}
        request = client.build_request(
            "GET", target, headers=headers, extensions={"trace": deadline.trace} | extensions
        )
        return client.send(request, stream=True)

    if not addresses:
        return send(url)
    name = url.raw_host.decode()  # The certificate must still be this name's.
    for address in addresses[:-1]:
        with contextlib.suppress(httpx.ConnectError, httpx.ConnectTimeout):
            return send(url.copy_with(host=address), sni_hostname=name)
    return send(url.copy_with(host=addresses[-1]), sni_hostname=name)


def _body(response: httpx.Response, medium: Medium) -> bytes:
    if not response.is_success:
        raise ImageError(
            f"the server answered {response.status_code} {httpx.codes.get_reason_phrase(response.status_code)}"
        )
    # Other encodings, and several together, can swell without bound before a chunk is counted.
    if (encoding := response.headers.get("content-encoding", "").lower()) not in ("", "identity", "gzip"):
        raise ImageError(f"the server sent it in the encoding {encoding[:40]!r}, which was not asked for")
    check_size(int(response.headers.get("content-length", 0)), medium)
    body = bytearray()
    for chunk in response.iter_bytes():
        body += chunk
        check_size(len(body), medium)
    return bytes(body)
