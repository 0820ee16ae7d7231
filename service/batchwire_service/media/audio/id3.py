"""ID3 tags, which taggers put around files of any format."""

_V1_BYTES, _V2_HEADER_BYTES = 128, 10
_HAS_FOOTER = 0x10


def skip(data: memoryview, at: int) -> int:
    """The first place from `at` on where no tag begins. It lies past the end if a tag is cut."""
    while True:
        header = bytes(data[at : at + _V2_HEADER_BYTES])
        if header.startswith(b"TAG"):
            at += _V1_BYTES
        elif header.startswith(b"ID3") and len(header) == _V2_HEADER_BYTES:
            size = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(header[:5:-1]))
            at += size + _V2_HEADER_BYTES * (2 if header[5] & _HAS_FOOTER else 1)
        else:
            return at
