"""/generate, which takes LMDeploy's fields and SGLang's."""

from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import Field

from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.exchange import Exchange
from tailrace._http.routing import Items, built, make_router
from tailrace._http.wire import (
    DONE,
    EventStream,
    JsonReply,
    Sliced,
    Text,
    data_event,
    event_parts,
    finite,
    json_parts,
    openai_failure,
    sliced,
)
from tailrace.server.generate_params import GenerateParams, TokenIds
from tailrace.server.replies import Choice, Piece
from tailrace.server.routes.fields import RawTokens, Sampling, StrictTokenId, routed_experts
from tailrace.server.routes.known_fields import spelled
from tailrace.server.routes.logprobs import Scores, TokenNames, best_first, column, pairs
from tailrace.server.service import Service

router = make_router("LMDeploy")


class GenerateRequest(Sampling, RawTokens):
    HARMLESS = ("log_metrics",)

    prompt: str | Annotated[list[str], Field(max_length=limits.PROMPTS)] | None = Field(
        None, validation_alias=spelled("prompt", "text")
    )
    input_ids: Items[StrictTokenId] | Annotated[list[Items[StrictTokenId]], Field(max_length=limits.PROMPTS)] | None = (
        None  # type: ignore[assignment]
    )
    n: int = Field(1, ge=1, le=limits.CHOICES)
    max_tokens: int = Field(128, ge=0, validation_alias=spelled("max_tokens", "max_new_tokens"))
    stream: bool = False
    top_logprobs_num: int = Field(0, ge=0, le=limits.PROMPT_TOP_LOGPROBS)
    logprob_start_len: int = Field(-1, ge=-1)
    return_text_in_logprobs: bool = False
    return_token_ids: bool = Field(False, validation_alias=spelled("return_token_ids", "return_prompt_token_ids"))

    @classmethod
    def reshaped(cls, value: dict[str, Any]) -> dict[str, Any]:
        """SGLang keeps the sampling fields in `sampling_params`."""
        inner = value.get("sampling_params")
        if inner is None:
            return value
        if not isinstance(inner, dict):
            raise HttpError("sampling_params must be one object, for all the prompts", "sampling_params")
        for name, given in inner.items():
            if given is not None and value.get(name) not in (None, given):
                raise HttpError(f"{name[:64]!r} is also in sampling_params; give it once", "sampling_params")
        return value | {name: given for name, given in inner.items() if given is not None} | {"sampling_params": None}

    def _listed(self) -> tuple[str, list[Any]] | None:
        if isinstance(self.prompt, list):
            return "prompt", self.prompt
        rows: Any = self.input_ids
        return ("input_ids", list(map(TokenIds, rows))) if rows and isinstance(rows[0], list) else None

    def has_several(self) -> bool:
        return self.n > 1 or self._listed() is not None

    def to_params(self) -> GenerateParams:
        if (self.prompt is None) == (self.input_ids is None) or self.prompt == []:
            raise HttpError("specify exactly one of prompt and input_ids, and not empty", "prompt")
        scores_prompt = self.return_logprob and self.logprob_start_len >= 0
        if self.max_tokens == 0 and not scores_prompt:
            raise HttpError("max_tokens is 0, which asks for nothing; raise it", "max_tokens")
        if listed := self._listed():
            if self.image_data:
                raise HttpError("image_data goes with one prompt; send a request for each", "image_data")
            field, prompts = listed
        else:
            field, prompt = self.prompt_from("prompt", self.prompt if isinstance(self.prompt, str) else None)
            prompts = [prompt]
        top = self.top_logprobs_num if self.return_logprob else None
        config = self.config(self.max_tokens, logprobs=top, return_routed_experts=self.return_routed_experts)
        return self.params_of(field, prompts, config, prompt_logprobs=self.top_logprobs_num if scores_prompt else None)


