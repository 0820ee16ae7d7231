"""The framing of WAV and RF64: chunks, each with a name and a size."""

import re
import struct

from batchwire_service.media.audio.encoded import Encoded
from batchwire_service.media.audio.errors import CUT_SHORT, TOO_LONG, BadClipError

MAGIC = re.compile(rb"(RIFF|RIFX|RF64)....WAVE", re.DOTALL)

_CHUNK = struct.Struct("<4sI")
# A writer to a pipe cannot go back to fill the size in. It leaves 0, or about 2 or 4 GiB.
_OPEN_ENDED_FROM = 0x7FFF0000
_MPEG_CODECS = (b"\x50\0", b"\x55\0")
_NAME = re.compile(rb"[ -~]{4}")
_TRAILER = re.compile(rb"ID3|TAG|APETAGEX|\0*\Z")


def inspect(data: memoryview) -> Encoded:
    if bytes(data[:4]) == b"RIFX":
        raise BadClipError(
            "it is a big-endian WAV (RIFX); convert it, as with `sox FILE clip.flac`"
        )
    at, long_size, long_size_at = 12, None, 0
    while True:
        if at + _CHUNK.size > len(data):
            raise BadClipError(CUT_SHORT)
        name, size = _CHUNK.unpack_from(data, at)
        at += _CHUNK.size
        if name == b"data":
            break
        if name == b"ds64":
            long_size_at = at + 8
            long_size = int.from_bytes(data[long_size_at : long_size_at + 8], "little")
        if name == b"fmt " and data[at : at + 2] in _MPEG_CODECS:
            raise BadClipError("it is MP3 inside a WAV file, which does not give its length")
        at += size + size % 2
    size = size if long_size is None else long_size
    if at + size > len(data):
        if size < _OPEN_ENDED_FROM or long_size is not None:
            raise BadClipError(CUT_SHORT)
    elif not size and not _is_chunk(data, at):
        if long_size is None:
            return Encoded(data, head=bytes(data[: at - 4]) + b"\xff" * 4)
        rest = (len(data) - at).to_bytes(8, "little")
        return Encoded(data, head=bytes(data[:long_size_at]) + rest)
    # Not every writer adds the byte that makes a size even.
    elif not any(_ends_samples(data, at + size + pad) for pad in (0, size % 2)):
        raise BadClipError(TOO_LONG)
    return Encoded(data)


def _is_chunk(data: memoryview, at: int) -> bool:
    size = int.from_bytes(data[at + 4 : at + _CHUNK.size], "little")
    return bool(_NAME.match(data, at)) and at + _CHUNK.size + size <= len(data)


def _ends_samples(data: memoryview, at: int) -> bool:
    return len(data) - at < _CHUNK.size or _is_chunk(data, at) or bool(_TRAILER.match(data, at))
