"""LMDeploy's /abort_request."""

from fastapi import Request, Response

from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace._http.routing import make_router
from tailrace._http.wire import json_response
from tailrace.server.routes.known_fields import Fields
from tailrace.server.service import Service

router = make_router("LMDeploy")
refusing_router = make_router("LMDeploy")


class AbortRequest(Fields):
    HARMLESS = ("finished_reason", "abort_message")

    abort_all: bool = False
    session_id: int = -1


@router.post("/abort_request")
async def abort_request(body: AbortRequest, request: Request) -> Response:
    """Ends the request that has `session_id`, or with `abort_all` every one, among those of the caller's API key."""
    if not body.abort_all and body.session_id == -1:
        raise HttpError("give the session_id of the request to end, or set abort_all", "session_id")
    aborts = Service.of(request).aborts
    count = aborts.abort(Exchange.of(request.scope).owner, None if body.abort_all else body.session_id)
    if not (count or body.abort_all):
        raise HttpError("no unfinished request of yours has this session_id; it may have ended", "session_id")
    return json_response({"aborted": count})


@refusing_router.post("/abort_request", include_in_schema=False)
async def refuse(request: Request) -> Response:
    raise HttpError("this server aborts no requests; start it with --enable-abort-handling", status=501)
