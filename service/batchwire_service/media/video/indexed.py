"""A video as it is cached: its packets, and an index that finds those of any frame.

A change of this form needs a new number for `_JOURNAL` in `cache/volume.py`.
"""

import json
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Self, cast

import av
import numpy as np
from av.video.codeccontext import VideoCodecContext
from av.video.plane import VideoPlane
from numpy.typing import NDArray

from batchwire_proto.nesting import Indices
from batchwire_service.media.errors import BadMediaError
from batchwire_service.media.images.geometry import Size
from batchwire_service.media.images.orientation import Orientation

_WORD = 8


class Track(NamedTuple):
    """What a container says of its video, and a decoder cannot learn from the packets.

    Attributes:
        size: The stored size of the source's first frame. Crops are planned on it.
        coded_size: The size of the first frame in the packets.
        extradata: In hexadecimal.
        can_skip: The decoder can tell which packets no other frame depends on.
    """

    codec: str
    size: Size
    coded_size: Size
    orientation: Orientation
    colorspace: int
    color_range: int
    extradata: str = ""
    tag: str = ""
    bits: int = 0
    reorder_depth: int = 0
    can_skip: bool = False

    @property
    def upright_size(self) -> Size:
        return self.orientation.turned(self.size)

    def decoder(self) -> VideoCodecContext:
        """A new decoder. One that is used again would remember headers of other packets."""
        context = cast("VideoCodecContext", av.CodecContext.create(self.codec, "r"))
        context.thread_count, context.reorder_depth = 1, self.reorder_depth
        context.height, context.width = self.coded_size
        context.colorspace, context.color_range = self.colorspace, self.color_range
        context.extradata = bytes.fromhex(self.extradata) or None
        context.bits_per_coded_sample = self.bits
        if self.tag:
            context.codec_tag = self.tag
        return context


class IndexedVideo(NamedTuple):
    """A video's packets in decoding order, and its frames in the order in which they are shown.

    Attributes:
        offsets: Where each packet starts in `data`, and where the last one ends.
        keys: For each packet, whether the container calls it a key frame. Some decoders ask.
        packets: For each frame, the packet that it comes from.
        entries: For each frame, the packet at which decoding must start.
    """

    track: Track
    data: memoryview | bytearray
    offsets: Indices
    keys: Indices
    packets: Indices
    entries: Indices

    @classmethod
    def of(cls, cached: memoryview) -> Self:
        """Views what `packed` gave. Only its last few hundred bytes are read."""
        size, packets, frames = np.frombuffer(cached[-3 * _WORD :], "<i8").tolist()
        tables = np.frombuffer(cached, "<i8", 2 * packets + 1 + 2 * frames, size)
        fields = json.loads(bytes(cached[size + tables.nbytes : -3 * _WORD]))
        codec, source, coded, orientation, *rest = fields
        track = Track(codec, tuple(source), tuple(coded), Orientation(*orientation), *rest)
        offsets, keys = tables[: packets + 1], tables[packets + 1 : -2 * frames]
        return cls(track, cached.cast("B"), offsets, keys, *tables[-2 * frames :].reshape(2, -1))

    def packed(self) -> bytearray:
        """The bytes to cache. They are appended to `data` if it can grow, which saves a copy."""
        cached = self.data if isinstance(self.data, bytearray) else bytearray(self.data)
        counts = np.array([len(cached), len(self.offsets) - 1, len(self.packets)], "<i8")
        tables = self.offsets, self.keys, self.packets, self.entries
        cached += np.concatenate(tables, dtype="<i8").tobytes()
        cached += json.dumps(self.track).encode() + counts.tobytes()
        return cached

    def frames(self, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
        """Decodes the frames with these ascending numbers, and as few others as it can."""
        packets, entries = self.packets[numbers].tolist(), self.entries[numbers].tolist()
        jumps = [at for at in range(1, len(packets)) if entries[at] > packets[at - 1] + 1]
        for start, stop in pairwise([0, *jumps, len(packets)]):
            yield from self.decoded(entries[start], packets[start:stop])

    def decoded(self, entry: int, packets: Sequence[int]) -> Iterator[av.VideoFrame]:
        """Decodes from the packet `entry` on, until the frames of `packets` have come in turn."""
        decoder, wanted, given = self.track.decoder(), set(packets), 0
        try:
            for number in range(entry, len(self.offsets)):
                if self.track.can_skip:
                    decoder.skip_frame = "DEFAULT" if number in wanted else "NONREF"
                for frame in decoder.decode(self._packet(number)):
                    if frame.pts == packets[given]:
                        yield frame
                        if (given := given + 1) == len(packets):
                            return
                    elif frame.pts in wanted:
                        raise BadMediaError("its frames come in another order after a seek")
        except av.FFmpegError as error:
            raise BadMediaError(f"it is damaged: {error.strerror}") from error
        raise BadMediaError("a frame is missing after a seek")

    def _packet(self, number: int) -> "av.Packet[av.VideoStream] | None":
        """A packet whose time is its number. After the last comes None, which drains a decoder."""
        if number == len(self.offsets) - 1:
            return None
        start, stop = self.offsets[number : number + 2].tolist()
        # A copy, since a decoder needs zeros after the end.
        packet = cast("av.Packet[av.VideoStream]", av.Packet(stop - start))
        memoryview(packet)[:] = self.data[start:stop]
        packet.pts, packet.is_keyframe = number, bool(self.keys[number])
        return packet


def samples(plane: VideoPlane, depth: int = 1) -> NDArray[np.uint8]:
    """Views a plane as [H, W, depth] bytes, without the padding after each line."""
    lines = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)
    return lines[:, : plane.width * depth].reshape(plane.height, plane.width, depth)
