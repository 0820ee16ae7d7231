"""Rewriting a JPEG with restart markers and the very same coefficients.

No wheel offers that, so this calls the libjpeg that Pillow is linked with.
"""

import ctypes
import functools
import logging
import queue
import threading
from ctypes import byref, c_size_t, c_uint, c_ulong, c_void_p
from typing import NamedTuple

from PIL import _imaging, features

log = logging.getLogger(__name__)

_ERRORS_BYTES = 168
# libjpeg's error handler must not return, so each fatal error costs a thread. After so many, no
# more files are rewritten in this process.
_MAX_FAILURES = 16

_Handler = ctypes.CFUNCTYPE(None, c_void_p)
_failures = 0


class _Structs(NamedTuple):
    """The layout of libjpeg's structs in one version of its interface, where longs have 64 bits."""

    version: int
    reader_bytes: int
    writer_bytes: int
    restart_interval_at: int


_STRUCTS = {"6.2": _Structs(62, 632, 520, 280), "8.0": _Structs(80, 656, 584, 316)}


@functools.cache
def _library() -> tuple[ctypes.CDLL, _Structs] | None:
    structs = _STRUCTS.get(features.version_codec("jpg") or "")
    if not structs or ctypes.sizeof(c_ulong) != 8:
        return None
    # A symbol is looked for in the libraries that a module needs too.
    library = ctypes.CDLL(_imaging.__file__)
    if not all(hasattr(library, name) for name in ("jpeg_read_coefficients", "jpeg_mem_dest")):
        return None
    library.jpeg_read_coefficients.restype = c_void_p
    return library, structs


def is_available() -> bool:
    return _library() is not None


def with_restarts(data: bytes, interval: int) -> bytes | None:
    """A sound JPEG as a baseline one with a marker every so many MCUs, and no metadata.

    None if libjpeg is not at hand or cannot write it.
    """
    if not (found := _library()) or _failures >= _MAX_FAILURES:
        return None
    result = queue.SimpleQueue[bytes | None]()
    arguments = *found, data, interval, result
    threading.Thread(target=_transcode, args=arguments, name="batchwire-jpeg", daemon=True).start()
    return result.get()


def _transcode(
    jpeg: ctypes.CDLL,
    structs: _Structs,
    data: bytes,
    interval: int,
    result: "queue.SimpleQueue[bytes | None]",
) -> None:
    """Does what `jpegtran -restart` does, and puts one value in `result`."""
    sizes = _ERRORS_BYTES, structs.reader_bytes, structs.writer_bytes
    errors, reader, writer = map(ctypes.create_string_buffer, sizes)
    written, size = c_void_p(), c_ulong()

    def finish(value: bytes | None) -> None:
        jpeg.jpeg_destroy(reader)
        jpeg.jpeg_destroy(writer)
        result.put(value)

    def fail(_: int) -> None:
        global _failures
        count = _failures = _failures + 1
        if count == _MAX_FAILURES:
            log.warning(
                "libjpeg has failed to cut %d JPEGs into tiles, so this process tiles no more. The "
                "rest are decoded whole, which is slower and gives the same pixels.",
                _MAX_FAILURES,
            )
        finish(None)
        threading.Event().wait()

    # The handlers of errors and of remarks begin their struct, which begins each of the two others.
    handlers = _Handler(fail), _Handler(lambda _: None)
    jpeg.jpeg_std_error(errors)
    members = (c_void_p * 2).from_buffer(errors)
    members[:] = [ctypes.cast(each, c_void_p).value for each in handlers]
    for struct in reader, writer:
        c_void_p.from_buffer(struct).value = ctypes.addressof(errors)
    jpeg.jpeg_CreateDecompress(reader, structs.version, c_size_t(len(reader)))
    jpeg.jpeg_CreateCompress(writer, structs.version, c_size_t(len(writer)))
    jpeg.jpeg_mem_src(reader, data, c_ulong(len(data)))
    jpeg.jpeg_read_header(reader, True)
    coefficients = c_void_p(jpeg.jpeg_read_coefficients(reader))
    jpeg.jpeg_copy_critical_parameters(reader, writer)
    c_uint.from_buffer(writer, structs.restart_interval_at).value = interval
    jpeg.jpeg_mem_dest(writer, byref(written), byref(size))
    jpeg.jpeg_write_coefficients(writer, coefficients)
    jpeg.jpeg_finish_compress(writer)
    rewritten = ctypes.string_at(written, size.value)
    jpeg.free(written)
    finish(rewritten)
