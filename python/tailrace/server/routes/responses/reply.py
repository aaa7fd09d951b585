"""A response, whole or as events."""

import itertools
import time
from typing import Any

from tailrace._http.errors import HttpError
from tailrace._http.wire import Text, event_parts, named_event, new_id, to_json
from tailrace.server.replies import Choice, Piece
from tailrace.server.routes.custom_tools import CustomInput
from tailrace.server.routes.logprobs import TokenNames
from tailrace.server.routes.parts import sealed
from tailrace.server.routes.responses.request import ResponsesRequest
from tailrace.server.routes.responses.tools import Offered, typed_call
from tailrace.text.tools import ToolCall, arguments_object

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p", "store"}
_ECHOED |= {"previous_response_id", "tool_choice", "text", "top_logprobs", "truncation"}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


class Writer:
    """Builds `response` from pieces, and the events that tell of each change."""

    def __init__(self, body: ResponsesRequest, model: str, tools: dict[str, Offered], names: TokenNames | None) -> None:
        """`names` is for a response with logprobs."""
        self.choice: Choice | None = None  # Once the request has started.
        self.output: list[dict[str, Any]] = []
        self._body, self._tools, self._names = body, tools, names
        reasoning = body.reasoning_options()
        self._summarises = reasoning.summary not in (None, "none")
        self._shows_reasoning = body.shows_reasoning()
        self._numbers = itertools.count()
        self._events: list[Text] = []
        self._is_started = False
        self._open = ""  # The type of the part being written.
        self._texts: list[str] = []
        self._custom_input = CustomInput()
        self._delta_template = ""
        self._scored = Piece(0, 0, "", [], [])  # The tokens of the text being written.
        self._unplaced = Piece(0, 0, "", [], [])
        self.response = body.model_dump(include=_ECHOED) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": self.output,
            "tools": body.tools,
            "reasoning": {"effort": reasoning.effort, "summary": reasoning.summary if self._summarises else None},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def events(self) -> Text:
        """Those since the last call."""
        events, self._events = self._events, []
        if self._names is None:
            return "".join(events)  # type: ignore[arg-type]
        return (part for event in events for part in ([event] if isinstance(event, str) else event))

    def start(self) -> None:
        if not self._is_started:
            self._tell_of_progress()

    def keep_alive(self) -> Text:
        """Codex takes no comment for a sign of life."""
        self._tell_of_progress()
        return self.events()

    def _tell_of_progress(self) -> None:
        for name in ("in_progress",) if self._is_started else ("created", "in_progress"):
            self._tell(name, response=self.response | {"output": []})
        self._is_started = True

    def fail(self, error: HttpError) -> Text:
        # Codex shortens its conversation on this code.
        code = error.code if error.code == "context_length_exceeded" else _ERROR_CODES.get(error.status, "server_error")
        self.response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        self._tell("failed", response=self.response)
        return self.events()

    def add(self, piece: Piece) -> None:
        if self._names:
            self._place_tokens(piece)
        reasoning = piece.reasoning if self._shows_reasoning else ""
        for kind, gained in (("reasoning_text", reasoning), ("output_text", piece.content)):
            if gained:
                if self._open != kind:
                    self._begin_text(kind)
                self._gain_text(gained)
        for call in piece.calls:
            self._call(call)
        if piece.finish_reason:
            self._finish(piece)

    def without_logprobs(self) -> list[dict[str, Any]]:
        """The output, as it is stored."""
        return [
            item | {"content": [part | {"logprobs": []} for part in item["content"]]}
            if item["type"] == "message"
            else item
            for item in self.output
        ]

    def _place_tokens(self, piece: Piece) -> None:
        """Tokens that the parser holds belong to whatever comes next."""
        if piece.kind in ("", "content"):
            self._unplaced.token_ids += piece.token_ids
            self._unplaced.logprobs += piece.logprobs
        else:
            self._unplaced = Piece(0, 0, "", [], [])

    def _logprobs(self, tokens: Piece) -> Any:
        return self._names.entries(tokens.token_ids, tokens.logprobs, self._body.top_logprobs) if self._names else []

    def _tell(self, name: str, /, **fields: Any) -> None:
        if self._body.stream:
            name, fields = f"response.{name}", {"sequence_number": next(self._numbers)} | fields
            if self._names:
                self._events.append(event_parts({"type": name} | fields, name))
            else:
                self._events.append(named_event(name, **fields))

    def _tell_of_item(self, name: str, /, **fields: Any) -> None:
        self._tell(name, item_id=self.output[-1]["id"], output_index=len(self.output) - 1, **fields)

    def _tell_delta(self, name: str, text: str, **fields: Any) -> None:
        """Most events are these, so what an item's have in common is serialised once."""
        if not self._body.stream:
            return
        if not self._delta_template:
            place = {"item_id": self.output[-1]["id"], "output_index": len(self.output) - 1}
            self._delta_template = named_event(f"response.{name}.delta", **place, **fields).removesuffix("}\n\n")
        number = next(self._numbers)
        self._events.append(f'{self._delta_template},"sequence_number":{number},"delta":{to_json(text)}}}\n\n')

    def _begin_item(self, id_prefix: str, /, **fields: Any) -> None:
        self._end_text("completed")
        self._texts, self._delta_template = [], ""
        self.output.append({"id": new_id(id_prefix), "status": "in_progress", **fields})
        self._tell("output_item.added", output_index=len(self.output) - 1, item=self.output[-1])

    def _end_item(self, **fields: Any) -> None:
        self.output[-1] = self.output[-1] | fields  # A new dict, as an event that has yet to be written holds the old.
        self._tell("output_item.done", output_index=len(self.output) - 1, item=self.output[-1])

    def _part(self, logprobs: Any) -> dict[str, Any]:
        extras = {"annotations": [], "logprobs": logprobs} if self._open == "output_text" else {}
        return {"type": self._open, "text": "".join(self._texts)} | extras

    def _begin_text(self, kind: str) -> None:
        if kind == "output_text":
            self._begin_item("msg_", type="message", role="assistant", content=[])
        else:
            self._begin_item("rs_", type="reasoning", summary=[], content=[])
        self._open, self._scored = kind, Piece(0, 0, "", [], [])
        self._tell_of_item("content_part.added", content_index=0, part=self._part([]))

    def _gain_text(self, text: str) -> None:
        self._texts.append(text)
        if self._names and self._open == "output_text":
            tokens, self._unplaced = self._unplaced, Piece(0, 0, "", [], [])
            self._scored.extend(tokens)
            self._tell_of_item("output_text.delta", content_index=0, delta=text, logprobs=self._logprobs(tokens))
        else:
            self._tell_delta(self._open, text, content_index=0, logprobs=[])

    def _end_text(self, status: str) -> None:
        if not self._open:
            return
        logprobs = self._logprobs(self._scored) if self._open == "output_text" else []
        part, self._open = self._part(logprobs), ""
        self._tell_of_item(f"{part['type']}.done", content_index=0, text=part["text"], logprobs=logprobs)
        self._tell_of_item("content_part.done", content_index=0, part=part)
        more = self._reasoning_fields(part["text"]) if part["type"] == "reasoning_text" else {}
        self._end_item(status=status, content=[part], **more)

    def _reasoning_fields(self, text: str) -> dict[str, Any]:
        """Some clients show, or send back, only these. The summary is the reasoning itself."""
        fields: dict[str, Any] = {}
        if "reasoning.encrypted_content" in self._body.include:
            fields["encrypted_content"] = sealed(text)
        if self._summarises:
            fields["summary"] = [part := {"type": "summary_text", "text": text}]
            self._tell_of_item("reasoning_summary_part.added", summary_index=0, part=part | {"text": ""})
            self._tell_of_item("reasoning_summary_text.delta", summary_index=0, delta=text)
            self._tell_of_item("reasoning_summary_text.done", summary_index=0, text=text)
            self._tell_of_item("reasoning_summary_part.done", summary_index=0, part=part)
        return fields

    def _call(self, call: ToolCall) -> None:
        tool = self._tools[call.name]
        if tool.type not in ("function", "custom"):
            self._typed_call(tool, call)
            return
        is_custom = tool.type == "custom"
        kind, key = ("custom_tool_call", "input") if is_custom else ("function_call", "arguments")
        if call.opens:
            named = {"name": tool.name, key: ""} | ({"namespace": tool.namespace} if tool.namespace else {})
            self._begin_item("ctc_" if is_custom else "fc_", type=kind, call_id=call.id, **named)
            self._custom_input = CustomInput()
        if gained := self._custom_input.add(call.arguments, call.closes) if is_custom else call.arguments:
            self._texts.append(gained)
            self._tell_delta(f"{kind}_{key}", gained)
        if call.closes:
            whole = "".join(self._texts)
            is_whole = self._custom_input.is_whole if is_custom else _object(whole) is not None
            self._tell_of_item(f"{kind}_{key}.done", name=tool.name, **{key: whole})
            self._end_item(status="completed" if is_whole else "incomplete", **{key: whole})

    def _typed_call(self, tool: Offered, call: ToolCall) -> None:
        """These items hold objects, so each comes whole. One that was cut short can only be a function's call."""
        if call.opens:
            self._end_text("completed")
            self._texts = []
        self._texts.append(call.arguments)
        if call.closes:
            whole = "".join(self._texts)
            arguments = _object(whole)
            cut = {"type": "function_call", "name": call.name, "arguments": whole}
            self._begin_item("tc_", call_id=call.id, **cut if arguments is None else typed_call(tool.type, arguments))
            self._end_item(status="incomplete" if arguments is None else "completed")

    def _finish(self, piece: Piece) -> None:
        assert self.choice
        only_caches = self._body.prompt_cache_options.prewarm
        is_cut = piece.finish_reason == "length" and not only_caches
        status = "incomplete" if is_cut or piece.finish_reason == "abort" else "completed"
        if not self.output and not only_caches:
            self._begin_text("output_text")
        self._scored.extend(self._unplaced)
        self._end_text(status)
        read = len(self.choice.prompt)
        self.response["status"] = status
        self.response["incomplete_details"] = {"reason": "max_output_tokens"} if is_cut else None
        self.response["usage"] = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": self.choice.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": piece.token_count,
            "output_tokens_details": {"reasoning_tokens": self.choice.reasoning_tokens},
            "total_tokens": read + piece.token_count,
        }
        self._tell(status, response=self.response)


def _object(arguments: str) -> dict[str, Any] | None:
    """None if they are no JSON object."""
    found = arguments_object(arguments)
    return None if found == {"INVALID_JSON": arguments} else found
