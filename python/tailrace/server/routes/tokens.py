"""The routes that turn text into tokens and back: LMDeploy's /v1/encode, and vLLM's and SGLang's."""

from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import Field

from tailrace._http import limits
from tailrace._http.errors import HttpError
from tailrace._http.routing import Items, built, make_router
from tailrace._http.wire import JsonReply, Sliced, json_parts, json_response, sliced, to_json
from tailrace.server.generate_params import GenerateParams
from tailrace.server.routes.chat_request import Conversation
from tailrace.server.routes.fields import Prompted, TokenId
from tailrace.server.routes.known_fields import Fields
from tailrace.server.routes.logprobs import TokenNames
from tailrace.server.service import Service
from tailrace.text.tokenizer import Tokenizer

router = make_router("Tokens")

_Texts = str | Annotated[list[str], Field(max_length=limits.PROMPTS)]
_DECODED_AT_ONCE = 2**14


class EncodeRequest(Prompted):
    input: _Texts
    do_preprocess: bool = False
    add_bos: bool = True


class TokenizeRequest(Conversation):
    prompt: _Texts | None = None
    return_token_strs: bool = False

    def to_params(self) -> GenerateParams:
        if (self.prompt is None) == (not self.messages):
            raise HttpError("specify exactly one of prompt and messages", "prompt")
        if self.prompt is None:
            return self.conversation_params({})[0]
        return self.params_of("prompt", [self.prompt] if isinstance(self.prompt, str) else self.prompt, {})


class DetokenizeRequest(Fields):
    model: str | None = None
    tokens: Items[TokenId] | Annotated[list[Items[TokenId]], Field(max_length=limits.PROMPTS)]
    skip_special_tokens: bool = False


def _rows(rows: list[list[int]]) -> Sliced:
    return Sliced(lambda: (json_parts(sliced(ids)) for ids in rows))


@router.post("/v1/encode")
async def encode(body: EncodeRequest, request: Request) -> Response:
    """The token ids of a text, or of each of a list. With `do_preprocess`, the text is a user's turn."""
    service = Service.of(request)
    service.adapter_of(body)
    texts = [body.input] if isinstance(body.input, str) else body.input
    rows = await service.encode(request, body.params_of("input", texts, {}, templated=body.do_preprocess))
    if not body.add_bos:
        rows = [ids[1:] if ids[:1] == [service.runner.vocabulary.bos_id] else ids for ids in rows]
    if isinstance(body.input, str):
        return JsonReply({"input_ids": sliced(rows[0]), "length": len(rows[0])})
    return JsonReply({"input_ids": _rows(rows), "length": list(map(len, rows))})


@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, request: Request) -> Response:
    """The tokens that /v1/completions would read for `prompt`, or /v1/chat/completions for `messages`."""
    service = Service.of(request)
    service.adapter_of(body)
    rows = await service.encode(request, await built(request, body.to_params))
    names = TokenNames(service.runner.vocabulary)

    def spelled(ids: list[int]) -> Sliced:
        return Sliced(lambda: map(to_json, map(names.of, ids)))

    reply: dict[str, Any]
    if isinstance(body.prompt, list):
        texts = Sliced(lambda: (spelled(ids).parts() for ids in rows))
        reply = {"count": list(map(len, rows)), "tokens": _rows(rows)}
    else:
        texts = spelled(rows[0])
        reply = {"count": len(rows[0]), "tokens": sliced(rows[0])}
    return JsonReply(
        reply | {"max_model_len": service.session_len, "token_strs": texts if body.return_token_strs else None}
    )


@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, request: Request) -> Response:
    """The text of `tokens`, or of each of a list, as vLLM's `prompt` and as SGLang's `text`."""
    service = Service.of(request)
    service.adapter_for(service.name if body.model is None else body.model)
    several = bool(body.tokens) and isinstance(body.tokens[0], list)
    rows: Any = body.tokens if several else [body.tokens]
    vocabulary = service.runner.vocabulary

    def decode() -> Response:
        size = 0
        for ids in rows:
            service.check_ids("tokens", ids)
            for start in range(0, len(ids), _DECODED_AT_ONCE):
                size += len(vocabulary.to_bytes(ids[start : start + _DECODED_AT_ONCE], skip_special=False))
                if size > limits.LISTED_CHARACTERS:
                    raise HttpError(f"tokens make over {limits.LISTED_CHARACTERS} bytes of text; send fewer", "tokens")
        tokenizer = Tokenizer._over(vocabulary)
        texts = [tokenizer.decode(ids, skip_special_tokens=body.skip_special_tokens) for ids in rows]
        return json_response(dict.fromkeys(("prompt", "text"), texts if several else texts[0]))

    return await built(request, decode)


@router.get("/tokenizer_info")
async def tokenizer_info(request: Request) -> Response:
    """The tokenizer's class, its named tokens and the checkpoint's chat template."""
    service = Service.of(request)
    service.adapter_for(request.query_params.get("model", service.name))
    vocabulary = service.runner.vocabulary
    settings = vocabulary.settings
    named = {
        role: None if token is None else vocabulary.to_bytes([token], skip_special=False).decode(errors="replace")
        for role, token in (("bos_token", vocabulary.bos_id), ("eos_token", vocabulary.eos_id))
    }
    return json_response(
        {"pad_token": None, "unk_token": None, **named, **settings.named_tokens}
        | {
            "tokenizer_class": settings.tokenizer_class,
            "model_max_length": service.session_len,
            "chat_template": settings.templates.get("default"),
        }
    )
