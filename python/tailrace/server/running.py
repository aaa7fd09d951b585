"""The server's life: check the settings, load the model, answer, drain."""

import asyncio
import contextlib
import functools
import gc
import socket
import threading
from collections.abc import Callable
from types import FrameType

from tailrace._http import listening
from tailrace._http.http_server import HttpServer
from tailrace._log import announce_address
from tailrace._pipeline import Pipeline
from tailrace.server.app import make_app
from tailrace.server.base_service import BaseService
from tailrace.server.joining import Membership
from tailrace.server.loading import LoadingServer
from tailrace.server.pooling_service import PoolingService
from tailrace.server.preparer import check_settings
from tailrace.server.service import Service
from tailrace.server.settings import ServerSettings


class Server(HttpServer):
    def __init__(
        self,
        service: BaseService,
        settings: ServerSettings,
        ready: Callable[[], None],
        membership: Membership | None = None,
    ) -> None:
        super().__init__(make_app(service, settings), settings, ready)
        self._service, self._membership = service, membership
        self._joining: asyncio.Task[None] | None = None

    def unfinished(self) -> int:
        return self._service.metrics.routed + self._service.metrics.held_back

    def end_requests(self) -> None:
        threading.Thread(target=self._service.runner.close, daemon=True).start()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self._membership and sockets:
            keeping = self._membership.keep(sockets[0], self._service.models, lambda: not self._service.problem())
            self._service.on_new_models = functools.partial(self._membership.beat, self._service.models)
            self._joining = asyncio.create_task(keeping)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self._membership and self._joining:
            self._joining.cancel()
            await self._membership.leave()
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._service.draining = True
        super().handle_exit(sig, frame)


def service_for(pipe: Pipeline, settings: ServerSettings) -> BaseService:
    return PoolingService(pipe, pipe._pooler, settings) if pipe._pooler else Service(pipe, settings)


def run(
    listener: socket.socket,
    settings: ServerSettings,
    open_pipeline: Callable[[], Pipeline],
    ready: Callable[[], None] = lambda: None,
) -> None:
    """Returns once a signal has drained the server."""
    if settings.ssl:
        listening.tls_files()
    check_settings(settings)
    membership = Membership(settings.proxy_url, settings) if settings.proxy_url else None
    listening.allow_many_connections()
    with contextlib.ExitStack() as stack:
        with LoadingServer(listener, settings):
            service = service_for(stack.enter_context(open_pipeline()), settings)

        def announce() -> None:
            listening.tell_who_can_connect(settings)
            announce_address(service.name, listening.url_of(listener, settings))
            # A full collection would otherwise walk every module's objects, while all requests wait.
            gc.freeze()
            ready()

        Server(service, settings, announce, membership).run([listener])
