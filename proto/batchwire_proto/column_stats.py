"""Column statistics: facts, such as nulls and list lengths, that hold across a whole dataset.

The client picks keys, dtypes and ranks from these stats, never from the rows of one batch. They
travel as JSON in each top-level field's metadata, so they follow a column through `select` and
`slice` and are dropped with it when it is replaced.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal, Self

import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.tokens import LABELS, TOKENS

_KEY, _SAMPLE_RATE = b"batchwire", b"sample_rate"

# "bare" is a row that is one value, and "int_keys" a dict whose keys are integers.
Container = Literal["tuple", "namedtuple", "list", "int_keys", "bare"]
# The column of a bare row.
BARE_KEY = "value"


@dataclass(frozen=True)
class ColumnStats:
    """The statistics of a column, or of a list's items or a struct's field within a column.

    Attributes:
        nulls: Some value is null, or lies under a null struct or null fixed-size list.
        length: The length of every list that is not null, if they all have one.
        children: The stats of a list's items, a map's entries or a struct's fields.
        bfloat16: The uint16 values are the bits of bfloat16 numbers.
        classes: The int64 values are indices into this vocabulary.
        int64: The integers travel in a narrower type, and are delivered as int64.
        complex: The fixed-size bytes are complex numbers.
        member_of: The kind of container that held this column or field in a row from users' code,
            unless that was a dict with text keys.
        padding_token: These are the positions of packed rows. A row that is not full ends with
            this token, each time at position 0.
        fill: What the column's lists are padded with, and its nulls become, unless a user says
            otherwise. Only a whole column has one.
        pair: This is a column of the preference pairs that `tokenize.chat` makes. Grouping and
            `max_tokens` count it as twice the pair's longer side, as both are padded to that.
    """

    nulls: bool = False
    length: int | None = None
    children: tuple["ColumnStats", ...] = ()
    bfloat16: bool = False
    classes: tuple[Any, ...] | None = None
    int64: bool = False
    complex: bool = False
    member_of: Container | None = None
    padding_token: int | None = None
    fill: int | None = None
    pair: bool = False

    @classmethod
    def of(cls, field: pa.Field) -> Self | None:
        encoded = (field.metadata or {}).get(_KEY)
        return None if encoded is None else cls._from_json(json.loads(encoded))

    @classmethod
    def _from_json(cls, node: dict[str, Any]) -> Self:
        # A newer server may send stats that this client does not know.
        known = {name: node[name] for name in node.keys() & cls.__match_args__}
        known["children"] = tuple(map(cls._from_json, node.get("children", ())))
        if known.get("classes") is not None:
            known["classes"] = tuple(known["classes"])
        return cls(**known)

    def attach(self, field: pa.Field) -> pa.Field:
        node = asdict(self, dict_factory=_without_unset)
        return field.with_metadata({_KEY: json.dumps(node, separators=(",", ":"))})


def _without_unset(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Leaves out the later stats if unset, since schemas are part of caches and fingerprints."""
    unset = {"complex": False, "pair": False} | dict.fromkeys(
        ["member_of", "padding_token", "fill"]
    )
    return dict(item for item in items if item not in unset.items())


def stats_of(field: pa.Field) -> ColumnStats:
    """Like `ColumnStats.of`, but with the defaults for a field that has none."""
    return ColumnStats.of(field) or ColumnStats()


def sample_rate(field: pa.Field) -> int | None:
    """The sample rate of an audio column. Trainers read it too, so it has a key of its own."""
    return int((field.metadata or {}).get(_SAMPLE_RATE, 0)) or None


def with_sample_rate(field: pa.Field, rate: int | None) -> pa.Field:
    return field.with_metadata({**field.metadata, _SAMPLE_RATE: str(rate)}) if rate else field


def classes(schema: pa.Schema) -> dict[str, list[Any]]:
    """The vocabulary of each coded column."""
    found = ((field.name, stats_of(field).classes) for field in schema)
    return {name: list(values) for name, values in found if values is not None}


def recoding(old: pa.Schema, new: pa.Schema, columns: Iterable[str]) -> str:
    """The error if a class of one of these columns has another code in `new`. Otherwise empty."""
    before, after, pasted = classes(old), classes(new), {}
    for name in (name for name in columns if name in before and name in after):
        if after[name][: len(before[name])] != before[name]:
            pasted[name] = list(dict.fromkeys([*before[name], *after[name]]))
    if not pasted:
        return ""
    as_toml = partial(json.dumps, ensure_ascii=False)
    keys = (name if name.isascii() and name.isidentifier() else as_toml(name) for name in pasted)
    setting = ", ".join(
        f"{key} = {as_toml(own)}" for key, own in zip(keys, pasted.values(), strict=True)
    )
    return (
        f"The classes of column {', '.join(map(repr, pasted))} now have other codes than before. "
        f"To keep each class's code, give the dataset this setting: encode = {{ {setting} }}"
    )


def ragged(schema: pa.Schema) -> list[str]:
    """The list columns whose lengths vary, among which a loader finds the one to count.

    Those that `tokenize.chat` makes count as one, and lists of text only if there are no others.
    """
    found = {f.name: stats_of(f) for f in schema if nesting.is_list(f.type)}
    found = {name: stats for name, stats in found.items() if stats.length is None}
    if TOKENS in found and LABELS in found and found[LABELS].fill is not None:
        del found[LABELS]
    repeated = [name for name, stats in found.items() if stats.pair][1:]
    names = [name for name in found if name not in repeated]
    return [n for n in names if not nesting.is_text(schema.field(n).type.field(0).type)] or names


def observe(array: pa.Array) -> ColumnStats:
    """Works out the stats of a column from users' code. Only a fixed-size list counts as dense."""
    array = nesting.plain(array)
    children = []
    if nesting.is_list(array.type):
        children = [nesting.unnest(array)[1]]
    elif pa.types.is_struct(array.type):
        children = array.flatten()
    length = getattr(array.type, "list_size", None)
    return ColumnStats(array.null_count > 0, length, tuple(map(observe, children)))


def widened(schema: pa.Schema) -> pa.Schema:
    """Turns the schema on the wire into the one that users see, with narrowed lists as int64."""

    def widen(kind: pa.DataType, stats: ColumnStats) -> pa.DataType:
        if nesting.is_list(kind) and stats.children and stats.children[0].int64:
            return pa.list_(pa.int64(), getattr(kind, "list_size", -1))
        return kind

    return pa.schema(f.with_type(widen(f.type, stats_of(f))) for f in schema)
