"""Images that Pillow alone refuses or misreads, and what decoding may cost."""

import contextlib
import io
import struct
import sys
import threading
import types
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFile, PngImagePlugin

from support.images import blotches, saved
from tailrace import InvalidArgumentError
from tailrace.text.content import ImagePart
from tailrace.vision import decoding, load_image, reader
from tailrace.vision.sources import ImagePolicy
from tailrace.vision.tiling import TooManyRowsError, tiling_for

PHOTO = blotches(0, (48, 30))
PIXELS = np.array(PHOTO)
RAMP = np.tile(np.linspace(0, 1, 256, dtype=np.float32), (32, 1))
SIZES = st.tuples(st.integers(4, 300), st.integers(4, 300))


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(width, height, depth, colour_type, rows):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows), 1))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + chunk(b"IEND", b"")


def deep_png(values):
    height, width, *channels = values.shape
    return png(width, height, 16, 2 * bool(channels), map(np.ndarray.tobytes, np.rint(values).astype(">u2")))


def tiff(values):
    return saved(Image.fromarray(values), "TIFF")


def with_one(value, values):
    values = values.copy()
    values[0, -1] = value
    return values


DEEP = {
    "floats a little past 1": (tiff(RAMP * 1.02), np.minimum(RAMP * 1.02, 1)),
    "floats a little past 255": (tiff(RAMP * 260), np.minimum(RAMP * 260 / 255, 1)),
    "floats with a hot pixel": (tiff(with_one(200, RAMP)), RAMP),
    "floats to 7": (tiff(RAMP * 7), RAMP),
    "floats to 3000": (tiff(RAMP * 3000), RAMP),
    "tiny floats": (tiff(RAMP / 1000), RAMP),
    "signed floats": (tiff(RAMP * 2 - 1), RAMP),
    "dark floats": (tiff(RAMP / 5), RAMP / 5),
    **{f"{bits} bits in 16": (deep_png(RAMP * (2**bits - 1)), RAMP) for bits in (8, 10, 12, 14, 16)},
    "12 bits in a tiff": (tiff((RAMP * 4095).astype(np.uint16)), RAMP),
    "12 bits of colour": (deep_png(PIXELS / 255 * 4095), PIXELS / 255),
    "16 bits of colour": (deep_png(PIXELS * 257.0), PIXELS / 255),
    "dark, and widened from 8 bits": (deep_png(np.rint(RAMP * 15) * 257), RAMP * 15 / 255),
    "dark colour, widened": (deep_png(PIXELS // 16 * 257.0), PIXELS // 16 / 255),
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_images_fill_their_range(name):
    data, shown = DEEP[name]
    expected = shown if shown.ndim == 3 else np.dstack([shown] * 3)
    np.testing.assert_allclose(np.array(load_image(data)).astype(float), expected * 255, atol=2.1, rtol=0)


def drawing(*shapes):
    image = Image.new("RGBA", (60, 40), (255, 255, 255, 0))
    for box, colours in shapes:
        ImageDraw.Draw(image).rounded_rectangle(box, 4, *colours.split())
    return image


LEFT, RIGHT = (5, 5, 25, 35), (35, 5, 55, 35)
BACKDROPS = {
    "a white logo": (drawing((LEFT, "white")), 0),
    "a pale logo": (drawing((LEFT, "#e4e4e8")), 0),
    "white letters beside a red mark": (drawing((LEFT, "white"), (RIGHT, "red")), 0),
    "white beside black": (drawing((LEFT, "white"), (RIGHT, "black")), 128),
    "a black logo": (drawing((LEFT, "black")), 255),
    "a yellow logo": (drawing((LEFT, "yellow")), 255),
    "white with an outline": (drawing((LEFT, "white black")), 255),
    "a window with round corners": (drawing(((0, 0, 59, 39), "white"), (LEFT, "black")), 255),
    "nothing": (drawing(), 255),
}


@pytest.mark.parametrize("name", BACKDROPS)
def test_transparency_is_laid_on_what_shows_the_picture(name):
    image, backdrop = BACKDROPS[name]
    expected = Image.alpha_composite(Image.new("RGBA", image.size, (backdrop,) * 3), image).convert("RGB")
    for source in (image, saved(image), saved(image, "GIF"), saved(image, "WEBP", lossless=True)):
        np.testing.assert_array_equal(load_image(source), expected)


LARGE = zlib.compress(b" " * 2**21)
METADATA = {
    "xmp": chunk(b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + LARGE),
    "a raw profile": chunk(b"zTXt", b"Raw profile type xmp\0\0" + LARGE),
    "a colour profile": chunk(b"iCCP", b"printer\0\0" + LARGE),
    "a bad checksum": chunk(b"tEXt", b"a\0b")[:-4] + b"oops",
}


@pytest.mark.parametrize("name", METADATA)
@pytest.mark.parametrize("place", [33, -12])
def test_a_png_s_metadata_is_no_reason_to_refuse_it(name, place):
    exif = Image.Exif()
    exif[0x0112] = 3
    data = saved(PHOTO, exif=exif)
    np.testing.assert_array_equal(load_image(data[:place] + METADATA[name] + data[place:]), PIXELS[::-1, ::-1])
    assert PngImagePlugin.MAX_TEXT_CHUNK == 2**20


def test_heic_is_read_once_its_plugin_is_installed(monkeypatch):
    heic = b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"
    Image.init()
    monkeypatch.setattr(Image, "OPEN", {name: entry for name, entry in Image.OPEN.items() if name != "HEIF"})
    for module in ("pillow_heif", "pi_heif"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InvalidArgumentError, match="HEIF, which needs `pip install pillow-heif`"):
        load_image(heic)

    def register():
        Image.OPEN["HEIF"] = lambda *file: Image.open(io.BytesIO(saved(PHOTO))), lambda start: b"heic" in start

    monkeypatch.setitem(sys.modules, "pillow_heif", types.SimpleNamespace(register_heif_opener=register))
    np.testing.assert_array_equal(load_image(heic), PIXELS)


def test_a_format_that_is_not_read_is_named():
    with pytest.raises(InvalidArgumentError, match="format SVG, which is not read"):
        load_image(b'<?xml version="1.0"?>\n<svg/>')
    single, double = (struct.pack("<HHIH", 258, 3, 1, bits) for bits in (32, 64))
    with pytest.raises(InvalidArgumentError, match="a TIFF that is cut off, or of a kind that Pillow does not read"):
        load_image(tiff(RAMP).replace(single, double))


@pytest.fixture
def nothing_decoded(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("it was decoded"))


@pytest.fixture(scope="module")
def blank():
    return png(8192, 8192, 1, 0, [bytes(1024)] * 8192)


def tiling(family, folder, variant=""):
    sizes = {"tile_size": 28, "max_picture_tiles": 0, "min_dynamic_patch": 1, "max_dynamic_patch": 12}
    vision = types.SimpleNamespace(**sizes, use_thumbnail=True, image_rows=lambda across, down: 64 * across * down)
    return tiling_for(family, variant, vision, folder, 10**6)


@pytest.mark.parametrize("family", ["smolvlm", "internvl2", "xcomposer2", "qwen2_vl"])
def test_a_prompt_that_cannot_fit_is_refused_from_its_headers(nothing_decoded, blank, tmp_path, family):
    with pytest.raises(TooManyRowsError, match="but session_len is 2048"):
        reader.ImageReader(tiling(family, tmp_path), 2048).read([ImagePart(blank)] * 12, ImagePolicy(), None)


def test_the_limits_on_a_prompt_s_images_together(nothing_decoded, blank, tmp_path, monkeypatch):
    images = reader.ImageReader(tiling("xcomposer2", tmp_path, "vl"), 10**6)
    with pytest.raises(InvalidArgumentError, match="first 65 images are together past the limit of 4,294,967,296 pix"):
        images.read([ImagePart(blank)] * 1000, ImagePolicy(), None)
    monkeypatch.setattr(reader, "_MOST_BYTES", 2 * len(blank))
    with pytest.raises(InvalidArgumentError, match=r"first 3 images are together past the limit of .* bytes"):
        images.read([ImagePart(blank)] * 1000, ImagePolicy(), None)


def test_an_icon_may_not_hide_a_huge_image(blank):
    assert load_image(saved(PHOTO.resize((32, 32)), "ICO")).size == (32, 32)
    with pytest.raises(InvalidArgumentError, match="an icon of 8192 x 8192 pixels"):
        load_image(struct.pack("<3H4B2H2I", 0, 1, 1, 16, 16, 0, 0, 1, 32, len(blank), 22) + blank)


@settings(max_examples=30)
@given(
    st.sampled_from(["smolvlm", "internvl2", "qwen2_vl", "xcomposer2 4khd", "xcomposer2 2.5"]), SIZES, st.integers(1, 9)
)
def test_a_plan_has_the_sizes_that_the_pixels_get(tmp_path_factory, kind, size, budget):
    family, _, variant = kind.partition(" ")
    chosen, part = tiling(family, tmp_path_factory.getbasetemp(), variant), ImagePart(None, budget)
    layout = chosen.lay_out(Image.new("RGB", size), part, False)
    sizes = [piece if isinstance(piece, str) else (piece.width / 28, piece.height / 28) for piece in layout]
    assert chosen.plan(size, part, False) == sizes


def test_huge_images_are_decoded_one_at_a_time_and_ordinary_ones_pass_them(blank, monkeypatch):
    entered, may_leave, inside = threading.Semaphore(0), threading.Event(), []

    def decode(data, decode=decoding.decode):
        if data is not blank:
            return decode(data)
        inside.append(threading.get_ident())
        entered.release()
        may_leave.wait(60)
        return PHOTO

    monkeypatch.setattr(decoding, "decode", decode)
    monkeypatch.setattr(decoding, "_cores", contextlib.nullcontext())
    with ThreadPoolExecutor(6) as pool, contextlib.ExitStack() as stack:
        stack.callback(may_leave.set)
        waiting = [pool.submit(load_image, blank) for _ in range(6)]
        assert entered.acquire(timeout=60)
        assert load_image(saved(PHOTO)).size == PHOTO.size
        assert not entered.acquire(timeout=0.1)
        assert len(inside) == 1
    assert [each.result().size for each in waiting] == [PHOTO.size] * 6
