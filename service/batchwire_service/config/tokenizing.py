"""The `tokenize` setting. docs/data/tokens.md explains each key."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field


class TokenizeSettings(BaseModel):
    """The `tokenize` setting."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    tokenizer: Annotated[str, Field(min_length=1)]
    column: str = "text"
    add_special_tokens: bool = True
    max_length: Annotated[int, Field(gt=0)] | None = None
