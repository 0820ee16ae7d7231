"""The preparing half of the `pack` setting: each row becomes a document with its end token."""

import numpy as np
import pyarrow as pa

from batchwire_proto import nesting
from batchwire_proto.nesting import Array, Indices
from batchwire_proto.tokens import ATTENTION_MASK, LABELS
from batchwire_service.config.packing import Ending, PackSettings
from batchwire_service.core.errors import DataError
from batchwire_service.ingest.steps import carried
from batchwire_service.ingest.steps.base import ChunkOrigin, IngestStep, Rows, column_of
from batchwire_service.ingest.tokenizer import Tokenizer
from batchwire_service.readers.base import Context, numbers_at

# Columns by which other libraries say which tokens are learned.
_LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
# Raw tokens with no end token for this long are cut anyway, which bounds memory.
_MAX_RAW_DOCUMENT = 2**22


class _DocumentStep(IngestStep):
    """The base of the steps that give one list of tokens for each document."""

    def __init__(
        self, schema: pa.Schema, settings: PackSettings, end: int, context: Context
    ) -> None:
        super().__init__()
        self._name, self._settings, self._context = settings.column, settings, context
        self._item = _item_of(schema.field(self._name))
        self._dtype = nesting.dtype_of(self._item)
        if end > np.iinfo(self._dtype).max:
            raise DataError(
                f"The end token {end} does not fit {self._item}. Widen {self._name!r} with `types`."
            )
        self._end, self.choice = end, str(self._item)
        self.notes = {"end_token": end, "carried": []}
        index = schema.get_field_index(self._name)
        self.schema = schema.set(index, pa.field(self._name, pa.large_list(self._item)))

    def _values(self, tokens: pa.Array) -> Array:
        if tokens.null_count:
            raise DataError(f"Column {self._name!r} has a null token, which `pack` cannot hold.")
        return nesting.values(nesting.plain(tokens).cast(self._item), self._dtype)

    def _fitting(self, rows: Rows, was_ended: Array | None = None) -> Rows:
        """Under `whole`, reports the documents that are longer than a row, and leaves them out."""
        lengths, most = nesting.unnest(rows.arrays[self._name])[0], self._settings.length
        if not self._settings.whole or lengths.max(initial=0) <= most:
            return rows
        cut = "cut documents with `tokenize.max_length`, " * bool(self._context.settings.tokenize)
        for row in np.flatnonzero(lengths > most).tolist():
            problem = f"the document has {lengths[row]:,} tokens, and a row holds {most:,}"
            if was_ended is not None and was_ended[row] and lengths[row] == most + 1:
                problem += '. One is an end token, which `pack.add_end_token = "never"` leaves out'
            remedy = f"Raise `pack.length`, {cut}or let it be split with `pack.whole = false`"
            self._context.malformed(rows.origin(row), f"{problem}. {remedy}")
        return rows.take(np.flatnonzero(lengths <= most))


class _FromLists(_DocumentStep):
    """Makes a document of each list of tokens. Without an `ending`, each gets the end token."""

    def __init__(
        self,
        schema: pa.Schema,
        settings: PackSettings,
        end: int,
        context: Context,
        ending: Ending | None,
    ) -> None:
        super().__init__(schema, settings, end, context)
        self._ending, self._ended_twice = settings.add_end_token or ending, 0
        tokenize = context.settings.tokenize
        # A document that was cut does not end there, and may just fill a row.
        self._cut_at = tokenize.max_length if tokenize and settings.whole else None
        self._carried = carried.carried(schema, settings, context.settings)
        self.notes["carried"] = names = [each.name for each in self._carried]
        # Whole rows have labels, so what is learned must agree with what is stored.
        stored = schema if settings.whole else pa.schema([])
        self._masks = list(map(carried.Carried, carried.lists_among(stored, [ATTENTION_MASK])))
        read = [self._name, *(each.name for each in (*self._carried, *self._masks))]
        self.choice = [(name, str(_item_of(schema.field(name)))) for name in read]
        for mask in (
            [] if LABELS in names else carried.lists_among(stored, {*_LOSS_MASKS} - {*names})
        ):
            raise DataError(
                f"`pack` would make `labels` of every token, with no regard to {mask.name!r}. "
                "Store `labels`, or name that column in `columns` and apply it in the trainer. To "
                "learn every token, leave it out of `columns`."
            )
        for each in self._carried:
            self.schema = self.schema.set(schema.get_field_index(each.name), each.field)

    def __call__(self, rows: Rows) -> Rows:
        lengths, items = carried.unnested(rows.arrays[self._name], self._item)
        values = self._values(items)
        others = [each.values(rows, lengths) for each in self._carried]
        for real in (mask.values(rows, lengths) != 0 for mask in self._masks):
            if not real.all():
                lengths = np.diff(nesting.offsets_of(real)[nesting.offsets_of(lengths)])
                values, others = values[real], [own[real] for own in others]
        ends = np.cumsum(lengths)
        adds = self._gets_end_token(lengths, values, ends)
        places, offsets = ends[adds], nesting.offsets_of(lengths + adds)
        flat = {self._name: np.insert(values, places, self._end)}
        for each, own in zip(self._carried, others, strict=True):
            flat[each.name] = each.extended(own, places, lengths[adds] == 0, self._end)
        lists = {name: pa.LargeListArray.from_arrays(offsets, its) for name, its in flat.items()}
        return self._fitting(Rows(rows.arrays | lists, rows.origin), adds)

    def _gets_end_token(self, lengths: Indices, values: Array, ends: Indices) -> Array:
        is_open = np.ones(len(lengths), np.bool_)
        is_open[lengths > 0] = values[ends[lengths > 0] - 1] != self._end
        if self._ending is None:
            self._ended_twice += int(np.count_nonzero(~is_open))
        if self._ending == "if_missing":
            is_open[lengths == (self._cut_at or -1)] = False
            return is_open
        return np.full(len(lengths), self._ending != "never")

    def warnings(self) -> dict[str, int]:
        warning = (
            f"of the lists in {self._name!r} end with the token {self._end} already, and `pack` "
            'gives them a second. Set `pack.add_end_token = "if_missing"`, or "always" to keep '
            "them so."
        )
        return {warning: self._ended_twice}


