"""The `tokenize` setting: a text column becomes `input_ids`, in the narrowest type that fits."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.tokens import SIDES, TOKENS
from batchwire_service.config.tokenizing import (
    COMPLETION,
    CONVERSATIONS,
    MESSAGES,
    TokenizeSettings,
)
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.steps.base import IngestStep, Rows, column_of
from batchwire_service.ingest.tokenizer import Tokenizer
from batchwire_service.readers.base import Context

# The tokenizer's results take a few hundred times the size of their text.
TEXT_AT_ONCE = 2**18


class Tokenize(IngestStep):
    """The step that replaces a text column with its tokens."""

    def __init__(
        self, schema: pa.Schema, settings: TokenizeSettings, tokenizer: Tokenizer, context: Context
    ) -> None:
        super().__init__()
        _refuse_conversations(schema, settings.column)
        field = column_of(schema, settings.column, "tokenize")
        if not nesting.is_text(nesting.plain_type(field.type)):
            raise DataError(f"`tokenize` takes text, but column {field.name!r} is {field.type}.")
        if TOKENS in schema.names and field.name != TOKENS:
            raise DataError(f"`tokenize` would replace the column {TOKENS!r}. Rename or drop it.")
        self._settings = settings
        self._tokenizer = tokenizer.backend
        self._context = context
        self._dtype, tokens = tokens_field(tokenizer)
        self.schema = schema.set(schema.get_field_index(field.name), tokens)

    def __call__(self, rows: Rows) -> Rows:
        column = nesting.plain(rows.arrays[self._settings.column]).cast(pa.large_string())
        step = max(1, TEXT_AT_ONCE * len(column) // (column.nbytes + 1))
        pieces = [self._encode(column.slice(at, step)) for at in range(0, len(column) or 1, step)]
        arrays = {**rows.arrays, TOKENS: pa.concat_arrays(pieces)}
        return Rows({name: arrays[name] for name in self.schema.names}, rows.origin)

    def _encode(self, texts: pa.Array) -> pa.Array:
        self._context.tick()
        try:
            encodings = self._tokenizer.encode_batch_fast(
                texts.drop_null().to_pylist(), add_special_tokens=self._settings.add_special_tokens
            )
        except Exception as error:
            raise DataError(
                f"The tokenizer failed on {self._settings.column!r}: {error}."
            ) from error
        ids = [encoding.ids for encoding in encodings]
        lengths = np.zeros(len(texts), np.int64)
        lengths[texts.is_valid().to_numpy(zero_copy_only=False)] = list(map(len, ids))
        values = np.fromiter(itertools.chain.from_iterable(ids), self._dtype, int(lengths.sum()))
        offsets = nesting.offsets_of(lengths)
        return pa.LargeListArray.from_arrays(offsets, values, mask=texts.is_null())


def tokens_field(tokenizer: Tokenizer) -> tuple[np.dtype[Any], pa.Field]:
    """The narrowest type that holds every token, and `input_ids` in it."""
    dtype = np.dtype(np.uint16 if tokenizer.largest_id < 2**16 else np.uint32)
    field = pa.field(TOKENS, pa.list_(pa.from_numpy_dtype(dtype)))
    return dtype, ColumnStats(int64=True).attach(field)


def _refuse_conversations(schema: pa.Schema, column: str) -> None:
    for name in (
        [column] if column in schema.names else (MESSAGES, CONVERSATIONS, COMPLETION, *SIDES)
    ):
        kind = nesting.plain_type(schema.field(name).type) if name in schema.names else None
        if kind is not None and (
            name != column or (nesting.is_list(kind) and pa.types.is_struct(kind.field(0).type))
        ):
            problem = "is not text" if name == column else f"is there, but no {column!r}"
            raise DataError(
                f"`tokenize` takes text. Column {name!r} {problem}. For conversations or "
                "completions set `tokenize.chat = true`, or name the text with `tokenize.column`."
            )
