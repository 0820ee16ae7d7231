"""The locks by which servers share a cache folder."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from batchwire_service.cache import private
from batchwire_service.core.errors import DataError

_BEAT_SECONDS = 0.5
_SILENCE_SECONDS = 60.0


def lock(path: Path) -> filelock.BaseFileLock:
    # The cache may have been deleted, and filelock would create it again by the umask.
    private.make_folder(path.parent)
    return filelock.FileLock(path.with_suffix(".lock"), mode=private.FILE, thread_local=False)


@contextlib.contextmanager
def held(path: Path, waiting: Callable[[], None]) -> Iterator[None]:
    """Holds the lock of `path`. Gives up on a holder that is frozen, and would keep it for ever."""
    own, pulse = lock(path), path.with_suffix(".pulse")
    beat, heard = b"", time.monotonic()
    while not _acquired(own, waiting):
        with contextlib.suppress(OSError):
            if beat != (beat := pulse.read_bytes()):
                heard = time.monotonic()
        if time.monotonic() - heard > _SILENCE_SECONDS:
            raise DataError(
                f"Another server has locked {path}, and has shown no life for "
                f"{_SILENCE_SECONDS:g} s. End it and start this one again, or give this one its "
                "own --cache-dir."
            )
    done = threading.Event()
    beating = threading.Thread(target=_beat, args=(pulse, done), name="batchwire-pulse")
    with contextlib.ExitStack() as stack:
        stack.callback(own.release)
        beating.start()
        stack.callback(beating.join)
        stack.callback(done.set)
        yield


def _acquired(own: filelock.BaseFileLock, waiting: Callable[[], None]) -> bool:
    waiting()
    with contextlib.suppress(filelock.Timeout):
        own.acquire(timeout=_BEAT_SECONDS)
    return own.is_locked


def _beat(pulse: Path, done: threading.Event) -> None:
    """Shows life by rewriting `pulse`. A network file system may cache its time for a minute."""
    while not done.wait(_BEAT_SECONDS):
        with contextlib.suppress(OSError):
            pulse.touch(private.FILE)
            pulse.write_bytes(uuid.uuid4().bytes)
    with contextlib.suppress(OSError):
        pulse.unlink()
