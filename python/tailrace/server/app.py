"""The routes put together, with those that tell of the server itself."""

import asyncio
import os
import signal

from fastapi import FastAPI, Request, Response
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from tailrace._http.admission import AdmissionMiddleware
from tailrace._http.routing import make_router, no_such_route
from tailrace._http.wire import json_response
from tailrace._version import __version__
from tailrace.server import version
from tailrace.server.base_service import BaseService
from tailrace.server.chat_page import route as chat_page
from tailrace.server.reference import reference_page
from tailrace.server.routes import (
    abort,
    anthropic,
    chat,
    completions,
    generate,
    interactive,
    models,
    pooling,
    ppl,
    responses,
    tokens,
    training,
)
from tailrace.server.sessions import Sessions
from tailrace.server.settings import ServerSettings

_router = make_router("Server")
_metrics_router = make_router("Server")
_control_router = make_router("Server")
_reference_router = make_router("Server")


@_router.head("/health", include_in_schema=False)
@_router.get("/health")
async def health(request: Request) -> Response:
    """200 while the server is well, though it be `sleeping` or `updating`; otherwise 503, and why not."""
    service = BaseService.of(request)
    if problem := service.problem():
        return json_response({"status": "unhealthy", "message": problem}, 503)
    status, message = "healthy", "the engine is running"
    if reason := service.refusal():
        status, message = "sleeping" if service.is_sleeping() else "updating", reason
    return json_response({"status": status, "message": message, "requests": service.unfinished})


@_metrics_router.get("/metrics")
async def metrics(request: Request) -> Response:
    """Prometheus metrics."""
    encode, kind = choose_encoder("")
    return Response(encode(request.app.state.registry), headers={"Content-Type": kind})


@_control_router.get("/terminate")
async def terminate(request: Request) -> Response:
    """Stops the server as SIGTERM does."""
    if not BaseService.of(request).draining:
        os.kill(os.getpid(), signal.SIGTERM)
    return Response()


@_reference_router.get("/", include_in_schema=False)
@_reference_router.get("/redoc", include_in_schema=False)
async def reference(request: Request) -> Response:
    return await asyncio.to_thread(lambda: reference_page(request.app.openapi()))


def make_app(service: BaseService, settings: ServerSettings) -> ASGIApp:
    schema_path = None if settings.disable_fastapi_docs else "/openapi.json"
    app = FastAPI(title="Tailrace", version=__version__, docs_url=None, redoc_url=None, openapi_url=schema_path)
    app.state.service, app.state.sessions = service, Sessions()
    app.add_exception_handler(HTTPException, no_such_route)
    for protocol in (chat, completions, responses, anthropic, pooling, generate, ppl, tokens, interactive, models):
        app.include_router(protocol.router)
    app.include_router(abort.router if settings.enable_abort_handling else abort.refusing_router)
    for router in training.routers(settings):
        app.include_router(router)
    app.include_router(_router)
    app.include_router(version.router)
    app.include_router(chat_page.router)
    if schema_path:
        app.include_router(_reference_router)
    if settings.allow_terminate_by_client:
        app.include_router(_control_router)
    if not settings.disable_metrics:
        app.state.registry = CollectorRegistry()
        app.state.registry.register(service.metrics)
        ProcessCollector(registry=app.state.registry)
        app.include_router(_metrics_router)
    return AdmissionMiddleware(app, settings)
