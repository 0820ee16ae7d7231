"""The loader holds the cursor. The server holds none.

A batch is a pure function of the data, the seed, the epoch, the position, the batch size, the rank
and the world size. So the loader can drop its pipeline at any time, with all that was prefetched,
and open another at its cursor.
"""

import copy
import os
import socket
import uuid
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice, tee
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, Literal, NoReturn, Self

import pyarrow as pa

from batchwire._convert.collate import Arrays, Converter, Tensors
from batchwire._convert.memory import Pool
from batchwire._core import checks, ranks
from batchwire._core.meter import Meter
from batchwire._data.course import Course, RankBatch
from batchwire._data.cursor import Cursor
from batchwire._data.cuttings import EvenCutting
from batchwire._data.dataset import Dataset
from batchwire._data.history import StepSize
from batchwire._data.mixture import Mixture
from batchwire._data.origins import origins
from batchwire._data.sampler import UserSampler
from batchwire._data.sampler_cursor import SamplerCursor
from batchwire._data.source import source_of
from batchwire._device.normalize import Normalize
from batchwire._device.placement import DeviceOptions
from batchwire._loader import frameworks, seeds
from batchwire._loader.batching import Batching, ByOrder, BySampler, OneBatch, PassStep
from batchwire._loader.by_budget import ByBudget
from batchwire._loader.head_start import HeadStart
from batchwire._loader.ordering import Budgeter, cursor_of, order_of, sampler_cursor, within_budget
from batchwire._loader.pipeline import Collate, Pipeline, built_in, followed_by, make_chunks, timed
from batchwire._loader.prefetch import Prefetcher, Stall
from batchwire._loader.report import Reporter, selection_label
from batchwire._net.backoff import Admission
from batchwire._net.endpoint import refuse_fork
from batchwire._net.options import ReadOptions
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import BatchwireError, OptionError


