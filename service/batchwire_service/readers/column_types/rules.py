"""How each special column type is converted, or why it is refused."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_service.core.errors import DataError
from batchwire_service.readers import evidence
from batchwire_service.readers.base import Context, SchemaRevisedError
from batchwire_service.readers.column_types import int96, packed, stored, tensors
from batchwire_service.readers.column_types.stored import Node, Path, TypeConversion
from batchwire_service.storage.base import SourceFile

log = logging.getLogger(__name__)

LEAVE_OUT = "leave it out with the dataset setting `columns`"


class Rules:
    """Chooses the conversion of each `Node`, by the settings and the same node in other files."""

    def __init__(
        self, context: Context, units: dict[Path, str], nodes: list[tuple[Node, SourceFile]]
    ) -> None:
        self._context = context
        self._units = units
        self._peers: dict[Path, list[tuple[Node, SourceFile]]] = {}
        for node, file in nodes:
            self._peers.setdefault(node.path, []).append((node, file))
        self._by_name: dict[str, Callable[[Node, SourceFile], TypeConversion | None]] = {
            stored.INT96: self._int96,
            stored.INTERVAL: self._interval,
            stored.VARIANT: self._variant,
            "arrow.fixed_shape_tensor": self._arrow_tensor,
            "arrow.opaque": self._opaque,
            "pandas.period": self._period,
        }

    def conversion(self, node: Node, file: SourceFile) -> TypeConversion | None:
        rule = self._tensor if tensors.is_tensor(node) else self._by_name.get(node.name)
        return rule(node, file) if rule else None

    def _int96(self, node: Node, file: SourceFile) -> TypeConversion:
        declared = getattr(self._context.declared_type(node.path[0]), "unit", "ns")
        own = self._units.get(node.path, "ns" if declared == "ns" else "us")
        unit = self._context.decide(_coarsest, f"the unit that column {node.path} needs", [own])
        kind = pa.timestamp(unit, getattr(nesting.plain_type(node.type), "tz", None))
        return TypeConversion(kind, partial(self._timestamps, node, kind))

    def _timestamps(self, node: Node, kind: pa.TimestampType, array: pa.Array) -> pa.Array:
        try:
            return int96.timestamps(array, kind)
        except int96.TooPreciseError as time:
            raise pa.ArrowInvalid(
                f"{time} has more digits than {kind}, which its range of dates or `types` asks "
                "for. Write it again with its times rounded"
            ) from None
        except int96.OutOfRangeError as day:
            problem = f"{day} is outside the range of {kind}"
        if self._context.settings.mode == "stream":
            remedy = "Leave `mode` out"
            if kind.unit == "ns" and not any(node.path[1:]):
                remedy = f'Set types = {{ {self._key(node)} = "timestamp[us]" }}'
            raise pa.ArrowInvalid(
                f'{problem}, and mode = "stream" cannot choose a unit from the rows. {remedy}'
            )
        units = list(int96.UNITS)
        self._units[node.path] = unit = units[units.index(kind.unit) + 1]
        log.info("Column %r is read as timestamp[%s], since %s.", node.label, unit, problem)
        raise SchemaRevisedError

    def _interval(self, node: Node, file: SourceFile) -> TypeConversion | None:
        return None if self._wants_bytes(node) else packed.INTERVALS

    def _variant(self, node: Node, file: SourceFile) -> None:
        raise DataError(
            f"Column {node.label!r} in {file} is a variant, which has no tensor form. "
            f"Write it as JSON or as a struct, or {LEAVE_OUT}."
        )

    def _opaque(self, node: Node, file: SourceFile) -> TypeConversion | None:
        if node.type.vendor_name != "DuckDB" or self._wants_bytes(node):
            return None
        name = node.type.type_name
        if name in packed.DUCKDB and node.type.storage_type == pa.binary(16):
            return packed.DUCKDB[name]
        raise DataError(
            f"Column {node.label!r} in {file} holds DuckDB's own encoding of {name.upper()}. "
            f"Cast it to VARCHAR and write it again, or {LEAVE_OUT}."
        )

    def _period(self, node: Node, file: SourceFile) -> None:
        """Refuses a column of pandas' periods whose files differ in frequency."""
        first, where = self._peers[node.path][0]
        if first.name == node.name and first.parameters != node.parameters:
            raise DataError(
                f"Column {node.label!r} counts periods of one length in {where} and of another in "
                f"{file}. Write both with `to_timestamp()`, or {LEAVE_OUT}."
            )
        own = [node.parameters.decode(errors="replace")]
        if self._context.decide(evidence.are_several, f"the periods of column {node.path}", own):
            raise DataError(
                f"Column {node.label!r} counts periods of one length in {file} and of another in "
                f"other files. Write all with `to_timestamp()`, or {LEAVE_OUT}."
            )

    def _tensor(self, node: Node, file: SourceFile) -> TypeConversion | None:
        if self._shape(node) is not None:
            return None
        peers = [peer for peer, _ in self._peers[node.path] if tensors.is_tensor(peer)]
        shapes = (repr(_shape_or_none(peer)) for peer in peers)
        varies = self._context.decide(evidence.are_several, f"the shape of {node.path}", shapes)
        try:
            return tensors.conversion(node, not varies)
        except ValueError:
            raise DataError(
                f"Column {node.label!r} in {file} is a {node.name} whose shape cannot be read. "
                f"Give it with the dataset setting `shape`, or serve the column as it is stored "
                f"with shape = {{ {self._key(node)} = [] }}."
            ) from None

    def _arrow_tensor(self, node: Node, file: SourceFile) -> TypeConversion | None:
        return TypeConversion(nesting.plain_type(node.type)) if self._shape(node) == [] else None

    def _shape(self, node: Node) -> list[int] | None:
        return self._context.setting_of(node.path[0], self._context.settings.shape)

    def _wants_bytes(self, node: Node) -> bool:
        declared = self._context.declared_type(node.path[0])
        return declared is not None and nesting.is_bytes(declared)

    def _key(self, node: Node) -> str:
        """The served name of a node's column, written as a TOML key for a remedy."""
        name = self._context.served(node.path[0])
        return name if name.isascii() and name.isidentifier() else f'"{name}"'


@evidence.rule
def _coarsest(units: Sequence[str]) -> str:
    return max(units, key=list(int96.UNITS).index, default="ns")


def _shape_or_none(node: Node) -> object:
    try:
        return tensors.shape(node)
    except ValueError:
        return None
