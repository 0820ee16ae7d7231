"""Token files with a header or an index, and shards of them.

The fingerprints written out here are those that release 51425d5 gave.
"""

import bz2
import gzip
import io
import lzma
import pickle
import random
import tarfile
import threading

import cramjam
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch

from batchwire import BatchwireError, Dataset, Loader
from batchwire_service.config.loading import dataset_settings
from batchwire_service.ingest.discovery import discover
from batchwire_service.readers import token_indexes
from batchwire_service.readers import tokens as token_reader
from support.rows import contents, released_fingerprint, save
from support.servers import serve_all
from support.token_files import datatrove, lit_gpt, llm_c, megatron, raw

TOKENS = [5, 6, 7, 50256]
DOCUMENTS = [[11, 12, 70000], [13, 0], [14]]
PACK = {"length": 4, "end_token": 0}


def written(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


def npy(array, dtype="uint16"):
    return written(lambda file: np.save(file, np.asarray(array, dtype)))


def ids(table):
    return contents(table)["input_ids"]


def found(path, **settings):
    return discover(dataset_settings("data", {"path": str(path), **settings}), threading.Event())


HEADERS = {
    "llm.c": (llm_c(TOKENS), "uint16"),
    "llm.c for Llama 3": (llm_c(TOKENS, 20240801, 7, "uint32"), "uint32"),
    "NeMo Automodel": (llm_c(TOKENS, 278895051, 1, "uint32", 4), "uint32"),
    "lit-gpt": (lit_gpt(TOKENS, "int32"), "int32"),
    "np.save": (npy(TOKENS), "uint16"),
    "np.save, big-endian and in rows": (npy([TOKENS[:2], TOKENS[2:]], ">i8"), "int64"),
}


@pytest.mark.parametrize("writer", HEADERS)
def test_a_header_gives_the_type_and_is_never_served(tmp_path, prepared, writer):
    (content, dtype), path = HEADERS[writer], tmp_path / "t.bin"
    path.write_bytes(content)
    for settings in ({}, {"dtype": dtype}):
        table = prepared(path, **settings)
        assert (ids(table), str(table.schema.types[0])) == (TOKENS, dtype)
    assert ids(prepared(path, row_length=3)) == [TOKENS[:3], TOKENS[3:]]
    with pytest.raises(BatchwireError, match=rf"t.bin holds {dtype} tokens, but `dtype` is int16"):
        prepared(path, dtype="int16")
    assert prepared(path, types={"input_ids": "uint64"}).schema.types == [pa.uint64()]
    assert bytes(ids(prepared(path, dtype="uint8", header=False))) == content
    for changed, problem in (
        (content[:-8], "is cut short"),
        (content[:12], "cut short"),
        (content + bytes(8), "is too long"),
    ):
        path.write_bytes(changed)
        with pytest.raises(BatchwireError, match=f"t.bin.* {problem}"):
            prepared(path)


@pytest.mark.parametrize(
    ("suffix", "compress"), [(".gz", gzip.compress), (".sz", cramjam.snappy.compress)]
)
def test_a_header_is_found_in_a_compressed_file(tmp_path, prepared, suffix, compress):
    (tmp_path / f"t.bin{suffix}").write_bytes(bytes(compress(llm_c(TOKENS))))
    assert ids(prepared(tmp_path)) == TOKENS


def tar_archive(file):
    with tarfile.open(fileobj=file, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("a.txt"))


NOT_TOKENS = [
    ("llm.c evaluation", llm_c(TOKENS, 20240522)),
    ("llm.c model", llm_c(TOKENS, 20240326, 3)),
    ("llm.c tokenizer", llm_c(TOKENS, 20240328, 2)),
    ("version 2", llm_c(TOKENS, version=2)),
    ("type code 6", lit_gpt(TOKENS, "float64")),
    ("holds float32", npy(TOKENS, "float32")),
    ("Fortran", npy(np.ones((2, 3), order="F"))),
    ("LitData", raw([2, 16, 20, 28, 1, 2, 3], "uint32")),
    ("zip archive", written(lambda file: torch.save(torch.ones(2), file))),
    ("torch.save", written(lambda f: torch.save([1], f, _use_new_zipfile_serialization=False))),
    *(("pickle", pickle.dumps(x, n)) for n in range(2, 6) for x in (TOKENS, np.array(TOKENS))),
    ("Parquet", written(lambda file: pq.write_table(pa.table({"x": TOKENS}), file))),
    ("safetensors", safetensors.numpy.save({"x": np.ones(2)})),
    ("GGUF", b"GGUF\3\0\0\0" + bytes(16)),
    ("HDF5", b"\x89HDF\r\n\x1a\n" + bytes(16)),
    ("tar archive", written(tar_archive)),
    ("gzip", gzip.compress(raw(TOKENS))),
    ("zstd", bytes(cramjam.zstd.compress(raw(TOKENS)))),
    ("xz", lzma.compress(raw(TOKENS), preset=0)),
    ("bzip2", bz2.compress(raw(TOKENS))),
    ("Git LFS", b"version https://git-lfs.github.com/spec/v1\n"),
]


@pytest.mark.parametrize(("name", "content"), NOT_TOKENS, ids=[name for name, _ in NOT_TOKENS])
def test_what_is_not_tokens_is_refused_by_name(tmp_path, prepared, name, content):
    (path := tmp_path / "t.bin").write_bytes(content)
    for settings in ({}, {"dtype": "uint8"}):
        with pytest.raises(BatchwireError, match=rf"t\.bin.*{name}.*header = false"):
            prepared(path, **settings)
    assert bytes(ids(prepared(path, dtype="uint8", header=False))) == content


def test_a_table_named_bin_is_read_as_its_message_says(tmp_path, prepared):
    pq.write_table(pa.table({"x": TOKENS}), tmp_path / "a.bin")
    save(tmp_path / "b.bin", {"x": TOKENS})
    safetensors.numpy.save_file({"x": np.array(TOKENS)}, tmp_path / "c.bin")
    for name, kind in ("a", "parquet"), ("b", "arrow"), ("c", "safetensors"):
        with pytest.raises(BatchwireError, match=f'Set format = "{kind}"'):
            prepared(tmp_path / f"{name}.bin", dtype="uint8")
        assert contents(prepared(tmp_path / f"{name}.bin", format=kind)) == {"x": TOKENS}


@pytest.mark.parametrize(
    ("tokens", "dtype"),
    [
        ([0x0280, 93, 46], "uint16"),
        ([0x0480, 0x0195, 7, 8, 9, 10], "uint16"),
        ([0x4B50, 9], "uint16"),
        ([0x8B1F, 8, 300, 400, 500], "uint16"),
        ([1, 12, 500, 2], "uint32"),
        ([3, 0x227B, 4], "int64"),
    ],
)
def test_raw_tokens_that_begin_a_little_like_a_header(tmp_path, prepared, tokens, dtype):
    (tmp_path / "t.bin").write_bytes(raw(tokens, dtype))
    assert ids(prepared(tmp_path, dtype=dtype)) == tokens


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_megatron_by_any_path(tmp_path, prepared, request, where):
    megatron(tmp_path / "data/d.1", DOCUMENTS[:2])
    megatron(tmp_path / "data/d.2", DOCUMENTS[2:], "uint16")
    root = tmp_path / "data"
    if where == "s3":
        root = request.getfixturevalue("s3").upload(root, "megatron")
    for name in ("", "*", "*.bin", "*.idx", "d.1.bin", "d.1.idx"):
        path, expected = f"{root}/{name}", DOCUMENTS[: 2 if "1" in name else 3]
        table = prepared(path)
        assert (ids(table), table.schema.types) == (expected, [pa.list_(pa.int32())])
        assert (found(path).left_out, found(path).warnings) == ([], [])


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [
        ([0, 2, 2, 3], [[11, 12, 70000, 13, 0], [], [14]]),
        ([0, 2], [[11, 12, 70000, 13, 0], [14]]),
        ([0], DOCUMENTS),
        (None, DOCUMENTS),
    ],
    ids=["several sequences", "the last is not ended", "none is ended", "fairseq"],
)
def test_sequences_make_documents(tmp_path, prepared, bounds, expected):
    assert ids(prepared(megatron(tmp_path / "d", DOCUMENTS, bounds=bounds))) == expected


