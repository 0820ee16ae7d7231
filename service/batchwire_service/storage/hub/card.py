"""The configurations that a dataset's card declares, by the rules of the `datasets` library."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from glob import escape
from itertools import islice, takewhile
from posixpath import commonpath, dirname, join, normpath
from typing import Any

from batchwire_service.core.errors import DataError
from batchwire_service.storage.names import is_glob

# The second overrides the YAML at the top of the first.
FILES = ("README.md", ".huggingface.yaml")

_FRONT_MATTER = re.compile(rb"\s*---\r?\n(.*?)\n---[ \t]*\r?(?:\n|\Z)", re.DOTALL)
_EXPORTED = re.compile(r"([^/=]+)/([^/=]+?)(?:-part\d+)?/\d{4}\.parquet")
_KNOWN = {"config_name", "data_dir", "data_files", "default", "description", "features", "version"}


@dataclass(frozen=True)
class Config:
    """One of a repository's configurations, which the Hub's pages call subsets.

    Attributes:
        folder: The deepest folder that holds all of its files.
        patterns: Each split's globs, from the repository's root. Without any, the names of the
            files in `folder` tell the splits.
        options: What it passes to the readers of `datasets`, such as `sep`.
    """

    name: str
    is_default: bool
    folder: str
    patterns: Mapping[str, Sequence[str]]
    options: Mapping[str, Any]


def configs(contents: Mapping[str, bytes], url: str) -> list[Config]:
    """Parses the configurations in a card. `contents` maps the names in `FILES` to their bytes."""
    import yaml  # type: ignore[import-untyped]

    front = _FRONT_MATTER.match(contents.get(FILES[0], b""))
    found: list[Config] = []
    for name, text in zip(FILES, (front and front[1], contents.get(FILES[1])), strict=True):
        try:
            card = yaml.safe_load(text or b"")
            if isinstance(card, dict) and "configs" in card:
                found = [_config(entry) for entry in _of_type(list, card["configs"] or [])]
        except (yaml.YAMLError, ValueError) as error:
            raise DataError(
                f"Cannot read the `configs` in {url}/{name}: {' '.join(str(error).split())}. "
                "Correct the card, or name the files with a glob."
            ) from None
    return list({config.name: config for config in found}.values())


def exported(paths: Sequence[str]) -> list[Config]:
    """The configurations of files laid out as on `refs/convert/parquet`, which has no card."""
    found: dict[str, dict[str, list[str]]] = {}
    for path in paths:
        if not (match := _EXPORTED.fullmatch(path)):
            return []
        globs = found.setdefault(match[1], {}).setdefault(match[2], [])
        if (pattern := f"{escape(dirname(path))}/*.parquet") not in globs:
            globs.append(pattern)
    return [Config(name, name == "default", name, own, {}) for name, own in found.items()]


def matches(pattern: str, paths: Sequence[str]) -> Iterator[str]:
    """The paths that match a card's glob. `paths` must be sorted.

    Unlike in a dataset's own glob, a folder that matches does not bring its files.
    """
    from fsspec.utils import glob_translate  # type: ignore[import-untyped]

    try:
        expression = re.compile(glob_translate(pattern))
    except ValueError:
        return iter(())
    # A repository may have thousands of configurations, each in a folder of its own.
    start = _plain_folder(pattern)
    near = takewhile(lambda p: p.startswith(start), islice(paths, bisect_left(paths, start), None))
    return filter(expression.match, near)


def _config(entry: Any) -> Config:
    if "config_name" not in _of_type(dict, entry):
        raise ValueError("one has no `config_name`")
    name, base = str(entry["config_name"]), str(entry.get("data_dir") or "")
    patterns = {
        split: [_within(base, _of_type(str, glob)) for glob in _listed(globs)]
        for split, globs in _by_split(entry.get("data_files")).items()
    }
    folders = [_plain_folder(glob) for globs in patterns.values() for glob in globs]
    folder = commonpath(folders) if folders else _within(base, "")
    is_default = name == "default" or bool(entry.get("default"))
    options = {str(key): value for key, value in entry.items() if key not in _KNOWN}
    return Config(name, is_default, folder, patterns, options)


def _by_split(files: Any) -> dict[str, Any]:
    """Turns any form of `data_files` into a map from each split to its glob or globs."""
    items = _listed(files) if files else []
    if not any(isinstance(item, dict) for item in items):
        return {"train": items} if items else {}
    if not all(isinstance(item, dict) and item.keys() == {"split", "path"} for item in items):
        raise ValueError("each item of `data_files` must have a `split` and a `path`")
    found = {str(item["split"]): item["path"] for item in items}
    if len(found) < len(items):
        raise ValueError("`data_files` names a split twice")
    return found


def _within(folder: str, path: str) -> str:
    return normpath(join("/", folder, path)).lstrip("/")


def _plain_folder(pattern: str) -> str:
    """The folders of a glob that come before its first wildcard."""
    return "/".join(takewhile(lambda part: not is_glob(part), pattern.split("/")[:-1]))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _of_type(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{value!r} should be a {kind.__name__}")
    return value
