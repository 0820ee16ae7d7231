"""Preparing files, tables and conversations, and packing whole documents.

These call the service's own functions, since a server's start would take longer than the work.
Libraries are imported where they are used, so that they count in no other's peak memory.
"""

import json
import os
import random
import shutil
import tempfile
import threading
import time
import tracemalloc
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq
import xxhash

from batchwire_service.cache.rows import CachedColumns
from batchwire_service.cache.store import CacheStore
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.budget import Budget
from batchwire_service.ingest.discovery import discover
from batchwire_service.ingest.prepare import Preparer
from batchwire_service.tables.packed.best_fit import BestFit
from harness import MIB, anonymous_mib, heading, in_fresh_process, in_turns, peaks, row, whole
from workloads import DATA, ragged, tabular

GROUP_ROWS = 100_000
READERS = {"parquet": pq.read_table, "csv": pyarrow.csv.read_csv, "jsonl": pyarrow.json.read_json}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The most exchanges in a conversation, and the most words in an answer.
SHAPES = {"short": (1, 60), "long": (8, 300)}


def sample():
    random = np.random.default_rng(0)
    text = [f"item {number} of some list" for number in random.integers(10**9, size=GROUP_ROWS)]
    return pa.table(tabular(random, GROUP_ROWS) | {"text": text})


