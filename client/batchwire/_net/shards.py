"""Finding every shard of a dataset behind some addresses, and the replicas of each.

Shards know nothing of each other. So the client checks that they belong together, and brings each
of them the manifests of all.
"""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from batchwire._net.addresses import ANSWER_SECONDS, Addresses, Answer, ask
from batchwire._net.backoff import Backoff
from batchwire._net.cancellation import Cancellation
from batchwire._net.endpoint import Endpoint, ServerFullError, UnavailableError
from batchwire._net.replicas import Replicas
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import channel, manifests
from batchwire_proto.errors import BatchwireError

_REMEDY = "Check that every shard runs, and that the addresses lead to all of them."
_MAX_NAMED, _MAX_REVISIONS = 8, 6


@dataclass
class Fleet:
    """The shards of one dataset.

    Attributes:
        shards: Each shard's description of itself, without its manifest and versions.
        indices: The shard that each server last was, by its IP address and port.
    """

    addresses: Addresses
    name: str
    shards: list[pb.Shard]
    manifests: bytes
    indices: dict[str, int]

    def replicas(self, selection: pb.Selection) -> list["ShardReplicas"]:
        """The replicas of each shard that has rows, or else of the first. None is live yet."""
        selection = copy.deepcopy(selection)
        selection.dataset, selection.shard.manifests = self.name, self.manifests
        filled = [shard.index for shard in self.shards if shard.stored_rows]
        return [ShardReplicas(self, index, selection) for index in filled or [0]]


class ShardReplicas(Replicas):
    """The replicas of one shard. Other servers are asked only while none of these answers."""

    def __init__(self, fleet: Fleet, index: int, selection: pb.Selection) -> None:
        super().__init__(fleet.addresses, selection)
        self._fleet, self.index, self._is_missing = fleet, index, False

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardReplicas, (self._fleet, self.index, self.selection), super().__reduce__()[2]

    def __str__(self) -> str:
        return f"shard {self.index}/{len(self._fleet.shards)} of {self.addresses}"

    @property
    def _subject(self) -> str:
        return f"Shard {self._shard} at {self.addresses}"

    def _ask(
        self, endpoints: list[Endpoint], seconds: float, cancellation: Cancellation
    ) -> Iterator[tuple[Endpoint, Answer]]:
        indices, index, count = self._fleet.indices, self.index, len(self._fleet.shards)
        # An address may have passed from one shard to another.
        asked = [e for e in endpoints if self._is_missing or indices.get(e.target, index) == index]
        was_found = bool(self.live)
        for endpoint, answer in super()._ask(asked, seconds, cancellation):
            if isinstance(answer, pb.Description) and answer.shard.count == count:
                indices[endpoint.target] = answer.shard.index
                was_found |= answer.shard.index == index
            elif isinstance(answer, pb.Description):
                answer = _stranger(endpoint, answer, count)
            if indices.get(endpoint.target, index) == index:
                yield endpoint, answer
        self._is_missing = not was_found
        with self._lock:
            self.live = tuple(each for each in self.live if indices.get(each.target) == index)

    def _wait_after(self, failure: str, backoff: Backoff) -> None:
        backoff.wait(_missing(self._fleet.name, self.addresses, [self._shard]), failure, _REMEDY)

    @property
    def _shard(self) -> str:
        return f"{self.index}/{len(self._fleet.shards)}"


def gather(addresses: Addresses, selection: pb.Selection, first: pb.Description) -> Fleet:
    """Finds the shards beside the `first`, and has them agree on how their files are read."""
    asked = pb.Selection(dataset=selection.dataset, snapshot=selection.snapshot, shard={})
    fleet = _heard(addresses, asked, first)
    asked.shard.revise = True
    for _ in range(_MAX_REVISIONS):
        asked.shard.manifests = fleet.manifests
        if (fleet := _heard(addresses, asked, first)).manifests == asked.shard.manifests:
            break
    return fleet


