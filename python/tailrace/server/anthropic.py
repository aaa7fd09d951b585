"""Anthropic's messages."""

import json
import time
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import Field

from tailrace.server import limits
from tailrace.server.errors import HttpError
from tailrace.server.fields import RawTokens, Sampling, StopStrings, TokenCount
from tailrace.server.orders import Order
from tailrace.server.replies import Choice, Piece
from tailrace.server.routing import Body, Items, make_router
from tailrace.server.service import Service
from tailrace.server.wire import EventStream, anthropic_failure, json_response, named_event, new_id

router = make_router("Anthropic")

_SIGNATURE = "lmdeploy-local"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class TextBlock(Body):
    type: Literal["text"]
    text: str


class ImageSource(Body):
    type: Literal["base64", "url"]
    media_type: str = "image/png"
    data: str = ""
    url: str = ""


class ImageBlock(Body):
    type: Literal["image"]
    source: ImageSource


class ThinkingBlock(Body):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUseBlock(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResultBlock(Body):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[Annotated[TextBlock | ImageBlock, Field(discriminator="type")]] = ""


_Block = Annotated[TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")]


class Turn(Body):
    role: Literal["system", "user", "assistant"]
    content: str | Items[_Block]


class Tool(Body):
    name: str
    description: str = ""
    input_schema: dict[str, Any]


class ToolChoice(Body):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def as_openai(self) -> str | dict[str, str]:
        return {"name": self.name} if self.type == "tool" else "required" if self.type == "any" else self.type


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None


def _content(blocks: str | list[Any]) -> str | list[dict[str, Any]]:
    """The text and the images."""
    if isinstance(blocks, str):
        return blocks
    parts: list[dict[str, Any]] = []
    for block in blocks:
        if isinstance(block, TextBlock):
            parts.append({"type": "text", "text": block.text})
        elif isinstance(block, ImageBlock):
            url = block.source.url if block.source.type == "url" else f"data:image/*;base64,{block.source.data}"
            parts.append({"type": "image_url", "image_url": url})
    return parts


def _messages(turn: Turn) -> list[dict[str, Any]]:
    """A tool's result is a message of its own, ahead of the rest of the turn."""
    results: list[dict[str, Any]] = []
    message: dict[str, Any] = {"role": turn.role, "content": _content(turn.content)}
    for block in () if isinstance(turn.content, str) else turn.content:
        if isinstance(block, ToolResultBlock):
            results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": _content(block.content)})
        elif isinstance(block, ToolUseBlock):
            call = {"id": block.id, "type": "function", "function": {"name": block.name, "arguments": block.input}}
            message.setdefault("tool_calls", []).append(call)
        elif isinstance(block, ThinkingBlock):
            message["reasoning_content"] = message.get("reasoning_content", "") + block.thinking
    return results if results and not message["content"] else [*results, message]


class CountRequest(RawTokens):
    model: str
    messages: list[Turn] = Field(max_length=limits.MESSAGES)
    system: str | Items[TextBlock] = ""
    tools: Items[Tool] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None

    def order(self, config: dict[str, Any]) -> Order:
        messages = [message for turn in self.messages for message in _messages(turn)]
        if messages and self.system:
            messages.insert(0, {"role": "system", "content": _content(self.system)})
        field, prompt = self.prompt_from("messages", messages)
        functions = ({"name": t.name, "description": t.description, "parameters": t.input_schema} for t in self.tools)
        return Order(
            field,
            [prompt],
            config,
            templated=field == "messages",
            variables={"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {},
            tools=list(functions),
            tool_choice=self.tool_choice.as_openai(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
        )


class MessagesRequest(CountRequest, Sampling):
    max_tokens: TokenCount
    stop_sequences: StopStrings | None = None
    stream: bool = False
    output_config: OutputConfig = OutputConfig()


def _service(request: Request, model: str) -> Service:
    if not request.headers.get("anthropic-version"):
        raise HttpError("Missing required header: anthropic-version")
    service = Service.of(request)
    service.adapter_for(model)
    return service


def _message(body: MessagesRequest, choice: Choice, whole: Piece) -> dict[str, Any]:
    blocks: list[dict[str, Any]] = []
    if whole.reasoning:
        blocks.append({"type": "thinking", "thinking": whole.reasoning, "signature": _SIGNATURE})
    if whole.content:
        blocks.append({"type": "text", "text": whole.content})
    for call in whole.calls:
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)})
    head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": body.model, "content": blocks}
    usage = {"input_tokens": len(choice.prompt), "output_tokens": whole.token_count}
    return head | _ending(choice, whole) | {"usage": usage}


def _ending(choice: Choice, piece: Piece) -> dict[str, Any]:
    matched = (piece.finish_reason == "stop" and choice.generation.stop_string) or None
    reason = "stop_sequence" if matched else _STOP_REASONS.get(piece.finish_reason or "")
    return {"stop_reason": reason, "stop_sequence": matched}


class _Events:
    """A block stays open for as long as the reply gains more of its kind."""

    def __init__(self, body: MessagesRequest, choice: Choice) -> None:
        self._body, self._choice = body, choice
        self._index = -1
        self._open = ""
        self._unsent = Piece(0, 0, "", [], [])  # Tokens that no delta has carried.

    def add(self, piece: Piece) -> str:
        text = ""
        self._unsent.token_ids += piece.token_ids
        self._unsent.logprobs += piece.logprobs
        for kind, gained in (("thinking", piece.reasoning), ("text", piece.content)):
            if gained and self._open != kind:
                text += self._begin(kind, {kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            if gained:
                text += self._delta({"type": f"{kind}_delta", kind: gained})
        for call in piece.calls:
            text += self._begin("tool_use", {"id": call.id, "name": call.name, "input": {}})
            text += self._delta({"type": "input_json_delta", "partial_json": call.arguments})
        if piece.finish_reason:
            usage = {"output_tokens": piece.token_count}
            text += self._end()
            text += named_event("message_delta", delta=_ending(self._choice, piece), usage=usage, **self._tokens())
            text += named_event("message_stop")
        return text

    def _tokens(self) -> dict[str, Any]:
        outputs = self._body.raw_outputs(self._unsent)
        self._unsent.token_ids, self._unsent.logprobs = [], []
        return outputs

    def _delta(self, delta: dict[str, str]) -> str:
        return named_event("content_block_delta", index=self._index, delta=delta, **self._tokens())

    def _begin(self, kind: str, fields: dict[str, Any]) -> str:
        ended = self._end()
        self._index, self._open = self._index + 1, kind
        return ended + named_event("content_block_start", index=self._index, content_block={"type": kind} | fields)

    def _end(self) -> str:
        signed = self._delta({"type": "signature_delta", "signature": _SIGNATURE}) if self._open == "thinking" else ""
        return signed + named_event("content_block_stop", index=self._index) if self._open else ""


@router.post("/v1/messages")
async def messages(body: MessagesRequest, request: Request) -> Response:
    """A reply to a conversation. One that ends on the assistant's turn is continued."""
    service = _service(request, body.model)
    wanted = body.output_config.format
    config = body.config(
        body.max_tokens,
        stop=body.stop_sequences,
        logprobs=0 if body.return_logprob else None,
        response_format=wanted
        and {"type": "json_schema", "json_schema": {"name": "reply", "schema": wanted.json_schema}},
    )
    replies = await service.start(request, body.order(config), service.adapter_for(body.model))
    [choice] = replies.choices

    async def events() -> AsyncGenerator[str, None]:
        yield named_event("message_start", message=_message(body, choice, Piece(0, 0, "", [], [])))
        writer = _Events(body, choice)
        async for pieces in replies:
            yield "".join(map(writer.add, pieces))

    if body.stream:
        return EventStream(replies.exchange, events(), anthropic_failure)
    [whole] = await replies.whole()
    return json_response(_message(body, choice, whole) | body.raw_outputs(whole))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountRequest, request: Request) -> Response:
    """The `input_tokens` that /v1/messages would report."""
    [ids] = await _service(request, body.model).encode(request, body.order({}))
    return json_response({"input_tokens": len(ids)})


@router.get("/anthropic/v1/models")
async def anthropic_models(request: Request) -> Response:
    """The served model, then its adapters."""
    service = Service.of(request)
    created = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(service.created))
    models = [{"type": "model", "id": name, "display_name": name, "created_at": created} for name in service.models]
    return json_response({"data": models, "has_more": False, "first_id": service.name, "last_id": service.models[-1]})
