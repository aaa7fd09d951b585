"""From any of Pillow's modes to the 8-bit RGB that a person would see."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

# A pixel is hard to tell from white if no channel is below this, and from black if none is above the other.
_PALE, _DARK = 208, 48
# Sharpening and resampling carry floats a little past white.
_OVERSHOOT = 1.25
_MOST_VALUES_SAMPLED = 2**20


def as_rgb(image: Image.Image) -> Image.Image:
    """Always a new image."""
    if image.mode == "F" or image.mode.startswith("I"):
        image = _deep_grey(image)
    if image.mode == "La":
        image = image.convert("LA")
    if not image.has_transparency_data:
        return image.convert("RGB")
    layer = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, (_backdrop(layer),) * 3)
    page.paste(layer, mask=layer)
    return page


def _backdrop(layer: Image.Image) -> int:
    """White, unless the picture would vanish on it, as a white logo does. Then black, or grey if it has both."""
    alpha = np.asarray(layer.getchannel("A"))
    shown = alpha > alpha.max() // 2
    count = np.count_nonzero(shown)
    if count in (0, shown.size):
        return 255
    pale = shown & (_over_channels(ImageChops.darker, layer) >= _PALE)
    pale_count = np.count_nonzero(pale)
    # A white page with rounded corners loses nothing, and nor does a white shape with a dark outline.
    if pale_count < count / 5 or (pale_count < count and count > 0.9 * shown.size):
        return 255
    inner = shown.copy()
    for whole, part in ((inner, shown), (inner.T, shown.T)):
        whole[1:] &= part[:-1]
        whole[:-1] &= part[1:]
    outline = shown ^ inner
    if np.count_nonzero(outline & pale) < np.count_nonzero(outline) / 4:
        return 255
    dark = outline & (_over_channels(ImageChops.lighter, layer) <= _DARK)
    return 128 if np.count_nonzero(dark) > np.count_nonzero(outline) / 10 else 0


def _over_channels(choose: Any, layer: Image.Image) -> NDArray[np.uint8]:
    return np.asarray(choose(choose(layer.getchannel("R"), layer.getchannel("G")), layer.getchannel("B")))


def _deep_grey(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit photograph white."""
    values = np.asarray(image)
    clear = image.info.get("transparency")
    hidden = values == clear if isinstance(clear, int) else None
    if hidden is not None:
        values = np.where(hidden, 0, values).astype(values.dtype)
    if image.mode != "F" and values.min() >= 0 and values.max() <= 65535:
        grey = Image.fromarray(from_16_bits(values))
    else:
        values = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
        grey = Image.fromarray(_scaled(values, *_range_of(values)))
    if hidden is not None:
        grey.putalpha(Image.fromarray(~hidden).convert("L"))
    return grey


def from_16_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Cameras and scanners store 8 to 14 bits in such files without scaling them."""
    brightest = int(values.max())
    white = next(top for top in (255, 1023, 4095, 16383, 65535) if brightest <= top)
    # A picture that was widened from 8 bits is as dark as it says.
    if 255 < white < 65535 and not ((values % 257).any() and (values % 256).any()):
        white = 65535
    return _scaled(values, 0, white)


def _range_of(values: NDArray[np.float32]) -> tuple[float, float]:
    """Black and white, for types that have no fixed range. A few stray values do not decide it."""
    brightest = float(values.max())
    step = math.ceil(math.sqrt(values.size / _MOST_VALUES_SAMPLED))
    sample = values[::step, ::step]
    lit = sample[sample > 0]
    high = float(np.percentile(lit, 99.9, method="lower")) if lit.size else brightest
    low = float(np.percentile(sample, 1, method="lower"))
    if high <= 0:
        return (low, brightest) if low < brightest else (0, 1)
    if high / 4 < -low <= 4 * high:  # Signed data. A far lower value only marks where there is none.
        return low, high
    for white, least in ((1, 1 / 16), (255, 64), (65535, 16384)):
        if high <= white * _OVERSHOOT and brightest >= least:
            return 0, white
    return 0, high


def _scaled(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    scaled = np.clip(values.astype(np.float32, copy=False), black, white)
    scaled -= black
    scaled *= 255 / max(white - black, 1e-30)
    return np.rint(scaled, out=scaled).astype(np.uint8)
