"""The `tokenize.chat` setting: conversations and completions become tokens and labels."""

from collections.abc import Mapping
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from batchwire_proto.errors import choices
from batchwire_service.config.tokenizing import (
    COMPLETION,
    FUNCTIONS,
    PROMPT,
    SYSTEM,
    TOOLS,
    TokenizeSettings,
)
from batchwire_service.core.errors import DataError, missing_extra
from batchwire_service.ingest.chat.control import has_marks
from batchwire_service.ingest.chat.messages import (
    ChatError,
    conversation,
    holds_messages,
    messages_in,
)
from batchwire_service.ingest.steps.base import IngestStep
from batchwire_service.ingest.steps.labelled import Example, Labelled
from batchwire_service.ingest.tokenizer import Tokenizer
from batchwire_service.readers.base import Context

if TYPE_CHECKING:
    from batchwire_service.ingest.chat.formatter import Formatter


class _Templated(Labelled):
    """A step whose rows may be messages, which a chat template turns into text."""

    # Made for the first conversation, since plain text needs no template.
    _formatter: "Formatter | None" = None

    def _format(self, row: Mapping[str, Any], prompt: str | None, rest: str) -> Example:
        if self._formatter is None:
            with missing_extra("text", "tokenize.chat"):
                from batchwire_service.ingest.chat.formatter import Formatter
            self._formatter = Formatter(self._tokenizer, self._settings)
        before = messages_in(row, prompt) if prompt else []
        text, spans = self._formatter(conversation(row, before, messages_in(row, rest)))
        return Example(text, spans, is_marked=self._tokenizer.sanitizes and has_marks(text))

    def warnings(self) -> dict[str, int]:
        return self._formatter.warnings() if self._formatter else {}


class _Conversations(_Templated):
    """Each row is a list of messages, and the assistant's are learned."""

    def example(self, row: Mapping[str, Any]) -> Example:
        return self._format(row, None, self._read[0])


class _Completions(_Templated):
    """Each row is a prompt and a completion, which is learned. Both are messages, or both text."""

    def example(self, row: Mapping[str, Any]) -> Example:
        for name in (PROMPT, COMPLETION):
            if row[name] is None:
                raise ChatError(f"{name!r} is missing")
            if not isinstance(row[name], str) and not holds_messages(row[name]):
                # It is so in every row, which `on_error` must not skip.
                raise DataError(
                    f"Column {name!r} is neither text nor messages. "
                    f'To read numbers as text, set types = {{ {name} = "string" }}.'
                )
        prompt, completion = row[PROMPT], row[COMPLETION]
        is_chat = holds_messages(prompt)
        if is_chat != holds_messages(completion):
            raise ChatError(f"one of {PROMPT!r} and {COMPLETION!r} is messages, and the other text")
        if is_chat:
            return self._format(row, PROMPT, COMPLETION)
        for name in filter(row.get, (SYSTEM, TOOLS, FUNCTIONS)):
            raise ChatError(
                f"a prompt of plain text has no place for {name!r}. Leave it out with `columns`"
            )
        text = prompt + completion
        return Example(text, [(len(prompt), len(text))] * bool(completion), self._start, self._end)

    @cached_property
    def _start(self) -> list[int]:
        """The tokens that the tokenizer puts before a text."""
        sample = self._tokenizer.backend.encode(
            "a", add_special_tokens=self._settings.add_special_tokens
        )
        added = takewhile(lambda sequence: sequence is None, sample.sequence_ids)
        return list(sample.ids[: len(list(added))])

    @cached_property
    def _end(self) -> int:
        pack = self._context.settings.pack
        given = pack.end_token if pack else None
        if isinstance(given, int):
            return given
        if (found := self._tokenizer.end_id(given)) is not None:
            return found
        given = given or self._tokenizer.end_token
        raise DataError(
            f"A completion needs an end token, and the tokenizer has no {given or 'usual one'}. "
            "Name one as `eos_token` in a tokenizer_config.json beside it."
        )


def chat(
    schema: pa.Schema, settings: TokenizeSettings, tokenizer: Tokenizer, context: Context
) -> IngestStep:
    """The step for the columns that the data has: conversations, or prompts and completions."""
    for columns in settings.chat_sources:
        if set(columns) <= set(schema.names):
            kind = _Conversations if len(columns) == 1 else _Completions
            return kind(schema, columns, settings, tokenizer, context)
    wanted = ", or ".join(" and ".join(map(repr, each)) for each in settings.chat_sources)
    raise DataError(
        f"`tokenize.chat` finds no column {wanted}. Name the conversations with `tokenize.column`, "
        f"or a prompt and a completion with `rename`. {choices(settings.column, schema.names)}"
    )
