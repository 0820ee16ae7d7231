"""Frames in a ring of the client's memory, announced on a Unix socket.

The ring is a sealed `memfd` that belongs to one client. The server only ever writes to it, and
keeps the record of what lies where in its own memory, so nothing that the client does to the ring
can reach anyone else.

A client may hold frames for as long as it likes. If it waits for one for which the ring has no
room, that frame goes through the socket, so neither side can wait for the other for ever.
"""

import fcntl
import mmap
import os
import socket

import numpy as np

from batchwire_proto import records
from batchwire_proto.records import Kind
from batchwire_service.core.errors import DisconnectedError
from batchwire_service.serving.encoding import Message
from batchwire_service.serving.senders.socket import SocketSender

# The client's answers to so many frames fit the socket's buffer, so it never blocks on them.
_MAX_UNREAD = 32
_ALIGNMENT = 64


class SharedMemorySender(SocketSender):
    """Sends frames through one client's ring. Raises `OSError` if `ring` is no sealed memfd."""

    name = "shared_memory"

    def __init__(self, connection: socket.socket, ring: int) -> None:
        super().__init__(connection)
        # Writing past the end of a file that has shrunk would kill the server.
        sealed = fcntl.fcntl(ring, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK
        found = os.fstat(ring)
        # So would a huge page that cannot be had.
        if not sealed or not found.st_size or os.fstatvfs(ring).f_bsize != mmap.PAGESIZE:
            raise OSError("The ring must be an ordinary memfd that is sealed against shrinking.")
        size = min(found.st_size, records.MAX_RING_BYTES)
        self._ring = np.frombuffer(mmap.mmap(ring, size), np.uint8)
        # Where each frame that the client may be using begins and ends.
        self._taken: dict[int, int] = {}
        # The records that were sent, less those that the client has asked for.
        self._unread = 0
        self._words = b""

    def load(self, message: Message) -> None:
        while (offset := self._room(message.size)) is None and self._unread >= 0:
            self._listen(0)
        if offset is None:
            super().load(message)
        else:
            self._taken[offset] = end = offset + message.size
            message.write(self._ring[offset:end])
            fields = message.rows, message.size, offset, message.seconds
            self._record = records.HEADER.pack(Kind.FRAME_IN_RING, *fields), self._ring[:0]
        self._unread += 1

    def keep_alive(self) -> None:
        """Does nothing, since no network can come between the two ends."""

    def send_ticket(self, ticket: bytes) -> None:
        self._unread += 1
        super().send_ticket(ticket)

    def poll(self) -> None:
        self._listen(socket.MSG_DONTWAIT)

    def _room(self, size: int) -> int | None:
        """Finds the ring's first gap of `size` bytes. Low offsets stay in the CPU's cache."""
        if self._unread >= _MAX_UNREAD or len(self._taken) >= 4 * _MAX_UNREAD:
            return None
        offset = 0
        for start, end in sorted(self._taken.items()):
            if offset + size <= start:
                break
            offset = end + -end % _ALIGNMENT
        return offset if offset + size <= len(self._ring) else None

    def _listen(self, flags: int) -> None:
        words = self._words + self._receive(flags)
        whole = len(words) - len(words) % records.WORD.size
        self._words = words[whole:]
        for (word,) in records.WORD.iter_unpack(words[:whole]):
            if word == records.NEXT and self._unread >= 0:
                self._unread -= 1
            elif self._taken.pop(word, None) is None:
                raise DisconnectedError
