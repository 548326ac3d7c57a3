"""Locks that the main thread takes while it reads a batch.

On Python 3.14, Ctrl-C at the start of `with lock:` leaves the lock held, and other threads would wait for ever.
"""

import _thread
import threading
import time
import weakref
from contextlib import suppress

_FIRST_PAUSE, _LONGEST_PAUSE = 0.0002, 0.01

_locks: "set[weakref.ref[threading.RLock]]" = set()


class _PolledLock(_thread.RLock):  # type: ignore[misc]
    """A lock that is acquired by polling, with the GIL held.

    A thread that blocks on an ordinary lock gets the lock first and the GIL second, 5 ms later beside a busy thread.
    Others queue up meanwhile, and from then on only 200 get through a second.
    """

    def __enter__(self) -> bool:  # type: ignore[override]
        if self._is_owned():  # type: ignore[attr-defined]
            return self.acquire()
        pause = _FIRST_PAUSE
        try:
            while not self.acquire(False):
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
        except BaseException:
            with suppress(RuntimeError):  # Ctrl-C came before it was taken.
                self.release()
            raise
        return True


def reading_lock(crowded: bool = False) -> "threading.RLock":
    """A lock for short steps that run no user code. Pass `crowded` if dozens of threads keep taking it."""
    lock = _PolledLock() if crowded else threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def is_held_here(lock: "threading.RLock") -> bool:
    return bool(lock._is_owned())  # type: ignore[attr-defined]


def release_abandoned() -> None:
    """Release the reading locks that this thread still holds.

    The outermost frame of a read calls it after an interrupt.
    """
    for lock in [one() for one in _locks.copy()]:
        with suppress(RuntimeError):  # It isn't held, or no longer.
            while lock is not None:
                lock.release()
