"""The `encode` setting: a column's values become indices into one vocabulary."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from batchwire_proto import nesting
from batchwire_proto.order.sampling import MAX_CLASSES
from batchwire_service.core.errors import DataError


class VocabularyEncoder:
    """Turns one column's values into indices into its vocabulary."""

    def __init__(self, field: pa.Field, given: list[Any] | None) -> None:
        """Takes the `given` vocabulary. If there is none, `learn` must see the whole column."""
        self._name = field.name
        kind = nesting.plain_type(field.type)
        if not (nesting.is_text(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            raise DataError(
                f"`encode` takes text, integers or bool, but column {field.name!r} is {kind}."
            )
        self._kind = kind
        self._vocabulary = self._check(given or [])

    @property
    def classes(self) -> tuple[Any, ...]:
        return tuple(self._vocabulary.to_pylist())

    def learn(self, array: pa.Array) -> None:
        fresh = nesting.plain(array).cast(self._kind).unique().drop_null()
        known = pa.concat_arrays([self._vocabulary, fresh]).unique()
        if len(known) > MAX_CLASSES:
            raise DataError(
                f"Column {self._name!r} has over {MAX_CLASSES:,} distinct values. "
                "Take it out of `encode`."
            )
        if len(known) > len(self._vocabulary):
            self._vocabulary = known.sort()

    def __call__(self, array: pa.Array) -> pa.Array:
        values = nesting.plain(array).cast(self._kind)
        codes = pc.index_in(values, self._vocabulary, skip_nulls=True)
        if codes.null_count != values.null_count:
            stray = values.filter(pc.and_(codes.is_null(), values.is_valid()))[0].as_py()
            raise pa.ArrowInvalid(f"{stray!r} is not in its `encode` vocabulary, so add it there")
        return codes.cast(pa.int64()).fill_null(-1)

    def _check(self, given: list[Any]) -> pa.Array:
        where = f"The `encode` vocabulary of column {self._name!r}"
        if len(set(given)) < len(given):
            raise DataError(f"{where} repeats a value. List each once.")
        try:
            return pa.array(given, self._kind)
        except (pa.ArrowException, OverflowError):
            raise DataError(f"{where} must hold {self._kind} values, as the column does.") from None
