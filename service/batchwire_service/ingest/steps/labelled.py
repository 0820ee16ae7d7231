"""What the steps for `tokenize.chat` share: a row's text becomes `input_ids` and `labels`."""

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats, stats_of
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


# The tokens and the labels of one example.
Labels = tuple[Array, Array]
# Each row's examples, or what is wrong with it.
_Batch = list[list[Example] | ChatError]


class Labelled(IngestStep):
    """Replaces some columns with tokens and labels. A subclass gives each row's examples.

    Attributes:
        made: The names of the columns of tokens and of labels, for each example of a row.
    """

    ends_documents = True
    made: Sequence[tuple[str, str]] = [(TOKENS, LABELS)]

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
        labels = ColumnStats(int64=True, fill=IGNORED).attach(
            pa.field(LABELS, pa.list_(pa.int32()))
        )
        made = {
            name: replace(stats_of(field), pair=len(self.made) > 1).attach(field.with_name(name))
            for names in self.made
            for name, field in zip(names, (tokens, labels), strict=True)
        }
        fields = list[pa.Field]()
        for field in schema:
            if field.name == columns[0]:
                fields += made.values()
            elif field.name not in self._read:
                if field.name in made:
                    raise DataError(
                        f"`tokenize` would replace the column {field.name!r}. Rename or drop it."
                    )
                fields.append(field)
        self.schema = pa.schema(fields)

    def examples(self, row: Mapping[str, Any]) -> list[Example]:
        """Turns a row into texts. Raises `ChatError` if the row is malformed."""
        raise NotImplementedError

    def fitted(self, examples: list[Labels]) -> list[Labels]:
        """Adjusts a row's examples to each other, before `max_length` cuts their ends."""
        return examples

    def __call__(self, rows: Rows) -> Rows:
        kept = dict[int, list[Labels]]()
        with contextlib.closing(self._results(rows)) as results:
            for index, result in enumerate(results):
                if isinstance(result, ChatError):
                    self._context.malformed(rows.origin(index), str(result))
                else:
                    kept[index] = result
        others = {name: array for name, array in rows.arrays.items() if name not in self._read}
        left = Rows(others, rows.origin).take(np.array(list(kept), np.int64))
        arrays = dict(left.arrays)
        for side, (tokens, labels) in enumerate(self.made):
            arrays[tokens] = _lists([row[side][0] for row in kept.values()], self._dtype)
            arrays[labels] = _lists([row[side][1] for row in kept.values()], np.dtype(np.int32))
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
                    examples = self._checked(dict(zip(self._read, values, strict=True)))
                    batch.append(examples)
                    size += sum(len(example.text) for example in examples)
                except ChatError as error:
                    batch.append(error)
                if size >= TEXT_AT_ONCE // 2:
                    yield batch
                    batch, size = [], 0
        yield batch

    def _checked(self, row: Mapping[str, Any]) -> list[Example]:
        examples = self.examples(row)
        try:
            for example in examples:
                example.text.encode()
        except UnicodeEncodeError:
            raise ChatError(
                "the text has half of a surrogate pair, which is no character"
            ) from None
        return examples

    def _results(self, rows: Rows) -> Generator[list[Labels] | ChatError, None, None]:
        """Each row's tokens and labels. Other threads tokenize while this one renders."""

        def tokenize(batch: _Batch) -> tuple[_Batch, list[Example], Tokenized]:
            examples = [each for row in batch if isinstance(row, list) for each in row]
            return batch, examples, self._encoder.tokenize([each.text for each in examples])

        with ThreadPoolExecutor(2, "batchwire-tokenize") as pool:
            for batch, examples, done in ordered_map(pool, tokenize, self._batches(rows), ahead=3):
                encoded = iter(self._encoder.locate(done, [each.learned for each in examples]))
                for row in batch:
                    if isinstance(row, ChatError):
                        yield row
                    else:
                        yield self._result(row, [next(encoded) for _ in row])

    def _result(
        self, examples: list[Example], encoded: list[TokenizedText]
    ) -> list[Labels] | ChatError:
        try:
            return list(map(self._cut, self.fitted(list(map(self._labelled, examples, encoded)))))
        except ChatError as error:
            return error

    def _labelled(self, example: Example, encoded: TokenizedText) -> Labels:
        if example.is_marked:
            encoded = self._encoder.encode_marked(example.text, example.learned)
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
        return tokens, labels

    def _cut(self, example: Labels) -> Labels:
        (tokens, labels), most = example, self._settings.max_length
        # No model is asked for the first token.
        if labels[1:most].max(initial=IGNORED) != IGNORED:
            return tokens[:most], labels[:most]
        if labels[1:].max(initial=IGNORED) == IGNORED:
            raise ChatError("there is nothing to learn, since no learned token follows another")
        raise ChatError(
            f"there is nothing to learn in the first {most:,} of its {len(tokens):,} tokens. "
            "Raise `tokenize.max_length`"
        )


def _lists(rows: list[Array], dtype: np.dtype[Any]) -> pa.Array:
    offsets = nesting.offsets_of(np.array(list(map(len, rows)), np.int64))
    values = np.concatenate([np.empty(0, np.int32), *rows]).astype(dtype, copy=False)
    return pa.LargeListArray.from_arrays(offsets, values)
