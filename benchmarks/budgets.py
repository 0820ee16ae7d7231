"""What `max_tokens` gains a model, and what it costs the loader."""

import ast
import inspect
import itertools
import sysconfig
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from batchwire import Dataset, Tensors
from harness import (
    TRANSPORTS,
    connect,
    heading,
    in_turns,
    median_ratio,
    row,
    serve,
    serve_workload,
    share,
    shuffled,
    whole,
)
from workloads import DATA, WORKLOADS

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def docstrings():
    """The docstrings of the standard library's top-level modules, labelled with their module."""
    kinds, rows = (ast.Module, ast.ClassDef, ast.FunctionDef), []
    for file in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        nodes = (node for node in ast.walk(ast.parse(file.read_bytes())) if isinstance(node, kinds))
        texts = filter(None, map(ast.get_docstring, nodes))
        rows += [{"text": inspect.cleandoc(text), "labels": file.stem} for text in texts]
    return pa.Table.from_pylist(rows)


def max_tokens_training(csv="", max_tokens=2048, max_length=256, rounds=3):
    """Useful tokens a second in training, beside fixed batches with and without grouping.

    MiniLM learns to classify texts, on the CPU with AdamW, for a whole epoch in each turn. The texts
    are the standard library's docstrings, or those of a `csv` of a text and a class. Fixed batches
    are tried with the same mean rows, and with the most rows that always fit the budget.
    """
    import torch
    import transformers
    from huggingface_hub import snapshot_download

    def epoch(loader):
        real, sizes, began = 0, [], time.perf_counter()
        for batch in loader:
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            real += int(batch["attention_mask"].sum())
            sizes.append(batch["input_ids"].numel())
        return real / (time.perf_counter() - began), 1 - real / sum(sizes), max(sizes)

    lines = pa.csv.ParseOptions(newlines_in_values=True)
    table = pa.csv.read_csv(csv, parse_options=lines) if csv else docstrings()
    DATA.mkdir(exist_ok=True)
    pq.write_table(table.rename_columns(["text", "labels"]), saved := DATA / "texts.parquet")
    folder = snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*", "model.safe*"])
    tokenize = {"tokenizer": folder, "max_length": max_length}
    with serve(saved, tokenize=tokenize, encode=["labels"]) as server:
        dataset = Dataset(server.address, columns=["input_ids", "labels"])
        classes = len(dataset.classes["labels"])
        model = transformers.BertForSequenceClassification.from_pretrained(
            folder, num_labels=classes
        )
        optimizer = torch.optim.AdamW(model.train().parameters(), 2e-5, fused=True)
        pad = Tensors(dtypes={"input_ids": "int64"}, masks={"input_ids": "attention_mask"})
        loader = partial(shuffled, dataset, collate_fn=pad)
        loaders = {f"max_tokens={max_tokens}": (budgeted := loader(None, max_tokens=max_tokens))}
        longest = max(batch["input_ids"].shape[1] for batch in budgeted)
        for size in round(len(dataset) / len(budgeted)), max_tokens // longest:
            loaders[f"{size} rows, grouped"] = loader(size, group_by_length=True)
            loaders[f"{size} rows"] = loader(size)
        epoch(itertools.islice(budgeted, 5))
        results = np.array(in_turns(epoch, loaders.values(), rounds, warm_up=0))
    print(f"{len(dataset):,} texts, the longest of {longest} tokens")
    heading("Batches", "Useful tokens/s", "max_tokens, against it", "Padding", "Largest, tokens")
    for name, (rates, padding, largest) in zip(loaders, results.swapaxes(1, 2), strict=True):
        ratio = median_ratio(results[0, :, 0], rates)
        row(name, whole(rates), f"{ratio:.2f}x", f"{padding.mean():.1%}", whole(largest.max()))


def max_tokens(budgets=(4096, 16384), transports=TRANSPORTS, rounds=9):
    """The loader's rate on ragged, beside grouped batches of the same mean size."""

    def rate(loader):
        began = time.perf_counter()
        for _ in loader:
            pass
        return len(loader.dataset) / (time.perf_counter() - began)

    workload = WORKLOADS["ragged"]
    tokens = len(workload.table()["input_ids"].combine_chunks().values)
    heading("Transport", "Budget", "Flattened", "Filled", "Rows/s", "Grouped", "Kept (middle half)")
    with serve_workload(workload) as server:
        for transport, budget, flatten in itertools.product(transports, budgets, (False, True)):
            dataset = connect(workload, server.address, transport)
            loader = partial(shuffled, dataset, collate_fn=Tensors(flatten=flatten))
            steps = len(budgeted := loader(None, max_tokens=budget))
            grouped = loader(round(len(dataset) / steps), group_by_length=True)
            ours, theirs = in_turns(rate, (budgeted, grouped), rounds)
            rates = whole(ours), whole(theirs), share(ours, theirs)
            row(transport, budget, flatten, f"{tokens / steps / budget:.1%}", *rates)


def max_tokens_start(rows=100_000_000, max_tokens=4096):
    """The seconds to the first batch, to `len()`, and to a batch after a resume at nine tenths."""

    def timed(function):
        began = time.perf_counter()
        return function(), f"{time.perf_counter() - began:.2f}"

    def begun(state=None, tokens=max_tokens, world_size=8):
        loader = shuffled(
            dataset, None, max_tokens=tokens, rank=0, world_size=world_size, **options
        )
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        return loader

    folder, random = DATA / f"short-{rows}", np.random.default_rng(0)
    for number in range(0 if folder.exists() else 100):
        lengths = random.lognormal(1.5, 0.7, rows // 100).astype(np.int32).clip(1, 200)
        values = random.integers(1, 256, lengths.sum(), np.uint8)
        lists = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), values)
        folder.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"input_ids": lists}), folder / f"{number}.parquet")
    heading("Flattened", "First batch", "len()", "Resumed", "At half the budget, on 6 ranks")
    with serve(folder) as server:
        dataset = Dataset(server.address)
        for flatten in (False, True):
            options = {"collate_fn": Tensors(flatten=flatten)}
            loader, first = timed(begun)
            steps, counting = timed(loader.__len__)
            loader.set_epoch(0, step=steps * 9 // 10)
            resume = partial(begun, loader.state_dict())
            resumes = timed(resume), timed(partial(resume, max_tokens // 2, 6))
            row(flatten, first, counting, *(seconds for _, seconds in resumes))
