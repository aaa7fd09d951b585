"""`--proxy-url`: a server adds itself to a proxy, and takes itself off when it stops."""

import asyncio
import contextlib
import json
import socket
import urllib.parse

from tailrace._log import logger, notice
from tailrace.server import listening
from tailrace.server.settings import ServerSettings
from tailrace.server.upstream import Reply, Upstream, bearer

_RETRY_SECONDS = 2
_PATIENCE_SECONDS = 5


class Membership:
    def __init__(self, proxy_url: str, settings: ServerSettings) -> None:
        self._proxy_url, self._proxy, self._settings = proxy_url, Upstream(proxy_url), settings
        self._own_url = ""

    async def join(self, listener: socket.socket, model: str) -> None:
        """Keeps trying, as the proxy may start later."""
        said = ""
        while True:
            try:
                url = await asyncio.to_thread(self._url_for_proxy, listener)
                status, body = await self._post(b"/nodes/add", url=url, status={"models": [model], "role": 1})
                if status == 200:
                    self._own_url = url
                    notice(f"joined the proxy at {self._proxy_url} as {url}")
                    return
                problem = f"it gives {status}, {body[:300].decode(errors='replace')}"
                problem += ". Put the proxy's key first in --api-keys" * (status == 401)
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
        if listener.getsockname()[0] not in ("0.0.0.0", "::"):
            return listening.url_of(listener, self._settings)
        with socket.socket(listener.family, socket.SOCK_DGRAM) as probe:
            probe.connect((urllib.parse.urlsplit(self._proxy_url).hostname, 1))  # Sends nothing.
            return listening.url_of(listener, self._settings, probe.getsockname()[0])

    async def _post(self, path: bytes, **fields: object) -> Reply:
        headers = [(b"content-type", b"application/json"), *bearer(self._settings.api_keys)]
        return await self._proxy.fetch("POST", path, headers, _PATIENCE_SECONDS, json.dumps(fields).encode())
