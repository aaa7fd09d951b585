"""Images for prompts. Pillow and httpx are imported only once an image is."""

import base64
import io
import os
from typing import TYPE_CHECKING

from tailrace._core import InvalidArgumentError
from tailrace.vision.sources import ImagePolicy, ImageSource, decode_base64

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = ["IMAGE_TOKEN", "encode_image_base64", "load_image", "load_image_from_base64"]

IMAGE_TOKEN = "<IMAGE_TOKEN>"


def load_image(image_url: ImageSource) -> "Image":
    """An upright RGB image, from a path, a URL, a data URL, a file's bytes or a Pillow image."""
    from tailrace.vision.decoding import EncodedImage

    with EncodedImage(image_url, ImagePolicy(trusted=True)).decoded() as image:
        return image


def load_image_from_base64(image: str | bytes) -> "Image":
    """As `load_image`, for base64 with no `data:` prefix."""
    return load_image(decode_base64(image if isinstance(image, str) else os.fsdecode(image)))


def encode_image_base64(image: ImageSource, format: str = "PNG") -> str:
    """What `load_image` makes of the image, saved in the format, as base64 with no `data:` prefix."""
    loaded, saved = load_image(image), io.BytesIO()
    try:
        loaded.save(saved, "JPEG" if format.upper() == "JPG" else format)
    except (KeyError, OSError, ValueError) as error:
        raise InvalidArgumentError(f"the image cannot be saved as {format!r} ({error}); use PNG or JPEG") from error
    return base64.b64encode(saved.getbuffer()).decode()
