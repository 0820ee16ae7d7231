"""Decoding a frame without Arrow, when an earlier one had the same layout.

An IPC message begins with metadata that gives the length and place of each buffer. If decoding one
frame gave nothing but views of its bytes, a frame with equal metadata has its values in the same
places.
"""

import struct

import numpy as np

from batchwire._convert.dtypes import DType
from batchwire._convert.memory import Shape
from batchwire._convert.outputs import Decoded, Key
from batchwire._convert.plan import Plan
from batchwire._receive import Received

_View = tuple[Key, Shape, DType, int, DType]

# A stream of dense rows has only a few frame sizes.
_MOST_LAYOUTS = 16


class Decoder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._layouts: dict[bytes, list[_View]] = {}

    def __call__(self, frame: Received) -> Decoded:
        body = frame.body
        if body is None:
            return self._plan.decode(frame.batch())
        metadata = bytes(body[: 8 + struct.unpack_from("<i", body, 4)[0]])
        if layout := self._layouts.get(metadata):
            return Decoded(
                [
                    (key, np.ndarray(shape, held, body, at), to)
                    for key, shape, held, at, to in layout
                ]
            )
        decoded = self._plan.decode(frame.batch())
        if not decoded.objects and not decoded.ragged and len(self._layouts) < _MOST_LAYOUTS:
            self._layouts[metadata] = _layout(decoded, body)
        return decoded


def _layout(decoded: Decoded, body: memoryview) -> list[_View]:
    """Empty unless each array is a view of `body` whose cast, if any, needs no check."""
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
