"""The `tokenize.chat` setting: conversations, completions and pairs become tokens and labels."""

from collections.abc import Mapping
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from batchwire_proto.errors import choices
from batchwire_proto.tokens import PAIR_LABELS, PAIR_TOKENS, SIDES
from batchwire_service.config.tokenizing import (
    COMPLETION,
    FUNCTIONS,
    PROMPT,
    SYSTEM,
    TOOLS,
    TokenizeSettings,
)
from batchwire_service.core.errors import DataError, missing_extra
from batchwire_service.ingest.chat import pairs
from batchwire_service.ingest.chat.control import has_marks
from batchwire_service.ingest.chat.messages import (
    ASSISTANT,
    ChatError,
    Message,
    Said,
    conversation,
    holds_messages,
    messages_in,
)
from batchwire_service.ingest.steps.base import IngestStep
from batchwire_service.ingest.steps.labelled import Example, Labelled, Labels
from batchwire_service.ingest.tokenizer import Tokenizer
from batchwire_service.readers.base import Context

if TYPE_CHECKING:
    from batchwire_service.ingest.chat.formatter import Formatter


class _Templated(Labelled):
    """A step whose rows may be messages, which a chat template turns into text."""

    # Made for the first conversation, since plain text needs no template.
    _formatter: "Formatter | None" = None

    def _format(
        self, row: Mapping[str, Any], prompt: list[Message], rest: list[Message]
    ) -> Example:
        if self._formatter is None:
            with missing_extra("text", "tokenize.chat"):
                from batchwire_service.ingest.chat.formatter import Formatter
            self._formatter = Formatter(self._tokenizer, self._settings)
        text, spans = self._formatter(conversation(row, prompt, rest))
        return Example(text, spans, is_marked=self._tokenizer.sanitizes and has_marks(text))

    def warnings(self) -> dict[str, int]:
        return self._formatter.warnings() if self._formatter else {}


class _Conversations(_Templated):
    """Each row is a list of messages, and the assistant's are learned."""

    def examples(self, row: Mapping[str, Any]) -> list[Example]:
        try:
            return [self._format(row, [], messages_in(row, self._read[0]))]
        except ChatError as error:
            if not set(SIDES) <= set(self.schema.names):
                raise
            remedy = f"For preference pairs, `rename` {self._read[0]!r} to {PROMPT!r}"
            raise ChatError(f"{error}. {remedy}") from None


class _Completions(_Templated):
    """Each row is a prompt and a completion, which is learned. Both are messages, or both text."""

    _glued = 0

    def examples(self, row: Mapping[str, Any]) -> list[Example]:
        return [self._completed(row, _said(row, PROMPT), _said(row, COMPLETION), COMPLETION)]

    def _completed(
        self, row: Mapping[str, Any], prompt: Said, completion: Said, column: str
    ) -> Example:
        if isinstance(prompt, list) and isinstance(completion, list):
            return self._format(row, prompt, completion)
        if isinstance(prompt, list) or isinstance(completion, list):
            raise ChatError(f"one of {PROMPT!r} and {column!r} is messages, and the other text")
        for name in filter(row.get, (SYSTEM, TOOLS, FUNCTIONS)):
            raise ChatError(
                f"a prompt of plain text has no place for {name!r}. Save the texts as messages, "
                "or leave it out with `columns`"
            )
        self._glued += bool(prompt[-1:].strip() and completion[:1].strip())
        text = prompt + completion
        return Example(text, [(len(prompt), len(text))] * bool(completion), self._start, self._end)

    def warnings(self) -> dict[str, int]:
        warning = (
            "of the completions are plain text that follows its prompt with not even a space, as "
            "the chat template is only for messages. For a chat model, save both as messages."
        )
        return super().warnings() | {warning: self._glued * bool(self._tokenizer.templates)}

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


class _Pairs(_Completions):
    """Each row is a prompt with a chosen and a rejected completion."""

    made = tuple(zip(PAIR_TOKENS, PAIR_LABELS, strict=True))
    _repeating = 0

    def examples(self, row: Mapping[str, Any]) -> list[Example]:
        given = _said(row, PROMPT) if row.get(PROMPT) else None
        prompt, answers = pairs.split(given, *(_said(row, side) for side in SIDES))
        self._repeating += all(answer[: len(prompt)] == prompt for answer in answers)
        return [self._side(row, prompt, *each) for each in zip(answers, SIDES, strict=True)]

    def _side(self, row: Mapping[str, Any], prompt: Said, answer: Said, column: str) -> Example:
        try:
            example = self._completed(row, prompt, answer, column)
        except ChatError as error:
            raise ChatError(f"with {column!r}, {error}") from None
        last = answer[-1] if isinstance(answer, list) else {}
        if last.get("role") != ASSISTANT or last.get("weight") == 0:
            return example
        # TRL scores all that the template writes after the answer, such as a newline.
        *earlier, (start, _) = example.learned
        return example._replace(learned=[*earlier, (start, len(example.text))])

    def fitted(self, examples: list[Labels]) -> list[Labels]:
        return pairs.fitted(examples, self._settings.max_length, self._start)

    def warnings(self) -> dict[str, int]:
        warning = (
            "of the pairs have two answers that begin with the prompt, so it is there twice. If "
            f"{SIDES[0]!r} and {SIDES[1]!r} always do, leave {PROMPT!r} out with `columns`."
        )
        return super().warnings() | {warning: self._repeating}


def _said(row: Mapping[str, Any], column: str) -> Said:
    """A row's prompt or completion."""
    value = row[column]
    if value is None:
        raise ChatError(f"{column!r} is missing")
    if holds_messages(value):
        return messages_in(row, column)
    if not isinstance(value, str):
        # It is so in every row, which `on_error` must not skip.
        raise DataError(
            f"Column {column!r} is neither text nor messages. "
            f'To read numbers as text, set types = {{ {column} = "string" }}.'
        )
    return value


def chat(
    schema: pa.Schema, settings: TokenizeSettings, tokenizer: Tokenizer, context: Context
) -> IngestStep:
    """The step for the columns that the data has: conversations, completions or pairs."""
    if (columns := settings.source(schema.names)) is None:
        wanted = ", or ".join(" and ".join(map(repr, each)) for each in settings.chat_sources)
        raise DataError(
            f"`tokenize.chat` finds no column {wanted}. Name the conversations with "
            "`tokenize.column`, or the others with `rename`. "
            f"{choices(settings.column, schema.names)}"
        )
    if columns != SIDES:
        kind = _Conversations if len(columns) == 1 else _Completions
        return kind(schema, columns, settings, tokenizer, context)
    if context.settings.pack:
        raise DataError(
            "`pack` cannot hold preference pairs. Leave it out, and give the Loader max_tokens."
        )
    columns += (PROMPT,) * (PROMPT in schema.names)
    return _Pairs(schema, columns, settings, tokenizer, context)
