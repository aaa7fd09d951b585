"""Images and videos for prompts. Pillow, httpx and PyAV are imported only once they are needed."""

import base64
import io
import os
from typing import TYPE_CHECKING, Any

from tailrace._core import InvalidArgumentError
from tailrace._options import Rule, integer, number
from tailrace.vision.sources import ImagePolicy, ImageSource, decode_base64
from tailrace.vision.video_limits import MOST_SAMPLED_FRAMES

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

__all__ = [
    "IMAGE_TOKEN",
    "encode_image_base64",
    "encode_video_base64",
    "load_image",
    "load_image_from_base64",
    "load_video",
]

IMAGE_TOKEN = "<IMAGE_TOKEN>"


def load_image(image_url: ImageSource) -> "Image":
    """An upright RGB image, from a path, a URL, a data URL, a file's bytes or a Pillow image."""
    from tailrace.vision.decoding import EncodedImage

    with EncodedImage(image_url, ImagePolicy(trusted=True)).decoded() as image:
        return image


def load_image_from_base64(image: str | bytes) -> "Image":
    """As `load_image`, for base64 with no `data:` prefix."""
    return load_image(decode_base64(image if isinstance(image, str) else os.fsdecode(image)))


def encode_image_base64(image: ImageSource, format: str = "PNG") -> str:
    """What `load_image` makes of the image, saved in the format, as base64 with no `data:` prefix."""
    loaded, saved = load_image(image), io.BytesIO()
    try:
        loaded.save(saved, "JPEG" if format.upper() == "JPG" else format)
    except (KeyError, OSError, ValueError) as error:
        raise InvalidArgumentError(f"the image cannot be saved as {format!r} ({error}); use PNG or JPEG") from error
    return base64.b64encode(saved.getbuffer()).decode()


def load_video(video_url: Any, num_frames: int = 32, fps: float = -1) -> tuple["NDArray[Any]", dict[str, Any]]:
    """Evenly spaced frames as [frames, height, width, 3], and where they are from. A limit of -1 is none."""
    import numpy as np

    from tailrace.vision.clips import open_clip

    for name, value, rule in ("num_frames", num_frames, integer(1, MOST_SAMPLED_FRAMES)), ("fps", fps, number(0.001)):
        if value != -1:
            Rule(rule.holds, f"-1 or {rule.expected}").check(name, value)
    clip = open_clip(video_url, fps if fps > 0 else None, ImagePolicy(trusted=True))
    seconds = clip.count / clip.rate
    count = min(clip.count, num_frames if num_frames > 0 else MOST_SAMPLED_FRAMES)
    count = max(min(count, int(seconds * fps)), 1) if 0 < fps < clip.rate else count
    indices = np.linspace(0, clip.count - 1, count, dtype=int).tolist()
    frames = np.stack([np.asarray(frame.resize(clip.size)) for frame in clip.frames(indices)])
    return frames, {"total_num_frames": clip.count, "fps": clip.rate, "duration": seconds, "frames_indices": indices}


def encode_video_base64(video: Any, format: str = "JPEG", **limits: Any) -> str:
    """The frames as base64 with commas between, to follow `data:video/jpeg;base64,`. `limits` are `load_video`'s."""
    from PIL import Image

    is_file = isinstance(video, (str, bytes, os.PathLike))
    frames, _ = load_video(video, **limits if is_file else {"num_frames": -1} | limits)
    return ",".join(encode_image_base64(Image.fromarray(frame), format) for frame in frames)
