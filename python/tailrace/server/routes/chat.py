"""OpenAI's chat completions."""

import functools
from typing import Any

from fastapi import Request, Response

from tailrace._http.routing import built, make_router
from tailrace._http.wire import data_event, sliced
from tailrace.server.replies import Piece
from tailrace.server.routes.chat_request import CallShapes, ChatRequest
from tailrace.server.routes.custom_tools import CustomInput
from tailrace.server.routes.logprobs import TokenNames
from tailrace.server.routes.openai_shapes import Writer
from tailrace.server.service import Service
from tailrace.text.tools import ToolCall, joined_calls
from tailrace.text.vocabulary import Vocabulary

router = make_router("OpenAI")


class _Writer(Writer):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatRequest, shapes: CallShapes, vocabulary: Vocabulary) -> None:
        self._has_tokens = body.logprobs or body.has_raw_outputs()
        super().__init__(body, only_text=not self._has_tokens)
        self._request, self._shapes, self._vocabulary = body, shapes, vocabulary
        self._names = TokenNames(vocabulary, body.return_tokens_as_token_ids) if self._has_tokens else None
        self._shows_reasoning, self._echoed = body.shows_reasoning(), body.echoed()
        self._is_open = False
        self._inputs: dict[int, CustomInput] = {}  # Of the custom call that each choice is writing.

    def nothing(self, index: int) -> dict[str, Any]:
        return {"index": index, "delta": {"content": ""}, "logprobs": None, "finish_reason": None}

    def opening(self) -> str:
        """The client joins every string that it gets, so the role comes once. It lists choices as they first appear."""
        if self._is_open:
            return ""
        self._is_open = True
        delta = {"delta": {"role": "assistant", "content": self._echoed}}
        return "".join(data_event(self.chunk(self.nothing(index) | delta)) for index in range(self._request.n))

    def about_prompt(self) -> dict[str, Any]:
        body, choice = self._request, self.choices[0]
        about: dict[str, Any] = {"prompt_token_ids": sliced(choice.prompt)} if body.return_token_ids else {}
        if body.prompt_logprobs is not None:
            names = TokenNames(self._vocabulary)
            about["prompt_logprobs"] = names.of_prompt(choice.prompt_logprobs, body.prompt_logprobs)
        if body.return_prompt_text:
            about["prompt_text"] = self._vocabulary.to_bytes(choice.prompt, skip_special=False).decode(errors="replace")
        return about

    def describe(self, piece: Piece) -> dict[str, Any]:
        body, reason = self._request, piece.finish_reason
        described: dict[str, Any] = {
            "index": piece.index,
            **({"delta": self._delta(piece)} if body.stream else {"message": self._message(piece)}),
            "logprobs": None,
            "finish_reason": "function_call" if reason == "tool_calls" and self._shapes.as_function_call else reason,
        }
        if self._names is None:
            return described
        if body.logprobs and (piece.token_ids or not body.stream):
            entries = self._names.entries(piece.token_ids, piece.logprobs, body.top_logprobs)
            described["logprobs"] = {"content": entries, "refusal": None}
        if body.return_token_ids:
            described["token_ids"] = sliced(piece.token_ids)
        return described | body.raw_outputs(piece)

    def _delta(self, piece: Piece) -> dict[str, Any]:
        delta: dict[str, Any] = {"content": piece.content}
        if piece.reasoning and self._shows_reasoning:
            delta["reasoning_content"] = piece.reasoning
        if piece.calls and self._shapes.as_function_call:
            delta["function_call"] = self._call(piece.index, *joined_calls(piece.calls))["function"]
        elif piece.calls:
            delta["tool_calls"] = [{"index": call.index} | self._call(piece.index, call) for call in piece.calls]
        return delta

    def _message(self, piece: Piece) -> dict[str, Any]:
        calls = [self._call(piece.index, call) for call in piece.calls]
        older = {"function_call": calls.pop()["function"]} if calls and self._shapes.as_function_call else {}
        return {
            "role": "assistant",
            "content": self._echoed + piece.content or (None if piece.calls or piece.reasoning else ""),
            "refusal": None,
            "reasoning_content": (self._shows_reasoning and piece.reasoning) or None,
            "tool_calls": calls or None,
            **older,
        }

    def _call(self, choice_index: int, call: ToolCall) -> dict[str, Any]:
        """Only a call's first fragment has its id and name."""
        kind, fields = "function", {"arguments": call.arguments}
        if call.name in self._shapes.custom:
            if call.opens:
                self._inputs[choice_index] = CustomInput()
            kind, fields = "custom", {"input": self._inputs[choice_index].add(call.arguments, call.closes)}
        return {"id": call.id, "type": kind, kind: {"name": call.name} | fields} if call.opens else {kind: fields}


@router.post("/v1/chat/completions")
async def chat_completions(body: ChatRequest, request: Request) -> Response:
    """A reply to a conversation. A string for `messages` is a prompt with no template."""
    service = Service.of(request)
    adapter = service.adapter_of(body)
    params, shapes = await built(request, body.to_params)
    start = functools.partial(service.start, request, params, adapter)
    return await _Writer(body, shapes, service.runner.vocabulary).respond(request, start)
