"""From a video's source, which is a file or a list of frames, to a clip whose frames can be had by number."""

import dataclasses
import os
import re
import reprlib
from collections.abc import Generator, Sequence
from typing import Any, Protocol

import numpy as np
from PIL import Image

from tailrace.text.content import UnsupportedPromptError
from tailrace.vision.decoding import EncodedImage
from tailrace.vision.sources import ImageError, ImagePolicy, check_size, describe, read
from tailrace.vision.video_limits import check_length

USUAL_FPS = 2.0
# LMDeploy's and vLLM's way to send frames: the base64 of each, with commas between. LMDeploy's manual labels them
# video/mp4, so a JPEG's first bytes count too.
_JOINED_FRAMES = re.compile(r"\s*data:video/(?:jpeg;base64,|mp4;base64,(?=/9j/))", re.IGNORECASE)


class Clip(Protocol):
    size: tuple[int, int]  # Upright.
    count: int
    rate: float  # Frames a second.
    file_bytes: int

    def frames(self, indices: Sequence[int]) -> Generator[Image.Image, None, None]: ...


class FrameList:
    """Frames that the caller has sampled. Each is read as an image is, once it is needed."""

    file_bytes = 0

    def __init__(self, frames: Any, rate: float, policy: ImagePolicy) -> None:
        self._frames, self._policy = frames, policy
        self.count, self.rate = len(frames), rate
        if not self.count:
            raise ImageError("a video has no frames; give at least one")
        try:
            check_length(self.count, self.count / rate)
        except ImageError as error:
            raise ImageError(f"a video of {self.count:,} frames at fps={rate:g} cannot be loaded: {error}") from None
        [self._first] = self._read([0])
        self.size = self._first.size

    def frames(self, indices: Sequence[int]) -> Generator[Image.Image, None, None]:
        later = [index for index in indices if index]
        yield from [self._first] * (len(indices) - len(later))
        yield from self._read(later)

    def _read(self, indices: Sequence[int]) -> Generator[Image.Image, None, None]:
        file_bytes = 0
        for index in indices:
            try:
                file = EncodedImage(_as_image(self._frames[index]), self._policy)
                check_size(file_bytes := file_bytes + file.file_bytes, "video")
                with file.decoded() as image:
                    upright = image
            except ImageError as error:
                raise ImageError(f"at frame {index} of a video, {error}") from error
            yield upright


def _is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "ndim")


def _as_image(frame: Any) -> Any:
    if not _is_array(frame):
        return frame
    try:
        pixels = np.asarray(frame)
    except (TypeError, RuntimeError) as error:
        raise ImageError(f"the array cannot be read ({error}); give 8-bit RGB in the host's memory") from error
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise ImageError(
            f"the array is {pixels.dtype} of the shape {pixels.shape}; give uint8 frames of [height, width, 3]"
        )
    return Image.fromarray(pixels)


def open_clip(source: Any, fps: float | None, policy: ImagePolicy) -> Clip:
    """`fps` is the rate of a list of frames. A file knows its own."""
    if isinstance(source, str) and (prefix := _JOINED_FRAMES.match(source)):
        source = [f"data:image/jpeg;base64,{frame}" for frame in source[prefix.end() :].split(",")]
    if isinstance(source, (list, tuple)) or (_is_array(source) and source.ndim):
        return FrameList(source, fps or USUAL_FPS, policy)
    if not isinstance(source, (str, bytes, os.PathLike)):
        raise ImageError(f"{reprlib.repr(source)} is no video; give a path, a URL, a file's bytes or a list of frames")
    try:
        from tailrace.vision.video_file import VideoFile
    except ImportError as error:
        raise UnsupportedPromptError(
            f"reading a video's file needs PyAV ({error}); run `pip install 'tailrace[video]'`, or send its frames"
        ) from error
    try:
        data = read(source, dataclasses.replace(policy, medium="video"))
    except ImageError as error:
        raise ImageError(f"{describe(source)} cannot be loaded: {error}") from error
    return VideoFile(source, data)
