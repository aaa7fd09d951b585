"""OpenAI's completions: prompts with no template."""

import codecs
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import Field

from tailrace.server import limits
from tailrace.server.errors import HttpError
from tailrace.server.fields import TokenId
from tailrace.server.openai_shapes import OpenAiRequest, best_first, envelope, streamed_response, whole_response
from tailrace.server.orders import Order, TokenIds
from tailrace.server.replies import Choice, Piece
from tailrace.server.routing import Items, make_router
from tailrace.server.service import Service
from tailrace.server.wire import finite
from tailrace.text.vocabulary import Vocabulary

router = make_router("OpenAI")


class CompletionRequest(OpenAiRequest):
    prompt: str | Items[TokenId] | Annotated[list[str | Items[TokenId]], Field(max_length=limits.PROMPTS)]
    max_completion_tokens: int | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    suffix: str = ""

    def prompts(self) -> list[str | TokenIds]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        listed: Any = self.prompt if several else [self.prompt]
        return [prompt if isinstance(prompt, str) else TokenIds(prompt) for prompt in listed]

    def order(self) -> Order:
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        if limit == 0 and not self.echo:
            raise HttpError("max_tokens is 0, which asks for nothing; raise it, or set echo", "max_tokens")
        if self.suffix:
            raise HttpError("suffix is set, but this server does not insert text; remove it", "suffix")
        config = self.config(limit, logprobs=self.logprobs, response_format=self.response_format)
        scored = self.echo and self.logprobs is not None
        return Order("prompt", self.prompts(), config, n=self.n, prompt_logprobs=scored, session_id=self.session_id)


class _Writer:
    """Describes one choice's pieces, in their order."""

    def __init__(self, body: CompletionRequest, choice: Choice, prompt: str | TokenIds, vocabulary: Vocabulary) -> None:
        self._choice, self._vocabulary, self._count = choice, vocabulary, body.logprobs
        self._skip_special = body.skip_special_tokens is not False
        self._echo = prompt if body.echo else None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = len(prompt) if isinstance(prompt, str) and not body.echo else 0

    def describe(self, piece: Piece) -> dict[str, Any]:
        text, tokens = piece.content, []
        if (echo := self._echo) is not None:
            self._echo = None
            prompt = self._choice.prompt
            echoed = echo if isinstance(echo, str) else self._text_of(prompt, self._skip_special, "replace")
            text = echoed + text
            if self._count is not None:
                tokens = self._scored(list(zip(prompt, [{}, *self._choice.prompt_logprobs], strict=False)))
                self._offset = len(echoed)
        tokens += self._scored(piece.scored_tokens())
        columns = zip(
            ("tokens", "text_offset", "token_logprobs", "top_logprobs"), zip(*tokens, strict=True), strict=False
        )
        return {
            "index": piece.index,
            "text": text,
            "logprobs": dict(columns) or None,
            "finish_reason": piece.finish_reason,
        }

    def _scored(self, tokens: list[tuple[int, dict[int, float]]]) -> list[tuple[Any, ...]]:
        rows = []
        for token, best in tokens:
            top = {self._text_of([other]): logprob for other, logprob in reversed(best_first(best, len(best)))}
            top = dict(sorted(top.items(), key=lambda item: -item[1]))
            rows.append((self._text_of([token]), self._offset, finite(best[token]) if best else None, top or None))
            self._offset += len(self._decoder.decode(self._vocabulary.to_bytes([token], self._skip_special)))
        return rows

    def _text_of(self, ids: list[int], skip_special: bool = False, errors: str = "backslashreplace") -> str:
        return self._vocabulary.to_bytes(ids, skip_special).decode(errors=errors)


@router.post("/v1/completions")
async def completions(body: CompletionRequest, request: Request) -> Response:
    """Continues each prompt. Choice j of prompt i has the index i * n + j."""
    service = Service.of(request)
    adapter = service.adapter_for(body.model)
    replies = await service.start(request, body.order(), adapter)
    prompts, vocabulary = body.prompts(), service.runner.vocabulary
    writers = [_Writer(body, choice, prompts[choice.index // body.n], vocabulary) for choice in replies.choices]

    def describe(piece: Piece) -> dict[str, Any]:
        return writers[piece.index].describe(piece)

    head = envelope("cmpl-", "text_completion", body)
    if not body.stream:
        return await whole_response(head, body, replies, describe)
    return streamed_response(head, body, replies, describe, only_text=not body.echo and body.logprobs is None)
