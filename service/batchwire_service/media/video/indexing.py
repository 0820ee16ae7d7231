"""Indexing a video's own packets, and proving where decoding can start."""

from array import array
from collections.abc import Callable, Sequence

import av
import numpy as np
import xxhash

from batchwire_proto.nesting import Indices
from batchwire_service.media.errors import BadMediaError
from batchwire_service.media.video import containers, scanning
from batchwire_service.media.video.indexed import IndexedVideo, Track, samples


def indexed(file: memoryview, tick: Callable[[], None]) -> IndexedVideo:
    """Decodes a file from its start, and again from each key frame. `tick` may raise to stop."""
    data, offsets, keys = bytearray(), array("q", [0]), array("q")
    packets, hashes, shown = array("q"), array("Q"), 0

    def keep(packet: "av.Packet[av.VideoStream]") -> None:
        nonlocal shown
        tick()
        keys.append(packet.is_keyframe)
        shown += not packet.is_discard
        data.extend(memoryview(packet))
        offsets.append(len(data))

    with containers.video_stream(file) as stream:
        for frame in scanning.scan(stream, keep):
            if not packets:
                track = scanning.track_of(stream, frame)
            packets.append(-1 if frame.pts is None else frame.pts)
            hashes.append(_hash(frame))
        # If a frame takes two packets, as two fields may, the second must not be skipped.
        can_skip = shown == len(packets) and _marks_unused_frames(track)
        track = track._replace(reorder_depth=stream.codec_context.reorder_depth, can_skip=can_skip)
    entries = np.zeros(len(packets), np.int64)
    video = IndexedVideo(track, data, np.array(offsets), np.array(keys), np.array(packets), entries)
    _find_entries(video, hashes, tick)
    return video


def _find_entries(video: IndexedVideo, hashes: Sequence[int], tick: Callable[[], None]) -> None:
    """Gives each frame the last key packet from which it decodes as it does from the start.

    A container's word is not enough. A key frame may only begin a gradual refresh, or need headers
    that came earlier.
    """

    def is_exact(entry: int, start: int, stop: int) -> bool:
        stop += 1  # A clip may run on into the next GOP.
        frames = video.decoded(entry, video.packets[start:stop].tolist())
        try:
            for frame, expected in zip(frames, hashes[start:stop], strict=True):
                tick()
                if _hash(frame) != expected:
                    return False
        except BadMediaError:
            return False
        return True

    stop, keys = len(hashes), (np.flatnonzero(video.keys[1:]) + 1).tolist()
    for key, start in reversed(list(zip(keys, _first_frames(video.packets, keys), strict=True))):
        if start < stop and is_exact(key, start, stop):
            video.entries[start:stop], stop = key, start
    if stop and not is_exact(0, 0, stop):
        raise BadMediaError(
            "its packets give other frames outside their container; convert it to H.264, or set "
            'video.cache = "reencoded"'
        )


def _first_frames(packets: Indices, keys: Sequence[int]) -> list[int]:
    """The first frame that each key packet may serve: its own, or the next if that is not shown.

    The frames of an open GOP that are shown before the key frame need the GOP before.
    """
    own = {packet: frame for frame, packet in enumerate(packets.tolist())}
    following = np.maximum.accumulate(packets).searchsorted(keys).tolist()
    return [own.get(key, frame) for key, frame in zip(keys, following, strict=True)]


def _marks_unused_frames(track: Track) -> bool:
    """Whether no frame depends on one that is marked as no reference.

    In HEVC the mark holds only within a temporal layer, and the `hvcC` record counts those.
    """
    record = bytes.fromhex(track.extradata)
    has_one_layer = len(record) > 21 and record[0] == 1 and record[21] >> 3 & 7 == 1
    return track.codec == "h264" or (track.codec == "hevc" and has_one_layer)


def _hash(frame: av.VideoFrame) -> int:
    """Hashes a frame's colour tags and samples, without the padding after each line."""
    layout, tags = frame.format, (frame.format.name, frame.colorspace, frame.color_range)
    hasher = xxhash.xxh3_64(repr(tags).encode())
    for plane in frame.planes[: 1 if layout.has_palette else None]:
        bits = layout.components[0].bits if layout.is_planar else layout.padded_bits_per_pixel
        hasher.update(np.ascontiguousarray(samples(plane, (bits + 7) // 8)).data)
    return hasher.intdigest()
