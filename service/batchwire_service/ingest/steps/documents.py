"""The preparing half of the `pack` setting: each row becomes a document with its end token."""

from typing import Any

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.nesting import Array
from batchwire_service.config.dataset import PackSettings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.steps.base import Rows, Step, column_of

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
# Raw tokens with no end token for this long are cut anyway, which bounds memory.
_MAX_RAW_DOCUMENT = 2**22


class _Documents(Step):
    def __init__(self, schema: pa.Schema, field: pa.Field, item: pa.DataType, end: int) -> None:
        super().__init__()
        self._name = field.name
        self._item = item
        self._dtype = np.dtype(item.to_pandas_dtype())
        if end > np.iinfo(self._dtype).max:
            raise DataError(
                f"The end token {end} does not fit {item}. Widen {field.name!r} with `types`."
            )
        self._end = self.notes["end_token"] = end
        index = schema.get_field_index(field.name)
        self.schema = schema.set(index, pa.field(field.name, pa.large_list(item)))

    def _values(self, tokens: pa.Array) -> Array:
        if tokens.null_count:
            raise DataError(f"Column {self._name!r} has a null token, which `pack` cannot hold.")
        return nesting.values(nesting.plain(tokens).cast(self._item), self._dtype)


class _FromLists(_Documents):
    """If a tokenizer, ours or a token file's, has ended a document, it is not ended twice."""

    may_be_ended = False

    def __call__(self, rows: Rows) -> Rows:
        column = nesting.plain(rows.arrays[self._name])
        column = column.cast(pa.list_(self._item)) if pa.types.is_null(column.type) else column
        lengths, items = nesting.unnest(column)
        values, ends = self._values(items), np.cumsum(lengths)
        open_ended = np.ones(len(lengths), np.bool_)
        if self.may_be_ended:
            open_ended[lengths > 0] = values[ends[lengths > 0] - 1] != self._end
        documents = pa.LargeListArray.from_arrays(
            nesting.offsets_of(lengths + open_ended), np.insert(values, ends[open_ended], self._end)
        )
        return Rows({**rows.arrays, self._name: documents}, rows.origin)


class _FromStream(_Documents):
    """Raw tokens hold their end tokens already, and are only cut after each."""

    _held: Array | None = None

    def __call__(self, rows: Rows) -> Rows:
        values = self._values(rows.arrays[self._name])
        values = values if self._held is None else np.concatenate([self._held, values])
        ends = np.flatnonzero(values == self._end) + 1
        starts, stops = np.append(0, ends), np.append(ends, len(values) + 1)
        forced = [
            np.arange(starts[i] + _MAX_RAW_DOCUMENT, stops[i], _MAX_RAW_DOCUMENT)
            for i in np.flatnonzero(stops - starts > _MAX_RAW_DOCUMENT)
        ]
        offsets = np.sort(np.concatenate([starts, *forced]))
        self._held = values[offsets[-1] :].copy()
        return Rows({self._name: pa.LargeListArray.from_arrays(offsets, values)}, rows.origin)

    def flush(self) -> dict[str, pa.Array] | None:
        held, self._held = self._held, None
        if held is None or not len(held):
            return None
        return {self._name: pa.LargeListArray.from_arrays([0, len(held)], held)}


def documents(
    schema: pa.Schema, settings: PackSettings, tokenizer: Any, *, may_be_ended: bool = False
) -> Step:
    field = column_of(schema, settings.column, "pack")
    kind = nesting.plain_type(field.type)
    item = kind.field(0).type if nesting.is_list(kind) else kind
    if not pa.types.is_integer(item) or (item is kind and len(schema) > 1):
        raise DataError(
            f"`pack` takes lists of tokens or a raw token file, but column {field.name!r} is "
            f"{kind}. For text, also set `tokenize`."
        )
    end = _end_token(settings, tokenizer)
    if item is kind:
        return _FromStream(schema, field, item, end)
    step = _FromLists(schema, field, item, end)
    step.may_be_ended = may_be_ended or tokenizer is not None
    return step


def _end_token(settings: PackSettings, tokenizer: Any) -> int:
    if isinstance(settings.end_token, int):
        return settings.end_token
    names = [settings.end_token] if settings.end_token else _USUAL_END_TOKENS
    for name in names if tokenizer else ():
        if (found := tokenizer.token_to_id(name)) is not None:
            return int(found)
    given = settings.end_token
    problem = f"finds no token {given!r}" if given else "needs an end token"
    raise DataError(
        f"`pack` {problem}. Give its id: pack = {{ length = {settings.length}, end_token = 0 }}."
    )
