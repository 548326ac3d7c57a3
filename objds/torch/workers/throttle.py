"""Holds a loader's workers back from batches whose shards the cache has no room for yet.

Workers that ran ahead of a tight cache would fetch their rows by range, and the shards would come later all
the same. torch can't be told to prefetch less for a while, so the wait is part of receiving the indices.
"""

import os
import time
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import RawValue
from typing import Any, TypeVar

T = TypeVar("T")

_LONGEST_PAUSE_SECONDS = 0.02

_of_this_worker: "Gate | None" = None


class Gate:
    """Lets the first so many batches of a pass through. It lives in memory that workers share."""

    def __init__(self) -> None:
        self._allowed = RawValue("q", 0)
        self._passes = RawValue("q", 0)
        self._parent: int | None = None

    @property
    def pass_number(self) -> int:
        return int(self._passes.value)

    def allow(self, batches: int) -> None:
        self._allowed.value = batches

    def end_pass(self) -> None:
        """Stop all waiting for the present pass."""
        self._passes.value += 1

    def admit(self, batches: Iterator[T]) -> Iterator[T]:
        """For a thread of the loop's own process."""
        pass_number = self.pass_number

        def admitted() -> Iterator[T]:
            for step, batch in enumerate(batches):
                self.wait(pass_number, step)
                if pass_number != self.pass_number:
                    return
                yield batch

        return admitted()

    def wait(self, pass_number: int, batch: int) -> None:
        """Until the loop comes near, its pass is over, or its process is gone."""
        pause = 0.001
        while batch >= self._allowed.value and pass_number == self._passes.value:
            if self._parent not in (None, os.getppid()):
                return
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def enter_worker(self, then: Callable[[int], None] | None, worker_id: int) -> None:
        global _of_this_worker
        _of_this_worker, self._parent = self, os.getppid()
        if then is not None:
            then(worker_id)


class Ticket:
    """Unpickles in a worker as a plain list of indices, once the gate lets it."""

    def __init__(self, pass_number: int, batch: int, indices: list[int]) -> None:
        self._arguments = pass_number, batch, indices

    def __reduce__(self) -> tuple[Any, ...]:
        return _admit, self._arguments


def _admit(pass_number: int, batch: int, indices: list[int]) -> list[int]:
    gate = _of_this_worker
    if gate is None:
        return indices
    gate.wait(pass_number, batch)
    # torch discards what is left of a pass, errors included, so it isn't worth a download.
    return indices if pass_number == gate.pass_number else []
