"""The plan that first gives rows that were left over from an earlier order."""

from collections.abc import Callable
from dataclasses import dataclass

from batchwire_proto.nesting import Indices
from batchwire_proto.order.picks import Picks, Plan


@dataclass(frozen=True)
class Preceded:
    """Maps rising positions as `plan` does, except that those just before `stop` get `left`.

    Attributes:
        left: Gives the rows that are left over. It is called only if one of them is wanted.
    """

    plan: Plan
    stop: int
    left: Callable[[], Picks]

    def __call__(self, positions: Indices) -> Picks:
        early = int(positions.searchsorted(self.stop))
        pieces = [self.left()[positions[:early] - self.stop]] if early else []
        if early < len(positions):
            pieces.append(self.plan(positions[early:]))
        return Picks.joined(pieces)
