"""The `tokenize` setting. docs/data/text.md explains each key."""

from collections.abc import Collection
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from batchwire_proto.tokens import SIDES

MESSAGES, CONVERSATIONS, PROMPT, COMPLETION = "messages", "conversations", "prompt", "completion"
# The columns that a chat template is given besides a row's messages.
SYSTEM, TOOLS, FUNCTIONS, VARIABLES = "system", "tools", "functions", "chat_template_kwargs"
BESIDE_MESSAGES = SYSTEM, TOOLS, FUNCTIONS, VARIABLES


class TokenizeSettings(BaseModel):
    """How a column of text, or of conversations, is turned into tokens."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    tokenizer: Annotated[str, Field(min_length=1)]
    column: str = "text"
    add_special_tokens: bool = True
    max_length: Annotated[int, Field(gt=0)] | None = None
    chat: bool = False
    chat_template: Annotated[str, Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _for_chat(self) -> Self:
        """Requires `chat` for a template, and makes `messages` the default column of `chat`."""
        if self.chat_template and not self.chat:
            raise ValueError("`chat_template` has no effect without `chat = true`")
        if self.chat and "column" not in self.model_fields_set:
            vars(self)["column"] = MESSAGES
        return self

    @property
    def chat_sources(self) -> list[tuple[str, ...]]:
        """The groups of columns that may hold a conversation. The first that a dataset has wins."""
        if self.column == MESSAGES:
            return [(MESSAGES,), (CONVERSATIONS,), (PROMPT, COMPLETION), SIDES]
        if self.column in (PROMPT, COMPLETION):
            return [(PROMPT, COMPLETION), (self.column,)]
        return [(self.column,)]

    def source(self, columns: Collection[str]) -> tuple[str, ...] | None:
        """Those of a dataset's columns that are tokenized, or None if it lacks them."""
        groups = self.chat_sources if self.chat else [(self.column,)]
        return next((group for group in groups if all(name in columns for name in group)), None)

    def is_for_template(self, column: str, columns: Collection[str]) -> bool:
        """Whether the chat template may be given one of a file's columns, named as after `rename`.

        Beside a conversation, `chosen` and `rejected` are ordinary columns.
        """
        has_conversations = self.source(columns) not in (None, SIDES)
        groups = [each for each in self.chat_sources if each != SIDES or not has_conversations]
        return self.chat and any(column in group for group in [*groups, BESIDE_MESSAGES])
