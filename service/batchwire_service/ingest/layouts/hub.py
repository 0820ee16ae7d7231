"""A repository on the Hugging Face Hub, whose card may say which files make each split.

A dataset has one schema, and a repository's configurations are often unrelated. So they are served
together only if they have the same columns and share no file.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from posixpath import dirname
from typing import Any, cast

from batchwire_proto import nesting
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts import card_options, declared_splits, splits
from batchwire_service.ingest.layouts.base import DatasetFiles, Listing, Recognise, Splits
from batchwire_service.readers import formats
from batchwire_service.readers.base import Context, Reader
from batchwire_service.storage.base import SourceFile
from batchwire_service.storage.hub.card import Config, exported, matches
from batchwire_service.storage.hub.remote import Hub, listed
from batchwire_service.storage.objects import RemoteObject


def find(listing: Listing, recognise: Recognise) -> DatasetFiles | None:
    """The layout of an `hf://` folder. It leaves the format of the files to `recognise`."""
    first = listing.files[0] if listing.files and listing.kind == "folder" else None
    if not isinstance(first, RemoteObject) or not isinstance(first.remote, Hub):
        return None
    return _Folder(listing, first.remote, recognise).find()


class _Folder:
    """Finds the splits in one listing of a repository. Paths start from the repository's root."""

    def __init__(self, listing: Listing, hub: Hub, recognise: Recognise) -> None:
        self._listing, self._hub, self._recognise = listing, hub, recognise
        self._places = {self._path(file): place for place, file in enumerate(listing.files)}
        self._paths = sorted(self._places)

    def find(self) -> DatasetFiles:
        configs = self._hub.configs() or self._exported()
        if not configs:
            return self._without_card()
        defaults, warnings = [config for config in configs if config.is_default], []
        if len(configs) > 1:
            divided = {config.name: self._splits(config) for config in configs}
            options = configs[0].options
            is_read_alike = all(config.options == options for config in configs)
            if is_read_alike and self._are_alike(divided, configs[0]):
                for config in configs:
                    self._check(config)
                joined = {f"{c}/{s}": own for c in divided for s, own in divided[c].items()}
                return self._noted(self._divided(joined), configs)
            if len(defaults) != 1:
                raise self._unlike(list(divided))
            configs, others = defaults, [name for name in divided if name != defaults[0].name]
            warnings.append(
                f"only its default configuration is served, and not {listed(others)}. "
                f"For one of those, give a path such as {self._hub.top}/{others[0]}."
            )
        [config] = configs
        self._check(config)
        found = self._divided(self._splits(config)) if config.patterns else self._by_names(config)
        return self._noted(replace(found, warnings=[*warnings, *found.warnings]), configs)

    def _exported(self) -> list[Config]:
        """The configurations of a repository that is laid out as the Hub's Parquet export."""
        configs = exported([self._path(file) for file in self._listing.candidates])
        # Elsewhere, `data/2024/0001.parquet` names no split.
        named = any(splits.named_by(split) for config in configs for split in config.patterns)
        return configs if named or self._hub.revision.startswith("refs/convert/") else []

    def _without_card(self) -> DatasetFiles:
        found, divided = self._with_split(self._recognise(self._listing)), dict[str, Splits]()
        for name, own in found.splits.items():
            divided.setdefault(dirname(name), {})[name] = own
        is_table = declared_splits.table_format(self._listing, found.files[0])
        if len(divided) > 1 and is_table and not self._are_alike(divided):
            raise self._unlike([name for name in divided if name], self._listing.settings.path)
        return found

    def _splits(self, config: Config) -> Splits:
        if config.patterns:
            paths = {
                split: {path for glob in globs for path in matches(glob, self._paths)}
                for split, globs in config.patterns.items()
            }
        else:
            found = self._by_names(config).splits
            paths = {split or "train": set(map(self._path, own)) for split, own in found.items()}
        return {split: self._in_order(own) for split, own in paths.items()}

    def _check(self, config: Config) -> None:
        """Raises if one of a configuration's globs matches no file."""
        for split, globs in config.patterns.items():
            for glob in globs or [""]:
                if not any(matches(glob, self._paths)):
                    raise self._empty(f"split {split!r}, at {glob}")

    def _by_names(self, config: Config) -> DatasetFiles:
        """Reads a configuration's folder as any other, so that its files' names tell the splits."""
        prefix, first = f"{config.folder}/".lstrip("/"), self._listing.files[0]
        inner = prefix.removeprefix(self._path(first).removesuffix(first.relative))
        files = [
            file.renamed(file.relative.removeprefix(inner))
            for file in self._listing.files
            if file.relative.startswith(inner)
        ]
        if not files:
            raise self._empty(f"configuration {config.name!r}")
        others = [
            path.removeprefix(inner) for path in self._listing.others if path.startswith(inner)
        ]
        return self._with_split(self._recognise(replace(self._listing, files=files, others=others)))

    def _with_split(self, found: DatasetFiles) -> DatasetFiles:
        """Names a lone split, as the Hub does: `train`, unless its files say otherwise."""
        if list(found.splits) != [""]:
            return found
        words = {splits.named_by(self._path(file).replace("/", "-")) for file in found.files}
        names = {splits.meaning(word or "train") for word in words}
        # Files of which only some seem held out are no one split.
        return replace(found, splits={min(names): found.files}) if len(names) == 1 else found

    def _divided(self, declared: Splits) -> DatasetFiles:
        return declared_splits.apply(self._listing, declared, self._recognise)

    def _noted(self, found: DatasetFiles, configs: Sequence[Config]) -> DatasetFiles:
        """Adds the configurations' names, their reader options and the files that they omit."""
        used = set(map(self._path, [*found.files, *found.attachments]))
        known = set(map(self._path, [*self._listing.candidates, *found.left_out]))
        left_out = self._in_order(known - used)
        changes = self._changes(configs[0])
        reader, facts = partial(_reader_with, changes, found.reader), [found.facts, changes]
        layout = f"{found.layout} in Hub configuration(s) {listed([c.name for c in configs])}"
        return replace(found, layout=layout, left_out=left_out, reader=reader, facts=facts)

    def _changes(self, config: Config) -> dict[str, Any]:
        return card_options.as_settings(config.options, self._listing.settings, self._hub.top)

    def _are_alike(self, divided: Mapping[str, Splits], config: Config | None = None) -> bool:
        """Whether configurations have the same columns and share no file.

        Each goes by its largest file, which is neither empty nor a note beside the data.
        """
        owned = [{f for own in each.values() for f in own} for each in divided.values()]
        if sum(map(len, owned)) > len(set[SourceFile]().union(*owned)):
            return False
        if not all(all(each.values()) for each in divided.values()):
            return False
        settings = self._listing.settings.model_copy(update=self._changes(config) if config else {})
        largest = (max(own, key=attrgetter("size", "relative")) for own in owned)
        columns = (self._columns(file, settings) for file in largest)
        first = next(columns)
        return first is not None and all(other == first for other in columns)

    def _columns(self, file: SourceFile, settings: DatasetSettings) -> object:
        if not (name := declared_splits.table_format(self._listing, file)):
            return None
        # These formats need no scratch folder to tell their columns.
        tick = partial(self._hub.retries.pause, 0)
        context = Context(settings, Path(os.devnull), tick)
        reader = formats.FORMATS[name][0]
        return reader, {
            field.name: (nesting.plain_type(field.type), field.metadata)
            for part in reader([file], context).parts()
            for field in part.schema
            if context.is_wanted(field.name)
        }

    def _in_order(self, paths: set[str]) -> list[SourceFile]:
        return [self._listing.files[place] for place in sorted(self._places[p] for p in paths)]

    def _path(self, file: SourceFile) -> str:
        return self._hub.inner(cast(RemoteObject, file).path)

    def _unlike(self, names: Sequence[str], folder: str | None = None) -> DataError:
        return DataError(
            f"{self._listing.settings.path} has several configurations that do not make one "
            f"table: {listed(names)}. Serve each as a dataset of its own, with a path such as "
            f"{(folder or self._hub.top).rstrip('/')}/{names[0]}."
        )

    def _empty(self, what: str) -> DataError:
        return DataError(
            f"The card of {self._hub.top} names no file that exists for its {what}. "
            "Correct the card, or name the files with a glob."
        )


def _reader_with(
    changes: Mapping[str, Any],
    reader: Callable[[Sequence[SourceFile], Context], Reader],
    files: Sequence[SourceFile],
    context: Context,
) -> Reader:
    """Makes a reader that has the settings which a card's options ask for."""
    context.settings = context.settings.model_copy(update=changes)
    return reader(files, context)
