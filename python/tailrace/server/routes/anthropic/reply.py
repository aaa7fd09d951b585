"""Anthropic's message, whole or as events."""

from collections.abc import Iterator
from typing import Any

from tailrace._http.wire import EventTemplate, event_parts, named_event, new_id
from tailrace.server.replies import Choice, Piece
from tailrace.server.routes.anthropic.request import MessagesRequest
from tailrace.server.routes.anthropic.tool_input import ToolInput
from tailrace.server.routes.parts import sealed
from tailrace.text.tools import ToolCall, arguments_object

_SIGNATURE = "lmdeploy-local"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTA_KEYS = {"thinking": "thinking", "text": "text", "tool_use": "partial_json"}


class Writer:
    """Builds the message from pieces. A block stays open for as long as the reply gains more of its kind."""

    def __init__(self, body: MessagesRequest, members: dict[str, dict[str, str]], session_len: int) -> None:
        """`members` is as a Toolbox has it."""
        self.choice: Choice | None = None  # Once the request has started.
        self._body, self._members, self._session_len = body, members, session_len
        self._omits_thinking = body.omits_thinking()
        self._has_tokens = body.has_raw_outputs()
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": body.model}
        self._blocks: list[dict[str, Any]] = []
        self._open = ""
        self._texts: list[str] = []
        self._input = ToolInput()
        self._template: EventTemplate | None = None
        self._last = Piece(0, 0, "", [], [])
        self._unsent = Piece(0, 0, "", [], [])  # Tokens that no event has carried.
        self._events: list[str | Iterator[str]] = []
        self._is_started = False

    def message(self) -> dict[str, Any]:
        return (
            self._head | {"content": self._blocks} | self._ending() | {"usage": self._usage()} | self._tokens(ends=True)
        )

    def keep_alive(self) -> str:
        return self.start() + named_event("ping")

    def start(self) -> str:
        """It is given once. Ahead of the first token it has no counts, which the last event gives in any case."""
        if self._is_started:
            return ""
        self._is_started = True
        message: dict[str, Any] = self._head | {"content": []} | self._ending() | {"usage": self._usage()}
        return named_event("message_start", message=message)

    def events(self) -> str | Iterator[str]:
        """Those of the pieces added since the last call."""
        events, self._events = self._events, []
        if not self._has_tokens:
            return "".join(events)  # type: ignore[arg-type]
        return (part for event in events for part in ([event] if isinstance(event, str) else event))

    def add(self, piece: Piece) -> None:
        self._last = piece
        if self._has_tokens:
            self._unsent.token_ids += piece.token_ids
            self._unsent.logprobs += piece.logprobs
        for kind, gained in (("thinking", piece.reasoning), ("text", piece.content)):
            if gained:
                if self._open != kind:
                    self._begin(kind, {kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
                self._gain(gained)
        for call in piece.calls:
            self._call(call)
        if piece.finish_reason:
            self._end()
            if self._body.stream:
                self._tell("message_delta", delta=self._ending(), usage=self._usage(), **self._tokens(ends=True))
                self._tell("message_stop")

    def _call(self, call: ToolCall) -> None:
        if call.opens:
            self._begin("tool_use", {"id": call.id, "name": call.name, "input": {}} | self._members.get(call.name, {}))
            self._input = ToolInput()
        if call.arguments:
            self._gain(call.arguments)
        if call.closes:
            self._end()

    def _usage(self) -> dict[str, Any]:
        """As Anthropic counts, `input_tokens` leaves out those found in the cache."""
        choice = self.choice
        cached = choice.cached_tokens if choice else 0
        return {
            "input_tokens": len(choice.prompt) - cached if choice else 0,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._last.token_count,
            "output_tokens_details": {"thinking_tokens": choice.reasoning_tokens if choice and self._blocks else 0},
        }

    def _ending(self) -> dict[str, Any]:
        reason, choice = self._last.finish_reason, self.choice
        if choice and reason == "stop" and choice.generation.stop_string:
            return {"stop_reason": "stop_sequence", "stop_sequence": choice.generation.stop_string}
        is_full = choice and reason == "length" and len(choice.prompt) + self._body.max_tokens > self._session_len
        named = "model_context_window_exceeded" if is_full else _STOP_REASONS.get(reason or "")
        return {"stop_reason": named, "stop_sequence": None}

    def _tokens(self, ends: bool = False) -> dict[str, Any]:
        if not self._has_tokens:
            return {}
        if ends:
            self._unsent.finish_reason, self._unsent.routed_experts = (
                self._last.finish_reason,
                self._last.routed_experts,
            )
        outputs = self._body.raw_outputs(self._unsent)
        self._unsent = Piece(0, 0, "", [], [])
        return outputs

    def _tell(self, name: str, /, **fields: Any) -> None:
        if self._body.stream:
            self._events.append(
                event_parts({"type": name, **fields}, name) if self._has_tokens else named_event(name, **fields)
            )

    def _delta(self, text: str) -> dict[str, Any]:
        kind = "input_json" if self._open == "tool_use" else self._open
        return {"index": len(self._blocks) - 1, "delta": {"type": f"{kind}_delta", _DELTA_KEYS[self._open]: text}}

    def _gain(self, text: str) -> None:
        self._texts.append(text)
        if self._body.stream and not (self._omits_thinking and self._open == "thinking"):
            self._send(self._input.add(text) if self._open == "tool_use" else text)

    def _send(self, text: str) -> None:
        if not text:
            return
        if self._has_tokens:
            self._tell("content_block_delta", **self._delta(text), **self._tokens())
        else:
            self._template = self._template or EventTemplate(
                named_event("content_block_delta", **self._delta(EventTemplate.HOLE))
            )
            self._events.append(self._template(text))

    def _begin(self, kind: str, fields: dict[str, Any]) -> None:
        self._end()
        self._open, self._texts, self._template = kind, [], None
        self._blocks.append({"type": kind} | fields)
        self._tell("content_block_start", index=len(self._blocks) - 1, content_block=dict(self._blocks[-1]))

    def _end(self) -> None:
        if not self._open:
            return
        index, text, block = len(self._blocks) - 1, "".join(self._texts), self._blocks[-1]
        if self._open == "thinking":
            # Thinking that is not shown comes back to us in its signature.
            block |= (
                {"signature": sealed(text)} if self._omits_thinking else {"thinking": text, "signature": _SIGNATURE}
            )
            delta = {"type": "signature_delta", "signature": block["signature"]}
            self._tell("content_block_delta", index=index, delta=delta)
        elif not self._body.stream:
            block |= {"text": text} if self._open == "text" else {"input": arguments_object(text)}
        elif self._open == "tool_use":
            self._send(self._input.end(text))
        self._open = ""
        self._tell("content_block_stop", index=index)
