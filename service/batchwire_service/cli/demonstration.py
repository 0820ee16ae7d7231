"""`batchwire demo`. It trains in NumPy, so that it runs on a plain install."""

import contextlib
import http.client
import json
import os
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import batchwire
from batchwire_proto.nesting import Array
from batchwire_service.app.local import local
from batchwire_service.core.sizes import human

_FEATURES, _CLASSES = 64, 10
_ROWS = {"train": 200_000, "test": 10_000}
_EPOCHS = 3
_LEARNING_RATE = 0.002


def run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print(f"Generating {_ROWS['train']:,} noisy points in {_CLASSES} classes, sorted by class.")
        # The demo is its own server and client, whatever these are set to for real ones.
        for name in [name for name in os.environ if name.startswith("BATCHWIRE_")]:
            del os.environ[name]
        with local(_generate(Path(folder)), cache_dir=Path(folder, "cache")) as server:
            print(f"Serving them from process {server.pid} at {server.address}.\n")
            _train(server.address)
            _show_memory(server.url)


def _show_memory(url: str) -> None:
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=10)) as client:
        client.request("GET", "/memory")
        memory = json.load(client.getresponse())
    print(f"\nFrom {url}/memory:\n  server   {human(memory['process']['rss_bytes'])} resident")
    for label, part in (("buffers", memory["budget"]), ("cache", memory["cache"])):
        print(f"  {label:8} {human(part['used_bytes'])} of {human(part['limit_bytes'])}")
    for trainer in memory["trainers"]:
        print(f"  trainer  on {trainer['dataset']}: {trainer['state']}")


def _generate(folder: Path) -> dict[str, Path]:
    random = np.random.default_rng(0)
    centres = random.normal(0, 0.45, (_CLASSES, _FEATURES))
    paths = {name: folder / f"{name}.parquet" for name in _ROWS}
    for name, rows in _ROWS.items():
        labels = np.sort(random.integers(_CLASSES, size=rows))
        points = (centres[labels] + random.normal(size=(rows, _FEATURES))).astype(np.float32)
        x = pa.FixedSizeListArray.from_arrays(points.ravel(), _FEATURES)
        pq.write_table(pa.table({"x": x, "label": labels}), paths[name], use_dictionary=False)
    return paths


def _train(address: str) -> None:
    """Softmax regression by stochastic gradient descent."""
    train, test = (
        batchwire.Loader(
            batchwire.Dataset(address, name),
            batch_size=256,
            shuffle=True,
            world_size=1,
            collate_fn=batchwire.Arrays(),
        )
        for name in _ROWS
    )
    weights = np.random.default_rng(1).normal(0, 0.1, (_FEATURES, _CLASSES)).astype(np.float32)
    print(f"before training  held-out accuracy {_accuracy(test, weights):.1%}")
    for epoch in range(_EPOCHS):
        began, loss, size = time.perf_counter(), 0.0, 0
        for batch in train:
            x, truth = batch["x"], (np.arange(len(batch["x"])), batch["label"])
            odds = np.exp(x @ weights)
            error = odds / odds.sum(axis=1, keepdims=True)
            loss -= float(np.log(error[truth]).mean()) / len(train)
            error[truth] -= 1
            weights -= _LEARNING_RATE / len(x) * (x.T @ error)
            size += x.nbytes + batch["label"].nbytes
        seconds = time.perf_counter() - began
        print(
            f"epoch {epoch}          held-out accuracy {_accuracy(test, weights):.1%}  "
            f"loss {loss:.3f}  {_ROWS['train'] / seconds:,.0f} rows/s  "
            f"{size / seconds / 1e6:,.0f} MB/s"
        )


def _accuracy(loader: batchwire.Loader, weights: Array) -> float:
    right = sum(int(((b["x"] @ weights).argmax(axis=1) == b["label"]).sum()) for b in loader)
    return right / len(loader.dataset)
