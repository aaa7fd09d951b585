"""A message in the one shape that templates are given, from the shapes in which clients send it back."""

import reprlib
from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace.text.tools import with_decoded_calls

Message = dict[str, Any]

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "reasoning_text")
_REASONING_LISTS = ("reasoning_details", "thinking_blocks")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")


class Texts(str):
    """Content that came as a list of texts, for a template that has its own way of joining them."""

    parts: list[str]

    @classmethod
    def of(cls, whole: str, parts: list[str]) -> "Texts":
        texts = cls(whole)
        texts.parts = parts
        return texts


def as_dict(message: Any) -> Any:
    """An API client's own object may stand for a message."""
    return message.model_dump() if callable(getattr(message, "model_dump", None)) else message


def normalised(given: Message) -> Message:
    """Null fields are gone, as templates test for keys. Reasoning is a string under `reasoning_content`."""
    message = {key: value for key, value in given.items() if value is not None and key not in _REASONING_KEYS}
    content, thoughts = message.get("content"), []
    if isinstance(content, list) and message.get("role") == "assistant":
        thoughts = [part for part in content if _is_reasoning(part)]
        message["content"] = [part for part in content if not _is_reasoning(part)]
    spellings = [*map(given.get, _REASONING_KEYS), thoughts, *(message.pop(key, None) for key in _REASONING_LISTS)]
    reasoning = next(filter(None, map(_text_in, spellings)), "")
    if reasoning or given.get("reasoning_content") == "":
        message["reasoning_content"] = reasoning
    is_said = "content" in given or "tool_calls" in given or message.get("role") == "assistant"
    if not isinstance(message.get("role"), str) or not is_said:
        raise InvalidArgumentError(f"the message {reprlib.repr(given)} needs a role and content")
    return with_decoded_calls(message)


def _is_reasoning(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _REASONING_PARTS


def _text_in(value: Any, levels: int = 4) -> str:
    """Of a string, a block or a list of blocks. What is encrypted has none."""
    if isinstance(value, list) and levels:
        return "".join(_text_in(item, levels - 1) for item in value)
    if isinstance(value, dict) and levels:
        keys = ("thinking", "reasoning", "text", "content", "summary")
        return next(filter(None, (_text_in(value.get(key), levels - 1) for key in keys)), "")
    return value if isinstance(value, str) else ""
