"""The framing of Ogg: numbered pages, each with a checksum and the time at which it ends."""

import re
import struct
import zlib

from batchwire_service.media.audio.encoded import Encoded
from batchwire_service.media.audio.errors import CUT_SHORT, DAMAGED, BadClipError

MAGIC = re.compile(rb"OggS")

# The flags, the time, the stream, the page's number, its checksum and how many segments it has.
_PAGE = struct.Struct("<5xBqII4sB")
_CHECKSUM = slice(22, 26)
_FIRST, _LAST = 2, 4
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def inspect(data: memoryview) -> Encoded:
    """A live recording may lack the mark of its last page, so any whole page may end a file."""
    at = flags = 0
    following: int | None = None
    times: list[int] = []
    while MAGIC.match(data, at):
        body = at + _PAGE.size
        if body > len(data):
            raise BadClipError(CUT_SHORT)
        flags, time, _, number, checksum, segments = _PAGE.unpack_from(data, at)
        end = body + segments + sum(data[body : body + segments])
        if end > len(data):
            raise BadClipError(CUT_SHORT)
        if flags & _FIRST and at:
            raise BadClipError("it holds several Ogg streams, of which only one could be read")
        if checksum != _checksum(data[at:end]) or following not in (None, number):
            raise BadClipError(DAMAGED)
        if time > 0:
            times.append(time)
        at, following = end, number + 1
    if at < len(data) and (not flags & _LAST or MAGIC.search(data, at)):
        raise BadClipError(DAMAGED if len(data) - at >= _PAGE.size else CUT_SHORT)
    # libsndfile misplaces a seek into the last page of Vorbis. Opus counts its time at 48 kHz
    # whatever the rate, which can only make this limit later, and it has no such fault.
    latest = max(0, times[-3] - times[0]) if len(times) > 2 else 0
    return Encoded(data[:at], seek_before=lambda frame: min(frame, latest))


def _checksum(page: memoryview) -> bytes:
    """Ogg's CRC is zlib's with the bits of each byte mirrored, and with no inversions."""
    blanked = bytearray(page)
    blanked[_CHECKSUM] = bytes(4)
    mirrored = zlib.crc32(blanked.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return mirrored.to_bytes(4).translate(_MIRRORED)
