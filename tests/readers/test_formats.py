"""Arrays, tokens, images and shards, written by the real libraries where there is one."""

import gzip
import io
import json
import random
import tarfile
import zipfile

import cramjam
import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
import safetensors.torch
import torch
import webdataset

from batchwire import Arrays, BatchwireError, Dataset, Loader, Tensors
from batchwire_proto.column_stats import classes
from support.random_tables import random_table
from support.reference import assert_same_rows
from support.rows import as_arrow, contents, public_data, save
from support.servers import FREE_PORTS, serve

DTYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"]


def arrays_of(table):
    return Arrays()(as_arrow(table).combine_chunks().to_batches()[0])


def random_arrays(seed):
    generator = np.random.default_rng(seed)
    rows = generator.integers(2, 30)
    return {
        f"a{i}": generator.uniform(
            0, 100, (rows, *generator.integers(1, 4, generator.integers(4)))
        ).astype(generator.choice(DTYPES))
        for i in range(generator.integers(1, 5))
    }


def write_npy(folder, arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)


def write_odd_npy(folder, arrays):
    for name, array in arrays.items():
        with gzip.open(folder / f"{name}.NPY.gz", "wb") as file:
            np.save(file, np.asfortranarray(array.astype(array.dtype.newbyteorder(">"))))


def write_slices(compress, suffix):
    def write(folder, arrays):
        for index, part in ((2, slice(1)), (10, slice(1, None))):
            content = safetensors.numpy.save({name: array[part] for name, array in arrays.items()})
            (folder / f"slice-{index}{suffix}").write_bytes(bytes(compress(content)))

    return write


def write_shard(folder, arrays):
    with (folder / "0.tar").open("wb") as file, webdataset.TarWriter(file) as shard:
        for row in range(len(arrays["a0"])):
            shard.write(
                {"__key__": str(row)} | {f"{n}.npy": a[row, ...] for n, a in arrays.items()}
            )


WRITERS = {
    "npy": write_npy,
    "odd npy": write_odd_npy,
    "npz": lambda folder, arrays: np.savez(folder / "a.npz", **arrays),
    "compressed npz": lambda folder, arrays: np.savez_compressed(folder / "a.npz", **arrays),
    "safetensors": write_slices(bytes, ".safetensors"),
    "snappy stream": write_slices(cramjam.snappy.compress, ".safetensors.sz"),
    "raw snappy": write_slices(cramjam.snappy.compress_raw, ".safetensors.snappy"),
    "unmarked snappy": write_slices(cramjam.snappy.compress_raw, ".safetensors"),
    "webdataset": write_shard,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_random_arrays_round_trip(tmp_path, prepared, writer):
    for seed in range(12):
        folder, arrays = tmp_path / str(seed), random_arrays(seed)
        folder.mkdir()
        WRITERS[writer](folder, arrays)
        got = {
            key.removesuffix(".npy"): value for key, value in arrays_of(prepared(folder)).items()
        }
        assert got.keys() - {"__key__"} == arrays.keys()
        for name, array in arrays.items():
            np.testing.assert_array_equal(got[name], array, strict=True)


def test_random_schemas_round_trip_through_parquet_files(tmp_path, prepared):
    for seed in range(40):
        # Parquet cannot hold a null fixed-size list.
        table = random_table(random.Random(seed), nests=("list", "large", "struct", "map"))
        for index, part in enumerate((table[:3], table[3:])):
            save(tmp_path / f"{seed}/{index}.parquet", part, row_group_size=7)
        assert_same_rows(as_arrow(prepared(tmp_path / str(seed))), table)


def test_numpy_strings_times_and_records(tmp_path, prepared):
    records = np.array([(1, 0.5), (2, 1.5)], [("n", "i2"), ("x", "f4")])
    days = np.array(["1970-01-02", "NaT"], "datetime64[D]")
    np.savez(tmp_path / "a.npz", text=np.array(["é", "a\0b"]), record=records, day=days)
    batch = arrays_of(prepared(tmp_path))
    assert batch["text"] == ["é", "a\0b"]
    assert batch["record"]["x"].tolist() == [0.5, 1.5]
    assert (batch["day"].tolist(), batch["day_mask"].tolist()) == ([1, 0], [True, False])


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("writer", ["npy", "npz"])
def test_pickles_are_never_loaded(tmp_path, prepared, writer):
    WRITERS[writer](tmp_path, {"bad": np.array([Trap(tmp_path / "sprung")]), "good": np.array([7])})
    with pytest.raises(BatchwireError, match=r"'bad' in .* pickled"):
        prepared(tmp_path)
    assert contents(prepared(tmp_path, columns=["good"])) == {"good": [7]}
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("writer", ["npy", "npz", "safetensors"])
def test_arrays_of_unequal_length_are_named(tmp_path, prepared, writer):
    WRITERS[writer](tmp_path, {"x": np.ones((5, 2)), "y": np.ones(4)})
    with pytest.raises(BatchwireError, match=r"'y' has the shape \(\d,\), but 'x' has \(\d, 2\)"):
        prepared(tmp_path)


@pytest.mark.parametrize("writer", WRITERS)
def test_a_truncated_file_is_named(tmp_path, prepared, writer):
    WRITERS[writer](tmp_path, {"a0": np.random.default_rng(0).random((40, 300))})
    path = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 1024 * 512])
    with pytest.raises(BatchwireError, match=path.name):
        prepared(tmp_path)


