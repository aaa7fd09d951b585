"""From an image's file, as people save them, to upright 8-bit RGB."""

import contextlib
import io
import os
import reprlib
import threading
from collections.abc import Iterator

import numpy as np
from PIL import Image, UnidentifiedImageError

from tailrace._core import default_thread_count
from tailrace.vision.sources import ImageError, ImagePolicy, ImageSource, describe, read

MOST_PIXELS = 2**26
# Pillow's other readers are little tried on strangers' files, and the one for EPS runs a program.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF", "HEIF", "PPM", "ICO")
_WHITE = (255, 255, 255)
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

# Held while pixels are worked on, but not while a download waits. It bounds the memory too.
_cores = threading.BoundedSemaphore(max(2, default_thread_count()))
# Pillow reads a file on first use, which two prompts that share an image must not both do.
_READING = [threading.Lock() for _ in range(61)]


@contextlib.contextmanager
def loaded(source: ImageSource, policy: ImagePolicy) -> Iterator[Image.Image]:
    """A new image, which later changes to the source do not reach. The block keeps its core, to work on it."""
    if not isinstance(source, (str, bytes, os.PathLike, Image.Image)):
        raise ImageError(f"{reprlib.repr(source)} is no image; give a path, a URL or a Pillow image")
    try:
        data = source if isinstance(source, Image.Image) else read(source, policy)
        with _cores:
            yield _decode(data)
    except ImageError as error:
        raise ImageError(f"{describe(source)} cannot be loaded: {error}") from error.__cause__


def _decode(source: bytes | Image.Image) -> Image.Image:
    too_large = f"past the limit of {MOST_PIXELS:,}; shrink it"
    try:
        image = _open(source) if isinstance(source, bytes) else source
        if image.width * image.height > MOST_PIXELS:
            raise ImageError(f"it has {image.width} x {image.height} pixels, {too_large}")
        if not image.width * image.height:
            raise ImageError(f"it has {image.width} x {image.height} pixels")
        with _READING[id(image) % len(_READING)] if image is source else contextlib.nullcontext():
            image.load()
            turn = _turn(image)
        rgb = _as_rgb(image)
        rgb.info = {}  # Or the result would be turned again.
        return rgb if turn is None else rgb.transpose(turn)
    except ImageError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise ImageError(f"its pixels are {too_large}") from error
    except Exception as error:  # Each of Pillow's readers raises what it likes.
        raise ImageError(f"it is cut off or damaged ({error}); save or download it again") from error


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS[:4])
    except UnidentifiedImageError:
        Image.init()  # Importing the rarer readers takes a while.
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        return Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        if not data:
            raise ImageError("it is empty") from None
        raise ImageError(
            f"it is cut off, or in none of the formats {', '.join(formats)}: "
            f"its {len(data):,} bytes begin {data[:12]!r}"
        ) from None


def _turn(image: Image.Image) -> Image.Transpose | None:
    with contextlib.suppress(Exception):  # Broken metadata is no reason to refuse a photograph.
        return _TO_UPRIGHT.get(image.getexif().get(_ORIENTATION_TAG, 1))
    return None


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F" or image.mode.startswith("I"):
        return _deep_grey(image).convert("RGB")
    if image.mode == "La":
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image.convert("RGBA")
    page = Image.new("RGB", image.size, _WHITE)
    page.paste(layer, mask=layer)
    return page


def _deep_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit photograph white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    if image.mode.startswith("I;16"):
        white = 65535.0
    else:  # Floats and 32-bit integers have no fixed range.
        ranges = (1.0, 255.0, 65535.0) if image.mode == "F" else (255.0, 65535.0)
        brightest = float(values.max())
        white = next((top for top in ranges if brightest <= top), brightest)
    grey = np.rint(np.clip(values, 0, white) * (255 / white)).astype(np.uint8)
    if isinstance(clear := image.info.get("transparency"), int):
        grey[values == clear] = 255
    return Image.fromarray(grey)
