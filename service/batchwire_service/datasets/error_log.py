"""The errors that a ready dataset has given its trainers."""

import logging
import threading
import time

from batchwire_proto.errors import BatchwireError, OptionError
from batchwire_service.core.errors import FullError, NotReadyError

log = logging.getLogger(__name__)

# Every rank meets the same error, and meets a transient one at each try.
_REPEAT_SECONDS = 60
_MAX_TEXT, _MAX_REMEMBERED = 2000, 256


class ErrorLog:
    """Counts and logs a dataset's serving errors, and keeps the last one with its Unix time."""

    def __init__(self) -> None:
        self.count = 0
        self.last: str | None = None
        self.last_time: float | None = None
        # When each recent message was logged, the oldest first.
        self._logged: dict[str, float] = {}
        self._lock = threading.Lock()

    def add(self, dataset: str, error: Exception) -> None:
        """Records an error, unless a wrong request or a full or stopping server caused it."""
        if isinstance(error, OptionError | FullError | NotReadyError):
            return
        text = str(error) if isinstance(error, BatchwireError) else f"Unexpected {error!r}."
        # A file's name may hold surrogates, which JSON cannot.
        text = text[:_MAX_TEXT].encode(errors="backslashreplace").decode()
        with self._lock:
            now, latest = time.monotonic(), list(self._logged.items())[-_MAX_REMEMBERED:]
            self._logged = {each: at for each, at in latest if now - at < _REPEAT_SECONDS}
            if text not in self._logged:
                self._logged[text] = now
                log.error("Serving %r failed. %s", dataset, text)
            self.count, self.last, self.last_time = self.count + 1, text, time.time()
