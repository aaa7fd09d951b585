"""From one record of a data set, in the shapes that trainers use, to a text or a chat."""

import json
import os
import re
import reprlib
from pathlib import Path
from typing import Any, TypeGuard

from tailrace._core import InvalidArgumentError
from tailrace.text import content
from tailrace.text.templates import Message
from tailrace.vision import IMAGE_TOKEN

FORMS = (
    'Each item may be {"text": "..."}, {"messages": [{"role": "user", "content": "..."}, ...]}, or a row of Alpaca\'s '
    "or ShareGPT's"
)

_CHATS = ("messages", "conversations", "conversation")
_QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "input")
_CONTEXTS = ("input", "context")
_ANSWERS = ("output", "response", "completion", "answer", "solution", "chosen")
_OTHER_TEXTS = ("content", "sentence", "passage", "document", "article", "body")
_FIELDS = {*_CHATS, "text", *_QUESTIONS, *_OTHER_TEXTS}
_SPEAKERS = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "assistant", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool"), "tool"),
    "system": "system",
}
_SURROGATE = re.compile("[\ud800-\udfff]")


def has_known_fields(record: dict[str, Any]) -> bool:
    return any(key.lower() in _FIELDS for key in record)


def is_chat(value: Any) -> TypeGuard[list[Message]]:
    return isinstance(value, list) and bool(value) and all(map(_is_turn, value))


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or ("from" in value and "value" in value))


def body_of(record: Any, folder: Path) -> str | list[Message]:
    body = _from_fields({key.lower(): value for key, value in record.items()}) if isinstance(record, dict) else record
    if isinstance(body, str):
        if _SURROGATE.search(body):
            raise InvalidArgumentError("the text has half of a surrogate pair; mend or remove it")
        return body
    if not is_chat(body):
        raise InvalidArgumentError(f"{reprlib.repr(record)} is no text or chat. {FORMS}")
    messages = list(map(_message, body))
    if isinstance(record, dict):
        messages = _with_listed_images(messages, record.get("images") or record.get("image"))
    return [_with_images_from(folder, message) for message in messages]


def tools_of(record: Any) -> list[Any] | None:
    tools = _unpacked(record.get("tools")) if isinstance(record, dict) else None
    return tools if isinstance(tools, list) and tools else None


def _unpacked(value: Any) -> Any:
    """A table's cell, and some writers' fields, hold a list as JSON text."""
    if not isinstance(value, str) or not value.lstrip().startswith("["):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        return value


def _from_fields(fields: dict[str, Any]) -> Any:
    def first(names: tuple[str, ...], bar: str = "") -> tuple[str, Any]:
        return next(((name, fields[name]) for name in names if name != bar and fields.get(name)), ("", None))

    system = fields.get("system") or fields.get("system_prompt")
    opening = [{"role": "system", "content": system}] if isinstance(system, str) else []
    if chat := first(_CHATS)[1]:
        if not is_chat(turns := _unpacked(chat)):
            return None
        return turns if _message(turns[0])["role"] == "system" else opening + turns
    if fields.get("text"):
        return fields["text"]
    name, question = first(_QUESTIONS)
    if question is None:
        if text := first(_OTHER_TEXTS + _ANSWERS)[1]:
            return text
        return "" if any(fields[key] in ("", None) for key in _FIELDS.intersection(fields)) else None
    if isinstance(question, str) and isinstance(context := first(_CONTEXTS, bar=name)[1], str):
        question = f"{question}\n{context}"
    history = _unpacked(fields.get("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InvalidArgumentError("its history is not a list of [question, answer] pairs; mend or remove it")
    for asked, answered in (*history, (question, first(_ANSWERS)[1])):
        opening += _turns("user", asked) + _turns("assistant", answered)
    return opening


def _turns(role: str, value: Any) -> list[Message]:
    if is_chat(turns := _unpacked(value)):
        return turns
    text = str(value) if isinstance(value, (int, float)) else value
    return [] if value is None else [{"role": role, "content": text}]


def _message(turn: Message) -> Message:
    if "role" in turn:
        return turn
    if not (role := _SPEAKERS.get(str(turn["from"]).lower())):
        raise InvalidArgumentError(f"a turn is from {reprlib.repr(turn['from'])}; use one of {', '.join(_SPEAKERS)}")
    return {"role": role, "content": turn["value"]}


def _with_listed_images(messages: list[Message], listed: Any) -> list[Message]:
    """LLaVA's and LLaMA-Factory's rows list their images apart, and write `<image>` for each."""
    images = listed if isinstance(listed, list) else [listed]
    texts = [message.get("content") if isinstance(message.get("content"), str) else "" for message in messages]
    marks = sum(str(text).count("<image>") for text in texts)
    if not marks or not listed:
        return messages
    if marks != len(images):
        raise InvalidArgumentError(f"it lists {len(images)} images, but says <image> {marks} times; make them agree")
    left = iter(images)
    placed = []
    for message, text in zip(messages, texts, strict=True):
        own = [{"type": "image", "image": next(left)} for _ in range(str(text).count("<image>"))]
        placed.append(message | {"content": [str(text).replace("<image>", IMAGE_TOKEN), *own]} if own else message)
    return placed


def _with_images_from(folder: Path, message: Message) -> Message:
    """An image's relative path starts at the file's own folder, if the image is there."""
    parts = content.parts_of(message.get("content"))
    if all(isinstance(part, str) for part in parts):
        return message

    def located(image: content.MediaPart) -> dict[str, Any]:
        if isinstance(image, content.VideoPart):
            raise InvalidArgumentError("it has a video, but calibration takes only text and images; give some frames")
        beside = isinstance(image.source, str) and os.path.isfile(folder / image.source)  # noqa: PTH113
        source = folder / image.source if beside else image.source
        return {"type": "image", "image": source, "max_dynamic_patch": image.most_tiles, **image.pixels._asdict()}

    return message | {"content": [part if isinstance(part, str) else located(part) for part in parts]}
