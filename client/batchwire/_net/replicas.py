"""The servers behind a dataset's addresses, and which of them can be read from now.

A server is live once it has described the selection with the expected fingerprint, and until a
call to it fails. Nothing runs between passes: a reader calls `refresh`, which looks again when due.
"""

import contextlib
import copy
import logging
import threading
import time
from collections.abc import Iterator
from itertools import combinations
from typing import Any, Self

from batchwire._core import arrow
from batchwire._net.addresses import ANSWER_SECONDS, Addresses, Answer, ask
from batchwire._net.backoff import Backoff
from batchwire._net.cancellation import Cancellation
from batchwire._net.endpoint import Endpoint, ServerFullError, UnavailableError
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto import code_identity
from batchwire_proto.column_stats import stats_of
from batchwire_proto.errors import BatchwireError

log = logging.getLogger("batchwire")

_DISCOVER_EVERY_SECONDS = 1

# A mixture has hundreds of datasets, which must not each take a thread at once.
_discoveries = threading.Semaphore(8)


class SnapshotError(BatchwireError):
    """A server does not have the snapshot that a selection names. `lineage` is what it knows."""

    def __init__(self, message: str, lineage: pb.Lineage | None = None) -> None:
        super().__init__(message)
        self.lineage = lineage or pb.Lineage()


