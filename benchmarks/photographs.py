"""JPEG files with the size and entropy of those in ImageNet.

They are cut from the two sample photographs of scikit-learn: china.jpg by danielbuechele and
flower.jpg by vultilion, both published on Flickr under CC BY 2.0.
"""

import functools
import io

import numpy as np
from PIL import Image

WIDTH, HEIGHT, SIDE = 500, 375, 224


@functools.cache
def _originals() -> list[Image.Image]:
    from sklearn.datasets import load_sample_images

    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


def photograph(generator: np.random.Generator) -> bytes:
    """A 500x375 JPEG of quality 90, different at each call."""
    original = _originals()[generator.integers(2)]
    height = generator.uniform(0.8, 1.0) * original.height
    width = height * WIDTH / HEIGHT
    left = generator.uniform(0, original.width - width)
    top = generator.uniform(0, original.height - height)
    box = (left, top, left + width, top + height)
    pixels = np.asarray(original.resize((WIDTH, HEIGHT), Image.Resampling.LANCZOS, box))
    # The originals have been compressed once already, which took their sensor noise away.
    grain = generator.normal(0, generator.uniform(4, 6), (HEIGHT, WIDTH, 1))
    file = io.BytesIO()
    Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return file.getvalue()
