"""Reads a request's body part by part, within a size and at a least pace."""

import asyncio
import time
from collections.abc import AsyncIterator

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from tailrace._http import limits, outlet
from tailrace._http.errors import HttpError


def content_type(headers: Headers) -> str:
    return headers.get("content-type", "application/json").partition(";")[0].strip().lower()


def is_upload(path: str, headers: Headers) -> bool:
    """Such a body is too large for memory, so its route reads it."""
    return path == "/update_weights" and content_type(headers) == "application/octet-stream"


async def body_parts(headers: Headers, receive: Receive, most_bytes: int) -> AsyncIterator[bytes]:
    """Raises ClientDisconnect if the client leaves."""

    def check(size: int) -> None:
        if size > most_bytes:
            raise HttpError(f"the body has at least {size} bytes; send at most {most_bytes}", status=413)

    declared = headers.get("content-length", "").strip()
    check(int(declared) if declared.isdecimal() and len(declared) < 100 else 0)
    size = goal = 0
    deadline = 0.0
    while True:
        if size >= goal:  # So that a trickle is no better than silence.
            goal, deadline = size + outlet.LEAST_BYTES, time.monotonic() + limits.SILENCE_SECONDS
        try:
            message = await asyncio.wait_for(receive(), deadline - time.monotonic())
        except asyncio.TimeoutError:
            pace = f"less than {outlet.LEAST_BYTES >> 10} KiB came in {limits.SILENCE_SECONDS} s"
            raise HttpError(f"the body stalled: {pace}", status=408) from None
        if message["type"] == "http.disconnect":
            raise ClientDisconnect
        size += len(part := message.get("body", b""))
        check(size)
        yield part
        if not message.get("more_body"):
            return
