"""The members of tar shards and `.npz` archives, and `.npy` content wherever it lies."""

import gzip
import io
import tarfile
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import webdataset

from batchwire import BatchwireError
from support.rows import contents, save_tar

IMAGE = {"jpg": "image", "png": "image"}


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def archive(path, members):
    with zipfile.ZipFile(path, "w") as file:
        for name, content in members:
            file.writestr(name, content)
    return path


def samples_of(path):
    """As the library groups and decodes them."""
    with path.open("rb") as file:
        members = webdataset.tariterators.tar_file_expander([{"url": "", "stream": file}])
        samples = list(webdataset.tariterators.group_by_keys(members))
    rows = list(map(webdataset.autodecode.Decoder([]), samples))
    return {name: [row[name] for row in rows] for name in rows[0] if name != "__url__"}


def test_members_are_grouped_as_the_library_does(tmp_path, prepared):
    members = [("__meta__/info.txt", b"m"), ("__a.b__", b"m"), ("README", b"r")]
    for key in ("v1.0/a", "x/__y__/b", "__c"):
        members += [(f"{key}.TXT", key.encode()), (f"{key}.left.Cls", b"7\n"), (f"{key}.x", b"\0")]
    path = save_tar(tmp_path / "s.tar", members)
    assert contents(prepared(path)) == samples_of(path)
    assert prepared(path).rows == 3


def test_extensions_with_one_name_are_one_column(tmp_path, prepared):
    for index, extensions in enumerate((["png", "jpg"], ["png"])):
        with (tmp_path / f"{index}.tar").open("wb") as file, webdataset.TarWriter(file) as writer:
            for name in extensions:
                writer.write({"__key__": f"{index}{name}", name: name.encode(), "cls": index})
    with pytest.raises(BatchwireError, match=r"member 0png.jpg: the sample lacks.*`rename`"):
        prepared(tmp_path)
    images = [b"png", b"jpg", b"png"]
    assert contents(prepared(tmp_path, rename=IMAGE)) == {
        "__key__": ["0png", "0jpg", "1png"],
        "cls": [0, 0, 1],
        "image": images,
    }
    assert contents(prepared(tmp_path, rename=IMAGE, columns=["png"])) == {"image": images}
    assert contents(prepared(tmp_path, rename={"jpg": "png"}))["png"] == images
    with pytest.raises(BatchwireError, match="`rename` names no column 'gif'"):
        prepared(tmp_path, rename=IMAGE | {"gif": "image"})
    with pytest.raises(BatchwireError, match="two columns named 'image'"):
        prepared(tmp_path, rename=IMAGE | {"cls": "image"})


@pytest.mark.parametrize(
    ("second", "problem"), [("a.png", "has png too, and `rename`"), ("a.JPG", "has it twice")]
)
def test_two_members_for_one_column(tmp_path, prepared, second, problem):
    path = save_tar(tmp_path / "s.tar", [("a.jpg", b"1"), (second, b"2"), ("b.png", b"3")])
    with pytest.raises(BatchwireError, match=f"s.tar, member a.jpg: the sample {problem}"):
        prepared(path, rename=IMAGE)
    table = prepared(path, rename=IMAGE, on_error="skip")
    assert (table.skipped, contents(table)["image"]) == (1, [b"3"])


def test_a_link_is_refused(tmp_path, prepared):
    (tmp_path / "a.txt").write_text("a")
    (tmp_path / "b.txt").symlink_to("a.txt")
    for name, dereference in ("links.tar", False), ("files.tar", True):
        with tarfile.open(tmp_path / name, "w", dereference=dereference) as tar:
            for member in ("a.txt", "b.txt"):
                tar.add(tmp_path / member, member)
    with pytest.raises(BatchwireError, match=r"b.txt in .*links.tar is a link.*--dereference"):
        prepared(tmp_path / "links.tar")
    assert contents(prepared(tmp_path / "files.tar"))["txt"] == ["a", "a"]


def test_members_are_decompressed_if_asked(tmp_path, prepared):
    sample = {"txt.gz": "é", "cls.gz": 3, "npy.gz": np.array([1, 2])}
    with (path := tmp_path / "s.tar").open("wb") as file, webdataset.TarWriter(file) as writer:
        writer.write({"__key__": "a", **sample})
    expected = {"__key__": ["a"], "txt.gz": ["é"], "cls.gz": [3], "npy.gz": [[1, 2]]}
    assert contents(prepared(path, decompress=True)) == expected
    assert samples_of(path).keys() == expected.keys()
    assert gzip.decompress(contents(prepared(path))["txt.gz"][0]) == "é".encode()
    save_tar(path, [("a.txt", b"plain"), ("b.txt.gz", gzip.compress(b"small"))])
    table = prepared(path, decompress=True, rename={"txt.gz": "txt"})
    assert contents(table)["txt"] == ["plain", "small"]


