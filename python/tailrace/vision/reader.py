"""From a prompt's images and videos to the pictures that the engine takes."""

import collections
import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from tailrace._core import InvalidArgumentError, Picture
from tailrace.text.content import ImagePart, MediaPart, UnsupportedPromptError, VideoPart
from tailrace.vision.sources import ImagePolicy
from tailrace.vision.tiling import Size, Tiling, TooManyRowsError

if TYPE_CHECKING:
    from PIL.Image import Image

    from tailrace.vision.video_layout import VideoLayout

# Of one prompt.
_MOST_AT_ONCE = 8
_MOST_AT_ONCE_WITH_VIDEO = 2  # Each may be a large file.
_MOST_BYTES = 2**30
_MOST_PIXELS = 2**32

_Result = TypeVar("_Result")


class ImageRows(NamedTuple):
    picture: Picture
    length: int
    # Any token that stands between its lines, which `length` counts, and the rows of a line.
    line_break: str = ""
    line: int = 0


# What takes an image's or a video's place in the prompt.
TiledImage = list[str | ImageRows]
# By its place in a conversation, each part and what it held when it was first read.
ImageMemory = dict[int, tuple[MediaPart, "Image | TiledImage"]]


class _Opened(NamedTuple):
    """A part of which only the header has been read."""

    plan: TiledImage  # Its pictures may be stand-ins.
    decode: Callable[[], TiledImage]
    file_bytes: int = 0
    pixels: int = 0


