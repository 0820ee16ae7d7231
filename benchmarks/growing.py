"""Preparing many files: beside a commit, with one file more, from a warm cache, and at ten times.

Each start is a new process that opens a server's catalog. Imports are not timed, but the start of
any worker is.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from commit import PACKAGES, code_of
from harness import ROOT, anonymous_mib, heading, in_turns, peaks, row, whole
from workloads import DATA, photograph

FILES, IMAGES_IN_A_FOLDER = 40, 250
KINDS = "parquet", "jsonl", "conversations", "images"


def start(settings, cache):
    """Runs in the timed process. Prints its seconds, its share of serial work and its peak MiB."""
    from batchwire_service.config.dataset import DatasetSettings
    from batchwire_service.config.server import Settings
    from batchwire_service.datasets.catalog import Catalog

    catalog = Catalog({"d": DatasetSettings(**settings)}, Settings(cache_dir=cache))
    own = psutil.Process()

    def memory():
        return sum(anonymous_mib(each.pid) for each in [own, *own.children()])

    with peaks(memory, every=0.1) as most:
        began = time.perf_counter(), time.thread_time(), time.process_time()
        catalog.prepare_all(lambda _: None)
        now = time.perf_counter(), time.thread_time(), time.process_time()
    seconds, serial, total = np.subtract(now, began)
    total += sum(sum(child.cpu_times()[:2]) for child in own.children())
    catalog.close()
    if failures := catalog.failures():
        sys.exit(failures[0])
    print(json.dumps([seconds, serial / total, *most]))


def timed(root, settings, cache):
    paths = [*(root / package for package in PACKAGES), ROOT / "benchmarks"]
    script = f"import growing; growing.start({settings!r}, {str(cache)!r})"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    return json.loads(subprocess.check_output([sys.executable, "-c", script], env=env))


def saved(kind):
    """One of the equal files of a dataset, or for images one of its folders, and its settings."""
    import preparing

    if kind == "conversations":
        from huggingface_hub import snapshot_download

        model = snapshot_download(
            preparing.MODEL, allow_patterns=["config.json", "tokenizer*.json"]
        )
        chat = {"tokenize": {"tokenizer": model, "chat": True}}
        return preparing.saved_conversations("long", 500), chat
    if kind != "images":
        return preparing.saved_file(kind, 100_000 * (2 if kind == "parquet" else 1)), {}
    folder, random = DATA / "photographs", np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(len(list(folder.iterdir())), IMAGES_IN_A_FOLDER):
        (folder / f"{number}.jpg").write_bytes(photograph(random))
    return folder, {"image": {"resize": [224, 224]}}


def add(original, folder, number):
    """Adds a file, or as many images as a folder has, spread over ten classes."""
    if not original.is_dir():
        shutil.copy(original, folder / f"{number}{original.suffix}")
    for index, image in enumerate(original.glob("*")):
        (own := folder / f"class {index % 10}").mkdir(exist_ok=True)
        shutil.copy(image, own / f"{number}-{image.name}")


def three_starts(root, original, settings):
    """A cold start, one with a file more, and a warm one."""
    with tempfile.TemporaryDirectory() as made:
        (folder := Path(made, "data")).mkdir()
        run = partial(timed, root, settings | {"path": str(folder)}, Path(made, "cache"))
        for number in range(FILES):
            add(original, folder, number)
        os.sync()
        cold = run()
        if root != ROOT:
            return [*cold, 0, 0]
        add(original, folder, FILES)
        os.sync()
        return [*cold, run()[0], run()[0]]


def parts(commit="e49fea3", kinds=KINDS, rounds=3):
    """Preparing 40 files beside a commit, and then starting with one more, and with none.

    The serial share is the processor time of the thread that lists the files and joins the parts,
    of that of all threads and workers.
    """
    shares = "Serial share", "One more, of cold", "Warm, of cold"
    heading("Files", "Cold, s", f"At {commit}", "Speed", *shares, "Peak MiB", f"At {commit}")
    with code_of(commit) as earlier:
        for kind in kinds:
            original, settings = saved(kind)
            measure = partial(three_starts, original=original, settings=settings)
            ours, theirs = np.median(in_turns(measure, [ROOT, earlier], rounds, warm_up=0), axis=1)
            cold, serial, peak, grown, warm = ours
            times = f"{cold:.1f}", f"{theirs[0]:.1f}", f"{theirs[0] / cold:.2f}x"
            shares = (f"{each:.1%}" for each in (serial, grown / cold, warm / cold))
            row(kind, *times, *shares, whole(peak), whole(theirs[2]))


def small_files(counts=(10_000, 100_000, 1_000_000), kinds=("images", "parquet")):
    """Preparing ever more tiny files, which are links to a few. Images are not decoded."""
    heading("Files", "How many", "Cold, s", "Warm, s", "Peak MiB")
    for kind in kinds:
        with tempfile.TemporaryDirectory() as made:
            folder, done = Path(made, "data"), 0
            for count in counts:
                for number in range(done, count):
                    _link(kind, folder / f"{number // 1000}", number)
                done, cache = count, Path(made, f"cache-{count}")
                cold, warm = (timed(ROOT, {"path": str(folder)}, cache) for _ in range(2))
                row(kind, whole(count), f"{cold[0]:.1f}", f"{warm[0]:.1f}", whole(cold[2]))


def _link(kind, folder, number):
    suffix = "jpg" if kind == "images" else "parquet"
    first = folder / f"{number - number % 1000}.{suffix}"
    if number % 1000:
        return os.link(first, folder / f"{number}.{suffix}")
    folder.mkdir(parents=True)
    if kind == "images":
        return first.write_bytes(b"\xff\xd8" + os.urandom(1000))
    return pq.write_table(pa.table({"id": range(10), "text": ["some words"] * 10}), first)
