"""From a prompt's image parts to the pictures that the engine takes."""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from tailrace._core import InvalidArgumentError, Picture
from tailrace.text.content import ImagePart
from tailrace.vision.sources import ImagePolicy
from tailrace.vision.tiling import Size, Tiling, TooManyRowsError

if TYPE_CHECKING:
    from PIL.Image import Image

    from tailrace.vision.decoding import EncodedImage

# Of one prompt.
_MOST_AT_ONCE = 8
_MOST_BYTES = 2**30
_MOST_PIXELS = 2**32

# By its place in a conversation, each image's source and what that held when it was first read.
ImageMemory = dict[int, tuple[Any, "Image"]]

_Result = TypeVar("_Result")


class ImageRows(NamedTuple):
    picture: Picture
    length: int


# What takes an image's place in the prompt.
TiledImage = list[str | ImageRows]


class ImageReader:
    def __init__(self, tiling: Tiling, session_len: int) -> None:
        self.tiling = tiling
        self._session_len = session_len

    def read(
        self,
        parts: list[ImagePart],
        policy: ImagePolicy,
        memory: ImageMemory | None,
        measure: Callable[[list[TiledImage]], int] | None = None,
    ) -> list[TiledImage]:
        """A tiny file becomes megabytes of pixels, so none is decoded until the headers show that the prompt can fit.

        `measure` gives the whole prompt's tokens, for images whose pictures are stand-ins.
        """
        files, plans = self._read_headers(parts, policy, memory or {})
        # A prompt that is only scored may fill the session.
        if measure and (tokens := measure(plans)) > self._session_len:
            raise TooManyRowsError(tokens, self._session_len, self.tiling.budget_option, with_text=True)

        def decode(place: int) -> TiledImage:
            made = _rows_in(plans[place]) * self.tiling.vision.tile_size**2 // self.tiling.vision.image_rows(1, 1)
            with files.pop(place).decoded(made) as image:
                if memory is not None:
                    memory[place] = parts[place].source, image
                layout = self.tiling.lay_out(image, parts[place], several=len(parts) > 1)
                return [piece if isinstance(piece, str) else self._rows(piece) for piece in layout]

        return list(_in_order(decode, len(parts)))

    def _read_headers(
        self, parts: list[ImagePart], policy: ImagePolicy, memory: ImageMemory
    ) -> tuple[dict[int, "EncodedImage"], list[TiledImage]]:
        from tailrace.vision.decoding import EncodedImage

        def fetch(place: int) -> EncodedImage:
            earlier, kept = memory.get(place, (None, parts[place].source))
            return EncodedImage(kept if earlier is parts[place].source else parts[place].source, policy)

        for part in parts:
            self.tiling.check(part)
        files, plans = {}, []
        rows = file_bytes = pixels = 0
        with contextlib.closing(_in_order(fetch, len(parts))) as fetched:
            for place, file in enumerate(fetched):
                files[place] = file
                # Some formats tell only after their pixels whether they are to be turned, so the cheaper way counts.
                both = (self._planned(size, parts[place], len(parts) > 1) for size in (file.size, file.size[::-1]))
                plans.append(min(both, key=lambda plan: (_rows_in(plan), len(plan))))
                rows += _rows_in(plans[-1])
                file_bytes += file.file_bytes
                pixels += math.prod(file.size)
                if rows >= self._session_len:
                    raise TooManyRowsError(rows, self._session_len, self.tiling.budget_option)
                if file_bytes > _MOST_BYTES or pixels > _MOST_PIXELS:
                    limit = f"{_MOST_BYTES:,} bytes" if file_bytes > _MOST_BYTES else f"{_MOST_PIXELS:,} pixels"
                    raise InvalidArgumentError(
                        f"the prompt's first {place + 1} images are together past the limit of {limit}; shrink them, "
                        "or send fewer"
                    )
        return files, plans

    def _planned(self, size: Size, part: ImagePart, several: bool) -> TiledImage:
        import numpy as np

        stand_in, vision = Picture(np.zeros((1, 1, 3), np.uint8)), self.tiling.vision
        plan = self.tiling.plan(size, part, several)
        return [piece if isinstance(piece, str) else ImageRows(stand_in, vision.image_rows(*piece)) for piece in plan]

    def _rows(self, picture: "Image") -> ImageRows:
        import numpy as np

        vision = self.tiling.vision
        length = vision.image_rows(picture.width // vision.tile_size, picture.height // vision.tile_size)
        return ImageRows(Picture(np.asarray(picture)), length)


def _rows_in(image: TiledImage) -> int:
    return sum(piece.length for piece in image if isinstance(piece, ImageRows))


def _in_order(work: Callable[[int], _Result], count: int) -> Generator[_Result, None, None]:
    """Works only a few places ahead of the caller, so that an error leaves the rest undone."""
    if count == 1:
        yield work(0)
        return
    with ThreadPoolExecutor(_MOST_AT_ONCE, "tailrace-image") as pool:
        later = (pool.submit(work, place) for place in range(count))
        ahead = collections.deque(itertools.islice(later, _MOST_AT_ONCE))
        while ahead:
            yield ahead.popleft().result()
            ahead.extend(itertools.islice(later, 1))
