"""The index files that say where each document of a token file ends."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np

from batchwire_proto.nesting import Array
from batchwire_service.core.errors import DataError
from batchwire_service.readers import spool
from batchwire_service.readers.base import Context
from batchwire_service.readers.token_headers import DTYPE_CODES
from batchwire_service.storage.base import SourceFile

_MAGIC = b"MMIDIDX\0\0"
_UNREAD = {
    b"TNTIDX\0\0": "a 'lazy' or 'cached' index of fairseq or Megatron",
    b"HUFFIDX\0\0": "the index of Huffman-coded fairseq data",
}
_AT_ONCE = 2**17


class Index(ABC):
    """The index of one token file. Making one reads only a few of its bytes.

    Attributes:
        tokens: The number of tokens that the token file must hold.
    """

    dtype: np.dtype[np.generic]
    tokens: int

    def __init__(self, file: SourceFile, data: SourceFile) -> None:
        self.file = file
        self._data = data

    def ends(self, context: Context) -> Iterator[Array]:
        """The position in tokens of each document's end, in blocks, checked to be in order."""
        # A store's file is mapped only if it is one of the dataset's own, so this is copied.
        with self.file.open() as opened:
            content = memoryview(spool.spooled(opened, context))
        last = 0
        for ends in self._ends(content):
            if (np.diff(ends, prepend=last) < 0).any():
                raise self._error("is damaged: its documents are out of order")
            last = ends[-1]
            yield ends

    @abstractmethod
    def _ends(self, content: memoryview) -> Iterator[Array]:
        """Reads the ends from the index. No block is empty, and the last end is `tokens`."""

    def _number(self, code: str, at: int) -> int:
        return int(struct.unpack(code, self.file.read([(at, struct.calcsize(code))])[0])[0])

    def _error(self, problem: str) -> DataError:
        return DataError(
            f"{self.file} {problem}. Write it again, or read {self._data.relative} as raw tokens "
            "with header = false and `dtype`."
        )


class Megatron(Index):
    """An `.idx` file of Megatron, or of fairseq, whose every sequence is a document.

    After the magic come the version, a type code, the number of sequences and (not in fairseq) of
    document bounds. Then each sequence's length, each one's place in bytes, and the bounds.
    """

    def __init__(self, file: SourceFile, data: SourceFile) -> None:
        super().__init__(file, data)
        start = file.head(34)
        for magic, name in _UNREAD.items():
            if start.startswith(magic):
                raise DataError(
                    f"{file} is {name}, which batchwire does not read. Write the data again with "
                    "--dataset-impl mmap. To take all the bytes of "
                    f"{data.relative} for tokens, set header = false and `dtype`."
                )
        version, code, count, bounds = struct.unpack("<9xQBQQ", start.ljust(34, b"\0"))
        self._start, self._count, self._bounds = 34, count, bounds
        if file.size == 26 + 12 * count:
            self._start, self._bounds = 26, 0
        elif count and file.size == 34 + 13 * count + 8 * bounds:
            raise self._error("is multimodal, so not all of its sequences are text")
        elif file.size != 34 + 12 * count + 8 * bounds:
            raise self._error(f"is cut short or damaged: its size does not fit {count:,} sequences")
        if version != 1:
            raise self._error(f"has version {version}, and batchwire knows only 1")
        if code not in DTYPE_CODES:
            raise self._error(f"has the type code {code}, which is no integer's")
        self.dtype, self.tokens = np.dtype(DTYPE_CODES[code]), 0
        if count:
            place = self._number("<q", self._start + 12 * count - 8)
            length = self._number("<i", self._start + 4 * count - 4)
            self.tokens = place // self.dtype.itemsize + length

    @staticmethod
    def is_one(file: SourceFile) -> bool:
        """Whether a file is such an index, since other formats are named `.idx` too."""
        return file.head(len(_MAGIC)).startswith((_MAGIC, *_UNREAD))

    def _ends(self, content: memoryview) -> Iterator[Array]:
        count, width = self._count, self.dtype.itemsize
        lengths = np.frombuffer(content, "<i4", count, self._start)
        places = np.frombuffer(content, "<i8", count, self._start + 4 * count)
        bounds = np.frombuffer(content, "<i8", self._bounds, self._start + 12 * count)
        total = 0
        for at in range(0, count, _AT_ONCE):
            own = lengths[at : at + _AT_ONCE].astype(np.int64)
            ends = total + own.cumsum()
            if (places[at : at + _AT_ONCE] != (ends - own) * width).any() or own.min() < 0:
                raise self._error("is damaged: its sequences do not follow one another")
            total = int(ends[-1])

        def before(sequences: Array) -> Array:
            if sequences.min() < 0 or sequences.max() > count:
                raise self._error("is damaged: a document has sequences that do not exist")
            ends = np.full(len(sequences), total, np.int64)
            ends[sequences < count] = places[sequences[sequences < count]] // width
            return ends

        if len(bounds) and bounds[0]:
            raise self._error("is damaged: its first sequence is in no document")
        for at in range(1, len(bounds), _AT_ONCE):
            yield before(bounds[at : at + _AT_ONCE])
        # Megatron trains on sequences that no document claims, so each of those is one.
        for at in range(int(bounds[-1]) + 1 if len(bounds) else 1, count + 1, _AT_ONCE):
            yield before(np.arange(at, min(at + _AT_ONCE, count + 1)))


class Datatrove(Index):
    """A `.ds.index` file: the end of each document as a uint64. The sizes give a token's width."""

    def __init__(self, file: SourceFile, data: SourceFile) -> None:
        super().__init__(file, data)
        self.tokens = self._number("<Q", file.size - 8) if file.size >= 8 else 0
        if file.size % 8 or data.size not in (2 * self.tokens, 4 * self.tokens):
            raise self._error(f"does not fit the size of {data.relative}, so one is cut short")
        self.dtype = np.dtype("<u2" if data.size == 2 * self.tokens else "<u4")

    def _ends(self, content: memoryview) -> Iterator[Array]:
        ends = np.frombuffer(content, "<i8")
        return (ends[at : at + _AT_ONCE] for at in range(0, len(ends), _AT_ONCE))