class Replicas:
    """The servers that hold one selection, found by their addresses.

    Attributes:
        live: Replaced whole when it changes, so any thread may read it.
    """

    def __init__(self, addresses: Addresses, selection: pb.Selection) -> None:
        self.addresses, self.timeout = addresses, addresses.timeout
        self.may_be_several = addresses.may_be_several
        self.live: tuple[Endpoint, ...] = ()
        self.fingerprint = self.types = self.code = ""
        self._round_trip = 0.0
        self.selection = selection
        self._server_ids: dict[Endpoint, str] = {}
        self._problems: dict[Endpoint, str] = {}
        self._lock = threading.Lock()
        self._next_discovery = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        learned = {key: vars(self)[key] for key in ("fingerprint", "types", "code", "_round_trip")}
        return Replicas, (self.addresses, self.selection), learned

    def __str__(self) -> str:
        return str(self.addresses)

    @property
    def _subject(self) -> str:
        return f"The server at {self}"

    def of(self, selection: pb.Selection) -> Self:
        """The same servers, for another selection of the same data and columns."""
        other = copy.copy(self)
        other.selection = selection
        return other

    def connect(self, backoff: Backoff) -> pb.Description:
        """Waits for a live server, and gives its description. Preparing extends the timeout.

        A shard's answer is returned at once if the selection only asks whether there are any.
        """
        ticks = None
        while True:
            seconds = min(max(backoff.left(), 0.2), ANSWER_SECONDS)
            answers, unresolved = self._discover(seconds, backoff.cancellation, everyone=True)
            described = [a for a in answers if isinstance(a, pb.Description)]
            if not self.selection.shard.ByteSize():
                for shard in (answer for answer in described if answer.HasField("shard")):
                    return shard
            if ready := [a for a in described if not a.HasField("preparing")]:
                return ready[0]
            if described:
                if ticks != (ticks := sum(answer.preparing.ticks for answer in described)):
                    backoff.reset()
                fraction = max(answer.preparing.fraction for answer in described)
                backoff.wait_for_preparing(self._subject, described[0].dataset, fraction)
                continue
            failures = [a for a in answers if isinstance(a, BatchwireError)]
            if full := [error for error in failures if isinstance(error, ServerFullError)]:
                backoff.wait(f"{self._subject} is full", str(full[0]), "See its /memory.")
                continue
            lasting = [error for error in failures if not isinstance(error, UnavailableError)]
            # Once there has been data, a server that is down may come back with it.
            if lasting and (not self.fingerprint or len(lasting) == len(failures)):
                raise lasting[0]
            self._wait_after(
                str([*lasting, *failures, *unresolved, "no address leads there"][0]), backoff
            )

    def _wait_after(self, failure: str, backoff: Backoff) -> None:
        self.addresses.wait_after(failure, backoff)

    def refresh(self) -> None:
        """Looks now and then, on another thread, for servers that have come or gone."""
        is_due = self.may_be_several and time.monotonic() >= self._next_discovery
        if is_due and _discoveries.acquire(blocking=False):
            self._next_discovery = float("inf")
            threading.Thread(target=self._rediscover, name="batchwire-find", daemon=True).start()

    def lose(self, endpoint: Endpoint, error: BatchwireError, *, quietly: bool) -> None:
        """Stops reading from a server until it has described the selection again."""
        with self._lock:
            was_live = endpoint in self.live
            self.live = tuple(each for each in self.live if each is not endpoint)
        if was_live and self.live and not quietly:
            log.warning("Lost the replica %s (%s). Reading from the others.", endpoint, error)

    def is_at_fault(self, endpoint: Endpoint, cancellation: Cancellation) -> bool:
        """Whether a server that refused a call is down or has other data, so another may serve."""
        for _, answer in self._ask([endpoint], ANSWER_SECONDS, cancellation):
            self._verify(endpoint, answer)
        return endpoint not in self.live

    @property
    def round_trip(self) -> float:
        """Seconds to a server and back, or 0 if that could not be told.

        It is the least that any dataset has seen, so that all share one window size and connection.
        """
        return min([self._round_trip, *(endpoint.round_trip for endpoint in self.live[:1])])

    def measure_round_trip(self) -> None:
        with contextlib.suppress(BatchwireError):
            for endpoint in self.live[:1] * 2:
                began = time.perf_counter()
                endpoint.start("List", pb.ListRequest(), 1, Cancellation())[1]()
                seconds = time.perf_counter() - began
                self._round_trip = endpoint.round_trip = min(endpoint.round_trip, seconds)

    def report(self, message: pb.TrainerReport) -> bool:
        """Sends a report to each live server. Gives whether any answered."""
        answered = False
        for _, answer in [each.start("Report", message, 1, Cancellation()) for each in self.live]:
            with contextlib.suppress(BatchwireError):
                answer()
                answered = True
        return answered

    def _rediscover(self) -> None:
        try:
            self._discover(min(self.timeout, 3), Cancellation(), everyone=False)
        except (BatchwireError, RuntimeError, ValueError):  # The last two: Python is exiting.
            log.debug("Looking for replicas failed.", exc_info=True)
        finally:
            self._next_discovery = time.monotonic() + _DISCOVER_EVERY_SECONDS
            _discoveries.release()

    def _discover(
        self, seconds: float, cancellation: Cancellation, *, everyone: bool
    ) -> tuple[list[Answer], list[str]]:
        """The answers of the servers that were asked, and what could not be resolved."""
        # The replicas of all shards share their addresses, and each looks now and then.
        endpoints, unresolved = self.addresses.resolve(0 if everyone else _DISCOVER_EVERY_SECONDS)
        with self._lock:
            if not unresolved:
                self.live = tuple(each for each in self.live if each in endpoints)
        asked = [each for each in endpoints if everyone or each not in self.live]
        answers = list(self._ask(asked, seconds, cancellation))
        if not self.fingerprint:
            self._agree(answers)
        verified = [self._verify(endpoint, answer) for endpoint, answer in answers]
        for (endpoint, _), answer in zip(answers, verified, strict=True):
            lasting = not isinstance(answer, pb.Description | UnavailableError | ServerFullError)
            if lasting and self.live and self._problems.get(endpoint) != str(answer):
                self._problems[endpoint] = str(answer)
                log.warning("Not reading from the replica %s. %s", endpoint, answer)
        return verified, unresolved

    def _ask(
        self, endpoints: list[Endpoint], seconds: float, cancellation: Cancellation
    ) -> Iterator[tuple[Endpoint, Answer]]:
        return ask(endpoints, self.selection, seconds, cancellation)

    def _agree(self, answers: list[tuple[Endpoint, Answer]]) -> None:
        """Takes the first answers as the data to expect. Raises if they differ from each other."""
        described = ((e, a) for e, a in answers if isinstance(a, pb.Description))
        ready = {e: a for e, a in described if a.fingerprint and not _lacks_snapshot(a)}
        prints = {answer.fingerprint: endpoint for endpoint, answer in ready.items()}
        if len(prints) > 1:
            held = ", ".join(f"{endpoint} has {found}" for found, endpoint in prints.items())
            raise BatchwireError(
                f"The replicas have different data, by their fingerprints: {held}. "
                "Serve the same files with the same settings on each."
            )
        for first, second in combinations(ready, 2):
            if difference := code_identity.difference(ready[first].code, ready[second].code):
                raise BatchwireError(
                    f"The replicas have different data. {second} is unlike {first}: {difference}. "
                    "Serve the same files and code on each."
                )
        if len(ready) > 1 and len({(a.types, _stats(a)) for a in ready.values()}) > 1:
            raise BatchwireError(
                f"The replicas {', '.join(map(str, ready))} have the same content in other Arrow "
                "types, or with other masks. Serve the same files on each, in every split."
            )
        if agreed := next(iter(ready.values()), None):
            self.fingerprint, self.types, self.code = agreed.fingerprint, agreed.types, agreed.code

    def _verify(self, endpoint: Endpoint, answer: Answer) -> Answer:
        """Makes a server live or not, by its answer. Other data becomes an error."""
        if isinstance(answer, pb.Description):
            answer = self._mismatch(endpoint, answer) or answer
        with self._lock:
            others = tuple(each for each in self.live if each is not endpoint)
            if isinstance(answer, pb.Description) and answer.fingerprint:
                # A name such as localhost leads to one server by two addresses.
                self._server_ids = {each: self._server_ids[each] for each in others}
                if answer.server_id not in self._server_ids.values():
                    self._server_ids[endpoint] = answer.server_id
                    others = (*others, endpoint)
            self.live = others
        return answer

    def _mismatch(self, endpoint: Endpoint, answer: pb.Description) -> BatchwireError | None:
        """The error for a server that describes other data than the expected."""
        subject = f"Dataset {answer.dataset!r} at {endpoint}"
        if _lacks_snapshot(answer) or answer.fingerprint not in ("", self.fingerprint):
            lost = answer.lineage.lost and f", since {answer.lineage.lost}"
            return SnapshotError(
                f"{subject} is different data{lost}: its fingerprint is {answer.fingerprint}, not "
                f"{self.fingerprint}. Serve the same files there, or make a new Dataset.",
                answer.lineage,
            )
        if answer.types not in ("", self.types):
            return BatchwireError(
                f"{subject} has the same content in other Arrow types. "
                "Serve the same files there, or make a new Dataset."
            )
        if difference := code_identity.difference(self.code, answer.code):
            return BatchwireError(
                f"{subject} is different data: {difference}. "
                "Serve the same files and code there, or make a new Dataset."
            )
        return None


def _lacks_snapshot(answer: pb.Description) -> bool:
    return answer.HasField("lineage") and not answer.lineage.is_found


def _stats(description: pb.Description) -> str:
    """The column statistics as text. They decide a batch's keys, and depend on every split."""
    schema = arrow.read_schema(description.schema)
    return repr(list(map(stats_of, schema)))
