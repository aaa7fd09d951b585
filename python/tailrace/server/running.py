"""The server's life: check the settings, load the model, answer, drain."""

import gc
import socket
import threading
from collections.abc import Callable
from types import FrameType

import uvicorn

from tailrace._log import notice
from tailrace._pipeline import Pipeline
from tailrace.server import listening
from tailrace.server.app import make_app
from tailrace.server.connection import Connection
from tailrace.server.orders import check_settings
from tailrace.server.service import Service
from tailrace.server.settings import ServerSettings

# Longer than clients keep an idle connection, so that they close it first and never write to a closed one.
_KEEP_ALIVE_SECONDS = 75
_LAST_WORDS_SECONDS = 5


class Server(uvicorn.Server):
    def __init__(self, service: Service, settings: ServerSettings, ready: Callable[[], None]) -> None:
        certificate, key = listening.tls_files() if settings.ssl else (None, None)
        super().__init__(
            uvicorn.Config(
                make_app(service, settings),
                ssl_certfile=certificate,
                ssl_keyfile=key,
                backlog=listening.BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=int(settings.drain_seconds) + _LAST_WORDS_SECONDS,
                http=Connection,
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="error",
                access_log=False,
                server_header=False,
            )
        )
        self._service, self._drain_seconds, self._ready = service, settings.drain_seconds, ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._ready()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if running := self._service.metrics.routed + self._service.metrics.held_back:
            notice(f"giving {running} requests {self._drain_seconds:g} s to finish; signal again to end them now")
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Closing the model ends each stream with an error that its client can read."""
        deadline = threading.Timer(0 if self.should_exit else self._drain_seconds, self._service.runner.close)
        deadline.daemon = True
        deadline.start()
        self._service.draining = self.should_exit = True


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
    listening.allow_many_connections()
    with open_pipeline() as pipe:
        service = Service(pipe, settings)

        def announce() -> None:
            listening.warn_if_open(listener, settings)
            notice(f"serving {service.name} at {listening.url_of(listener, settings)}")
            # A full collection would otherwise walk every module's objects, while all streams wait.
            gc.freeze()
            ready()

        Server(service, settings, announce).run([listener])