class _Writer:
    def __init__(self, body: GenerateRequest, names: TokenNames) -> None:
        self.choices: Sequence[Choice] = ()  # Once the request has started.
        self._body, self._names, self._several = body, names, body.has_several()
        self._begun: set[int] = set()

    def describe(self, piece: Piece) -> dict[str, Any]:
        """A reply's first piece tells of its prompt too. One that only keeps the stream alive may come before that."""
        is_first = piece.index not in self._begun and bool(piece.token_ids or piece.finish_reason)
        choice = self.choices[piece.index] if self.choices else None
        about = {
            "prompt_tokens": len(choice.prompt) if choice else 0,
            "completion_tokens": piece.token_count,
            "cached_tokens": choice.cached_tokens if choice else 0,
            "finish_reason": piece.finish_reason and {"type": piece.finish_reason},
            "output_token_logprobs": None,
            "routed_experts": routed_experts(piece),
        }
        if choice and self._body.return_logprob:
            about |= self._logprobs(choice, piece, is_first)
        described = {"text": piece.content, "output_ids": sliced(piece.token_ids), "meta_info": about}
        if choice and is_first:
            self._begun.add(piece.index)
            if self._body.return_token_ids:
                described["prompt_token_ids"] = sliced(choice.prompt)
        return described | {"index": piece.index} if self._several else described

    def _logprobs(self, choice: Choice, piece: Piece, is_first: bool) -> dict[str, Any]:
        """LMDeploy's pairs. SGLang's own keys have a third value, for the token's text."""
        body, start = self._body, self._body.logprob_start_len
        places = {"output": (piece.token_ids, piece.logprobs)}
        if start >= 0 and is_first:
            places["input"] = choice.prompt[start:], [{}, *choice.prompt_logprobs][start:]
        about = {}
        for side, (tokens, scores) in places.items():
            is_plain = side == "output" and not body.return_text_in_logprobs
            about[f"{side}_token_logprobs"] = (
                pairs(tokens, scores) if is_plain else column(tokens, scores, self._chosen)
            )
            if body.top_logprobs_num:
                about[f"{side}_top_logprobs"] = column(tokens, scores, self._likeliest)
        return about

    def _triple(self, token: int, logprob: float | None) -> tuple[Any, ...]:
        return logprob, token, self._names.of(token) if self._body.return_text_in_logprobs else None

    def _chosen(self, token: int, best: Scores) -> tuple[Any, ...]:
        return self._triple(token, finite(best[token]) if best else None)

    def _likeliest(self, token: int, best: Scores) -> list[tuple[Any, ...]] | None:
        return [self._triple(*entry) for entry in best_first(best, self._body.top_logprobs_num)] or None


@router.post("/generate")
async def generate(body: GenerateRequest, request: Request) -> Response:
    """Continues `prompt` or `input_ids`, with no template. A list of prompts, or `n` above 1, gives a list."""
    service = Service.of(request)
    adapter = service.adapter_of(body)
    params = await built(request, body.to_params)
    writer = _Writer(body, TokenNames(service.runner.vocabulary))
    counts: dict[int, int] = {0: 0}  # Of the choices that have not ended.

    def keep_alive() -> Text:
        index, count = next(iter(counts.items()), (0, 0))
        return event_parts(writer.describe(Piece(index, count, "", [], [])))

    async def events() -> AsyncGenerator[Text, None]:
        replies = await service.start(request, params, adapter)
        writer.choices = replies.choices
        counts.update(dict.fromkeys(range(len(replies.choices)), 0))
        async for pieces in replies:
            for piece in pieces:
                counts[piece.index] = piece.token_count
                if piece.finish_reason:
                    del counts[piece.index]
            if body.has_raw_outputs() or len(pieces) > 1 or len(pieces[0].token_ids) > 1:
                yield (part for piece in pieces for part in event_parts(writer.describe(piece)))
            else:
                yield data_event(writer.describe(pieces[0]))
        yield DONE

    if body.stream:
        return EventStream(Exchange.of(request.scope), events(), openai_failure, keep_alive)
    replies = await service.start(request, params, adapter)
    writer.choices = replies.choices
    wholes = await replies.whole()
    if body.has_several():
        return JsonReply(Sliced(lambda: (json_parts(writer.describe(whole)) for whole in wholes)))
    return JsonReply(writer.describe(wholes[0]))
