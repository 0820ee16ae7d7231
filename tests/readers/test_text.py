import gzip

import pyarrow as pa
import pytest

from batchwire_service.core.errors import LimitError
from batchwire_service.readers import decoding
from support.rows import contents

LINES = ["café, €5", '  "indented" ', "NA", "007", "a\tb"]
TEXT = "\n".join(LINES) + "\n"
SAVED = {
    "clean.txt": TEXT.encode(),
    "UPPER.TXT": TEXT.encode(),
    "bom.txt": TEXT.encode("utf-8-sig"),
    "utf16.txt": TEXT.encode("utf-16"),
    "crlf.txt": TEXT.replace("\n", "\r\n").encode(),
    "cr.txt": TEXT.replace("\n", "\r").encode(),
    "blank.txt": ("\n" + TEXT.replace("\n", "\n\n \t\r\n")).encode(),
    "unended.txt": TEXT[:-1].encode(),
    "packed.txt.gz": gzip.compress(TEXT.encode()),
    "packed.txt.zst": pa.compress(TEXT.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("block", [7, 2**20])
@pytest.mark.parametrize("name", SAVED)
def test_each_line_is_a_row(prepared, tmp_path, monkeypatch, name, block):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block)
    (tmp_path / name).write_bytes(SAVED[name])
    table = prepared(tmp_path / name)
    assert contents(table) == {"text": LINES}
    assert table.schema.types == [pa.string()]


def test_empty_files_add_no_rows(prepared, tmp_path):
    for name, text in {"a.txt": "", "b.txt": "one", "c.txt": "\n\n", "d.txt": "two"}.items():
        (tmp_path / name).write_text(text)
    assert contents(prepared(tmp_path)) == {"text": ["one", "two"]}


def test_a_long_line_is_named(prepared, tmp_path):
    (tmp_path / "a.txt").write_text("a\n\n" + "b" * 2000 + "\nc\n")
    with pytest.raises(LimitError, match=r"a\.txt, line 3.*max_row_size"):
        prepared(tmp_path / "a.txt", max_row_size=1000)
