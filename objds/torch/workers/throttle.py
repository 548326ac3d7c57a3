"""Holds a loader's workers back from batches whose rows have not come yet.

Workers that ran ahead of the downloads would fetch their rows by range, and the pieces would come later all the
same. torch can't be told to prefetch less for a while, so it is handed blanks, which fail at once and are dropped.
"""

import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from objds.errors import stopped_early
from objds.fetching.planner import Planner


class WorkerGate:
    """Lets through the batches that the planner has covered, and always the one that is waited for."""

    def __init__(self, planner: Planner, start: int, stride: int) -> None:
        self._planner, self._start, self._stride = planner, start, stride
        self._taken = 0
        self._is_blank: deque[bool] = deque()

    def admit(self, batches: Iterator[list[int]]) -> Iterator[list[int] | None]:
        for step, indices in enumerate(batches):
            while step > self._taken and self._start + (step + 1) * self._stride > self._planner.covers:
                self._is_blank.append(True)
                yield None
            self._is_blank.append(False)
            yield indices

    def take(self, results: Iterator[Any]) -> Any:
        while self._is_blank.popleft():
            with suppress(
                Exception
            ):  # Whatever the dataset makes of a blank. A dead worker shows again below.
                _next(results)
        batch = _next(results)
        self._taken += 1
        return batch


def _next(results: Iterator[Any]) -> Any:
    try:
        return next(results)
    except Exception as error:
        # torch raises a worker's error from a local variable, a cycle that would keep the workers alive.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, StopIteration):
            raise stopped_early("A collate_fn, or the dataset's own code,") from error
        raise
