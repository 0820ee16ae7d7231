"""`Sender`: the interface that carries the frames of one Read to its client.

A stream hands over one message at a time, in two steps:

    sender.load(message)
    ...                         # the stream checks that the cache was intact while it was read
    yield from sender.send()

Either step may wait for a slow client, which is the back-pressure.
"""

from collections.abc import Iterable
from typing import ClassVar, Protocol

from batchwire_service.serving.encoding import Message


class Sender(Protocol):
    """The server's end of a transport. It raises `DisconnectedError` if the client has gone.

    Attributes:
        name: As in `Dataset(transport=...)`.
    """

    name: ClassVar[str]

    def load(self, message: Message) -> None:
        """Writes the message into the memory that it is sent from. The client sees nothing yet."""

    def send(self) -> Iterable[bytes]:
        """Sends what was loaded, or gives the `Frame` messages for gRPC to send."""

    def keep_alive(self) -> None:
        """Shows the client that the server is alive. Called often while a message is delayed."""
        return
