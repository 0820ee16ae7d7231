"""Receiving the rows that a mixture draws from its sources, within a limit on bytes and streams.

A few sources each keep a stream open. Hundreds cannot, since each would cost the server a stream
and the trainer a window and a frame. They are asked a block of positions at a time, each for just
its rows of that block, in short calls of which only a few are under way.

Interleaving decodes a frame of every source at once, so frames are held and counted uncompressed.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from batchwire._core.frames import ReceivedFrame
from batchwire._core.meter import Meter, WaitTimes
from batchwire._data.blend import Blend
from batchwire._net.receiver import RowReceiver
from batchwire_proto import steps
from batchwire_proto.nesting import Indices
from batchwire_proto.steps import Runs

# Some positions, and for each source the frames that hold its rows at them.
Block = tuple[list[Runs], Sequence[Iterator[ReceivedFrame]]]
# Makes the receiver of a source, by its index, which counts in the meter that it is given.
Connect = Callable[[int, Meter], RowReceiver]

# A rank's share of a source is irregular, so it is asked for run by run, this many to a call.
_RUNS_IN_CALL = 2048
# The first block is small, so that the first batch comes soon. Each is at most this much larger.
_GROWTH = 4


def by_streams(
    connect: Connect, blend: Blend, runs: list[Runs], meter: Meter
) -> Generator[Block, None, None]:
    """One block of all the positions, whose frames come as they are taken."""

    def stream(source: int) -> Generator[ReceivedFrame, None, None]:
        receiver, left = connect(source, meter), runs
        while left:
            some = _first_block(left, steps.total(left))
            yield from receiver.receive_whole(_own(next(islice(_used(blend, some), source, None))))
            left = steps.skip(left, steps.total(some))

    with contextlib.ExitStack() as stack:
        sources = range(len(blend.weights))
        yield runs, [stack.enter_context(contextlib.closing(stream(each))) for each in sources]


@dataclass
class BlockFetcher:
    """Fetches whole blocks, each sized by the rows of the last.

    Attributes:
        calls: How many are under way at once.
        limit: A block that passes this many bytes is dropped, and asked for again in parts.
    """

    connect: Connect
    blend: Blend
    meter: Meter
    calls: int
    limit: int

    def blocks(self, runs: list[Runs], rows: int, max_rows: int) -> Generator[Block, None, None]:
        """`rows` is the size of the first."""
        self.meter.short_calls = True
        while runs:
            block = _first_block(runs, rows)
            rows = steps.total(block)
            frames, taken = self._fetch(block, self.limit if rows > 1 else float("inf"))
            held = sum(frame.nbytes for own in frames for frame in own)
            fitting = self.limit // 2 * taken.received_rows // held
            if taken.received_rows < rows:
                rows = max(1, min(fitting, rows // 2))
            else:
                self.meter.received_rows += rows
                self.meter.received_bytes += taken.received_bytes
                yield block, [iter(own) for own in frames]
                runs, rows = steps.skip(runs, rows), max(1, min(fitting, _GROWTH * rows, max_rows))
            # The caller may still hold the iterators.
            for own in frames:
                own.clear()

    def _fetch(self, block: list[Runs], limit: float) -> tuple[list[list[ReceivedFrame]], Meter]:
        """The frames of each source, and their count, which falls short if `limit` was passed."""
        frames: list[list[ReceivedFrame]] = [[] for _ in self.blend.weights]
        drawn = ((source, _own(used)) for source, used in enumerate(_used(self.blend, block)))
        wanted = ((source, own) for source, own in drawn if own)
        meters, lock = [Meter() for _ in range(self.calls)], threading.Lock()
        held = dict.fromkeys(meters, 0)
        errors: list[Exception] = []
        began, before = time.perf_counter(), replace(self.meter.receiving)

        def may_go_on() -> bool:
            return not errors and sum(held.values()) <= limit

        def call(meter: Meter) -> bool:
            with lock:
                source, own = next(wanted, (0, None))
            if own:
                with contextlib.closing(self.connect(source, meter).receive_whole(own)) as coming:
                    for frame in coming:
                        frames[source].append(frame)
                        held[meter] += frame.nbytes
                        with lock:
                            self._share_out(meters, time.perf_counter() - began, before)
                        if not may_go_on():
                            break
            return bool(own)

        def lane(meter: Meter) -> None:
            try:
                while may_go_on() and call(meter):
                    pass
            except Exception as error:
                errors.append(error)

        lanes = [
            threading.Thread(target=lane, args=(meter,), name="batchwire-source", daemon=True)
            for meter in meters
        ]
        for thread in lanes:
            thread.start()
        for thread in lanes:
            thread.join()
        if errors:
            raise errors[0]
        total = Meter()
        total.received_rows = sum(meter.received_rows for meter in meters)
        total.received_bytes = sum(meter.received_bytes for meter in meters)
        return frames, total

    def _share_out(self, meters: list[Meter], seconds: float, before: WaitTimes) -> None:
        """The calls overlap, so the time that they have taken together is shared out by cause."""
        server = sum(meter.receiving.server for meter in meters)
        share = server / (server + sum(meter.receiving.network for meter in meters) or 1)
        self.meter.receiving.server = before.server + seconds * share
        self.meter.receiving.network = before.network + seconds * (1 - share)
        self.meter.note_progress()


def _first_block(runs: list[Runs], rows: int) -> list[Runs]:
    """At most `rows` positions, in few enough runs for one call."""
    for _, length, stride, repeats in runs:
        if stride != length and repeats > _RUNS_IN_CALL:
            rows = min(rows, length * _RUNS_IN_CALL)
    return steps.first(runs, rows)


def _used(blend: Blend, runs: list[Runs]) -> Iterator[Indices]:
    """For one source after another: the rows that it has given before and after each run."""
    bounds = []
    for start, length, stride, repeats in runs:
        if stride == length:
            length, repeats = length * repeats, 1
        bounds.append(start + stride * np.arange(repeats)[:, None] + np.array([0, length]))
    return blend.used_by_each(np.concatenate(bounds))


def _own(used: Indices) -> list[Runs]:
    return [Runs(first, end - first) for first, end in used[used[:, 1] > used[:, 0]].tolist()]
