"""The refusal of a format that is not read gives the code of a source, which serves its rows."""

import re

import h5py
import lmdb
import numpy as np
import pytest
import tfrecord
import zarr

from batchwire import BatchwireError, Dataset, Loader
from support.folders import found, write
from support.servers import FREE_PORTS, serve

X, Y = np.arange(12, dtype=np.float32).reshape(4, 3), np.arange(4)


def as_hdf5(folder):
    with h5py.File(write(folder, "labels.txt") / "rows.h5", "w") as file:
        file["x"], file["y"] = X, Y


def as_zarr(folder):
    group = zarr.open_group(folder, mode="w")
    group["x"], group["y"] = X, Y


def as_lmdb(folder):
    with lmdb.open(str(folder)) as database, database.begin(write=True) as writer:
        for y, x in enumerate(X):
            writer.put(b"%d" % y, x.tobytes())


def as_tfrecord(folder):
    folder.mkdir()
    for shard in range(2):
        writer = tfrecord.TFRecordWriter(str(folder / f"a.tfrecord-0000{shard}-of-00002"))
        for y in 2 * shard, 2 * shard + 1:
            writer.write({"x": (X[y], "float"), "y": (y, "int")})
        writer.close()


def test_the_advised_source_serves_the_rows(tmp_path):
    settings = ""
    for save in as_hdf5, as_zarr, as_lmdb, as_tfrecord:
        save(tmp_path / (name := save.__name__.upper()))
        with pytest.raises(BatchwireError, match=r"Python source.*source_cache = true") as refusal:
            found(tmp_path / name)
        message, code = str(refusal.value).split("\n\n", 1)
        (tmp_path / f"rows_{name}.py").write_text(code)
        keys = re.search(r'source = "rows(:Rows") and (source_args = \[.*\])', message)
        settings += f'[datasets.{name}]\nsource = "rows_{name}{keys[1]}\n{keys[2]}\n'
    (tmp_path / "batchwire.toml").write_text(settings)
    with serve(tmp_path, *FREE_PORTS) as server:

        def batch(name):
            return Loader(Dataset(server.address, f"AS_{name}"), 4).batch_at(0)

        for name in "HDF5", "ZARR", "TFRECORD":
            rows = batch(name)
            assert (rows["x"].tolist(), rows["y"].tolist()) == (X.tolist(), Y.tolist())
        assert batch("LMDB")["value"] == [x.tobytes() for x in X]


@pytest.mark.parametrize(
    ("names", "title"),
    [
        ("train/index.json train/shard.00000.mds.zstd", 'MDS.*/train"].*LocalDataset'),
        ("index.json chunk-0-0.bin", "LitData"),
        ("x/.zarray x/0.0 notes.txt", "Zarr"),
        ("vocab.txt a.tfrecord", "TFRecord"),
    ],
)
def test_they_are_known_by_their_files(tmp_path, names, title):
    with pytest.raises(BatchwireError, match=f"(?s){title}"):
        found(write(tmp_path, names))
