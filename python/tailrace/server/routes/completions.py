"""OpenAI's completions: prompts with no template."""

import codecs
import functools
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import Field

from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.routing import Items, built, make_router
from tailrace._http.wire import Sliced, finite, sliced
from tailrace.server.generate_params import GenerateParams, TokenIds
from tailrace.server.replies import Piece
from tailrace.server.routes.fields import TokenId
from tailrace.server.routes.logprobs import Scores, TokenNames, column
from tailrace.server.routes.openai_shapes import OpenAiRequest, Writer
from tailrace.server.service import Service
from tailrace.text.vocabulary import Vocabulary

router = make_router("OpenAI")


class CompletionRequest(OpenAiRequest):
    REFUSED = {"suffix": "does not insert text"}

    prompt: str | Items[TokenId] | Annotated[list[str | Items[TokenId]], Field(max_length=limits.PROMPTS)]
    max_completion_tokens: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)

    def prompts(self) -> list[str | TokenIds]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        listed: Any = self.prompt if several else [self.prompt]
        return [prompt if isinstance(prompt, str) else TokenIds(prompt) for prompt in listed]

    def to_params(self) -> GenerateParams:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        if limit == 0 and not self.echo and self.prompt_logprobs is None:
            raise HttpError("max_tokens is 0, which asks for nothing; raise it, or set echo", "max_tokens")
        listed = self.prompt_logprobs
        if self.echo and self.logprobs is not None:
            listed = max(listed or 0, min(self.logprobs, limits.PROMPT_TOP_LOGPROBS))
        config = self.config(limit, logprobs=self.top_count(self.logprobs))
        return self.params_of("prompt", self.prompts(), config, n=self.candidates(), prompt_logprobs=listed)


class _Place:
    """How far one choice's text has come."""

    def __init__(self, offset: int) -> None:
        self.offset = offset
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")


class _Writer(Writer):
    ID_PREFIX, WHOLE, CHUNK = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: CompletionRequest, vocabulary: Vocabulary) -> None:
        self._is_plain = not (body.echo or body.return_token_ids) and body.logprobs is body.prompt_logprobs is None
        super().__init__(body, only_text=self._is_plain)
        self._request, self._prompts, self._vocabulary = body, body.prompts(), vocabulary
        self._names = TokenNames(vocabulary, body.return_tokens_as_token_ids)
        self._skip_special = body.skip_special_tokens is not False
        self._places: dict[int, _Place] = {}

    def nothing(self, index: int) -> dict[str, Any]:
        return {"index": index, "text": "", "logprobs": None, "finish_reason": None}

    def describe(self, piece: Piece) -> dict[str, Any]:
        body = self._request
        described = self.nothing(piece.index) | {"text": piece.content, "finish_reason": piece.finish_reason}
        if self._is_plain:
            return described
        choice = self.choices[piece.index]
        tokens, scores, echoed_tokens, echoed = piece.token_ids, piece.logprobs, 0, ""
        if piece.index not in self._places:
            prompt = self._prompts[piece.index // body.candidates()]
            if body.echo:
                is_as_given = isinstance(prompt, str) and body.truncate_prompt_tokens is None
                echoed = str(prompt) if is_as_given else self._bytes(choice.prompt).decode(errors="replace")
                described["text"], echoed_tokens = echoed + piece.content, len(choice.prompt)
                tokens, scores = choice.prompt + tokens, [{}, *choice.prompt_logprobs, *scores]
            self._places[piece.index] = _Place(len(prompt) if isinstance(prompt, str) and not body.echo else 0)
            if body.return_token_ids:
                described["prompt_token_ids"] = sliced(choice.prompt)
            if body.prompt_logprobs is not None:
                described["prompt_logprobs"] = self._names.of_prompt(choice.prompt_logprobs, body.prompt_logprobs)
        if body.return_token_ids:
            described["token_ids"] = sliced(piece.token_ids)
        if body.logprobs is not None and tokens:
            offsets = functools.partial(self._offsets, self._places[piece.index], tokens, echoed_tokens, len(echoed))
            described["logprobs"] = self._logprobs(tokens, scores) | {"text_offset": Sliced(offsets)}
        return described

    def _logprobs(self, tokens: list[int], scores: list[Scores]) -> dict[str, Sliced]:
        return {
            "tokens": column(tokens, scores, lambda token, _: self._names.of(token)),
            "token_logprobs": column(tokens, scores, lambda token, best: finite(best[token]) if best else None),
            "top_logprobs": column(tokens, scores, lambda _, best: self._names.by_name(best) or None),
        }

    def _offsets(self, place: _Place, tokens: list[int], echoed_tokens: int, echoed_length: int) -> Iterator[str]:
        for count, token in enumerate(tokens, 1):
            yield str(place.offset)
            place.offset += len(place.decoder.decode(self._bytes([token])))
            if count == echoed_tokens:
                place.offset = echoed_length

    def _bytes(self, ids: list[int]) -> bytes:
        return self._vocabulary.to_bytes(ids, self._skip_special)


@router.post("/v1/completions")
async def completions(body: CompletionRequest, request: Request) -> Response:
    """Continues each prompt. Choice j of prompt i has the index i * n + j."""
    service = Service.of(request)
    adapter = service.adapter_of(body)
    start = functools.partial(service.start, request, await built(request, body.to_params), adapter)
    return await _Writer(body, service.runner.vocabulary).respond(request, start)
