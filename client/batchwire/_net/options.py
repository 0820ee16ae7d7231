"""What all the calls of one pass share: their settings, and their parts of the prefetch budget."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from batchwire._net.backoff import Admission
from batchwire._net.cancellation import Cancellation
from batchwire._net.endpoint import Endpoint, refuse_fork
from batchwire._net.transports.idle import IdleConnections
from batchwire_proto import batchwire_pb2 as pb
from batchwire_proto.frames import FRAME_BYTES

# The bytes a second to size a window for. One window is sent in each round trip.
_WINDOW_RATE = 2e9
_WITHOUT_LOADER_BYTES = 32 * 2**20


class Buffers(NamedTuple):
    """How the bytes of a prefetch budget are divided.

    Attributes:
        window: The bytes that the transport may hold of a call to the only server. Two overlap.
        lead: The bytes that are on their way when the server has sent all of such a call.
        ahead: The rows that have come before their turn, from calls that run side by side.
        connections: The windows or rings of all such calls together.
        plan: The arrays that say which rows come next.
        batches: What is left for batches that are ready.
    """

    window: int
    lead: int
    ahead: int
    connections: int
    plan: int
    batches: int

    @classmethod
    def of(cls, budget: int, round_trip: float, routes: int, *, may_be_several: bool) -> Self:
        window = min(max(budget // 32, FRAME_BYTES // 4), 16 * FRAME_BYTES)
        on_the_way = int(_WINDOW_RATE * round_trip)
        window = max(window, min(on_the_way, budget // 4))
        lead = min(window, 2 * FRAME_BYTES + on_the_way)
        ahead, connections, plan = budget // 4, budget // 8, budget // 16
        reserved = max(lead, (ahead + connections) * may_be_several)
        if routes > 1:
            # A frame of every route is held while they are interleaved, and every call may be a
            # frame past its share.
            ahead = connections = budget * 3 // 16
            reserved = 4 * ahead
        batches = max(0, budget - window - plan - reserved)
        return cls(window, lead, max(ahead, FRAME_BYTES * 3 // 2), connections, plan, batches)


@dataclass
class ReadOptions:
    """The settings of a pass's calls, and what those learn from each other.

    Attributes:
        request: The loader's part of each request: the trainer and the batch size.
        rests: When each slow replica may work again, and how long its next rest is.
    """

    request: pb.ReadRequest
    buffers: Buffers
    admission: Admission = field(default_factory=lambda: Admission(granted=True))
    cancellation: Cancellation = field(default_factory=Cancellation)
    idle: IdleConnections = field(default_factory=IdleConnections)
    rests: dict[Endpoint, tuple[float, float]] = field(default_factory=dict)

    @classmethod
    def without_loader(cls, routes: int) -> Self:
        """The options of calls that are made outside a pass."""
        refuse_fork()
        request = pb.ReadRequest(trainer=pb.Trainer(world_size=1))
        return cls(request, Buffers.of(_WITHOUT_LOADER_BYTES, 0, routes, may_be_several=True))