def test_documents_across_blocks_and_chunks(tmp_path, prepared, monkeypatch):
    monkeypatch.setattr(token_indexes, "_AT_ONCE", 3)
    monkeypatch.setattr(token_reader, "CHUNK_BYTES", 24)
    for seed in range(10):
        draw = random.Random(seed).randrange
        documents = [
            [[draw(1, 99) for _ in range(draw(6))] for _ in range(draw(4))] for _ in range(2 * seed)
        ]
        bounds = np.cumsum([0, *map(len, documents)]).tolist()
        sequences = [sequence for document in documents for sequence in document]
        joined = [[token for sequence in document for token in sequence] for document in documents]
        for path in (
            megatron(tmp_path / str(seed), sequences, bounds=bounds),
            datatrove(tmp_path / f"{seed}.ds", joined),
        ):
            assert ids(prepared(path)) == joined
            assert ids(prepared(path, pack=PACK)) == [[*row, 0] for row in joined if row]


def test_settings_beside_an_index(tmp_path, prepared):
    path = megatron(tmp_path / "d", DOCUMENTS)
    with pytest.raises(BatchwireError, match=r"index, .*d.bin holds int32 .* `dtype` is uint16"):
        prepared(path, dtype="uint16")
    assert ids(prepared(path, dtype="int32")) == DOCUMENTS
    assert "header = false" in found(path, dtype="int32").warnings[0]
    assert ids(prepared(path, row_length=4)) == [[11, 12, 70000, 13], [0, 14]]
    with pytest.raises(BatchwireError, match=r"d.bin has a row of over 11 B"):
        prepared(path, max_row_size=11)


