"""Four shards hold a corpus from an object store, which no one of their caches could."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from batchwire import Dataset
from support import corpus
from support.rows import read_table
from support.shards import addresses, configure, serve_shards

ROWS, WORDS, LENGTH, FILES = 2000, 300, 128, 8


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_each_byte_is_fetched_once(s3, s3_proxy, tmp_path, record_property):
    tokens = np.random.default_rng(0).integers(2, len(corpus.WORDS), size=(ROWS, WORDS))
    texts = [" ".join(words) for words in np.array(corpus.WORDS)[tokens].tolist()]
    (files := tmp_path / "text").mkdir()
    for file, some in enumerate(np.split(np.array(texts), FILES)):
        pq.write_table(pa.table({"text": some}), files / f"{file}.parquet", compression="none")
    tokenize = corpus.tokenizer(tmp_path / "tokenizer.json")
    url = s3.upload(files, "sharded")
    configure(tmp_path, {"t": {"path": url, "tokenize": tokenize, "pack": LENGTH}})
    with serve_shards(tmp_path, ["0/1"], "--cache-dir", tmp_path / "whole") as (one,):
        expected = read_table(Dataset(one.address), shuffle=True)
    record_property("fetched by one", s3_proxy.body_bytes / size_of(files))
    documents = np.pad(tokens, [(0, 0), (0, 1)], constant_values=corpus.END).reshape(FILES, -1)
    padding = [(0, 0), (0, -documents.shape[1] % LENGTH)]
    packed = np.pad(documents, padding, constant_values=corpus.END).reshape(-1, LENGTH)
    assert sorted(expected["input_ids"].to_pylist()) == sorted(packed.tolist())

    limit = "--cache-limit", size_of(tmp_path / "whole") // 3
    with serve_shards(tmp_path, ["0/1"], *limit, ready=False) as (small,):
        small.wait_for("cannot be served.*cache")
    s3_proxy.reset()
    with contextlib.ExitStack() as stack:
        servers = []
        for shard in range(4):
            own = *limit, "--cache-dir", tmp_path / f"cache{shard}"
            servers += stack.enter_context(serve_shards(tmp_path, [f"{shard}/4"], *own))
        data = Dataset(addresses(servers))
        assert read_table(data, shuffle=True).equals(expected)
        record_property("fetched", ratio := s3_proxy.body_bytes / size_of(files))
        assert 0.9 < ratio <= 1.05
        s3_proxy.reset()
        for seed in 1, 2:
            assert len(read_table(data, shuffle=True, seed=seed)) == len(expected)
        assert s3_proxy.requests == []
