"""The one wiring of a dataset's order, which trainers run, and servers for a Read by runs.

    Epochs( Windowed( Grouped( draws( shuffled( positions )))))

Each part is an index map that wraps the next, and is left out if the order does not ask for it.
`Epochs` makes a `Plan` of them. `mixed.Mixed` makes one plan of several.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.errors import OptionError
from batchwire_proto.hashing import keys
from batchwire_proto.nesting import Indices
from batchwire_proto.order import permutation
from batchwire_proto.order.draws import Draws
from batchwire_proto.order.epochs import Epochs
from batchwire_proto.order.grouped import MAX_GROUP_ROWS, Grouped
from batchwire_proto.order.picks import IndexMap, Plan
from batchwire_proto.order.windowed import GroupSizes, Windowed

# The newest `Order.version`. All give the same rows. Each has fields that an older server would
# ignore, so a client names the version that it needs.
ORDER_VERSION = 4


class Extent(NamedTuple):
    """What a plan must know of a selection.

    Attributes:
        lengths: Gives the lengths of the rows at some indices in an epoch. Only grouping calls it.
        groups: In stream mode, the sizes of the row groups.
        draws: An epoch's draws, unless the table that is indexed makes them itself.
    """

    rows: int
    lengths: Callable[[int, Indices], Indices]
    groups: GroupSizes | None = None
    draws: Draws | None = None


def plan_of(order: pb.Order, extent: Extent, check: Callable[[], None]) -> Plan:
    """The plan of one selection. `check` is called during long work, and raises to give up."""

    def arranged(epoch: int, turn: int, size: int, seed: int, rows: IndexMap) -> IndexMap:
        """Shuffles and groups `size` rows of `epoch`, keyed by `seed` and `turn`."""
        shuffle = permutation.shuffled(size, seed, turn) if order.shuffle else _unchanged

        def ungrouped(positions: Indices) -> Indices:
            check()
            return rows(shuffle(positions))

        if not order.group_by:
            return ungrouped
        flipped = order.shuffle and bool(keys("group", seed, turn)[0] & 1)
        return Grouped(ungrouped, size, order.group_rows, flipped, partial(extent.lengths, epoch))

    def of_lap(lap: int) -> IndexMap:
        epoch = order.epoch + lap
        if extent.groups:
            return Windowed(extent.groups.windows(order, epoch), partial(arranged, epoch, 0))
        rows = partial(extent.draws, order.seed, epoch) if extent.draws else _unchanged
        return arranged(epoch, epoch, extent.rows, order.seed, rows)

    return Epochs(extent.rows, of_lap)


def check_order(order: pb.Order) -> None:
    """Raises unless this server can give the order."""
    if not 1 <= order.version <= ORDER_VERSION:
        raise OptionError(
            f"This server knows order versions 1 to {ORDER_VERSION}, not {order.version}. "
            "Upgrade the server."
        )
    if order.group_by and not 0 < order.group_rows <= MAX_GROUP_ROWS:
        raise OptionError(f"group_rows must be from 1 to {MAX_GROUP_ROWS}.")


def _unchanged(indices: Indices) -> Indices:
    return indices
