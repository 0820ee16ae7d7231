"""The `pack` setting. docs/data/text.md explains each key."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

Ending = Literal["always", "if_missing", "never"]


class PackSettings(BaseModel):
    """How documents of tokens are joined into rows of one length.

    Attributes:
        whole: Keeps each document within one row.
        add_end_token: When a document gets `end_token`. If None, that depends on the reader or the
            tokenizing step that made its tokens.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    length: Annotated[int, Field(gt=0, le=2**24)]
    end_token: Annotated[int, Field(ge=0, lt=2**63)] | str | None = None
    column: str = "input_ids"
    whole: bool = False
    add_end_token: Ending | None = None
