"""Writing a source's rows to a spool. This runs in a worker."""

import contextlib
import logging
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import xxhash

from batchwire_proto.errors import BatchwireError
from batchwire_service.cache import layout, private
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import DataError
from batchwire_service.datasets.source_cache.spool import Spool, Written, file_name
from batchwire_service.stages.workers import messages
from batchwire_service.user_code import functions, generators, identity, modules, source
from batchwire_service.user_code.learning import Known
from batchwire_service.user_code.values import MisfitError
from batchwire_service.user_code.widening import WideningRows

log = logging.getLogger(__name__)

# Loader states hash each file's rows, so a change of where files end refuses saved states.
_FILE_BYTES = 16 * 2**20
_TELL_SECONDS = 0.5


@dataclass
class SpoolWriter:
    """Reads a dataset's source. `write` tells the server its `(rows, expected, bytes)` so far.

    `bytes` includes a file that is about to be written, so the server can refuse it by raising.
    """

    settings: DatasetSettings
    _texts: modules.Texts = field(default_factory=modules.Texts)

    def __post_init__(self) -> None:
        self._name = str(self.settings.source)
        # With a `map`, `row_schema` describes the map's rows.
        declared = {} if self.settings.map else self.settings.row_schema
        self._rows = WideningRows({key: Known.of(each) for key, each in declared.items()})
        self._expected = self._size = 0

    def code(self) -> tuple[str, modules.Texts]:
        """A hash of the source's code, which is imported but not called, and its modules' texts."""
        with self._showing_life():
            generators.seed_for_setup()
            found = functions.find(self._name, "source")
            return identity.text_of(self._name, [found]), modules.Texts()

    def write(self, folder: Path) -> Spool:
        """Writes all rows to `folder`. Only the files in the result belong to the spool."""
        written: list[Written] = []
        first = 0
        with self._showing_life():
            for table in _files(self._batches()):
                content = _serialized(table)
                self._size += len(content)
                self._tell()
                _save(folder / file_name(len(written)), content)
                written.append((len(content), xxhash.xxh3_64_intdigest(content) >> 1, first))
                first += len(table)
        if not written:
            raise DataError(f"The source {self._name} gave no rows. Check `source_args`.")
        return Spool(layout.schema_text(table.schema), written)

    def _batches(self) -> Iterator[tuple[pa.RecordBatch, int]]:
        rows, self._expected = source.all_rows(self._name, self.settings.source_args)
        try:
            yield from self._rows.batches(iter(rows))
        except MisfitError as error:
            shown = MisfitError(error.problem, error.key) if self.settings.map else error
            raise DataError(f"Row {self._rows.count}: the source {self._name} {shown}") from None
        except DataError:
            raise
        except (Exception, SystemExit) as error:
            log.exception("On row %d, the source %s failed.", self._rows.count, self._name)
            problem = f"the source {self._name} {functions.raised(error)}".rstrip(".")
            raise DataError(
                f"Row {self._rows.count}: {problem}. The server's log has the traceback."
            ) from None

    def _tell(self) -> None:
        messages.tell(self._rows.count, self._expected, self._size)

    @contextlib.contextmanager
    def _showing_life(self) -> Iterator[None]:
        """Reports progress from a thread, since a query may take hours to give a row."""
        done = threading.Event()

        def report() -> None:
            # The next file's own report raises the same error where it stops the work.
            with contextlib.suppress(BatchwireError):
                while not done.wait(_TELL_SECONDS):
                    self._tell()

        thread = threading.Thread(target=report, name="batchwire-report", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _files(batches: Iterable[tuple[pa.RecordBatch, int]]) -> Iterator[pa.Table]:
    """Joins batches into the tables of files. One ends when it is full or the layout changes."""
    held: list[pa.RecordBatch] = []
    total = 0
    for batch, size in batches:
        if held and (total >= _FILE_BYTES or not batch.schema.equals(held[0].schema, True)):
            yield pa.Table.from_batches(held)
            held, total = [], 0
        held.append(batch)
        total += size
    if held:
        yield pa.Table.from_batches(held)


def _serialized(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema) as writer:
        writer.write_table(table.combine_chunks())
    return sink.getvalue()


def _save(path: Path, content: pa.Buffer) -> None:
    try:
        private.write(path, content)
    except OSError as error:
        raise DataError(
            f"Cannot write the source's rows to {path.parent}: {error.strerror}. If the source is "
            "endless, give it an end. Otherwise make room, or choose another --cache-dir."
        ) from None
