"""Decoding a video file from its start, which defines its frames and finds its damage."""

from collections.abc import Callable, Iterator
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from batchwire_service.media.errors import BadMediaError
from batchwire_service.media.images.orientation import UPRIGHT, Orientation
from batchwire_service.media.video.indexed import Track

# A little more than 8K. A file of a few bytes can claim any size.
_MAX_PIXELS = 2**26


def scan(
    stream: VideoStream, on_packet: Callable[["av.Packet[VideoStream]"], None]
) -> Iterator[av.VideoFrame]:
    """Yields every frame that is shown, with the number of its packet as its `pts`.

    Times are of no use for that: AVI has none, and an edit list may repeat them.
    """
    decoder, packets, frames = stream.codec_context, 0, 0
    decoder.thread_count = 1
    # H.264 marks the frames that it has patched up, and would also fail on a sound open GOP.
    strict = {} if decoder.name == "h264" else {"err_detect": "explode"}
    decoder.options = {"max_pixels": str(_MAX_PIXELS), **strict}

    def numbered() -> Iterator["av.Packet[VideoStream] | None"]:
        nonlocal packets
        for packet in cast("InputContainer", stream.container).demux(stream):
            if packet.is_corrupt:
                raise BadMediaError(f"it is damaged near frame {frames:,}")
            if packet.size:
                on_packet(packet)
                packet.pts, packet.dts, packets = packets, None, packets + 1
                yield packet
        yield None

    for packet in numbered():
        for frame in decoder.decode(packet):
            if frame.is_corrupt:
                raise BadMediaError(f"it is damaged at frame {frames:,}")
            frames += 1
            yield frame
    if not frames:
        raise BadMediaError("it has no frames")


def track_of(stream: VideoStream, first: av.VideoFrame) -> Track:
    """Describes a stream, given its first frame. Raises unless that can become RGB."""
    try:
        first.reformat(format="rgba", threads=1)
    except OSError as error:
        raise BadMediaError("FFmpeg cannot turn its colours into RGB; convert it") from error
    decoder, size = stream.codec_context, (first.height, first.width)
    return Track(
        decoder.name,
        size,
        size,
        _orientation(first),
        first.colorspace,
        first.color_range,
        (decoder.extradata or b"").hex(),
        _tag(stream),
        decoder.bits_per_coded_sample,
    )


def _tag(stream: VideoStream) -> str:
    """The stream's FourCC, by which some decoders allow for the faults of an encoder."""
    try:
        return stream.codec_context.codec_tag
    except UnicodeDecodeError:
        return ""


def _orientation(frame: av.VideoFrame) -> Orientation:
    """The quarter turns and mirroring that are nearest to a frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return UPRIGHT
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32, 5).tolist()
    return Orientation(True, b < 0, c < 0) if abs(b) > abs(a) else Orientation(False, d < 0, a < 0)
