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
from batchwire._interleave import Frame, Mixed
from batchwire._receive import Received
from batchwire_proto.nesting import Array, Indices

_View = tuple[Key, Shape, DType, int, DType]

# A stream of dense rows has only a few frame sizes.
_MOST_LAYOUTS = 16


class Decoder:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._layouts: dict[bytes, list[_View]] = {}
        # The frame of each of a mixture's sources that is being dealt.
        self._current: dict[int, tuple[Received, Decoded]] = {}

    def __call__(self, frame: Frame) -> Decoded:
        if not isinstance(frame, Mixed):
            return self._received(frame)
        return (
            self._mixed(frame)
            if frame.alike and self._plan.dense
            else self._plan.decode(frame.batch())
        )

    def _mixed(self, frame: Mixed) -> Decoded:
        """Deals the sources' decoded rows, with no Arrow array in between."""
        parts, done = [], 0
        for source, received, start, stop in frame.pieces:
            if source not in self._current or self._current[source][0] is not received:
                self._current[source] = received, self._received(received)
            places = frame.places[done : done + stop - start]
            parts.append((self._current[source][1].dense, start, stop, places))
            done += stop - start
        dense = []
        for index, (key, first, dtype) in enumerate(parts[0][0]):
            same = all(arrays[index][1].dtype == first.dtype for arrays, *_ in parts)
            dealt = np.empty((frame.rows, *first.shape[1:]), first.dtype if same else dtype)
            for arrays, start, stop, places in parts:
                _scatter(arrays[index][1][start:stop], dealt, places)
            dense.append((key, dealt, dtype))
        return Decoded(dense)

    def _received(self, frame: Received) -> Decoded:
        body = frame.body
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


def _scatter(rows: Array, into: Array, places: Indices) -> None:
    if rows.ndim > 1 and rows.size and rows.dtype == into.dtype and rows.flags.c_contiguous:
        # NumPy moves a row fastest as one opaque item.
        whole = np.dtype((np.void, rows.nbytes // len(rows)))
        rows, into = (
            np.frombuffer(rows.view(np.uint8), whole),
            np.frombuffer(into.view(np.uint8), whole),
        )
    into[places] = rows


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
