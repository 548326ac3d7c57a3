"""Notices forked workers that wait for a thread or a lock that only their parent has."""

import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from objds.errors import ObjdsWarning

_IDLE_SECONDS = 10.0
_IDLE_TICKS = 1  # Of 10 ms each. A library's timers may still wake a stuck process.


class StallWatch:
    """Warns once about a worker that uses no CPU. It doesn't end the job, since a function may rightly be waiting."""

    def __init__(self) -> None:
        self._next_look = 0.0
        self._seen: dict[int, tuple[object, int]] = {}

    def look(self, tasks: Mapping[int, object]) -> None:
        """Check the busy workers. `tasks` maps each one's process id to its task."""
        if time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _IDLE_SECONDS
        before, self._seen = self._seen, {}
        idle = 0
        for pid, task in tasks.items():
            if (ticks := _ticks_used(pid)) is not None:
                self._seen[pid] = task, ticks
                idle += pid in before and before[pid][0] is task and ticks - before[pid][1] <= _IDLE_TICKS
        if idle:
            self._next_look = float("inf")
            warnings.warn(
                f"{idle} of ingest's forked workers used no CPU and produced nothing for {_IDLE_SECONDS:g} s. Unless "
                "fn is waiting for something slow, it hangs in a library whose threads were started before the "
                'fork. Then pass engine="spawn".',
                ObjdsWarning,
                stacklevel=5,
            )


def _ticks_used(pid: int) -> int | None:
    """A process's CPU time in ticks. None if unknown, or if it has started a program, which may be doing its work."""
    with suppress(OSError):
        if any(path.read_bytes() for path in Path(f"/proc/{pid}/task").glob("*/children")):
            return None
        user, system = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:13]
        return int(user) + int(system)
    return None
