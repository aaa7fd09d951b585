"""What a chat template can hold, found by giving it small conversations. Each is tried when it first matters."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from tailrace._core import InvalidArgumentError
from tailrace.text.call_formats import CALL_FORMATS, CallFormat
from tailrace.text.codec import shared_length
from tailrace.text.conversation import Message
from tailrace.text.reasoning import Markers

# Renders just these messages with just these variables, or raises InvalidArgumentError.
Fill = Callable[[list[Message], dict[str, Any]], str]

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "Zoffered", "description": "A tool", "parameters": _SCHEMA}}]


class CallShape(NamedTuple):
    """How a template takes earlier calls."""

    ids: str = ""  # Any, or "short" or "named".
    arguments_as_text: bool = False
    no_content: str | None = ""


def named_id(name: str, number: int) -> str:
    """Kimi's templates write this in the place of the name."""
    return f"functions.{name}:{number}"


def _turn(role: str, content: Any, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


_USER, _ANSWER = _turn("user", "Zuser"), _turn("assistant", "Zanswer")
_THOUGHT: dict[str, Any] = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), "Zthought")


def _exchange(shape: CallShape, count: int = 1, **fields: Any) -> list[Message]:
    """A turn of calls, and their results."""
    calls, results = [], []
    for number in range(count):
        name = f"Zname{number}"
        ids = {"short": f"abcdefgh{number}", "named": named_id(name, number)}
        call_id = ids.get(shape.ids, f"call_0123456789{number}")
        arguments = '{"key": "Zvalue"}' if shape.arguments_as_text else {"key": "Zvalue"}
        calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})
        results.append(_turn("tool", f"Zresult{number}", tool_call_id=call_id, name=name))
    return [_turn("assistant", shape.no_content, tool_calls=calls) | fields, *results]