def test_bfloat16_keeps_its_bits_and_batches_run_across_slices(
    tmp_path, tmp_path_factory, prepared
):
    values = torch.randn(6, 2, 3, generator=torch.Generator().manual_seed(0)).bfloat16()
    values[0, 0] = torch.tensor([float("nan"), float("inf"), -0.0])
    for index, part in enumerate(values.split(3)):
        safetensors.torch.save_file({"x": part.clone()}, tmp_path / f"{index}.safetensors")
    with serve(tmp_path_factory.mktemp("server"), tmp_path, *FREE_PORTS) as server:
        batches = [batch["x"] for batch in Loader(Dataset(server.address), 4)]
    assert [(len(batch), batch.dtype) for batch in batches] == [
        (4, torch.bfloat16),
        (2, torch.bfloat16),
    ]
    assert torch.equal(torch.cat(batches).view(torch.int16), values.view(torch.int16))
    np.testing.assert_array_equal(
        arrays_of(prepared(tmp_path, types={"x": "float32"}))["x"], values.float()
    )
    safetensors.torch.save_file(
        {"x": torch.ones(1, 2, 3, dtype=torch.uint16)}, tmp_path / "2.safetensors"
    )
    with pytest.raises(BatchwireError, match="another kind of float"):
        prepared(tmp_path)


def test_raw_tokens(tmp_path, prepared):
    np.array([1, 2, 3, 4, 65535], np.uint16).tofile(tmp_path / "train.bin")
    assert contents(prepared(tmp_path, dtype="uint16")) == {"input_ids": [1, 2, 3, 4, 65535]}
    rows = contents(prepared(tmp_path, dtype="uint16", row_length=2))
    assert rows == {"input_ids": [[1, 2], [3, 4], [65535]]}
    for settings in ({}, {"dtype": "uint32"}):
        with pytest.raises(BatchwireError, match=r"train.bin .*dtype"):
            prepared(tmp_path, **settings)


def test_an_image_folder(tmp_path, prepared):
    names = ["cat/small/2.JPG", "cat/small/10.png", "dog/small/_DSC1.jpg"]
    for name in [*names, "cat/.DS_Store", "__MACOSX/cat/._2.JPG", "README.md", "cat/Thumbs.db"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    table = prepared(tmp_path)
    assert contents(table) == {"image": [name.encode() for name in names], "label": [0, 0, 1]}
    assert classes(table.schema) == {"label": ["cat/small", "dog/small"]}
    given = prepared(tmp_path, rename={"label": "y"}, encode={"y": ["dog/small", "cat/small"]})
    assert contents(given)["y"] == [1, 1, 0]
    assert prepared(tmp_path / "dog/small").schema.names == ["image"]


def test_omniglot(tmp_path, tmp_path_factory):
    with zipfile.ZipFile(public_data("omniglot/images_background_small1.zip")) as archive:
        archive.extractall(tmp_path)
    with serve(tmp_path_factory.mktemp("server"), tmp_path, *FREE_PORTS) as server:
        dataset = Dataset(server.address)
        batch = Loader(dataset, 2720, collate_fn=Tensors()).batch_at(0)
    assert (len(dataset), len(dataset.classes["label"])) == (2720, 136)
    assert batch["label"].bincount().tolist() == [20] * 136
    assert all(image.startswith(b"\x89PNG") for image in batch["image"])


def test_webdataset_shards(tmp_path, prepared):
    with webdataset.ShardWriter(str(tmp_path / "%d.tar.gz"), maxcount=2, verbose=0) as shards:
        for i in range(3):
            shards.write(
                {"__key__": f"a.b/{i}", "jpg": b"%d" % i, "cls": i, "txt": "é", "json": {"i": i}}
            )
    got = contents(prepared(tmp_path))
    assert [json.loads(text) for text in got.pop("json")] == [{"i": i} for i in range(3)]
    assert got == {
        "__key__": ["a.b/0", "a.b/1", "a.b/2"],
        "cls": [0, 1, 2],
        "jpg": [b"0", b"1", b"2"],
        "txt": ["é"] * 3,
    }


@pytest.mark.parametrize("lacking", ["0", "2"])
def test_a_tar_sample_that_lacks_a_field(tmp_path, prepared, lacking):
    with tarfile.open(tmp_path / "s.tar", "w") as tar:
        for name in sorted(
            {f"{key}.{field}" for key in "012" for field in ("cls", "jpg")} - {f"{lacking}.cls"}
        ):
            member = tarfile.TarInfo(name)
            member.size = 1
            tar.addfile(member, io.BytesIO(name[:1].encode()))
    with pytest.raises(BatchwireError, match=rf"s.tar, member {lacking}.cls: the sample lacks"):
        prepared(tmp_path)
    table = prepared(tmp_path, on_error="skip")
    assert (table.skipped, contents(table)["cls"]) == (1, sorted({0, 1, 2} - {int(lacking)}))
    assert prepared(tmp_path, columns=["jpg"]).rows == 3


def test_a_list_that_was_sliced_before_it_was_written(tmp_path, prepared):
    column = pa.array([[[1], [2, 3]], [[4, 5], [6]], [[7]]]).slice(1, 1)
    assert contents(prepared(save(tmp_path / "t.arrow", {"x": column}))) == {"x": [[[4, 5], [6]]]}
