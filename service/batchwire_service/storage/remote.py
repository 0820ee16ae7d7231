"""`Remote`: the requests made of a `pyarrow.fs` filesystem, and the translation of their errors.

A method makes one attempt, and its caller retries. Only `children` and `target`, which may take
many requests, retry by themselves.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.fs

from batchwire_service.core.errors import DataError
from batchwire_service.storage.base import NoSuchPathError
from batchwire_service.storage.retries import Retries


class Opened(NamedTuple):
    """An open object, with the size, time and ETag that identify its version."""

    handle: pa.NativeFile
    size: int
    modified_ns: int
    etag: bytes | None


class Remote:
    """The filesystem behind a URL. S3, Google Cloud Storage and the Hub have subclasses.

    This class serves any other scheme of pyarrow's, and leaves retries and credentials to pyarrow.

    Attributes:
        root: The filesystem's path for the URL that this was made with.
        resolution_ns: Two writes that are closer than this may show the same time.
        keeps_handles: Whether an open file holds nothing scarce, such as a descriptor.
        decodes_urls: Whether `%20` in a URL is a space.
        marks_folders: Whether an empty object may stand for a folder of its name.
        version: The revision that is read, if the store has revisions.
    """

    resolution_ns = 10**9
    keeps_handles = False
    decodes_urls = True
    marks_folders = False
    version: str | None = None

    def __init__(self, url: str, retries: Retries) -> None:
        self.url = url.rstrip("/")
        self.retries = retries
        self._filesystem, root = connect(url)
        self.root: str = root.rstrip("/")
        self._lister = self._filesystem
        if self._filesystem.type_name == "local":
            self.resolution_ns = 1

    def url_of(self, path: str) -> str:
        """The URL of a path in this filesystem, for messages."""
        if path.startswith(self.root):
            return self.url + path.removeprefix(self.root)
        return f"{self.url.partition('://')[0]}://{path}"

    def target(self) -> str:
        """The path of the file or folder that the URL stands for."""
        return self.root

    def info(self, path: str) -> pyarrow.fs.FileInfo:
        with self._asking(path):
            return self._filesystem.get_file_info(path)

    def children(self, path: str, *, recursive: bool) -> list[pyarrow.fs.FileInfo]:
        selector = pyarrow.fs.FileSelector(path, allow_not_found=True, recursive=recursive)

        def request() -> list[pyarrow.fs.FileInfo]:
            with self._asking(path):
                return list(self._lister.get_file_info(selector))

        return self.retries.run(request)

    def open(self, path: str) -> Opened | None:
        """Opens a file. Gives None if there is no such file."""
        with self._asking(path), contextlib.suppress(FileNotFoundError):
            handle = self._filesystem.open_input_file(path)
            return Opened(handle, handle.size(), *self._version(handle, path))
        return None

    def read_into(self, target: memoryview, handle: pa.NativeFile, path: str, start: int) -> int:
        """Reads into `target`, and gives how many bytes came. Threads may share the handle."""
        with self._asking(path):
            return int(handle.get_stream(start, len(target)).readinto(target))

    def missing(self, url: str) -> DataError:
        """The error for a URL that names nothing."""
        return NoSuchPathError(f"{url} does not exist. Check the path.")

    def _version(self, handle: pa.NativeFile, path: str) -> tuple[int, bytes | None]:
        """An open object's time of modification in nanoseconds, and its ETag if it has one."""
        return self._filesystem.get_file_info(path).mtime_ns or 0, None

    def _explain(self, reason: str, url: str) -> DataError:
        """Turns the text of a client's error into an error with a remedy."""
        return DataError(f"Cannot read {url}: {reason}. Check the path, and the access to it.")

    @contextlib.contextmanager
    def _asking(self, path: str) -> Iterator[None]:
        """A context for a request about `path`, which translates its errors with `_explain`."""
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            # Not chained, since only the explanation has been cleared of credentials.
            raise self._explain(one_line(error), self.url_of(path)) from None


def connect(url: str, options: str = "") -> tuple[pyarrow.fs.FileSystem, str]:
    """The filesystem for a URL, and its path there."""
    scheme, _, rest = url.partition("://")
    try:
        found: tuple[pyarrow.fs.FileSystem, str] = pyarrow.fs.FileSystem.from_uri(
            f"{scheme}://{quote(unquote(rest), '/:@')}{options}"
        )
    except (OSError, ValueError, ImportError, pa.ArrowException) as error:
        raise DataError(
            f"Cannot open {url}: {one_line(error)}. Use a local path, or a scheme that "
            "pyarrow.fs knows, such as s3://."
        ) from None
    return found


def one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")
