"""Reading a token file's header, and refusing files that begin as another format does.

Raw tokens may begin with any bytes, so each mark here is long enough to rule out chance.
"""

import io
import math
import re
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from batchwire_service.core.errors import DataError
from batchwire_service.readers import numpy

HEAD_BYTES = 4096
AS_RAW = "To take all its bytes for tokens, set header = false and `dtype`."
# Megatron's codes, which fairseq and lit-gpt share. 6 and 7 are floats, and they differ on which.
DTYPE_CODES = {1: "u1", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 8: "u2", 9: "u4", 10: "u8"}


class TokenHeader(NamedTuple):
    """The layout of a token file: `size` bytes of header, and then this many `tokens`."""

    dtype: np.dtype[np.generic]
    size: int
    tokens: int


def _llm_c(version: int, dtype: str | None) -> Callable[[bytes], TokenHeader]:
    """Makes a parser of llm.c's header.

    That is 256 int32: the magic, the version, the count and, if `dtype` is None, a token's width.
    """

    def parse(start: bytes) -> TokenHeader:
        _, found, count, width = struct.unpack_from("<4i", start)
        _check_version(found, version)
        if not dtype and width not in (2, 4):
            raise ValueError(f"its header gives a token {width} bytes")
        return TokenHeader(np.dtype(dtype or f"<u{width}"), 1024, count)

    return parse


def _lit_gpt(start: bytes) -> TokenHeader:
    version, code, count = struct.unpack_from("<QBQ", start, 7)
    _check_version(version, 1)
    if code not in DTYPE_CODES:
        raise ValueError(f"its header has the type code {code}, which is no integer's")
    return TokenHeader(np.dtype(DTYPE_CODES[code]), 24, count)


def _numpy(start: bytes) -> TokenHeader:
    shape, fortran, dtype = numpy.header(stream := io.BytesIO(start))
    if dtype.kind not in "iu":
        raise ValueError(f'it holds {dtype}, which needs format = "npy" and no `pack`')
    if fortran:
        raise ValueError('its array is in Fortran order, which needs format = "npy" and no `pack`')
    return TokenHeader(dtype, stream.tell(), math.prod(shape))


def _check_version(found: int, known: int) -> None:
    if found != known:
        raise ValueError(f"its header has version {found}, and batchwire knows only {known}")


def _int32(*magics: int) -> bytes:
    """The pattern of any of these int32 magics, followed by an int32 version under 256."""
    return b"(%s).\0\0\0" % b"|".join(re.escape(struct.pack("<i", magic)) for magic in magics)


# Each writer's name, the pattern that its files begin with, and what reads its header.
_READ: tuple[tuple[str, bytes, Callable[[bytes], TokenHeader]], ...] = (
    ("llm.c", _int32(20240520), _llm_c(1, "<u2")),
    ("llm.c", _int32(20240801), _llm_c(7, "<u4")),
    ("NeMo Automodel", _int32(278895051), _llm_c(1, None)),
    ("lit-gpt", b"LITPKDS", _lit_gpt),
    ("NumPy", re.escape(numpy.MAGIC), _numpy),
)

_LEAVE = "Name only the token files, with a glob."
_SAVE = "If it holds tokens, load it yourself and save them with np.save."
_UNPACK = "Decompress it first."
# What a file is, the pattern that it begins with, and the remedy.
_REFUSED = (
    ("an llm.c evaluation file", _int32(20240522), _LEAVE),
    ("an llm.c model or its state", _int32(20240326, 20240327, 20240527, 20240803), _LEAVE),
    ("an llm.c tokenizer", _int32(20240328), _LEAVE),
    ("the index of a token file", rb"(MMID|TNT|HUFF)IDX\0\0", "Give the path of its .bin file."),
    ("a zip archive, as torch.save and np.savez write", rb"PK\x03\x04.\0", _SAVE),
    ("a file from torch.save", rb"\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20", _SAVE),
    ("a pickle", rb"\x80([\x04\x05]\x95.{3}\0{5}[^\0]|[\x02\x03]([]}]q\0|c[\w.]+\n\w+\n))", _SAVE),
    ("a Parquet file", rb"PAR1\x15", 'Set format = "parquet".'),
    ("an Arrow file", rb"ARROW1\0\0", 'Set format = "arrow".'),
    ("a safetensors file", rb'.{4}\0{4}\{"[^\0]{4}', 'Set format = "safetensors".'),
    ("a tar archive", rb".{257}ustar(\x0000|  \0)", "Unpack it first."),
    ("a GGUF model", rb"GGUF.\0\0\0", _LEAVE),
    ("an HDF5 file", rb"\x89HDF\r\n\x1a\n", _SAVE),
    ("a gzip file", rb"\x1f\x8b\x08[\0\x08].{4}[\0\x02\x04]", "Add .gz to its name."),
    ("a zstd file", rb"\x28\xb5\x2f\xfd", "Add .zst to its name."),
    ("an xz file", rb"\xfd7zXZ\0", _UNPACK),
    ("a bzip2 file", rb"BZh\d1AY&SY", _UNPACK),
    ("a Git LFS pointer", rb"version https://git-lfs", "Fetch the file with `git lfs pull`."),
)


def is_known(start: bytes) -> bool:
    """Whether a file begins with a header that `parse` reads."""
    return any(re.match(mark, start, re.DOTALL) for _, mark, _ in _READ)


def parse(start: bytes, size: int, file: object) -> TokenHeader | None:
    """The header in `start`, the first bytes of a file of `size` bytes. None means raw tokens."""
    for writer, mark, read in _READ:
        if re.match(mark, start, re.DOTALL):
            try:
                return read(start)
            except (ValueError, struct.error) as error:
                reason = "it is cut short" if isinstance(error, struct.error) else error
                raise DataError(
                    f"Cannot take tokens from the {writer} file {file}: {reason}. {AS_RAW}"
                ) from error
    for name, mark, remedy in _REFUSED:
        if re.match(mark, start, re.DOTALL):
            raise DataError(f"{file} is {name}, not tokens. {remedy} {AS_RAW}")
    if _is_litdata(start, size):
        raise DataError(f"{file} is a LitData chunk, not plain tokens. {_SAVE} {AS_RAW}")
    return None


def _is_litdata(start: bytes, size: int) -> bool:
    """Whether a file is a LitData chunk, which begins with a count and its items' offsets."""
    words = np.frombuffer(start, "<u4", len(start) // 4).astype(np.int64)
    if len(words) < 3 or not words[0] or words[1] != 4 * (words[0] + 2):
        return False
    offsets = words[1 : words[0] + 2]
    fits = offsets[-1] == size if len(offsets) > words[0] else offsets[-1] <= size
    return bool(fits and (np.diff(offsets) >= 0).all())
