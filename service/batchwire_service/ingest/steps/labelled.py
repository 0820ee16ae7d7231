"""What the steps for `tokenize.chat` share: a row's text becomes `input_ids` and `labels`."""

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.nesting import Array
from batchwire_proto.tokens import IGNORED, LABELS, TOKENS
from batchwire_service.config.tokenizing import BESIDE_MESSAGES, TokenizeSettings
from batchwire_service.core.concurrency import ordered_map
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.chat.encoder import TextEncoder, Tokenized, TokenizedText
from batchwire_service.ingest.chat.messages import ChatError, Span, stored_values
from batchwire_service.ingest.steps.base import IngestStep, Rows
from batchwire_service.ingest.steps.tokenize import TEXT_AT_ONCE, tokens_field
from batchwire_service.ingest.tokenizer import Tokenizer
from batchwire_service.readers.base import Context

# How many rows are Python values at a time.
_ROWS_AT_ONCE = 256


class Example(NamedTuple):
    """One row's text, and what is learned of it.

    Attributes:
        learned: A token is learned if any of its characters is in one of these.
        start: Tokens to put first, unless the text begins with them.
        end: A token to put last and to learn, unless the text ends with it.
        is_marked: The text has control tokens that are marked as plain text.
    """

    text: str
    learned: Sequence[Span]
    start: Sequence[int] = ()
    end: int | None = None
    is_marked: bool = False


# A row, or what is wrong with it.
_Batch = list[Example | ChatError]


class Labelled(IngestStep):
    """Replaces some columns with tokens and labels. A subclass gives each row's `Example`."""

    ends_documents = True

    def __init__(
        self,
        schema: pa.Schema,
        columns: Sequence[str],
        settings: TokenizeSettings,
        tokenizer: Tokenizer,
        context: Context,
    ) -> None:
        super().__init__()
        self._settings, self._tokenizer, self._context = settings, tokenizer, context
        self.choice = columns
        self._read = [*columns, *(n for n in BESIDE_MESSAGES if n in schema.names)]
        self._encoder = TextEncoder(tokenizer.backend, columns[0])
        self._dtype, tokens = tokens_field(tokenizer)
        hint = ColumnStats(int64=True, fill=IGNORED)
        fields = []
        for field in schema:
            if field.name == columns[0]:
                fields += [tokens, hint.attach(pa.field(LABELS, pa.list_(pa.int32())))]
            elif field.name not in self._read:
                if field.name in (TOKENS, LABELS):
                    raise DataError(
                        f"`tokenize` would replace the column {field.name!r}. Rename or drop it."
                    )
                fields.append(field)
        self.schema = pa.schema(fields)

    def example(self, row: Mapping[str, Any]) -> Example:
        """Turns a row into text. Raises `ChatError` if the row is malformed."""
        raise NotImplementedError

    def __call__(self, rows: Rows) -> Rows:
        kept, tokens, labels = [], [np.empty(0, np.int32)], [np.empty(0, np.int32)]
        with contextlib.closing(self._results(rows)) as results:
            for index, result in enumerate(results):
                if isinstance(result, ChatError):
                    self._context.malformed(rows.origin(index), str(result))
                else:
                    kept.append(index)
                    tokens.append(result[0])
                    labels.append(result[1])
        offsets = nesting.offsets_of(np.array([len(each) for each in tokens[1:]], np.int64))
        others = {name: array for name, array in rows.arrays.items() if name not in self._read}
        left = Rows(others, rows.origin).take(np.array(kept, np.int64))
        flat = {TOKENS: np.concatenate(tokens).astype(self._dtype), LABELS: np.concatenate(labels)}
        arrays = left.arrays | {
            k: pa.LargeListArray.from_arrays(offsets, v) for k, v in flat.items()
        }
        return Rows({name: arrays[name] for name in self.schema.names}, left.origin)

    def _batches(self, rows: Rows) -> Iterator[_Batch]:
        batch: _Batch = []
        size = 0
        for start in range(0, len(rows.arrays[self._read[0]]), _ROWS_AT_ONCE):
            self._context.tick()
            columns = [
                stored_values(rows.arrays[n].slice(start, _ROWS_AT_ONCE)) for n in self._read
            ]
            for values in zip(*columns, strict=True):
                try:
                    batch.append(
                        example := self._checked(dict(zip(self._read, values, strict=True)))
                    )
                    size += len(example.text)
                except ChatError as error:
                    batch.append(error)
                if size >= TEXT_AT_ONCE // 2:
                    yield batch
                    batch, size = [], 0
        yield batch

    def _checked(self, row: Mapping[str, Any]) -> Example:
        example = self.example(row)
        try:
            example.text.encode()
        except UnicodeEncodeError:
            raise ChatError(
                "the text has half of a surrogate pair, which is no character"
            ) from None
        return example

    def _results(self, rows: Rows) -> Generator[tuple[Array, Array] | ChatError, None, None]:
        """Each row's tokens and labels. Other threads tokenize while this one renders."""

        def tokenize(batch: _Batch) -> tuple[_Batch, Tokenized]:
            return batch, self._encoder.tokenize([e.text for e in batch if isinstance(e, Example)])

        with ThreadPoolExecutor(2, "batchwire-tokenize") as pool:
            for batch, tokenized in ordered_map(pool, tokenize, self._batches(rows), ahead=3):
                spans = [each.learned for each in batch if isinstance(each, Example)]
                encoded = iter(self._encoder.locate(tokenized, spans))
                for each in batch:
                    yield self._labelled(each, next(encoded)) if isinstance(each, Example) else each

    def _labelled(
        self, example: Example, encoded: TokenizedText
    ) -> tuple[Array, Array] | ChatError:
        if example.is_marked:
            try:
                encoded = self._encoder.encode_marked(example.text, example.learned)
            except ChatError as error:
                return error
        tokens, added = encoded.tokens, 0
        if example.start and tokens[: len(example.start)].tolist() != list(example.start):
            tokens, added = np.insert(tokens, 0, example.start), len(example.start)
        if example.end is not None and tokens[-1:].tolist() != [example.end]:
            tokens = np.insert(tokens, len(tokens), example.end)
        labels = np.full(len(tokens), IGNORED, np.int32)
        for first, last in encoded.spans:
            labels[added + first : added + last] = tokens[added + first : added + last]
        if example.end is not None:
            labels[-1] = example.end
        most = self._settings.max_length
        # No model is asked for the first token.
        if labels[1:most].max(initial=IGNORED) != IGNORED:
            return tokens[:most], labels[:most]
        if labels[1:].max(initial=IGNORED) == IGNORED:
            return ChatError("there is nothing to learn, since no learned token follows another")
        return ChatError(
            f"there is nothing to learn in the first {most:,} of its {len(tokens):,} tokens. "
            "Raise `tokenize.max_length`"
        )
