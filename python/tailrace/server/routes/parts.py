"""A message's content as OpenAI's chat has it, from what each protocol sends."""

import base64
import json
import re
import urllib.parse
from typing import Any

from tailrace._http.errors import HttpError
from tailrace.text.files import decode_text

Part = dict[str, Any]
Content = str | list[Part]

ONLY_TEXT_AND_IMAGES = "reads only text and images, and video in the video_url parts of a chat completion"
NO_FILES = "stores no files"
# Claude Code's bookkeeping. It changes with each request, and would keep every prompt out of the prefix cache.
_BILLING_NAME = "x-anthropic-billing-header:"
_BILLING_LINE = re.compile(rf"^[ \t]*{_BILLING_NAME}(?:[ \t]*[\w.-]+=[^;\r\n]*;?)*[ \t]*[\r\n]*", re.MULTILINE)
_SEAL = "tailrace:"
_TEXT_TYPES = re.compile(r"text/.*|application/(.*\+)?(json|xml|yaml|x-yaml|toml|javascript|x-sh|sql)")


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def image_part(url: str, detail: str = "auto") -> Part:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def as_parts(content: Content) -> list[Part]:
    return content if isinstance(content, list) else [text_part(content)] if content else []


def record_part(fields: dict[str, Any]) -> Part:
    """What a tool did that another provider ran, as text. What only that provider can read is left out."""

    def readable(value: Any) -> Any:
        if isinstance(value, dict):
            dropped = ("id", "cache_control", "fingerprint")
            return {k: readable(v) for k, v in value.items() if k not in dropped and not k.startswith("encrypted_")}
        return list(map(readable, value)) if isinstance(value, list) else value

    return text_part(json.dumps(readable(fields), ensure_ascii=False))


def file_part(data: Any, name: Any, field: str) -> Part:
    """A file that came in the request, as a data URL. It must be text or an image."""
    found = re.match(r"data:([^;,]*)((?:;[^;,]*)*),", data[:256]) if isinstance(data, str) else None
    if not found:
        raise HttpError(f"{field} has a file with no data URL in file_data, but this server {NO_FILES}", field)
    kind = found[1].lower() or "text/plain"
    if kind.startswith("image/"):
        return image_part(data)
    if not _TEXT_TYPES.fullmatch(kind):
        raise HttpError(f"{field} has file_data of the type {kind}, but this server {ONLY_TEXT_AND_IMAGES}", field)
    body = data[found.end() :]
    try:
        raw = base64.b64decode(body) if found[2].endswith(";base64") else urllib.parse.unquote_to_bytes(body)
        text = decode_text(raw)
    except ValueError as error:
        raise HttpError(f"{field} has file_data that cannot be read as text: {error}", field) from None
    return text_part(f"{name}:\n{text}" if name else text)


def _without_bookkeeping(text: str) -> str:
    return _BILLING_LINE.sub("", text) if _BILLING_NAME in text else text


def instructions(role: str, content: Content | None) -> list[dict[str, Any]]:
    """The message, less a client's bookkeeping; or none, if it held nothing else."""
    kept = content
    if isinstance(content, str):
        kept = _without_bookkeeping(content)
    elif content:
        kept = []
        for part in content:
            if not (isinstance(text := part.get("text"), str) and text):
                kept.append(part)
            elif left := _without_bookkeeping(text):
                kept.append(part | {"text": left})
    return [{"role": role, "content": kept}] if kept or not content else []


def sealed(reasoning: str) -> str:
    """For a field that clients send back without reading it. Nothing in it is secret from them."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unsealed(token: str | None) -> str:
    """Empty for another provider's."""
    if not token or not token.startswith(_SEAL):
        return ""
    try:
        return base64.b64decode(token.removeprefix(_SEAL), validate=True).decode()
    except ValueError:
        raise HttpError(
            "returned reasoning has an altered signature or encrypted_content; send it as it came"
        ) from None
