"""JPEG files with the size and entropy of those in ImageNet.

They are cut from the two sample photographs of scikit-learn: china.jpg by danielbuechele and
flower.jpg by vultilion, both published on Flickr under CC BY 2.0.
"""

import functools
import io
import math
import random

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


def augmented(data: bytes) -> np.ndarray:
    """What the peers do: a random resized crop in one step, and a flip, as [C, H, W]."""
    image = Image.open(io.BytesIO(data))
    image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, _random_box(*image.size))
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return np.array(image).transpose(2, 0, 1)


def _random_box(width, height):
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if w <= width and h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            return left, top, left + w, top + h
    return 0, 0, width, height
