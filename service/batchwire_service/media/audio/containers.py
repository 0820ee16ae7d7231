"""Files whose header says how many samples follow: WAV, AIFF, CAF, AU, NIST SPHERE and the like.

libsndfile does not hold a file to its header, so the header's one number is read here.
"""

import re
from typing import Literal, NamedTuple

from batchwire_service.media.audio import mp3, tags
from batchwire_service.media.audio.encoded import EncodedClip
from batchwire_service.media.errors import CUT_SHORT, TOO_LONG, BadMediaError


class _Chunks(NamedTuple):
    """The layout of a container that is a series of chunks, each a name, a size and a body.

    Attributes:
        first: Where the first chunk starts.
        sound: The names that the chunk of samples may have.
        lead: The bytes that this chunk's size counts before the first sample.
        counted: The bytes of its own name and size that each chunk's size counts.
        spare: How many stray bytes may follow the samples.
        is_trimmed: What follows the samples is hidden from libsndfile, which would decode it.
    """

    order: Literal["big", "little"]
    first: int = 12
    sound: tuple[bytes, ...] = (b"data",)
    name_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    lead: int = 0
    counted: int = 0
    spare: int = 7
    is_trimmed: bool = False

    def read(self, data: memoryview, at: int) -> tuple[bytes, int, int]:
        """The name of the chunk at `at`, where its body starts, and the body's size."""
        body = at + self.name_bytes + self.size_bytes
        size = int.from_bytes(data[at + self.name_bytes : body], self.order) - self.counted
        return bytes(data[at : at + min(4, self.name_bytes)]), body, max(0, size)

    def is_chunk(self, data: memoryview, at: int) -> bool:
        name, body, size = self.read(data, at)
        return bool(_NAME.match(name)) and body + size <= len(data)


def _pattern(text: bytes) -> re.Pattern[bytes]:
    return re.compile(text, re.DOTALL)


_CHUNKED = {
    _pattern(rb"(RIFF|RF64)....WAVE"): _Chunks("little"),
    _pattern(rb"RIFX....WAVE"): _Chunks("big"),
    _pattern(rb"FORM....AIF[FC]"): _Chunks("big", sound=(b"SSND",), lead=8),
    _pattern(rb"FORM....(8SVX|16SV)"): _Chunks("big", sound=(b"BODY",), is_trimmed=True),
    _pattern(rb"caff"): _Chunks("big", 8, size_bytes=8, alignment=1, lead=4),
    # Wave64
    _pattern(rb"riff"): _Chunks(
        "little", 40, name_bytes=16, size_bytes=8, alignment=8, counted=24, is_trimmed=True
    ),
    # sox gives the samples of a VOC a size that is eight bytes short.
    _pattern(rb"Creative"): _Chunks(
        "little", 26, (b"\1", b"\x09"), name_bytes=1, size_bytes=3, alignment=1, spare=9
    ),
}
# Headers that count frames. The group's name says how the number is written.
_COUNTED = [
    _pattern(rb"NIST_1A\n[^\0]{,4096}?\nsample_count -i (?P<text>\d{1,18})"),
    _pattern(rb"2BIT.{22}(?P<big>.{4})"),  # AVR
    _pattern(rb"ALawSoundFile.{5}(?P<big>.{4})"),  # Psion
    _pattern(rb"\x01\x04.{28}(?P<little>.{4})"),  # Akai MPC 2000
    _pattern(rb"\0{4}\x01.{15}samplerate.{17}(?P<little>.{4})"),  # MATLAB 4
    _pattern(rb"\0\0\x03\xe8.{16}samplerate.{17}(?P<big>.{4})"),
    _pattern(rb"MATLAB 5.{118}IM.{,160}\x05\0{3}\x08\0{3}.{4}(?P<little>.{4})"),
    _pattern(rb"MATLAB 5.{118}MI.{,160}\0{3}\x05\0{3}\x08.{4}(?P<big>.{4})"),
]
_MPEG_CODECS = (0x50, 0x55)
_NAME = re.compile(rb"[ -~]{4}")
_TRAILER = re.compile(rb"ID3|TAG|APETAGEX|\0*\Z")
# A writer may take its header's size off a placeholder, or round it to whole frames.
_SLACK = 4096


