"""Opening a video file's bytes, and telling whether the file was cut short."""

import contextlib
from collections.abc import Iterator

import av
import pyarrow as pa
from av.video.stream import VideoStream

from batchwire_service.media.errors import BadMediaError

# A playlist would make FFmpeg open the files and URLs that it names. So only containers that hold
# their own packets are read, and no protocol is allowed.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpeg", "protocol_whitelist": "none"}
_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"skip", b"wide", b"sidx", b"uuid")
_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


@contextlib.contextmanager
def video_stream(file: memoryview) -> Iterator[VideoStream]:
    """Opens a file's first video stream. FFmpeg's errors in the block become `BadMediaError`."""
    if (stated := _stated_size(file)) > len(file):
        raise BadMediaError(f"it is cut short, to {len(file):,} of at least {stated:,} bytes")
    try:
        source = pa.BufferReader(pa.py_buffer(file))
        container = av.open(source, "r", container_options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError) as error:
        raise BadMediaError("it is no readable MP4, MOV, MKV, WebM, AVI or MPEG file") from error
    with container:
        cover = av.stream.Disposition.attached_pic
        stream = next((s for s in container.streams.video if not s.disposition & cover), None)
        if stream is None or stream.codec_context is None:
            raise BadMediaError("it has no video stream that FFmpeg can decode")
        try:
            yield stream
        except (av.FFmpegError, OSError) as error:
            raise BadMediaError(f"it is damaged: {error.strerror or error}") from error


def _stated_size(file: memoryview) -> int:
    """Where the container's outermost elements end. FFmpeg takes an early end for the real one."""
    at = 0
    while len(head := bytes(file[at : at + 16])) == 16 and (size := _element_size(head)):
        at += size
    return at


def _element_size(head: bytes) -> int:
    """The size of the element that starts so, or 0 if it is unknown, as in a live recording."""
    if head[:4] == b"RIFF":
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 2**32 - 1 else 8 + size
    if head[:4] in (_EBML, _SEGMENT):
        width = 9 - head[4].bit_length()
        unknown = 2 ** (7 * width) - 1
        size = int.from_bytes(head[4 : 4 + width]) & unknown
        return 0 if size == unknown else 4 + width + size
    if head[4:8] in _MP4_BOXES:
        size = int.from_bytes(head[:4])
        return int.from_bytes(head[8:]) if size == 1 else size
    return 0
