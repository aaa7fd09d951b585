"""Photographs as people save them, and files that are not."""

import base64
import io
import os
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lmdeploy.vl import encode_image_base64, load_image
from lmdeploy.vl.utils import load_image_from_base64
from PIL import Image, ImageOps

from support.images import blotches, data_url, saved
from tailrace import InvalidArgumentError
from tailrace.vision.sources import MOST_BYTES

PHOTO = blotches(0, (48, 30))
PIXELS = np.array(PHOTO)
GREY = np.array(PHOTO.convert("L"))
GREY_RGB = np.dstack([GREY] * 3)
ALPHA = np.tile(np.linspace(0, 255, 48).astype(np.uint8), (30, 1))
PALETTED = PHOTO.quantize(16)


def on_white(pixels, alpha):
    share = alpha[..., None] / 255
    return pixels * share + 255 * (1 - share)


def hidden_where(condition, pixels):
    return np.where(condition[..., None], 255, pixels)


def animation(kind, **options):
    return saved(PALETTED, kind, save_all=True, append_images=[blotches(1, PHOTO.size).quantize(16)], **options)


DEEP = Image.fromarray(GREY.astype(np.uint16) * 257)
PALETTE_RGB = np.array(PALETTED.convert("RGB"))
FINE_JPEG = {"quality": 100, "subsampling": 0}
# The file, the pixels that it shows, and how far off its format may be.
FILES = {
    "jpeg": (saved(PHOTO, "JPEG", **FINE_JPEG), PIXELS, 4),
    "progressive jpeg": (saved(PHOTO, "JPEG", progressive=True, **FINE_JPEG), PIXELS, 4),
    "jpeg with a trailer": (saved(PHOTO, "JPEG", **FINE_JPEG) + b"a phone's video", PIXELS, 4),
    "jpeg with broken exif": (saved(PHOTO, "JPEG", exif=b"Exif\0\0junk", **FINE_JPEG), PIXELS, 4),
    "two-picture jpeg": (saved(PHOTO, "MPO", save_all=True, append_images=[blotches(1)], **FINE_JPEG), PIXELS, 4),
    "cmyk": (saved(PHOTO.convert("CMYK"), "JPEG", **FINE_JPEG), PIXELS, 4),
    "webp": (saved(PHOTO, "WEBP", lossless=True), PIXELS, 0),
    "bmp": (saved(PHOTO, "BMP"), PIXELS, 0),
    "tiff": (saved(PHOTO, "TIFF", compression="tiff_lzw"), PIXELS, 0),
    "grey": (saved(Image.fromarray(GREY)), GREY_RGB, 0),
    "one bit": (saved(Image.fromarray(GREY > 128)), (GREY_RGB > 128) * 255, 0),
    "16-bit grey": (saved(DEEP), GREY_RGB, 0),
    "16-bit grey tiff": (saved(DEEP, "TIFF"), GREY_RGB, 0),
    "16-bit grey pgm": (saved(DEEP, "PPM"), GREY_RGB, 0),
    "float grey": (saved(Image.fromarray(GREY.astype(np.float32) / 255), "TIFF"), GREY_RGB, 0),
    "alpha": (saved(Image.fromarray(np.dstack([PIXELS, ALPHA]))), on_white(PIXELS, ALPHA), 1),
    "grey alpha": (saved(Image.fromarray(np.dstack([GREY, ALPHA]))), on_white(GREY_RGB, ALPHA), 1),
    "palette": (saved(PALETTED), PALETTE_RGB, 0),
    "clear palette": (saved(PALETTED, transparency=3), hidden_where(np.array(PALETTED) == 3, PALETTE_RGB), 0),
    "clear grey": (
        saved(Image.fromarray(GREY), transparency=int(GREY[0, 0])),
        hidden_where(GREY[0, 0] == GREY, GREY_RGB),
        0,
    ),
    "animated gif": (animation("GIF"), PALETTE_RGB, 0),
    "animated webp": (animation("WEBP", lossless=True), PALETTE_RGB, 0),
}