class Loader:
    """Iterates over a dataset in batches. Each `for` loop is the next epoch.

    Args:
        dataset: What to read.
        batch_size: The rows in a batch, on each rank. Leave it out with `batch_sampler`.
        max_tokens: Vary the rows of a batch, so that it has at most so many tokens or samples,
            padding included. `batch_size` is then optional, and caps the rows.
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
            means the only ragged column. It is also the column that `max_tokens` counts.
        group_rows: How many consecutive positions are grouped among themselves.
        prefetch_bytes: The host memory for batches made ahead of time.
    """

    # The defaults of `rank` and `world_size`, once a Trainer has set them.
    _layout: tuple[int, int] | None = None
    # What `len()` first gave, which a framework may have kept.
    _first_length = 0
    # The step that `set_epoch` has named for the next pass, if any.
    _aim: frameworks.Aim | None = None

    def __init__(
        self,
        dataset: Dataset | Mixture,
        batch_size: int | None = None,
        *,
        max_tokens: int | None = None,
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
        self._dataset, source, is_budgeted = dataset, source_of(dataset), max_tokens is not None
        order = order_of(source, shuffle, group_by_length, group_rows, is_budgeted=is_budgeted)
        self._drop_last = checks.flag("drop_last", drop_last)
        self._batch_size = None
        if batch_sampler is None and not (is_budgeted and batch_size is None):
            self._batch_size = checks.integer("batch_size", batch_size, 1)
        self._prefetch_bytes = checks.integer("prefetch_bytes", prefetch_bytes, 0)
        # Resolved at each use, since frameworks start `torch.distributed` after making loaders.
        self._ranks = rank, world_size
        ranks.resolve(*self._ranks)
        self._collate = _collate_function(collate_fn, source.routing.schema)
        self._wants_seeds = seeds.wants_seeds(self._collate)
        numpy = isinstance(self._collate, Arrays)
        self._devices = DeviceOptions(device, pin_memory, non_blocking, skip_keys, numpy=numpy)
        cursor = cursor_of(source, order, seed, is_budgeted=is_budgeted)
        if sampler is not None or batch_sampler is not None:
            cursor = sampler_cursor(cursor, sampler, batch_sampler, batch_size, drop_last=drop_last)
        self._course = Course(cursor)
        self._budgeter = Budgeter(source, order.group_by, self._collate) if is_budgeted else None
        self._budget = self._budgeter(max_tokens, self._batch_size) if self._budgeter else None
        self._normalize = None if normalize is None else Normalize(normalize, dataset.schema)
        self._turn, self._admission = PassStep(0, 0), Admission()
        self._reset_runtime()

    def _reset_runtime(self) -> None:
        self._id = uuid.uuid4().hex
        self._pool = Pool()
        self._head_start = HeadStart()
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
        course = copy.copy(self._placed())
        course.cursor = course.cursor.resumed()
        return state | {"_course": course, "_layout": None}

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
    def max_tokens(self) -> int | None:
        return self._budget.tokens if self._budget else None

    @property
    def sampler(self) -> Any:
        """The given sampler, or else a stand-in on which frameworks call `set_epoch`."""
        if self._sampler and not self._sampler.gives_batches:
            return self._sampler.given
        return SimpleNamespace(set_epoch=self._turn_epoch)

    @property
    def batch_sampler(self) -> Any:
        """The given batch sampler, or None. Lightning's validation loop fails without the name."""
        return self._sampler.given if self._sampler and self._sampler.gives_batches else None

    @property
    def epoch(self) -> int:
        """The epoch under way or last run, or the one that was named or loaded since."""
        return self._cursor.epoch

    @property
    def step(self) -> int:
        """The steps of `epoch` that have been handed over or skipped: the number of the next."""
        return self._course.step(self._size())

    @property
    def repeated(self) -> bool:
        """Whether the last batch only repeats a row, because its step had fewer rows than ranks."""
        return self._turn.repeats

    def __len__(self) -> int:
        """The steps in a whole epoch. Unless samplers differ, they are the same on every rank.

        Under `max_tokens` the first call reads the length of every row.
        """
        steps = self._count(self._cursor.epoch + self._cursor.at_end)
        self._first_length = self._first_length or steps
        return steps

    def __iter__(self) -> Iterator[Any]:
        frameworks.refuse_worker()
        self._drop_pipeline()
        self._pass = this_pass = object()
        try:
            while self._pass is this_pass:
                cursor, self._aim = self._placed().begin(self._size()), None
                options = self._options(cursor, self._id)
                batching = self._batching(options)
                turns = batching.turns()
                if not (first := list(islice(turns, 1))):
                    cursor.advance(0, last=True)
                    cursor.commit()
                    return
                self._pipeline = pipeline = self._open(batching, options)
                meter = self._meter
                for coming in chain(first, turns):
                    held = [pipeline.next()]
                    turn = coming if isinstance(coming, PassStep) else coming()
                    rows, stride, is_last, _ = turn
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
                    if is_last:
                        return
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
        """Name the epoch of the next pass. A pass under way ends, or goes on from its `step`.

        Args:
            epoch: The epoch. If it is the one that was just loaded, the loaded position is kept.
            step: Begin with the first row of this step of it. Steps are counted as they were taken.
        """
        epoch, before, size = self._cursor.checked_epoch(epoch), self._cursor, self._size()
        is_new, is_within = not (before.history.legs or before.has_begun), epoch == before.epoch
        self._course.set_epoch(epoch, step, size)
        self._aim = frameworks.Aim(epoch, step, is_new) if step else None
        if not (step and is_within):
            self._pass = None
        self._drop_pipeline()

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
        self._placed().load(state, self._size(), strict=checks.flag("strict", strict))
        self._aim = None
        self._drop_pipeline()

    def rewind(self, batch_size: int | None = None, *, max_tokens: int | None = None) -> None:
        """Take back the last batch, so that its rows come again. Call it on every rank.

        The loop under way goes on from there. If it was left early, the next one does. Once a loop
        has asked for the next batch, or run to its end, the last batch counts as done. With a new
        size and no batch to take back, as before the first, only the size changes.

        Args:
            batch_size: The size of all later batches.
            max_tokens: The budget of all later batches, for a loader that was made with one.
        """
        if batch_size is not None and self.batch_sampler is not None:
            raise OptionError("batch_sampler decides the size of a batch. Leave out batch_size.")
        if max_tokens is not None and not self._budgeter:
            raise OptionError("This Loader was made without max_tokens. Give batch_size instead.")
        if batch_size is None and max_tokens is None and not self._cursor.can_rewind:
            raise BatchwireError(
                "There is no batch to take back. rewind() undoes only the last one, once. "
                "To go further back, use load_state_dict()."
            )
        rows = self._batch_size
        if batch_size is not None:
            rows = checks.integer("batch_size", batch_size, 1)
        if self._budgeter:
            tokens = self.max_tokens if max_tokens is None else max_tokens
            self._budget = self._budgeter(tokens, rows)
        self._batch_size = rows
        self._cursor.rewind()
        self._drop_pipeline()

    def stats(self) -> dict[str, Any]:
        """The rates, memory and waiting of the pass under way, or else the last, with a verdict."""
        return self._meter.stats()

    def batch_at(self, step: int, epoch: int | None = None) -> Any:
        """This rank's batch at any step, as it was taken or will be. The loader does not move.

        Args:
            step: Counted from the start of the epoch.
            epoch: Defaults to `self.epoch`.
        """
        found = self._rank_batch("batch_at", step, epoch)
        # The end of a `batch_at` must not read as the end of the loader.
        options = self._options(found.cursor, uuid.uuid4().hex)
        with self._open(OneBatch(found), options) as pipeline:
            return pipeline.next()

    def origins(self, step: int, epoch: int | None = None) -> pa.Table:
        """Where the rows of `batch_at(step, epoch)` come from. Nothing is decoded.

        The table has a line for each row, or for each document of a packed row: its `index` in the
        batch, its `dataset`, its `file`, and its `row` in that file.

        Args:
            step: Counted from the start of the epoch.
            epoch: Defaults to `self.epoch`.
        """
        return origins(self._rank_batch("origins", step, epoch))

    def close(self) -> None:
        """End the pass under way and free its stream and buffers. Another may begin later."""
        self._pass = None
        self._drop_pipeline()
        self._pool, self._head_start = Pool(), HeadStart()
        self._reporter.finish()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getitem__(self, index: object) -> NoReturn:
        raise OptionError(f"{frameworks.NO_DATALOADER} For one batch, use batch_at(step).")

    @property
    def _cursor(self) -> Cursor:
        return self._course.cursor

    @property
    def _sampler(self) -> UserSampler | None:
        return self._cursor.sampler if isinstance(self._cursor, SamplerCursor) else None

    def _resolved_ranks(self) -> tuple[int, int]:
        return ranks.resolve(*self._ranks, self._layout)

    def _placed(self) -> Course:
        """The course, after telling a sampler's cursor the ranks, on which its state depends."""
        if isinstance(self._cursor, SamplerCursor):
            self._cursor.ranks = self._resolved_ranks()
        return self._course

    def _turn_epoch(self, epoch: int) -> None:
        """`set_epoch` for a framework. Raises if that has cut an epoch to another's length."""
        cursor = self._cursor
        is_left = cursor.can_rewind and not cursor.at_end
        if self._budget and is_left and cursor.step == self._first_length != len(self):
            raise BatchwireError(
                f"Epoch {cursor.epoch} was left after {cursor.step} of its {len(self)} steps, "
                "which was the len() of an earlier one. Under max_tokens the epochs of this data "
                "differ in length, so ask for len() in each: give Lightning's Trainer "
                "reload_dataloaders_every_n_epochs=1."
            )
        self.set_epoch(epoch)

    def _size(self) -> StepSize:
        """The size of the steps to come. A sampler's are those of one rank."""
        world_size = 1 if self._sampler else self._resolved_ranks()[1]
        rows = 0 if self._budget else self._batch_size or 1
        return StepSize(rows, world_size, self._drop_last, self._budget)

    def _count(self, epoch: int, start: int = 0) -> int:
        """The steps from a position to the end of an epoch."""
        if self._sampler and self._sampler.length is None:
            raise frameworks.NoLengthError(f"The {self._sampler.option} has no len().")
        return self._course.count(epoch, start, self._size())

    def _next_count(self) -> int:
        """The steps of the next pass, which after a resume are fewer than a whole epoch's."""
        epoch = self.epoch if self._sampler else self._cursor.next_epoch()
        return self._count(epoch, self._cursor.next_position)

    def _rank_batch(self, method: str, step: int, epoch: int | None) -> RankBatch:
        if self._sampler:
            raise OptionError(
                f"{method} would have to run the {self._sampler.option} out of turn. "
                "Take that step's indices from it, and ask for dataset[indices]."
            )
        epoch = self._cursor.checked_epoch(self.epoch if epoch is None else epoch)
        return self._course.batch(epoch, step, self._size(), self._resolved_ranks()[0])

    def _batching(self, options: ReadOptions) -> Batching:
        """The batches from the cursor on."""
        cursor, size, (rank, _) = self._cursor, self._size(), self._resolved_ranks()
        cursor.check_reach(cursor.epoch)
        if isinstance(cursor, SamplerCursor):
            return BySampler(cursor, self._batch_size, self._drop_last, self._prefetch_bytes)
        if size.budget:
            return ByBudget(cursor, size, rank, options)
        steps = EvenCutting(cursor.rows, size).steps(cursor.position, rank)
        return ByOrder(cursor, steps, self._head_start)

    def _options(self, cursor: Cursor, identity: str) -> ReadOptions:
        refuse_fork()
        rank, world_size = self._resolved_ranks()
        trainer = pb.Trainer(id=identity, rank=rank, world_size=world_size)
        trainer.host, trainer.process_id = socket.gethostname(), os.getpid()
        request = pb.ReadRequest(trainer=trainer)
        return ReadOptions(request, cursor.source.buffers(self._prefetch_bytes), self._admission)

    def _open(self, batching: Batching, options: ReadOptions) -> Pipeline:
        """Starts the pipeline of a pass, or of `batch_at`."""
        cursor, epoch = batching.cursor, batching.epoch
        source, trainer, limit = cursor.source, options.request.trainer, options.buffers.batches
        options.request.batch_size, is_pass = batching.batch_size, trainer.id == self._id
        placement = self._devices.place(batching.typical_rows * source.routing.row_bytes)
        meter = Meter(placement.device, pinned=placement.pinner is not None)
        frames = timed(batching.frames(options, meter), meter)
        collate, spans = self._collate, batching.spans()
        if self._wants_seeds:
            spans, again = tee(spans)
            collate = seeds.seeded(collate, cursor.seed, epoch, map(itemgetter(0), again))
        if self._budget and is_pass and not built_in(collate):
            collate = within_budget(collate, cursor.order.group_by, self._budget.tokens)
        sizes = map(itemgetter(1), spans)
        chunks = make_chunks(frames, sizes, source, collate, placement, self._pool, limit)
        # The last pass shows that this loader makes several, and whether it has time to spare.
        has_time = self._meter.batches and self._meter.read()[0].wait_fraction < 0.5
        if has_time and isinstance(batching, ByOrder):
            chunks = followed_by(chunks, partial(batching.fetch_head_start, options))
        who = pb.TrainerReport(trainer=trainer, dataset=source.name, epoch=epoch)
        who.selection = selection_label(source, cursor.order)
        reporter = self._reporter if is_pass else Reporter(source)
        timeout = min(replicas.timeout for replicas in source.servers)
        stall = Stall(timeout, partial(reporter.log_stall, who, meter))
        feed = Prefetcher(chunks, options, meter, stall)
        pipeline = Pipeline(feed, placement, meter, self._normalize)
        pipeline.callback(options.idle.close)
        if is_pass:
            self._meter = meter
            reporter.follow(who, meter)
        else:
            pipeline.callback(reporter.finish)
        return pipeline

    def _drop_pipeline(self) -> None:
        pipeline, self._pipeline = self._pipeline, None
        if pipeline is not None:
            pipeline.close()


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
