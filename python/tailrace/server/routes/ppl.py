"""LMDeploy's /get_ppl."""

from fastapi import Request, Response

from tailrace._http.errors import HttpError
from tailrace._http.routing import Items, make_router
from tailrace._http.wire import finite, json_response
from tailrace._runtime.generation import mean_loss
from tailrace.server.generate_params import TokenIds
from tailrace.server.routes.fields import Prompted, StrictTokenId
from tailrace.server.service import Service

router = make_router("LMDeploy")


class PplRequest(Prompted):
    input: str | Items[StrictTokenId]


@router.post("/get_ppl")
async def get_ppl(body: PplRequest, request: Request) -> Response:
    """The mean cross-entropy, not its exponential, of a text with no template or of token ids."""
    service = Service.of(request)
    adapter = service.adapter_of(body)
    prompt = body.input if isinstance(body.input, str) else TokenIds(body.input)
    params = body.params_of("input", [prompt], {"max_new_tokens": 0}, prompt_logprobs=0)
    replies = await service.start(request, params, adapter)
    [whole], [choice] = await replies.whole(), replies.choices
    if whole.finish_reason == "abort":
        raise HttpError("the request was aborted before its input was scored; send it again", status=409)
    if len(choice.prompt) < 2:
        raise HttpError("input has 1 token, and only those after the first are scored; give at least 2", "input")
    logprobs = list(map(dict.__getitem__, choice.prompt_logprobs, choice.prompt[1:]))
    return json_response({"ppl": -finite(-mean_loss(logprobs))})
