"""Reads mapped rows from the disk quickly, once the shards being mixed no longer fit in memory.

A page fault waits for one read, and reads far around it. Named beforehand, only the rows' own pages are read, side
by side. That costs a system call a row, so it is done only while gathers really reach the disk.
"""

import sys
import threading
from collections.abc import Callable

import numpy as np

from objds.cache.mapping import will_need

SLOW_SECONDS = 0.001
_QUIET_GATHERS = 8


class Paging:
    def __init__(self) -> None:
        self.is_on = False
        self._quiet = 0
        self._seen = threading.local()

    def fetch(self, starts: np.ndarray, stops: np.ndarray) -> None:
        """Ask the system to start loading these address ranges."""
        if len(starts):
            # Neighbours share a call.
            breaks = np.abs(starts[1:] - stops[:-1]) > 4096
            breaks |= starts[1:] < starts[:-1]
            will_need(starts[np.append(True, breaks)], stops[np.append(breaks, True)])

    def review(self) -> None:
        """Decide whether to page ahead. Call it after a slow gather, and after every gather while paging is on."""
        reads = _disk_reads()
        before, self._seen.reads = getattr(self._seen, "reads", reads), reads
        self._quiet = 0 if self._seen.reads != before else self._quiet + 1
        self.is_on = not self._quiet or (self.is_on and self._quiet < _QUIET_GATHERS)


_disk_reads: Callable[[], int]
if sys.platform == "win32":
    _disk_reads = int
else:
    import resource

    def _disk_reads() -> int:
        usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
        return usage.ru_inblock + usage.ru_majflt
