"""A message's content, in any of the shapes that callers give it, as texts, images and videos in order."""

import itertools
import os
import re
import reprlib
from typing import Any, NamedTuple

from tailrace._core import InvalidArgumentError
from tailrace._options import BOOLEAN, integer, number, one_of, optional, suggestion
from tailrace.vision import IMAGE_TOKEN
from tailrace.vision.video_limits import MOST_SAMPLED_FRAMES

_MOST_TILES = 128
_DETAIL_TILES = {"auto": None, "low": 6, "medium": 12, "high": 24, "original": 24}
_IMAGE_KINDS = ("image_url", "image_data", "image")
_VIDEO_KINDS = ("video_url", "video")
_SOURCE_KEYS = ("url", "data")
_CLIENTS_OWN = ("uuid", "cache_control")  # They cannot change a reply.
_MOST_PIXELS = 1 << 30
SOFT_TOKENS = one_of(70, 140, 280, 560, 1120)
_GEMMAS_OPTIONS = {"max_soft_tokens": SOFT_TOKENS, "do_pan_and_scan": BOOLEAN}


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
    # Gemma 4's and Gemma 3's.
    max_soft_tokens: int | None = None
    do_pan_and_scan: bool | None = None


class VideoOptions(NamedTuple):
    fps: float | None = None
    num_frames: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    # These four are of one frame.
    min_pixels: int | None = None
    max_pixels: int | None = None
    resized_width: int | None = None
    resized_height: int | None = None
    total_pixels: int | None = None
    # The processor's `size`.
    shortest_edge: int | None = None
    longest_edge: int | None = None


class VideoPart(NamedTuple):
    source: Any
    options: VideoOptions = VideoOptions()


MediaPart = ImagePart | VideoPart
Part = str | MediaPart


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


