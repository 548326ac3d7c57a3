"""Counters that a reader shares with its loader's workers."""

import os
import threading
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import Any

NAMES = ("requests", "bytes_downloaded", "cache_hits", "cache_misses", "wait_seconds", "substituted")
REQUESTS, BYTES, HITS, MISSES, WAITED, SUBSTITUTED, WARNED, RANGED = range(8)
_COUNTERS = 8
_SLOTS = 256


class _OwnWaits(threading.local):
    seconds = 0.0


_own_waits = _OwnWaits()


def seconds_fetching() -> float:
    """How long this thread has waited for stores."""
    return _own_waits.seconds


class Stats:
    """Each process adds to the slot that its id picks, so no lock is shared. The memory has no name to leak."""

    def __init__(self, shared: Any = None) -> None:
        self._shared = RawArray("d", _SLOTS * _COUNTERS) if shared is None else shared

    def add(self, counter: int, amount: float) -> None:
        self._shared[os.getpid() % _SLOTS * _COUNTERS + counter] += amount
        if counter == WAITED:
            _own_waits.seconds += amount

    def total(self, counter: int) -> float:
        return float(sum(self._shared[counter::_COUNTERS]))

    def to_dict(self) -> dict[str, float]:
        totals = {name: self.total(counter) for counter, name in enumerate(NAMES)}
        return {name: total if name == "wait_seconds" else int(total) for name, total in totals.items()}

    def __reduce__(self) -> tuple[Any, ...]:
        # Only a process being started can be handed the memory; any other copy counts for itself.
        return Stats, (self._shared if get_spawning_popen() else None,)
