"""What a dataset's path holds: its format, its files and their splits."""

import logging
import threading
from dataclasses import dataclass

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest import splits
from batchwire_service.readers import formats
from batchwire_service.readers.base import Reader
from batchwire_service.readers.columnar import Columnar
from batchwire_service.storage import sources
from batchwire_service.storage.base import SourceFile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatasetFiles:
    """A dataset's reader and its files by split. `splits` has the one key "" if there are none."""

    reader: type[Reader]
    splits: dict[str, list[SourceFile]]
    left_out: list[SourceFile]

    @property
    def files(self) -> list[SourceFile]:
        return [file for files in self.splits.values() for file in files]

    def warn(self, path: str) -> None:
        if self.left_out:
            log.warning(
                "%s: ignoring %d file(s) that are not in its format, such as %s.",
                path,
                len(self.left_out),
                self.left_out[0].relative,
            )
        if "" in self.splits and splits.mixes_splits(self.files):
            log.warning(
                "%s: training and test files are served as one dataset. Name each apart.", path
            )


def discover(settings: DatasetSettings, stopping: threading.Event) -> DatasetFiles:
    files, kind = sources.find(settings.path, settings.endpoint, stopping)
    if (
        kind == "folder"
        and settings.format in (None, "arrow")
        and (saved := splits.saved_to_disk(files))
    ):
        if not any(saved.values()):
            raise DataError(f"{settings.path} was saved with no rows.")
        return DatasetFiles(Columnar, saved, [])
    reader, files, left_out = formats.detect(files, settings, named=kind == "file")
    by_split = splits.hub_style(files) if kind == "folder" and reader is Columnar else None
    return DatasetFiles(reader, by_split or {"": files}, left_out)
