"""Finding the files that a dataset's path holds. The first of `LAYOUTS` that fits decides."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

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


@dataclass(frozen=True)
class Recognised:
    """What operators are told of a dataset's files. Each method also logs what it adds.

    Attributes:
        left_out: The first names of the files that are not served.
    """

    layout: str
    version: str | None = None
    left_out: list[str] = field(default_factory=list)
    left_out_count: int = 0
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, found: DatasetFiles, path: str) -> Self:
        names = [file.relative for file in found.left_out]
        known = cls(found.layout, found.version).with_left_out(names, "that are not its data", path)
        return known.with_warnings(found.warnings, path)

    def with_left_out(self, names: Sequence[str], reason: str, path: str) -> Self:
        if shown := list(map(_valid_text, names[:_MAX_NAMED])):
            log.warning(
                "%s: ignoring %d file(s) %s, such as %s.", path, len(names), reason, shown[0]
            )
        count = self.left_out_count + len(names)
        return replace(self, left_out=[*self.left_out, *shown][:_MAX_NAMED], left_out_count=count)

    def with_warnings(self, warnings: Sequence[str], subject: str) -> Self:
        for warning in warnings:
            log.warning("%s: %s", subject, warning)
        return replace(self, warnings=[*self.warnings, *map(_valid_text, warnings)])


def discover(settings: DatasetSettings, stopping: threading.Event) -> DatasetFiles:
    listing = Listing(settings, stopping, *sources.find(settings.location, stopping))
    found = hub.find(listing, _recognise) or _recognise(listing)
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


def _recognise(listing: Listing) -> DatasetFiles:
    return next(filter(None, (layout(listing) for layout in LAYOUTS)))


def _valid_text(text: str) -> str:
    """Replaces the bytes of a file's name that are no UTF-8, which JSON and protobuf refuse."""
    return text.encode(errors="replace").decode()
