"""From an image's source to upright 8-bit RGB. Its size is known first, so that decoding can be refused or queued."""

import contextlib
import os
import reprlib
import threading
from collections.abc import Iterator

from PIL import Image

from tailrace._core import default_thread_count
from tailrace.vision.colours import as_rgb
from tailrace.vision.formats import decode, size_of
from tailrace.vision.sources import ImageError, ImagePolicy, ImageSource, describe, read

MOST_PIXELS = 2**26
_ORDINARY_PIXELS = 2**24
_ORIENTATION_TAG = 0x0112
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class _PixelBudget:
    """Lets images in, in their order of arrival, while their pixels together are within the limit on one."""

    def __init__(self) -> None:
        self._free = MOST_PIXELS
        self._turn, self._changed = threading.Lock(), threading.Condition()

    @contextlib.contextmanager
    def taken(self, pixels: int) -> Iterator[None]:
        pixels = min(pixels, MOST_PIXELS)
        with self._turn, self._changed:
            self._changed.wait_for(lambda: self._free >= pixels)
            self._free -= pixels
        try:
            yield
        finally:
            with self._changed:
                self._free += pixels
                self._changed.notify()


# For the whole process. Ordinary images do not queue behind huge ones.
_ordinary, _huge = _PixelBudget(), _PixelBudget()
# Held while pixels are worked on, but not while a download waits.
_cores = threading.BoundedSemaphore(max(2, default_thread_count()))
# Pillow reads a file on first use, which two prompts that share an image must not both do.
_READING = [threading.Lock() for _ in range(61)]


@contextlib.contextmanager
def working_on(pixels: int) -> Iterator[None]:
    """Waits for a core, and for the memory of that many pixels."""
    with (_huge if pixels > _ORDINARY_PIXELS else _ordinary).taken(pixels), _cores:
        yield


class EncodedImage:
    """An image that has been fetched, and of which only the header has been read."""

    def __init__(self, source: ImageSource, policy: ImagePolicy) -> None:
        if not isinstance(source, (str, bytes, os.PathLike, Image.Image)):
            raise ImageError(f"{reprlib.repr(source)} is no image; give a path, a URL or a Pillow image")
        self._source = source
        with self._explained():
            self._data = source if isinstance(source, Image.Image) else read(source, policy)
            self.file_bytes = len(self._data) if isinstance(self._data, bytes) else 0
            # As stored: the image may yet be turned on its side.
            self.size = width, height = size_of(self._data) if isinstance(self._data, bytes) else self._data.size
            if not 0 < width * height <= MOST_PIXELS:
                limit = f", past the limit of {MOST_PIXELS:,}; shrink it" * (width * height > 0)
                raise ImageError(f"it has {width} x {height} pixels{limit}")

    @contextlib.contextmanager
    def decoded(self, made_pixels: int = 0) -> Iterator[Image.Image]:
        """A new image, which later changes to the source do not reach.

        The block keeps its core and its memory, to make `made_pixels` from it.
        """
        with working_on(max(self.size[0] * self.size[1], made_pixels)):
            with self._explained():
                image = self._upright()
            yield image

    def _upright(self) -> Image.Image:
        if isinstance(self._data, bytes):
            image = decode(self._data)
            turn = _turn(image)
        else:
            with _READING[id(self._data) % len(_READING)]:
                image = self._data
                image.load()
                turn = _turn(image)
        image = as_rgb(image)
        image.info = {}  # Or the result would be turned again.
        return image if turn is None else image.transpose(turn)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each of Pillow's readers raises what it likes.
            if isinstance(error, ImageError):
                cause = str(error)
            elif isinstance(error, (Image.DecompressionBombError, Image.DecompressionBombWarning)):
                cause = f"its pixels are past the limit of {MOST_PIXELS:,}; shrink it"
            elif isinstance(error, MemoryError):
                cause = "there is too little memory to decode it; shrink it"
            else:
                cause = f"it is cut off or damaged ({error}); save or download it again"
            origin = error.__cause__ if isinstance(error, ImageError) else error
            raise ImageError(f"{describe(self._source)} cannot be loaded: {cause}") from origin


def _turn(image: Image.Image) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # Broken metadata is no reason to refuse a photograph.
        return _TO_UPRIGHT.get(image.getexif().get(_ORIENTATION_TAG, 1))
    return None
