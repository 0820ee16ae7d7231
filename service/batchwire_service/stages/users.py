"""What the stages of users' code share: their names, their inputs and when their seeds vary."""

from collections.abc import Sequence

from batchwire_service.config.dataset import DatasetSettings
from batchwire_service.stages.base import Stage


class UsersStage(Stage):
    """The base of the stages `source`, `map` and `transform`.

    Attributes:
        varies_when_shuffled: The code may draw from the global generators, and has no parameter
            `augment` by which to turn that off. So a shuffled loader is taken to want it.
    """

    varies_when_shuffled = False
    _inputs: list[str]

    def _name_code(self, settings: DatasetSettings, *arguments: object) -> str:
        """Sets the title and the fingerprint, and gives the `module:function` of the settings."""
        name, version = str(getattr(settings, self.name)), getattr(settings, f"{self.name}_version")
        self.title = f"the {self.name} {name}"
        self.fingerprint = [name, *arguments, None if version is None else str(version)]
        self._is_versioned = version is not None
        return name

    def follows_epoch(self, *, augment: bool, shuffle: bool) -> bool:
        return augment or (shuffle and self.varies_when_shuffled)

    def inputs(self, names: Sequence[str]) -> Sequence[str]:
        """All columns: the code gets every one, whichever of its results are selected."""
        return self._inputs

    def _not_reproducible(self, evidence: str) -> str:
        return (
            f"{self.title[0].upper()}{self.title[1:]} is not reproducible: {evidence}. Draw only "
            "from the global generators of random, NumPy and torch, or from ones that you seed for "
            "each row, and let no row depend on another."
        )
