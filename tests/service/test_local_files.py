"""Listing a folder or glob on this machine."""

import os
import pickle
import threading
from dataclasses import replace

import pytest

from batchwire_service.core.errors import DataError
from batchwire_service.storage import sources
from batchwire_service.storage.base import Location


def find(path):
    return sources.find(Location(str(path)), threading.Event())


@pytest.fixture
def folder(tmp_path):
    for name in ("z/10.txt", "z/9.txt", "z/.hidden", ".git/x", "top.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "alias").symlink_to("z")
    (tmp_path / "link.txt").symlink_to("top.txt")
    os.mkfifo(tmp_path / "pipe")
    return tmp_path


def test_the_order_of_names_never_changes():
    ordered = ["0", "01", "1", "1/b", "01a", "9", "10", "9" * 300, "-", "a", "a/2", "a/b", "a2"]
    ordered += ["a10", "a\0", "a\1", "a-1", "a.b", "é"]
    assert sorted(set(ordered), key=sources.natural_key) == ordered


@pytest.mark.parametrize(
    ("pattern", "others"), [("", [".git/", "z/", "z/.hidden"]), ("*", ["z/", "z/.hidden"])]
)
def test_a_folder_is_listed_once_under_its_own_name(folder, pattern, others):
    found = find(folder / pattern)
    assert [file.relative for file in found.files] == ["link.txt", "top.txt", "z/9.txt", "z/10.txt"]
    assert found.others == others


def test_a_broken_link_is_named(folder):
    (folder / "z/gone").symlink_to("nowhere")
    with pytest.raises(DataError, match=r"Cannot read .*/z/gone: No such file"):
        find(folder)


def test_a_file_can_be_pickled_hashed_and_renamed(folder):
    file = find(folder).files[-1]
    assert pickle.loads(pickle.dumps(file)) in {file}
    assert replace(file, relative="other").content() == b"z/10.txt"
    assert sources.local_path(file) == folder / "z/10.txt"
