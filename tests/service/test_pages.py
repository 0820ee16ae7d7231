"""Reading ahead asks for the pages that gathering will touch."""

import mmap

import numpy as np
import pyarrow as pa
import pytest

from batchwire_service.cache import pages
from support.rows import save

ROWS = 4000


@pytest.mark.parametrize(
    "value",
    [
        lambda row: row + 7**20,
        lambda row: [row + 7**20] * 600,
        lambda row: [[row + 7**20] * (row % 9 + 1)] * 50,
        lambda row: {"a": (row + 7**20).to_bytes(8, "little") * (row % 700 + 1)},
    ],
    ids=["narrow", "dense", "ragged", "bytes in a struct"],
)
def test_the_hints_cover_the_rows_and_little_else(prepared, tmp_path, monkeypatch, value):
    table = prepared(save(tmp_path / "a.arrow", {"x": list(map(value, range(ROWS)))}))
    table.piece, hints = mmap.PAGESIZE, []
    monkeypatch.setattr(pages, "_hint", lambda *span: hints.append(pa.foreign_buffer(*span)))
    table.project(["x"]).prefetch(np.array([3000, 17]))
    words = np.concatenate([np.frombuffer(hint, np.int64) for hint in hints])
    for row in (3000, 17):
        whole = pa.array([value(row)]).get_total_buffer_size() // 8
        assert np.count_nonzero(words == row + 7**20) >= max(1, whole * 0.8)
    assert words.nbytes < table.cache_bytes / 3
