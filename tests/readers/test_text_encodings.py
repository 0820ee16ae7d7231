"""Text is UTF-8, or what its byte-order mark or the `encoding` setting says. Nothing is guessed."""

import pytest

from batchwire_service.core.errors import DataError
from batchwire_service.readers import decoding
from support.rows import contents, released_fingerprint

FORMS = {
    "a.csv": lambda words: "text,n\n" + "".join(f"{word},1\n" for word in words),
    "a.jsonl": lambda words: "\n" + "".join(f'{{"text": "{word}"}}\n' for word in words),
    "a.json": lambda words: "[\n" + ",\n".join(f'{{"text": "{word}"}}' for word in words) + "]",
    "a.txt": lambda words: "\n" + "\n".join(words),
}
WORDS = ["plain", "café €5", "Zoë"]
# What release 51425d5 gave for WORDS in cp1252 and in utf-16-le, which it guessed.
RELEASED = {
    "a.csv": "5f195a7cf4003d5ddc2bca621d04561f",
    "a.jsonl": "b5b30da44bc7ce21c22a389954e7c7a7",
    "a.json": "b5b30da44bc7ce21c22a389954e7c7a7",
    "a.txt": "b5b30da44bc7ce21c22a389954e7c7a7",
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("encoding", "line"), [("cp1252", 3), ("utf-16-le", 1)])
def test_the_setting_gives_the_rows_that_the_release_guessed(
    prepared, tmp_path, name, encoding, line
):
    (tmp_path / name).write_bytes(FORMS[name](WORDS).encode(encoding))
    with pytest.raises(DataError, match=rf'{name}, line {line}: .*`encoding`.*"cp1252" .*Excel'):
        prepared(tmp_path / name, on_error="skip")
    table = prepared(tmp_path / name, encoding=encoding)
    assert (contents(table)["text"], released_fingerprint(table)) == (WORDS, RELEASED[name])


@pytest.mark.parametrize("name", FORMS)
def test_windows_1251(prepared, tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name](["Привет"]).encode("cp1251"))
    with pytest.raises(DataError, match=rf"{name}, line 2: .*`encoding`"):
        prepared(tmp_path / name)
    assert contents(prepared(tmp_path / name, encoding="cp1251"))["text"] == ["Привет"]


@pytest.mark.parametrize("block", [7, 2**20])
@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_one_stray_byte_in_utf8(prepared, tmp_path, monkeypatch, block, end, mark):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block)
    lines = [b"first", b"second", b"it\x92s", "café".encode()]
    (tmp_path / "a.txt").write_bytes(mark + end.join(lines))
    with pytest.raises(DataError, match=r"a\.txt, line 3: the bytes b'\\x92' are not utf-8"):
        prepared(tmp_path / "a.txt")


def test_a_mark_outranks_the_setting(prepared, tmp_path):
    for name, encoding in {"a": "cp1252", "b": "utf-8-sig", "c": "utf-16"}.items():
        (tmp_path / f"{name}.txt").write_bytes("Zoë".encode(encoding))
    assert contents(prepared(tmp_path, encoding="cp1252")) == {"text": ["Zoë"] * 3}


@pytest.mark.parametrize(
    ("data", "encoding"),
    [("ab".encode("utf-16-be"), None), ("ab".encode("utf-16-le"), "utf-16"), (b"a\x81", "cp1252")],
)
def test_bytes_that_do_not_fit(prepared, tmp_path, data, encoding):
    (tmp_path / "a.txt").write_bytes(data)
    with pytest.raises(DataError, match=r"a\.txt, line 1: .*`encoding`"):
        prepared(tmp_path / "a.txt", encoding=encoding)
