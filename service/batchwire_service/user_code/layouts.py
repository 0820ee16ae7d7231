"""How the values at one key of users' rows become an Arrow array.

    snapshots = [layout.snapshot(value) for value in values]    # as each row is made
    array = layout.array(snapshots)

A snapshot is a checked copy, so the user's code may reuse a buffer for its next row.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from batchwire_proto import casts, nesting
from batchwire_proto.casts import DType, is_bfloat16
from batchwire_proto.column_stats import ColumnStats, Container
from batchwire_proto.nesting import Array
from batchwire_service.user_code.values import (
    MisfitError,
    Pixels,
    as_array,
    dotted,
    is_sequence,
    kind_of,
    stacked,
)

# None is a dimension that varies.
Shape = tuple[int | None, ...]


class ValueLayout(Protocol):
    """The kind, type and shape of the values at one key, and how to make an array of them."""

    def snapshot(self, value: Any) -> Any:
        """Copies one value, which the user's code may reuse. Raises `MisfitError` if it misfits."""

    def array(self, snapshots: Sequence[Any]) -> pa.Array:
        """Joins snapshots into an array, whose type is the same for any snapshots or none."""

    def stats(self) -> ColumnStats: ...

    def array_of(self, values: Sequence[Any]) -> pa.Array:
        """Like `array`, but straight from the values. It may raise anything if one misfits."""
        return self.array(list(map(self.snapshot, values)))

    @property
    def has_one_size(self) -> bool:
        return False


