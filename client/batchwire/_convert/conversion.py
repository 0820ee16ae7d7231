"""The conversion of one schema under one set of options."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._convert.containers import Containers
from batchwire._convert.jagged import Jagged
from batchwire._convert.leaves import Leaf, Path, containers, leaves
from batchwire._convert.memory import Allocator
from batchwire._convert.options import Options
from batchwire._convert.outputs import Decoded, Key, Objects, Output, Stack, Tensor, key_of
from batchwire._convert.padding import Lists
from batchwire._convert.sequence import TokenSequence
from batchwire_proto.column_stats import ColumnStats
from batchwire_proto.errors import OptionError, choices


class Conversion:
    """Turns the frames of one schema into batches. Keys and dtypes are worked out only once."""

    def __init__(self, schema: pa.Schema, stats: Sequence[ColumnStats], options: Options) -> None:
        found = [leaf for i, field in enumerate(schema) for leaf in leaves(field, i, stats[i])]
        self._outputs = list(_outputs(found, stats, options))
        tensors = [output for output in self._outputs if not isinstance(output, Objects)]
        numeric = [name for output in tensors for name in output.paths]
        names = [name for output in self._outputs for name in output.paths]
        for option, given in options.by_key().items():
            for key in set(given) - set(names if option == "max_length" else numeric):
                raise OptionError(
                    f"{option} names {key!r}, which is no tensor. {choices(key, numeric)}"
                )
        groups = [group for output in self._outputs for group in output.paths.values()]
        paths = list(chain.from_iterable(groups))
        _refuse_collisions(paths)
        self._blank: dict[Key, Any] = dict.fromkeys(map(key_of, paths))
        self.dense = not any(isinstance(each, Objects) or each.ragged for each in self._outputs)
        held = dict(chain.from_iterable(map(containers, schema, stats)))
        nest = Containers(groups, held)
        self._nest = None if nest.is_flat else nest

    def decode(self, frame: pa.RecordBatch) -> Decoded:
        decoded = Decoded()
        for output in self._outputs:
            output.decode(frame, decoded)
        return decoded

    def cut(self, decoded: Decoded, start: int, stop: int, memory: Allocator) -> Any:
        """Makes a batch from the rows `start` to `stop` of one decoded frame."""
        batch = self.by_key(decoded, start, stop, memory)
        return self._nest(batch) if self._nest else batch

    def row(self, batch: pa.RecordBatch, memory: Allocator) -> Any:
        """Converts a record batch's first row, without the batch dimension."""
        row = {k: values[0] for k, values in self.by_key(self.decode(batch), 0, 1, memory).items()}
        return self._nest(row) if self._nest else row

    def by_key(self, decoded: Decoded, start: int, stop: int, memory: Allocator) -> dict[Key, Any]:
        """Like `cut`, but gives a flat dict, in which a nested key is a path."""
        batch = self._blank.copy()
        copy = memory.copy
        for key, array, dtype in decoded.dense:
            batch[key] = copy(array[start:stop], dtype)
        for key, values in decoded.objects:
            batch[key] = values[start:stop]
        for keys, layout, lists in decoded.ragged:
            for at, value in enumerate(layout([lists.rows(start, stop)], memory)):
                batch[keys[at]] = value
        if decoded.objects:
            memory.used += int(decoded.object_bytes_per_row * (stop - start))
        return batch

    def join(self, rows: int, pieces: Iterator[tuple[Decoded, int, int]], memory: Allocator) -> Any:
        """Makes a batch from several frames. Each is copied while it is in the CPU's cache."""
        batch = self._blank.copy()
        arrays: dict[Key, Any] = {}
        lists: dict[Key, list[Lists]] = {}
        done = 0
        for decoded, start, stop in pieces:
            for key, array, dtype in decoded.dense:
                if not done:
                    arrays[key], batch[key] = memory.empty((rows, *array.shape[1:]), dtype)
                np.copyto(arrays[key][done : done + stop - start], array[start:stop], "unsafe")
            for key, values in decoded.objects:
                batch[key] = batch[key] or []
                batch[key] += values[start:stop]
            for keys, _, found in decoded.ragged:
                lists.setdefault(keys[0], []).append(found.rows(start, stop))
            memory.used += int(decoded.object_bytes_per_row * (stop - start))
            done += stop - start
        for keys, layout, _ in decoded.ragged:
            for at, value in enumerate(layout(lists[keys[0]], memory)):
                batch[keys[at]] = value
        return self._nest(batch) if self._nest else batch


def _outputs(found: list[Leaf], stats: Sequence[ColumnStats], options: Options) -> Iterator[Output]:
    by_key = {leaf.key: leaf for leaf in found}
    for name, members in options.stack.items():
        for key in members:
            if key not in by_key:
                raise OptionError(
                    f"stack[{name!r}] names no column {key!r}. {choices(key, by_key)}"
                )
    taken = {key for members in options.stack.values() for key in members}
    if options.one_sequence:
        sequence = TokenSequence(by_key, stats, options)
        taken.update(sequence.columns)
        yield sequence
    for leaf in found:
        for name, members in options.stack.items():
            if by_key[members[0]] is leaf:
                yield Stack(name, [by_key[key] for key in members], options)
        if leaf.key in options.jagged and leaf.dtype is not None:
            yield Jagged(leaf, options)
        elif leaf.key not in taken:
            yield Objects(leaf, options) if leaf.dtype is None else Tensor(leaf, options)


def _refuse_collisions(paths: list[Path]) -> None:
    taken = {path[:depth] for path in paths for depth in range(1, len(path))}
    for path in paths:
        if path in taken:
            raise OptionError(
                f"The batch would have the key {'.'.join(path)!r} twice, because a mask or stack "
                "collides with a column, or a key that flatten adds does. Rename it with "
                "masks={...} or stack={...}, or leave the column out."
            )
        taken.add(path)
