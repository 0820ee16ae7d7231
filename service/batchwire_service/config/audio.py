"""The `audio` setting. docs/data/audio.md explains each key."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field


class AudioSettings(BaseModel):
    """The `audio` setting. Without a `sample_rate`, the clips keep the one that they share."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    column: str = "audio"
    sample_rate: Annotated[int, Field(ge=100, le=1_000_000)] | None = None
    mono: bool = True
    max_seconds: Annotated[float, Field(gt=0, le=1e6, allow_inf_nan=False)] | None = None