@dataclass(frozen=True)
class NumberLayout(ValueLayout):
    """Numbers, or arrays of them of one rank.

    Attributes:
        may_cast: The user has named the dtype, so others are cast to it.
        narrower: Other dtypes that rows have had, which are cast to this one.
        is_nested: Arrays are lists of lists, which can merge with those of another shape.
    """

    key: str
    dtype: DType
    shape: Shape
    optional: bool = False
    may_cast: bool = False
    classes: tuple[Any, ...] | None = None
    narrower: frozenset[DType] = frozenset()
    is_nested: bool = False

    def snapshot(self, value: Any) -> tuple[tuple[int, ...], bytes] | None:
        if value is None:
            _check_optional(self.key, self.optional)
            return None
        try:
            array = as_array(value)
        except MisfitError as error:
            raise MisfitError(error.problem, self.key) from None
        shape = array.shape if array.shape == self.shape else self._shape_of(array)
        if array.dtype != self.dtype and array.size:
            array = self._cast(array, value)
        return shape, array.tobytes()

    def _shape_of(self, array: Array) -> tuple[int, ...]:
        ranked = array.ndim == len(self.shape)
        pairs = list(zip(self.shape, array.shape, strict=False))
        if ranked and all(known in (None, size) for known, size in pairs):
            return array.shape
        # As `torch.tensor([])` is, for an image without boxes.
        if array.shape[:1] == (0,) and self.shape[:1] == (None,):
            return tuple(size or 0 for size in self.shape)
        if isinstance(array, Pixels) and ranked and len(array) != self.shape[0]:
            problem = f"an image with {len(array)} channels, where others have {self.shape[0]}"
            raise MisfitError(f'{problem}. Give all one mode, as with convert("RGB")', self.key)
        wider = [size if size == known else -1 for known, size in pairs]
        raise MisfitError(
            f"shape {list(array.shape)}, where others have {[size or -1 for size in self.shape]}",
            self.key,
            f"shape = {wider}" * ranked,
        )

    def _cast(self, array: Array, value: Any) -> Array:
        """Gives a value the layout's type. Python's integers count as floats beside its floats."""
        is_whole = isinstance(value, int | list | tuple) and array.dtype == np.int64
        is_narrower = array.dtype in self.narrower or (is_whole and self.dtype == np.float64)
        if not (self.may_cast or is_narrower):
            problem = f"{array.dtype}, where others are {self.dtype}"
            raise MisfitError(problem, self.key, self._dtype_for(array))
        if array.dtype.kind in "cmM" and array.dtype.kind != self.dtype.kind:
            raise MisfitError(f"{array.dtype}, which cannot become {self.dtype}", self.key)
        rounding = casts.is_float(array.dtype)
        if (stray := casts.misfit(np.atleast_1d(array), self.dtype, rounding=rounding)) is not None:
            raise MisfitError(f"{stray!r}, which would change as {self.dtype}", self.key)
        return array.astype(self.dtype)

    def _dtype_for(self, array: Array) -> str:
        """The `row_schema` entry whose dtype fits this array and the others. Empty for times."""
        if {array.dtype.kind, self.dtype.kind} & {"m", "M"}:
            return ""
        is_wider = np.can_cast(self.dtype, array.dtype) or array.dtype.kind == "c"
        if is_wider or casts.misfit(array.ravel(), self.dtype, rounding=False) is not None:
            return f'dtype = "{array.dtype}"'
        return f'dtype = "{self.dtype}"'

    def array(self, snapshots: Sequence[Any]) -> pa.Array:
        present = [each for each in snapshots if each] if self.optional else snapshots
        data = b"".join([data for _, data in present])
        return _with_nulls(self.shaped(data, [shape for shape, _ in present]), snapshots)

    def array_of(self, values: Sequence[Any]) -> pa.Array:
        block = stacked(values) if self.has_one_size else None
        if block is None or (block.dtype, block.shape[1:]) != (self.dtype, self.shape):
            return super().array_of(values)
        return self.shaped(block.tobytes(), ())

    @property
    def has_one_size(self) -> bool:
        return None not in self.shape

    def shaped(self, data: Any, shapes: Sequence[tuple[int, ...]]) -> pa.Array:
        """The array of values that have these shapes, and lie end to end in a buffer."""
        array = self._flat(pa.py_buffer(data))
        if self._is_tensor:
            kind = pa.fixed_shape_tensor(array.type, self.shape)
            return kind.wrap_array(pa.FixedSizeListArray.from_arrays(array, type=kind.storage_type))
        for axis, size in reversed(list(enumerate(self.shape))):
            if size:
                array = pa.FixedSizeListArray.from_arrays(array, size)
            else:
                sizes = np.array(shapes, np.int64).reshape(-1, len(self.shape))
                lengths = np.repeat(sizes[:, axis], sizes[:, :axis].prod(1))
                array = _lists(lengths, array)
        return array

    def _flat(self, data: pa.Buffer) -> pa.Array:
        dtype = self.dtype
        if dtype.kind == "b":
            # An image of one bit gives 255 for true.
            flags = np.packbits(np.frombuffer(data, np.uint8), bitorder="little")
            return nesting.from_dense(pa.bool_(), len(data), pa.py_buffer(flags))
        if dtype.kind == "c":
            kind = pa.binary(dtype.itemsize)
        else:
            sent = np.uint16 if is_bfloat16(dtype) else np.int64 if dtype.kind in "mM" else dtype
            kind = pa.from_numpy_dtype(sent)
        return nesting.from_dense(kind, len(data) // dtype.itemsize, data)

    @property
    def _is_tensor(self) -> bool:
        is_plain = self.dtype.kind in "iuf" and not self.optional and not self.is_nested
        return is_plain and len(self.shape) > 1 and None not in self.shape

    def stats(self) -> ColumnStats:
        stats = ColumnStats(
            nulls=self.optional,
            bfloat16=is_bfloat16(self.dtype),
            complex=self.dtype.kind == "c",
            classes=self.classes,
        )
        flat = [int(np.prod(np.array(self.shape)))] if self._is_tensor else self.shape
        for size in reversed(flat):
            stats = ColumnStats(self.optional, size, (stats,))
        return stats


@dataclass(frozen=True)
class Strings(ValueLayout):
    """Text or bytes. With no `kind`, every value is None."""

    key: str
    kind: type[str] | type[bytes] | None
    optional: bool

    def snapshot(self, value: Any) -> Any:
        if value is None:
            _check_optional(self.key, self.optional)
            return None
        if self.kind is bytes and isinstance(value, bytes | bytearray):
            return bytes(value)
        if self.kind is str and isinstance(value, str):
            try:
                return value.encode()
            except UnicodeError:
                raise MisfitError("text that is no Unicode. Give bytes", self.key) from None
        if self.kind:
            problem = f"{kind_of(value)}, where others are {self.kind.__name__}"
            raise MisfitError(problem, self.key)
        problem = f"{kind_of(value)}, where the sample had no value"
        raise MisfitError(problem, self.key, 'dtype = "...", shape = [...]')

    def array(self, snapshots: Sequence[Any]) -> pa.Array:
        kinds = {str: pa.large_string(), bytes: pa.large_binary(), None: pa.null()}
        return pa.array(snapshots, kinds[self.kind])

    def stats(self) -> ColumnStats:
        return ColumnStats(self.optional or not self.kind)


@dataclass(frozen=True)
class DatesOrDecimals(ValueLayout):
    """Python's dates, times, durations or decimals, as a database's driver gives them."""

    key: str
    kind: pa.DataType
    optional: bool

    def snapshot(self, value: Any) -> Any:
        if value is None:
            _check_optional(self.key, self.optional)
            return None
        # A decimal's own type has only the digits that it needs.
        is_decimal = isinstance(value, Decimal) and pa.types.is_decimal(self.kind)
        with contextlib.suppress(pa.ArrowException, TypeError, ValueError):
            if pa.scalar(value, self.kind if is_decimal else None).type == self.kind:
                return value
        raise MisfitError(f"{value!r:.80}, where others are {self.kind}", self.key)

    def array(self, snapshots: Sequence[Any]) -> pa.Array:
        return pa.array(snapshots, self.kind)

    def stats(self) -> ColumnStats:
        return ColumnStats(self.optional)


@dataclass(frozen=True)
class Ragged(ValueLayout):
    """A list of any length, whose items are all alike."""

    key: str
    item: ValueLayout
    optional: bool

    def snapshot(self, value: Any) -> list[Any] | None:
        if value is None:
            _check_optional(self.key, self.optional)
            return None
        if not is_sequence(value):
            raise MisfitError(f"{kind_of(value)}, where others are lists", self.key)
        return list(map(self.item.snapshot, value))

    def array(self, snapshots: Sequence[Any]) -> pa.Array:
        present = [each for each in snapshots if each is not None]
        items = self.item.array([item for each in present for item in each])
        return _with_nulls(_lists(np.array(list(map(len, present)), np.int64), items), snapshots)

    def stats(self) -> ColumnStats:
        return ColumnStats(self.optional, None, (self.item.stats(),))


@dataclass(frozen=True)
class RecordLayout(ValueLayout):
    """A dict, or a tuple or list of one length. None counts as None for every member.

    Attributes:
        container: None for a dict with text keys.
        omissible: The keys that a dict need not have.
    """

    key: str
    container: Container | None
    members: Mapping[str | int, ValueLayout]
    optional: bool = False
    omissible: frozenset[str | int] = field(default_factory=frozenset)

    def snapshot(self, value: Any) -> list[Any]:
        if self.container == "bare":
            items: Sequence[Any] = [value]
        elif value is None:
            _check_optional(self.key, self.optional)
            items = [None] * len(self.members)
        elif self.container in (None, "int_keys"):
            items = self._of_mapping(value)
        elif is_sequence(value) and len(value) == len(self.members):
            items = value
            if self.container == "namedtuple" and hasattr(value, "_fields"):
                items = self._of_mapping(value._asdict())
        else:
            size = f" of {len(value)}" if is_sequence(value) else ""
            problem = f"{kind_of(value)}{size}, where others have {len(self.members)} items"
            raise MisfitError(problem, self.key, "shape = [-1]" * bool(size))
        return [each.snapshot(item) for each, item in zip(self.members.values(), items)]  # noqa: B905

    def _of_mapping(self, value: Any) -> list[Any]:
        if not isinstance(value, dict | Mapping):
            raise MisfitError(f"{kind_of(value)}, where others are dicts", self.key)
        if value.keys() != self.members.keys():
            for name in (name for name in value if name not in self.members):
                declare = 'dtype = "...", optional = true'
                raise MisfitError("a key that the sample lacks", dotted(self.key, name), declare)
            for name in self.members.keys() - value.keys() - self.omissible:
                problem = "no key at all, though others have it"
                raise MisfitError(problem, dotted(self.key, name), "optional = true")
        return list(map(value.get, self.members))

    def columns(self, snapshots: Sequence[Any]) -> list[pa.Array]:
        members = enumerate(self.members.values())
        return [member.array([each[at] for each in snapshots]) for at, member in members]

    def columns_of(self, values: Sequence[Any]) -> list[pa.Array]:
        """Like `columns`, but straight from the rows, with no snapshots."""
        kinds, members = set(map(type, values)), self.members
        by_member: Iterable[Sequence[Any]]
        if self.container == "bare":
            by_member = [values]
        elif self.container in ("tuple", "list") and kinds <= {tuple, list}:
            by_member = zip(*values, strict=True)
        elif not self.container and kinds == {dict} and set(map(len, values)) == {len(members)}:
            by_member = ([value[name] for value in values] for name in members)
        else:
            return self.columns(list(map(self.snapshot, values)))
        return [each.array_of(its) for each, its in zip(members.values(), by_member, strict=True)]

    @property
    def has_one_size(self) -> bool:
        return all(member.has_one_size for member in self.members.values())

    def array(self, snapshots: Sequence[Any]) -> pa.Array:
        if not self.members:
            return pa.array([{}] * len(snapshots), pa.struct([]))
        return pa.StructArray.from_arrays(self.columns(snapshots), list(map(str, self.members)))

    def stats(self) -> ColumnStats:
        members = (member.stats() for member in self.members.values())
        return ColumnStats(children=tuple(replace(s, member_of=self.container) for s in members))

    def long_lists(self) -> Iterator["RecordLayout"]:
        for member in self.members.values():
            if isinstance(member, RecordLayout):
                yield from member.long_lists()

    def schema(self) -> pa.Schema:
        """The schema of whole rows, in which each member is a column."""
        return pa.schema(map(ColumnStats.attach, self.stats().children, self.array([]).type))


@dataclass(frozen=True)
class LongList(RecordLayout):
    """A tuple or list of one length, with many numbers of one type. They are copied as one."""

    def snapshot(self, value: Any) -> Any:
        dtype = self._item.dtype
        is_alike = is_sequence(value) and len(value) == len(self.members)
        if is_alike and set(map(type, value)) == {type(dtype.type().item())}:
            array = np.array(value)
            if array.dtype == dtype:
                return array
        return np.frombuffer(b"".join(data for _, data in super().snapshot(value)), dtype)

    def columns(self, snapshots: Sequence[Any]) -> list[pa.Array]:
        rows = np.array(snapshots, self._item.dtype).reshape(-1, len(self.members))
        return [self._item.shaped(column.tobytes(), ()) for column in rows.T]

    def long_lists(self) -> Iterator[RecordLayout]:
        yield self

    @property
    def _item(self) -> Any:
        return self.members[0]


def _check_optional(key: str, optional: bool) -> None:
    if not optional:
        raise MisfitError("None, where the sample had none", key, "optional = true")


def _lists(lengths: Array, items: pa.Array) -> pa.Array:
    offsets = nesting.offsets_of(lengths)
    bounds = nesting.from_dense(pa.int64(), len(offsets), pa.py_buffer(offsets))
    return pa.LargeListArray.from_arrays(bounds, items)


def _with_nulls(present: pa.Array, snapshots: Sequence[Any]) -> pa.Array:
    if len(present) == len(snapshots):
        return present
    missing = np.array([each is None for each in snapshots])
    return nesting.take(present, pa.array(np.cumsum(~missing) - 1, mask=missing), compact=False)