def _heard(addresses: Addresses, selection: pb.Selection, first: pb.Description) -> Fleet:
    """Asks until every shard has answered. Preparing extends the timeout."""
    backoff = Backoff(addresses.timeout)
    name, count = first.dataset, first.shard.count
    found: dict[Endpoint, pb.Shard] = {}
    ticks = None
    while True:
        endpoints, unresolved = addresses.resolve()
        seconds = min(max(backoff.left(), 0.2), ANSWER_SECONDS)
        known, asked = len(found), [each for each in endpoints if each not in found]
        preparing, failures = list[pb.Description](), dict[Endpoint, BatchwireError]()
        for endpoint, answer in ask(asked, selection, seconds, backoff.cancellation):
            if isinstance(answer, BatchwireError):
                failures[endpoint] = answer
            elif answer.shard.count != count:
                raise _stranger(endpoint, answer, count)
            elif answer.HasField("preparing"):
                preparing.append(answer)
            else:
                found[endpoint], name = answer.shard, answer.dataset
        _agree(name, found)
        by_index = {shard.index: shard for shard in found.values()}
        if len(by_index) == count:
            _check_versions(name, found)
            indices = {endpoint.target: shard.index for endpoint, shard in found.items()}
            return _fleet(addresses, name, [by_index[index] for index in range(count)], indices)
        coming = [answer for answer in preparing if answer.shard.index not in by_index]
        absent = set(range(count)) - by_index.keys() - {answer.shard.index for answer in coming}
        if len(found) > known or ticks != (ticks := sum(a.preparing.ticks for a in coming)):
            backoff.reset()
        if not absent:
            slowest = min(coming, key=lambda answer: answer.preparing.fraction)
            server = f"Shard {slowest.shard.index}/{count} at {addresses}"
            backoff.wait_for_preparing(server, name, slowest.preparing.fraction)
            continue
        problem = _missing(name, addresses, [f"{index}/{count}" for index in sorted(absent)])
        transient = [
            e for e in failures.values() if isinstance(e, UnavailableError | ServerFullError)
        ]
        if failures and not transient:
            endpoint, error = next(iter(failures.items()))
            raise type(error)(f"{problem}. The server at {endpoint} says: {error}")
        backoff.wait(problem, str([*transient, *unresolved, "no address leads there"][0]), _REMEDY)


def _fleet(
    addresses: Addresses, name: str, shards: list[pb.Shard], indices: dict[str, int]
) -> Fleet:
    packed = manifests.pack(shard.manifest for shard in shards)
    if len(packed) > channel.MAX_REQUEST_BYTES // 2:
        raise BatchwireError(
            f"The shards of {name!r} have too many classes or columns to tell each other of. "
            "Store the codes of large vocabularies in the files, or use fewer shards."
        )
    for shard in shards:
        shard.manifest = b""
        shard.ClearField("versions")
    return Fleet(addresses, name, list(map(copy.deepcopy, shards)), packed, indices)


def _agree(name: str, found: Mapping[Endpoint, pb.Shard]) -> None:
    def called(endpoint: Endpoint) -> str:
        return f"shard {found[endpoint].index}/{found[endpoint].count} at {endpoint}"

    replicas: dict[int, Endpoint] = {}
    for endpoint, shard in found.items():
        first, twin = next(iter(found)), replicas.setdefault(shard.index, endpoint)
        if shard.listing != found[first].listing:
            raise BatchwireError(
                f"The shards saw different listings of {name!r}: {called(first)} divided "
                f"{found[first].all_files:,} files, and {called(endpoint)} {shard.all_files:,} of "
                "other names, sizes or version. Restart all of them on the same files."
            )
        if shard.settings != found[first].settings:
            raise BatchwireError(
                f"The shards have different settings for {name!r}: see {called(first)} and "
                f"{called(endpoint)}. Give all of them the same, and the same tokenizer."
            )
        if shard.content != found[twin].content:
            raise BatchwireError(
                f"The replicas have different data: see {called(twin)} and {called(endpoint)}. "
                "Serve the same files on each."
            )


def _check_versions(name: str, found: Mapping[Endpoint, pb.Shard]) -> None:
    """Raises unless the shards that read from one place serve files that were there together.

    They do if one of them listed every other's files as that one has them. So a change to the
    files of one shard needs only that shard to be restarted.
    """
    by_place: dict[int, dict[Endpoint, pb.Shard]] = {}
    for endpoint, shard in found.items():
        for place in shard.places:
            by_place.setdefault(place, {})[endpoint] = shard
    for group in by_place.values():
        # Replicas have equal rows, so the times that any of them saw will do.
        served: dict[int, set[int]] = {}
        for shard in group.values():
            served.setdefault(shard.index, set()).add(shard.versions[shard.index])
        for shard in group.values():
            other = next((i for i, own in served.items() if shard.versions[i] not in own), None)
            if other is None:
                break
        else:
            raise BatchwireError(
                f"The shards saw different versions of the files of {name!r}: those of shard "
                f"{other}/{shard.count} changed between its start and that of shard "
                f"{shard.index}/{shard.count} at {list(group)[-1]}. Restart all of them on the "
                "same files."
            )


def _missing(name: str, addresses: Addresses, shards: list[str]) -> str:
    more = f" and {len(shards) - _MAX_NAMED} more" if len(shards) > _MAX_NAMED else ""
    listed = ", ".join(shards[:_MAX_NAMED]) + more
    which = f"Shards {listed} of {name!r} are" if shards[1:] else f"Shard {listed} of {name!r} is"
    return f"{which} missing at {addresses}"


def _stranger(endpoint: Endpoint, answer: pb.Description, count: int) -> BatchwireError:
    shard = answer.shard
    what = f"is shard {shard.index}/{shard.count}" if shard.count else "has no --shard"
    return BatchwireError(
        f"The server at {endpoint} {what}, beside shards of {count}. "
        "Give only the addresses of shards with one N in --shard I/N."
    )
