import random

import numpy as np
import pytest
from PIL import Image

from tailrace.vision.resizing import resized


@pytest.mark.parametrize("resample", range(6))
def test_the_pixels_are_pillows(resample):
    sizes, pixels = random.Random(resample), np.random.default_rng(resample)
    cases = [((278, 182), (2016, 1319)), ((3000, 90), (1100, 700)), ((700, 1500), (1400, 500)), ((1, 1), (2, 2**19))]
    cases += [tuple((sizes.randint(1, most), sizes.randint(1, most)) for most in (900, 1600)) for _ in range(5)]
    for (width, height), size in cases:
        image = Image.fromarray(pixels.integers(0, 256, (height, width, 3), np.uint8))
        above, below = sizes.choice([(0, 0), (0, 7), (12, 13)])
        wanted = np.pad(image.resize(size, resample), ((above, below), (0, 0), (0, 0)), constant_values=255)
        assert np.array_equal(resized(image, size, resample, (above, below)), wanted), (image.size, size)
