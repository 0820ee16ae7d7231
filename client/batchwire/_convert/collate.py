"""The built-in `collate_fn`s."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from batchwire._convert.conversion import Conversion
from batchwire._convert.memory import Allocator
from batchwire._convert.options import Options
from batchwire._core import lazy_torch
from batchwire_proto.column_stats import ColumnStats, observe
from batchwire_proto.errors import OptionError
from batchwire_proto.nesting import Array


class Converter:
    """Turns a record batch into a dict of arrays or tensors. The base of `Tensors` and `Arrays`."""

    def __init__(
        self,
        *,
        dtypes: Mapping[str, Any] | None = None,
        stack: Mapping[str, Sequence[str]] | None = None,
        fill: Mapping[str, float] | None = None,
        masks: bool | Mapping[str, str] = True,
        max_length: int | Mapping[str, int] | None = None,
        pad_side: Literal["left", "right"] = "right",
        pad_to_multiple: int | None = None,
        flatten: bool | Sequence[str] = False,
    ) -> None:
        """Keys inside a struct or map are written with dots, as in `"box.x"`.

        Args:
            dtypes: A torch or NumPy dtype by key. A cast to a float may round. Any other change
                of a value is an error.
            stack: For each new key, the columns that it replaces with one `[B, k]` tensor.
            fill: The value for padding and nulls, by key. The default is 0, NaN for a null float,
                and -100 for lists of integer labels, such as `labels` and `chosen_labels`.
            masks: True gives a bool `NAME_mask` for every key that is ragged or has nulls. False
                gives none. A dict from key to mask name gives just those.
            max_length: Cuts every ragged dimension to this length. A dict by key cuts the first
                dimension of those lists, ragged or not.
            pad_side: The side on which ragged lists are padded.
            pad_to_multiple: Rounds every ragged dimension up to a multiple of this.
            flatten: True gives the batch as one sequence of tokens without padding, with the
                labels, positions and bounds of its documents as transformers takes them. A list
                of keys gives each as flat values, with int64 `NAME_offsets` of length B + 1.
        """
        given = dtypes, stack, fill, masks, max_length, pad_side, pad_to_multiple, flatten
        self._options = Options(*given, numpy=not isinstance(self, Tensors))
        self._last: tuple[pa.Schema, Conversion] | None = None

    def __call__(self, batch: pa.RecordBatch) -> Any:
        if not isinstance(batch, pa.RecordBatch):
            raise OptionError(
                f"{type(self).__name__} takes a pyarrow.RecordBatch, not {type(batch).__name__}."
            )
        conversion = self._conversion(batch.schema, batch)
        return conversion.cut(conversion.decode(batch), 0, len(batch), Allocator(self._wrapper()))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last": None}

    def _conversion(self, schema: pa.Schema, batch: pa.RecordBatch = None) -> Conversion:
        if (last := self._last) and last[0].equals(schema, check_metadata=True):
            return last[1]
        known = [ColumnStats.of(field) for field in schema]
        stats = [found or observe(batch.column(i)) for i, found in enumerate(known)]
        conversion = Conversion(schema, stats, self._options)
        if all(known):
            self._last = schema, conversion
        return conversion

    def _wrapper(self) -> Callable[[Array], Any]:
        return np.asarray


class Tensors(Converter):
    """Turns a `pyarrow.RecordBatch` into a dict of tensors. The default `collate_fn`.

    Rows that users' code made as tuples or lists keep that structure. Each tensor is writable,
    contiguous and shares its storage with nothing.
    """

    def _wrapper(self) -> Callable[[Array], Any]:
        return lazy_torch.wrapper()


class Arrays(Converter):
    """Like `Tensors`, with the same options, but gives NumPy arrays and needs no torch."""
