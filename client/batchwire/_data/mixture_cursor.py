"""A mixture's cursor also says how far each source has been used, so that weights can change."""

from collections.abc import Mapping, Sequence
from typing import Any

from batchwire._data.blend import Blend
from batchwire._data.cursor import Cursor, check_origin, integer, malformed
from batchwire._data.dataset import RemoteSource
from batchwire_proto.errors import BatchwireError, OptionError

# Rows are counted from the start of the whole run in 64 bits, and a server counts those of one
# source up to 2**62.
_MAX_INDEX, _MAX_USED = 2**63 - 1, 2**62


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

    def check_reach(self, epoch: int) -> None:
        self._check_index("epoch", epoch)
        counts = zip(self.blend.weights, self.blend.used(epoch * self._rows), strict=True)
        if any(used > (_MAX_USED if weight else _MAX_INDEX) for weight, used in counts):
            raise OptionError(
                f"epoch {epoch} is too large: this mixture would have drawn more than 2**62 rows "
                "from one dataset by then. Use a smaller epoch."
            )

    def _check_index(self, name: str, epoch: int) -> None:
        integer(name, epoch, 0, _MAX_INDEX // self._rows - 1)

    def _load_extras(self, state: Mapping[str, Any], epoch: int, position: int) -> None:
        self._check_index("The state's epoch", epoch)
        index, weights, sources = (
            epoch * self._rows + position,
            self.blend.weights,
            state["sources"],
        )
        used = [
            integer(
                f"The state's sources[{number}]['used']",
                source.get("used"),
                0,
                _MAX_USED if weights[number] else _MAX_INDEX,
            )
            for number, source in enumerate(sources)
        ]
        since, saved = index, tuple(source.get("weight") for source in sources)
        try:
            unchanged = saved == weights
        except Exception:
            raise malformed("Each weight in the state's sources must be a number", saved) from None
        # Unchanged weights go on in the same rhythm, exactly as an unbroken run does.
        if unchanged:
            since = integer("The state's weights_since", state["weights_since"], 0)
        drawn = Blend(weights, since, (0,) * len(used)).used(index)
        base = tuple(a - b for a, b in zip(used, drawn, strict=True))
        if max(base) > _MAX_INDEX:
            raise malformed("The state's weights_since must fit its sources' used rows", since)
        self.blend = Blend(weights, since, base)

    def _check_origin(self, state: Mapping[str, Any]) -> None:
        saved = state.get("sources", [])
        if not isinstance(saved, list) or not all(isinstance(s, Mapping) for s in saved):
            raise malformed("The state's sources must be a list of dicts", saved)
        if len(saved) != len(self._sources):
            raise BatchwireError(
                f"The state is from a mixture of {len(saved)} datasets, not {len(self._sources)}. "
                "Its sources must match: to stop using one, keep it with the weight 0."
            )
        for index, (theirs, ours) in enumerate(zip(saved, self._sources, strict=True)):
            check_origin(theirs, ours, f"Source {index} of the state")
        super()._check_origin(state)
