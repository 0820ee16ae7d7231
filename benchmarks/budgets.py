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


def max_tokens_training(csv="", max_tokens=2048, max_length=256):
    """Useful tokens a second in training, beside fixed batches with and without grouping.

    MiniLM learns to classify texts, on the CPU with AdamW and no dropout. The texts are the
    standard library's docstrings, or those of a `csv` of a text and a class. Fixed batches have the
    same mean rows, or the most rows that always fit the budget. In four turns each, sorted batches
    go through a whole epoch, and unsorted ones, which are all alike, through an eighth.
    """
    import torch
    import transformers
    from huggingface_hub import snapshot_download

    def turn(contender):
        """The seconds, the real and the padded tokens, and the largest batch of some steps."""
        real, sizes, began = 0, [], time.perf_counter()
        for batch in itertools.islice(*contender):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            real += int(batch["attention_mask"].sum())
            sizes.append(batch["input_ids"].numel())
        return time.perf_counter() - began, real, sum(sizes), max(sizes)

    def in_parts(loader, parts):
        return iter(loader), -(-len(loader) // parts)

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
            folder, num_labels=classes, hidden_dropout_prob=0, attention_probs_dropout_prob=0
        )
        optimizer = torch.optim.AdamW(model.train().parameters(), 2e-5, fused=True)
        pad = Tensors(dtypes={"input_ids": "int64"}, masks={"input_ids": "attention_mask"})
        loader = partial(shuffled, dataset, collate_fn=pad)
        budgeted = loader(None, max_tokens=max_tokens)
        longest = max(batch["input_ids"].shape[1] for batch in budgeted)
        turn((budgeted, 3))
        contenders = {f"max_tokens={max_tokens}": in_parts(budgeted, 4)}
        for size in round(len(dataset) / len(budgeted)), max_tokens // longest:
            contenders[f"{size} rows, grouped"] = in_parts(loader(size, group_by_length=True), 4)
            contenders[f"{size} rows"] = in_parts(loader(size), 32)
        results = np.array(in_turns(turn, contenders.values(), 4, warm_up=0))
    print(f"{len(dataset):,} texts, the longest of {longest} tokens")
    heading("Batches", "Useful tokens/s", "max_tokens, against it", "Padding", "Largest, tokens")
    seconds, real, padded, _ = results.sum(1).T
    figures = real / seconds, 1 - real / padded, results[..., 3].max(1)
    for name, rate, padding, largest in zip(contenders, *figures, strict=True):
        ratio = real[0] / seconds[0] / rate
        row(name, whole(rate), f"{ratio:.2f}x", f"{padding:.1%}", whole(largest))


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
