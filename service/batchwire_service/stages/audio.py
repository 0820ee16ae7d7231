"""The `audio` stage: encoded clips become lists of float32 samples, each of its own length."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, with_sample_rate
from batchwire_proto.frames import LARGE_FRAME_BYTES
from batchwire_proto.nesting import Array
from batchwire_service.cache.columns import byte_views
from batchwire_service.config.audio import AudioSettings
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.budget import DECODE_WAIT_SECONDS
from batchwire_service.media import audio
from batchwire_service.media.audio.shapes import ClipShape, ClipStats
from batchwire_service.media.errors import BadMediaError
from batchwire_service.stages.base import Seeds, Stage, Upstream, unusable

# What a clip is taken to last in stream mode, until frames have been made.
_GUESSED_SECONDS = 10
# Grouping puts the longest clips together. Their frame may be this many times its planned size.
_MAX_OVERRUN = 8


class AudioStage(Stage):
    """Decodes, resamples and crops one column. A row is [T], or [T, C] without `mono`."""

    name = "audio"
    title = "the audio decoder"

    def __init__(self, settings: DatasetSettings, upstream: Upstream) -> None:
        self._decoder, self._budget = audio.decoder(settings), upstream.budget
        own, stats = self._decoder.settings, ClipStats(*upstream.table.stored.notes["audio"])
        self.fingerprint = own.model_dump(exclude_defaults=True)
        self.borrows = [own.column]
        longest = ClipShape(stats.rate, stats.channels, stats.longest)
        self.in_workers = upstream.workers.is_affordable(longest.working_bytes)
        self.row_bytes = _row_bytes(own, stats)
        self._field = _field(own, stats)
        self.schema = upstream.schema.set(upstream.schema.get_field_index(own.column), self._field)

    def inputs(self, names: Sequence[str]) -> Sequence[str] | None:
        return names if self._field.name in names else None

    def __call__(self, batch: pa.RecordBatch, seeds: Seeds) -> pa.RecordBatch:
        index = batch.schema.get_field_index(self._field.name)
        files, clips = byte_views(batch.column(index)), []
        for file, seed, row in zip(files, seeds.values.tolist(), seeds.rows.tolist(), strict=True):
            try:
                clips.append(self._decode(file, seed if seeds.augment else None))
            except BadMediaError as error:
                raise unusable("the clip", row, error) from error
        return batch.set_column(index, self._field, _lists(clips, self._field.type))

    def _decode(self, file: memoryview | None, seed: int | None) -> Array:
        if file is None:
            raise BadMediaError("it is null")
        with self._decoder.open(file) as clip:
            working = self._decoder.shape(clip).working_bytes
            with self._budget.claim(working, "Decoding a clip", DECODE_WAIT_SECONDS):
                return self._decoder.decode(clip, seed)


def _row_bytes(settings: AudioSettings, stats: ClipStats) -> float:
    """The bytes to plan for one decoded clip."""
    frame_bytes = ClipShape(stats.rate, stats.channels, 1).nbytes
    if not stats.clips:
        seconds = min(settings.max_seconds or _GUESSED_SECONDS, _GUESSED_SECONDS)
        return frame_bytes * max(1, stats.rate * seconds)
    cautious = min(frame_bytes * stats.longest / _MAX_OVERRUN, LARGE_FRAME_BYTES)
    return max(frame_bytes * stats.frames / stats.clips, cautious)


def _field(settings: AudioSettings, stats: ClipStats) -> pa.Field:
    """The served column. It is ragged even if all clips have one length, so it has a mask."""
    frame, known = pa.float32(), ColumnStats()
    if not settings.mono:
        frame = pa.list_(frame, stats.channels)
        known = ColumnStats(length=stats.channels, children=(known,))
    field = ColumnStats(children=(known,)).attach(pa.field(settings.column, pa.list_(frame)))
    return with_sample_rate(field, stats.rate)


def _lists(clips: list[Array], kind: pa.DataType) -> pa.Array:
    if not clips:
        return pa.array([], kind)
    frames = pa.array((clips[0] if len(clips) == 1 else np.concatenate(clips)).reshape(-1))
    if nesting.is_list(kind.value_type):
        frames = pa.FixedSizeListArray.from_arrays(frames, type=kind.value_type)
    offsets = nesting.offsets_of(np.array([len(clip) for clip in clips]))
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), frames, kind)
