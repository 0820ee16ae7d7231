"""What counts as the same code: its text, less comments and layout, and its rows, less rounding."""

import importlib.util
import itertools
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from batchwire_proto import code_identity
from batchwire_service.user_code import functions, identity, modules

CODE = """
import os
from dataclasses import dataclass

import {helper}
from {helper} import BLANK, unused

FIRST = 17
LEFT_OUT = {{FIRST}}
CORES = os.cpu_count()
steps = 1000


@dataclass
class Settings:
    rate: float = 0.5
    crop: int = 8


class Base:
    shift = 1
    folder = os.path.dirname(__file__)

    def __len__(self):
        return 100


class Rows(Base):
    def __init__(self, skip, root=os.path.dirname(__file__)):
        self.steps, self.settings = [{helper}.Scale()], Settings()

    def __getitem__(self, index, factor=2):
        if index in LEFT_OUT or index in {{"a", "b"}}:
            from edited_package.rare import mend

            return mend(CORES, BLANK, {helper}.LIMIT, self.settings.crop, self.folder)
        return {helper}.clean(index) * factor + self.shift


def train():
    return 0.1


rows = Rows(skip=5)
"""
RARE = """
def mend(*given):
    from .deeper import LAST

    return given[LAST]
"""
HELPER = """
BLANK = -7
try:
    LIMIT = 64
except ImportError:
    pass


def unused():
    return 33


def clean(x):
    return abs(x)


class Scale:
    def __call__(self, x):
        return x / 255
"""
FILES = {
    "edited.py": CODE,
    "edited_helper.py": HELPER,
    "edited_package/__init__.py": "",
    "edited_package/rare.py": RARE,
    "edited_package/deeper.py": "LAST = -1",
}

_numbers = itertools.count()


@pytest.fixture
def text_of(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(modules, "texts", {})

    def text_of(old="", new="", meanwhile=lambda: None, afterwards=lambda folder: None):
        (folder := tmp_path / str(next(_numbers))).mkdir()
        sys.path[0] = f"{folder}/../{folder.name}"
        (folder / "edited_package").mkdir()
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (folder / name).write_text(text.replace(old, new).format(helper="edited_helper"))
        importlib.invalidate_caches()
        found = functions.find("edited:rows", "source")
        meanwhile()
        text = identity.of("source", "edited:rows", [found], []).text
        afterwards(folder)
        for name in [name for name in sys.modules if name.startswith("edited")]:
            del sys.modules[name]
        return text

    return text_of


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import os\n", "# A comment\nimport os\n\n\n"),
        ("        if index in", '        """A docstring."""\n        if index in'),
        ("class Base:\n", 'class Base:\n    """A docstring."""\n'),
        ("abs(x)", "abs(\n        x,\n    )"),
        ("return 0.1", "return 0.2"),
        ("steps = 1000", "steps = 2000"),
        ("rate: float = 0.5", "rate: float = 0.25\n    warm_up: int = 9"),
        ("return 33", "return 34"),
        ("def clean(x):", "def clean(x: int) -> int:"),
    ],
)
def test_edits_that_do_not_count(text_of, old, new):
    assert text_of(old, new) == text_of()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* factor", "- factor"),
        ("factor=2", "factor=3"),
        ("FIRST = 17", "FIRST = 18"),
        ("skip=5", "skip=6"),
        ("crop: int = 8", "crop: int = 9"),
        ("BLANK = -7", "BLANK = -8"),
        ("LIMIT = 64", "LIMIT = 65"),
        ("given[LAST]", "given[-LAST]"),
        ("LAST = -1", "LAST = -2"),
        ("shift = 1", "shift = 2"),
        ("return 100", "return 10 * 10 + 0 * self.shift"),
        ("abs(x)", "round(x)"),
        ("x / 255", "x / 256"),
    ],
)
def test_edits_that_count(text_of, old, new):
    assert text_of(old, new) != text_of()


def test_what_other_datasets_have_imported_does_not_count(text_of):
    assert text_of(meanwhile=lambda: importlib.import_module("edited_package.rare")) == text_of()


def test_a_module_that_is_imported_late_is_the_one_from_the_start(text_of):
    def afterwards(folder):
        shutil.rmtree(folder / "edited_package")
        importlib.invalidate_caches()
        assert sys.modules["edited"].rows[17] == sys.path[0]

    text_of(afterwards=afterwards)


def test_a_package_is_found_in_a_folder_of_another_name(tmp_path, monkeypatch):
    (tmp_path / "late.py").write_text("X = 1")
    spec = importlib.util.spec_from_file_location("editable", tmp_path / "__init__.py")
    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_spec=lambda *_: spec)])
    monkeypatch.setattr(modules, "texts", {})
    modules.watch()
    kept = list(modules.keep("editable.late.X", 0, ""))
    monkeypatch.undo()
    assert kept == [str(tmp_path / "late.py")]


def signed(rows):
    return "".join(identity.signature(row, number) for number, row in enumerate(rows))


@pytest.mark.parametrize("seed", range(20))
def test_rounding_leaves_rows_alike_and_other_rows_are_not(seed):
    random = np.random.default_rng(seed)
    pixels, floats = random.integers(1, 255, (32, 3, 16, 16), np.uint8), random.normal(size=(32, 9))
    rounded = (pixels + random.choice([-1, 0, 0, 0, 1], pixels.shape)).astype(np.uint8)
    constant = [0.5] * 32
    ours = signed(zip(pixels, floats, constant, strict=True))

    def is_unlike(*columns):
        return code_identity.are_unlike(ours, signed(zip(*columns, strict=True)))

    assert not is_unlike(rounded, floats * (1 + 1e-6), [0.5 - 1e-9] * 32)
    assert is_unlike(pixels[::-1], floats, constant)
    assert is_unlike(pixels, floats * 1.2, constant)
    assert is_unlike(pixels[..., ::-1], floats, constant)


def test_what_one_side_does_not_know_counts_as_equal():
    assert not code_identity.difference("", "map:py311:aa:0102")
    assert not code_identity.difference("map:py312:bb:0102", "map:py311:aa:0102")
    assert not code_identity.difference("map:py311:aa:", "map:py311:aa:0102")
    assert "other rows" in code_identity.difference("map:py312:bb:0304", "map:py311:aa:0102")
    assert "code of its map" in code_identity.difference("map:py311:bb:", "map:py311:aa:")


def test_the_identity_that_states_hold_never_changes(text_of):
    assert signed([{"x": np.arange(4.0), "y": 3, "z": "a"}, (0.25, None, [1, 2])]) == "54a6"
    if sys.version_info[:2] == (3, 11):
        assert text_of() == "29306c8a94295492"
