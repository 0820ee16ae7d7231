"""Folders of small files, written from a description."""

import gzip
import io
import json
import threading
import wave

import numpy as np
from PIL import Image

from batchwire_service.config.loading import dataset_settings
from batchwire_service.ingest.discovery import discover
from support.rows import save


def picture(shade):
    Image.new("L", (2, 2), shade).save(content := io.BytesIO(), "png")
    return content.getvalue()


def sound(level):
    with wave.open(content := io.BytesIO(), "wb") as file:
        file.setparams((1, 1, 8000, 0, "NONE", ""))
        file.writeframes(bytes([level] * 8))
    return content.getvalue()


def write(folder, names="", /, **given):
    """Files and empty folders, named apart by spaces. The nth holds n, in its suffix's format."""
    for number, name in enumerate(names.split()):
        if name.endswith("/"):
            (folder / name).mkdir(parents=True)
        else:
            put(folder / name, _content(name, number))
    for name, content in given.items():
        put(folder / name, content)
    return folder


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        save(path, content)
    elif isinstance(content, np.ndarray):
        np.save(path, content)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def found(path, **settings):
    return discover(dataset_settings("d", {"path": str(path), **settings}), threading.Event())


def _content(name, number):
    if name.endswith(".gz"):
        return gzip.compress(_content(name[:-3], number).encode())
    return {
        "parquet": {"x": [number]},
        "arrow": {"x": [number]},
        "csv": f"x\n{number}\n",
        "json": lines({"x": number}),
        "jsonl": lines({"x": number}),
        "npy": np.array([number]),
        "png": picture(number),
        "wav": sound(number),
        "bin": np.uint16([number, number]).tobytes(),
    }.get(name.rpartition(".")[2], f"text {number}\n")
