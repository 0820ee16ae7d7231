"""The `audio` stage: encoded clips become float32 samples."""

from batchwire_service.stages.base import Stage


class AudioStage(Stage):
    """Decodes, resamples and crops one column."""

    name = "audio"
    title = "the audio decoder"