def inspect(data: memoryview) -> EncodedClip:
    """Checks a file against its header. One with no length in a known place is passed as it is."""
    for magic, chunks in _CHUNKED.items():
        if magic.match(data):
            return _inspect_chunks(data, chunks)
    start = bytes(data[:4])
    if start in (b".snd", b"dns."):
        order: Literal["big", "little"] = "big" if start == b".snd" else "little"
        return _inspect_span(
            data, _Chunks(order, is_trimmed=True), int.from_bytes(data[4:8], order), 8
        )
    if start == b"Exte":  # FastTracker's XI
        return _inspect_span(data, _Chunks("little"), 338, 298)
    if start.startswith(b"\xf0\x7e") and len(data) < _midi_dump_bytes(data):
        raise BadMediaError(CUT_SHORT)
    return EncodedClip(data, frames=_counted_frames(data) or None)


def _inspect_chunks(data: memoryview, chunks: _Chunks) -> EncodedClip:
    at, long_size_at, is_mpeg = chunks.first, 0, False
    while True:
        name, body, size = chunks.read(data, at)
        if body > len(data):
            raise BadMediaError(CUT_SHORT)
        if name in chunks.sound:
            break
        if name == b"ds64":  # RF64 keeps the samples' size here, in eight bytes.
            long_size_at = body + 8
        if name == b"fmt ":
            is_mpeg = int.from_bytes(data[body : body + 2], chunks.order) in _MPEG_CODECS
        at = body + size + -size % chunks.alignment
    if long_size_at:
        encoded = _inspect_span(data, chunks, body, long_size_at, 8)
    else:
        encoded = _inspect_span(data, chunks, body, body - chunks.size_bytes)
    return mp3.inspect(encoded.data[body:]) if is_mpeg else encoded


def _inspect_span(
    data: memoryview, chunks: _Chunks, start: int, size_at: int, size_bytes: int = 0
) -> EncodedClip:
    """Checks the samples from `start` on against the size that is written at `size_at`."""
    width = size_bytes or chunks.size_bytes
    size = int.from_bytes(data[size_at : size_at + width], chunks.order) - chunks.counted
    end = start + size
    if start > len(data) or (end > len(data) and not _is_placeholder(size, width)):
        raise BadMediaError(CUT_SHORT)
    if end > len(data) or (size <= chunks.lead and not chunks.is_chunk(data, end)):
        if data[start + chunks.lead :][:4] == data[:4]:
            raise BadMediaError(
                "its header recurs among its samples; write it again, not to a pipe"
            )
        data = tags.without_trailing(data)
        size = min(max(0, len(data) - start) + chunks.counted, 256**width - 1)
        return EncodedClip(data, head=bytes(data[:size_at]) + size.to_bytes(width, chunks.order))
    # Not every writer adds the padding that aligns the next chunk.
    ends = end, end + -size % chunks.alignment
    if not any(_ends_samples(data, chunks, at) for at in ends):
        raise BadMediaError(f"{TOO_LONG}; convert it, as with `sox --ignore-length FILE clip.flac`")
    return EncodedClip(data[:end] if chunks.is_trimmed else data)


def _is_placeholder(size: int, width: int) -> bool:
    """Whether a size of `width` bytes is one that a writer to a pipe leaves for "unknown".

    Those are the largest signed number or more, sox's 0x7F000000, and whole gigabytes.
    """
    size += _SLACK
    is_round = any(size >= unit and size % unit <= 2 * _SLACK for unit in (10**9, 2**30))
    return is_round or size >= 0x7F << 8 * (width - 1)


def _ends_samples(data: memoryview, chunks: _Chunks, at: int) -> bool:
    return (
        len(data) - at <= chunks.spare
        or chunks.is_chunk(data, at)
        or bool(_TRAILER.match(data, at))
    )


def _counted_frames(data: memoryview) -> int:
    """The frames that the header counts, or 0."""
    for header in _COUNTED:
        if found := header.match(data):
            if found.lastgroup == "text":
                return int(found[1])
            return int.from_bytes(found[1], "big" if found.lastgroup == "big" else "little")
    return 0


def _midi_dump_bytes(data: memoryview) -> int:
    """The size of a MIDI sample dump, whose packets each hold 120 bytes of seven bits."""
    frames = sum(byte << 7 * place for place, byte in enumerate(data[10:13]))
    sample_bytes = -(-int.from_bytes(data[6:7]) // 7)
    return 21 + 127 * -(-frames * sample_bytes // 120)
