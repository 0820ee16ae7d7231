"""The preparing half of the `audio` setting: no clip that would fail in an epoch is cached."""

from functools import partial

import numpy as np
import pyarrow as pa

from batchwire_service.core.errors import DataError
from batchwire_service.ingest.steps.base import Rows
from batchwire_service.ingest.steps.media_check import MediaCheck
from batchwire_service.media import audio
from batchwire_service.media.audio.errors import BadClipError
from batchwire_service.media.audio.shapes import ClipShape, ClipStats
from batchwire_service.readers.base import Context


class AudioCheck(MediaCheck):
    """The step that proves that every clip decodes, and measures it. It must be the last step."""

    setting, noun = "audio", "clip"
    refusal = BadClipError

    def __init__(self, schema: pa.Schema, context: Context) -> None:
        self._decoder = audio.decoder(context.settings)
        super().__init__(schema, self._decoder.settings.column, context)
        self._first = ""
        self.notes["audio"] = self._stats = ClipStats()

    def __call__(self, rows: Rows) -> Rows:
        rows, shapes = self._usable(rows, partial(self._decoder.check, tick=self._context.tick))
        for index, shape in enumerate(shapes):
            self._compare(shape, rows.origin(index))
            self.notes["audio"] = self._stats = self._stats.including(shape)
        frames = np.array([shape.frames for shape in shapes], np.int64)
        return rows._replace(lengths={self._name: frames})

    def _compare(self, shape: ClipShape, origin: str) -> None:
        """Refuses a clip whose rate or channels differ from those of the first clip."""
        first, known = self._first, self._stats
        if not first:
            self._first = origin
        elif shape.rate != known.rate:
            raise DataError(
                f"{origin} is sampled at {shape.rate:,} Hz, but {first} at {known.rate:,} Hz. "
                "Give them one rate, as with audio = { sample_rate = 16000 }."
            )
        elif shape.channels != known.channels:
            raise DataError(
                f"{origin} and {first} differ in their channels, of which they have "
                f"{shape.channels} and {known.channels}. Leave out `audio.mono` to mix them down."
            )
