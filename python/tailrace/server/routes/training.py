"""The routes that change the model: LMDeploy's for sleep and new weights, and vLLM's for adapters."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated, ClassVar

from fastapi import APIRouter, Request, Response
from pydantic import Field, StrictBool
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse

from tailrace._http import limits
from tailrace._http.access import ADAPTER_PATHS, TRAINING_PATHS
from tailrace._http.admission import has_first_key
from tailrace._http.bodies import body_parts, is_upload
from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace._http.routing import make_router, read_json
from tailrace._http.wire import json_response
from tailrace._pipeline import Pipeline
from tailrace._pooling.pooler import Pooler
from tailrace.server.base_service import BaseService
from tailrace.server.routes.known_fields import UNKNOWN_FIELDS, Fields, spelled
from tailrace.server.service import Service
from tailrace.server.settings import ServerSettings
from tailrace.server.weight_files import SAFETENSORS_ADVICE, Upload, allowed_files, most_upload_bytes

_state_router = make_router("Training")
_training_router = make_router("Training")
_adapter_router = make_router("Training")

_WRITE_BYTES = 2**22
_HOW_TO_UPDATE = (
    "send safetensors as the body, with the Content-Type application/octet-stream, or give a folder of them as "
    f"model_path; {SAFETENSORS_ADVICE}"
)
_Path = Annotated[str, Field(min_length=1, max_length=4096)]
_Name = Annotated[str, Field(min_length=1, max_length=limits.ADAPTER_NAME_CHARACTERS)]


class UpdateWeightsRequest(Fields):
    HARMLESS = ("load_format",)

    model_path: _Path | None = Field(default=None, validation_alias=spelled("model_path", "path"))
    finished: StrictBool = False
    serialized_named_tensors: object = None


class UnloadAdapterRequest(Fields):
    HARMLESS: ClassVar[tuple[str, ...]] = ("lora_int_id",)

    lora_name: _Name


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: _Path
    load_inplace: bool = False


def _service(request: Request, *known: str) -> Service:
    """Every change starts here. `known` are the parameters that its address may have."""
    service = BaseService.of(request)
    if not has_first_key(request.scope, service.settings):
        raise HttpError("only the server's first key may change its model", status=403, code="key_not_allowed")
    if isinstance(service.runner, Pooler):
        raise service.runner.change_refusal()
    if problem := service.problem():
        raise HttpError.from_code("engine_unavailable", problem)
    UNKNOWN_FIELDS.tell(name for name in request.query_params if name not in known)
    return Service.of(request)


def _refuse_in_body(request: Request, name: str) -> None:
    exchange = Exchange.of(request.scope)
    if name not in request.query_params and name.encode() in exchange.body:
        raise HttpError(f"this route reads no body; put {name} in the address, as {exchange.path}?{name}=...", name)


def _parameter(request: Request, name: str, default: str, *others: str) -> str:
    value = request.query_params.get(name, default).lower()
    if value not in (default, *others):
        raise HttpError(f"{name} is {value[:40]!r}; set it to {' or '.join((default, *others))}", name)
    return value


@_state_router.get("/is_sleeping")
async def is_sleeping(request: Request) -> Response:
    return json_response({"is_sleeping": BaseService.of(request).is_sleeping()})


@_training_router.post("/sleep")
async def sleep(request: Request) -> Response:
    """Aborts all requests and frees the GPU. `?level=1` keeps the weights in host memory, and `?level=2` drops them."""
    service = _service(request, "level", "tags", "mode")  # LMDeploy's manual sends tags, which its server ignores.
    _refuse_in_body(request, "level")
    level = int(_parameter(request, "level", "1", "2"))
    _parameter(request, "mode", "abort")  # vLLM's others let requests live.
    await service.changes.make(lambda pipe: pipe.sleep(level))
    return Response()


@_training_router.post("/wake_up", include_in_schema=False)
@_training_router.post("/wakeup")
async def wakeup(request: Request) -> Response:
    """Wakes `?tags=weights`, `?tags=kv_cache`, or by default both."""
    service, tags = _service(request, "tags"), request.query_params.getlist("tags")
    _refuse_in_body(request, "tags")
    await service.changes.make(lambda pipe: pipe.wakeup(tags))
    return Response()


@_training_router.post("/reset_prefix_cache")
async def reset_prefix_cache(request: Request) -> Response:
    """Waits for running requests, and then forgets every cached prefix."""
    await _service(request).changes.make(Pipeline.reset_prefix_cache)
    return Response()


@_training_router.post("/update_weights")
async def update_weights(request: Request) -> Response:
    """Takes a JSON body with `model_path` and `finished`, or safetensors as `application/octet-stream` with
    `?finished=true`. Requests are refused until an update is `finished`."""
    service = _service(request, "finished")
    update = _update_from_body if is_upload(Exchange.of(request.scope).path, request.headers) else _update_from_folder
    await update(service, request, _parameter(request, "finished", "false", "true") == "true")
    reason = service.refusal()
    return json_response({"is_serving": not reason, "message": reason or "The new weights are in use."})


async def _update_from_folder(service: Service, request: Request, finished: bool) -> None:
    body = await read_json(UpdateWeightsRequest, request)
    if body.serialized_named_tensors:
        raise HttpError(f"it is a pickle, which could run any code; {_HOW_TO_UPDATE}", "serialized_named_tensors")
    finished |= body.finished
    if body.model_path is None and not finished:
        raise HttpError(f"the request has no weights; {_HOW_TO_UPDATE}")

    def update(pipe: Pipeline) -> None:
        if body.model_path is None:
            return pipe.update_weights([], finished)
        with allowed_files(body.model_path, service.settings.allowed_weight_folders or (), "model_path") as folder:
            return pipe.update_weights(folder, finished)

    await service.changes.make(update)


@contextlib.asynccontextmanager
async def _spooled(service: Service, request: Request) -> AsyncIterator[Upload]:
    upload = None
    try:
        try:
            most = await asyncio.to_thread(most_upload_bytes, service.runner.folder)
            upload = await asyncio.to_thread(Upload)
            held: list[bytes] = []
            size = 0
            async for part in body_parts(request.headers, request.receive, most):
                held.append(part)
                if (size := size + len(part)) >= _WRITE_BYTES:
                    await asyncio.to_thread(upload.write, held)
                    held, size = [], 0
            await asyncio.to_thread(upload.write, held)
        except ClientDisconnect:
            raise HttpError("the client left before the body's end", status=499) from None
        except OSError as error:
            fix = "send fewer tensors at a time, or start the server with another TMPDIR"
            raise HttpError(f"the body cannot be kept on disk: {error.strerror}; {fix}", status=507) from None
        yield upload
    finally:
        if upload:
            await asyncio.to_thread(upload.close)


async def _update_from_body(service: Service, request: Request, finished: bool) -> None:
    async with service.changes.uploading, _spooled(service, request) as upload:

        def update(pipe: Pipeline) -> None:
            with upload.folder() as folder:
                pipe.update_weights(folder, finished)

        await service.changes.make(update)


@_adapter_router.post("/v1/load_lora_adapter")
async def load_lora_adapter(body: LoadAdapterRequest, request: Request) -> Response:
    """Adds an adapter, or with `load_inplace` replaces the one of that name. Other requests go on."""
    service, name = _service(request), body.lora_name
    if name in service.names:
        raise HttpError(f"{name!r} is the model's own name; give the adapter another", "lora_name")

    def load(pipe: Pipeline) -> None:
        if name in service.runner.adapter_names and not body.load_inplace:
            raise HttpError(f"the adapter {name!r} is loaded already; set load_inplace to replace it", "lora_name")
        with allowed_files(body.lora_path, service.settings.allowed_weight_folders or (), "lora_path") as folder:
            pipe.load_adapter(name, folder)

    await service.changes.make(load)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")


@_adapter_router.post("/v1/unload_lora_adapter")
async def unload_lora_adapter(body: UnloadAdapterRequest, request: Request) -> Response:
    """Requests that have begun with the adapter keep it to their end."""
    service, name = _service(request), body.lora_name

    def unload(pipe: Pipeline) -> None:
        if name not in service.runner.adapter_names:
            raise HttpError(f"no adapter is named {name!r}; /v1/models lists them", "lora_name", 404, "model_not_found")
        pipe.unload_adapter(name)

    await service.changes.make(unload)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


def _refusing(paths: tuple[str, ...], flag: str) -> APIRouter:
    async def refuse(request: Request) -> Response:
        raise HttpError(f"this route is off; start the server with {flag}", status=501)

    router = make_router("Training")
    for path in paths:
        router.post(path, include_in_schema=False)(refuse)
    return router


def routers(settings: ServerSettings) -> list[APIRouter]:
    trains, adapts = settings.enable_training_routes, settings.enable_adapter_routes
    return [
        _state_router,
        _training_router if trains else _refusing(TRAINING_PATHS, "--enable-training-routes"),
        _adapter_router if trains or adapts else _refusing(ADAPTER_PATHS, "--enable-adapter-routes"),
    ]
