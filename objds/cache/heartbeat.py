"""Shows others that this process still runs.

A lock can't: a suspended process keeps it, and other hosts may not see it.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from objds.cache.locks import LockedFile
from objds.process import no_fork

_CLAIM_BEAT_SECONDS, _CLAIM_STALE_SECONDS = 0.2, 1.0
_LEASE_BEAT_SECONDS, _LEASE_STALE_SECONDS = 30.0, 900.0


class Heartbeat:
    """Calls `beat` on each file that it is given, every `seconds`, until that file is closed."""

    def __init__(self, seconds: float, beat: Callable[[LockedFile], object]) -> None:
        self._seconds, self._beat = seconds, beat
        self._files: set[LockedFile] = set()
        self._running = False

    def add(self, file: LockedFile) -> None:
        with no_fork:
            self._files = {one for one in self._files if one.is_open} | {file}
            if not self._running:
                threading.Thread(target=self._work, name="objds-heartbeat", daemon=True).start()
                self._running = True

    def _work(self) -> None:
        while True:
            with no_fork:
                files = [file for file in self._files if file.is_open]
                self._running = bool(files)
            if not files:
                return
            time.sleep(self._seconds)  # So a file that is held only for a moment gets no beat.
            for file in files:
                with file.staying_open, suppress(OSError):
                    if file.is_open:
                        self._beat(file)


def for_claims() -> Heartbeat:
    return Heartbeat(_CLAIM_BEAT_SECONDS, lambda claim: claim.rewrite(b"%20.3f" % time.time()))


def claim_is_beating(path: str) -> bool:
    with suppress(OSError, ValueError), open(path, "rb", buffering=0) as file:
        return abs(time.time() - float(file.read(20))) < _CLAIM_STALE_SECONDS
    return False


def for_leases() -> Heartbeat:
    return Heartbeat(_LEASE_BEAT_SECONDS, lambda lease: os.utime(lease.descriptor))


def lease_is_beating(path: str) -> bool:
    with suppress(FileNotFoundError):
        return time.time() - os.stat(path).st_mtime < _LEASE_STALE_SECONDS
    return False
