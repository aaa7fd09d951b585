"""Who may ask: which names the server answers to, which web pages may use it, and whose word is taken for an address.

A browser lets any page send requests to any address, and a page's own name can be made to resolve to this machine.
So being on loopback keeps no page out, and these checks do.
"""

import ipaddress
import socket
import urllib.parse

from starlette.datastructures import Headers
from starlette.types import Scope

from tailrace._http import listening
from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace.server.settings import ServerSettings, canonical_origin

# They change nothing and tell no secret, so they need no key, and a link may lead to them.
PUBLIC_PATHS = ("/health", "/", "/redoc", "/openapi.json", "/chat")
_NODE_PATHS = ("/nodes/add", "/nodes/rejoin", "/nodes/remove", "/nodes/terminate", "/nodes/terminate_all")
TRAINING_PATHS = ("/sleep", "/wakeup", "/wake_up", "/update_weights", "/reset_prefix_cache")
ADAPTER_PATHS = ("/v1/load_lora_adapter", "/v1/unload_lora_adapter")
# With no key, only the machine itself may call these.
_LOCAL_PATHS = (*_NODE_PATHS, *TRAINING_PATHS, *ADAPTER_PATHS)
_RELAY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-real-ip")
_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def _address(text: str) -> _Address | None:
    try:
        address = ipaddress.ip_address(text.partition("%")[0])  # A zone may hold any text.
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _name(authority: str) -> str:
    """Less its port."""
    if _address(authority):
        return authority
    try:
        return (urllib.parse.urlsplit(f"//{authority}").hostname or authority).removesuffix(".")
    except ValueError:
        return authority


class _Networks:
    def __init__(self, words: list[str] | None) -> None:
        self._networks = [ipaddress.ip_network(word, strict=False) for word in words or ()]

    def __contains__(self, text: str) -> bool:
        address = _address(text) if self._networks else None
        return address is not None and any(address in network for network in self._networks)


class Access:
    def __init__(self, settings: ServerSettings) -> None:
        self.origins = [canonical_origin(origin) for origin in settings.allow_origins or ()]
        self._has_keys = bool(settings.api_keys)
        self._on_loopback = listening.is_loopback(settings)
        self._checks_every_host = self._on_loopback or bool(settings.allowed_hosts)
        self._named = set(map(_name, settings.allowed_hosts or ()))
        self._own_names = {"localhost", _name(settings.server_name or "localhost")}
        self._own_names |= set() if self._on_loopback else {socket.gethostname().lower()}
        self._relays, self._members = _Networks(settings.trusted_proxies), _Networks(settings.allow_nodes_from)
        self._last_good_host = ""  # Nearly every request has the same.

    def client(self, scope: Scope, headers: Headers) -> tuple[str, int]:
        """Each relay appends the address that it heard from, so only the end of the list can be believed."""
        host, port = scope.get("client") or ("-", 0)
        hops = ",".join(headers.getlist("x-forwarded-for")).split(",") if host in self._relays else []
        while hops and host in self._relays and (address := _address(_name(hops.pop().strip()))):
            host, port = str(address), 0
        return host, port

    def check(self, scope: Scope, headers: Headers) -> None:
        """All that does not depend on which key the request has."""
        path, host, origin = Exchange.of(scope).path, headers.get("host", ""), headers.get("origin")
        is_invited = origin is not None and (origin in self.origins or "*" in self.origins)
        is_control = not self._has_keys and (path in ("/terminate", "/abort_request") or path in _LOCAL_PATHS)
        # With a key to ask for, an open server has nothing to fear from a page that has taken its address.
        if self._checks_every_host or not (self._has_keys or origin is None or is_invited):
            self._check_host(host)
        if origin is None:
            is_foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site") and path not in PUBLIC_PATHS
        else:
            authority = origin.partition("://")[2]
            is_foreign = not (is_invited or authority == host.lower() != "" or _name(authority) in self._named)
        if is_foreign:
            page = f"a page of {origin[:200]}" if origin else "another site's page"
            message = f"{page} may not use this server; to allow it, name its origin in --allow-origins"
            raise HttpError(message, status=403, code="origin_not_allowed")
        if is_control:
            self._check_control(scope, headers)

    def _check_host(self, host: str) -> None:
        if host in ("", self._last_good_host):  # Every browser sends one.
            return
        name = _name(host)
        if address := _address(name):
            # LMDeploy's manual has clients call 0.0.0.0, which reaches this machine alone.
            is_ours = address.is_loopback or address.is_unspecified or not self._on_loopback
        else:
            is_ours = name in self._own_names or name.endswith(".localhost")
        if not (is_ours or name in self._named or "*" in self._named):
            raise HttpError(
                f"this server does not answer to the Host {name[:200]!r}; behind a reverse proxy or a tunnel, add that "
                "name to --allowed-hosts",
                status=403,
                code="host_not_allowed",
            )
        self._last_good_host = host

    def _check_control(self, scope: Scope, headers: Headers) -> None:
        """With no key. Over plain HTTP, nothing but User-Agent need tell that a GET came from a page."""
        path = Exchange.of(scope).path
        is_browser = headers.get("user-agent", "").startswith("Mozilla/")
        if is_browser or any(name in headers for name in ("origin", "referer", "sec-fetch-site")):
            message = f"a browser may call {path} only with a key; use curl, or pass --api-keys"
            raise HttpError(message, status=403, code="origin_not_allowed")
        if path not in _LOCAL_PATHS:
            return
        peer, own = (_address((scope.get(end) or ("",))[0]) for end in ("client", "server"))
        is_relayed = any(name in headers for name in _RELAY_HEADERS)
        is_local = peer is not None and (peer.is_loopback or peer == own) and not is_relayed
        if not is_local and path not in _NODE_PATHS:
            message = f"with no key, only the server's own machine may call {path}; pass --api-keys, and send the first"
            raise HttpError(message, status=403, code="address_not_allowed")
        if not is_local and self.client(scope, headers)[0] not in self._members:
            raise HttpError(
                "a node receives other people's prompts, so with no key only the proxy's own machine may change the "
                "nodes; give the proxy and its servers --api-keys, or give the proxy --allow-nodes-from NETWORK",
                status=403,
                code="address_not_allowed",
            )