class Traits:
    def __init__(self, fill: Fill, call_format: str | None = None, markers: Markers | None = None) -> None:
        """The template's source may show its format of calls, and its markers of reasoning."""
        self.fill = fill
        self.call_format = call_format
        self.format: CallFormat = CALL_FORMATS[call_format or "qwen"]
        self.markers = markers
        self.has_told = False  # Of our own prompt for tools.
        self._parts: dict[str, bool] = {}
        self._efforts: dict[str, bool] = {}

    def _text(self, messages: list[Message], **variables: Any) -> str:
        """Empty if the template refuses."""
        try:
            return self.fill(messages, {"add_generation_prompt": True} | self._usual | variables)
        except InvalidArgumentError:
            return ""

    @functools.cached_property
    def _usual(self) -> dict[str, Any]:
        try:
            self.fill([_USER], {"add_generation_prompt": True})
        except InvalidArgumentError:
            return {"tools": _TOOLS}
        return {}

    @functools.cached_property
    def _is_opaque(self) -> bool:
        """It needs variables that we cannot guess, so it is given what the caller gave."""
        return "Zuser" not in self._text([_USER])

    def _holds(self, messages: list[Message], *words: str, **variables: Any) -> bool:
        """Whether the prompt has the words, in this order."""
        text, at = self._text(messages, **variables), 0
        return self._is_opaque or all((at := text.find(word, at)) >= 0 for word in words)

    @functools.cached_property
    def system(self) -> bool:
        return self._holds([_turn("system", "Zone"), _USER], "Zone")

    @functools.cached_property
    def system_alone(self) -> bool:
        return self._holds([_turn("system", "Zone")], "Zone")

    @functools.cached_property
    def system_before_others(self) -> bool:
        """Mistral's put it in the last message, and only if that is the user's."""
        return self._holds([_turn("system", "Zone"), _USER, _ANSWER], "Zone")

    @functools.cached_property
    def several_systems(self) -> bool:
        return self._holds([_turn("system", "Zone"), _turn("system", "Ztwo"), _USER], "Zone", "Ztwo")

    @functools.cached_property
    def late_system(self) -> bool:
        messages = [_turn("system", "Zone"), _USER, _ANSWER, _turn("system", "Ztwo"), _turn("user", "Zlast")]
        return self._holds(messages, "Zone", "Zanswer", "Ztwo", "Zlast")

    def reads_parts(self, role: str) -> bool:
        """Whether it makes of a list of texts what it makes of one text, blanks aside."""

        def squeezed(content: Any) -> str:
            around = {"system": ([], [_USER]), "assistant": ([_USER], [_USER]), "user": ([], [])}
            *before, message = [_USER, *_exchange(self.calls or CallShape())]
            before, after = around.get(role, (before, []))
            message = message | {"content": content} if role == "tool" else _turn(role, content)
            return "".join(self._text([*before, message, *after]).split())

        if role in ("system", "user", "assistant", "tool") and role not in self._parts:
            listed = squeezed([{"type": "text", "text": text} for text in ("Zone", "Ztwo")])
            self._parts[role] = "ZoneZtwo" in listed and listed == squeezed("ZoneZtwo")
        return self._parts.get(role, False)

    @functools.cached_property
    def parts_with_calls(self) -> bool:
        """Kimi K2's first template prints a list beside calls as Python does."""
        content = [{"type": "text", "text": "Zanswer"}]
        text = self._text([_USER, *_exchange(self.calls or CallShape(), content=content)], tools=_TOOLS)
        return "'Zanswer'" not in text

    @functools.cached_property
    def tools(self) -> bool:
        return self._holds([_USER], "Zoffered", tools=_TOOLS)

    @functools.cached_property
    def tools_in_system(self) -> bool:
        """Phi-4-mini's takes them as text, in a field of the system message."""
        return self._holds([_turn("system", "Zone", tools="Zoffered"), _USER], "Zoffered")

    def _holds_calls(self, shape: CallShape) -> bool:
        text = self._text([_USER, *_exchange(shape)], tools=_TOOLS)
        is_garbled = "{'key'" in text or '\\"key\\"' in text
        return all(word in text for word in ("Zname0", "Zvalue", "Zresult0")) and not is_garbled

    def _holds_rounds(self, shape: CallShape) -> bool:
        """DeepSeek's first templates open only a conversation's first calls, or leave a single call unclosed."""
        text = self._text([_USER, *_exchange(shape), *_exchange(shape)])
        return text.count(self.format.opener) == text.count(self.format.closer) == 2

    @functools.cached_property
    def calls(self) -> CallShape | None:
        """None if it leaves them out. DeepSeek's hold calls, though they have no place for tools."""
        if self._is_opaque:
            return CallShape()
        if not (self.tools or self.call_format):
            return None
        ids = ("named",) if self.call_format == "kimi-k2" else ("", "short")
        shapes = itertools.starmap(CallShape, itertools.product(ids, (False, True), ("", None)))
        shape = next(filter(self._holds_calls, shapes), None)
        return shape if shape and (self.tools or self._holds_rounds(shape)) else None

    @functools.cached_property
    def arguments_as_text(self) -> bool:
        return self.calls is not None and self._holds_calls(self.calls._replace(arguments_as_text=True))

    @functools.cached_property
    def several_calls(self) -> bool:
        messages = [_USER, *_exchange(self.calls or CallShape(), 2)]
        return self._holds(messages, "Zname1", "Zresult0", "Zresult1", tools=_TOOLS)

    @functools.cached_property
    def text_with_calls(self) -> bool:
        """Gemma 4's would put it after the results, and end the turn there."""
        messages = [_USER, *_exchange(self.calls or CallShape(), content="Zanswer")]
        return all(self._holds(messages, word, "Zresult0", tools=_TOOLS) for word in ("Zanswer", "Zvalue"))

    @functools.cached_property
    def reasoning_and_text_with_calls(self) -> bool:
        messages = [_USER, *_exchange(self.calls or CallShape(), content="Zanswer", **_THOUGHT)]
        return self._holds(messages, "Zuser", tools=_TOOLS)

    @functools.cached_property
    def before_call_name(self) -> str:
        """What a turn of calls has between the place where a turn of text begins and the first name."""
        said, called = (
            self._text([_USER, turn], tools=_TOOLS, add_generation_prompt=False)
            for turn in (_ANSWER, _exchange(self.calls or CallShape())[0])
        )
        return called[shared_length(said, called) :].partition("Zname0")[0]

    @functools.cached_property
    def lone_results(self) -> bool:
        """Whether it holds a tool's result that follows no call."""
        result = _exchange(self.calls or CallShape())[1]
        return all(self._holds([*before, result], "Zresult0") for before in ([_USER], [_USER, _ANSWER]))

    def _holds_thought(self, **fields: Any) -> bool:
        if self._holds([_USER, _ANSWER | fields], "Zthought", add_generation_prompt=False):
            return True
        return self.calls is not None and self._holds([_USER, *_exchange(self.calls, **fields)], "Zthought")

    @functools.cached_property
    def reasoning_field(self) -> bool:
        return self._holds_thought(**_THOUGHT)

    @functools.cached_property
    def reasoning_part(self) -> bool:
        parts = [{"type": "thinking", "thinking": "Zthought"}, {"type": "text", "text": "Zanswer"}]
        return self.reads_parts("assistant") and self._holds_thought(content=parts)

    @functools.cached_property
    def switch(self) -> dict[bool, dict[str, Any]]:
        """The variables that switch reasoning on and off, if `enable_thinking` does not."""
        ways: list[tuple[str, Any, Any]] = [("enable_thinking", True, False), ("thinking", True, False)]
        for name, on, off in [*ways, ("reasoning_effort", "high", "none")]:
            texts = {self._text([_USER], **{name: value}) for value in (on, off)}
            # One that takes any effort at all has no switch.
            is_free = name == "reasoning_effort" and self._text([_USER], reasoning_effort="Zeffort")
            if len(texts) > 1 and all(texts) and not is_free:
                return {True: {name: on}, False: {name: off}}
        return {False: {"reasoning_effort": self.format.efforts[0]}} if self.format.efforts else {}

    def nearest_effort(self, wanted: str) -> str:
        """Of those that it accepts. Of two as near, the higher."""
        place = EFFORTS.index(wanted)
        known = self.format.efforts or EFFORTS[min(place, 1) :]
        for effort in sorted(known, key=lambda each: abs(EFFORTS.index(each) - place - 0.25)):
            if effort not in self._efforts:
                self._efforts[effort] = bool(self._text([_USER], reasoning_effort=effort, enable_thinking=True))
            if self._efforts[effort]:
                return effort
        return wanted
