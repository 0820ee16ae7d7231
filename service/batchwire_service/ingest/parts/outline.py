"""`PartOutline`: what one part knows of its columns, and how those of many parts become one.

Merging outlines is the only way in which a prepared dataset gets its columns. A server merges those
of its parts, and shards merge those of all servers.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import pyarrow as pa
from pydantic import BaseModel, ConfigDict

from batchwire_proto import nesting
from batchwire_proto.column_stats import stats_of
from batchwire_proto.tokens import LABELS, PAIR_LABELS, PAIR_TOKENS, SIDES, TOKENS
from batchwire_service.cache import layout, observed
from batchwire_service.cache.observed import Observed
from batchwire_service.cache.store import digest
from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.ingest import scan, schemas, series
from batchwire_service.ingest.encode import VocabularyEncoder
from batchwire_service.ingest.series import Member
from batchwire_service.readers import evidence
from batchwire_service.readers.evidence import Evidence, Shown

# The subject under which parts show what their steps have made of their columns.
STEPS = "the columns that the steps read"

_schema_in = lru_cache(64)(layout.schema_in)


class PartOutline(BaseModel):
    """The columns of some files. Schemas are as `layout.schema_text` gives them.

    Attributes:
        file_schemas: Each schema that some file has, with the name of the first such file.
        read: The schema that the rows were read under.
        declared: The columns as they are cached, each with what its reader knew of it.
        observed: What those columns hold.
        encoded: The columns whose values were turned into codes, and whose nulls into -1.
        learned: Those of them whose classes are the values that these files happen to have.
        members: The files whose columns must fit those of the other files.
        under: The hash of `Consensus.read`, if the rows had to be read under that schema.
        error: Why the files cannot be read by themselves. There are then no rows.
        tried: With an `error`, the `Consensus.key` under which reading the files last failed.
    """

    model_config = ConfigDict(frozen=True)

    file_schemas: dict[str, str] = {}
    read: str = ""
    declared: str = ""
    observed: Observed = Observed(False, False, [], {})
    encoded: list[str] = []
    learned: list[str] = []
    evidence: Evidence = Evidence(is_blank=True)
    members: list[Member] = []
    under: str = ""
    error: str = ""
    tried: str = ""

    @cached_property
    def schema(self) -> pa.Schema:
        """The columns as they are served, with their stats."""
        own = {name: self.observed.member(name) for name in _schema_in(self.declared).names}
        # In files that lack an encoded column, it is -1 and not null.
        own |= {name: own[name]._replace(has_nulls=False) for name in self.encoded if name in own}
        return observed.with_stats(_schema_in(self.declared), self.observed._replace(members=own))

    def check(self, path: str) -> None:
        """Raises unless these can be the columns of a whole dataset."""
        self.evidence.check()
        series.check(self.members, path)


class Consensus(NamedTuple):
    """What all parts show together, under which a part that disagrees is prepared again.

    Attributes:
        is_settled: Every part has read its files as it would have, given `shown`.
        read: The schema that holds every file's values, once settled and if any file has columns.
    """

    shown: Shown
    is_settled: bool
    read: str

    @property
    def key(self) -> str:
        return digest([{subject: sorted(own) for subject, own in self.shown.items()}, self.read])

    @property
    def steps_differ(self) -> bool:
        return evidence.are_several(self.shown.get(STEPS, ()))

    def rejects(self, outline: PartOutline) -> bool:
        """Whether the files of a part must be prepared again."""
        if outline.error:
            return outline.tried != self.key
        if not outline.evidence.holds(self.shown):
            return True
        needs_all = outline.under or (self.steps_differ and not outline.evidence.is_blank)
        return bool(self.is_settled and needs_all and outline.under != digest(self.read))


def consensus(outlines: Sequence[PartOutline]) -> Consensus:
    """What these parts show together. Raises if their files' types cannot be merged."""
    heard = _with_a_say(outlines)
    shown = evidence.joined([outline.evidence for outline in heard]).shown
    is_settled = all(each.evidence.holds(shown) for each in heard if each.file_schemas)
    files = _file_schemas(heard)
    read = layout.schema_text(_unified(files)) if is_settled and files else ""
    return Consensus(shown, is_settled, read)