@pytest.mark.parametrize("name", FILES)
def test_files_show_what_a_viewer_shows(name):
    data, expected, tolerance = FILES[name]
    for source in (data, Image.open(io.BytesIO(data))):
        image = load_image(source)
        assert image.mode == "RGB"
        np.testing.assert_allclose(np.array(image).astype(float), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(PHOTO, kind, exif=exif)
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert expected.size == (PHOTO.size if orientation < 5 else PHOTO.size[::-1])
    np.testing.assert_array_equal(load_image(load_image(data)), expected)


def test_the_ways_to_name_an_image(tmp_path, monkeypatch):
    path = tmp_path / "my phötö #1.jpg"
    path.write_bytes(data := saved(PHOTO))
    monkeypatch.setenv("HOME", str(tmp_path))
    head, text = "data:image/png;base64,", base64.b64encode(data).decode()
    sources = [path, str(path), f"~/{path.name}", path.as_uri(), head + text, f" DATA:;BASE64,{text.rstrip('=')}\n"]
    sources += [head + base64.encodebytes(data).decode(), head + base64.urlsafe_b64encode(data).decode()]
    sources += [head + text.replace("+", "%2B"), head + encode_image_base64(path)]
    for source in sources:
        np.testing.assert_array_equal(load_image(source), PIXELS)
    np.testing.assert_array_equal(load_image_from_base64(text), PIXELS)
    assert base64.b64decode(encode_image_base64(PHOTO, "jpg")).startswith(b"\xff\xd8")
    with pytest.raises(InvalidArgumentError, match="cannot be saved as 'doc'"):
        encode_image_base64(PHOTO, "doc")


def test_threads_may_share_an_image_that_pillow_has_yet_to_read():
    photo = blotches(0, (900, 900))
    with ThreadPoolExecutor(8) as pool:
        for image in pool.map(load_image, [Image.open(io.BytesIO(saved(photo, compress_level=1)))] * 8):
            assert image.tobytes() == photo.tobytes()


def png_claiming(width, height):
    data = saved(PHOTO)
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


BAD = {
    "cut-off jpeg": (FILES["jpeg"][0][:-900], "cut off"),
    "cut-off png": (saved(PHOTO)[:-900], "cut off"),
    "cut-off webp": (FILES["webp"][0][:-900], "cut off"),
    "empty": (b"", "it is empty"),
    "a web page": (b"<!DOCTYPE html>", "none of the formats JPEG, PNG.*<!DOCTYPE"),
    "postscript": (saved(PHOTO, "EPS"), "none of the formats"),
    "too many pixels": (png_claiming(9000, 9000), "9000 x 9000 pixels, past the limit of 67,108,864"),
    "far too many": (png_claiming(90_000, 90_000), "past the limit of 67,108,864"),
    "no pixels": (Image.new("RGB", (0, 5)), "0 x 5 pixels"),
    "bad base64": ("data:image/png;base64,é!", "base64 is not valid"),
    "no base64": ("data:image/svg+xml,<svg/>", "must have the form"),
    "bare base64": (base64.b64encode(saved(PHOTO)).decode(), "needs the prefix"),
    "missing": ("absent.png", "absent.png cannot be loaded.*No such file"),
    "nul": ("a\0b", "cannot be read"),
    "scheme": ("s3://bucket/a.png", "s3:// cannot be fetched"),
    "a number": (3, "3 is no image"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_image_is_told_with_its_cause(name):
    source, cause = BAD[name]
    with pytest.raises(InvalidArgumentError, match=cause):
        load_image(source)


def test_files_that_must_not_be_read_to_their_end(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "large").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    for name, cause in (("pipe", "not a regular file"), (".", "not a regular file"), ("large", "67,108,864 bytes")):
        with pytest.raises(InvalidArgumentError, match=cause):
            load_image(tmp_path / name)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(list(FILES)), st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=3))
def test_a_damaged_header_gives_an_image_or_a_cause(name, changes):
    data = bytearray(FILES[name][0])
    for place, byte in changes:
        data[place % len(data)] = byte
    try:
        assert load_image(data_url(data)).mode == "RGB"
    except InvalidArgumentError as error:
        assert str(error).startswith("the data URL cannot be loaded: ")
