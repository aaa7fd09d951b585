"""Enlarges an image on several threads, to the very pixels that Pillow gives on one."""

from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from tailrace._core import default_thread_count

if TYPE_CHECKING:
    from PIL.Image import Image

_MOST_THREADS = 6
_STRIP_PIXELS = 2**18


def resized(image: "Image", size: tuple[int, int], resample: int, margins: tuple[int, int] = (0, 0)) -> "Image":
    """`margins` are the heights of white bands to add above and below."""
    from PIL import Image

    (width, height), (above, below) = size, margins
    # Pillow goes across and then down, so columns are independent after its first pass. If the height shrinks, the
    # order of its passes depends on its version.
    in_strips = height > image.height and width * height >= 2 * _STRIP_PIXELS
    if not in_strips and above + below == 0:
        return image.resize(size, resample)
    page = Image.new(image.mode, (width, above + height + below), None)
    if in_strips:
        wide, step = image.resize((width, image.height), resample), max(_STRIP_PIXELS // height, 1)

        def fill(left: int) -> None:
            strip = wide.crop((left, 0, min(left + step, width), wide.height))
            page.paste(strip.resize((strip.width, height), resample), (left, above))

        with ThreadPoolExecutor(min(default_thread_count(), _MOST_THREADS), "tailrace-resize") as pool:
            list(pool.map(fill, range(0, width, step)))
    else:
        page.paste(image.resize(size, resample), (0, above))
    page.paste("white", (0, 0, width, above))
    page.paste("white", (0, above + height, width, page.height))
    return page
