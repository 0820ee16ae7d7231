"""The framing of MP3, and of MPEG's layers I and II: packets that each give their own size.

A first packet with a Xing tag may hold a count, and how much silence the encoder added. Without
one, libsndfile takes the first packet's size for that of all, and reads no more than that implies.
"""

import re
from array import array
from collections.abc import Iterator, MutableSequence, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from batchwire_service.media.audio import tags
from batchwire_service.media.audio.encoded import EncodedClip
from batchwire_service.media.errors import CUT_SHORT, DAMAGED, EMPTY, UNREADABLE, BadMediaError

_SYNC = re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]")
# Some taggers leave zeros before the first packet.
MAGIC = re.compile(rb"(\0*)" + _SYNC.pattern)

# By the header's two bits for the version.
_RATES = {3: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}
_LOW_KILOBITS = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
# A packet's frames and the bit rates, by the layer and whether the version is MPEG-1.
_LAYERS = {
    (1, True): (384, tuple(range(32, 449, 32))),
    (1, False): (384, (32, 48, 56, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256)),
    (2, True): (1152, (32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384)),
    (2, False): (1152, _LOW_KILOBITS),
    (3, True): (1152, (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)),
    (3, False): (576, _LOW_KILOBITS),
}
_LARGEST_PACKET = 2881
# The sound of a packet overlaps with those before it.
_WARM_UP_PACKETS = 3
# How the decoder rounds depends on the number of packets so far, modulo this.
_ROUNDING_PERIOD = 8


class _Form(NamedTuple):
    """What all packets of a clip share. With a free bit rate, a header gives only its padding."""

    rate: int
    frames: int
    is_mono: bool
    layer: int
    is_free: bool

    @property
    def side_bytes(self) -> int:
        """The size of the side information, which follows the header in layer III."""
        return ((32, 17) if self.frames == 1152 else (17, 9))[self.is_mono]


