"""Accounting for the files that a layout does not serve. None may hold rows or labels."""

import re
import zipfile
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import filterfalse, islice
from posixpath import basename

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire_proto import nesting
from batchwire_service.core.errors import DataError, file_errors
from batchwire_service.ingest.layouts import names, notes, unread
from batchwire_service.ingest.layouts.base import Listing
from batchwire_service.readers import formats
from batchwire_service.storage.base import SourceFile

_JOIN = (
    "To serve files with their labels or captions, list them in a metadata.csv or metadata.jsonl "
    "with a column `file_name` that has each file's path from there, suffix included."
)
_TEXTS = ("csv", "tsv", "json", "jsonl", "text")
_FIGURES = re.compile(
    "assets|docs?|fig(ure)?s?|plots?|charts?|diagram|histogram|distribution|logo|icon|banner|cover"
    "|teaser|overview|preview|screenshot|thumbnail|demo"
)
_COPY = re.compile(r"(.+?)(\.(zip|7z|rar|tgz|(tar\.)?(gz|bz2|xz|zst)|tar|bak|orig|old)|~)")
_CODECS = {"gz": "gzip", "zst": "zstd"}
_INDEXES = (".idx", ".index")
_MAX_FIGURES = 16
_BYTES_FOR_A_CLASS = 500
_HEAD_BYTES, _HEAD_ROWS = 2**16, 256
# Enough to rule out chance, as files that a table names, and to show what is meant, in a message.
_FEW = 3
_MANY = 20


def account(
    listing: Listing,
    name: str,
    served: Sequence[SourceFile],
    *,
    known: Iterable[SourceFile] = (),
    classes: Collection[str] = (),
    remedy: str | None = None,
) -> list[SourceFile]:
    """Gives the files that are left out, and raises if any of them may hold rows or labels.

    Args:
        name: The format of the `served` files.
        known: Other files that the layout understands, and so may leave out.
        classes: The labels that the served files have from their folders.
        remedy: What to advise for such files, if `format` is not the way.
    """
    used = {file.relative for file in served}
    left_out = [file for file in listing.visible if file.relative not in used]
    if not listing.format:
        understood = set(known)
        others = [file for file in left_out if file not in understood]
        judge = _Judge(listing, name, served, others, classes)
        if doubtful := list(islice(filterfalse(judge.is_accounted_for, others), _FEW)):
            raise _refusal(listing, name, served[0], doubtful, remedy)
    return left_out


def are_figures(files: Sequence[SourceFile], beside: str) -> bool:
    """Whether some images, clips or videos only illustrate data of the format `beside`."""

    series = Counter(tuple(names.words(formats.stem(file))) for file in files)

    def is_figure(file: SourceFile) -> bool:
        if any(map(_FIGURES.fullmatch, names.words(file.relative))):
            return True
        words = names.words(formats.stem(file))
        has_title = series[tuple(words)] == 1 and any(len(word) > 3 for word in words)
        # Beside text or JSON, a few pictures may well be the data, and the text their labels.
        return has_title and (beside not in ("text", "json") or len(files) == 1)

    return len(files) <= _MAX_FIGURES and all(map(is_figure, files))


