"""ID3 and APE tags, which taggers put around files of any format."""

import struct

_V1_BYTES, _V2_HEADER_BYTES = 128, 10
_HAS_FOOTER = 0x10
# An APE tag's header or footer: its name, the tag's size without the header, and flags.
_APE = struct.Struct("<8s4xI4xI8x")
_APE_HAS_HEADER, _APE_IS_HEADER = 1 << 31, 1 << 29


def skip(data: memoryview, at: int) -> int:
    """The first place from `at` on where no tag begins. It lies past the end if a tag is cut."""
    while True:
        header = bytes(data[at : at + _V2_HEADER_BYTES])
        if header.startswith(b"TAG"):
            at += _V1_BYTES
        elif header.startswith(b"ID3") and len(header) == _V2_HEADER_BYTES:
            size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(header[:5:-1]))
            at += size + _V2_HEADER_BYTES * (2 if header[5] & _HAS_FOOTER else 1)
        elif (ape := _ape(data[at : at + _APE.size])) and ape[1] & _APE_IS_HEADER:
            at += _APE.size + ape[0]
        else:
            return at


def without_trailing(data: memoryview) -> memoryview:
    """The file without any APE tag and ID3v1 tag at its end, which come in this order."""
    if bytes(data[-_V1_BYTES:]).startswith(b"TAG"):
        data = data[:-_V1_BYTES]
    if ape := _ape(data[-_APE.size :]):
        size, flags = ape
        data = data[: max(0, len(data) - size - (_APE.size if flags & _APE_HAS_HEADER else 0))]
    return data


def _ape(data: memoryview) -> tuple[int, int] | None:
    """The size and flags in an APE tag's header or footer, or None if `data` is neither."""
    name, size, flags = _APE.unpack(bytes(data).ljust(_APE.size))
    return (size, flags) if name == b"APETAGEX" else None
