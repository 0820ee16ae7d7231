"""The locks by which servers share a cache folder."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from batchwire_service.core.errors import DataError

_BEAT_SECONDS = 0.5
_SILENCE_SECONDS = 60.0


def lock(path: Path) -> filelock.BaseFileLock:
    return filelock.FileLock(path.with_suffix(".lock"), thread_local=False)


@contextlib.contextmanager
def held(path: Path, waiting: Callable[[], None]) -> Iterator[None]:
    """Waits for as long as the holder shows life. A frozen process would keep its lock for ever."""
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
    """Writes content, since a network file system may cache a file's time for a minute."""
    while not done.wait(_BEAT_SECONDS):
        with contextlib.suppress(OSError):
            pulse.write_bytes(uuid.uuid4().bytes)
    with contextlib.suppress(OSError):
        pulse.unlink()
