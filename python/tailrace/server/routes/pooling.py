"""OpenAI's /v1/embeddings, Cohere's and Jina's /rerank, vLLM's /classify and LMDeploy's /pooling."""

import time
from typing import Annotated, Any, ClassVar, Literal

from fastapi import Request, Response
from pydantic import Field

from tailrace import _core
from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace._http.routing import Items, make_router
from tailrace._http.wire import json_response, new_id, to_json
from tailrace._pooling.inputs import Input, Reading
from tailrace._pooling.pooler import Vectors
from tailrace.server.pooling_service import PoolingService
from tailrace.server.routes.fields import StrictTokenId, TokenCount
from tailrace.server.routes.known_fields import Fields, Names, spelled

router = make_router("Embeddings and reranking")


class _Read(Fields):
    HARMLESS: ClassVar[Names] = ("user", "request_id", "rid", "priority", "cache_salt")
    REFUSED = {"messages": "takes only texts and token ids here", "late_chunking": "reads each text by itself"}

    model: str | None = None
    prompt: str | None = Field(None, validation_alias=spelled("prompt", "instruction"))
    prompt_name: str | None = Field(None, validation_alias=spelled("prompt_name", "input_type", "task"))
    truncate: bool = False
    truncate_prompt_tokens: Literal[-1] | TokenCount | None = None
    add_special_tokens: Literal[True] = True

    def reading(self, name: str, **more: Any) -> Reading:
        most = self.truncate_prompt_tokens
        return Reading(
            name,
            prompt=self.prompt,
            prompt_name=self.prompt_name,
            truncate=self.truncate or most is not None,
            most_tokens=None if most == -1 else most,
            **more,
        )


class InputRequest(_Read):
    input: str | Items[str] | Items[StrictTokenId] | Items[Items[StrictTokenId]] = Field(union_mode="left_to_right")

    def inputs(self) -> list[Input]:
        given: Any = self.input
        inputs: list[Input] = [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given
        if not 1 <= len(inputs) <= limits.PROMPTS:
            raise HttpError(f"input has {len(inputs)} items; send from 1 to {limits.PROMPTS}", "input")
        return inputs


class EmbeddingRequest(InputRequest):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    normalize: bool | None = Field(None, validation_alias=spelled("normalize", "normalized"))


class Document(Fields):
    text: str


class RerankRequest(_Read):
    REFUSED = {
        "rank_fields": "reads only a document's `text`",
        "max_chunks_per_doc": "does not split documents",
    }

    query: str
    documents: Annotated[Items[str | Document], Field(min_length=1, max_length=limits.PROMPTS)]
    top_n: int | None = Field(None, ge=0)
    return_documents: bool | None = None
    max_tokens_per_doc: TokenCount | None = None


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}


def _listing(service: PoolingService, model: str | None, prefix: str, tokens: int) -> dict[str, Any]:
    head = {"id": new_id(prefix), "object": "list", "created": int(time.time())}
    return head | {"model": model or service.name, "usage": _usage(tokens)}


async def _vectors(service: PoolingService, body: EmbeddingRequest, request: Request, kind: str, key: str) -> Response:
    service.runner.check_dimensions(body.dimensions)

    def word(vectors: Vectors, tokens: int) -> Response:
        vectors = service.runner.embeddings(vectors, body.dimensions, body.normalize)
        data = _core.vectors_json(vectors, kind, key, body.encoding_format == "base64")
        head = to_json(_listing(service, body.model, "embd-", tokens))[:-1].encode()
        return Response(b"".join((head, b',"data":', data, b"}")), media_type="application/json")

    return await service.answer(request, body.inputs(), body.reading("input", checks_frame=True), word)


@router.post("/v1/embeddings")
async def embeddings(body: EmbeddingRequest, request: Request) -> Response:
    """A vector for each text, or for each list of the model's own token ids."""
    return await _vectors(PoolingService.serving(request, body.model, "embed"), body, request, "embedding", "embedding")


@router.post("/pooling")
async def pooling(body: EmbeddingRequest, request: Request) -> Response:
    """A reward model's score for each input, a classifier's logits, or an embedder's vector."""
    service = PoolingService.serving(request, body.model, "reward", "classify", "embed")
    if service.runner.recipe.gives == "vectors":
        return await _vectors(service, body, request, "pooling", "data")
    for field in ("dimensions", "normalize", "encoding_format"):
        if getattr(body, field) not in (None, False, "float"):
            raise HttpError(f"{field} is set, but this model gives scores and not vectors; leave it out", field)

    def word(logits: Vectors, tokens: int) -> Response:
        rows = (logits[:, 0] if service.runner.width == 1 else logits).tolist()
        data = [{"index": index, "object": "pooling", "data": row} for index, row in enumerate(rows)]
        return json_response(_listing(service, body.model, "pool-", tokens) | {"data": data})

    return await service.answer(request, body.inputs(), body.reading("input"), word)


@router.post("/classify")
async def classify(body: InputRequest, request: Request) -> Response:
    """The likeliest class of each input, and the probability of every class."""
    service = PoolingService.serving(request, body.model, "classify")

    def word(logits: Vectors, tokens: int) -> Response:
        labels, rows = service.runner.labels, service.runner.probabilities(logits).tolist()
        data = [
            {"index": index, "label": labels[best], "probs": rows[index], "num_classes": len(labels)}
            for index, best in enumerate(logits.argmax(axis=1).tolist())
        ]
        return json_response(_listing(service, body.model, "classify-", tokens) | {"data": data})

    return await service.answer(request, body.inputs(), body.reading("input"), word)


@router.post("/v1/rerank")
@router.post("/v2/rerank")
@router.post("/rerank")
async def rerank(body: RerankRequest, request: Request) -> Response:
    """The documents in order of their relevance to the query."""
    service = PoolingService.serving(request, body.model, "rerank")
    texts = [document if isinstance(document, str) else document.text for document in body.documents]
    # Jina's API returns them unless told not to, and Cohere's second never does.
    usually_shown = Exchange.of(request.scope).path != "/v2/rerank"
    shown = usually_shown if body.return_documents is None else body.return_documents

    def word(logits: Vectors, tokens: int) -> Response:
        results = [
            {"index": index, "relevance_score": score} | ({"document": {"text": texts[index]}} if shown else {})
            for index, score in service.runner.ranking(logits, body.top_n or None)
        ]
        meta = {"tokens": {"input_tokens": tokens}}
        return json_response(_listing(service, body.model, "rerank-", tokens) | {"results": results, "meta": meta})

    reading = body.reading("documents", query=body.query, most_document_tokens=body.max_tokens_per_doc)
    return await service.answer(request, texts, reading, word)
