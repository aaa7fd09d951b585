"""OpenAI's Responses, with nothing stored between requests."""

import itertools
import time
from collections.abc import AsyncGenerator
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import BeforeValidator, Field

from tailrace.server import limits
from tailrace.server.errors import HttpError
from tailrace.server.fields import Sampling, TokenCount, Tools
from tailrace.server.orders import Order
from tailrace.server.replies import Choice, Piece
from tailrace.server.routing import Body, Items, make_router
from tailrace.server.service import Service
from tailrace.server.wire import EventStream, json_response, named_event, new_id
from tailrace.text.tools import ToolCall

router = make_router("OpenAI")

_STATEFUL = ("background", "conversation", "previous_response_id", "prompt", "context_management")
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p"}


class TextPart(Body):
    type: Literal["input_text", "output_text", "text", "reasoning_text"]
    text: str


class ImagePart(Body):
    type: Literal["input_image"]
    image_url: str
    detail: str = "auto"


_Content = str | Items[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


class MessageItem(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CallOutputItem(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: _Content


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: Items[TextPart] = []


_Item = Annotated[
    MessageItem | CallItem | CallOutputItem | ReasoningItem,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class TextOptions(Body):
    format: dict[str, Any] = {"type": "text"}


class ReasoningOptions(Body):
    effort: str | None = None


def _content(content: str | list[Any]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content
    return [
        {"type": "text", "text": part.text}
        if isinstance(part, TextPart)
        else {"type": "image_url", "image_url": {"url": part.image_url, "detail": part.detail}}
        for part in content
    ]


def _messages(items: list[_Item]) -> list[dict[str, Any]]:
    """An assistant's reasoning, text and calls are items apart here, and one message to a template."""
    messages: list[dict[str, Any]] = []
    for item in items:
        if isinstance(item, CallOutputItem):
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": _content(item.output)})
        elif isinstance(item, MessageItem) and item.role != "assistant":
            messages.append({"role": "user" if item.role == "user" else "system", "content": _content(item.content)})
        else:
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or (last["content"] and not isinstance(item, CallItem)):
                messages.append(last := {"role": "assistant", "content": ""})
            if isinstance(item, CallItem):
                function = {"name": item.name, "arguments": item.arguments}
                last.setdefault("tool_calls", []).append({"id": item.call_id, "type": "function", "function": function})
            elif isinstance(item, ReasoningItem):
                last["reasoning_content"] = "".join(part.text for part in item.content)
            else:
                last["content"] = _content(item.content)
    return messages


class ResponsesRequest(Sampling):
    model: str | None = None
    input: str | Annotated[list[_Item], Field(min_length=1, max_length=limits.MESSAGES)]
    instructions: str | None = None
    max_output_tokens: TokenCount | None = None
    stream: bool = False
    tools: Tools = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    metadata: dict[str, str] = Field({}, max_length=1024)
    background: Any = None
    conversation: Any = None
    previous_response_id: Any = None
    prompt: Any = None
    context_management: Any = None

    def order(self) -> Order:
        for name in _STATEFUL:
            if getattr(self, name):
                raise HttpError(f"{name} is set, but this server stores nothing; send it all in input", name)
        messages = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else _messages(self.input)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        wanted = self.text.format
        if wanted.get("type") == "json_schema":
            wanted = {"type": "json_schema", "json_schema": {key: wanted[key] for key in wanted if key != "type"}}
        return Order(
            "input",
            [messages],
            self.config(self.max_output_tokens, response_format=wanted),
            templated=True,
            variables={"reasoning_effort": self.reasoning.effort} if self.reasoning.effort else {},
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            session_id=self.session_id,
        )


class _Writer:
    """Builds `response` from pieces, and gives the events that tell of each change."""

    def __init__(self, body: ResponsesRequest, model: str, choice: Choice) -> None:
        self._choice = choice
        self._numbers = itertools.count()
        self._output: list[dict[str, Any]] = []
        self._open = ""  # The type of the part being written.
        self._texts: list[str] = []
        self.response = body.model_dump(include=_ECHOED | {"tools", "tool_choice", "text", "reasoning"}) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self._output,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def begin(self) -> str:
        return self._event("created", response=self.response) + self._event("in_progress", response=self.response)

    def add(self, piece: Piece) -> str:
        events = ""
        for kind, gained in (("reasoning_text", piece.reasoning), ("output_text", piece.content)):
            if gained and self._open != kind:
                events += self._end_text("completed") + self._begin_text(kind)
            if gained:
                self._texts.append(gained)
                events += self._item_event(f"{kind}.delta", content_index=0, delta=gained, logprobs=[])
        for call in piece.calls:
            events += self._end_text("completed") + self._call(call)
        return events + self._finish(piece) if piece.finish_reason else events

    def fail(self, error: HttpError) -> str:
        self.response |= {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        return self._event("failed", response=self.response)

    def _event(self, name: str, /, **fields: Any) -> str:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _item_event(self, name: str, /, **fields: Any) -> str:
        return self._event(name, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _begin_item(self, id_prefix: str, **fields: Any) -> str:
        self._output.append({"id": new_id(id_prefix), "status": "in_progress", **fields})
        return self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _end_item(self, **fields: Any) -> str:
        self._output[-1] |= fields
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _part(self) -> dict[str, Any]:
        extras: dict[str, Any] = {"annotations": [], "logprobs": []} if self._open == "output_text" else {}
        return {"type": self._open, "text": "".join(self._texts)} | extras

    def _begin_text(self, kind: str) -> str:
        self._open, self._texts = kind, []
        if kind == "output_text":
            added = self._begin_item("msg_", type="message", role="assistant", content=[])
        else:
            added = self._begin_item("rs_", type="reasoning", summary=[], content=[])
        return added + self._item_event("content_part.added", content_index=0, part=self._part())

    def _end_text(self, status: str) -> str:
        if not self._open:
            return ""
        part, self._open = self._part(), ""
        return (
            self._item_event(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=[])
            + self._item_event("content_part.done", content_index=0, part=part)
            + self._end_item(status=status, content=[part])
        )

    def _call(self, call: ToolCall) -> str:
        return (
            self._begin_item("fc_", type="function_call", call_id=call.id, name=call.name, arguments="")
            + self._item_event("function_call_arguments.delta", delta=call.arguments)
            + self._item_event("function_call_arguments.done", name=call.name, arguments=call.arguments)
            + self._end_item(status="completed", arguments=call.arguments)
        )

    def _finish(self, piece: Piece) -> str:
        status = "incomplete" if piece.finish_reason == "length" else "completed"
        ended = ("" if self._output else self._begin_text("output_text")) + self._end_text(status)
        read = len(self._choice.prompt)
        self.response["status"] = status
        self.response["incomplete_details"] = {"reason": "max_output_tokens"} if status == "incomplete" else None
        self.response["usage"] = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": self._choice.cached_tokens},
            "output_tokens": piece.token_count,
            "output_tokens_details": {"reasoning_tokens": self._choice.reasoning_tokens},
            "total_tokens": read + piece.token_count,
        }
        return ended + self._event(status, response=self.response)


@router.post("/v1/responses")
async def responses(body: ResponsesRequest, request: Request) -> Response:
    """A reply to a conversation, all of which is in `input`."""
    service = Service.of(request)
    model = service.name if body.model is None else body.model
    adapter = service.adapter_for(model)
    replies = await service.start(request, body.order(), adapter)
    writer = _Writer(body, model, replies.choices[0])

    async def events() -> AsyncGenerator[str, None]:
        yield writer.begin()
        async for pieces in replies:
            yield "".join(map(writer.add, pieces))

    if body.stream:
        return EventStream(replies.exchange, events(), writer.fail)
    writer.add(*await replies.whole())
    return json_response(writer.response)
