"""The figures of a stretch of time, and the sentence that names its bottleneck."""

import operator
from typing import NamedTuple

# A single wait this long is named at once, however well the time before it went.
STALL_SECONDS = 2.0

_KEEPING_UP_BELOW = 0.05
_ADVICE = {
    "server": "give it more cores or a faster disk, or add replicas",
    "network": "send fewer columns or smaller types, or use a faster link or transport",
    "decode": "use a larger batch or a lighter collate_fn",
    "transfer": "try pin_memory=True, or send smaller types",
}
_STARTING = "most of that was for an epoch's first batch, which matters only if epochs are short"
_SHORT_CALLS = (
    "raise prefetch_bytes, since each shard or source costs a call per round, or use a faster link"
)


class Tally(NamedTuple):
    """What was delivered in some `seconds`, and the seconds waited for each cause.

    Attributes:
        starting: The part of `network` that came before a pass's first batch. It is the cost of
            opening a stream, which a faster link hardly lowers.
    """

    seconds: float = 0.0
    batches: int = 0
    rows: int = 0
    bytes: int = 0
    server: float = 0.0
    network: float = 0.0
    decode: float = 0.0
    transfer: float = 0.0
    starting: float = 0.0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(*map(operator.add, self, other))

    def minus(self, other: "Tally") -> "Tally":
        return Tally(*map(operator.sub, self, other))

    @property
    def waits(self) -> dict[str, float]:
        return {cause: getattr(self, cause) for cause in _ADVICE}

    @property
    def wait_fraction(self) -> float:
        return min(1.0, self._per_second(sum(self.waits.values())))

    @property
    def rows_per_second(self) -> float:
        return self._per_second(self.rows)

    @property
    def bytes_per_second(self) -> float:
        return self._per_second(self.bytes) if self.rows else 0.0

    def _per_second(self, amount: float) -> float:
        return max(0.0, amount / self.seconds) if self.seconds > 0 else 0.0


class Wait(NamedTuple):
    """A wait for a batch that has not ended.

    Attributes:
        answered: Whether the servers have answered a call since rows stopped coming, if known.
    """

    seconds: float
    cause: str
    answered: bool | None

    def reason(self, *, short_calls: bool) -> str:
        if self.cause == "decode":
            return "its rows have come, so look for a collate_fn that is slow or hangs"
        if self.cause == "transfer":
            return "a copy to the device has not ended, so check the device"
        if self.answered is None:
            slow = "its rows are slow to come"
            return (
                f"{slow}, so {_advice(self.cause, short_calls)}"
                if self.cause == "network"
                else slow
            )
        if self.answered:
            return (
                "the server answers but sends no rows, so see its log, and look for a transform "
                "or storage that is slow or hangs"
            )
        return "the server does not answer, so check that it is running and can be reached"


def _advice(cause: str, short_calls: bool) -> str:
    return _SHORT_CALLS if short_calls and cause == "network" else _ADVICE[cause]


def verdict(tally: Tally, wait: Wait | None, *, delivered: bool, short_calls: bool = False) -> str:
    """A sentence that names the bottleneck and a remedy. Programs may match its opening words."""
    share, waits = tally.wait_fraction, tally.waits
    waited = f"the trainer waited {share:.0%} of the time"
    nothing = "No batch has been delivered yet."
    if wait and wait.seconds >= STALL_SECONDS:
        stall = (
            f"The bottleneck is {wait.cause}, and {waited}. "
            f"It has had no batch for {wait.seconds:.0f} s: {wait.reason(short_calls=short_calls)}."
        )
        return stall if delivered else f"{nothing} {stall}"
    if not delivered:
        return nothing
    if share < _KEEPING_UP_BELOW:
        return f"The trainer is the bottleneck: it waited for data {share:.1%} of the time."
    cause = max(waits, key=waits.__getitem__)
    starting = cause == "network" and tally.starting > tally.network / 2
    advice = _STARTING if starting else _advice(cause, short_calls)
    return f"The bottleneck is {cause}, and {waited}: {advice}."
