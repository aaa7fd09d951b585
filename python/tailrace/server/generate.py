"""LMDeploy's own routes for tokens: /generate and /v1/encode."""

from collections.abc import AsyncGenerator
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import Field

from tailrace.server import limits
from tailrace.server.errors import HttpError
from tailrace.server.fields import RawTokens, Sampling, TokenCount
from tailrace.server.orders import Order
from tailrace.server.replies import Piece
from tailrace.server.routing import Body, make_router
from tailrace.server.service import Service
from tailrace.server.wire import DONE, EventStream, data_event, json_response, openai_failure

router = make_router("LMDeploy")


class GenerateRequest(Sampling, RawTokens):
    prompt: str | None = None
    max_tokens: TokenCount = 128
    stream: bool = False


class EncodeRequest(Body):
    input: str | Annotated[list[str], Field(max_length=limits.PROMPTS)]
    do_preprocess: bool = False
    add_bos: bool = True


@router.post("/generate")
async def generate(body: GenerateRequest, request: Request) -> Response:
    """Continues `prompt` or `input_ids`, with no template."""
    if body.prompt is not None and body.input_ids is not None:
        raise HttpError("specify exactly one of prompt and input_ids", "prompt")
    field, prompt = body.prompt_from("prompt", body.prompt)
    config = body.config(body.max_tokens, logprobs=0 if body.return_logprob else None)
    replies = await Service.of(request).start(request, Order(field, [prompt], config, session_id=body.session_id))

    def describe(piece: Piece) -> dict[str, Any]:
        about = {
            "prompt_tokens": len(replies.choices[0].prompt),
            "completion_tokens": piece.token_count,
            "finish_reason": piece.finish_reason and {"type": piece.finish_reason},
            "output_token_logprobs": body.raw_outputs(piece).get("output_token_logprobs"),
            "routed_experts": None,
        }
        return {"text": piece.content, "output_ids": piece.token_ids, "meta_info": about}

    async def events() -> AsyncGenerator[str, None]:
        async for pieces in replies:
            yield "".join(data_event(describe(piece)) for piece in pieces)
        yield DONE

    if body.stream:
        return EventStream(replies.exchange, events(), openai_failure)
    return json_response(describe(*await replies.whole()))


@router.post("/v1/encode")
async def encode(body: EncodeRequest, request: Request) -> Response:
    """The token ids of a text, or of each of a list. With `do_preprocess`, the text is a user's turn."""
    service = Service.of(request)
    texts = [body.input] if isinstance(body.input, str) else body.input
    rows = await service.encode(request, Order("input", texts, {}, templated=body.do_preprocess))
    if not body.add_bos:
        rows = [ids[1:] if ids[:1] == [service.runner.vocabulary.bos_id] else ids for ids in rows]
    if isinstance(body.input, str):
        return json_response({"input_ids": rows[0], "length": len(rows[0])})
    return json_response({"input_ids": rows, "length": list(map(len, rows))})
