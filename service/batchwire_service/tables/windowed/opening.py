"""From a dataset's files to its streamed tables, with no pass over the rows."""

import math
import uuid
from typing import Any

from batchwire_service.cache import files
from batchwire_service.cache.store import CacheStore
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.budget import Budget
from batchwire_service.core.errors import DataError, LimitError
from batchwire_service.core.sizes import human
from batchwire_service.ingest import series
from batchwire_service.ingest.layouts.base import DatasetFiles
from batchwire_service.ingest.parts.crew import Progress
from batchwire_service.ingest.steps.mask_check import check_mask_columns
from batchwire_service.ingest.steps.media_check import encoded_column
from batchwire_service.media import audio
from batchwire_service.media.audio.shapes import ClipStats
from batchwire_service.media.images.geometry import output_size
from batchwire_service.readers.base import Context
from batchwire_service.storage import sources
from batchwire_service.tables.windowed.cache import WindowCache
from batchwire_service.tables.windowed.footers import Footer, Footers
from batchwire_service.tables.windowed.groups import MergedSchema, RowGroups
from batchwire_service.tables.windowed.rows import StreamedRows
from batchwire_service.tables.windowed.table import WindowedTable
from batchwire_service.tables.windowed.versions import FileVersions

_UNSEEN = 0, 0


def open_streamed(
    settings: DatasetSettings,
    windows: WindowCache,
    budget: Budget,
    found: DatasetFiles,
    progress: Progress,
) -> dict[str, WindowedTable]:
    """Reads the files' footers, and gives the table of each split."""
    _refuse_full_passes(settings)
    if not found.streamable:
        raise DataError(
            f'mode = "stream" reads only plain Parquet files, and {settings.path} is laid out as '
            f"{found.layout}. Leave `mode` out to prepare the dataset."
        )
    store = windows.store
    context, listed = Context(settings, store.scratch(), lambda: None), found.files
    footers = Footers(store.scratch() / f"{uuid.uuid4().hex}.footers", context, store.hold)
    record = store.path_of(sources.identity(settings.location), ".versions")
    versions = FileVersions(record, footers)
    read: list[Footer] = []
    try:
        for footer in footers.read(listed):
            read.append(footer)
            progress(len(read) / len(listed))
        versions.record(read, lambda: progress(1))
    except OSError as error:
        raise files.unwritable(store.scratch().parent, error) from error
    schemas = {footer.file: footer.form.stored.schema for footer in read if footer.groups}
    if found.is_stacked:
        series.check(series.members(found.splits, schemas, settings), settings.path)
    columns, by_file = MergedSchema(read, context), {footer.file: footer for footer in read}
    notes = _image_notes(columns) | _audio_notes(columns)
    measures = {settings.audio.column: audio.decoder(settings).length} if settings.audio else {}
    tables = {}
    for name, own in found.splits.items():
        groups = RowGroups([by_file[file] for file in own], footers, versions, columns)
        _check_room(groups, settings, store)
        noted = notes | {"identity": versions.identity([by_file[file] for file in own])}
        tables[name] = WindowedTable(StreamedRows(groups, noted, measures, windows, budget))
    windows.measure_room()
    return tables


def _refuse_full_passes(settings: DatasetSettings) -> None:
    refusals = [
        (settings.tokenize, "`tokenize`", "Tokenize in a `transform`"),
        (settings.video, "`video`", "Decode the bytes in a `map`"),
        (settings.pack, "`pack`", "Store rows that are packed already"),
        (settings.on_error == "skip", 'on_error = "skip"', "Remove the damaged rows"),
    ]
    for is_set, setting, alternative in refusals:
        if is_set:
            raise DataError(
                f'{setting} takes a full pass, which mode = "stream" never makes. '
                f"{alternative}, or leave `mode` out to prepare the dataset."
            )


def _image_notes(columns: MergedSchema) -> dict[str, Any]:
    """What the image stage must know. No image is seen first, so the settings give the size."""
    image = columns.settings.image
    if image is None:
        return {}
    encoded_column(columns.schema, image.column, "image")
    check_mask_columns(columns.schema, image)
    size = output_size(image, _UNSEEN)
    if size == _UNSEEN:
        raise DataError(
            'mode = "stream" needs the size of the images. Give it, as with '
            "image = { resize = 224 }, or leave `mode` out."
        )
    return {"image_size": size, "image_working_bytes": math.inf, "image_checked": False}


def _audio_notes(columns: MergedSchema) -> dict[str, Any]:
    """What the audio stage must know. No clip is seen first, so the settings give the rate."""
    clips = columns.settings.audio
    if clips is None:
        return {}
    encoded_column(columns.schema, clips.column, "audio")
    if clips.sample_rate is None or not clips.mono:
        raise DataError(
            'mode = "stream" cannot learn the rate or the channels of the clips. Give a rate and '
            "no `mono`, as with audio = { sample_rate = 16000 }, or leave `mode` out."
        )
    return {"audio": ClipStats(clips.sample_rate)}


def _check_room(groups: RowGroups, settings: DatasetSettings, store: CacheStore) -> None:
    """Raises unless the cache holds two windows: one is read while the next is filled."""
    total, largest = int(groups.weights.sum()), int(groups.weights.max(initial=0))
    needed = total if total <= settings.window else 2 * max(settings.window, largest)
    if needed > (room := store.room(needed)):
        remedy = "write smaller row groups" if 2 * largest > room else "lower `window`"
        raise LimitError(
            f"Its windows need {human(needed)} of cache, but there is room for {human(room)}. "
            f"Raise --cache-limit, or {remedy}."
        )
