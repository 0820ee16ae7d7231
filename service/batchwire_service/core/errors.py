"""The server's errors. Each message is written for the user and names a remedy.

BatchwireError
|-- OptionError      a request or setting is wrong
|-- DataError        a dataset's files cannot be served
|   `-- UnreachableError    their store does not answer, which may pass
|-- NotFoundError    no such dataset
|-- NotReadyError    ask again later, or elsewhere
|   |-- StoppingError     the server is stopping
|   `-- PreparingError    the dataset or selection is being prepared
`-- LimitError       a limit would be passed
"""

import contextlib
import errno
import tarfile
import zipfile
import zlib
from collections.abc import Iterator

import cramjam
import pyarrow as pa

from batchwire_proto.errors import BatchwireError

_DAMAGE = (
    pa.ArrowException,
    OSError,
    EOFError,
    ValueError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    cramjam.DecompressionError,
)


class DataError(BatchwireError):
    pass


class UnreachableError(DataError):
    pass


class NotFoundError(BatchwireError):
    pass


class NotReadyError(BatchwireError):
    pass


class StoppingError(NotReadyError):
    def __init__(self) -> None:
        super().__init__("The server is stopping.")


class PreparingError(NotReadyError):
    def __init__(self, name: str, fraction: float) -> None:
        super().__init__(f"Dataset {name!r} is being prepared ({fraction:.0%}).")
        self.name = name
        self.fraction = fraction


class LimitError(BatchwireError):
    pass


@contextlib.contextmanager
def file_errors(file: object) -> Iterator[None]:
    """Turn what a library raises on a damaged file into an error that names it."""
    try:
        yield
    except BatchwireError:
        raise
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        reason = " ".join(str(error).split()).rstrip(".")
        raise DataError(f"Cannot read {file}: {reason}. Replace or remove the file.") from error


@contextlib.contextmanager
def missing_extra(extra: str, setting: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise DataError(
            f"The setting `{setting}` needs {error.name}. Install it on the server with "
            f"`pip install 'batchwire[{extra}]'`."
        ) from error