def test_decompressing_is_bounded_and_names_a_bad_member(tmp_path, prepared):
    content = gzip.compress(bytes(2**20))
    path = save_tar(tmp_path / "s.tar", [(f"{key}.x.gz", content) for key in "abc"])
    with pytest.raises(BatchwireError, match=r"a.x.gz in .*s.tar has a row of over.*max_row_size"):
        prepared(path, decompress=True, max_row_size=2**19)
    with pytest.raises(BatchwireError, match=r"s.tar decompresses to over 2 MiB"):
        prepared(path, decompress=True, max_decompressed_size="2MiB")
    for bad in (content[:-9], b"plain", content[:10] + b"\xff" * 9):
        save_tar(path, [("a.x.gz", bad), ("b.x.gz", content)])
        with pytest.raises(BatchwireError, match=r"member a.x.gz: it cannot be decompressed"):
            prepared(path, decompress=True)
        assert prepared(path, decompress=True, on_error="skip").rows == 1


def test_an_array_is_never_rounded_to_the_first_samples_type(tmp_path, prepared):
    members = [("a.npy", npy(np.float32([[1]]))), ("b.npy", npy(np.array([[0.5, np.nan]])))]
    assert prepared(save_tar(tmp_path / "s.tar", members)).rows == 2
    with pytest.raises(BatchwireError, match=r"member c.npy: its float64 \(1, 1\) does not fit"):
        prepared(save_tar(tmp_path / "s.tar", [*members, ("c.npy", npy(np.array([[0.1]])))]))


def test_a_class_beyond_int64(tmp_path, prepared):
    with pytest.raises(BatchwireError, match=r"member a.cls: its number does not fit"):
        prepared(save_tar(tmp_path / "s.tar", [("a.cls", b"9" * 20)]))


PLACES = {
    "x.npy": lambda path, content: path.write_bytes(content),
    "x.npy.gz": lambda path, content: path.write_bytes(gzip.compress(content)),
    "a.npz": lambda path, content: archive(path, [("x.npy", content)]),
    "a.tar": lambda path, content: save_tar(path, [("x.npy", content)]),
}


@pytest.mark.parametrize("name", PLACES)
def test_an_npy_that_is_cut_short_or_has_a_second_array(tmp_path, prepared, name):
    content, path = npy(np.arange(3)), tmp_path / name
    for size in (0, 3, 7, 40, len(content) - 8):
        PLACES[name](path, content[:size])
        with pytest.raises(BatchwireError, match=r"x\.npy.* cut short"):
            prepared(path)
    PLACES[name](path, content + bytes(64))
    assert prepared(path).rows
    PLACES[name](path, content * 2)
    with pytest.raises(BatchwireError, match=r"x\.npy.* a second array after the first"):
        prepared(path)
    with pytest.raises(BatchwireError):
        prepared(path, on_error="skip")


def test_a_second_array_in_a_file_of_tokens(tmp_path, prepared):
    (tmp_path / "x.npy").write_bytes(npy(np.arange(3)) * 2)
    with pytest.raises(BatchwireError, match="a second array after the first"):
        prepared(tmp_path, format="tokens")


def test_an_archive_or_safetensors_file_that_is_cut_short(tmp_path, prepared):
    np.savez(tmp_path / "a.npz", x=np.arange(9))
    safetensors.numpy.save_file({"x": np.arange(9)}, tmp_path / "a.safetensors")
    for path in (tmp_path / "a.npz", tmp_path / "a.safetensors"):
        path.write_bytes(path.read_bytes()[:30])
        with pytest.raises(BatchwireError, match=f"{path.name}: it is cut short"):
            prepared(path)


def test_a_member_that_is_damaged_or_rare_can_be_left_out(tmp_path, prepared):
    members = [("a.npy", b"no array"), ("a.txt", b"a"), ("b.txt", b"b")]
    path = save_tar(tmp_path / "s.tar", members)
    assert contents(prepared(path, columns=["txt"])) == {"txt": ["a", "b"]}


def test_a_folder_that_sorts_between_two_columns_does_not_part_them(tmp_path, prepared):
    (tmp_path / "more").mkdir()
    for value, name in enumerate(["a", "z", "more/a", "more/z"]):
        np.save(tmp_path / f"{name}.npy", [value])
    assert contents(prepared(tmp_path)) == {"a": [0, 2], "z": [1, 3]}
