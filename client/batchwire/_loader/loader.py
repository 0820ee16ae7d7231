"""The loader holds the cursor. The server holds none.

A batch is a pure function of the data, the seed, the epoch, the position, the batch size, the rank
and the world size. So the loader can drop its pipeline at any time, with all that was prefetched,
and open another at its cursor.
"""

import os
import socket
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, tee
from operator import itemgetter
from typing import Any, Literal, NoReturn, Self

import pyarrow as pa

from batchwire._convert.collate import Arrays, Converter, Tensors
from batchwire._convert.memory import Pool
from batchwire._core import checks, ranks
from batchwire._core.meter import Meter
from batchwire._data import earlier
from batchwire._data.cursor import Cursor
from batchwire._data.dataset import Dataset
from batchwire._data.mixture import Mixture
from batchwire._data.remote import DatasetSource
from batchwire._data.sampler import UserSampler
from batchwire._data.sampler_cursor import SamplerCursor
from batchwire._data.source import Source, source_of
from batchwire._device.normalize import Normalize
from batchwire._device.placement import DeviceOptions
from batchwire._loader import frameworks, seeds
from batchwire._loader.batching import Batching, ByOrder, BySampler, PassStep
from batchwire._loader.head_start import HeadStart
from batchwire._loader.pipeline import (
    Collate,
    Pipeline,
    built_in,
    followed_by,
    make_chunks,
    timed,
)
from batchwire._loader.prefetch import Stall
from batchwire._loader.report import Reporter, selection_label
from batchwire._net.backoff import Admission
from batchwire._net.endpoint import refuse_fork
from batchwire._net.options import ReadOptions
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import column_stats
from batchwire_proto.errors import BatchwireError, OptionError, choices
from batchwire_proto.order.grouped import MAX_GROUP_ROWS
from batchwire_proto.steps import Steps


