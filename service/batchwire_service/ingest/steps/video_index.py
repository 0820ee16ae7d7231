"""The preparing half of the `video` setting: each file is checked, and cached with an index."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.config.dataset import VideoSettings
from batchwire_service.core.errors import DataError, missing_extra
from batchwire_service.ingest.steps.base import Rows
from batchwire_service.ingest.steps.media_check import MediaCheck
from batchwire_service.readers.base import Context


class VideoIndex(MediaCheck):
    """The step that replaces each video by an `IndexedVideo`. Fingerprints go by the files."""

    setting = noun = "video"

    def __init__(self, schema: pa.Schema, settings: VideoSettings, context: Context) -> None:
        with missing_extra("video", "video"):
            from batchwire_service.media.video import clips, indexing, reencoding
        super().__init__(schema, settings.column, context)
        field = pa.field(self._name, pa.large_binary())
        self.schema = schema.set(schema.get_field_index(self._name), field)

        def examine(file: memoryview) -> tuple[bytearray, dict[str, Any]]:
            if settings.cache == "reencoded":
                video = reencoding.reencoded(file, settings, context.tick)
            else:
                video = indexing.indexed(file, context.tick)
            track = video.track
            return video.packed(), {
                "size": list(track.orientation.turned(clips.crop_of(settings, track, None).size)),
                "pixels": math.prod(track.coded_size),
                "lead": float(np.mean(video.packets - video.entries)),
            }

        self._examine = examine

    def __call__(self, rows: Rows) -> Rows:
        rows, found = self._usable(rows, self._examine)
        for index, (_, noted) in enumerate(found):
            self.add_notes(self.notes, {"video": noted | {"first": rows.origin(index)}})
        return rows._replace(
            arrays=rows.arrays | {self._name: _column([cached for cached, _ in found])},
            hashed={**rows.hashed, self._name: rows.arrays[self._name]},
        )

    @staticmethod
    def add_notes(notes: dict[str, Any], more: Mapping[str, Any]) -> None:
        """Keeps the clips' `size`, which must be one, and what the slowest video costs to decode.

        That is the `pixels` of a frame, and the `lead`: how many frames come before a wanted one.
        """
        if not (new := more.get("video")):
            return
        known = notes.get("video", new)
        if new["size"] != known["size"]:
            sizes = ["{1}x{0}".format(*each["size"]) for each in (new, known)]
            raise DataError(
                f"{new['first']} gives frames of {sizes[0]}, but {known['first']} of {sizes[1]}. "
                "Give them one size, as with video = { resize = 256, center_crop = 224 }."
            )
        notes["video"] = known | {key: max(known[key], new[key]) for key in ("pixels", "lead")}


def _column(videos: list[bytearray]) -> pa.Array:
    """A column of bytes. A long video is alone in its chunk, and is not copied."""
    offsets = nesting.offsets_of(np.array(list(map(len, videos)), np.int64))
    data = videos[0] if len(videos) == 1 else b"".join(videos)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(videos), buffers)
