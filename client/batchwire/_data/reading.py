"""Planning and receiving the rows of an epoch, in the order that a cursor is in."""

from batchwire._core.frames import Frames
from batchwire._core.meter import Meter
from batchwire._data import feeds
from batchwire._data.cursor import Cursor
from batchwire._data.feeds import Feed
from batchwire._data.fetch import Fetch
from batchwire._net.options import ReadOptions
from batchwire_proto.order.picks import Plan
from batchwire_proto.steps import Runs


def plan(cursor: Cursor, options: ReadOptions, epoch: int) -> Plan:
    """The plan of an epoch's positions."""
    orders = zip(cursor.source.parts, cursor.orders(epoch), strict=True)
    return cursor.plan([part.plan(order, options) for part, order in orders], epoch)


def picked(cursor: Cursor, options: ReadOptions, epoch: int, feed: Feed, meter: Meter) -> Frames:
    """The rows that a feed picks from an epoch."""
    return Fetch(cursor.source.routing, cursor.orders(epoch), options).frames(feed, meter)


def frames(
    cursor: Cursor, options: ReadOptions, epoch: int, runs: list[Runs], meter: Meter
) -> Frames:
    """The rows at these positions of an epoch."""
    limits = (part.grouped_rows(options.request) for part in cursor.source.parts)
    most = min(limits) if cursor.order.group_by else None
    feed = feeds.planned(plan(cursor, options, epoch), runs, options, most)
    yield from picked(cursor, options, epoch, feed, meter)