class _FromStream(_DocumentStep):
    """Cuts raw tokens into documents, after each end token that they hold.

    A document's origin is that of its first token.
    """

    # The start of a document that the next chunk goes on with, and where that is.
    _held: tuple[Array, ChunkOrigin] | None = None

    def __call__(self, rows: Rows) -> Rows:
        values = self._values(rows.arrays[self._name])
        before, where = self._held or (values[:0], None)
        values = np.concatenate([before, values]) if len(before) else values
        ends = np.flatnonzero(values == self._end) + 1
        starts, stops = np.append(0, ends), np.append(ends, len(values) + 1)
        forced = [
            np.arange(starts[i] + _MAX_RAW_DOCUMENT, stops[i], _MAX_RAW_DOCUMENT)
            for i in np.flatnonzero(stops - starts > _MAX_RAW_DOCUMENT)
        ]
        offsets = np.sort(np.concatenate([starts, *forced]))
        begun_here = offsets[(len(before) <= offsets) & (offsets < len(values))] - len(before)
        numbers = numbers_at(rows.origin.numbers, begun_here)
        numbers = np.append(where.numbers, numbers) if where else numbers
        file, count, rest = rows.origin.file, len(offsets) - 1, values[offsets[-1] :].copy()
        self._held = (rest, ChunkOrigin(file, numbers[count:])) if len(rest) else None
        return self._documents(offsets, values, ChunkOrigin(file, numbers[:count]))

    def flush(self) -> Rows | None:
        held, self._held = self._held, None
        if held is None:
            return None
        values, where = held
        return self._documents(np.array([0, len(values)]), values, where)

    def _documents(self, offsets: Indices, values: Array, origin: ChunkOrigin) -> Rows:
        lists = pa.LargeListArray.from_arrays(offsets, values)
        return self._fitting(Rows({self._name: lists}, origin))


def documents(
    schema: pa.Schema,
    settings: PackSettings,
    tokenizer: Tokenizer | None,
    ending: Ending | None,
    context: Context,
) -> IngestStep:
    """Makes the step for `pack`. `ending` is the default of `add_end_token`, if one is known."""
    field = column_of(schema, settings.column, "pack")
    kind = nesting.plain_type(field.type)
    if not pa.types.is_integer(_item_of(field)) or not (nesting.is_list(kind) or len(schema) == 1):
        raise DataError(
            f"`pack` takes lists of tokens or a raw token file, but column {field.name!r} is "
            f"{kind}. For text, also set `tokenize`."
        )
    end = _end_token(settings, tokenizer)
    if nesting.is_list(kind):
        return _FromLists(schema, settings, end, context, ending)
    if settings.add_end_token == "always":
        raise DataError("Raw tokens hold their end tokens. Leave out `pack.add_end_token`.")
    return _FromStream(schema, settings, end, context)


def _item_of(field: pa.Field) -> pa.DataType:
    kind = nesting.plain_type(field.type)
    return kind.field(0).type if nesting.is_list(kind) else kind


def _end_token(settings: PackSettings, tokenizer: Tokenizer | None) -> int:
    if isinstance(settings.end_token, int):
        return settings.end_token
    if tokenizer and (found := tokenizer.end_id(settings.end_token)) is not None:
        return found
    given = settings.end_token or (tokenizer and tokenizer.end_token)
    problem = f"finds no token {given!r}" if given else "needs an end token"
    raise DataError(
        f"`pack` {problem}. Give its id: pack = {{ length = {settings.length}, end_token = 0 }}."
    )
