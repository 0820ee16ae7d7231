"""How every peer turns JPEG files into a batch: simplejpeg decodes, and OpenCV resizes and flips.

Of the packages that were tried, these are the fastest. They do less than batchwire in four ways:

- The inverse DCT is the fast, approximate one.
- Chroma is repeated, not interpolated.
- The bilinear filter does not antialias.
- The batch is a [N, C, H, W] view of [N, H, W, C] memory, so it is not contiguous.

Scaled decoding is left out. No crop of these photographs is large enough to be halved, and the
other scales are slower than a full decode.
"""

import math
import random

import numpy as np
import simplejpeg
import torch
from PIL import Image

from photographs import SIDE

try:
    import cv2
except ImportError:  # `make bench` installs it. The dry run of `gpu_job.py` does without.
    cv2 = None
else:
    cv2.setNumThreads(0)  # The loaders have their own workers.


def augmented(files):
    """A random resized crop and a flip of each file, written straight into the batch."""
    batch = np.empty((len(files), SIDE, SIDE, 3), np.uint8)
    for file, image in zip(files, batch, strict=True):
        pixels = simplejpeg.decode_jpeg(file, fastdct=True, fastupsample=True)
        crop, flip = _random_crop(pixels), random.random() < 0.5
        if cv2 is None:
            crop = Image.fromarray(crop[:, ::-1] if flip else crop)
            image[:] = crop.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        else:
            cv2.resize(crop, (SIDE, SIDE), image, interpolation=cv2.INTER_LINEAR)
            if flip:
                cv2.flip(image, 1, image)
    return torch.from_numpy(batch.transpose(0, 3, 1, 2))


def _random_crop(pixels):
    height, width, _ = pixels.shape
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if w <= width and h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            return pixels[top : top + h, left : left + w]
    return pixels
