"""Docstrings name exactly the public parameters, and no two classes share a name."""

import inspect
import re
from collections import Counter

import pytest

import batchwire
import batchwire_service
from support.processes import ROOT

MANUAL = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))


def callables():
    for module in (batchwire, batchwire_service):
        for name in module.__all__:
            owner = getattr(module, name)
            if inspect.isclass(owner) and issubclass(owner, Exception):
                continue
            yield pytest.param(owner, id=name)
            for member, value in inspect.getmembers(owner if inspect.isclass(owner) else None):
                if not member.startswith("_") and inspect.isfunction(value):
                    yield pytest.param(value, id=f"{name}.{member}")


def documented(target):
    text = inspect.getdoc(target) or ""
    if inspect.isclass(target) and "Args:" not in text:
        text = inspect.getdoc(target.__init__)
    section = re.search(r"^Args:\n((?:    .*\n?)*)", text, re.MULTILINE)
    return re.findall(r"^    \**(\w+): \S", section[1], re.MULTILINE) if section else []


def parameters(target):
    return [name for name in inspect.signature(target).parameters if name != "self"]


@pytest.mark.parametrize("target", list(callables()))
def test_signature_docstring_and_manual_agree(target):
    assert inspect.getdoc(target)
    assert documented(target) == parameters(target)
    for name in [target.__name__, *parameters(target)]:
        assert re.search(rf"[`(., *]{name}[`(,=)]", MANUAL), name


def test_a_disagreement_is_noticed():
    def renamed(new):
        """Does nothing.

        Args:
            old: What it was called.
        """

    assert (documented(renamed), parameters(renamed)) == (["old"], ["new"])


def test_each_class_name_has_one_meaning():
    files = [
        file
        for part in ("client", "proto", "service")
        for file in (ROOT / part).glob("batchwire*/**/*.py")
    ]
    names = Counter(
        name
        for file in files
        for name in re.findall(r"^class _*(\w+)", file.read_text(), re.MULTILINE)
    )
    assert [name for name, count in names.items() if count > 1] == []