def _headers() -> Iterator[tuple[int, tuple[int, _Form]]]:
    """The first 26 bits of each valid header, with its packet's size and form."""
    for (version, rates), layer in product(_RATES.items(), (1, 2, 3)):
        (frames, kilobits), slot = _LAYERS[layer, version == 3], 4 if layer == 1 else 1
        for (index, rate), mode, (speed, bits) in product(
            enumerate(rates), range(4), enumerate((0, *kilobits))
        ):
            form = _Form(rate, frames, mode == 3, layer, not speed)
            for unchecked, padded, private in product((0, 1), repeat=3):
                second = 0xE0 | version << 3 | 4 - layer << 1 | unchecked
                third = speed << 4 | index << 2 | padded << 1 | private
                size = (125 * frames * bits // rate // slot + padded) * slot
                yield 0xFF << 18 | second << 10 | third << 2 | mode, (size, form)


_HEADERS = dict(_headers())


def inspect(data: memoryview) -> EncodedClip:
    """Walks the packets, and makes libsndfile read all of them."""
    data = data[len(found[1]) if (found := MAGIC.match(data)) else 0 :]
    if not (first := _packet(data, 0)):
        raise BadMediaError(UNREADABLE)
    size, form = first
    free = _free_size(data, form) - size if form.is_free else 0
    size += free
    starts, end = _walk(data, form, free)
    data, counted = data[:end], _xing_count(data[:size], form)
    if counted is not None:
        del starts[0]
        # Some encoders count the tag's own packet.
        if counted > len(starts) + 1:
            raise BadMediaError(CUT_SHORT)
    if not starts:
        raise BadMediaError(EMPTY)
    if counted == len(starts):
        whole, tag = EncodedClip(data), bytes(data[:size])
    else:
        # With no count to trust, the file is made to seem so long that no guess falls short.
        padding, frames = len(starts) * _LARGEST_PACKET, len(starts) * form.frames
        whole, tag = EncodedClip(data[starts[0] :], padding=padding, frames=frames), b""

    def shorten(frame: int) -> tuple[int, EncodedClip]:
        dropped, muted = _run_up(data, starts, frame // form.frames, form)
        if not dropped:
            return 0, whole
        # The tag stays, so that the encoder's silence is skipped alike. So does the file's size.
        rest = data[starts[dropped] - len(tag) :]
        padding = whole.padding + len(whole.data) - len(rest)
        return dropped * form.frames, EncodedClip(rest, tag + muted, padding=padding)

    return replace(whole, shorten=shorten)


def _free_size(data: memoryview, form: _Form) -> int:
    """The size of the first packet at a free bit rate, which is the distance to the second."""
    for found in _SYNC.finditer(data, 4 + form.side_bytes, _LARGEST_PACKET + 2):
        if (packet := _packet(data, found.start())) and packet[1] == form:
            return found.start()
    raise BadMediaError(UNREADABLE)


def _run_up(data: memoryview, starts: Sequence[int], packet: int, form: _Form) -> tuple[int, bytes]:
    """The packet from which to decode up to `packet`, and the bytes to show from its start on.

    A packet may keep its sound in the spare bytes of those before it. The first few lack theirs,
    which the decoder would complain of on stderr. They are muted, and only pass spare bytes on.
    """
    if form.layer != 3 or form.is_free:
        return 0, b""
    bits = 9 if form.frames == 1152 else 8
    first = heard = min(packet, len(starts) - 1) - _WARM_UP_PACKETS
    spare = 0
    while first > 0 and spare < 2**bits:
        first -= 1
        spare += len(_body(data, starts[first], form))
    first = max(0, first - 1) // _ROUNDING_PERIOD * _ROUNDING_PERIOD
    if not first:
        return 0, b""
    origin, spare = starts[first], 0
    shown = bytearray(data[origin : starts[heard]])
    for start in starts[first:heard]:
        body = _body(data, start, form)
        at, side = body.start - origin, form.side_bytes
        shown[at - side : at] = (min(spare, 2**bits - 1) << 8 * side - bits).to_bytes(side)
        if start == origin:
            # Where files were joined, it could be taken for a tag.
            shown[at : at + len(body)] = bytes(len(body))
        spare += len(body)
    return first, bytes(shown)


def _body(data: memoryview, start: int, form: _Form) -> range:
    """What follows a packet's header, any checksum, and its side information."""
    size, _ = _packet(data, start) or (0, form)
    checksum = 0 if data[start + 1] & 1 else 2
    return range(start + 4 + checksum + form.side_bytes, start + size)


def _packet(data: memoryview, at: int) -> tuple[int, _Form] | None:
    """The size and form of the packet at `at`, or None if no packet starts there."""
    return _HEADERS.get(int.from_bytes(data[at : at + 4]) >> 6)


def _walk(data: memoryview, form: _Form, free: int) -> tuple[MutableSequence[int], int]:
    """Where each packet starts, and where the last ends. Files that were joined are one clip.

    `free` is the size of an unpadded packet at a free bit rate, and otherwise 0.
    """
    starts, end = array("q"), 0
    while packet := _packet(data, end) or _packet(data, end := _past_tags(data, end)):
        if packet[1] != form:
            raise BadMediaError("its sample rate or its channels change on the way")
        starts.append(end)
        end += packet[0] + free
    if end > len(data) or (len(data) - end < 4 and 0xFF in data[end : end + 1]):
        raise BadMediaError(CUT_SHORT)
    # Anything may follow the last packet, such as a tag with a picture, but not more packets.
    if any(_resumes(data, found.start(), form) for found in _SYNC.finditer(data, end)):
        raise BadMediaError(DAMAGED)
    return starts, end


def _past_tags(data: memoryview, at: int) -> int:
    """The start of the packet that follows any tags at `at`, or `at` if none follows."""
    return after if _packet(data, after := tags.skip(data, at)) else at


def _resumes(data: memoryview, at: int, form: _Form) -> bool:
    """Whether the clip's packets go on at `at`.

    Chance makes one header, but not three in a row, nor some that lead just to the end.
    """
    for _ in range(3):
        if not (packet := _packet(data, at)) or packet[1] != form:
            return at == len(data)
        at += packet[0]
    return True


def _xing_count(packet: memoryview, form: _Form) -> int | None:
    """The packets that follow a Xing tag: 0 if it does not say, and None if there is no tag."""
    at = 4 + form.side_bytes
    if bytes(packet[at : at + 4]) not in (b"Xing", b"Info"):
        return None
    has_count = int.from_bytes(packet[at + 4 : at + 8]) & 1
    return int.from_bytes(packet[at + 8 : at + 12]) if has_count else 0
