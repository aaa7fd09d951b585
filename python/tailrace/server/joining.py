"""`--proxy-url`: a server adds itself to a proxy, rejoins if that loses it, and takes itself off when it stops."""

import asyncio
import contextlib
import ipaddress
import json
import socket
from collections.abc import Callable

from tailrace._http import listening
from tailrace._http.upstream import Reply, Upstream, bearer
from tailrace._log import logger, notice
from tailrace.server.settings import ServerSettings

_RETRY_SECONDS = 2
_HEARTBEAT_SECONDS = 5
_PATIENCE_SECONDS = 5


def _check(reply: Reply) -> None:
    if reply.status != 200:
        is_key = reply.status == 401 or b"first key" in reply.body
        fix = ". Put the proxy's first key first in --api-keys" * is_key
        raise ConnectionError(f"it gives {reply.status}, {reply.body[:400].decode(errors='replace')}{fix}")


class Membership:
    def __init__(self, proxy_url: str, settings: ServerSettings) -> None:
        self._proxy_url, self._proxy, self._settings = proxy_url, Upstream(proxy_url), settings
        self._own_url = self._last_problem = ""
        self._listed: list[str] = []  # The models, as the proxy last heard them.
        self._was_removed = False
        self._beating = asyncio.Lock()  # So that an older list never arrives after a newer one.

    async def keep(self, listener: socket.socket, models: list[str], is_well: Callable[[], bool]) -> None:
        """Runs until it is cancelled."""
        await self.join(listener, models)
        while True:
            await asyncio.sleep(_HEARTBEAT_SECONDS)
            if is_well():
                await self.beat(models)

    async def beat(self, models: list[str]) -> None:
        """One heartbeat, which also tells of a change in `models`."""
        async with self._beating:
            if self._own_url:
                self._was_removed = await self._rejoin(list(models), self._was_removed)

    async def join(self, listener: socket.socket, models: list[str]) -> None:
        """Keeps trying, as the proxy may start later."""
        while True:
            try:
                url = await asyncio.to_thread(self._url_for_proxy, listener)
                self._listed = list(models)
                _check(await self._post(b"/nodes/add", url=url, status={"models": self._listed, "role": 1}))
            except OSError as error:
                self._warn("join", error)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._own_url = url
                notice(f"joined the proxy at {self._proxy_url} as {url}")
                return

    async def _rejoin(self, models: list[str], was_removed: bool) -> bool:
        """Whether an operator has removed this server. /nodes/add would undo that, so it is never tried instead."""
        fields = {"url": self._own_url, "status": {"models": models}, "was_removed": was_removed}
        try:
            reply = await self._post(b"/nodes/rejoin", **fields, has_new_models=models != self._listed)
            if reply.status in (404, 405):
                raise ConnectionError("it has no /nodes/rejoin, so if it drops this server, POST to its /nodes/add")
            _check(reply)
            state = json.loads(reply.body)["state"]
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            self._warn("send heartbeats to", error)
            return was_removed
        self._last_problem, self._listed = "", models
        if state == "rejoined":
            notice(f"rejoined the proxy at {self._proxy_url}, which had lost this server")
        elif state == "removed" and not was_removed:
            notice(f"this server was removed from the proxy at {self._proxy_url}; POST to its /nodes/add to undo that")
        return bool(state == "removed")

    def _warn(self, action: str, error: Exception) -> None:
        if (
            problem := f"cannot {action} the proxy at {self._proxy_url}, and will keep trying: {error}"
        ) != self._last_problem:
            logger.warning("%s", problem)
            self._last_problem = problem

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