def merged(outlines: Sequence[PartOutline], settings: DatasetSettings) -> PartOutline:
    """The outline of all of these parts' files. Raises for columns that cannot be merged."""
    heard = _with_a_say(outlines)
    if len(heard) == 1:
        return heard[0]
    files = _file_schemas(heard)
    read = _unified(files)
    scan.check_size(read, settings.path)
    fields = sorted(_fields(heard, read), key=_places(read, settings))
    members = {member[:-1]: member for each in reversed(heard) for member in reversed(each.members)}
    order = dict.fromkeys(member[:-1] for each in heard for member in each.members)
    return PartOutline(
        file_schemas=files,
        read=layout.schema_text(read),
        declared=layout.schema_text(pa.schema(fields)),
        observed=observed.joined([each.observed for each in heard]),
        encoded=sorted({name for each in heard for name in each.encoded}),
        learned=sorted({name for each in heard for name in each.learned}),
        evidence=evidence.joined([each.evidence for each in heard]),
        members=[members[key] for key in order],
    )


def undecided(outlines: Sequence[PartOutline], error: str) -> PartOutline:
    """The outline of parts of which some cannot be read yet. Its one column is a dummy."""
    heard = _with_a_say(outlines)
    return PartOutline(
        file_schemas=_file_schemas(heard),
        declared=layout.schema_text(pa.schema({"undecided": pa.null()})),
        evidence=evidence.joined([each.evidence for each in heard]),
        error=error,
    )


def _with_a_say(outlines: Sequence[PartOutline]) -> list[PartOutline]:
    """Leaves out files with no rows, whose writer had to guess their types, unless all are such."""
    with_columns = [each for each in outlines if each.declared or each.error]
    return [each for each in outlines if not each.evidence.is_blank] or with_columns


def _file_schemas(outlines: Iterable[PartOutline]) -> dict[str, str]:
    files: dict[str, str] = {}
    for outline in outlines:
        for text, file in outline.file_schemas.items():
            files.setdefault(text, file)
    return files


def _unified(files: dict[str, str]) -> pa.Schema:
    return schemas.unify([(_schema_in(text), file) for text, file in files.items()])


def _fields(outlines: Sequence[PartOutline], read: pa.Schema) -> list[pa.Field]:
    """The merged fields. A column that no setting changes is as `read` has it.

    Merging the parts' own types again might give a wider one than merging all files at once.
    """
    distinct = {(each.read, each.declared): each for each in reversed(outlines)}.values()
    declared, changed = [], set[str]()
    for each in reversed(distinct):
        own, made = {f.name: f for f in _schema_in(each.read)}, _schema_in(each.declared)
        declared.append((made, next(iter(each.file_schemas.values()), "a file")))
        changed |= {
            field.name
            for field in made
            if field.name not in own or not field.equals(own[field.name], check_metadata=True)
        }
    final = {field.name: field for field in read if field.name not in changed}
    for name in {name for each in outlines for name in each.learned}:
        final[name] = _with_one_vocabulary(read.field(name), (schema for schema, _ in declared))
    rest = [
        (pa.schema(f for f in schema if f.name not in final), file) for schema, file in declared
    ]
    kept = {name for schema, _ in declared for name in schema.names}
    return [*(field for name, field in final.items() if name in kept), *schemas.unify(rest)]


def _with_one_vocabulary(read: pa.Field, declared: Iterable[pa.Schema]) -> pa.Field:
    own = (stats_of(each.field(read.name)).classes for each in declared if read.name in each.names)
    values = [value for classes in own for value in classes or ()]
    encoder = VocabularyEncoder(read, None)
    encoder.learn(pa.array(values, nesting.plain_type(read.type)))
    hint = replace(stats_of(read), classes=encoder.classes)
    return hint.attach(read.with_type(pa.int64()))


def _places(read: pa.Schema, settings: DatasetSettings) -> Callable[[pa.Field], tuple[int, str]]:
    """A sort key for columns: as in `columns` or the files, with tokens where their text was."""
    known, tokenize = set(read.names), settings.tokenize
    named = (n if n in known else settings.rename.get(n, n) for n in settings.columns or ())
    order = dict.fromkeys(named) or read.names
    places = {name: at for at, name in enumerate(order)}
    if tokenize and (source := tokenize.source(known)):
        made = (*PAIR_TOKENS, *PAIR_LABELS) if source == SIDES else (TOKENS, LABELS)
        places |= dict.fromkeys(made if tokenize.chat else [TOKENS], places[source[0]])
    return lambda field: (places[field.name], field.name)
