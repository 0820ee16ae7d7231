"""Object detection: a `map` crops and flips each image, and moves its boxes with it.

    python examples/detection.py

Any library can do that part, such as torchvision's v2 transforms. This uses Pillow and NumPy.
"""

import io
import random

import numpy as np
import pyarrow as pa
from PIL import Image, ImageDraw

import batchwire
import batchwire_service

SIDE, CROP = 96, 64


def crop(row, augment):
    """Boxes are (left, top, right, bottom). One that leaves the crop takes its label along."""
    image, boxes = Image.open(io.BytesIO(row["image"])), row["boxes"]
    left, top = (random.randint(0, size - CROP) if augment else 0 for size in image.size)
    image = image.crop((left, top, left + CROP, top + CROP))
    boxes = (boxes - np.float32([left, top, left, top])).clip(0, CROP)
    if augment and random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        boxes[:, [2, 0]] = CROP - boxes[:, [0, 2]]
    seen = (boxes[:, 2:] > boxes[:, :2]).all(1)
    return image, {"boxes": boxes[seen], "labels": row["labels"][seen]}


def scenes(count):
    """Each has up to three rectangles, and a rectangle's label is its colour channel."""
    generator, rows = np.random.default_rng(0), []
    for _ in range(count):
        labels = generator.permutation(3)[: generator.integers(4)]
        corners = generator.integers(SIDE - 30, size=(len(labels), 2))
        boxes = np.hstack([corners, corners + generator.integers(5, 30, corners.shape)])
        planes = [Image.new("L", (SIDE, SIDE)) for _ in range(3)]
        for label, box in zip(labels, boxes, strict=True):
            ImageDraw.Draw(planes[label]).rectangle(list(box - [0, 0, 1, 1]), 255)
        Image.merge("RGB", planes).save(file := io.BytesIO(), "PNG")
        rows.append({"image": file.getvalue(), "boxes": boxes.tolist(), "labels": labels})
    boxes, labels = pa.list_(pa.list_(pa.float32(), 4)), pa.list_(pa.int64())
    schema = pa.schema({"image": pa.binary(), "boxes": boxes, "labels": labels})
    return pa.Table.from_pylist(rows, schema)


def outline(plane):
    rows, columns = plane.nonzero()
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


def check(address):
    dataset = batchwire.Dataset(address, augment=True)
    loader = batchwire.Loader(dataset, 32, shuffle=True, collate_fn=batchwire.Arrays())
    for epoch in range(2):
        fits = []
        for images, targets in loader:
            # Boxes and labels are padded, and the mask marks the real ones.
            for row, place in np.argwhere(targets["labels_mask"]):
                plane = images[row, targets["labels"][row, place]]
                fits.append(outline(plane) == targets["boxes"][row, place].tolist())
        print(f"epoch {epoch}: {sum(fits)} of {len(fits)} boxes fit their objects exactly")


if __name__ == "__main__":
    with batchwire_service.local(scenes(200), map=crop) as server:
        check(server.address)