class _Judge:
    """Tells whether a file that is left out is harmless beside those that are served."""

    def __init__(
        self,
        listing: Listing,
        name: str,
        served: Sequence[SourceFile],
        others: Sequence[SourceFile],
        classes: Collection[str],
    ) -> None:
        self._listing, self._format, self._classes = listing, name, classes
        self._served, self._others = served, others

    def is_accounted_for(self, file: SourceFile) -> bool:
        suffix = formats.suffix(file)
        if not file.size or self._is_copy(file):
            return True
        if suffix in formats.MEDIA:
            return self._has_figures and not self._is_in_rows(file)
        if self._format in formats.MEDIA_COLUMNS:
            is_harmless = notes.is_note(file) or self._lists_classes(file)
            return not self._labels_media(file) and (is_harmless or self._is_bare_list(file))
        if notes.is_note(file):
            return not (self._is_in_rows(file) and self._rows_name_several)
        return self._is_index(file) or (self._format != "text" and notes.lists_names(file))

    def _is_copy(self, file: SourceFile) -> bool:
        """Whether a file is a backup, or an archive whose content lies unpacked in the folder."""
        if not (copy := _COPY.fullmatch(basename(file.relative))):
            return False
        if copy[2] == ".zip":
            # One that cannot be opened goes by its name, as other archives do.
            with (
                suppress(zipfile.BadZipFile, OSError, ValueError),
                file.open() as source,
            ):
                members = zipfile.ZipFile(source).infolist()
                inside = {(basename(m.filename), m.file_size) for m in members}
                here = {(basename(f.relative), f.size) for f in self._listing.files}
                return all(name[:1] in ("", ".") for name, _ in inside - here)
        if copy[2] == ".gz" and (plain := self._sizes.get(file.relative[:-3])) is not None:
            # gzip ends with the size of what it holds.
            return int.from_bytes(file.read([(file.size - 4, 4)])[0], "little") == plain % 2**32
        root = basename(self._listing.settings.path.rstrip("/"))
        return copy[1] in (root, "archive") or bool({copy[1], f"{copy[1]}/"} & self._listing.marks)

    def _is_index(self, file: SourceFile) -> bool:
        """Whether a file gives the offsets in a served file, or is a manifest of those files."""
        if formats.suffix(file) in _INDEXES:
            return formats.stem(file) in self._by_name
        is_named = "manifest" in file.relative or formats.suffix(file) == ".json"
        return is_named and self._names_served_files(file, whole=True)

    def _labels_media(self, file: SourceFile) -> bool:
        """Whether a file has the name of a served image or clip, or says something of several."""
        if formats.stem(file) in self._by_name:
            return True
        if re.search("md5|sha[0-9]|checksum", file.relative, re.IGNORECASE):
            return False
        return self._names_served_files(file) and not self._is_bare_list(file)

    def _is_bare_list(self, file: SourceFile) -> bool:
        """Whether a text file only names every served file. A list of some would be a split."""
        if formats.suffix(file) != ".txt" or not self._names_served_files(file):
            return False
        return len(file.content().split()) == len(self._served)

    def _lists_classes(self, file: SourceFile) -> bool:
        """Whether a text file has a line or two for each class, as a table of their titles does."""
        if len(self._classes) < 2 or file.size > _BYTES_FOR_A_CLASS * len(self._classes):
            return False
        counts = Counter(word.lower() for word in _words(file))
        once = sum(counts[basename(name).lower()] in (1, 2) for name in self._classes)
        return 2 * once > len(self._classes)

    def _is_in_rows(self, file: SourceFile) -> bool:
        """Whether a served table names a file, which is then a row's content.

        A table that names a document again and again was made from it.
        """
        stem, words = formats.stem(file), self._words_in_rows
        count = words[basename(file.relative)] or (not stem.isalpha() and words[stem])
        return count == 1 or (count > 1 and formats.suffix(file) in formats.MEDIA)

    def _names_served_files(self, table: SourceFile, *, whole: bool = False) -> bool:
        """Whether the start of a table names several served files, or all. `whole` needs suffixes.

        Without a suffix, a short number or a plain word may be there by chance. So those count
        only if they are many, and the files have no classes.
        """
        words = [word for word in _words(table) if word in self._by_name]
        sure = (w for w in words if "." in w or not (whole or len(w) < 4 or w.isalpha()))
        if len(set(map(self._by_name.get, sure))) >= min(self._distinct_names, _FEW):
            return True
        many = max(_FEW, min(self._distinct_names, _MANY))
        return not whole and len(self._classes) < 2 and len(set(words)) >= many

    @cached_property
    def _rows_name_several(self) -> bool:
        """Whether the served table names several other files, which is no passing mention."""
        return sum(map(self._is_in_rows, self._others)) > 1

    @cached_property
    def _distinct_names(self) -> int:
        return len(set(self._by_name.values()))

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {file.relative: file.size for file in self._served}

    @cached_property
    def _by_name(self) -> dict[str, str]:
        """The name of each served file, by that name and by its stem."""
        found = {formats.stem(file): basename(file.relative) for file in self._served}
        return found | {basename(file.relative): basename(file.relative) for file in self._served}

    @cached_property
    def _words_in_rows(self) -> Counter[str]:
        return Counter(word for file in self._served[:_FEW] for word in _words(file))

    @cached_property
    def _has_figures(self) -> bool:
        media = [file for file in self._others if formats.suffix(file) in formats.MEDIA]
        return are_figures(media, self._format)


def _words(table: SourceFile) -> list[str]:
    """The words and file names at the start of a text or Parquet file. Other files have none."""
    if formats.BY_SUFFIX.get(formats.suffix(table)) in _TEXTS or not formats.suffix(table):
        codec = _CODECS.get(table.relative.rpartition(".")[2])
        with file_errors(table), pa.input_stream(table.open(), codec) as stream:
            text = stream.read(_HEAD_BYTES).replace(b"\0", b"").decode(errors="replace")
        return re.findall(r"[\w.-]+", text)
    if formats.suffix(table) != ".parquet":
        return []
    with file_errors(table), table.open() as source, pq.ParquetFile(source) as parquet:
        schema = parquet.schema_arrow
        # A table that holds bytes has its files in it, whatever else it says of them.
        if any(nesting.is_bytes(kind) or pa.types.is_struct(kind) for kind in schema.types):
            return []
        texts = [field.name for field in schema if nesting.is_text(nesting.plain_type(field.type))]
        columns = next(parquet.iter_batches(_HEAD_ROWS, columns=texts), ())
        return [basename(text) for column in columns for text in column.to_pylist() if text]


def _refusal(
    listing: Listing,
    name: str,
    served: SourceFile,
    doubtful: Sequence[SourceFile],
    remedy: str | None,
) -> DataError:
    """The error for files that may hold rows or labels, with a way to serve each kind of them."""
    steps = [remedy or f"To serve the {name} files alone, set {unread.setting_for(name)}."]
    if not remedy:
        kinds = {formats.suffix(file): file for file in reversed(doubtful)}
        steps += [_way_to_serve(listing, name, file) for file in kinds.values()]
        if name in formats.MEDIA_COLUMNS or formats.suffix(doubtful[0]) in formats.MEDIA:
            tables = (f.relative for f in doubtful if formats.stem(f).lower() == "metadata")
            steps += [_JOIN, *(f"{table} has no such column." for table in tables)]
    return DataError(
        f"{listing.settings.path} holds {name} files, such as {served.relative}, and also "
        f"{', '.join(file.relative for file in doubtful)}, which may hold rows or labels. "
        + " ".join(dict.fromkeys(filter(None, steps)))
    )


def _way_to_serve(listing: Listing, name: str, file: SourceFile) -> str:
    """How to serve a file that lies beside data in the format `name`."""
    theirs = formats.BY_SUFFIX.get(formats.suffix(file))
    if file not in listing.candidates:
        return f"{file.relative} is not read because of the underscore in its path."
    if theirs == name:
        return (
            f"{file.relative} is in no split, or is a copy that differs. Serve it as a dataset of "
            f"its own or, to take all as one, give the glob {listing.glob(file)}."
        )
    if theirs:
        return f"To serve the {theirs} files instead, set {unread.setting_for(theirs)}."
    return "" if name in formats.MEDIA_COLUMNS else unread.advice(listing, file)
