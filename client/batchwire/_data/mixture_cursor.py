"""A mixture's cursor also says how far each source has been used, so that weights can change."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchwire._core import checks
from batchwire._data.blend import Blend
from batchwire._data.cursor import Cursor, check_origin
from batchwire._data.dataset import RemoteSource
from batchwire_proto.errors import BatchwireError, OptionError


class MixtureCursor(Cursor):
    """A cursor that also has the `blend` in force, which loading a state may replace."""

    def __init__(
        self, parts: Sequence[RemoteSource], weights: tuple[int, ...], *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self._sources: list[dict[str, Any]] = [
            {"fingerprint": part.fingerprint, "selection": part.stored_selection} for part in parts
        ]
        self.blend = Blend(weights, 0, (0,) * len(parts))

    def state(self) -> dict[str, Any]:
        used = self.blend.used(self.epoch * self._rows + self.position)
        sources = zip(self._sources, self.blend.weights, used, strict=True)
        return super().state() | {
            "weights_since": self.blend.since,
            "sources": [
                {**source, "selection": dict(source["selection"]), "weight": weight, "used": count}
                for source, weight, count in sources
            ],
        }

    def _load_extras(self, state: Mapping[str, Any], epoch: int, position: int) -> None:
        index, weights = epoch * self._rows + position, self.blend.weights
        used = [checks.integer("A source's used", s.get("used"), 0) for s in state["sources"]]
        since = index
        # Unchanged weights go on in the same rhythm, exactly as an unbroken run does.
        if tuple(source.get("weight") for source in state["sources"]) == weights:
            since = checks.integer("The state's weights_since", state["weights_since"], 0)
        drawn = Blend(weights, since, (0,) * len(used)).used(index)
        self.blend = Blend(weights, since, tuple(a - b for a, b in zip(used, drawn, strict=True)))

    def _check_origin(self, state: Mapping[str, Any]) -> None:
        saved = state.get("sources", [])
        if not isinstance(saved, list) or not all(isinstance(s, Mapping) for s in saved):
            raise OptionError(f"The state's sources must be a list of dicts, not {saved!r}.")
        if len(saved) != len(self._sources):
            raise BatchwireError(
                f"The state is from a mixture of {len(saved)} datasets, not {len(self._sources)}. "
                "To stop using one, keep it with the weight 0."
            )
        for index, (theirs, ours) in enumerate(zip(saved, self._sources, strict=True)):
            check_origin(theirs, ours, f"Source {index} of the state")
        super()._check_origin(state)
