"""Locks that the main thread takes while it reads a batch.

On Python 3.14, Ctrl-C at the start of `with lock:` leaves the lock held, and other threads would wait for ever.
"""

import threading
import weakref
from contextlib import suppress

_locks: "set[weakref.ref[threading.RLock]]" = set()


def reading_lock() -> "threading.RLock":
    """For short steps that run none of the user's code."""
    lock = threading.RLock()
    _locks.add(weakref.ref(lock, _locks.discard))
    return lock


def release_abandoned() -> None:
    """Frees those that this thread holds. For the outermost frame of a read, after an interrupt."""
    # `Thread.start` takes the first. While it is held, no thread of the process begins or ends.
    for lock in (getattr(threading, "_active_limbo_lock", None), *(one() for one in _locks.copy())):
        with suppress(RuntimeError):  # It isn't held, or no longer.
            while lock is not None:
                lock.release()