class ImageReader:
    def __init__(self, tiling: Tiling, session_len: int) -> None:
        self.tiling = tiling
        self._session_len = session_len

    def read(
        self,
        parts: Sequence[MediaPart],
        policy: ImagePolicy,
        memory: ImageMemory | None,
        measure: Callable[[list[TiledImage]], int] | None = None,
    ) -> list[TiledImage]:
        """A tiny file becomes megabytes of pixels, so none is decoded until the headers show that the prompt can fit.

        `measure` gives the whole prompt's tokens, for images whose pictures are stand-ins.
        """
        opened = self._read_headers(parts, policy, memory)
        # A prompt that is only scored may fill the session.
        if measure and (tokens := measure([one.plan for one in opened.values()])) > self._session_len:
            raise self._too_many(tokens, parts, with_text=True)
        return list(_in_order(lambda place: opened.pop(place).decode(), parts))

    def _too_many(self, rows: int, parts: Sequence[MediaPart], with_text: bool = False) -> TooManyRowsError:
        if not _has_video(parts):
            return TooManyRowsError(rows, self._session_len, self.tiling.budget_option, with_text)
        media = "videos" if all(isinstance(part, VideoPart) for part in parts) else "images and videos"
        return TooManyRowsError(rows, self._session_len, "max_pixels or max_frames", with_text, media)

    def _read_headers(
        self, parts: Sequence[MediaPart], policy: ImagePolicy, memory: ImageMemory | None
    ) -> dict[int, _Opened]:
        def fetch(place: int) -> _Opened:
            part = parts[place]
            if isinstance(part, VideoPart):
                return self._open_video(part, place, policy, memory)
            return self._open_image(part, place, policy, memory, several=len(parts) > 1)

        for part in parts:
            if isinstance(part, VideoPart):
                self._video_layout()
            else:
                self.tiling.check(part)
        opened = {}
        rows = file_bytes = pixels = 0
        with contextlib.closing(_in_order(fetch, parts)) as fetched:
            for place, one in enumerate(fetched):
                opened[place] = one
                rows += _rows_in(one.plan)
                file_bytes += one.file_bytes
                pixels += one.pixels
                if rows >= self._session_len:
                    raise self._too_many(rows, parts)
                if file_bytes > _MOST_BYTES or pixels > _MOST_PIXELS:
                    limit = f"{_MOST_BYTES:,} bytes" if file_bytes > _MOST_BYTES else f"{_MOST_PIXELS:,} pixels"
                    raise InvalidArgumentError(
                        f"the prompt's first {place + 1} images{' and videos' * _has_video(parts)} are together past "
                        f"the limit of {limit}; shrink them, or send fewer"
                    )
        return opened

    def _open_image(
        self, part: ImagePart, place: int, policy: ImagePolicy, memory: ImageMemory | None, several: bool
    ) -> _Opened:
        from tailrace.vision.decoding import EncodedImage

        earlier, kept = (memory or {}).get(place, (None, []))
        is_kept = earlier is not None and earlier.source is part.source
        file = EncodedImage(kept if is_kept and not isinstance(kept, list) else part.source, policy)
        # Some formats tell only after their pixels whether they are to be turned, so the cheaper way counts.
        both = (self._planned(size, part, several) for size in (file.size, file.size[::-1]))
        plan = min(both, key=lambda plan: (_rows_in(plan), len(plan)))

        def decode() -> TiledImage:
            made = _rows_in(plan) * self.tiling.vision.tile_size**2 // self.tiling.vision.image_rows(1, 1)
            with file.decoded(made) as image:
                if memory is not None:
                    memory[place] = part, image
                layout = self.tiling.lay_out(image, part, several)
                return [piece if isinstance(piece, str) else self._rows(piece) for piece in layout]

        return _Opened(plan, decode, file.file_bytes, math.prod(file.size))

    def _video_layout(self) -> "VideoLayout":
        from tailrace.vision.video_layout import VideoLayout

        if isinstance(processor := self.tiling.video_processor, str):
            raise UnsupportedPromptError(f"the prompt has a video, but {processor}")
        return VideoLayout(self.tiling.vision, processor, self._session_len)

    def _open_video(self, part: VideoPart, place: int, policy: ImagePolicy, memory: ImageMemory | None) -> _Opened:
        from tailrace.vision.clips import open_clip

        earlier, kept = (memory or {}).get(place, (None, None))
        if isinstance(earlier, VideoPart) and isinstance(kept, list) and _is_same_video(earlier, part):
            return _Opened(kept, kept.copy)
        layout, clip = self._video_layout(), open_clip(part.source, part.options.fps, policy)
        plan = layout.plan(clip, part.options)

        def with_pictures(pictures: Iterable[Picture]) -> TiledImage:
            rows = (ImageRows(picture, math.prod(plan.grid)) for picture in pictures)
            return [*(piece for pair in zip(plan.texts[:-1], rows, strict=True) for piece in pair), plan.texts[-1]]

        def decode() -> TiledImage:
            tiled = with_pictures(layout.pictures(clip, plan))
            if memory is not None:
                memory[place] = part, tiled
            return tiled

        return _Opened(with_pictures([_stand_in()] * len(plan.ticks)), decode, clip.file_bytes, math.prod(clip.size))

    def _planned(self, size: Size, part: ImagePart, several: bool) -> TiledImage:
        stand_in, plan = _stand_in(), self.tiling.plan(size, part, several)
        return [piece if isinstance(piece, str) else self._rows_of(stand_in, piece) for piece in plan]

    def _rows(self, picture: "Image") -> ImageRows:
        import numpy as np

        side = self.tiling.vision.tile_size
        return self._rows_of(Picture(np.asarray(picture)), (picture.width // side, picture.height // side))

    def _rows_of(self, picture: Picture, grid: Size) -> ImageRows:
        return ImageRows(picture, self.tiling.vision.image_rows(*grid), self.tiling.line_break, grid[0])


def _stand_in() -> Picture:
    import numpy as np

    return Picture(np.zeros((1, 1, 3), np.uint8))


def _has_video(parts: Sequence[MediaPart]) -> bool:
    return any(isinstance(part, VideoPart) for part in parts)


def _is_same_video(first: VideoPart, second: VideoPart) -> bool:
    """Each turn copies a list of frames, but not the frames."""
    one, other = (part.source if isinstance(part.source, (list, tuple)) else [part.source] for part in (first, second))
    return first.options == second.options and len(one) == len(other) and all(map(operator.is_, one, other))


def _rows_in(image: TiledImage) -> int:
    return sum(piece.length for piece in image if isinstance(piece, ImageRows))


def _in_order(work: Callable[[int], _Result], parts: Sequence[MediaPart]) -> Generator[_Result, None, None]:
    """Works only a few places ahead of the caller, so that an error leaves the rest undone."""
    if len(parts) == 1:
        yield work(0)
        return
    at_once = _MOST_AT_ONCE_WITH_VIDEO if _has_video(parts) else _MOST_AT_ONCE
    with ThreadPoolExecutor(at_once, "tailrace-image") as pool:
        later = (pool.submit(work, place) for place in range(len(parts)))
        ahead = collections.deque(itertools.islice(later, at_once))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(itertools.islice(later, 1))
