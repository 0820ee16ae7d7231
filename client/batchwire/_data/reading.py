"""Planning and receiving the rows of an epoch, in the order that a cursor is in."""

from batchwire._core.frames import Frames
from batchwire._core.meter import Meter
from batchwire._data import feeds
from batchwire._data.cursor import Cursor
from batchwire._data.fetch import Fetch
from batchwire._net.options import ReadOptions
from batchwire_proto.order.picks import Plan
from batchwire_proto.steps import Runs


def plan(cursor: Cursor, options: ReadOptions, epoch: int) -> Plan:
    """The plan of an epoch's positions."""
    orders = zip(cursor.source.parts, cursor.orders(options.request.order, epoch), strict=True)
    return cursor.plan([part.plan(order, options) for part, order in orders], epoch)


def fetch(cursor: Cursor, options: ReadOptions, epoch: int) -> Fetch:
    """What receives the rows that an epoch's plan picks."""
    orders = cursor.orders(options.request.order, epoch)
    seeds = [order.seed for order in orders]
    return Fetch(cursor.source.routing, orders[0], seeds, options, follows_order=True)


def frames(
    cursor: Cursor, options: ReadOptions, epoch: int, runs: list[Runs], meter: Meter
) -> Frames:
    """The rows at these positions of an epoch."""
    most = min(part.block_rows(options.request) for part in cursor.source.parts)
    feed = feeds.planned(plan(cursor, options, epoch), runs, options, most)
    yield from fetch(cursor, options, epoch).frames(feed, meter)
