"""Preparing conversations, beside `datasets.map` with `apply_chat_template`.

Both go from a JSON Lines file to a cache on disk, in a fresh process. Imports are not timed, and
the tokenizer is loaded from a folder. The peer makes only tokens, since SmolLM2's template has no
generation markers.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import threading
import time
from itertools import chain
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import xxhash
from huggingface_hub import snapshot_download

from batchwire_service.cache.rows import CachedColumns
from batchwire_service.cache.store import CacheStore
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.machine import cores
from batchwire_service.ingest.discovery import discover
from batchwire_service.ingest.prepare import prepare
from scaling import in_fresh_process
from workloads import DATA

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The most exchanges in a conversation, and the most words in an answer.
SHAPES = {"short": (1, 60), "long": (8, 300)}


def source(shape, rows):
    """The words are runs from Python's reference manual."""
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
        partial = path.with_suffix(".partial")
        partial.write_text("".join(conversation() for _ in range(rows)))
        partial.rename(path)
    return path


def digest(lists):
    tokens = lists.flatten().to_numpy().astype(np.int64)
    return len(tokens), xxhash.xxh3_64_hexdigest(tokens.tobytes())


def with_batchwire(path, model):
    settings = DatasetSettings(path=str(path), tokenize={"tokenizer": model, "chat": True})
    stopping = threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        store = CacheStore(Path(folder), 2**40)
        table = prepare(discover(settings, stopping), settings, store, lambda _: None, stopping)[""]
        taken = time.perf_counter() - began
        return taken, digest(CachedColumns(table, ["input_ids"]).take(np.arange(table.rows))[0])


def with_datasets(path, model, processes):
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000, help="long ones; short ones are 10x")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model = snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*.json"])
    contenders = [(with_batchwire,), (with_datasets, None), (with_datasets, cores())]
    print("| Conversations | Tokens in each | batchwire, a second | datasets, batched | ", end="")
    print(f"With num_proc={cores()} | Ratio to the better |\n" + "|---" * 6 + "|")
    for shape, rows in ("short", 10 * options.rows), ("long", options.rows):
        path = source(shape, rows)
        rounds = [
            [in_fresh_process(run, path, model, *given) for run, *given in contenders]
            for _ in range(options.rounds)
        ]
        digests = {found for each in rounds for _, found in each}
        if len(digests) > 1:
            raise SystemExit(f"The tokens differ: {digests}")
        seconds = ([taken for taken, _ in runs] for runs in zip(*rounds, strict=True))
        ours, *theirs = (rows / statistics.median(each) for each in seconds)
        print(
            f"| {rows:,} {shape} | {digests.pop()[0] / rows:,.0f} | {ours:,.0f} | {theirs[0]:,.0f} "
            f"| {theirs[1]:,.0f} | {ours / max(theirs):.2f}x |",
            flush=True,
        )


if __name__ == "__main__":
    main()
