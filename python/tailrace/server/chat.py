"""OpenAI's chat completions."""

from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import ConfigDict, Field
from typing_extensions import Required, TypedDict

from tailrace.server import limits
from tailrace.server.errors import HttpError
from tailrace.server.fields import RawTokens, TokenCount, Tools
from tailrace.server.openai_shapes import OpenAiRequest, best_first, envelope, streamed_response, whole_response
from tailrace.server.orders import Order
from tailrace.server.replies import Piece
from tailrace.server.routing import Items, make_router
from tailrace.server.service import Service
from tailrace.server.wire import finite
from tailrace.text.tools import ToolCall
from tailrace.text.vocabulary import Vocabulary

router = make_router("OpenAI")


class ChatMessage(TypedDict, total=False):
    __pydantic_config__ = ConfigDict(extra="allow")  # type: ignore[misc]

    role: Required[Literal["system", "developer", "user", "assistant", "tool", "environment", "observation"]]
    content: str | Items[dict[str, Any]] | None
    reasoning_content: str | None
    name: str | None
    tool_calls: Items[dict[str, Any]] | None
    tool_call_id: str | None


ChatMessages = Annotated[list[ChatMessage], Field(max_length=limits.MESSAGES)]


def plain_messages(messages: ChatMessages) -> list[dict[str, Any]]:
    """Templates test for keys, so null ones go, but a null content is an empty one."""
    return [
        {key: value for key, value in message.items() if value is not None or key == "content"}
        | {"role": "system" if message["role"] == "developer" else message["role"]}
        for message in messages
    ]


class ChatRequest(OpenAiRequest, RawTokens):
    messages: ChatMessages | str = []
    max_completion_tokens: TokenCount | None = None
    max_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=limits.TOP_LOGPROBS)
    tools: Tools | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    enable_thinking: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    do_preprocess: bool = True

    def order(self) -> Order:
        if self.top_logprobs and not self.logprobs:
            raise HttpError("top_logprobs needs logprobs to be true", "top_logprobs")
        given = self.messages if isinstance(self.messages, str) else plain_messages(self.messages)
        field, prompt = self.prompt_from("messages", given)
        config = self.config(
            self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs or self.return_logprob else None,
            response_format=self.response_format,
        )
        switches = {"enable_thinking": self.enable_thinking, "reasoning_effort": self.reasoning_effort}
        return Order(
            field,
            [prompt],
            config,
            templated=self.do_preprocess and isinstance(given, list) and field == "messages",
            n=self.n,
            variables={name: value for name, value in switches.items() if value is not None}
            | self.chat_template_kwargs,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            session_id=self.session_id,
        )


def _logprobs(piece: Piece, count: int, vocabulary: Vocabulary) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = vocabulary.to_bytes([token], skip_special=False)
        return {"token": data.decode(errors="backslashreplace"), "logprob": finite(logprob), "bytes": list(data)}

    content = [
        entry(token, best[token]) | {"top_logprobs": [entry(*other) for other in best_first(best, count)]}
        for token, best in piece.scored_tokens()
    ]
    return {"content": content, "refusal": None}


def _call(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _delta(piece: Piece) -> dict[str, Any]:
    delta: dict[str, Any] = {"role": "assistant", "content": piece.content}
    if piece.reasoning:
        delta["reasoning_content"] = piece.reasoning
    if piece.calls:
        delta["tool_calls"] = [{"index": call.index} | _call(call) for call in piece.calls]
    return delta


def _message(piece: Piece) -> dict[str, Any]:
    return {
        "role": "assistant",
        "content": piece.content or (None if piece.calls or piece.reasoning else ""),
        "reasoning_content": piece.reasoning or None,
        "tool_calls": list(map(_call, piece.calls)) or None,
    }


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    """A reply to a conversation. A string for `messages` is a prompt with no template."""
    service = Service.of(request)
    adapter = service.adapter_for(body.model)
    replies = await service.start(request, body.order(), adapter)

    def describe(piece: Piece) -> dict[str, Any]:
        scored = body.logprobs and (piece.token_ids or not body.stream)
        return {
            "index": piece.index,
            **({"delta": _delta(piece)} if body.stream else {"message": _message(piece)}),
            "logprobs": _logprobs(piece, body.top_logprobs, service.runner.vocabulary) if scored else None,
            "finish_reason": piece.finish_reason,
            **body.raw_outputs(piece),
        }

    if not body.stream:
        return await whole_response(envelope("chatcmpl-", "chat.completion", body), body, replies, describe)
    only_text = not (body.logprobs or body.return_logprob or body.return_token_ids)
    return streamed_response(envelope("chatcmpl-", "chat.completion.chunk", body), body, replies, describe, only_text)
