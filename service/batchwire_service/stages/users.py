"""What the stages of users' code share: their identity, and the seeding of each row."""

import logging
from collections.abc import Callable, Iterable, Iterator

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.core.errors import RowError
from batchwire_service.stages.base import Seeds, Stage
from batchwire_service.user_code import functions, generators
from batchwire_service.user_code.values import MisfitError

log = logging.getLogger(__name__)

# Makes one row, as often as it is called.
Maker = Callable[[], object]


class UsersStage(Stage):
    """The base of the stages `source`, `map` and `transform`.

    Attributes:
        varies_when_shuffled: The code may draw from the global generators, and has no parameter
            `augment` by which to turn that off. So a shuffled loader is taken to want it.
    """

    varies_when_shuffled = False

    def _name_code(self, settings: DatasetSettings, *arguments: object) -> str:
        """Sets the title and the fingerprint, and gives the `module:function` of the settings."""
        name, version = str(getattr(settings, self.name)), getattr(settings, f"{self.name}_version")
        self.title = f"the {self.name} {name}"
        self.fingerprint = [name, *arguments, None if version is None else str(version)]
        self._is_versioned = version is not None
        return name

    def follows_epoch(self, *, augment: bool, shuffle: bool) -> bool:
        return augment or (shuffle and self.varies_when_shuffled)

    def _seeded(self, makers: Iterable[Maker], seeds: Seeds) -> Iterator[object]:
        """Makes each row under the global generators, seeded for it. Only a worker may."""
        generators.use_one_thread()
        for row, seed, make in zip(seeds.rows.tolist(), seeds.values.tolist(), makers, strict=True):
            generators.seed(seed)
            try:
                made = make()
            except BaseException as error:
                raise self._row_failure(row, error) from None
            yield made

    def _row_failure(self, row: int, error: BaseException) -> RowError:
        if isinstance(error, MisfitError):
            return RowError(row, f"{self.title} {error}")
        log.error("On row %d, %s failed.", row, self.title, exc_info=error)
        problem = f"{self.title} {functions.raised(error)}"
        return RowError(row, f"{problem.rstrip('.')}. The server's log has the traceback.")

    def _not_reproducible(self, evidence: str) -> str:
        return (
            f"{self.title[0].upper()}{self.title[1:]} is not reproducible: {evidence}. Draw only "
            "from the global generators of random, NumPy and torch, or from ones that you seed for "
            "each row, and let no row depend on another."
        )
