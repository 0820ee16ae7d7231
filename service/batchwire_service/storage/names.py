"""Telling hidden names and globs from ordinary names, on disk and in a store alike."""

from typing import Literal

PathKind = Literal["file", "folder", "glob"]


def is_ignored(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "lost+found")


def is_glob(text: str) -> bool:
    return any(character in text for character in "*?[")