def test_a_changed_index_rebuilds_the_cache(tmp_path, prepared):
    path = megatron(tmp_path / "d", DOCUMENTS)
    assert [prepared(path).reused for _ in range(2)] == [False, True]
    megatron(tmp_path / "other", DOCUMENTS, bounds=[0, 3])
    (tmp_path / "other.idx").replace(tmp_path / "d.idx")
    assert ids(prepared(path)) == [[11, 12, 70000, 13, 0, 14]]


def patched(at, new):
    return lambda content: content[:at] + new + content[at + len(new) :]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("d.bin", lambda content: content[:-4], "d.bin is cut short: by its index"),
        ("d.bin", lambda content: content * 2, "d.bin is too long"),
        ("d.idx", lambda content: content[:-8], "d.idx is cut short"),
        ("d.idx", lambda content: content[:12], "d.idx is cut short"),
        ("d.idx", lambda content: content + bytes(3), "d.idx is multimodal"),
        ("d.idx", patched(0, b"TNTIDX\0\0"), "d.idx is a 'lazy'"),
        ("d.idx", patched(0, b"HUFFIDX"), "d.idx is the index of Huffman"),
        ("d.idx", patched(9, b"\2"), "d.idx has version 2"),
        ("d.idx", patched(17, b"\6"), "d.idx has the type code 6"),
        ("d.idx", patched(34, b"\2"), "d.idx is damaged: its sequences"),
        ("d.idx", patched(70, b"\1"), "d.idx is damaged: its first sequence"),
        ("d.idx", patched(78, b"\3"), "d.idx is damaged: its documents"),
        ("d.idx", patched(78, b"\4"), "d.idx is damaged: a document"),
    ],
)
def test_a_bad_index_is_named(tmp_path, prepared, name, change, message):
    megatron(tmp_path / "d", DOCUMENTS)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(BatchwireError, match=f"{message}.*header = false"):
        prepared(tmp_path)
    assert ids(prepared(tmp_path, header=False, dtype="int32"))[:3] == DOCUMENTS[0]


