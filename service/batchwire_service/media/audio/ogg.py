"""The framing of Ogg: numbered pages, each with a checksum and the time at which it ends.

A file that was remuxed or cut keeps the times of its source, which may be rounded or have gaps.
"""

import re
import struct
import zlib
from dataclasses import replace

from batchwire_service.media.audio.encoded import EncodedClip
from batchwire_service.media.errors import CONVERT, CUT_SHORT, DAMAGED, BadMediaError

MAGIC = re.compile(rb"OggS")

# The flags, the time, the stream, the page's number, its checksum and how many segments it has.
_PAGE = struct.Struct("<5xBqII4sB")
_CHECKSUM = slice(22, 26)
_FIRST, _LAST = 2, 4
_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))
_VORBIS = re.compile(rb"OggS.{24}\x01vorbis", re.DOTALL)
_OVERCOUNT = 2**40
# The checksums are right, so libsndfile does not refuse the file for damage.
_UNREADABLE = (
    "it is an Ogg file whose timestamps disagree with its samples, or whose codec is not Vorbis "
    f"or Opus; {CONVERT}"
)


def inspect(data: memoryview) -> EncodedClip:
    """Checks that the pages are whole, in order and of one stream.

    A live recording may lack the mark of its last page, so any whole page may end a file.
    """
    at = flags = latest = 0
    following: int | None = None
    while MAGIC.match(data, at):
        body = at + _PAGE.size
        if body > len(data):
            raise BadMediaError(CUT_SHORT)
        flags, time, stream, number, checksum, segments = _PAGE.unpack_from(data, at)
        end = body + segments + sum(data[body : body + segments])
        if end > len(data):
            raise BadMediaError(CUT_SHORT)
        if flags & _FIRST and at:
            raise BadMediaError("it holds several Ogg streams, of which only one could be read")
        if checksum != _checksum(data[at:end]) or following not in (None, number):
            raise BadMediaError(DAMAGED)
        at, following, latest = end, number + 1, time if time > 0 else latest
    if at < len(data) and (not flags & _LAST or MAGIC.search(data, at)):
        raise BadMediaError(DAMAGED if len(data) - at >= _PAGE.size else CUT_SHORT)
    encoded = EncodedClip(data[:at], is_timed=True, problem=_UNREADABLE)
    if not _VORBIS.match(data):
        return encoded
    # libsndfile stops at the last page's time. For Opus it refuses times that run behind the
    # samples. For Vorbis it does not, so an empty page with a much later time keeps it reading.
    fields = _LAST, (latest + _OVERCOUNT) % 2**63, stream, (number + 1) % 2**32, bytes(4), 0
    page = bytearray(b"OggS" + _PAGE.pack(*fields)[4:])
    page[_CHECKSUM] = _checksum(memoryview(page))
    return replace(encoded, tail=bytes(page), overcount=_OVERCOUNT)


def _checksum(page: memoryview) -> bytes:
    """A page's CRC, which is zlib's with the bits of each byte mirrored and no inversions."""
    blanked = bytearray(page)
    blanked[_CHECKSUM] = bytes(4)
    mirrored = zlib.crc32(blanked.translate(_MIRRORED), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return mirrored.to_bytes(4).translate(_MIRRORED)
