"""Opens an image's file with Pillow, where Pillow alone would refuse or misread what a viewer shows."""

import contextlib
import importlib
import io
import re
import struct
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from PIL import Image, UnidentifiedImageError

from tailrace.vision.colours import from_16_bits
from tailrace.vision.sources import ImageError

# Pillow's other readers are little tried on strangers' files, and the one for EPS runs a program.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF", "HEIF", "PPM", "ICO")
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PICTURE_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
_ICO_SIGNATURE = b"\0\0\1\0"
_MOST_ICON_PIXELS = 2048 * 2048
# By how a file begins: the format, the modules that would add it to Pillow, and what to install.
_PLUGINS = (
    (re.compile(rb"....ftyp.{0,40}avi[fs]", re.DOTALL), "AVIF", ("pillow_avif",), "-U pillow"),
    (re.compile(rb"....ftyp(he[iv][cxms]|m[is]f1)", re.DOTALL), "HEIF", ("pillow_heif", "pi_heif"), "pillow-heif"),
)
_UNREAD = {
    "SVG": re.compile(rb"(\xef\xbb\xbf)?\s*(<\?xml.*|<!--.*|<!DOCTYPE svg.*)?<svg", re.DOTALL),
    "PDF": re.compile(rb"%PDF-"),
    "JPEG XL": re.compile(rb"\xff\x0a|\0\0\0\x0cJXL "),
    "JPEG 2000": re.compile(rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51"),
    "Photoshop": re.compile(rb"8BPS"),
}

_Result = TypeVar("_Result")


def size_of(data: bytes) -> tuple[int, int]:
    """From the header alone."""
    if data.startswith(_ICO_SIGNATURE):
        _check_icons(data)
    return _despite_metadata(lambda file: _open(file).size, data)


def decode(data: bytes) -> Image.Image:
    return _despite_metadata(_load, data)


def _despite_metadata(read: Callable[[bytes], _Result], data: bytes) -> _Result:
    """Pillow refuses a PNG whose text or colour profile is large or damaged. Its limits are the whole program's."""
    try:
        return read(data)
    except (ValueError, SyntaxError):
        if not data.startswith(_PNG_SIGNATURE) or len(bare := _bare_png(data)) == len(data):
            raise
    return read(bare)


def _bare_png(data: bytes) -> bytes:
    bare, start = bytearray(_PNG_SIGNATURE), len(_PNG_SIGNATURE)
    while start + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, start)
        if kind in _PNG_PICTURE_CHUNKS:
            bare += data[start : start + length + 12]
        elif not kind.isalpha():
            break
        start += length + 12
    return bytes(bare)


def _check_icons(data: bytes) -> None:
    """Pillow decodes an icon as it opens it, and the image inside need not have the size that the directory gives."""
    for index in range(struct.unpack_from("<H", data, 4)[0]):
        [start] = struct.unpack_from("<I", data, 18 + 16 * index)
        if data.startswith(_PNG_SIGNATURE, start):
            width, height = struct.unpack_from(">II", data, start + 16)
        else:
            width, height = struct.unpack_from("<HH" if data[start] == 12 else "<ii", data, start + 4)
            height //= 2  # The mask is counted too.
        if abs(width * height) > _MOST_ICON_PIXELS:
            raise ImageError(
                f"it is an icon of {width} x {height} pixels, past the limit of 2048 x 2048; save it as PNG"
            )


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS[:4])
    except UnidentifiedImageError:
        Image.init()  # Importing the rarer readers takes a while.
    _add_plugin(data)
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        return Image.open(io.BytesIO(data), formats=formats)
    except UnidentifiedImageError:
        if not data:
            raise ImageError("it is empty") from None
        if data.startswith((b"II*\0", b"MM\0*")):
            raise ImageError(
                "it is a TIFF that is cut off, or of a kind that Pillow does not read, such as floats in colour or of "
                "64 bits; save it as PNG"
            ) from None
        if kind := next((name for name, start in _UNREAD.items() if start.match(data[:1024])), None):
            raise ImageError(f"it is in the format {kind}, which is not read; save it as PNG or JPEG") from None
        raise ImageError(
            f"it is cut off, or in none of the formats {', '.join(formats)}: "
            f"its {len(data):,} bytes begin {data[:12]!r}"
        ) from None


def _add_plugin(data: bytes) -> None:
    for start, name, modules, package in _PLUGINS:
        if start.match(data):
            for module in modules:
                if name not in Image.OPEN:
                    with contextlib.suppress(ImportError):
                        plugin = importlib.import_module(module)
                        getattr(plugin, "register_heif_opener", lambda: None)()
            if name not in Image.OPEN:
                raise ImageError(f"it is in the format {name}, which needs `pip install {package}`; or save it as JPEG")
            return


def _load(data: bytes) -> Image.Image:
    image: Any = _open(data)
    low_tiles = _for_low_bytes(image.tile) if image.mode in ("RGB", "RGBA") and image.format in ("PNG", "TIFF") else []
    image.load()
    # Of 16-bit colour Pillow keeps the high bytes, which hold little of a 10, 12 or 14-bit camera's values.
    if not low_tiles or max(top for _, top in image.getextrema()[:3]) >= 64:
        return image  # type: ignore[no-any-return]
    low: Any = _open(data)
    low.tile = low_tiles
    values = np.asarray(image)[..., :3].astype(np.uint16) << 8 | np.asarray(low)[..., :3]
    result = Image.fromarray(from_16_bits(values))
    if image.mode == "RGBA":
        result.putalpha(image.getchannel("A"))
    result.info["exif"] = image.getexif().tobytes()
    return result


def _for_low_bytes(tiles: list[Any]) -> list[Any]:
    """The same tiles, read in the other byte order. Empty unless their samples have 16 bits."""
    swapped = []
    for tile in tiles:
        layout, *rest = tile[3] if isinstance(tile[3], tuple) else [tile[3]]
        if not re.fullmatch(r"RGBA?;16[BLN]", str(layout)):
            return []
        other = layout[:-1] + ("L" if layout.endswith("B") else "B")
        arguments = (other, *rest) if rest else other
        swapped.append(tile._replace(args=arguments) if hasattr(tile, "_replace") else (*tile[:3], arguments))
    return swapped
