"""Finding the files that a dataset's path holds. The first of `LAYOUTS` that fits decides."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.layouts import (
    classes,
    described,
    hub,
    huggingface,
    one_format,
    table_formats,
    tokens,
)
from batchwire_service.ingest.layouts.base import DatasetFiles, Layout, Listing
from batchwire_service.storage import sources

log = logging.getLogger(__name__)

LAYOUTS: tuple[Layout, ...] = (
    table_formats.find,
    huggingface.saved,
    huggingface.cached,
    described.find,
    classes.find,
    tokens.find,
    one_format.find,
)

_MAX_NAMED = 20


class LeftOut(NamedTuple):
    """The first names of some files that are not served, and how many there are."""

    names: list[str]
    total: int

    @classmethod
    def of(cls, names: Sequence[str]) -> Self:
        return cls(list(map(_valid_text, names[:_MAX_NAMED])), len(names))

    def log(self, path: str, reason: str) -> None:
        if self.names:
            log.warning(
                "%s: ignoring %d file(s) %s, such as %s.", path, self.total, reason, self.names[0]
            )


@dataclass(frozen=True)
class Recognised:
    """What operators are told of a dataset's files. Each method also logs what it adds."""

    layout: str
    version: str | None
    left_out: list[str]
    left_out_count: int
    warnings: list[str]

    @classmethod
    def of(cls, found: DatasetFiles, path: str) -> Self:
        left_out = LeftOut.of([file.relative for file in found.left_out])
        left_out.log(path, "that are not its data")
        for warning in found.warnings:
            log.warning("%s: %s", path, warning)
        return cls(found.layout, found.version, *left_out, list(map(_valid_text, found.warnings)))

    def with_unlisted(self, unlisted: LeftOut, path: str) -> Self:
        unlisted.log(path, "that no row names")
        names = [*self.left_out, *unlisted.names][:_MAX_NAMED]
        return replace(self, left_out=names, left_out_count=self.left_out_count + unlisted.total)

    def with_warnings(self, warnings: Sequence[str], subject: str) -> Self:
        for warning in warnings:
            log.warning("%s: %s", subject, warning)
        return replace(self, warnings=[*self.warnings, *warnings])


def discover(settings: DatasetSettings, stopping: threading.Event) -> DatasetFiles:
    listing = Listing(settings, stopping, *sources.find(settings.location, stopping))
    layouts: tuple[Layout, ...] = (hub.Repository(LAYOUTS), *LAYOUTS)
    found = next(filter(None, (layout(listing) for layout in layouts)))
    warnings = [*found.warnings, *table_formats.raw_file_warnings(listing)]
    # The times of a revision's files need not tell them from those of another.
    facts = [found.facts, listing.version]
    found = replace(found, version=found.version or listing.version, warnings=warnings, facts=facts)
    if settings.version is not None and found.version is None:
        raise DataError(
            f"{settings.path} holds {found.layout} files, which have no versions. "
            "Leave out the dataset setting `version`."
        )
    return found


def _valid_text(text: str) -> str:
    """Replaces the bytes of a file's name that are no UTF-8, which JSON and protobuf refuse."""
    return text.encode(errors="replace").decode()
