"""Finding the splits of a Hugging Face folder, saved to disk or laid out as on the Hub."""

import json
import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any

from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.storage.base import SourceFile

_USUAL = "train|training|validation|valid|val|dev|test|testing|eval|evaluation"
_SHARD = re.compile(r"(.+?)-\d{5}-of-\d{5}.*")
_BY_NAME = re.compile(rf"({_USUAL})(?:[-_.]?\d+)*")


def saved_to_disk(files: Sequence[SourceFile]) -> dict[str, list[SourceFile]] | None:
    """The files that `save_to_disk` listed. Those that `map` later cached beside them are not."""
    by_path = {file.relative: file for file in files}

    def listed(folder: str) -> list[SourceFile]:
        names = ["state.json"]
        if folder + names[0] in by_path:
            entries = _field(by_path[folder + names[0]], "_data_files")
            names = [entry["filename"] for entry in entries or ()]
        for name in names:
            if folder + name not in by_path:
                raise DataError(
                    f"The saved dataset beside {files[0]} lacks {folder}{name}. Save it again."
                )
        return [by_path[folder + name] for name in names]

    if "dataset_dict.json" in by_path:
        return {
            split: listed(f"{split}/")
            for split in _field(by_path["dataset_dict.json"], "splits") or ()
        }
    if "state.json" in by_path and _field(by_path["state.json"], "_data_files") is not None:
        return {"": listed("")}
    return None


def hub_style(files: Sequence[SourceFile]) -> dict[str, list[SourceFile]] | None:
    """By `SPLIT` or, if there are several configurations, `CONFIG/SPLIT`. None if any has none."""
    found = [_split_of(PurePosixPath(file.relative)) for file in files]
    named = [pair for pair in found if pair is not None]
    if len(named) < len(files):
        return None
    usual = any(re.match(_USUAL, split) for _, split in named)
    in_data = all(
        config == "data" and split not in ("part", "data", "shard") for config, split in named
    )
    # One `train.parquet` alone is just a file.
    if not (usual or in_data) or (len(set(named)) == 1 and not _SHARD.fullmatch(files[0].relative)):
        return None
    several = len({config for config, _ in named}) > 1
    splits: dict[str, list[SourceFile]] = {}
    for file, (config, split) in zip(files, named, strict=True):
        splits.setdefault(f"{config}/{split}".lstrip("/") if several else split, []).append(file)
    return splits


def mixes_splits(files: Sequence[SourceFile]) -> bool:
    """Whether some of these files seem to be for training, and others for testing."""
    found = {pair[1] for file in files if (pair := _split_of(PurePosixPath(file.relative)))}
    return len(found) > 1 and any(split.startswith("train") for split in found)


def _split_of(path: PurePosixPath) -> tuple[str, str] | None:
    folders = path.parts[:-1]
    for depth, folder in enumerate(folders):
        if re.fullmatch(_USUAL, folder):
            return "/".join(folders[:depth]), folder
    if any("=" in folder for folder in folders):
        return None
    match = _SHARD.fullmatch(path.stem) or _BY_NAME.fullmatch(path.stem)
    return ("/".join(folders), match[1]) if match else None


def _field(file: SourceFile, key: str) -> Any:
    with file_errors(file):
        content = json.loads(file.head(file.size))
    return content.get(key) if isinstance(content, dict) else None
