"""Decoding a frame without Arrow, when an earlier one had the same layout.

An IPC message begins with metadata that gives the length and place of each buffer. If decoding one
frame gave nothing but views of its bytes, a frame with equal metadata has its values in the same
places.
"""

import struct

import numpy as np

from batchwire._convert.conversion import Conversion
from batchwire._convert.memory import Shape
from batchwire._convert.outputs import Decoded, Key
from batchwire._core.frames import Frame, MixedFrame, ReceivedFrame
from batchwire_proto.casts import DType

_View = tuple[Key, Shape, DType, int, DType]

# A stream of dense rows has only a few frame sizes.
_MAX_LAYOUTS = 16


class FrameDecoder:
    """Decodes the frames of one pass into views, by the quickest way that each allows."""

    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        self._layouts: dict[bytes, list[_View]] = {}
        # The frame of each route that is being read.
        self._current: dict[int, tuple[ReceivedFrame, Decoded]] = {}

    def __call__(self, frame: Frame) -> Decoded:
        if not isinstance(frame, MixedFrame):
            return self._received(frame)
        if frame.alike and self._conversion.dense:
            return self._mixed(frame)
        return self._conversion.decode(frame.batch())

    def _mixed(self, frame: MixedFrame) -> Decoded:
        """Scatters the routes' decoded rows, with no Arrow array in between."""
        parts, earlier, self._current = [], self._current, {}
        for route, received, start, stop in frame.pieces:
            known = earlier.pop(route, None)
            decoded = known[1] if known and known[0] is received else self._received(received)
            self._current[route] = received, decoded
            parts.append((decoded.dense, start, stop))
        mixed = Decoded()
        for index, (key, _, dtype) in enumerate(parts[0][0]):
            pieces = [dense[index][1][start:stop] for dense, start, stop in parts]
            mixed.dense.append((key, frame.scatter.numpy(pieces, dtype), dtype))
        return mixed

    def _received(self, frame: ReceivedFrame) -> Decoded:
        body = frame.body
        metadata = bytes(body[: 8 + struct.unpack_from("<i", body, 4)[0]])
        if layout := self._layouts.get(metadata):
            return Decoded(
                [(k, np.ndarray(shape, held, body, at), to) for k, shape, held, at, to in layout]
            )
        decoded = self._conversion.decode(frame.batch())
        if not decoded.objects and not decoded.ragged and len(self._layouts) < _MAX_LAYOUTS:
            self._layouts[metadata] = _layout(decoded, body)
        return decoded


def _layout(decoded: Decoded, body: memoryview) -> list[_View]:
    """Where each array lies in `body`. Empty if one is no view of it, or needs a checked cast."""
    start = np.frombuffer(body, np.uint8).ctypes.data
    views = []
    for key, array, dtype in decoded.dense:
        offset = array.ctypes.data - start
        if not (0 <= offset < len(body) and array.flags.c_contiguous):
            return []
        if not np.can_cast(array.dtype, dtype):
            return []
        views.append((key, array.shape, array.dtype, offset, dtype))
    return views
