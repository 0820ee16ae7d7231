"""The preparing half of the `audio` setting: no clip that would fail in an epoch is cached."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.steps.base import Rows
from batchwire_service.ingest.steps.media_check import MediaCheck
from batchwire_service.media import audio
from batchwire_service.media.audio.shapes import ClipStats
from batchwire_service.readers.base import Context


class AudioCheck(MediaCheck):
    """The step that proves that every clip decodes, and measures it."""

    setting, noun = "audio", "clip"

    def __init__(self, schema: pa.Schema, context: Context) -> None:
        self._decoder = audio.decoder(context.settings)
        super().__init__(schema, self._decoder.settings.column, context)

    def __call__(self, rows: Rows) -> Rows:
        rows, shapes = self._usable(rows, partial(self._decoder.check, tick=self._context.tick))
        for index, (rate, channels, frames) in enumerate(shapes):
            stats = ClipStats(rate, channels, 1, frames, frames)
            self.add_notes(self.notes, {"audio": stats, "first_clip": rows.origin(index)})
        lengths = np.array([shape.frames for shape in shapes], np.int64)
        return rows._replace(lengths={self._name: lengths})

    @staticmethod
    def add_notes(notes: dict[str, Any], more: Mapping[str, Any]) -> None:
        """Adds up the clips' stats. Raises for another rate or other channels than the first's."""
        known, new = (ClipStats(*each.get("audio", ())) for each in (notes, more))
        first, origin = notes.get("first_clip"), more.get("first_clip")
        if first and origin and new.rate != known.rate:
            raise DataError(
                f"{origin} is sampled at {new.rate:,} Hz, but {first} at {known.rate:,} Hz. "
                "Give them one rate, as with audio = { sample_rate = 16000 }."
            )
        if first and origin and new.channels != known.channels:
            raise DataError(
                f"{origin} and {first} differ in their channels, of which they have "
                f"{new.channels} and {known.channels}. Leave out `audio.mono` to mix them down."
            )
        notes.update(audio=known.including(new) if origin else known, first_clip=first or origin)