def saved_file(kind, rows):
    """The same 100,000 rows over and over, in one file."""
    path = DATA / f"prepare-{rows}.{kind}"
    if not path.exists():
        DATA.mkdir(parents=True, exist_ok=True)
        table, unfinished = sample(), path.with_suffix(".partial")
        if kind == "jsonl":
            lines = "".join(json.dumps(row) + "\n" for row in table.to_pylist())
            with unfinished.open("w") as file:
                file.writelines([lines] * (rows // GROUP_ROWS))
        else:
            open_writer = pq.ParquetWriter if kind == "parquet" else pyarrow.csv.CSVWriter
            with open_writer(unfinished, table.schema) as writer:
                for _ in range(rows // GROUP_ROWS):
                    writer.write_table(table)
        unfinished.rename(path)
    return path


def saved_table(kind, rows):
    """The same 100,000 rows over and over, in three commits, so files grow with the rows."""
    from support.table_formats import Writer

    path = DATA / f"table-{rows}.{kind}"
    if not (done := path.with_name(f"{path.name}.done")).exists():
        shutil.rmtree(path, ignore_errors=True)
        DATA.mkdir(parents=True, exist_ok=True)
        table, writer = pa.concat_tables([sample()] * -(-rows // GROUP_ROWS)), Writer(kind, path)
        for commit in range(3):
            start, stop = rows * commit // 3, rows * (commit + 1) // 3
            writer.append(table.slice(start, stop - start))
        done.touch()
    return path


def ways_to_read(kind, path):
    """Every way in which a format's own library reads it, whole or streamed, by name."""
    if kind == "delta":
        from deltalake import DeltaTable

        return {
            "to_pyarrow_table": lambda: DeltaTable(path).to_pyarrow_table(),
            "to_pyarrow_dataset": lambda: (
                DeltaTable(path).to_pyarrow_dataset().scanner().to_reader()
            ),
            "scan": lambda: DeltaTable(path).scan(),
        }
    if kind == "iceberg":
        from pyiceberg.table import StaticTable

        def scan():
            return StaticTable.from_metadata(str(max(path.glob("metadata/*.metadata.json")))).scan()

        return {
            "to_arrow": lambda: scan().to_arrow(),
            "to_arrow_batch_reader": lambda: scan().to_arrow_batch_reader(),
        }
    if kind == "lance":
        from lance import dataset

        return {
            "to_table": lambda: dataset(path).to_table(batch_size=65_536),
            "to_reader": lambda: dataset(path).scanner().to_reader(),
            "to_reader, 65,536 rows": lambda: dataset(path).scanner(batch_size=65_536).to_reader(),
        }
    return {READERS[kind].__name__: partial(READERS[kind], path)}


def with_batchwire(path, folder, **settings):
    settings = DatasetSettings(path=str(path), **settings)
    preparer = Preparer(discover(settings, threading.Event()), settings, CacheStore(folder, 2**40))
    return preparer.prepare(lambda _: None).splits[""].rows()


def with_library(read, folder):
    batches = pa.RecordBatchReader.from_stream(read())
    with pa.ipc.new_file(folder / "table.arrow", batches.schema) as writer:
        for batch in batches:
            writer.write_batch(batch)


def seconds(write):
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        write(Path(folder))
        return time.perf_counter() - began


def side_by_side(kind, path, rounds):
    """batchwire's seconds, and the library's least with the name of that way."""
    ways = ways_to_read(kind, path)
    writers = [partial(with_batchwire, path), *(partial(with_library, w) for w in ways.values())]
    ours, *theirs = np.median(in_turns(seconds, writers, rounds), axis=1)
    return ours, *min(zip(theirs, ways, strict=True))


def alone(kind, path):
    """batchwire's seconds and peak MiB."""
    ways_to_read(kind, path)  # Importing the format's library is not timed.
    with peaks(anonymous_mib) as most:
        taken = seconds(partial(with_batchwire, path))
    return taken, *most


def beside_libraries(saved, formats, rows, rounds):
    growth = "Time at 10x", "Peak MiB at 1x, 10x"
    heading("Format", "batchwire, s", "Library, s", "Its fastest way", "Ratio", *growth)
    for kind in formats:
        small, large = (in_fresh_process(saved, kind, count) for count in (rows, 10 * rows))
        ours, theirs, way = in_fresh_process(side_by_side, kind, small, rounds)
        (one, low), (ten, high) = (in_fresh_process(alone, kind, path) for path in (small, large))
        times = f"{ours:.2f}", f"{theirs:.2f}", way, f"{ours / theirs:.2f}x"
        row(kind, *times, f"{ten / one:.1f}x", f"{low:.0f}, {high:.0f}")


def files(formats=tuple(READERS), rows=300_000, rounds=7):
    """Preparing Parquet, CSV and JSON Lines, beside pyarrow writing them as Arrow files."""
    beside_libraries(saved_file, formats, rows, rounds)


def tables(formats=("delta", "iceberg", "lance"), rows=1_000_000, rounds=5):
    """Preparing Delta, Iceberg and Lance tables, beside their libraries writing Arrow files."""
    beside_libraries(saved_table, formats, rows, rounds)


def saved_conversations(shape, rows):
    """A JSON Lines file whose words are runs from Python's reference manual."""
    from pydoc_data.topics import topics

    path = DATA / f"conversations-{shape}-{rows}.jsonl"
    if not path.exists():
        generator, words = random.Random(0), " ".join(topics.values()).split()
        exchanges, longest = SHAPES[shape]

        def said(role, most):
            start = generator.randrange(len(words) - most)
            run = words[start : start + generator.randint(3, most)]
            return {"role": role, "content": " ".join(run)}

        def conversation():
            count = generator.randint(1, exchanges)
            pairs = ([said("user", 40), said("assistant", longest)] for _ in range(count))
            return json.dumps({"messages": list(chain.from_iterable(pairs))}) + "\n"

        DATA.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(".partial")
        unfinished.write_text("".join(conversation() for _ in range(rows)))
        unfinished.rename(path)
    return path


def digest(lists):
    tokens = lists.flatten().to_numpy().astype(np.int64)
    return len(tokens), xxhash.xxh3_64_hexdigest(tokens.tobytes())


def chat_with_batchwire(path, model):
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        table = with_batchwire(path, Path(folder), tokenize={"tokenizer": model, "chat": True})
        taken = time.perf_counter() - began
        return taken, digest(CachedColumns(table, ["input_ids"]).take(np.arange(table.rows))[0])


def chat_with_datasets(path, model, processes):
    os.environ["TOKENIZERS_PARALLELISM"] = "false" if processes else "true"
    import datasets
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()
    # This imports the tokenizer's class.
    AutoTokenizer.from_pretrained(model)

    def tokens(batch):
        return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=False)}

    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        tokenizer = AutoTokenizer.from_pretrained(model)
        rows = datasets.Dataset.from_json(str(path), cache_dir=folder)
        # With a fingerprint, it need not hash the tokenizer.
        options = {"num_proc": processes, "remove_columns": ["messages"], "new_fingerprint": "chat"}
        rows = rows.map(tokens, batched=True, **options)
        taken = time.perf_counter() - began
        return taken, digest(rows.data["input_ids"].combine_chunks())


def conversations(rows=10_000, rounds=3):
    """Preparing conversations, beside `datasets.map` with `apply_chat_template`.

    There are `rows` long ones, and ten times as many short ones. Both go from a JSON Lines file to
    a cache on disk, in a fresh process. Imports are not timed, and the tokenizer is loaded from a
    folder. The peer makes only tokens, since SmolLM2's template has no generation markers.
    """
    from huggingface_hub import snapshot_download

    model = snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*.json"])
    cores = len(os.sched_getaffinity(0))
    peers = "datasets, batched", f"With num_proc={cores}", "Against the better"
    heading("Conversations", "Tokens in each", "batchwire, a second", *peers)
    for shape, count in ("short", 10 * rows), ("long", rows):
        same = saved_conversations(shape, count), model
        contenders = [partial(chat_with_batchwire, *same)]
        contenders += [partial(chat_with_datasets, *same, processes) for processes in (None, cores)]
        results = in_turns(in_fresh_process, contenders, rounds, warm_up=0)
        digests = {found for runs in results for _, found in runs}
        if len(digests) > 1:
            raise SystemExit(f"The tokens differ: {digests}")
        ours, *theirs = (count / np.median([taken for taken, _ in runs]) for runs in results)
        figures = count, digests.pop()[0] / count, ours, *theirs
        row(*map(whole, figures), f"{ours / max(theirs):.2f}x")


def best_fit(documents=(10**6, 10**7, 10**8)):
    """The time and memory in which `pack.whole` places documents of ragged's lengths."""

    def place(offsets):
        began = time.perf_counter()
        BestFit(offsets, None, 2048, Budget(2**40), lambda: None, np.array([0, len(offsets) - 1]))
        return time.perf_counter() - began

    generator = np.random.default_rng(0)
    lengths = np.diff(ragged(generator, 100_000)["input_ids"].offsets).astype(np.int16) + 1
    heading("Documents", "Seconds", "Peak MiB")
    for count in documents:
        offsets = np.append(0, generator.choice(lengths, count).cumsum(dtype=np.int64))
        took = np.median([place(offsets) for _ in range(5)])
        tracemalloc.start()
        place(offsets)
        peak = tracemalloc.get_traced_memory()[1] / MIB
        tracemalloc.stop()
        row(whole(count), f"{took:.2f}", whole(peak))