def test_half_of_a_pair(tmp_path, prepared):
    for name in "abc":
        megatron(tmp_path / name, DOCUMENTS)
    (tmp_path / "b.idx").write_text("another kind of index")
    (tmp_path / "c.bin").unlink()
    with pytest.raises(BatchwireError, match=r"b.bin has no index, though a.bin has one"):
        prepared(tmp_path)
    assert prepared(tmp_path / "b.bin", dtype="int32").rows == 6
    with pytest.raises(BatchwireError, match=r"index of c.bin, but that file of tokens is missing"):
        prepared(tmp_path / "c.idx")


@pytest.mark.parametrize(
    "name", ["dict.txt", "tokenizer.json", "d_train_indexmap_9ns_4sl_1s_doc_idx.npy"]
)
def test_a_byproduct_is_not_served_in_place_of_tokens(tmp_path, prepared, name):
    megatron(tmp_path / "indexed/d", DOCUMENTS)
    (tmp_path / "headed").mkdir()
    (tmp_path / "headed/d.bin").write_bytes(llm_c(TOKENS))
    for folder, expected in ("indexed", DOCUMENTS), ("headed", TOKENS):
        (tmp_path / folder / name).write_bytes(npy([1]) if "npy" in name else b'{"a": 1}')
        assert ids(prepared(tmp_path / folder)) == expected
        assert [file.relative for file in found(tmp_path / folder).left_out] == [name]


def test_tokens_beside_the_text_that_they_were_made_from(tmp_path, prepared):
    megatron(tmp_path / "d", DOCUMENTS)
    (tmp_path / "d.jsonl").write_text('{"text": "a"}\n')
    with pytest.raises(BatchwireError, match=r'd.jsonl, and also d.bin.*format = "tokens"'):
        prepared(tmp_path)
    assert ids(prepared(tmp_path, format="tokens")) == DOCUMENTS


def test_datatrove(tmp_path, prepared):
    path = datatrove(tmp_path / "0.ds", DOCUMENTS, "uint32")
    datatrove(tmp_path / "1.ds", [])
    for name in ("", "*.ds", "0.ds", "0.ds.index"):
        assert ids(prepared(tmp_path / name)) == DOCUMENTS
    assert not found(tmp_path).left_out
    for settings in ({}, {"header": False}):
        assert ids(prepared(tmp_path, dtype="uint32", **settings)) == [11, 12, 70000, 13, 0, 14]
    with pytest.raises(BatchwireError, match=r"0.ds holds uint32 tokens, but `dtype` is uint16"):
        prepared(tmp_path, dtype="uint16")
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(BatchwireError, match=r"0.ds.index does not fit the size of 0.ds"):
        prepared(tmp_path)


def test_a_server_packs_the_splits_of_megatron_files(tmp_path):
    megatron(tmp_path / "data/train_text_document", DOCUMENTS)
    megatron(tmp_path / "data/val_text_document", [[1, 0, 2, 0]])
    with serve_all(tmp_path, {"d": {"path": "data", "pack": PACK}}) as server:
        train, val = (
            Loader(Dataset(server.address, f"d/{split}"), 9).batch_at(0)
            for split in ("train", "val")
        )
    assert train["input_ids"].tolist() == [[11, 12, 70000, 0], [13, 0, 14, 0]]
    assert train["position_ids"].tolist() == [[0, 1, 2, 3], [0, 1, 0, 1]]
    assert val["position_ids"].tolist() == [[0, 1, 2, 3]]


