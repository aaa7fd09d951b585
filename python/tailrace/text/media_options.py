"""LMDeploy's and vLLM's `media_io_kwargs` and `mm_processor_kwargs`, as options of each image and video of a call."""

from typing import Any

from tailrace._core import InvalidArgumentError
from tailrace._options import instance, optional, suggestion
from tailrace.text import content
from tailrace.text.prompts import Prompt, as_messages, has_images
from tailrace.vision.video_limits import MOST_SAMPLED_FRAMES

_OBJECT = optional(instance(dict, "a dict"))
_BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_SAMPLING = ("fps", "num_frames", "min_frames", "max_frames")
_OF_IMAGES = (*_BOUNDS, "max_dynamic_patch", "max_soft_tokens", "do_pan_and_scan")
_OF_VIDEOS = (*_BOUNDS, *_SAMPLING, "size", "total_pixels", "do_sample_frames")
_ALWAYS = {"image_mode": "RGB", "do_sample_frames": True}


def _fields(name: str, given: Any, known: tuple[str, ...]) -> dict[str, Any]:
    _OBJECT.check(name, given)
    fields = {key: value for key, value in (given or {}).items() if value is not None}
    for key, value in fields.items():
        if key not in known:
            hint = suggestion(str(key), list(known))
            raise InvalidArgumentError(f"{name} has no option {str(key)[:64]!r}{hint}")
        if key in _ALWAYS and value != _ALWAYS[key]:
            raise InvalidArgumentError(f"{name} has {key}, which is always {_ALWAYS[key]!r} here; remove it")
    return {key: value for key, value in fields.items() if key not in _ALWAYS}


class MediaOptions:
    """Raises InvalidArgumentError with a message that starts with the name of the keyword at fault."""

    def __init__(self, media_io_kwargs: Any, mm_processor_kwargs: Any) -> None:
        self._image: dict[str, Any] = {}
        self._video: dict[str, Any] = {}
        self._take_loading(media_io_kwargs)
        self._check("media_io_kwargs")
        self._take_processing(mm_processor_kwargs)
        self._check("mm_processor_kwargs")

    def _take_loading(self, given: Any) -> None:
        kinds = _fields("media_io_kwargs", given, ("image", "video"))
        _fields("media_io_kwargs.image", kinds.get("image"), ("image_mode",))
        video = _fields("media_io_kwargs.video", kinds.get("video"), _SAMPLING)
        # To those engines, -1 is no limit.
        self._video = {key: value for key, value in video.items() if value != -1}
        if video.get("num_frames") == -1 and "fps" not in self._video:
            self._video["num_frames"] = MOST_SAMPLED_FRAMES

    def _take_processing(self, given: Any) -> None:
        """LMDeploy lists the options by kind, and vLLM all together."""
        flat = _fields("mm_processor_kwargs", given, ("image", "video", *_OF_IMAGES, *_OF_VIDEOS))
        self._image = {key: flat[key] for key in _OF_IMAGES if key in flat}
        self._image |= _fields("mm_processor_kwargs.image", flat.get("image"), _OF_IMAGES)
        video = {key: flat[key] for key in _OF_VIDEOS if key in flat}
        video |= _fields("mm_processor_kwargs.video", flat.get("video"), _OF_VIDEOS)
        self._video |= _fields("mm_processor_kwargs.size", video.pop("size", None), tuple(_BOUNDS.values()))
        # They are the processor's bounds, which for Qwen3 are not a frame's.
        self._video |= {_BOUNDS.get(key, key): value for key, value in video.items()}

    def _check(self, name: str) -> None:
        if not (self._image or self._video):
            return
        try:
            content.parts_of([self.applied_to_part({"type": kind, kind: ""}) for kind in ("image", "video")])
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{name} is not valid: {error}") from None

    def applied_to_part(self, part: Any) -> Any:
        """A part's own options come first."""
        if not content.is_media_kind(part):
            return part
        inner = part.get(part["type"])
        own = {key: value for key, value in part.items() if value is not None}
        own |= {key: value for key, value in inner.items() if value is not None} if isinstance(inner, dict) else {}
        usual = self._video if content.is_video_kind(part) else self._image
        added = {key: value for key, value in usual.items() if key not in own}
        return part | ({part["type"]: inner | added} if isinstance(inner, dict) else added)

    def applied_to(self, prompt: Prompt) -> Prompt:
        if not ((self._image or self._video) and has_images(prompt)):
            return prompt
        try:
            messages = as_messages(prompt)
        except InvalidArgumentError:
            return prompt  # It fails alone, later.

        def applied(given: Any) -> Any:
            return list(map(self.applied_to_part, given)) if isinstance(given, list) else self.applied_to_part(given)

        return [one | {"content": applied(one["content"])} if "content" in one else one for one in messages]
