"""The holding of a streamed split. An earlier snapshot is simply opened from its own files."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from batchwire_service.ingest.layouts.base import DatasetFiles
from batchwire_service.ingest.parts.crew import Progress
from batchwire_service.tables.base import Table
from batchwire_service.tables.holdings.base import FileList, Holding, Sought
from batchwire_service.tables.windowed.table import WindowedTable

Opener = Callable[[DatasetFiles, Progress], Mapping[str, WindowedTable]]


class StreamedHolding(Holding):
    """One split of `found`, whose table is `table`. A file's hash is that of its footer."""

    settings = ""

    def __init__(
        self, found: DatasetFiles, split: str, table: WindowedTable, opener: Opener
    ) -> None:
        self._found, self._split, self._open = found, split, opener
        self.table, self.files = table, _with_name(table)

    def ages(self) -> list[int]:
        return [file.times[0] for file in self._found.splits[self._split]]

    def earlier(self, sought: Sought, progress: Progress) -> tuple[Table | None, FileList]:
        names = set(sought.names)
        places = [at for at, name in enumerate(self.files.names) if name in names]
        files = self.files.take(places)
        if not places or (sought.name and files.name() != sought.name):
            return None, files
        own = [self._found.splits[self._split][at] for at in places]
        found = replace(self._found, splits=self._found.splits | {self._split: own})
        table = self._open(found, progress)[self._split]
        _with_name(table)
        return table if sought.is_it(table.fingerprint) else None, files


def _with_name(table: WindowedTable) -> FileList:
    """Adds the snapshot's name to a table's fingerprint, and gives its files."""
    footers = table.stored.groups.footers
    rows = [sum(rows for _, rows, _ in footer.groups) for footer in footers]
    names, sizes = [f.file.relative for f in footers], [f.file.size for f in footers]
    hashes = [own and int(footer.digest, 16) for own, footer in zip(rows, footers, strict=True)]
    files = FileList(names, sizes, rows, hashes, stamps=hashes)
    table.fingerprint = table.fingerprint._replace(snapshot=str(files.name()))
    return files