def write_shards(folder, names=("shard_000", "shard_001")):
    for index, name in enumerate(names):
        np.save(folder / f"{name}.npy", np.arange(3, dtype=np.uint16) + 10 * index)


def test_npy_shards_are_joined_as_tokens(tmp_path, prepared):
    write_shards(tmp_path)
    (tmp_path / "meta.json").write_text("{}")
    for settings in ({"format": "tokens"}, {"dtype": "uint16"}):
        assert ids(prepared(tmp_path, **settings)) == [0, 1, 2, 10, 11, 12]
    for settings in ({}, {"format": "npy"}):
        assert ids(prepared(tmp_path, pack=PACK, **settings)) == [[0], [1, 2], [10, 11, 12]]
    with pytest.raises(BatchwireError, match=r'like shards.*format = "tokens"'):
        found(tmp_path)
    assert list(contents(prepared(tmp_path, format="npy"))) == ["shard_000", "shard_001"]


def test_npy_shards_with_splits_in_their_names(tmp_path, prepared):
    write_shards(tmp_path, ["edu_val_000000", "edu_train_000001", "edu_train_000002"])
    assert ids(prepared(tmp_path, format="tokens", split="train")) == [10, 11, 12, 20, 21, 22]
    assert ids(prepared(tmp_path, pack=PACK, split="val")) == [[0], [1, 2]]
    with pytest.raises(BatchwireError, match="like shards"):
        found(tmp_path)


def test_pack_does_not_join_columns(tmp_path, prepared):
    write_shards(tmp_path, ["tokens", "labels"])
    with pytest.raises(BatchwireError, match=r"`pack\.column`"):
        prepared(tmp_path, pack=PACK)
    np.save(tmp_path / "input_ids.npy", np.array([[1, 2], [3, 0]]))
    assert ids(prepared(tmp_path / "input_ids.npy", pack=PACK)) == [[1, 2, 0], [3, 0, 0]]


def test_raw_tokens_named_npy(tmp_path, prepared):
    (tmp_path / "part-0.npy").write_bytes(raw([0x4B50, 1, 2, 3, 4]))
    with pytest.raises(BatchwireError, match=r"part-0.npy has no NumPy header.*`dtype`"):
        prepared(tmp_path)
    (tmp_path / "part-0.csv.gz").write_bytes(gzip.compress(b"0,5,a\n"))
    for settings in ({}, {"format": "tokens"}):
        assert ids(prepared(tmp_path, dtype="uint16", **settings)) == [0x4B50, 1, 2, 3, 4]


def write_everything(folder):
    for name in ("shards", "splits"):
        (folder / name).mkdir()
    write_shards(folder / "shards")
    for split in ("train", "val"):
        (folder / f"splits/{split}.bin").write_bytes(raw(TOKENS))
    megatron(folder / "open", DOCUMENTS)
    megatron(folder / "ended", [[1, 2, 0], [], [3, 0]])
    datatrove(folder / "d.ds", DOCUMENTS, "uint32")


UINT16, INT32 = {"dtype": "uint16"}, {"dtype": "int32"}

# A path, its settings, and the fingerprint that saved loader states hold.
RELEASED = [
    ("shards", {"format": "npy"}, "7a4d44a9dfd3c76ac3c328450be6bf97"),
    ("splits/*.bin", UINT16, "9f5b6565e4c894981e8686d265148b88"),
    ("open.bin", INT32 | {"row_length": 4}, "1e178e4793491f06b26869fba673e680"),
    ("ended.bin", INT32 | {"pack": PACK}, "3ef84e288f9cd3b5d2e3f5c88adf7daa"),
    ("d.ds", {"dtype": "uint32"}, "ae8831fef710669499a4cf2ceebe547b"),
]


def test_released_fingerprints_are_kept(tmp_path, prepared):
    write_everything(tmp_path)
    got = [
        released_fingerprint(prepared(tmp_path / path, **settings))
        for path, settings, _ in RELEASED
    ]
    assert got == [case[-1] for case in RELEASED]
