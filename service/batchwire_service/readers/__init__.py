"""One module for each file format, and the choice between them."""

from batchwire_service import sources
from batchwire_service.errors import DataError
from batchwire_service.readers.arrow import Arrow
from batchwire_service.readers.base import Reader
from batchwire_service.readers.parquet import Parquet
from batchwire_service.settings import DatasetSettings
from batchwire_service.sources import SourceFile

_BY_SUFFIX: dict[str, type[Reader]] = {
    **dict.fromkeys([".parquet", ".parq", ".pq"], Parquet),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], Arrow),
}
_BY_MAGIC: dict[bytes, type[Reader]] = {b"PAR1": Parquet, b"ARRO": Arrow, b"FEA1": Arrow}


def discover(settings: DatasetSettings) -> list[tuple[SourceFile, Reader]]:
    """The dataset's data files in row order, each with its reader."""
    found = [
        (file, reader(settings))
        for file in sources.find(settings.path)
        if (reader := _reader_of(file)) is not None
    ]
    if not found:
        raise DataError(
            f"{settings.path} holds no Parquet or Arrow data. "
            f"Give files that end in {', '.join(_BY_SUFFIX)}."
        )
    return found


def _reader_of(file: SourceFile) -> type[Reader] | None:
    if reader := _BY_SUFFIX.get(file.path.suffix.lower()):
        return reader
    if not file.size:
        return None
    try:
        with file.path.open("rb") as opened:
            return _BY_MAGIC.get(opened.read(4))
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from error
