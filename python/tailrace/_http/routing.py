"""Routes whose bodies are parsed within limits, and whose every failure is worded for its protocol."""

import asyncio
import functools
import reprlib
import typing
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, TypeVar

import pydantic
import pydantic_core
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from tailrace._http import limits
from tailrace._http.bodies import content_type
from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace._http.wire import error_response

SHORT_BODY = 2**15
_MANY_VALUES = 2**17
_MANY_KEY = "tailrace.many_values"
# Python takes seconds over a body of very many values. Such bodies wait only for each other.
_ONE_AT_A_TIME = ThreadPoolExecutor(1, "tailrace-parse")
_Item = TypeVar("_Item")
_Parsed = TypeVar("_Parsed", bound="Body")

# A list that reports its first bad item alone, where pydantic can: from 2.8.
_FAIL_FAST = pydantic.Field(fail_fast=True) if hasattr(pydantic, "FailFast") else pydantic.Field()
Items = Annotated[list[_Item], _FAIL_FAST]


class Body(pydantic.BaseModel):
    """A null is a field left out."""

    model_config = pydantic.ConfigDict(allow_inf_nan=False, protected_namespaces=())

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return {name: item for name, item in value.items() if item is not None} if isinstance(value, dict) else value


def has_many_values(request: Request) -> bool:
    return _MANY_KEY in request.scope


async def built(request: Request, build: Callable[[], _Item]) -> _Item:
    """For work that grows with the request's body."""
    if len(Exchange.of(request.scope).body) <= SHORT_BODY:
        return build()
    return await asyncio.get_running_loop().run_in_executor(_ONE_AT_A_TIME if has_many_values(request) else None, build)


def _parse(model: type[_Parsed], data: bytes) -> _Parsed:
    try:
        value = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise HttpError(f"the body is not JSON in UTF-8, nested at most 200 deep: {error}") from None
    if not isinstance(value, dict):
        raise HttpError(f"the body is {reprlib.repr(value)}; send a JSON object")
    try:
        return model.model_validate(value)
    except pydantic.ValidationError as error:
        raise _refusal(error, value) from None


def _refusal(error: pydantic.ValidationError, body: dict[str, Any]) -> HttpError:
    """Each member of a union has a complaint; the one that got furthest into the value is the telling one."""
    problems = error.errors(include_url=False)
    rivals = [problem for problem in problems if problem["loc"][:1] == problems[0]["loc"][:1]]
    problem = max(rivals, key=lambda rival: (len(_path(rival, body)), not rival["type"].endswith("_type")))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in _path(problem, body))[1:200]
    if problem["type"] == "missing":
        return HttpError(f"{param} is missing", param)
    reason = problem["msg"].removeprefix("Value error, ")
    return HttpError(f"{param} is {reprlib.repr(problem['input'])}: {reason[:1].lower()}{reason[1:]}", param)


def _path(problem: pydantic_core.ErrorDetails, value: Any) -> list[int | str]:
    """The location, less the names of union members."""
    path = []
    for step in problem["loc"]:
        if (isinstance(value, dict) and step in value) or (isinstance(value, list) and isinstance(step, int)):
            path.append(step)
            value = value[step]  # type: ignore[index]
    return [*path, problem["loc"][-1]] if problem["type"] == "missing" else path


async def read_json(model: type[_Parsed], request: Request) -> _Parsed:
    kind = content_type(request.headers)
    if kind != "application/json":
        raise HttpError(f"the Content-Type header is {kind!r}; set it to application/json")
    data = Exchange.of(request.scope).body
    if len(data) > _MANY_VALUES:
        values = await asyncio.to_thread(lambda: data.count(b",") + data.count(b"[") + data.count(b"{"))
        if values > limits.BODY_VALUES:
            raise HttpError(f"the body has over {limits.BODY_VALUES} commas and brackets; send less", status=413)
        if values > _MANY_VALUES:
            request.scope[_MANY_KEY] = True
    return await built(request, functools.partial(_parse, model, data))


class _Route(APIRoute):
    """An endpoint takes `request`, and perhaps `body`. FastAPI reads the signature for the documentation only."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        endpoint = self.endpoint
        model = typing.get_type_hints(endpoint).get("body")

        async def handle(request: Request) -> Response:
            try:
                body = {"body": await read_json(model, request)} if model else {}
                response: Response = await endpoint(request=request, **body)
            except Exception as error:
                return error_response(Exchange.of(request.scope), error)
            return response

        return handle


async def no_such_route(request: Request, error: Exception) -> Response:
    exchange = Exchange.of(request.scope)
    status, headers = (error.status_code, error.headers) if isinstance(error, HTTPException) else (404, None)
    refusal = HttpError(f"this server has no route {request.method} {exchange.path}", status=status)
    refusal.headers = dict(headers or {})
    return error_response(exchange, refusal)


def make_router(tag: str) -> APIRouter:
    refusal = {"description": "A refusal that names the field at fault"}
    return APIRouter(route_class=_Route, tags=[tag], responses={"4XX": refusal})
