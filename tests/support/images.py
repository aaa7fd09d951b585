"""Images for tests, and prompts that hold them."""

import base64
import functools
import importlib.resources
import io

import numpy as np
from PIL import Image

from tailrace import TurbomindEngineConfig, pipeline
from tailrace.vision.sources import ImagePolicy

SMALL = (278, 182)


@functools.cache
def photograph(name):
    """One of scikit-image's samples."""
    with (importlib.resources.files("skimage") / "data" / name).open("rb") as file:
        return Image.open(file).convert("RGB")


def blotches(seed, size=SMALL):
    """Smooth, with fine noise on top, so that both a wrong tile and a wrong filter show."""
    generator = np.random.default_rng(seed)
    coarse = Image.fromarray(generator.integers(0, 200, (5, 7, 3), np.uint8)).resize(size, Image.Resampling.BILINEAR)
    return Image.fromarray(np.array(coarse) + generator.integers(0, 56, (size[1], size[0], 3), np.uint8))


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(source, **options):
    return {"type": "image_url", "image_url": {"url": source, **options}}


def user(*parts):
    listed = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": listed}


def open_pipeline(folder, device="cpu", template=None, **settings):
    settings = {"session_len": 4096, "max_batch_size": 8, "cache_max_entry_count": 128} | settings
    return pipeline(folder, TurbomindEngineConfig(device=device, **settings), template)


def encode(pipe, prompt, templated=True):
    """The ids that the engine would be given. An image's rows are zeros."""
    [ids] = pipe._runner.encode([prompt], templated=templated, variables={}, policy=ImagePolicy(trusted=True))
    if isinstance(ids, Exception):
        raise ids
    return ids
