"""Decoding, cropping and flipping photographs: on the server, and in a two-worker DataLoader."""

import io
import math
import random
import statistics
import time

import numpy as np
import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader

import batchwire
import batchwire_service
from photographs import photograph
from workloads import CACHE, DATA

ROWS, BATCH, SIZE = 3072, 64, 224


def folder():
    root, generator = DATA / f"jpeg-{ROWS}", np.random.default_rng(0)
    if not root.exists():
        for row in range(ROWS):
            path = root.with_suffix(".partial") / str(row % 10) / f"{row}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(photograph(generator))
        root.with_suffix(".partial").rename(root)
    return root


class WithPillow:
    """The files are in RAM already, and the crop is resized in one step."""

    def __init__(self, root):
        self.rows = [(path.read_bytes(), int(path.parent.name)) for path in root.glob("*/*.jpg")]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        data, label = self.rows[index]
        image = Image.open(io.BytesIO(data))
        image = image.resize((SIZE, SIZE), Image.Resampling.BILINEAR, random_box(*image.size))
        if random.random() < 0.5:
            image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return {"image": torch.from_numpy(np.array(image)).permute(2, 0, 1), "label": label}


def random_box(width, height):
    for _ in range(10):
        area = width * height * random.uniform(0.08, 1)
        ratio = math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
        w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if w <= width and h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            return left, top, left + w, top + h
    return 0, 0, width, height


def epoch(loader, pids):
    """Rows a second, and the milliseconds of CPU that an image costs the trainer's machine."""

    def cpu():
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)

    before, began = cpu(), time.perf_counter()
    rows = sum(len(batch["image"]) for batch in loader)
    return rows / (time.perf_counter() - began), 1000 * (cpu() - before) / rows


def main():
    root, me = folder(), psutil.Process()
    local = DataLoader(
        WithPillow(root), BATCH, shuffle=True, num_workers=2, persistent_workers=True
    )
    next(iter(local))
    workers = [child.pid for child in me.children()]
    image = {"random_resized_crop": SIZE, "flip": True}
    with batchwire_service.local(root, cache_dir=CACHE, image=image) as server:
        remote = batchwire.Loader(
            batchwire.Dataset(server.address, augment=True), BATCH, shuffle=True
        )
        rounds = [[*epoch(remote, [me.pid]), *epoch(local, [me.pid, *workers])] for _ in range(5)]
    ours, our_cpu, theirs, their_cpu = map(statistics.median, zip(*rounds, strict=True))
    print("| jpeg | batchwire | DataLoader | Ratio |\n|---|---|---|---|")
    print(f"| Images a second | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f}x |")
    print(f"| Trainer CPU, ms each | {our_cpu:.2f} | {their_cpu:.2f} | {our_cpu / their_cpu:.0%} |")


if __name__ == "__main__":
    main()
