"""From a prompt's image parts to the pictures that the engine takes."""

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

from tailrace._core import Picture
from tailrace.text.content import ImagePart
from tailrace.vision.sources import ImagePolicy
from tailrace.vision.tiling import Tiling, TooManyRowsError

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_AT_ONCE = 8  # Of one prompt.

# By its place in a conversation, each image's source and what that held when it was first read.
ImageMemory = dict[int, tuple[Any, "Image"]]


class ImageRows(NamedTuple):
    picture: Picture
    length: int


# What takes an image's place in the prompt.
TiledImage = list[str | ImageRows]


class ImageReader:
    def __init__(self, tiling: Tiling, session_len: int) -> None:
        self.tiling = tiling
        self._session_len = session_len

    def read(self, parts: list[ImagePart], policy: ImagePolicy, memory: ImageMemory | None) -> list[TiledImage]:
        from tailrace.vision.decoding import loaded

        lengths: list[int] = []

        def check_room() -> None:
            """A tiny file becomes megabytes of tiles, so no more are made for a prompt that cannot fit."""
            if (rows := sum(lengths)) >= self._session_len:
                raise TooManyRowsError(rows, self._session_len, self.tiling.budget_option)

        def read_one(place: int, part: ImagePart) -> TiledImage:
            self.tiling.check(part)
            check_room()
            earlier, kept = (memory or {}).get(place, (None, part.source))
            with loaded(kept if earlier is part.source else part.source, policy) as image:
                if memory is not None:
                    memory[place] = part.source, image
                layout = self.tiling.lay_out(image, part, several=len(parts) > 1)
                tiled = [piece if isinstance(piece, str) else self._rows(piece) for piece in layout]
            lengths.extend(piece.length for piece in tiled if isinstance(piece, ImageRows))
            return tiled

        if len(parts) == 1:
            return [read_one(0, parts[0])]
        # The first error cancels those that have not begun.
        with ThreadPoolExecutor(_MOST_AT_ONCE, "tailrace-image") as pool:
            return list(pool.map(read_one, range(len(parts)), parts))

    def _rows(self, picture: "Image") -> ImageRows:
        import numpy as np

        vision = self.tiling.vision
        length = vision.image_rows(picture.width // vision.tile_size, picture.height // vision.tile_size)
        return ImageRows(Picture(np.asarray(picture)), length)
