"""The folders that the `datasets` library writes: by `save_to_disk`, and its own cache."""

import json
import re
from posixpath import basename, join
from typing import Any

from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.ingest.layouts import splits
from batchwire_service.ingest.layouts.base import DatasetFiles, Listing, Splits, folder_of
from batchwire_service.readers.columnar import Columnar
from batchwire_service.storage.base import SourceFile

_INFO = "dataset_info.json"
# What `map`, `filter`, `sort` and `shuffle` leave beside the data, finished or not.
_DERIVED = re.compile(r"cache-.*\.arrow|tmp\w{8}")
_SHARD_NUMBER = re.compile(r"(-\d{5}-of-\d{5})?\.arrow$")


def saved(listing: Listing) -> DatasetFiles | None:
    """The layout of `save_to_disk`, whose `state.json` lists the files."""
    if not _applies(listing) or not {"state.json", "dataset_dict.json"} & listing.marks:
        return None
    by_path = {file.relative: file for file in listing.files}

    def listed(folder: str) -> list[SourceFile]:
        names = ["state.json"]
        if folder + names[0] in by_path:
            entries = _field(by_path[folder + names[0]], "_data_files")
            names = [entry["filename"] for entry in entries or ()]
        for name in names:
            if folder + name not in by_path:
                raise DataError(
                    f"The saved dataset {listing.settings.path} lacks {folder}{name}. "
                    "Save it again."
                )
        return [by_path[folder + name] for name in names]

    if "dataset_dict.json" in by_path:
        names = _field(by_path["dataset_dict.json"], "splits") or ()
        found = {split: listed(f"{split}/") for split in names}
    elif "state.json" in by_path and _field(by_path["state.json"], "_data_files") is not None:
        found = {"": listed("")}
    else:
        return None
    if not any(found.values()):
        raise DataError(f"{listing.settings.path} was saved with no rows.")
    return DatasetFiles(
        "datasets save_to_disk", Columnar, found, derived(listing), is_portable=True
    )


def cached(listing: Listing) -> DatasetFiles | None:
    """The layout of the cache of `load_dataset`: `NAME-SPLIT.arrow` beside an info file."""
    if not _applies(listing) or "state.json" in listing.marks or not (infos := _infos(listing)):
        return None
    left_out, found, folders = derived(listing), Splits(), set()
    declared = {folder: _field(info, "splits") or () for folder, info in infos.items()}
    for file in listing.by_format.get("arrow", ()):
        if file in left_out:
            continue
        folder, name = folder_of(file), _SHARD_NUMBER.sub("", basename(file.relative))
        builder, _, split = name.rpartition("-")
        if folder not in infos or not builder:
            return None
        if split not in declared[folder] and not splits.named_by(split):
            return None
        found.setdefault(split, []).append(file)
        folders.add(folder)
    if len(folders) > 1:
        first, second, *_ = (join(listing.settings.path, folder) for folder in sorted(folders))
        raise DataError(
            f"{listing.settings.path} is a `datasets` cache that holds {len(folders)} datasets or "
            f"versions, such as {first} and {second}. Give the path of one."
        )
    if len(found) < 2 and not (found and left_out):
        return None
    return DatasetFiles("datasets cache", Columnar, found, left_out, is_portable=True)


def derived(listing: Listing) -> list[SourceFile]:
    """The results of `map` and its like, which would repeat the rows beside them."""
    infos = _infos(listing) if listing.kind == "folder" else {}
    beside = (file for file in listing.files if infos and folder_of(file) in infos)
    return [file for file in beside if _DERIVED.fullmatch(basename(file.relative))]


def _infos(listing: Listing) -> dict[str, SourceFile]:
    """The info files of `datasets`, by their folders. Other tools' are not beside Arrow files."""
    files = listing.files if {_INFO, "*.arrow"} <= listing.marks else ()
    return {folder_of(file): file for file in files if basename(file.relative) == _INFO}


def _applies(listing: Listing) -> bool:
    return listing.kind == "folder" and listing.settings.format in (None, "arrow")


def _field(file: SourceFile, key: str) -> Any:
    with file_errors(file):
        content = json.loads(file.head(file.size) or "null")
    return content.get(key) if isinstance(content, dict) else None
