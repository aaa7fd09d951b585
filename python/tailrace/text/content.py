"""A message's content, in any of the shapes that callers give it, as texts and images in order."""

import itertools
import os
import reprlib
from typing import Any, NamedTuple

from tailrace._core import InvalidArgumentError
from tailrace._options import integer, one_of, optional, suggestion
from tailrace.vision import IMAGE_TOKEN

_MOST_TILES = 128
_DETAIL_TILES = {"auto": None, "low": 6, "medium": 12, "high": 24, "original": 24}
_IMAGE_KINDS = ("image_url", "image_data", "image")
_SOURCE_KEYS = ("url", "data")
_MOST_PIXELS = 1 << 30


class UnsupportedPromptError(InvalidArgumentError):
    pass


class PixelOptions(NamedTuple):
    """For a model that takes an image at any size."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    resized_width: int | None = None
    resized_height: int | None = None


class ImagePart(NamedTuple):
    source: Any
    most_tiles: int | None = None
    pixels: PixelOptions = PixelOptions()


Part = str | ImagePart


def pair_as_message(pair: tuple[Any, ...]) -> dict[str, Any]:
    """(text, image) or (text, [images]). The images may also come first."""
    if len(pair) == 2:
        text, images = pair
        is_url = [isinstance(item, str) and item.startswith(("http://", "https://", "data:image")) for item in pair]
        if not isinstance(text, str) or (is_url == [True, False] and isinstance(images, str) and not _is_file(images)):
            images, text = pair
        if isinstance(text, str):
            listed = images if isinstance(images, (list, tuple)) else [] if images is None else [images]
            return {"role": "user", "content": [text, *({"type": "image", "image": image} for image in listed)]}
    raise InvalidArgumentError(f"{reprlib.repr(pair)} is not of the form (text, image); a batch of texts is a list")


def _is_file(name: str) -> bool:
    return os.path.isfile(name)  # noqa: PTH113 - Path.is_file raises for an overlong name.


def is_image_kind(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_KINDS


def parts_of(content: Any) -> list[Part]:
    """Texts that follow one another are joined by a newline."""
    parts: list[Part] = []
    given = content if isinstance(content, list) else [] if content is None else [content]
    for is_text, group in itertools.groupby(map(_part, given), lambda part: isinstance(part, str)):
        run = list(group)
        parts += ["\n".join(map(str, run))] if is_text else run
    return parts


def listed_texts(content: Any) -> list[str]:
    """Empty unless it is a list of nothing else."""
    parts = list(map(_part, content)) if isinstance(content, list) else []
    texts = [part for part in parts if isinstance(part, str)]
    return texts if len(texts) == len(parts) else []


def _part(part: Any) -> Part:
    if is_image_kind(part):
        return _image(part)
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(kind, str) and kind.startswith(("video", "audio", "input_audio", "time_series")):
        raise UnsupportedPromptError(f"the prompt has a part of type {kind}, but Tailrace reads only text and images")
    text = part.get("text") if kind == "text" else part
    if not isinstance(text, str):
        raise InvalidArgumentError(
            f"a message's content holds {reprlib.repr(part)}; give a string, or parts like "
            "{'type': 'text', 'text': ...} and {'type': 'image_url', 'image_url': {'url': ...}}"
        )
    return text


def _image(part: dict[str, Any]) -> ImagePart:
    """The source and its options stand in a dict under the part's type, or in the part itself."""
    inner = part.get(part["type"])
    fields = part | (inner if isinstance(inner, dict) else {} if inner is None else {"url": inner})
    known = [*_SOURCE_KEYS, "max_dynamic_patch", "detail", *PixelOptions._fields]
    for name, value in inner.items() if isinstance(inner, dict) else ():
        if name not in known and value is not None:
            raise InvalidArgumentError(f"an image has no option {name!r}{suggestion(str(name), known)}")
    source = next((fields[key] for key in _SOURCE_KEYS if fields.get(key) is not None), None)
    if source is None:
        raise InvalidArgumentError(f"a part of type {part['type']} names no image; give it a url")
    most_tiles, detail = fields.get("max_dynamic_patch"), fields.get("detail")
    optional(integer(1, _MOST_TILES)).check("max_dynamic_patch", most_tiles)
    optional(one_of(*_DETAIL_TILES)).check("detail", detail)
    return ImagePart(source, most_tiles or _DETAIL_TILES.get(detail or "auto"), _pixel_options(fields))


def _pixel_options(fields: dict[str, Any]) -> PixelOptions:
    for name in PixelOptions._fields:
        optional(integer(1, _MOST_PIXELS)).check(name, fields.get(name))
    options = PixelOptions(*(None if fields.get(name) is None else int(fields[name]) for name in PixelOptions._fields))
    if (options.min_pixels or 1) > (options.max_pixels or _MOST_PIXELS):
        raise InvalidArgumentError(
            f"min_pixels is {options.min_pixels}; keep it within max_pixels, {options.max_pixels}"
        )
    if (options.resized_width is None) != (options.resized_height is None):
        raise InvalidArgumentError("an image has only one of resized_width and resized_height; give both, or neither")
    return options


def at_placeholders(parts: list[Part], role: str, own_placeholder: str) -> list[Part] | None:
    """The parts with each image in a placeholder's place, or None if there are no placeholders.

    The model's own spelling counts only where there is one for each image, as a text may well speak of `<image>`.
    """
    texts = [part for part in parts if isinstance(part, str)]
    images = [part for part in parts if isinstance(part, ImagePart)]
    for spelling in (IMAGE_TOKEN, own_placeholder) if images else (IMAGE_TOKEN,) * (role == "user"):
        first, *rest = "\n".join(texts).split(spelling)
        if rest and len(rest) != len(images) and spelling == IMAGE_TOKEN:
            raise InvalidArgumentError(
                f"a message has {len(rest)} of the placeholder {spelling} and {len(images)} "
                f"image{'s' * (len(images) != 1)}; give one for each image, or none"
            )
        if rest and len(rest) == len(images):
            return [first, *(part for pair in zip(images, rest, strict=True) for part in pair)]
    return None


def in_order(parts: list[Part], after_image: str) -> list[Part]:
    """For content without placeholders. A lone text follows the images."""
    if sum(isinstance(part, str) for part in parts) == 1:
        parts = sorted(parts, key=lambda part: isinstance(part, str))
    ordered: list[Part] = []
    for part in parts:
        ordered += [part] if isinstance(part, str) else [part, after_image]
    return ordered
