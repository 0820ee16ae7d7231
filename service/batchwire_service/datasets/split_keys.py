"""`split_by`: the 64-bit key of each value in a column, which takes the place of a row's number.

A key follows the value and not its type, since added files may widen the type. Saved states resume
into these keys, so **none may ever change**. docs/reference/orders.md specifies them.
"""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from batchwire_proto import nesting
from batchwire_proto.column_stats import stats_of
from batchwire_proto.errors import OptionError, choices
from batchwire_proto.nesting import Indices

# The numbers that a CSV column keeps as text once a word has joined them.
_NUMBER = r"^ *[+-]?[0-9]{1,38}(\.[0-9]*)? *$"
_WHOLE = r"^(?P<digits>-?[0-9]+)(?:\.0*)?$"
_NANOSECONDS = {"day": 86_400 * 10**9, "s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


class SplitKeys:
    """Gives the number by which `split_by` places each value. Raises for an unfit column."""

    def __init__(self, name: str, schema: pa.Schema) -> None:
        if name not in schema.names:
            known = choices(name, schema.names)
            raise OptionError(f"split_by names no stored column {name!r}. {known}")
        self.name, self._stats = name, stats_of(schema.field(name))
        kind = nesting.plain_type(schema.field(name).type)
        if kind.num_fields or pa.types.is_interval(kind) or self._stats.bfloat16:
            raise OptionError(
                f"split_by takes a column of single numbers, times, text or bytes, but {name!r} is "
                f"{'bfloat16' if self._stats.bfloat16 else kind}. Name a column of ids."
            )
        self._of_classes: Indices | None = None

    def __call__(self, array: pa.Array, origin: Callable[[int], str]) -> Indices:
        """The key of each value. Raises for a missing one, whose row `origin` names by index."""
        array, classes = nesting.plain(array), self._stats.classes
        if pa.types.is_floating(array.type):
            array = array.cast(pa.float64())
        missing = array.is_null(nan_is_null=True)
        if classes is not None:
            missing = pc.or_kleene(missing, pc.less(array, 0))
        if missing.true_count:
            raise OptionError(
                f"{origin(pc.index(missing, True).as_py())} has a null or NaN in the split_by "
                f"column {self.name!r}. Give it a value, or leave such rows out with filters=."
            )
        if classes is None:
            return keys(array)
        if self._of_classes is None:
            names = [name if isinstance(name, str) else str(int(name)) for name in classes]
            self._of_classes = keys(pa.array(names, pa.large_string()))
        return self._of_classes[keys(array)]


def keys(array: pa.Array) -> Indices:
    """The key of each value of a plain array that has no null or NaN."""
    kind = array.type
    if not len(array):
        return np.empty(0, np.int64)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind):
        return np.asarray(array).astype(np.int64, copy=False)
    if pa.types.is_floating(kind):
        return _of_floats(array)
    if pa.types.is_temporal(kind):
        unit = {pa.date32(): "day", pa.date64(): "ms"}.get(kind) or kind.unit
        counts = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        return keys(counts) * _NANOSECONDS[unit]
    if pa.types.is_decimal(kind):
        array = _digits(array)
    coded = array.cast(pa.large_binary()).dictionary_encode()
    return _of_bytes(coded.dictionary)[keys(coded.indices)]


def _of_floats(array: pa.Array) -> Indices:
    values = np.asarray(array, np.float64)
    is_whole = (values == np.floor(values)) & (values >= -(2.0**63)) & (values < 2.0**63)
    return np.where(is_whole, np.where(is_whole, values, 0).astype(np.int64), values.view(np.int64))


def _digits(decimals: pa.Array) -> pa.Array:
    """Decimals as text without an exponent, which Arrow's cast writes for some scales."""
    if decimals.type.scale == 0:
        return decimals.cast(pa.string())
    coded = decimals.cast(pa.decimal256(76, decimals.type.scale)).dictionary_encode()
    return pa.array([f"{value:f}" for value in coded.dictionary.to_pylist()]).take(coded.indices)


def _of_bytes(values: pa.Array) -> Indices:
    is_number = np.asarray(pc.match_substring_regex(values, _NUMBER))
    words = np.asarray(values.filter(~is_number))
    hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, words), np.uint64, len(words))
    found = np.empty(len(values), np.int64)
    found[~is_number] = hashes.view(np.int64)
    found[is_number] = _of_numerals(values.filter(is_number).cast(pa.large_string()))
    return found


def _of_numerals(text: pa.Array) -> Indices:
    text = pc.ascii_trim(text, " +")
    (digits,) = pc.extract_regex(text, _WHOLE).flatten()
    is_whole = np.asarray(digits.is_valid())
    whole = digits.drop_null().cast(pa.decimal128(38, 0))
    found = np.empty(len(text), np.int64)
    found[is_whole] = keys(whole.cast(pa.int64(), safe=False))
    found[~is_whole] = keys(text.filter(~is_whole).cast(pa.float64()))
    return found