class Loader:
    """Iterates over a dataset in batches. Each `for` loop is the next epoch.

    Args:
        dataset: What to read.
        batch_size: The rows in a batch, on each rank. Leave it out with `batch_sampler`.
        shuffle: Read each epoch in its own permutation of all rows.
        seed: With the epoch, picks the permutation. Give every rank the same.
        sampler: Gives the indices of this rank's rows, as for a `DataLoader`.
        batch_sampler: Gives a list of indices for each batch, likewise.
        drop_last: Leave out the last step if it is short.
        rank: This process's share of each step. Defaults to the data-parallel rank of Accelerate or
            the `Trainer`, then that of `torch.distributed`, then the launcher's, then 0.
        world_size: The number of shares. Its default is found likewise, and is at last 1.
        collate_fn: Makes a batch from a `pyarrow.RecordBatch`, on a background thread. Defaults to
            `Tensors()`. If it has a parameter `seeds`, that gets a uint64 for each row and epoch.
        device: Where batches go. "auto" is the GPU that was set, or the local rank's, or the CPU.
        pin_memory: Whether to decode into pinned memory. "auto" does so for batches of 256 KiB or
            more that go to a CUDA or XPU device.
        non_blocking: Copy the next batch to the device while the trainer works on this one.
        skip_keys: A key, or a list of them, to leave on the host, at any depth.
        normalize: `(mean, std)` by key, each a number or one for each channel, applied on the
            device. For uint8, values of at most 1 are on the scale of 0 to 1.
        group_by_length: A list or text column. Rows of similar length in it share a step. True
            means the only ragged column.
        group_rows: How many consecutive positions are grouped among themselves.
        prefetch_bytes: The host memory for batches made ahead of time.
    """

    # The defaults of `rank` and `world_size`, once a Trainer has set them.
    _layout: tuple[int, int] | None = None

    def __init__(
        self,
        dataset: Dataset | Mixture,
        batch_size: int | None = None,
        *,
        shuffle: bool = False,
        seed: int = 0,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        collate_fn: Collate | None = None,
        device: Any = "auto",
        pin_memory: bool | Literal["auto"] = "auto",
        non_blocking: bool = True,
        skip_keys: str | Sequence[str] | None = None,
        normalize: Mapping[str, tuple[Any, Any]] | None = None,
        group_by_length: str | bool | None = None,
        group_rows: int = 65536,
        prefetch_bytes: int = 256 * 2**20,
    ) -> None:
        self._dataset, self._source = dataset, source_of(dataset)
        self._order = order = _order(dataset, shuffle, group_by_length, group_rows)
        self._drop_last = checks.flag("drop_last", drop_last)
        self._batch_size = None
        if batch_sampler is None:
            self._batch_size = checks.integer("batch_size", batch_size, 1)
        self._prefetch_bytes = checks.integer("prefetch_bytes", prefetch_bytes, 0)
        # Resolved at each use, since frameworks start `torch.distributed` after making loaders.
        self._ranks = rank, world_size
        ranks.resolve(*self._ranks)
        self._collate = _collate_function(collate_fn, self._source.routing.schema)
        self._wants_seeds = seeds.wants_seeds(self._collate)
        numpy = isinstance(self._collate, Arrays)
        self._devices = DeviceOptions(device, pin_memory, non_blocking, skip_keys, numpy=numpy)
        grouping = {"group_by_length": order.group_by, "group_rows": order.group_rows}
        selection = {"shuffle": order.shuffle, **(grouping if order.group_by else {})}
        self._cursor: Cursor = self._source.cursor(selection, seed)
        if sampler is not None or batch_sampler is not None:
            self._cursor = self._sampler_cursor(sampler, batch_sampler, batch_size)
        # After a state of fewer files was loaded: the last epoch that `_source` has just those for.
        self._earlier_until: int | None = None
        self._normalize = None if normalize is None else Normalize(normalize, dataset.schema)
        self._turn, self._admission = PassStep(0, 0), Admission()
        self._reset_runtime()

    def _sampler_cursor(self, sampler: Any, batch_sampler: Any, batch_size: Any) -> SamplerCursor:
        """The cursor of either kind of sampler. Raises for whatever else would decide its rows."""
        source, option = self._source, "sampler" if batch_sampler is None else "batch_sampler"
        if not isinstance(source, DatasetSource):
            raise OptionError(f"A Mixture has no indices for a {option}. Give it a Dataset.")
        others = {
            "shuffle": self._order.shuffle,
            "group_by_length": self._order.group_by,
            "the Dataset's weights": source.selection.weights,
            "the Dataset's balance": source.selection.balance,
        }
        if batch_sampler is not None:
            others |= {"sampler": sampler is not None, "drop_last": self._drop_last}
            others["batch_size"] = batch_size not in (None, 1)
        for other in (name for name, given in others.items() if given):
            raise OptionError(f"{option} decides the rows by itself. Leave out {other}.")
        given = sampler if batch_sampler is None else batch_sampler
        return SamplerCursor(source, UserSampler(given, option), self._cursor.seed)

    def _reset_runtime(self) -> None:
        self._id = uuid.uuid4().hex
        self._pool = Pool()
        self._head_start = HeadStart(self._source)
        self._meter = Meter()
        self._reporter = Reporter(source_of(self._dataset))
        # The reporter sees to the process's exit itself.
        weakref.finalize(self, self._reporter.finish).atexit = False
        self._pipeline: Pipeline | None = None
        # Identifies the pass that may move the cursor.
        self._pass: object = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same arguments, goes on from the same position and connects by itself."""
        runtime = ("_id", "_pool", "_head_start", "_meter", "_reporter", "_pipeline", "_pass")
        state = {key: value for key, value in vars(self).items() if key not in runtime}
        # A Trainer's layout holds this process's rank, and the copy may go to another.
        return state | {"_cursor": self._placed().resumed(), "_layout": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_runtime()

    @property
    def dataset(self) -> Dataset | Mixture:
        return self._dataset

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    @property
    def sampler(self) -> Any:
        """The one that was given. Otherwise a stand-in on which frameworks call `set_epoch`."""
        given = self._sampler
        return (
            frameworks.Sampler(self.set_epoch) if not given or given.gives_batches else given.given
        )

    @property
    def batch_sampler(self) -> Any:
        """The one that was given, or None. Lightning's validation loop fails without the name."""
        return self._sampler.given if self._sampler and self._sampler.gives_batches else None

    @property
    def epoch(self) -> int:
        """The epoch under way or last run, or the one that was named or loaded since."""
        return self._cursor.epoch

    @property
    def repeated(self) -> bool:
        """Whether the last batch only repeats a row, because its step had fewer rows than ranks."""
        return self._turn.repeats

    def __len__(self) -> int:
        """The steps in a whole epoch. Unless samplers differ, they are the same on every rank."""
        cursor = self._cursor
        return len(self._steps(0, cursor.epoch + cursor.at_end))

    def __iter__(self) -> Iterator[Any]:
        frameworks.refuse_worker()
        self._drop_pipeline()
        self._pass = this_pass = object()
        try:
            while self._pass is this_pass:
                if self._earlier_until is not None:
                    self._enter(self._cursor.next_epoch())
                cursor = self._placed()
                cursor.begin()
                batching = self._batching()
                turns = batching.turns()
                if (first := next(turns, None)) is None:
                    cursor.advance(0, last=True)
                    cursor.commit()
                    return
                self._pipeline = pipeline = self._open(batching, cursor.epoch, is_pass=True)
                meter = pipeline.meter
                for turn in chain([first], turns):
                    rows, stride, is_last, _ = turn
                    held = [pipeline.next()]
                    meter.batches += 1
                    meter.rows += rows
                    cursor.advance(stride, last=is_last)
                    self._turn = turn
                    if is_last:
                        # Some frameworks stop at `len()` and never ask for more.
                        pipeline.close()
                    # Popped, so that this frame does not keep the batch alive.
                    yield held.pop()
                    if self._pipeline is not pipeline:
                        break
                    # The trainer is done with that batch, even if the next one fails.
                    cursor.commit()
                else:
                    return
                # After `rewind` or `load_state_dict`, the same loop goes on from the cursor.
                if self._pass is this_pass and self._cursor.at_end:
                    return
            if not is_last:
                raise BatchwireError(
                    "This iterator was ended by close(), set_epoch() or another pass. "
                    "Use one Loader for each loop that runs at the same time."
                )
        finally:
            if self._pass is this_pass:
                self._drop_pipeline()

    def set_epoch(self, epoch: int, *, step: int | None = None) -> None:
        """Name the epoch of the next pass. A pass that is under way ends.

        Args:
            epoch: The epoch. If it is the one that was just loaded, the loaded position is kept.
            step: Begin at this step of it.
        """
        epoch, position = self._cursor.checked_epoch(epoch), None
        if step is not None and self._sampler and self._sampler.length is None:
            position = checks.integer("step", step, 0) * (self._batch_size or 1)
        elif step is not None:
            steps = self._steps(0, epoch)
            step = checks.integer("step", step, 0, len(steps))
            position = steps.rows if step and step == len(steps) else step * steps.stride
        self._pass = None
        self._drop_pipeline()
        self._enter(epoch)
        self._cursor.set_epoch(epoch, position)

    def state_dict(self) -> dict[str, Any]:
        """A small JSON-safe dict that counts the batches handed over.

        It is equal on all ranks, unless the loader has a sampler.
        """
        return self._placed().state()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Continue from a saved state, with its seed, at any batch size and world size.

        If the data has gained files, the state's epoch is finished on the rows that it had, and the
        next takes in the new ones.

        Args:
            state: What `state_dict` returned.
            strict: False goes on, with a warning, although the data or the selection has changed.
                A dataset begins its next epoch. A mixture's unchanged sources keep their places.
        """
        today, strict = source_of(self._dataset), checks.flag("strict", strict)
        source, state, cause = earlier.find(today, state, strict=strict)
        cursor = self._placed().over(source)
        cursor.load(state, strict=strict, cause=cause)
        self._drop_pipeline()
        self._source, self._cursor, self._head_start = source, cursor, HeadStart(source)
        self._earlier_until = None if source is today else cursor.epoch - (not cursor.has_begun)
        self._enter(cursor.epoch)

    def rewind(self, batch_size: int | None = None) -> None:
        """Take back the last batch, so that its rows come again. Call it on every rank.

        The loop under way goes on from there. If it was left early, the next one does. Once a loop
        has asked for the next batch, or run to its end, the last batch counts as done.

        Args:
            batch_size: The size of all later batches. If it is given and there is no batch to take
                back, as before the first, only the size changes.
        """
        if batch_size is not None and self._batch_size is None:
            raise OptionError("batch_sampler decides the size of a batch. Leave out batch_size.")
        if batch_size is not None:
            self._batch_size = checks.integer("batch_size", batch_size, 1)
        elif not self._cursor.can_rewind:
            raise BatchwireError(
                "There is no batch to take back. rewind() undoes only the last one, once. "
                "To go further back, use load_state_dict()."
            )
        self._cursor.rewind()
        self._drop_pipeline()

    def stats(self) -> dict[str, Any]:
        """The rates, memory and waiting of the pass under way, or else the last, with a verdict."""
        return self._meter.stats()

    def batch_at(self, step: int, epoch: int | None = None) -> Any:
        """This rank's batch at any step. The loader does not move.

        Args:
            step: Counted from the start of the epoch.
            epoch: Defaults to `self.epoch`.
        """
        if self._sampler:
            raise OptionError(
                f"batch_at would have to run the {self._sampler.option} out of turn. "
                "Take that step's indices from it, and ask for dataset[indices]."
            )
        epoch = self.epoch if epoch is None else self._cursor.checked_epoch(epoch)
        steps = self._steps(0, epoch)
        if not len(steps):
            raise OptionError(f"There is no step {step!r}: this loader's epochs are empty.")
        run = steps.run(checks.integer("step", step, 0, len(steps) - 1))
        source, cursor = self._data_of(epoch)
        batching = ByOrder(source, cursor, epoch, steps, [run], HeadStart(source))
        pipeline = self._open(batching, epoch, is_pass=False)
        try:
            return pipeline.next()
        finally:
            pipeline.close()

    def close(self) -> None:
        """End the pass under way and free its stream and buffers. Another may begin later."""
        self._pass = None
        self._drop_pipeline()
        self._pool, self._head_start = Pool(), HeadStart(self._source)
        self._reporter.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getitem__(self, index: object) -> NoReturn:
        raise OptionError(f"{frameworks.NO_DATALOADER} For one batch, use batch_at(step).")

    @property
    def _sampler(self) -> UserSampler | None:
        return self._cursor.sampler if isinstance(self._cursor, SamplerCursor) else None

    def _resolved_ranks(self) -> tuple[int, int]:
        return ranks.resolve(*self._ranks, self._layout)

    def _placed(self) -> Cursor:
        """The cursor, with the ranks as they are now if its state depends on those."""
        if self._sampler:
            self._cursor.ranks = self._resolved_ranks()
        return self._cursor

    def _data_of(self, epoch: int) -> tuple[Source[Any], Cursor]:
        """The source and the cursor of an epoch. They are others if it takes in added files."""
        if self._earlier_until is None or epoch <= self._earlier_until:
            return self._source, self._cursor
        today = source_of(self._dataset)
        return today, self._cursor.grown(today, self._earlier_until + 1)

    def _enter(self, epoch: int) -> None:
        """Takes in added files, if `epoch` is to have them."""
        source, self._cursor = self._data_of(epoch)
        if source is not self._source:
            self._source, self._earlier_until, self._head_start = source, None, HeadStart(source)

    def _steps(self, start: int, epoch: int | None = None) -> Steps:
        """This rank's steps from a position to the end of an epoch, by default the cursor's."""
        size, (rank, world_size) = self._batch_size or 1, self._resolved_ranks()
        if not self._sampler:
            rows = (self._source if epoch is None else self._data_of(epoch)[0]).rows
            return Steps(rows, size, rank, world_size, self._drop_last, start)
        if (items := self._sampler.length) is None:
            raise frameworks.NoLengthError(f"The {self._sampler.option} has no len().")
        return Steps(items, size, drop_last=self._drop_last, start=min(start, items))

    def _next_steps(self) -> Steps:
        """The steps of the next pass, which after a resume are fewer than a whole epoch's."""
        epoch = None if self._sampler else self._cursor.next_epoch()
        return self._steps(self._cursor.next_position, epoch)

    def _batching(self) -> Batching:
        """The batches from the cursor on."""
        source, cursor = self._source, self._cursor
        if isinstance(cursor, SamplerCursor):
            return BySampler(cursor, self._batch_size, self._drop_last, self._prefetch_bytes)
        steps = self._steps(cursor.position)
        return ByOrder(source, cursor, cursor.epoch, steps, steps.runs(), self._head_start)

    def _open(self, batching: Batching, epoch: int, *, is_pass: bool) -> Pipeline:
        refuse_fork()
        source, cursor = self._data_of(epoch)
        cursor.check_reach(epoch)
        rank, world_size = self._resolved_ranks()
        # The end of a `batch_at` must not read as the end of the loader.
        identity = self._id if is_pass else uuid.uuid4().hex
        trainer = pb.Trainer(id=identity, rank=rank, world_size=world_size)
        trainer.host, trainer.process_id = socket.gethostname(), os.getpid()
        placement = self._devices.place(batching.typical_rows * source.routing.row_bytes)
        meter = Meter(placement.device, pinned=placement.pinner is not None)
        buffers = source.buffers(self._prefetch_bytes)
        request = pb.ReadRequest(trainer=trainer, batch_size=batching.batch_size, order=self._order)
        options, limit = ReadOptions(request, buffers, self._admission), buffers.batches
        frames = timed(batching.frames(options, meter), meter)
        collate, spans = self._collate, batching.spans()
        if self._wants_seeds:
            spans, again = tee(spans)
            collate = seeds.seeded(collate, self._cursor.seed, epoch, map(itemgetter(0), again))
        sizes = map(itemgetter(1), spans)
        chunks = make_chunks(frames, sizes, source, collate, placement, self._pool, limit)
        # The last pass shows that this loader makes several, and whether it has time to spare.
        has_time = self._meter.batches and self._meter.wait_fraction < 0.5
        if is_pass and has_time and not self._sampler and self._earlier_until is None:
            receive, runs = partial(source.frames, self._cursor, options), self._steps(0).runs()
            following = partial(self._head_start.fetch, receive, epoch + 1, runs, limit)
            chunks = followed_by(chunks, following)
        who = pb.TrainerReport(trainer=trainer, dataset=source.name, epoch=epoch)
        who.selection = selection_label(source, self._order)
        reporter = self._reporter if is_pass else Reporter(source)
        timeout = min(replicas.timeout for replicas in source.servers)
        stall = Stall(timeout, partial(reporter.log_stall, who, meter))
        pipeline = Pipeline(chunks, options.cancellation.cancel, limit, placement, meter, stall)
        pipeline.on_close(options.idle.close)
        if self._normalize:
            pipeline.finish_with(self._normalize)
        if is_pass:
            self._meter = meter
            reporter.follow(who, meter)
        else:
            pipeline.on_close(reporter.finish)
        return pipeline

    def _drop_pipeline(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is not None:
            pipeline.close()


def _order(data: Dataset | Mixture, shuffle: Any, group_by: Any, group_rows: Any) -> pb.Order:
    """The order that a loader asks for, without its seed and epoch."""
    order = pb.Order(shuffle=checks.flag("shuffle", shuffle))
    group_rows = checks.integer("group_rows", group_rows, 1, MAX_GROUP_ROWS)
    if group_by is None or group_by is False:
        return order
    # The server judges a name, which need not be among the columns sent.
    if not (isinstance(group_by, str) and group_by):
        ragged = column_stats.ragged(data.schema)
        if group_by is not True or len(ragged) != 1:
            raise OptionError(
                "group_by_length must name a column, or be True if just one is ragged, "
                f"not {group_by!r}. {choices('', ragged)}"
            )
        group_by = ragged[0]
    order.group_by, order.group_rows = group_by, group_rows
    return order


def _collate_function(given: Collate | None, schema: pa.Schema) -> Collate:
    collate = Tensors() if given is None else given
    if (isinstance(collate, type) and issubclass(collate, Converter)) or not callable(collate):
        raise OptionError(
            f"collate_fn must be a function, or an instance like Tensors(), not {given!r}."
        )
    if converter := built_in(collate):
        # Both fail now, and not on the background thread, for a wrong key or a missing torch.
        converter._conversion(schema)
        converter._wrapper()
    return collate
