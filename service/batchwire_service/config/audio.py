"""The `audio` setting. docs/data/media.md explains each key."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field


class AudioSettings(BaseModel):
    """How a column of audio files is decoded.

    Attributes:
        sample_rate: The rate that clips are resampled to. If None, all clips must have one rate.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    column: str = "audio"
    sample_rate: Annotated[int, Field(ge=100, le=1_000_000)] | None = None
    mono: bool = True
    max_seconds: Annotated[float, Field(gt=0, le=1e6, allow_inf_nan=False)] | None = None
