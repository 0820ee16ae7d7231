"""The datasets of `sources.py`, written as for `DataLoader`."""

import math
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from photographs import SIDE


class Photographs(torch.utils.data.Dataset):
    """Pillow decodes, crops at random and flips, as torchvision's transforms have it do."""

    def __init__(self, folder, as_float=False):
        self.files, self.as_float = sorted(Path(folder).glob("*.jpg")), as_float

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        image = Image.open(self.files[index]).convert("RGB")
        share = math.sqrt(random.uniform(0.08, 1))
        width, height = (int(size * share) for size in image.size)
        left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
        image = image.crop((left, top, left + width, top + height))
        image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        return pixels.contiguous().float().div_(255) if self.as_float else pixels, index % 10


class Floats(torch.utils.data.Dataset):
    def __init__(self, noise=0.0):
        self.x, self.noise = torch.randn(100_000, 64), noise

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        return x + self.noise * torch.randn(64) if self.noise else x, index % 10
