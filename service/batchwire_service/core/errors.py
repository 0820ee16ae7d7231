"""The server's errors. Each message is written for the user and names a remedy."""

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
    """A dataset's files cannot be served."""


class MalformedError(DataError):
    """A row of a file is malformed, and `on_error = "skip"` would leave it out."""


class CallError(DataError):
    """A stage has failed on some rows, which the message names."""


class RowError(DataError):
    """One row cannot be served. Only its table can say where it comes from."""

    def __init__(self, row: int, problem: str) -> None:
        super().__init__(row, problem)
        self.row, self.problem = row, problem

    def located(self, where: str) -> DataError:
        return CallError(f"{where}: {self.problem}")


class MovedError(BatchwireError):
    """A worker cannot map a cache entry, whose files have been deleted or replaced."""


class UnreachableError(DataError):
    """A dataset's store does not answer, which may be transient."""


class NotFoundError(BatchwireError):
    """There is no such dataset."""


class NotReadyError(BatchwireError):
    """The client should ask again later, or elsewhere."""


class StoppingError(NotReadyError):
    """The server is stopping."""

    def __init__(self) -> None:
        super().__init__("The server is stopping.")


class DisconnectedError(NotReadyError):
    """The connection that a Read's frames went to has ended, or its client broke the protocol."""

    def __init__(self) -> None:
        super().__init__("The connection for the frames was lost.")


class TicketError(BatchwireError):
    """A ticket names no connection of this server."""


class PreparingError(NotReadyError):
    """A dataset or selection is still being prepared."""

    def __init__(self, name: str, fraction: float) -> None:
        super().__init__(f"Dataset {name!r} is being prepared ({fraction:.0%}).")
        self.name = name
        self.fraction = fraction


class LimitError(BatchwireError):
    """A limit would be passed."""


class FullError(LimitError):
    """There is no room now, but there may be once other streams end."""


@contextlib.contextmanager
def file_errors(file: object) -> Iterator[None]:
    """Turns what a library raises on a damaged file into an error that names it."""
    try:
        yield
    except BatchwireError:
        raise
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        reason = " ".join(str(error).split()).rstrip(".")
        raise DataError(f"Cannot read {file}: {reason}. Replace or remove the file.") from error


def missing_extra(extra: str, setting: str) -> contextlib.AbstractContextManager[None]:
    return needs_extra(extra, f"The setting `{setting}`")


@contextlib.contextmanager
def needs_extra(extra: str, subject: str) -> Iterator[None]:
    """Turns a failed import into an error that says how to install what `subject` needs."""
    try:
        yield
    except ImportError as error:
        raise DataError(
            f"{subject} needs {error.name}. Install it on the server with "
            f"`pip install 'batchwire[{extra}]'`."
        ) from error
