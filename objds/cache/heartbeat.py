"""Shows others that this process still runs, which a lock can't: a suspended process keeps its locks."""

import threading
import time
from contextlib import suppress

from objds.cache.locks import LockedFile
from objds.process import no_fork

_BEAT_SECONDS = 0.2
_FRESH_SECONDS = 1.0


class Heartbeat:
    """Writes the time into each file that it is given, until that file is closed."""

    def __init__(self) -> None:
        self._files: set[LockedFile] = set()
        self._running = False

    def add(self, file: LockedFile) -> None:
        with no_fork:
            self._files = {one for one in self._files if one.is_open} | {file}
            if not self._running:
                threading.Thread(target=self._beat, name="objds-heartbeat", daemon=True).start()
                self._running = True

    def _beat(self) -> None:
        while True:
            with no_fork:
                files = [file for file in self._files if file.is_open]
                self._running = bool(files)
            if not files:
                return
            time.sleep(_BEAT_SECONDS)  # So a file that is held only for a moment gets no beat.
            for file in files:
                with no_fork, suppress(OSError):  # Closing takes this lock too, so the descriptor stays ours.
                    if file.is_open:
                        file.rewrite(b"%20.3f" % time.time())


def is_beating(path: str) -> bool:
    with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:
        return abs(time.time() - float(file.read(20))) < _FRESH_SECONDS
    return False
