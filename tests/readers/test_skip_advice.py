"""An error advises `on_error = "skip"` only where most rows would stay."""

import pytest

from batchwire import BatchwireError
from batchwire_service.ingest.parts import survey
from support.folders import write

GOOD, BAD = '{"x": 1}\n', "{oops\n"


def error_of(prepared, path, **settings):
    with pytest.raises(BatchwireError) as refusal:
        prepared(path, **settings)
    return str(refusal.value)


@pytest.mark.parametrize(
    ("files", "kept"),
    [
        ([GOOD + BAD + GOOD], 2),
        ([GOOD + BAD * 20, GOOD * 50], 51),
        ([GOOD * 9, GOOD + BAD * 2], 10),
        ([GOOD + BAD * 2], None),
        ([GOOD * 5 + BAD, GOOD + BAD * 30], None),
    ],
)
def test_rows_of_text(tmp_path, prepared, caplog, files, kept):
    folder = write(tmp_path / "d", **{f"{n}.jsonl": text for n, text in enumerate(files)})
    error = error_of(prepared, folder)
    assert ".jsonl, line" in error
    assert ("on_error" in error, "Most rows" in error) == (bool(kept), not kept)
    assert "Skipping" not in caplog.text
    if kept:
        assert prepared(folder, on_error="skip").rows == kept


@pytest.mark.parametrize(("broken", "is_advised"), [(1, True), (3, False), (4, False)])
def test_images(tmp_path, prepared, broken, is_advised):
    folder = write(tmp_path / "d", "0.png 1.png 2.png 3.png")
    write(folder, **{f"{number}.png": b"no image" for number in range(broken)})
    assert ("on_error" in error_of(prepared, folder, image=True)) == is_advised


@pytest.mark.parametrize(("rows", "is_advised"), [(GOOD * 9 + BAD, True), (GOOD + BAD * 9, False)])
def test_a_large_dataset_is_judged_by_a_part(tmp_path, prepared, monkeypatch, rows, is_advised):
    monkeypatch.setattr(survey, "_BYTES", 200)
    folder = write(tmp_path / "d", **{f"{number}.jsonl": rows for number in range(100)})
    error = error_of(prepared, folder)
    assert ("on_error" in error) == is_advised
    assert "1,000" not in error
