"""The `audio` setting."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field


class AudioSettings(BaseModel):
    """The `audio` setting."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    column: str = "audio"
    sample_rate: Annotated[int, Field(gt=0)] | None = None
