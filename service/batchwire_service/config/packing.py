"""The `pack` setting. docs/data/tokens.md explains each key."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Ending = Literal["always", "if_missing", "never"]


class PackSettings(BaseModel):
    """The `pack` setting. Without `add_end_token`, the source of the tokens decides."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    length: Annotated[int, Field(gt=0, le=2**24)]
    end_token: Annotated[int, Field(ge=0, lt=2**63)] | str | None = None
    column: str = "input_ids"
    whole: bool = False
    add_end_token: Ending | None = None