def is_video_kind(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _VIDEO_KINDS


def is_media_kind(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_KINDS + _VIDEO_KINDS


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
    if is_media_kind(part):
        return _video(part) if is_video_kind(part) else _image(part)
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(kind, str) and kind.startswith(("video", "audio", "input_audio", "time_series")):
        raise UnsupportedPromptError(
            f"the prompt has a part of type {kind}, but Tailrace reads only text, images and video_url or video parts"
        )
    text = part.get("text") if kind == "text" else part
    if not isinstance(text, str):
        raise InvalidArgumentError(
            f"a message's content holds {reprlib.repr(part)}; give a string, or parts like "
            "{'type': 'text', 'text': ...} and {'type': 'image_url', 'image_url': {'url': ...}}"
        )
    return text


def _source_and_fields(part: dict[str, Any], medium: str) -> tuple[Any, dict[str, Any]]:
    """The source and its options stand in a dict under the part's type, or in the part itself."""
    inner = part.get(part["type"])
    fields = part | (inner if isinstance(inner, dict) else {} if inner is None else {"url": inner})
    source = next((fields[key] for key in _SOURCE_KEYS if fields.get(key) is not None), None)
    if source is None:
        raise InvalidArgumentError(f"a part of type {part['type']} names no {medium}; give it a url")
    return source, fields


def _check_names(fields: Any, known: list[str], subject: str) -> None:
    for name, value in fields.items() if isinstance(fields, dict) else ():
        if name not in known and value is not None:
            raise InvalidArgumentError(f"{subject} has no option {name!r}{suggestion(str(name), known)}")


def _check_order(options: PixelOptions | VideoOptions, low: str, high: str) -> None:
    least, most = getattr(options, low), getattr(options, high)
    if least and most and least > most:
        raise InvalidArgumentError(f"{low} is {least}; keep it within {high}, {most}")


def _video(part: dict[str, Any]) -> VideoPart:
    source, fields = _source_and_fields(part, "video")
    known = [*_SOURCE_KEYS, *VideoOptions._fields, "nframes", "detail", "type", part["type"], *_CLIENTS_OWN]
    _check_names(fields, known, "a video")
    optional(one_of("auto")).check("a video's detail", fields.get("detail"))
    if fields.get("nframes") is not None:  # Qwen's own name for it.
        fields["num_frames"] = fields["nframes"]
    optional(number(0.001, 1000)).check("fps", fps := fields.get("fps"))
    counts = {}
    for name in VideoOptions._fields[1:]:
        if (value := fields.get(name)) is not None:
            integer(1, MOST_SAMPLED_FRAMES if name.endswith("frames") else _MOST_PIXELS).check(name, value)
            counts[name] = int(value)
    _pixel_options(fields, "a video")
    options = VideoOptions(fps and float(fps), **counts)
    _check_order(options, "min_frames", "max_frames")
    _check_order(options, "min_frames", "num_frames")
    _check_order(options, "shortest_edge", "longest_edge")
    return VideoPart(source, options)


def _image(part: dict[str, Any]) -> ImagePart:
    known = [*_SOURCE_KEYS, "max_dynamic_patch", "detail", *PixelOptions._fields, *_GEMMAS_OPTIONS]
    _check_names(part.get(part["type"]), known, "an image")
    source, fields = _source_and_fields(part, "image")
    most_tiles, detail = fields.get("max_dynamic_patch"), fields.get("detail")
    optional(integer(1, _MOST_TILES)).check("max_dynamic_patch", most_tiles)
    optional(one_of(*_DETAIL_TILES)).check("detail", detail)
    for name, rule in _GEMMAS_OPTIONS.items():
        optional(rule).check(name, fields.get(name))
    most_tiles = most_tiles or _DETAIL_TILES.get(detail or "auto")
    return ImagePart(source, most_tiles, _pixel_options(fields, "an image"), *map(fields.get, _GEMMAS_OPTIONS))


def _pixel_options(fields: dict[str, Any], subject: str) -> PixelOptions:
    for name in PixelOptions._fields:
        optional(integer(1, _MOST_PIXELS)).check(name, fields.get(name))
    options = PixelOptions(*(None if fields.get(name) is None else int(fields[name]) for name in PixelOptions._fields))
    _check_order(options, "min_pixels", "max_pixels")
    if (options.resized_width is None) != (options.resized_height is None):
        raise InvalidArgumentError(f"{subject} has only one of resized_width and resized_height; give both, or neither")
    return options


def at_placeholders(parts: list[Part], role: str, of_images: str, of_videos: str) -> list[Part] | None:
    """The parts with each image or video in a placeholder's place, or None if there are no placeholders.

    The model's own spellings count only where there is one for each, as a text may well speak of `<image>`.
    """
    media = [part for part in parts if not isinstance(part, str)]
    if not media and role != "user":
        return None
    text = "\n".join(part for part in parts if isinstance(part, str))
    own = {
        spelling: listed
        for spelling, kind in ((of_images, ImagePart), (of_videos, VideoPart))
        if (listed := [part for part in media if isinstance(part, kind)])
    }
    if marks := text.count(IMAGE_TOKEN):
        if marks != len(media):
            noun = f"image{'s' * (len(media) != 1)}" if of_videos not in own else "images and videos"
            raise InvalidArgumentError(
                f"a message has {marks} of the placeholder {IMAGE_TOKEN} and {len(media)} {noun}; give one for each, "
                "or none"
            )
        own = {IMAGE_TOKEN: media}
    if not own or any(text.count(spelling) != len(listed) for spelling, listed in own.items()):
        return None
    pieces = re.split(f"({'|'.join(map(re.escape, own))})", text)
    waiting = {spelling: iter(listed) for spelling, listed in own.items()}
    return [next(waiting[piece]) if place % 2 else piece for place, piece in enumerate(pieces)]


def in_order(parts: list[Part], after_image: str) -> list[Part]:
    """For content without placeholders. A lone text follows the images."""
    if sum(isinstance(part, str) for part in parts) == 1:
        parts = sorted(parts, key=lambda part: isinstance(part, str))
    ordered: list[Part] = []
    for part in parts:
        ordered += [part] if isinstance(part, str) else [part, after_image]
    return ordered
