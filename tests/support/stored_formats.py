"""Datasets in every format, with files large enough to be fetched in pieces."""

import gzip
import io
import json
import tarfile

import cramjam
import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import safetensors.numpy
from PIL import Image

from support.rows import save

ROWS = 12_000


def write_formats(folder):
    """A folder for each format. Most have a file of several blocks, and a small one."""
    generator = np.random.default_rng(0)
    wide = generator.integers(0, 256, (ROWS, 1000), np.uint8)
    arrays = {"id": np.arange(ROWS), "x": wide}
    table = pa.table(
        {"id": arrays["id"], "x": pa.FixedSizeListArray.from_arrays(wide.ravel(), 1000)}
    )
    text = pa.table({"id": arrays["id"], "text": [row[:400].tobytes().hex() for row in wide]})

    def place(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    save(place("parquet/k=1/part-10.parquet"), text, row_group_size=2500)
    save(place("parquet/k=1/part-2.parquet"), text[:5])
    save(place("parquet/k=2/no-rows.parquet"), pa.table({"id": pa.array([], pa.string())}))
    save(place("long-footer/a.parquet"), text[:600], row_group_size=5)
    save(
        place("nested/a.parquet"),
        {"s": pa.StructArray.from_arrays([c.chunk(0) for c in text.columns], ["a", "b"])},
    )
    place("unnamed/part-0").write_bytes(place("parquet/k=1/part-2.parquet").read_bytes())
    save(place("arrow/0.arrow"), table, max_chunksize=5000)
    save(place("arrow/1.arrow"), table[:100])
    save(place("arrow/2.arrow"), pa.table({"id": pa.array([], pa.string())}))
    with pa.ipc.new_stream(place("saved/data.arrow"), table.schema) as writer:
        writer.write_table(table)
    place("saved/state.json").write_text(json.dumps({"_data_files": [{"filename": "data.arrow"}]}))
    pyarrow.feather.write_feather(text, place("feather/a.feather"))
    pyarrow.csv.write_csv(text, place("csv/0.csv"))
    pyarrow.csv.write_csv(text[:3], place("csv/1.csv"))
    lines = "\n".join(map(json.dumps, text.to_pylist())).encode()
    place("jsonl/a.jsonl.gz").write_bytes(gzip.compress(lines, 1))
    place("text/a.txt").write_bytes(lines)
    place("text/b.txt").touch()
    for name, array in arrays.items():
        np.save(place(f"npy/{name}.npy"), array)
    np.savez(place("npz/a.npz"), **arrays)
    tensors = safetensors.numpy.save(arrays)
    for index in range(2):
        place(f"safetensors/{index}.safetensors").write_bytes(tensors)
    place("snappy/a.safetensors.sz").write_bytes(bytes(cramjam.snappy.compress(tensors)))
    place("tokens/a.bin").write_bytes(wide.tobytes())
    for index in range(40):
        Image.new("L", (4, 4), index).save(place(f"images/class {index % 3}/{index}+é%20.png"))
    with tarfile.open(place("webdataset/a.tar"), "w") as tar:
        for index, rows in enumerate(np.split(wide, 40)):
            member = tarfile.TarInfo(f"{index}.raw")
            member.size = rows.size
            tar.addfile(member, io.BytesIO(rows.tobytes()))


# Each format's settings, and how many times its bytes may be fetched.
FORMATS = {
    **dict.fromkeys(["parquet", "nested", "arrow", "saved", "feather", "csv", "jsonl"], ({}, 1.1)),
    **dict.fromkeys(["text", "npy", "npz", "safetensors", "snappy", "images"], ({}, 1.1)),
    "webdataset": ({}, 1.1),
    "tokens": ({"dtype": "uint16", "row_length": 512}, 1.1),
    "long-footer": ({}, 2),
    "unnamed": ({}, 3),
}
