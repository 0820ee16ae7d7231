"""Which steps a dataset's settings ask for, and adding up what they learn in each part."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.config.packing import Ending
from batchwire_service.ingest.steps.audio_check import AudioCheck
from batchwire_service.ingest.steps.base import IngestStep
from batchwire_service.ingest.steps.chat import chat
from batchwire_service.ingest.steps.documents import documents
from batchwire_service.ingest.steps.image_check import ImageCheck
from batchwire_service.ingest.steps.image_decode import ImageDecode
from batchwire_service.ingest.steps.image_tiling import ImageTiling, is_tiled
from batchwire_service.ingest.steps.mask_check import MaskCheck
from batchwire_service.ingest.steps.tokenize import Tokenize
from batchwire_service.ingest.steps.video_index import VideoIndex
from batchwire_service.ingest.tokenizer import Tokenizer
from batchwire_service.readers.base import Reader


def steps_for(
    schema: pa.Schema, reader: Reader, tokenizer: Tokenizer | None, source_bytes: int
) -> list[IngestStep]:
    """The steps for a reader's rows, in order. `source_bytes` is the size of the whole dataset."""
    context, steps = reader.context, list[IngestStep]()
    settings = context.settings
    if settings.image and settings.image.masks:
        steps.append(MaskCheck(schema, settings.image, context))
    if settings.image:
        steps.append(ImageCheck(schema, settings.image, context))
    if settings.image and settings.image.cache == "decoded":
        steps.append(ImageDecode(schema, settings.image, context, source_bytes))
        schema = steps[-1].schema
    ending: Ending | None = "if_missing" if reader.may_be_ended else None
    if settings.tokenize and tokenizer:
        kind = chat if settings.tokenize.chat else Tokenize
        steps.append(step := kind(schema, settings.tokenize, tokenizer, context))
        step.notes["landmarks"] = tokenizer.landmarks()
        schema, ending = step.schema, "never" if step.ends_documents else "if_missing"
    if settings.pack:
        steps.append(documents(schema, settings.pack, tokenizer, ending, context))
    if settings.video:
        steps.append(VideoIndex(steps[-1].schema if steps else schema, settings.video, context))
    if settings.audio:
        steps.append(AudioCheck(steps[-1].schema if steps else schema, context))
    if settings.image and is_tiled(settings.image):
        steps.append(ImageTiling(steps[-1].schema, settings.image, context))
    return steps


def notes_of(steps: Sequence[IngestStep]) -> dict[str, Any]:
    """What the steps of one part have learned, fit for JSON."""
    notes = {key: value for step in steps for key, value in step.notes.items()}
    return notes | {"warnings": {k: v for step in steps for k, v in step.warnings().items()}}


def joined_notes(parts: Iterable[Mapping[str, Any]], settings: DatasetSettings) -> dict[str, Any]:
    """The notes of a whole dataset. Raises if its parts' images or clips cannot share a batch."""
    notes: dict[str, Any] = {}
    counts = Counter[str]()
    for own in parts:
        counts.update(own["warnings"])
        if settings.image:
            ImageCheck.add_notes(notes, own)
        if settings.audio:
            AudioCheck.add_notes(notes, own)
        if settings.video:
            VideoIndex.add_notes(notes, own)
        notes = {**own, **notes}
    return notes | {"warnings": [f"{count:,} {text}" for text, count in counts.items() if count]}
