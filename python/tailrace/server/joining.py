"""`--proxy-url`: a server adds itself to a proxy, and takes itself off when it stops."""

import asyncio
import contextlib
import ipaddress
import json
import socket

from tailrace._http import listening
from tailrace._http.upstream import Reply, Upstream, bearer
from tailrace._log import logger, notice
from tailrace.server.settings import ServerSettings

_RETRY_SECONDS = 2
_PATIENCE_SECONDS = 5


class Membership:
    def __init__(self, proxy_url: str, settings: ServerSettings) -> None:
        self._proxy_url, self._proxy, self._settings = proxy_url, Upstream(proxy_url), settings
        self._own_url = ""

    async def join(self, listener: socket.socket, models: list[str]) -> None:
        """Keeps trying, as the proxy may start later."""
        said = ""
        while True:
            try:
                url = await asyncio.to_thread(self._url_for_proxy, listener)
                status, body = await self._post(b"/nodes/add", url=url, status={"models": models, "role": 1})
                if status == 200:
                    self._own_url = url
                    notice(f"joined the proxy at {self._proxy_url} as {url}")
                    return
                problem = f"it gives {status}, {body[:400].decode(errors='replace')}"
                problem += ". Put the proxy's first key first in --api-keys" * (status == 401 or b"first key" in body)
            except OSError as error:
                problem = str(error)
            if problem != said:
                logger.warning("cannot join the proxy at %s yet, and will keep trying: %s", self._proxy_url, problem)
                said = problem
            await asyncio.sleep(_RETRY_SECONDS)

    async def leave(self) -> None:
        if self._own_url:
            with contextlib.suppress(OSError):  # Its health checks will tell it.
                await self._post(b"/nodes/remove", url=self._own_url)

    def _url_for_proxy(self, listener: socket.socket) -> str:
        """On every interface, the address to give is the one that faces the proxy."""
        bound = ipaddress.ip_address(listener.getsockname()[0])
        if bound.is_unspecified:
            return listening.url_of(listener, self._settings, self._ends(listener.family)[0])
        own = far = str(bound)
        if bound.is_loopback:
            with contextlib.suppress(OSError):  # The proxy's address may be of the other family.
                own, far = self._ends(listener.family)
        if own != far and not ipaddress.ip_address(far).is_loopback:
            raise ConnectionError(
                f"it is on another machine, and this server listens on {bound} alone; start it with --server-name {own}"
            )
        return listening.url_of(listener, self._settings)

    def _ends(self, family: int) -> tuple[str, str]:
        """This machine's address on the way to the proxy, and the proxy's."""
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((self._proxy.address.host, 1))  # Sends nothing.
            return probe.getsockname()[0], probe.getpeername()[0]

    async def _post(self, path: bytes, **fields: object) -> Reply:
        headers = [(b"content-type", b"application/json"), *bearer(self._settings.api_keys)]
        return await self._proxy.fetch("POST", path, headers, _PATIENCE_SECONDS, json.dumps(fields).encode())
