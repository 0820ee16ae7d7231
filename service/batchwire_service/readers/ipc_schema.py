"""Finding a column in an Arrow schema that pyarrow refuses, from its FlatBuffers form.

The slots are the positions of the fields in Arrow's Message.fbs, File.fbs and Schema.fbs.
"""

import struct
from typing import NamedTuple

_MESSAGE_HEADER, _FOOTER_SCHEMA, _SCHEMA_FIELDS = 2, 1, 1
_NAME, _TYPE_TAG, _TYPE, _CHILDREN = 0, 2, 3, 5
_INT_TAG, _BIT_WIDTH = 2, 0


class FlatBuffersTable(NamedTuple):
    """One FlatBuffers table, at a position in a buffer."""

    data: bytes
    position: int

    def number(self, slot: int, layout: str) -> int:
        place = self._place(slot)
        return self._at(place, layout) if place else 0

    def table(self, slot: int) -> "FlatBuffersTable":
        return FlatBuffersTable(self.data, self._follow(self._place(slot)))

    def tables(self, slot: int) -> list["FlatBuffersTable"]:
        if not (place := self._place(slot)):
            return []
        start = self._follow(place)
        places = range(start + 4, start + 4 + 4 * self._at(start, "<I"), 4)
        return [FlatBuffersTable(self.data, self._follow(each)) for each in places]

    def text(self, slot: int) -> str:
        start = self._follow(self._place(slot))
        return self.data[start + 4 : start + 4 + self._at(start, "<I")].decode()

    def _place(self, slot: int) -> int:
        """The position of a field's value in the buffer, or 0 if the table lacks the field."""
        index, entry = self.position - self._at(self.position, "<i"), 4 + 2 * slot
        offset = self._at(index + entry, "<H") if entry < self._at(index, "<H") else 0
        return offset and self.position + offset

    def _follow(self, place: int) -> int:
        return place + self._at(place, "<I")

    def _at(self, place: int, layout: str) -> int:
        return int(struct.unpack_from(layout, self.data, place)[0])


def of_message(message: bytes) -> list[FlatBuffersTable]:
    """The fields in a schema message, which begins with a marker and its length."""
    return _root(message[8:]).table(_MESSAGE_HEADER).tables(_SCHEMA_FIELDS)


def of_footer(footer: bytes) -> list[FlatBuffersTable]:
    return _root(footer).table(_FOOTER_SCHEMA).tables(_SCHEMA_FIELDS)


def wide_integers(fields: list[FlatBuffersTable]) -> list[str]:
    """The columns that hold integers of over 64 bits, at any depth."""
    return [field.text(_NAME) for field in fields if _is_wide(field)]


def _is_wide(field: FlatBuffersTable) -> bool:
    if field.number(_TYPE_TAG, "B") == _INT_TAG:
        return field.table(_TYPE).number(_BIT_WIDTH, "<i") > 64
    return any(map(_is_wide, field.tables(_CHILDREN)))


def _root(data: bytes) -> FlatBuffersTable:
    return FlatBuffersTable(data, int.from_bytes(data[:4], "little"))
