"""How many frames go to a worker in one call.

A call costs the main process several times what sending a frame does, which decides how many
workers it can feed. But a long task delays its first frame, and can leave other workers idle.
"""

from batchwire_proto.frames import LARGE_FRAME_BYTES
from batchwire_service.core.budget import Budget
from batchwire_service.datasets.staging import Staging
from batchwire_service.serving.reading import FrameRows
from batchwire_service.stages.workers.pool import MAX_RESULTS

# Consecutive frames that are made together.
Task = list[FrameRows]

_LONGEST_SECONDS = 0.25


def claim_ahead(task: Task) -> int:
    """The bytes to claim for frames that are made before they are asked for."""
    return sum(2 * max(part.size, LARGE_FRAME_BYTES) for part in task)


class TaskSizer:
    """Chooses the frames of each task, for a Read of `rows` with `depth` tasks under way at once.

    Tasks grow from one frame at the Read's start, and shrink to one towards its end.
    """

    def __init__(self, staging: Staging | None, rows: int, depth: int, budget: Budget) -> None:
        self._staging, self._depth, self._budget = staging, depth, budget
        self._begun, self._left = 0, rows

    def allows(self, task: Task) -> bool:
        """Whether these frames may be made together."""
        rate = self._staging.rows_a_second if self._staging else 0
        # Each worker has one task running and one waiting.
        workers = self._depth / 2
        rows = min(rate * _LONGEST_SECONDS, min(self._begun, self._left) / workers)
        return (
            len(task) <= MAX_RESULTS
            and _rows(task) <= rows
            and self._depth * claim_ahead(task) <= self._budget.free // 2
        )

    def begin(self, task: Task) -> None:
        self._begun += (rows := _rows(task))
        self._left -= rows

    def begin_anew(self, abandoned: Task) -> None:
        self._begun = 0
        self._left += _rows(abandoned)


def _rows(task: Task) -> int:
    return sum(len(part.rows) for part in task)
